"""Choose each kernel's loop nest. A kernel that has a mapping keeps it.

%y = apu.kernel -> tensor<64x64xf32> {
  graph.matmul                   ->    apu.kernel mapping [m by 32 threaded, k by 16, m by 6, c, m unrolled, ...]
}
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.attributes import MappingAttr, layout_of
from ..dialects.graph import ConstantOp
from ..dialects.kernel import CompiledStageOp, KernelOp
from ..dialects.module import target_of
from ..mapping.cpu import best_mapping
from ..mapping.cpu_problem import Problem
from ..mapping.layout import Layout
from ..targets.cpu import Cpu
from .rewriting import stages


def _layout(operand: Hashable) -> Layout:
    return layout_of(cast(SSAValue, operand))


def _is_constant(operand: Hashable) -> bool:
    return isinstance(cast(SSAValue, operand).owner, ConstantOp)


def problem_of(kernel: KernelOp, cpu: Cpu, extents: tuple[int, ...] | None = None) -> Problem:
    return Problem.of(kernel.space(), _layout, _is_constant, layout_of(kernel.result), cpu, extents)


def map_kernel(kernel: KernelOp, cpu: Cpu) -> None:
    if kernel.mapping is None:
        is_whole = not isinstance(kernel.parent_op(), KernelOp) and not kernel.producers
        kernel.mapping = MappingAttr(best_mapping(problem_of(kernel, cpu), is_whole).mapping)


@dataclass(frozen=True)
class MapLoopsPass(ModulePass):
    name = "map-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = target_of(op).cpu
        for stage in stages(op):
            for kernel in stage.walk() if isinstance(stage, CompiledStageOp) else ():
                if isinstance(kernel, KernelOp):
                    map_kernel(kernel, cpu)
