"""Choosing the precision of each op: the accuracy that is wanted, at the least cost.

`Harm` ranks the steps up in precision by what they gain for their cost, and runs of the quantized model then find how
many of those steps are needed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...dialects.common.module import main_function, returned
from ...dialects.graph import ConstantOp, DequantizeOp
from ...dialects.graph.builder import folded
from ...dialects.text import make_context
from ...passes.int8.integerize import IntegerizePass
from ...passes.int8.quantize_plan import Choice, Precision, RoundingPlan, can_take_words, layers
from ...runtime.interpreter import Interpreter
from ...runtime.memory import as_bits
from ..progress import Countdown
from .calibration import Trial, body
from .costs import Costs, interpreted_seconds
from .harm import LEFT_IN_WORDS, Harm
from .outputs import PERFECT, Noise
from .rounding import Rounder, copy_of

TARGET_SQNR = 25.0
"""What every output is to have on the samples, in dB, so that it has 20 on other inputs."""
POOR_SQNR = 20
"""The user is warned of an output whose SQNR is below this many dB."""
_BUDGET = 0.75
"""The share of its time that a model on a vector unit may add for the target."""
_FAIR_GAIN = 10.0
"""In dB, for as much time again. Within the budget, steps are taken only as far as they gain at this rate."""
_DELICATE = 10**-2.7
"""An op that does more harm than this with one range for each tensor is out of the ordinary: 27 dB."""
_DOMINANCE_ONCE_EQUALISED = 8
"""If equalising makes it ordinary, it stays in 8 bits unless it still does this many times the harm of the rest."""
_MOST_DELICATE = 16
_CONVINCING_GAIN = 6.0
"""In dB. A run must show this much of what keeping delicate ops in float was estimated to gain, or half."""
_RUINED = 0.1
"""A layer that does more harm than this goes straight to float, as 16 bits would not save it."""
_CLOSE_ENOUGH = 1.0
"""The search ends within this many dB above the target."""
_MOST_RUNS = 5
"""After this many runs, the search takes the cheapest choice that it has found to be enough."""
_TYPICAL_RUNS = 3
_BEYOND_THE_TARGET = 10.0
"""How many dB the estimates may be too hopeful."""
_ROUND_SHARE, _ROUGH_ROUND_SHARE = 0.1, 0.9
"""The share of the harm that is removed before the rest is shared out anew."""
_RUN_SECONDS, _HARM_SECONDS = 5.0, 2.5
"""How much interpreting, by `interpreted_seconds`, a run and the measurement of harm may each take."""
_LEAST_TRIALS = 3


def affordable(trials: Sequence[Trial], module: ModuleOp, seconds: float) -> Sequence[Trial]:
    """As many of the trials as are interpreted in about this time, and never fewer than a few."""
    return trials[: max(int(seconds / max(interpreted_seconds(body(module)), 1e-9)), _LEAST_TRIALS)]


@dataclass(frozen=True)
class Step:
    """An op that gets more bits."""

    op: Operation
    precision: Precision
    gain: float
    cost: float

    @property
    def worth(self) -> float:
        return self.gain / self.cost if self.cost else np.inf


class Rung(NamedTuple):
    """A choice on the way from 8 bits to float."""

    choice: Choice
    harm: float
    """As estimated."""
    cost: float
    """What its steps add to the time on an MLA with a vector unit. Infinite if one of them is not of that kind."""


class Search:
    """Tries choices of precision on a calibrated model."""

    def __init__(self, rounder: Rounder, costs: Costs, kept: Choice, fixed: Collection[Operation] = ()):
        """The ops of `kept` have their precision already, and those of `fixed` must stay in 8 bits."""
        self.rounder, self.costs, self.kept, self.fixed = rounder, costs, kept, fixed
        self.calibration, self.block = rounder.calibration, rounder.block
        self.trials = affordable(self.calibration.trials, self.calibration.module, _RUN_SECONDS)
        self._noises: dict[frozenset[tuple[Operation, Precision]], dict[SSAValue, Noise]] = {}

    @cached_property
    def harm(self) -> Harm:
        return Harm(self.rounder, affordable(self.trials, self.calibration.module, _HARM_SECONDS), self.kept)

    def rounded(self, choice: Choice) -> ModuleOp:
        """A copy of the model in QDQ form."""
        copy, twins = copy_of(self.calibration.module)
        self.rounder.round_copy(copy, twins, choice)
        return copy

    def noises(self, choice: Choice, in_integers: bool = False) -> dict[SSAValue, Noise]:
        """Runs a choice, and gives the noise in each watched tensor. Integers take longer, and differ beside ties."""
        if (key := frozenset(choice.items())) in self._noises:
            return self._noises[key]
        watched = self.calibration.outputs.watched
        copy, twins = copy_of(self.calibration.module)
        end = body(copy).last_op
        assert end is not None
        end.operands = [*end.operands, *(twins[value] for value in watched if value not in self._results)]
        self.rounder.round_copy(copy, twins, choice)
        if in_integers:
            IntegerizePass().apply(make_context(), copy)
        else:
            _dequantize_constants(body(copy))
        places = [*self._results, *(value for value in watched if value not in self._results)]
        noises = {value: self.calibration.outputs.no_noise(value) for value in self.trials[0].exact}
        name = f"try a choice of precisions (run {len(self._noises) + 1} of up to about {_MOST_RUNS})"
        countdown = Countdown(self.rounder.progress, name, len(self.trials))
        for trial in self.trials:
            results = Interpreter(copy).call("main", list(map(as_bits, trial.sample)))
            found = dict(zip(places, results, strict=True))
            for value, noise in noises.items():
                noise.add(trial.exact[value], found[value])
            countdown.advance()
        self._noises[key] = noises
        return noises

    @cached_property
    def _results(self) -> Sequence[SSAValue]:
        return returned(main_function(self.calibration.module))

    def automatic(self) -> Choice:
        """The cheapest choice that keeps every output, and every channel of a small one, accurate."""
        if self.costs.has_vector_unit:
            return self._within_one_stage()
        # Only equalising can hide a delicate op in a model that is healthy as a whole.
        is_equalised = any(seen.equalisation is not None for seen in self.calibration.seen.values())
        may_be_delicate = is_equalised or self._grade(self.kept) < _decibels(_DELICATE)
        start = self._without_delicate_ops() if may_be_delicate and not self.costs.has_mla else self.kept
        return self.cheapest(start, lambda choice: self._grade(choice) - TARGET_SQNR, TARGET_SQNR)

    def _within_one_stage(self) -> Choice:
        """The same by steps that stay on the MLA, as far as they are worth their time.

        An output may never reach the target, as when it is a probability that is nearly always 0.
        """

        def margin(choice: Choice) -> float:
            return self._grade(choice) - TARGET_SQNR

        if margin(self.kept) >= 0:
            return self.kept
        # If the layers take no time, only the steps that cost nothing fit the budget.
        time = max(sum(self.costs.layer_on_mla(op, Precision.INT8) for op in layers(self.block)), 1)
        rungs = self._ladder(self.kept, TARGET_SQNR + _BEYOND_THE_TARGET)
        ladder = list(takewhile(lambda rung: rung.cost <= _BUDGET * time, rungs))
        profits = [_decibels(rung.harm) - _FAIR_GAIN * rung.cost / time for rung in ladder]
        return self._lowest_enough(ladder[: int(np.argmax(profits)) + 1], margin, TARGET_SQNR)

    def _grade(self, choice: Choice) -> float:
        """That of the worst watched tensor."""
        reordered = self.calibration.outputs.reordered
        grades = [noise.grade for value, noise in self.noises(choice).items() if value not in reordered]
        if reordered:  # They cannot be compared, but their harm can be estimated.
            grades.append(_decibels(sum(self._shares(choice).values())))
        return min(grades, default=PERFECT)

    def reaching(self, least_sqnr: float) -> Choice:
        """The cheapest choice that gives every float output this SQNR, in integers and on all the drawn samples."""
        self.trials = self.calibration.trials

        def margin(choice: Choice) -> float:
            noises = self.noises(choice, in_integers=True)
            return min(noises[value].sqnr for value in self.calibration.outputs.results) - least_sqnr

        return self.cheapest(self.kept, margin, least_sqnr)

    def satisfying(self, start: Choice, is_enough: Callable[[Choice], bool]) -> Choice | None:
        """The cheapest choice from `start` on that passes a test, by bisection. None if not even float does."""
        if is_enough(start):
            return start
        choices = [rung.choice for rung in self._ladder(start, PERFECT)]
        too_low, enough = 0, len(choices) - 1
        if not is_enough(choices[enough]):
            return None
        while enough - too_low > 1:
            middle = (too_low + enough) // 2
            if is_enough(choices[middle]):
                enough = middle
            else:
                too_low = middle
        return choices[enough]

    def cheapest(self, start: Choice, margin: Callable[[Choice], float], target: float) -> Choice:
        """The lowest rung above `start`, or nearly so, whose `margin` over the target in dB is not negative."""
        is_all_fixed = not self.costs.has_vector_unit and all(op in self.fixed for op in self.block.ops)
        if is_all_fixed or margin(start) >= 0:
            return start
        return self._lowest_enough(list(self._ladder(start, target + _BEYOND_THE_TARGET)), margin, target)

    def _lowest_enough(self, ladder: Sequence[Rung], margin: Callable[[Choice], float], target: float) -> Choice:
        """The first rung is known to be too low. If all are, this gives the last."""
        choices = [rung.choice for rung in ladder]
        estimates = np.array([_decibels(rung.harm) - target for rung in ladder])
        too_low, enough = 0, len(choices) - 1
        correction, runs = float(np.clip(margin(choices[0]) - estimates[0], 0, 6)), 1
        while enough - too_low > 1 and (runs < _MOST_RUNS or enough == len(choices) - 1):
            aim = _CLOSE_ENOUGH / 2 * 2 ** max(runs - _TYPICAL_RUNS, 0)  # higher, the longer nothing has been enough
            rung = next((n for n in range(too_low + 1, enough) if estimates[n] + correction >= aim), enough - 1)
            found, runs = margin(choices[rung]), runs + 1
            correction = found - estimates[rung]
            if found < 0:
                too_low = rung
                continue
            enough = rung
            if found < _CLOSE_ENOUGH:
                break
        return choices[enough]

    def _shares(self, choice: Choice) -> dict[Operation, float]:
        return self.harm.shares(choice, RoundingPlan.of(self.block, choice))

    def _without_delicate_ops(self) -> Choice:
        """With the few ops in float, if there are any, that each do more harm than all the others together."""
        plan = RoundingPlan.of(self.block, self.kept)
        plain, shares = self.harm.shares(self.kept, plan, equalising=False), self.harm.shares(self.kept, plan)
        suspects = [
            op for op, harm in shares.items() if max(harm, plain.get(op, 0)) > _DELICATE and op not in self.fixed
        ]
        suspects.sort(key=lambda op: -shares[op])
        for count in range(min(len(suspects), _MOST_DELICATE), 0, -1):
            choice = {**self.kept, **dict.fromkeys(suspects[:count], Precision.FLOAT)}
            least = shares[suspects[count - 1]]
            dominance = 1 if least > _DELICATE else _DOMINANCE_ONCE_EQUALISED
            if 0 < dominance * (rest := sum(self._shares(choice).values())) < least:
                promised = _decibels(rest) - _decibels(sum(shares.values()))
                is_confirmed = self._grade(choice) - self._grade(self.kept) > min(promised / 2, _CONVINCING_GAIN)
                return choice if is_confirmed else self.kept
        return self.kept

    def _ladder(self, start: Choice, careful_until: float) -> Iterator[Rung]:
        """Ever more precise choices, from `start` to all float, each with its estimated harm.

        All the steps that cost nothing make one rung. Past `careful_until` dB, the order is worked out roughly.
        With a vector unit, the steps that keep an op on the MLA come before all others.
        """
        choice, cost, is_first = dict(start), 0.0, True
        while True:
            plan = RoundingPlan.of(self.block, choice)
            shares = self.harm.shares(choice, plan)
            total = left = sum(shares.values())
            steps = self._steps_on_mla(shares, choice, plan)
            stays_on_mla = bool(steps)
            if not stays_on_mla:
                steps = [self._step(op, harm, choice, plan) for op, harm in shares.items() if op not in self.fixed]
            steps.sort(key=lambda step: -step.worth)
            if free := [step for step in steps if not step.cost]:
                if is_first:
                    yield Rung(dict(choice), total, cost)
                choice.update((step.op, step.precision) for step in free)
                cost, is_first = cost if stays_on_mla else np.inf, False
                continue
            if not steps:
                yield Rung(choice, total, cost)
                return
            share = _ROUND_SHARE if _decibels(total) < careful_until else _ROUGH_ROUND_SHARE
            for step in steps:
                yield Rung(dict(choice), left, cost)
                cost, is_first = cost + step.cost if stays_on_mla else np.inf, False
                choice[step.op] = step.precision
                left -= step.gain
                if left < (1 - share) * total:
                    break

    def _steps_on_mla(self, shares: Mapping[Operation, float], choice: Choice, plan: RoundingPlan) -> list[Step]:
        """For each op that can have more bits on the MLA, the step that gains the most for its cost."""
        steps: list[Step] = []
        for op, harm in shares.items() if self.costs.has_vector_unit else ():
            old, own = choice.get(op, Precision.INT8), list[Step]()
            if old is Precision.INT8 and can_take_words(op, in_groups=True):
                harm = self.harm.in_bytes(op, plan)
            for new in self.costs.next_on_mla(op, old, plan):
                left = 0 if new is Precision.FLOAT else self.harm.left_in(op, new)
                own.append(Step(op, new, harm - left, self.costs.step_on_mla(op, old, new, plan)))
            steps += sorted(own, key=lambda step: -step.worth)[:1]
        return steps

    def _step(self, op: Operation, harm: float, choice: Choice, plan: RoundingPlan) -> Step:
        old = choice.get(op, Precision.INT8)
        if old is Precision.INT8 and can_take_words(op) and not self.costs.has_mla and harm < _RUINED:
            new, gain = Precision.INT16, harm * (1 - LEFT_IN_WORDS)
        else:
            new, gain = Precision.FLOAT, harm
        return Step(op, new, gain, self.costs.step(op, old, new, plan))


def _dequantize_constants(block: Block) -> None:
    """Once, rather than for each sample."""
    for op in list(block.ops):
        if isinstance(op, DequantizeOp) and (weights := folded(op)) is not None:
            Rewriter.replace_op(op, ConstantOp(weights))


def _decibels(harm: float) -> float:
    return min(-10 * float(np.log10(max(harm, 1e-30))), PERFECT)
