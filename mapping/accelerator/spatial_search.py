"""Proposing spatial mappings: a beam search, axis by axis, on a rough estimate. The real cost model judges them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import combinations, product
from math import prod
from typing import Any

import numpy as np

from ...targets.accelerator import Direction, Memory
from .executable import ExecutableModel
from .grid import Array
from .layer import Operand
from .model import CostModel, PortKey
from .nest import SpatialMapping
from .objective import Objective

BEAM = 48
LOOPS_TO_AN_AXIS = 3
PROPOSALS = 8
PLAIN_PROPOSALS = 2
"""With one loop to an axis. They come first, so that they win ties."""

_WEIGHTS: dict[Objective, tuple[float, float]] = {"latency": (1, 0.05), "energy": (0.02, 1), "edp": (1, 1)}
"""Of the logarithms of time and energy."""


def propose(
    model: CostModel, fixed: Sequence[str], hints: Mapping[str, Sequence[str]], objective: Objective
) -> list[SpatialMapping]:
    """Ways to fill the axes that are not `fixed` in `model`'s spatial mapping, each with the loops hinted for it."""
    axes, loops = [axis for axis, _ in model.accelerator.axes], list(model.layer.sizes)
    base = np.array([[[model.spatial[axis].get(loop, 1) for loop in loops] for axis in axes]], float)
    proposals: list[SpatialMapping] = []
    for most, wanted in ((1, PLAIN_PROPOSALS), (LOOPS_TO_AN_AXIS, PROPOSALS)):
        options: dict[int, Array] = {}
        for number, (axis, units) in enumerate(model.accelerator.axes):
            if axis not in fixed:
                rows = _options(model.layer.sizes, hints.get(axis, loops), units, most)
                options[number] = rows[_estimate(model, _extend(model, base, number, rows), objective) < np.inf]
        beam = base
        for number in sorted(options, key=lambda number: len(options[number])):  # the most constrained axis first
            candidates = _extend(model, beam, number, options[number])
            beam = _best_distinct(candidates, _estimate(model, candidates, objective)) if len(candidates) else beam
        for factors in beam[:wanted]:
            rows = zip(axes, factors.astype(int).tolist(), strict=True)
            spatial = {axis: {x: n for x, n in zip(loops, row, strict=True) if n > 1} for axis, row in rows}
            proposals += [] if spatial in proposals else [spatial]
    return proposals or [model.spatial]


def _options(sizes: dict[str, int], allowed: Sequence[str], units: int, most: int) -> Array:
    """Rows of factors for one axis: each loop alone, and for each set of loops the three ways that waste least."""
    factors = {
        loop: sorted({-(-size // -(-size // n)) for n in range(2, min(size, units) + 1) if _is_round(n, size, units)})
        for loop, size in sizes.items()
        if loop in allowed and size > 1
    }
    chosen = [dict[str, int](), *({loop: n} for loop in factors for n in factors[loop])]
    for loops in (loops for length in range(2, most + 1) for loops in combinations(factors, length)):
        ways: list[dict[str, int]] = []
        for head in product(*(factors[loop] for loop in loops[:-1])):
            if (last := min(sizes[loops[-1]], units // prod(head))) > 1:
                trips = -(-sizes[loops[-1]] // last)
                ways.append(dict(zip(loops, (*head, -(-sizes[loops[-1]] // trips)), strict=True)))
        chosen += sorted(ways, key=lambda way: prod(-(-sizes[loop] // n) for loop, n in way.items()))[:3]
    # Trimming a factor to its steps loses nothing on one axis, but a loop on two may need all of this one.
    chosen += [{loop: units} for loop in factors if sizes[loop] > units]
    return np.array([[way.get(loop, 1) for loop in sizes] for way in chosen], float)


def _is_round(factor: int, size: int, units: int) -> bool:
    return size % factor == 0 or units // (units // factor) == factor or factor == size


def _extend(model: CostModel, beam: Array, axis: int, options: Array) -> Array:
    """Every candidate with every option on `axis`, cut down to what is left of each loop."""
    left = np.array(list(model.layer.sizes.values())) / beam.prod(axis=1)
    left = np.ceil(left) if isinstance(model, ExecutableModel) else np.floor(left)
    candidates = np.repeat(beam[:, None], len(options), axis=1)
    candidates[:, :, axis] = np.minimum(options, np.maximum(left, 1)[:, None])
    return candidates.reshape(-1, *beam.shape[1:])


def _best_distinct(candidates: Array, scores: Array) -> Array:
    """Candidates of one score are nearly always mirror images, so only the one with the fewest loops is kept."""
    order = np.lexsort(((candidates > 1).sum(axis=(1, 2)), scores.round(9)))
    kept = order[np.unique(scores.round(9)[order], return_index=True)[1][:BEAM]]
    return candidates[kept[scores[kept] < np.inf]]


def _estimate(model: CostModel, candidates: Array, objective: Objective) -> Array:
    """A score for each candidate, from its steps and the traffic at the array's edge. Infinite if it cannot fit."""
    layer, axes = model.layer, [axis for axis, _ in model.accelerator.axes]
    factors = np.ascontiguousarray(candidates.transpose(1, 2, 0))
    ones = np.ones(factors.shape[1:])
    unrolled = factors.prod(axis=0)
    trips = dict(zip(layer.sizes, np.ceil(np.array(list(layer.sizes.values()))[:, None] / unrolled), strict=True))
    steps = prod(trips.values(), start=ones[0])
    load = defaultdict[Memory, Any](int)
    # For each operand: what it costs if it is the one that stays in place, and if it is not.
    time = [defaultdict[PortKey, Any](int) for _ in layer.operands]
    energy: list[Any] = [layer.macs * model.accelerator.mac_energy] * len(layer.operands)
    for index, (operand, chain) in enumerate(zip(layer.operands, model.chains, strict=True)):
        bits = operand.bits if index else model.sum_bits
        reuse = prod((trips[loop] for loop in layer.irrelevant(operand)), start=ones[0])
        slots = ones[0]
        for level, memory in enumerate(chain):
            served = model.served(chain[: level + 1])
            lanes = prod((factors[axes.index(axis)] for axis in served), start=ones)
            tile = _footprint(operand, dict(zip(layer.sizes, lanes, strict=True))) * bits * ones[0]
            load[memory] += tile if level < len(chain) - 1 else 0
            ways: tuple[Direction, ...] = ("tl",) if index else ("fl", "tl")
            for still, way in product(range(len(layer.operands)), ways):
                if port := memory.port(operand.role, way):
                    held = reuse if still == index and (index or level) else np.minimum(reuse, slots)
                    count = steps / held - (steps / reuse if index == 0 and way == "tl" else 0)
                    time[still][memory.name, port.name] += count * np.ceil(tile / port.bandwidth_max)
                    words = np.maximum(tile, port.bandwidth_min) / port.bandwidth_max
                    energy[still] = energy[still] + count * words * memory.energy(way) * (unrolled / lanes).prod(axis=0)
            if len(served) == len(axes):
                break
            slots = np.maximum(1, np.floor(memory.size / tile / 2))
        top = chain[-1]
        if port := top.port(operand.role, "tl" if index else "fl"):  # every element moves once at least
            floor = prod(layer.shape(operand)) * operand.bits / port.bandwidth_max * top.read_energy
            energy = [each + floor for each in energy]
    time_weight, energy_weight = _WEIGHTS[objective]
    scores = (
        time_weight * np.log(reduce(np.maximum, ports.values(), steps)) + energy_weight * np.log(each + 1)
        for ports, each in zip(time, energy, strict=True)
    )
    fits = np.all([bits * ones[0] <= model.room(memory) for memory, bits in load.items()], axis=0)
    return np.where(fits, reduce(np.minimum, scores), np.inf)


def _footprint(operand: Operand, lanes: dict[str, Array]) -> Array | int:
    elements = prod(lanes[loop] for loop in operand.loops)
    for window in operand.windows:
        outputs, taps = lanes[window.output], lanes[window.tap]
        reach = window.stride * (outputs - 1) + window.dilation * (taps - 1) + 1
        elements = elements * np.minimum(outputs * taps, reach)
    return elements
