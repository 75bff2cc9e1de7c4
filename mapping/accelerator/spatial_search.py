"""Proposing spatial mappings: a beam search, axis by axis, on a rough estimate. The real cost model judges them.

A candidate is a table of factors with a row for each axis of the array and a column for each loop of the layer.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations, product, zip_longest
from math import prod

import numpy as np

from ...algebra.nest import SpatialMapping
from ...algebra.rounding import ceil_div
from .cost.lattice import Array
from .cost.model import CostModel
from .cost.program import ProgramModel
from .objective import Objective
from .spatial_estimate import estimate

BEAM = 48
LOOPS_TO_AN_AXIS = 3
PROPOSALS = 6
PLAIN_PROPOSALS = 4
"""Proposals with one loop to an axis. They come first, so that they win ties."""

_WAYS_TO_SHARE = 3
"""How many ways of dividing an axis are tried for each set of loops."""

_SCORE_DIGITS = 9
"""Scores that agree to these decimals count as equal."""


def propose(
    model: CostModel, fixed: Sequence[str], hints: Mapping[str, Sequence[str]], objective: Objective
) -> list[SpatialMapping]:
    """Ways to fill the axes that are not `fixed` in `model`'s spatial mapping, each with the loops hinted for it."""
    loops = list(model.layer.sizes)
    free: dict[str, Sequence[str]] = {}
    for axis in (axis for axis, _ in model.accelerator.axes if axis not in fixed):
        wanted = [loop for loop in hints.get(axis, loops) if loop in loops]
        free[axis] = [loop for loop in wanted if model.can_unroll(axis, loop)]
        if axis in hints and not free[axis]:  # The user's hint stands, and the cost model says what comes of it.
            free[axis] = wanted
    plain = _beam_search(model, free, objective, loops_to_an_axis=1)[:PLAIN_PROPOSALS]
    mixed = _beam_search(model, free, objective, LOOPS_TO_AN_AXIS)[:PROPOSALS]
    proposals: list[SpatialMapping] = []
    for candidate in (*plain, *mixed):
        spatial: SpatialMapping = {}
        for (axis, _), factors in zip(model.accelerator.axes, candidate, strict=True):
            spatial[axis] = {loop: int(factor) for loop, factor in zip(loops, factors, strict=True) if factor > 1}
        if spatial not in proposals:
            proposals.append(spatial)
    return proposals or [model.spatial]


def _beam_search(
    model: CostModel, free: Mapping[str, Sequence[str]], objective: Objective, loops_to_an_axis: int
) -> Array:
    """The best candidates, best first. `free` gives each axis to fill, and the loops that it may take."""
    sizes, axes = model.layer.sizes, model.accelerator.axes
    beam = np.array([[[model.spatial[axis].get(loop, 1) for loop in sizes] for axis, _ in axes]], float)
    options: dict[int, Array] = {}
    has_columns = isinstance(model, ProgramModel) and model.array is not None
    for number, (axis, units) in enumerate(axes):
        if axis in free:
            allowed = {loop: size for loop, size in sizes.items() if loop in free[axis] and size > 1}
            ways = _ways_to_fill(units, allowed, loops_to_an_axis, has_columns)
            rows = np.array([[way.get(loop, 1) for loop in sizes] for way in ways], float)
            fits_alone = estimate(model, _extend(model, beam, number, rows), objective)[0] < np.inf
            options[number] = rows[fits_alone]
    for number in sorted(options, key=lambda number: len(options[number])):  # the most constrained axis first
        candidates = _extend(model, beam, number, options[number])
        if len(candidates):
            beam = _best_distinct(candidates, estimate(model, candidates, objective))
    return beam


def _ways_to_fill(units: int, sizes: dict[str, int], most_loops: int, whole_first: bool) -> list[dict[str, int]]:
    """Factors for one axis: none, each loop alone, and for each set of loops the few ways that waste least.

    With `whole_first`, also that which takes all of the first loops, as a pixel's channels are consecutive bytes.
    """
    factors = {loop: _useful_factors(size, units) for loop, size in sizes.items()}
    ways: list[dict[str, int]] = [{}]
    ways += [{loop: factor} for loop in factors for factor in factors[loop]]
    for count in range(2, most_loops + 1):
        for *first_loops, last in combinations(factors, count):
            shared: list[dict[str, int]] = []
            for chosen in product(*(factors[loop] for loop in first_loops)):
                left = min(sizes[last], units // prod(chosen))
                if left > 1:
                    shared.append({**dict(zip(first_loops, chosen, strict=True)), last: _trimmed(left, sizes[last])})
            shared.sort(key=lambda way: prod(ceil_div(sizes[loop], factor) for loop, factor in way.items()))
            ways += shared[:_WAYS_TO_SHARE]
            if whole_first and len(shared) > _WAYS_TO_SHARE:
                ways += [way for way in shared[_WAYS_TO_SHARE:] if all(way[x] == sizes[x] for x in first_loops)]
    # Trimming a factor loses nothing on one axis, but a loop on two may need all of this one.
    return ways + [{loop: units} for loop, size in sizes.items() if size > units]


def _useful_factors(size: int, units: int) -> list[int]:
    """The factors that divide the loop, or are the largest that fit into the axis some number of times; trimmed."""
    factors = range(2, min(size, units) + 1)
    return sorted({_trimmed(n, size) for n in factors if size % n == 0 or units // (units // n) == n})


def _trimmed(factor: int, size: int) -> int:
    """The smallest factor that covers a loop in as few steps as this one does."""
    return ceil_div(size, ceil_div(size, factor))


def _extend(model: CostModel, beam: Array, axis: int, options: Array) -> Array:
    """Every candidate with every option on `axis`, cut down to what is left of each loop."""
    left = np.array(list(model.layer.sizes.values())) / beam.prod(axis=1)
    left = np.ceil(left) if model.allows_ragged_tiles else np.floor(left)
    candidates = np.repeat(beam[:, None], len(options), axis=1)
    candidates[:, :, axis] = np.minimum(options, np.maximum(left, 1)[:, None])
    return candidates.reshape(-1, *beam.shape[1:])


def _best_distinct(candidates: Array, scores: Array) -> Array:
    """The best by each row of scores, in turn. Of mirror images, which tie, the one with the fewest loops stays."""
    loops_used = (candidates > 1).sum(axis=(1, 2))
    rankings: list[list[int]] = []
    for row in scores.round(_SCORE_DIGITS):
        ranked = np.lexsort((loops_used, row))
        _, first_of_each_score = np.unique(row[ranked], return_index=True)
        kept = ranked[first_of_each_score[:BEAM]]
        rankings.append(kept[row[kept] < np.inf].tolist())
    in_turn = [number for number in chain(*zip_longest(*rankings)) if number is not None]
    return candidates[list(dict.fromkeys(in_turn))[:BEAM]]
