"""com.microsoft's GatherBlockQuantized: an embedding table in few bits, with a scale for each block of a row.

The table never becomes floats. A constant matrix is dequantized as a product's weights are, so that `narrow-weights`
can store the two as one. From any other, the rows are picked first and dequantized after.
"""

from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ....algebra.codes import GROUP_SIZES
from ....algebra.rounding import ceil_div
from ....dialects.common.tensors import dtype_of, rank_of, shape_of
from ....dialects.graph import constant_value
from ....dialects.graph.integer import is_byte
from ..context import Context, axis_of, check
from ..idioms import along, take, widen
from ..registry import MICROSOFT, operator
from .few_bits import unpacked
from .indexing import from_front
from .quantized import dequantized_blocks, fitted


def _unpacked_rows(g: Context, packed: SSAValue, count: int, bits: int) -> SSAValue:
    """The `count` numbers that the bytes along the last axis hold."""
    outer = shape_of(packed)[:-1]
    return g.reshape(unpacked(g, packed, prod(outer), count, bits), (*outer, count))


@operator("GatherBlockQuantized", domain=MICROSOFT, own_types=True)
def gather_block_quantized(
    g: Context,
    table: SSAValue,
    indices: SSAValue,
    scales: SSAValue,
    zeros: SSAValue | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> SSAValue:
    """Gathers and dequantizes. An index out of range gives zeros, as in ONNX Runtime.

    A uint8 table packs `bits`-wide numbers along its last axis, as do its zero points, which default to mid-range.
    """
    rank, shape = rank_of(table), list(shape_of(table))
    gather_axis, quantize_axis = axis_of(gather_axis, rank), axis_of(quantize_axis, rank)
    is_bytes = g.element_type(table) == np.uint8
    is_packed, dtype = is_bytes and bits < 8, g.element_type(scales)
    if is_packed:
        check(bits in (2, 4), f"bits must be 2, 4 or 8, not {bits}")
        check(gather_axis != rank - 1, "it cannot gather along the axis that is packed")
        shape[-1] *= 8 // bits
    block_size = block_size or shape[quantize_axis]
    check(block_size > 0, f"the block size cannot be {block_size}")
    blocked_shape = list(shape)
    blocked_shape[quantize_axis] = ceil_div(shape[quantize_axis], block_size)
    scales = g.broadcast(scales, blocked_shape)
    check(list(shape_of(scales)) == blocked_shape, f"blocks of {block_size} need scales of shape {blocked_shape}")

    length = shape[gather_axis]
    indices = from_front(g, g.cast(indices, np.int64), length)
    is_inside = g.apply("and", g.apply("less_equal", 0, indices), g.apply("less", indices, length))
    indices = g.apply("select", is_inside, indices, 0)
    is_known = all(constant_value(x) is not None for x in (table, scales, zeros) if x is not None)
    is_matrix = (rank, gather_axis, quantize_axis) == (2, 0, 1) and block_size % GROUP_SIZES[-1] == 0
    if is_known and is_matrix and is_byte(table):
        if is_packed:
            table = _unpacked_rows(g, table, shape[-1], bits)
        if zeros is None:
            zeros = g.constant(2 ** (bits - 1) if is_bytes else 0, dtype_of(table))
        elif is_packed:
            zeros = _unpacked_rows(g, zeros, blocked_shape[-1], bits)
        rows = take(g, dequantized_blocks(g, table, widen(g, scales), zeros, 1, block_size), indices, 0)
        return g.convert(g.apply("select", along(g, is_inside, 0, rank_of(rows)), rows, 0), dtype)

    codes = take(g, table, indices, gather_axis)
    if is_packed:
        codes = _unpacked_rows(g, codes, shape[-1], bits)

    def for_each_code(parameters: SSAValue) -> SSAValue:
        """The scale or zero point of each gathered number, given one for each block of the table."""
        if gather_axis == quantize_axis:
            return take(g, parameters, g.apply("div", indices, block_size), gather_axis)
        # The axes of the indices stand in place of the gathered one.
        axis = quantize_axis if quantize_axis < gather_axis else quantize_axis + rank_of(indices) - 1
        return fitted(g, take(g, parameters, indices, gather_axis), shape_of(codes), axis, block_size)

    wide_scales = widen(g, for_each_code(scales))
    steps = g.cast(codes, dtype_of(wide_scales))
    if zeros is not None:
        if is_packed:
            zeros = _unpacked_rows(g, zeros, blocked_shape[-1], bits)
        steps = g.apply("sub", steps, g.cast(for_each_code(zeros), dtype_of(steps)))
    elif is_bytes:
        steps = g.apply("sub", steps, 2 ** (bits - 1))
    values = g.apply("select", along(g, is_inside, gather_axis, rank_of(codes)), g.apply("mul", steps, wide_scales), 0)
    return g.convert(values, dtype)
