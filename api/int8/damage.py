"""Where quantization loses accuracy."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...algebra.sizes import OpenSize
from ...dialects.common.locations import node_names
from ...dialects.common.module import main_function, output_names, returned
from ...dialects.common.tensors import Array, dtype_of, rank_of, sizes_of
from ...dialects.graph import DequantizeOp, ElementwiseOp, QuantizeOp, TransposeOp, ViewOp, constant_value
from ...passes.int8.quantize import RoundedTensor
from ...passes.int8.quantize_plan import Choice, Precision, layers
from ...runtime.interpreter import Interpreter
from ...runtime.memory import as_bits
from ..progress import Countdown
from .calibration import probe
from .gradients import forward
from .outputs import Noise, is_measurable
from .precision import affordable
from .rounding import Rounder, copy_of

_SECONDS = 2.0
"""How much interpreting of the float model, by `interpreted_seconds`, the report may take."""


@dataclass(frozen=True)
class LayerDamage:
    """What one layer loses, as ratios of signal to quantization noise in dB. Higher is better."""

    nodes: tuple[str, ...]
    """A layer and the nodes that share its rounding, or another node whose result is rounded."""
    in_float: bool
    own_sqnr: float
    """The ratio when all before the layer is exact."""
    accumulated_sqnr: float
    worst_channel: int
    worst_channel_sqnr: float
    """That channel's ratio when all before the layer is exact."""
    precision: str = "int8"
    """int8, int16x8, int16 or float."""


@dataclass(frozen=True)
class OutputDamage:
    """What one of the model's outputs loses, in dB."""

    name: str
    sqnr: float
    worst_channel: int
    worst_channel_sqnr: float


@dataclass(frozen=True)
class Damage:
    """What quantization costs each layer and each output."""

    layers: tuple[LayerDamage, ...]
    outputs: tuple[OutputDamage, ...]


def measure_damage(rounder: Rounder, choice: Choice) -> Damage:
    """Compares a calibrated model with what a choice of precisions makes of it. The module is not changed."""
    calibration, every_layer = rounder.calibration, set[Operation](layers(rounder.block))
    module, exact_outputs = calibration.module, returned(main_function(calibration.module))
    copy, twins = copy_of(module)
    replacements = rounder.round_copy(copy, twins, choice)
    chains = _chains(rounder.block, every_layer, calibration.seen)
    chains = {end: ops for end, ops in chains.items() if ops[0] in every_layer or twins[end] in replacements}
    old = set(twins.values())
    ends = [replacements.get(twins[end]) or RoundedTensor(_corrected(twins[end], old), None) for end in chains]
    values = [end.value for end in ends]
    positions = [position for position, value in enumerate(exact_outputs) if is_measurable(value)]
    outputs = [returned(main_function(copy))[position] for position in positions]

    # The chains' ends are taken three ways: exactly; quantized; and quantized, but each from exact inputs.
    whole, isolating = Interpreter(copy), Interpreter(probe(copy, values, given=values))
    own, accumulated = ([_noise_of(value, -1) for value in values] for _ in range(2))
    at_outputs = [_noise_of(exact_outputs[position], _channel_axis(exact_outputs[position])) for position in positions]
    trials = affordable(calibration.trials, module, _SECONDS)
    countdown = Countdown(rounder.progress, "measure the damage", len(trials))
    for trial in trials:
        truths = forward(module, trial.sample, chains)
        found = forward(copy, trial.sample, {*values, *outputs})
        given = [_as_stored(end, truths[value]) for value, end in zip(chains, ends, strict=True)]
        isolated = isolating.call("main", [*map(as_bits, trial.sample), *given], whole.bind(trial.sample))
        for value, end, array, alone, so_far in zip(chains, ends, isolated, own, accumulated, strict=True):
            alone.add(truths[value], _restored(end, array))
            so_far.add(truths[value], _restored(end, found[end.value]))
        for position, output, noise in zip(positions, outputs, at_outputs, strict=True):
            noise.add(trial.exact[exact_outputs[position]], found[output])
        countdown.advance()

    layer_rows: list[LayerDamage] = []
    for ops, alone, so_far in zip(chains.values(), own, accumulated, strict=True):
        precision = choice.get(ops[0], Precision.INT8)
        in_float = precision is Precision.FLOAT
        layer_rows.append(LayerDamage(_names(ops), in_float, alone.sqnr, so_far.sqnr, *alone.worst, precision.value))
    output_rows = [
        OutputDamage(output_names(module)[position], noise.sqnr, *noise.worst)
        for position, noise in zip(positions, at_outputs, strict=True)
    ]
    return Damage(tuple(layer_rows), tuple(output_rows))


def _chains(
    block: Block, starts: Collection[Operation], stops: Collection[SSAValue]
) -> dict[SSAValue, list[Operation]]:
    """Each layer with the elementwise ops after it, and each other op whose result is in `stops`, by their result."""
    chains: dict[SSAValue, list[Operation]] = {}
    claimed: set[Operation] = set()
    for op in block.ops:
        is_rounded = not isinstance(op, ViewOp) and any(result in stops for result in op.results)
        if op in claimed or not (op in starts or is_rounded):
            continue
        ops, end = [op], op.results[0]
        while end not in stops:
            user = end.get_user_of_unique_use()
            if not isinstance(user, ElementwiseOp) or user in claimed or dtype_of(user.result).kind != "f":
                break
            ops.append(user)
            end = user.result
        chains[end] = ops
        claimed.update(ops)
    return chains


def _corrected(value: SSAValue, old: Collection[SSAValue]) -> SSAValue:
    """The value after what quantizing put behind a layer that had no bias: its rows' scales, and a correction."""
    user = value.get_user_of_unique_use()
    if not isinstance(user, ElementwiseOp) or user.result in old:
        return value
    if user.FUNCTION == "mul" and constant_value(user.inputs[1]) is None:
        return _corrected(user.result, old)
    return user.result if user.FUNCTION == "add" else value


def _restored(end: RoundedTensor, array: Array) -> Array:
    """An array of the quantized model, in the float model's units."""
    return array if end.scales is None else array * end.scales


def _as_stored(end: RoundedTensor, array: Array) -> Array:
    """An exact array, with the scales and the rounding that give `end`, if any do."""
    if end.scales is not None:
        array = array / end.scales
    dequantize = end.value.owner
    if not isinstance(dequantize, DequantizeOp):
        return array
    quantize = dequantize.operands[0].owner
    if not isinstance(quantize, QuantizeOp):
        return array
    parameters = [np.asarray(constant_value(operand)) for operand in quantize.operands[1:]]
    return dequantize.evaluate(quantize.evaluate(array, *parameters), *parameters)


def _noise_of(value: SSAValue, axis: int) -> Noise:
    """The noise in each channel along an axis, or in the whole tensor if the number of channels varies."""
    return Noise(None if rank_of(value) and isinstance(sizes_of(value)[axis], OpenSize) else axis)


def _channel_axis(output: SSAValue) -> int:
    """The axis of an output that holds the channels, which are last until a final transpose moves them."""
    op = output.owner
    if isinstance(op, TransposeOp):
        return op.axes.data.index(rank_of(output) - 1)
    return -1


def _names(ops: Sequence[Operation]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for op in ops for name in node_names(op)))
