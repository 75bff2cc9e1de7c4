"""Multiply by a large constant matrix with an eighth fewer multiplications, where the cost model expects a gain.

The weights grow by three quarters. The result comes with its last axis in two halves, so the elementwise ops that
follow are done in that shape too, and can join its kernel. The sums are rounded differently, so a product stays as it
is if a discontinuous reader would notice, or a length is predicted from it.

    %p = graph.matmul %x, %w                %m = graph.matmul (graph.strassen_input %x), %w_combined
    %y = graph.add %p, %bias       ->       %h = graph.add (graph.strassen_output %m), %bias_in_halves
                                            %y = graph.reshape %h
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.strassen import is_balanced, right_factors
from ...dialects.common.module import target_of
from ...dialects.common.tensors import shape_of, size_of
from ...dialects.graph import ElementwiseOp, GraphBuilder, MatmulOp, ReshapeOp, constant_value
from ...dialects.graph.builder import is_streamed
from ...dialects.graph.strassen import StrassenInputOp, StrassenOutputOp
from ...mapping.cpu.strassen import is_worthwhile
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, rule
from ..simplify.fold import merge_views
from ..simplify.sensitivity import Sensitivity, sources_of_predicted_lengths

MAX_EPILOGUE_OPS = 16


def _is_in_halves(value: SSAValue, depth: int = MAX_EPILOGUE_OPS) -> bool:
    """Whether a value is the result of Strassen's product, or of elementwise ops on that."""
    op = value.owner
    if isinstance(op, ElementwiseOp) and depth > 0:
        return any(_is_in_halves(operand, depth - 1) for operand in op.inputs)
    return isinstance(op, StrassenOutputOp)


def _operand_in_halves(op: ElementwiseOp) -> SSAValue | None:
    """What an operand was before its halves were joined, if only elementwise ops read the joined one."""
    for operand in op.inputs:
        view = operand.owner
        if not isinstance(view, ReshapeOp) or not _is_in_halves(view.input):
            continue
        if all(isinstance(use.operation, ElementwiseOp) for use in operand.uses):
            return view.input
    return None


@rule(ElementwiseOp)
def stay_in_halves(op: ElementwiseOp, build: GraphBuilder) -> SSAValue | None:
    """Move the reshape that joins the halves past an elementwise op."""
    source = _operand_in_halves(op)
    if source is None or size_of(source) != size_of(op.result):
        return None
    halves, columns = shape_of(source)[-2:], op.shape[-1]
    if prod(halves) != columns:
        return None
    # An operand may be a whole tensor, one row or a scalar.
    shape_by_size = {size_of(source): shape_of(source), columns: halves, 1: ()}
    for operand in op.inputs:
        is_column = size_of(operand) > 1 and shape_of(operand)[-1] == 1
        if is_column or size_of(operand) not in shape_by_size:
            return None
    operands = [build.reshape(operand, shape_by_size[size_of(operand)]) for operand in op.inputs]
    return build.reshape(build.add(op.rebuilt(operands)), op.shape)


@dataclass(frozen=True)
class StrassenPass(ModulePass):
    name = "strassen"

    optimize: str = "speed"
    """With "size" or "exact", the pass does nothing."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        goal, cpu = Goal.named(self.optimize), target_of(op).cpu
        sensitivity, predictors = Sensitivity(), sources_of_predicted_lengths(op)

        @rule(MatmulOp)
        def use_strassen(product: MatmulOp, build: GraphBuilder) -> SSAValue | None:
            x, weights = product.inputs[0], constant_value(product.inputs[1])
            if weights is None or weights.dtype != np.float32 or weights.ndim != 2 or is_streamed(product.rhs):
                return None
            rows, depth = prod(product.shape[:-1]), len(weights)
            if not is_worthwhile(product.shape, depth, cpu) or not is_balanced(weights):
                return None
            if product.result in predictors or sensitivity.of(product.result):
                return None
            left_factors = build.add(StrassenInputOp(build.reshape(x, (rows, depth))))
            products = build.matmul(left_factors, build.constant(right_factors(weights)))
            return build.reshape(build.add(StrassenOutputOp(products)), product.shape)

        if goal.may_enlarge_weights(cpu.isa) and goal.may_change_rounding:
            rewrite_compiled_stages(op, use_strassen, stay_in_halves, merge_views)
