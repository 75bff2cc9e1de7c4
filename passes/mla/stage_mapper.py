"""Mapping all the layers of a module's MLA stages. `map-layers` writes the result into the IR; `afe map` reports it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from xdsl.dialects.builtin import ModuleOp

from ...algebra.layer import Layer
from ...algebra.schedule import Mapping
from ...dialects.common.module import target_of
from ...dialects.graph import ContractionOp
from ...dialects.mla import MlaStageOp
from ...dialects.mla.description import describe
from ...errors import MappingError
from ...mapping.accelerator.search import MappedLayer, Mapper, Options, Request
from ...mapping.accelerator.stored import stored
from .dataflow import LayerStep
from .feasibility import least_mapping
from .hardware import Hardware
from .homes import settle_homes
from .naming import LayerNames, in_own_loops
from .plan import StagePlan
from .pricing import layer_cost

if TYPE_CHECKING:
    from ...mapping.accelerator.files import MappingFile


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

    def choose_homes(self, plan: StagePlan, progress: Callable[[str], None] | None = None) -> None:
        """Settle which of a stage's tensors stay on chip. That searches its layers, whose names `progress` is told."""

        def has_mapping(step: LayerStep) -> bool:
            if progress is not None:
                progress(self.layer(step).name)
            try:
                if step.op.mapping is None:
                    self.search(plan, step)
                else:
                    layer_cost(plan, step)
            except MappingError:
                return False
            return True

        settle_homes(plan, self._requests, has_mapping)
        plan.check_fit()

    def search(self, plan: StagePlan, step: LayerStep) -> MappedLayer:
        """A layer's best mapping under the plan's homes. Raises `MappingError` if it has none."""
        layer, request = plan.in_place(self.layer(step), step), self._requests[step]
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
            return Request(request.spatial, origin=request.origin)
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
