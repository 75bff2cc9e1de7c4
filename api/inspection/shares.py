"""How near each launch of a profile comes to this machine's peak arithmetic, and to its peak bandwidth.

The peaks are measured on the spot, with the package's instruction set and on the model's threads.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...dialects.common.locations import node_names
from ...dialects.graph import StageOp
from ...errors import AfeError
from ...runtime.feeds import Feeds, ordered
from ...runtime.interpreter import package_module
from ...runtime.model import Model, Timing
from ...runtime.sizes import sizes_in
from ...targets.host import host_cpu
from ..measuring.probes import Probe, time_probes
from .demands import Analyst, Demand, Launched

TURNS = 3
LEAST_BYTES, MOST_BYTES = 16 << 10, 128 << 20
"""Bandwidths are measured on sizes in this range, each twice the last."""
_CLOCK, _MULTIPLY_ADDS = Probe("cycles"), Probe("independent_multiply_adds")


@dataclass(frozen=True)
class Bound:
    """The least time of a launch, by each peak."""

    arithmetic_seconds: float
    moving_seconds: float
    level: str
    """Where the data that takes most of the moving comes from: L1, L2, L3 or memory."""


@dataclass(frozen=True)
class Peaks:
    clock_hz: float
    multiply_adds: float
    """In a second, in float32."""
    bytes: dict[str, float]
    """Read in a second, from each level that the model uses."""

    def __str__(self) -> str:
        reads = ", ".join(f"{rate / 1e9:.3g} from {level}" for level, rate in self.bytes.items())
        return f"{self.multiply_adds / 1e9:.3g} G multiply-adds a second in float32; GB a second, {reads}"


@dataclass(frozen=True)
class Profile:
    timings: list[Timing]
    bounds: list[Bound | None]
    """One for each timing that is of one run of a kernel of known size."""
    peaks: Peaks | None = None
    note: str | None = None
    """Why there are no peaks."""


def dims_of_run(model: Model, feeds: Feeds) -> dict[str, int]:
    """The values that the feeds give to the model's dims."""
    arrays = ordered(model.inputs, feeds)
    return sizes_in(model.manifest, {tensor.name: x.shape for tensor, x in zip(model.inputs, arrays, strict=True)})


def profile_with_bounds(model: Model, feeds: Feeds, analyst: Analyst | None = None) -> Profile:
    """Time a model that runs on a CPU alone. `analyst` spares reading the package's IR again."""
    timings = model.profile(feeds)
    try:
        analyst = analyst or Analyst(package_module(model.package), dims_of_run(model, feeds))
        peaks, bounds = _bounds(analyst, timings, model.threads)
    except AfeError as error:  # A package runs without a C compiler, and with the IR of another afe.
        return Profile(timings, [None] * len(timings), note=f"the peaks could not be measured: {error}")
    return Profile(timings, bounds, peaks)


def _bounds(analyst: Analyst, timings: Sequence[Timing], threads: int) -> tuple[Peaks, list[Bound | None]]:
    cpu, in_a_run = analyst.cpu, analyst.run_bytes
    ops = _ops_of(analyst.demands, timings)
    demands = [analyst.demands[op] if op is not None and analyst.knows_sizes_of(op) else None for op in ops]
    known = [demand for demand in demands if demand]
    sizes = {_reads(in_a_run), *(_reads(demand.tensor_bytes) for demand in known)}
    # Memory may give more to one who asks ahead, in several places.
    streamed = [Probe("streamed_reads", probe.bytes) for probe in sizes if _level(probe, threads) == "memory"]
    seconds = time_probes([_CLOCK, _MULTIPLY_ADDS, *sorted(sizes), *streamed], cpu.isa, TURNS, threads)
    for probe in streamed:
        plain = Probe("reads", probe.bytes)
        seconds[plain] = min(seconds[plain], seconds[probe])

    def bound(demand: Demand) -> Bound:
        sources = (demand.weight_bytes, _reads(in_a_run)), (demand.tensor_bytes, _reads(demand.tensor_bytes))
        moving = [(size * seconds[probe], _level(probe, threads)) for size, probe in sources]
        return Bound(demand.multiply_adds * seconds[_MULTIPLY_ADDS], sum(time for time, _ in moving), max(moving)[1])

    bandwidths = {_level(probe, threads): 1 / seconds[probe] for probe in sorted(sizes)}
    peaks = Peaks(1 / seconds[_CLOCK] / threads, cpu.isa.float_lanes / seconds[_MULTIPLY_ADDS], bandwidths)
    return peaks, [demand and bound(demand) for demand in demands]


def _reads(size: int) -> Probe:
    """The probe of the greatest size that is not over this one. Its bandwidth is at least that of this size."""
    probed = LEAST_BYTES
    while probed * 2 <= min(size, MOST_BYTES):
        probed *= 2
    return Probe("reads", probed)


def _level(probe: Probe, threads: int) -> str:
    cpu = host_cpu()
    sizes = {"L1": cpu.l1_bytes * threads, "L2": cpu.l2_bytes * threads, "L3": cpu.l2_bytes * cpu.costs.l3_size}
    return next((level for level, size in sizes.items() if probe.bytes <= size), "memory")


def _ops_of(launched: Iterable[Launched], timings: Sequence[Timing]) -> list[Launched | None]:
    """The op that each timing is of. Launches and ops that name the same nodes come in the same order."""
    ops: dict[object, list[Launched | None]] = defaultdict(list)
    for op in launched:
        stage = parent = op.parent_op()
        while stage is not None and not isinstance(stage, StageOp):
            stage = stage.parent_op()
        assert stage is not None
        # One in a loop or a branch runs an unknown number of times.
        ops[stage.stage, tuple(node_names(op))].append(op if parent is stage else None)
    places: dict[object, list[int]] = defaultdict(list)
    for place, timing in enumerate(timings):
        if timing.kernel is not None and not timing.kernel.startswith("border_"):
            places[timing.stage, timing.nodes].append(place)

    found: dict[int, Launched | None] = {}
    for key, launches in places.items():
        if len(launches) == len(ops[key]):  # Else lowering added a copy, and no one can tell which is which.
            found |= zip(launches, ops[key], strict=True)
    return [found.get(place) for place in range(len(timings))]
