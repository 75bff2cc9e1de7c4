"""Leaving out the rows of a convolution's window that see only zeros, at the top and the bottom of an image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...algebra.index import Index
from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis, Loop
from ...dialects.common.numbers import IntsAttr
from ...dialects.common.tensors import bounds_of
from ...dialects.graph import ConvOp
from ...dialects.kernel import ZERO_ROWS, KernelOp
from .walk import LoopTile, Needed


@dataclass(frozen=True)
class _Window:
    """A convolution along its first spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    """So many of the input's first and last rows are zero."""
    height: int
    """The input's rows, with those."""
    row: Index
    """The result's row, in terms of the loops' axes. It grows with each."""

    def needed(self, tile: LoopTile) -> Needed:
        """The taps that reach the image from any row of a tile."""
        first = self.row.substitute({axis: span.start for axis, span in tile.spans.items()})
        last = self.row.substitute({axis: span.start + (span.extent - 1) for axis, span in tile.spans.items()})
        above = (self.before - last * self.stride).at_least(0)
        below = (first * self.stride + (self.taps - 1) * self.dilation + 1 - (self.height - self.after)).at_least(0)
        leading, trailing = ((rows + (self.dilation - 1)) // self.dilation for rows in (above, below))
        at_an_edge = self.taps - ceil_div(max(self.before, self.after), self.dilation)
        return Needed(leading, self.taps - leading - trailing, max(1, at_an_edge))


def needed_taps(
    kernel: KernelOp, loops: tuple[Loop, ...], dimensions: Mapping[str, Index]
) -> dict[Axis, Callable[[LoopTile], Needed]]:
    """For the axis of a window's rows, a function from a tile to those that it needs; if the kernel has `zero_rows`."""
    for op in kernel.body.block.ops:
        if isinstance(op, ConvOp) and isinstance(zeros := op.attributes.get(ZERO_ROWS), IntsAttr):
            name, window = op.dimensions()[1], op.window
            if name in dimensions and all(name not in loop.axis[1:] for loop in loops):
                before, after = zeros.data
                steps = window.sizes[0], window.strides[0], window.dilations[0]
                return {(f"f{name}",): _Window(*steps, before, after, bounds_of(op.input)[1], dimensions[name]).needed}
    return {}
