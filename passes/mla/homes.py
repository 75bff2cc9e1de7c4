"""Choosing which of a stage's tensors stay on chip, if no layers are fused.

Each starts in the highest memory on chip that all its users reach. The largest go back to the top memory until the rest
leave room for tiles, and every layer has a mapping.
"""

from collections.abc import Callable, Iterable, Mapping

from ...mapping.accelerator.search import Request
from ...targets.accelerator import Memory
from .dataflow import LayerStep, StageBuffer, buffer_of
from .plan import Homes, StagePlan

RESIDENT_SHARE = 3 / 4
"""The most of a memory that whole tensors may take. The rest is for tiles."""


def first_homes(plan: StagePlan, fixed: Homes) -> Homes:
    """The tensors that start on chip, beside the `fixed` ones. `settle_homes` only ever evicts more."""
    movable = {buffer: home for buffer, home in _highest_on_chip(plan).items() if buffer not in fixed}
    _evict_by_size(plan, fixed, movable)
    return movable


def settle_homes(plan: StagePlan, fixed: Homes, has_mapping: Callable[[LayerStep], bool]) -> None:
    """Give a plan its homes. `has_mapping` tells whether a layer can be mapped under the plan as it then stands."""
    movable = first_homes(plan, fixed)
    memories = list(dict.fromkeys(movable.values()))

    def in_crowded_memory(number: int) -> list[StageBuffer]:
        crowded = (memory for memory in memories if plan.floor(memory, number) > _room(memory))
        return [buffer for memory in crowded for buffer in plan.residents(memory, number)]

    def around_unmapped_layer(number: int) -> list[StageBuffer]:
        step = plan.steps[number]
        return plan.alive(number) if isinstance(step, LayerStep) and not has_mapping(step) else []

    while True:
        plan.settle(fixed | movable)
        if not (_evict(plan, movable, in_crowded_memory) or _evict(plan, movable, around_unmapped_layer)):
            return


def _room(memory: Memory) -> float:
    """The bytes that whole tensors may take in a memory."""
    return RESIDENT_SHARE * memory.size / 8


def _largest(buffers: Iterable[StageBuffer]) -> StageBuffer:
    return max(buffers, key=lambda buffer: buffer.size)


def requested_homes(plan: StagePlan, requests: Mapping[LayerStep, Request]) -> Homes:
    """The homes that a mapping file gives: an operand's is the lowest memory for which it has no boundary."""
    homes: Homes = {}
    for step, request in requests.items():
        temporal = request.temporal
        if temporal is None or step.op.mapping is not None:
            continue
        for operand, view in step.views.items():
            if operand in temporal.boundaries and buffer_of(view) in plan.tensors:
                above = (x for x in plan.hardware.spanning(operand) if x.name not in temporal.boundaries[operand])
                homes[buffer_of(view)] = next(above, plan.hardware.top)
    return homes


def _highest_on_chip(plan: StagePlan) -> Homes:
    """For each buffer that has one, the highest memory on chip in which all its users can find it."""
    hardware = plan.hardware
    accumulators = hardware.chain("O")[0]
    reached = {buffer: list(hardware.accelerator.memories[:-1]) for buffer in plan.lives}
    for step in plan.steps:
        for operand, view in step.views.items():
            if (buffer := buffer_of(view)) not in reached:
                continue
            usable = hardware.spanning(operand) if isinstance(step, LayerStep) else []
            if any(view.blocks):  # Only DMA can address blocks.
                usable = []
            if operand not in ("I", "W"):
                usable = [memory for memory in usable if memory is not accumulators]
            reached[buffer] = [memory for memory in reached[buffer] if memory in usable]
    return {buffer: memories[-1] for buffer, memories in reached.items() if memories}


def _evict_by_size(plan: StagePlan, fixed: Homes, movable: Homes) -> None:
    """Evict buffers until, at each step, the sizes of a memory's residents add up to no more than its room."""
    for memory in dict.fromkeys(movable.values()):
        for step in plan.steps:
            alive = plan.alive(step.number)
            staying = [buffer for buffer in alive if fixed.get(buffer) is memory]
            candidates = [buffer for buffer in alive if movable.get(buffer) is memory]
            load = sum(plan.lives[buffer].aligned_size for buffer in (*staying, *candidates))
            while candidates and load > _room(memory):
                evicted = _largest(candidates)
                candidates.remove(evicted)
                del movable[evicted]
                load -= plan.lives[evicted].aligned_size


def _evict(plan: StagePlan, movable: Homes, in_the_way: Callable[[int], list[StageBuffer]]) -> bool:
    """At each step, evict the largest movable buffer that is in the way there. Returns whether any was evicted.

    An eviction may also cure the next steps that share buffers with its own, so those wait until the plan is made anew.
    """
    count, waiting_until = len(movable), -1
    for step in plan.steps:
        if step.number <= waiting_until:
            continue
        if candidates := [buffer for buffer in in_the_way(step.number) if buffer in movable]:
            waiting_until = max(plan.lives[buffer].last for buffer in candidates)
            del movable[_largest(candidates)]
    return len(movable) < count
