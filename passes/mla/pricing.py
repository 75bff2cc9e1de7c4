"""What the cost model says of an MLA stage's steps: their cycles and energy, and the buffers that a mapping needs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from ...algebra import schedule
from ...algebra.layer import Layer
from ...algebra.nest import extent, unrolls
from ...algebra.rounding import ceil_div
from ...algebra.view import Digits
from ...dialects.common.locations import node_names
from ...dialects.mla.buffers import BuffersAttr, LayerBuffer, MemoryNameAttr
from ...dialects.mla.form import RANK, TABLE_SHAPE, axes_of, is_table
from ...errors import MappingError
from ...mapping.accelerator.cost.beats import Digit, Runs, runs_of
from ...mapping.accelerator.cost.evaluation import Cost, evaluate
from ...mapping.accelerator.cost.links import PortKey
from ...mapping.accelerator.cost.timeline import Piece
from ...mapping.accelerator.fusion.resizing import resized
from ...mapping.accelerator.stored import from_schedule
from ...targets.accelerator import Accelerator, Direction, Memory
from ...targets.dataflow import COPY_CYCLES, FILL_CYCLES, STEP_CYCLES
from .dataflow import LayerStep, MoveStep, buffer_of
from .hardware import Hardware, port_of
from .plan import StagePlan, name_of
from .planes import required_unrolls, spans_planes

_ROW_AXES = 2
"""The last axes of a tile, which make up a row."""


@dataclass(frozen=True)
class Move:
    """Copies, fills or transfers of one kind, and what they cost."""

    kind: str
    """copy or fill; in a stack also load, store or halo; and fetch, for whole weights."""
    nodes: tuple[str, ...]
    bytes: int
    cycles: int
    """In a stack, and for a fetch, other work mostly hides them."""
    energy: float
    """Picojoules."""
    source: str
    """A memory. A fill has its target's."""
    target: str


class MoveWork(NamedTuple):
    """What a move asks of the hardware."""

    move: Move
    """As if nothing else ran, and the host were free."""
    beats: dict[PortKey, float]
    """Of one command."""
    setup: int
    commands: int

    @property
    def pieces(self) -> list[Piece]:
        """Of one command."""
        moving = Piece(max(self.beats.values(), default=1), self.beats, rank=self.move.bytes / self.commands)
        return [moving, Piece(self.setup, {})]


def move_work(step: MoveStep, homes: Mapping[str, Memory], hardware: Hardware, kind: str = "") -> MoveWork:
    """Each of a move's commands waits for its latency, and then for the busiest port. `homes` is by operand."""
    memories, target, source = hardware.accelerator.memories, homes["O"], homes.get("I", homes["O"])
    rise = memories.index(target) - memories.index(source)
    directions: dict[str, Direction] = {"O": "fh" if rise < 0 else "fl", "I": "th" if rise > 0 else "tl"}
    shape = [length for length in step.views["O"].shape if length > 1]
    size, commands = prod(shape) * step.itemsize, prod(shape[:-RANK])
    busy, energy = defaultdict[PortKey, float](float), 0.0
    for operand, view in step.views.items():
        memory, direction = homes[operand], directions[operand]
        if port := port_of(memory, step.role, direction):
            runs = _runs(view.shape, view.axes, step.itemsize, memory.joins_rows)
            busy[memory.name, port.name] += float(runs.dma_beats(8 * step.itemsize, memory, direction, port))
            energy += 8 * size / port.bandwidth_max * memory.energy(direction)
    setup = COPY_CYCLES + hardware.accelerator.latency(source) if step.is_copy else FILL_CYCLES
    cycles, kind = commands * (setup + max(busy.values(), default=0)), kind or ("copy" if step.is_copy else "fill")
    move = Move(kind, tuple(node_names(step.op)), size, round(cycles), energy, source.name, target.name)
    return MoveWork(move, dict(busy), setup, commands)


def planned_work(plan: StagePlan, step: MoveStep, kind: str = "") -> MoveWork:
    """The work of a move between its buffers' homes."""
    return move_work(step, {name: plan.home(buffer_of(x)) for name, x in step.views.items()}, plan.hardware, kind)


def lone_move(work: MoveWork, hardware: Hardware) -> Move:
    """A move as a step of its own."""
    each, issue = work.move.cycles / work.commands, hardware.accelerator.commands
    cycles = issue.start + issue.dma + each + (work.commands - 1) * max(each, issue.dma) + STEP_CYCLES
    return replace(work.move, cycles=round(cycles))


@lru_cache(maxsize=4096)
def _runs(shape: tuple[int, ...], all_axes: tuple[Digits, ...], itemsize: int, joins_rows: bool) -> Runs:
    """The runs of one of a move's commands, which takes the last five axes that are longer than 1."""
    digits: list[Digit] = []
    axes = [(length, axis) for length, axis in zip(shape, all_axes, strict=True) if length > 1]
    for number, (length, axis) in enumerate(reversed(axes[-RANK:])):
        for size, stride in reversed(axis):
            is_parted = number >= _ROW_AXES and not joins_rows
            digits.append((min(size, length), 0 if is_parted else stride / itemsize))
            length = ceil_div(length, size)
    return runs_of(digits)


@lru_cache(maxsize=1024)
def _cost(layer: Layer, accelerator: Accelerator, mapping: schedule.Mapping, is_piece: bool) -> Cost:
    spatial, temporal = from_schedule(mapping, layer)
    return evaluate(layer, accelerator, *(resized(spatial, temporal, layer) if is_piece else (spatial, temporal)))


def _check_planes(plan: StagePlan, step: LayerStep, mapping: schedule.Mapping) -> None:
    """Check that the array steps from plane to plane of the operands that it finds in their homes."""
    homes, hardware = plan.homes_of(step), plan.hardware
    direct = {name: x for name, x in step.views.items() if x.line and homes[name] is hardware.spanning(name)[0]}
    for loop, plane in required_unrolls(direct):
        spatial, _ = from_schedule(mapping, step.form.hardware_layer)
        lanes = extent(unrolls(spatial), loop)
        is_output_in_planes = loop == "K" and "O" in direct and direct["O"].blocks[-1] == plane
        if lanes != plane and not (is_output_in_planes and lanes % plane == 0 and spans_planes(step, plane)):
            raise MappingError(f"an operand lies in planes of {plane} channels, so it must unroll {loop} by that")


def layer_cost(plan: StagePlan, step: LayerStep) -> Cost:
    """The cost of a layer, or of a piece of one, under the mapping that the plan or the IR has for it."""
    mapping = step.op.mapping.data if step.op.mapping else plan.mappings.get(step.number)
    if mapping is None:
        raise MappingError(f"{name_of(step.op)} has no mapping: run map-layers first")
    accelerator = plan.hardware.described
    try:
        _check_planes(plan, step, mapping)
        return _cost(plan.in_place(step.form.hardware_layer, step), accelerator, mapping, step.is_piece)
    except MappingError as error:
        raise MappingError(f"the mapping of {name_of(step.op)} cannot run on {accelerator.name}: {error}") from None


def _tile_buffers(layer: Layer, cost: Cost, homes: dict[str, str]) -> tuple[LayerBuffer, ...]:
    """The buffers below the operands' homes, along the hardware's five axes."""
    operands = {operand.name: operand for operand in (*layer.operands, *layer.extras)}
    buffers: list[LayerBuffer] = []
    for room in cost.buffers:
        if room.memory == homes[room.operand]:
            continue
        operand = operands[room.operand]
        loops = (*operand.loops, *(window.output for window in operand.windows))
        lengths = dict(zip(loops, map(int, room.shape), strict=True))
        shape = TABLE_SHAPE if is_table(operand.name) else tuple(lengths.get(x, 1) for x in axes_of(operand.name))
        buffers.append(LayerBuffer(operand.name, room.memory, 2 if room.double_buffered else 1, shape))
    return tuple(buffers)


def record_buffers(plan: StagePlan, step: LayerStep) -> None:
    """Write a mapped layer's buffers into the IR.

    Buffers that are there stay, and so keep their counts, unless an edit of the mapping has changed their shapes.
    """
    op, cost = step.op, layer_cost(plan, step)
    homes = {operand: memory.name for operand, memory in plan.homes_of(step).items()}
    buffers = _tile_buffers(step.form.hardware_layer, cost, homes)
    stated = op.buffers.data if op.buffers else ()
    if op.buffers is None or _tiles(stated) != _tiles(buffers):
        op.buffers = BuffersAttr(buffers)
    assert cost.finished_in is not None
    op.finished_in = MemoryNameAttr(cost.finished_in)


def _tiles(buffers: tuple[LayerBuffer, ...]) -> set[tuple[str, str, tuple[int, ...]]]:
    return {(buffer.operand, buffer.memory, buffer.shape) for buffer in buffers}
