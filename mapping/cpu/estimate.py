"""The cycles of one order of loops around a register tile, and the mapping that it stands for.

Caches are allocated bottom-up, as in LOMA: each holds the innermost loops whose data fit in it. What crosses each
boundary, with the register tile's own cycles, is the cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis, Loop, Mapping, cut
from .access import MemoryAccess
from .problem import Problem
from .registers import RegisterTile, compute_cycles
from .threads import shared_cycles, with_threads
from .vectors import FLOAT_BYTES

Order = tuple[tuple[Axis, int], ...]
"""Loops from the outside in, with their trip counts."""

Box = dict[Axis, int]
"""An extent along each axis, in the natural order."""


@dataclass(frozen=True)
class Candidate:
    cycles: float
    mapping: Mapping


@dataclass(frozen=True)
class _Levels:
    """The loops around a register tile, by depth. The last two lists have one more entry, for the tile itself."""

    loops: list[Loop]
    trips: list[int]
    boxes: list[Box]
    """What one whole run of each loop covers."""
    footprints: list[list[int]]
    """The bytes that each access touches in that box."""

    def runs(self, depth: int) -> int:
        """How often the loop at a depth is started."""
        return prod(self.trips[:depth])

    def first_within(self, capacity: float) -> int:
        """The depth of the outermost loop whose data fit in so many bytes; failing that, the register tile's."""
        fitting = (depth for depth, sizes in enumerate(self.footprints) if sum(sizes) <= capacity)
        return next(fitting, len(self.loops))

    def bytes_entering(self, held: int) -> int:
        """All that a cache takes in, if it holds the loops from depth `held` inwards."""
        # Data is reused across a loop if one iteration's fits, so the loop just outside may overflow.
        boundary = max(0, held - 1)
        return sum(self.footprints[boundary]) * self.runs(boundary)


class Estimator:
    """Prices the orders of loops for one problem and register tile."""

    def __init__(self, problem: Problem, tile: RegisterTile, is_threaded: bool):
        self.problem, self.tile, self.is_threaded = problem, tile, is_threaded
        self.cpu, self.costs = problem.cpu, problem.cpu.costs
        self.compute = compute_cycles(problem, tile)
        self._footprints: dict[tuple[int, ...], list[int]] = {}
        self._restarts: dict[tuple[int, ...], float] = {}

    def footprints(self, box: Box) -> list[int]:
        """The bytes that each access touches in a box."""
        key = tuple(box.values())
        if key not in self._footprints:
            extents = self.problem.extents(box)
            self._footprints[key] = [access.bytes(extents) for access in self.problem.accesses]
        return self._footprints[key]

    def candidate(self, order: Order) -> Candidate:
        """The mapping with its loops in this order, with threads and prefetches added; and its estimated cycles."""
        cpu, costs, levels = self.cpu, self.costs, self._levels(order)
        prefetching = self._prefetching_depth(levels.loops)
        in_l1 = levels.first_within(cpu.l1_bytes * costs.usable_share)
        in_l2 = levels.first_within(cpu.l2_bytes * costs.usable_share - self._prefetched_bytes(levels, prefetching))

        cycles = self.compute + self._partial_sum_cycles(levels) + self._weight_cycles(levels, prefetching)
        cycles += self._filling_cycles(levels, in_l1, costs.l1_bytes_per_cycle, costs.l1_exposed_share)
        cycles += self._restart_cycles(levels, in_l1) + self._streaming_cycles(levels, in_l1)
        cycles += self._filling_cycles(levels, in_l2, costs.l2_bytes_per_cycle, costs.l2_exposed_share)
        copies = prod(self._code_copies(axis, levels.loops) for axis in self.tile.axes)
        cycles *= 1 + costs.code_copy_penalty * copies

        loops = list(levels.loops)
        if prefetching is not None:
            loops[prefetching] = replace(loops[prefetching], prefetches=True)
        for cache, depth in (("l1", in_l1), ("l2", in_l2)):
            if depth < len(loops):
                loops[depth] = replace(loops[depth], holds=(*loops[depth].holds, ("all", cache)))
        if self.is_threaded:
            loops = with_threads(self.problem, loops, levels.trips, cycles)
            cycles = shared_cycles(self.problem, loops, cycles, _common_bytes(levels))
        return Candidate(cycles, Mapping((*loops, *self._register_loops)))

    def _levels(self, order: Order) -> _Levels:
        steps = {axis: self.tile.extent(axis) for axis in self.tile.axes}
        loops: list[Loop] = []
        for axis, count in reversed(order):
            loops.insert(0, Loop(axis, steps[axis]))
            steps[axis] *= count

        # An order's counts may be rounded up, so the true ones come from the sizes.
        boxes = [{axis: self.problem.size(axis) for axis in self.tile.axes}]
        trips: list[int] = []
        for loop in loops:
            span = boxes[-1][loop.axis]
            trips.append(ceil_div(span, loop.tile))
            boxes.append(boxes[-1] | {loop.axis: min(loop.tile, span)})
        return _Levels(loops, trips, boxes, [self.footprints(box) for box in boxes])

    def _filling_cycles(self, levels: _Levels, held: int, bytes_per_cycle: float, exposed_share: float) -> float:
        """The wait for a cache that holds the loops from depth `held` inwards."""
        filling = levels.bytes_entering(held) / bytes_per_cycle
        return max(0, filling - self.compute) + filling * exposed_share

    def _streaming_cycles(self, levels: _Levels, held: int) -> float:
        """The wait of a product whose tile has too few rows for the vectors that it reads from the second cache."""
        if self.tile.slides or self.tile.rows == 1:
            return 0
        rate = self.costs.product_l1_bytes_per_cycle
        if self.problem.dot is not None:
            rate = self.costs.integer_l1_bytes_per_cycle
        streaming = levels.bytes_entering(held) / rate
        return max(0, streaming - self.compute) * self.costs.product_l1_exposed_share

    def _restart_cycles(self, levels: _Levels, held: int) -> float:
        """The wait at the start of each stretch of memory that the first cache takes in."""
        depth = held
        if held > 0 and self.problem.is_reduced(levels.loops[held - 1].axis):
            depth -= 1  # A reduction walks on along its operands' rows, so its iterations continue the same stretches.
        box = levels.boxes[depth]
        key = tuple(box.values())
        if key not in self._restarts:
            extents = self.problem.extents(box)
            self._restarts[key] = sum(each.runs(extents) * self._run_cycles(each) for each in self.problem.accesses)
        return self._restarts[key] * levels.runs(depth)

    def _run_cycles(self, access: MemoryAccess) -> float:
        stays_cached = access.total_bytes <= self.cpu.l2_bytes * self.costs.resident_share
        return self.costs.near_run_cycles if stays_cached else self.costs.far_run_cycles

    def _code_copies(self, axis: Axis, loops: Sequence[Loop]) -> int:
        """How many times the register tile's code is written out, for tiles of an axis that differ in size."""
        extents = [self.problem.size(axis)]
        for loop in loops:
            if loop.axis == axis:
                extents = [size for extent in extents for _, size in cut(extent, loop.tile)]
        return len(extents)

    def _partial_sum_cycles(self, levels: _Levels) -> float:
        """Loading and storing sums, where a reduced loop outside a parallel one visits each register tile again."""
        problem, costs = self.problem, self.costs
        parallel = [depth for depth, loop in enumerate(levels.loops) if not problem.is_reduced(loop.axis)]
        revisiting = [depth for depth in range(max(parallel, default=0)) if depth not in parallel]
        visits = prod(levels.trips[depth] for depth in revisiting)
        if visits == 1:
            return 0
        open_sums = prod(size for axis, size in levels.boxes[revisiting[0]].items() if not problem.is_reduced(axis))
        stay_cached = open_sums * FLOAT_BYTES <= self.cpu.l1_bytes * costs.resident_share
        vector_cycles = costs.near_partial_sum_cycles if stay_cached else costs.far_partial_sum_cycles
        vectors = prod(size for _, size in problem.parallel) / self.tile.width
        return (visits + 1) * vectors * vector_cycles

    def _weight_cycles(self, levels: _Levels, prefetching: int | None) -> float:
        """The wait for large weights to come from memory. Prefetching hides it, but only behind the first pass."""
        weights = self._large_weights
        if weights is None:
            return 0
        loading = weights.total_bytes / self.costs.memory_bytes_per_cycle
        if prefetching is None:
            return loading * self.costs.memory_exposed_share / self._parts_served(weights)
        passes = prod(levels.trips[depth] for depth in range(prefetching) if not weights.uses(levels.loops[depth].axis))
        unavoidable = max(0, loading - self.compute)
        return (max(0, loading - self.compute / passes) - unavoidable) / self._parts_served(weights)

    def _prefetched_bytes(self, levels: _Levels, prefetching: int | None) -> int:
        """The room that the next iteration's weights take in the second cache."""
        weights = self._large_weights
        if weights is None or prefetching is None or self.problem.streams:
            return 0
        return levels.footprints[prefetching + 1][self.problem.accesses.index(weights)]

    def _parts_served(self, weights: MemoryAccess) -> int:
        """Among how many parts of a space the wait for weights is shared, as they stay cached from one to the next."""
        parts = self.problem.parts
        are_same = not any(weights.uses((name,)) for name, _ in parts)
        if are_same and weights.total_bytes <= self.cpu.l2_bytes * self.costs.resident_share:
            return prod(count for _, count in parts)
        return 1

    def _prefetching_depth(self, loops: Sequence[Loop]) -> int | None:
        """The innermost loop whose iterations each take one stretch of the weights through several row tiles."""
        weights = self._large_weights
        if weights is None:
            return None
        if self.problem.streams and self.tile.row is None:
            return len(loops) - 1 if loops else None
        sharing = max((depth for depth, loop in enumerate(loops) if not weights.uses(loop.axis)), default=0)
        depth = max((depth for depth in range(sharing) if weights.uses(loops[depth].axis)), default=None)
        if depth is None or any(loop.axis == self.tile.lane for loop in loops[depth + 1 :]):
            return None  # An iteration that reads several panels reads no single stretch.
        return depth

    @cached_property
    def _large_weights(self) -> MemoryAccess | None:
        """The packed factor of an outer product, if it is large enough to be worth prefetching."""
        if self.tile.slides:
            return None
        slices = prod(count for name, count in self.problem.parts if name in (self.tile.lane or ()))
        least = 0 if self.problem.streams else self.cpu.l2_bytes * self.costs.prefetch_weights_above
        packed = (factor for factor in self.problem.factors if factor.is_packable)
        large = (factor for factor in packed if factor.total_bytes * slices > least)
        return (
            max(large, key=lambda factor: factor.total_bytes, default=None)
            if self.problem.streams
            else next(large, None)
        )

    @cached_property
    def _register_loops(self) -> list[Loop]:
        """The tile's loops. A product touches a few lines of many rows, which no hardware prefetcher foresees."""
        loops = self.tile.loops()
        is_product = bool(self.problem.reduced) and not self.tile.slides
        if is_product and self.problem.result_bytes > self.cpu.l2_bytes * self.costs.prefetch_results_above:
            loops[-1] = replace(loops[-1], prefetches=True)
        if is_product and self.problem.rows_bytes > self.cpu.l2_bytes * self.costs.prefetch_rows_above:
            loops = [replace(loop, prefetches=True) if loop.axis == self.tile.row else loop for loop in loops]
        return loops


def _common_bytes(levels: _Levels) -> int:
    """The size of the operands that every iteration of the outermost loop reads whole."""
    if not levels.loops:
        return 0
    return sum(whole for whole, part in zip(levels.footprints[0], levels.footprints[1], strict=True) if whole == part)
