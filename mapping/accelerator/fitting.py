"""Adjusting a hardware file's accelerator so that a real program can run on it."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ...algebra.rounding import ceil_div
from ...targets.accelerator import Accelerator, Memory, Port
from ...targets.dataflow import SUM_BITS


class _Changes(NamedTuple):
    replaced: dict[str, Memory]
    added_below: tuple[Memory, ...] = ()
    warnings: tuple[str, ...] = ()


def fit_accelerator(accelerator: Accelerator, sum_bits: int = SUM_BITS) -> tuple[Accelerator, tuple[str, ...]]:
    """The hardware as a program runs on it, and a warning for each change that alters its figures.

    Each operand's top memory is one instance however the file replicates it, and the lowest output memory holds a sum.
    """
    changes = _changes(accelerator, sum_bits)
    memories = list(changes.added_below)
    for memory in accelerator.memories:
        if memory.name in changes.replaced:
            # Lines take no part in equality, so a cached memory may have come from another file.
            memory = replace(changes.replaced[memory.name], line=memory.line)
        memories.append(memory)
    warnings = list(changes.warnings)
    if accelerator.ignored:
        warnings.append(f"ignoring {', '.join(accelerator.ignored)}, which only other tools read")
    cited = tuple(f"{accelerator.source or accelerator.name}: {warning}" for warning in warnings)
    return replace(accelerator, memories=tuple(memories)), cited


@lru_cache(maxsize=64)
def _changes(accelerator: Accelerator, sum_bits: int) -> _Changes:
    axes = tuple(axis for axis, _ in accelerator.axes)
    tops = [accelerator.chain(role)[-1] for role in ("I1", "I2", "O")]
    replaced = {top.name: replace(top, served_axes=axes) for top in tops}
    lowest, *above = accelerator.chain("O")
    if not above:
        warning = f"no memory lies below {lowest.name} to hold sums; assuming free accumulators"
        return _Changes(replaced, (free_accumulator(sum_bits),), (warning,))
    if lowest.size >= sum_bits:
        return _Changes(replaced)
    replaced[lowest.name] = _scaled_to(replaced.get(lowest.name, lowest), sum_bits)
    problem = f"{lowest.name} has {lowest.size} bits and a sum needs {sum_bits}"
    return _Changes(
        replaced, warnings=(f"{problem}; scaling its size, ports and energy by {sum_bits / lowest.size:g}",)
    )


def free_accumulator(bits: int) -> Memory:
    """A register for one sum beside each multiplier, with a port for each direction and no energy."""
    ports = tuple(Port(f"{direction}_port", bits, bits, (("O", direction),)) for direction in ("tl", "fl", "th", "fh"))
    return Memory("accumulator", bits, read_energy=0, write_energy=0, roles=("O",), served_axes=(), ports=ports)


def _scaled_to(memory: Memory, size: int) -> Memory:
    """The memory at another size, with its ports and energies in proportion."""

    def widened(bits: int) -> int:
        return ceil_div(bits * size, memory.size)

    ports = tuple(Port(x.name, widened(x.bandwidth_min), widened(x.bandwidth_max), x.carries) for x in memory.ports)
    scale = size / memory.size
    read, write = memory.read_energy * scale, memory.write_energy * scale
    return replace(memory, size=size, read_energy=read, write_energy=write, ports=ports)
