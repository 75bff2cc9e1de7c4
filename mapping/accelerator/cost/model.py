"""What the two settings of the cost model share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from math import ceil, prod
from typing import ClassVar, NamedTuple, Protocol

from ....algebra.layer import Layer, Operand
from ....algebra.nest import SpatialMapping
from ....targets.accelerator import Accelerator, Memory
from .lattice import Array, Lattice
from .links import Link, PortKey

OUTPUT = 0
"""The output's place among a layer's operands."""


class Row(NamedTuple):
    """One memory of one operand, and the link below it. Lists and arrays that cover a whole layer have such rows."""

    operand: int
    """Its place among the layer's operands."""
    level: int
    """The memory's place in the operand's chain."""
    memory: Memory
    is_top: bool


class Latency(NamedTuple):
    """Cycles beyond the array's steps and its drain, for each mapping of a batch."""

    stall: Array
    onload: Array
    offload: Array
    contention: Array
    doubled: Array
    """For each row, whether the tile in its memory is double-buffered."""
    issue: Array | float = 0
    array_ports: Mapping[PortKey, Array] | None = None
    """How long the array keeps each port busy, where that is more than its links' tables say."""
    host: Array | float = 0
    """What the host takes to issue all the commands."""


Least = Callable[[int, Array], float]
"""Gives the smallest usable entry of a table of the link in some row, as `Tables.least` does."""


class LocatedBatch(Protocol):
    """Mappings whose boundaries have been found in the tables. `batch.PricedBatch` is the class."""

    entries: Array
    loads: dict[str, Array]

    def outermost_runs(self) -> tuple[Array, Array]: ...


class TimingRules(Protocol):
    """A cost model's rules for time, set up for its links over one lattice."""

    def latency(self, batch: LocatedBatch) -> Latency: ...

    def missed_waits(self, batch: LocatedBatch, cycles: float) -> float:
        """For a batch of one mapping, what a closer and slower look adds to the cycles that `latency` led to."""
        ...

    def least_cycles(self, least: Least) -> float:
        """A time that no mapping on the lattice beats."""
        ...

    def overhead(self, row: int) -> Array | float:
        """A table of the cycles that a link's boundary costs beyond its transfers, roughly. It guides the search."""
        ...


class CostModel(ABC):
    """One layer on one accelerator, under one spatial mapping."""

    merges_down: ClassVar[bool]
    """Whether boundaries slide outwards past loops that leave their tile as it is, before they are costed."""
    allows_ragged_tiles: ClassVar[bool]
    """Whether a loop's factors may multiply to more than it needs, so that its last tile is cut short."""

    def __init__(self, layer: Layer, accelerator: Accelerator, spatial: SpatialMapping) -> None:
        self.layer = layer
        self.accelerator = accelerator
        self.spatial = spatial
        self.chains = [self.chain(operand) for operand in layer.operands]
        self.rows = [
            Row(operand, level, memory, is_top=level == len(chain) - 1)
            for operand, chain in enumerate(self.chains)
            for level, memory in enumerate(chain)
        ]
        """Operand by operand, the output first, and each from its lowest memory up."""

    def chain(self, operand: Operand) -> tuple[Memory, ...]:
        """The memories that an operand passes through, lowest first."""
        return self.accelerator.chain(operand.role)

    def room(self, memory: Memory) -> int:
        """The bits of one instance that this layer may use."""
        return memory.size

    def served(self, memories: Sequence[Memory]) -> list[str]:
        """The axes that one instance of the last of these memories feeds, itself or through those below it."""
        served = {axis for memory in memories for axis in memory.served_axes}
        return [axis for axis, _ in self.accelerator.axes if axis in served]

    def can_unroll(self, axis: str, loop: str) -> bool:
        """Whether the array's dataflow lets an axis unroll a loop."""
        return True

    def as_allocated(self, row: Row, lattice: Lattice, order: Array, bits: Array) -> Array:
        """A tile's bits at each position of each ordering, as LOMA's allocator compares them."""
        return bits

    @cached_property
    def steps(self) -> int:
        """How many times the array works."""
        return prod(self.trips.values())

    @cached_property
    def drain(self) -> int:
        """The cycles for the last results to leave a systolic array."""
        return sum(prod(self.spatial.get(axis, {}).values()) - 1 for axis in self.accelerator.systolic_axes)

    @property
    def mac_energy(self) -> float:
        """The energy of all the layer's arithmetic."""
        return self.layer.macs * self.accelerator.mac_energy

    @property
    def ideal_cycles(self) -> float:
        """What the layer's arithmetic would take if it kept every unit busy."""
        return ceil(self.layer.macs / self.accelerator.units)

    @property
    def busy_cycles(self) -> int:
        """What the steps take, against which a port is judged to be the bottleneck."""
        return self.steps

    def real_link(self, operand: str, link: int, memory: Memory) -> int | None:
        """The number of a link in the target's own chain of memories. None at an end that only the model has."""
        return link

    @property
    @abstractmethod
    def sum_bits(self) -> int:
        """The width of a sum that is not finished."""

    @cached_property
    @abstractmethod
    def trips(self) -> dict[str, int]:
        """For each loop, the iterations that are left to run in time."""

    @abstractmethod
    def links(self, index: int, lattice: Lattice) -> list[Link]:
        """The links of the layer's operand number `index`, lowest first."""

    @abstractmethod
    def timing(self, links: list[Link], lattice: Lattice) -> TimingRules:
        """The rules for time, given the links of all the rows."""

    @abstractmethod
    def tile_shape(self, operand: Operand, level: int, extents: dict[str, int]) -> tuple[float, ...]:
        """One instance's tile in memory `level`, under temporal loops of these extents."""
