"""A rough score for thousands of spatial mappings at once, from their steps and the traffic at the array's edge."""

from collections import defaultdict
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...algebra.layer import Operand
from ...targets.accelerator import Direction, Memory, Port
from .cost.beats import Placement, axis_loops, step_beats
from .cost.executable import ExecutableModel
from .cost.lattice import Array
from .cost.links import PortKey
from .cost.model import OUTPUT, CostModel
from .objective import Objective

_WEIGHTS: dict[Objective, tuple[float, float]] = {"latency": (1, 0.05), "energy": (0.02, 1), "edp": (1, 1)}
"""How much the logarithms of time and of energy count in a score."""


class _Feed(NamedTuple):
    """An operand's traffic through one port at the array's edge, for each candidate."""

    operand: int
    port: PortKey
    cycles: Array
    """The cycles of one transfer."""
    strided_cycles: Array
    """The same, out of a tile that has all of the tensor's channels."""
    energy: Array
    """The energy of one transfer."""
    slots: Array
    """The tiles that the memory below can hold; 0 for the array itself."""
    reads_back: bool
    """Whether it brings sums back, which their first visit does not need."""


def estimate(model: CostModel, candidates: Array, objective: Objective) -> Array:
    """Two rows of scores for candidates, which are factors by axis and loop. One that cannot fit scores infinity.

    One operand stays in place while the innermost loops run. The first score hopes that registers let the others be
    reused as well. The second grants that only to those whose registers hold all that passes in the meantime.
    """
    layer, ones = model.layer, np.ones(len(candidates))
    factors = np.ascontiguousarray(candidates.transpose(1, 2, 0))
    sizes = np.array(list(layer.sizes.values()))[:, None]
    trips = dict(zip(layer.sizes, np.ceil(sizes / factors.prod(axis=0)), strict=True))
    steps = prod(trips.values(), start=ones)
    reuse = [prod((trips[loop] for loop in layer.irrelevant(operand)), start=ones) for operand in layer.operands]
    feeds, fits = _feeds(model, factors)
    time_weight, energy_weight = _WEIGHTS[objective]
    least_energy = _least_energy(model)
    # With no memory between the accumulators and the output's home, sums must stay until they are finished. An input
    # can then stay only while one tile of them passes.
    sums_stay = isinstance(model, ExecutableModel) and len(model.chains[OUTPUT]) == 2
    tile_of_sums = reduce(np.maximum, (feed.slots // 2 for feed in feeds if feed.operand == OUTPUT), ones)

    def score(stationary: int, is_hopeful: bool) -> Array:
        busy, energy = defaultdict[PortKey, Any](int), least_energy
        for feed in feeds:
            held = _steps_held(feed, reuse, OUTPUT if sums_stay and feed.operand == OUTPUT else stationary, is_hopeful)
            if sums_stay and feed.operand == stationary != OUTPUT:
                held = np.minimum(held, tile_of_sums)
            transfers = steps / held
            if feed.reads_back:
                transfers = transfers - steps / reuse[feed.operand]
            busy[feed.port] += transfers * (feed.cycles if is_hopeful else feed.strided_cycles)
            energy = energy + transfers * feed.energy
        time = reduce(np.maximum, busy.values(), steps)
        return time_weight * np.log(time) + energy_weight * np.log(energy + 1)

    choices = [OUTPUT] if sums_stay and not (isinstance(model, ExecutableModel) and model.array) else range(len(reuse))
    scores = [reduce(np.minimum, (score(operand, is_hopeful) for operand in choices)) for is_hopeful in (True, False)]
    return np.where(fits, scores, np.inf)


def _steps_held(feed: _Feed, reuse: list[Array], stationary: int, is_hopeful: bool) -> Array:
    """How many steps one transfer serves. `reuse` is the most that it could, for each operand."""
    most = reuse[feed.operand]
    if feed.operand == stationary:
        # The array holds an input still by itself, but writes a sum at every step.
        return np.where(feed.slots > 0, most, 1) if stationary == OUTPUT else most
    if is_hopeful:
        return np.clip(feed.slots // 2, 1, most)  # half of the slots are left for double buffering
    return np.where(feed.slots >= reuse[stationary], most, 1)


def _feeds(model: CostModel, factors: Array) -> tuple[list[_Feed], Array]:
    """The traffic up to each operand's first memory that spans the array, and whether one step's data fits."""
    layer, ones = model.layer, np.ones(factors.shape[1:])
    on_axis = {axis: table for (axis, _), table in zip(model.accelerator.axes, factors, strict=True)}
    units = factors.prod(axis=(0, 1))
    has_columns = isinstance(model, ExecutableModel) and model.array is not None
    feeds, loads = list[_Feed](), defaultdict[Memory, Any](int)
    for index, (operand, chain) in enumerate(zip(layer.operands, model.chains, strict=True)):
        bits = model.sum_bits if index == OUTPUT else operand.bits
        directions: tuple[Direction, ...] = ("fl", "tl") if index == OUTPUT else ("tl",)
        slots = np.zeros_like(units)
        for level, memory in enumerate(chain):
            served = model.served(chain[: level + 1])
            lanes = prod((on_axis[axis] for axis in served), start=ones)
            tile = _footprint(operand, dict(zip(layer.sizes, lanes, strict=True))) * np.full_like(units, bits)
            if memory is not chain[-1]:
                loads[memory] += tile
            for direction in directions:
                port = memory.port(operand.role, direction)
                if port is not None:
                    accesses = np.maximum(tile, port.bandwidth_min) / port.bandwidth_max * units / lanes.prod(axis=0)
                    cycles, energy = np.ceil(tile / port.bandwidth_max), accesses * memory.energy(direction)
                    reads_back = index == OUTPUT and direction == "tl"
                    strided = cycles
                    if has_columns and len(served) == len(on_axis):
                        by_loop = dict(zip(layer.sizes, lanes, strict=True))
                        cycles, strided = _beats(model, operand, memory, port, by_loop)
                    feeds.append(_Feed(index, (memory.name, port.name), cycles, strided, energy, slots, reads_back))
            if len(served) == len(on_axis):
                break
            if index == OUTPUT or not has_columns:  # The registers of an array of columns only fetch ahead.
                slots = np.floor(memory.size / np.maximum(tile, 1))
    fits = np.ones(len(units), bool)
    for memory, load in loads.items():
        fits &= load <= model.room(memory)
    return feeds, fits


def _beats(
    model: CostModel, operand: Operand, memory: Memory, port: Port, lanes: dict[str, Array]
) -> tuple[Array, Array]:
    """What a step of an array of columns takes of a port: from a tile of only its own channels, and of them all."""
    layer = model.layer
    lengths = dict(zip(axis_loops(operand), layer.shape(operand), strict=True))
    own = {loop: length if layer.kind(loop) == "pixels" else lanes[loop] for loop, length in lengths.items()}
    narrow, whole = Placement.dense(layer, operand, own, {}), Placement.home(layer, operand, lanes)
    if memory is model.chain(operand)[-1]:
        narrow = whole
    elif operand.name == "W":  # Weights lose no reuse in a narrow tile.
        whole = narrow
    least = layer.post_operations if operand is layer.output else 1
    hopeful, strided = (step_beats(operand, x, lanes, operand.bits, port) for x in (narrow, whole))
    return np.maximum(hopeful, least), np.maximum(strided, least)


def _least_energy(model: CostModel) -> float:
    """What no spatial mapping can save: the arithmetic, and moving each element through its top memory once."""
    energy = model.mac_energy
    for operand, chain in zip(model.layer.operands, model.chains, strict=True):
        width = max(port.bandwidth_max for port in chain[-1].ports)
        energy += prod(model.layer.shape(operand)) * operand.bits / width * chain[-1].read_energy
    return energy


def _footprint(operand: Operand, lanes: dict[str, Array]) -> Array | int:
    """The distinct elements that these lanes use in one step."""
    elements = prod(lanes[loop] for loop in operand.loops)
    for window in operand.windows:
        outputs, taps = lanes[window.output], lanes[window.tap]
        reach = window.stride * (outputs - 1) + window.dilation * (taps - 1) + 1
        elements = elements * np.minimum(outputs * taps, reach)
    return elements
