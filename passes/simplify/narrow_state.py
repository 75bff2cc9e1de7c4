"""Convert to and from a state whose tensors are stored in a narrower type than the model computes in.

%new = graph.concat %old, %k : tensor<?x64xf32>    ->    %new = graph.concat %old, (graph.cast %k) : tensor<?x64xf16>
%y = graph.matmul %p, %new                               %y = graph.matmul %p, (graph.cast %new)
"""

from dataclasses import dataclass

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.space import DType
from ...dialects.common.module import main_function
from ...dialects.common.state import state_reads, state_tensors, state_writes
from ...dialects.common.tensors import dtype_of, sizes_of, tensor_type
from ...dialects.graph import CastOp, ConcatOp, GraphBuilder
from ..rewriting import is_partitioned, rewrite


def _narrowed(value: SSAValue, dtype: DType, build: GraphBuilder) -> SSAValue:
    """The value in the narrow type. What has been widened from that is not converted back."""
    source = value.owner
    if isinstance(source, CastOp) and dtype_of(source.input) == dtype:
        return source.input
    return build.cast(value, dtype)


def _narrow_concat(concat: ConcatOp, dtype: DType) -> SSAValue:
    """Join the parts once they are narrow, and give the readers that result, widened."""
    build = GraphBuilder(Builder(InsertPoint.before(concat)), concat.location)
    narrow = build.concat([_narrowed(part, dtype, build) for part in concat.inputs], concat.axis.data)
    wide = build.cast(narrow, dtype_of(concat.result))
    Rewriter.replace_op(concat, [], [wide])
    return wide


@dataclass(frozen=True)
class NarrowStatePass(ModulePass):
    name = "narrow-state"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        stored = {tensor.name: np.dtype(tensor.dtype) for tensor in state_tensors(op)}
        values = [*state_reads(op).items(), *state_writes(op).items()] if stored else []
        if is_partitioned(op) or all(dtype_of(value) == stored[name] for name, value in values):
            return
        main = main_function(op)
        block = main.body.block
        for name, old in state_reads(op).items():
            if (dtype := dtype_of(old)) != stored[name]:
                old = Rewriter.replace_value_with_new_type(old, tensor_type(sizes_of(old), stored[name]))
                wide = GraphBuilder(Builder(InsertPoint.at_start(block))).cast(old, dtype)
                old.replace_uses_with_if(wide, lambda use, cast=wide.owner: use.operation is not cast)
        *_, end = block.ops
        names = list(state_writes(op))
        for position, name in enumerate(names, len(end.operands) - len(names)):
            new = end.operands[position]
            if dtype_of(new) != stored[name] and isinstance(new.owner, ConcatOp):
                new = _narrow_concat(new.owner, stored[name])
            end.operands[position] = _narrowed(new, stored[name], GraphBuilder(Builder(InsertPoint.before(end))))
        main.update_function_type()
        rewrite(op)  # drops the conversions that nothing reads
