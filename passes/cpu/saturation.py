"""Leave the clamp of a rounding to the instructions that narrow its result, which saturate at no cost.

%c = smaller(larger(%x, -3.0), 252.0)                  %i = cast(round(%x)) + 3
%y = cast(cast(round(%c)) + 3) : ui8          ->       %y = cast(smaller(larger(%i, 0), 255)) : ui8
"""

from math import inf

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.common.tensors import dtype_of, sizes_of
from ...dialects.graph import CastOp, ElementwiseOp, GraphBuilder, constant_value, splat_value
from ...targets.cpu import PACKED_TYPES
from ..rewriting import rule
from .value_ranges import MAX_DEPTH, whole_range

SAFE_MAGNITUDE = 2**30
"""Floats up to this size round to int32, with room for a zero point and for the errors of their own arithmetic."""


def _magnitude(value: SSAValue, depth: int = MAX_DEPTH) -> float:
    """A bound on the size of a tensor's floats. It is not finite if they may be infinite or NaN."""
    if (array := constant_value(value)) is not None:
        return float(np.abs(array).max(initial=0))
    op = value.owner
    if isinstance(op, ElementwiseOp) and op.FUNCTION in ("add", "mul") and depth > 0:
        left, right = (_magnitude(operand, depth - 1) for operand in op.inputs)
        bound = left + right if op.FUNCTION == "add" else left * right
        return bound if bound <= float(np.finfo(np.float32).max) / 2 else inf
    known = whole_range(op.inputs[0] if isinstance(op, CastOp) else value)
    return inf if known is None else max(-known.low, known.high)


def _with_number(value: SSAValue, function: str) -> tuple[SSAValue, float] | None:
    """The x and the number, if a value is `function(x, number)`."""
    op = value.owner
    if not isinstance(op, ElementwiseOp) or function != op.FUNCTION or (number := splat_value(op.inputs[1])) is None:
        return None
    return op.inputs[0], float(number)


def _clamped_floats(steps: SSAValue) -> tuple[SSAValue, float, float] | None:
    """The float32 x and the limits, if some integers are round(smaller(larger(x, low), high))."""
    cast = steps.owner
    rounding = cast.inputs[0].owner if isinstance(cast, CastOp) else None
    if not isinstance(rounding, ElementwiseOp) or rounding.FUNCTION != "round":
        return None
    capped = _with_number(rounding.inputs[0], "smaller")
    floored = None if capped is None else _with_number(capped[0], "larger")
    if capped is None or floored is None or dtype_of(floored[0]) != np.float32:
        return None
    return floored[0], floored[1], capped[1]


@rule(CastOp)
def saturate(op: CastOp, build: GraphBuilder) -> SSAValue | None:
    """Clamp rounded integers to the type that they are narrowed to. Limits that this repeats go, if nothing wraps."""
    dtype, wide = dtype_of(op.result), op.inputs[0]
    if dtype.name not in PACKED_TYPES or dtype_of(wide) != np.int32:
        return None
    steps, zero = _with_number(wide, "add") or (wide, 0)
    if (clamp := _clamped_floats(steps)) is None:
        return None
    (x, low, high), limits = clamp, np.iinfo(dtype)
    if not limits.min <= low + zero <= high + zero <= limits.max or abs(zero) > -np.iinfo(np.int16).min:
        return None
    if sizes_of(x) == sizes_of(wide) and _magnitude(x) <= SAFE_MAGNITUDE:
        if low + zero > limits.min:
            x = build.apply("larger", x, low)
        if high + zero < limits.max:
            x = build.apply("smaller", x, high)
        wide = build.cast(build.apply("round", x), np.int32)
        if zero != 0:
            wide = build.apply("add", wide, int(zero))
    saturated = build.apply("smaller", build.apply("larger", wide, limits.min), limits.max)
    return build.cast(saturated, dtype)
