"""One mapping for every size of a layer: a stripe and the whole layer differ only in how far their loops run."""

from ....algebra.layer import Layer
from ....algebra.nest import Factor, SpatialMapping, TemporalMapping, extent, unrolls
from ....algebra.rounding import ceil_div


def resized(spatial: SpatialMapping, temporal: TemporalMapping, layer: Layer) -> tuple[SpatialMapping, TemporalMapping]:
    """A mapping with the outer factors of each loop cut down to a layer, or with outermost loops added for it."""
    fitted = SpatialMapping()
    for axis, factors in spatial.items():
        left = {loop: ceil_div(layer.sizes[loop], extent(unrolls(fitted), loop)) for loop in factors}
        fitted[axis] = {loop: min(factor, left[loop]) for loop, factor in factors.items() if left[loop] > 1}

    loops: list[Factor] = []

    def trips_left(loop: str) -> int:
        return ceil_div(layer.sizes[loop], extent(unrolls(fitted), loop) * extent(loops, loop))

    new_cuts = [0]
    for loop, size in temporal.loops:
        if (trips := min(size, trips_left(loop))) > 1:
            loops.append((loop, trips))
        new_cuts.append(len(loops))
    loops += [(loop, trips_left(loop)) for loop in reversed(layer.output.loops) if trips_left(loop) > 1]

    boundaries: dict[str, dict[str, int]] = {}
    for operand, cuts in temporal.boundaries.items():
        *below, home = cuts
        boundaries[operand] = {memory: new_cuts[cuts[memory]] for memory in below} | {home: len(loops)}
    return fitted, TemporalMapping(tuple(loops), boundaries)
