"""One read or write of a kernel, and how much memory it touches over a tile of the iteration space."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

from ...algebra.index import Index
from ...algebra.rounding import round_up
from ...algebra.schedule import Axis
from ...targets.cpu import CACHE_LINE

Extents = dict[str, int]
"""A tile's extent in each dimension."""


@dataclass(frozen=True)
class MemoryAccess:
    indices: tuple[Index, ...]
    """One for each axis of the tensor."""
    offset: Index
    """In elements, from the start of the tensor's buffer."""
    itemsize: int
    is_packable: bool
    """Whether it reads a constant that will be laid out to suit the mapping."""
    is_reduced: bool
    """Whether it is made inside the reduction."""
    positions: tuple[tuple[str, int], ...] | None = None
    """If an index is looked up in data: the dimensions, with their sizes, on which the indices depend in the end."""

    def uses(self, axis: Axis) -> bool:
        return any(name in self.offset.variables for name in axis)

    def stride(self, axis: Axis) -> int | None:
        """The elements between neighbours along an axis's innermost dimension, or None if that varies."""
        return self.offset.stride(axis[-1])

    def lane_stride(self, axis: Axis) -> int | None:
        """The elements between the lanes of a vector that lies along an axis. Packing makes those neighbours."""
        if self.is_packable:
            return 1 if self.uses(axis) else 0
        return self.stride(axis)

    @property
    def total_bytes(self) -> int:
        return self.bytes({})

    def bytes(self, extents: Extents) -> int:
        """The bytes that a tile touches, in whole cache lines. It spans the dimensions that are not given."""
        counts = [_values_taken(index, extents) for index in self.indices if index.terms]
        *outer, row = counts or [1]
        is_contiguous = self.is_packable or self._has_short_rows
        spanned = prod(outer) * round_up(row * self._element_bytes, 1 if is_contiguous else CACHE_LINE)
        return spanned if self.positions is None else min(spanned, self._looked_up_bytes(self.positions, extents))

    def _looked_up_bytes(self, positions: tuple[tuple[str, int], ...], extents: Extents) -> int:
        """A looked-up index may span its whole axis, but takes only one value at each point of the tile."""
        row = scattered = 1
        for name, size in positions:
            if self.offset.stride(name) == 1:
                row *= extents.get(name, size)
            else:
                scattered *= extents.get(name, size)
        return scattered * round_up(row * self.itemsize, CACHE_LINE)

    def runs(self, extents: Extents) -> float:
        """How many separate stretches of memory a tile touches. A hardware prefetcher starts afresh on each."""
        if self.is_packable:
            return 1
        run_bytes = self.itemsize
        for stride, name in self._mean_strides:
            if stride * self.itemsize <= run_bytes + CACHE_LINE:
                run_bytes += (extents.get(name, 1) - 1) * stride * self.itemsize
        return max(1, self.bytes(extents) / max(run_bytes, CACHE_LINE))

    @cached_property
    def _mean_strides(self) -> list[tuple[int, str]]:
        """Each dimension's mean step in elements, with its name; the smallest first."""
        origin = dict.fromkeys(self.offset.variables, 0)
        first = self.offset.evaluate(origin)
        strides: list[tuple[int, str]] = []
        for name, size in self.offset.variables.items():
            last = self.offset.evaluate(origin | {name: size - 1})
            strides.append((abs(last - first) // (size - 1), name))
        return sorted(strides)

    @cached_property
    def _element_bytes(self) -> int:
        """What an element takes of a cache, with the gap to the next, if a slice has no two that are neighbours."""
        if self.is_reduced:
            return self.itemsize
        least_stride = min((abs(self.offset.stride(name) or 1) for name in self.offset.variables), default=1)
        return min(least_stride * self.itemsize, CACHE_LINE)

    @cached_property
    def _has_short_rows(self) -> bool:
        """Whether several rows of the tensor share a cache line."""
        return not self.indices or (self.indices[-1].high + 1) * self.itemsize < CACHE_LINE


def _values_taken(index: Index, extents: Extents) -> int:
    """At most how many different values an index takes over a tile."""
    sizes = {name: extents.get(name, size) for name, size in index.variables.items()}
    reach = 1 + sum(abs(index.stride(name) or 1) * (size - 1) for name, size in sizes.items())
    return min(prod(sizes.values()), reach, index.high - index.low + 1)
