"""Clamp and narrow several vectors at once, on a processor whose packs saturate.

%a1 = smaller(larger(%a, 0), 255)
loop.store %y, cast(%a1) [%i]                   %p = apu.pack %a, %b : vector<32xui8>
%b1 = smaller(larger(%b, 0), 255)      ->       loop.store %y, loop.half(%p) [%i]
loop.store %y, cast(%b1) [%i + 8]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.index import Index
from ...dialects import apu, loop
from ...dialects.common.attributes import IndexAttr
from ...dialects.common.numbers import IntAttr
from ...dialects.common.tensors import dtype_of, size_of
from ...targets.cpu import LEAST_PACKED_LANES, PACKED_TYPES
from .builder import value_type

INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class _Store:
    """A store of a vector that has been clamped to the buffer's type."""

    op: loop.StoreOp
    wide: SSAValue
    """The 32-bit lanes, before the clamp."""
    at: Index
    step: int

    def follows(self, other: "_Store", distance: int) -> bool:
        """Whether both store whole vectors, and this one starts so many elements later."""
        are_whole = self.op.first is None and other.op.first is None
        return are_whole and self.op.variables == other.op.variables and self.at == other.at + distance


def _operands_of(value: SSAValue, function: str) -> Sequence[SSAValue]:
    """The operands of the op that makes a value, if it applies this function; else none."""
    op = value.owner
    return op.inputs if isinstance(op, loop.ApplyOp) and op.function.data == function else ()


def _before_limit(value: SSAValue, function: str, limit: int) -> SSAValue | None:
    """The x in `function(x, limit)`."""
    match _operands_of(value, function):
        case [x, bound] if isinstance(bound.owner, loop.SplatOp):
            literal = bound.owner.scalar.owner
            return x if isinstance(literal, loop.LiteralOp) and literal.value.value(INT32) == limit else None
        case _:
            return None


def _saturating_store(op: Operation) -> _Store | None:
    if not isinstance(op, loop.StoreOp) or dtype_of(op.stored).name not in PACKED_TYPES:
        return None
    match _operands_of(op.stored, "cast"):
        case [clamped] if dtype_of(clamped) == INT32 and size_of(clamped) >= LEAST_PACKED_LANES:
            limits = np.iinfo(dtype_of(op.stored))
            floored = _before_limit(clamped, "smaller", limits.max)
            wide = None if floored is None else _before_limit(floored, "larger", limits.min)
            return None if wide is None else _Store(op, wide, op.at.data, op.step)
        case _:
            return None


def _interleaves(stores: Sequence[_Store]) -> bool:
    """Whether the lanes of these stores of bytes take turns in one stretch of memory."""
    take_turns = all(store.step == len(stores) and store.follows(stores[0], n) for n, store in enumerate(stores))
    return take_turns and len(stores) > 1 and dtype_of(stores[0].op.buffer).itemsize == 1


def _is_complete(stores: Sequence[_Store]) -> bool:
    return len(stores) * dtype_of(stores[0].op.buffer).itemsize == INT32.itemsize or _interleaves(stores)


def _groups(block: Block) -> list[list[_Store]]:
    """A block's saturating stores, in groups for one pack each. Nothing else touches a buffer within its group."""
    groups: list[list[_Store]] = []
    current: list[_Store] = []
    for op in block.ops:
        store = _saturating_store(op)
        if store is None:
            if current and (op.regions or current[0].op.buffer in op.operands):
                current = []
            continue
        is_alike = bool(current) and current[0].op.buffer is store.op.buffer and current[0].wide.type == store.wide.type
        if not is_alike or _is_complete(current):
            current = []
            groups.append(current)
        current.append(store)
    return groups


def _stores_of(vector: SSAValue, stores: Sequence[_Store], width: int) -> list[Operation]:
    """Ops that store a vector's first parts, of `width` lanes each: all at once, if they lie side by side."""
    if not stores:
        return []
    first, parts = stores[0], size_of(vector) // width
    are_neighbours = all(store.step == 1 and store.follows(first, n * width) for n, store in enumerate(stores))
    if parts == 1 or (len(stores) == parts and are_neighbours):
        settings: dict[str, Attribute | None] = {"at": IndexAttr(first.at), "first": first.op.first}
        settings["stride"] = None if first.step == 1 else IntAttr(first.step)
        return [loop.StoreOp([first.op.buffer, vector, *first.op.variables], None, (), **settings)]
    ops: list[Operation] = []
    for part, within in enumerate((stores[: parts // 2], stores[parts // 2 :])):
        if within:
            half = loop.HalfOp([vector], value_type(dtype_of(vector), size_of(vector) // 2), part=IntAttr(part))
            ops += [half, *_stores_of(half.result, within, width)]
    return ops


def _erase_with_clamp(store: _Store) -> None:
    value = store.op.stored
    Rewriter.erase_op(store.op)
    while value is not store.wide and not value.uses and isinstance(op := value.owner, Operation):
        value = op.operands[0]
        Rewriter.erase_op(op)


def _pack(group: Sequence[_Store]) -> None:
    dtype, width = dtype_of(group[0].op.buffer), size_of(group[0].wide)
    stores, interleaving = group, None
    if _interleaves(group):
        stores = [replace(store, at=group[0].at + n * width, step=1) for n, store in enumerate(group)]
        interleaving = IntAttr(len(group))
    type = value_type(dtype, width * INT32.itemsize // dtype.itemsize)
    pack = apu.PackOp([store.wide for store in group], type, interleaving=interleaving)
    ops = [pack, *_stores_of(pack.result, stores, width)]
    for op in ops:
        op.location = group[-1].op.location
    Rewriter.insert_op(ops, InsertPoint.after(group[-1].op))
    for store in group:
        _erase_with_clamp(store)


def pack_stores(function: FuncOp) -> None:
    for block in list(function.walk_blocks()):
        for group in _groups(block):
            _pack(group)
