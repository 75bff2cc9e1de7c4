"""The parameters of the RTL for an accelerator, and the accelerators for which there is none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import TargetError
from ...targets.accelerator import READS, Accelerator, Memory, Port, Role
from ...targets.dataflow import SUM_BITS, array_of, why_not_columns
from ...targets.target import Target

MOST_MULTIPLIERS = 1 << 14
MOST_PORT_BITS = 1 << 13
MOST_LATENCY = 4000
MOST_SRAM_BYTES = 1 << 30
MOST_BURST_BYTES = 1 << 30
MOST_DEPTH = 1 << 16
MOST_LANES = 256

_ROLES: tuple[Role, ...] = ("I1", "I2", "O")
_LATCHES = range(2, 17)
"""A multiplier has one for the value in use and one for the next, however small its register."""
_PIPELINE_SUMS = 8
"""The sums on their way from a column to accumulators that span the array."""
_READ_CYCLES = 3
"""For which a read keeps its entry, beyond the memory's latency."""
_TABLE_BYTES = 256 * 4
_WORD_BYTES = 2


class FeedDesign(NamedTuple):
    """The way of one input into the multipliers."""

    bytes: int
    latches: int
    port_bytes: int
    reads: int


class SramDesign(NamedTuple):
    bytes: int
    banks: int
    first_port: int
    port_count: int
    latency: int


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _bytes_of(port: Port) -> int:
    return port.bandwidth_max // 8


class Design:
    """What afe_config.sv states. Raises `TargetError` for a target that the RTL cannot serve."""

    def __init__(self, target: Target) -> None:
        if target.accelerator is None:
            raise TargetError(f"there is no RTL for {target.name}: it has no accelerator. Give a target file with one")
        self.accelerator = accelerator = target.accelerator
        array, reason = array_of(accelerator), why_not_columns(accelerator) or next(_obstacles(accelerator), None)
        if array is None or reason:
            raise TargetError(f"there is no RTL for {target.name}: {reason}. docs/rtl.md says which targets have one")
        self.array = array
        self.memories = _served_memories(accelerator)
        """The scratchpads, and then the DRAM."""
        self.dram = self.memories[-1]
        self.ports = [(memory, port) for memory in self.memories for port in memory.ports]
        self.port_bytes = [_bytes_of(port) for _, port in self.ports]
        self.port_reads = [any(way in READS for _, way in port.carries) for _, port in self.ports]
        self.port_writes = [any(way not in READS for _, way in port.carries) for _, port in self.ports]
        self.dram_bytes = max(map(_bytes_of, self.dram.ports))

        accumulators = accelerator.chain("O")[0]
        self.depth = _PIPELINE_SUMS if array.adds_in_place else accumulators.size // SUM_BITS
        self.sums_share_port = not array.adds_in_place and accumulators.port("O", "tl") == accumulators.port("O", "th")
        links = {role: len(accelerator.chain(role)) - accelerator.first_spanning(role) - 1 for role in _ROLES}
        self.channels = links["I1"] + links["I2"] + 2 * links["O"] + 1  # and one for the extra operands

        self.lanes = accelerator.vector_unit.lanes if accelerator.vector_unit else 0
        self.image_latch_bytes = _WORD_BYTES if self.lanes else self.feed("I1").bytes
        """With a vector unit come 16-bit activations, whose maxima cannot be taken a byte at a time."""

        # With the gaps that an image's runs pass over, each element takes at most a beat.
        element_bytes = max(SUM_BITS // 8, *self.port_bytes)
        step_bytes = max(max(array.rows * array.columns, self.lanes) * element_bytes, _TABLE_BYTES)
        self.lane_bits = max(array.rows, array.columns, self.lanes).bit_length()
        self.place_bits = (step_bytes + max(self.port_bytes)).bit_length()
        self.slot_bits = max(self.depth, _PIPELINE_SUMS).bit_length()

    @property
    def notes(self) -> list[str]:
        """Where the RTL is not as the file describes it."""
        accelerator, notes = self.accelerator, list[str]()
        if accelerator.systolic_axes:
            notes.append(
                "the RTL broadcasts its inputs and has adder trees, so it does not take the time of systolic_dimensions"
            )
        for memory in accelerator.memories:
            if memory not in self.memories and accelerator.latency(memory) > 1:
                notes.append(f"{accelerator.cite(memory)} is flip-flops in the RTL, so its latency there is 1")
        return notes

    @property
    def srams(self) -> list[SramDesign]:
        return [
            SramDesign(
                bytes=memory.size // 8,
                banks=_power_of_two(max(2, *map(_bytes_of, memory.ports))),
                first_port=self.ports.index((memory, memory.ports[0])),
                port_count=len(memory.ports),
                latency=self.accelerator.latency(memory),
            )
            for memory in self.memories[:-1]
        ]

    @property
    def memory_bytes(self) -> list[int]:
        """Of every memory in the target's file."""
        return [memory.size // 8 for memory in self.accelerator.memories]

    @property
    def port_numbers(self) -> list[int]:
        """For every port in the target's file its place among `ports`, or -1 if it lies inside the array."""
        pairs = [(memory, port) for memory in self.accelerator.memories for port in memory.ports]
        return [self.ports.index(pair) if pair in self.ports else -1 for pair in pairs]

    def widest(self, chosen: Sequence[bool]) -> int:
        """The bytes of the widest of some ports."""
        return max(width for width, is_chosen in zip(self.port_bytes, chosen, strict=True) if is_chosen)

    def nearest(self, role: Role) -> Memory:
        """The scratchpad from which the array has an operand."""
        return self.accelerator.chain(role)[self.accelerator.first_spanning(role)]

    def reads_in_flight(self, memories: Sequence[Memory]) -> int:
        """As many as keep the slowest of some memories busy."""
        return _power_of_two(max(map(self.accelerator.latency, memories)) + _READ_CYCLES)

    def feed(self, role: Role) -> FeedDesign:
        accelerator, sram = self.accelerator, self.nearest(role)
        bits, lowest = accelerator.operand_bits[_ROLES.index(role)], accelerator.chain(role)[0]
        entries = 0
        if lowest is not sram:
            entries = lowest.size * accelerator.instances(lowest) // (accelerator.units * bits * len(lowest.roles))
        latches = min(max(entries, _LATCHES[0]), _LATCHES[-1])
        port = sram.port(role, "tl")
        assert port is not None, "a target's file must give each input a way down"
        return FeedDesign(bits // 8, latches, _bytes_of(port), self.reads_in_flight([sram]))


def _served_memories(accelerator: Accelerator) -> list[Memory]:
    """The memories that span the array, lowest first."""
    served = [memory for role in _ROLES for memory in accelerator.chain(role)[accelerator.first_spanning(role) :]]
    return [memory for memory in accelerator.memories if memory in served]


def _obstacles(accelerator: Accelerator) -> Iterator[str]:
    """What a target with an array of columns asks for and the RTL does not have."""
    dataflow, top = accelerator.dataflow, accelerator.memories[-1]
    if accelerator.units > MOST_MULTIPLIERS:
        yield f"its array has {accelerator.units:,} multipliers, and the most is {MOST_MULTIPLIERS:,}"
    if accelerator.vector_unit and accelerator.vector_unit.lanes > MOST_LANES:
        yield f"its vector unit has {accelerator.vector_unit.lanes:,} lanes, and the most is {MOST_LANES}"
    if dataflow and (dataflow.preload_cycles or dataflow.instruction_pixels or dataflow.instruction_cycles > 1):
        yield (
            "its dataflow states the time of a preload or an instruction, which in the RTL follows from the ports. "
            "Leave out preload_cycles, instruction_pixels and instruction_cycles"
        )
    if not set(accelerator.operand_bits) <= {8, 16}:
        yield f"its input_precision is {list(accelerator.operand_bits)}, and a multiplier's inputs have 8 or 16 bits"
    if set(top.roles) != set(_ROLES):
        yield f"{accelerator.cite(top)}, the top memory, must hold I1, I2 and O"
    if accelerator.first_spanning("O") > 0:
        yield from _accumulator_obstacles(accelerator)
    for memory in _served_memories(accelerator):
        name = accelerator.cite(memory)
        if memory is not top and (memory.burst_size or memory.read_burst_cycles or memory.write_burst_cycles):
            yield f"{name} has bursts, which only the top memory's bus has"
        if memory is not top and memory.size // 8 > MOST_SRAM_BYTES:
            yield f"{name} has over {MOST_SRAM_BYTES:,} bytes"
        if memory.size < max(port.bandwidth_max for port in memory.ports):
            yield f"{name} has fewer bits than its widest port. Sizes are in bits"
        if memory.burst // 8 > MOST_BURST_BYTES:
            yield f"{name} has bursts of over {MOST_BURST_BYTES:,} bytes"
        if accelerator.latency(memory) > MOST_LATENCY:
            yield f"{name} has a latency of over {MOST_LATENCY:,} cycles"
        for port in memory.ports:
            if port.bandwidth_max % 8 or port.bandwidth_max > MOST_PORT_BITS:
                yield f"{port.name} of {name} has {port.bandwidth_max} bits, not whole bytes up to {MOST_PORT_BITS}"


def _accumulator_obstacles(accelerator: Accelerator) -> Iterator[str]:
    accumulators = accelerator.chain("O")[0]
    name = accelerator.cite(accumulators)
    if accumulators.roles != ("O",):
        yield f"{name} holds the sums, and may hold nothing else"
    if not SUM_BITS <= accumulators.size <= MOST_DEPTH * SUM_BITS:
        yield f"{name} has {accumulators.size:,} bits, and must hold from 1 to {MOST_DEPTH:,} sums of {SUM_BITS} bits"
    read, write, drain = (accumulators.port("O", way) for way in ("tl", "fl", "th"))
    if write in (read, drain) or any(not port or port.bandwidth_max < SUM_BITS for port in (read, write, drain)):
        yield f"{name} must read one sum and write another in each cycle, through two ports of {SUM_BITS} bits or more"
