"""Which float tensors reach a discontinuous reader, so that a rewrite must not disturb their rounding.

    %c = graph.conv %x, %w          // exactly 0 over a region of zeros, but not by Winograd's method
    %r = graph.reshape %c
    %y = graph.less %zero, %r       // makes much of that difference

A reader's needs pass back through the ops before it, until one hides the difference: after adding a bias, for one,
nothing is near zero any more.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np
from xdsl.ir import Operation, SSAValue, Use

from ...dialects.common.tensors import Array, bounds_of, dtype_of
from ...dialects.graph import (
    ArgsortOp,
    CastOp,
    ContractionOp,
    ElementwiseOp,
    HostOp,
    LoopOp,
    QuantizeOp,
    ReduceOp,
    SetSizeOp,
    SoftmaxOp,
    StageOp,
    YieldOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.blocked import BlockedOp


class Need(Flag):
    NOTHING = 0
    NEAR_ZERO = auto()
    """Zero must stay zero, and a tiny number must keep its size: a logarithm or a division reads it."""
    LAST_BIT = auto()
    """Exact results must stay exact, and equal ones equal: a floor or a comparison reads them."""
    EVERYTHING = NEAR_ZERO | LAST_BIT


@dataclass(frozen=True)
class Disturbance:
    """How far a rewrite may move a value that is at or near zero, in terms of what hides or reveals that."""

    least_offset: float
    """Adding one number this large hides it."""
    least_bias: float
    """So does adding numbers that differ from channel to channel, if one is this large."""
    least_gain: float
    """Multiplying by a number this large reveals it."""
    comes_from_neighbours: bool
    """Whether it arises only beside larger values, so that a sum over a whole plane hides it."""


ROUNDING = Disturbance(least_offset=0.5, least_bias=1e-3, least_gain=1e4, comes_from_neighbours=True)
"""These errors grow with the data, so no epsilon is sure to hide them. The 1 of log(1 + x) does."""
FLUSHING = Disturbance(least_offset=1e-30, least_bias=1e-30, least_gain=1e25, comes_from_neighbours=False)
"""Taking denormal numbers for zero."""

_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_OWN_NEEDS = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rem", "bitcast"), Need.EVERYTHING),
    **dict.fromkeys(("sqrt", "log"), Need.NEAR_ZERO),
    # These jump, or end their domains, at numbers other than zero.
    **dict.fromkeys(("round", "asin", "acos", "acosh", "atanh"), Need.LAST_BIT),
}
_NONZERO_AT_ZERO = ("exp", "cos", "cosh", "acos", "round")
"""Or, for the last, constant around it."""

_COARSE_STEP = 2.0**-8
_LONGEST_BRANCH = 6
"""The depth, in ops, to which the two sides of a select are evaluated."""


class Sensitivity:
    """Answers on demand and remembers, so one instance serves a whole pass, while that rewrites the ops."""

    def __init__(self, disturbance: Disturbance = ROUNDING) -> None:
        self._disturbance = disturbance
        self._needs: dict[SSAValue, Need] = {}

    def of(self, value: SSAValue) -> Need:
        """What the readers of a value, near and far, need of it."""
        pending = [value]  # A chain can be longer than Python's stack is deep.
        while pending:
            current = pending.pop()
            if current in self._needs:
                continue
            unknown = [later for use in current.uses for later in _successors(use) if later not in self._needs]
            if unknown:
                pending += [current, *unknown]
            else:
                self._needs[current] = self._gather(current)
        return self._needs[value]

    def _gather(self, value: SSAValue) -> Need:
        need = Need.NOTHING
        for use in value.uses:
            need |= _own_need(use, self._disturbance)
            for later in _successors(use):
                if self._needs[later]:
                    need |= self._needs[later] & _passed_back(use, self._disturbance)
        return need


def sources_of_predicted_lengths(module: Operation) -> set[SSAValue]:
    """The values from which a length is computed, through however many layers.

    Such a length is a rounded number, and if that comes out otherwise, all that follows is different. A count of what
    passes a test is not predicted: it only gains or loses a marginal candidate.
    """
    found: set[SSAValue] = set()
    pending = [op.count for op in module.walk() if isinstance(op, SetSizeOp)]
    while pending:
        value = pending.pop()
        if value not in found and dtype_of(value).kind != "b":
            found.add(value)
            pending += _operands_of(value)
    return found


def may_be_exact(product: ContractionOp) -> bool:
    """Whether its sums can be free of rounding. Trained weights use all their bits, so theirs cannot."""
    weights = constant_value(product.inputs[1])
    return weights is None or not (weights % _COARSE_STEP).any()


def _successors(use: Use) -> Sequence[SSAValue]:
    """The values that a used value flows into, for as long as it is a float."""
    op, parent = use.operation, use.operation.parent_op()
    if isinstance(op, StageOp):
        return [op.regions[0].block.args[use.index]]
    if isinstance(op, LoopOp):
        return [*op.carried, *op.results]
    if isinstance(op, YieldOp) and parent is not None:
        return parent.results if isinstance(parent, LoopOp) else [parent.results[use.index]]
    if isinstance(op, ElementwiseOp | QuantizeOp) and dtype_of(op.result).kind != "f":
        return []
    return op.results


def _own_need(use: Use, disturbance: Disturbance) -> Need:
    """What an op needs of an operand, whatever becomes of its own result."""
    op = use.operation
    if isinstance(op, HostOp | ArgsortOp):
        return Need.EVERYTHING
    if isinstance(op, QuantizeOp):
        return Need.LAST_BIT
    if isinstance(op, YieldOp) and isinstance(loop := op.parent_op(), LoopOp):
        return _need_of_next_trip(loop, disturbance)
    if not isinstance(op, ElementwiseOp) or dtype_of(op.operands[use.index]).kind != "f":
        return Need.NOTHING
    if isinstance(op, CastOp):
        is_rounded = _function_of(op.operands[0]) == "round"
        return Need.NOTHING if dtype_of(op.result).kind == "f" or is_rounded else Need.EVERYTHING
    if op.FUNCTION in _COMPARISONS:
        return Need.NOTHING if _is_harmless_comparison(op) else Need.EVERYTHING
    if op.FUNCTION == "div" and (use.index == 1 or _is_guarded_by_epsilon(op.inputs[1], disturbance)):
        return Need.NEAR_ZERO
    if op.FUNCTION == "mul" and any(_largest(array) >= disturbance.least_gain for array in _constants(op)):
        return Need.NEAR_ZERO
    if op.FUNCTION == "pow" and use.index == 0:
        exponent = splat_value(op.inputs[1])
        return Need.NOTHING if exponent is not None and exponent >= 1 else Need.NEAR_ZERO
    return _OWN_NEEDS.get(op.FUNCTION, Need.NOTHING)


def _need_of_next_trip(loop: LoopOp, disturbance: Disturbance) -> Need:
    """A carried value may reach any reader in the body."""
    need = Need.NOTHING
    for op in loop.body.walk():
        if not isinstance(op, YieldOp):
            for index in range(len(op.operands)):
                need |= _own_need(Use(op, index), disturbance)
    return need


def _passed_back(use: Use, disturbance: Disturbance) -> Need:
    """Which of the needs on an op's result also hold for an operand."""
    op = use.operation
    if isinstance(op, ContractionOp):
        return Need.EVERYTHING if may_be_exact(op) else Need.NEAR_ZERO
    if isinstance(op, BlockedOp):
        return Need.NEAR_ZERO
    return Need.LAST_BIT if _leaves_zero(op, disturbance) else Need.EVERYTHING


def _leaves_zero(op: Operation, disturbance: Disturbance) -> bool:
    """Whether the op's result does not depend on how near to zero its operands are."""
    if isinstance(op, SoftmaxOp) or _is_softmax_denominator(op):
        return True
    if isinstance(op, ReduceOp) and op.by.data == "add":
        long_axes = [axis for axis in op.axes.data if bounds_of(op.input)[axis] > 1]
        return disturbance.comes_from_neighbours and len(long_axes) >= 2
    if not isinstance(op, ElementwiseOp):
        return False
    if op.FUNCTION in ("add", "sub"):
        return any(_is_offset(array, disturbance) for array in _constants(op))
    if op.FUNCTION in ("max", "larger"):
        return any((array >= disturbance.least_offset).all() for array in _constants(op))
    return op.FUNCTION in _NONZERO_AT_ZERO


def _is_guarded_by_epsilon(divisor: SSAValue, disturbance: Disturbance) -> bool:
    """Whether a divisor is x + epsilon or max(x, epsilon), which says that it is expected to come near zero."""
    op = divisor.owner
    if not isinstance(op, ElementwiseOp) or op.FUNCTION not in ("add", "max", "larger"):
        return False
    return any(_largest(array) < disturbance.least_offset for array in _constants(op))


def _is_offset(addend: Array, disturbance: Disturbance) -> bool:
    """Whether adding a constant moves every element clear of zero."""
    if addend.size == 0 or not addend.all():
        return False
    if addend.min() == addend.max():
        return _largest(addend) >= disturbance.least_offset
    return _largest(addend) >= disturbance.least_bias


def _largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def _is_softmax_denominator(op: Operation) -> bool:
    """sum(exp(x - max(x))) is at least 1."""
    if not isinstance(op, ReduceOp) or op.by.data != "add" or _function_of(op.input) != "exp":
        return False
    (exponent,) = _operands_of(op.input)
    if _function_of(exponent) != "sub":
        return False
    top = _operands_of(exponent)[1].owner
    return isinstance(top, ReduceOp) and top.by.data == "max"


def _is_harmless_comparison(test: ElementwiseOp) -> bool:
    """Whether it tests for NaN or infinity, or only joins the pieces of a continuous function, as in LeakyRelu."""
    left, right = test.inputs
    if left is right:
        return True
    x, threshold = (right, left) if constant_value(right) is None else (left, right)
    if (point := constant_value(threshold)) is None:
        return False
    if not np.isfinite(point).any():
        return True
    for use in test.result.uses:
        if not isinstance(use.operation, ElementwiseOp) or use.operation.FUNCTION != "select":
            return False
        first, second = (_value_at(side, x, point, _LONGEST_BRANCH) for side in use.operation.inputs[1:])
        if first is None or second is None or not np.allclose(first, second, atol=0):
            return False
    return True


def _value_at(value: SSAValue, x: SSAValue, point: Array, depth: int) -> Array | None:
    """What a value is when `x` equals `point`, if it is an elementwise function of `x` alone."""
    if value is x:
        return point
    if depth == 0 or not isinstance(value.owner, ElementwiseOp):
        return constant_value(value)
    arrays: list[Array] = []
    for operand in value.owner.inputs:
        if (array := _value_at(operand, x, point, depth - 1)) is None:
            return None
        arrays.append(array)
    return value.owner.evaluate(*arrays)


def _constants(op: Operation) -> Iterator[Array]:
    return (array for operand in op.operands if (array := constant_value(operand)) is not None)


def _function_of(value: SSAValue) -> str | None:
    return value.owner.FUNCTION if isinstance(value.owner, ElementwiseOp) else None


def _operands_of(value: SSAValue) -> Sequence[SSAValue]:
    return value.owner.operands if isinstance(value.owner, Operation) else ()
