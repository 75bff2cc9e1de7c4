"""Round the input of a blocked product to int8, with a scale for each group, where the model or the user permits.

                                                 %scales = (graph.reduce |%x| by max) / 127
%y = graph.blocked_matmul %x, %words, ...   ->   %steps = graph.round (%x / %scales)
                                                 %y = graph.blocked_dot (%steps, packed), %words, ...
"""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.codes import BYTE_BITS, EACH_BYTE, WORD_BITS, WORD_BYTES
from ...dialects.common.module import add_notice, target_of
from ...dialects.common.tensors import bounds_of, rank_of, sizes_of
from ...dialects.graph import BitcastOp, CastOp, GraphBuilder, splat_value
from ...dialects.graph.blocked import INT8_ACTIVATIONS, BlockedDotOp, BlockedMatmulOp
from ...errors import ModelError
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, rule

ACTIVATIONS = ("int8", "float")
GREATEST_STEP = 127
_SIGN_BIT = 0x80
_LEAST_PEAK = np.float32(1e-30)
"""A group of zeros gets its scale from this, so that the scale has a reciprocal."""


def _group_scales(build: GraphBuilder, x: SSAValue) -> SSAValue:
    """The bits of magnitudes are ordered as the magnitudes are, with NaN last, and integers compare more quickly."""
    magnitudes = build.apply("and", build.add(BitcastOp(x, np.int32)), np.iinfo(np.int32).max)
    peaks = build.apply("max", build.reduce(magnitudes, "max", [rank_of(x) - 1]), int(_LEAST_PEAK.view(np.int32)))
    return build.apply("mul", build.add(BitcastOp(peaks, np.float32)), 1 / GREATEST_STEP)


def _packed(build: GraphBuilder, steps: SSAValue) -> SSAValue:
    """Groups of int32 steps as words, as `pack_words` packs bytes."""
    axis, words = rank_of(steps) - 1, bounds_of(steps)[-1] // WORD_BYTES
    fields: list[SSAValue] = []
    for byte in range(WORD_BYTES):
        field = build.apply("and", build.slice_axis(steps, axis, range(byte * words, (byte + 1) * words)), 0xFF)
        fields.append(build.apply("shift_left", field, byte * BYTE_BITS))
    return reduce(partial(build.apply, "or"), fields)


def _group_sums(build: GraphBuilder, words: SSAValue) -> SSAValue:
    """The sum of each group's steps. Taking them from the words spares storing them in 32 bits."""
    highest = WORD_BITS - BYTE_BITS
    raised = [build.apply("shift_left", words, highest - bit) for bit in range(0, WORD_BITS, BYTE_BITS)]
    steps = [build.apply("shift_right", word, highest) for word in raised]
    return build.reduce(reduce(partial(build.apply, "add"), steps), "add", [rank_of(words) - 1])


def _with_int8_input(op: BlockedMatmulOp, build: GraphBuilder, needs_signed_codes: bool) -> SSAValue:
    groups = sizes_of(op.input)[:-1]
    scales = _group_scales(build, op.input)
    steps = build.cast(build.apply("round", build.apply("mul", op.input, build.apply("div", 1, scales))), np.int32)
    packed = _packed(build, steps)
    sums = _group_sums(build, packed)

    words, lowered = op.words, 0
    if needs_signed_codes:
        words, lowered = build.apply("xor", words, int(np.uint32(_SIGN_BIT * EACH_BYTE).view(np.int32))), _SIGN_BIT
    # The sum of (code - zero) * step is that of code * step, less zero times that of the steps.
    if (zero := splat_value(op.zeros)) is not None:
        corrections = [build.reshape(build.apply("mul", sums, lowered - int(zero)), groups)]
    else:
        zeros = build.cast(op.zeros.owner.input if isinstance(op.zeros.owner, CastOp) else op.zeros, np.int32)
        zeros = build.apply("sub", zeros, lowered) if lowered else zeros
        corrections = [build.reshape(build.apply("neg", sums), groups), zeros]
    inputs = [packed, words, op.scales, build.reshape(scales, groups), *corrections]
    return build.add(BlockedDotOp(inputs, op.bits.data, needs_signed_codes))


@dataclass(frozen=True)
class RoundActivationsPass(ModulePass):
    name = "round-activations"

    activations: str | None = None
    """With "int8" every blocked product is rounded, and with "float" none. By default the model says which may be."""
    optimize: str = "speed"
    """With "exact", only `activations` can permit the rounding."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.activations not in (None, *ACTIVATIONS):
            raise ModelError(f"activations cannot be {self.activations!r}: choose int8 or float")
        dot = target_of(op).cpu.isa.byte_dot
        if self.activations == "float":
            return
        if dot is None or dot.scalar_sums:
            if self.activations == "int8":
                add_notice(op, "--activations int8 changed nothing: on this processor, floats are quicker")
            return
        heeds_model = Goal.named(self.optimize).may_change_rounding

        @rule(BlockedMatmulOp)
        def round_input(product: BlockedMatmulOp, build: GraphBuilder) -> SSAValue | None:
            if self.activations is None and not (heeds_model and INT8_ACTIVATIONS in product.attributes):
                return None
            return _with_int8_input(product, build, product.bits.data == BYTE_BITS and dot.activations == "int8")

        if any(isinstance(inner, BlockedMatmulOp) for inner in op.walk()):
            rewrite_compiled_stages(op, round_input)
        elif self.activations == "int8" and not any(isinstance(inner, BlockedDotOp) for inner in op.walk()):
            add_notice(op, "--activations int8 changed nothing: no product has narrow integer weights. See --weights")
