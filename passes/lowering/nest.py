"""The one lowering: an iteration space and a mapping give a loop nest."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...dialects import apu, loop
from ...dialects.functions import BOOL, apply
from ...dialects.kernel import KernelOp
from ...dialects.numbers import WordAttr
from ...dialects.tensors import dtype_of
from ...errors import MappingError
from ...mapping.index import Index, ravel, unravel
from ...mapping.regions import Reach, Span, needed_regions
from ...mapping.schedule import Loop, Mapping, Tag, cut
from ...mapping.space import Apply, Formula, Reduce, byte_factors, identity, reads
from ...mapping.vectors import CACHE_LINE, lanes_of
from ...targets.cpu import InstructionSet
from .border import fill_border
from .builder import SCALAR, Lanes, LoopBuilder, value_type
from .dot import dot_instruction
from .elements import LANE, Elements, Point, Source

MAX_UNROLL = 64
MAX_PREFETCHES = 8
INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Trip:
    """One iteration of a loop."""

    number: Index
    count: int
    tile: dict[str, Span]


@dataclass(frozen=True)
class Tile:
    """The part of the space that the loops so far have picked."""

    spans: dict[str, Span]
    """By the name of each axis."""
    lanes: Lanes = SCALAR
    trips: tuple[Trip, ...] = ()

    def narrowed(self, axis: str, span: Span, trip: Index, trips: int) -> "Tile":
        spans = self.spans | {axis: span}
        return Tile(spans, self.lanes, (*self.trips, Trip(trip, trips, spans)))

    def point(self) -> Point:
        return Point({axis: span.start for axis, span in self.spans.items()}, self.lanes)


Body = Callable[[Tile], None]


@dataclass(frozen=True)
class Sums:
    """The accumulators of a tile, with the vector axis last."""

    buffer: SSAValue
    offset: Index
    """Over the parallel axes."""
    has_whole_vectors: bool
    """Whether a short vector may be accessed at full width, which lets it stay in a register."""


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
        region = region or [Span(Index(), size) for size in space.parallel.values()]
        spans = dict(zip(space.parallel, region, strict=True)) | {n: Span(Index(), s) for n, s in space.reduced.items()}
        sizes = {name: span.extent for name, span in spans.items()}
        self.loops, self.width = _with_vector_width(kernel.mapping.data, sizes, lanes_of(space, isa))
        self.most_trips = Mapping(self.loops).trips(sizes)

        self.whole = Tile({step.name: Span(Index(), prod(map(sizes.__getitem__, step.axis))) for step in self.loops})
        dimensions = {name: span.start for name, span in spans.items()}
        for axis in {step.axis for step in self.loops}:
            shape = [sizes[name] for name in axis]
            for name, digit in zip(axis, unravel(Index.variable("*".join(axis), prod(shape)), shape), strict=True):
                dimensions[name] += digit
        self.elements = Elements(build, isa, dict(sources), dimensions, space.origins)

    @property
    def blocks(self) -> int:
        return prod(self._threaded_trips())

    def _threaded_trips(self) -> list[int]:
        return [trips for step, trips in zip(self.loops, self.most_trips, strict=True) if step.tag is Tag.THREADED]

    def lower(self, block: Index | None = None) -> None:
        """Given a block's number, only that block."""
        trips = self._threaded_trips() if block is not None else []
        self.counters = [] if block is None else unravel(block, trips)
        placed = {number for step in self.loops[len(trips) :] for number in step.computes}
        unplaced = [number for number in range(len(self.kernel.producers)) if number not in placed]
        end = next((depth for depth in range(len(self.loops)) if self._is_reduced(depth)), len(self.loops))

        def in_block(tile: Tile) -> None:
            self._compute(unplaced, tile)
            self._walk(range(len(trips), end), tile, lambda inner: self._finish(range(end, len(self.loops)), inner))

        self._walk(range(len(trips)), self.whole, in_block)

    def _is_reduced(self, depth: int) -> bool:
        return self.loops[depth].axis[0] in self.space.reduced

    def _walk(self, depths: Sequence[int], tile: Tile, body: Body) -> None:
        if not depths:
            body(tile)
            return
        for inner in self._iterations(depths[0], tile):
            if depths[0] >= len(self.counters):
                self._compute(self.loops[depths[0]].computes, inner)
            self._walk(depths[1:], inner, body)

    def _iterations(self, depth: int, tile: Tile) -> Iterator[Tile]:
        """Yields with the builder inside each copy of the loop's body: one for each size of tile, unless expanded."""
        step = self.loops[depth]
        span, name = tile.spans[step.name], "_".join(step.axis)
        if step.tag is Tag.VECTOR:
            lanes = Span(span.start + Index.variable(LANE, span.extent), 1)
            yield Tile(tile.spans | {step.name: lanes}, Lanes(self.width, span.extent), tile.trips)
            return
        if step.tag is Tag.DOT:
            yield tile
            return
        inner = next((other for other in self.loops[depth + 1 :] if other.axis == step.axis), None)
        is_register_tile = inner is not None and (inner.tile, inner.tag) == (1, Tag.UNROLLED)
        pieces = cut(span.extent, step.tile, evenly=is_register_tile and not self._is_reduced(depth))
        trips, start, first = sum(count for count, _ in pieces), span.start, 0
        for count, size in pieces:
            for counter in self._counters(depth, name, first, count):
                yield tile.narrowed(step.name, Span(start + counter * size, size), counter + first, trips)
            start, first = start + count * size, first + count

    def _counters(self, depth: int, name: str, first: int, count: int) -> Iterator[Index]:
        """Counts `count` of a loop's iterations from 0."""
        tag, build = self.loops[depth].tag, self.build
        if depth < len(self.counters):
            counter = self.counters[depth] - first
            limits = [build.holds(limit) for limit in (counter, count - 1 - counter) if limit.low < 0]
            with build.when(*limits):
                yield build.let(counter, count, name)
        elif tag is Tag.EXPANDED:
            yield from map(Index.of, range(count))
        else:
            with build.loop(count, name, min(count, MAX_UNROLL) if tag is Tag.UNROLLED else None) as counter:
                yield counter

    def _compute(self, numbers: Sequence[int], tile: Tile) -> None:
        """Compute the part of some fused producers that a tile reads."""
        if not numbers:
            return
        axes = {axis: span.anywhere(axis) for axis, span in tile.spans.items()}
        parallel = {name: self.elements.dimensions[name].substitute(axes) for name in self.space.parallel}
        producers = self.kernel.producers
        regions = needed_regions(Reach(self.space), parallel, [(op.result, Reach(op.space())) for op in producers])
        for producer in (producers[number] for number in sorted(numbers)):
            region, border = regions[producer.result], producer.border
            layout = producer.box_layout(region)
            buffer = self.build.buffer(layout.padded_shape, dtype_of(producer.result), layout)
            origin = tuple(span.start for span in region)
            if border is not None:
                fill_border(self.build, self.isa, buffer, border.before.data, border.after.data, border.fill_value)
                origin = tuple(start - before for start, before in zip(origin, border.before.data, strict=True))
            part = Source(buffer, layout, origin)
            with self.build.located(producer.location):
                Nest(self.build, self.isa, producer, self.elements.sources, part, region).lower()
            self.elements.sources[producer.result] = part

    def _finish(self, depths: Sequence[int], tile: Tile) -> None:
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
            start = self.build.literal(identity(reduction.function, reduction.dtype), reduction.dtype)
            sums = self._sums(reduction, depths, tile, lambda _: start)
            with self.build.located(self.space.origins.get(reduction)):
                self._reduce(reduction, depths, tile, sums)

            def finish(inner: Tile) -> None:
                store(replace(inner.point(), given={reduction: self._total(reduction, self._load(sums, inner))}))

            self._walk(self._parallel(depths), tile, finish)

    def _parallel(self, depths: Sequence[int]) -> list[int]:
        return [depth for depth in depths if not self._is_reduced(depth)]

    @property
    def _sums_across_lanes(self) -> bool:
        return self.loops[-1].tag is Tag.VECTOR and self._is_reduced(len(self.loops) - 1)

    def _sums(self, reduction: Reduce, depths: Sequence[int], tile: Tile, initial: Callable[[Tile], SSAValue]) -> Sums:
        parallel = [self.loops[depth] for depth in self._parallel(depths)]
        axes = list(dict.fromkeys(step.name for step in reversed(parallel)))[::-1]
        shape = [tile.spans[axis].extent for axis in axes]
        at = [Index.variable(axis, self.whole.spans[axis].extent) - tile.spans[axis].start for axis in axes]
        is_aligned = True
        if self._sums_across_lanes:
            shape, at = [*shape, self.width], [*at, Index()]
        elif self.width > 1:
            shape[-1] = -(-shape[-1] // self.width) * self.width
            is_aligned = all(step.tile % self.width == 0 for step in parallel[:-1] if step.name == axes[-1])
        sums = Sums(self.build.buffer(shape, reduction.dtype, name="sums"), ravel(at, shape), is_aligned)
        self._walk(self._parallel(depths), tile, lambda inner: self._store(sums, inner, initial(inner)))
        return sums

    def _place(self, sums: Sums, tile: Tile) -> tuple[SSAValue, Index, Lanes]:
        lanes = Lanes(self.width, self.width) if sums.has_whole_vectors else tile.lanes
        return sums.buffer, tile.point().split(sums.offset)[0], lanes

    def _load(self, sums: Sums, tile: Tile) -> SSAValue:
        return self.build.load(*self._place(sums, tile))

    def _store(self, sums: Sums, tile: Tile, value: SSAValue) -> None:
        buffer, at, lanes = self._place(sums, tile)
        self.build.store(buffer, at, value, lanes)

    def _reduce(self, reduction: Reduce, depths: Sequence[int], tile: Tile, sums: Sums) -> None:
        last = max(depth for depth in depths if self._is_reduced(depth))
        in_memory = [d for d in self._parallel(depths) if d < last and self.loops[d].tag is Tag.SERIAL]
        if in_memory:
            # The sums are too many for registers: keep each inner tile's there while its part of the reduction runs.
            inside = range(in_memory[-1] + 1, len(self.loops))

            def resume(inner: Tile) -> None:
                partial = self._sums(reduction, inside, inner, lambda at: self._load(sums, at))
                self._reduce(reduction, inside, inner, partial)
                self._walk(self._parallel(inside), inner, lambda at: self._store(sums, at, self._load(partial, at)))

            self._walk(range(depths[0], inside[0]), tile, resume)
            return
        steps = [depth for depth in depths if self.loops[depth].tag is Tag.SERIAL]
        unrolled = steps[-1] + 1 if steps else depths[0]

        def accumulate(inner: Tile) -> None:
            self._store(sums, inner, self._accumulated(reduction, self._load(sums, inner), inner))

        def register_tile(inner: Tile) -> None:
            self._prefetch(reduction, inner)
            self._walk(range(unrolled, len(self.loops)), inner, accumulate)

        self._walk(range(depths[0], unrolled), tile, register_tile)

    def _accumulated(self, reduction: Reduce, sum: SSAValue, tile: Tile) -> SSAValue:
        point, body = tile.point(), reduction.body
        if any(step.tag is Tag.DOT for step in self.loops):
            return self._dot(reduction, sum, tile)
        old = Formula(reduction.dtype)
        if (
            reduction.function == "add"
            and isinstance(body, Apply)
            and body.function == "mul"
            and body.dtype.kind == "f"
        ):
            formula = apply("fma", *body.arguments, old)
        else:
            formula = apply(reduction.function, old, body)
        new = self.elements.value(formula, replace(point, given={old: sum}))
        if self._sums_across_lanes and tile.lanes.count < self.width:
            return self.build.apply("select", self.build.literal(True, BOOL, tile.lanes), new, sum)
        return new

    def _dot(self, reduction: Reduce, sum: SSAValue, tile: Tile) -> SSAValue:
        """Four products a lane, from a group of bytes that all lanes share and a packed group for each lane."""
        axis = next(step.name for step in self.loops if step.tag is Tag.DOT)
        factors, span = byte_factors(reduction), tile.spans[axis]
        point = Point({**tile.point().indices, axis: span.anywhere("dot")}, tile.lanes)
        words: list[SSAValue] = []
        for read, lane_stride in zip(factors or (), (0, 4), strict=False):
            source = self.elements.sources[read.operand]
            first, stride = point.split(self.elements.offset(source, read.indices))
            if first.stride("~dot") == 1 and span.extent == 4 and (stride == lane_stride or tile.lanes.count == 1):
                at, type = first.substitute({"~dot": Index()}), value_type(INT32, self.width if lane_stride else 1)
                load = self.build.insert(self.build.indexed(apu.LoadPackedOp, [source.buffer], at, type))
                words.append(self.build.splat(load.results[0], self.width))
        if factors is None or len(words) < 2 or self.width == 1:
            raise MappingError(
                f"dot loop {axis} needs four neighbouring bytes, and int8 weights that pack-weights laid out"
            )
        using = WordAttr(dot_instruction(self.isa, *factors))
        return self.build.insert(apu.DotOp([sum, *words], sum.type, using=using)).results[0]

    def _total(self, reduction: Reduce, sums: SSAValue) -> SSAValue:
        for _ in range(self.width.bit_length() - 1 if self._sums_across_lanes else 0):
            halves = {Formula(reduction.dtype): self.build.half(sums, i) for i in (0, 1)}
            sums = self.elements.value(apply(reduction.function, *halves), Point({}, given=halves))
        return sums

    def _prefetch(self, reduction: Reduce, tile: Tile) -> None:
        """Ask for this step's share of the packed weights that the prefetching loop's next iteration reads."""
        depth = next((depth for depth, step in enumerate(self.loops[: len(tile.trips)]) if step.prefetches), None)
        if depth is None:
            return
        marked, weights = tile.trips[depth].tile, reads(reduction.body)[-1]
        source = self.elements.sources[weights.operand]
        offset = self.elements.offset(source, weights.indices)
        ranging = offset.substitute({axis: span.anywhere(axis) for axis, span in marked.items()})
        _, touched = ranging.partition(f"~{axis}" for axis in marked)
        starts = {axis: span.start for axis, span in marked.items()}
        ahead = self.loops[depth]
        following = offset.substitute(starts | {ahead.name: starts[ahead.name] + ahead.tile})
        counts = [trip.count for trip in tile.trips[depth + 1 :]]
        share = -(-(touched.high - touched.low + 1) // prod(counts))
        done = ravel([trip.number for trip in tile.trips[depth + 1 :]], counts)
        for line in range(0, share, CACHE_LINE // weights.dtype.itemsize)[:MAX_PREFETCHES]:
            self.build.insert(self.build.indexed(loop.PrefetchOp, [source.buffer], following + done * share + line))


def _with_vector_width(mapping: Mapping, sizes: dict[str, int], lanes: int) -> tuple[tuple[Loop, ...], int]:
    """The loops, with a vector loop that is longer than a vector cut to size; and the vector's width."""
    if not mapping.loops or mapping.loops[-1].tag is not Tag.VECTOR:
        return mapping.loops, 1
    *outer, vector = mapping.loops
    span = mapping.spans(sizes)[-1]
    if span > lanes:
        outer.append(Loop(vector.axis, lanes))
    return (*outer, vector), max(2, 1 << (min(span, lanes) - 1).bit_length())
