"""Round large float matrices of weights to 4 or 8 bits, with a scale for each block of 32, and say what that costs.

                                              %d = graph.dequantize %codes, %scales, %zero : tensor<64x4x32xf32>
%w = graph.constant : tensor<128x64xf32>  ->  %w = graph.transpose (graph.reshape %d)
%y = graph.matmul %x, %w                      %y = graph.matmul %x, %w

It takes the right-hand sides of matrix products, and the tables of vocabularies. One that is both is rounded alike.
"""

from dataclasses import dataclass
from math import sqrt

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from ...algebra.codes import BLOCK_SIZE, BYTE_BITS, RoundedBlocks, round_blocks
from ...dialects.common.locations import node_names
from ...dialects.common.module import add_notice, main_function
from ...dialects.common.tensors import Array, dtype_of, shape_of
from ...dialects.graph import DequantizeOp, GatherOp, GraphBuilder, MatmulOp
from ...errors import ModelError
from ..rewriting import is_partitioned, rewrite
from .matrices import float_matrix, is_same_matrix, picks_rows

BITS = {"int4": 4, "int8": 8}
_SCALE_BYTES = 2
_LEAST_WIDTH, _MOST_POSITIONS = 256, 8192
"""A narrower table may hold rotations, and a shorter one positions. Rounding those saves little, and does harm."""


@dataclass(frozen=True)
class _Rounding:
    """A matrix with a row for each output, and what it became."""

    floats: Array
    blocks: RoundedBlocks
    node: str


def _readers(module: ModuleOp) -> list[tuple[Operation, int, Array]]:
    """Each op that reads a large float matrix, the number of that operand, and the matrix with its depth last."""
    found: list[tuple[Operation, int, Array]] = []
    for op in main_function(module).walk():
        if isinstance(op, MatmulOp) and (rhs := float_matrix(op.rhs)) is not None:
            found.append((op, 1, rhs.T))
        elif isinstance(op, GatherOp) and picks_rows(op) and (table := float_matrix(op.data)) is not None:
            found.append((op, 0, table))
    weights = [matrix for op, _, matrix in found if isinstance(op, MatmulOp)]

    def is_worth_rounding(op: Operation, matrix: Array) -> bool:
        rows, width = matrix.shape
        is_vocabulary = width >= _LEAST_WIDTH and rows > _MOST_POSITIONS
        is_large = isinstance(op, MatmulOp) or is_vocabulary or any(is_same_matrix(matrix, each) for each in weights)
        return is_large and bool(np.isfinite(matrix).all())

    return [(op, number, matrix) for op, number, matrix in found if is_worth_rounding(op, matrix)]


def _dequantized(build: GraphBuilder, rounding: _Rounding) -> SSAValue:
    (rows, depth), blocks = rounding.floats.shape, rounding.blocks
    parts = [build.constant(array) for array in (blocks.codes, blocks.scales, np.zeros((), np.int8))]
    whole = build.reshape(build.add(DequantizeOp(*parts)), (rows, blocks.codes[0].size))
    return build.slice_axis(whole, 1, range(depth))


def _cost(name: str, roundings: list[_Rounding]) -> str:
    """The notice: how much smaller the weights are, and how far they have moved."""
    before = sum(each.floats.nbytes for each in roundings)
    codes = sum(each.blocks.codes.size for each in roundings)
    after = codes * BITS[name] // BYTE_BITS + codes // BLOCK_SIZE * _SCALE_BYTES
    error = sqrt(sum(each.blocks.noise for each in roundings) / sum(each.blocks.power for each in roundings))
    worst = max(roundings, key=lambda each: each.blocks.error)
    matrices = "1 matrix" if len(roundings) == 1 else f"{len(roundings)} matrices"
    return (
        f"--weights {name} took {matrices} from {before / 1e6:,.2f} MB to {after / 1e6:,.2f} MB. "
        f"The weights' error is {error:.2%} of their size, and at most {worst.blocks.error:.2%}, in {worst.node}"
    )


@dataclass(frozen=True)
class RoundWeightsPass(ModulePass):
    name = "round-weights"

    weights: str | None = None
    """The type to round them to: "int4" or "int8". Without it the pass does nothing."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.weights is None or is_partitioned(op):
            return
        if self.weights not in BITS:
            raise ModelError(f"weights cannot be {self.weights!r}: choose int4 or int8")
        roundings: list[_Rounding] = []
        for reader, number, matrix in _readers(op):
            rounding = next((each for each in roundings if is_same_matrix(each.floats, matrix)), None)
            if rounding is None:
                node = next(iter(node_names(reader)), reader.name)
                rounding = _Rounding(matrix, round_blocks(matrix, BITS[self.weights]), node)
                roundings.append(rounding)
            build, old = GraphBuilder(Builder(InsertPoint.before(reader)), reader.location), reader.operands[number]
            new = _dequantized(build, rounding)
            if isinstance(reader, MatmulOp):
                new = build.transpose(new, (1, 0))
            reader.operands[number] = build.cast(build.reshape(new, shape_of(old)), dtype_of(old))
        if roundings:
            add_notice(op, _cost(self.weights, roundings))
            rewrite(op)  # drops the floats
        else:
            add_notice(op, f"--weights {self.weights} changed nothing: no product or table has a large float matrix")
