"""Quantizing a calibrated model, or a copy of it, with any choice of precisions."""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects.common.tensors import room_of
from ...dialects.graph import ContractionOp
from ...passes.int8.layer_weights import RoundedWeights, byte_weights
from ...passes.int8.quantize import RoundedTensor, equalisations, round_layers
from ...passes.int8.quantize_plan import Choice, Precision, RoundingPlan, is_constant, layers
from ..progress import Countdown, Progress
from .calibration import Calibration, body

Twins = Mapping[SSAValue, SSAValue]
"""The value in a copy for each value of the original."""


def copy_of(module: ModuleOp) -> tuple[ModuleOp, Twins]:
    twins: dict[SSAValue, SSAValue] = {}
    return module.clone(twins), twins


class Rounder:
    """Remembers each layer's rounded weights, which are slow to find and the same in most trials."""

    def __init__(self, calibration: Calibration, progress: Progress):
        self.calibration, self.progress = calibration, progress
        self.block = body(calibration.module)
        self._weights: dict[tuple[Operation, bool], RoundedWeights] = {}

    def weights(self, op: ContractionOp, is_equalised: bool) -> RoundedWeights:
        if (op, is_equalised) not in self._weights:
            seen, covariance = self.calibration.seen[op.inputs[0]], self.calibration.covariances.get(op)
            self._weights[op, is_equalised] = byte_weights(op, seen, is_equalised, covariance)
        return self._weights[op, is_equalised]

    def all_weights(self, choice: Choice) -> dict[ContractionOp, RoundedWeights]:
        """The weights of every layer that has them on its right, in 8 bits."""
        equalised = equalisations(RoundingPlan.of(self.block, choice), self.calibration.seen)
        ops = [op for op in layers(self.block) if op not in choice and is_constant(op.inputs[1])]
        wanted = [(op, op.inputs[0] in equalised) for op in ops]
        wanted += [(op, False) for op in layers(self.block) if choice.get(op) is Precision.INT16X8]
        if missing := [key for key in wanted if key not in self._weights]:
            countdown = Countdown(self.progress, "round the weights", sum(room_of(op.inputs[1]) for op, _ in missing))
            for op, is_equalised in missing:
                self.weights(op, is_equalised)
                countdown.advance(room_of(op.inputs[1]))
        return {op: self._weights[op, is_equalised] for op, is_equalised in wanted}

    def round_copy(self, copy: ModuleOp, twins: Twins, choice: Choice) -> dict[SSAValue, RoundedTensor]:
        """Brings a copy of the model to QDQ form. Gives the new value of each of the copy's rounded tensors."""

        def twin(op: Operation) -> Operation:
            owner = twins[op.results[0]].owner
            assert isinstance(owner, Operation)
            return owner

        seen = {twins[value]: observation for value, observation in self.calibration.seen.items()}
        weights = {twin(op): rounded for op, rounded in self.all_weights(choice).items()}
        spans = self.calibration.spans and {twins[value]: span for value, span in self.calibration.spans.items()}
        return round_layers(body(copy), seen, {twin(op): precision for op, precision in choice.items()}, weights, spans)

    def round_original(self, choice: Choice) -> None:
        round_layers(self.block, self.calibration.seen, choice, {**self.all_weights(choice)}, self.calibration.spans)
