"""Bounds inference: which part of an operand a tile of an iteration space reads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .index import Index
from .space import Lookup, Read, Space


@dataclass(frozen=True)
class Span:
    """`extent` consecutive indices."""

    start: Index
    extent: int

    def anywhere(self, name: str) -> Index:
        """Any index in the span. The variable's name marks it as one that `cover` is to range over."""
        return self.start + Index.variable(f"~{name}", self.extent)


def cover(indices: Iterable[Index], size: int) -> Span:
    """A span inside an axis of this size, which holds every value that the indices take in that axis.

    Near the axis's end it slides inwards and keeps its extent, so that all tiles can share one piece of code.
    """
    parts = [index.partition(name for name in index.variables if name.startswith("~")) for index in indices]
    bases = {Index(fixed.terms) for fixed, _ in parts}
    if len(bases) != 1:
        return Span(Index(), size)
    low = min(fixed.constant + ranging.low for fixed, ranging in parts)
    extent = max(fixed.constant + ranging.high for fixed, ranging in parts) - low + 1
    if extent >= size:
        return Span(Index(), size)
    return Span((bases.pop() + low).at_least(0).at_most(size - extent), extent)


def ranging_reads(space: Space, parallel: Mapping[str, Index]) -> list[Read]:
    """A space's reads, given its parallel dimensions, with its reduced dimensions and lookups ranging freely."""
    lookups = {node.variable: node.size for node in space.body.walk() if isinstance(node, Lookup)}
    values = {name: Span(Index(), size).anywhere(name) for name, size in (space.reduced | lookups).items()}
    values |= parallel
    return [Read(r.dtype, r.operand, tuple(index.substitute(values) for index in r.indices)) for r in space.reads]


def needed_regions(
    space: Space, parallel: Mapping[str, Index], producers: Sequence[tuple[object, Space]]
) -> dict[object, list[Span]]:
    """The box of each producer that a tile needs, directly or through later producers."""
    reads = ranging_reads(space, parallel)
    regions: dict[object, list[Span]] = {}
    for operand, producer in reversed(producers):
        mine = [read.indices for read in reads if read.operand is operand]
        box = [cover((at[axis] for at in mine), size) for axis, size in enumerate(producer.parallel.values())]
        regions[operand] = box
        reads += ranging_reads(producer, {n: s.anywhere(n) for n, s in zip(producer.parallel, box, strict=True)})
    return regions
