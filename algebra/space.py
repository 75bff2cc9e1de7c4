"""Iteration spaces: what a computation does, free of any loop order.

A space has dimensions, and a formula for one element of the result. The formula's reads are the operands' index
maps. A CPU's fusion, mapping and lowering work from that alone, and an accelerator's layers are described from it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from .index import Index
from .sizes import OpenSize, Size, SizeName, as_index, at_typical_sizes, typical

DType = np.dtype[Any]


@dataclass(frozen=True, eq=False)
class Formula:
    """A scalar value. Formulas compare by identity, and share their common parts."""

    dtype: DType

    @property
    def parts(self) -> tuple[Formula, ...]:
        return ()

    def walk(self) -> Iterator[Formula]:
        """Each distinct node once, a node before its parts."""
        seen: set[Formula] = set()
        stack: list[Formula] = [self]
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                yield node
                stack.extend(reversed(node.parts))

    def cast(self, dtype: DType) -> Formula:
        return self if dtype == self.dtype else Apply(dtype, "cast", (self,))


@dataclass(frozen=True, eq=False)
class Literal(Formula):
    """A constant."""

    value: Any


@dataclass(frozen=True, eq=False)
class Position(Formula):
    """The value of an index, as an int64."""

    index: Index


@dataclass(frozen=True, eq=False)
class Read(Formula):
    """An element of a tensor in memory."""

    operand: Hashable
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Apply(Formula):
    """An elementwise function, by its name in the table of them, applied to some arguments."""

    function: str
    arguments: tuple[Formula, ...]

    @property
    def parts(self) -> tuple[Formula, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Guard(Formula):
    """`then` where no condition is negative, and `otherwise` elsewhere. Only the chosen side is evaluated."""

    conditions: tuple[Index, ...]
    then: Formula
    otherwise: Formula

    @property
    def parts(self) -> tuple[Formula, ...]:
        return self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Lookup(Formula):
    """`body`, with an index variable whose value is data. Negative values count from `size`; wild ones fail."""

    variable: str
    size: int
    position: Formula
    body: Formula
    extent: OpenSize | None = None
    """The run-time size, if it is open. `size` is then its greatest."""

    @property
    def parts(self) -> tuple[Formula, ...]:
        return self.position, self.body


@dataclass(frozen=True, eq=False)
class Reduce(Formula):
    """`body` combined by "add", "mul", "max" or "min" over all values of some dimensions."""

    function: str
    sizes: dict[str, int]
    body: Formula
    extents: Mapping[str, OpenSize] = field(default_factory=dict[str, OpenSize])
    """The run-time sizes of the open dimensions. `sizes` has their greatest."""

    @property
    def parts(self) -> tuple[Formula, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class PartialSum(Formula):
    """`start` plus all the `terms`, for each value of a variable: a short sum inside each step of a reduction.

    It has no loop in a mapping. A register tile computes it whole.
    """

    variable: str
    size: int
    start: Formula
    terms: tuple[Formula, ...]

    @property
    def parts(self) -> tuple[Formula, ...]:
        return self.start, *self.terms


UNSIGNED_DOT, SIGNED_DOT = "unsigned_dot", "signed_dot"
"""Functions that only formulas have: the sum of the products of the four bytes of two int32.

The bytes of the second are signed. The name says what those of the first are.
"""

Reader = Callable[[Sequence[Index]], Formula]
"""An operand, as the formula of its element at some indices."""


def guard(conditions: Sequence[Index], then: Callable[[], Formula], otherwise: Callable[[], Formula]) -> Formula:
    """A `Guard`, without the conditions that the indices' ranges already decide."""
    if any(condition.high < 0 for condition in conditions):
        return otherwise()
    undecided = tuple(condition for condition in conditions if condition.low < 0)
    value = then()
    return Guard(value.dtype, undecided, value, otherwise()) if undecided else value


def choose(index: Index, starts: Sequence[Size], option: Callable[[int], Formula]) -> Formula:
    """`option(n)`, for the last n whose start the index has reached."""

    def among(first: int, end: int) -> Formula:
        if end - first == 1:
            return option(first)
        middle = (first + end) // 2
        return guard([index - as_index(starts[middle])], lambda: among(middle, end), lambda: among(first, middle))

    return among(0, len(starts))


def read_padded(read: Reader, at: Sequence[Index], shape: Sequence[Size], fill: Literal) -> Formula:
    """An element of an operand that has the value `fill` outside its shape."""
    inside = [bound for index, size in zip(at, shape, strict=True) for bound in (index, as_index(size - 1) - index)]
    return guard(inside, lambda: read(at), lambda: fill)


def identity(function: str, dtype: DType) -> Any:
    """What a reduction starts from."""
    if function in ("add", "mul"):
        return dtype.type(1 if function == "mul" else 0)
    if dtype.kind == "b":
        return np.bool_(function == "min")
    if dtype.kind == "f":
        return dtype.type(-np.inf if function == "max" else np.inf)
    limits = np.iinfo(dtype)
    return dtype.type(limits.min if function == "max" else limits.max)


@dataclass(frozen=True)
class Space:
    """Named dimensions, and the formula for one element of the result."""

    parallel: dict[str, int]
    """The result's axes."""
    body: Formula
    """The formula. It holds at most one `Reduce`; what surrounds it is the epilogue."""
    origins: Mapping[Formula, object] = field(default_factory=dict[Formula, object])
    """Where parts of the formula came from."""
    parallel_extents: Mapping[str, OpenSize] = field(default_factory=dict[str, OpenSize])
    """The run-time sizes of the result's open axes. `parallel` has their greatest."""

    @cached_property
    def nodes(self) -> list[Formula]:
        return list(self.body.walk())

    @cached_property
    def reduction(self) -> Reduce | None:
        return next((node for node in self.nodes if isinstance(node, Reduce)), None)

    @cached_property
    def partial_sum(self) -> PartialSum | None:
        return next((node for node in self.nodes if isinstance(node, PartialSum)), None)

    @property
    def reduced(self) -> dict[str, int]:
        return {} if self.reduction is None else self.reduction.sizes

    @property
    def sizes(self) -> dict[str, int]:
        return self.parallel | self.reduced

    @property
    def extents(self) -> dict[str, OpenSize]:
        """The run-time size of each open dimension, parallel or reduced."""
        return {**self.parallel_extents, **({} if self.reduction is None else self.reduction.extents)}

    @cached_property
    def reads(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read)]


def at_typical_size(space: Space, value_of: Callable[[Size], int] = typical) -> Space:
    """A space of fixed size that can stand for an open one in estimates. `value_of` gives each open size."""
    lookups = [node for node in space.nodes if isinstance(node, Lookup)]
    extents = space.extents | {node.variable: node.extent for node in lookups if node.extent is not None}
    names = {name for node in space.nodes for index in indices_of(node) for name in index.variables}
    if not extents and not any(isinstance(name, SizeName) for name in names):
        return space
    sizes = {name: max(1, value_of(size)) for name, size in extents.items()}
    variables = {name: Index.variable(name, size) for name, size in sizes.items()}

    def fixed(index: Index) -> Index:
        return at_typical_sizes(index).substitute(variables)

    @cache
    def rebuilt(node: Formula) -> Formula:
        match node:
            case Position():
                return replace(node, index=fixed(node.index))
            case Read():
                return replace(node, indices=tuple(map(fixed, node.indices)))
            case Apply():
                return replace(node, arguments=tuple(map(rebuilt, node.arguments)))
            case Guard():
                return Guard(
                    node.dtype, tuple(map(fixed, node.conditions)), rebuilt(node.then), rebuilt(node.otherwise)
                )
            case Lookup():
                size = sizes.get(node.variable, node.size)
                return Lookup(node.dtype, node.variable, size, rebuilt(node.position), rebuilt(node.body))
            case PartialSum():
                return replace(node, start=rebuilt(node.start), terms=tuple(map(rebuilt, node.terms)))
            case Reduce():
                reduced = {name: sizes.get(name, size) for name, size in node.sizes.items()}
                return Reduce(node.dtype, node.function, reduced, rebuilt(node.body))
            case _:
                return node

    return Space({name: sizes.get(name, size) for name, size in space.parallel.items()}, rebuilt(space.body))


def indices_of(node: Formula) -> tuple[Index, ...]:
    """The indices that a node itself depends on."""
    if isinstance(node, Read):
        return node.indices
    if isinstance(node, Guard):
        return node.conditions
    if isinstance(node, Position):
        return (node.index,)
    return ()


def reads(formula: Formula) -> list[Read]:
    """The distinct reads in a formula, from the left."""
    return [node for node in formula.walk() if isinstance(node, Read)]


def dot_factors(reduction: Reduce) -> tuple[Read, Read] | None:
    """The two operands of an int32 sum of products: of bytes and signed bytes, or of signed 16-bit words."""
    match reduction:
        case Reduce(function="add", body=Apply(function="mul", arguments=(Apply() as left, Apply() as right))):
            first, second = left.arguments[0], right.arguments[0]
            is_widened = left.function == right.function == "cast" and reduction.dtype == np.int32
            fits = (first.dtype.name, second.dtype.name) in (("uint8", "int8"), ("int8", "int8"), ("int16", "int16"))
            if is_widened and fits and isinstance(first, Read) and isinstance(second, Read):
                return first, second
            return None
        case _:
            return None


PAIR = 2
"""The steps of a sum of float products that a `dot` loop takes at a time."""


def float_factors(reduction: Reduce) -> tuple[Read, Read] | None:
    """The two operands of a sum of float32 products."""
    match reduction:
        case Reduce(function="add", body=Apply(function="mul", arguments=(Read() as first, Read() as second))):
            return (first, second) if reduction.dtype == np.float32 else None
        case _:
            return None
