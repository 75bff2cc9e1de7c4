"""How the members of a stack advance together along one axis, a step at a time.

Members are numbered in the order in which they run. Each reads and writes tensors through windows, and in every step
must have done what the later ones need. Along rows the halos are kept, so a member only runs ahead of its readers.
Along columns they are computed again, so its steps overlap.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import lcm
from typing import NamedTuple

from ....algebra.index import Index
from ....algebra.regions import Span, hull
from ....algebra.rounding import ceil_div


class Touch(NamedTuple):
    """A member's index `i` reads or writes the `reach` indices of a tensor from `stride * i + first`."""

    member: int
    tensor: int
    writes: bool
    stride: int
    first: int
    reach: int


class Pace(NamedTuple):
    """In step `t` of scale `n`, the indices from `n * rate * t + start` up to `n * rate * (t + 1) + stop`."""

    rate: int
    start: int = 0
    stop: int = 0

    def at(self, step: int, scale: int) -> range:
        return range(scale * self.rate * step + self.start, scale * self.rate * (step + 1) + self.stop)

    def extent(self, scale: int) -> int:
        return scale * self.rate + self.stop - self.start


def clipped(indices: range, size: int) -> range:
    return range(max(indices.start, 0), min(indices.stop, size))


@dataclass(frozen=True)
class Pacing:
    """The pace of each member and tensor, at the least scale at which all rates are whole numbers."""

    members: tuple[Pace, ...]
    tensors: tuple[Pace, ...]
    """What a tensor's buffer holds during a step."""
    kept: tuple[range, ...]
    """Of each tensor, what a step reads and earlier ones wrote, counted from `n * rate * t`."""

    def steps(self, sizes: Sequence[int], scale: int) -> range:
        """The steps in which members of these sizes have work. Those before 0 fill the halos."""
        paces = list(zip(self.members, sizes, strict=True))
        first = min(-pace.stop // (scale * pace.rate) for pace, _ in paces)
        return range(first, max(ceil_div(size - pace.start, scale * pace.rate) for pace, size in paces))


@lru_cache(maxsize=4096)
def _needed(readers: tuple[tuple[Pace, int, int, int], ...]) -> Pace:
    """All that some members touch of a tensor. Each comes with its window's stride, first index and reach."""
    indices: list[Index] = []
    for pace, stride, first, reach in readers:
        own = Span(Index.of(pace.start), max(pace.extent(1), 1))
        indices.append(own.anywhere("own") * stride + Span(Index.of(first), reach).anywhere("tap"))
    span, (pace, stride, _, _) = hull(indices), readers[0]
    assert span is not None
    rate, start = pace.rate * stride, span.start.constant
    return Pace(rate, start, start + span.extent - rate)


def _touched(touches: Iterable[Touch], paces: Sequence[Pace]) -> Pace:
    return _needed(tuple((paces[x.member], x.stride, x.first, x.reach) for x in touches))


def _rates(count: int, by_member: dict[int, list[Touch]], by_tensor: dict[int, list[Touch]]) -> list[int] | None:
    """The least rates at which all members pass through each tensor alike, if there are any and all are connected."""
    rates, pending = {0: Fraction(1)}, [0]
    while pending:
        member = pending.pop()
        for own in by_member[member]:
            for other in by_tensor[own.tensor]:
                rate = rates[member] if own.stride == other.stride else rates[member] * own.stride / other.stride
                if other.member not in rates:
                    pending.append(other.member)
                if rates.setdefault(other.member, rate) != rate:
                    return None
    if len(rates) < count:
        return None
    common = lcm(*(rate.denominator for rate in rates.values()))
    return [int(rates[member] * common) for member in range(count)]


def pacing(count: int, touches: Sequence[Touch], main: int, keeps_halos: bool) -> Pacing | None:
    """Pace some members, each of which writes at most one tensor. Returns None if they cannot keep in step.

    Each does its work as late as it can. If halos are kept, those that do not lead to `main` do it as early instead.
    """
    by_member, by_tensor = defaultdict[int, list[Touch]](list), defaultdict[int, list[Touch]](list)
    for touch in touches:
        by_member[touch.member].append(touch)
        by_tensor[touch.tensor].append(touch)
    if (rates := _rates(count, by_member, by_tensor)) is None:
        return None

    paces, leading = [Pace(rate) for rate in rates], {main}
    for write in sorted((touch for touch in touches if touch.writes), reverse=True):
        readers = [x for x in by_tensor[write.tensor] if x.member > write.member and not x.writes]
        if not readers:
            continue
        needed = _touched(readers, paces)
        stop = ceil_div(needed.stop - write.first, write.stride)
        start = stop if keeps_halos else (needed.start - write.first - write.reach) // write.stride + 1
        paces[write.member] = Pace(rates[write.member], start, stop)
        if any(reader.member in leading for reader in readers):
            leading.add(write.member)
    if keeps_halos:
        for member in sorted(set(range(count)) - leading):
            paces[member] = _earliest(member, by_member[member], by_tensor, paces)

    tensors = [by_tensor[tensor] for tensor in range(len(by_tensor))]
    kept = [_kept(touches, paces) if keeps_halos else range(0) for touches in tensors]
    return Pacing(tuple(paces), tuple(_touched(touches, paces) for touches in tensors), tuple(kept))


def _earliest(member: int, own: list[Touch], by_tensor: dict[int, list[Touch]], paces: list[Pace]) -> Pace:
    """A member's pace if it does all that its inputs allow."""
    leads: list[int] = []
    for read in (touch for touch in own if not touch.writes):
        for write in (touch for touch in by_tensor[read.tensor] if touch.writes and touch.member < member):
            written = write.stride * paces[write.member].stop + write.first
            leads.append((written - read.first - read.reach) // read.stride + 1)
    lead = min(leads, default=paces[member].stop)
    return Pace(paces[member].rate, lead, lead)


def _kept(touches: list[Touch], paces: list[Pace]) -> range:
    readers, writers = [x for x in touches if not x.writes], [x for x in touches if x.writes]
    if not readers:
        return range(0)
    return range(_touched(readers, paces).start, _touched(writers, paces).stop)
