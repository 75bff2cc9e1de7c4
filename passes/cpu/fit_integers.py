"""Restate sums of byte products in the form that the target's instructions take. No result changes.

A dot product takes groups of bytes, of one signedness. Where it would saturate, or is slower than two of words,
the operands become words. A sum within a group of channels is quickest in floats, if it is exact there. The layer
before stores its result in the form that is wanted. Where packs saturate, they take over the clamp of a rounding.

    %y = graph.matmul %signed, %w      ->      %u = graph.bitcast (graph.xor %signed, -128) : tensor<...xui8>
                                               %y = graph.add (graph.matmul %u, %w), %minus_128_times_column_sums
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import RewritePattern

from ...algebra.integers import sum_bounds
from ...algebra.rounding import ceil_div
from ...algebra.sizes import product, typical
from ...algebra.space import DType
from ...dialects.common.module import target_of
from ...dialects.common.numbers import NumberAttr
from ...dialects.common.tensors import Array, dtype_of, rank_of, sizes_of
from ...dialects.graph import (
    BitcastOp,
    ContractionOp,
    ConvOp,
    ElementwiseOp,
    GraphBuilder,
    MatmulOp,
    Pick,
    constant_value,
)
from ...dialects.graph.integer import is_byte
from ...mapping.cpu.integers import is_pair_safe
from ...targets.cpu import DOT_BYTES, DotProduct, InstructionSet
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, rule
from ..simplify.fold import simplify_arithmetic
from .saturation import saturate
from .value_ranges import WholeRange, before_conversion, stay_in_floats

MIN_WORD_ROWS = 4
"""The fewest rows for 16-bit factors. With fewer, a product waits for its weights, and words would double them."""
SIGN_OFFSET = 128
"""What takes the range of int8 to that of uint8."""
ANY_BYTE = (-128, 255)
"""The least and the greatest value of a byte of either sign."""


def _weights_of(op: ContractionOp, dtype: DTypeLike) -> Array | None:
    """The weights, if they are constants of this signed type that multiply integers of its size."""
    weights, x = constant_value(op.inputs[1]), dtype_of(op.inputs[0])
    if weights is None or weights.dtype != dtype or x.itemsize != weights.itemsize:
        return None
    return weights


def _padded(op: ConvOp, x: SSAValue, build: GraphBuilder, extra_columns: int = 0) -> SSAValue:
    """`x` with the convolution's padding made explicit."""
    *after, last = op.after.data
    return build.pad(x, (0, *op.before.data, 0), (0, *after, last + extra_columns, 0), op.fill_value)


def _converted(x: SSAValue, dtype: DTypeLike, shift: int, build: GraphBuilder) -> SSAValue:
    """The bytes `x` plus `shift`, as a `dtype`. The shift is 0, or the 128 between signed and unsigned bytes."""
    wide = before_conversion(x)
    if wide is not None and dtype_of(wide) == np.int32:
        return build.cast(build.apply("add", wide, shift), dtype)  # The bytes themselves are then never made.
    if shift == 0:
        return build.cast(x, dtype)
    return build.add(BitcastOp(build.apply("xor", x, -shift), dtype))


def _with_input(layer: ContractionOp, dtype: DTypeLike, shift: int, weights: SSAValue, build: GraphBuilder) -> SSAValue:
    """The layer with other weights, and with its input and padding converted as by `_converted`."""
    operands = [_converted(layer.inputs[0], dtype, shift, build), weights]
    if isinstance(layer, ConvOp):
        return build.add(layer.rebuilt(operands, fill=NumberAttr.of(int(layer.fill_value) + shift, np.dtype(dtype))))
    return build.add(layer.rebuilt(operands))


@rule(ConvOp)
def depthwise_in_floats(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    """Compute a depthwise or grouped convolution of bytes in float32, if that holds every sum exactly."""
    x, weights = op.inputs[0], constant_value(op.inputs[1])
    if weights is None or not is_byte(x) or op.groups.data == 1:
        return None
    if not WholeRange(*sum_bounds(weights.reshape(-1, weights.shape[-1]), *ANY_BYTE)).fits(np.dtype(np.float32)):
        return None
    x = _padded(op, _converted(x, np.float32, 0, build), build)
    settings = {"strides": op.strides.data, "dilations": op.dilations.data, "groups": op.groups.data}
    return build.cast(build.conv(x, build.constant(weights, np.float32), **settings), np.int32)


def fill_up_groups(dot: DotProduct) -> list[RewritePattern]:
    """Rules that give sums a whole number of the groups that a dot product takes."""
    group = dot.group_bytes // np.dtype(dot.weights).itemsize

    @rule(ConvOp)
    def whole_groups_of_a_row(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
        """Where the channels are no whole groups, as in an image, take each row of the window as one run.

        The last spatial axis and the channels become one axis, and the run is filled up with weights of zero.
        """
        weights = _weights_of(op, dot.weights)
        if weights is None or op.groups.data > 1 or op.dilations.data[-1] != 1:
            return None
        *outer, taps, channels, filters = weights.shape
        if channels % group == 0 or (channels == 1 and taps % group == 0):
            return None
        missing = -(taps * channels) % group
        if missing > max(taps * channels, DOT_BYTES):
            return None  # So short a run is quicker without a dot product.
        x = _padded(op, op.inputs[0], build, extra_columns=ceil_div(missing, channels))
        x = build.reshape(x, (*sizes_of(x)[:-2], product(sizes_of(x)[-2:]), 1))
        runs = _with_zeros(weights.reshape(*outer, taps * channels, 1, filters), len(outer), missing)
        strides = (*op.strides.data[:-1], op.strides.data[-1] * channels)
        sums = build.conv(x, build.constant(runs), strides=strides, dilations=op.dilations.data)
        return build.slice(sums, [Pick(0, size) for size in op.result_sizes])

    @rule(MatmulOp)
    def whole_groups(op: MatmulOp, build: GraphBuilder) -> SSAValue | None:
        """Pad a matrix product's depth with zeros, to whole groups."""
        weights = _weights_of(op, dot.weights)
        if weights is None or weights.shape[-2] % group == 0:
            return None
        missing = -weights.shape[-2] % group
        x, rank = op.inputs[0], rank_of(op.inputs[0])
        x = build.pad(x, [0] * rank, [0] * (rank - 1) + [missing])
        return build.matmul(x, build.constant(_with_zeros(weights, -2, missing)))

    return [whole_groups_of_a_row, whole_groups]


def _with_zeros(weights: Array, axis: int, count: int) -> Array:
    """The weights with `count` zeros appended along an axis."""
    widths = [(0, 0)] * weights.ndim
    widths[axis] = (0, count)
    return np.pad(weights, widths)


@rule(ContractionOp)
def bytes_in_words(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
    """Widen both factors to 16 bits."""
    return _in_words(layer, build)


@rule(ContractionOp)
def unsafe_pairs_in_words(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
    """Widen both factors to 16 bits where a pair of byte products could saturate."""
    weights = _weights_of(layer, np.int8)
    return None if weights is None or is_pair_safe(weights) else _in_words(layer, build)


def _in_words(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
    weights = _weights_of(layer, np.int8)
    if weights is None or typical(product(layer.result_sizes[:-1])) < MIN_WORD_ROWS:
        return None
    return _with_input(layer, np.int16, 0, build.constant(weights, np.int16), build)


@rule(ContractionOp)
def words_for_words(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
    """Widen the weights to match an input of words, which is one whose zero point was not known at compile time."""
    x, weights = layer.inputs
    if dtype_of(x) != np.int16 or dtype_of(weights) != np.int8 or constant_value(weights) is None:
        return None
    return build.add(layer.rebuilt([x, build.cast(weights, np.int16)]))


def flip_sign_to(wanted: DType) -> RewritePattern:
    """A rule that moves inputs by 128 to the wanted signedness, and takes what that adds off the sums again."""
    shift = SIGN_OFFSET if wanted == np.uint8 else -SIGN_OFFSET

    @rule(ContractionOp)
    def flip_sign(layer: ContractionOp, build: GraphBuilder) -> SSAValue | None:
        weights = _weights_of(layer, np.int8)
        if weights is None or dtype_of(layer.inputs[0]) == wanted:
            return None
        if isinstance(layer, ConvOp):
            totals = weights.sum(tuple(range(weights.ndim - 1)), np.int32)
        else:
            totals = weights.sum(-2, np.int32, keepdims=True)
        return build.apply("add", _with_input(layer, wanted, shift, layer.inputs[1], build), totals * -shift)

    return flip_sign


@rule(ElementwiseOp)
def merge_additions(op: ElementwiseOp, build: GraphBuilder) -> SSAValue | None:
    """For integers and two constants, (x + a) + b is x + (a + b). So a correction joins the bias."""
    inner = op.inputs[0].owner
    if not isinstance(inner, ElementwiseOp) or (op.FUNCTION, inner.FUNCTION) != ("add", "add"):
        return None
    terms = (inner.inputs[1], op.inputs[1])
    if dtype_of(op.result).kind == "f" or any(constant_value(term) is None for term in terms):
        return None
    return build.apply("add", inner.inputs[0], build.apply("add", *terms))


def _rules_for_dot_products(isa: InstructionSet, goal: Goal) -> list[RewritePattern]:
    """The rules that suit layers to the dot products, in order: a layer that becomes words needs no other sign."""
    if isa.byte_dot is None:
        return []
    rules = [rule for dot in isa.dot_products for rule in fill_up_groups(dot)]
    if isa.word_dot is not None and goal.may_enlarge_weights(isa):
        if 2 * isa.word_dot.work < isa.byte_dot.work:  # It takes two dot products of words to do one of bytes.
            rules.append(bytes_in_words)
        elif isa.byte_dot.saturates_pairs:
            rules.append(unsafe_pairs_in_words)
        rules.append(words_for_words)
    return [*rules, flip_sign_to(np.dtype(isa.byte_dot.activations))]


@dataclass(frozen=True)
class FitIntegersPass(ModulePass):
    name = "fit-integers"

    optimize: str = "speed"
    """With "size", weights do not become words."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        isa = target_of(op).cpu.isa
        in_floats = [] if isa.is_microcontroller else [depthwise_in_floats]  # Its input takes four times the memory.
        for_dot_products = _rules_for_dot_products(isa, Goal.named(self.optimize))
        rewrite_compiled_stages(op, *in_floats, *for_dot_products, merge_additions, simplify_arithmetic)
        rewrite_compiled_stages(op, stay_in_floats)
        if isa.has_packs:
            rewrite_compiled_stages(op, saturate)
