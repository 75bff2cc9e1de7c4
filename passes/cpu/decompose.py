"""Write composite ops as the primitives that have iteration spaces, in the stages that become CPU kernels.

                                      %top = graph.reduce %x axes [1] by max
%y = graph.softmax %x axis 1   ->     %e = graph.exp (graph.sub %x, %top)
                                      %y = graph.mul %e, (graph.div 1, (graph.reduce %e axes [1] by add))

Where a product reads a softmax, as in attention, its result is scaled by that reciprocal instead, as it is smaller.
"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import least
from ...dialects.common.tensors import bounds_of, dtype_of, rank_of, sizes_of
from ...dialects.graph import CompositeOp, ElementwiseOp, GraphBuilder, MatmulOp, SoftmaxOp, splat_value
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, rule
from ..simplify.fold import fold_constants, merge_views


@rule(CompositeOp)
def decompose(op: CompositeOp, build: GraphBuilder) -> SSAValue:
    return op.decompose(build)


@rule(SoftmaxOp)
def softmax_by_division(op: SoftmaxOp, build: GraphBuilder) -> SSAValue:
    return op.decompose(build, by_reciprocal=False)


def _without_nans(weights: SSAValue) -> SSAValue | None:
    """The tensor x, if these are select(x != x, 0, x): PyTorch guards so against a row that is wholly masked."""
    op = weights.owner
    if not isinstance(op, ElementwiseOp) or op.FUNCTION != "select" or splat_value(op.inputs[1]) != 0:
        return None
    test, x = op.inputs[0].owner, op.inputs[2]
    is_nan_test = isinstance(test, ElementwiseOp) and test.FUNCTION == "not_equal" and set(test.inputs) == {x}
    readers = {use.operation for use in x.uses}
    return x if is_nan_test and readers == {op, test} and op.inputs[0].has_one_use() else None


@rule(MatmulOp)
def scale_after_product(op: MatmulOp, build: GraphBuilder) -> SSAValue | None:
    guarded = _without_nans(op.lhs)
    softmax = (guarded or op.lhs).owner
    if not isinstance(softmax, SoftmaxOp) or not op.lhs.has_one_use() or dtype_of(op.result) != np.float32:
        return None
    axes = [rank_of(op.lhs) - 1]
    if [softmax.axis.data] != axes or bounds_of(op.lhs)[-1] <= bounds_of(op.result)[-1]:
        return None
    if least(sizes_of(op.lhs)[-1]) == 0:
        return None  # A sum of nothing is 0, and must not be divided by 0.
    build.location = softmax.location
    powers = build.apply("exp", build.apply("sub", softmax.input, build.reduce(softmax.input, "max", axes)))
    scale = build.apply("div", 1, build.reduce(powers, "add", axes))
    build.location = op.location
    y = build.apply("mul", build.matmul(powers, op.rhs), scale)
    # A softmax's row is NaN wholly or not at all, and its sum with it.
    return y if guarded is None else build.apply("select", build.apply("not_equal", scale, scale), 0, y)


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    name = "decompose"

    optimize: str = "speed"
    """With "exact", a softmax divides by its sum."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        exact_forms = [] if Goal.named(self.optimize).may_change_rounding else [softmax_by_division]
        if not exact_forms and any(isinstance(inner, SoftmaxOp) for inner in op.walk()):
            rewrite_compiled_stages(op, scale_after_product)
        rewrite_compiled_stages(op, *exact_forms, decompose, fold_constants, merge_views)
