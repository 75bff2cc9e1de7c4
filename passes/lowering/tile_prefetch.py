"""Asking for the tensors of a fused kernel during its largest product, so that its other parts need not wait for them.

A depthwise layer or a transform does too little arithmetic to hide its reads and writes, and a product leaves the
memory idle. So the product asks for what the parts after it will touch in this tile, and those before it in the next.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from xdsl.ir import SSAValue

from ...algebra.index import Index, ravel, unravel
from ...algebra.regions import Reach, Span, operand_box
from ...algebra.rounding import ceil_div
from ...algebra.schedule import REGISTER_TAGS
from ...dialects import loop
from ...dialects.common.tensors import dtype_of, sizes_of
from ...dialects.kernel import KernelOp, value_of
from ...targets.cpu import CACHE_LINE
from .builder import LoopBuilder
from .elements import Source
from .prefetch import prefetching_trips
from .walk import Trip

MAX_LINES_A_TRIP = 2
LEAST_FILL = 0.75
"""Rows count as one run if they fill this share of the distance between them."""


@dataclass(frozen=True)
class Runs:
    """The runs of memory that a box of a tensor lies in."""

    buffer: SSAValue
    first: Index
    length: int
    counts: tuple[int, ...]
    """How many there are along each outer axis."""
    strides: tuple[int, ...]

    @staticmethod
    def of(source: Source, box: Sequence[Span]) -> "Runs":
        axes = [(span.extent, digits[-1][1]) for span, digits in zip(box, source.layout.axes, strict=True)]
        axes = [(extent, stride) for extent, stride in axes if extent > 1]
        length = 1
        while axes and length >= axes[-1][1] * LEAST_FILL:
            extent, stride = axes.pop()
            length += (extent - 1) * stride
        first = source.offset(tuple(span.start for span in box))
        return Runs(source.buffer, first, length, tuple(n for n, _ in axes), tuple(stride for _, stride in axes))

    def prefetch(self, build: LoopBuilder, trips: Sequence[Trip]) -> None:
        """Ask for one trip's share."""
        numbers, counts = prefetching_trips(trips)
        line, runs = CACHE_LINE // dtype_of(self.buffer).itemsize, prod(self.counts)
        trips_a_run = prod(counts) // runs
        if trips_a_run == 0:
            return
        run, part = ravel(numbers, counts).divide(Index.of(trips_a_run))
        share = ceil_div(self.length, trips_a_run)
        places = zip(unravel(run, self.counts), self.strides, strict=True)
        start = self.first + Index.sum(place * stride for place, stride in places) + part * share
        for offset in range(0, share, line)[:MAX_LINES_A_TRIP]:
            build.insert(build.indexed(loop.PrefetchOp, [self.buffer], start + offset))


def _prefetches_for_itself(kernel: KernelOp) -> bool:
    loops = kernel.mapping.data.loops if kernel.mapping is not None else ()
    return any(step.prefetches and step.tag in REGISTER_TAGS for step in loops)


def runs_to_prefetch(
    kernel: KernelOp,
    product: int,
    sources: Mapping[Hashable, Source],
    target: Source,
    boxes: Mapping[object, Sequence[Span]],
    next_boxes: Mapping[object, Sequence[Span]],
) -> Iterator[Runs]:
    """What the parts of a kernel will touch after the one numbered `product`. The boxes include the kernel's own."""
    parts, found = [*kernel.producers, kernel], set[SSAValue]()
    for number, part in enumerate(parts):
        if number == product or _prefetches_for_itself(part):
            continue
        space, box = part.space(), (boxes if number > product else next_boxes)[part.result]
        reach = Reach(space)
        for operand in dict.fromkeys(map(value_of, space.reads)):
            if operand in found or operand not in kernel.inputs or sources[operand].layout.strides is None:
                continue
            read = operand_box(reach, box, operand, sizes_of(operand))
            is_moving = any(span.start.terms for span in read[:-1])
            if is_moving:
                found.add(operand)
                yield Runs.of(sources[operand], read)
        if part is kernel:
            yield Runs.of(target, box)
