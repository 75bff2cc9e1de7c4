"""How much each rounding harms the outputs, from one pass backwards for each sample.

An error e in a tensor changes the outputs by J e. With a random vector r of signs at the outputs, the gradient
g = r J has a product with e whose mean square is that change's energy. So one gradient prices every rounding at once.
Harm is a ratio of noise to signal, summed over the watched tensors, and the harms of separate roundings add up.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.ir import Operation

from ...dialects.common.tensors import Array
from ...dialects.graph import ContractionOp, GatherOp, constant_value
from ...passes.int8.equalisation import Equalisation
from ...passes.int8.layer_weights import by_weight, finite_weights
from ...passes.int8.quantize import equalisations
from ...passes.int8.quantize_grid import round_rows, row_peaks
from ...passes.int8.quantize_plan import Choice, Precision, RoundingPlan, embeddings, is_constant, layers
from ..progress import Countdown
from .calibration import Trial
from .gradients import Arrays, backward, forward, sizes_in_run
from .rounding import Rounder

_SUMS = 64
"""The product with the gradient is taken in at least this many parts, whose squares add up to a steadier estimate."""
_RUINOUS = 1e6
"""The harm of rounding NaN or infinity, which no gradient shows."""
LEFT_IN_WORDS = 1 / 30
"""Roughly the share of a layer's harm that is left in 16 bits."""
_LEFT_IN_WIDE_WORDS = 1 / 300
"""The same beside a vector unit, where activations have 14 bits and not 12."""


def _energy(gradient: Array, error: Array) -> float:
    """The square of their product. Errors that agree over a channel's positions, as in a flat image, add in full."""
    with np.errstate(all="ignore"):
        terms = np.asarray(gradient * error).reshape(-1, prod(gradient.shape[-1:]))
        if not np.isfinite(terms).all():  # where the model masks NaN, the gradient is 0
            terms = np.nan_to_num(terms)
        bands = np.array_split(terms, -(-_SUMS // terms.shape[1]))
        sums = np.array([np.ones(len(band), np.float32) @ band for band in bands], np.float64)
    return float(np.nan_to_num(np.square(sums).sum(), nan=_RUINOUS, posinf=_RUINOUS))


@dataclass
class _Rounding:
    """The harm that an op does by reading a tensor rounded, with that of its weights if the tensor is their input."""

    plain: float = 0
    equalised: float = 0
    """The same, if the tensor is equalised or scaled by rows, where that was found to help."""
    of_weights: float = 0
    """The part of `plain` that the weights do."""


class Harm:
    """The harm of rounding each operand of each op."""

    def __init__(self, rounder: Rounder, trials: Sequence[Trial], kept: Choice):
        """The layers of `kept` will not be in 8 bits, so their weights are not measured."""
        self._rounder, self._calibration, self._block = rounder, rounder.calibration, rounder.block
        self._roundings: dict[tuple[Operation, int], _Rounding] = defaultdict(_Rounding)
        self._of_tables: dict[Operation, float] = {op: 0 for op in embeddings(self._block) if op not in kept}
        self._layers = {op for op in layers(self._block) if op not in kept}
        self._left_in_words = LEFT_IN_WORDS if self._calibration.spans is None else _LEFT_IN_WIDE_WORDS
        rounder.all_weights(kept)
        self._scaled = equalisations(RoundingPlan.of(self._block, kept), self._calibration.seen)
        self._measure(trials, Countdown(rounder.progress, "measure each rounding's harm", len(trials)))

    def _measure(self, trials: Sequence[Trial], countdown: Countdown) -> None:
        signals = {value: self._calibration.outputs.no_noise(value) for value in trials[0].exact}
        for trial in trials:
            for value, exact in trial.exact.items():
                signals[value].add(exact, exact)
        generator = np.random.default_rng(0)
        for trial in trials:
            arrays = forward(self._calibration.module, trial.sample)
            sizes = sizes_in_run(self._block, arrays)
            seeds = {value: signals[value].probe(exact, generator) for value, exact in trial.exact.items()}
            for op, of_result, of_operands in backward(self._block, arrays, seeds):
                with np.errstate(all="ignore"):
                    for index, gradient in of_operands.items():
                        self._add_operand(op, index, arrays[op.operands[index]], gradient)
                    if isinstance(op, ContractionOp) and op in self._layers:
                        self._add_weights(op, op.fixed_at(sizes), arrays, of_result)
                    elif isinstance(op, GatherOp) and op in self._of_tables:
                        rows = op.fixed_at(sizes).evaluate(arrays[op.data], arrays[op.indices])
                        self._of_tables[op] += _energy(of_result, np.multiply(*round_rows(rows)) - rows)
            countdown.advance()

    def _add_operand(self, op: Operation, index: int, x: Array, gradient: Array) -> None:
        if (seen := self._calibration.seen.get(op.operands[index])) is None:
            return
        plain = equalised = _RUINOUS
        if op.operands[index] not in self._calibration.not_finite:
            plain = equalised = _energy(gradient, seen.grid.rounded(x) - x)
            if seen.row_grid is not None:
                peaks = row_peaks(x)
                equalised = _energy(gradient, seen.row_grid.rounded(x / peaks) * peaks - x)
            elif seen.equalisation is not None:
                scales = seen.equalisation.scales
                equalised = _energy(gradient, seen.equalisation.grid.rounded(x / scales) * scales - x)
        self._add(op, index, plain, equalised)

    def _add(self, op: Operation, index: int, plain: float, equalised: float) -> None:
        self._roundings[op, index].plain += plain
        self._roundings[op, index].equalised += equalised

    def _add_weights(self, op: ContractionOp, fixed: ContractionOp, arrays: Arrays, gradient: Array) -> None:
        """Adds the harm of a layer's constant operand, if it has one, to that of its other operand.

        `fixed` is the layer at this run's sizes.
        """
        first, second = (arrays[value] for value in op.inputs)
        if is_constant(op.inputs[0]):
            error = np.multiply(*round_rows(finite_weights(op, op.inputs[0]))) - first
            harm = _energy(gradient, fixed.evaluate(error, second))
            self._add(op, 1, harm, harm)
        elif is_constant(op.inputs[1]):
            seen = self._calibration.seen[op.inputs[0]]
            equalisation = seen.equalisation if seen.row_grid is None else None
            plain = equalised = _energy(gradient, self._error_of_weights(op, fixed, first, equalisation))
            if equalisation is not None and op.inputs[0] not in self._scaled:
                plain = _energy(gradient, self._error_of_weights(op, fixed, first, None))
            self._add(op, 0, plain, equalised)
            self._roundings[op, 0].of_weights += plain

    def _error_of_weights(
        self, op: ContractionOp, fixed: ContractionOp, x: Array, equalisation: Equalisation | None
    ) -> Array:
        """What rounding a layer's weights adds to its result."""
        rounded = self._rounder.weights(op, equalisation is not None)
        errors = rounded.steps * rounded.scales
        if equalisation is not None:
            errors /= by_weight(op, equalisation.scales)
        errors -= constant_value(op.inputs[1])
        return fixed.evaluate(x, errors) - rounded.drift.astype(np.float32)

    def in_bytes(self, layer: Operation, plan: RoundingPlan) -> float:
        """All the harm that a layer does in 8 bits, with that of the scales that others keep from its input."""
        rounding = self._roundings[layer, 0]
        return rounding.plain if plan.obstacles(layer.operands[0]) else rounding.equalised

    def left_in(self, layer: Operation, precision: Precision) -> float:
        """The harm that a layer does in one of the 16-bit precisions."""
        rounding = self._roundings[layer, 0]
        of_weights = rounding.of_weights if precision is Precision.INT16X8 else 0
        return of_weights + rounding.equalised * self._left_in_words

    def shares(self, choice: Choice, plan: RoundingPlan, equalising: bool = True) -> dict[Operation, float]:
        """The harm of a choice, shared out among the ops that would each end their share by being float."""
        shares = defaultdict(float, {op: harm for op, harm in self._of_tables.items() if op not in choice})
        shares.update({op: 0 for op in self._layers if choice.get(op) is not Precision.FLOAT})
        table_ends = {inner: end for end, (_, ops) in plan.tables.items() for inner in ops if end in plan.integer}
        for (op, index), rounding in self._roundings.items():
            value, least = op.operands[index], rounding.equalised if equalising else rounding.plain
            if choice.get(op) is Precision.INT16:
                shares[op] += least * self._left_in_words
            elif choice.get(op) is Precision.INT16X8:
                shares[op] += self.left_in(op, Precision.INT16X8)
            elif plan.reads_rounded(op, value):
                obstacles = plan.obstacles(value) if least != rounding.plain else []
                shares[table_ends.get(op, op)] += min(least, rounding.plain) if obstacles else least
                for obstacle in obstacles:
                    shares[table_ends.get(obstacle, obstacle)] += max(rounding.plain - least, 0) / len(obstacles)
        position = {op: number for number, op in enumerate(self._block.ops)}
        return dict(sorted(shares.items(), key=lambda item: position[item[0]]))
