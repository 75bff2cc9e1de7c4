"""Keep tensors channels-last between convolutions.

The front end wraps each convolution in transposes. This pass sinks them until they meet and cancel:

    %t = graph.transpose %conv axes [0, 3, 1, 2]
    %r = graph.max %t, %zero                          ->      %u = graph.max %conv, %zero
    %u = graph.transpose %r axes [0, 2, 3, 1]
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import product, reshape_groups
from ...dialects.common.numbers import IntAttr, IntsAttr
from ...dialects.common.tensors import bounds_of, room_of, sizes_of
from ...dialects.graph import (
    BroadcastOp,
    ConcatOp,
    ConvOp,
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


def _transposes_for_free(value: SSAValue, back: Sequence[int]) -> bool:
    is_foldable = isinstance(value.owner, ConstantOp) and value.owner.blob.is_bound
    return is_foldable or _free_source(value, back) is not None


def _reachable(first: Iterable[object], neighbours: Callable[[Operation], Iterable[object]]) -> Iterator[Operation]:
    """The ops among `first`, their neighbours, and so on, each once."""
    pending, seen = list(first), set[Operation]()
    while pending:
        if isinstance(op := pending.pop(), Operation) and op not in seen:
            seen.add(op)
            yield op
            pending += neighbours(op)


def _follows_convolution(value: SSAValue) -> bool:
    earlier = _reachable([value.owner], lambda op: [operand.owner for operand in op.operands])
    return any(isinstance(op, ConvOp) for op in earlier)


def _is_transpose_by(op: Operation, axes: Sequence[int]) -> bool:
    return isinstance(op, TransposeOp) and list(op.axes.data) == list(axes)


def _is_transposed_later(value: SSAValue, back: Sequence[int]) -> bool:
    """Whether a transpose that sank from here could meet one by `back`."""

    def readers(result: SSAValue) -> list[Operation]:
        return [use.operation for use in result.uses]

    later = _reachable(readers(value), lambda op: readers(op.result) if isinstance(op, _SINKABLE) else [])
    return any(_is_transpose_by(op, back) for op in later)


def _is_worth_transposing(op: Primitive, sinking: TransposeOp, others: Sequence[SSAValue]) -> bool:
    """Whether to give the other operands new transposes, as for a residual add that reads the model's input.

    Either other readers have those transposes already, or they take the place of a later one that is no smaller.
    Only what precedes all convolutions yields, and only to what follows one, so the op is never turned back.
    """
    if not isinstance(op, Pointwise | ConcatOp) or sum(map(room_of, others)) > room_of(op.result):
        return False
    back = _inverse(sinking.axes.data)
    are_shared = all(any(_is_transpose_by(use.operation, back) for use in value.uses) for value in others)
    costs_nothing = are_shared and room_of(op.result) == room_of(sinking.result)
    if not costs_nothing and not _is_transposed_later(op.result, back):
        return False
    return _follows_convolution(sinking.input) and not any(map(_follows_convolution, others))


@rule(Primitive)
def sink_transpose(op: Primitive, build: GraphBuilder) -> SSAValue | None:
    """Moves a transpose from an op's operands to its result, unless that would add to the transposes."""
    if not isinstance(op, _SINKABLE) or _extends_an_input(op):
        return None
    owners = [value.owner for value in op.inputs]
    transposes = [
        owner for owner in owners if isinstance(owner, TransposeOp) and len(owner.result_sizes) == len(op.result_sizes)
    ]
    if not transposes:
        return None
    sinking = max(transposes, key=lambda transpose: room_of(transpose.result))
    axes = sinking.axes.data
    back = _inverse(axes)
    if isinstance(op, GatherOp) and _moves_rows(op) and axes[op.axis.data] == len(axes) - 1:
        return None
    others = [value for value in op.inputs if not _transposes_for_free(value, back)]
    if others and not _is_worth_transposing(op, sinking, others):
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
