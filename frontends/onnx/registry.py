"""The table of ONNX operators. An operator is one function that composes `graph` primitives:

    @operator("LeakyRelu")
    def leaky_relu(g: Context, x: SSAValue, *, alpha: float = 0.01) -> SSAValue: ...

Inputs are positional, and None where the node leaves them empty. Attributes are keywords, with ONNX's names.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

from ...errors import ModelError

MICROSOFT = "com.microsoft"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int
    open_shapes: bool
    sequences: bool

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    def check(self, inputs: Sequence[str], attributes: Collection[str]) -> None:
        """Whether a node with these input and attribute names can call the function."""
        kinds = {parameter.kind for parameter in self._parameters}
        positional = [p for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}
        if len(inputs) > len(positional) and inspect.Parameter.VAR_POSITIONAL not in kinds:
            raise ModelError(f"it has {len(inputs)} inputs, but takes at most {len(positional)}")
        for position, parameter in enumerate(positional):
            absent = position >= len(inputs) or (not inputs[position] and "None" not in str(parameter.annotation))
            if absent and parameter.default is parameter.empty:
                raise ModelError(f"input {position} ({parameter.name}) is missing")
        rest = next((p for p in self._parameters if p.kind is p.VAR_POSITIONAL), None)
        if rest is not None and "None" not in str(rest.annotation) and not all(inputs[len(positional) :]):
            raise ModelError(f"one of its {rest.name} is left empty")
        if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := sorted(set(attributes) - set(keywords))):
            raise ModelError(f"attribute {unknown[0]!r} is unknown; the operator takes {', '.join(keywords) or 'none'}")
        for name, parameter in keywords.items():
            if parameter.default is parameter.empty and name not in attributes:
                raise ModelError(f"attribute {name!r} is missing")


_OPERATORS: dict[tuple[str, str], list[Operator]] = {}
_FALLBACKS: list[Callable[..., Any]] = []


def operator(
    *names: str, since: int = 1, domain: str = "", open_shapes: bool = False, sequences: bool = False
) -> Callable[[Function], Function]:
    """Define operators from opset `since` until their next definition.

    The function returns a value, or a tuple with one for each output (None for those that nobody wants).
    It sees inputs of open shape only with `open_shapes`, and sequences, which are lists, only with `sequences`.
    """

    def register(function: Function) -> Function:
        for name in names:
            definitions = _OPERATORS.setdefault((domain, name), [])
            assert all(other.since != since for other in definitions), f"{name} is defined twice for opset {since}"
            definitions.append(Operator(function, since, open_shapes, sequences))
        return function

    return register


def fallback(function: Function) -> Function:
    """Define what becomes of a node whose shapes depend on the data: `function(g, inputs, attributes, reason)`."""
    _FALLBACKS.append(function)
    return function


@cache
def _discover() -> None:
    package = importlib.import_module(".operators", __package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    """The newest definition that is not newer than the opset."""
    _discover()
    known = (definition for definition in _OPERATORS.get((domain, name), ()) if definition.since <= opset)
    return max(known, key=lambda definition: definition.since, default=None)


def find_fallback() -> Callable[..., Any] | None:
    _discover()
    return _FALLBACKS[-1] if _FALLBACKS else None


def operator_names() -> list[tuple[str, str]]:
    """(domain, name) of everything defined."""
    _discover()
    return sorted(_OPERATORS)
