"""What each instruction of a vector unit computes: the one definition that the interpreter and CPU kernels share.

Registers hold float32, and every step is rounded on its own. Whatever would depend on an order or on a library is done
in integers: sums are exact, and `exp2` is a polynomial in fixed point. So the simulator and the RTL give the same bits.
"""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import SSAValue

from ...algebra.vector import Instruction, Register
from ..common.functions import evaluate
from ..common.tensors import Array
from .builder import GraphBuilder
from .elementwise import BitcastOp

LARGEST_TERM = 2.0**30
"""A `row_sum` clamps its terms to this size."""

_LOWEST = float(np.finfo(np.float32).min)
_FRACTION_BITS, _MANTISSA_BITS, _EXPONENT_BIAS = 16, 23, 127
_POWER_COEFFICIENTS = (2564, 7416, 22788)
"""Of f^3, f^2 and f in 2^f - 1, times 2^15. They add up to 1, and leave a relative error under 1.5e-4."""
_COEFFICIENT_BITS = 15

T = TypeVar("T")


class Tensors(Protocol[T]):
    """The steps from which the instructions are made, on arrays or on IR values."""

    def constant(self, value: float, dtype: DTypeLike) -> T: ...

    def apply(self, function: str, *operands: T | float) -> T:
        """Numbers take the type of the last tensor among the operands."""
        ...

    def cast(self, x: T, dtype: DTypeLike) -> T: ...

    def bitcast(self, x: T, dtype: DTypeLike) -> T: ...

    def reduce(self, x: T, by: str, axes: Sequence[int]) -> T: ...


class OnArrays:
    """Computes each step at once."""

    def constant(self, value: float, dtype: DTypeLike) -> Array:
        return np.asarray(value, dtype)

    def apply(self, function: str, *operands: Array | float) -> Array:
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, np.ndarray))
        arrays = [x if isinstance(x, np.ndarray) else np.asarray(x, dtype) for x in operands]
        return evaluate(function, np.dtype(bool) if function == "less" else dtype, *arrays)

    def cast(self, x: Array, dtype: DTypeLike) -> Array:
        return x.astype(dtype)

    def bitcast(self, x: Array, dtype: DTypeLike) -> Array:
        return x.view(dtype)

    def reduce(self, x: Array, by: str, axes: Sequence[int]) -> Array:
        return (np.add if by == "add" else np.maximum).reduce(x, tuple(axes), keepdims=True)


class OnValues(GraphBuilder):
    """Builds an op for each step."""

    def bitcast(self, x: SSAValue, dtype: DTypeLike) -> SSAValue:
        return self.add(BitcastOp(x, dtype))


def run(on: Tensors[T], instructions: Sequence[Instruction], inputs: Sequence[T], axis: int, dtype: np.dtype[Any]) -> T:
    """What some instructions store, as a tensor of this type. The inputs have one rank, and rows lie along `axis`."""
    registers: dict[int, T] = {}

    def sources(instruction: Instruction) -> list[T]:
        return [
            registers[x.number] if isinstance(x, Register) else on.constant(x, np.float32) for x in instruction.sources
        ]

    *steps, store = instructions
    for instruction in steps:
        if instruction.opcode == "load":
            registers[instruction.target] = on.cast(inputs[instruction.input], np.float32)
        else:
            registers[instruction.target] = _compute(on, instruction.opcode, sources(instruction), axis)
    if dtype.kind == "f":
        return _clamped(on, *sources(store))
    return on.cast(_rounded(on, *sources(store)), dtype)


def _compute(on: Tensors[T], opcode: str, sources: Sequence[T], axis: int) -> T:
    match opcode, sources:
        case "mad", (a, b, c):
            return on.apply("add", on.apply("mul", a, b), c)
        case "max", (a, b):
            return on.apply("larger", a, b)
        case "min", (a, b):
            return on.apply("smaller", a, b)
        case "pick", (a, b, c):
            return on.apply("select", on.apply("less", a, 0), b, c)
        case "exp2", (a,):
            return _power_of_two(on, a)
        case "row_sum", (a, b):
            terms = _rounded(on, on.apply("mul", a, b), -LARGEST_TERM, LARGEST_TERM)
            return on.cast(on.reduce(on.cast(terms, np.int64), "add", [axis]), np.float32)
        case "row_max", (a,):  # In any order this is the same, as it passes over NaN, and makes -0 into 0.
            return on.apply("add", on.reduce(on.apply("larger", a, _LOWEST), "max", [axis]), 0)
        case _:  # div and sqrt, which IEEE 754 rounds correctly
            return on.apply(opcode, *sources)


def _clamped(on: Tensors[T], x: T, low: T | float, high: T | float) -> T:
    """NaN gives `low`."""
    return on.apply("smaller", on.apply("larger", x, low), high)


def _rounded(on: Tensors[T], x: T, low: T | float, high: T | float) -> T:
    """The nearest int32 between two bounds, with ties to even."""
    return on.cast(on.apply("round", _clamped(on, x, low, high)), np.int32)


def _power_of_two(on: Tensors[T], x: T) -> T:
    """The whole part of x becomes the exponent, and a cubic in its fraction the mantissa. From -127 down it is 0."""
    one = 1 << _FRACTION_BITS
    fixed = _rounded(on, on.apply("mul", x, one), -_EXPONENT_BIAS * one, _EXPONENT_BIAS * one)
    fraction = on.apply("and", fixed, one - 1)
    highest, *others = _POWER_COEFFICIENTS
    total = on.apply("mul", fraction, highest)
    for coefficient in others:
        total = on.apply("mul", on.apply("add", on.apply("shift_right", total, _FRACTION_BITS), coefficient), fraction)
    mantissa = on.apply("shift_right", total, _FRACTION_BITS + _COEFFICIENT_BITS - _MANTISSA_BITS)
    exponent = on.apply("add", on.apply("shift_right", fixed, _FRACTION_BITS), _EXPONENT_BIAS)
    return on.bitcast(on.apply("or", on.apply("shift_left", exponent, _MANTISSA_BITS), mantissa), np.float32)
