"""Carrying the halo of a fused producer from one tile to the next, so that it is not computed again.

tile 0 holds rows   0 1 2 3 4 5
tile 1 holds rows           4 5 6 7 8 9      4 and 5 move to the start of the buffer, and 6 to 9 are computed
"""

from collections.abc import Sequence
from dataclasses import replace

from ...algebra.index import Index
from ...algebra.regions import Span
from ...algebra.sizes import greatest
from ...dialects.common.tensors import dtype_of
from ...targets.cpu import InstructionSet
from .builder import LoopBuilder
from .elements import Source
from .runs import vectors


def carry_halo(
    build: LoopBuilder, isa: InstructionSet, part: Source, box: Sequence[Span], axis: int, shift: Index, trip: Index
) -> list[Span]:
    """Move what a box shares with the one before it, and return the rest, which is yet to be computed.

    `part` is the buffer as it is to hold `box`, which lies `shift` further along an axis. Trip 0 has no box before it.
    """
    span, stride = box[axis], greatest(part.layout.steps[axis])
    shift = build.let(shift.at_most(span.extent), span.extent + 1, "shift")
    kept = build.let((span.extent - shift) * trip.at_most(1), span.extent + 1, "kept")

    # The axes before this one are one element thick, so each row is a single run, with its borders.
    first_row = part.offset((*(outer.start for outer in box[: axis + 1]), *part.origin[axis + 1 :]))
    row_length = 1 + sum((size - 1) * step for digits in part.layout.axes[axis + 1 :] for size, step in digits)
    with build.loop(kept, "row") as row:
        for at, lanes in vectors(build, isa, dtype_of(part.buffer), row_length):
            target = first_row + row * stride + at
            build.store(part.buffer, target, build.load(part.buffer, target + shift * stride, lanes), lanes)

    rest = replace(span, start=span.start + kept, length=span.extent - kept)
    return [*box[:axis], rest, *box[axis + 1 :]]
