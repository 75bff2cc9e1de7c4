"""The cost of one mapping, in full."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Literal

import numpy as np

from ....algebra.layer import Layer
from ....algebra.nest import SpatialMapping, TemporalMapping, extent
from ....errors import MappingError
from ....targets.accelerator import Accelerator, Direction
from ..dataflow import wired_for
from .batch import Batch, PricedBatch
from .executable import ExecutableModel
from .lattice import Array, Lattice
from .links import PortKey, look_up
from .model import OUTPUT, CostModel
from .tables import Tables
from .vector import VectorModel
from .zigzag import ZigZagModel

Setting = Literal["executable", "zigzag"]
SETTINGS: dict[str, type[CostModel]] = {"executable": ExecutableModel, "zigzag": ZigZagModel}

_BUSY_PORT = 1.1
"""A port that is busy for this many times the array's steps is named as the bottleneck."""
_LATE_HOST = 0.1
"""So are the commands, if waiting for them is this share of the layer's time."""


@dataclass(frozen=True)
class Traffic:
    """One operand's traffic through one memory in one direction, over the whole layer and all instances."""

    operand: str
    link: int
    """0 joins the array to the operand's lowest memory; k joins its memories k - 1 and k."""
    memory: str
    direction: Direction
    port: str
    bits: int
    accesses: float
    """Each as wide as the port."""
    energy: float
    cycles: float
    """How long it keeps the port busy."""


@dataclass(frozen=True)
class TileBuffer:
    """Where an operand's tile lives in one instance of a memory."""

    operand: str
    memory: str
    shape: tuple[float, ...]
    """Along the operand's loops, then along its windows. Whole numbers in the executable setting."""
    element_bits: int
    double_buffered: bool

    @property
    def bits(self) -> int:
        """The size of one buffer."""
        return round(prod(self.shape)) * self.element_bits


@dataclass(frozen=True)
class Cost:
    energy: float
    """Picojoules."""
    cycles: float
    """The sum of the seven parts that follow."""
    steps: int
    stall: float
    onload: float
    offload: float
    contention: float
    drain: int
    issue: float = field(default=0, kw_only=True)
    utilisation: float
    """The share of the multipliers' cycles that do the layer's work."""
    bottleneck: str
    """Either "compute", "commands", or the memory and port that hold the layer back."""
    traffic: tuple[Traffic, ...]
    buffers: tuple[TileBuffer, ...]
    finished_in: str | None
    """The lowest memory that holds finished outputs and not sums."""
    array_ports: tuple[tuple[PortKey, float], ...] = field(default=(), kw_only=True)
    """The cycles for which the array, as opposed to DMA, keeps each port busy."""
    host_cycles: float = field(default=0, kw_only=True)
    """What the host takes to issue all the commands."""

    def bits(self, operand: str, memory: str, direction: Direction) -> int:
        """All that an operand moves through a memory in one direction."""
        return sum(x.bits for x in self.traffic if (x.operand, x.memory, x.direction) == (operand, memory, direction))


def cost_model(
    layer: Layer,
    accelerator: Accelerator,
    spatial: SpatialMapping,
    setting: str,
    temporal: TemporalMapping | None = None,
) -> CostModel:
    """Check that a mapping, or its spatial part, suits the layer and the array, and set the model up for it."""
    if setting not in SETTINGS:
        raise MappingError(f"there is no cost model {setting!r}; there are {' and '.join(SETTINGS)}")
    if layer.vector is not None:  # ZigZag has no such unit, so both settings price it alike.
        return VectorModel(layer, accelerator, spatial)
    axes = dict(accelerator.axes)
    for axis, loops in spatial.items():
        if axis not in axes:
            raise MappingError(f"the array of {accelerator.name} has no axis {axis}; it has {', '.join(axes)}")
        for loop, factor in loops.items():
            refusal = f"{axis} cannot unroll {loop} by {factor}"
            if loop not in layer.sizes:
                raise MappingError(f"{refusal}: that loop is none of {', '.join(layer.sizes)}")
            if not 1 <= factor <= layer.sizes[loop]:
                raise MappingError(f"{refusal}: that loop has size {layer.sizes[loop]}")
        if prod(loops.values()) > axes[axis]:
            raise MappingError(f"{axis} has {axes[axis]} units, and its loops need {prod(loops.values())}")
    tidy = {axis: {loop: factor for loop, factor in spatial.get(axis, {}).items() if factor > 1} for axis in axes}
    if setting == "executable":
        accelerator = wired_for(accelerator, layer, tidy, temporal)
    return SETTINGS[setting](layer, accelerator, tidy)


def evaluate(
    layer: Layer,
    accelerator: Accelerator,
    spatial: SpatialMapping,
    temporal: TemporalMapping,
    setting: Setting = "executable",
) -> Cost:
    """What a mapping costs. Raises `MappingError`, with the reason, if it is not legal."""
    return itemise(price(cost_model(layer, accelerator, spatial, setting, temporal), temporal))


def price(model: CostModel, temporal: TemporalMapping) -> PricedBatch:
    """A mapping that a user gave, as a batch of one. Raises `MappingError`, with the reason, if it is not legal."""
    _check_loops(model, temporal)
    tables = Tables(model, Lattice.chain(temporal.loops, model.layer.sizes))
    priced = PricedBatch(tables, Batch(np.arange(len(temporal.loops))[:, None], _cuts(model, temporal)))
    _check_legal(priced)
    return priced


def itemise(priced: PricedBatch) -> Cost:
    """The full cost of a batch of one legal mapping."""
    model, latency = priced.tables.model, priced.latency
    traffic, cycles = _traffic(priced), float(priced.cycles[0]) + priced.missed_waits
    issue = float(np.max(latency.issue))
    sums_in = [
        bool(look_up(priced.tables.links[level].partial, priced.entries[level, 0]))
        for level in range(len(model.chains[OUTPUT]))
    ]
    finished_in = [memory.name for memory, sums in zip(model.chains[OUTPUT], sums_in, strict=True) if not sums]
    return Cost(
        energy=float(priced.energy[0]),
        cycles=cycles,
        steps=model.steps,
        stall=float(latency.stall[0]),
        onload=float(latency.onload[0]),
        offload=float(latency.offload[0]),
        contention=float(latency.contention[0]) + priced.missed_waits,
        drain=model.drain,
        issue=issue,
        utilisation=model.ideal_cycles / cycles,
        bottleneck="commands" if issue > _LATE_HOST * cycles else _bottleneck(priced, traffic, cycles - model.drain),
        traffic=traffic,
        buffers=_buffers(priced, sums_in),
        finished_in=finished_in[0] if finished_in else None,
        array_ports=tuple((port, float(np.max(beats))) for port, beats in (latency.array_ports or {}).items()),
        host_cycles=float(np.max(latency.host)),
    )


def _check_loops(model: CostModel, temporal: TemporalMapping) -> None:
    """Check that the temporal loops cover the iterations that the array leaves."""
    for position, (loop, size) in enumerate(temporal.loops):
        if loop not in model.trips:
            raise MappingError(f"there is no loop {loop}; there are {', '.join(model.trips)}")
        trips = model.trips[loop]
        if size < 1 or (size > 1 and extent(temporal.loops[:position], loop) >= trips):
            raise MappingError(f"[{loop}, {size}] has nothing to do: {loop} needs {trips} iterations in all")
    for loop, trips in model.trips.items():
        given = extent(temporal.loops, loop)
        if given < trips or (given > trips and not model.allows_ragged_tiles):
            raise MappingError(f"the temporal loops give {loop} {given} iterations, and it needs {trips}")


def _cuts(model: CostModel, temporal: TemporalMapping) -> Array:
    """A mapping's boundaries as a column with the model's rows. Those of the top memories may be left out."""
    names, loops = [operand.name for operand in model.layer.operands], len(temporal.loops)
    if set(temporal.boundaries) != set(names):
        raise MappingError(f"boundaries are needed for {', '.join(names)}, not for {', '.join(temporal.boundaries)}")
    column: list[int] = []
    for name, chain in zip(names, model.chains, strict=True):
        memories, stated = [memory.name for memory in chain], temporal.boundaries[name]
        given = {memories[-1]: loops} | stated
        if set(given) != set(memories):
            raise MappingError(f"{name} passes through {', '.join(memories)}, not {', '.join(stated)}")
        cuts = [given[memory] for memory in memories]
        if cuts != sorted(cuts) or cuts[0] < 0 or cuts[-1] != loops:
            rule = f"the boundaries of {name} must rise from memory to memory, up to {loops}"
            raise MappingError(f"{rule}; they are {cuts}")
        column += cuts
    return np.array(column)[:, None]


def _check_legal(priced: PricedBatch) -> None:
    """Check that no boundary lies where its link refuses it, and that the tiles fit their memories."""
    model = priced.tables.model
    for link, entry in zip(priced.tables.links, priced.entries[:, 0], strict=True):
        for refusal in link.refusals:
            if look_up(refusal.where, entry):
                raise MappingError(refusal.reason)
    for name, load in priced.loads.items():
        memory = model.accelerator.memory(name)
        if load[0] > model.room(memory):
            place = f"{model.accelerator.cite(memory)}, which has {model.room(memory):,}"
            raise MappingError(f"the tiles need {ceil(load[0]):,} bits in {place}")


def _traffic(priced: PricedBatch) -> tuple[Traffic, ...]:
    traffic: list[Traffic] = []
    for link, entry in zip(priced.tables.links, priced.entries[:, 0].tolist(), strict=True):
        for flow in link.flows:
            tables = flow.bits, flow.transfers, flow.accesses, flow.cycles, flow.count
            bits, transfers, accesses, cycles, count = (float(table.item(entry % table.size)) for table in tables)
            number = priced.tables.model.real_link(flow.operand, flow.link, flow.memory)
            if bits * transfers > 0 and number is not None:
                place = flow.operand, number, flow.memory.name, flow.direction, flow.port.name
                energy = accesses * flow.memory.energy(flow.direction)
                traffic.append(Traffic(*place, round(bits * transfers), accesses, energy, cycles * count))
    return tuple(traffic)


def _buffers(priced: PricedBatch, sums_in: list[bool]) -> tuple[TileBuffer, ...]:
    """Every buffer of every operand. `sums_in` says for each of the output's memories whether it holds sums."""
    model, lattice = priced.tables.model, priced.tables.lattice
    points = priced.points_at(priced.batch.cuts)[:, 0]
    extents = [{loop: int(table[point]) for loop, table in lattice.extents.items()} for point in points]
    doubled: list[bool] = priced.latency.doubled[:, 0].tolist()
    buffers: list[TileBuffer] = []
    for number, row in enumerate(model.rows):
        operand = model.layer.operands[row.operand]
        bits = model.sum_bits if row.operand == OUTPUT and sums_in[row.level] else operand.bits
        shape = model.tile_shape(operand, row.level, extents[number])
        buffers.append(TileBuffer(operand.name, row.memory.name, shape, bits, doubled[number]))
    extras = model.layer.extras if isinstance(model, ExecutableModel) else ()
    for extra in extras:
        chain = model.chain(extra)
        for level, memory in enumerate(chain):
            beside = min(level, len(sums_in) - 1)  # the output's row; an extra may start above the output's home
            is_home = level == len(chain) - 1
            if is_home or not sums_in[beside]:
                shape = model.tile_shape(extra, level, extents[beside])
                buffers.append(TileBuffer(extra.name, memory.name, shape, extra.bits, doubled[beside] and not is_home))
    return tuple(buffers)


def _bottleneck(priced: PricedBatch, traffic: tuple[Traffic, ...], cycles: float) -> str:
    """The busiest port, if it is busier than the array or the array waits longer than it works; else "compute"."""
    steps, busy = priced.tables.model.busy_cycles, defaultdict[str, float](float)
    for item in traffic:
        busy[f"{item.memory}.{item.port}"] += item.cycles
    for (memory, port), taken in (priced.latency.array_ports or {}).items():
        busy[f"{memory}.{port}"] = max(busy[f"{memory}.{port}"], float(np.max(taken)))
    # A port that only serves the array, one step a cycle, is as busy as the array and not to blame.
    between_memories = {f"{item.memory}.{item.port}" for item in traffic if item.link > 0}
    suspects = sorted(port for port in busy if port in between_memories or busy[port] > steps)
    if suspects:
        busiest = max(suspects, key=lambda port: busy[port])
        if busy[busiest] > _BUSY_PORT * steps or cycles - steps > steps:
            return busiest
    return "compute"
