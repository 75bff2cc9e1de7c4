"""Which tensors of a float model to round to 8 bits.

A layer is a conv or a matmul, and its operands must be rounded. So must what the ops between two layers need in order
to run in integers, but no more: every rounding adds noise. A bias, a residual add and a clamp share the layer's one
rounding, and what follows the last layer is not rounded at all.
"""

from collections.abc import Collection, Mapping, Sequence
from collections.abc import Set as AbstractSet
from enum import Enum, StrEnum, auto
from typing import TypeGuard

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.common.tensors import bounds_of, dtype_of, is_bounded, rank_of, room_of
from ...dialects.graph import (
    ConcatOp,
    ConstantOp,
    ContractionOp,
    ConvOp,
    DequantizeOp,
    ElementwiseOp,
    GatherOp,
    MatmulOp,
    PadOp,
    PoolOp,
    Primitive,
    ReduceOp,
    SoftmaxOp,
    ViewOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.integer import FLOAT32
from ...dialects.graph.sizes import is_sized_by_data

CLAMPS = ("max", "min", "larger", "smaller")

_NORMALISING = ("sqrt", "log", "pow")
"""The functions that take statistics, such as a variance, which 8 bits cannot hold."""

_MASK_SPREAD = 16
"""A constant that sets a softmax's operands further apart than this is a mask: e^-16 is as good as nothing."""

_LEAST_EMBEDDINGS = 1 << 14
"""A table of fewer elements is not worth rounding."""
_LEAST_EMBEDDING_LENGTH = 16
"""Shorter rows would gain little beside their scales."""
_MOST_WORD_TERMS = 1 << 14
"""Longer sums would leave 16-bit weights fewer steps than bytes have."""


class Precision(StrEnum):
    """What an op computes in."""

    INT8 = "int8"
    INT16X8 = "int16x8"
    """16-bit activations, and 8-bit weights."""
    INT16 = "int16"
    FLOAT = "float"


WORDS = (Precision.INT16X8, Precision.INT16)

Choice = Mapping[Operation, Precision]
"""The ops that do not compute in 8 bits."""


class Role(Enum):
    """What an op is to integer arithmetic."""

    LAYER = auto()
    """A convolution or a matmul that is to be quantized."""
    SUM = auto()
    """Over a window or some axes, or a product of two tensors: like a layer, it reads bytes and gives int32."""
    LINEAR = auto()
    """Adds tensors, or adds or multiplies by a constant that varies."""
    UNIFORM = auto()
    """Adds or multiplies by one number."""
    CLAMP = auto()
    """Limits a tensor by one number."""
    MOVE = auto()
    """Picks elements, so it does not matter whether rounding comes before or after."""
    SOFTMAX = auto()
    TABLE = auto()
    """Ends a run of elementwise ops on one tensor, which becomes a lookup."""


_SCALE_KEEPING = (Role.LINEAR, Role.UNIFORM, Role.CLAMP, Role.MOVE)


def is_constant(value: SSAValue) -> bool:
    return isinstance(value.owner, ConstantOp)


def activations(op: Operation) -> list[SSAValue]:
    """An op's float operands that are not constants."""
    return [value for value in op.operands if dtype_of(value) == FLOAT32 and not is_constant(value)]


def picks_elements(op: Operation) -> bool:
    """Whether each element of the op's result is an element of an operand, or its fill."""
    is_selection = isinstance(op, PoolOp | ReduceOp) and op.by.data in ("max", "min")
    return is_selection or isinstance(op, ViewOp | ConcatOp | GatherOp | PadOp)


def is_mask(value: SSAValue) -> bool:
    array = constant_value(value)
    return array is not None and float(array.max()) - float(array.min()) > _MASK_SPREAD


def is_dequantized(value: SSAValue) -> bool:
    while isinstance(value.owner, ViewOp):
        value = value.owner.input
    return isinstance(value.owner, DequantizeOp)


def layers(block: Block) -> list[ContractionOp]:
    """The contractions that could be quantized, and are not yet."""
    return [op for op in block.ops if isinstance(op, ContractionOp) and _is_float_layer(op)]


def embeddings(block: Block) -> list[GatherOp]:
    """The gathers that pick whole rows from a large table of constants."""
    gathers = [op for op in block.ops if isinstance(op, GatherOp) and is_constant(op.data)]
    tables = [op for op in gathers if dtype_of(op.data) == FLOAT32 and room_of(op.data) >= _LEAST_EMBEDDINGS]
    by_rows = [op for op in tables if bounds_of(op.indices)[-1] == 1 and op.axis.data < rank_of(op.data) - 1]
    return [op for op in by_rows if bounds_of(op.data)[-1] >= _LEAST_EMBEDDING_LENGTH]


def groups_of(op: Operation) -> int:
    return op.groups.data if isinstance(op, ConvOp) else 1


def has_plain_weights(op: Operation) -> bool:
    """Whether an op is a layer that applies one set of constant weights to every position of its input."""
    if not isinstance(op, ContractionOp) or not is_constant(op.inputs[1]):
        return False
    *leading, _, _ = bounds_of(op.inputs[1])
    return isinstance(op, ConvOp) or set(leading) <= {1}


def can_take_words(op: Operation, in_groups: bool = False) -> bool:
    """Whether an op is a layer that has a 16-bit form. A grouped one gains nothing by it on a CPU."""
    if not has_plain_weights(op) or (groups_of(op) > 1 and not in_groups):
        return False
    return room_of(op.operands[1]) <= _MOST_WORD_TERMS * bounds_of(op.operands[1])[-1]


def _is_float_layer(op: ContractionOp) -> bool:
    if dtype_of(op.result) != FLOAT32 or not activations(op) or not all(map(room_of, op.inputs)):
        return False
    if is_sized_by_data(op.result):  # Rounding may change its size, and its harm cannot then be measured.
        return False
    if isinstance(op, ConvOp) and (op.fill_value != 0 or is_constant(op.input)):
        return False
    return not all(map(is_dequantized, op.inputs))


def role_of(op: Primitive) -> Role | None:
    """What an op alone could be in integers, whatever its operands are."""
    if is_sized_by_data(op.result):
        return None
    if picks_elements(op):
        return None if isinstance(op, PadOp) and op.fill_value != 0 else Role.MOVE
    if isinstance(op, PoolOp | ReduceOp):
        return Role.SUM if op.by.data == "add" else None
    if isinstance(op, SoftmaxOp):
        return Role.SOFTMAX
    if not isinstance(op, ElementwiseOp) or (op.FUNCTION == "div" and not is_constant(op.inputs[1])):
        return None
    is_unary = len([value for value in op.inputs if splat_value(value) is None]) == 1
    if op.FUNCTION == "mul" and len(activations(op)) == 2:
        return Role.SUM
    if op.FUNCTION in ("add", "sub", "mul", "div", "neg"):
        return Role.UNIFORM if is_unary else Role.LINEAR
    if is_unary and op.FUNCTION in CLAMPS:
        return Role.CLAMP
    return None


class RoundingPlan:
    """Chooses `rounded`, the tensors to round, and `integer`, the ops that can then run in integers."""

    def __init__(
        self, block: Block, quantized: Collection[Operation], kept: Choice | AbstractSet[Operation] = frozenset()
    ):
        """`quantized` are the layers to quantize, and `kept` any other ops that must stay in float."""
        self._position: dict[Operation | Block, int] = {op: position for position, op in enumerate(block.ops)}
        self._kept = kept
        self.tables: dict[Operation, tuple[SSAValue, list[Operation]]] = {}
        """For each op that ends a table: the tensor that indexes it, and the ops that it replaces."""
        self.roles: dict[Operation, Role] = dict.fromkeys(quantized, Role.LAYER)
        self.rounded = {value for op in quantized for value in activations(op)}
        self.integer: set[Operation] = set()
        ops = [op for op in block.ops if isinstance(op, Primitive) and dtype_of(op.result) == FLOAT32]
        for op in ops:
            if op not in self.roles and op not in kept and room_of(op.result):
                self._classify(op)
        self._work_back_from_layers(ops, quantized)

    def reads_rounded(self, op: Operation, value: SSAValue) -> bool:
        """Whether an op gets an operand after its rounding. What is computed in float stays exact for float readers."""
        if value not in self.rounded:
            return False
        return op in self.integer or (value.owner in self.integer and op not in self._kept)

    def obstacles(self, value: SSAValue) -> list[Operation]:
        """The integer ops that would have to be float for a rounded tensor to have a scale for each channel.

        Such scales fold into weights and into the multipliers of a requantize, but not into a table or most moves.
        """
        readers = [use.operation for use in value.uses if use.operation in self.integer]
        found = [op for op in readers if not has_plain_weights(op) and self.roles.get(op) is not Role.LINEAR]
        maker = value.owner
        if isinstance(maker, Operation) and maker in self.integer and not self._ends_in_multiplier(maker):
            found.append(maker)
        return list(dict.fromkeys(found))

    def passes_scales(self, op: Operation | Block) -> TypeGuard[PoolOp]:
        """Whether an op is a max or min pool whose unrounded operand can be scaled in place of its result."""
        if not isinstance(op, PoolOp) or op not in self.integer or self.roles[op] is not Role.MOVE:
            return False
        keeps_channels = op.window.sizes[-1] == op.window.strides[-1] == 1
        return keeps_channels and op.input not in self.rounded

    def can_scale_rows(self, value: SSAValue) -> bool:
        """Whether a tensor is made in float, and all that reads it in integers can take a scale out of each row."""
        readers = [use.operation for use in value.uses if use.operation in self.integer]
        is_made_in_float = isinstance(value.owner, Operation) and value.owner not in self.integer
        return is_made_in_float and all(isinstance(op, MatmulOp) and has_plain_weights(op) for op in readers)

    def _ends_in_multiplier(self, op: Operation) -> bool:
        role = self.roles.get(op)
        is_private_view = role is Role.MOVE and isinstance(op, ViewOp) and op.operands[0] not in self.rounded
        if is_private_view or self.passes_scales(op):
            maker = op.operands[0].owner
            if isinstance(maker, PoolOp) and self.roles[maker] is Role.MOVE:
                return False  # Scales pass only a pool that comes last.
            return isinstance(maker, Operation) and self._ends_in_multiplier(maker)
        return role in (Role.LAYER, Role.SUM, Role.LINEAR, Role.UNIFORM, Role.CLAMP)

    @staticmethod
    def of(block: Block, choice: Choice) -> "RoundingPlan":
        """A 16-bit layer rounds its input for itself, so to its neighbours it is a float layer."""
        return RoundingPlan(block, [op for op in layers(block) if op not in choice], choice)

    def _work_back_from_layers(self, ops: Sequence[Primitive], quantized: Collection[Operation]) -> None:
        """Makes an op integer if a layer wants its result, directly or through other integer ops."""
        wanted = set(self.rounded)
        if isinstance(self._kept, Mapping):  # A table can give a layer its 16-bit activations.
            read = (op.operands[0] for op, precision in self._kept.items() if precision is Precision.INT16X8)
            wanted.update(value for value in read if value.owner in self.tables)
        for op in reversed(ops):
            if op in self.tables and op.result in wanted:
                source, inner = self.tables[op]
                self.integer.update(inner)
                wanted.add(source)
                self.rounded.add(source)
            elif op in self.roles and (op.result in wanted or op in quantized):
                self.integer.add(op)
                wanted.update(activations(op))
                self.rounded.update(value for value in activations(op) if not self._absorbs(op, value))

    def _is_integral(self, value: SSAValue) -> bool:
        """Whether a tensor can be had in integers."""
        return value in self.rounded or value.owner in self.roles

    def _classify(self, op: Primitive) -> None:
        """Gives an op a role if it could run in integers, given what came before it."""
        if isinstance(op, SoftmaxOp) and self._is_masked(op.inputs[0]):
            return
        if (table := self._table(op)) and self._is_integral(table[0]):
            self.roles[op], self.tables[op] = Role.TABLE, table
        elif (role := role_of(op)) and activations(op) and all(map(self._is_integral, activations(op))):
            self.roles[op] = role

    def _is_masked(self, scores: SSAValue) -> bool:
        """Whether a mask was added since the last layer. A range that held it would leave no steps for the scores."""
        pending, seen = [scores.owner], set[Operation]()
        while pending:
            op = pending.pop()
            if isinstance(op, Operation) and op not in seen and self.roles.get(op) in _SCALE_KEEPING:
                if self.roles[op] is Role.LINEAR and any(map(is_mask, op.operands)):
                    return True
                seen.add(op)
                pending += [value.owner for value in activations(op)]
        return False

    def _table(self, last: Primitive) -> tuple[SSAValue, list[Operation]] | None:
        """The one tensor of which a result is a nonlinear function, and the ops that compute it.

        It walks back from the result, latest op first. Whenever one tensor is all that the ops so far read, and a
        nonlinear op has been passed since the last such tensor, that is the best answer yet.
        """
        found, is_nonlinear = None, False
        frontier: set[SSAValue] = {last.result}
        inner: dict[Operation, None] = {}
        while True:
            value = max(frontier, key=lambda value: self._position.get(value.owner, -1))
            op = value.owner
            if not isinstance(op, ElementwiseOp) or op.FUNCTION in _NORMALISING or op in self._kept:
                return found
            is_needed_elsewhere = value in self.rounded or any(use.operation not in inner for use in value.uses)
            if op is not last and is_needed_elsewhere:
                return found
            operands = {operand for operand in op.inputs if splat_value(operand) is None}
            if not operands or any(map(is_constant, operands)):
                return found
            inner[op] = None
            if role_of(op) not in (Role.UNIFORM, Role.CLAMP):
                is_nonlinear = True
            frontier = (frontier - {value}) | operands
            if len(frontier) == 1 and is_nonlinear:
                (source,) = frontier
                if dtype_of(source) == FLOAT32 and is_bounded(source):
                    found, is_nonlinear = (source, list(inner)), False

    def _absorbs(self, op: Primitive, value: SSAValue) -> bool:
        """Whether an operand can stay unrounded, as a part of the op's own arithmetic."""
        role, made = self.roles[op], self._unrounded_role(value)
        if role is Role.MOVE:
            return made is not None
        if made in (None, Role.MOVE, Role.SOFTMAX, Role.TABLE) or role in (Role.LAYER, Role.SUM, Role.SOFTMAX):
            return False
        if role is not Role.LINEAR:
            return True
        # An epilogue belongs to one layer, so of two that meet, the earlier is rounded.
        sums = [self._position[source] for operand in activations(op) if (source := self._sum_behind(operand))]
        mine = self._sum_behind(value)
        return not self._is_clamped(value) and (mine is None or self._position[mine] == max(sums))

    def _unrounded_role(self, value: SSAValue) -> Role | None:
        """The role of the op that makes a tensor, if the tensor has one reader and need not be rounded so far."""
        owner = value.owner
        is_private = value.has_one_use() and value not in self.rounded
        return self.roles.get(owner) if is_private and isinstance(owner, Operation) else None

    def _is_clamped(self, value: SSAValue) -> bool:
        """Whether an unrounded tensor comes from a clamp, perhaps scaled or shifted since."""
        role = self._unrounded_role(value)
        if role is Role.UNIFORM and isinstance(value.owner, Operation):
            return any(map(self._is_clamped, activations(value.owner)))
        return role is Role.CLAMP

    def _sum_behind(self, value: SSAValue) -> Operation | None:
        """The latest op whose int32 sums reach a value with no rounding or clamp between."""
        role, op = self._unrounded_role(value), value.owner
        if not isinstance(op, Operation) or role not in (Role.LAYER, Role.SUM, Role.LINEAR, Role.UNIFORM):
            return None
        if role in (Role.LAYER, Role.SUM):
            return op
        sums = [source for operand in activations(op) if (source := self._sum_behind(operand)) is not None]
        return max(sums, key=self._position.__getitem__, default=None)
