"""Building an MLA's commands."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np
from xdsl.ir import Block, Region, SSAValue

from ...algebra.index import Index
from ...algebra.space import DType
from ...algebra.view import View
from ...dialects import loop, mla
from ...dialects.common.attributes import buffer_type
from ...dialects.common.numbers import IntAttr, IntsAttr, WordAttr
from ...dialects.mla.tiles import RANGE, TILE
from ...errors import ModelError
from ...mapping.accelerator.dataflow import stationary_role
from ...targets.accelerator import Accelerator, Direction, Memory, Role
from ...targets.dataflow import array_of, hides_preload
from ..mla.dataflow import StageBuffer, buffer_of
from ..mla.hardware import port_of
from ..mla.plan import StagePlan
from .builder import LoopBuilder

_BYTE = np.dtype(np.uint8)
_NO_PORT = -1


def _timing(accelerator: Accelerator) -> dict[str, IntAttr | IntsAttr]:
    """The settings of `mla.program` that decide times, less those that are 0."""
    commands, memories, array = accelerator.commands, accelerator.memories, array_of(accelerator)
    numbers = {
        "dma_issue_cycles": commands.dma,
        "matmul_issue_cycles": commands.matmul,
        "conv_issue_cycles": commands.conv,
        "start_cycles": commands.start,
        "columns": array.columns if array else 0,
    }
    role = stationary_role(accelerator)
    if accelerator.dataflow and role in ("I1", "I2"):
        numbers |= {
            "preloaded_role": get_args(Role).index(role),
            "preload_cycles": accelerator.dataflow.preload_cycles,
            "hides_preload": int(hides_preload(accelerator, role)),
            "instruction_pixels": accelerator.dataflow.instruction_pixels or 0,
            "instruction_cycles": accelerator.dataflow.instruction_cycles,
        }
    lists = {
        "latencies": [accelerator.latency(memory) for memory in memories],
        "bursts": [memory.burst_size or 0 for memory in memories],
        "read_burst_cycles": [memory.read_burst_cycles for memory in memories],
        "write_burst_cycles": [memory.write_burst_cycles for memory in memories],
        "parts_rows": [int(not memory.joins_rows) for memory in memories],
        "operand_bits": accelerator.operand_bits,
    }
    settings: dict[str, IntAttr | IntsAttr] = {name: IntAttr(number) for name, number in numbers.items() if number}
    return settings | {name: IntsAttr.of(values) for name, values in lists.items() if any(values)}


class CommandBuilder:
    """Appends the ops of a stage's program. `buffers` has the host's buffer for each of its arguments and results."""

    def __init__(self, plan: StagePlan, build: LoopBuilder, buffers: Mapping[SSAValue, SSAValue]):
        self.plan, self.build, self._buffers = plan, build, buffers
        self._memories = plan.hardware.accelerator.memories
        self._numbers = {memory.name: number for number, memory in enumerate(self._memories)}
        self._spaces = {memory.name: self._address_space(memory) for memory in self._memories}
        self.shifts: dict[StageBuffer, Index] = {}
        """For each of a stack's pairs of buffers, where the one whose turn it is starts."""

    def _address_space(self, memory: Memory) -> SSAValue:
        """The buffer that stands for a memory. Of the top one, the host provides only what the stage works in."""
        if memory is self.plan.hardware.top:
            space = self.add(loop.AllocOp((), buffer_type([self.plan.floor(memory)], _BYTE)))
        else:
            space = self.add(mla.MemoryOp((), buffer_type([memory.size // 8], _BYTE)))
        if memory.name.isidentifier() and memory.name.isascii():
            space.name_hint = memory.name
        return space

    def program(self, body: Block) -> mla.ProgramOp:
        """The op that describes the hardware, around the steps in `body`."""
        ports = [(memory, port) for memory in self._memories for port in memory.ports]
        table: list[int] = []
        for memory in self._memories:
            for role in (*get_args(Role), None):
                for direction in get_args(Direction):
                    port = port_of(memory, role, direction)
                    table.append(_NO_PORT if port is None else ports.index((memory, port)))
        return mla.ProgramOp(
            operands=(),
            type=None,
            regions=[Region(body)],
            bytes=IntsAttr.of(memory.size // 8 for memory in self._memories),
            bandwidths=IntsAttr.of(port.bandwidth_max for _, port in ports),
            ports=IntsAttr.of(table),
            **_timing(self.plan.hardware.accelerator),
        )

    def drop_unused_memories(self) -> None:
        for space in self._spaces.values():
            if not space.uses and isinstance(space.owner, loop.LowOp):
                space.owner.detach()

    def number_of(self, memory: Memory) -> IntAttr:
        return IntAttr(self._numbers[memory.name])

    def add(self, op: loop.LowOp) -> SSAValue:
        return self.build.insert(op).results[0]

    def range(self, first: Index, length: int, size: int) -> SSAValue:
        """`length` indices from `first`, cut short at `size`."""

        def make() -> SSAValue:
            op = self.build.indexed(mla.RangeOp, (), first, RANGE, length=IntAttr(length), size=IntAttr(size))
            return self.add(op)

        return self.build.once(("range", first, length, size), make)

    def all_of(self, size: int) -> SSAValue:
        """The range of a whole axis."""
        return self.range(Index(), size, size)

    def tile(
        self,
        memory: Memory,
        address: Index,
        box: Sequence[SSAValue],
        dtype: DType,
        role: str,
        strides: Sequence[int],
        host_buffer: SSAValue | None = None,
        **settings: IntAttr | IntsAttr,
    ) -> SSAValue:
        """A tile at an address in a memory, or in one of the host's buffers."""
        words = {"element": WordAttr(dtype.name), "role": WordAttr(role)}
        settings |= {"memory": self.number_of(memory), "strides": IntsAttr.of(strides)}
        buffer = self._spaces[memory.name] if host_buffer is None else host_buffer
        return self.add(self.build.indexed(mla.TileOp, [buffer, *box], address, TILE, **words, **settings))

    def whole(
        self,
        view: View,
        dtype: DType,
        role: str,
        *,
        is_home: bool,
        offset: Index | int = 0,
        box: Sequence[SSAValue] | None = None,
    ) -> SSAValue:
        """The tile that is all of a view with five axes. With `box`, its elements go by those indices."""
        buffer = buffer_of(view)
        if buffer.value is not None and buffer.value not in self._buffers:
            raise ModelError("an MLA stage's constants must be its arguments by now: run bufferize first")
        settings: dict[str, IntAttr | IntsAttr] = {"home": IntAttr(1)} if is_home else {}
        if any(view.blocks):
            settings |= {"blocks": IntsAttr.of(view.blocks), "jumps": IntsAttr.of(view.jumps)}
        address = Index.of(offset) + view.offset + self.plan.addresses.get(buffer, 0) + self.shifts.get(buffer, 0)
        box = box or [self.all_of(size) for size in view.shape]
        host_buffer = None if buffer.value is None else self._buffers[buffer.value]
        return self.tile(self.plan.home(buffer), address, box, dtype, role, view.strides, host_buffer, **settings)

    def dma(self, queue: int, target: SSAValue, source: SSAValue, post: SSAValue | None = None) -> None:
        operands = [target, source] if post is None else [target, source, post]
        self.build.insert(mla.DmaOp(operands, queue=IntAttr(queue)))

    def signal(self, queue: int, event: Index) -> None:
        self.build.insert(self.build.indexed(mla.SignalOp, (), event, queue=IntAttr(queue)))

    def wait(self, queue: int, event: Index) -> None:
        self.build.insert(self.build.indexed(mla.WaitOp, (), event, queue=IntAttr(queue)))
