"""Register tiles and their cycles. A register tile is the innermost loops of a CPU mapping.

It plays the part of an accelerator's spatial mapping. This one has three rows of two vectors:

                     lane axis ->
    row axis    [ sums ] [ sums ]
       |        [ sums ] [ sums ]       each updated `steps` times along the step axis, which is reduced
       v        [ sums ] [ sums ]
"""

from dataclasses import dataclass
from itertools import pairwise
from math import prod

from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis, Loop, Tag, cut
from .access import MemoryAccess
from .problem import Problem

WORDS_IN_A_DOT = 2
PAIR_SUM_SLOTS = 5
"""Adding the two sums of each float result, and closing the gaps."""
INTERLEAVING_SLOTS = 2
"""A vector's share of the shuffles and stores that follow a pack of vectors whose lanes take turns."""


@dataclass(frozen=True)
class RegisterTile:
    """`rows` by `vectors` accumulators, updated for `steps` steps of the reduction in one piece of straight code."""

    axes: tuple[Axis, ...]
    """All the problem's axes, in their natural order."""
    lane: Axis | None
    """The axis that vectors lie along; None for scalar code."""
    width: int
    """The lanes of a vector."""
    vectors: int = 1
    row: Axis | None = None
    rows: int = 1
    step: Axis | None = None
    steps: int = 1
    dot: int = 1
    """The elements of the step axis that one step takes: more than 1 with a dot product."""
    slides: bool = False
    """Whether a window slides along the rows, so that neighbouring rows share loads."""
    expanded: tuple[tuple[Axis, int], ...] = ()
    """Axes of which a whole period is written out, and their periods."""

    def extent(self, axis: Axis) -> int:
        """How much of an axis the tile covers."""
        extents = [
            (self.lane, self.width * self.vectors),
            (self.row, self.rows),
            (self.step, self.steps * self.dot),
            *self.expanded,
        ]
        return prod(extent for owner, extent in extents if owner == axis)

    def loops(self) -> list[Loop]:
        """The tile as a mapping's innermost loops."""
        tag = Tag.EXPANDED if self.slides and self.steps > 1 else Tag.UNROLLED
        steps = [Loop(self.step, self.dot, tag)] if self.step and self.steps > 1 else []
        rows = [Loop(self.row, 1, tag)] if self.row and self.rows > 1 else []
        loops = [Loop(axis, 1, Tag.EXPANDED) for axis, _ in reversed(self.expanded)]
        loops += rows + steps if self.slides else steps + rows
        if self.lane and self.vectors > 1:
            loops.append(Loop(self.lane, self.width, Tag.UNROLLED))
        if self.step and self.dot > 1:
            loops.append(Loop(self.step, 1, Tag.DOT))
        if self.lane:
            loops.append(Loop(self.lane, 1, Tag.VECTOR))
        return loops


def compute_cycles(problem: Problem, tile: RegisterTile) -> float:
    """The cycles for the whole space with this register tile, if every access hits the first cache."""
    all_rows = problem.size(tile.row) if tile.row else 1
    all_vectors = 1
    if tile.lane and not problem.is_reduced(tile.lane):
        all_vectors = ceil_div(problem.size(tile.lane), tile.width)
    finishing = _finishing_slots(problem, tile)

    cycles = 0.0
    for row_tiles, rows in cut(all_rows, tile.rows, evenly=True):
        for vector_tiles, vectors in cut(all_vectors, tile.vectors):
            reduction = _reduction_cycles(problem, tile, rows, vectors)
            cycles += row_tiles * vector_tiles * (reduction + rows * vectors * finishing / problem.cpu.costs.ports)
    outer = [axis for axis in tile.axes if not problem.is_reduced(axis) and axis not in (tile.lane, tile.row)]
    return cycles * prod(map(problem.size, outer))


def runs_on(problem: Problem, access: MemoryAccess, axis: Axis) -> bool:
    """Whether an access goes through a collapsed axis without a jump where one dimension starts again."""
    strides = {name: access.offset.stride(name) or 0 for name in axis}
    return all(strides[outer] == strides[inner] * problem.sizes[inner] for outer, inner in pairwise(axis))


def _reduction_cycles(problem: Problem, tile: RegisterTile, rows: int, vectors: int) -> float:
    """The whole reduction for one tile, which at the edge of the space may have fewer rows and vectors than others."""
    costs = problem.cpu.costs
    if not problem.reduced:
        return costs.elementwise_tile_cycles
    bodies = prod(ceil_div(problem.size(axis), tile.extent(axis)) for axis in tile.axes if problem.is_reduced(axis))
    cycles = bodies * _body_cycles(problem, tile, rows, vectors) + costs.reduction_start_cycles
    if tile.row and not all(runs_on(problem, access, tile.row) for access in problem.accesses):
        cycles += rows * costs.row_address_cycles
    return cycles


def _body_cycles(problem: Problem, tile: RegisterTile, rows: int, vectors: int) -> float:
    """One pass through the straight code, which is bound by arithmetic, loads, issue or the sums' latency."""
    costs = problem.cpu.costs
    step_work = problem.dot.work if problem.dot and tile.dot > 1 else problem.step_work
    work = (rows * step_work + problem.unpacking_work) * vectors * tile.steps
    loads = sum(_load_slots(problem, tile, access, rows, vectors) for access in problem.factors)
    if problem.partial_terms:  # Each term loads a number for each row, and few of the other loads repeat.
        loads = problem.partial_terms * rows + len(problem.factors) * vectors
    cycles = max(
        work / costs.ports,
        loads / costs.ports,
        (work + loads + costs.loop_slots) / costs.issue_width,
        tile.steps * max(1, problem.partial_terms) * costs.latency_cycles,
    )
    cycles += loads * costs.load_drag_cycles
    if problem.cpu.isa.hoists_loads:
        cycles += _spills(problem, tile, rows, vectors) * costs.spill_cycles
    has_words = problem.dot is not None and tile.dot == WORDS_IN_A_DOT
    is_too_wide = vectors > rows and not has_words  # Products of words do not mind.
    if not tile.slides and (vectors == 1 or is_too_wide):
        cycles *= costs.lopsided_factor
    return cycles


def _spills(problem: Problem, tile: RegisterTile, rows: int, vectors: int) -> int:
    """The vectors that find no register, if the sums, all that the straight code loads and a product each want one."""
    loaded = sum(_loads(tile, access, rows, vectors) for access in problem.factors)
    return max(0, rows * vectors + loaded + 1 - problem.registers)


def _load_slots(problem: Problem, tile: RegisterTile, access: MemoryAccess, rows: int, vectors: int) -> float:
    return _loads(tile, access, rows, vectors) * _vector_slots(problem, tile, access)


def _loads(tile: RegisterTile, access: MemoryAccess, rows: int, vectors: int) -> int:
    """The loads of one factor in one pass through the straight code."""
    row = tile.row if tile.row and access.uses(tile.row) else None
    step = tile.step if tile.step and access.uses(tile.step) else None
    loads = (rows if row else 1) * (tile.steps if step else 1)
    if tile.slides and row and step:
        steps_between_rows = (access.stride(row) or 0) // (access.stride(step) or 1)
        loads = min(loads, (rows - 1) * max(1, steps_between_rows) + tile.steps)
    if tile.lane and access.uses(tile.lane):
        loads *= vectors
    return loads


def _finishing_slots(problem: Problem, tile: RegisterTile) -> float:
    """What follows the reduction for one vector of results: the epilogue, its loads, and the store."""
    accesses = [access for access in problem.accesses if not access.is_reduced]
    slots = problem.final_work + sum(_vector_slots(problem, tile, access) for access in accesses)
    if tile.lane and not problem.guarded.isdisjoint(tile.lane):
        slots *= tile.width  # The lanes go different ways, and so one at a time.
    if tile.lane and problem.is_reduced(tile.lane):
        slots += problem.cpu.costs.lane_sum_slots
    if problem.has_float_factors and tile.dot > 1:
        slots += PAIR_SUM_SLOTS
    return slots


def _vector_slots(problem: Problem, tile: RegisterTile, access: MemoryAccess) -> float:
    """Loading or storing one vector: a single instruction, unless its lanes lie apart."""
    if tile.lane is None or (stride := access.lane_stride(tile.lane)) in (0, 1):
        return 1
    is_packed_byte = problem.is_packed and access is problem.accesses[-1] and access.itemsize == 1
    if is_packed_byte and [stride] == [count for _, count in tile.expanded]:
        return INTERLEAVING_SLOTS
    costs = problem.cpu.costs
    lane_slots = costs.gathered_lane_slots if stride is None else costs.strided_lane_slots
    return min(tile.width, problem.size(tile.lane)) * lane_slots
