"""The arithmetic of choosing scales. No IR."""

from dataclasses import dataclass

import numpy as np

from ...algebra.space import DType
from ...dialects.common.tensors import Array

BYTE_STEPS = 255
"""The greatest distance between two bytes."""

WEIGHT_STEPS = 127
"""The greatest size of a quantized weight. Weights are symmetric, so -128 is not used."""

HALF_OF_INT32 = 2**30
"""The bound on sums, and on their biases, so that adding the two cannot wrap."""

WORD_REACH = 2**11
"""The greatest size of a 16-bit layer's input. The bits that it leaves free are the weights' and the sums'."""

WIDEST_REACH = 2**13
"""The same beside a vector unit, if the sums allow it. With more, a bias of `BIAS_STEPS` in bytes might not fit."""

WORD_HEADROOM = 1.25
"""A 16-bit layer's range, over the range that was seen."""

BIAS_STEPS = 2.0**24
"""A bias may be this many steps of the sums, which float32 holds exactly and which leaves the sums room in int32."""

SMALLEST_SCALE = 2.0**-60
"""The product of two such scales is still a normal float32."""


@dataclass(frozen=True)
class Grid:
    """The real values that an integer type stands for: (q - zero) * scale."""

    scale: float
    zero: int
    dtype: DType

    @staticmethod
    def covering(low: float, high: float) -> "Grid":
        """Unsigned bytes for a range, widened to hold 0 exactly, as padding needs."""
        low, high = min(low, 0.0), max(high, 0.0)
        if high == low:
            return Grid(1.0, 0, np.dtype(np.uint8))
        scale = float(np.float32(max((high - low) / BYTE_STEPS, SMALLEST_SCALE)))
        return Grid(scale, round(-low / scale), np.dtype(np.uint8))

    @staticmethod
    def of_words(low: float, high: float, reach: int = WORD_REACH) -> "Grid":
        """The words from -reach up to reach for a range, with some room beyond it."""
        low, high = min(low, 0.0) * WORD_HEADROOM, max(high, 0.0) * WORD_HEADROOM
        scale = float(np.float32(max((high - low) / (2 * reach), SMALLEST_SCALE)))
        return Grid(scale, round(-low / scale) - reach, np.dtype(np.int16))

    def reached(self, reach: int) -> tuple[float, float]:
        """The real values of -reach and of reach."""
        return (-reach - self.zero) * self.scale, (reach - self.zero) * self.scale

    def centred(self) -> "Grid":
        """Bytes for the same range whose zero point is 0. They are signed, unless the range is not."""
        if self.zero == 0:
            return self
        peak = float(np.abs(self.table()).max())
        return Grid(float(np.float32(peak / WEIGHT_STEPS)), 0, np.dtype(np.int8))

    def rounded(self, x: Array) -> Array:
        """The real values that float32 values become. It is quicker than `quantize`, and may differ beside a tie."""
        limits = np.iinfo(self.dtype)
        steps = np.asarray(x * np.float32(1 / self.scale))
        np.rint(steps, out=steps)
        np.clip(steps, limits.min - self.zero, limits.max - self.zero, out=steps)
        return np.multiply(steps, np.float32(self.scale), out=steps)

    def quantize(self, x: Array | float) -> Array:
        limits = np.iinfo(self.dtype)
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(x, np.float32) / np.float32(self.scale)) + self.zero
        return np.asarray(np.fmin(np.fmax(steps, limits.min), limits.max), self.dtype)

    def table(self) -> Array:
        """The real value of each byte, in the order of `graph.lookup`."""
        steps = np.arange(BYTE_STEPS + 1, dtype=np.uint8).view(self.dtype).astype(np.float32) - self.zero
        return steps * np.float32(self.scale)


def row_peaks(x: Array) -> Array:
    """The greatest magnitude in each run along the last axis, but never 0."""
    return np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(SMALLEST_SCALE))


def weight_peaks(rows: Array, paired: bool) -> Array:
    """The magnitude that must fit in `WEIGHT_STEPS`, for each channel of weights shaped [rows, reduction, channels].

    Some processors add neighbouring products in 16 bits. With `paired`, the sum of two neighbouring weights fits as
    well, so that this cannot saturate.
    """
    peaks = np.abs(rows).max((0, 1), initial=0)
    if paired:
        sums = rows[:, :-1:2] + rows[:, 1::2]
        peaks = np.maximum(peaks, np.abs(sums).max((0, 1), initial=0))
    return peaks


def weight_scales(peaks: Array, bias: Array, input_scale: float) -> Array:
    """The scale of each channel's weights.

    A channel whose weights are nothing beside its bias takes its scale from the bias, which would otherwise overflow.
    """
    scales = np.maximum(peaks / WEIGHT_STEPS, np.abs(bias) / (input_scale * BIAS_STEPS))
    return np.where(scales > 0, np.maximum(scales, SMALLEST_SCALE), 1).astype(np.float32)


def round_rows(weights: Array) -> tuple[Array, Array]:
    """Symmetric int8, and a scale for each run along the last axis."""
    scales = weight_scales(np.abs(weights).max(-1, keepdims=True), bias=np.zeros(()), input_scale=1)
    return np.rint(weights / scales).astype(np.int8), scales


def word_scales(weights: Array, bias: Array, input_scale: float, reach: int) -> Array:
    """The scale of each column of int16 weights: the finest at which no input can take a sum past its bound."""
    sizes = np.abs(weights)
    total_steps = HALF_OF_INT32 // reach - len(weights)  # rounding adds less than a step to each weight
    scales = np.maximum(sizes.sum(0, np.float64) / total_steps, sizes.max(0) / np.iinfo(np.int16).max)
    scales = np.maximum(scales, np.abs(bias) / (input_scale * HALF_OF_INT32 / 2))
    return np.where(scales > 0, np.maximum(scales, SMALLEST_SCALE), 1).astype(np.float32)


def round_windows(steps: Array) -> Array:
    """Weights [taps, ...] as int8, each rounded up or down so that the errors of a window nearly cancel.

    Neighbouring pixels are alike, so most of a window's noise comes from the sum of its errors.
    """
    nearest = np.rint(steps)
    if len(steps) == 1:
        return nearest.astype(np.int8)
    errors = steps - nearest
    owed = np.rint(errors.sum(0))
    # The weights that were nearest to rounding the other way do so.
    ranks = (-errors * np.sign(owed)).argsort(0, stable=True).argsort(0)
    corrections = np.where(ranks < np.abs(owed), np.sign(owed), 0)
    return (nearest + corrections).astype(np.int8)
