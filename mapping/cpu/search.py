"""LOMA for a CPU: choose a register tile, then try the orderings of the prime factors of the loops that remain."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, groupby
from math import prod

from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis, Mapping
from ..factors import limit_factors, orderings, prime_factors
from .estimate import Candidate, Estimator, Order
from .problem import Problem
from .register_choices import register_tiles
from .registers import RegisterTile, compute_cycles

MAX_FACTORS = 4
"""The parallel loops' factors are merged down to this many. More cost search time, and gain nothing measurable."""
LARGEST_PRIME = 13
"""A trip count with a larger prime factor is rounded up, so that it can be tiled."""
TILE_SLACK = 1.04
"""Register tiles whose own cycles are within this factor of the best are searched."""
RIVAL_SLACK = 1.1
"""The same for mappings that are to be timed."""
CLEAR_GAIN = 0.997
"""An estimate must be under this share of another to count as better."""


@lru_cache(maxsize=1024)
def best_mapping(problem: Problem, is_threaded: bool = True) -> Candidate:
    """The best candidate. Of two that are too close to tell apart, the earlier, which is nearer the natural order."""
    best, *others = candidates(problem, is_threaded)
    for candidate in others:
        if candidate.cycles < best.cycles * CLEAR_GAIN:
            best = candidate
    return best


@lru_cache(maxsize=64)
def runners_up(problem: Problem, is_threaded: bool = True, slack: float = RIVAL_SLACK) -> tuple[Mapping, ...]:
    """The mappings other than the best, by their estimates."""
    best = best_mapping(problem, is_threaded).mapping
    ranked = sorted(candidates(problem, is_threaded, slack), key=lambda candidate: candidate.cycles)
    return tuple(mapping for mapping in dict.fromkeys(each.mapping for each in ranked) if mapping != best)


def candidates(problem: Problem, is_threaded: bool = True, slack: float = TILE_SLACK) -> Iterator[Candidate]:
    """Legal mappings with their estimates, for the register tiles within `slack` of the best."""
    for tile in _good_tiles(problem, slack):
        estimator = Estimator(problem, tile, is_threaded)
        yield from map(estimator.candidate, _orders(estimator))


def _good_tiles(problem: Problem, slack: float) -> Iterable[RegisterTile]:
    """For each lane axis and number of vectors, the quickest register tile, if that is within `slack` of the best."""
    priced = [(compute_cycles(problem, tile), tile) for tile in register_tiles(problem)]
    priced.sort(key=lambda pair: pair[0])
    limit = priced[0][0] * slack
    # The slowest come first, so quicker ones of the same shape replace them.
    by_shape = {(tile.lane, tile.vectors): tile for cycles, tile in reversed(priced) if cycles <= limit}
    return by_shape.values()


def _orders(estimator: Estimator) -> Iterator[Order]:
    """The orders of the loops around a register tile that are worth an estimate. The natural order comes first."""
    problem, tile = estimator.problem, estimator.tile
    trips = {axis: ceil_div(problem.size(axis), tile.extent(axis)) for axis in tile.axes}
    parallel = {axis: _smooth_factors(count) for axis, count in trips.items() if not problem.is_reduced(axis)}
    limited = limit_factors(parallel, MAX_FACTORS)
    parallel_loops: list[Order] = [((axis, factor),) for axis, factors in limited.items() for factor in factors]
    reduced_loops = tuple(
        (axis, factor) for axis, count in trips.items() if problem.is_reduced(axis) for factor in prime_factors(count)
    )
    streamed = _streamed_axes(problem, tile, estimator.is_threaded)

    for split in _reduction_splits(estimator, reduced_loops):
        # The reduction's outer part moves as one among the parallel loops, and its inner part stays innermost.
        outer, inner = reduced_loops[:split], reduced_loops[split:]
        movable = [*parallel_loops, outer] if outer else parallel_loops
        if len(movable) > MAX_FACTORS + 1:
            yield _joined(*movable, inner)
            continue
        for order in dict.fromkeys(_joined(*ordering, inner) for ordering in orderings(movable)):
            places = [streamed.index(axis) for axis, _ in order if axis in streamed]
            if places == sorted(places):
                yield order


def _smooth_factors(trips: int) -> list[int]:
    """The prime factors of the first number from `trips` on that has only small ones. The last tile is then short."""
    while max(prime_factors(trips), default=1) > LARGEST_PRIME:
        trips += 1
    return prime_factors(trips)


def _reduction_splits(estimator: Estimator, reduced_loops: Order) -> list[int]:
    """How many of the reduction's loops to move outwards: none, or enough for the rest's data to fit a cache."""
    problem, tile, cpu = estimator.problem, estimator.tile, estimator.cpu
    if tile.rows == 1:
        return [0]
    one_tile = {axis: problem.size(axis) if problem.is_reduced(axis) else tile.extent(axis) for axis in tile.axes}
    all_bytes = sum(estimator.footprints(one_tile))

    def first_split_within(capacity: float) -> int:
        pieces = 1
        for split, (_, factor) in enumerate(reduced_loops):
            if all_bytes / pieces < capacity * cpu.costs.usable_share:
                return split
            pieces *= factor
        return 0

    return sorted({0, first_split_within(cpu.l2_bytes), first_split_within(cpu.l1_bytes)})


def _streamed_axes(problem: Problem, tile: RegisterTile, is_threaded: bool) -> list[Axis]:
    """The axes whose loops keep the result's order. Another order only pays for a reused or transposed operand."""
    parallel = [axis for axis in tile.axes if not problem.is_reduced(axis)]
    if problem.reduced:
        if tile.slides and is_threaded:
            return parallel  # Each thread then reads the rows that it wrote in the layer before.
        free = tile.row if tile.slides else tile.lane  # A window reuses its inputs along the other axes too.
        return [axis for axis in parallel if axis != free]
    if parallel and any(access.lane_stride(parallel[-1]) not in (0, 1) for access in problem.accesses):
        return []
    return parallel


def _joined(*parts: Order) -> Order:
    """The parts in sequence, with neighbouring loops of one axis made one loop."""
    runs = groupby(chain(*parts), key=lambda loop: loop[0])
    return tuple((axis, prod(count for _, count in run)) for axis, run in runs)
