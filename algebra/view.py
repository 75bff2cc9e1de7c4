"""Views of a buffer: what is left of reshapes, transposes and slices when a DMA engine does the addressing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from .layout import Layout
from .rounding import ceil_div

Digits = tuple[tuple[int, int], ...]
"""An axis as in `Layout`: (size, stride) pairs, the most significant first."""

MOST_DIGITS = 2
_SINGLE: Digits = ((1, 0),)
"""An axis of length 1."""


def _merged(digits: Sequence[tuple[int, int]]) -> Digits:
    """The same addresses in the fewest digits."""
    merged: list[tuple[int, int]] = []
    for size, stride in digits:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged) or _SINGLE


def _split(digits: Digits, sizes: Sequence[int]) -> list[Digits] | None:
    """Share digits out among axes of these sizes. Returns None if an axis would end unevenly within a digit."""
    left, axes = list(digits), list[Digits]()
    for needed in sizes:
        taken: list[tuple[int, int]] = []
        while needed > 1:
            size, stride = left.pop(0)
            if size % needed == 0 and size > needed:
                left.insert(0, (size // needed, stride))
                size, stride = needed, stride * (size // needed)
            if needed % size:
                return None
            taken.append((size, stride))
            needed //= size
        axes.append(_merged(taken))
    return axes


@dataclass(frozen=True)
class View:
    """A tensor's place in a buffer, in bytes. A method returns None if two digits an axis cannot say its result."""

    shape: tuple[int, ...]
    axes: tuple[Digits, ...]
    """The digits of an axis may allow more than its length."""
    buffer: Hashable = None
    offset: int = 0
    line: int = 0
    """If the buffer's rows lie in planes of channels, the bytes of one row of a plane."""

    @staticmethod
    def dense(shape: Sequence[int], itemsize: int, buffer: Hashable = None, offset: int = 0) -> View:
        return View.laid_out(shape, Layout.dense(shape), itemsize, buffer, offset)

    @staticmethod
    def laid_out(shape: Sequence[int], layout: Layout, itemsize: int, buffer: Hashable = None, offset: int = 0) -> View:
        axes = tuple(_merged([(size, stride * itemsize) for size, stride in axis]) for axis in layout.axes)
        return View(tuple(shape), axes, buffer, offset)

    @property
    def strides(self) -> list[int]:
        """For each axis, the bytes from one element to the next within a block."""
        return [digits[-1][1] for digits in self.axes]

    @property
    def blocks(self) -> list[int]:
        """For each axis, the elements in one block, or 0 if it has a single digit."""
        return [digits[1][0] if len(digits) > 1 else 0 for digits in self.axes]

    @property
    def jumps(self) -> list[int]:
        """For each axis, the bytes from one block to the next, or 0 if it has a single digit."""
        return [digits[0][1] if len(digits) > 1 else 0 for digits in self.axes]

    def reach(self, itemsize: int) -> range:
        """The bytes from the lowest that it may touch to the highest."""
        jumps = [(size - 1) * stride for digits in self.axes for size, stride in digits]
        low, high = sum(jump for jump in jumps if jump < 0), sum(jump for jump in jumps if jump > 0)
        return range(self.offset + low, self.offset + high + itemsize)

    def cut(self, lengths: Mapping[int, int]) -> View:
        """The first so many elements along some axes."""
        shape, axes = list(self.shape), list(self.axes)
        for axis, length in lengths.items():
            (_, jump), (block, stride) = axes[axis][0], axes[axis][-1]
            digits = [(length, stride)] if length <= block else [(ceil_div(length, block), jump), (block, stride)]
            shape[axis], axes[axis] = length, _merged(digits)
        return View(tuple(shape), tuple(axes), self.buffer, self.offset, self.line)

    def varies(self, axis: int) -> bool:
        """Whether an axis has several elements, and does not just repeat one."""
        return self.shape[axis] > 1 and any(stride for _, stride in self.axes[axis])

    def distinct(self) -> View:
        """The view with one element along each axis that only repeats."""
        return self.cut({axis: 1 for axis in range(len(self.shape)) if not self.varies(axis)})

    def is_dense(self, itemsize: int) -> bool:
        """Whether the elements follow one another in row-major order, with no gaps."""
        size = prod(self.shape)
        flat = self.reshape([size])
        if flat is None:
            return False
        return size == 1 or (flat.blocks == [0] and flat.strides == [itemsize])

    def transpose(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in order), axes=tuple(self.axes[a] for a in order))

    def broadcast(self, shape: Sequence[int]) -> View:
        """The view broadcast to a shape, as in numpy. A repeated axis has stride 0."""
        missing = len(shape) - len(self.shape)
        old = zip((1,) * missing + self.shape, (_SINGLE,) * missing + self.axes, shape, strict=True)
        axes = tuple(digits if length == size else ((size, 0),) for length, digits, size in old)
        return replace(self, shape=tuple(shape), axes=axes)

    def slice(self, ranges: Sequence[range]) -> View | None:
        """Along each axis, a range must stay within one block, or take every element from the start of a block on."""
        offset, axes = self.offset, list[Digits]()
        for picked, digits in zip(ranges, self.axes, strict=True):
            (_, jump), (block, stride) = digits[0], digits[-1]
            number, within = divmod(picked.start, block)
            offset += number * jump + within * stride
            if picked[-1] // block == number:
                axes.append(_merged([(len(picked), stride * picked.step)]))
            elif picked.step == 1 and within == 0:
                axes.append(((ceil_div(len(picked), block), jump), (block, stride)))
            else:
                return None
        return replace(self, shape=tuple(map(len, ranges)), axes=tuple(axes), offset=offset)

    def reshape(self, shape: Sequence[int]) -> View | None:
        old = [(length, digits) for length, digits in zip(self.shape, self.axes, strict=True) if length > 1]
        wanted, found = [size for size in shape if size > 1], list[Digits]()
        while old:
            # Take the fewest axes of each shape that hold the same elements.
            group, sizes = [old.pop(0)], [wanted.pop(0)]
            while (elements := prod(length for length, _ in group)) != prod(sizes):
                if elements < prod(sizes):
                    group.append(old.pop(0))
                else:
                    sizes.append(wanted.pop(0))
            axes = _regrouped([digits for _, digits in group], sizes)
            if axes is None:
                return None
            found += axes
        return replace(self, shape=tuple(shape), axes=tuple(found.pop(0) if size > 1 else _SINGLE for size in shape))


def _regrouped(axes: list[Digits], sizes: Sequence[int]) -> list[Digits] | None:
    """Some neighbouring axes as other axes of the same elements, if two digits each can say them."""
    if len(axes) == len(sizes) == 1:
        parts = axes
    else:
        digits = [digit for axis in axes for digit in axis]
        has_gaps = prod(size for size, _ in digits) != prod(sizes)
        parts = None if has_gaps else _split(_merged(digits), sizes)
    if parts is None or any(len(part) > MOST_DIGITS for part in parts):
        return None
    return parts
