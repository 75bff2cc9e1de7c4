"""The time of a stack's commands, which queues run side by side as their events and the ports allow.

Only the first few iterations of a long loop are followed. The others are taken to go on at their pace.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import inf
from typing import Literal, NamedTuple

from ..cost.timeline import ROUNDING, Piece, shared_rates

_FOLLOWED_STRIPES, _FOLLOWED_OUTSIDE = 20, 6
"""Loads run two stripes ahead and stores two behind, so only the middle of a long run shows its pace."""
_PERIOD = 2
"""Iterations are followed and measured in such numbers: one for each of two buffers."""
_VECTOR_RANK = float(1 << 62)
"""Ports serve the vector unit after DMA, and before the array."""


class Event(NamedTuple):
    """Stands for the latest command that signalled it. A pair's second, `number + 1`, is that of the odd stripes."""

    number: int
    is_pair: bool = False

    def in_stripe(self, stripe: int) -> int:
        return self.number + stripe % 2 if self.is_pair else self.number


class Command(NamedTuple):
    queue: int
    pieces: Sequence[Piece]
    """Its work, in order."""
    issue_cycles: float
    waits: Sequence[Event] = ()
    signals: Sequence[Event] = ()
    unit: Literal["dma", "vector", "array"] = "dma"


class Repeat(NamedTuple):
    times: int
    body: Sequence[Repeat | Command]
    first_stripe: int = 0


@dataclass(eq=False)
class _Issued:
    pieces: deque[Piece]
    at: float
    after: list[_Issued]
    left: float = inf
    """Of the first piece's cycles."""
    end: float | None = None


class _Followed(NamedTuple):
    """The iterations of a loop that are followed."""

    ends: list[int]
    """For each, the number of commands up to its end."""
    inner: list[list[_Followed]]
    skipped: int


def cycles_of(program: Sequence[Repeat | Command]) -> float:
    """From the host's first command until the last has ended."""
    host = _Host()
    loops = host.issue(program, 0)
    _run(host.queues)
    ended_by = [0, *accumulate((command.end or 0 for command in host.issued), max)]
    return ended_by[-1] + _skipped_cycles(loops, ended_by)


class _Host:
    def __init__(self) -> None:
        self.queues = defaultdict[int, deque[_Issued]](deque)
        self.issued: list[_Issued] = []
        self._events: dict[int, _Issued] = {}
        self._time, self._has_run_array = 0.0, False

    def issue(self, program: Sequence[Repeat | Command], stripe: int) -> list[_Followed]:
        loops: list[_Followed] = []
        for item in program:
            if isinstance(item, Command):
                self._issue_command(item, stripe)
                continue
            is_outer = any(isinstance(inner, Repeat) for inner in item.body)
            count = min(item.times, (_FOLLOWED_OUTSIDE if is_outer else _FOLLOWED_STRIPES) + item.times % _PERIOD)
            loops.append(_Followed([], [], item.times - count))
            for iteration in range(count):
                loops[-1].inner.append(self.issue(item.body, item.first_stripe + iteration))
                loops[-1].ends.append(len(self.issued))
        return loops

    def _issue_command(self, command: Command, stripe: int) -> None:
        self._time += command.issue_cycles
        self._has_run_array |= command.unit == "array"
        pieces = deque(command.pieces)
        if command.unit == "vector":
            pieces = deque(piece._replace(rank=_VECTOR_RANK) for piece in pieces)
        elif not self._has_run_array:  # What the array needs for its first run goes before all else.
            pieces = deque(piece._replace(rank=0) for piece in pieces)
        awaited = (event.in_stripe(stripe) for event in command.waits)
        issued = _Issued(pieces, self._time, [self._events[event] for event in awaited if event in self._events])
        self._events |= {event.in_stripe(stripe): issued for event in command.signals}
        self.queues[command.queue].append(issued)
        self.issued.append(issued)


def _run(queues: dict[int, deque[_Issued]]) -> None:
    """Give each command its end."""
    time, in_order = 0.0, [queues[number] for number in sorted(queues)]
    while any(in_order):
        ready = [queue for queue in in_order if queue and all(other.end is not None for other in queue[0].after)]
        until_change = min((queue[0].at - time for queue in ready if queue[0].at > time + ROUNDING), default=inf)
        running = sorted((queue for queue in ready if queue[0].at <= time + ROUNDING), key=_rank)
        rates = shared_rates(queue[0].pieces[0] for queue in running)
        for queue, rate in zip(running, rates, strict=True):
            command = queue[0]
            command.left = min(command.left, command.pieces[0].cycles)
            if rate > ROUNDING:
                until_change = min(until_change, command.left / rate)
        assert until_change < inf, "a command only waits for those that were issued before it"
        time += until_change
        for queue, rate in zip(running, rates, strict=True):
            command = queue[0]
            command.left -= rate * until_change
            if command.left < ROUNDING:
                command.pieces.popleft()
                command.left = inf
            if not command.pieces:
                queue.popleft().end = time


def _rank(queue: deque[_Issued]) -> float:
    return queue[0].pieces[0].rank


def _skipped_cycles(loops: list[_Followed], ended_by: list[float]) -> float:
    cycles = 0.0
    for loop in loops:
        inside = [_skipped_cycles(inner, ended_by) for inner in loop.inner]
        cycles += sum(inside)
        if loop.skipped:
            measured = len(inside) // 3 // _PERIOD * _PERIOD
            first = (len(inside) - measured) // 2
            between = ended_by[loop.ends[first + measured - 1]] - ended_by[loop.ends[first - 1]]
            cycles += loop.skipped * (between + sum(inside[first : first + measured])) / measured
    return cycles
