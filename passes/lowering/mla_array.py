"""A mapped MLA layer as the IR states it, and the ops that set the array up for it."""

from collections.abc import Mapping, Sequence
from math import prod

from xdsl.ir import SSAValue

from ...algebra.layer import Operand
from ...algebra.nest import extent, unrolls
from ...algebra.vector import even_part
from ...dialects import mla
from ...dialects.common.numbers import IntAttr, IntsAttr, WordAttr
from ...dialects.mla.buffers import LayerBuffer
from ...dialects.mla.form import LOOPS, axes_of
from ...dialects.mla.tiles import STATE
from ...dialects.mla.vector import RoutineAttr
from ...errors import MappingError
from ...mapping.accelerator.dataflow import wired_for
from ...mapping.accelerator.fusion.resizing import resized
from ...mapping.accelerator.stored import from_schedule
from ...targets.accelerator import Memory
from ...targets.dataflow import array_of
from ..mla.dataflow import LayerStep
from ..mla.plan import name_of
from .mla_commands import CommandBuilder


class StatedLayer:
    """The loops and buffers that an `mla.layer` carries. A *cut* counts temporal loops, from the innermost."""

    def __init__(self, step: LayerStep):
        op = step.op
        if op.mapping is None or op.buffers is None or op.finished_in is None:
            raise MappingError(f"{name_of(op)} has no mapping: run map-layers first")
        self.name, self.form, self.layer = name_of(op), step.form, step.form.hardware_layer
        self.spatial, self.temporal = from_schedule(op.mapping.data, self.layer)
        if step.is_piece:
            self.spatial, self.temporal = resized(self.spatial, self.temporal, self.layer)
        self.loops, self._boundaries = self.temporal.loops, self.temporal.boundaries
        self.finished_in = op.finished_in.data
        self._buffers = {(buffer.operand, buffer.memory): buffer for buffer in op.buffers.data}

    def mismatch(self, problem: str) -> MappingError:
        """The error for buffers that do not suit the mapping, as after an edit of the text."""
        return MappingError(f"{self.name} cannot be lowered: {problem}. Delete its buffers, to have them chosen again")

    def buffer(self, operand: str, memory: Memory) -> LayerBuffer:
        if (operand, memory.name) not in self._buffers:
            raise self.mismatch(f"{operand} has no buffer in {memory.name}")
        return self._buffers[operand, memory.name]

    def cut(self, operand: str, memory: Memory) -> int:
        """How many loops an operand's tile in a memory covers."""
        if memory.name not in self._boundaries.get(operand, {}):
            raise self.mismatch(f"no loop holds {operand} in {memory.name}")
        return self._boundaries[operand][memory.name]

    def span(self, loop: str, cut: int) -> int:
        """How many indices of a loop the array and the temporal loops inside a cut cover."""
        return extent(unrolls(self.spatial), loop) * extent(self.loops[:cut], loop)

    def length(self, loop: str, cut: int) -> int:
        """As `span`, but no more than the loop has."""
        return min(self.span(loop, cut), self.form.sizes[loop])


def configure_array(commands: CommandBuilder, stated: StatedLayer) -> SSAValue:
    """The `mla.configure` of a layer, after the feeds of its operands."""
    form, windows = stated.form, stated.form.windows.values()
    feeds = [feed for operand in stated.layer.operands for feed in _feeds(commands, stated, operand)]
    accelerator = wired_for(commands.plan.hardware.accelerator, stated.layer, stated.spatial, stated.temporal)
    drain = sum(_units_in_use(stated, axis) - 1 for axis in accelerator.systolic_axes)
    op = mla.ConfigureOp(
        feeds,
        STATE,
        by=WordAttr(form.combine),
        fill=IntAttr(form.fill),
        sizes=IntsAttr.of(form.sizes[loop] for loop in LOOPS),
        unrolls=IntsAttr.of(stated.span(loop, 0) for loop in LOOPS),
        strides=IntsAttr.of(window.stride for window in windows),
        dilations=IntsAttr.of(window.dilation for window in windows),
        padding=IntsAttr.of(window.padding for window in windows),
        lengths=IntsAttr.of(window.size for window in windows),
        drain=IntAttr(drain),
        in_columns=IntAttr(1) if array_of(accelerator) else None,
    )
    return commands.add(op)


def vector_command(
    commands: CommandBuilder, stated: StatedLayer, box: Sequence[SSAValue], tiles: Mapping[str, SSAValue]
) -> mla.VectorOp:
    """The run of the vector unit over a box of a layer, whose operands are in these tiles."""
    form, unit = stated.form, commands.plan.hardware.accelerator.vector_unit
    if unit is None or form.routine is None:
        raise MappingError(f"{stated.name} needs a vector unit: add `vector_unit: {{lanes: 32}}` to the target file")
    unrolls = IntsAttr.of(even_part(stated.span(loop, 0), unit.lanes) for loop in axes_of("O"))
    operands = [*box, tiles["O"], *(tiles[name] for name in form.loaded)]
    return mla.VectorOp(operands, routine=RoutineAttr(form.routine), unrolls=unrolls)


def _units_in_use(stated: StatedLayer, axis: str) -> int:
    return prod(stated.spatial.get(axis, {}).values())


def _feeds(commands: CommandBuilder, stated: StatedLayer, operand: Operand) -> list[SSAValue]:
    """One feed for each of an operand's memories, up to the first that spans the array."""
    hardware, name = commands.plan.hardware, operand.name
    chain = hardware.chain(name)
    feeds: list[SSAValue] = []
    for level in range(hardware.first_spanning(name) + 1):
        if level == 0:
            cut, buffers = _stationary_loops(stated, operand, chain[0]), 1
        else:
            cut, buffers = stated.cut(name, chain[level - 1]), stated.buffer(name, chain[level - 1]).count
        served = unrolls(stated.spatial, hardware.served_axes(name, level))
        op = mla.FeedOp(
            (),
            STATE,
            memory=commands.number_of(chain[level]),
            role=WordAttr(operand.role),
            buffers=IntAttr(buffers),
            spans=IntsAttr.of(stated.span(loop, cut) for loop in LOOPS),
            lanes=IntsAttr.of(extent(served, loop) for loop in LOOPS),
        )
        feeds.append(commands.add(op))
    return feeds


def _stationary_loops(stated: StatedLayer, operand: Operand, lowest: Memory) -> int:
    """For how many of the innermost loops an operand stays in the multipliers. A sum is written at every step."""
    if operand is stated.layer.output:
        return 0
    limit = stated.cut(operand.name, lowest)
    return next((cut for cut in range(limit) if stated.loops[cut][0] in operand.relevant), limit)
