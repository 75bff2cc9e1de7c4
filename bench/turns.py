"""Timing one engine's turn. Standard library only: the rivals' own environment imports it."""

import statistics
import time
from collections.abc import Callable

TURN_SECONDS = 0.1


def take_turn(call: Callable[[], object]) -> float:
    """The median seconds of a call.

    The first wakes the engine's threads and refills the caches. It counts only if it fills the turn: a call that long
    gains little from either.
    """
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > TURN_SECONDS:
        return first
    times = []
    deadline = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < deadline:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def wait_until_idle() -> None:
    """An engine's threads spin for a while after its last run, and would take a core from the next engine."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
