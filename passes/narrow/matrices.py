"""Recognising a constant matrix of weights behind the views and the dequantize that a model reads it through."""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.codes import BYTE_BITS, GROUP_SIZES, WORD_BITS
from ...algebra.rounding import round_up
from ...dialects.common.attributes import is_dense
from ...dialects.common.tensors import Array, dtype_of, is_static, rank_of, shape_of, sizes_of
from ...dialects.graph import (
    CastOp,
    DequantizeOp,
    GatherOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.blocked import CODE_BITS, INT8_ACTIVATIONS

LEAST_ELEMENTS = 4096
LEAST_SIDE = 16
"""A smaller matrix, or a thinner one, would gain too little to repay whole panels."""
_FLOATS = ("float32", "float16")


@dataclass(frozen=True)
class QuantizedMatrix:
    """Weights (codes - zeros) * scales, with a row for each output, or for each entry of a table."""

    codes: Array
    """uint8 [rows, blocks, groups, size]. They may run on beyond the matrix's depth."""
    scales: Array
    """float32 [rows, blocks]."""
    zeros: Array
    """Whole numbers [rows, blocks]."""
    bits: int
    permits_int8: bool
    """Whether the model lets the activations that multiply it be rounded to int8."""


def matrix_shape(value: SSAValue) -> tuple[int, int] | None:
    """The last two sizes of a tensor that is one large matrix."""
    if not is_static(value) or rank_of(value) < 2:
        return None
    *outer, rows, columns = shape_of(value)
    is_large = rows * columns >= LEAST_ELEMENTS and min(rows, columns) >= LEAST_SIDE
    return (rows, columns) if is_large and prod(outer) == 1 else None


def picks_rows(op: GatherOp) -> bool:
    """Whether a gather takes whole rows of a large matrix."""
    is_by_row = op.axis.data == rank_of(op.data) - 2 and sizes_of(op.indices)[-1] == 1
    return is_by_row and matrix_shape(op.data) is not None


def float_matrix(value: SSAValue) -> Array | None:
    """The array, with two axes, if the value is a large constant matrix of float32 or float16."""
    array, shape = constant_value(value), matrix_shape(value)
    if array is None or shape is None or array.dtype.name not in _FLOATS:
        return None
    return array.reshape(shape) if is_dense(value) and splat_value(value) is None else None


def is_same_matrix(first: Array, second: Array) -> bool:
    """Whether two matrices are equal. A look at one row spares most a full comparison."""
    return first.shape == second.shape and np.array_equal(first[0], second[0]) and np.array_equal(first, second)


def quantized_matrix(value: SSAValue, depth_axis: int) -> QuantizedMatrix | None:
    """The weights, if the value is a large matrix that is dequantized from constant bytes in blocks along its depth.

    `depth_axis` is -2 for a product's right-hand side, and -1 for a table.
    """
    op, shape = value.owner, matrix_shape(value)
    if shape is None or dtype_of(value).name not in _FLOATS:
        return None
    if isinstance(op, CastOp) and dtype_of(value) == np.float16:  # Such weights keep the precision of float32.
        return quantized_matrix(op.input, depth_axis)
    if isinstance(op, DequantizeOp):
        return _from_dequantize(op, shape, depth_axis)
    if isinstance(op, TransposeOp) and matrix_shape(op.input) == shape[::-1] and op.axes.data[-1] != len(op.shape) - 1:
        return quantized_matrix(op.input, -1 if depth_axis == -2 else -2)
    if isinstance(op, SliceOp) and not any(op.starts.data) and set(op.steps.data) == {1} and op.shifts is None:
        whole, other_axis = matrix_shape(op.input), -1 if depth_axis == -2 else -2
        cuts_only_depth = whole is not None and whole[other_axis] == shape[other_axis]
        return quantized_matrix(op.input, depth_axis) if cuts_only_depth else None
    if isinstance(op, ReshapeOp) and matrix_shape(op.input) == shape:
        return quantized_matrix(op.input, depth_axis)
    if isinstance(op, ReshapeOp) and isinstance(op.input.owner, DequantizeOp):
        return _from_dequantize(op.input.owner, shape, depth_axis)
    return None


def _from_dequantize(op: DequantizeOp, shape: tuple[int, int], depth_axis: int) -> QuantizedMatrix | None:
    """`shape` is the matrix's. The op has that, or has the depth as two axes: the blocks, and the places in each."""
    arrays = [array for array in map(constant_value, op.inputs) if array is not None]
    if len(arrays) < len(op.inputs) or arrays[0].itemsize != 1 or len(op.shape) not in (2, 3):
        return None
    arrays = [np.broadcast_to(array, op.shape) for array in arrays]
    if op.shape == (1, *shape):
        arrays = [array[0] for array in arrays]
    if depth_axis == -2:
        arrays = [np.moveaxis(array, -1, 0) for array in arrays]
    if arrays[0].ndim == 2:
        arrays = [array[:, None] for array in arrays]
    codes, scales, zeros = arrays
    rows = shape[-1] if depth_axis == -2 else shape[-2]
    if len(codes) != rows or scales.strides[-1] or zeros.strides[-1] or not np.isfinite(scales[..., 0]).all():
        return None
    return _in_groups(codes, scales[..., 0], zeros[..., 0], INT8_ACTIVATIONS in op.attributes)


def _in_groups(codes: Array, scales: Array, zeros: Array, permits_int8: bool) -> QuantizedMatrix | None:
    """Signed or unsigned codes [rows, blocks, size], in the fewest bits that hold them and fill whole words."""
    if codes.shape[1] == 1:
        spare = round_up(codes.shape[2], GROUP_SIZES[0]) - codes.shape[2]
        codes = np.pad(codes, [(0, 0), (0, 0), (0, spare)]) if spare else codes
    rows, blocks, block_size = codes.shape
    group = next((size for size in GROUP_SIZES if block_size % size == 0), None)
    if group is None:
        return None
    least, greatest, is_signed = int(codes.min()), int(codes.max()), codes.dtype.kind == "i"

    def lift(bits: int) -> int:
        return 2 ** (bits - 1) if is_signed else 0

    def fits(bits: int) -> bool:
        return group * bits % WORD_BITS == 0 and -lift(bits) <= least and greatest + lift(bits) < 2**bits

    bits = next((bits for bits in CODE_BITS if fits(bits)), BYTE_BITS)
    if is_signed:
        codes = codes.view(np.uint8) + np.uint8(lift(bits))
    grouped = codes.reshape(rows, blocks, block_size // group, group)
    return QuantizedMatrix(grouped, scales.astype(np.float32), zeros.astype(np.int32) + lift(bits), bits, permits_int8)
