"""Asking for a product's operands before they are needed."""

from collections.abc import Iterator, Sequence
from math import prod

from ...algebra.index import Index, ravel
from ...algebra.regions import Span, ranging
from ...algebra.rounding import ceil_div
from ...algebra.schedule import Tag
from ...algebra.space import PartialSum, Read, Reduce, reads
from ...algebra.streams import streams_of
from ...dialects import loop
from ...targets.cpu import CACHE_LINE
from .elements import Elements
from .walk import LoopTile, Trip, Walker

MAX_PREFETCHES = 8
OPEN_PREFETCH_TRIPS = 4
"""A loop whose count varies has asked for all of the next weights after so many trips, as it may have no more."""
STREAM_LEAD_BYTES = 512
"""How far ahead of its reads a stream asks. Less does not cover the memory's latency, and more is no quicker."""


def prefetch_weights(reduction: Reduce, walker: Walker, elements: Elements, tile: LoopTile) -> None:
    """Write one register tile's share of the prefetches that the mapping asks for."""
    depth = next((depth for depth, step in enumerate(walker.loops[: len(tile.trips)]) if step.prefetches), None)
    operands = reads(reduction.body)
    if depth is None or not operands:
        return
    inner = {node.variable: Span(Index(), node.size) for node in reduction.walk() if isinstance(node, PartialSum)}
    ahead, spans = walker.loops[depth], tile.trips[depth].spans | inner
    streamed = [read for read in operands if streams_of(elements.sources[read.operand].layout)]
    if not streamed:
        _ask_for_next_stretch(elements, operands[-1], spans, tile.trips[depth + 1 :])
        return
    is_innermost = depth == len(tile.trips) - 1 and walker.is_reduced(depth)
    for vector in _vectors(walker, spans):
        if is_innermost:
            _ask_ahead(elements, streamed, spans | vector)
            continue
        part = (spans | vector)[ahead.name]
        following = {ahead.name: Span(part.start + ahead.tile, part.extent)}
        for read in streamed:
            _ask_for_share(elements, read, spans | vector, following, tile.trips[depth + 1 :])


def prefetch_rows(reduction: Reduce, walker: Walker, elements: Elements, tile: LoopTile) -> None:
    """Ask for a share of the next register tile's rows, if the mapping says so and they lie without gaps."""
    around = len(tile.trips)
    rows = next((step for step in walker.loops[around:] if step.prefetches and step.tag is Tag.UNROLLED), None)
    operands = reads(reduction.body)
    if rows is None or not operands or around < 2 or not walker.is_reduced(around - 1):
        return
    spans, steps = tile.trips[-2].spans, walker.loops[around - 1]
    row_span, offset = spans[rows.name], elements.offset_of(operands[0])
    if offset.stride(rows.name) is None or _stretch(offset, spans)[1] > row_span.extent * spans[steps.name].extent:
        return
    following = {rows.name: Span(row_span.start + row_span.extent, row_span.extent)}
    _ask_for_share(elements, operands[0], spans, following, tile.trips[-1:])


def _vectors(walker: Walker, spans: dict[str, Span]) -> Iterator[dict[str, Span]]:
    """The span of each of a tile's first few vectors. Each reads a stream of its own."""
    lanes = walker.loops[-1]
    if lanes.tag is Tag.VECTOR:
        span = spans[lanes.name]
        for start in range(0, span.extent, walker.width)[:MAX_PREFETCHES]:
            yield {lanes.name: Span(span.start + start, walker.width)}


def _stretch(offset: Index, spans: dict[str, Span]) -> tuple[Index, int]:
    """Where the elements that some spans read begin, and how many there are from the first to the last."""
    anywhere = offset.substitute({axis: span.anywhere(axis) for axis, span in spans.items()})
    _, touched = anywhere.partition(map(ranging, spans))
    return offset.substitute({axis: span.start for axis, span in spans.items()}), touched.high - touched.low + 1


def _ask_ahead(elements: Elements, streamed: Sequence[Read], spans: dict[str, Span]) -> None:
    """Ask for what the spans will read of each stream some steps later. The widest stream sets that number."""
    stretches = {read: _stretch(elements.offset_of(read), spans) for read in streamed}
    steps = ceil_div(STREAM_LEAD_BYTES, max(length * read.dtype.itemsize for read, (_, length) in stretches.items()))
    for read, (first, length) in stretches.items():
        _ask(elements, read, first + steps * length, length)


def _ask_for_next_stretch(elements: Elements, read: Read, spans: dict[str, Span], trips: Sequence[Trip]) -> None:
    """Ask for a part of the stretch after the one that the spans read. The `trips` share that out.

    Weights lie in the order in which they are read, from one kernel to the next too. If a trip needs several lines, it
    takes each from another part of the stretch, since memory delivers more from distant places than from one.
    """
    first, length = _stretch(elements.offset_of(read), spans)
    numbers, counts = prefetching_trips(trips)
    line = CACHE_LINE // read.dtype.itemsize
    streams = min(ceil_div(length, prod(counts) * line), MAX_PREFETCHES)
    stream_length = ceil_div(length, streams)
    start = first + length + ravel(numbers, counts) * min(ceil_div(stream_length, prod(counts)), line)
    for stream in range(streams):
        _ask(elements, read, start + stream * stream_length, 1)


def _ask_for_share(
    elements: Elements, read: Read, spans: dict[str, Span], moved: dict[str, Span], trips: Sequence[Trip]
) -> None:
    """Ask for a part of what the spans will read once they have moved. The `trips` share that out."""
    offset = elements.offset_of(read)
    (_, length), (first, _) = _stretch(offset, spans), _stretch(offset, spans | moved)
    numbers, counts = prefetching_trips(trips)
    share = ceil_div(length, prod(counts))
    _ask(elements, read, first + ravel(numbers, counts) * share, share)


def _ask(elements: Elements, read: Read, first: Index, length: int) -> None:
    build, buffer = elements.build, elements.sources[read.operand].buffer
    for line in range(0, length, CACHE_LINE // read.dtype.itemsize)[:MAX_PREFETCHES]:
        build.insert(build.indexed(loop.PrefetchOp, [buffer], first + line))


def prefetching_trips(trips: Sequence[Trip]) -> tuple[list[Index], list[int]]:
    """The iteration of each of some loops, and their counts, as far as they share out the prefetches."""
    numbers, counts = [trip.number for trip in trips], [trip.count for trip in trips]
    varying = [position for position, trip in enumerate(trips) if trip.varies]
    for position in varying:
        counts[position] = min(counts[position], OPEN_PREFETCH_TRIPS if position == varying[-1] else 1)
        numbers[position] = numbers[position].at_most(counts[position] - 1)
    return numbers, counts
