"""Giving the state's tensors the strides of their room, so that a cache grows where it lies."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.layout import Layout
from ...dialects.common.attributes import is_dense, with_layout
from ...dialects.common.module import main_function
from ...dialects.common.state import state_reads, state_tensors, state_writes
from ...dialects.common.tensors import sizes_of
from ...dialects.graph import ConcatOp, PadOp, yielded
from ...dialects.kernel import CompiledStageOp, KernelOp


def reads_any_layout(op: Operation) -> bool:
    """Whether an op takes operands of any layout, as pads, concatenations and the ops in kernels do."""
    return isinstance(op, PadOp | ConcatOp) or isinstance(op.parent_op(), KernelOp)


def appends(module: ModuleOp) -> dict[str, ConcatOp]:
    """The tensors of the state that only grow, each with the concatenation whose first part is its old value."""
    reads, writes = state_reads(module), state_writes(module)
    found: dict[str, ConcatOp] = {}
    for name, new in writes.items():
        if not isinstance(new, OpResult) or not isinstance(stage := new.op, CompiledStageOp):
            continue
        concat = yielded(stage.graph)[new.index].owner
        if not isinstance(concat, ConcatOp) or not all(isinstance(use.operation, ReturnOp) for use in new.uses):
            continue
        old = concat.inputs[0]
        if isinstance(old, BlockArgument) and stage.inputs[old.index] is reads.get(name):
            found[name] = concat
    return found


def lay_out_state(module: ModuleOp) -> None:
    """Lay out what is read of the state, and what is appended to it. `bufferize` copies all else that is written."""
    tensors = {tensor.name: tensor for tensor in state_tensors(module)}
    for name, old in state_reads(module).items():
        layout = tensors[name].layout(sizes_of(old))
        for use in list(old.uses):
            if isinstance(stage := use.operation, CompiledStageOp):
                _lay_out_in(stage, stage.graph.block.args[use.index], layout)
        _retyped(old, layout)
    for name, concat in appends(module).items():
        layout, new = tensors[name].layout(concat.result_sizes), state_writes(module)[name]
        assert isinstance(new.owner, CompiledStageOp)
        _lay_out_in(new.owner, concat.result, layout)
        _retyped(new, layout)
    if tensors:
        main_function(module).update_function_type()


def _retyped(value: SSAValue, layout: Layout) -> SSAValue:
    return Rewriter.replace_value_with_new_type(value, with_layout(value, layout))


def _lay_out_in(stage: CompiledStageOp, value: SSAValue, layout: Layout) -> None:
    """Give a value of a stage a layout, and a dense copy of it to those readers that need one."""
    value, block = _retyped(value, layout), stage.graph.block
    others = {use for use in value.uses if not reads_any_layout(use.operation) and use.operation is not block.last_op}
    if not others or is_dense(value):
        return
    copy = stage.KERNEL(Block(), value)
    place = InsertPoint.after(value.op) if isinstance(value, OpResult) else InsertPoint.at_start(block)
    Rewriter.insert_op(copy, place)
    value.replace_uses_with_if(copy.result, lambda use: use in others)
