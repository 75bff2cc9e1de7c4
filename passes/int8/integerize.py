"""Turns the float ops between a dequantize and a quantize into integer ops, whoever chose the scales.

    %x = graph.dequantize %bytes, %x_scale, %x_zero
    %sums = graph.conv %x, (graph.dequantize %int8_weights, ...)
    %y = graph.quantize (graph.max (graph.add %sums, %bias), %0), %y_scale, %y_zero

becomes

    %sums = graph.conv %bytes, %int8_weights fill X_ZERO
    %y = graph.requantize %sums, %int32_bias, %multipliers zero Y_ZERO low Y_ZERO high 255

A layer that no quantize follows ends in a dequantize of its sums. What has no integer form stays as it is,
unless the target has a vector unit. Then each run of such ops, like a softmax or a norm, becomes one `graph.vector`.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from ...dialects.common.module import has_target, target_of
from ...dialects.common.tensors import Array, bounds_of, dtype_of, room_of, sizes_of
from ...dialects.graph import (
    ConcatOp,
    ConstantOp,
    ContractionOp,
    ConvOp,
    DequantizeOp,
    ElementwiseOp,
    GraphBuilder,
    MatmulOp,
    PadOp,
    Primitive,
    QuantizeOp,
    SoftmaxOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.builder import folded
from ...dialects.graph.integer import FLOAT32, TABLE_ENTRIES, LookupOp, RequantizeOp, is_byte
from ...dialects.graph.primitive import broadcast_shapes
from ...targets.target import Target
from ..rewriting import is_partitioned
from .integer_forms import IntegerForm, Term, clamp_of, compact, derive, wide_contraction
from .quantize_grid import BYTE_STEPS, Grid
from .quantize_plan import picks_elements
from .vector_forms import VectorForms, row_axis
from .words import is_returned

Table = tuple[SSAValue, Array]
"""Bytes, and the value that each of the 256 leads to."""

_LARGEST_POWER = 2**24
"""The bound on the entries of a softmax's table of powers. float32 holds every integer up to this."""


@dataclass(frozen=True)
class IntegerizePass(ModulePass):
    name = "integerize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_partitioned(op):
            return
        quantized_blocks = dict.fromkeys(inner.parent for inner in op.walk() if _concerns_activations(inner))
        for block in quantized_blocks:
            if block is not None:
                with np.errstate(all="ignore"):
                    _Integerizer(block, target_of(op) if has_target(op) else None).run()


def _concerns_activations(op: Operation) -> bool:
    """Whether an op rounds a tensor, or dequantizes one that is not constant. Without such, nothing can be integer."""
    return isinstance(op, QuantizeOp) or (isinstance(op, DequantizeOp) and constant_value(op.input) is None)


def _builder(op: Operation) -> GraphBuilder:
    return GraphBuilder(Builder(InsertPoint.before(op)), op.location)


def _erase_unused(block: Block) -> None:
    for op in reversed(list(block.ops)):
        if isinstance(op, Primitive | ConstantOp) and not op.result.uses:
            block.erase_op(op)


class _Integerizer:
    """Builds the integer twin of every float op that has one, then keeps those that a quantize needs."""

    def __init__(self, block: Block, target: Target | None):
        self.block = block
        self.for_mla = target is not None and target.accelerator is not None
        self.vector = VectorForms(self._form) if target is not None and target.has_vector_unit else None
        self.forms: dict[SSAValue, IntegerForm] = {}
        self.tables: dict[SSAValue, Table] = {}
        self.rounded: dict[tuple[SSAValue, Grid], SSAValue | None] = {}
        """The answers of `_on_grid`."""

    def run(self) -> None:
        ops = [op for op in self.block.ops if isinstance(op, Primitive) and room_of(op.result)]
        for op in ops:
            if isinstance(op, QuantizeOp):
                self._replace_quantize(op)
            elif dtype_of(op.result) == FLOAT32 and (form := self._derive(op)):
                self.forms[op.result] = form
            elif isinstance(op, ConvOp | MatmulOp) and (product := wide_contraction(_builder(op), op, self._form)):
                op.result.replace_all_uses_with(product)
            elif self.vector is not None and dtype_of(op.result) == FLOAT32:
                self.vector.follow(_builder(op), op)
            if table := self._table(op):
                self.tables[op.result] = table
        for op in reversed(ops):
            if not op.result.uses:
                self.block.erase_op(op)
            elif (floats := self._returned_floats(op)) is not None:
                op.result.replace_all_uses_with(floats)
                self.block.erase_op(op)
            elif isinstance(op, ContractionOp) and op.result in self.forms:
                self._dequantize_sums(op)
        _erase_unused(self.block)

    def _derive(self, op: Primitive) -> IntegerForm | None:
        """A vector unit takes the reductions of rows and the products of two tensors, which then need no form."""
        if self.vector is not None and op.is_fixed:
            is_product = isinstance(op, ElementwiseOp) and op.FUNCTION == "mul"
            if row_axis(op) is not None or (is_product and all(map(self.vector.reads_integers, op.inputs))):
                return None
        return derive(_builder(op), op, self._form, self.for_mla)

    def _returned_floats(self, op: Primitive) -> SSAValue | None:
        """An output that is not rounded, from the vector unit, if that spares the host more than a dequantize."""
        if self.vector is None or not op.is_fixed:
            return None
        form = self.forms.get(op.result) if isinstance(op, ElementwiseOp) else None
        terms = () if form is None or form.term is not None else form.terms
        finishes_sums = any(isinstance(term.value.owner, ContractionOp) for term in terms)
        is_program = op.result in self.vector and self.vector.reads_integers(op.result)
        if not (finishes_sums or is_program) or not is_returned(op.result):
            return None
        return self.vector.as_floats(_builder(op), op.result)

    def _form(self, value: SSAValue) -> IntegerForm | None:
        array = constant_value(value)
        return self.forms.get(value) if array is None else IntegerForm((), array)

    def _bytes(self, value: SSAValue) -> tuple[SSAValue, Grid] | None:
        """The bytes that a float tensor is simply dequantized from, and their grid."""
        term = self._term(value)
        if term is None or term.grid is None or sizes_of(term.value) != sizes_of(value):
            return None
        return term.value, term.grid

    def _term(self, value: SSAValue) -> Term | None:
        return self.forms[value].term if value in self.forms else None

    def _table(self, op: Primitive) -> Table | None:
        """An op's result as a function of one tensor of bytes, if it is one."""
        if isinstance(op, ElementwiseOp):
            return self._applied_table(op)
        if (found := self._bytes(op.result)) is None:
            return None
        integers, grid = found
        return (integers, grid.table()) if constant_value(integers) is None else None

    def _applied_table(self, op: ElementwiseOp) -> Table | None:
        """Evaluates the op on its operands' tables, if these are of the same bytes and the rest are numbers."""
        sources = {self.tables[value][0] for value in op.inputs if value in self.tables}
        if len(sources) != 1:
            return None
        arrays: list[Array] = []
        for value in op.inputs:
            if value in self.tables:
                arrays.append(self.tables[value][1])
                continue
            form = self._form(value)
            number = None if form is None else form.constant
            if number is None or number.ndim > 0:
                return None
            arrays.append(number.astype(dtype_of(value)))
        return sources.pop(), op.evaluate(*arrays)

    def _replace_quantize(self, op: QuantizeOp) -> None:
        x, scale, zero = op.input, splat_value(op.scale), splat_value(op.zero)
        if (array := folded(op)) is not None:
            op.result.replace_all_uses_with(_builder(op).constant(array))
        elif dtype_of(x) == FLOAT32 and scale is not None and zero is not None and 0 < scale < np.inf:
            grid = Grid(float(scale), int(zero), dtype_of(op.result))
            if (integers := self._on_grid(x, grid)) is not None:
                op.result.replace_all_uses_with(integers)
            elif grid.dtype == np.int16 and (clamp := clamp_of(x, "min", "max")):
                # ONNX gives NaN no integer. Taking it to the clamp's low end lets the clamp prove that sums fit.
                build, (unclamped, (low, high)) = _builder(op), clamp
                op.operands[0] = build.apply("smaller", build.apply("larger", unclamped, low), high)

    def _on_grid(self, value: SSAValue, grid: Grid) -> SSAValue | None:
        """What quantizing a float tensor would give, computed in integers."""
        op = value.owner
        if not isinstance(op, Primitive) or op.parent is not self.block:
            return None
        if (value, grid) not in self.rounded:
            build = _builder(op)
            integers = self._compute(build, op, grid)
            self.rounded[value, grid] = None if integers is None else build.broadcast(integers, op.result_sizes)
        return self.rounded[value, grid]

    def _compute(self, build: GraphBuilder, op: Primitive, grid: Grid) -> SSAValue | None:
        """Builds an op's result on a grid, by the first way that applies: moving, requantizing, a table, a program."""
        form = self.forms.get(op.result)
        is_narrow = form is not None and len(form.terms) == 1 and is_byte(form.terms[0].value)
        is_program = self.vector is not None and op.result in self.vector
        if picks_elements(op) and not is_narrow and not is_program and (moved := self._move_bytes(build, op, grid)):
            return moved
        if form is not None and (requantized := _requantize(build, form, grid)) is not None:
            return requantized
        if form is None and op.result in self.tables:
            x, table = self.tables[op.result]
            return build.add(LookupOp(x, build.constant(grid.quantize(table))))
        if self.vector is not None and op.is_fixed and (is_program or form is not None):
            return self.vector.on_grid(build, op.result, grid)
        if isinstance(op, SoftmaxOp) and (found := self._bytes(op.inputs[0])):
            return _softmax(build, *found, op.axis.data, grid)
        return None

    def _move_bytes(self, build: GraphBuilder, op: Primitive, grid: Grid) -> SSAValue | None:
        """Rounds the operands of an op that picks elements, and runs it on the bytes. That changes no result."""
        floats = op.inputs if isinstance(op, ConcatOp) else op.inputs[:1]
        found = [self._on_grid(value, grid) for value in floats]
        if not any(found):
            return None
        parts = [part or _quantize(build, value, grid) for part, value in zip(found, floats, strict=True)]
        if isinstance(op, PadOp):
            return build.pad(parts[0], op.before.data, op.after.data, grid.quantize(op.fill_value))
        return build.add(op.rebuilt([*parts, *op.inputs[len(parts) :]]))

    def _dequantize_sums(self, op: Primitive) -> None:
        """Replaces a layer that no quantize follows, with its bias and constant factors, by its dequantized sums."""
        term, *corrections = self.forms[op.result].terms
        while not corrections:
            user = op.result.get_user_of_unique_use()
            if not isinstance(user, ElementwiseOp) or user.result_sizes != op.result_sizes:
                break
            later = self._term(user.result)
            if later is None or later.value is not term.value:
                break
            op, term = user, later
        build = _builder(op)
        parts = [_dequantize(build, each) for each in (term, *corrections)]
        op.result.replace_all_uses_with(reduce(lambda a, b: build.apply("add", a, b), parts))


def _dequantize(build: GraphBuilder, term: Term) -> SSAValue:
    shape = np.broadcast_shapes(np.shape(term.multiplier), np.shape(term.bias))
    steps = build.broadcast(term.value, broadcast_shapes(sizes_of(term.value), shape))
    scale, zero = build.constant(term.multiplier, FLOAT32), build.constant(-term.bias, np.int32)
    return build.add(DequantizeOp(steps, scale, zero))


def _quantize(build: GraphBuilder, x: SSAValue, grid: Grid) -> SSAValue:
    if (array := constant_value(x)) is not None:
        return build.constant(grid.quantize(array))
    return build.add(QuantizeOp(x, build.constant(grid.scale, FLOAT32), build.constant(grid.zero, grid.dtype)))


def _requantize(build: GraphBuilder, form: IntegerForm, grid: Grid) -> SSAValue | None:
    """A form's value on a grid, unless its clamp would differ from channel to channel there."""
    if (constant := form.constant) is not None:
        return build.constant(grid.quantize(constant))
    ends = [compact(grid.quantize(bound)) for bound in form.bounds]
    if any(end.ndim for end in ends):
        return None
    low, high = map(int, ends)
    unclamped = IntegerForm(form.terms, form.offset).term
    if high - low == BYTE_STEPS and unclamped is not None and unclamped.grid == grid:
        return unclamped.value
    operands: list[SSAValue] = []
    for term in form.terms:
        operands += (
            term.value,
            build.constant(term.bias, np.int32),
            build.constant(term.multiplier / grid.scale, FLOAT32),
        )
    if form.offset.any():
        operands.append(build.constant(form.offset / grid.scale, FLOAT32))
    return build.add(RequantizeOp(operands, grid.dtype, grid.zero, low, high))


def _softmax(build: GraphBuilder, x: SSAValue, source: Grid, axis: int, grid: Grid) -> SSAValue:
    """The softmax of bytes, on a grid. The powers are integers from a table, so their sum is exact in any order."""
    peak = min(_LARGEST_POWER, np.iinfo(np.int32).max // bounds_of(x)[axis])
    table = build.constant(np.rint(peak * np.exp(-source.scale * np.arange(TABLE_ENTRIES))), np.int32)
    distances = build.apply("sub", build.cast(build.reduce(x, "max", [axis]), np.uint8), build.cast(x, np.uint8))
    powers = build.add(LookupOp(distances, table))
    multiplier = build.apply("div", 1 / grid.scale, build.cast(build.reduce(powers, "add", [axis]), FLOAT32))
    limits, operands = np.iinfo(grid.dtype), [powers, build.constant(0, np.int32), multiplier]
    return build.add(RequantizeOp(operands, grid.dtype, grid.zero, limits.min, limits.max))
