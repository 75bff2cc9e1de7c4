"""Choose which MLA layers are fused, which tensors stay on chip, and each layer's mapping and buffers.

%y = mla.layer -> tensor<1x7x7x64xi8> {       %y = mla.layer mapping [K by 16 holds(O: sram, W: dram, I: sram), ...,
  graph.conv ...                         ->                           C spatial across D2, K spatial across D1]
}                                                            buffers [W: sram 2 x [3, 3, 64, 1, 16], ...] ...

The highest memory that a mapping gives an operand is its home: this layer finds I in sram, and leaves O there.
A layer that has a mapping keeps it. The first layer of a stack also gets `stack [layers 3, rows 4]`.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.common.attributes import MappingAttr
from ...dialects.common.module import add_notice
from ...dialects.common.numbers import IntAttr
from ...dialects.mla import LayerOp, MlaStageOp
from ...dialects.mla.stacks import OperandNamesAttr, StackAttr
from ...mapping.accelerator.search import Fusion, Options
from ..rewriting import stages
from .pricing import record_buffers
from .stage_mapper import StageMapper


def record_fusion(op: LayerOp, fusion: Fusion) -> None:
    op.stack = StackAttr(fusion.stack) if fusion.stack else None
    op.resident = OperandNamesAttr(fusion.resident) if fusion.resident else None
    op.prefetch = IntAttr(1) if fusion.prefetch else None
    op.planes = IntAttr(fusion.planes) if fusion.planes else None


def forget_mappings(module: ModuleOp) -> None:
    """Undo the pass, so that it can choose again."""
    for op in module.walk():
        if isinstance(op, LayerOp):
            op.mapping = op.buffers = op.finished_in = None
            record_fusion(op, Fusion())


@dataclass(frozen=True)
class MapLayersPass(ModulePass):
    """Chooses which MLA layers are fused, which tensors stay on chip, and each layer's mapping and buffers."""

    name = "map-layers"

    mapping: str | None = None
    """The path of a mapping file."""
    fuse_layers: bool = True
    """Whether layers may be fused into stacks, and their weights fetched ahead."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        on_mla = [stage for stage in stages(op) if isinstance(stage, MlaStageOp)]
        layers = [layer for stage in on_mla for layer in stage.walk() if isinstance(layer, LayerOp)]
        if self.mapping is not None and all(layer.mapping is not None for layer in layers):
            add_notice(op, "the mapping file has no effect, as nothing is left to map onto an MLA")
        if not on_mla:
            return
        mapper = self._mapper(op)
        for notice in mapper.notices:
            add_notice(op, notice)
        for plan in mapper.plans:
            mapper.arrange(plan)
            for step in plan.layers:
                record_fusion(step.op, plan.fusion_of(step))
                if step.op.mapping is None:
                    step.op.mapping = MappingAttr(mapper.for_ir(step, mapper.search(plan, step)))
                record_buffers(plan, step)
        for warning in mapper.search_warnings:
            add_notice(op, warning)

    def _mapper(self, module: ModuleOp) -> StageMapper:
        options = Options(fuse_layers=self.fuse_layers)
        if self.mapping is None:
            return StageMapper(module, None, options)
        from ...mapping.accelerator.files import read_mapping_file  # pydantic is slow to import

        file = read_mapping_file(self.mapping)
        mapper = StageMapper(module, file, options)
        mapper.notices += mapper.file_warnings(file, others=[])
        return mapper
