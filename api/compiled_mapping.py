"""The mapping of the MLA stages that `afe compile` builds, found by the compiler's own passes."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from ..dialects.common.module import REFERENCE, find_function, set_target
from ..dialects.common.reasons import reasons
from ..dialects.graph import ContractionOp
from ..dialects.mla import MlaStageOp
from ..dialects.text import parse_module
from ..errors import MappingError
from ..mapping.accelerator.files import MappingFile
from ..mapping.accelerator.search import MappedLayer, Options
from ..passes.mla.dataflow import LayerStep
from ..passes.mla.group_pricing import PricedStep, price_group
from ..passes.mla.map_layers import MapLayersPass, forget_mappings
from ..passes.mla.plan import StagePlan, StepGroup, name_of
from ..passes.mla.pricing import Move
from ..passes.mla.stage_mapper import StageMapper
from ..passes.partition.placement_facts import estimate_stage, operator_name
from ..passes.pipeline import LOWER, configured
from ..passes.rewriting import stages
from ..targets.backend import Backend
from ..targets.target import Target
from .compiler import run_passes
from .layers import Int8Graph, isolated_layers
from .model_mapping import ModelMapping, OffMla, Unmapped

_UP_TO_MAPPING = LOWER[: LOWER.index(MapLayersPass)]
_FOR_THE_APU = "The compiler would leave this model to the APU, so the figures are those of --require mla."


def map_as_compiled(
    graph: Int8Graph, target: Target, file: MappingFile, options: Options, progress: Callable[[str], None] | None
) -> ModelMapping:
    """Map a model's MLA stages. Raises an `AfeError` if the compiler would build none."""
    module, notes = _partitioned(graph, target, whatever_it_costs=False), graph.notes
    if not _has_product_on_mla(module):
        module, notes = _partitioned(graph, target, whatever_it_costs=True), (*notes, _FOR_THE_APU)
    if not _has_product_on_mla(module):
        first = next((reason for reason in reasons(module) if reason.operator in ("conv", "matmul")), None)
        raise MappingError(first.text if first else "no product is left for the MLA")

    start = time.perf_counter()
    mapper = StageMapper(module, file, options)
    report = _Report(mapper)
    for plan in mapper.plans:
        mapper.arrange(plan, progress)
        report.add_stage(plan)
    report.add_other_stages(module, file)
    others = [product.isolated.layer for product in report.off_mla]
    others += [result.layer for result in report.layers if isinstance(result, Unmapped)]
    return ModelMapping(
        target.name,
        mapper.hardware.described,
        options,
        tuple(report.layers),
        search_seconds=time.perf_counter() - start,
        warnings=(*mapper.notices, *mapper.file_warnings(file, others), *mapper.search_warnings),
        is_compiled=True,
        moves={name: moves for name, moves in report.moves.items() if moves},
        off_mla=tuple(report.off_mla),
        notes=notes,
        apu_cycles=sum(estimate_stage(x, target.rules)[0] for x in stages(module) if x.backend is Backend.APU),
    )


def _partitioned(graph: Int8Graph, target: Target, whatever_it_costs: bool) -> ModuleOp:
    """The module as `map-layers` gets it, with no mappings."""
    module = parse_module(graph.texts[target.has_vector_unit], constant=graph.constants.get, trusted=True)
    if find_function(module, REFERENCE) is not None:
        raise MappingError("this IR is lowered already")
    set_target(module, target)
    options = {"batch_size": graph.batch_size, "whatever_it_costs": whatever_it_costs}
    run_passes(module, configured(_UP_TO_MAPPING, options))
    forget_mappings(module)
    return module


def _has_product_on_mla(module: ModuleOp) -> bool:
    on_mla = (op for stage in stages(module) if isinstance(stage, MlaStageOp) for op in stage.walk())
    return any(isinstance(op, ContractionOp) for op in on_mla)


class _Report:
    """Collects the layers of a module's stages. A copy or a fill counts with the next layer, or else with the last."""

    def __init__(self, mapper: StageMapper):
        self._mapper = mapper
        self.layers: list[MappedLayer | Unmapped] = []
        self.moves = defaultdict[str, list[Move]](list)
        self.off_mla: list[OffMla] = []
        self._uncounted: list[PricedStep] = []

    def add_stage(self, plan: StagePlan) -> None:
        """Add the layers of an MLA stage that is arranged."""
        for number, group in enumerate(plan.groups):
            try:
                steps = price_group(plan, number).steps
            except MappingError as error:
                self._add_unmapped(plan, group, str(error))
                continue
            for priced in steps:
                if isinstance(priced.step, LayerStep) and priced.cost:
                    mapped = self._mapper.search(plan, priced.step)
                    self.layers.append(replace(mapped, cost=priced.cost, fusion=plan.fusion_of(priced.step)))
                    self.moves[mapped.layer.name] += priced.moves
                    self._count_moves("onload")
                else:
                    self._uncounted.append(priced)
        if self.layers:
            self._count_moves("offload")

    def _add_unmapped(self, plan: StagePlan, group: StepGroup, reason: str) -> None:
        """A layer whose search fails says why itself."""
        for step in (step for step in group.steps if isinstance(step, LayerStep)):
            try:
                self._mapper.search(plan, step)
            except MappingError as error:
                self.layers.append(Unmapped(self._mapper.layer(step), str(error)))
            else:
                self.layers.append(Unmapped(self._mapper.layer(step), reason))
        self._uncounted = []

    def _count_moves(self, part: str) -> None:
        """Add the moves so far to the last layer's cost: to its energy, and to this part of its cycles."""
        moves, self._uncounted = self._uncounted, []
        last = self.layers[-1]
        if not moves or isinstance(last, Unmapped):
            return
        cost, cycles = last.cost, sum(move.cycles for move in moves)
        changes = {
            "energy": cost.energy + sum(move.energy for move in moves),
            "cycles": cost.cycles + cycles,
            "utilisation": cost.utilisation * cost.cycles / (cost.cycles + cycles),
            part: getattr(cost, part) + cycles,
        }
        self.layers[-1] = replace(last, cost=replace(cost, **changes))
        self.moves[last.layer.name] += [move for step in moves for move in step.moves]

    def add_other_stages(self, module: ModuleOp, file: MappingFile) -> None:
        """Add the products that are off the MLA. One that has no mapping even in isolation counts as unmapped."""
        why = {(node, reason.operator): reason.text for reason in reasons(module) for node in reason.nodes}
        for stage in stages(module):
            products = {} if isinstance(stage, MlaStageOp) else isolated_layers(stage, self._mapper.names)
            for op, layer in products.items():
                try:
                    isolated = self._mapper.map_isolated(layer, file.request(layer))
                except MappingError as error:
                    self.layers.append(Unmapped(layer, str(error)))
                    continue
                reason = why.get((name_of(op), operator_name(op)), f"it is on the {stage.backend.name}")
                self.off_mla.append(OffMla(isolated, reason))
