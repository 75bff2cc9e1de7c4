"""What a package is predicted to cost on its target, beside what the model of the accelerator counts as it runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from ...dialects.common.locations import node_names
from ...dialects.common.module import target_of
from ...dialects.common.tensors import Array
from ...dialects.graph import ConstantOp, StageOp
from ...dialects.mla import MlaStageOp
from ...passes.mla.dataflow import LayerStep, MoveStep
from ...passes.mla.group_pricing import PricedGroup, PricedStep, price_groups
from ...passes.mla.hardware import Hardware
from ...passes.mla.plan import StagePlan
from ...passes.partition.placement_facts import estimate_stage
from ...passes.rewriting import stages
from ...runtime.feeds import Feeds
from ...runtime.interpreter import package_module
from ...runtime.mla import counting
from ...runtime.model import Model
from ...runtime.package import Package
from ...targets.figures import Figures
from ...targets.target import Target


@dataclass(frozen=True)
class Transfer:
    """The bytes that DMA moves from one memory to another."""

    source: str
    target: str
    predicted: int
    counted: int | None = None


@dataclass(frozen=True)
class LayerEstimate:
    """The launch or one step of an MLA stage, or a whole stage of another back end. Its figures are estimates."""

    stage: int
    backend: str
    kind: str
    """On the MLA: launch, stack, layer, copy or fill. Elsewhere: stage."""
    nodes: tuple[str, ...]
    cycles: float
    energy_pj: float
    macs: int = 0
    loops: str = ""
    """The mapping, as the IR writes it."""
    top_bytes: int = 0
    """The bytes that go in and out of the top memory."""
    array_steps: int = 0
    transfers: tuple[Transfer, ...] = ()
    counted_cycles: int | None = None
    counted_array_steps: int | None = None
    utilisation: float | None = None
    """The share of the multipliers' cycles, or of the lanes', that do a layer's work."""
    bound_by: str | None = None
    occupancy: tuple[tuple[str, int], ...] = ()
    """For each memory on chip that DMA serves, the bytes of the step's tiles and of the tensors that stay there."""
    parts: tuple["LayerEstimate", ...] = ()
    """A stack's layers and copies, each with its share of the figures."""
    vector_instructions: int = 0
    """Those that a layer of the vector unit runs, in all its lanes together."""

    @property
    def is_step(self) -> bool:
        """Whether the model of the accelerator counts it."""
        return self.kind not in ("stage", "launch")


def _step_row(plan: StagePlan, priced: PricedStep) -> LayerEstimate:
    """A layer or a move, with all that is moved for it."""
    step, cost, top = priced.step, priced.cost, plan.hardware.top.name
    top_bytes = 0
    for move in priced.moves:
        top_bytes += move.bytes * ((move.target == top) + (move.source == top and move.kind != "fill"))
    place = plan.stage.stage, plan.stage.backend.value
    nodes = tuple(node_names(step.op))
    if isinstance(step, MoveStep) or cost is None:
        kind = "copy" if "I" in step.views else "fill"
        return LayerEstimate(*place, kind, nodes, priced.cycles, priced.energy, top_bytes=top_bytes)
    layer = step.form.layer
    return LayerEstimate(
        *place,
        kind="layer",
        nodes=nodes,
        cycles=priced.cycles,
        energy_pj=priced.energy,
        macs=step.form.layer.macs if step.form.weights else 0,
        loops=step.op.mapping.format_bare() if step.op.mapping else "",
        top_bytes=top_bytes + sum(traffic.bits for traffic in cost.traffic if traffic.memory == top) // 8,
        vector_instructions=layer.vector.instructions(layer.macs, layer.sizes["G"]) if layer.vector else 0,
        array_steps=0 if step.form.program else cost.steps,
        utilisation=cost.utilisation,
        bound_by=cost.bottleneck,
    )


def _group_row(plan: StagePlan, priced: PricedGroup) -> LayerEstimate:
    """One step of the program. A stack's figures are the sums of its parts'."""
    parts = [_step_row(plan, step) for step in priced.steps]
    row = parts[0]
    if priced.group.stack:
        names = ("cycles", "energy_pj", "macs", "top_bytes", "array_steps")
        totals: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in names}
        nodes = tuple(dict.fromkeys(node for part in parts for node in part.nodes))
        row = LayerEstimate(row.stage, row.backend, "stack", nodes, **totals, parts=tuple(parts))
    transfers = tuple(Transfer(*ends, size) for ends, size in priced.moved.items())
    return replace(row, transfers=transfers, occupancy=_occupancy(plan, priced))


def _occupancy(plan: StagePlan, priced: PricedGroup) -> tuple[tuple[str, int], ...]:
    """The layers of a stack take turns in the memories below its own."""
    hardware, tiles = plan.hardware, Counter[str]()
    for part in priced.steps:
        if isinstance(part.step, LayerStep) and part.cost:
            homes, own = plan.homes_of(part.step), Counter[str]()
            for tile in part.cost.buffers:
                if any(x.name == tile.memory for x in hardware.spanning(tile.operand, homes[tile.operand])[:-1]):
                    own[tile.memory] += (2 if tile.double_buffered else 1) * tile.bits // 8
            tiles |= own
    number = priced.group.steps[0].number
    staying = {x.name: sum(y.size for y in plan.residents(x, number)) for x in hardware.accelerator.memories[:-1]}
    return tuple((Counter(staying) + tiles).items())


def _stage(stage: StageOp, target: Target) -> list[LayerEstimate]:
    """The rows of one stage."""
    if isinstance(stage, MlaStageOp):
        plan = StagePlan(stage, Hardware.of(target))
        launch = LayerEstimate(stage.stage, stage.backend.value, "launch", (), target.rules.launch_cycles, 0.0)
        return [launch, *(_group_row(plan, group) for group in price_groups(plan))]
    cycles, energy = estimate_stage(stage, target.rules)
    nodes = dict.fromkeys(name for op in stage.walk() if not isinstance(op, ConstantOp) for name in node_names(op))
    return [LayerEstimate(stage.stage, stage.backend.value, "stage", tuple(nodes), cycles, energy)]


def stage_estimates(module: ModuleOp) -> list[LayerEstimate]:
    """The estimates of a mapped module, in the order of execution. A target without an accelerator has none."""
    target = target_of(module)
    if target.accelerator is None:
        return []
    return [row for stage in stages(module) for row in _stage(stage, target)]


def layer_estimates(package: Package) -> list[LayerEstimate]:
    """The estimates of a package's stages."""
    return stage_estimates(package_module(package))


def total_figures(rows: Sequence[LayerEstimate], target: Target) -> Figures:
    """The time and power of all the rows together. Every back end's cycles are those of the accelerator's clock."""
    if target.accelerator is None:
        return Figures()
    return Figures.of(target.accelerator, sum(row.cycles for row in rows), sum(row.energy_pj for row in rows))


def counted_estimates(model: Model, feeds: Feeds) -> list[LayerEstimate]:
    """As `layer_estimates`, with the counts of one run."""
    module = package_module(model.package)
    rows = stage_estimates(module)
    places = [place for place, row in enumerate(rows) if row.is_step]
    if not places:
        return rows
    with counting(model.native_code().library, len(places)) as counts:
        model.run(feeds)
    memories = [memory.name for memory in Hardware.of(target_of(module)).accelerator.memories]
    for place, count in zip(places, counts, strict=True):
        rows[place] = replace(
            rows[place],
            transfers=_counted_transfers(rows[place].transfers, memories, count["bytes"]),
            counted_cycles=int(count["cycles"]),
            counted_array_steps=int(count["array_steps"]),
        )
    return rows


def _counted_transfers(transfers: Sequence[Transfer], memories: Sequence[str], counted: Array) -> tuple[Transfer, ...]:
    """Every link on which bytes were predicted or counted. `counted` has them by source and target."""
    predicted = {(link.source, link.target): link.predicted for link in transfers}
    links = (
        Transfer(source, target, predicted.get((source, target), 0), int(counted[row, column]))
        for row, source in enumerate(memories)
        for column, target in enumerate(memories)
    )
    return tuple(link for link in links if link.predicted or link.counted)
