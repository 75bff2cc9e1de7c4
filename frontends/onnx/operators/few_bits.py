"""com.microsoft's MatMulNBits: a product with weights of 2, 4 or 8 bits, in blocks that each have a scale."""

import numpy as np
from xdsl.ir import SSAValue

from ....algebra.codes import split_bytes
from ....algebra.rounding import ceil_div
from ....dialects.common.tensors import bounds_of, dtype_of, rank_of, size_of, sizes_of
from ....dialects.graph import constant_value
from ....dialects.graph.blocked import CODE_BITS
from ....dialects.graph.integer import is_byte
from ..context import Context, check
from ..idioms import standard
from ..registry import MICROSOFT, operator
from .quantized import dequantized_blocks

INT8_ACCURACY = 4
"""The `accuracy_level` that lets the activations be rounded to int8. afe computes all the others in float32."""


def unpacked(g: Context, packed: SSAValue, rows: int, count: int, bits: int) -> SSAValue:
    """The first `count` numbers of each row of bytes, which hold them from their low bits up."""
    width = size_of(packed) // rows
    if (array := constant_value(packed)) is not None:  # The builder would not fold what makes a constant larger.
        numbers = g.constant(split_bytes(array.reshape(rows, width), bits))
    else:
        shifted = g.apply("shift_right", g.reshape(packed, (rows, width, 1)), np.arange(0, 8, bits))
        numbers = g.reshape(g.apply("and", shifted, 2**bits - 1), (rows, width * 8 // bits))
    return g.slice_axis(numbers, 1, range(count))


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    g: Context,
    a: SSAValue,
    b: SSAValue,
    scales: SSAValue,
    zeros: SSAValue | None = None,
    groups: SSAValue | None = None,
    bias: SSAValue | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> SSAValue:
    """`a @ b.T` for N rows of K packed weights. Zero points are packed likewise, or are floats."""
    check(bits in CODE_BITS and groups is None, "afe has 2, 4 and 8 bits, in blocks that are not reordered")
    check(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    blocks, dtype, middle = ceil_div(K, block_size), dtype_of(a), 2 ** (bits - 1)
    length = blocks * block_size
    check(dtype_of(b) == np.uint8 and size_of(b) * 8 == N * length * bits, f"B must hold {N} x {length} weights")
    scales = g.reshape(g.cast(scales, dtype), (N, blocks))
    whole_zeros = g.constant(middle, np.uint8)
    if zeros is not None and is_byte(zeros):
        whole_zeros = unpacked(g, zeros, N, blocks, bits)

    codes, permits_int8 = unpacked(g, b, N, length, bits), accuracy_level == INT8_ACCURACY
    weights = g.slice_axis(dequantized_blocks(g, codes, scales, whole_zeros, 1, block_size, permits_int8), 1, range(K))
    y = standard(g, "MatMul", a, g.transpose(weights, (1, 0)))
    if zeros is not None and not is_byte(zeros):
        # What a float zero point differs by is the same for a whole block, so it multiplies the block's sum.
        shifts = g.apply("mul", g.apply("sub", middle, g.reshape(g.cast(zeros, dtype), (N, blocks))), scales)
        y = g.apply("add", y, standard(g, "MatMul", _block_sums(g, a, blocks, block_size), g.transpose(shifts, (1, 0))))
    return y if bias is None else g.apply("add", y, bias)


def _block_sums(g: Context, x: SSAValue, blocks: int, block_size: int) -> SSAValue:
    """The sum of each block along the last axis."""
    *rows, _ = sizes_of(x)
    spare = [*(0 for _ in rows), blocks * block_size - bounds_of(x)[-1]]
    whole = g.reshape(g.pad(x, [0] * len(spare), spare), (*rows, blocks, block_size))
    return g.reshape(g.reduce(whole, "add", [rank_of(x)]), (*rows, blocks))
