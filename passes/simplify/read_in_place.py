"""Let products read a cache where it lies. Exporters scale all its keys, and repeat each head for those that share it.

%r = graph.reshape (graph.broadcast %k)             %g = graph.reshape (graph.mul %q, %scale) : tensor<1x3x3x?x64xf32>
%s = graph.mul (graph.transpose %r), %scale    ->   %p = graph.matmul %g, (graph.transpose %k)
%y = graph.matmul %q, %s : tensor<1x9x?x?xf32>      %y = graph.reshape %p : tensor<1x9x?x?xf32>

The mask and the softmax that follow keep the heads in their groups, so that no reshape stands between kernels.
"""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import OpenSize, product
from ...dialects.common.numbers import IntAttr
from ...dialects.common.state import state_reads, state_writes
from ...dialects.common.tensors import Sizes, dtype_of, rank_of, sizes_of
from ...dialects.graph import (
    BroadcastOp,
    ElementwiseOp,
    GraphBuilder,
    MatmulOp,
    Primitive,
    ReshapeOp,
    SoftmaxOp,
    TransposeOp,
    ViewOp,
)
from ..goals import Goal
from ..rewriting import rewrite, rule
from .fold import fold_constants, merge_views, shape_at_rank

_HEADS = -3
"""The axis of heads, before those of a matrix."""


def _scaled(value: SSAValue) -> tuple[SSAValue, SSAValue] | None:
    """The tensor and the one number, if the value is their product."""
    op = value.owner
    if not isinstance(op, ElementwiseOp) or op.FUNCTION != "mul":
        return None
    x, factor = op.inputs
    return (x, factor) if product(sizes_of(factor)) == 1 and sizes_of(x) == op.result_sizes else None


def _is_view_of(value: SSAValue, state: Collection[SSAValue]) -> bool:
    """Whether the value is a tensor of the state, but for views and scales."""
    while value not in state:
        if not isinstance(value.owner, ViewOp) and _scaled(value) is None:
            return False
        assert isinstance(value.owner, Primitive)
        value = value.owner.inputs[0]
    return True


def _swapped_axes(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _with_heads_merged(sizes: Sizes) -> Sizes:
    """[..., group, head, m, k] as [..., group * head, m, k]."""
    *batch, groups, heads, rows, columns = sizes
    return (*batch, groups * heads, rows, columns)


def _grouped(value: SSAValue) -> SSAValue | None:
    """The tensor with its heads in groups, if the value only merges those."""
    op = value.owner
    if not isinstance(op, ReshapeOp) or rank_of(op.input) < 4:
        return None
    return op.input if _with_heads_merged(sizes_of(op.input)) == op.result_sizes else None


def _unrepeated(value: SSAValue) -> SSAValue | None:
    """The tensor [..., group, 1, m, k], if the value repeats each group for several heads."""
    grouped = _grouped(value)
    if grouped is None or not isinstance(grouped.owner, BroadcastOp):
        return None
    source, sizes = grouped.owner.input, sizes_of(grouped)
    return source if sizes_of(source) == (*sizes[:_HEADS], 1, *sizes[-2:]) else None


def _read_in_place(op: MatmulOp, build: GraphBuilder, may_move_scales: bool) -> SSAValue | None:
    cache, factors, is_swapped = op.rhs, list[SSAValue](), False
    while True:
        if isinstance(cache.owner, TransposeOp) and cache.owner.axes.data == _swapped_axes(rank_of(cache)):
            cache, is_swapped = cache.owner.input, not is_swapped
        elif may_move_scales and (scaled := _scaled(cache)) is not None:
            cache = scaled[0]
            factors.append(scaled[1])
        else:
            break
    shared = _unrepeated(cache) if sizes_of(op.lhs)[:-2] == sizes_of(cache)[:-2] else None
    if shared is None and not factors:
        return None
    x = op.lhs
    for factor in factors:
        x = build.apply("mul", x, build.reshape(factor, ()))
    if shared is not None:
        *batch, heads, rows, depth = sizes_of(x)
        groups = sizes_of(shared)[_HEADS - 1]
        x, cache = build.reshape(x, (*batch, groups, heads // groups, rows, depth)), shared
    if is_swapped:
        cache = build.transpose(cache, _swapped_axes(rank_of(cache)))
    return build.reshape(build.matmul(x, cache), op.result_sizes)


def _follows_product(value: SSAValue) -> bool:
    """Whether a value is computed, in its own shape, from a product of open size."""
    op = value.owner
    if isinstance(op, ElementwiseOp | SoftmaxOp):
        return any(sizes_of(operand) == op.result_sizes and _follows_product(operand) for operand in op.inputs)
    return isinstance(op, MatmulOp) and isinstance(op.result_sizes[-1], OpenSize)


@rule(Primitive)
def stay_in_groups(op: Primitive, build: GraphBuilder) -> SSAValue | None:
    """Move the reshape that merges groups of heads past an op on the scores."""
    is_along_keys = isinstance(op, SoftmaxOp) and op.axis.data == len(op.result_sizes) - 1
    if not isinstance(op, ElementwiseOp) and not is_along_keys:
        return None
    sources = [_grouped(operand) for operand in op.inputs if sizes_of(operand) == op.result_sizes]
    scores = next((source for source in sources if source is not None and _follows_product(source)), None)
    if scores is None:
        return None
    operands: list[SSAValue] = []
    for operand in op.inputs:
        *batch, heads, rows, columns = shape_at_rank(operand, len(op.result_sizes))
        groups = (1, 1) if heads == 1 else sizes_of(scores)[_HEADS - 1 : -2]
        operands.append(build.reshape(operand, (*batch, *groups, rows, columns)) if rank_of(operand) else operand)
    settings = {"axis": IntAttr(rank_of(scores) - 1)} if is_along_keys else {}
    return build.reshape(build.add(op.rebuilt(operands, **settings)), op.result_sizes)


@dataclass(frozen=True)
class ReadInPlacePass(ModulePass):
    name = "read-in-place"

    optimize: str = "speed"
    """With "exact", a cache that is scaled is still copied."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        state = {*state_reads(op).values(), *state_writes(op).values()}
        may_change_rounding = Goal.named(self.optimize).may_change_rounding

        @rule(MatmulOp)
        def read_in_place(matmul: MatmulOp, build: GraphBuilder) -> SSAValue | None:
            if dtype_of(matmul.result).kind != "f" or not _is_view_of(matmul.rhs, state):
                return None
            return _read_in_place(matmul, build, may_change_rounding)

        if state:
            rewrite(op, read_in_place, stay_in_groups, merge_views, fold_constants)
