"""Making a block that takes one sample take several, which lie one after another along each tensor's first axis.

Most ops then do the whole batch at once. One that works along that axis is repeated for each sample, so the samples
never meet, whatever the block computes.
"""

from collections.abc import Collection, Sequence
from functools import partial, singledispatch

from xdsl.builder import Builder
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from ...errors import ModelError
from ..common.interfaces import free_values
from ..common.locations import node_names
from ..common.numbers import IntAttr, IntsAttr
from ..common.tensors import Shape, dtype_of, is_static, shape_of, tensor_type
from .builder import GraphBuilder
from .movement import BroadcastOp, ConcatOp, GatherOp, PadOp, ReshapeOp, SliceOp, TransposeOp
from .primitive import Pointwise, Primitive
from .reduction import ConvOp, MatmulOp, PoolOp, ReduceOp
from .tuples import TupleOp
from .vector import VectorOp


def stacked_type(value: SSAValue | Attribute, factor: int) -> Attribute:
    """The type of `factor` samples, one after another. Scalars become a vector."""
    first, *others = shape_of(value) or (1,)
    return tensor_type((first * factor, *others), dtype_of(value))


def _broadcasts_in_batch(result: Shape, operand: Shape, is_stacked: bool) -> bool:
    """Whether an operand still lines up with the result once the result's first axis has grown."""
    if is_stacked:
        return len(operand) == len(result) and operand[:1] == result[:1]
    return len(operand) < len(result) or operand[0] == 1


@singledispatch
def batch_settings(op: Primitive, stacked: Sequence[bool], factor: int) -> dict[str, IntAttr | IntsAttr] | None:
    """What must change for an op to do a batch at once, given which operands are stacked; None if it cannot."""
    rank = len(op.shape)
    shapes = [shape_of(value) for value in op.inputs]
    is_first_alone = stacked[0] and not any(stacked[1:])
    is_broadcast = all(map(partial(_broadcasts_in_batch, op.shape), shapes, stacked))
    match op:
        case ReshapeOp():
            fits = True
        case Pointwise() | BroadcastOp():
            fits = is_broadcast
        case VectorOp():
            fits = is_broadcast and op.axis != IntAttr(0)
        case MatmulOp():
            fits = is_broadcast if rank > 2 else is_first_alone
        case ConvOp():
            fits = is_first_alone
        case TransposeOp():
            fits = op.axes.data[0] == 0
        case SliceOp():
            fits = op.ranges[0] == range(shapes[0][0])
        case PadOp():
            fits = op.shape[0] == shapes[0][0]
        case PoolOp():
            fits = (op.sizes.data[0], op.strides.data[0], op.shape[0]) == (1, 1, shapes[0][0])
        case ReduceOp():
            fits = 0 not in op.axes.data
        case ConcatOp():
            fits = all(stacked) and op.axis.data > 0
        case GatherOp():
            fits = is_broadcast and (op.axis.data > 0 or not stacked[0])
        case _:
            fits = op.name in _BY_ROWS and is_first_alone and op.properties.get("axis") != IntAttr(0)
    return {} if fits else None


_BY_ROWS = ("graph.softmax", "graph.lookup", "graph.cumulate", "graph.argsort")
"""Ops that work along at most one axis of their first operand."""


class _Batcher:
    """Rewrites the ops of a block one by one, in order."""

    def __init__(self, factor: int):
        self.factor = factor
        self.stacks: dict[SSAValue, SSAValue] = {}
        """The batch that takes the place of each value that differs between samples."""

    def stack(self, build: GraphBuilder, samples: Sequence[SSAValue]) -> SSAValue:
        """Join samples into a batch."""
        return build.concat([build.reshape(sample, shape_of(sample) or (1,)) for sample in samples], 0)

    def stacked(self, build: GraphBuilder, value: SSAValue) -> SSAValue:
        """A value's batch. One that the samples share is repeated."""
        if value in self.stacks:
            return self.stacks[value]
        return self.stack(build, [value] * self.factor)

    def rewrite(self, build: GraphBuilder, op: Operation) -> Sequence[SSAValue]:
        """Build the batches of an op's results: with one op if that can do it, else with a copy for each sample."""
        if isinstance(op, TupleOp):
            return build.insert(TupleOp([self.stacked(build, item) for item in op.items]))
        if not all(map(is_static, op.results)):
            where = ", ".join(node_names(op)) or op.name
            raise ModelError(f"cannot batch {where}, whose result's size depends on the data: leave out --batch-size")
        if isinstance(op, Primitive) and op.shape:
            settings = batch_settings(op, [value in self.stacks for value in op.inputs], self.factor)
            if settings is not None:
                inputs = [self.stacks.get(value, value) for value in op.inputs]
                types = [stacked_type(op.result, self.factor)]
                return build.insert(op.create(operands=inputs, properties=op.properties | settings, result_types=types))
        copies = [self._sample(build, op, sample) for sample in range(self.factor)]
        return [self.stack(build, samples) for samples in zip(*copies, strict=True)]

    def _sample(self, build: GraphBuilder, op: Operation, sample: int) -> Sequence[SSAValue]:
        """Copy an op, to work on one sample of its operands."""
        renamed: dict[SSAValue, SSAValue] = {}
        for value in free_values([op]):
            if value not in self.stacks:
                continue
            size = (shape_of(value) or (1,))[0]
            part = build.slice_axis(self.stacks[value], 0, range(sample * size, (sample + 1) * size))
            renamed[value] = build.reshape(part, shape_of(value))
        return build.insert(op.clone(renamed))


def batch_block(block: Block, factor: int, arguments: Collection[SSAValue]) -> None:
    """Make these arguments of a block, and all its results, `factor` times as long. The samples share the others."""
    batcher, stale = _Batcher(factor), list[Operation]()
    *ops, end = block.ops
    old_arguments = [argument for argument in block.args if argument in arguments]
    for argument in old_arguments:
        batcher.stacks[argument] = block.insert_arg(stacked_type(argument, factor), argument.index)
    for op in ops:
        if isinstance(op, TupleOp) or any(value in batcher.stacks for value in free_values([op])):
            build = GraphBuilder(Builder(InsertPoint.before(op)), op.location)
            batcher.stacks.update(zip(op.results, batcher.rewrite(build, op), strict=True))
            stale.append(op)
    end.operands = [batcher.stacked(GraphBuilder(Builder(InsertPoint.before(end))), value) for value in end.operands]
    for op in reversed(stale):
        block.erase_op(op)
    for argument in old_arguments:
        block.erase_arg(argument)
