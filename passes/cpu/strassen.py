"""Multiply by a large constant matrix with fewer multiplications, where the cost model expects a gain.

That goes for matmuls and pointwise convolutions. Each of up to two levels saves an eighth, and makes the weights three
quarters larger. The result comes with its last axis in halves or quarters, so the elementwise ops that follow are done
in that shape too, and can join its kernel. The sums are rounded differently, so a product stays as it is if a
discontinuous reader would notice, or a length is predicted from it.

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

from ...algebra.strassen import MAX_LEVELS, is_balanced, right_factors
from ...dialects.common.attributes import buffer_bytes
from ...dialects.common.module import target_of
from ...dialects.common.tensors import Array, shape_of, size_of
from ...dialects.graph import (
    ConstantOp,
    ContractionOp,
    ConvOp,
    ElementwiseOp,
    GraphBuilder,
    MatmulOp,
    ReshapeOp,
    constant_value,
)
from ...dialects.graph.builder import is_streamed
from ...dialects.graph.strassen import StrassenInputOp, StrassenOutputOp
from ...mapping.cpu.strassen import Product, worthwhile_levels
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, rule
from ..simplify.fold import merge_views
from ..simplify.sensitivity import Sensitivity, sources_of_predicted_lengths

MAX_EPILOGUE_OPS = 16
LARGE_MODEL_BYTES = 400_000_000
"""A model with more weights gets one level at most, as two would triple them."""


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


def _constant_matrix(op: ContractionOp) -> Array | None:
    """The weights of a matmul or of a pointwise convolution, as a matrix, if they are float32 constants."""
    weights = constant_value(op.inputs[1])
    if weights is None or weights.dtype != np.float32 or is_streamed(op.inputs[1]) or weights.size == 0:
        return None
    if isinstance(op, MatmulOp):
        return weights if weights.ndim == 2 else None
    if isinstance(op, ConvOp) and op.groups.data == 1 and not any(op.before.data + op.after.data):
        return weights.reshape(weights.shape[-2:]) if prod(weights.shape[:-2]) == 1 else None
    return None


def _samples(op: ContractionOp) -> int | None:
    """Into how many samples of a batch the result's rows fall, in order; None if neighbours may be of different ones.

    Neighbouring rows will share rounding errors and infinities. A matmul's batch is taken to be its first axis, or a
    short one after the sequence, as in PyTorch's attention.
    """
    if isinstance(op, ConvOp):
        return op.shape[0]
    is_sequence = len(op.shape) >= 3 and op.shape[-2] >= max(op.shape[:-2])
    return prod(op.shape[:-2]) if is_sequence else None


def _in_blocks(op: ContractionOp, weights: Array, product: Product, levels: int, build: GraphBuilder) -> SSAValue:
    """The op as sums of blocks, their products, and sums of those."""
    x, side = op.inputs[0], 2**levels
    if isinstance(op, ConvOp):
        x = build.slice(
            x, [range(0, size, step) for size, step in zip(shape_of(x), (1, *op.strides.data, 1), strict=True)]
        )
    rows = (product.batch, product.rows)
    if product.batch == 1 or product.rows % side == 0:  # No block then has rows of two samples.
        rows = (prod(rows),)

    left = build.add(StrassenInputOp(build.reshape(x, (*rows, product.depth)), levels))
    right = np.expand_dims(right_factors(weights, levels), tuple(range(levels, levels + len(rows) - 1)))
    sums = StrassenOutputOp(build.matmul(left, build.constant(right)), (*rows, side, product.columns // side))
    return build.reshape(build.add(sums), op.shape)


@dataclass(frozen=True)
class StrassenPass(ModulePass):
    name = "strassen"

    optimize: str = "speed"
    """With "size" or "exact", the pass does nothing."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        goal, cpu = Goal.named(self.optimize), target_of(op).cpu
        sensitivity, predictors = Sensitivity(), sources_of_predicted_lengths(op)
        weight_bytes = sum(buffer_bytes(inner.result) for inner in op.walk() if isinstance(inner, ConstantOp))
        most_levels = MAX_LEVELS if weight_bytes <= LARGE_MODEL_BYTES else 1

        @rule(ContractionOp)
        def use_strassen(contraction: ContractionOp, build: GraphBuilder) -> SSAValue | None:
            weights, samples = _constant_matrix(contraction), _samples(contraction)
            if weights is None or not samples:
                return None
            product = Product(samples, prod(contraction.shape[:-1]) // samples, *weights.shape)
            worthwhile = (levels for levels in worthwhile_levels(product, cpu) if levels <= most_levels)
            levels = next((levels for levels in worthwhile if is_balanced(weights, levels)), None)
            if levels is None or contraction.result in predictors or sensitivity.of(contraction.result):
                return None
            return _in_blocks(contraction, weights, product, levels, build)

        if goal.may_enlarge_weights(cpu.isa) and goal.may_change_rounding:
            rewrite_compiled_stages(op, use_strassen, stay_in_halves, merge_views)
