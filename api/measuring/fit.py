"""Fitting the constants of the CPU's cost model to this machine.

Each constant is solved from the formula of `mapping/cpu` that uses it, for a probe that does what that formula prices.
Those that count instructions, or that no small loop shows, stay as the processor's family has them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from ...targets.cpu import Cpu
from ...targets.host import host_cpu, host_family, processor_name
from .probes import Probe, time_probes

TURNS = 20
MEMORY_BYTES = 512 << 20
"""More than one core can keep in any cache."""
L3_SIZES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""The sizes that are tried for the third cache, in sizes of the second."""
LEAST_SHARE = 0.01
LEAST_CYCLES_PER_BYTE = 0.001
CLOCK = Probe("cycles")

Timer = Callable[[Iterable[Probe]], dict[Probe, float]]
"""Gives each probe's seconds for a unit of its work."""


@dataclass(frozen=True)
class _Machine:
    cpu: Cpu
    timer: Timer

    def cycles(self, *probes: Probe) -> list[float]:
        """Each probe's cycles for a unit of its work. They are timed together, as the clock may change."""
        seconds = self.timer([CLOCK, *probes])
        return [seconds[probe] / seconds[CLOCK] for probe in probes]

    @property
    def in_l1(self) -> float:
        return self.cpu.l1_bytes / 3

    @property
    def in_l2(self) -> float:
        return self.cpu.l2_bytes / 2

    @property
    def in_l3(self) -> float:
        return self.cpu.l2_bytes * 3


def fit_costs(cpu: Cpu, timer: Timer) -> dict[str, float]:
    """The fields of `CpuCosts` that probes can tell, each to two digits."""
    machine = _Machine(cpu, timer)
    costs = _core(machine) | _bandwidths(machine) | _round_trips(machine)
    costs |= _products(replace(machine, cpu=replace(cpu, costs=replace(cpu.costs, **costs))))
    return {name: _two_digits(value) for name, value in costs.items()}


def _two_digits(value: float) -> float:
    rounded = float(f"{value:.2g}")
    return int(rounded) if rounded.is_integer() else rounded


def _core(machine: _Machine) -> dict[str, float]:
    functions = "independent_multiply_adds", "dependent_multiply_adds", "divisions"
    independent, dependent, division = machine.cycles(*map(Probe, functions))
    instructions = 1 if machine.cpu.isa.fused_multiply_add else 2
    ports = max(1, round(instructions / independent))
    return {"ports": ports, "latency_cycles": max(1, round(dependent / instructions)), "div_slots": division * ports}


def _bandwidths(machine: _Machine) -> dict[str, float]:
    sizes = machine.in_l2, machine.in_l3, MEMORY_BYTES
    from_l2, from_l3, from_memory = machine.cycles(*(Probe("reads", size) for size in sizes))
    (streamed,) = machine.cycles(Probe("streamed_reads", MEMORY_BYTES))

    l3_size = 1
    for size in L3_SIZES:
        (cycles,) = machine.cycles(Probe("reads", min(machine.cpu.l2_bytes * size, MEMORY_BYTES)))
        if cycles > (from_l3 + from_memory) / 2:
            break
        l3_size = size
    return {
        "l1_bytes_per_cycle": 1 / from_l2,
        "l2_bytes_per_cycle": 1 / from_l3,
        "memory_bytes_per_cycle": 1 / min(from_memory, streamed),
        "l3_size": l3_size,
    }


def _round_trips(machine: _Machine) -> dict[str, float]:
    """What writing and reading back take beyond their instructions, which the cost model counts elsewhere."""
    sizes = {
        "resident_cycles_per_byte": machine.cpu.l2_bytes / 4,
        "l2_cycles_per_byte": machine.cpu.l2_bytes * 0.9,
        "l3_cycles_per_byte": machine.in_l3,
        "memory_cycles_per_byte": MEMORY_BYTES / 2,
    }
    least, *trips = machine.cycles(*(Probe("round_trips", size) for size in (machine.in_l1, *sizes.values())))
    return {name: max(trip - least, LEAST_CYCLES_PER_BYTE) for name, trip in zip(sizes, trips, strict=True)}


def _products(machine: _Machine) -> dict[str, float]:
    """How much of the wait for weights a product's arithmetic does not hide. Its times are for a byte of weights."""
    costs = machine.cpu.costs
    one_tile, thin, thin_from_l2 = machine.cycles(
        Probe("plain_products", machine.in_l1),
        Probe("thin_products", machine.in_l1),
        Probe("thin_products", machine.in_l2),
    )
    streaming = thin + max(0, thin_from_l2 - thin) / costs.product_l1_exposed_share

    # With this many tiles for each panel of weights, arithmetic and loading take about as long as each other.
    loading = 1 / costs.memory_bytes_per_cycle
    tiles = max(1, round(loading / one_tile))
    arithmetic, prefetched, unprefetched = machine.cycles(
        Probe("plain_products", machine.in_l1, tiles),
        Probe("prefetching_products", MEMORY_BYTES / 2, tiles),
        Probe("plain_products", MEMORY_BYTES / 2, tiles),
    )
    shorter, longer = sorted((arithmetic, loading))
    return {
        "product_l1_bytes_per_cycle": 1 / streaming,
        "memory_exposed_share": _share(unprefetched - arithmetic, loading),
        "overlap_exposed_share": _share(prefetched - longer, shorter),
    }


def _share(part: float, whole: float) -> float:
    return min(max(part / whole, LEAST_SHARE), 1)


def measured_target() -> dict[str, object]:
    """The contents of a target file for this machine. It means the same on any other."""
    cpu = host_cpu()
    return {
        "format": 1,
        "name": "measured",
        "description": f"{processor_name()}, as afe targets --measure found it",
        "cpu": {
            "isa": cpu.isa.name,
            "l1_bytes": cpu.l1_bytes,
            "l2_bytes": cpu.l2_bytes,
            "family": host_family(),
            "costs": fit_costs(cpu, partial(time_probes, isa=cpu.isa, turns=TURNS)),
        },
    }
