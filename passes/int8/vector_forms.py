"""Following float ops that have no integer form, so that a run of them becomes one `graph.vector`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import frexp

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...dialects.common.tensors import dtype_of, rank_of, shape_of
from ...dialects.graph import (
    ElementwiseOp,
    GraphBuilder,
    Primitive,
    ReduceOp,
    SoftmaxOp,
    VectorOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.integer import FLOAT32
from .integer_forms import FormOf, IntegerForm
from .quantize_grid import Grid
from .quantize_plan import is_constant
from .vector_expressions import Assembly, Expression, Node

_FUNCTIONS: dict[str, Callable[..., Expression]] = {
    "add": Expression.plus,
    "sub": Expression.minus,
    "neg": Expression.negated,
    "mul": Expression.times,
    "div": Expression.over,
    "max": partial(Expression.limited, opcode="max"),
    "larger": partial(Expression.limited, opcode="max"),
    "min": partial(Expression.limited, opcode="min"),
    "smaller": partial(Expression.limited, opcode="min"),
    "abs": Expression.absolute,
    "sqrt": partial(Expression.applied, "sqrt"),
    "exp": Expression.exp,
    "tanh": Expression.tanh,
    "erf": Expression.erf,
}
_COMPARISONS = ("less", "less_equal")
_EXPONENTS = (-1, -0.5, 0.5, 2, 3, 4)
_SPARE_SCALE, _SPARE_SHIFT = 3.0, 1.0
"""Any that are not 1 and 0. A program is judged with the instruction that its rounding will add."""


def row_axis(op: Operation) -> int | None:
    """The axis of a softmax, or the last axis if an op reduces that alone. The array reduces the others."""
    if isinstance(op, SoftmaxOp):
        return op.axis.data
    if isinstance(op, ReduceOp) and op.by.data != "mul" and op.axes.data == (rank_of(op.result) - 1,):
        return op.axes.data[0]
    return None


def has_instructions(op: Operation) -> bool:
    """Whether a vector unit can compute a float op, or a comparison of floats that a `select` reads."""
    if not isinstance(op, Primitive) or not op.is_fixed or dtype_of(op.inputs[-1]) != FLOAT32:
        return False
    if not isinstance(op, ElementwiseOp):
        return row_axis(op) is not None
    if op.FUNCTION == "pow":
        return splat_value(op.inputs[1]) in _EXPONENTS
    return op.FUNCTION in _FUNCTIONS or op.FUNCTION in ("select", *_COMPARISONS)


def _comparison(condition: SSAValue) -> ElementwiseOp | None:
    op = condition.owner
    return op if isinstance(op, ElementwiseOp) and op.FUNCTION in _COMPARISONS and has_instructions(op) else None


def float_operands(op: Primitive) -> list[SSAValue]:
    """The floats that an op reads. A `select` also reads what its condition compares."""
    compared = _comparison(op.inputs[0])
    return [value for value in (*(compared.inputs if compared else ()), *op.inputs) if dtype_of(value) == FLOAT32]


def _power(x: Expression, exponent: float) -> Expression:
    if exponent < 0:
        return Expression.constant(1.0).over(_power(x, -exponent))
    if exponent < 1:
        return Expression.applied("sqrt", x)
    return reduce(Expression.times, [x] * int(exponent))


def _of_form(form: IntegerForm) -> Expression:
    total = Expression.constant(form.offset)
    for term in form.terms:
        steps = Expression.of(Node.loaded(term.value))
        total = total.plus(steps.affine(term.multiplier, term.bias * term.multiplier))
    for opcode, bound in zip(("max", "min"), form.bounds, strict=True):
        if np.isfinite(bound).any():
            total = total.limited(Expression.constant(bound), opcode)
    return total


def _built(build: GraphBuilder, assembly: Assembly, dtype: np.dtype[np.generic]) -> SSAValue:
    inputs = [build.constant(x) if isinstance(x, np.ndarray) else x for x in assembly.inputs]
    return build.add(VectorOp(inputs, assembly.program, dtype, assembly.axis))


class VectorForms:
    """The expressions of the float tensors that come from integers, or from a reduction, by a vector unit's ops."""

    def __init__(self, form_of: FormOf):
        self._form_of = form_of
        self._expressions: dict[SSAValue, Expression] = {}
        self._from_integers: set[SSAValue] = set()

    def __contains__(self, value: SSAValue) -> bool:
        return value in self._expressions

    def reads_integers(self, value: SSAValue) -> bool:
        form = self._form_of(value)
        return value in self._from_integers or (form is not None and form.constant is None)

    def follow(self, build: GraphBuilder, op: Primitive) -> None:
        """Give an op's result its expression. If that is too long for one program, the operands get their own."""
        operands = float_operands(op)
        is_from_integers = any(map(self.reads_integers, operands))
        is_wanted = is_from_integers or row_axis(op) is not None or any(value in self for value in operands)
        if not is_wanted or not has_instructions(op) or all(map(is_constant, operands)):
            return
        while True:
            expression = self._derive(build, op)
            if expression is None:
                return
            if expression.affine(_SPARE_SCALE, _SPARE_SHIFT).stored(0, 1, rounds=False).fits:
                break
            if not self._store_longest(build, operands):
                return
        self._expressions[op.result] = expression
        if is_from_integers:
            self._from_integers.add(op.result)

    def on_grid(self, build: GraphBuilder, value: SSAValue, grid: Grid) -> SSAValue | None:
        """What quantizing a float tensor would give, if it has an expression or a form."""
        limits = np.iinfo(grid.dtype)
        steps = self._expression(value).affine(1 / grid.scale)
        has_exact_ties = frexp(grid.scale)[0] == 0.5
        if has_exact_ties and grid.zero % 2:  # ONNX adds the zero point after rounding to even.
            steps = steps.rounded()
        assembly = steps.affine(1.0, grid.zero).stored(float(limits.min), float(limits.max), rounds=True)
        return _built(build, assembly, grid.dtype) if assembly.fits else None

    def as_floats(self, build: GraphBuilder, value: SSAValue) -> SSAValue | None:
        assembly = self._expression(value).stored(-np.inf, np.inf, rounds=False)
        return build.broadcast(_built(build, assembly, FLOAT32), shape_of(value)) if assembly.fits else None

    def _expression(self, value: SSAValue) -> Expression:
        """A tensor that has neither an expression nor a form is loaded as it is."""
        if value in self:
            return self._expressions[value]
        form = self._form_of(value)
        if form is None:
            return Expression.of(Node.loaded(value))
        return _of_form(form) if form.constant is None else Expression.constant(form.constant)

    def _store_longest(self, build: GraphBuilder, operands: Sequence[SSAValue]) -> bool:
        """Let the operand with the most instructions be a tensor of floats. Returns whether there was one."""
        computed = {x: self._expression(x).computed for x in operands if self._expression(x).node is not None}
        lengths = {x: len(Assembly(node, 0, 1).program) for x, node in computed.items() if node.opcode != "load"}
        longest = max(lengths, key=lengths.__getitem__, default=None)
        if longest is None or (floats := self.as_floats(build, longest)) is None:
            return False
        self._expressions[longest] = Expression.of(Node.loaded(floats, computed[longest].peak))
        return True

    def _derive(self, build: GraphBuilder, op: Primitive) -> Expression | None:
        if isinstance(op, ElementwiseOp) and op.FUNCTION == "select":
            return self._selected(build, *op.inputs)
        x, *others = map(self._expression, op.inputs)
        if isinstance(op, ElementwiseOp):
            return _power(x, float(others[0].shift)) if op.FUNCTION == "pow" else _FUNCTIONS[op.FUNCTION](x, *others)
        axis, shape = row_axis(op), shape_of(op.inputs[0])
        assert axis is not None
        axis -= len(shape)
        if len(x.computed.shape) < -axis or x.computed.shape[axis] != shape[axis]:
            return None
        if not isinstance(op, ReduceOp):
            return x.softmax(axis)
        if op.by.data == "min":
            return x.negated().row_max(axis).negated()
        return x.row_sum(axis) if op.by.data == "add" else x.row_max(axis)

    def _selected(self, build: GraphBuilder, condition: SSAValue, then: SSAValue, otherwise: SSAValue) -> Expression:
        choices = [self._expression(then), self._expression(otherwise)]
        if compared := _comparison(condition):
            sides = [self._expression(value) for value in compared.inputs]
            if compared.FUNCTION == "less_equal":  # a <= b is the opposite of b < a
                sides, choices = sides[::-1], choices[::-1]
            sign = sides[0].minus(sides[1])
        elif (known := constant_value(condition)) is not None:
            sign = Expression.constant(-known.astype(np.float32))
        else:
            sign = Expression.of(Node.loaded(build.cast(condition, np.uint8))).negated()
        return Expression.applied("pick", sign, *choices)
