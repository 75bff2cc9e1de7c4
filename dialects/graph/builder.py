"""Building `graph` ops conveniently."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from xdsl.builder import Builder
from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Operation, SSAValue

from ...algebra.sizes import OpenSize, Size, dims_in
from ...algebra.streams import streams_of
from ..common.attributes import layout_of
from ..common.tensors import Array, bounds_of, dtype_of, is_open, rank_of, room_of, size_of, sizes_of
from .elementwise import ELEMENTWISE_OPS, CastOp
from .movement import BroadcastOp, ConcatOp, GatherOp, PadOp, Pick, ReshapeOp, SliceOp, TransposeOp
from .primitive import Computation, ConstantOp, Primitive, constant_value
from .reduction import ConvOp, MatmulOp, ReduceOp, ReducingOp
from .sizes import IotaOp, SizesOp

FOLDED_ELEMENTS = 1 << 16
"""Folding may grow the constants by this much, so that a broadcast of one number stays one number."""


def is_streamed(value: SSAValue) -> bool:
    """Whether a value is weights in their stored form, which kernels read as it is."""
    return isinstance(value.owner, ConstantOp) and streams_of(layout_of(value)) > 0


def folded(op: Primitive) -> Array | None:
    """The op's result, if it is known at compile time and worth storing."""
    if is_open(op.result):
        return None
    if not size_of(op.result):
        return np.zeros(op.shape, dtype_of(op.result))
    if isinstance(op, ReducingOp) and not room_of(op.inputs[0]):  # A reduction of nothing needs no data.
        return op.evaluate(*(np.zeros(bounds_of(value), dtype_of(value)) for value in op.inputs))
    arrays = [array for array in map(constant_value, op.inputs) if array is not None]
    if len(arrays) < len(op.inputs) or dims_in(op.size_settings) or any(map(is_streamed, op.inputs)):
        return None
    if size_of(op.result) > sum(array.size for array in arrays) + FOLDED_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(op.evaluate(*arrays))


class GraphBuilder:
    """Inserts ops with one location. Computations on constants fold at once, and ops that do nothing are left out."""

    def __init__(self, builder: Builder, location: LocationAttr | None = None):
        self.builder = builder
        self.location = location or UnknownLoc()

    def insert(self, op: Operation) -> Sequence[SSAValue]:
        """Insert any op as it is, and return its results."""
        op.location = self.location
        return self.builder.insert(op).results

    def add(self, op: Primitive) -> SSAValue:
        """Insert a primitive, or the constant that it folds to, and return the result."""
        op.location = self.location
        if isinstance(op, Computation) and (array := folded(op)) is not None:
            op.drop_all_references()
            return self.constant(array)
        return self.insert(op)[0]

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> SSAValue:
        """Insert a constant. The array is not copied, so the caller must not change it afterwards."""
        return self.insert(ConstantOp(np.asarray(value, dtype)))[0]

    def operand(self, value: Array | float | OpenSize, dtype: DTypeLike) -> SSAValue:
        """A constant, or the run-time value of a size."""
        if isinstance(value, OpenSize):
            return self.cast(self.add(SizesOp([value], ())), dtype)
        return self.constant(value, dtype)

    def iota(self, length: Size, dtype: DTypeLike = np.int64) -> SSAValue:
        """0, 1, 2, ... up to a length."""
        if isinstance(length, OpenSize):
            return self.cast(self.add(IotaOp(length)), dtype)
        return self.constant(np.arange(length, dtype=np.dtype(dtype)))

    def apply(self, function: str, *operands: SSAValue | Array | float | OpenSize) -> SSAValue:
        """An elementwise function. Numbers, sizes and arrays take the type of the last value among the operands."""
        dtype = next(dtype_of(operand) for operand in reversed(operands) if isinstance(operand, SSAValue))
        values = [operand if isinstance(operand, SSAValue) else self.operand(operand, dtype) for operand in operands]
        return self.elementwise(function, values)

    def elementwise(self, function: str, operands: Sequence[SSAValue]) -> SSAValue:
        return self.add(ELEMENTWISE_OPS[function](operands))

    def cast(self, x: SSAValue, dtype: DTypeLike) -> SSAValue:
        return x if dtype_of(x) == dtype else self.add(CastOp(x, dtype))

    def reshape(self, x: SSAValue, shape: Sequence[Size]) -> SSAValue:
        return x if sizes_of(x) == tuple(shape) else self.add(ReshapeOp(x, shape))

    def transpose(self, x: SSAValue, axes: Sequence[int]) -> SSAValue:
        return x if list(axes) == list(range(rank_of(x))) else self.add(TransposeOp(x, axes))

    def broadcast(self, x: SSAValue, shape: Sequence[Size]) -> SSAValue:
        return x if sizes_of(x) == tuple(shape) else self.add(BroadcastOp(x, shape))

    def slice(self, x: SSAValue, ranges: Sequence[range | Pick]) -> SSAValue:
        is_whole = list(map(Pick.of, ranges)) == [Pick(0, size) for size in sizes_of(x)]
        return x if is_whole else self.add(SliceOp(x, ranges))

    def slice_axis(self, x: SSAValue, axis: int, picked: range | Pick) -> SSAValue:
        """Slice one axis, and keep the others whole."""
        return self.slice(x, [picked if other == axis else Pick(0, size) for other, size in enumerate(sizes_of(x))])

    def pad(self, x: SSAValue, before: Sequence[int], after: Sequence[int], fill: Any = 0) -> SSAValue:
        return self.add(PadOp(x, before, after, fill)) if any(before) or any(after) else x

    def concat(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        return parts[0] if len(parts) == 1 else self.add(ConcatOp(parts, axis))

    def gather(self, data: SSAValue, indices: SSAValue, axis: int) -> SSAValue:
        return self.add(GatherOp(data, indices, axis))

    def reduce(self, x: SSAValue, by: str, axes: Sequence[int]) -> SSAValue:
        return self.add(ReduceOp(x, by, axes)) if axes else x

    def matmul(self, left: SSAValue, right: SSAValue) -> SSAValue:
        return self.add(MatmulOp(left, right))

    def conv(self, x: SSAValue, weights: SSAValue, **settings: Any) -> SSAValue:
        return self.add(ConvOp(x, weights, **settings))
