"""A mapping: the loops that walk an iteration space, as data.

Loops run from the outside in. Each walks the tile of the enclosing loop of its dimension (or the whole dimension)
in steps of `tile`, so the innermost loop of a dimension has tile 1. A tile need not divide what it walks: the
last one is cut short, or, around a register tile, the shortfall is shared out (49 by 6 is 4 x 6 + 5 x 5).

A mapping speaks of open dimensions at their greatest size, and its loops end at the actual one.
"""

from collections.abc import Mapping as Dictionary
from dataclasses import dataclass
from enum import StrEnum
from math import prod

from ..errors import MappingError
from .rounding import ceil_div

Axis = tuple[str, ...]
"""What a loop walks: one dimension, or several collapsed into one in row-major order."""


class Tag(StrEnum):
    """How a loop's iterations run."""

    SERIAL = "serial"
    THREADED = "threaded"
    """Runs on any thread. Threaded loops come first, and their iterations together are a kernel's blocks."""
    UNROLLED = "unrolled"
    """Written out by the C compiler, which keeps a tile of sums in registers."""
    EXPANDED = "expanded"
    """Written out by afe, so that the iterations share their common parts, and follow the order of their reads."""
    DOT = "dot"
    """Four steps of a sum of bytes, or two of words or floats, in one instruction. It is next to the vector loop."""
    VECTOR = "vector"
    """In the lanes of a vector. Only the last loop can be."""
    SPATIAL = "spatial"
    """Across an accelerator's array of processing elements."""


REGISTER_TAGS = (Tag.UNROLLED, Tag.EXPANDED, Tag.DOT, Tag.VECTOR)
"""The tags of the loops that become straight code."""


@dataclass(frozen=True)
class Loop:
    """One loop, which walks an axis in steps of `tile`."""

    axis: Axis
    tile: int = 1
    tag: Tag = Tag.SERIAL
    holds: tuple[tuple[str, str], ...] = ()
    """Memory boundaries, as (operand, memory): what one run of this whole loop touches stays in that memory."""
    computes: tuple[int, ...] = ()
    """Fused producers, by their place in the kernel: each iteration first computes the part of them that it reads."""
    prefetches: bool = False
    """Whether each iteration fetches, a little at a time, the weights that the next one will read.

    On the vector loop: whether a register tile asks for its results' memory before it starts on their sums.
    On an unrolled loop: whether a register tile asks for the rows that the next one along that axis will read.
    On the innermost loop around a register tile: whether weights in streams are fetched a fixed distance ahead.
    """
    across: str = ""
    """The axis of the array that a spatial loop is on."""
    carries: tuple[int, ...] = ()
    """Those of the producers that it computes whose halos it keeps for the next iteration, if its tiles are equal."""
    prefetches_in: int | None = None
    """The producer, or after them the kernel itself, whose product asks for the tensors of the other parts."""

    @property
    def name(self) -> str:
        return "*".join(self.axis)


def cut(extent: int, tile: int, evenly: bool = False) -> list[tuple[int, int]]:
    """An extent as at most two runs of equal tiles, each given as (count, size).

    The last tile is short; or, `evenly`, the sizes differ by at most one.
    """
    if evenly and extent:
        tiles = ceil_div(extent, tile)
        size, larger = divmod(extent, tiles)
        runs = [(larger, size + 1), (tiles - larger, size)]
    else:
        runs = [(extent // tile, tile), (1, extent % tile)]
    return [(count, size) for count, size in runs if count and size]


@dataclass(frozen=True)
class Mapping:
    """A nest of loops, from the outside in."""

    loops: tuple[Loop, ...]

    def spans(self, sizes: Dictionary[str, int]) -> list[int]:
        """For each loop, the extent that one full run of it covers."""
        extents: dict[Axis, int] = {}
        spans: list[int] = []
        for loop in self.loops:
            whole = prod(sizes[dimension] for dimension in loop.axis)
            spans.append(min(whole, extents.get(loop.axis, whole)))
            extents[loop.axis] = loop.tile
        return spans

    def trips(self, sizes: Dictionary[str, int]) -> list[int]:
        """For each loop, the iterations of one full run."""
        return [ceil_div(span, loop.tile) for loop, span in zip(self.loops, self.spans(sizes), strict=True)]

    def check(self, sizes: Dictionary[str, int], reduced: frozenset[str]) -> None:
        """Raise `MappingError` unless the loops visit each point of the space once, in a way that can run."""
        self._check_cover(sizes, reduced)
        for position, loop in enumerate(self.loops):
            is_reduced = loop.axis[0] in reduced
            if loop.tag is Tag.THREADED and is_reduced:
                raise MappingError(f"loop {loop.name} is a reduction, so it cannot be threaded")
            if loop.tag is Tag.THREADED and any(outer.tag is not Tag.THREADED for outer in self.loops[:position]):
                raise MappingError(f"threaded loop {loop.name} must come before the loops that are not threaded")
            if loop.carries and (loop.tag is not Tag.SERIAL or not set(loop.carries) <= set(loop.computes)):
                raise MappingError(f"loop {loop.name} can carry only producers that it computes, and only if serial")
            if loop.tag is Tag.VECTOR and position != len(self.loops) - 1:
                raise MappingError(f"vector loop {loop.name} must be the last loop")
            if loop.tag in (Tag.VECTOR, Tag.DOT) and loop.tile != 1:
                raise MappingError(f"{loop.tag} loop {loop.name} must have tile 1")
            if loop.tag is Tag.DOT and [inner.tag for inner in self.loops[position + 1 :]] != [Tag.VECTOR]:
                raise MappingError(f"dot loop {loop.name} must come just before the vector loop")

    def _check_cover(self, sizes: Dictionary[str, int], reduced: frozenset[str]) -> None:
        """Check that each dimension lies on one axis, whose innermost loop takes single steps."""
        tiles: dict[Axis, int] = {}
        for loop in self.loops:
            if loop.tile < 1:
                raise MappingError(f"loop {loop.name} has tile {loop.tile}; a tile must be 1 or more")
            tiles[loop.axis] = loop.tile
        walked = [dimension for axis in tiles for dimension in axis]
        for dimension in walked:
            if dimension not in sizes:
                raise MappingError(f"there is no dimension {dimension}; there are {', '.join(sizes) or 'none'}")
            if walked.count(dimension) > 1:
                raise MappingError(f"dimension {dimension} must be collapsed in the same way in all of its loops")
        for dimension, size in sizes.items():
            if size > 1 and dimension not in walked:
                raise MappingError(f"no loop walks dimension {dimension}, of size {size}")
        for axis, tile in tiles.items():
            if tile != 1:
                raise MappingError(f"the innermost loop of {'*'.join(axis)} must have tile 1, not {tile}")
            if len({dimension in reduced for dimension in axis}) > 1:
                raise MappingError(f"{'*'.join(axis)} collapses a reduced dimension with a parallel one")
