"""Mapping all the layers of a module's MLA stages. `map-layers` writes the result into the IR; `afe map` reports it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from xdsl.dialects.builtin import ModuleOp

from ...algebra.layer import Layer
from ...algebra.nest import extent, unrolls
from ...algebra.schedule import Mapping
from ...dialects.common.module import target_of
from ...dialects.graph import ContractionOp
from ...dialects.mla import MlaStageOp
from ...dialects.mla.description import describe
from ...errors import MappingError
from ...mapping.accelerator.fusion.resizing import resized
from ...mapping.accelerator.objective import rank
from ...mapping.accelerator.search import Fusion, MappedLayer, Mapper, Options, Request
from ...mapping.accelerator.stored import stored
from .dataflow import LayerStep
from .feasibility import least_mapping
from .fusion_search import Arrangement, FusionSearch
from .group_pricing import price_groups
from .hardware import Hardware
from .homes import first_homes, requested_homes, settle_homes
from .naming import LayerNames, in_own_loops
from .plan import Homes, StagePlan, name_of
from .pricing import layer_cost
from .rough_costs import least_unfused_cycles
from .sampling import KnownLayer, LayerSampler

if TYPE_CHECKING:
    from ...mapping.accelerator.files import MappingFile


class _Priced(NamedTuple):
    planes: dict[int, int]
    arrangement: Arrangement
    figures: tuple[float, float]


class StageMapper:
    """The plans of a module's MLA stages, and the search for their layers' mappings."""

    def __init__(self, module: ModuleOp, file: MappingFile | None = None, options: Options | None = None):
        self.hardware = Hardware.of(target_of(module))
        self._mapper = Mapper(self.hardware.described, options)
        self.plans = [StagePlan(op, self.hardware) for op in module.walk() if isinstance(op, MlaStageOp)]
        self.notices = list(self.hardware.notices)
        self.names = LayerNames(module)
        steps = [step for plan in self.plans for step in plan.layers]
        steps.sort(key=lambda step: step.form.weights is None)  # A node's name goes to its product, if it has one.
        self._named = {step: self.names.name(step.op, step.form.layer) for step in steps}
        self._requests = {step: Request() if file is None else self._request(file, step) for step in steps}
        self._sampler = LayerSampler(self.hardware, self._mapper.options, self._known)
        self._progress: Callable[[str], None] | None = None

    @property
    def search_warnings(self) -> list[str]:
        """What the searches so far have to say."""
        return self._mapper.warnings

    def layer(self, step: LayerStep) -> Layer:
        """A step's layer as users know it, with all its operands in the top memory."""
        return self._named[step].layer

    def file_warnings(self, file: MappingFile, others: list[Layer]) -> list[str]:
        """What in a mapping file has no effect on these layers, nor on some others."""
        layers: list[Layer] = []
        for step, named in self._named.items():
            also_known = tuple((loop, 1) for loop in self._own_names(step))
            layers.append(replace(named.layer, loops=named.layer.loops + also_known))
        return file.warnings([*layers, *others])

    def arrange(self, plan: StagePlan, progress: Callable[[str], None] | None = None) -> None:
        """Settle a stage's stacks, and which of its tensors stay on chip.

        That searches its layers, whose names `progress` is told.
        """
        self._progress = progress
        if any(self._stated_fusion(step) != Fusion() for step in plan.layers):
            try:
                self._arrange_as_stated(plan)
            except MappingError as error:
                raise MappingError(f"{self._cite(plan, str(error))}{error}") from None
            return
        fixed = dict(plan.stated_homes()) | requested_homes(plan, {step: self._requests[step] for step in plan.layers})
        options, least, fused = self._mapper.options, 0.0, None
        if options.fuse_layers:
            if options.objective == "latency":
                least = least_unfused_cycles(plan, fixed | first_homes(plan, fixed))
            fused = self._arrange_fused(plan, fixed)
        if fused and fused.figures[0] <= least:
            return
        plan.lay_out({})
        plan.arrange((), (), fixed)
        settle_homes(plan, fixed, lambda step: self._has_mapping(plan, step))
        if fused and fused.figures < (self._figures(plan) or (inf, inf)):
            plan.lay_out(fused.planes)
            plan.arrange(*fused.arrangement)
        self._map_all(plan)
        plan.check_fit()

    def _cite(self, plan: StagePlan, problem: str) -> str:
        """The place in a mapping file that states the fusion of the layer with a problem, or else of the stage."""
        stating = [step for step in plan.layers if step.op.mapping is None and self._requests[step].fusion != Fusion()]
        named = [step for step in stating if name_of(step.op) in problem]
        return f"{self._requests[(named or stating)[0]].origin}: " if stating else ""

    def _stated_fusion(self, step: LayerStep) -> Fusion:
        """The IR's, or for a layer that has no mapping there the file's."""
        op = step.op
        in_ir = Fusion(
            stack=op.stack.data if op.stack else None,
            resident=op.resident.data if op.resident else (),
            prefetch=bool(op.prefetch and op.prefetch.data),
            planes=op.planes.data if op.planes else 0,
        )
        return in_ir if op.mapping is not None or in_ir != Fusion() else self._requests[step].fusion

    def _arrange_as_stated(self, plan: StagePlan) -> None:
        """Tensors for which nothing is stated stay in the top memory."""
        stated = {step: self._stated_fusion(step) for step in plan.layers}
        plan.lay_out({step.number: fusion.planes for step, fusion in stated.items() if fusion.planes})
        stacks = plan.stacks_of({step: fusion.stack for step, fusion in stated.items() if fusion.stack})
        fused = dict.fromkeys(step for stack in stacks for step in stack.shape.layers)
        alone = {step: self._requests[step] for step in plan.layers if step not in fused}
        if stray := next((step for step in alone if stated[step].resident), None):
            raise MappingError(
                f"{name_of(stray.op)} is in no stack, so its mapping says what is resident: leave that out"
            )
        homes = dict(plan.stated_homes(stacks)) | requested_homes(plan, alone)
        homes |= {buffer: home for step in fused for buffer, home in plan.resident_homes(step, stated[step].resident)}
        plan.unrolls = {step.number: self._unrolls(step) for step in plan.layers if step.op.mapping is None}
        plan.arrange(stacks, [step.number for step, fusion in stated.items() if fusion.prefetch], homes)
        plan.check_fit()
        self._map_all(plan)

    def _unrolls(self, step: LayerStep) -> dict[str, int]:
        """What a layer in a fused stage is to unroll each of the hardware's loops by."""
        if not self._is_settled(step):
            return self._sampler.sample(step).unrolled
        factors = unrolls(self._requests[step].spatial)
        return {hardware: extent(factors, own) for own, hardware in self._hardware_names(step).items()}

    def _arrange_fused(self, plan: StagePlan, fixed: Homes) -> _Priced | None:
        """Arrange a plan as the search finds best, and price it. Returns None if that fuses and prefetches nothing."""
        free = [step for step in plan.layers if not self._is_settled(step)]
        if len(plan.steps) < 2 or not free or not any(map(self.hardware.resident, ("I", "W", "O"))):
            return None
        try:
            plan.lay_out(self._sampler.choose_planes(plan, free))
            samples = {step: self._sampler.sample(step) for step in free}
        except MappingError:
            return None
        plan.unrolls = {step.number: sample.unrolled for step, sample in samples.items()}
        for arrangement in FusionSearch(plan, samples, fixed, self._mapper.options.objective).arrangements():
            plan.arrange(*arrangement)
            if not plan.is_fused:
                return None
            if not plan.overfull_memory() and (figures := self._figures(plan)):
                return _Priced(plan.planes, arrangement, figures)
        return None

    def _is_settled(self, step: LayerStep) -> bool:
        """Whether a layer's loops are given. They are then those of the whole layer, which so runs on its own."""
        request = self._requests[step]
        return step.op.mapping is not None or request.temporal is not None or bool(request.pins)

    def _has_mapping(self, plan: StagePlan, step: LayerStep) -> bool:
        try:
            if step.op.mapping is None:
                plan.mappings[step.number] = self.for_ir(step, self.search(plan, step))
            else:
                layer_cost(plan, step)
        except MappingError:
            plan.mappings.pop(step.number, None)
            return False
        return True

    def _map_all(self, plan: StagePlan) -> bool:
        """Give the plan a mapping for each layer that has one, and return whether all have."""
        unmapped = [step for step in plan.layers if not self._has_mapping(plan, step)]
        return not unmapped

    def _figures(self, plan: StagePlan) -> tuple[float, float] | None:
        """What the cost model says of a plan, as the objective ranks it. Returns None if it cannot run."""
        if not self._map_all(plan):
            return None
        try:
            plan.check_fit()
            steps = [step for group in price_groups(plan) for step in group.steps]
        except MappingError:
            return None
        return rank(self._mapper.options.objective, sum(x.energy for x in steps), sum(x.cycles for x in steps))

    def _known(self, step: LayerStep) -> KnownLayer:
        self._tell(step)
        own_names = {hardware: own for own, hardware in self._hardware_names(step).items()}
        return KnownLayer(self.layer(step), own_names, self._requests[step])

    def _tell(self, step: LayerStep) -> None:
        if self._progress is not None:
            self._progress(self.layer(step).name)

    def search(self, plan: StagePlan, step: LayerStep) -> MappedLayer:
        """A layer's best mapping under the plan's homes. Raises `MappingError` if it has none."""
        self._tell(step)
        layer, request = plan.in_place(self.layer(step), step), self._requests[step]
        if plan.is_fused and not self._is_settled(step):
            sample = self._sampler.sample(step).mapped
            spatial, temporal = resized(sample.spatial, sample.temporal, layer)
            if plan.stack_of(step):
                return self._mapper.map(layer, replace(request, spatial=spatial, temporal=temporal))
            return self._mapper.map(layer, replace(request, spatial=spatial))
        try:
            return self._mapper.map(layer, request)
        except MappingError:
            if request != Request() or layer.vector or layer != self.layer(step):
                raise
        # Placement has seen this one fit, and the search is a heuristic that could miss it.
        return self._mapper.map(layer, Request(temporal=least_mapping(layer, self.hardware)))

    def map_isolated(self, layer: Layer, request: Request) -> MappedLayer:
        """The best mapping of a layer that is in no stage."""
        return self._mapper.map(layer, request)

    def for_ir(self, step: LayerStep, mapped: MappedLayer) -> Mapping:
        """A mapping over the hardware's eight loops."""
        names = self._hardware_names(step)
        loops = stored(mapped.layer, mapped.spatial, mapped.temporal).loops
        return Mapping(tuple(replace(loop, axis=(names[loop.name],)) for loop in loops))

    def _hardware_names(self, step: LayerStep) -> dict[str, str]:
        """The hardware's loop for each loop of a layer as users know it."""
        renamed, form = self._named[step].renamed, step.form
        return {renamed.get(loop, loop): form.hardware_loops.get(loop, loop) for loop in form.layer.sizes}

    def _own_names(self, step: LayerStep) -> dict[str, str]:
        """The layer's name for each of the hardware's loops that it calls something else."""
        sizes = self.layer(step).sizes
        return {hardware: own for own, hardware in self._hardware_names(step).items() if hardware not in sizes}

    def _request(self, file: MappingFile, step: LayerStep) -> Request:
        layer = self.layer(step)
        request = file.request(layer)
        if request.roles.get("I", "I1") != "I1":
            raise MappingError(f"{request.origin}: a compiled layer takes I as I1 and W as I2; link them that way")
        request = in_own_loops(request, self._own_names(step))
        if request.temporal is not None and self._suits_only_the_product(request, step):
            self.notices.append(
                f"{request.origin}: this entry suits the product of {layer.name} alone, and not the whole layer "
                "as it is compiled; keeping only its spatial mapping"
            )
            return Request(request.spatial, origin=request.origin, fusion=request.fusion)
        return request

    def _suits_only_the_product(self, request: Request, step: LayerStep) -> bool:
        """Whether a complete mapping was made for an isolated product, and has no room for the bias, say."""
        product = step.op.body.block.first_op
        if not isinstance(product, ContractionOp):
            return False
        named = self._named[step]
        return self._fits(describe(product).renamed(named.renamed), request) and not self._fits(named.layer, request)

    def _fits(self, layer: Layer, request: Request) -> bool:
        try:
            self._mapper.map(layer, request)
        except MappingError:
            return False
        return True
