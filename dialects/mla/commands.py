"""An MLA's program: commands to its queues. Each is one function of runtime/c/afe_mla.h.

The interpreter carries each command out at once. Only the C model checks that the waits are enough.
"""

from abc import ABC
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, opt_prop_def, prop_def, region_def, traits_def
from xdsl.traits import HasParent, NoTerminator

from ..common.interfaces import Machine
from ..common.numbers import IntAttr, IntsAttr
from ..common.tensors import require
from ..loop import IndexedOp, LowOp
from .tiles import PostType, TileOp, TileType, tile_op

MEMORIES, PORTS, QUEUES, EVENTS = 16, 64, 32, 64
"""The most that the header allows."""
ARRAY, VECTOR = 0, QUEUES - 1
"""The queues of the array and of the vector unit. Those between are DMA channels."""
_PORTS_OF_MEMORY = 4 * 4
"""A memory's entries in the table of ports: one for each role and direction."""


class BodyOp(LowOp, ABC):
    """An op that runs its region once."""

    body = region_def("single_block")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return machine.run(self.body)


@irdl_op_definition
class ProgramOp(BodyOp):
    """The commands of one MLA stage, which has the accelerator to itself.

    That has memories of some `bytes`, the last being the host's, and ports of some `bandwidths` in bits a cycle.
    `ports` says which port serves each memory, role and direction, or has -1. The other settings decide only times:
    they are those of `afe_mla_chip` in the header, and 0 if left out.
    """

    name = "mla.program"
    bytes = prop_def(IntsAttr)
    bandwidths = prop_def(IntsAttr)
    ports = prop_def(IntsAttr)
    dma_issue_cycles = opt_prop_def(IntAttr)
    matmul_issue_cycles = opt_prop_def(IntAttr)
    conv_issue_cycles = opt_prop_def(IntAttr)
    start_cycles = opt_prop_def(IntAttr)
    latencies = opt_prop_def(IntsAttr)
    bursts = opt_prop_def(IntsAttr)
    read_burst_cycles = opt_prop_def(IntsAttr)
    write_burst_cycles = opt_prop_def(IntsAttr)
    parts_rows = opt_prop_def(IntsAttr)
    operand_bits = opt_prop_def(IntsAttr)
    columns = opt_prop_def(IntAttr)
    preloaded_role = opt_prop_def(IntAttr)
    preload_cycles = opt_prop_def(IntAttr)
    hides_preload = opt_prop_def(IntAttr)
    instruction_pixels = opt_prop_def(IntAttr)
    instruction_cycles = opt_prop_def(IntAttr)
    traits = traits_def(NoTerminator())

    def check(self) -> None:
        memories, count = len(self.bytes.data), len(self.bandwidths.data)
        require(0 < memories <= MEMORIES and count <= PORTS, f"the limits are {MEMORIES} memories and {PORTS} ports")
        require(min(self.bandwidths.data, default=0) > 0, "every port needs a bandwidth")
        fits = len(self.ports.data) == _PORTS_OF_MEMORY * memories and all(
            -1 <= port < count for port in self.ports.data
        )
        require(fits, "expected a port, or -1, for each of a memory's 4 roles and 4 directions")
        by_memory = (self.latencies, self.bursts, self.read_burst_cycles, self.write_burst_cycles, self.parts_rows)
        for numbers in (setting.data for setting in by_memory if setting is not None):
            require(len(numbers) == memories and min(numbers) >= 0, "expected a number, 0 or more, for each memory")
        require(self.operand_bits is None or len(self.operand_bits.data) == 2, "a multiplier has two inputs")
        for setting in self.properties.values():
            require(not isinstance(setting, IntAttr) or setting.data >= 0, "no time or count can be negative")
        for op in self.walk():
            require(not isinstance(op, TileOp) or 0 <= op.memory.data < memories, "a tile names no memory of these")


@irdl_op_definition
class StepOp(BodyOp):
    """A layer, a copy, or a stack of them. It ends when all of its commands have."""

    name = "mla.step"
    traits = traits_def(NoTerminator(), HasParent(ProgramOp))


def require_issued(op: Operation, queue: int) -> None:
    """Verify that a command is in a step, and goes to a queue that exists."""
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, StepOp):
        parent = parent.parent_op()
    require(parent is not None, "a command must be in an mla.step")
    require(0 <= queue < QUEUES, f"the queues are 0 to {QUEUES - 1}")


class EventOp(IndexedOp, ABC):
    """A command on the event whose number is the op's index expression."""

    queue = prop_def(IntAttr)

    def check(self) -> None:
        require_issued(self, self.queue.data)
        require(0 <= self.at.data.constant < EVENTS, f"the events are 0 to {EVENTS - 1}")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return ()


@irdl_op_definition
class SignalOp(EventOp):
    """Makes an event stand for everything issued to a queue so far."""

    name = "mla.signal"


@irdl_op_definition
class WaitOp(EventOp):
    """Makes a queue's later commands wait for what an event now stands for."""

    name = "mla.wait"


@irdl_op_definition
class DmaOp(LowOp):
    """Copies a box to the first tile from the second: the box of the tile in the lower memory.

    With a chain of post-processing, it finishes sums on the way.
    """

    name = "mla.dma"
    target = operand_def(TileType)
    source = operand_def(TileType)
    post = opt_operand_def(PostType)
    queue = prop_def(IntAttr)

    def check(self) -> None:
        require_issued(self, self.queue.data)
        require(self.queue.data != ARRAY, "queue 0 is the array's")
        target, source = tile_op(self.target).dtype, tile_op(self.source).dtype
        if self.post is None:
            require(target.itemsize == source.itemsize, f"DMA cannot turn {source} into {target}")
        else:
            require(source == np.int32, "post-processing starts from sums of int32")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        target, source, *post = operands
        box = source.box if source.op.memory.data < target.op.memory.data else target.box
        if not all(box):
            return ()
        values = source.read(box)
        target.write(box, post[0](values, box) if post else values.view(target.op.dtype))
        return ()


@irdl_op_definition
class FillOp(LowOp):
    """Sets every element of a tile."""

    name = "mla.fill"
    target = operand_def(TileType)
    value = prop_def(IntAttr)
    queue = prop_def(IntAttr)

    def check(self) -> None:
        require_issued(self, self.queue.data)
        require(tile_op(self.target).dtype.kind != "f", "only a tile of integers can be filled")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        operands[0].write(operands[0].box, np.array(self.value.data))
        return ()
