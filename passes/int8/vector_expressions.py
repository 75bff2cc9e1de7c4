"""Float tensors, described by the vector instructions that compute them.

Constant arithmetic is only noted, as a scale and a shift, so a chain of it costs one instruction, and often none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import log2

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.vector import LONGEST_ROW, REDUCTIONS, Instruction, Program, Register, Source, schedule
from ...dialects.common.tensors import Array, Shape, dtype_of, shape_of
from ...dialects.graph.vector_arithmetic import LARGEST_TERM
from .integer_forms import compact

_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 leaves it no fraction."""
_LOG2_E = float(np.log2(np.e))
_ERF_AS_TANH = (1.128379, 0.100912)
"""erf(x) is within 4e-4 of tanh(a x + b x^3)."""
_POWER_STEPS = 2.0**24
"""A softmax adds up its powers, of which the greatest is 1, in units of this part of 1."""
_DEEPEST_MASK = 2.0**127
"""A score that is masked with the lowest float is raised to minus this, so that its exponent does not overflow."""
_LEAST_PEAK = 2.0**-90
_CANCELLED = 1e-6
"""Two shifts whose sum is this share of their sizes differ only by the rounding of a constant."""
_SAFE_SCALES = (2.0**-40, 2.0**40)
"""Beyond these, a value that is kept without its scale might leave the range of float32."""

Input = SSAValue | Array
"""What a program loads: a tensor, or a constant."""


@dataclass(frozen=True, eq=False)
class Node:
    """The result of one instruction."""

    opcode: str
    sources: "tuple[Node | float, ...]"
    shape: Shape
    peak: float = np.inf
    """No element is larger, whatever the model's inputs."""
    row_axes: frozenset[int] = frozenset()
    """Those of all the reductions that lead to it, counted from the last, which is -1."""
    input: Input | None = None

    @staticmethod
    def loaded(input: Input, peak: float = np.inf) -> "Node":
        if isinstance(input, np.ndarray):
            return Node("load", (), input.shape, float(np.abs(input).max()), input=input.astype(np.float32))
        if dtype_of(input).kind in "iu" and dtype_of(input).itemsize <= 2:
            peak = float(np.iinfo(dtype_of(input)).max + 1)
        return Node("load", (), shape_of(input), peak, input=input)

    @staticmethod
    def of(opcode: str, *operands: "Node | Array | float", axis: int | None = None) -> "Node":
        """A reduction takes an axis, counted from the last."""
        sources = tuple(map(_source, operands))
        nodes = [source for source in sources if isinstance(source, Node)]
        shape = list(np.broadcast_shapes(*(node.shape for node in nodes)))
        peak = _peak(opcode, [source.peak if isinstance(source, Node) else abs(source) for source in sources])
        row_axes = frozenset[int]().union(*(node.row_axes for node in nodes))
        if axis is not None:
            peak *= shape[axis] if opcode == "row_sum" else 1
            shape[axis], row_axes = 1, row_axes | {axis}
        return Node(opcode, sources, tuple(shape), peak, row_axes)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


def _source(operand: Node | Array | float) -> Node | float:
    """One number is a part of the instruction, and any other constant is loaded."""
    if isinstance(operand, Node):
        return operand
    array = compact(operand)
    return Node.loaded(array) if array.ndim else float(np.float32(array))


def _peak(opcode: str, peaks: Sequence[float]) -> float:
    if opcode in ("mad", "row_sum") and np.isfinite(peaks).all():
        return peaks[0] * peaks[1] + sum(peaks[2:])
    return max(peaks) if opcode in ("max", "min", "pick", "row_max") else np.inf


@dataclass(frozen=True, eq=False)
class Expression:
    """node * scale + shift. With no node it is a constant."""

    node: Node | None
    scale: Array
    shift: Array

    @staticmethod
    def of(node: Node) -> "Expression":
        return Expression(node, np.ones(()), np.zeros(()))

    @staticmethod
    def constant(value: Array | float) -> "Expression":
        return Expression(None, np.zeros(()), compact(value).astype(np.float64))

    @staticmethod
    def applied(opcode: str, *operands: "Expression") -> "Expression":
        return Expression.of(Node.of(opcode, *(operand.value for operand in operands)))

    @cached_property
    def value(self) -> Node | Array:
        """With the scale and the shift applied. A product takes them in, if that spares an instruction."""
        node, is_unscaled = self.node, bool((self.scale == 1).all())
        if node is None:
            return self.shift
        if is_unscaled and not self.shift.any():
            return node
        match node.opcode, node.sources:
            case "mad", (left, right, 0.0) if is_unscaled:
                return Node.of("mad", left, right, self.shift)
            case "mad", (Node() as left, Node() as right, 0.0) if right.size < left.size and not self.scale.ndim:
                return Node.of("mad", left, Node.of("mad", right, self.scale, 0.0), self.shift)
            case "mad", (Node(opcode="mad", sources=(x, float(a), float(b))), Node() as right, 0.0) if self._is_tame:
                # ((x * a + b) * right) * scale + shift = (x * (a * scale) + b * scale) * right + shift
                return Node.of("mad", Node.of("mad", x, a * self.scale, b * self.scale), right, self.shift)
            case _:
                return Node.of("mad", node, self.scale, self.shift)

    @property
    def computed(self) -> Node:
        return self.value if isinstance(self.value, Node) else Node.loaded(self.value)

    @property
    def is_rising(self) -> bool:
        """Whether it is its node times one positive number, plus another."""
        return not self.scale.ndim and not self.shift.ndim and 0 < float(self.scale) < np.inf

    def _plain(self) -> "Expression":
        return self if self.node is None else Expression.of(self.computed)

    def affine(self, factor: Array | float, addend: Array | float = 0.0) -> "Expression":
        if self.node is None:
            return Expression.constant(self.shift * factor + addend)
        scale, shift = compact(self.scale * factor), compact(self.shift * factor + addend)
        if np.isnan(scale).any() or np.isnan(shift).any():  # from 0 times infinity
            return Expression.of(Node.of("mad", self.value, factor, addend))
        return Expression(self.node, scale, shift)

    def plus(self, other: "Expression") -> "Expression":
        if self.node is None or other.node is None:
            return other.affine(1.0, self.shift) if self.node is None else self.affine(1.0, other.shift)
        shift = self.shift + other.shift
        is_cancelled = np.abs(shift) < _CANCELLED * (np.abs(self.shift) + np.abs(other.shift))
        shift = compact(np.where(is_cancelled, 0, shift))
        # The larger scale stays outside, so that no node grows: a mask has the greatest float in it.
        outer, inner = sorted((self, other), key=lambda x: -float(np.abs(x.scale).min()))
        assert outer.node is not None
        assert inner.node is not None
        if not outer.scale.all():
            return self._plain().plus(other._plain())
        return Expression(Node.of("mad", inner.node, inner.scale / outer.scale, outer.node), outer.scale, shift)

    def negated(self) -> "Expression":
        return self.affine(-1.0)

    def minus(self, other: "Expression") -> "Expression":
        return self.plus(other.negated())

    def times(self, other: "Expression") -> "Expression":
        if self.node is None or other.node is None:
            return other.affine(self.shift) if self.node is None else self.affine(other.shift)
        factors = [x if x._is_plain_multiple else x._plain() for x in (self, other)]
        left, right = sorted((x.node for x in factors if x.node is not None), key=lambda node: -node.size)
        return Expression.of(Node.of("mad", left, right, 0.0)).affine(factors[0].scale * factors[1].scale)

    @property
    def _is_plain_multiple(self) -> bool:
        return not self.shift.any() and self._is_tame

    @property
    def _is_tame(self) -> bool:
        """Whether its scale is one number, and neither tiny nor huge."""
        least, most = _SAFE_SCALES
        return not self.scale.ndim and least < abs(float(self.scale)) < most

    def over(self, other: "Expression") -> "Expression":
        """A divisor that is repeated, as along a row, is turned into a factor."""
        if other.node is None:
            return self.affine(1 / other.shift)
        if self.node is not None and other.computed.size < self.computed.size:
            return self.times(Expression.applied("div", Expression.constant(1.0), other))
        return Expression.applied("div", self, other)

    def limited(self, other: "Expression", opcode: str) -> "Expression":
        """The `max` or the `min` of the two."""
        if self.node is None and other.node is not None:
            return other.limited(self, opcode)
        if self.node is None or other.node is not None or not self.is_rising:
            return Expression.applied(opcode, self, other)
        return Expression(Node.of(opcode, self.node, (other.shift - self.shift) / self.scale), self.scale, self.shift)

    def rounded(self) -> "Expression":
        """To the nearest integer, and the even one at a tie. It is right up to 2^22, and keeps its sign beyond."""
        return self._plain().affine(1.0, _ROUNDER)._plain().affine(1.0, -_ROUNDER)

    def absolute(self) -> "Expression":
        return Expression.applied("max", self, self.negated())

    def exp(self) -> "Expression":
        return Expression.applied("exp2", self.affine(_LOG2_E))

    def tanh(self) -> "Expression":
        return Expression.constant(-2.0).over(self.affine(2.0).exp().affine(1.0, 1.0)).affine(1.0, 1.0)

    def erf(self) -> "Expression":
        """As 1 - 2 / (1 + 2^y), where y is a cubic that takes in the factors of `tanh` and `exp`."""
        linear, cubic = (2 * _LOG2_E * coefficient for coefficient in _ERF_AS_TANH)
        x = self._plain()
        power = Expression.applied("exp2", x.times(x.times(x).affine(cubic, linear)))
        return Expression.constant(-2.0).over(power.affine(1.0, 1.0)).affine(1.0, 1.0)

    def row_sum(self, axis: int) -> "Expression":
        """The terms are rounded to the finest unit that holds the largest: by a bound, or else in its own row."""
        x = self if self.is_rising else self._plain()
        assert x.node is not None
        length = x.node.shape[axis]
        if _LEAST_PEAK < x.node.peak < np.inf:
            steps = 2.0 ** np.floor(log2(LARGEST_TERM / x.node.peak))
            total = Expression.of(Node.of("row_sum", x.node, steps, axis=axis)).affine(1 / steps)
        else:
            largest = Node.of("row_max", Expression.of(x.node).absolute().value, axis=axis)
            unit = Expression.of(Node.of("max", largest, _LEAST_PEAK)).affine(1 / LARGEST_TERM)._plain()
            total = Expression.of(Node.of("row_sum", x.node, Node.of("div", 1.0, unit.value), axis=axis)).times(unit)
        return total.affine(x.scale, x.shift * length)

    def row_max(self, axis: int) -> "Expression":
        x = self if self.is_rising else self._plain()
        assert x.node is not None
        return Expression(Node.of("row_max", x.node, axis=axis), x.scale, x.shift)

    def softmax(self, axis: int) -> "Expression":
        """A row in which all is masked gives zeros, if the mask is minus infinity, or is not known and overflows."""
        x = self if self.is_rising else self._plain()
        assert x.node is not None
        slope = x.scale * _LOG2_E
        scores = x.node
        if _DEEPEST_MASK < scores.peak * slope < np.inf:
            scores = Node.of("max", scores, -_DEEPEST_MASK / slope)
        less_greatest = Node.of("mad", Node.of("row_max", scores, axis=axis), -slope, 0.0)
        powers = Node.of("exp2", Node.of("mad", scores, slope, less_greatest))
        total = Node.of("max", Node.of("row_sum", powers, _POWER_STEPS, axis=axis), 1.0)
        return Expression.of(Node.of("mad", powers, Node.of("div", _POWER_STEPS, total), 0.0))

    def stored(self, low: float, high: float, rounds: bool) -> "Assembly":
        """The program that stores it between two bounds. Those take in the clamps that it ends with."""
        x = self
        while x.node is not None and x.is_rising and x.node.opcode in ("max", "min"):
            inner, limit = x.node.sources
            if isinstance(limit, Node) or not isinstance(inner, Node) or np.isnan(limit):
                break
            end = np.clip(limit * x.scale + x.shift, low, high)
            end = float(np.rint(end) if rounds else np.float32(end))
            low, high = (end, high) if x.node.opcode == "max" else (low, end)
            x = Expression(inner, x.scale, x.shift)
        return Assembly(x.computed, low, high)


class Assembly:
    """The instructions that lead to a node, each once, and the store of it."""

    def __init__(self, result: Node, low: float, high: float):
        self.result = result
        self.inputs: list[Input] = []
        self._instructions: list[Instruction] = []
        self._registers: dict[Node | tuple[object, ...], Register] = {}
        stored = self._register(result)
        self.program: Program = (*self._instructions, Instruction("store", 0, (stored, low, high)))

    def _register(self, node: Node) -> Register:
        if node not in self._registers:
            sources: tuple[Source, ...] = tuple(self._register(x) if isinstance(x, Node) else x for x in node.sources)
            number = 0 if node.input is None else self._input_number(node.input)
            key = node.opcode, sources, number
            if key not in self._registers:
                self._registers[key] = Register(len(self._instructions))
                self._instructions.append(Instruction(node.opcode, len(self._instructions), sources, number))
            self._registers[node] = self._registers[key]
        return self._registers[node]

    def _input_number(self, input: Input) -> int:
        for number, known in enumerate(self.inputs):
            if known is input:
                return number
            if isinstance(known, np.ndarray) and isinstance(input, np.ndarray) and np.array_equal(known, input):
                return number
        self.inputs.append(input)
        return len(self.inputs) - 1

    @cached_property
    def _shapes(self) -> list[Shape]:
        return [x.shape if isinstance(x, np.ndarray) else shape_of(x) for x in self.inputs]

    @cached_property
    def _space(self) -> Shape:
        return np.broadcast_shapes(*self._shapes)

    @property
    def axis(self) -> int | None:
        """That of its rows, counted from the first, if it reduces."""
        return next((len(self._space) + axis for axis in self.result.row_axes), None)

    @property
    def fits(self) -> bool:
        """Whether a vector unit can run it as one routine."""
        if len(self.result.row_axes) > 1:
            return False
        varies = [True] * len(self.inputs)
        for axis in self.result.row_axes:
            row = self._space[axis]
            varies = [len(shape) >= -axis and shape[axis] == row for shape in self._shapes]
            reduced = (
                node.sources[0] for node in self._registers if isinstance(node, Node) and node.opcode in REDUCTIONS
            )
            if row > LONGEST_ROW or any(isinstance(x, Node) and x.shape[axis] != row for x in reduced):
                return False
        return schedule(self.program, varies) is not None
