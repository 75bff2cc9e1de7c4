"""Turn each chain of native stages into one entry function on buffers. A copy of the model stays as @reference.

%y = apu.stage 1 (%a = %x) {             func.func @entry1(%x: memref, %y: memref) {
  %r = apu.kernel {...}          ->        %a = loop.tensor %x
  graph.yield %r                           %r = apu.kernel {...}
}                                          loop.write %y, %r stage 1
                                         }
                                         %y = loop.enter %x function entry1

A model with state is one such function, in which a tensor of the state has one buffer before and after the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from xdsl.context import Context
from xdsl.dialects.builtin import MemRefType, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.sizes import dims_in
from ...dialects import loop
from ...dialects.common.attributes import buffer_for, buffer_type
from ...dialects.common.interfaces import free_values
from ...dialects.common.locations import node_names
from ...dialects.common.module import REFERENCE, find_function, main_function, make_function, returned, target_of
from ...dialects.common.numbers import IntsAttr, WordAttr
from ...dialects.common.state import MAIN, entry_name, state_reads, state_tensors, state_writes
from ...dialects.common.tensors import dtype_of, sizes_of
from ...dialects.graph import CpuStageOp, StageOp
from ...errors import ModelError
from ..rewriting import stages
from ..schedule.state_layouts import appends
from . import control as control  # registers its lowerings
from .buffers import Bufferizer


def _delay_views(body: Block) -> None:
    """Move each view whose offset depends on a size from the data to where that size is known."""
    views = [op for op in body.ops if isinstance(op, loop.ViewOp)]
    for definition in [op for op in body.walk() if isinstance(op, loop.DefineSizeOp)]:
        for view in views:
            if definition.defined in dims_in([view.offset.data]):
                view.detach()
                Rewriter.insert_op(view, InsertPoint.after(definition))


def _outline(module: ModuleOp, chain: list[StageOp]) -> None:
    """Replace consecutive stages by a call of a new entry function."""
    inputs, members = free_values(chain), set[Operation](chain)
    results = [value for stage in chain for value in stage.results]
    outputs = [value for value in results if any(use.operation not in members for use in value.uses)]
    body = Block(arg_types=[buffer_for(value) for value in (*inputs, *outputs)])
    buffers = Bufferizer(body, target_of(module).cpu)
    buffers.homes.update(zip(inputs, body.args, strict=False))
    buffers.rewrite(chain, outputs, body.args[len(inputs) :])
    enter = _enter(module, buffers, chain[0].stage, inputs, outputs)
    main = main_function(module).body.block
    main.insert_op_before(enter, chain[0])
    for old, new in zip(outputs, enter.results, strict=True):
        old.replace_all_uses_with(new)
    for stage in reversed(chain):
        main.erase_op(stage)


def _outline_with_state(module: ModuleOp) -> None:
    """Replace all the stages by a call of one function, which takes all the inputs and gives all the outputs."""
    main, chain = main_function(module), stages(module)
    if nodes := [name for s in chain if isinstance(s, CpuStageOp) for op in s.walk() for name in node_names(op)]:
        raise ModelError(
            f"a model with state needs a kernel for every node, and {nodes[0]!r} has none. --strict says why"
        )
    inputs, outputs = list(main.args), list(returned(main))
    reads, writes = list(state_reads(module)), list(state_writes(module))
    tensors = {tensor.name: tensor for tensor in state_tensors(module)}

    def buffer_types(values: Sequence[SSAValue], names: Sequence[str]) -> list[MemRefType]:
        layouts = [None] * (len(values) - len(names))
        layouts += [tensors[n].layout(sizes_of(value)) for n, value in zip(names, values[len(layouts) :], strict=True)]
        return [buffer_type(sizes_of(x), dtype_of(x), layout) for x, layout in zip(values, layouts, strict=True)]

    body = Block(arg_types=[*buffer_types(inputs, reads), *buffer_types(outputs, writes)])
    buffers = Bufferizer(body, target_of(module).cpu)
    buffers.homes.update(zip(inputs, body.args, strict=False))
    targets: list[SSAValue] = list(body.args[len(inputs) :])
    tied, appended = [loop.UNTIED] * len(outputs), appends(module)
    replaced: list[tuple[SSAValue, SSAValue]] = []
    for position, name in enumerate(writes, len(outputs) - len(writes)):
        if name not in reads:
            continue
        old = tied[position] = len(inputs) - len(reads) + reads.index(name)
        if name in appended:
            buffers.homes[inputs[old]] = buffers.view(targets[position], body.args[old].type)
        else:
            # The old value may be read to the end, and a run that fails must leave it whole.
            spare = buffers.allocate(buffer_for(outputs[position]))
            replaced.append((spare, targets[position]))
            targets[position] = spare
    # The state comes first, as a value that is also an output can be computed in only one of its places.
    buffers.rewrite(chain, outputs[::-1], targets[::-1])
    for spare, target in replaced:
        buffers.copy(spare, target)

    enter = _enter(module, buffers, 1, inputs, outputs)
    enter.tied = IntsAttr.of(tied)
    *_, end = main.body.block.ops
    main.body.block.insert_op_before(enter, end)
    end.operands = enter.results
    for stage in reversed(chain):
        main.body.block.erase_op(stage)


def _enter(
    module: ModuleOp, buffers: Bufferizer, number: int, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue]
) -> loop.EnterOp:
    """Add the entry function that has been written to the module, and return a call of it."""
    body = buffers.function
    body.add_ops([buffers.block.detach_op(op) for op in list(buffers.block.ops)])
    for op in reversed(list(body.ops)):
        if isinstance(op, loop.ViewOp | loop.AllocOp) and not op.result.uses:
            body.erase_op(op)
    _delay_views(body)

    name = f"entry{number}" if entry_name(module) == MAIN else f"entry{number}_{entry_name(module)}"
    module.body.block.add_op(make_function(name, body, []))
    types = [value.type for value in outputs]
    return loop.EnterOp.create(operands=inputs, result_types=types, properties={"function": WordAttr(name)})


@dataclass(frozen=True)
class BufferizePass(ModulePass):
    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if find_function(op, REFERENCE) is not None:
            return
        main = main_function(op)
        if len(stages(op)) != len(main.body.block.ops) - 1:
            raise ModelError("bufferize needs every op to be in a stage: run partition first")
        reference = main.clone()
        reference.sym_name = StringAttr(REFERENCE)
        op.body.block.insert_op_before(reference, main)
        if state_tensors(op):
            _outline_with_state(op)
        for is_interpreted, chain in groupby(stages(op), key=lambda stage: isinstance(stage, CpuStageOp)):
            if not is_interpreted:
                _outline(op, list(chain))
