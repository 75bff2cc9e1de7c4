"""afe's elementwise functions and dot products as ops of `arith`, `math` and `vector`.

Where MLIR leaves a result undefined, as for a division by zero, extra ops give the one that afe defines.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...errors import ModelError
from ...targets.cpu import DotProduct
from .writer import FunctionWriter, MlirType, Value

_IN_MATH = (
    *("fma", "sqrt", "exp", "log", "log1p", "erf", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
_FLOAT_OPS = {
    "add": "arith.addf",
    "sub": "arith.subf",
    "mul": "arith.mulf",
    "div": "arith.divf",
    "rem": "arith.remf",
    "neg": "arith.negf",
    "pow": "math.powf",
    "round": "math.roundeven",
    **{name: f"math.{name}" for name in _IN_MATH},
}
_INTEGER_OPS = {
    "add": "arith.addi",
    "sub": "arith.subi",
    "mul": "arith.muli",
    "and": "arith.andi",
    "or": "arith.ori",
    "xor": "arith.xori",
}
_PREDICATES = {
    "equal": {"f": "oeq", "i": "eq", "u": "eq", "b": "eq"},
    "not_equal": {"f": "une", "i": "ne", "u": "ne", "b": "ne"},
    "less": {"f": "olt", "i": "slt", "u": "ult"},
    "less_equal": {"f": "ole", "i": "sle", "u": "ule"},
}
"""By function, and by numpy's kind of the operands."""


def apply_function(writer: FunctionWriter, function: str, operands: Sequence[Value], result: MlirType) -> Value:
    """Write a row of the table of functions, or a conversion."""
    first = operands[0]
    direct_ops = _FLOAT_OPS if first.type.dtype.kind == "f" else _INTEGER_OPS
    if function in direct_ops:
        return writer.apply(direct_ops[function], *operands)
    if function in _PREDICATES:
        return compare(writer, function, *operands)
    if function in _COMPOSED:
        return _COMPOSED[function](writer, *operands)
    if function == "cast":
        return cast(writer, first, result)
    if function == "round_to_int":
        return cast(writer, writer.apply("math.roundeven", first), result)
    if function == "bitcast":
        return writer.convert("arith.bitcast", first, result)
    raise ModelError(f"the function {function} has no form in upstream MLIR: use --emit c")


def compare(writer: FunctionWriter, function: str, a: Value, b: Value | int) -> Value:
    kind = a.type.dtype.kind
    op = "arith.cmpf" if kind == "f" else "arith.cmpi"
    other = b if isinstance(b, Value) else writer.constant(b, a.type)
    name = writer.define(f"{op} {_PREDICATES[function][kind]}, {a}, {other} : {a.type}")
    return Value(name, a.type.with_dtype(np.bool_))


def cast(writer: FunctionWriter, value: Value, type: MlirType) -> Value:
    source, target = value.type.dtype, type.dtype
    if str(value.type) == str(type):
        return Value(value.name, type)
    if target.kind == "b":
        return compare(writer, "not_equal", value, 0)
    is_wider = source.kind == "b" or target.itemsize > source.itemsize
    if source.kind == target.kind == "f":
        op = "extf" if is_wider else "truncf"
    elif source.kind == "f":
        op = "fptosi" if target.kind == "i" else "fptoui"
    elif target.kind == "f":
        op = "sitofp" if source.kind == "i" else "uitofp"
    elif is_wider:
        op = "extsi" if source.kind == "i" else "extui"
    else:
        op = "trunci"
    return writer.convert(f"arith.{op}", value, type)


def _select(writer: FunctionWriter, condition: Value, then: Value, otherwise: Value) -> Value:
    name = writer.define(f"arith.select {condition}, {then}, {otherwise} : {condition.type}, {then.type}")
    return Value(name, then.type)


def _larger(writer: FunctionWriter, a: Value, b: Value) -> Value:
    return _select(writer, compare(writer, "less", b, a), a, b)


def _smaller(writer: FunctionWriter, a: Value, b: Value) -> Value:
    return _select(writer, compare(writer, "less", a, b), a, b)


def _negate(writer: FunctionWriter, a: Value) -> Value:
    return writer.apply("arith.subi", writer.constant(0, a.type), a)


def _invert(writer: FunctionWriter, a: Value) -> Value:
    return writer.apply("arith.xori", a, writer.constant(-1, a.type))


def _safe_divisor(writer: FunctionWriter, b: Value) -> tuple[Value, Value]:
    """Whether `b` is 0 or, if it is signed, -1, which can trap; and `b` with 1 in the place of those."""
    may_trap = compare(writer, "equal", b, 0)
    if b.type.dtype.kind == "i":
        may_trap = writer.apply("arith.ori", may_trap, compare(writer, "equal", b, -1))
    return may_trap, _select(writer, may_trap, writer.constant(1, b.type), b)


def _divide(writer: FunctionWriter, a: Value, b: Value) -> Value:
    may_trap, divisor = _safe_divisor(writer, b)
    quotient = writer.apply("arith.divsi" if a.type.dtype.kind == "i" else "arith.divui", a, divisor)
    return _select(writer, may_trap, writer.apply("arith.muli", a, b), quotient)  # The product is 0 or -a.


def _remainder(writer: FunctionWriter, a: Value, b: Value) -> Value:
    _, divisor = _safe_divisor(writer, b)
    return writer.apply("arith.remsi" if a.type.dtype.kind == "i" else "arith.remui", a, divisor)


def _power(writer: FunctionWriter, base: Value, exponent: Value) -> Value:
    """Square and multiply, for each bit of the exponent."""
    type = base.type
    zero, one = writer.constant(0, type), writer.constant(1, type)
    results = writer.fresh("power")
    product, square, rest = (Value(writer.fresh(hint), type) for hint in ("product", "square", "rest"))
    bits = f"{writer.fresh('bit')} = {writer.index(0)} to {writer.index(8 * type.dtype.itemsize)}"
    carried = f"iter_args({product} = {one}, {square} = {base}, {rest} = {exponent}) -> ({type}, {type}, {type})"
    with writer.region(f"{results}:3 = scf.for {bits} step {writer.index(1)} {carried}"):
        is_set = compare(writer, "not_equal", writer.apply("arith.andi", rest, one), 0)
        next_product = _select(writer, is_set, writer.apply("arith.muli", product, square), product)
        next_square, next_rest = writer.apply("arith.muli", square, square), writer.apply("arith.shrui", rest, one)
        writer.line(f"scf.yield {next_product}, {next_square}, {next_rest} : {type}, {type}, {type}")
    power = Value(f"{results}#0", type)
    if type.dtype.kind == "u":
        return power
    is_unit = writer.apply("arith.ori", compare(writer, "equal", base, 1), compare(writer, "equal", base, -1))
    is_fraction = writer.apply("arith.andi", compare(writer, "less", exponent, 0), _invert(writer, is_unit))
    return _select(writer, is_fraction, zero, power)


def _is_shift_in_range(writer: FunctionWriter, bits: Value) -> Value:
    unsigned = Value(bits.name, bits.type.with_dtype(f"u{bits.type.dtype.itemsize}"))
    return compare(writer, "less", unsigned, 8 * bits.type.dtype.itemsize)


def _shift_left(writer: FunctionWriter, a: Value, b: Value) -> Value:
    return _select(writer, _is_shift_in_range(writer, b), writer.apply("arith.shli", a, b), writer.constant(0, a.type))


def _shift_right(writer: FunctionWriter, a: Value, b: Value) -> Value:
    is_in_range = _is_shift_in_range(writer, b)
    if a.type.dtype.kind == "u":
        return _select(writer, is_in_range, writer.apply("arith.shrui", a, b), writer.constant(0, a.type))
    sign_bit = writer.constant(8 * a.type.dtype.itemsize - 1, a.type)
    return writer.apply("arith.shrsi", a, _select(writer, is_in_range, b, sign_bit))


_COMPOSED: dict[str, Callable[..., Value]] = {
    "select": _select,
    "larger": _larger,
    "smaller": _smaller,
    "neg": _negate,
    "not": _invert,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
}
"""The functions that take more than one op. Those that floats have in `_FLOAT_OPS` are for integers here."""


def dot_product(writer: FunctionWriter, dot: DotProduct, sums: Value, activations: Value, weights: Value) -> Value:
    """Add to each lane of `sums` the products of the narrow integers packed in that lane of the factors."""

    def unpacked(words: Value, dtype: str) -> Value:
        narrow = MlirType(np.dtype(dtype), words.type.width * words.type.dtype.itemsize // np.dtype(dtype).itemsize)
        return cast(writer, writer.convert("vector.bitcast", words, narrow), narrow.with_dtype(np.int32))

    products = writer.apply("arith.muli", unpacked(activations, dot.activations), unpacked(weights, dot.weights))
    totals = _add_neighbours(writer, products)
    if dot.saturates_pairs:
        limits = np.iinfo(np.int16)
        totals = writer.apply("arith.maxsi", totals, writer.constant(limits.min, totals.type))
        totals = writer.apply("arith.minsi", totals, writer.constant(limits.max, totals.type))
    if dot.sums_halves:
        type = MlirType(np.dtype(np.int16), totals.type.width)
        halves = writer.apply("arith.addi", writer.convert("vector.bitcast", sums, type), cast(writer, totals, type))
        return writer.convert("vector.bitcast", halves, sums.type)
    while totals.type.width > sums.type.width:
        totals = _add_neighbours(writer, totals)
    return writer.apply("arith.addi", sums, totals)


def _add_neighbours(writer: FunctionWriter, vector: Value) -> Value:
    """Half as many lanes, each the sum of an even lane and the next."""
    type = vector.type

    def every_second_lane(first: int) -> Value:
        lanes = list(range(first, type.width, 2))
        name = writer.define(f"vector.shuffle {vector}, {vector} {lanes} : {type}, {type}")
        return Value(name, MlirType(type.dtype, len(lanes)))

    return writer.apply("arith.addi", every_second_lane(0), every_second_lane(1))


def pack(writer: FunctionWriter, vectors: Sequence[Value], result: MlirType, interleaves: bool) -> Value:
    """Vectors of i32 as one of a narrower type, to which they are clamped."""
    wide, limits = vectors[0].type, np.iinfo(result.dtype)

    def shuffle(first: Value, second: Value, lanes: list[int]) -> Value:
        text = f"vector.shuffle {first}, {second} {lanes} : {first.type}, {second.type}"
        return Value(writer.define(text), MlirType(wide.dtype, len(lanes)))

    joined = vectors[0]
    for vector in vectors[1:]:
        joined = shuffle(joined, vector, list(range(joined.type.width + wide.width)))
    places = np.arange(joined.type.width).reshape(len(vectors), -1)
    joined = shuffle(joined, joined, np.resize(places.T if interleaves else places, result.width).tolist())
    floored = writer.apply("arith.maxsi", joined, writer.constant(limits.min, joined.type))
    clamped = writer.apply("arith.minsi", floored, writer.constant(limits.max, joined.type))
    return writer.convert("arith.trunci", clamped, result)
