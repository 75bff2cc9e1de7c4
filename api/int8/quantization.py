"""Post-training quantization: from a float model and sample inputs to a model in QDQ form."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, cast

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation

from ...dialects.common.locations import node_names
from ...dialects.common.module import add_notice, has_target, main_function, output_names, returned, target_of
from ...dialects.common.tensors import dtype_of
from ...dialects.graph import ContractionOp
from ...dialects.text import make_context
from ...errors import InputError, ModelError
from ...passes.assignments import Assignments, assignments
from ...passes.int8.plain_floats import to_plain_floats
from ...passes.int8.quantize import matching, with_centred_factors
from ...passes.int8.quantize_plan import Choice, Precision, RoundingPlan, layers
from ...passes.partition.patterns import matches_any
from ...passes.simplify.channels_last import ChannelsLastPass
from ...runtime.images import Pixels
from ...runtime.model import Model
from ...targets.backend import Backend
from ..progress import Progress, silent
from .calibration import Build, body, calibrate, input_tensors
from .costs import Costs
from .damage import Damage, measure_damage
from .outputs import PERFECT
from .precision import POOR_SQNR, Search
from .precision_file import GivenPrecision, named_choice, read_choice
from .rounding import Rounder
from .samples import Samples, Source

LOST_CHANNEL_SQNR = 10
"""The user is warned of a channel of a small output whose SQNR is below this many dB."""
_NAMED = 6
"""The most nodes that a notice lists."""
_VERBS = {
    Precision.FLOAT: "stay in float",
    Precision.INT16: "run in 16 bits",
    Precision.INT16X8: "read 16-bit activations",
}


@dataclass(frozen=True)
class Int8Options:
    """The keywords of `afe.compile` and `afe.quantize` that steer quantization. docs/int8.md explains them."""

    calibration: Source | None = None
    calibration_method: str = "mse"
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 255.0
    bgr: bool = False
    keep_float: str | Sequence[str] = ()
    min_sqnr: float | None = None
    metric: Callable[[Model], float] | None = None
    min_metric: float | None = None
    precision: GivenPrecision = "auto"

    @staticmethod
    def take(options: dict[str, Any]) -> "Int8Options":
        """Removes these keywords from among others."""
        given = {field.name: options.pop(field.name, None) for field in fields(Int8Options)}
        return Int8Options(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        if (self.metric is None) != (self.min_metric is None):
            raise InputError(
                "metric and min_metric go together: a function that scores a model, and the score to reach"
            )
        if self.calibration is None and (self.keep_float or self.min_sqnr is not None or self.metric):
            raise InputError("keeping layers in float is a part of quantizing: give calibration data too (--calibrate)")
        if not isinstance(cast(object, self.precision), str | os.PathLike | Mapping):
            raise InputError(f"precision takes auto, int8, a path or a dictionary, not {self.precision!r}")
        if self.calibration is None and self.precision != "auto":
            raise InputError("a precision is a part of quantizing: give calibration data too (--calibrate)")
        if self.min_sqnr is not None and not self.min_sqnr <= PERFECT:
            raise InputError(f"the least SQNR must be a number of at most {PERFECT:g} dB, not {self.min_sqnr}")

    @property
    def pixels(self) -> Pixels:
        return Pixels(np.ravel(self.mean).tolist(), np.ravel(self.std).tolist(), self.bgr)


@dataclass(frozen=True)
class Placement:
    """The options of `partition` that demand nodes on the MLA, which must therefore stay in 8 bits."""

    require: str | None = None
    place: Assignments = None

    def ops_on_mla(self, block: Block) -> set[Operation]:
        if self.require is not None:
            return set(block.ops)
        found: set[Operation] = set()
        for pattern, name in assignments(self.place, "--place", "/head/*=apu").items():
            ops = {op for op in block.ops if matches_any(node_names(op) or [""], pattern)}
            backend = name if isinstance(name, Backend) else Backend.get_backend_from_name(str(name).strip())
            found = found | ops if backend is Backend.MLA else found - ops
        return found


@dataclass(frozen=True)
class Outcome:
    """What quantizing chose, by the names of nodes, and what it lost, if that was measured."""

    precision: dict[str, str]
    damage: Damage | None


def quantize_module(
    module: ModuleOp,
    options: Int8Options,
    build: Build | None = None,
    progress: Progress | None = None,
    *,
    placement: Placement | None = None,
    measure: bool = False,
) -> Outcome | None:
    """Brings a simplified model to QDQ form, if there is calibration data. With `measure`, tells what that cost."""
    if options.calibration is None:
        return None
    block, progress = body(module), progress or silent
    if to_plain_floats(block):
        ChannelsLastPass().apply(make_context(), module)  # which also folds
    if not layers(block):
        add_notice(module, "the calibration data is not used: there is no float convolution or matmul to quantize")
        return None
    _note_other_layers(module)
    patterns = [options.keep_float] if isinstance(options.keep_float, str) else options.keep_float
    costs = Costs(target_of(module) if has_target(module) else None)
    given: Mapping[Operation, Precision] = {}
    if options.precision not in ("auto", "int8"):
        given = read_choice(block, options.precision, costs.has_vector_unit)
    in_float = matching(block, patterns)
    kept = {**given, **dict.fromkeys(in_float, Precision.FLOAT)}

    source = Samples(options.calibration, input_tensors(module), options.pixels)
    may_scale_rows = not costs.has_mla and options.precision != "int8"
    calibration = calibrate(
        module, source, options.calibration_method, in_float, build, progress, may_scale_rows, costs.has_vector_unit
    )
    if costs.has_mla:
        calibration = replace(calibration, seen=with_centred_factors(block, calibration.seen))
    rounder = Rounder(calibration, progress)
    if source.skipped:
        count, example = len(source.skipped), source.skipped[0].name
        add_notice(module, f"calibrated on {source.count} samples, and skipped {count} other files, such as {example}")

    if options.precision == "auto" and (quicker := costs.quicker_in_float(RoundingPlan.of(block, kept))):
        kept |= dict.fromkeys(quicker, Precision.FLOAT)
        add_notice(module, "activations, softmaxes and depthwise layers stay in float, which is quicker here")
    search = Search(rounder, costs, kept, (placement or Placement()).ops_on_mla(block))
    choice = _choose(search, options, build)
    precision = named_choice(block, choice)
    _note_choice(module, choice, kept, costs.has_vector_unit)
    _warn_of_noise(module, search, choice, options)
    outcome = Outcome(precision, measure_damage(rounder, choice) if measure else None)
    rounder.round_original(choice)
    return outcome


def _choose(search: Search, options: Int8Options, build: Build | None) -> Choice:
    """Any option that sets a goal or a precision takes the place of afe's own judgement."""
    choice, metric, least = search.kept, options.metric, options.min_metric
    if options.min_sqnr is not None:
        if not search.calibration.outputs.results:
            raise ModelError("the model has no float output whose SQNR could be measured. Give a metric instead")
        choice = search.reaching(options.min_sqnr)
    elif metric is None and options.precision == "auto":
        choice = search.automatic()
    if metric is None or least is None or build is None:
        return choice
    if (enough := search.satisfying(choice, lambda trial: metric(build(search.rounded(trial))) >= least)) is None:
        raise InputError(f"even the float model scores under {least}. Lower min_metric")
    return enough


def _note_other_layers(module: ModuleOp) -> None:
    """Tell the user of float layers that cannot be quantized."""
    floats = [op for op in module.walk() if isinstance(op, ContractionOp) and dtype_of(op.result).kind == "f"]
    block = body(module)
    others = [op for op in floats if op.parent is not block or dtype_of(op.result) != np.float32]
    if others:
        add_notice(module, f"{len(others)} layers stay in float, as they are inside control flow or are float64")


def _note_choice(module: ModuleOp, choice: Choice, given: Choice, has_vector_unit: bool) -> None:
    """Tell the user what got more than 8 bits without being named."""
    every_layer = layers(body(module))
    chosen = [op for op in body(module).ops if choice.get(op) is not given.get(op)]
    for precision, verb in _VERBS.items():
        if ops := [op for op in every_layer if op in chosen and choice[op] is precision]:
            add_notice(module, f"{len(ops)} of {len(every_layer)} layers {verb} to reach the target: {_listed(ops)}")
    if others := [op for op in chosen if op not in every_layer]:
        verb = "have more than 8 bits" if has_vector_unit else _VERBS[Precision.FLOAT]
        add_notice(module, f"{len(others)} other operators {verb} to reach the target: {_listed(others)}")


def _listed(ops: Sequence[Operation]) -> str:
    names = list(dict.fromkeys(name for op in ops for name in node_names(op)[:1] or [op.name]))
    rest = f" and {len(names) - _NAMED} more, which `afe quantize` lists" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + rest


def _warn_of_noise(module: ModuleOp, search: Search, choice: Choice, options: Int8Options) -> None:
    """Name each output that the samples show to be poor, and say what to try."""
    noises = search.noises(choice)
    for name, value in zip(output_names(module), returned(main_function(module)), strict=True):
        if (noise := noises.get(value)) is None:
            continue
        channel, channel_sqnr = noise.worst
        misses_goal = value in search.calibration.outputs.results and noise.sqnr < (options.min_sqnr or 0)
        if noise.sqnr < POOR_SQNR or misses_goal:
            finding = f"output {name!r} is only {noise.sqnr:.0f} dB"
        elif channel_sqnr < LOST_CHANNEL_SQNR:
            finding = f"channel {channel} of output {name!r} is only {channel_sqnr:.0f} dB"
        else:
            continue
        if value in search.calibration.outputs.reordered:
            advice = "It follows a sort or a selection, so its rows may only have moved: judge it with a metric"
        elif search.fixed and (misses_goal or not search.costs.has_vector_unit):
            advice = "Let some nodes leave the MLA, by leaving out --require or --place"
        elif options.precision != "auto":
            advice = "Leave out --precision, and afe gives more bits to the layers that need them"
        else:
            advice = f"Try --min-sqnr {POOR_SQNR + 5}"
        finding += " above its noise on the calibration samples"
        add_notice(module, f"warning: in int8, {finding}. {advice}. `afe quantize` shows where it is lost")
