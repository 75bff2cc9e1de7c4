"""The sums before and after the products of Strassen's matmul.

At one level, the left matrix's blocks are its even and odd rows, cut into two halves; at two, every fourth row, cut
into quarters. So a band of rows is a whole problem. Each level has a leading axis of seven products.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition

from ...algebra.index import Index
from ...algebra.rounding import ceil_div
from ...algebra.space import Formula, Literal, Reader, choose, guard
from ...algebra.strassen import LEFT, MAX_LEVELS, PRODUCTS, RESULT, nested
from ..common.functions import apply
from ..common.tensors import Array, Shape, dtype_of, rank_of, require, shape_of, tensor_type
from .winograd import TransformOp


def _signed_sum(signs: Sequence[int], values: Sequence[Formula]) -> Formula:
    """The sum of the values, each times 1, 0 or -1. It starts with a positive one, and so needs no negation."""
    first = signs.index(1)
    total = values[first]
    for position, sign in enumerate(signs):
        if sign != 0 and position != first:
            total = apply("add" if sign > 0 else "sub", total, values[position])
    return total


def _factors_shape(shape: Sequence[int], levels: int) -> Shape:
    """The shape of the products' factors or results, for matrices [*batch, m, n]."""
    require(1 <= levels <= MAX_LEVELS and len(shape) >= 2, f"it takes matrices, at 1 to {MAX_LEVELS} levels")
    *batch, rows, columns = shape
    require(columns % 2**levels == 0, f"{columns} columns do not make {2**levels} blocks")
    return (*[PRODUCTS] * levels, *batch, ceil_div(rows, 2**levels), columns // 2**levels)


@irdl_op_definition
class StrassenInputOp(TransformOp):
    """Sums the blocks of matrices [*batch, m, c] into left factors: at one level, [7, *batch, m / 2, c / 2].

    Rows of zeros complete the last blocks.
    """

    name = "graph.strassen_input"

    def __init__(self, input: SSAValue, levels: int):
        super().__init__([input], tensor_type(_factors_shape(shape_of(input), levels), dtype_of(input)))

    @property
    def levels(self) -> int:
        return rank_of(self.result) - rank_of(self.input)

    def infer(self) -> TensorType:
        require(dtype_of(self.input).kind == "f", "it takes floats")
        return tensor_type(_factors_shape(shape_of(self.input), self.levels), dtype_of(self.input))

    def evaluate(self, *arrays: Array) -> Array:
        matrices, side = arrays[0], 2**self.levels
        *batch, rows, _ = matrices.shape
        padded = np.pad(matrices, [*[(0, 0)] * len(batch), (0, -rows % side), (0, 0)])
        blocks = padded.reshape(-1, side, side, self.shape[-1])
        return np.einsum("pij,mijc->pmc", nested(LEFT, self.levels).astype(blocks.dtype), blocks).reshape(self.shape)

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        products, (*batch, m, c) = at[: self.levels], at[self.levels :]
        last_row, zero = shape_of(self.input)[-2] - 1, Literal(dtype_of(self.input), 0)

        def factor(level: int, row: int, column: int) -> Formula:
            """The factor of the products from this level on, in one block of the levels before it."""
            if level == self.levels:
                position = [*batch, m * 2**level + row, c + column * self.shape[-1]]
                return guard([last_row - position[-2]], lambda: operands[0](position), lambda: zero)
            blocks = [factor(level + 1, 2 * row + down, 2 * column + across) for down in (0, 1) for across in (0, 1)]
            return choose(products[level], range(PRODUCTS), lambda number: _signed_sum(LEFT[number], blocks))

        return factor(0, 0, 0)


@irdl_op_definition
class StrassenOutputOp(TransformOp):
    """Sums products into a result whose rows are in parts: at one level, [7, *batch, m / 2, k] into [*batch, m, 2, k].

    The result may end inside its last blocks.
    """

    name = "graph.strassen_output"

    def __init__(self, input: SSAValue, shape: Shape):
        super().__init__([input], tensor_type(shape, dtype_of(input)))

    @property
    def levels(self) -> int:
        return rank_of(self.input) - rank_of(self.result) + 1

    def infer(self) -> TensorType:
        require(dtype_of(self.input).kind == "f" and rank_of(self.result) >= 3, "it gives float matrices, in parts")
        *rows, parts, columns = self.shape
        expected = _factors_shape((*rows, parts * columns), self.levels)
        require(parts == 2**self.levels, f"the result's rows must be in {2**self.levels} parts")
        require(shape_of(self.input) == expected, f"the operand's shape must be {expected}")
        return tensor_type(self.shape, dtype_of(self.input))

    def evaluate(self, *arrays: Array) -> Array:
        *batch, rows, side, columns = self.shape
        products = arrays[0].reshape(PRODUCTS**self.levels, -1, columns)
        blocks = np.einsum("pij,pmk->mijk", nested(RESULT, self.levels).astype(products.dtype), products)
        return blocks.reshape(*batch, -1, side, columns)[..., :rows, :, :]

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        *batch, m, part, k = at
        side = 1 << self.levels

        @cache
        def block(products: tuple[int, ...], row: int, column: int) -> Formula:
            """One block of a product of the outer levels."""
            if len(products) == self.levels:
                return operands[0]([*map(Index.of, products), *batch, m // side, k])
            half = side >> (len(products) + 1)
            signs = [product[row // half * 2 + column // half] for product in RESULT]
            inner = [block((*products, number), row % half, column % half) for number in range(PRODUCTS)]
            return _signed_sum(signs, inner)

        return choose(m % side, range(side), lambda row: choose(part, range(side), lambda n: block((), row, n)))
