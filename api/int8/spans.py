"""The extremes of the tensors that may be rounded to 16 bits, for which no histogram is needed."""

import numpy as np
from xdsl.ir import Block, SSAValue

from ...dialects.common.tensors import Array, dtype_of, is_bounded, is_open, room_of
from ...dialects.graph import ContractionOp, Primitive
from ...dialects.graph.integer import FLOAT32
from ...passes.int8.layer_weights import bias_of
from ...passes.int8.quantize_plan import Role, role_of
from ...passes.int8.words import Span, is_returned
from .gradients import Arrays

_EVEN_CHANNELS = 1 / 32
"""A channel whose peak is this share of its tensor's still has 7 bits of a word."""


def _is_never_rounded(value: SSAValue) -> bool:
    """Whether the one op that reads a tensor always joins whatever computes it."""
    user = value.get_user_of_unique_use()
    if isinstance(value.owner, ContractionOp) and user is not None and bias_of(value.owner)[0] is user:
        return True
    return isinstance(user, Primitive) and role_of(user) in (Role.UNIFORM, Role.CLAMP)


class SpanRecorder:
    def __init__(self, block: Block):
        tensors = [*block.args, *(op.result for op in block.ops if isinstance(op, Primitive))]
        floats = [value for value in tensors if is_bounded(value) and dtype_of(value) == FLOAT32 and room_of(value)]
        self.values = [value for value in floats if not is_open(value) and not _is_never_rounded(value)]
        self._ends = dict.fromkeys(self.values, (np.inf, -np.inf))
        self._channel_peaks: dict[SSAValue, Array] = {x: np.zeros(()) for x in self.values if is_returned(x)}

    def add(self, arrays: Arrays) -> None:
        for value, (low, high) in self._ends.items():
            self._ends[value] = (
                float(np.minimum(low, arrays[value].min())),
                float(np.maximum(high, arrays[value].max())),
            )
        for value, peaks in self._channel_peaks.items():
            sizes = np.abs(np.atleast_1d(arrays[value]))
            self._channel_peaks[value] = np.maximum(peaks, sizes.reshape(-1, sizes.shape[-1]).max(0))

    def spans(self) -> dict[SSAValue, Span]:
        even = {value for value, peaks in self._channel_peaks.items() if peaks.min() > _EVEN_CHANNELS * peaks.max()}
        return {value: Span(low, high, value in even) for value, (low, high) in self._ends.items()}
