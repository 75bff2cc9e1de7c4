"""Keep tensors channels-last between convolutions.

The front end wraps each convolution in transposes. This pass sinks them until they meet and cancel:

    %t = graph.transpose %conv axes [0, 3, 1, 2]
    %r = graph.max %t, %zero                          ->      %u = graph.max %conv, %zero
    %u = graph.transpose %r axes [0, 2, 3, 1]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import product, reshape_groups
from ...dialects.common.numbers import IntAttr, IntsAttr
from ...dialects.common.tensors import bounds_of, room_of, sizes_of
from ...dialects.graph import (
    BroadcastOp,
    ConcatOp,
    GatherOp,
    GraphBuilder,
    PadOp,
    PoolOp,
    Primitive,
    ReduceOp,
    ReshapeOp,
    SliceOp,
    SoftmaxOp,
    TransposeOp,
)
from ...dialects.graph.primitive import ConstantOp, Pointwise
from ..goals import Goal
from ..rewriting import rewrite, rule
from .fold import folding_rules, moves_no_data, shape_at_rank

_SINKABLE = Pointwise | ConcatOp | GatherOp | SoftmaxOp | ReduceOp | PadOp | PoolOp | SliceOp | BroadcastOp


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _free_source(value: SSAValue, back: Sequence[int]) -> SSAValue | None:
    """A value that a mere reshape turns into `value` transposed by `back`."""
    transpose = value.owner
    if isinstance(transpose, TransposeOp) and len(transpose.result_sizes) == len(back):
        composed = [transpose.axes.data[axis] for axis in back]
        return transpose.input if moves_no_data(sizes_of(transpose.input), composed) else None
    return value if moves_no_data(shape_at_rank(value, len(back)), back) else None


def _transposed(value: SSAValue, back: Sequence[int], build: GraphBuilder) -> SSAValue:
    """A value transposed by `back`, without a new transpose if that can be had."""
    shape = shape_at_rank(value, len(back))
    if product(sizes_of(value)) == 1 and len(sizes_of(value)) < len(back):
        return value
    if (source := _free_source(value, back)) is not None:
        return build.reshape(source, [shape[axis] for axis in back])
    return build.transpose(build.reshape(value, shape), back)


def _on_other_axes(op: Primitive, inputs: list[SSAValue], axes: Sequence[int]) -> Primitive:
    """The op, for operands that have yet to be transposed by `axes`."""
    back = _inverse(axes)
    match op:
        case ConcatOp() | GatherOp() | SoftmaxOp():
            return op.rebuilt(inputs, axis=IntAttr(axes[op.axis.data]))
        case ReduceOp():
            return ReduceOp(inputs[0], op.by.data, [axes[axis] for axis in op.axes.data])
        case SliceOp():
            return SliceOp(inputs[0], [op.picks[axis] for axis in back])
        case BroadcastOp():
            return BroadcastOp(inputs[0], [op.result_sizes[axis] for axis in back])
        case PadOp() | PoolOp():
            lists = {name: setting.data for name, setting in op.properties.items() if isinstance(setting, IntsAttr)}
            permuted = {name: IntsAttr.of(numbers[axis] for axis in back) for name, numbers in lists.items()}
            return op.rebuilt(inputs, **permuted)
        case _:
            return op.rebuilt(inputs)


def _moves_rows(op: GatherOp) -> bool:
    """Whether one index serves a whole row. That suits vectors, unless the gathered axis becomes the last."""
    return sizes_of(op.indices)[-1] == 1 and bounds_of(op.result)[-1] > 1


def _extends_an_input(op: Primitive) -> bool:
    """Whether the model returns one of its inputs with more joined to it. Such a cache can grow in place."""
    is_returned = any(isinstance(use.operation, ReturnOp) for use in op.result.uses)
    return isinstance(op, ConcatOp) and isinstance(op.inputs[0], BlockArgument) and is_returned


@rule(Primitive)
def sink_transpose(op: Primitive, build: GraphBuilder) -> SSAValue | None:
    """Moves a transpose from an op's operands to its result, unless another operand would need a new one."""
    if not isinstance(op, _SINKABLE) or _extends_an_input(op):
        return None
    owners = [value.owner for value in op.inputs]
    transposes = [
        owner for owner in owners if isinstance(owner, TransposeOp) and len(owner.result_sizes) == len(op.result_sizes)
    ]
    if not transposes:
        return None
    axes = max(transposes, key=lambda transpose: room_of(transpose.result)).axes.data
    back = _inverse(axes)
    if isinstance(op, GatherOp) and _moves_rows(op) and axes[op.axis.data] == len(axes) - 1:
        return None
    for value in op.inputs:
        is_foldable = isinstance(value.owner, ConstantOp) and value.owner.blob.is_bound
        if not is_foldable and _free_source(value, back) is None:
            return None
    inputs = [_transposed(value, back, build) for value in op.inputs]
    return build.transpose(build.add(_on_other_axes(op, inputs, axes)), axes)


@rule(ReshapeOp)
def sink_transpose_past_reshape(op: ReshapeOp, build: GraphBuilder) -> SSAValue | None:
    """Moves a transpose after a reshape that merges only axes which are neighbours before the transpose too."""
    transpose = op.input.owner
    if not isinstance(transpose, TransposeOp) or not room_of(op.result):
        return None
    source = sizes_of(transpose.input)
    large_axes = [axis for axis, size in enumerate(source) if size != 1]
    places: list[tuple[int, list[int]]] = []
    for before, after in reshape_groups(transpose.result_sizes, op.result_sizes):
        ranks = [large_axes.index(transpose.axes.data[axis]) for axis in before if transpose.result_sizes[axis] != 1]
        if any(second != first + 1 for first, second in pairwise(ranks)):
            return None
        places.append((min(ranks, default=-1), list(after)))
    order = [axis for _, after in sorted(places) for axis in after]
    return build.transpose(build.reshape(transpose.input, [op.result_sizes[axis] for axis in order]), _inverse(order))


@dataclass(frozen=True)
class ChannelsLastPass(ModulePass):
    name = "channels-last"

    optimize: str = "speed"
    """As for `fold`, whose rules also run here."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, *folding_rules(Goal.named(self.optimize)), sink_transpose, sink_transpose_past_reshape)
