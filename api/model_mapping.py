"""The result of mapping a whole model onto an accelerator."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..algebra.layer import Layer
from ..mapping.accelerator.files import format_mapping_file
from ..mapping.accelerator.search import MappedLayer, Options
from ..runtime.folders import replacing_file
from ..targets.accelerator import Accelerator
from ..targets.figures import Figures

if TYPE_CHECKING:
    from ..passes.mla.pricing import Move

CYCLE_PARTS = ("steps", "stall", "onload", "offload", "contention", "drain", "issue")
"""The fields of a layer's cost that add up to its cycles."""


@dataclass(frozen=True)
class Unmapped:
    """A layer that has no mapping."""

    layer: Layer
    reason: str


@dataclass(frozen=True)
class OffMla:
    """A product that the compiler leaves to another back end, and how it would run in isolation."""

    isolated: MappedLayer
    reason: str


@dataclass(frozen=True)
class ModelMapping:
    """The mappings of a model's layers, which run one after another. So a model's figures are plain sums."""

    target: str
    accelerator: Accelerator
    options: Options
    layers: tuple[MappedLayer | Unmapped, ...]
    search_seconds: float
    warnings: tuple[str, ...]
    is_compiled: bool = False
    """Whether these are the layers of the compiler's MLA stages. If not, each starts and ends in the top memory."""
    moves: dict[str, list[Move]] = field(default_factory=lambda: {})
    """By a layer's name, the moves outside its own mapping that are counted in its cost."""
    off_mla: tuple[OffMla, ...] = ()
    """These count in no figure."""
    notes: tuple[str, ...] = ()
    """What the figures assume."""
    apu_cycles: float = 0
    """The estimate for the stages on the APU, which counts in no other figure."""

    @property
    def mapped(self) -> list[MappedLayer]:
        return [layer for layer in self.layers if isinstance(layer, MappedLayer)]

    @property
    def unmapped(self) -> list[Unmapped]:
        return [layer for layer in self.layers if isinstance(layer, Unmapped)]

    @property
    def energy_pj(self) -> float | None:
        """The energy of all layers, or None if one has no mapping."""
        return None if self.unmapped else sum(layer.cost.energy for layer in self.mapped)

    @property
    def latency_cycles(self) -> float | None:
        """The cycles of all layers, or None if one has no mapping."""
        return None if self.unmapped else sum(layer.cost.cycles for layer in self.mapped)

    @property
    def utilisation(self) -> float | None:
        """The share of the multipliers' cycles that do the layers' work, or None if a layer has no mapping."""
        cycles = self.latency_cycles
        on_array = (mapped.cost for mapped in self.mapped if mapped.layer.vector is None)
        return cycles and sum(cost.utilisation * cost.cycles for cost in on_array) / cycles

    @property
    def figures(self) -> Figures:
        """The totals in time and power, and the accelerator's area."""
        return Figures.of(self.accelerator, self.latency_cycles, self.energy_pj)

    @property
    def macs_off_mla(self) -> int:
        """The work that the figures leave out."""
        return sum(product.isolated.layer.macs for product in self.off_mla)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a mapping file, which can be edited and given back."""
        with replacing_file(Path(path)) as file:
            file.write(format_mapping_file(self.mapped).encode())

    def to_json(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "objective": self.options.objective,
            "cost_model": self.options.cost_model,
            "engine": self.options.engine,
            "as_compiled": self.is_compiled,
            "energy_pj": self.energy_pj,
            "latency_cycles": self.latency_cycles,
            "utilisation": self.utilisation,
            **asdict(self.figures),
            "search_seconds": self.search_seconds,
            "warnings": list(self.warnings),
            "notes": list(self.notes),
            "layers": [self._layer_json(layer) for layer in self.layers],
            "off_mla": [self._layer_json(x.isolated) | {"reason": x.reason} for x in self.off_mla],
        }

    def _layer_json(self, result: MappedLayer | Unmapped) -> dict[str, Any]:
        layer = result.layer
        facts = {"name": layer.name, "operator": layer.operator, "loops": layer.sizes, "macs": layer.macs}
        if isinstance(result, Unmapped):
            return {**facts, "error": result.reason}
        cost = result.cost
        return {
            **facts,
            "energy_pj": cost.energy,
            "latency_cycles": cost.cycles,
            "utilisation": cost.utilisation,
            "bound_by": cost.bottleneck,
            "gap": result.gap,
            "spatial_mapping": result.spatial,
            "temporal_ordering": result.temporal.loops,
            "memory_boundaries": result.temporal.boundaries,
            "on_chip": {x.name: x.home for x in (*layer.operands, *layer.extras) if x.home is not None},
            **asdict(result.fusion),
            "cycles": {part: getattr(cost, part) for part in CYCLE_PARTS},
            "traffic": list(map(asdict, cost.traffic)),
            "buffers": list(map(asdict, cost.buffers)),
            "moves": list(map(asdict, self.moves.get(layer.name, ()))),
        }
