"""An accelerator: an array of multipliers under a hierarchy of memories.

Sizes are in bits, bandwidths in bits a cycle, energies in picojoules and areas in square millimetres. Where a file is
silent on a time, it gets that of the generated RTL.
"""

from dataclasses import dataclass, field
from math import ceil, prod
from typing import Literal

from ..errors import TargetError

Role = Literal["I1", "I2", "O"]
"""An operand as the hardware sees it: the first input, the second input or the output."""

Direction = Literal["tl", "fh", "fl", "th"]
"""Through a port: to the level below, from the level above, from the level below, to the level above."""

READS: tuple[Direction, ...] = ("tl", "th")

Stationary = Literal["any", "weights", "inputs", "outputs"]
LoopKind = Literal["pixels", "groups", "filters", "channels", "taps"]
"""What a loop walks, whatever a layer calls it. A product has rows of pixels, and columns of filters."""

ISSUE_CYCLES = 16
ON_CHIP_LATENCY = 1
TOP_LATENCY = 20
BURST_BITS = 512
OPERAND_BITS = (8, 8)
LANE_ENERGY = 1.0


@dataclass(frozen=True)
class Commands:
    """The cycles that the host takes to issue each kind of command. It issues one at a time, and never waits."""

    dma: int = ISSUE_CYCLES
    """A transfer or a fill."""
    matmul: int = ISSUE_CYCLES
    conv: int = ISSUE_CYCLES
    """A run of the array, in a layer that has a window or several rows of pixels."""
    start: int = 0
    """Once a step, before its first command."""


@dataclass(frozen=True)
class Dataflow:
    """Which mappings the array can run, and what it costs to change the operand that stays in it."""

    stationary: Stationary = "any"
    """The operand of which each multiplier has its own element. The loops that do not index it stream past."""
    across: tuple[tuple[str, tuple[LoopKind, ...]], ...] = ()
    """Some of the axes, each with the only loops that it can unroll."""
    wiring: Literal["columns", "free"] | None = None
    """None is `columns` if the memories suit that. See `dataflow.ColumnArray`."""
    preload_cycles: int = 0
    """To load the array with the stationary operand."""
    instruction_pixels: int | None = None
    """The most pixels, all of one row, that one instruction streams. None is a stream with no breaks."""
    instruction_cycles: int = 1
    """The least that an instruction lasts."""


@dataclass(frozen=True)
class VectorUnit:
    """Lanes beside the array, which all run one short program on the tiles of the lowest SRAMs."""

    lanes: int
    lane_energy: float = LANE_ENERGY
    """Of one instruction in one lane."""
    lane_area: float | None = None


@dataclass(frozen=True)
class Port:
    """A way into or out of a memory, which moves one transfer at a time."""

    name: str
    bandwidth_min: int
    """The smallest access."""
    bandwidth_max: int
    carries: tuple[tuple[Role, Direction], ...]


@dataclass(frozen=True)
class Memory:
    name: str
    size: int
    """The bits of one instance."""
    read_energy: float
    """The energy of one read that is as wide as the port."""
    write_energy: float
    """The energy of one write that is as wide as the port."""
    roles: tuple[Role, ...]
    """The operands that it holds."""
    served_axes: tuple[str, ...]
    """The axes of the array that one instance spans. It is replicated along the others."""
    ports: tuple[Port, ...]
    force_double_buffering: bool = False
    line: int = field(default=0, compare=False)
    """Where the target file describes it."""
    latency: int | None = None
    """From a read to its data. `Accelerator.latency` supplies the default."""
    burst_size: int | None = None
    """The most that DMA moves at a time. `burst` supplies the default."""
    read_burst_cycles: int = 0
    """What each burst of DMA takes of a port, beyond its data."""
    write_burst_cycles: int = 0
    joins_rows: bool = True
    """Whether DMA takes neighbouring pixels, or rows of weights, as one run of bytes."""
    area: float | None = None
    """Of one instance."""

    @property
    def burst(self) -> int:
        """The bits of a burst. By default it is whole beats of the widest port, so that it costs nothing."""
        widest = max(port.bandwidth_max for port in self.ports)
        return self.burst_size or widest * ceil(BURST_BITS / widest)

    def burst_cycles(self, direction: Direction) -> int:
        """What a burst in this direction takes of its port, beyond its data."""
        return self.read_burst_cycles if direction in READS else self.write_burst_cycles

    def port(self, role: Role, direction: Direction) -> Port | None:
        """The port that carries this traffic: the last, if several list it."""
        return next((port for port in reversed(self.ports) if (role, direction) in port.carries), None)

    def energy(self, direction: Direction) -> float:
        """The energy of one access in this direction."""
        return self.read_energy if direction in READS else self.write_energy


@dataclass(frozen=True)
class Accelerator:
    name: str
    axes: tuple[tuple[str, int], ...]
    """The array: each axis, with the number of multipliers along it."""
    mac_energy: float
    memories: tuple[Memory, ...]
    """Lowest first."""
    systolic_axes: tuple[str, ...] = ()
    source: str = field(default="", compare=False)
    """The name of the target file, without its folder."""
    line: int = field(default=0, compare=False)
    """Where that file describes the array."""
    commands: Commands = Commands()
    dataflow: Dataflow | None = None
    """None if the file is silent. Searches then keep to the default, and other mappings are still accepted."""
    operand_bits: tuple[int, int] = OPERAND_BITS
    """Of a multiplier's two inputs, I1 and I2."""
    clock_mhz: float | None = None
    unit_area: float | None = None
    ignored: tuple[str, ...] = field(default=(), compare=False)
    """The keys of the file that are other tools', and have no effect."""
    vector_unit: VectorUnit | None = None

    @property
    def units(self) -> int:
        """How many multipliers the array has."""
        return prod(size for _, size in self.axes)

    @property
    def area(self) -> float | None:
        """Of the multipliers, memories and lanes that have an area, or None if none has."""
        parts = [(self.unit_area, self.units), *((x.area, self.instances(x)) for x in self.memories)]
        if self.vector_unit:
            parts.append((self.vector_unit.lane_area, self.vector_unit.lanes))
        return sum(area * count for area, count in parts if area) or None

    def instances(self, memory: Memory) -> int:
        """How often a memory is replicated."""
        return prod(size for axis, size in self.axes if axis not in memory.served_axes)

    def latency(self, memory: Memory) -> int:
        """The cycles from a read of a memory to its data."""
        if memory.latency is not None:
            return max(memory.latency, ON_CHIP_LATENCY)
        return TOP_LATENCY if memory.name == self.memories[-1].name else ON_CHIP_LATENCY

    def chain(self, role: Role) -> tuple[Memory, ...]:
        """The memories that an operand passes through, lowest first."""
        return tuple(memory for memory in self.memories if role in memory.roles)

    def first_spanning(self, role: Role) -> int:
        """The level of an operand's lowest memory that has a single instance. DMA serves the links above it."""
        unserved, chain = {axis for axis, size in self.axes if size > 1}, self.chain(role)
        for level, memory in enumerate(chain):
            unserved -= set(memory.served_axes)
            if not unserved:
                return level
        return len(chain) - 1

    def memory(self, name: str) -> Memory:
        for memory in self.memories:
            if memory.name == name:
                return memory
        raise TargetError(f"{self.name} has no memory {name}; it has {', '.join(m.name for m in self.memories)}")

    def cite(self, memory: Memory) -> str:
        """A memory's name and its place in the target file, for messages."""
        return f"{memory.name} ({self.source}:{memory.line})" if self.source else memory.name
