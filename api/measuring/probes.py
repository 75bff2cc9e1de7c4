"""Building the loops of probes.c for this machine, and timing them."""

import ctypes
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...codegen.toolchain import find_toolchain
from ...runtime.memory import allocate
from ...runtime.native import open_library
from ...targets.cpu import InstructionSet

GRAIN = 8192
"""A probe's buffer is a multiple of this many bytes."""
TURN_SECONDS = 0.002
_SPARE_BYTES = 2 * GRAIN
"""Probes prefetch past their buffer's end."""


class Probe(NamedTuple):
    """A function of probes.c, with its arguments."""

    function: str
    bytes: float = GRAIN
    argument: int = 1


@cache
def _library(isa: InstructionSet) -> ctypes.CDLL:
    toolchain = find_toolchain(isa)
    toolchain = replace(toolchain, flags=(*toolchain.flags, "-ffp-contract=fast"))
    sizes = f"#define VECTOR_BYTES {isa.vector_bytes}\n#define REGISTERS {isa.registers}\n"
    source = sizes + Path(__file__).with_name("probes.c").read_text("utf-8")
    return open_library(toolchain.link([toolchain.compile("probes.c", source)]))


def time_probes(probes: Iterable[Probe], isa: InstructionSet, turns: int, threads: int = 1) -> dict[Probe, float]:
    """Each probe's seconds for a unit of its work. They take turns, and the least counts: other programs only add.

    Threads share out a probe's bytes, and their rates are added up.
    """
    sizes = {probe: max(1, round(probe.bytes / threads / GRAIN)) * GRAIN for probe in probes}
    buffer = allocate(threads * max(sizes.values()) + _SPARE_BYTES)
    buffer.view(np.float32)[:] = 1  # Pages that were never written would all be one.

    library = _library(isa)

    def run(probe: Probe, rounds: int, thread: int) -> tuple[float, float]:
        """The seconds, and the units of work."""
        function = library[probe.function]
        function.restype = ctypes.c_double
        function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
        address, start = buffer.ctypes.data + thread * sizes[probe], time.perf_counter()
        units = function(address, sizes[probe], rounds, probe.argument)
        return time.perf_counter() - start, units

    rounds = dict.fromkeys(sizes, 1)
    least = dict.fromkeys(sizes, math.inf)
    with ThreadPoolExecutor(threads) as pool:

        def run_all(probe: Probe) -> tuple[float, float]:
            """The least seconds of any thread, and the units of work in a second of them all."""
            runs = list(pool.map(partial(run, probe, rounds[probe]), range(threads)))
            return min(seconds for seconds, _ in runs), sum(units / seconds for seconds, units in runs)

        for _ in range(turns):
            for probe in sizes:
                # The first run fills the caches, and tells how many rounds make a turn.
                while (seconds := run_all(probe)[0]) < TURN_SECONDS:
                    rounds[probe] = math.ceil(rounds[probe] * 1.5 * TURN_SECONDS / seconds)
                least[probe] = min(least[probe], 1 / run_all(probe)[1])
    return least
