"""Softmax and the normalisations."""

from collections.abc import Sequence

import numpy as np
from xdsl.ir import SSAValue

from ....algebra.sizes import product
from ....dialects.common.tensors import dtype_of, rank_of, room_of, sizes_of
from ....dialects.graph import SoftmaxOp
from ..context import Context, axes_of, axis_of, check
from ..idioms import along, mean, rounded_once, scaled, widen
from ..protos import dtype_from_onnx
from ..registry import operator
from .reductions import hardmax


@operator("Softmax", since=13)
def softmax(g: Context, x: SSAValue, *, axis: int = -1) -> SSAValue:
    return g.add(SoftmaxOp(x, axis_of(axis, rank_of(x)))) if room_of(x) else x


@operator("LogSoftmax", since=13)
@rounded_once
def log_softmax(g: Context, x: SSAValue, *, axis: int = -1) -> SSAValue:
    axes = [axis_of(axis, rank_of(x))]
    shifted = g.apply("sub", x, g.reduce(x, "max", axes))
    # The largest term is exactly 1. Leaving it out of the sum keeps log-probabilities near 0 accurate.
    is_top = g.apply("equal", shifted, 0)
    ties = g.apply("sub", g.reduce(g.cast(is_top, dtype_of(x)), "add", axes), 1)
    others = g.reduce(g.apply("select", is_top, 0, g.apply("exp", shifted)), "add", axes)
    return g.apply("sub", shifted, g.apply("log1p", g.apply("add", others, ties)))


@operator("Softmax", "LogSoftmax", "Hardmax")
def over_trailing_axes(g: Context, x: SSAValue, *, axis: int = 1) -> SSAValue:
    """Softmax and its relatives before opset 13, where all axes from `axis` on count as one."""
    function = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}[g.node.op_type]
    shape, axis = sizes_of(x), axis_of(axis, rank_of(x))
    return g.reshape(function(g, g.reshape(x, (*shape[:axis], product(shape[axis:])))), shape)


def _moments(g: Context, x: SSAValue, axes: Sequence[int]) -> tuple[SSAValue, SSAValue, SSAValue]:
    """The mean, the distances from it, and the variance. Two passes, as mean(x²) - mean² cancels badly."""
    centre = mean(g, x, axes)
    centred = g.apply("sub", x, centre)
    return centre, centred, mean(g, g.apply("mul", centred, centred), axes)


def _inverse_deviation(g: Context, variance: SSAValue, epsilon: float) -> SSAValue:
    return g.apply("div", 1, g.apply("sqrt", g.apply("add", variance, epsilon)))


def _standardized(g: Context, x: SSAValue, axes: Sequence[int], epsilon: float) -> SSAValue:
    """Shifted and scaled to a mean of 0 and a variance of 1 over the axes."""
    _, centred, variance = _moments(g, x, axes)
    return g.apply("mul", centred, _inverse_deviation(g, variance, epsilon))


def _per_channel(g: Context, x: SSAValue, *vectors: SSAValue) -> list[SSAValue]:
    """Parameters with a value for each channel, in the type of `x` and shaped to broadcast against it."""
    channels = sizes_of(x)[1:2] or (1,)
    parameters: list[SSAValue] = []
    for vector in vectors:
        problem = f"a parameter of shape {sizes_of(vector)} does not fit the channels of {sizes_of(x)}"
        wanted = channels if rank_of(vector) == 1 else sizes_of(x)[1:]
        check(rank_of(vector) == len(wanted), problem)
        for size, other in zip(sizes_of(vector), wanted, strict=True):
            g.require_equal(size, other, problem)
        fitted = g.cast(g.resized(vector, wanted), dtype_of(x))
        parameters.append(along(g, fitted, min(rank_of(x) - 1, 1), rank_of(x)))
    return parameters


def _affine(g: Context, x: SSAValue, scale: SSAValue, bias: SSAValue | None) -> SSAValue:
    x = g.apply("mul", x, g.cast(scale, dtype_of(x)))
    return x if bias is None else g.apply("add", x, g.cast(bias, dtype_of(x)))


@operator("BatchNormalization")
def batch_normalization(
    g: Context,
    x: SSAValue,
    scale: SSAValue,
    bias: SSAValue,
    running_mean: SSAValue,
    running_variance: SSAValue,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[SSAValue, ...]:
    """Normalize each channel. In training it uses the batch's own moments, and also gives the updated running ones."""
    wide = widen(g, x)
    gain, shift, centre, variance = _per_channel(g, wide, scale, bias, running_mean, running_variance)
    updated: list[SSAValue] = []
    if training_mode or (g.opset < 14 and any(g.node.output[1:])):
        before = centre, variance
        centre, _, variance = _moments(g, wide, [axis for axis in range(rank_of(x)) if axis != 1])
        for old, new in zip(before, (centre, variance), strict=True):
            blend = g.apply("add", scaled(g, old, momentum), scaled(g, new, 1 - momentum))
            updated.append(g.cast(g.reshape(blend, sizes_of(running_mean)), dtype_of(running_mean)))
    gain = g.apply("mul", gain, _inverse_deviation(g, variance, epsilon))
    y = _affine(g, wide, gain, g.apply("sub", shift, g.apply("mul", centre, gain)))
    return g.cast(y, dtype_of(x)), *updated


@operator("InstanceNormalization")
@rounded_once
def instance_normalization(
    g: Context, x: SSAValue, scale: SSAValue, bias: SSAValue, *, epsilon: float = 1e-5
) -> SSAValue:
    return _affine(g, _standardized(g, x, range(2, rank_of(x)), epsilon), *_per_channel(g, x, scale, bias))


@operator("GroupNormalization")
@rounded_once
def group_normalization(
    g: Context,
    x: SSAValue,
    scale: SSAValue,
    bias: SSAValue,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> SSAValue:
    batch, channels, *rest = sizes_of(x)
    check(num_groups > 0 and not channels % num_groups, f"{channels} channels do not make {num_groups} groups")
    groups = g.reshape(x, (batch, num_groups, channels // num_groups, *rest))
    y = _standardized(g, groups, range(2, rank_of(groups)), epsilon)
    if g.opset >= 21:  # The parameters are then one to a channel, and before that one to a group.
        y = g.reshape(y, sizes_of(x))
    return g.reshape(_affine(g, y, *_per_channel(g, y, scale, bias)), sizes_of(x))


@operator("LayerNormalization")
def layer_normalization(
    g: Context,
    x: SSAValue,
    scale: SSAValue,
    bias: SSAValue | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[SSAValue, ...]:
    centre, centred, variance = _moments(g, widen(g, x), range(axis_of(axis, rank_of(x)), rank_of(x)))
    inverse = _inverse_deviation(g, variance, epsilon)
    y = g.cast(_affine(g, g.apply("mul", centred, inverse), scale, bias), dtype_of(x))
    if not any(g.node.output[1:]):
        return (y,)
    stashed = dtype_from_onnx(stash_type)
    return y, g.cast(centre, stashed), g.cast(inverse, stashed)


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    g: Context, x: SSAValue, scale: SSAValue, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> SSAValue:
    x = widen(g, x)
    power = mean(g, g.apply("mul", x, x), range(axis_of(axis, rank_of(x)), rank_of(x)))
    return g.cast(_affine(g, g.apply("mul", x, _inverse_deviation(g, power, epsilon)), scale, None), dtype_of(scale))


@operator("MeanVarianceNormalization")
@rounded_once
def mean_variance_normalization(
    g: Context, x: SSAValue, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> SSAValue:
    _, centred, variance = _moments(g, x, axes_of(axes, rank_of(x)) or range(rank_of(x)))
    return g.apply("div", centred, g.apply("add", g.apply("sqrt", variance), epsilon))


@operator("LpNormalization")
@rounded_once
def lp_normalization(g: Context, x: SSAValue, *, axis: int = -1, p: int = 2) -> SSAValue:
    check(p in (1, 2), f"p must be 1 or 2, not {p}")
    axes = [axis_of(axis, rank_of(x))]
    if p == 1:
        norm = g.reduce(g.apply("abs", x), "add", axes)
    else:
        norm = g.apply("sqrt", g.reduce(g.apply("mul", x, x), "add", axes))
    return g.apply("div", x, g.apply("select", g.apply("equal", norm, 0), np.inf, norm))
