"""The two transforms of a Winograd convolution. Between them lies an ordinary batched matmul."""

from abc import ABC
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, prop_def

from ...mapping.index import Index
from ...mapping.space import Formula, Reader, choose
from ...mapping.winograd import TRANSFORMS, Matrix
from ..functions import apply
from ..numbers import IntAttr
from ..tensors import Array, dtype_of, require, shape_of, tensor_type
from .movement import UnaryOp


def _combination(row: Sequence[float], values: Sequence[Formula]) -> Formula:
    terms = sorted(
        ((factor, value) for factor, value in zip(row, values, strict=True) if factor), key=lambda t: t[0] != 1
    )
    (_, total), *others = terms  # Every row has a 1.
    for factor, value in others:
        total = (
            apply("fma", value, factor, total)
            if abs(factor) != 1
            else apply("add" if factor > 0 else "sub", total, value)
        )
    return total


def _times(matrix: Matrix, row: Index, value: Callable[[int], Formula]) -> Formula:
    """One element of a matrix times a vector. The guards vanish where a mapping expands the row's dimension."""
    values = [value(column) for column in range(len(matrix[0]))]

    return choose(row, range(len(matrix)), lambda number: _combination(matrix[number], values))


def _sandwich(matrix: Matrix, i: Index, j: Index, value: Callable[[int, int], Formula]) -> Formula:
    return _times(matrix, i, lambda row: _times(matrix, j, lambda column: value(row, column)))


class WinogradOp(UnaryOp, ABC):
    tile = prop_def(IntAttr)

    def _require_floats(self, rank: int) -> None:
        require(self.tile.data in TRANSFORMS, f"the tile must be {' or '.join(map(str, TRANSFORMS))}")
        fits = dtype_of(self.input).kind == "f" and len(shape_of(self.input)) == rank
        require(fits, f"{self.name} takes floats of rank {rank}")


@irdl_op_definition
class WinogradInputOp(WinogradOp):
    """From a padded image [n, y * tile + 2, x * tile + 2, c] to [tile + 2, tile + 2, n, y, x, c]."""

    name = "graph.winograd_input"

    def __init__(self, input: SSAValue, tile: int):
        super().__init__([input], tile=IntAttr(tile))

    def infer(self) -> TensorType:
        self._require_floats(4)
        (n, height, width, channels), tile = shape_of(self.input), self.tile.data
        require(all(size > 2 and (size - 2) % tile == 0 for size in (height, width)), "the image must hold whole tiles")
        shape = (tile + 2, tile + 2, n, (height - 2) // tile, (width - 2) // tile, channels)
        return tensor_type(shape, dtype_of(self.input))

    def evaluate(self, *arrays: Array) -> Array:
        tile = self.tile.data
        matrix = np.array(TRANSFORMS[tile].input, arrays[0].dtype)
        tiles = sliding_window_view(arrays[0], (tile + 2, tile + 2), (1, 2))[:, ::tile, ::tile]
        return np.einsum("ia,jb,nyxcab->ijnyxc", matrix, matrix, tiles, optimize=True)

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        (i, j, n, y, x, c), tile = at, self.tile.data
        return _sandwich(TRANSFORMS[tile].input, i, j, lambda a, b: operands[0]([n, y * tile + a, x * tile + b, c]))


@irdl_op_definition
class WinogradOutputOp(WinogradOp):
    """From [tile + 2, tile + 2, n, y, x, k] to an image, which may end inside its last tiles."""

    name = "graph.winograd_output"

    def __init__(self, input: SSAValue, tile: int, shape: Sequence[int]):
        super().__init__([input], tensor_type(shape, dtype_of(input)), tile=IntAttr(tile))

    def infer(self) -> TensorType:
        self._require_floats(6)
        require(len(self.shape) == 4, "the result must have rank 4")
        (n, height, width, filters), tile = self.shape, self.tile.data
        expected = (tile + 2, tile + 2, n, -(-height // tile), -(-width // tile), filters)
        require(shape_of(self.input) == expected, f"the operand's shape must be {expected}")
        return tensor_type(self.shape, dtype_of(self.input))

    def evaluate(self, *arrays: Array) -> Array:
        matrix = np.array(TRANSFORMS[self.tile.data].output, arrays[0].dtype)
        tiles = np.einsum("ia,jb,abnyxk->nyixjk", matrix, matrix, arrays[0], optimize=True)
        n, y, i, x, j, k = tiles.shape
        return tiles.reshape(n, y * i, x * j, k)[:, : self.shape[1], : self.shape[2]]

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        (n, y, x, k), tile = at, self.tile.data

        def product(a: int, b: int) -> Formula:
            return operands[0]([Index.of(a), Index.of(b), n, y // tile, x // tile, k])

        return _sandwich(TRANSFORMS[tile].output, y % tile, x % tile, product)
