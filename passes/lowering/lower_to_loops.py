"""Turn each kernel into a function of loops, as its mapping says, and a launch. Equal kernels share a function.

%a = loop.tensor %x                                     apu.parallel %x, %y kernel exp_41c7 blocks 1 stage 1
%r = apu.kernel mapping [d0 by 16, d0 vector] {         ...
  graph.exp %a                                  ->      func.func @exp_41c7(%block, %in, %out) {
}                                                         loop.for count 4 (%d0) { loop.load, ..., loop.store }
loop.write %y, %r stage 1                               }
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.sizes import Size
from ...dialects import loop
from ...dialects.common.module import target_of
from ...dialects.graph import ConstantOp
from ...targets.target import Target
from . import mla as mla  # registers its lowering
from . import ordered as ordered  # registers its lowerings
from . import suppress as suppress
from .builder import LoopBuilder
from .conversions import fold_conversions
from .kernels import KernelFunction, lower_op
from .outline import outline_kernels, set_blocks
from .packs import pack_stores


def lower_function(function: FuncOp, target: Target) -> Size:
    """Replace the body of an outlined kernel by its loops, and return their number of blocks."""
    body = function.body.block
    *old, end = body.ops
    (op,) = (op for op in old if not isinstance(op, loop.TensorOp | ConstantOp | loop.WriteOp))
    inputs: dict[SSAValue, SSAValue] = {read.result: read.buffer for read in old if isinstance(read, loop.TensorOp)}
    block, *buffers = body.args

    build = LoopBuilder(body)
    build.location = op.location
    blocks = lower_op(op, KernelFunction(build, target, block, inputs, buffers[len(inputs) :]))
    for replaced in reversed(old):
        body.erase_op(replaced)
    body.add_op(body.detach_op(end))
    if target.cpu.isa.has_converting_accesses:
        fold_conversions(function, target.cpu.isa)
    if target.cpu.isa.has_packs:
        pack_stores(function)
    return blocks


@dataclass(frozen=True)
class LowerToLoopsPass(ModulePass):
    name = "lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        set_blocks(op, {function.sym_name.data: lower_function(function, target) for function in outline_kernels(op)})
