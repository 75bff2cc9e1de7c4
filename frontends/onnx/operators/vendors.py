"""The operators of com.microsoft into which ONNX Runtime's optimiser fuses standard ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ....algebra.sizes import fixed
from ....dialects.common.tensors import dtype_of, rank_of, sizes_of
from ....dialects.graph import Pick
from ..context import Context, check
from ..idioms import along, combine, positions, scaled, standard, widen
from ..registry import MICROSOFT, operator
from .activations import gelu, swish
from .normalization import layer_normalization, rms_normalization
from .products import gemm, matmul, swap_last
from .recurrence import activation


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(g: Context, x: SSAValue, bias: SSAValue | None = None) -> SSAValue:
    x = x if bias is None else g.apply("add", x, bias)
    return gelu(g, x, approximate="tanh" if g.node.op_type == "FastGelu" else "none")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(g: Context, x: SSAValue, *, alpha: float = 1.702) -> SSAValue:
    return swish(g, x, alpha=alpha)


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    g: Context,
    a: SSAValue,
    b: SSAValue,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> SSAValue:
    def prepared(x: SSAValue, rotates: int, swaps: int) -> SSAValue:
        if rotates:  # The first axis holds the rows, and moves behind the batch.
            x = g.transpose(x, (*range(1, rank_of(x) - 1), 0, rank_of(x) - 1))
        return swap_last(g, x) if swaps else x

    return scaled(g, matmul(g, prepared(a, transBatchA, transA), prepared(b, transBatchB, transB)), alpha)


def _activated(g: Context, x: SSAValue, name: str, parameters: Sequence[float]) -> SSAValue:
    """`x` after the activation that was fused into the node, if there is one."""
    if not name:
        return x
    if name == "Clip":
        return standard(g, name, x, *(g.constant(bound, dtype_of(x)) for bound in parameters))
    activate = activation(name, {"alpha": iter(parameters[:1]), "beta": iter(parameters[1:])})
    return activate(g, x)


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    g: Context,
    x: SSAValue,
    weights: SSAValue,
    bias: SSAValue | None = None,
    skip: SSAValue | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> SSAValue:
    y = standard(g, "Conv", x, weights, bias, **attributes)
    return _activated(g, y if skip is None else g.apply("add", y, skip), activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    g: Context, a: SSAValue, b: SSAValue, c: SSAValue | None = None, *, activation: str = "", **attributes: Any
) -> SSAValue:
    parameters = [attributes.pop(name) for name in ("activation_alpha", "activation_beta") if name in attributes]
    return _activated(g, gemm(g, a, b, c, **attributes), activation, parameters)


def _skip_sum(g: Context, *terms: SSAValue | None) -> SSAValue:
    """The sum that a Skip...Normalization normalises, which is also its last output."""
    check(not g.wants(1) and not g.wants(2), "its mean and deviation are for training: export the model for inference")
    return combine(g, "add", [term for term in terms if term is not None])


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    g: Context,
    x: SSAValue,
    skip: SSAValue,
    gamma: SSAValue,
    beta: SSAValue | None = None,
    bias: SSAValue | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[SSAValue | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return layer_normalization(g, total, gamma, beta, epsilon=epsilon)[0], None, None, total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    g: Context, x: SSAValue, skip: SSAValue, gamma: SSAValue, bias: SSAValue | None = None, *, epsilon: float = 1e-12
) -> tuple[SSAValue | None, ...]:
    total = _skip_sum(g, x, skip, bias)
    return rms_normalization(g, total, gamma, epsilon=epsilon), None, None, total


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_convolution(
    g: Context,
    x: SSAValue,
    weights: SSAValue,
    bias: SSAValue | None = None,
    past: SSAValue | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[SSAValue, SSAValue]:
    """Filters each channel of [batch, channel, token], and gives the last tokens too, as the next run's `past`."""
    is_plain = ndim == 1 and not channels_last and not state_window and rank_of(x) == rank_of(weights) == 3
    check(is_plain, "afe has it along one axis, with the channels first and no window of states")
    check(activation in ("none", "silu", "swish") and dilation > 0, "its activation or its dilation is unknown")
    tokens, taps = sizes_of(x)[2], fixed(sizes_of(weights)[2])
    kept = (taps - 1) * dilation
    check(past is None or sizes_of(past)[2:] == (kept,), f"its past must have {kept} tokens")
    whole = g.pad(x, [0, 0, kept], [0, 0, 0]) if past is None else g.concat([past, x], 2)
    by_channel = g.transpose(widen(g, weights), [1, 0, 2])
    terms = [
        g.apply(
            "mul",
            widen(g, g.slice_axis(whole, 2, Pick(tap * dilation, tokens))),
            g.slice_axis(by_channel, 2, Pick(tap, 1)),
        )
        for tap in range(taps)
    ]
    y = combine(g, "add", terms if bias is None else [*terms, along(g, widen(g, bias), 1, 3)])
    return g.cast(y if activation == "none" else swish(g, y), dtype_of(x)), g.slice_axis(whole, 2, Pick(tokens, kept))


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    g: Context,
    ids: SSAValue,
    segment_ids: SSAValue | None,
    words: SSAValue,
    places: SSAValue,
    segments: SSAValue | None,
    gamma: SSAValue,
    beta: SSAValue,
    mask: SSAValue | None = None,
    position_ids: SSAValue | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[SSAValue, SSAValue, SSAValue]:
    """The normalised sum of the embeddings, each sequence's length (`Attention`'s mask), and the plain sum."""
    tables = [(words, ids), (places, position_ids or positions(g, sizes_of(ids), 1)), (segments, segment_ids)]
    total = combine(g, "add", [standard(g, "Gather", table, rows) for table, rows in tables if table and rows])
    is_token = g.apply("equal", mask or g.broadcast(g.constant(0), sizes_of(ids)), 1)
    lengths = g.reshape(g.reduce(g.cast(is_token, np.int32), "add", [1]), sizes_of(ids)[:1])
    return layer_normalization(g, total, gamma, beta, epsilon=epsilon)[0], lengths, total
