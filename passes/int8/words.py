"""Which tensors to round to 16 bits, on a target with a vector unit.

The vector unit runs the ops that stay in float, but what passes between it and the array should be integers, and no
wider than it must be. So a tensor is rounded to words where a layer's sums meet such an op, where a program's result is
moved, pooled or shared, where a 16-bit layer reads it, and where it is a large output.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from math import prod

import numpy as np
from xdsl.builder import Builder
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from ...algebra.vector import MOST_INSTRUCTIONS
from ...dialects.common.tensors import bounds_of, dtype_of, room_of
from ...dialects.graph import (
    ConcatOp,
    ContractionOp,
    DequantizeOp,
    ElementwiseOp,
    GraphBuilder,
    PoolOp,
    Primitive,
    QuantizeOp,
    ViewOp,
)
from ...dialects.graph.integer import FLOAT32
from .quantize_grid import HALF_OF_INT32, WEIGHT_STEPS, WIDEST_REACH, WORD_REACH, Grid
from .quantize_plan import Precision, Role, activations, is_constant, is_mask, picks_elements, role_of
from .vector_forms import float_operands, has_instructions, row_axis

_LARGE_OUTPUT = 1 << 12
"""An output of fewer elements leaves the MLA unrounded, as that costs little."""
_LEAST_WORD_WEIGHT_STEPS = 1 << 10
"""What a layer with 16-bit weights leaves them, if it can, when its input takes more bits."""


@dataclass(frozen=True)
class Span:
    """The least and the greatest value that calibration saw in a tensor."""

    low: float
    high: float
    is_even: bool = False
    """Whether its channels are known to be alike enough in size that one grid of words serves them all."""


class _Held(Enum):
    """How an integer stage has a float tensor."""

    OUTSIDE = auto()
    """Not at all."""
    STORED = auto()
    """As integers in memory."""
    SCALED = auto()
    """As a linear function of such, perhaps clamped."""
    SUMS = auto()
    """As the same of a layer's sums, which are not in memory."""
    PROGRAM = auto()
    MOVED = auto()
    """As elements that are picked from any of the last three, or joined."""


def _users(value: SSAValue) -> list[Operation]:
    users = dict.fromkeys(use.operation for use in value.uses)
    return [op for op in users if not op.results or any(result.uses for result in op.results)]


def _is_move(op: object) -> bool:
    return isinstance(op, Primitive) and picks_elements(op) and row_axis(op) is None


def _keeps_grid(op: Operation) -> bool:
    return isinstance(op, ViewOp) or (isinstance(op, PoolOp) and picks_elements(op))


def is_returned(value: SSAValue) -> bool:
    """Whether a tensor is only an output, once its elements have been moved about."""
    return all(not op.results or (_is_move(op) and is_returned(op.results[0])) for op in _users(value))


def _longest_reach(op: Operation, precision: Precision) -> int:
    """The greatest size that a layer's input may have, for its sums to fit."""
    terms = prod(bounds_of(op.operands[1])[:-1])
    weight_steps = WEIGHT_STEPS if precision is Precision.INT16X8 else _LEAST_WORD_WEIGHT_STEPS
    return int(np.clip((HALF_OF_INT32 - 1) // (terms * weight_steps), WORD_REACH, WIDEST_REACH))


class WordRounding:
    """Puts a quantize and a dequantize behind the tensors that need them, in a block whose bytes are rounded."""

    def __init__(self, block: Block, spans: Mapping[SSAValue, Span], layers: Mapping[Operation, Precision]):
        """`layers` has those that are not float."""
        self._spans, self._layers = spans, layers
        self._held: dict[SSAValue, _Held] = {}
        self._is_clamped: set[SSAValue] = set()
        self._position = {op: position for position, op in enumerate(block.ops)}
        self.grids: dict[SSAValue, tuple[Grid, int]] = {}
        """Of the tensors that a 16-bit layer can read, each with its reach."""
        for argument in block.args:
            self._settle(argument)
        for op in list(block.ops):
            if isinstance(op, Primitive) and dtype_of(op.result) == FLOAT32 and op.result.uses:
                self._held[op.result] = self._follow(op)
                self._settle(op.result)

    def _how(self, value: SSAValue) -> _Held:
        return self._held.get(value, _Held.OUTSIDE)

    def _follow(self, op: Primitive) -> _Held:
        """Round those of an op's operands that it cannot take as they are, and tell how its result is then held."""
        if isinstance(op, DequantizeOp):
            return _Held.STORED
        if isinstance(op, ContractionOp):
            return _Held.SUMS if op in self._layers else _Held.OUTSIDE
        if all(self._how(value) is _Held.OUTSIDE for value in float_operands(op)):
            return _Held.OUTSIDE if row_axis(op) is None else _Held.PROGRAM
        if _is_move(op):
            if _keeps_grid(op) and op.inputs[0] in self.grids:
                self.grids[op.result] = self.grids[op.inputs[0]]
            is_stored = self._how(op.inputs[0]) is _Held.STORED and not isinstance(op, ConcatOp)
            return _Held.STORED if is_stored else _Held.MOVED
        if has_instructions(op):
            return self._computed(op)
        if role_of(op) is not Role.SUM:
            return _Held.OUTSIDE
        if self._how(op.inputs[0]) is not _Held.STORED:
            self._round(op.inputs[0])
        return _Held.SUMS

    def _computed(self, op: Primitive) -> _Held:
        """An op of the vector unit's kind. It joins a layer's post-processing if it can, which has one layer's sums."""
        sums = [value for value in dict.fromkeys(float_operands(op)) if self._how(value) is _Held.SUMS]
        sums.sort(key=lambda value: self._position.get(value.owner, 0) if isinstance(value.owner, Operation) else 0)
        for value in sums[:-1]:
            self._round(value)
        if not self._is_linear(op):
            for value in sums[-1:]:
                self._round(value)
            return _Held.PROGRAM
        if role_of(op) is Role.CLAMP or not self._is_clamped.isdisjoint(op.inputs):
            self._is_clamped.add(op.result)
        return _Held.SUMS if sums else _Held.SCALED

    def _is_linear(self, op: Primitive) -> bool:
        """Whether a requantize can do an op. A mask would leave its result no steps for anything else."""
        role, operands = role_of(op), activations(op)
        if not isinstance(op, ElementwiseOp) or any(self._how(x) in (_Held.OUTSIDE, _Held.PROGRAM) for x in operands):
            return False
        if role is Role.LINEAR and op.FUNCTION in ("add", "sub"):
            ends_in_softmax = any(row_axis(user) is not None for user in _users(op.result))
            is_masking = ends_in_softmax and any(is_constant(x) and is_mask(x) for x in op.inputs)
            return self._is_clamped.isdisjoint(operands) and not is_masking
        return role in (Role.LINEAR, Role.UNIFORM, Role.CLAMP)

    def _settle(self, value: SSAValue) -> None:
        """Round a tensor, if its users call for that between them."""
        held, users = self._how(value), _users(value)
        is_pending = held not in (_Held.OUTSIDE, _Held.STORED)
        if held is _Held.MOVED and isinstance(value.owner, PoolOp) and is_returned(value):
            self._round(value)  # However small it is, as the array pools only integers.
            return
        if len(users) == 1 and _is_move(users[0]):
            is_pooled = isinstance(users[0], PoolOp)
            if is_pending and not is_pooled and is_returned(value) and self._is_large_and_even(value):
                self._round(value)
            return  # Otherwise the last of the moves is rounded, and integerize takes that back through them.
        if value not in self.grids and (reach := self._reach(value, through_views=is_pending)) is not None:
            self._round(value, reach)
        elif is_pending and self._needs_memory(value, users):
            self._round(value)

    def _needs_memory(self, value: SSAValue, users: list[Operation]) -> bool:
        held = self._how(value)
        if not users:
            return False
        if is_returned(value):
            return held is not _Held.MOVED and self._is_large_and_even(value)
        if len(users) == 1:
            return held is _Held.MOVED and not isinstance(users[0], QuantizeOp)
        if held is _Held.PROGRAM:
            return not self._meet_in_one_program(users)
        return held is not _Held.SCALED or not all(map(has_instructions, users))

    def _meet_in_one_program(self, users: list[Operation]) -> bool:
        """Whether all ways from some ops lead through one op, by the vector unit's ops alone, as those of a norm do."""
        frontier = set(users)
        for _ in range(MOST_INSTRUCTIONS):
            if not all(map(has_instructions, frontier)):
                return False
            if len(frontier) <= 1:
                return True
            earliest = min(frontier, key=lambda op: self._position.get(op, -1))
            frontier = (frontier - {earliest}) | set(_users(earliest.results[0]))
        return False

    def _is_large_and_even(self, value: SSAValue) -> bool:
        return room_of(value) >= _LARGE_OUTPUT and value in self._spans and self._spans[value].is_even

    def _reach(self, value: SSAValue, through_views: bool) -> int | None:
        """The most that all the 16-bit layers that read a tensor allow, if any do."""
        reaches: list[int | None] = []
        for op in _users(value):
            if self._layers.get(op, Precision.INT8) is not Precision.INT8:
                reaches.append(_longest_reach(op, self._layers[op]))
            elif through_views and _keeps_grid(op):
                reaches.append(self._reach(op.results[0], through_views))
        return min(filter(None, reaches), default=None)

    def _round(self, value: SSAValue, reach: int | None = None) -> None:
        """With a reach, the words are clamped to it. Without one, they have room for four times what was seen."""
        span = self._spans.get(value)
        if span is None or not np.isfinite([span.low, span.high]).all():
            return
        grid, held = Grid.of_words(span.low, span.high, reach or WIDEST_REACH), self._how(value)
        uses, source = list(value.uses), value
        if held in (_Held.OUTSIDE, _Held.STORED):  # Whatever else reads it has no need of words.
            uses = [use for use in uses if self._layers.get(use.operation, Precision.INT8) is not Precision.INT8]
        build = _builder_after(value)
        if reach is not None:
            source = self._clamped(build, value, *grid.reached(reach))
        rounded = on_grid(build, source, grid)
        for use in uses:
            use.operation.operands[use.index] = rounded
        self._held[rounded] = _Held.STORED
        if reach is not None:
            self.grids[rounded] = grid, reach

    def _clamped(self, build: GraphBuilder, value: SSAValue, low: float, high: float) -> SSAValue:
        """A tensor within two bounds. One that is only moved is clamped where it is computed."""
        op = value.owner
        if self._how(value) is not _Held.MOVED or not isinstance(op, Primitive):
            return build.apply("smaller", build.apply("larger", value, low), high)
        for index, operand in enumerate(op.inputs):
            if dtype_of(operand) == FLOAT32:
                before = GraphBuilder(Builder(InsertPoint.before(op)), op.location)
                op.operands[index] = self._clamped(before, operand, low, high)
        return value


def _builder_after(value: SSAValue) -> GraphBuilder:
    owner = value.owner
    if isinstance(owner, Operation):
        return GraphBuilder(Builder(InsertPoint.after(owner)), owner.location)
    return GraphBuilder(Builder(InsertPoint.at_start(owner)), _users(value)[0].location)


def on_grid(build: GraphBuilder, x: SSAValue, grid: Grid) -> SSAValue:
    """A float tensor, quantized and dequantized."""
    scale, zero = build.constant(grid.scale, np.float32), build.constant(grid.zero, grid.dtype)
    return build.add(DequantizeOp(build.add(QuantizeOp(x, scale, zero)), scale, zero))
