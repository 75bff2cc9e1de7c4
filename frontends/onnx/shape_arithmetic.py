"""Following the arithmetic that exporters do on shapes, when some sizes are open.

Such a shape is a `graph.sizes`. What picks from it, joins it or computes with it is worked out here, on numpy arrays
whose items are sizes.
"""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.sizes import Size, dims_in, greatest, least, maximum, minimum, product
from ...algebra.space import DType
from ...dialects.common.tensors import Array, dtype_of, is_open, is_static, shape_of, size_of, sizes_of
from ...dialects.graph import (
    BroadcastOp,
    CastOp,
    ConcatOp,
    ElementwiseOp,
    GatherOp,
    Primitive,
    ReduceOp,
    SizesOp,
    ViewOp,
    constant_value,
    splat_value,
)
from ...errors import OpenSizeError

MOST_SIZES = 64
"""A longer tensor is data rather than a shape."""
_EXACT_IN_FLOAT32 = 1 << 24


def sizes_in(value: SSAValue) -> Array | None:
    """The elements as sizes, if the value is a `graph.sizes` or a short constant of whole numbers."""
    if isinstance(value.owner, SizesOp):
        return np.array(value.owner.of.data, object).reshape(shape_of(value))
    array = constant_value(value)
    if array is None or array.dtype.kind == "f" or array.size > MOST_SIZES:
        return None
    return array.astype(object)


def _divide(dividend: Size, divisor: Size) -> Size:
    """Division as ONNX has it, towards zero."""
    if divisor < 0:
        return -_divide(dividend, -divisor)
    if divisor == 0:
        return 0
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


def _remainder(dividend: Size, divisor: Size) -> Size:
    return 0 if divisor == 0 else dividend - _divide(dividend, divisor) * divisor


def _magnitude(size: Size) -> Size:
    return maximum(size, -size)


def _differs(first: Size, second: Size) -> bool:
    return bool(first - second)


def _is_equal(first: Size, second: Size) -> bool:
    return not _differs(first, second)


def _select(condition: bool, then: Size, otherwise: Size) -> Size:
    return then if condition else otherwise


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _divide,
    "rem": _remainder,
    "abs": _magnitude,
    "min": minimum,
    "max": maximum,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": _is_equal,
    "not_equal": _differs,
    "select": _select,
}
"""A comparison that the ranges do not decide raises `OpenSizeError`."""


def worked_out(op: Primitive) -> Array | None:
    """The result as an array of sizes, if it follows from open sizes and constants alone."""
    if isinstance(op, CastOp) and dtype_of(op.input).kind == "f":
        return _rounded(op) if dtype_of(op.result).kind == "i" else None
    if isinstance(op, ReduceOp) and is_open(op.input):
        return _counted(op)
    if not any(isinstance(value.owner, SizesOp) for value in op.inputs) or is_open(op.result):
        return None
    arrays = [array for value in op.inputs if (array := sizes_in(value)) is not None]
    if (
        op.name == "graph.select"
        and len(arrays) == 2
        and sizes_in(op.inputs[0]) is None
        and np.array_equal(arrays[0], arrays[1])
    ):
        return np.broadcast_to(arrays[0], op.shape)  # Mod chooses between equal remainders.
    if len(arrays) < len(op.inputs) or size_of(op.result) > MOST_SIZES or dtype_of(op.result).kind not in "ib":
        return None
    try:
        result = _evaluated(op, arrays)
    except OpenSizeError:
        return None
    return result if result is not None and _fits(result, dtype_of(op.result)) else None


def _counted(op: ReduceOp) -> Array | None:
    """The sum of one integer that is repeated along open axes, as a mask of ones is counted."""
    source = op.input.owner
    number = splat_value(source.input) if isinstance(source, BroadcastOp) else None
    if number is None or op.by.data != "add" or dtype_of(op.result) != np.int64 or is_open(op.result):
        return None
    total = product(sizes_of(op.input)[axis] for axis in op.axes.data) * int(number)
    sums = np.full(op.shape, total, object) if 0 < size_of(op.result) <= MOST_SIZES else None
    return sums if sums is not None and _fits(sums, dtype_of(op.result)) else None


def _evaluated(op: Primitive, arrays: list[Array]) -> Array | None:
    if isinstance(op, ViewOp | ConcatOp | GatherOp) and op.is_fixed:
        return op.evaluate(*arrays)
    if isinstance(op, CastOp):
        return arrays[0]
    if isinstance(op, ElementwiseOp) and op.FUNCTION in _FUNCTIONS:
        return np.array(np.frompyfunc(_FUNCTIONS[op.FUNCTION], len(arrays), 1)(*arrays), object)
    if isinstance(op, ReduceOp) and size_of(op.input):
        combine = np.frompyfunc(_FUNCTIONS[op.by.data], 2, 1)
        result = arrays[0]
        for axis in op.axes.data:
            result = combine.reduce(result, axis, keepdims=True)
        return result
    return None


def _fits(sizes: Array, dtype: DType) -> bool:
    """Whether the type holds every value that the sizes may have."""
    if dtype.kind == "b":
        return not dims_in(sizes.flat)
    limits = np.iinfo(dtype)
    return all(limits.min <= least(size) and greatest(size) <= limits.max for size in sizes.flat)


def _rounded(op: CastOp) -> Array | None:
    """Sizes that went through floats, as in `int(floor(float(width) * 0.5))`."""
    ratio = _ratio(op.input) if is_static(op.input) and 0 < size_of(op.input) <= MOST_SIZES else None
    if ratio is None:
        return None
    sizes = np.array(np.frompyfunc(_divide, 2, 1)(*ratio), object)
    return sizes if _fits(sizes, dtype_of(op.result)) else None


def _ratio(value: SSAValue) -> tuple[Array, int] | None:
    """Floats as sizes over one denominator, if they are computed from sizes without error that rounding could show."""
    op = value.owner
    if not isinstance(op, ElementwiseOp | ViewOp) or dtype_of(value) == np.float16 or not op.is_fixed:
        return None
    source = op.inputs[0]
    if isinstance(op, CastOp) and isinstance(source.owner, SizesOp):
        numerators, denominator = np.array(sizes_in(source), object), 1
    elif (inner := _ratio(source)) is None or size_of(source) != size_of(value):
        return None
    elif isinstance(op, ViewOp):
        numerators, denominator = op.evaluate(inner[0]), inner[1]
    elif (outer := _ratio_after(op, *inner)) is None:
        return None
    else:
        numerators, denominator = np.array(outer[0], object).reshape(op.shape), outer[1]
    is_exact = all(max(-least(size), greatest(size)) < _EXACT_IN_FLOAT32 for size in numerators.flat)
    return (numerators, denominator) if is_exact else None


def _ratio_after(op: ElementwiseOp, numerators: Array, denominator: int) -> tuple[Any, int] | None:
    if op.FUNCTION == "cast" or (op.FUNCTION in ("add", "sub") and splat_value(op.inputs[1]) == 0):
        return numerators, denominator
    if op.FUNCTION == "floor":
        return numerators // denominator, 1
    if op.FUNCTION == "ceil":
        return (numerators + (denominator - 1)) // denominator, 1
    number = splat_value(op.inputs[-1])
    # Only a power of two leaves a quotient exact. Any other has been rounded, and can only be made whole.
    if number is None or not 0 < number < _EXACT_IN_FLOAT32 or denominator.bit_count() > 1:
        return None
    factor = Fraction(float(number))
    if op.FUNCTION == "mul":
        return numerators * factor.numerator, denominator * factor.denominator
    if op.FUNCTION == "div":
        return numerators * factor.denominator, denominator * factor.numerator
    return None
