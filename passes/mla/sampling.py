"""Mapping a sample of each layer's rows, with its operands on chip, and choosing the tensors that lie in planes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from ...algebra.layer import Layer
from ...algebra.nest import extent, unrolls
from ...algebra.rounding import ceil_div, next_power_of_two
from ...algebra.view import View
from ...errors import MappingError
from ...mapping.accelerator.search import MappedLayer, Mapper, Options, Request
from ...targets.accelerator import Accelerator, Memory
from .cuts import Cut, cut_views, layer_cuts, layer_piece
from .dataflow import LayerStep, StageBuffer, StageStep, buffer_of
from .hardware import Hardware
from .plan import StagePlan, on_chip
from .plane_steps import step_in_planes, useful_planes
from .planes import planes_for, required_unrolls, views_in

SAMPLE_PIXELS = 64
MULTIPLIERS_TO_A_PIXEL = 8
"""A large array unrolls pixels too, and so needs a larger sample."""
COMMAND_CYCLES = 30
"""About what a run of the array takes beyond its steps: its pipeline, its first fetch and its last drain."""
LEAST_GAIN = 0.05
"""The share of a layer's cycles that planes must save."""
SMALL_SHARE = 1 / 8
"""A tensor that takes no more of its memory is no reason for a stack."""
_ANY_SIZE = 1 << 50

Box = list[tuple[Cut, range]]
StepViews = Mapping[StageStep, dict[str, View]]


@dataclass(frozen=True)
class Sample:
    """The mapping of some rows of a layer. It serves for any stripe, whose cost is extrapolated from it."""

    mapped: MappedLayer
    unrolled: dict[str, int]
    """By the hardware's name of each loop."""
    steps: dict[str, int]
    """Along each loop that can be cut, in the whole layer."""
    fixed_cycles: float
    step_cycles: float
    """For one step along all those loops."""
    step_energy: float

    @staticmethod
    def of(mapped: MappedLayer, box: Box, own_names: Mapping[str, str]) -> "Sample":
        cost = mapped.cost
        unrolled = {loop: extent(unrolls(mapped.spatial), own) for loop, own in own_names.items()}
        sampled = prod(ceil_div(len(indices), unrolled[cut.loop]) for cut, indices in box)
        whole = {cut.loop: ceil_div(cut.size, unrolled[cut.loop]) for cut, _ in box}
        working = cost.cycles - cost.issue - cost.onload - cost.offload - cost.drain
        fixed = min(COMMAND_CYCLES, working / 2)
        step_cycles = (working - fixed) / sampled
        fixed += max(cost.onload + cost.offload - cost.host_cycles, 0)
        return Sample(mapped, unrolled, whole, fixed, step_cycles, cost.energy / sampled)

    @cached_property
    def cycles(self) -> float:
        """Of the whole layer."""
        return self.fixed_cycles + self.step_cycles * prod(self.steps.values())

    @cached_property
    def energy(self) -> float:
        return self.step_energy * prod(self.steps.values())

    def excess(self, cut: Cut, length: int, parts: float) -> float:
        """How many times the work grows if a loop runs as so many parts of this length."""
        unrolled = self.unrolled[cut.loop]
        return max(parts * ceil_div(length, unrolled) / ceil_div(cut.size, unrolled), 1)


@dataclass(frozen=True)
class KnownLayer:
    """A step's layer as users know it."""

    layer: Layer
    own_names: dict[str, str]
    """Its name for each of the hardware's loops that it has."""
    request: Request


class LayerSampler:
    def __init__(self, hardware: Hardware, options: Options, known: Callable[[LayerStep], KnownLayer]):
        self._hardware, self._options, self._known = hardware, options, known
        self._samples: dict[object, Sample] = {}
        self._dense: dict[LayerStep, Sample] = {}

    def sample(self, step: LayerStep, views: Mapping[str, View] | None = None) -> Sample:
        """With the step's views, or these. Raises `MappingError` if the layer has no mapping."""
        views = step.views if views is None else views
        key = step, *(view.axes for view in views.values())
        if key not in self._samples:
            self._samples[key] = self._search(step, views)
        return self._samples[key]

    def _search(self, step: LayerStep, views: Mapping[str, View]) -> Sample:
        known, box = self._known(step), self._box(step)
        part = known.layer.cut({known.own_names[cut.loop]: indices for cut, indices in box})
        layer = on_chip(part, layer_piece(step, box, cut_views(views, box)), self._hardware)
        spatial, hints = known.request.spatial, known.request.hints
        direct = {name: view for name, view in views.items() if view.line and len(self._hardware.spanning(name)) == 2}
        required = required_unrolls(direct)
        if required:
            try:
                forced = step_in_planes(step, views, self._hardware).spatial
            except MappingError as error:
                raise MappingError(f"{known.layer.name} cannot be mapped: {error}") from None
            spatial = (self._dense[step].mapped.spatial if step in self._dense else spatial) | {
                axis: {known.own_names[loop]: n for loop, n in loops.items()} for axis, loops in forced.items()
            }
        mapped = _mapper_for(self._as_seen_by(layer), self._options).map(layer, Request(spatial, hints))
        sample = Sample.of(mapped, box, known.own_names)
        if not required:
            self._dense[step] = sample
        return sample

    def _box(self, step: LayerStep) -> Box:
        """Some whole rows from the inside of a layer."""
        pixels = max(SAMPLE_PIXELS, self._hardware.accelerator.units // MULTIPLIERS_TO_A_PIXEL)
        box: Box = []
        for cut in reversed(layer_cuts(step)):
            length = next_power_of_two(pixels)
            if not box or cut.has_blind_outputs or (pixels > 1 and cut.size < 2 * length):
                length = cut.size
            start = (cut.size - length) // 2
            box.append((cut, range(start, start + length)))
            pixels = ceil_div(pixels, length)
        return box

    def _as_seen_by(self, layer: Layer) -> Accelerator:
        """The accelerator less what a layer on chip cannot see, so that an exploration's designs share searches."""
        accelerator, homes = self._hardware.described, {x.home for x in (*layer.operands, *layer.extras)}
        if None in homes:
            return accelerator
        *below, top = accelerator.memories
        memories = [replace(x, size=_ANY_SIZE, area=None) if x.name in homes else x for x in below]
        memories.append(Memory(top.name, _ANY_SIZE, 0, 0, top.roles, top.served_axes, ()))
        return replace(accelerator, name="", memories=tuple(memories), clock_mhz=None, unit_area=None)

    def choose_planes(self, plan: StagePlan, free: list[LayerStep]) -> dict[int, int]:
        """By step number, the size of plane for each layer's image that is the quicker for it, with its producers.

        Only the `free` layers may be bound by that.
        """
        views = {step: step.views for step in plan.steps}
        users: dict[StageBuffer, list[StageStep]] = {}
        for step in plan.steps:
            for buffer in dict.fromkeys(map(buffer_of, step.views.values())):
                users.setdefault(buffer, []).append(step)
        unbound = {step for step in free if self._known(step).request == Request()}
        chosen: dict[int, int] = {}
        for reader in free:
            buffer = buffer_of(reader.views["I"])
            layers = [step for step in users[buffer] if isinstance(step, LayerStep)]
            if buffer not in plan.tensors or not unbound.issuperset(layers):
                continue
            if prod(reader.views["I"].shape[:2]) == 1 and not self._is_small(buffer):
                continue  # A stack could only cut its one row along the width, which planes would rule out.
            before = {step: self.sample(step, views[step]) for step in layers}
            best, new_views = self._likeliest_plane(reader, {x: views[x] for x in users[buffer]}, before)
            if not best:
                continue
            try:
                gain = sum(before[step].cycles - self.sample(step, new_views[step]).cycles for step in layers)
            except MappingError:
                continue
            if gain > LEAST_GAIN * before[reader].cycles:
                views |= new_views
                chosen[reader.number] = best
        return chosen

    def _is_small(self, buffer: StageBuffer) -> bool:
        memory = self._hardware.resident("I")
        return memory is not None and 8 * buffer.size <= SMALL_SHARE * memory.size

    def _likeliest_plane(
        self, reader: LayerStep, views: StepViews, before: Mapping[LayerStep, Sample]
    ) -> tuple[int, StepViews]:
        """By the rough times of the layers that use a reader's image: a size of plane, and the views that it gives.

        The size is 0 if none would gain.
        """
        buffer, image = buffer_of(reader.views["I"]), views[reader]["I"]
        least = sum(sample.cycles for sample in before.values()) - LEAST_GAIN * before[reader].cycles
        best: tuple[int, StepViews] = 0, {}
        for plane in reversed(useful_planes(reader, self._hardware)):
            if (planes := planes_for(reader, image, plane, buffer.size)) is None:
                continue
            moved = {step: new for step, old in views.items() if (new := views_in(planes, step, old, buffer))}
            if len(moved) < len(views):
                continue
            try:
                cycles = sum(step_in_planes(step, moved[step], self._hardware).cycles for step in before)
            except MappingError:
                continue
            if cycles < least:
                least, best = cycles, (plane, moved)
        return best


@lru_cache(maxsize=32)
def _mapper_for(accelerator: Accelerator, options: Options) -> Mapper:
    return Mapper(accelerator, options)
