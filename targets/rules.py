"""What each back end of a target accepts, and what it costs to use. Costs are in the accelerator's cycles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

Facts = Mapping[str, Sequence[int | str]]
"""What limits can speak of, such as an op's strides, by the limit's name."""


@dataclass(frozen=True)
class Limit:
    """Every value of a fact must be among those listed or, if none is listed, in a range."""

    fact: str
    among: tuple[int | str, ...] | None = None
    low: int | None = None
    high: int | None = None
    line: int = field(default=0, compare=False)

    def allows(self, value: int | str) -> bool:
        if self.among is not None:
            return value in self.among
        too_low = self.low is not None and int(value) < self.low
        too_high = self.high is not None and int(value) > self.high
        return not (too_low or too_high)

    def __str__(self) -> str:
        if self.among is not None:
            return " or ".join(map(str, self.among))
        bounds = {"at least": self.low, "at most": self.high}
        return " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


@dataclass(frozen=True)
class OperatorRule:
    """An operator that a back end accepts, within limits."""

    name: str
    """The name of a `graph` op, without the dialect."""
    limits: tuple[Limit, ...] = ()
    line: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Unit:
    """One back end."""

    operators: tuple[OperatorRule, ...] | None
    """None accepts all that afe can compile for it."""
    source: str = field(default="", compare=False)
    """The name of the target file; empty for the default rules."""
    line: int = field(default=0, compare=False)

    def cite(self, line: int) -> str:
        """Where a rule of this back end is written, for messages."""
        return f"{self.source}:{line}" if self.source else "the default rules"

    def refusal(self, name: str, facts: Facts) -> str | None:
        """The first rule that an op breaks, as the rest of a sentence that starts with the back end."""
        if self.operators is None:
            return None
        operator = next((operator for operator in self.operators if operator.name == name), None)
        if operator is None:
            return f"has no {name} ({self.cite(self.line)})"
        for limit in operator.limits:
            for value in facts.get(limit.fact, ()):
                if not limit.allows(value):
                    return f"takes {name} with {limit.fact} {limit}, not {value} ({self.cite(limit.line)})"
        return None


def _operators(names: str, *limits: Limit) -> tuple[OperatorRule, ...]:
    """A rule with the same limits for each of these names, which spaces part."""
    return tuple(OperatorRule(name, limits) for name in names.split())


_BYTES = Limit("type", ("int8", "uint8"))
_MOVES = "reshape transpose broadcast slice pad concat"


@dataclass(frozen=True)
class Rules:
    """What each back end accepts and costs. The defaults are those of a target file that has no `backends`."""

    mla: Unit = Unit(
        _operators(f"conv matmul lookup cast {_MOVES}", _BYTES)
        + _operators("pool reduce requantize mul add", Limit("type", ("int8", "uint8", "int16", "int32")))
    )
    ev: Unit = Unit(_operators(f"quantize dequantize requantize cast bitcast {_MOVES}"))
    apu: Unit = Unit(None)
    layout: str = "hwc"
    """The layout of the tensors that enter and leave the MLA, unless the user chooses."""
    launch_cycles: int = 1000
    """The time to start an MLA stage and learn that it is done."""
    ev_bytes_per_cycle: float = 16
    apu_operations_per_cycle: float = 8
    ev_energy_per_cycle: float = 150
    """In picojoules."""
    apu_energy_per_cycle: float = 400
    """In picojoules."""

    @property
    def units(self) -> tuple[Unit, ...]:
        return self.mla, self.ev, self.apu

    def with_vector_unit(self) -> "Rules":
        """The rules of an MLA that has a vector unit: it takes `vector`, and words wherever it takes bytes.

        A program can also read a layer's sums, so those may be reshaped.
        """
        if self.mla.operators is None:
            return self
        operators: list[OperatorRule] = []
        for rule in self.mla.operators:
            wider = ("int16", "int32") if rule.name == "reshape" else ("int16",)
            operators.append(replace(rule, limits=tuple(_with_types(limit, wider) for limit in rule.limits)))
        if all(rule.name != "vector" for rule in operators):
            operators.append(OperatorRule("vector", line=self.mla.line))
        return replace(self, mla=replace(self.mla, operators=tuple(operators)))


def _with_types(limit: Limit, wider: tuple[str, ...]) -> Limit:
    """A list of types that has bytes, with some more."""
    types = limit.among or ()
    if limit.fact != "type" or not {"int8", "uint8"}.intersection(types):
        return limit
    return replace(limit, among=tuple(dict.fromkeys((*types, *wider))))


@dataclass(frozen=True)
class Reason:
    """Why an op is not on the MLA, or has no compiled kernel."""

    nodes: tuple[str, ...]
    operator: str
    backend: str
    """Where it runs instead: a value of `Backend`."""
    text: str
