"""Functions that processors lack, written in terms of those that they have.

The approximations are for float32, and work alike on scalars and vectors. Their coefficients are minimax fits of the
relative error. With rounding, each is within 5e-7 of the true value, relatively. `exp` gives 0 below 2e-38,
unless its kernel keeps denormals.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from ...algebra.codes import BYTE_BITS, WORD_BITS
from ...algebra.space import SIGNED_DOT, UNSIGNED_DOT, Apply, DType, Formula, Literal
from ...dialects.common.functions import BOOL, CONVERSIONS, apply
from ...targets.cpu import InstructionSet

HALF, FLOAT, INT32 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.int32)

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_EXP_RANGE = (-87.4, 89.4)
"""The arguments at which `_exp` reaches 0 and infinity."""
_TANH_LIMIT, _ERF_LIMIT = 9.02, 3.92
"""The arguments from which on each function is 1 in float32."""

# The coefficients of a polynomial for exp, and of a numerator and a denominator for the others. Constants come first.
_EXP = (1.0, 0.999999706, 0.499991473, 0.166676387, 0.0418982322, 0.00829025907)
_TANH = (
    (0.999999979, 0.133797169, 0.00349403337, 2.05834632e-05, 1.33190496e-08),
    (1.0, 0.467130321, 0.0258710686, 0.000328309096, 7.76200975e-07),
)
_ERF = (
    (1.12837915, 0.190407399, 0.0527488512, 0.00376565847, 0.000284883917, 2.05008332e-06),
    (1.0, 0.502076905, 0.114109502, 0.0149692992, 0.00116254608, 3.80917367e-05),
)


def _polynomial(x: Formula, coefficients: Sequence[float]) -> Formula:
    """A polynomial, by Horner's rule. The first coefficient is the constant."""
    value: Formula = Literal(x.dtype, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = apply("fma", value, x, coefficient)
    return value


def _clamp(x: Formula, low: float, high: float) -> Formula:
    """`x` limited to a range. NaN passes through."""
    return apply("smaller", high, apply("larger", low, x))


def _bitcast(x: Formula, dtype: DType) -> Formula:
    return Apply(dtype, "bitcast", (x,))


def _exp(x: Formula) -> Formula:
    """2**(n - 1) * 2 * exp(r), where x = n * ln 2 + r. The clamp makes the first factor 0 or infinity at the ends."""
    x = _clamp(x, *_EXP_RANGE)
    # Adding this rounds to a whole number, and leaves the biased exponent of 2**(n - 1) in the low bits.
    rounder = 1.5 * 2**_MANTISSA_BITS + (_EXPONENT_BIAS - 1)
    rounded = apply("fma", x, np.log2(np.e), rounder)
    n = apply("sub", rounded, rounder)
    ln2_head = 355 / 512  # Few enough bits that its product with n is exact.
    r = apply("fma", n, ln2_head - np.log(2), apply("fma", n, -ln2_head, x))
    scale = _bitcast(apply("mul", _bitcast(rounded, INT32), 2**_MANTISSA_BITS), FLOAT)
    return apply("mul", _polynomial(r, [2 * coefficient for coefficient in _EXP]), scale)


def _exp_with_denormals(x: Formula) -> Formula:
    """Where the result may be denormal, exp(x + 32) * exp(-32). The sum is exact, and the product rounds only once."""
    shift = 32
    is_tiny = apply("less", x, -2 * shift)
    shifted = _exp(apply("select", is_tiny, apply("add", x, shift), x))
    return apply("select", is_tiny, apply("mul", shifted, np.exp(-shift)), shifted)


def _odd_ratio(limit: float, above: Sequence[float], below: Sequence[float]) -> Callable[[Formula], Formula]:
    """x * above(x**2) / below(x**2), for an odd function that is 1 from `limit` on."""

    def ratio(x: Formula) -> Formula:
        x = _clamp(x, -limit, limit)
        square = apply("mul", x, x)
        return _clamp(apply("div", apply("mul", x, _polynomial(square, above)), _polynomial(square, below)), -1, 1)

    return ratio


_APPROXIMATIONS = {"exp": _exp, "tanh": _odd_ratio(_TANH_LIMIT, *_TANH), "erf": _odd_ratio(_ERF_LIMIT, *_ERF)}


def _extreme(function: str, a: Formula, b: Formula) -> Formula:
    """The maximum or minimum. It is NaN if either operand is, though the hardware heeds only its second."""
    if a.dtype == BOOL:
        return apply("or" if function == "max" else "and", a, b)
    if isinstance(b, Literal):
        a, b = b, a
    chosen = apply("larger" if function == "max" else "smaller", a, b)
    may_be_nan = a.dtype.kind == "f" and not (isinstance(a, Literal) and not np.isnan(a.value))
    return apply("select", apply("not_equal", a, a), a, chosen) if may_be_nan else chosen


def _absolute(x: Formula) -> Formula:
    if x.dtype.kind == "u":
        return x
    if x.dtype.kind != "f":
        return apply("larger", x, apply("neg", x))
    bits = np.dtype(f"i{x.dtype.itemsize}")
    return _bitcast(apply("and", _bitcast(x, bits), np.iinfo(bits).max), x.dtype)


def _cast(x: Formula, dtype: DType) -> Formula | None:
    """A conversion in steps that processors have, or None if it is one."""
    if x.dtype == dtype == HALF:
        return x
    if HALF in (x.dtype, dtype) and FLOAT not in (x.dtype, dtype):
        return x.cast(FLOAT).cast(dtype)
    if dtype == BOOL:
        return apply("not_equal", x, 0)
    integers = [side for side in (x.dtype, dtype) if side.kind != "f"]
    if len(integers) == 1 and integers[0].itemsize < INT32.itemsize:
        return x.cast(INT32).cast(dtype)
    if isinstance(x, Apply) and (x.function, x.dtype, dtype) == ("round", FLOAT, INT32):
        return Apply(dtype, "round_to_int", x.arguments)
    return None


def _byte_dot(first: Formula, second: Formula, is_signed: bool) -> Formula:
    """The sum of the products of two words' bytes. `is_signed` is about those of the first."""

    def byte(word: Formula, bit: int, is_signed: bool) -> Formula:
        highest = WORD_BITS - BYTE_BITS
        signed = apply("shift_right", apply("shift_left", word, highest - bit), highest)
        return signed if is_signed else apply("and", signed, 0xFF)

    bits = range(0, WORD_BITS, BYTE_BITS)
    products = [apply("mul", byte(first, bit, is_signed), byte(second, bit, True)) for bit in bits]
    return reduce(partial(apply, "add"), products)


def _is_small_whole(limit: Literal) -> bool:
    return float(limit.value).is_integer() and abs(limit.value) <= 2**_MANTISSA_BITS


def _round_saturating(x: Formula) -> Formula:
    """The rounding of `x`, with what it can take over of a clamp to whole numbers, which is quicker on integers."""
    match x:
        case Apply(function="smaller", arguments=(Apply(function="larger") as floored, Literal() as high)):
            inner, low = floored.arguments
            if isinstance(low, Literal) and _is_small_whole(low) and _is_small_whole(high):
                # A NaN must become the lower limit, and the rounding makes it 0.
                if low.value == 0:
                    rounded = apply("larger", Apply(INT32, "round_saturating", (inner,)), 0)
                else:
                    rounded = Apply(INT32, "round_saturating", (floored,))
                return apply("smaller", rounded, int(high.value))
        case _:
            pass
    return Apply(INT32, "round_saturating", (x,))


def expand(formula: Apply, isa: InstructionSet, keeps_denormals: bool) -> Formula | None:
    """A simpler formula for the same value, unless the function is one that C has."""
    function, arguments = formula.function, formula.arguments
    if function not in (*CONVERSIONS, "select") and arguments[0].dtype == HALF:
        return apply(function, *(argument.cast(FLOAT) for argument in arguments)).cast(formula.dtype)
    match function:
        case "cast":
            return _cast(arguments[0], formula.dtype)
        case "max" | "min":
            return _extreme(function, *arguments)
        case "round_to_int" if isa.has_saturating_rounding:
            return _round_saturating(*arguments)
        case _ if function in (UNSIGNED_DOT, SIGNED_DOT):
            return _byte_dot(arguments[0], arguments[1], function == SIGNED_DOT)
        case "abs":
            return _absolute(*arguments)
        case "exp" if keeps_denormals and formula.dtype == FLOAT:
            return _exp_with_denormals(*arguments)
        case "fma" if not isa.fused_multiply_add:
            return apply("add", apply("mul", *arguments[:2]), arguments[2])
        case _ if function in _APPROXIMATIONS and formula.dtype == FLOAT:
            return _APPROXIMATIONS[function](*arguments)
        case _:
            return None
