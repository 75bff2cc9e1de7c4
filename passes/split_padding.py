"""Take the padding out of convolutions and pools, so that their kernels have no edge cases.

The pad costs little: `assign-layouts` has its producer write straight into the padded buffer.

    %y = graph.conv %x, %w before [1, 1] after [1, 1]    ->    %p = graph.pad %x before [0, 1, 1, 0] after [0, 1, 1, 0]
                                                               %y = graph.conv %p, %w before [0, 0] after [0, 0]
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.graph import ConvOp, GraphBuilder, PoolOp
from ..dialects.numbers import IntsAttr
from ..dialects.tensors import dtype_of
from ..mapping.space import identity
from .rewriting import rewrite_compiled_stages, rule


@rule(ConvOp)
def split_conv(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    before, after = op.before.data, op.after.data
    if not any(before + after):
        return None
    padded = build.pad(op.inputs[0], (0, *before, 0), (0, *after, 0), op.fill_value)
    none = IntsAttr((0,) * len(before))
    return build.add(op.rebuilt([padded, op.inputs[1]], before=none, after=none))


@rule(PoolOp)
def split_pool(op: PoolOp, build: GraphBuilder) -> SSAValue | None:
    before, after = op.before.data, op.after.data
    if not any(before + after):
        return None
    padded = build.pad(op.input, before, after, identity(op.by.data, dtype_of(op.input)))
    none = IntsAttr((0,) * len(before))
    return build.add(op.rebuilt([padded], before=none, after=none))


@dataclass(frozen=True)
class SplitPaddingPass(ModulePass):
    name = "split-padding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_compiled_stages(op, split_conv, split_pool)
