"""Measuring the tensors of a float model on sample inputs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from math import prod
from random import Random

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...algebra.sizes import Dim
from ...dialects.common.interfaces import free_values
from ...dialects.common.locations import node_names
from ...dialects.common.module import conditions_of, dims_of, input_names, main_function, make_module, set_dims
from ...dialects.common.tensors import Array, bounds_of, dtype_of, shape_of, sizes_of
from ...dialects.graph import ContractionOp, ConvOp, ElementwiseOp, MatmulOp
from ...dialects.graph.movement import pad
from ...dialects.graph.sizes import SetSizeOp, dims_used
from ...errors import BuildError, InputError
from ...passes.int8.equalisation import ChannelRanges, ReadingWeights, channel_gains, equalise, gains_by_rows
from ...passes.int8.layer_weights import Observation, finite_weights
from ...passes.int8.quantize_grid import Grid
from ...passes.int8.quantize_plan import (
    CLAMPS,
    RoundingPlan,
    groups_of,
    has_plain_weights,
    layers,
)
from ...passes.int8.weight_rounding import Covariance
from ...passes.int8.words import Span
from ...runtime.manifest import TensorSpec
from ...runtime.model import Model
from ..progress import Countdown, Progress, silent
from .costs import interpreted_seconds
from .gradients import Arrays, backward, forward
from .histogram import METHODS, Histogram, RowPeaks
from .outputs import Outputs
from .samples import Sample, Samples
from .spans import SpanRecorder

Build = Callable[[ModuleOp], Model]
"""Compiles a module for this machine."""

MOST_INTERPRETED = 32
"""Up to this many samples are interpreted sooner than the model is compiled."""
_QUICK_SECONDS = 0.02
"""A model that is interpreted in less is never compiled."""
DRAWN = 16
"""The samples that are kept, to measure the error on."""
_WINDOWS_OF_SAMPLE = 512
"""How many of a sample's windows, at most, go into a layer's covariance."""
_ENOUGH_WINDOWS = 1 << 14
_LEAST_FILTERS_FOR_ROWS = 128
_TOLERATED_PADDING = 4
"""How many times larger than the real positions padding may be, in any tensor, and still count."""


def body(module: ModuleOp) -> Block:
    """The block of the model's main function."""
    return main_function(module).body.block


def input_tensors(module: ModuleOp) -> list[TensorSpec]:
    named = zip(input_names(module), body(module).args, strict=True)
    return [TensorSpec.of(name, sizes_of(value), dtype_of(value).name) for name, value in named]


def probe(module: ModuleOp, values: Sequence[SSAValue], given: Sequence[SSAValue] = ()) -> ModuleOp:
    """A copy of a model that returns `values`. What reads one of `given` reads a further input instead."""
    source = body(module)
    block = Block(arg_types=[value.type for value in (*source.args, *given)])
    stand_ins = dict(zip(given, block.args[len(source.args) :], strict=True))
    copies: dict[SSAValue, SSAValue] = dict(zip(source.args, block.args, strict=False))
    to_read = dict(copies)  # as `copies`, but with the stand-ins
    for op in _needed_ops(source, values):
        to_read.update((value, stand_ins[value]) for value in op.operands if value in stand_ins)
        copy = op.clone(to_read)
        block.add_op(copy)
        copies.update(zip(op.results, copy.results, strict=True))
    inputs = [*input_names(module), *(f"given{number}" for number in range(len(given)))]
    outputs = [f"probe{number}" for number in range(len(values))]
    copy = make_module(block, [copies[value] for value in values], inputs, outputs)
    set_dims(copy, dims_of(module), conditions_of(module))
    return copy


def _needed_ops(block: Block, values: Sequence[SSAValue]) -> list[Operation]:
    """The ops of a block that the values depend on, in order."""
    needed, dims = set(values), set[Dim]()
    ops: list[Operation] = []
    for op in reversed(block.ops):
        if needed.intersection(op.results) or (isinstance(op, SetSizeOp) and op.defined in dims):
            ops.append(op)
            needed.update(free_values([op]))
            dims.update(dims_used(op))
    return ops[::-1]


@dataclass(frozen=True)
class Trial:
    """A sample, and the float model's watched tensors for it. Padded positions that do not count hold NaN."""

    sample: Sample
    exact: Arrays


@dataclass(frozen=True)
class Calibration:
    """What the samples showed of a float model."""

    module: ModuleOp
    outputs: Outputs
    seen: dict[SSAValue, Observation]
    """Each tensor that may be rounded."""
    covariances: dict[Operation, Covariance]
    not_finite: set[SSAValue]
    """The tensors that held NaN or infinity, which no output showed."""
    trials: list[Trial]
    """A few of the samples, drawn evenly, in no order."""
    spans: dict[SSAValue, Span] | None = None
    """Each tensor that may be rounded to words, if the target has a vector unit."""


def calibrate(
    module: ModuleOp,
    samples: Samples,
    method: str = "mse",
    kept: Collection[Operation] = (),
    build: Build | None = None,
    progress: Progress = silent,
    may_scale_rows: bool = False,
    has_vector_unit: bool = False,
) -> Calibration:
    """Runs the model on every sample. The ops of `kept` will stay in float.

    `may_scale_rows` allows scales that are found at run time, which take float arithmetic on both sides of a layer.
    """
    if method not in METHODS:
        raise InputError(f"there is no calibration method {method!r}. Choose from {', '.join(METHODS)}")
    countdown = Countdown(progress, "calibrate", None)
    spans = SpanRecorder(body(module)) if has_vector_unit else None
    recorder = _Recorder(module, kept, may_scale_rows, spans)
    stream = iter(samples)
    first = list(islice(stream, MOST_INTERPRETED + 1))
    if build is not None and len(first) > MOST_INTERPRETED and interpreted_seconds(body(module)) > _QUICK_SECONDS:
        recorder.compile(build)
    trials: list[Trial] = []
    generator = np.random.default_rng(0)
    for number, (where, sample) in enumerate(chain(first, stream)):
        trial = Trial(sample, recorder.add(where, sample))
        if number < DRAWN:  # reservoir sampling
            trials.append(trial)
        elif (place := int(generator.integers(number + 1))) < DRAWN:
            trials[place] = trial
        countdown.total = samples.expected_batches
        countdown.advance()
    Random(0).shuffle(trials)
    seen = {value: recorder.observation(value, method) for value in recorder.histograms}
    return Calibration(
        module, recorder.outputs, seen, recorder.covariances, recorder.not_finite, trials, spans and spans.spans()
    )


class _Recorder:
    """Gathers what is needed of each tensor and layer, in memory that does not grow with the number of samples."""

    def __init__(self, module: ModuleOp, kept: Collection[Operation], may_scale_rows: bool, spans: SpanRecorder | None):
        self.module, block, self._spans = module, body(module), spans
        self.outputs = Outputs(block, with_logits=spans is not None)
        in_bytes = RoundingPlan(block, layers(block))
        rounded = in_bytes.rounded | RoundingPlan(block, layers(block), set(kept)).rounded
        every_value: list[SSAValue] = [*block.args, *(result for op in block.ops for result in op.results)]
        self.histograms = {value: Histogram(prod(bounds_of(value)[-1:])) for value in every_value if value in rounded}
        self._readers: dict[SSAValue, list[ContractionOp]] = {value: [] for value in self.histograms}
        """The layers with constant weights that read each tensor."""
        self.covariances: dict[Operation, Covariance] = {}
        for op in layers(block):
            if has_plain_weights(op) and op not in kept:
                *taps, channels, _ = shape_of(op.inputs[1])
                self._readers[op.inputs[0]].append(op)
                self.covariances[op] = Covariance(prod(taps), groups_of(op), channels)
        repaying = [value for value, readers in self._readers.items() if _repays_row_scales(value, readers, in_bytes)]
        self._rows = {value: RowPeaks() for value in repaying if may_scale_rows}
        self.not_finite: set[SSAValue] = set()
        self._wanted = dict.fromkeys([*self.histograms, *self.outputs.watched, *self.outputs.attention])
        self._wanted |= dict.fromkeys(spans.values if spans else ())
        self._model: Model | None = None
        self._was_padded = False
        self._generator = np.random.default_rng(0)

    def compile(self, build: Build) -> None:
        with suppress(BuildError):  # one who builds for another machine may have no compiler for this one
            self._model = build(probe(self.module, list(self._wanted)))

    def add(self, where: str, sample: Sample) -> Arrays:
        """Count one sample, and give its watched tensors."""
        arrays = forward(self.module, sample) if self._was_padded else self._run(sample)
        exact = {value: np.array(arrays[value]) for value in self.outputs.watched}
        has_nan = any(np.isnan(array).any() for array in exact.values())
        padding = self.outputs.padding(arrays)
        live = self._leave_out_padding(sample, arrays, exact, padding) if padding else {}
        self._was_padded = bool(padding)
        for value in self.histograms:
            array = arrays[value]
            if not np.isfinite(array).all():
                if has_nan:
                    raise InputError(
                        f"on {where}, the float model gives NaN or infinity at {_source_of(value)}. "
                        "Check how the data is scaled, or remove that sample"
                    )
                self.not_finite.add(value)
                array = np.nan_to_num(array, posinf=0, neginf=0)
            self._count(value, array, live.get(value))
        if self._spans:
            self._spans.add(arrays)
        return exact

    def _run(self, sample: Sample) -> Arrays:
        if self._model is None:
            return forward(self.module, sample, self._wanted)
        results = self._model.run(dict(zip(input_names(self.module), sample, strict=True)))
        return dict(zip(self._wanted, results, strict=True))

    def _leave_out_padding(self, sample: Sample, arrays: Arrays, exact: Arrays, padding: Arrays) -> Arrays:
        """Puts NaN in the padded positions of `exact`, and gives the elements of each tensor that are to set ranges.

        Padding that the model returns is kept accurate too if that costs little, which it does not when it is far
        larger than the real positions. It then counts for no more than they do.
        """
        real = {value: _without(exact[value], is_padded) for value, is_padded in padding.items()}
        every_array = arrays if self._was_padded else forward(self.module, sample)
        live = self._live(dict(every_array), real)
        is_returned = any(is_padded.any() for is_padded in padding.values())
        if is_returned and not any(_would_widen(arrays[value], is_live) for value, is_live in live.items()):
            exact.update({value: _without(exact[value], _surplus(is_padded)) for value, is_padded in padding.items()})
            return self._live(dict(every_array), {value: exact[value] for value in padding})
        exact.update(real)
        return live

    def _live(self, arrays: Arrays, exact: Arrays) -> Arrays:
        """For each tensor, the elements on which the positions that are not padding depend."""
        seeds = {
            value: np.where(np.isnan(array), 0, self._generator.standard_normal(array.shape, np.float32))
            for value, array in exact.items()
        }
        live: Arrays = {}
        for op, _, gradients in backward(body(self.module), arrays, seeds):
            for index, gradient in gradients.items():
                if (value := op.operands[index]) in self.histograms and gradient.ndim:
                    # A masked score has no gradient, yet must keep its value. So whole rows live, but for keys.
                    is_right_factor = isinstance(op, MatmulOp) and index == 1
                    is_live = gradient != 0 if is_right_factor else gradient.any(-1, keepdims=True)
                    live[value] = np.logical_or(live.get(value, False), is_live)
        return live

    def _count(self, value: SSAValue, array: Array, live: Array | None) -> None:
        rows = array.reshape(-1, prod(array.shape[-1:]))
        if live is not None:
            live = np.broadcast_to(live, array.shape).reshape(rows.shape)
            rows = np.where(live, rows, 0)[live.any(1)]
        if not rows.size:
            return
        self.histograms[value].add(rows)
        if value in self._rows:
            self._rows[value].add(rows)
        for op in self._readers[value]:
            if self.covariances[op].count < _ENOUGH_WINDOWS:
                windows = self._windows(op, array) if isinstance(op, ConvOp) else rows[None, self._picked(len(rows))]
                self.covariances[op].add(windows)

    def _picked(self, count: int) -> Array:
        return self._generator.choice(count, min(count, _WINDOWS_OF_SAMPLE), replace=False)

    def _windows(self, op: ConvOp, x: Array) -> Array:
        """What a convolution sees at some of its positions, shaped [groups, positions, taps * channels]."""
        window, groups = op.window, op.groups.data
        padded = pad(x, (0, *window.before, 0), (0, *window.after, 0), 0)
        positions = (len(x), *window.positions(x.shape[1:-1]))
        places = np.unravel_index(self._picked(prod(positions)), positions)
        taps = np.stack([padded[:, *seen][places] for _, seen in window.taps(positions[1:])], axis=1)
        return taps.reshape(*taps.shape[:2], groups, -1).transpose(2, 0, 1, 3).reshape(groups, len(taps), -1)

    def observation(self, value: SSAValue, method: str) -> Observation:
        histogram = self.histograms[value]
        if not histogram.size:
            return Observation(Grid.covering(0, 0), np.zeros(bounds_of(value)[-1:], np.float32), (0, 0))
        grid, mean = Grid.covering(*METHODS[method](histogram)), histogram.mean.astype(np.float32)
        readers = [
            ReadingWeights(_by_tap(op), _gains(op), groups_of(op) > 1, self.covariances[op].variances())
            for op in self._readers[value]
        ]
        ranges = ChannelRanges(histogram.lows, histogram.highs, histogram.typical_peaks, histogram.rows)
        is_clamped = isinstance(value.owner, ElementwiseOp) and value.owner.FUNCTION in CLAMPS
        rows, row_grid = self._rows.get(value), None
        with np.errstate(all="ignore"):
            equalisation = equalise(ranges, grid, readers, is_clamped)
            if rows is not None and gains_by_rows(rows.typical_step, grid, readers, equalisation):
                row_grid = rows.grid
        return Observation(grid, mean, (histogram.low, histogram.high), equalisation, row_grid)


def _repays_row_scales(value: SSAValue, readers: Sequence[ContractionOp], in_bytes: RoundingPlan) -> bool:
    """Whether a tensor can be had in float for nothing, and its readers' work dwarfs the search for its rows' peaks."""
    maker = value.owner
    if not isinstance(maker, Operation) or (maker in in_bytes.integer and maker not in in_bytes.tables):
        return False
    filters = sum(bounds_of(op.result)[-1] for op in readers if isinstance(op, MatmulOp))
    return filters >= _LEAST_FILTERS_FOR_ROWS


def _by_tap(op: Operation) -> Array:
    assert isinstance(op, ContractionOp)
    weights = finite_weights(op, op.inputs[1])
    return weights.reshape(-1, *weights.shape[-2:])


def _gains(op: Operation) -> Array:
    """How much a layer amplifies each channel's noise.

    A grouped layer hands uneven channels on, so the next ungrouped one, past any elementwise ops, says which matter.
    """
    if groups_of(op) == 1:
        return channel_gains(_by_tap(op), 1)
    values, next_layers = [op.results[0]], list[Operation]()
    for value in values:  # which grows meanwhile
        for user in (use.operation for use in value.uses):
            if has_plain_weights(user) and groups_of(user) == 1:
                next_layers.append(user)
            elif isinstance(user, ElementwiseOp) and user.result.type == value.type and user.result not in values:
                values.append(user.result)
        if next_layers:
            break
    first = min(next_layers, key=node_names, default=None)
    return channel_gains(_by_tap(op), groups_of(op), 1 if first is None else _gains(first))


def _without(array: Array, positions: Array) -> Array:
    """A copy with NaN at some places of its leading axes."""
    copy = array.copy()
    copy[positions] = np.nan
    return copy


def _surplus(is_padded: Array) -> Array:
    """The padded positions but for as many as there are real ones, evenly spread."""
    padded, surplus = np.flatnonzero(is_padded), is_padded.copy()
    surplus.flat[padded[:: max(len(padded) // max(is_padded.size - len(padded), 1), 1)]] = False
    return surplus


def _would_widen(array: Array, is_live: Array) -> bool:
    """Whether the elements that are not live are far larger than those that are."""
    sizes = np.abs(array)
    return not sizes.max() <= _TOLERATED_PADDING * sizes.max(where=is_live, initial=0)


def _source_of(value: SSAValue) -> str:
    if isinstance(value.owner, Operation):
        return ", ".join(node_names(value.owner))
    return "an input"
