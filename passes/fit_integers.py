"""Restate sums of byte products in the form that the target's instructions take. No result changes.

A dot product takes groups of four bytes, of one signedness; a depthwise sum is quickest in floats, and exact there.

    %y = graph.matmul %signed, %w      ->      %u = graph.bitcast (graph.xor %signed, -128) : tensor<...xui8>
                                               %y = graph.add (graph.matmul %u, %w), %minus_128_times_column_sums
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.apu import DOT_INSTRUCTIONS
from ..dialects.graph import BitcastOp, ContractionOp, ConvOp, ElementwiseOp, GraphBuilder, MatmulOp, constant_value
from ..dialects.module import target_of
from ..dialects.numbers import NumberAttr
from ..dialects.tensors import Array, dtype_of, shape_of
from ..mapping.cpu_registers import DOT_BYTES
from .fold import simplify_arithmetic
from .rewriting import rewrite_compiled_stages, rule


def _dense_weights(op: ContractionOp) -> Array | None:
    """If they are int8 constants that multiply bytes, and all filters read all channels."""
    weights = constant_value(op.inputs[1])
    is_dense = not isinstance(op, ConvOp) or op.groups.data == 1
    fits = weights is not None and weights.dtype == np.int8 and dtype_of(op.inputs[0]).itemsize == 1
    return weights if fits and is_dense else None


def _padded_input(op: ConvOp, build: GraphBuilder, more: int = 0) -> SSAValue:
    *after, last = op.after.data
    return build.pad(op.inputs[0], (0, *op.before.data, 0), (0, *after, last + more, 0), op.fill_value)


@rule(ConvOp)
def depthwise_in_floats(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    weights, dtype = constant_value(op.inputs[1]), dtype_of(op.inputs[0])
    if weights is None or dtype.kind == "f" or dtype.itemsize > 1 or op.groups.data == 1:
        return None
    if 255 * np.abs(weights.astype(np.int64)).reshape(-1, weights.shape[-1]).sum(0).max() >= 2**24:
        return None
    x = build.cast(_padded_input(op, build), np.float32)
    settings = {"strides": op.strides.data, "dilations": op.dilations.data, "groups": op.groups.data}
    return build.cast(build.conv(x, build.constant(weights, np.float32), **settings), np.int32)


@rule(ConvOp)
def whole_groups_of_a_row(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    """Few channels, as in an image, do not fill a group. A row of the window, taken as one run of bytes, does."""
    if (weights := _dense_weights(op)) is None or op.dilations.data[-1] != 1:
        return None
    *outer, taps, channels, filters = weights.shape
    if channels % DOT_BYTES == 0 or (channels == 1 and taps % DOT_BYTES == 0):
        return None
    missing = -(taps * channels) % DOT_BYTES
    x = _padded_input(op, build, -(-missing // channels))
    x = build.reshape(x, (*shape_of(x)[:-2], prod(shape_of(x)[-2:]), 1))
    rows = np.pad(
        weights.reshape(*outer, taps * channels, 1, filters), [(0, 0)] * len(outer) + [(0, missing), (0, 0), (0, 0)]
    )
    strides = (*op.strides.data[:-1], op.strides.data[-1] * channels)
    sums = build.conv(x, build.constant(rows), strides=strides, dilations=op.dilations.data)
    return build.slice(sums, [range(size) for size in op.shape])


@rule(MatmulOp)
def whole_groups(op: MatmulOp, build: GraphBuilder) -> SSAValue | None:
    if (weights := _dense_weights(op)) is None or not (missing := -weights.shape[-2] % DOT_BYTES):
        return None
    x, rank = op.inputs[0], len(shape_of(op.inputs[0]))
    padded = np.pad(weights, [(0, 0)] * (weights.ndim - 2) + [(0, missing), (0, 0)])
    return build.matmul(build.pad(x, [0] * rank, [0] * (rank - 1) + [missing]), build.constant(padded))


@rule(ElementwiseOp)
def merge_additions(op: ElementwiseOp, build: GraphBuilder) -> SSAValue | None:
    inner = op.inputs[0].owner
    if not isinstance(inner, ElementwiseOp) or (op.FUNCTION, inner.FUNCTION) != ("add", "add"):
        return None
    terms = (inner.inputs[1], op.inputs[1])
    if dtype_of(op.result).kind == "f" or any(constant_value(term) is None for term in terms):
        return None
    return build.apply("add", inner.inputs[0], build.apply("add", *terms))


@dataclass(frozen=True)
class FitIntegersPass(ModulePass):
    name = "fit-integers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        instruction = target_of(op).cpu.isa.dot

        @rule(ContractionOp)
        def flip_sign(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
            x, weights = layer.inputs[0], _dense_weights(layer)
            if instruction is None or weights is None or dtype_of(x) == (wanted := DOT_INSTRUCTIONS[instruction]):
                return None
            shift = 128 if wanted is np.uint8 else -128
            flipped = build.add(BitcastOp(build.apply("xor", x, -shift), wanted))
            is_conv = isinstance(layer, ConvOp)
            fill = {"fill": NumberAttr.of(int(layer.fill_value) + shift, np.dtype(wanted))} if is_conv else {}
            totals = weights.sum(tuple(range(weights.ndim - 1)) if is_conv else -2, np.int32, keepdims=not is_conv)
            return build.apply("add", build.add(layer.rebuilt([flipped, layer.inputs[1]], **fill)), totals * -shift)

        for_dot = () if instruction is None else (flip_sign, whole_groups_of_a_row, whole_groups)
        rewrite_compiled_stages(op, depthwise_in_floats, *for_dot, merge_additions, simplify_arithmetic)
