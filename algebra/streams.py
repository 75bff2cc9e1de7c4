"""A layout for weights that a run reads once, from memory.

A core reads memory faster from several distant places at once than from one. So the columns of a matrix are cut into
panels one vector wide, and the panels are dealt out to a few *streams*, each of which is one stretch of memory:

    stream 0:   panel 0   panel 4   panel 8  ...
    stream 1:   panel 1   panel 5   panel 9  ...        a tile of four neighbouring vectors reads on in all four
    ...

Any register tile can read this layout, so products with any number of rows share one copy of their weights.
"""

from collections.abc import Sequence
from math import prod

from .layout import Layout
from .rounding import ceil_div

_DIGITS = 3
"""The digits of the dealt axis: the round, the stream and the lane."""
_MOST_PADDING = 1 / 32


def streamed_layout(shape: Sequence[int], axis: int, lanes: int, most_streams: int) -> Layout:
    """The layout of a tensor whose vectors lie along `axis`. It has as many streams as need little padding."""
    panels = ceil_div(shape[axis], lanes)
    streams = next(count for count in range(most_streams, 0, -1) if -panels % count <= panels * _MOST_PADDING)
    rounds, panel = ceil_div(panels, streams), lanes * prod(shape) // shape[axis]

    others = [other for other in range(len(shape)) if other != axis]
    axes: list[tuple[tuple[int, int], ...]] = []
    for position, other in enumerate(others):
        axes.append(((shape[other], lanes * prod(shape[later] for later in others[position + 1 :])),))
    axes.insert(axis, ((rounds, panel), (streams, rounds * panel), (lanes, 1)))
    return Layout(tuple(axes))


def streams_of(layout: Layout) -> int:
    """The number of streams in a layout, or 0 if it is of another kind."""
    for digits in layout.axes:
        if len(digits) == _DIGITS:
            (_, round_stride), (streams, stream_stride), _ = digits
            if stream_stride >= round_stride:  # In other layouts, an earlier digit has the greater stride.
                return streams
    return 0
