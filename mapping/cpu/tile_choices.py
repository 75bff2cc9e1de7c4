"""The tiles that are tried for a kernel with fused producers."""

from collections.abc import Iterator
from itertools import product
from math import prod

from ...algebra.rounding import ceil_div, round_up
from .access import Extents
from .parts import REGISTER_AXES, Part
from .vectors import FEW_CHANNELS

BAND_ROWS = (1, 2, 4, 5, 7, 8, 10, 14, 16, 20, 28, 30, 32, 40, 64, 80, 256, 1024)
"""The extents tried for an outer dimension."""
SLICE_WIDTHS = (32, 48, 64, 128, 256, 1024, 4096)
"""The extents tried for the last dimension. They keep vectors aligned."""
TALL_BAND_ROWS = (64, 128, 256, 512)
"""The most rows tried for a band that is sliced too."""
PATCH_ROWS = (1, 2, 4)
PATCH_COLUMNS = (14, 16, 20, 24, 28)
"""About one or two register tiles of a depthwise layer."""
LEAST_SLICED_BAND = 4


def families(root: Part) -> Iterator[list[Extents]]:
    """Lists of growing tiles: bands of rows along each outer dimension, slices of the last, and the uncut whole."""
    dimensions = [(name, size) for name, size in root.space.parallel.items() if size > 1]
    thinnest: Extents = {}
    for name, size in dimensions[:-1]:
        period = root.periods.get(name, 1)
        yield [thinnest | {name: rows} for rows in BAND_ROWS if rows < size and rows % period == 0]
        is_few_planes = not thinnest and size <= FEW_CHANNELS and len(dimensions) == REGISTER_AXES + 1
        if not is_few_planes or root.space.reduction is not None:  # An image's planes are made from the same pixels.
            thinnest[name] = min(size, period)

    if dimensions:
        name, size = dimensions[-1]
        slices = [{name: width} for width in SLICE_WIDTHS if width < size and size % width == 0]
        yield slices
        # A slice of a large image can be too much for the cache, where a band of all channels is mostly halo.
        if slices and len(dimensions) > 2 and not root.periods:
            outer, height = dimensions[0]
            bands = [rows for rows in BAND_ROWS if LEAST_SLICED_BAND <= rows < height and height % rows == 0]
            yield [{outer: rows} | slices[0] for rows in bands]
    yield [{}]


def patches_of_an_image(root: Part) -> Iterator[Extents]:
    """Growing patches of a few rows and columns, if the space is one image. They may fit the first cache."""
    outer = [(name, size) for name, size in root.space.parallel.items() if size > 1][:-1]
    if len(outer) != 2 or root.periods:
        return
    (down, height), (across, width) = outer
    patches = [(rows, columns) for rows, columns in product(PATCH_ROWS, PATCH_COLUMNS) if columns < width]
    for rows, columns in sorted(patches, key=prod):
        if height % rows == 0 and width % columns == 0:
            yield {down: rows, across: columns}


def blocks_of_a_matrix(root: Part) -> Iterator[Extents]:
    """Tall bands cut into slices, if the space is a long matrix, or the planes of one."""
    *outer, last = root.space.parallel
    lengths = {name: size for name in outer if (size := root.space.parallel[name]) > root.periods.get(name, 1)}
    if len(lengths) != 1:
        return
    ((name, rows),), columns = lengths.items(), root.space.parallel[last]
    bands = {round_up(ceil_div(rows, ceil_div(rows, most)), root.periods.get(name, 1)) for most in TALL_BAND_ROWS}
    for band, width in product(sorted(bands), SLICE_WIDTHS):
        if band < rows and width < columns and columns % width == 0:
            yield {name: band, last: width}
