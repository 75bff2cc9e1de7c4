"""Quantizing and dequantizing, and the products that take integers and give their sums or floats."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from ....algebra.rounding import ceil_div
from ....algebra.sizes import fixed
from ....algebra.space import DType
from ....dialects.common.tensors import Sizes, bounds_of, dtype_of, rank_of, shape_of, size_of, sizes_of
from ....dialects.graph import DequantizeOp, QuantizeOp, constant_value, splat_value
from ....dialects.graph.blocked import INT8_ACTIVATIONS
from ....dialects.graph.integer import centered, centered_matmul, is_byte
from ....runtime.memory import is_narrow
from ..context import Context, axis_of, check
from ..element_types import carrier, element_type_of
from ..idioms import along, standard
from ..narrow import E8M0
from ..registry import MICROSOFT, operator

BYTE_STEPS = 255
"""The distance from the least value of an 8-bit type to its greatest."""

INT32_DEPTH = np.iinfo(np.int32).max // BYTE_STEPS**2
"""The most products of bytes, less their zero points, that are sure to add up within int32."""


def fitted(g: Context, parameter: SSAValue, shape: Sizes, axis: int, block_size: int = 0) -> SSAValue:
    """A scale or zero point, for a tensor or each index or block of an axis, in a shape that broadcasts."""
    if size_of(parameter) == 1:
        return g.reshape(parameter, ())
    axis = axis_of(axis, len(shape))
    if not block_size:
        found = shape_of(parameter)
        check(
            found == (fixed(shape[axis]),), f"axis {axis} of {shape} cannot take scales or zero points of shape {found}"
        )
        return along(g, parameter, 0, len(shape) - axis)
    check(block_size > 0, f"the block size cannot be {block_size}")
    before, blocks, after = shape[:axis], ceil_div(fixed(shape[axis]), block_size), shape[axis + 1 :]
    expected = (*before, blocks, *after)
    check(
        shape_of(parameter) == tuple(map(fixed, expected)),
        f"blocks of {block_size} need scales and zero points of shape {expected}",
    )
    repeated = g.broadcast(g.reshape(parameter, (*before, blocks, 1, *after)), (*before, blocks, block_size, *after))
    return g.slice_axis(g.reshape(repeated, (*before, blocks * block_size, *after)), axis, range(fixed(shape[axis])))


@operator("QuantizeLinear", domain=MICROSOFT, own_types=True)
@operator("QuantizeLinear", own_types=True)
def quantize(
    g: Context,
    x: SSAValue,
    scale: SSAValue,
    zero: SSAValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> SSAValue:
    """The division has the scale's type, or `precision`. `saturate` concerns only 8-bit floats."""
    if zero is None:
        zero = g.tensor(np.zeros((), element_type_of(output_dtype or TensorProto.UINT8)))
    target = g.element_type(zero)
    quotient = element_type_of(precision) if precision else _real_type(g, scale)
    x, scale = g.convert(x, quotient), g.convert(scale, quotient)
    scale, zero = (fitted(g, parameter, sizes_of(x), axis, block_size) for parameter in (scale, zero))
    if is_narrow(quotient):
        x, scale = g.convert(g.apply("div", x, scale), quotient), g.constant(1, dtype_of(scale))
    return to_steps(g, x, scale, zero, target, bool(saturate))


def _real_type(g: Context, scale: SSAValue) -> DType:
    """The float type in which a scale is applied."""
    dtype = g.element_type(scale)
    if dtype == E8M0:
        return np.dtype(np.float32)
    return dtype if dtype_of(scale).kind == "f" else np.dtype(np.float64)


def to_steps(g: Context, x: SSAValue, scale: SSAValue, zero: SSAValue, dtype: DType, saturate: bool = True) -> SSAValue:
    """`x / scale + zero` in any quantized type, whose carrier the zero point has. The parameters broadcast."""
    if dtype_of(zero).kind == "f":
        real = g.cast(g.apply("div", x, scale), dtype_of(zero))
        return g.convert(real if splat_value(zero) == 0 else g.apply("add", real, zero), dtype, saturate)
    steps = g.add(QuantizeOp(x, scale, zero))
    if is_narrow(dtype):
        limits = ml_dtypes.iinfo(dtype)
        steps = g.apply("min", g.apply("max", steps, limits.min), limits.max)
    return g.typed(steps, dtype)


def from_steps(g: Context, x: SSAValue, scale: SSAValue, zero: SSAValue) -> SSAValue:
    """`(x - zero) * scale` from any quantized type, in the scale's type. The parameters broadcast."""
    if dtype_of(x).kind != "f":
        return g.add(DequantizeOp(x, scale, zero))
    steps = x if splat_value(zero) == 0 else g.apply("sub", x, zero)
    return g.cast(g.apply("mul", steps, g.cast(scale, dtype_of(x))), dtype_of(scale))


def dequantized_blocks(
    g: Context, x: SSAValue, scale: SSAValue, zero: SSAValue, axis: int, block_size: int, permits_int8: bool = False
) -> SSAValue:
    """Integers of a fixed shape, dequantized with the blocks as an axis of their own, so that no scale is repeated."""
    shape, axis = shape_of(x), axis_of(axis, rank_of(x))
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    blocks = ceil_div(length, block_size)
    block_size, expected = min(block_size, length) if blocks == 1 else block_size, (*before, blocks, *after)

    def per_block(parameter: SSAValue) -> SSAValue:
        if size_of(parameter) == 1:
            return g.reshape(parameter, ())
        check(shape_of(parameter) == expected, f"its blocks need scales and zero points of shape {expected}")
        return g.reshape(parameter, (*before, blocks, 1, *after))

    spare = [blocks * block_size - length if other == axis else 0 for other in range(len(shape))]
    if any(spare) and (array := constant_value(x)) is not None:
        x = g.constant(np.pad(array, [(0, count) for count in spare]))  # The builder would not fold so large a pad.
    else:
        x = g.pad(x, [0] * len(shape), spare)
    op = DequantizeOp(g.reshape(x, (*before, blocks, block_size, *after)), per_block(scale), per_block(zero))
    if permits_int8:
        op.attributes[INT8_ACTIVATIONS] = UnitAttr()
    return g.slice_axis(g.reshape(g.add(op), (*before, blocks * block_size, *after)), axis, range(length))


@operator("DequantizeLinear", domain=MICROSOFT, own_types=True)
@operator("DequantizeLinear", own_types=True)
def dequantize(
    g: Context,
    x: SSAValue,
    scale: SSAValue,
    zero: SSAValue | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> SSAValue:
    if zero is None:
        zero = g.constant(0, dtype_of(x))
    dtype = element_type_of(output_dtype) if output_dtype else _real_type(g, scale)
    if block_size > 0 and is_byte(x) and constant_value(x) is not None:
        return g.convert(dequantized_blocks(g, x, g.cast(scale, carrier(dtype)), zero, axis, block_size), dtype)
    scale, zero = (fitted(g, parameter, sizes_of(x), axis, block_size) for parameter in (scale, zero))
    return g.convert(from_steps(g, x, g.cast(scale, carrier(dtype)), zero), dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(g: Context, x: SSAValue) -> tuple[SSAValue, SSAValue, SSAValue]:
    """Quantize to uint8 over the tensor's own range, widened to hold 0. Also gives the scale and the zero point."""
    axes = range(rank_of(x))
    low, high = (g.apply(by, g.reshape(g.reduce(x, by, axes), ()), 0) for by in ("min", "max"))
    # ONNX Runtime gives a tensor of zeros the scale 1.
    scale = g.apply("select", g.apply("equal", low, high), 1, g.apply("div", g.apply("sub", high, low), BYTE_STEPS))
    zero = quantize(g, g.apply("neg", low), scale)
    return quantize(g, x, scale, zero), scale, zero


def per_row(g: Context, parameter: SSAValue) -> SSAValue:
    """A scale or zero point of a matmul's left operand or result, shaped to broadcast. A vector goes by rows."""
    if size_of(parameter) == 1:
        return g.reshape(parameter, ())
    return g.reshape(parameter, (size_of(parameter), 1)) if rank_of(parameter) == 1 else parameter


@operator("MatMulInteger")
def matmul_integer(
    g: Context, a: SSAValue, b: SSAValue, a_zero: SSAValue | None = None, b_zero: SSAValue | None = None
) -> SSAValue:
    """The result is int32, so the standard lets it overflow."""
    return _product_sums(g, a, b, a_zero, b_zero, may_overflow=True)


def _product_sums(
    g: Context, a: SSAValue, b: SSAValue, a_zero: SSAValue | None, b_zero: SSAValue | None, may_overflow: bool
) -> SSAValue:
    """`(a - a_zero) @ (b - b_zero)` for bytes. It is int32, or int64 where that could overflow and may not."""
    check(is_byte(a) and is_byte(b) and rank_of(a) and rank_of(b), "the operands must be 8-bit vectors or matrices")
    dtype = np.int32 if may_overflow or bounds_of(a)[-1] <= INT32_DEPTH else np.int64
    a_zero, b_zero = (g.constant(0, dtype) if zero is None else g.cast(zero, dtype) for zero in (a_zero, b_zero))
    a_zero = per_row(g, a_zero)
    # A vector operand counts as a matrix of one row or column, and the result then lacks that axis.
    left = a if rank_of(a) > 1 else g.reshape(a, (1, size_of(a)))
    right = b if rank_of(b) > 1 else g.reshape(b, (size_of(b), 1))
    rows, columns = sizes_of(a)[-2:-1], sizes_of(b)[1:][-1:]
    if dtype == np.int32:
        y = g.apply("add", *centered_matmul(g, left, a_zero, right, b_zero))
    else:
        y = g.matmul(g.apply("sub", g.cast(left, dtype), a_zero), g.apply("sub", g.cast(right, dtype), b_zero))
    return g.reshape(y, (*sizes_of(y)[:-2], *rows, *columns))


@operator("ConvInteger")
def conv_integer(
    g: Context,
    x: SSAValue,
    w: SSAValue,
    x_zero: SSAValue | None = None,
    w_zero: SSAValue | None = None,
    **attributes: Any,
) -> SSAValue:
    """A convolution of bytes less their zero points, which go first: the padding's is seldom known at compile time."""
    if x_zero is not None:
        x = centered(g, x, fitted(g, x_zero, sizes_of(x), 1))
    if w_zero is not None:
        w = centered(g, w, fitted(g, w_zero, shape_of(w), 0))
    return standard(g, "Conv", x, w, **attributes)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    g: Context,
    a: SSAValue,
    b: SSAValue,
    a_scale: SSAValue,
    b_scale: SSAValue,
    a_zero: SSAValue | None = None,
    b_zero: SSAValue | None = None,
    bias: SSAValue | None = None,
) -> SSAValue:
    """The scales broadcast against the result, so even a vector `a_scale` runs along its last axis."""
    sums = g.cast(_product_sums(g, a, b, a_zero, b_zero, may_overflow=False), dtype_of(a_scale))
    if size_of(a_scale) == 1:
        a_scale = g.reshape(a_scale, ())
    y = g.apply("mul", sums, g.apply("mul", a_scale, b_scale))
    return y if bias is None else g.apply("add", y, bias)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    g: Context,
    a: SSAValue,
    b: SSAValue,
    b_scale: SSAValue,
    b_zero: SSAValue | None = None,
    bias: SSAValue | None = None,
) -> SSAValue:
    a, a_scale, a_zero = dynamic_quantize(g, a)
    return matmul_integer_to_float(g, a, b, a_scale, b_scale, a_zero, b_zero, bias)
