"""The tensors by which a quantized model is judged, and the noise in them."""

from collections.abc import Collection, Sequence

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...algebra.sizes import Size, greatest
from ...dialects.common.interfaces import free_values
from ...dialects.common.tensors import Array, dtype_of, is_bounded, rank_of, room_of, sizes_of
from ...dialects.graph import ArgsortOp, HostOp, OrderedOp, Primitive, SoftmaxOp, SuppressOp
from ...dialects.graph.sizes import is_sized_by_data
from ...passes.int8.quantize_plan import embeddings, layers
from .gradients import Arrays, is_differentiable

PERFECT = 200.0
"""Ratios are cut off at this many dB, either way, so that they are finite."""

_MOST_CHANNELS = 32
_LEAST_POSITIONS = 8
"""An output is small if its shortest axis has at most `_MOST_CHANNELS`, each with at least this many positions."""
_CHANNEL_SHARE = 0.125
"""How much one channel's ratio of noise to signal counts beside its output's: it may be 9 dB worse."""
_LOGIT_LEVEL = 2.5
"""A softmax answers to absolute errors. With those 25 dB below this, even two equal probabilities have 20 dB."""
_ATTENTION_RANK = 3
"""The least rank of attention weights: a batch, queries and keys."""


class Noise:
    """The energy of a tensor and of its error, in each channel."""

    def __init__(self, axis: int | None = -1, level: float | None = None):
        """With no `axis`, the tensor is one channel. With a `level`, that counts as each element's signal."""
        self.axis, self._level = axis, level
        self.signal: Array = np.zeros(1)
        self.noise: Array = np.zeros(1)

    def add(self, exact: Array, rounded: Array) -> None:
        """Add one sample. Elements that are not finite even in the exact tensor are left out."""
        exact, rounded = self._by_channel(exact), self._by_channel(rounded)
        with np.errstate(all="ignore"):
            errors = rounded - exact
            if not np.isfinite(errors).all():
                is_counted = np.isfinite(exact)
                errors = np.where(is_counted, np.nan_to_num(errors, nan=np.inf), 0)
                exact = np.where(is_counted, exact, 0)
            if self._level is not None:
                exact = np.full_like(exact, self._level)
            self.signal = self.signal + np.einsum("pc,pc->c", exact, exact)
            self.noise = self.noise + np.einsum("pc,pc->c", errors, errors)

    def _by_channel(self, array: Array) -> Array:
        moved = array.reshape(-1, 1) if self.axis is None else np.moveaxis(np.atleast_1d(array), self.axis, -1)
        return moved.astype(np.float64).reshape(-1, moved.shape[-1])

    @property
    def sqnr(self) -> float:
        """The ratio of signal to noise over all channels, in dB."""
        return float(_decibels(self.signal.sum(), self.noise.sum()))

    @property
    def worst(self) -> tuple[int, float]:
        """The channel with the lowest ratio, and that ratio. One that is always 0 has no signal to lose."""
        ratios = np.where(self.signal > 0, _decibels(self.signal, self.noise), PERFECT)
        return int(ratios.argmin()), float(ratios.min())

    @property
    def grade(self) -> float:
        """The SQNR, or less if a channel is far worse than the whole."""
        return min(self.sqnr, self.worst[1] - 10 * float(np.log10(_CHANNEL_SHARE)))

    def probe(self, exact: Array, generator: np.random.Generator) -> Array:
        """A random gradient, whose product with an error has about the mean square that `grade` counts in dB."""
        energies = np.minimum(self.signal.sum(), np.where(self.signal > 0, self.signal / _CHANNEL_SHARE, np.inf))
        weights = np.divide(1, np.sqrt(energies), out=np.zeros_like(energies), where=energies > 0)
        along_axis = weights.reshape([-1 if axis == self.axis else 1 for axis in range(exact.ndim)])
        signs = generator.integers(0, 2, exact.shape, np.int8) * 2 - 1
        return np.where(np.isfinite(exact), signs * along_axis, 0).astype(np.float32)


def _decibels(signal: Array, noise: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(noise == 0, PERFECT, np.clip(10 * np.log10(signal / noise), -PERFECT, PERFECT))


def small_axis(sizes: Sequence[Size]) -> int | None:
    """The axis of a small output's channels, such as a box's coordinates and scores, each of which matters."""
    shape = list(map(greatest, sizes))
    axes = [axis for axis, size in enumerate(sizes) if isinstance(size, int) and size > 1]
    axis = min(reversed(axes), key=shape.__getitem__, default=None)
    if axis is None or shape[axis] > _MOST_CHANNELS or np.prod(shape) < _LEAST_POSITIONS * shape[axis]:
        return None
    return axis


def is_measurable(value: SSAValue) -> bool:
    """Whether its noise can be measured. That of a length from data cannot, as the noise may change the length."""
    return dtype_of(value).kind == "f" and is_bounded(value) and room_of(value) > 0 and not is_sized_by_data(value)


def _downstream(block: Block, starts: Collection[Operation]) -> set[SSAValue]:
    """The results of some ops, and all that depends on them."""
    found: set[SSAValue] = set()
    for op in block.ops:
        if op in starts or not found.isdisjoint(free_values([op])):
            found.update(op.results)
    return found


class Outputs:
    """A model's float outputs and, where gradients cannot lead back from those, what is decided on instead.

    That is what goes into a sort, a loop or a CPU stage, or only into a comparison, as logits do into an ArgMax.
    """

    def __init__(self, block: Block, with_logits: bool = False):
        """`with_logits` also watches what a final softmax reads. Its own noise is small while the samples are easy."""
        assert block.last_op is not None
        self.results = list(dict.fromkeys(filter(is_measurable, block.last_op.operands)))
        noisy = _downstream(block, {*layers(block), *embeddings(block)})
        self.watched = list(dict.fromkeys([*self.results, *filter(noisy.__contains__, _decided_on(block))]))
        finals = [value.owner for value in self.results if with_logits and isinstance(value.owner, SoftmaxOp)]
        self._logits = [op.input for op in finals if op.input in noisy and op.input not in self.watched]
        self.watched += self._logits
        choosing = [
            op
            for op in block.ops
            if isinstance(op, ArgsortOp | SuppressOp | HostOp) and not noisy.isdisjoint(op.operands)
        ]
        self.reordered = _downstream(block, set(choosing)).intersection(self.watched)
        """Those whose rows the least noise may put in another order, so that they cannot be compared."""
        softmaxes = [op for op in block.ops if isinstance(op, SoftmaxOp) and rank_of(op.result) >= _ATTENTION_RANK]
        self.attention: list[SSAValue] = [op.result for op in softmaxes if op.axis.data == rank_of(op.result) - 1]

    def no_noise(self, value: SSAValue) -> Noise:
        """Where to add up the noise of a watched tensor."""
        return Noise(small_axis(sizes_of(value)), _LOGIT_LEVEL if value in self._logits else None)

    def padding(self, arrays: Arrays) -> dict[SSAValue, Array]:
        """The padded positions, [batch, length], of each watched tensor that has some: no query attends to them."""
        ignored: dict[tuple[int, ...], Array] = {}
        for weights in (arrays[value] for value in self.attention):
            is_ignored = np.asarray(~weights.any(tuple(range(1, weights.ndim - 1))))
            ignored[is_ignored.shape] = ignored.get(is_ignored.shape, True) & is_ignored
        if not any(mask.any() for mask in ignored.values()):
            return {}
        masks = {value: ignored.get(arrays[value].shape[:2]) for value in self.watched}
        return {value: np.zeros((), bool) if mask is None else mask for value, mask in masks.items()}


def _decided_on(block: Block) -> list[SSAValue]:
    """The float tensors whose effect on the outputs no gradient shows."""
    assert block.last_op is not None
    found: list[SSAValue] = []
    has_gradient, is_tested = set(filter(is_measurable, block.last_op.operands)), set[SSAValue]()
    for op in reversed(block.ops):
        only_tested = [value for value in op.results if value in is_tested and value not in has_gradient]
        found += only_tested
        has_gradient.update(only_tested)
        floats = [value for value in free_values([op]) if is_measurable(value)]
        if is_differentiable(op) and op.results[0] in has_gradient:
            has_gradient.update(floats)
        elif isinstance(op, OrderedOp) or not isinstance(op, Primitive):
            found += floats
            has_gradient.update(floats)
        else:
            is_tested.update(floats)
    return found
