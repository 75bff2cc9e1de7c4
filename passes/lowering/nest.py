"""Lowering a CPU kernel: its iteration space and its mapping give a loop nest."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

from ...algebra.index import Index, unravel
from ...algebra.regions import Span
from ...algebra.schedule import Axis
from ...algebra.sizes import Size, as_index, product
from ...algebra.space import Reduce, reads
from ...dialects import loop
from ...dialects.common.tensors import dtype_of
from ...dialects.kernel import KernelOp
from ...errors import MappingError
from ...mapping.cpu.vectors import lanes_of
from ...targets.cpu import InstructionSet
from .accumulate import Accumulation
from .border import fill_border
from .builder import LoopBuilder
from .elements import Elements, Point, Source
from .partial_sums import NestedAccumulation
from .walk import LoopTile, Walker
from .zero_rows import needed_taps


def _over_axes(spans: dict[str, Span], axes: Sequence[Axis]) -> dict[str, Index]:
    """Each dimension's index, in terms of a variable for each axis that counts from the start of the spans."""
    dimensions = {name: span.start for name, span in spans.items()}
    for axis in dict.fromkeys(axes):
        position = Index.variable("*".join(axis), prod(spans[name].extent for name in axis))
        for name, digit in zip(axis, unravel(position, [spans[name].count for name in axis]), strict=True):
            dimensions[name] += digit
    return dimensions


class Nest:
    """Lowers a kernel, or the `region` of a fused producer, into `target`."""

    def __init__(
        self,
        build: LoopBuilder,
        isa: InstructionSet,
        kernel: KernelOp,
        sources: dict[Hashable, Source],
        target: Source,
        region: Sequence[Span] | None = None,
    ):
        if kernel.mapping is None:
            raise MappingError("a kernel has no mapping: run map-loops first")
        self.build, self.isa, self.kernel, self.target = build, isa, kernel, target
        self.space = space = kernel.space()
        self.sizes: dict[str, Size] = {**space.sizes, **space.extents}
        spans = {name: Span.whole(size) for name, size in self.sizes.items()}
        spans.update(zip(space.parallel, region or (), strict=False))
        self.walker = Walker(build, kernel.mapping.data, spans, space.reduced, lanes_of(space, isa))
        dimensions = _over_axes(spans, [step.axis for step in self.walker.loops])
        self.walker.needed = needed_taps(kernel, self.walker.loops, dimensions)
        self.elements = Elements(build, isa, dict(sources), dimensions, space.origins, kernel.keeps_denormals)

    @property
    def blocks(self) -> Size:
        """How many pieces of work the threaded loops make."""
        return product(self.walker.threaded_trips(self.sizes))

    @cached_property
    def _boxes(self) -> Callable[[dict[str, Index]], dict[object, list[Span]]]:
        return self.kernel.box_finder()

    def lower(self, block: Index | None = None) -> None:
        """Write all the loops or, given a block's number, those of that block."""
        walker = self.walker
        if block is not None:
            walker.counters = unravel(block, [as_index(trips) for trips in walker.threaded_trips(self.sizes)])
        shared = len(walker.counters)
        placed = {number for step in walker.loops[shared:] for number in step.computes}

        def in_block(tile: LoopTile) -> None:
            self._compute([number for number in range(len(self.kernel.producers)) if number not in placed], tile)
            self._descend(shared, tile)

        walker.walk(range(shared), walker.whole, in_block)

    def _descend(self, depth: int, tile: LoopTile) -> None:
        """Write the loops from this depth on that are outside the reduction, and the producers that they compute."""
        walker = self.walker
        if depth == len(walker.loops) or walker.is_reduced(depth):
            self._finish(range(depth, len(walker.loops)), tile)
            return
        for inner in walker.iterations(depth, tile):
            self._compute(walker.loops[depth].computes, inner)
            self._descend(depth + 1, inner)

    def _compute(self, numbers: Sequence[int], tile: LoopTile) -> None:
        """Compute the part of some fused producers that a tile reads."""
        if not numbers:
            return
        axes = {axis: span.anywhere(axis) for axis, span in tile.spans.items()}
        parallel = {name: self.elements.dimensions[name].substitute(axes) for name in self.space.parallel}
        for axis, band in tile.bands.items():
            parallel[axis[0]] = band.anywhere(axis[0])
            parallel |= {name: Span.whole(self.sizes[name]).anywhere(name) for name in axis[1:]}
        boxes = self._boxes(parallel)
        for number in sorted(numbers):
            producer = self.kernel.producers[number]
            self.elements.sources[producer.result] = self._compute_box(producer, boxes[producer.result])

    def _compute_box(self, producer: KernelOp, box: Sequence[Span]) -> Source:
        """Compute a part of a producer, and its padding, into a new buffer."""
        layout = producer.box_layout(box)
        buffer = self.build.buffer(
            layout.padded_shape, dtype_of(producer.result), layout, stack_bytes=self.isa.stack_bytes
        )
        box = [self._named(span) for span in box]
        origin = tuple(span.start for span in box)
        if (border := producer.border) is not None:
            inside = [Index.of(span.count) for span in box]
            fill_border(self.build, self.isa, buffer, inside, border.before.data, border.after.data, border.fill_value)
            origin = tuple(start - before for start, before in zip(origin, border.before.data, strict=True))
        part = Source(buffer, layout, origin)
        with self.build.located(producer.location):
            Nest(self.build, self.isa, producer, self.elements.sources, part, box).lower()
        return part

    def _named(self, span: Span) -> Span:
        """The span with a variable for its length, if it is cut short at run time. That keeps later indices simple."""
        if span.length is None or not span.start.terms:
            return span
        return replace(span, length=self.build.let(span.length, span.extent + 1, "length"))

    def _finish(self, depths: Sequence[int], tile: LoopTile) -> None:
        """Run the reduction's loops, if there are any, then the epilogue, and store the results."""
        indices = tuple(Index.variable(name, size) for name, size in self.space.parallel.items())
        reduction = self.space.reduction

        def store(point: Point) -> None:
            self.elements.store(self.target, indices, self.elements.value(self.space.body, point), point)

        if reduction is None:
            store(tile.point())
        elif not depths:
            point = tile.point()
            store(replace(point, given={reduction: self.elements.value(reduction.body, point)}))
        else:
            if self.walker.loops[-1].prefetches:
                self._prefetch_results(depths, tile, indices)
            self._accumulation(reduction).run(depths, tile, self.space.body, store)

    def _accumulation(self, reduction: Reduce) -> Accumulation:
        if (inner := self.space.partial_sum) is not None:
            return NestedAccumulation(reduction, inner, self.walker, self.elements)
        return Accumulation(reduction, self.walker, self.elements)

    def _prefetch_results(self, depths: Sequence[int], tile: LoopTile, indices: tuple[Index, ...]) -> None:
        """Ask for the cache lines that the epilogue will write and read, so that they arrive during the reduction."""
        reduction, elements = self.space.reduction, self.elements
        later = [read for read in self.space.reads if reduction and read not in reads(reduction)]
        sources = [self.target, *(elements.sources[read.operand] for read in later if read.indices == indices)]

        def ask(inner: LoopTile) -> None:
            for source in sources:
                first, _ = inner.point().split(elements.offset(source, indices))
                self.build.insert(self.build.indexed(loop.PrefetchOp, [source.buffer], first))

        self.walker.walk(self.walker.parallel(depths), tile, ask)
