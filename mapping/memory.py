"""Static memory planning: buffers whose lives do not overlap share memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

ALIGNMENT = 64


@dataclass(frozen=True)
class Life:
    """A buffer's bytes, and the first and last step that use it."""

    size: int
    first: int
    last: int

    @property
    def aligned_size(self) -> int:
        return -(-self.size // ALIGNMENT) * ALIGNMENT


def _place(lives: Sequence[Life], order: Sequence[int]) -> list[int]:
    """Each in turn goes to the lowest gap that is free throughout its life."""
    sizes, firsts, lasts = np.array([(life.aligned_size, life.first, life.last) for life in lives], np.int64).T
    offsets = np.full(len(lives), -1, np.int64)
    for number in order:
        (rivals,) = np.nonzero((offsets >= 0) & (firsts <= lasts[number]) & (lasts >= firsts[number]))
        rivals = rivals[np.argsort(offsets[rivals])]
        starts = np.maximum.accumulate(np.append(0, offsets[rivals] + sizes[rivals]))
        offsets[number] = starts[np.argmax(np.append(offsets[rivals] - starts[:-1] >= sizes[number], True))]
    return offsets.tolist()


def arena_size(lives: Sequence[Life], offsets: Sequence[int]) -> int:
    return max((offset + life.aligned_size for life, offset in zip(lives, offsets, strict=True)), default=0)


def live_bytes(lives: Sequence[Life]) -> list[int]:
    """At each step. No plan can be smaller than the largest."""
    changes = np.zeros(max((life.last for life in lives), default=-1) + 2, np.int64)
    for life in lives:
        changes[life.first] += life.aligned_size
        changes[life.last + 1] -= life.aligned_size
    return changes.cumsum()[:-1].tolist()


def plan(lives: Sequence[Life]) -> list[int]:
    """An offset for each buffer. No one order of placing them is always good, so a few are tried."""
    if not lives:
        return []
    load = live_bytes(lives)
    pressure = [max(load[life.first : life.last + 1]) for life in lives]
    priorities = (
        [(-life.size, life.first) for life in lives],
        [(-peak, -life.size) for peak, life in zip(pressure, lives, strict=True)],
        [(-peak, life.first) for peak, life in zip(pressure, lives, strict=True)],
        [(-life.size * (life.last - life.first + 1), life.first) for life in lives],
    )
    plans: list[list[int]] = []
    for priority in priorities:
        plans.append(_place(lives, sorted(range(len(lives)), key=priority.__getitem__)))
        if arena_size(lives, plans[-1]) == max(load):
            break
    return min(plans, key=lambda offsets: arena_size(lives, offsets))
