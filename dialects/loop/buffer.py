"""The loop dialect's buffers, and its bridges from tensors to them."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from xdsl.dialects.builtin import MemRefType, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, SymbolTable

from ...algebra.layout import Layout
from ...algebra.sizes import least, value_at
from ..common.attributes import buffer_bytes, buffer_for, is_dense, layout_of
from ..common.interfaces import Machine
from ..common.numbers import Blob, BlobAttr, IntAttr, IntsAttr, NumberAttr, SizeAttr, WordAttr
from ..common.tensors import Array, Shape, bounds_of, dtype_of, is_open, require, same_tensor, sizes_of
from .syntax import LowOp

MAX_LOCAL_BYTES = 1 << 16


def _fresh_memory(value: SSAValue) -> Array:
    """Memory for a buffer, with all bits set. That is NaN for floats, so reading what was never written shows."""
    return np.full(buffer_bytes(value), 0xFF, np.uint8).view(dtype_of(value))


def _shape_now(value: SSAValue, machine: Machine) -> Shape:
    """The shape that a tensor or a buffer has in this run."""
    return tuple(value_at(size, machine.sizes) for size in sizes_of(value))


def _layout_now(value: SSAValue, machine: Machine) -> Layout:
    return layout_of(value).at(sizes_of(value), machine.sizes)


class BufferOp(LowOp, ABC):
    """An op that gives a buffer, which the interpreter holds as a flat array."""

    result = result_def(MemRefType)

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return (_fresh_memory(self.result),)


@irdl_op_definition
class AllocOp(BufferOp):
    """Memory that `plan-memory` has yet to place."""

    name = "loop.alloc"


@irdl_op_definition
class ArenaOp(BufferOp):
    """All the planned memory of a function: the model's arena in an entry function, a thread's scratch in a kernel."""

    name = "loop.arena"
    traits = traits_def(HasParent(FuncOp))


def arena_bytes(function: FuncOp) -> int:
    """The size of a function's planned memory."""
    return sum(buffer_bytes(op.result) for op in function.body.block.ops if isinstance(op, ArenaOp))


@irdl_op_definition
class LocalOp(BufferOp):
    """A small array on the stack, which the C compiler may keep in registers."""

    name = "loop.local"

    def check(self) -> None:
        fits = buffer_bytes(self.result) <= MAX_LOCAL_BYTES
        require(fits, f"the stack takes at most {MAX_LOCAL_BYTES:,} bytes at once: use loop.alloc")


@irdl_op_definition
class ViewOp(BufferOp):
    """Part of another buffer, from an offset in bytes."""

    name = "loop.view"
    source = operand_def(MemRefType)
    offset = prop_def(SizeAttr)

    def check(self) -> None:
        start = least(self.offset.data)
        # The bounds of open sizes are not all reached in one run, so they prove nothing about the end.
        is_inside = is_open(self.source) or start + buffer_bytes(self.result) <= buffer_bytes(self.source)
        require(start >= 0 and is_inside, "the view leaves its buffer")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        start = value_at(self.offset.data, machine.sizes)
        memory = operands[0].view(np.uint8)[start:][: buffer_bytes(self.result)]
        return (memory.view(dtype_of(self.result)),)


@irdl_op_definition
class WeightsOp(BufferOp):
    """A constant, in the layout of its type."""

    name = "loop.weights"
    value = prop_def(BlobAttr)

    def check(self) -> None:
        require(same_tensor(self.value.data.type, self.result), f"the data is {self.value.data.type}")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return (layout_of(self.result).pack(self.value.data.array),)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.value.data.print(printer, self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        blob, type = Blob.parse(parser)
        return cls((), type, value=BlobAttr(blob))


@irdl_op_definition
class TensorOp(LowOp):
    """The tensor that a buffer holds now."""

    name = "loop.tensor"
    buffer = operand_def(MemRefType)
    result = result_def(TensorType)

    def check(self) -> None:
        _require_holds(self.buffer, self.result)

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return (_layout_now(self.result, machine).read(operands[0], _shape_now(self.result, machine)).copy(),)


@irdl_op_definition
class WriteOp(LowOp):
    """Says which buffer an op's result is computed into."""

    name = "loop.write"
    buffer = operand_def(MemRefType)
    tensor = operand_def(TensorType)
    stage = prop_def(IntAttr)

    def check(self) -> None:
        _require_holds(self.buffer, self.tensor)

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        _layout_now(self.buffer, machine).write(*operands)
        return ()


def _require_holds(buffer: SSAValue, tensor: SSAValue) -> None:
    require(buffer.type == buffer_for(tensor), f"{buffer.type} does not hold {tensor.type}")


@irdl_op_definition
class BorderOp(LowOp):
    """Fills the edges of a buffer, and leaves its inside alone."""

    name = "loop.border"
    buffer = operand_def(MemRefType)
    before = prop_def(IntsAttr)
    after = prop_def(IntsAttr)
    fill = prop_def(NumberAttr)
    stage = prop_def(IntAttr)

    def check(self) -> None:
        shape, before, after = bounds_of(self.buffer), self.before.data, self.after.data
        require(len(shape) == len(before) == len(after), f"a border needs {len(shape)} values in each list")
        for start, size, end in zip(before, shape, after, strict=True):
            require(min(start, end) >= 0 and start + end <= size, "no such border")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        array = _layout_now(self.buffer, machine).read(operands[0], _shape_now(self.buffer, machine))
        edges = zip(self.before.data, array.shape, self.after.data, strict=True)
        is_border = np.ones(array.shape, bool)
        is_border[tuple(slice(start, size - end) for start, size, end in edges)] = False
        array[is_border] = self.fill.value(array.dtype)
        return ()


def require_callee(op: Operation, name: str, types: Sequence[Attribute]) -> None:
    """Require the module to have a function of this name, which takes these types."""
    callee = SymbolTable.lookup_symbol(op, name)
    require(isinstance(callee, FuncOp), f"there is no function {name}")
    fits = isinstance(callee, FuncOp) and callee.function_type.inputs.data == tuple(types)
    require(fits, f"{name} does not take ({', '.join(map(str, types))})")


UNTIED = -1


@irdl_op_definition
class EnterOp(LowOp):
    """The one native call of a chain of stages: the function gets buffers for the operands, then for the results.

    In a model with state, `tied` has for each result the operand whose memory it takes over, or -1. Only then may the
    function's buffers have layouts.
    """

    name = "loop.enter"

    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    function = prop_def(WordAttr)
    tied = opt_prop_def(IntsAttr)

    def _buffers(self) -> Sequence[SSAValue]:
        """The function's arguments."""
        callee = SymbolTable.lookup_symbol(self, self.function.data)
        require(isinstance(callee, FuncOp), f"there is no function {self.function.data}")
        return callee.args if isinstance(callee, FuncOp) else ()

    def check(self) -> None:
        tensors = (*self.inputs, *self.outputs)
        if self.tied is None:
            require(all(map(is_dense, tensors)), "the operands and results must be dense")
            require_callee(self, self.function.data, [buffer_for(tensor) for tensor in tensors])
            return
        buffers, tied = self._buffers(), self.tied.data
        fits = len(buffers) == len(tensors) and all(map(same_tensor, buffers, tensors))
        require(fits, f"{self.function.data} does not take a buffer for each operand and result")
        are_operands = all(UNTIED <= number < len(self.inputs) for number in tied)
        require(len(tied) == len(self.outputs) and are_operands, "`tied` needs an operand's number for each result")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        buffers, count = self._buffers(), len(operands)
        memories = [_fresh_memory(buffer) for buffer in buffers]
        for result, operand in enumerate(() if self.tied is None else self.tied.data, count):
            if operand != UNTIED:
                memories[operand] = memories[result] = max(memories[operand], memories[result], key=len)
        for buffer, memory, array in zip(buffers, memories, operands, strict=False):
            _layout_now(buffer, machine).write(memory, array)
        machine.call(self.function.data, memories)
        results = zip(buffers[count:], memories[count:], strict=True)
        return [_layout_now(buffer, machine).read(memory, _shape_now(buffer, machine)) for buffer, memory in results]
