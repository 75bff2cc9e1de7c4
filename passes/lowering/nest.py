"""Lowering a CPU kernel: its iteration space and its mapping give a loop nest."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod

from xdsl.ir import SSAValue

from ...algebra.index import Index, unravel
from ...algebra.regions import Span, cover, sliding_axis
from ...algebra.schedule import Axis, Tag
from ...algebra.sizes import Size, as_index, product
from ...algebra.space import Reduce, float_factors, reads
from ...dialects import loop
from ...dialects.common.tensors import dtype_of
from ...dialects.kernel import KernelOp
from ...errors import MappingError
from ...mapping.cpu.vectors import lanes_of
from ...targets.cpu import CACHE_LINE, InstructionSet
from .accumulate import Accumulation
from .border import fill_border
from .builder import LoopBuilder
from .elements import Elements, Point, Source
from .halos import carry_halo
from .pairs import PairedAccumulation
from .partial_sums import NestedAccumulation
from .tile_prefetch import Runs, runs_to_prefetch
from .walk import LoopTile, Walker
from .zero_rows import needed_taps

_TRIP = "trip"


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
        wanted: Sequence[Runs] = (),
    ):
        """`wanted` is memory of the kernel around this producer, for which its register tiles are to ask."""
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
        self.wanted = wanted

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
        step = walker.loops[depth]
        span = tile.spans[step.name]
        if step.carries and span.length is None and span.extent % step.tile == 0:
            self._descend_with_halos(depth, tile)
            return
        for inner in walker.iterations(depth, tile):
            self._compute(step.computes, inner)
            self._descend(depth + 1, inner)

    def _descend_with_halos(self, depth: int, tile: LoopTile) -> None:
        """`_descend`, for a loop of equal tiles that carries producers. Their buffers outlive its iterations."""
        step = self.walker.loops[depth]
        span = tile.spans[step.name]

        def boxes_at(trip: Index) -> dict[object, list[Span]]:
            spans = tile.spans | {step.name: Span(span.start + trip * step.tile, step.tile)}
            return self._boxes_of(replace(tile, spans=spans))

        carried: dict[KernelOp, tuple[SSAValue, int]] = {}
        any_boxes = boxes_at(Index.variable(_TRIP, span.extent // step.tile))
        for producer in (self.kernel.producers[number] for number in step.carries):
            box = any_boxes[producer.result]
            if (axis := sliding_axis(box, _TRIP)) is not None:
                carried[producer] = self._new_buffer(producer, box), axis

        for inner in self.walker.iterations(depth, tile):
            trip = inner.trips[-1].number
            boxes, earlier_boxes = boxes_at(trip), boxes_at((trip - 1).at_least(0))
            for producer in (self.kernel.producers[number] for number in sorted(step.computes)):
                box = boxes[producer.result]
                if producer not in carried:
                    self._compute_box(producer, box, inner)
                    continue
                buffer, axis = carried[producer]
                part = self._holding(buffer, producer, box)
                shift = box[axis].start - earlier_boxes[producer.result][axis].start
                self._fill(producer, part, carry_halo(self.build, self.isa, part, box, axis, shift, trip), inner)
            self._descend(depth + 1, inner)

    def _boxes_of(self, tile: LoopTile) -> dict[object, list[Span]]:
        """The part of each fused producer that a tile reads, and of the kernel's result that it writes."""
        axes = {axis: span.anywhere(axis) for axis, span in tile.spans.items()}
        parallel = {name: self.elements.dimensions[name].substitute(axes) for name in self.space.parallel}
        for axis, band in tile.bands.items():
            parallel[axis[0]] = band.anywhere(axis[0])
            parallel |= {name: Span.whole(self.sizes[name]).anywhere(name) for name in axis[1:]}
        own = [cover([parallel[name]], self.sizes[name]) for name in self.space.parallel]
        return self._boxes(parallel) | {self.kernel.result: own}

    def _wanted_in(self, part: KernelOp, tile: LoopTile) -> tuple[list[Runs], int]:
        """What a producer, or the kernel itself, is to prefetch in a tile; and how many loops lie around its share."""
        number = [*self.kernel.producers, self.kernel].index(part)
        for depth, (step, trip) in enumerate(zip(self.walker.loops, tile.trips, strict=False)):
            if step.prefetches_in == number and not self.space.extents:
                span = trip.spans[step.name]
                following = trip.spans | {step.name: replace(span, start=span.start + span.extent)}
                boxes = self._boxes_of(LoopTile(trip.spans)), self._boxes_of(LoopTile(following))
                wanted = runs_to_prefetch(self.kernel, number, self.elements.sources, self.target, *boxes)
                return list(wanted), depth + 1
        return [], 0

    def _compute(self, numbers: Sequence[int], tile: LoopTile) -> None:
        """Compute the part of some fused producers that a tile reads."""
        if not numbers:
            return
        boxes = self._boxes_of(tile)
        for number in sorted(numbers):
            producer = self.kernel.producers[number]
            self._compute_box(producer, boxes[producer.result], tile)

    def _compute_box(self, producer: KernelOp, box: Sequence[Span], tile: LoopTile) -> None:
        """Compute the part of a producer that a tile reads into a new buffer."""
        box = [self._named(span) for span in box]
        self._fill(producer, self._holding(self._new_buffer(producer, box), producer, box), box, tile)

    def _new_buffer(self, producer: KernelOp, box: Sequence[Span]) -> SSAValue:
        """A buffer for a part of a producer, with its padding filled in."""
        layout = producer.box_layout(box)
        buffer = self.build.buffer(
            layout.padded_shape, dtype_of(producer.result), layout, stack_bytes=self.isa.stack_bytes
        )
        if (border := producer.border) is not None:
            inside = [Index.of(span.count) for span in box]
            fill_border(self.build, self.isa, buffer, inside, border.before.data, border.after.data, border.fill_value)
        return buffer

    def _holding(self, buffer: SSAValue, producer: KernelOp, box: Sequence[Span]) -> Source:
        """A buffer as the place of this part of a producer."""
        origin = tuple(span.start for span in box)
        if (border := producer.border) is not None:
            origin = tuple(start - before for start, before in zip(origin, border.before.data, strict=True))
        return Source(buffer, producer.box_layout(box), origin)

    def _fill(self, producer: KernelOp, part: Source, region: Sequence[Span], tile: LoopTile) -> None:
        """Compute a region of a producer, where later loops will read it."""
        wanted, _ = self._wanted_in(producer, tile)
        with self.build.located(producer.location):
            Nest(self.build, self.isa, producer, self.elements.sources, part, region, wanted).lower()
        self.elements.sources[producer.result] = part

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
            self._accumulation(reduction, tile).run(depths, tile, self.space.body, store)

    def _accumulation(self, reduction: Reduce, tile: LoopTile) -> Accumulation:
        wanted, outer_loops = (self.wanted, 0) if self.wanted else self._wanted_in(self.kernel, tile)

        def prefetch(inner: LoopTile) -> None:
            for runs in wanted:
                runs.prefetch(self.build, inner.trips[outer_loops:])

        if (inner := self.space.partial_sum) is not None:
            return NestedAccumulation(reduction, inner, self.walker, self.elements)
        has_dot = any(step.tag is Tag.DOT for step in self.walker.loops)
        is_paired = has_dot and float_factors(reduction) and not self.walker.is_reduced(len(self.walker.loops) - 1)
        kind = PairedAccumulation if is_paired else Accumulation
        return kind(reduction, self.walker, self.elements, prefetch)

    def _prefetch_results(self, depths: Sequence[int], tile: LoopTile, indices: tuple[Index, ...]) -> None:
        """Ask for the cache lines that the epilogue will write and read, so that they arrive during the reduction."""
        reduction, elements = self.space.reduction, self.elements
        later = [read for read in self.space.reads if reduction and read not in reads(reduction)]
        sources = [self.target, *(elements.sources[read.operand] for read in later if read.indices == indices)]

        def ask(inner: LoopTile) -> None:
            for source in sources:
                first, _ = inner.point().split(elements.offset(source, indices))
                self.build.insert(self.build.indexed(loop.PrefetchOp, [source.buffer], first))

        # Narrow results fill a cache line only with several vectors.
        lanes, parallel = self.walker.loops[-1].name, self.walker.parallel(depths)
        if tile.spans[lanes].extent * max(dtype_of(source.buffer).itemsize for source in sources) <= CACHE_LINE:
            parallel = [depth for depth in parallel if self.walker.loops[depth].name != lanes]
        self.walker.walk(parallel, tile, ask)
