"""The `executable` setting for a layer of the vector unit.

Its tiles move as those of a pool do. So the unit takes the array's place under the same memories, as one axis of lanes
that have a register each, and only the time of a step is its own. A step is a vector or, if the layer reduces, a row.
"""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from math import prod

from ....algebra.layer import Layer, Operand
from ....algebra.nest import SpatialMapping
from ....algebra.rounding import ceil_div
from ....algebra.vector import even_part
from ....errors import MappingError
from ....targets.accelerator import Accelerator, Dataflow, Direction, Memory, Role, VectorUnit
from ....targets.dataflow import SLOW_CYCLES, SLOW_OPCODES, SUM_BITS, VECTOR_CYCLES
from ..fitting import fit_accelerator, free_accumulator
from .array_time import ArrayTime, Choices
from .beats import Placement, Runs
from .executable import ExecutableModel
from .executable_latency import ExecutableTiming
from .lattice import Lattice
from .links import Link, PortKey
from .model import TimingRules

LANES = "lanes"
"""The axis across which a vector layer's mapping unrolls its loops."""


def _unit_of(accelerator: Accelerator) -> VectorUnit:
    if accelerator.vector_unit is None:
        raise MappingError("it has no vector unit; add `vector_unit: {lanes: 32}` to its file")
    return accelerator.vector_unit


def lanes_for(layer: Layer, accelerator: Accelerator) -> SpatialMapping:
    """A step's elements: a whole row that is reduced, and otherwise an even part of a row, or several short ones."""
    assert layer.vector is not None
    lanes, row = _unit_of(accelerator).lanes, layer.sizes["G"]
    if layer.vector.reduces:
        return {LANES: {"G": row}}
    return {LANES: {"G": even_part(row, lanes), "OX": even_part(layer.sizes["OX"], max(lanes // row, 1))}}


def _under_lanes(accelerator: Accelerator, width: int) -> Accelerator:
    """The memories that span the array, above `width` lanes."""
    memories: list[Memory] = []
    for memory in accelerator.memories:
        roles = tuple(x for x in memory.roles if memory in accelerator.chain(x)[accelerator.first_spanning(x) :])
        if roles:
            memories.append(replace(memory, roles=roles, served_axes=(LANES,)))
    name = "vector_registers"
    while any(memory.name == name for memory in accelerator.memories):
        name += "_"
    return replace(
        accelerator,
        axes=((LANES, max(width, 2)),),  # With a single lane, its register would span the unit.
        memories=(replace(free_accumulator(SUM_BITS), name=name), *memories),
        systolic_axes=(),
        dataflow=Dataflow(wiring="free"),
    )


class VectorModel(ExecutableModel):
    def __init__(self, layer: Layer, accelerator: Accelerator, spatial: SpatialMapping) -> None:
        assert layer.vector is not None
        self.work, self.unit = layer.vector, _unit_of(accelerator)
        self._real, _ = fit_accelerator(accelerator)
        unrolled = {loop: factor for loop, factor in spatial.get(LANES, {}).items() if factor > 1}
        if any(loops for axis, loops in spatial.items() if axis != LANES) or not set(unrolled) <= {"OX", "G"}:
            raise MappingError(f"the vector unit unrolls only OX and G, across {LANES}")
        if self.work.reduces and (unrolled.get("G", 1) != layer.sizes["G"] or "OX" in unrolled):
            raise MappingError(f"it reduces its rows, so all of G, and nothing else, must lie across {LANES}")
        if not self.work.reduces and prod(unrolled.values()) > self.unit.lanes:
            raise MappingError(f"the vector unit has {self.unit.lanes} lanes, not {prod(unrolled.values())}")
        super().__init__(layer, _under_lanes(self._real, prod(unrolled.values())), {LANES: unrolled})
        self._lanes = self.unrolled | {"G": even_part(self.unrolled["G"], self.unit.lanes)}
        self._vectors = ceil_div(self.unrolled["G"], self._lanes["G"])
        """In one step."""

    def _access(self, operand: Operand, direction: Direction) -> tuple[PortKey, int]:
        """The port through which the lanes reach an operand, and the beats of one vector."""
        chain = self.chain(operand)
        memory = chain[self.accelerator.first_spanning(operand.role)]
        if (port := self.port(operand, memory, direction)) is None:
            raise MappingError(f"{memory.name} has no port through which the vector unit could reach {operand.name}")
        runs = Runs(prod(self._lanes[loop] for loop in operand.relevant), 1)
        if memory is chain[-1]:
            runs = Placement.home(self.layer, operand).runs(self._lanes)
        return (memory.name, port.name), int(runs.beats(operand.bits, port))

    @cached_property
    def _step(self) -> tuple[int, dict[PortKey, int]]:
        """The cycles of one step, and its beats on each port. A store's beats overlap the instructions after it."""
        operands = {operand.name: operand for operand in (*self.layer.inputs, *self.layer.extras)}
        cycles, ports = 0, defaultdict[PortKey, int](int)
        for work in self.work.passes:
            times = self._vectors if work.repeats else 1
            reads = [self._access(operands[name], "tl") for name in work.loads]
            writes = [self._access(self.layer.output, "fl")] if "store" in work.opcodes else []
            computing = sum(SLOW_CYCLES if opcode in SLOW_OPCODES else 1 for opcode in work.opcodes)
            cycles += times * max([computing + sum(beats for _, beats in reads), *(beats for _, beats in writes)])
            for port, beats in (*reads, *writes):
                ports[port] += times * beats
        return max(cycles, *ports.values()), ports

    @cached_property
    def passes(self) -> int:
        return self._step[0]

    @cached_property
    def setup(self) -> int:
        lowest = (chain[level] for chain, level in zip(self.chains, self.spanning_levels, strict=True))
        return VECTOR_CYCLES + max(map(self.accelerator.latency, lowest)) + self._access(self.layer.output, "fl")[1]

    @cached_property
    def issue_cycles(self) -> int:
        return self.accelerator.commands.matmul

    @cached_property
    def _lane_instructions(self) -> int:
        return self.work.instructions(self.layer.macs, self.layer.sizes["G"])

    @property
    def mac_energy(self) -> float:
        return self._lane_instructions * self.unit.lane_energy

    @property
    def ideal_cycles(self) -> float:
        return self._lane_instructions / self.unit.lanes

    @property
    def busy_cycles(self) -> int:
        return self.steps * self.passes

    def real_link(self, operand: str, link: int, memory: Memory) -> int | None:
        if memory is self.accelerator.memories[0]:
            return None
        role: Role = "I1" if operand == "I" else "O"
        return link + self._real.first_spanning(role) - self.accelerator.first_spanning(role)

    def time(self, choices: Choices) -> ArrayTime:
        setup = choices.commands * self.setup
        return ArrayTime(self.busy_cycles + setup, {port: self.steps * n for port, n in self._step[1].items()}, setup)

    def timing(self, links: list[Link], lattice: Lattice) -> TimingRules:
        return ExecutableTiming(self, links, lattice, self)
