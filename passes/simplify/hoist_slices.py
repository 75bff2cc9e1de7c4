"""Compute only the one position that an output takes of an open axis, such as a prompt's last logits.

%p = graph.matmul %x, %w : tensor<?x8xf32>          %r = graph.slice %x ... : tensor<1x4xf32>
%y = graph.slice %p ... : tensor<1x8xf32>    ->     %y = graph.matmul %r, %w : tensor<1x8xf32>
"""

from dataclasses import dataclass

from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.sizes import OpenSize, product
from ...dialects.common.module import main_function, returned
from ...dialects.common.tensors import rank_of, sizes_of
from ...dialects.graph import GraphBuilder, MatmulOp, Pick, Primitive, ReduceOp, ReshapeOp, SliceOp
from ...dialects.graph.primitive import Pointwise
from ..rewriting import is_partitioned

Position = tuple[int, Pick]
"""An axis, and the one index along it."""


def _position(op: Operation | object) -> Position | None:
    """What a slice picks, if that is one index of an open axis and all of the others."""
    if not isinstance(op, SliceOp):
        return None
    sizes = sizes_of(op.input)
    cut = [(axis, pick) for axis, pick in enumerate(op.picks) if pick != Pick(0, sizes[axis])]
    if len(cut) == 1 and isinstance(sizes[cut[0][0]], OpenSize) and cut[0][1].length == 1:
        return cut[0]
    return None


def _operand_axes(op: Primitive, axis: int) -> list[int | None] | None:
    """For each operand, the axis that runs with one of the result's. None if the op mixes positions along that."""
    sizes = op.result_sizes

    def aligned(operand: SSAValue) -> int | None:
        own = axis - len(sizes) + rank_of(operand)
        return own if own >= 0 and sizes_of(operand)[own] == sizes[axis] else None

    if isinstance(op, Pointwise | ReduceOp) or (isinstance(op, MatmulOp) and axis < len(sizes) - 2):
        return [aligned(operand) for operand in op.inputs]
    if isinstance(op, MatmulOp) and axis == len(sizes) - 2:
        return [aligned(op.lhs), None]
    if isinstance(op, ReshapeOp):
        old = sizes_of(op.input)
        for own, size in enumerate(old):
            if size == sizes[axis] and product(old[:own]) == product(sizes[:axis]):
                return [own]
    return None


def _hoist(op: Primitive, position: Position) -> list[Operation]:
    """Replace an op and its readers, which all pick one position, by the op on slices. Returns the new ops."""
    axis, pick = position
    if (axes := _operand_axes(op, axis)) is None:
        return []
    build = GraphBuilder(Builder(InsertPoint.before(op)), op.location)
    operands = [x if own is None else build.slice_axis(x, own, pick) for x, own in zip(op.inputs, axes, strict=True)]
    readers = [use.operation for use in op.result.uses]
    if isinstance(op, ReshapeOp):
        result = build.reshape(operands[0], sizes_of(readers[0].results[0]))
    else:
        smaller = op.rebuilt(operands)
        smaller.attributes = dict(op.attributes)
        result = build.add(smaller)
    for reader in readers:
        Rewriter.replace_op(reader, [], [result])
    Rewriter.erase_op(op)
    return [x.owner for x in operands if isinstance(x.owner, SliceOp)]


@dataclass(frozen=True)
class HoistSlicesPass(ModulePass):
    name = "hoist-slices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        main = main_function(op)
        slices = {value.owner for value in returned(main) if _position(value.owner)}
        if not slices or is_partitioned(op):
            return
        for inner in reversed([inner for inner in main.body.block.ops if isinstance(inner, Primitive)]):
            if inner.parent is None:
                continue
            readers = [use.operation for use in inner.result.uses]
            positions = {_position(reader) if reader in slices else None for reader in readers}
            if len(positions) == 1 and (position := positions.pop()) is not None:
                slices.update(_hoist(inner, position))
