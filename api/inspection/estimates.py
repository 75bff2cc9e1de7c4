"""What a package is predicted to cost on its target, beside what the model of the accelerator counts as it runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from ...dialects.common.locations import node_names
from ...dialects.common.module import target_of
from ...dialects.common.tensors import Array
from ...dialects.graph import ConstantOp, StageOp
from ...dialects.mla import MlaStageOp
from ...mapping.accelerator.cost.evaluation import TileBuffer
from ...passes.mla.dataflow import LayerStep, MoveStep
from ...passes.mla.hardware import Hardware
from ...passes.mla.plan import StagePlan
from ...passes.mla.pricing import layer_cost, move_cost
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
    """On the MLA: launch, layer, copy or fill. Elsewhere: stage."""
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
    """The share of the multipliers' cycles that do a layer's work."""
    bound_by: str | None = None
    occupancy: tuple[tuple[str, int], ...] = ()
    """For each memory on chip that DMA serves, the bytes of the step's tiles and of the tensors that stay there."""

    @property
    def is_step(self) -> bool:
        """Whether the model of the accelerator counts it."""
        return self.kind not in ("stage", "launch")


def _layer(plan: StagePlan, step: LayerStep) -> LayerEstimate:
    cost, hardware = layer_cost(plan, step), plan.hardware
    bits = Counter[tuple[str, str]]()
    for traffic in cost.traffic:  # A link's bits are those at its upper end.
        if traffic.direction in ("tl", "fl") and hardware.is_dma(traffic.operand, traffic.link):
            upper, lower = traffic.memory, hardware.chain(traffic.operand)[traffic.link - 1].name
            ends = (upper, lower) if traffic.direction == "tl" else (lower, upper)
            bits[ends] += traffic.bits
    return LayerEstimate(
        stage=plan.stage.stage,
        backend=plan.stage.backend.value,
        kind="layer",
        nodes=tuple(node_names(step.op)),
        cycles=cost.cycles,
        energy_pj=cost.energy,
        macs=step.form.layer.macs if step.form.weights else 0,
        loops=step.op.mapping.format_bare() if step.op.mapping else "",
        top_bytes=sum(traffic.bits for traffic in cost.traffic if traffic.memory == hardware.top.name) // 8,
        array_steps=0 if step.form.program else cost.steps,
        transfers=tuple(Transfer(*ends, total // 8) for ends, total in bits.items()),
        utilisation=cost.utilisation,
        bound_by=cost.bottleneck,
        occupancy=_occupancy(plan, step, cost.buffers),
    )


def _occupancy(
    plan: StagePlan, step: LayerStep | MoveStep, tiles: Sequence[TileBuffer] = ()
) -> tuple[tuple[str, int], ...]:
    hardware, filled = plan.hardware, Counter[str]()
    for memory in hardware.accelerator.memories[:-1]:
        filled[memory.name] += sum(buffer.size for buffer in plan.residents(memory, step.number))
    if isinstance(step, LayerStep):
        for tile in tiles:
            below_home = hardware.spanning(tile.operand, plan.homes_of(step)[tile.operand])[:-1]
            if any(memory.name == tile.memory for memory in below_home):
                filled[tile.memory] += (2 if tile.double_buffered else 1) * tile.bits // 8
    return tuple((name, size) for name, size in filled.items() if size)


def _move(plan: StagePlan, step: MoveStep) -> LayerEstimate:
    move, top = move_cost(step, plan.hardware), plan.hardware.top.name
    return LayerEstimate(
        stage=plan.stage.stage,
        backend=plan.stage.backend.value,
        kind=move.kind,
        nodes=move.nodes,
        cycles=move.cycles,
        energy_pj=move.energy,
        top_bytes=2 * move.bytes if step.is_copy else move.bytes,
        transfers=(Transfer(top, top, move.bytes),),
        occupancy=_occupancy(plan, step),
    )


def _stage(stage: StageOp, target: Target) -> list[LayerEstimate]:
    """The rows of one stage."""
    if isinstance(stage, MlaStageOp):
        plan = StagePlan(stage, Hardware.of(target))
        launch = LayerEstimate(stage.stage, stage.backend.value, "launch", (), target.rules.launch_cycles, 0.0)
        steps = (_layer(plan, step) if isinstance(step, LayerStep) else _move(plan, step) for step in plan.steps)
        return [launch, *steps]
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
