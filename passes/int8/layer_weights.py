"""A layer's weights and bias, and the integers that stand for them."""

from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.common.locations import node_names
from ...dialects.common.tensors import Array, bounds_of
from ...dialects.graph import ContractionOp, ConvOp, ElementwiseOp, constant_value
from ...dialects.graph.movement import pad
from ...errors import ModelError
from .equalisation import Equalisation
from .quantize_grid import WORD_REACH, Grid, round_windows, weight_peaks, weight_scales, word_scales
from .quantize_plan import groups_of
from .weight_rounding import Covariance, round_with_feedback


@dataclass(frozen=True)
class Observation:
    """What calibration saw of a tensor."""

    grid: Grid
    mean: Array
    """Of each channel."""
    extremes: tuple[float, float]
    """The least and the greatest value."""
    equalisation: Equalisation | None = None
    """What to do instead of rounding on `grid`, where the ops on both sides can take in the scales."""
    row_grid: Grid | None = None
    """What is better still in 8 bits, where the tensor is made in float: to round each row over its own peak."""


@dataclass(frozen=True)
class RoundedWeights:
    """Symmetric integers, with a scale for each output channel."""

    steps: Array
    scales: Array
    drift: Array
    """The mean error that they cause in each output channel, which the bias is to make up for."""


def finite_weights(op: ContractionOp, constant: SSAValue) -> Array:
    weights = constant_value(constant)
    if weights is None or not np.isfinite(weights).all():
        names = ", ".join(node_names(op))
        raise ModelError(f"the weights of {names} are missing or not finite: mend them, or keep that node in float")
    return weights


def bias_of(op: ContractionOp) -> tuple[ElementwiseOp | None, Array]:
    """The op that adds a constant to each channel of a layer's result, and those constants."""
    shape, user = bounds_of(op.result), op.result.get_user_of_unique_use()
    if isinstance(user, ElementwiseOp) and user.FUNCTION == "add" and bounds_of(user.result) == shape:
        bias = constant_value(user.inputs[other_operand(user, op.result)])
        if bias is not None and bias.size == np.prod(bias.shape[-1:]) and np.isfinite(bias).all():
            return user, np.broadcast_to(bias.reshape(-1), shape[-1]).astype(np.float64)
    return None, np.zeros(shape[-1])


def other_operand(op: ElementwiseOp, value: SSAValue) -> int:
    """The position of the operand, of two, that is not `value`."""
    return 1 if op.inputs[0] is value else 0


def by_weight(op: ContractionOp, channel_values: Array) -> Array:
    """A value for each input channel, arranged to broadcast over the layer's weights."""
    groups = groups_of(op)
    by_group = channel_values.reshape(groups, -1).T
    return by_group if groups == 1 else np.repeat(by_group, bounds_of(op.result)[-1] // groups, axis=1)


def byte_weights(
    op: ContractionOp, input: Observation, is_equalised: bool, covariance: Covariance | None = None
) -> RoundedWeights:
    """A layer's weights in int8. With the covariance of its inputs, they are rounded for the least output error."""
    equalisation = input.equalisation if is_equalised else None
    weights, mean = _for_input(op, input, equalisation)
    *_, channels, filters = weights.shape
    taps, neighbours, groups = 1, channels, groups_of(op)
    if isinstance(op, ConvOp):
        taps, neighbours = prod(op.window.sizes), op.window.sizes[-1] * channels
    is_paired = groups == 1 or channels > 1
    peaks = weight_peaks(weights.reshape(-1, neighbours, filters), is_paired)
    scales = weight_scales(peaks, bias_of(op)[1], (equalisation or input).grid.scale)
    exact = weights / scales
    if covariance is None or not covariance.count:
        steps = round_windows(exact.reshape(taps, -1))
    else:
        channel_scales = np.ones(groups * channels) if equalisation is None else equalisation.scales
        input_scales = np.tile(channel_scales.reshape(groups, channels), taps).astype(np.float64)
        partners = _partners(taps * channels, neighbours) if is_paired else None
        by_group = np.ascontiguousarray(exact.reshape(taps * channels, groups, -1).swapaxes(0, 1))
        steps = round_with_feedback(by_group, covariance, input_scales, partners).swapaxes(0, 1)
    steps = steps.reshape(weights.shape)
    return RoundedWeights(steps, scales, _mean_response(op, steps * scales - weights, mean))


def word_weights(op: ContractionOp, input: Observation, input_scale: float, reach: int = WORD_REACH) -> RoundedWeights:
    """A layer's weights in int16, for an input that is equalised if it can be."""
    weights, mean = _for_input(op, input, input.equalisation)
    scales = word_scales(weights.reshape(-1, weights.shape[-1]), bias_of(op)[1], input_scale, reach)
    steps = np.rint(weights / scales).astype(np.int16)
    return RoundedWeights(steps, scales, _mean_response(op, steps * scales - weights, mean))


def _for_input(op: ContractionOp, input: Observation, equalisation: Equalisation | None) -> tuple[Array, Array]:
    """The weights, and the means of the input that they multiply."""
    weights = finite_weights(op, op.inputs[1])
    if equalisation is None:
        return weights, input.mean
    return weights * by_weight(op, equalisation.scales), input.mean / equalisation.scales


def _partners(inputs: int, run: int) -> Array:
    """For each input, its neighbour in a pair, or -1. Pairs do not cross from one run of inputs to the next."""
    numbers = np.arange(inputs)
    within = numbers % run
    return np.where(within ^ 1 < run, numbers - within + (within ^ 1), -1)


def _mean_response(op: ContractionOp, weights: Array, mean: Array) -> Array:
    """The mean of each output channel, for these weights and an input with these means."""
    if not isinstance(op, ConvOp):
        return (mean @ weights).reshape(-1, weights.shape[-1]).mean(0)
    window, groups = op.window, op.groups.data
    inside = pad(np.ones(bounds_of(op.inputs[0])[1:-1]), window.before, window.after, 0)
    shares = np.array([inside[seen].mean() for _, seen in window.taps(bounds_of(op.result)[1:-1])], np.float32)
    summed = (shares @ weights.reshape(len(shares), -1)).reshape(weights.shape[-2], groups, -1)
    return np.einsum("gc,cgk->gk", mean.reshape(groups, -1), summed).reshape(-1)
