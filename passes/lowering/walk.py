"""Walking the loops of a mapping: which tiles each loop visits, and the loop IR that visits them."""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from math import gcd, prod

from ...algebra.index import Index
from ...algebra.regions import Span
from ...algebra.rounding import ceil_div, next_power_of_two
from ...algebra.schedule import REGISTER_TAGS, Axis, Loop, Mapping, Tag, cut
from ...algebra.sizes import Size, greatest, minimum, product
from .builder import SCALAR, Lanes, LoopBuilder
from .elements import LANE, Point
from .tails import Tail

MAX_UNROLL = 64
"""The most copies of its body that an unrolled loop is given."""
MIN_VECTOR_WIDTH = 2
"""The lanes of the narrowest vector. A width of 1 stands for a scalar."""


@dataclass(frozen=True)
class Trip:
    """One iteration of a loop: its number, how many the loop has, and the spans that it covers."""

    number: Index
    count: int
    spans: dict[str, Span]
    varies: bool = False
    """Whether the loop may have fewer iterations in some run."""


@dataclass(frozen=True)
class LoopTile:
    """The part of the space that the loops so far have picked."""

    spans: dict[str, Span]
    """The span of each axis, by its name."""
    lanes: Lanes = SCALAR
    trips: tuple[Trip, ...] = ()
    """The iteration of each of those loops, from the outside in."""
    bands: dict[Axis, Span] = field(default_factory=dict[Axis, Span])
    """For a collapsed axis that is walked in bands of open rows: the rows that the tile lies in."""

    def narrowed(self, axis: str, span: Span, trip: Index, trips: int) -> "LoopTile":
        """The part of this tile that one more loop picks."""
        spans = self.spans | {axis: span}
        varies = self.spans[axis].length is not None
        return LoopTile(spans, self.lanes, (*self.trips, Trip(trip, trips, spans, varies)), self.bands)

    def point(self) -> Point:
        """The tile's first point."""
        return Point({axis: span.start for axis, span in self.spans.items()}, self.lanes)


@dataclass(frozen=True)
class Needed:
    """The part of a reduction's axis that adds anything to a tile's sums."""

    start: Index
    count: Index
    least: int
    """The count that nearly every tile reaches. Prefetches are shared out among so many iterations."""


Body = Callable[[LoopTile], None]


class Walker:
    """Writes the loops of a mapping, which it names by their depth.

    A caller may walk any of them, and more than once: a reduction walks its tile to clear, to sum and to finish.
    """

    def __init__(
        self, build: LoopBuilder, mapping: Mapping, region: dict[str, Span], reduced: Collection[str], lanes: int
    ):
        """`region` has the span of each dimension."""
        self.build, self.region, self.reduced = build, region, reduced
        sizes = {name: span.extent for name, span in region.items()}
        self.loops, self.width = _with_vector_width(mapping, sizes, lanes)
        self.whole = LoopTile({loop.name: self._collapsed(loop.axis) for loop in self.loops})
        """The tile that is the whole space."""
        self.counters: Sequence[Index] = ()
        """The outermost loops' counters, if they come from a block's number."""
        self.needed: dict[Axis, Callable[[LoopTile], Needed]] = {}
        """For axes of which some tiles need only a part, how to find that."""

    def _collapsed(self, axis: Axis) -> Span:
        """All of an axis, counted from the region's start."""
        spans = [self.region[name] for name in axis]
        length = Index.of(prod(span.count for span in spans))
        return Span.of(Index(), prod(span.extent for span in spans), length)

    def threaded_trips(self, sizes: dict[str, Size]) -> list[Size]:
        """The iterations of each threaded loop, if the region is a whole space of these sizes."""
        spans = Mapping(self.loops).spans({name: greatest(size) for name, size in sizes.items()})
        trips: list[Size] = []
        for depth, loop in enumerate(self.loops):
            if loop.tag is not Tag.THREADED:
                break
            if rows := self._band_rows(depth):
                needed = (sizes[loop.axis[0]] + (rows - 1)) // rows
            else:
                needed = (product(sizes[name] for name in loop.axis) + (loop.tile - 1)) // loop.tile
            trips.append(minimum(needed, ceil_div(spans[depth], loop.tile)))
        return trips

    def _band_rows(self, depth: int) -> int:
        """How many rows a loop takes at a time, if it cuts open rows into bands for fused producers; else 0.

        Its step counts the rows at their greatest length.
        """
        loop = self.loops[depth]
        is_first = all(outer.axis != loop.axis for outer in self.loops[:depth])
        if not is_first or loop.tag is not Tag.THREADED or not any(other.computes for other in self.loops):
            return 0
        row = self._collapsed(loop.axis[1:])
        return loop.tile // row.extent if row.length is not None and loop.tile % row.extent == 0 else 0

    def is_reduced(self, depth: int) -> bool:
        return self.loops[depth].axis[0] in self.reduced

    def parallel(self, depths: Sequence[int]) -> list[int]:
        """The depths, among these, of the loops that are not reductions."""
        return [depth for depth in depths if not self.is_reduced(depth)]

    def walk(self, depths: Sequence[int], tile: LoopTile, body: Body) -> None:
        """Write a nest of some loops over a tile. `body` is called to write each copy of their body."""
        if not depths:
            body(tile)
            return
        for inner in self.iterations(depths[0], tile):
            self.walk(depths[1:], inner, body)

    def walk_written_out(self, depths: Sequence[int], tile: LoopTile, body: Body) -> None:
        """As `walk`, but `body` is called for each iteration of the innermost unrolled loop."""
        loops = self.loops
        last = max((depth for depth in depths if loops[depth].tag is Tag.UNROLLED), default=None)
        if last is not None:
            self.loops = (*loops[:last], replace(loops[last], tag=Tag.EXPANDED), *loops[last + 1 :])
        self.walk(depths, tile, body)
        self.loops = loops

    def iterations(self, depth: int, tile: LoopTile) -> Iterator[LoopTile]:
        """Write one loop, and yield with the builder inside each copy of its body.

        There is a copy for each size of tile, or for each iteration if the loop is expanded.
        """
        loop = self.loops[depth]
        span, name = tile.spans[loop.name], "_".join(loop.axis)
        if loop.tag is Tag.VECTOR:
            lanes = Span(span.start + Index.variable(LANE, span.extent), 1)
            with self.build.provided(*([] if span.length is None else [span.length - 1])):
                length = span.length if span.extent > 1 else None
                yield LoopTile(tile.spans | {loop.name: lanes}, Lanes(self.width, span.extent, length), tile.trips)
            return
        if loop.tag is Tag.DOT:
            yield tile
            return
        if span.length is not None:
            yield from self._open_iterations(depth, tile)
            return
        is_whole = span == self.whole.spans[loop.name] and span.extent > 1
        if loop.axis in self.needed and loop.tag is Tag.SERIAL and loop.tile == 1 and is_whole:
            needed = self.needed[loop.axis](tile)
            with self.build.loop(needed.count, name, most=span.extent) as counter:
                part = Span(self.build.let(needed.start + counter, span.extent, name), 1)
                yield tile.narrowed(loop.name, part, counter.at_most(needed.least - 1), needed.least)
            return
        pieces = cut(span.extent, loop.tile, evenly=self._steps_by_register_tiles(depth))
        trips = sum(count for count, _ in pieces)
        start, first = span.start, 0
        for count, size in pieces:
            for counter in self._counters(depth, name, first, count):
                yield tile.narrowed(loop.name, Span(start + counter * size, size), counter + first, trips)
            start, first = start + count * size, first + count

    def _inner(self, depth: int) -> Loop | None:
        """The next loop of the same axis."""
        return next((other for other in self.loops[depth + 1 :] if other.axis == self.loops[depth].axis), None)

    def _open_iterations(self, depth: int, tile: LoopTile) -> Iterator[LoopTile]:
        """`iterations` over a span whose length varies. The tiles vary too, unless they are to be straight code."""
        loop, inner = self.loops[depth], self._inner(depth)
        span = tile.spans[loop.name]
        trips = ceil_div(span.extent, loop.tile)
        if rows := self._band_rows(depth):
            row = self._collapsed(loop.axis[1:])
            for number, band in self._open_tiles(depth, self._collapsed(loop.axis[:1]), rows):
                part = Span.of(band.start * row.count, band.extent * row.extent, Index.of(band.count) * row.count)
                yield replace(tile.narrowed(loop.name, part, number, trips), bands=tile.bands | {loop.axis: band})
            return
        if inner is None or inner.tag not in REGISTER_TAGS:
            parts = self._open_tiles(depth, span, loop.tile)
        else:
            parts = self._register_tiles(depth, span, inner)
        for number, part in parts:
            yield tile.narrowed(loop.name, part, number, trips)

    def _open_tiles(self, depth: int, span: Span, step: int) -> Iterator[tuple[Index, Span]]:
        """Write one loop over all the tiles of a span, of which the last may be short. Yields each with its number."""
        length, extent = Index.of(span.count), min(step, span.extent)
        unit = gcd(step, length.constant, *(factor for _, factor in length.terms))  # It divides every tile's length.
        with self._counted(depth, (length + (step - 1)) // step, ceil_div(span.extent, step)) as number:
            units = ((length - number * step) // unit).at_most(step // unit)
            own_length = (self.build.let(units - 1, ceil_div(extent, unit), "length") + 1) * unit
            yield number, Span.of(span.start + number * step, extent, own_length)

    def _register_tiles(self, depth: int, span: Span, inner: Loop) -> Iterator[tuple[Index, Span]]:
        """Write a loop over the whole register tiles of an open span, and then the smaller tiles that finish it."""
        build, step, length = self.build, self.loops[depth].tile, Index.of(span.count)
        whole = length // step
        if span.extent >= step:
            with self._counted(depth, whole, span.extent // step) as number:
                yield number, Span(span.start + number * step, step)
        rest, most = length % step, min(step - 1, span.extent)
        if min(rest.high, most) <= 0:
            return
        is_last_block = [self.counters[depth] - whole] if depth < len(self.counters) else []
        with build.provided(*is_last_block, *(-margin for margin in is_last_block)):
            whole = build.let(whole, span.extent // step + 1, "tiles")
            tail = Tail(build, span.start + whole * step, rest, most)
            if inner.tag in (Tag.VECTOR, Tag.DOT):
                parts = tail.masked()
            elif self.is_reduced(depth):
                parts = tail.in_steps(inner.tile)
            elif inner.tag is Tag.EXPANDED and not self.reduced:
                parts = tail.of_each_size()  # A transform's guards vanish only where its period starts.
            else:
                parts = tail.by_halves(inner.tile)
            for part in parts:
                yield whole, part

    @contextmanager
    def _counted(self, depth: int, count: Index, most: int) -> Generator[Index]:
        """Write a loop whose count varies up to `most`, or the guard that stands for it in a block."""
        build, name = self.build, "_".join(self.loops[depth].axis)
        if depth < len(self.counters):
            with build.provided(count - 1 - self.counters[depth]):
                yield build.let(self.counters[depth], most, name)
        else:
            with build.loop(count, name, most=most) as counter:
                yield counter

    def _steps_by_register_tiles(self, depth: int) -> bool:
        """Whether each iteration of a loop is the rows of one register tile, which are best of even sizes."""
        inner = self._inner(depth)
        if inner is None or inner.tile != 1 or self.is_reduced(depth):
            return False
        # An expanded loop with no reduction in it walks the period of a transform, which must stay whole.
        return inner.tag is Tag.UNROLLED or (inner.tag is Tag.EXPANDED and bool(self.reduced))

    def _counters(self, depth: int, name: str, first: int, count: int) -> Iterator[Index]:
        """Write `count` of a loop's iterations from number `first` on, and yield a counter of them from 0."""
        tag, build = self.loops[depth].tag, self.build
        if depth < len(self.counters):
            # The block's number picks one iteration, so a guard takes the place of the loop.
            counter = self.counters[depth] - first
            with build.provided(counter, count - 1 - counter):
                yield build.let(counter, count, name)
        elif tag is Tag.EXPANDED:
            yield from map(Index.of, range(count))
        else:
            unroll = min(count, MAX_UNROLL) if tag is Tag.UNROLLED else None
            with build.loop(count, name, unroll) as counter:
                yield counter


def _with_vector_width(mapping: Mapping, sizes: dict[str, int], lanes: int) -> tuple[tuple[Loop, ...], int]:
    """The loops, with a vector loop that is longer than a vector cut to size; and the vector's width."""
    if not mapping.loops or mapping.loops[-1].tag is not Tag.VECTOR:
        return mapping.loops, 1
    *outer, vector = mapping.loops
    span = mapping.spans(sizes)[-1]
    if span > lanes:
        outer.append(Loop(vector.axis, lanes))
    return (*outer, vector), min(lanes, max(MIN_VECTOR_WIDTH, next_power_of_two(span)))
