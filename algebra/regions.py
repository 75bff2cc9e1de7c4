"""Bounds inference: which part of an operand a tile of an iteration space reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from ..targets.cpu import ALIASING_BYTES, CACHE_LINE
from .index import Index, unravel
from .layout import Layout
from .rounding import round_up
from .schedule import Loop, cut
from .sizes import OpenSize, Size, as_index, greatest
from .space import Lookup, PartialSum, Space

LONG_ROW_LINES = 4
"""Rounding up a longer row takes less than a quarter more memory."""
_RANGING = "~"
"""The prefix of a variable that runs over a tile. Other variables say which tile it is."""


@dataclass(frozen=True)
class Span:
    """`extent` consecutive indices, or only the first `length` of them, if that is settled at run time."""

    start: Index
    extent: int
    length: Index | None = None

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(size: Size) -> "Span":
        """All of an axis."""
        return Span.of(Index(), greatest(size), as_index(size))

    @staticmethod
    def of(start: Index, extent: int, length: Index) -> "Span":
        """A span whose length may have turned out to be a number."""
        return Span(start, extent, length) if length.terms else Span(start, length.constant)

    @property
    def count(self) -> Index | int:
        """How many indices it has."""
        return self.extent if self.length is None else self.length

    def anywhere(self, name: str) -> Index:
        """Any index in the span. The variable's name marks it as one that `cover` is to range over."""
        return self.start + Index.variable(ranging(name), self.extent)


def ranging(name: str) -> str:
    """The variable that `Span.anywhere` makes for a name."""
    return _RANGING + name


def hull(indices: Iterable[Index]) -> Span | None:
    """A tile with its halo: the least span that holds every value of some indices, wherever the axis ends.

    Returns None if they move apart from one tile to the next.
    """
    parts = [index.partition(name for name in index.variables if name.startswith(_RANGING)) for index in indices]
    bases = {Index(fixed.terms) for fixed, _ in parts}
    if len(bases) != 1:
        return None
    low = min(fixed.constant + moving.low for fixed, moving in parts)
    high = max(fixed.constant + moving.high for fixed, moving in parts)
    return Span(bases.pop() + low, high - low + 1)


def cover(indices: Iterable[Index], size: Size) -> Span:
    """A span inside an axis of this size, which holds every value that the indices take in that axis.

    Near the axis's end it slides inwards and keeps its extent, so that all tiles can share one piece of code.
    On an open axis, which may be shorter than any tile, it is cut short instead.
    """
    needed = hull(indices)
    if needed is None or needed.extent >= greatest(size):
        return Span.whole(size)
    start, extent = needed.start.at_least(0), needed.extent
    if isinstance(size, OpenSize):
        return Span.of(start, extent, (as_index(size) - start).at_most(extent).at_least(0))
    return Span(start.at_most(size - extent), extent)


def tiles_of(loops: Sequence[Loop], sizes: Mapping[str, int]) -> Iterator[dict[str, Index]]:
    """For each shape of tile that some outer loops visit, any point of any such tile, by dimension."""
    whole = {loop.axis: Span(Index(), prod(sizes[name] for name in loop.axis)) for loop in loops}
    tiles = [whole]
    for depth, loop in enumerate(loops):
        tiles = [tile | {loop.axis: part} for tile in tiles for part in _parts(tile[loop.axis], loop.tile, str(depth))]
    for tile in tiles:
        point = {name: Span(Index(), size).anywhere(name) for name, size in sizes.items()}
        for axis, span in tile.items():
            point.update(zip(axis, unravel(span.anywhere(axis[0]), [sizes[name] for name in axis]), strict=True))
        yield point


def _parts(span: Span, tile: int, counter: str) -> Iterator[Span]:
    """The span's whole tiles, as one span that moves with the counter, and then its short tile."""
    start = span.start
    for count, extent in cut(span.extent, tile):
        yield Span(start + Index.variable(counter, count) * extent, extent)
        start += count * extent


class Reach:
    """The indices at which a space reads each axis of each operand, with its reductions and lookups ranging freely."""

    def __init__(self, space: Space):
        self.space = space
        inner = {node.variable: node.size for node in space.nodes if isinstance(node, Lookup | PartialSum)}
        free = {name: Span(Index(), size).anywhere(name) for name, size in (space.reduced | inner).items()}
        self.indices: dict[tuple[object, int], set[Index]] = defaultdict(set)
        for read in space.reads:
            for axis, index in enumerate(read.indices):
                self.indices[read.operand, axis].add(index)
        for key, indices in self.indices.items():
            self.indices[key] = {index.substitute(free) for index in _extremes(indices)}


def _extremes(indices: Iterable[Index]) -> list[Index]:
    """The least and the greatest of each group of indices that differ only by a constant."""
    ordered = sorted(indices, key=lambda index: index.constant)
    greatest = {index.terms: index for index in ordered}
    least = {index.terms: index for index in reversed(ordered)}
    return [*greatest.values(), *least.values()]


def needed_regions(
    root: Reach, parallel: Mapping[str, Index], producers: Sequence[tuple[object, Reach]]
) -> dict[object, list[Span]]:
    """The box of each producer that a tile of the root needs, directly or through later producers."""
    readers = [(root, parallel)]
    regions: dict[object, list[Span]] = {}
    for operand, producer in reversed(producers):
        sizes = {**producer.space.parallel, **producer.space.parallel_extents}
        box: list[Span] = []
        for axis, size in enumerate(sizes.values()):
            read = [index.substitute(at) for reader, at in readers for index in reader.indices.get((operand, axis), ())]
            box.append(cover(read, size))
        regions[operand] = box
        readers.append((producer, {name: span.anywhere(name) for name, span in zip(sizes, box, strict=True)}))
    return regions


def operand_box(reader: Reach, box: Sequence[Span], operand: object, shape: Sequence[Size]) -> list[Span]:
    """The box of an operand of this shape that a box of its reader needs."""
    at = {name: span.anywhere(name) for name, span in zip(reader.space.parallel, box, strict=True)}
    return [
        cover([index.substitute(at) for index in reader.indices[operand, axis]], size)
        for axis, size in enumerate(shape)
    ]


def sliding_axis(box: Sequence[Span], counter: str) -> int | None:
    """The axis along which a box moves with a counter, if there is just one, and the box is flat before it."""
    moving = [axis for axis, span in enumerate(box) if counter in span.start.variables]
    if len(moving) != 1 or any(span.length is not None for span in box):
        return None
    return moving[0] if all(span.extent == 1 for span in box[: moving[0]]) else None


def aligned_row(length: int, itemsize: int) -> int:
    """The stride of a long row, rounded up to whole cache lines, so that no vector of it straddles two."""
    line = CACHE_LINE // itemsize
    return round_up(length, line) if length > LONG_ROW_LINES * line else length


def tile_layout(shape: Sequence[Size], itemsize: int, aligns_rows: bool = False) -> Layout:
    """The layout of a producer's box: dense, unless planes, or a matrix's rows, would fight over cache sets.

    Open rows, and Winograd's planes, get their greatest room: straight code reads many, and wants constant offsets.
    """
    line = CACHE_LINE // itemsize
    strides: list[Size] = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        stride = strides[axis + 1] * shape[axis + 1]
        is_plane, is_matrix_row = axis < len(shape) - 3, len(shape) == 2
        if isinstance(stride, OpenSize) and (axis == len(shape) - 2 or axis < len(shape) - 4):
            stride = round_up(greatest(stride), 2 * line) + line  # An odd number of lines spreads over all sets.
        if aligns_rows and axis == len(shape) - 2 and isinstance(stride, int):
            stride = aligned_row(stride, itemsize)
        is_crowded = not isinstance(stride, OpenSize) and stride * itemsize % ALIASING_BYTES == 0
        if greatest(shape[axis]) > 1 and (is_plane or is_matrix_row) and is_crowded:
            stride += line
        strides[axis] = stride
    return Layout.strided(shape, strides)
