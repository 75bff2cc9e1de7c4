"""What the compiler made of a model, layer by layer: the facts that `afe report` shows."""

from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from ...algebra.memory import live_bytes
from ...dialects.common.locations import node_names
from ...dialects.common.module import functions, target_of
from ...dialects.common.tensors import dtype_of
from ...dialects.graph import ContractionOp, StageOp
from ...errors import AfeError
from ...passes.lowering.plan_memory import PlanMemoryPass, at_peak, lives
from ...passes.pipeline import LOWER, configured
from ...passes.rewriting import stages
from ...runtime.feeds import Feeds
from ...runtime.interpreter import package_module
from ...runtime.manifest import Manifest
from ...runtime.model import Model
from ...targets.accelerator import Accelerator
from ...targets.backend import Backend
from ...targets.cpu import Cpu
from ...targets.figures import Figures
from ...targets.target import Target
from ..compiler import run_passes
from ..int8.damage import Damage
from ..origin import find_origin, quantize_options
from ..quantize import quantize
from .demands import Analyst
from .estimates import layer_estimates, total_figures
from .report_rows import LayerRow, LayerTable
from .shares import Peaks, dims_of_run, profile_with_bounds
from .timeline import RecordedRun, record_timeline


@dataclass(frozen=True)
class Roof:
    """The most that a back end can do in a cycle, by the cost model."""

    backend: str
    operations: dict[str, float]
    """The peak for each type of arithmetic."""
    bytes: float


@dataclass(frozen=True)
class ArenaUse:
    """How full the arena is during a run."""

    live: list[tuple[int, tuple[str, ...]]]
    """At each launch in turn: the bytes of the tensors in the arena, and the nodes at work."""
    peak: list[tuple[int, str]]
    """The tensors that are live when it is fullest: the bytes of each, and what it is."""


@dataclass(frozen=True)
class Report:
    """All that the page shows."""

    manifest: Manifest
    layers: list[LayerRow]
    edges: list[tuple[int, int]]
    """Pairs of a stage and one that reads its results."""
    roofs: list[Roof]
    peaks: Peaks | None
    """This machine's, if the model was timed."""
    memory: ArenaUse
    damage: Damage | None
    notes: list[str]
    """What the report lacks, and why."""
    figures: Figures
    """The estimates in time and power, if the target has an accelerator."""
    timeline: RecordedRun | None = None


def make_report(model: Model, feeds: Feeds | None, source: Path | None = None) -> Report:
    """Times are measured on `feeds`, if there are any. `source` is the ONNX model, if the cache does not know it."""
    manifest, module = model.manifest, package_module(model.package)
    target, table, notes = target_of(module), LayerTable(manifest), list[str]()
    analyst = Analyst(module, {} if feeds is None else dims_of_run(model, feeds))
    for stage in stages(module):
        table.add_stage(stage, analyst)
    estimates = layer_estimates(model.package)
    for estimate in estimates:
        table.add_estimate(estimate)
    for reason in manifest.reasons:
        table.add_reason(reason)
    # An accelerator is simulated, so the time on this machine says nothing about it.
    peaks = None
    if feeds is not None and target.accelerator is None:
        profile = profile_with_bounds(model, feeds, analyst)
        table.add_timings(profile.timings, profile.bounds)
        peaks = profile.peaks
        if profile.note:
            notes.append(f"There are no shares of the peaks, as {profile.note}.")
    timeline = None
    if feeds is not None and any(estimate.is_step for estimate in estimates):
        try:
            timeline = record_timeline(model, feeds)
        except AfeError as error:
            notes.append(f"There is no timeline: {error}.")
    damage = _damage(manifest, source, target, notes)
    if damage is not None:
        table.add_damage(damage)

    edges, roofs = _edges(module), [_cpu_roof(target.cpu, module)]
    if target.accelerator:
        roofs.insert(0, _mla_roof(target.accelerator))
    memory = _arena_use(module, manifest)  # last, as it lowers the module
    figures = total_figures(estimates, target)
    return Report(manifest, table.in_order(), edges, roofs, peaks, memory, damage, notes, figures, timeline)


def _edges(module: ModuleOp) -> list[tuple[int, int]]:
    edges: set[tuple[int, int]] = set()
    for reader in stages(module):
        owners = [value.owner for value in reader.inputs]
        edges.update((owner.stage, reader.stage) for owner in owners if isinstance(owner, StageOp))
    return sorted(edges)


def _mla_roof(accelerator: Accelerator) -> Roof:
    bits = max(port.bandwidth_max for port in accelerator.memories[-1].ports)
    peaks: dict[str, float] = {"int8": 2 * accelerator.units}
    if accelerator.vector_unit:
        peaks["vector unit"] = accelerator.vector_unit.lanes
    return Roof(Backend.MLA.value, peaks, bits / 8)


def _cpu_roof(cpu: Cpu, module: ModuleOp) -> Roof:
    """The CPU's roof, with a peak for each kind of product that the model has."""
    kinds = {dtype_of(op.result).kind for op in module.walk() if isinstance(op, ContractionOp)} or {"f"}
    operations_per_lane = 2 if cpu.isa.fused_multiply_add else 1
    float_peak = cpu.costs.ports * cpu.isa.float_lanes * operations_per_lane
    peaks: dict[str, float] = {}
    if "f" in kinds:
        peaks["float32"] = float_peak
    if kinds - {"f"}:
        peaks["int8"] = float_peak / min(1, cpu.work_per_product(1))
    return Roof(Backend.APU.value, peaks, cpu.costs.l2_bytes_per_cycle)


def _arena_use(module: ModuleOp, manifest: Manifest) -> ArenaUse:
    """Lowers the module as far as the memory plan. The entry functions take turns in one arena."""
    run_passes(module, configured(LOWER[: LOWER.index(PlanMemoryPass)], {}))
    entries = {step.function for step in manifest.steps if step.native}
    live: list[tuple[int, tuple[str, ...]]] = []
    peaks: list[list[tuple[int, str]]] = []
    for function in functions(module):
        if function.sym_name.data in entries and (buffers := lives(function)):
            for size, op in zip(live_bytes(list(buffers.values())), function.walk(), strict=False):
                does_work = op.operands and not op.results
                if does_work:
                    live.append((size, tuple(node_names(op))))
            peaks.append(at_peak(buffers))
    highest = max(peaks, key=lambda peak: sum(size for size, _ in peak), default=None)
    return ArenaUse(live, highest or [])


def _damage(manifest: Manifest, source: Path | None, target: Target, notes: list[str]) -> Damage | None:
    """The int8 error, by calibrating again as the compile did. If that fails, `notes` is told why."""
    try:
        origin = find_origin(manifest, source)
        if origin.options.get("calibration") is not None:
            return quantize(origin.path, **quantize_options({**origin.options, "target": target})).damage
    except AfeError as error:
        if any(weight.dtype == "int8" for weight in manifest.weights):
            notes.append(f"There is no int8 error to show: {error}.")
    return None
