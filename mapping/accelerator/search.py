"""Mapping a layer: the way into this package."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ...algebra.layer import Layer
from ...algebra.nest import SpatialMapping, Stacking, TemporalMapping
from ...algebra.schedule import Mapping
from ...errors import MappingError
from ...targets.accelerator import Accelerator, Role
from .constraints import PermutationConstraint, Pin, constraints_from_pins
from .cost.batch import temporal_mapping
from .cost.evaluation import Cost, Setting, cost_model, itemise, price
from .cost.model import CostModel
from .cost.vector import LANES, lanes_for
from .dataflow import why_not_run
from .loma import LomaEngine, TemporalMappingType
from .objective import OBJECTIVES, Objective, rank
from .spatial import reduce_spatial
from .spatial_search import propose
from .stored import stored
from .temporal_search import Found, TemporalSearch, best

DEFAULT_LPF_LIMIT = 6
MOST_LOOPS = 8
"""LOMA needs a factor for each loop, so with more than this it would take minutes to give the search one start."""
FINALISTS = 2
"""The spatial mappings that get a full search."""
_GAP_DIGITS = 9
"""A gap is rounded to these decimals, so that an optimal mapping shows exactly 0."""


@dataclass(frozen=True)
class Options:
    objective: Objective = "latency"
    cost_model: Setting = "executable"
    engine: Literal["auto", "loma"] = "auto"
    lpf_limit: int = DEFAULT_LPF_LIMIT
    """The most factors that LOMA permutes: as the engine, or for the result that `auto` is never worse than."""
    mapping_type: TemporalMappingType | str = TemporalMappingType.UNEVEN
    progress: bool = False
    fuse_layers: bool = True
    """Whether a model's layers may be fused into stacks, and their weights fetched ahead."""

    def __post_init__(self) -> None:
        if self.objective not in OBJECTIVES:
            raise MappingError(f"there is no objective {self.objective!r}; there are {', '.join(OBJECTIVES)}")
        if self.engine not in ("auto", "loma"):
            raise MappingError(f"there is no engine {self.engine!r}; there are auto and loma")
        if self.lpf_limit < 1:
            raise MappingError(f"the lpf limit must be 1 or more, not {self.lpf_limit}")
        if self.engine == "auto" and self.mapping_type != TemporalMappingType.UNEVEN:
            raise MappingError("only the loma engine makes even mappings; choose it, or leave the mapping type uneven")


@dataclass(frozen=True)
class Fusion:
    """How a layer runs with its neighbours. docs/fusion.md says what each field means."""

    stack: Stacking | None = None
    resident: tuple[str, ...] = ()
    prefetch: bool = False
    planes: int = 0


@dataclass(frozen=True)
class Request:
    """What a user has settled of a layer's mapping. The search does the rest."""

    spatial: SpatialMapping = field(default_factory=SpatialMapping)
    """The axes that are left out are searched."""
    hints: dict[str, tuple[str, ...]] = field(default_factory=dict[str, tuple[str, ...]])
    """The loops that each searched axis may unroll."""
    pins: tuple[Pin, ...] = ()
    temporal: TemporalMapping | None = None
    """With this nothing is left to search, and the mapping is costed as it stands."""
    roles: dict[str, Role] = field(default_factory=dict[str, Role])
    """Inputs, by name, that the hardware is to see in another role."""
    origin: str = field(default="", compare=False, repr=False)
    """The file and line that asked for this, for messages."""
    fusion: Fusion = field(default_factory=Fusion, compare=False, repr=False)
    """For the planner of the layer's stage. It has no bearing on the search for one layer."""


@dataclass(frozen=True)
class MappedLayer:
    layer: Layer
    spatial: SpatialMapping
    temporal: TemporalMapping
    cost: Cost
    gap: float
    """How far the objective lies above a lower bound under this spatial mapping: 0.05 is 5%, and 0 is optimal."""
    fusion: Fusion = field(default_factory=Fusion)

    def schedule(self) -> Mapping:
        """The mapping in the form that the whole compiler uses."""
        return stored(self.layer, self.spatial, self.temporal)


class Mapper:
    """Maps layers onto one accelerator. Equal layers are searched once."""

    def __init__(self, accelerator: Accelerator, options: Options | None = None) -> None:
        self.accelerator = accelerator
        self.options = options or Options()
        self._results: dict[tuple[Layer, str], MappedLayer | str] = {}
        """By layer and request: the mapping, or why there is none."""
        self.warnings: list[str] = []

    def map(self, layer: Layer, request: Request | None = None) -> MappedLayer:
        """Raises `MappingError`, with the layer's name and the reason, if it has no mapping."""
        request = request or Request()
        is_for_lanes = LANES in request.spatial or (request.temporal and not request.spatial)
        if layer.vector is not None and not is_for_lanes:
            request = Request()  # What is asked of the array does not bind the vector unit.
        inputs = tuple(replace(x, role=request.roles.get(x.name, x.role)) for x in layer.inputs)
        layer = replace(layer, inputs=inputs)
        key = layer, repr(request)
        if key not in self._results:
            try:
                self._results[key] = self._map(layer, request)
            except MappingError as error:
                self._results[key] = str(error)
        result = self._results[key]
        if isinstance(result, str):
            asked = f" as {request.origin} asks" if request.origin else ""
            raise MappingError(f"{layer.name} cannot be mapped onto {self.accelerator.name}{asked}: {result}")
        return replace(result, layer=layer)

    def _map(self, layer: Layer, request: Request) -> MappedLayer:
        objective = self.options.objective
        if request.temporal:
            model = cost_model(layer, self.accelerator, request.spatial, self.options.cost_model, request.temporal)
            given = TemporalSearch(model, objective)
            priced, bound = price(given.model, request.temporal), given.lower_bound()
            temporal = temporal_mapping(priced.tables, priced.batch)
            # The cost model may have moved the boundaries, and the user's own are what is reported.
            stated = {name: cuts | request.temporal.boundaries[name] for name, cuts in temporal.boundaries.items()}
            temporal = replace(temporal, boundaries=stated)
        else:
            found = self._search(layer, request)
            priced, bound, temporal = found.priced, found.bound, found.mapping.fused()
        cost = itemise(priced)
        if self.options.cost_model == "executable" and layer.vector is None:
            self._note_free_wiring(layer, priced.tables.model.spatial, temporal, request)
        figure, _ = rank(objective, cost.energy, cost.cycles)
        gap = max(0.0, round(figure / bound - 1, _GAP_DIGITS)) if bound else 0.0
        return MappedLayer(layer, priced.tables.model.spatial, temporal, cost, gap)

    def _search(self, layer: Layer, request: Request) -> Found:
        if layer.vector is not None:
            return self._search_under(layer, request.spatial or lanes_for(layer, self.accelerator)).full()
        return self._best_among(self._finalists(layer, request), request)

    def _note_free_wiring(
        self, layer: Layer, spatial: SpatialMapping, temporal: TemporalMapping, request: Request
    ) -> None:
        """Warn, once, that a user's mapping is not one for the array that a silent target gets."""
        problem = why_not_run(self.accelerator, layer, spatial, temporal)
        if problem and not self.warnings:
            self.warnings.append(
                f"{request.origin or layer.name}: {self.accelerator.name} states no dataflow, and an array of "
                f"columns would not run this: {problem}. Such mappings are costed on a freely wired array"
            )

    def _model(self, layer: Layer, spatial: SpatialMapping) -> CostModel:
        return cost_model(layer, self.accelerator, spatial, self.options.cost_model)

    def _search_under(self, layer: Layer, spatial: SpatialMapping) -> TemporalSearch:
        return TemporalSearch(self._model(layer, spatial), self.options.objective)

    def _finalists(self, layer: Layer, request: Request) -> list[TemporalSearch]:
        """A search for each of the spatial mappings that deserve a full one."""
        bare = self._model(layer, {})

        def reduced(spatial: SpatialMapping) -> SpatialMapping:
            return reduce_spatial(spatial, layer, bare.accelerator, bare.sum_bits)

        given = self._search_under(layer, reduced(request.spatial))
        if len(request.spatial) == len(self.accelerator.axes):
            return [given]
        proposals = propose(given.model, list(request.spatial), request.hints, self.options.objective)
        if self.options.cost_model == "zigzag":  # ZigZag costs only mappings that it has reduced
            proposals = map(reduced, proposals)
        searches = [self._search_under(layer, spatial) for spatial in proposals]
        if request.pins:  # a sketch cannot tell which of them the pins allow
            return [*searches, given]
        # If none fits, the mapping that needs the least room either does, or says best what is lacking.
        return self._best_sketched(searches) or [given]

    def _best_sketched(self, searches: list[TemporalSearch]) -> list[TemporalSearch]:
        """The few that do best in a quick search."""
        figures: dict[TemporalSearch, tuple[float, float]] = {}
        for search in searches:
            to_beat = min((figure for figure, _ in figures.values()), default=np.inf)
            try:
                found = search.sketch(to_beat)
            except MappingError:
                continue
            if found:
                figures[search] = rank(self.options.objective, found.energy, found.cycles)
        return sorted(figures, key=lambda search: figures[search])[:FINALISTS]

    def _best_among(self, searches: list[TemporalSearch], request: Request) -> Found:
        """The best result of any of the searches. If all fail, the first one's error is raised."""
        found, errors = list[Found](), list[MappingError]()
        for search in searches:
            try:
                found.append(self._run(search, constraints_from_pins(request.pins, search.model.trips)))
            except MappingError as error:
                errors.append(error)
        if not found:
            raise errors[0]
        if len(found) > 1:
            found = [replace(x, cycles=x.cycles + x.priced.missed_waits) for x in found]
        return best(found, self.options.objective)

    def _run(self, search: TemporalSearch, pins: list[PermutationConstraint]) -> Found:
        """Search in the way that suits the options and the pins."""
        options, model = self.options, search.model
        if options.engine == "loma":
            return replace(search.loma(self._engine(model, pins)), bound=search.lower_bound())
        if pins:
            ordering = [(pin.loop, pin.size) for pin in pins if pin.size]
            found = search.boundaries_for(ordering) if len(ordering) == len(pins) else None
            return found or search.full(search.loma(self._engine(model, pins)), pins)
        temporal_loops = sum(1 for trips in model.trips.values() if trips > 1)
        if options.objective == "energy" or temporal_loops > max(MOST_LOOPS, options.lpf_limit):
            return search.full()
        try:
            start = search.loma(self._engine(model, pins))
        except MappingError:
            start = None  # LOMA's factors can be too coarse where others fit
        return search.full(start)

    def _engine(self, model: CostModel, pins: list[PermutationConstraint]) -> LomaEngine:
        engine = LomaEngine(
            accelerator=self.accelerator,
            layer=model.layer,
            spatial_mapping=model.spatial,
            mapping_type=self.options.mapping_type,
            loma_lpf_limit=self.options.lpf_limit,
            loma_show_progress_bar=self.options.progress,
            cost_model_name=self.options.cost_model,
        )
        if pins:
            engine.set_constraints(pins)
        return engine


def map_layer(
    layer: Layer, accelerator: Accelerator, options: Options | None = None, request: Request | None = None
) -> MappedLayer:
    """The best mapping of one layer. For many layers, a `Mapper` saves searching equal ones again."""
    return Mapper(accelerator, options).map(layer, request)
