"""Queues that each work through some equal tiles, wait for one another, and share ports.

Only a few tiles of each loop are followed. Once those take the same time, the loop's other tiles are taken to as well.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from ....algebra.rounding import ceil_div
from .links import PortKey

ROUNDING = 1e-6
"""Cycles that are only a rounding error."""
_WINDOW = 2
"""The tiles over which a loop's pace is measured: one for each of two buffers."""
_LAST_TILES = 2
"""Of a loop, which are always followed, as the fetches for the loop's next run start during them."""
_DRIFT = 0.02
"""A pace is steady if no queue gains or loses more than this share of a window on the array."""
_MOST_WINDOWS = 5
"""After these, a loop that has not settled goes on at its mean pace."""


class Piece(NamedTuple):
    """Some of the work on a tile."""

    cycles: float
    """If no other work wants its ports."""
    beats: dict[PortKey, float]
    rank: float = inf
    """A port serves the lowest first."""


def shared_rates(pieces: Iterable[Piece]) -> list[float]:
    """The share of its own speed at which each piece runs, if ports serve them in this order."""
    spare, rates = dict[PortKey, float](), list[float]()
    for piece in pieces:
        rate = 1.0
        for port, beats in piece.beats.items():
            rate = min(rate, spare.get(port, 1) * piece.cycles / beats)
        for port, beats in piece.beats.items():
            spare[port] = spare.get(port, 1) - rate * beats / piece.cycles
        rates.append(rate)
    return rates


@dataclass(eq=False)
class Queue:
    tiles: int
    pieces: list[Piece]
    """The work on each tile, in order."""
    issue_cycles: float = 0
    """What the host takes to issue that work."""
    number: int = 0
    """Between pieces of one rank, the lowest goes first."""
    closes_tiles: bool = False
    """Whether it is issued after the array's commands for a tile, and not before."""
    inside: list[tuple[Queue, int]] = field(default_factory=list[tuple["Queue", int]])
    """Queues that must be done with the tile around this one, or with the one so many before that."""
    after: list[tuple[Queue, int]] = field(default_factory=list[tuple["Queue", int]])
    """Queues that must be done with all that lies within this tile, or within the one so many before it."""

    ended: int = 0
    piece: int | None = None
    """The one under way."""
    left: float = 0
    """Of that piece's cycles."""
    issued_at: float | None = None
    """When the host issues the next tile's work, once nothing else holds that back."""

    def may_start(self) -> bool:
        count = self.ended + 1
        for other, lag in self.inside:
            if other.ended < ceil_div(count * other.tiles, self.tiles) - lag:
                return False
        for other, lag in self.after:
            if other.ended < (count - lag) * other.tiles // self.tiles:
                return False
        return count <= self.tiles

    def take_up(self, piece: int) -> None:
        """Go on to one of a tile's pieces, or after the last end the tile."""
        if piece < len(self.pieces):
            self.piece, self.left = piece, self.pieces[piece].cycles
        else:
            self.ended, self.piece, self.left, self.issued_at = self.ended + 1, None, 0, None

    @property
    def progress(self) -> float:
        """In tiles."""
        if self.piece is None:
            return self.ended
        cycles = [piece.cycles for piece in self.pieces]
        return self.ended + (sum(cycles[: self.piece + 1]) - self.left) / sum(cycles)


class _Mark(NamedTuple):
    """The state at the end of one of a loop's tiles."""

    tile: int
    time: float
    inner: list[float]
    """The progress of the queues that work on each of the loop's tiles, in those tiles."""
    outer: list[tuple[int, int | None]]
    """The tile and the piece of each other queue."""
    outer_left: list[float]


class Timeline:
    def __init__(self, queues: Sequence[Queue], array: Queue) -> None:
        """The queues are in the order in which the host issues their first tiles. None has more than the array."""
        self._queues, self._array = queues, array
        self._loops = sorted({queue.tiles for queue in queues})
        """From the outside in, the tiles that each loop makes in all."""
        self._all_issued_at = sum(queue.tiles * queue.issue_cycles for queue in queues)
        self._time = 0.0

    def run(self) -> float:
        """The cycles until every queue has ended."""
        self._run_loop(0, self._array.tiles)
        for queue in self._queues:
            while queue.ended < queue.tiles:
                self._advance()
        return self._time

    def _run_loop(self, depth: int, until: int) -> None:
        """Run one loop, and those inside it, until the array has ended so many commands."""
        array = self._array
        if depth == len(self._loops):
            while array.ended < until:
                self._advance()
            return
        tiles = self._loops[depth]
        tile, stop = round(array.ended * tiles / array.tiles), round(until * tiles / array.tiles)
        marks: list[_Mark] = []
        while stop - tile > _LAST_TILES:
            for _ in range(_WINDOW):  # A loop's first tiles fill the buffers, so no pace is taken from them.
                tile += 1
                self._run_loop(depth + 1, tile * array.tiles // tiles)
            mark = self._mark(tile, tiles)
            marks = [*marks, mark] if marks and marks[-1].outer == mark.outer else [mark]
            earlier = _steady_since(marks)
            if earlier is not None and stop - tile > _LAST_TILES:
                tile += self._skip(earlier, mark, stop - tile - _LAST_TILES, tiles)
                marks = []
        for end in range(tile + 1, stop):
            self._run_loop(depth + 1, end * array.tiles // tiles)
        self._run_loop(depth + 1, until)

    def _mark(self, tile: int, tiles: int) -> _Mark:
        inner = [queue.progress * tiles / queue.tiles for queue in self._queues if queue.tiles >= tiles]
        outer = [queue for queue in self._queues if queue.tiles < tiles]
        return _Mark(tile, self._time, inner, [(x.ended, x.piece) for x in outer], [x.left for x in outer])

    def _skip(self, earlier: _Mark, now: _Mark, most: int, tiles: int) -> int:
        """Pass over some of a loop's tiles at the pace between two marks, until an outer queue's piece would end."""
        measured = now.tile - earlier.tile
        outer = [queue for queue in self._queues if queue.tiles < tiles]
        paces = [(left - queue.left) / measured for queue, left in zip(outer, earlier.outer_left, strict=True)]
        count = min([most, *(int(queue.left / pace) for queue, pace in zip(outer, paces, strict=True) if pace > 0)])
        for queue, pace in zip(outer, paces, strict=True):
            queue.left -= count * pace
        for queue in self._queues:
            if tiles <= queue.tiles > queue.ended:
                passed = (now.tile + count) * queue.tiles // tiles - now.tile * queue.tiles // tiles
                queue.ended, queue.issued_at = min(queue.ended + passed, queue.tiles - 1), None
        self._time += count * (now.time - earlier.time) / measured
        return count

    def _advance(self) -> None:
        """Start what can start, and go on to the next moment at which a piece ends or the host issues one."""
        running: list[tuple[Piece, Queue]] = []
        until_change = inf
        for queue in self._queues:
            if queue.piece is None:
                if queue.issued_at is None:
                    if not queue.may_start():
                        continue
                    queue.issued_at = self._issue_time(queue)
                if queue.issued_at > self._time + ROUNDING:
                    until_change = min(until_change, queue.issued_at - self._time)
                    continue
                queue.take_up(0)
            running.append((queue.pieces[queue.piece or 0], queue))
        running.sort(key=self._rank)
        rates = shared_rates([piece for piece, _ in running])
        for (_, queue), rate in zip(running, rates, strict=True):
            if rate > ROUNDING:
                until_change = min(until_change, queue.left / rate)
        assert until_change < inf, "a queue only waits for work that was issued before its own"
        self._time += until_change
        for (_, queue), rate in zip(running, rates, strict=True):
            queue.left -= rate * until_change
            if queue.left < ROUNDING:
                queue.take_up((queue.piece or 0) + 1)

    def _rank(self, work: tuple[Piece, Queue]) -> tuple[float, int]:
        """What the array needs for its first command goes before all else."""
        piece, queue = work
        is_first_fetch = queue.ended == 0 and not queue.closes_tiles and queue is not self._array
        return 0 if is_first_fetch else piece.rank, queue.number

    def _issue_time(self, queue: Queue) -> float:
        """When the host, which never waits, has issued the work on a queue's next tile."""
        if self._time >= self._all_issued_at:
            return 0
        commands = self._array.tiles
        if queue.closes_tiles:
            passed = ceil_div((queue.ended + 1) * commands, queue.tiles)
        else:
            passed = queue.ended * commands // queue.tiles + 1
        time = 0.0
        for other in self._queues:
            share = passed * other.tiles
            time += other.issue_cycles * (share // commands if other.closes_tiles else ceil_div(share, commands))
            if other is queue:  # Those that follow are issued later, for this command of the array.
                passed -= 1
        return time


def _steady_since(marks: list[_Mark]) -> _Mark | None:
    """The mark from which to take a loop's pace, if that has settled or has had its time to."""
    if len(marks) > _MOST_WINDOWS:
        return marks[1]
    if len(marks) < 2:
        return None
    earlier, now = marks[-2:]
    drifts = (abs((after - before) / _WINDOW - 1) for before, after in zip(earlier.inner, now.inner, strict=True))
    return earlier if max(drifts) <= _DRIFT else None
