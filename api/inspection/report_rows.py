"""The rows of a report's table of layers, joined from what the manifest, the IR, the estimates and a profile say."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from xdsl.ir import Operation

from ...algebra.schedule import Mapping
from ...dialects.common.attributes import MappingAttr
from ...dialects.common.locations import node_names
from ...dialects.graph import ConstantOp, StageOp, YieldOp
from ...dialects.kernel import CompiledStageOp, KernelOp
from ...runtime.manifest import Manifest
from ...runtime.model import Timing
from ...targets.backend import Backend
from ...targets.rules import Reason
from ..int8.damage import Damage
from .demands import Analyst, Launched, launched_ops
from .estimates import LayerEstimate
from .shares import Bound


@dataclass
class LayerRow:
    """The kernels that work for one group of fused nodes, or one CPU stage."""

    stage: int
    backend: str
    nodes: tuple[str, ...]
    ops: list[str] = field(default_factory=list[str])
    kernels: list[str] = field(default_factory=list[str])
    nests: list[str] = field(default_factory=list[str])
    reasons: list[str] = field(default_factory=list[str])
    """Why it is off the MLA, or on the interpreter."""
    operations: int = 0
    """Scalar arithmetic, in which a multiply-add counts as two."""
    bytes: int = 0
    """What each launch reads of its operands, and its results. On the MLA, what passes in and out of the top memory."""
    seconds: float | None = None
    estimated_cycles: float | None = None
    estimated_energy_pj: float | None = None
    sqnr: float | None = None
    accumulated_sqnr: float | None = None
    utilisation: float | None = None
    """Of the MLA's multipliers, in the row's layer with the most multiply-adds."""
    bound_by: str | None = None
    arithmetic_share: float | None = None
    """Of this machine's peak, over the row's measured time."""
    bandwidth_share: float | None = None
    level: str | None = None
    """The cache or the memory that that bandwidth is mostly of."""


class LayerTable:
    """Rows, found by stage and node names. Each `add_` method fills in what one source knows."""

    def __init__(self, manifest: Manifest) -> None:
        self._backends = {stage.stage: stage.backend for stage in manifest.stages}
        self._rows: list[LayerRow] = []
        self._rows_by_node: dict[tuple[int, str | None], list[LayerRow]] = defaultdict(list)
        self._last_launch: dict[int, int] = {}
        """When each row, by its `id`, is last at work."""
        self._launches = count()

        # An MLA stage is one launch, and its rows come from the estimates.
        calls = [call for call in manifest.calls if self._backends[call.stage] != Backend.MLA.value]
        # A launch that only prepares a border names fewer nodes than its layer, so the larger groups come first.
        for call in sorted(calls, key=lambda call: len(call.nodes), reverse=True):
            self.row(call.stage, call.nodes)
        for call in calls:
            self._launched(call.stage, call.nodes).kernels.append(call.kernel)
        for stage in manifest.stages:
            if stage.backend == Backend.CPU.value:
                self.row(stage.stage, stage.nodes)

    def row(self, stage: int, nodes: Sequence[str]) -> LayerRow:
        """The smallest row that has all these nodes, and if possible starts as they do; else a new one."""
        first = nodes[0] if nodes else None
        holding = [row for row in self._rows_by_node[stage, first] if set(nodes) <= set(row.nodes)]
        if holding:
            starting_alike = [row for row in holding if row.nodes[:1] == tuple(nodes[:1])]
            return min(starting_alike or holding, key=lambda row: len(row.nodes))
        row = LayerRow(stage, self._backends[stage], tuple(nodes))
        self._rows.append(row)
        for node in nodes or [None]:
            self._rows_by_node[stage, node].append(row)
        return row

    def _launched(self, stage: int, nodes: Sequence[str]) -> LayerRow:
        """As `row`, for work that comes after all that was seen so far."""
        row = self.row(stage, nodes)
        self._last_launch[id(row)] = next(self._launches)
        return row

    def in_order(self) -> list[LayerRow]:
        return sorted(self._rows, key=lambda row: (row.stage, self._last_launch.get(id(row), 0)))

    def add_stage(self, stage: StageOp, analyst: Analyst) -> None:
        """Add the ops of a stage of the IR, and the loop nests and costs of its kernels."""
        if isinstance(stage, CompiledStageOp):
            for op in launched_ops(stage):
                _add_launch(self.row(stage.stage, node_names(op)), op, analyst)
            return
        for op in stage.graph.block.ops:
            if op.regions or (stage.backend is Backend.CPU and node_names(op)):
                self.row(stage.stage, node_names(op)).ops += _op_names(op)

    def add_estimate(self, estimate: LayerEstimate) -> None:
        if estimate.kind == "stage":
            self._share_out(estimate)
            return
        for part in estimate.parts:
            self.add_estimate(part)
        if estimate.parts:
            return
        row = self._launched(estimate.stage, estimate.nodes)
        operations = 2 * estimate.macs + estimate.vector_instructions
        if estimate.bound_by and operations >= row.operations:
            row.utilisation, row.bound_by = estimate.utilisation, estimate.bound_by
        row.operations += operations
        row.bytes += estimate.top_bytes
        row.estimated_cycles = (row.estimated_cycles or 0) + estimate.cycles
        row.estimated_energy_pj = (row.estimated_energy_pj or 0) + estimate.energy_pj
        if estimate.loops:
            comma_outside_parentheses = r", (?![^(]*\))"
            row.nests.append(_format_loops(re.split(comma_outside_parentheses, estimate.loops.strip("[]"))))

    def _share_out(self, estimate: LayerEstimate) -> None:
        """Divide the estimate of a whole stage among its rows, in proportion to the CPU cost model's cycles."""
        rows = [row for row in self._rows if row.stage == estimate.stage]
        total = sum(row.estimated_cycles or 1 for row in rows)
        for row in rows:
            share = (row.estimated_cycles or 1) / total
            row.estimated_cycles, row.estimated_energy_pj = estimate.cycles * share, estimate.energy_pj * share

    def add_reason(self, reason: Reason) -> None:
        stages = [stage for stage, backend in self._backends.items() if backend == reason.backend]
        for stage in stages:
            for node in reason.nodes:
                for row in self._rows_by_node[stage, node]:
                    if reason.text not in row.reasons:
                        row.reasons.append(reason.text)

    def add_timings(self, timings: Sequence[Timing], bounds: Sequence[Bound | None]) -> None:
        bounds_by_row: dict[int, list[Bound]] = defaultdict(list)
        for timing, bound in zip(timings, bounds, strict=True):
            row = self.row(timing.stage, timing.nodes)
            row.seconds = (row.seconds or 0) + timing.seconds
            bounds_by_row[id(row)] += [bound] if bound else []
        for row in self._rows:
            if row.seconds and (own := bounds_by_row[id(row)]):
                row.arithmetic_share = sum(bound.arithmetic_seconds for bound in own) / row.seconds
                row.bandwidth_share = sum(bound.moving_seconds for bound in own) / row.seconds
                row.level = max(own, key=lambda bound: bound.moving_seconds).level

    def add_damage(self, damage: Damage) -> None:
        """A row gets the worst own error among its nodes, and the accumulated error of the last."""
        losses_by_node = {node: loss for loss in damage.layers for node in loss.nodes}
        for row in self._rows:
            losses = [losses_by_node[node] for node in row.nodes if node in losses_by_node]
            if losses:
                row.sqnr = min(loss.own_sqnr for loss in losses)
                row.accumulated_sqnr = losses[-1].accumulated_sqnr


def _op_names(parent: Operation) -> list[str]:
    """The computing ops in an op, without their dialect's prefix."""
    leaves = (op for op in parent.walk() if not op.regions and not isinstance(op, ConstantOp | YieldOp))
    return [op.name.partition(".")[2] for op in leaves]


def _add_launch(row: LayerRow, op: Launched, analyst: Analyst) -> None:
    """Add an op, and the producers that are fused into it."""
    demand = analyst.demands[op]
    row.ops += _op_names(op)
    row.operations += demand.operations
    row.bytes += demand.weight_bytes + demand.tensor_bytes
    row.estimated_cycles = (row.estimated_cycles or 0) + analyst.cycles(op)
    for part in op.walk():
        if isinstance(part, KernelOp) and part.mapping is not None:
            row.nests.append(_format_nest(part.mapping.data, part.space().sizes))


def _format_nest(mapping: Mapping, sizes: dict[str, int]) -> str:
    """A mapping as nested `for` lines, each with its span and with its settings as the IR writes them."""
    lines: list[str] = []
    for loop, span in zip(mapping.loops, mapping.spans(sizes), strict=True):
        settings = MappingAttr(Mapping((loop,))).format_bare().strip("[]").removeprefix(loop.name)
        lines.append(f"{loop.name} in {span}{settings}")
    return _format_loops(lines)


def _format_loops(loops: Sequence[str]) -> str:
    return "\n".join(f"{'  ' * depth}for {loop}" for depth, loop in enumerate(loops)) or "one element"
