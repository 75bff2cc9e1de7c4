"""Add up many floats in two rounds, since one running sum loses a rounding error to each term.

So is the least or the greatest of a whole tensor found, where one running extreme would wait for itself at each step.

%y = graph.reduce %x axes [1, 2] by add   ->   %rows = graph.reduce %x axes [1] by add
                                               %y = graph.reduce %rows axes [2] by add
"""

from dataclasses import dataclass
from math import isqrt, prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import OpenSize, greatest
from ...dialects.common.tensors import bounds_of, dtype_of, sizes_of
from ...dialects.graph import GraphBuilder, Pick, ReduceOp, ReshapeOp, TransposeOp
from ..rewriting import rewrite_compiled_stages, rule

LONGEST_SUM = 2048
"""A sum of this many equal terms, the worst case, loses about 2e-5 of its value in single precision."""
NARROWEST_VECTOR = 4
WIDEST_VECTOR = 16
"""The float32 lanes of the widest vector. Rows that are a multiple of this suit every instruction set."""
SIDE_BY_SIDE = 4
"""So many vectors of extremes at once hide the latency of each."""


def _row_length(size: int) -> int:
    """A length near the square root of `size`: first of all one that divides it, and then one that suits vectors."""
    root = isqrt(size)
    return min(range(root // 2, 2 * root), key=lambda length: (size % length > 0, length % WIDEST_VECTOR > 0))


def _in_rows(x: SSAValue, axis: int, build: GraphBuilder) -> SSAValue:
    """`x` with one axis folded into two, and filled up with zeros to whole rows."""
    shape = sizes_of(x)
    length = _row_length(greatest(shape[axis]))
    rows = (shape[axis] + length - 1) // length
    after = [0] * len(shape)
    after[axis] = greatest(rows * length - shape[axis])
    whole_rows = build.slice_axis(build.pad(x, [0] * len(shape), after), axis, Pick(0, rows * length))
    return build.reshape(whole_rows, (*shape[:axis], rows, length, *shape[axis + 1 :]))


def _is_short_in_lanes(op: ReduceOp, axes: list[int]) -> bool:
    """Whether it adds up rows of open length, which are costly to fold, and short once a vector's lanes share them."""
    length = sizes_of(op.input)[-1]
    is_along_rows = axes == [len(op.result_sizes) - 1] and isinstance(length, OpenSize)
    return is_along_rows and greatest(length) <= LONGEST_SUM * NARROWEST_VECTOR


@rule(ReduceOp)
def split_sum(op: ReduceOp, build: GraphBuilder) -> SSAValue | None:
    shape, dtype = bounds_of(op.input), dtype_of(op.input)
    axes = [axis for axis in op.axes.data if sizes_of(op.input)[axis] != 1]  # An open one may be empty.
    if op.by.data != "add" or dtype.kind != "f" or prod(shape[axis] for axis in axes) <= LONGEST_SUM:
        return None
    if _is_short_in_lanes(op, axes):
        return None
    x = build.cast(op.input, np.promote_types(dtype, np.float32))
    first, *others = axes
    if not others:
        x, others = _in_rows(x, first, build), [first + 1]
    total = build.reduce(build.reduce(x, "add", [first]), "add", others)
    return build.cast(build.reshape(total, op.result_sizes), dtype)


@rule(ReduceOp)
def split_extreme(op: ReduceOp, build: GraphBuilder) -> SSAValue | None:
    """For a whole tensor, take the extreme of each column first. The order is free, so it is read as it lies."""
    if op.by.data not in ("min", "max") or any(size != 1 for size in op.result_sizes):
        return None
    x = op.input
    while isinstance(x.owner, ReshapeOp | TransposeOp):
        x = x.owner.input
    shape = bounds_of(x)
    wide_enough = [axis for axis in range(1, len(shape)) if prod(shape[axis:]) >= SIDE_BY_SIDE * WIDEST_VECTOR]
    if not wide_enough or prod(shape) <= LONGEST_SUM or prod(shape[: wide_enough[-1]]) == 1:
        return None
    columns = build.reduce(x, op.by.data, range(wide_enough[-1]))
    return build.reshape(build.reduce(columns, op.by.data, range(wide_enough[-1], len(shape))), op.result_sizes)


@dataclass(frozen=True)
class SplitSumsPass(ModulePass):
    name = "split-sums"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_compiled_stages(op, split_sum, split_extreme)
