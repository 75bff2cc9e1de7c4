"""Lay each part of a pad or a concatenation out as it lies in the whole, so that it is computed in place.

    %a = apu.kernel -> tensor<4x2xf32> {...}            %a = apu.kernel -> tensor<4x2xf32, #loop.layout<[4:5], [2:1]>>
    %y = graph.concat %a, %b axis 1 : tensor<4x5xf32>   %y = graph.concat %a, %b axis 1 : tensor<4x5xf32>

A part that cannot be, such as an input or a part of two wholes, is copied by a kernel of its own. The state is
laid out as it lies in its room, so the old part of a cache that grows is in place already. Long rows that are
loaded many times start on cache lines.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...algebra.layout import Layout
from ...algebra.regions import aligned_row
from ...algebra.sizes import Size, dims_in
from ...dialects.common.attributes import is_dense, layout_of, with_layout
from ...dialects.common.module import target_of
from ...dialects.common.tensors import dtype_of, is_open, rank_of, room_of, shape_of, sizes_of
from ...dialects.graph import ConcatOp, MatmulOp, PadOp, ReshapeOp, SetSizeOp
from ...dialects.kernel import ALIGNED_ROWS, KernelOp
from ..goals import Goal
from .state_layouts import appends, lay_out_state, reads_any_layout
from .traversal import compiled_stages, tensor_blocks


def parts(op: PadOp | ConcatOp) -> list[tuple[Size, Layout]]:
    """Where each operand lies in the result's buffer: its offset in elements, and its layout."""
    strides = layout_of(op.result).steps
    placed: list[tuple[Size, Layout]] = []
    for value, corner in zip(op.inputs, _corners(op), strict=True):
        offset = sum(start * stride for start, stride in zip(corner, strides, strict=True))
        placed.append((offset, Layout.strided(sizes_of(value), strides)))
    return placed


def _corners(op: PadOp | ConcatOp) -> list[Sequence[Size]]:
    """The position in the result of each operand's first element."""
    if isinstance(op, PadOp):
        return [op.before.data]
    return [[start if axis == op.axis.data else 0 for axis in range(rank_of(op.result))] for start in op.starts]


def are_known_at(sizes: Iterable[Size], op: Operation) -> bool:
    """Whether some sizes have their values when an op runs: none comes from data that is computed later."""
    dims = dims_in(sizes)
    later = op.next_op if dims else None
    while later is not None:
        if isinstance(later, SetSizeOp) and later.defined in dims:
            return False
        later = later.next_op
    return True


def _can_take(value: SSAValue, layout: Layout, block: Block) -> bool:
    """Whether a value can be computed in place, with this layout, for a whole in this block."""
    producer = value.owner
    if not isinstance(producer, KernelOp | PadOp | ConcatOp | ReshapeOp) or producer.parent is not block:
        return False
    if layout == layout_of(value):
        return True
    if isinstance(producer, ReshapeOp) or not are_known_at(layout.steps, producer):
        return False
    return all(reads_any_layout(use.operation) for use in value.uses)


def assign_layouts(block: Block, kind: type[KernelOp], appending: Collection[ConcatOp] = ()) -> None:
    """Work back from the last op, as a whole may itself be a part of a later one. Some are `appending` to the state."""
    placed: set[SSAValue] = {op.result for op in appending}
    for op in reversed([op for op in block.ops if isinstance(op, PadOp | ConcatOp)]):
        for position, (_, layout) in enumerate(parts(op)):
            value = op.operands[position]
            if not room_of(value) or (position == 0 and op in appending):
                continue
            if value in placed or not _can_take(value, layout, block):
                copy = kind(Block(), value)
                copy.location = op.location
                block.insert_op_before(copy, op)
                op.operands[position] = value = copy.result
            placed.add(Rewriter.replace_value_with_new_type(value, with_layout(value, layout)))


def _has_unaligned_rows(value: SSAValue) -> bool:
    columns = sizes_of(value)[-1:]
    return any(isinstance(size, int) and aligned_row(size, dtype_of(value).itemsize) != size for size in columns)


def align_rows(block: Block) -> None:
    """Start the rows of fused producers and of matmuls' right sides on cache lines, as they are loaded many times."""
    for kernel in [op for op in block.ops if isinstance(op, KernelOp) and op.mapping is None]:
        for producer in kernel.producers:
            if _has_unaligned_rows(producer.result):
                producer.attributes[ALIGNED_ROWS] = UnitAttr()
        value, readers = kernel.result, [use.operation for use in kernel.result.uses]
        are_products = all(isinstance(op, MatmulOp) and op.rhs is value and reads_any_layout(op) for op in readers)
        if readers and are_products and is_dense(value) and not is_open(value) and dtype_of(value).kind == "f":
            *rows, columns = shape_of(value)
            strides = Layout.dense([*rows, aligned_row(columns, dtype_of(value).itemsize)]).steps
            Rewriter.replace_value_with_new_type(value, with_layout(value, Layout.strided(shape_of(value), strides)))


@dataclass(frozen=True)
class AssignLayoutsPass(ModulePass):
    name = "assign-layouts"

    optimize: str = "speed"
    max_memory: int | None = None
    """With a limit, or with `optimize="size"`, no memory is spent on aligning rows."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        aligns_rows = self.max_memory is None and Goal.named(self.optimize).may_enlarge_weights(target_of(op).cpu.isa)
        lay_out_state(op)
        appending = set(appends(op).values())
        for stage in compiled_stages(op):
            for block in tensor_blocks(stage):
                assign_layouts(block, stage.KERNEL, appending)
                if aligns_rows:
                    align_rows(block)
