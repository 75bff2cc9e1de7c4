"""Which of an MLA stage's steps run together, where its tensors stay, and so what room each layer has for tiles."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from xdsl.ir import Operation

from ...algebra import schedule
from ...algebra.layer import Layer, Operand
from ...algebra.memory import Life, arena_size, plan
from ...algebra.nest import Stacking, extent, unrolls
from ...algebra.rounding import ceil_div, round_up
from ...algebra.view import Digits, View
from ...dialects.common.locations import node_names
from ...dialects.graph import ContractionOp
from ...dialects.mla import MlaStageOp
from ...dialects.mla.form import axes_of
from ...errors import MappingError
from ...mapping.accelerator.cost.beats import axis_loops
from ...mapping.accelerator.search import Fusion
from ...mapping.accelerator.stored import from_schedule
from ...targets.accelerator import Memory
from .channel_shape import ChannelShape
from .cuts import element_bytes, has_heads, layer_cuts
from .dataflow import LayerStep, MoveStep, StageBuffer, StageStep, buffer_of, stage_steps
from .hardware import Hardware
from .planes import packed, packing_loop, planes_for, views_in
from .stack import Stack
from .stack_shape import StackShape, StageUses, UnfusableError

ROOM_STEPS = 16
"""Room is reserved in such parts of a memory, so that equal layers mostly stay equal and are searched once."""
ANY_ROOM = -(1 << 50)
"""What a layer reserves of a memory whose size is not to limit it."""

Homes = dict[StageBuffer, Memory]


def name_of(op: Operation) -> str:
    """A layer goes by the node of its product, or else by its first node."""
    products = [inner for inner in op.walk() if isinstance(inner, ContractionOp)]
    names = [name for source in (*products, op) for name in node_names(source)]
    return names[0] if names else op.name


def constants_of(step: LayerStep, hardware: Hardware) -> list[str]:
    """The weights, biases and tables of a layer that are there before the stage starts, and can be fetched ahead."""
    pixels = [cut for cut in layer_cuts(step) if cut.loop != "G"]
    return [
        operand
        for operand, view in step.views.items()
        if operand not in ("I", "O")
        and (value := buffer_of(view).value) is not None
        and not isinstance(value.owner, MlaStageOp)
        and hardware.resident(operand) is not None
        and not any(operand in cut.axes and view.varies(cut.axes[operand]) for cut in pixels)
    ]


@dataclass(eq=False)
class StepGroup:
    """What becomes one `mla.step`: a stack, or a step on its own."""

    steps: Sequence[StageStep]
    stack: Stack | None = None
    fetches: list[MoveStep] = field(default_factory=list[MoveStep])
    """Bring operands on chip whole, as a stack starts."""
    prefetches: list[MoveStep] = field(default_factory=list[MoveStep])
    """Bring the next group's constants on chip, beside this one's work."""


class StagePlan:
    """A stage's steps, in groups, and the home and address of each buffer between them.

    It starts with the stacks and homes that the layers state. All other buffers are in the top memory.
    """

    def __init__(self, stage: MlaStageOp, hardware: Hardware):
        self.stage, self.hardware = stage, hardware
        self.steps = stage_steps(stage)
        self.layers = [step for step in self.steps if isinstance(step, LayerStep)]
        self._dense = {step: step.views for step in self.steps}
        self.tensors = self._find_tensors()
        """For each buffer that is not the host's, its size and its first and last step."""
        self._dense_sizes = {buffer: buffer.size for buffer in self.tensors}
        self.lay_out({step.number: step.op.planes.data for step in self.layers if step.op.planes})
        self.mappings: dict[int, schedule.Mapping] = {}
        """By step number, those that are chosen and not in the IR."""
        self.unrolls: dict[int, dict[str, int]] = {}
        """By step number, what those are to unroll each loop by. Weights are packed to suit."""
        stacks = self.stacks_of({step: step.op.stack.data for step in self.layers if step.op.stack})
        prefetched = [step.number for step in self.layers if step.op.prefetch and step.op.prefetch.data]
        self.arrange(stacks, prefetched, dict(self.stated_homes(stacks)))

    def _find_tensors(self) -> dict[StageBuffer, Life]:
        lives: dict[StageBuffer, Life] = {}
        for step in self.steps:
            for buffer in map(buffer_of, step.views.values()):
                if buffer.value is None:
                    first = lives[buffer].first if buffer in lives else step.number
                    lives[buffer] = Life(buffer.size, first, step.number)
        return lives

    def lay_out(self, planes: Mapping[int, int]) -> None:
        """Put the images of some layers, by step number, in planes of so many channels, and all else as it was."""
        self.planes = dict(planes)
        for step, views in self._dense.items():
            step.views = views
        for buffer, size in self._dense_sizes.items():
            buffer.size = size
        for step in self.layers:
            if step.number in planes:
                self._put_in_planes(step, planes[step.number])
        self.tensors, self.uses = self._find_tensors(), StageUses(self.steps)

    def _put_in_planes(self, reader: LayerStep, plane: int) -> None:
        buffer = buffer_of(reader.views["I"])
        refusal = MappingError(f"the image of {name_of(reader.op)} cannot lie in planes of {plane} channels")
        if (
            buffer not in self.tensors
            or plane < 1
            or not (planes := planes_for(reader, reader.views["I"], plane, buffer.size))
        ):
            raise refusal
        life = self.tensors[buffer]
        for step in self.steps[life.first : life.last + 1]:
            if (views := views_in(planes, step, step.views, buffer)) is None:
                raise refusal
            step.views = views
        buffer.size = planes.rows * planes.row_bytes

    @property
    def is_fused(self) -> bool:
        """Whether it has anything that a plan of one layer at a time lacks."""
        return bool(self.stacks or self.prefetched or self.planes)

    def stacks_of(self, stated: Mapping[LayerStep, Stacking]) -> list[Stack]:
        """The stacks that start at some layers. Raises `MappingError` if one cannot be."""
        stacks: list[Stack] = []
        for place, step in enumerate(self.layers):
            if (stacking := stated.get(step)) is None:
                continue
            try:
                layers = self.layers[place : place + stacking.layers]
                first, last = step.number - stacking.copies_before, layers[-1].number + stacking.copies_after
                if first <= (stacks[-1].shape.last if stacks else -1) or last >= len(self.steps):
                    raise UnfusableError("it overlaps the stack before it, or an end of the stage")
                shape = (ChannelShape if stacking.channels else StackShape)(self.uses, first, last, self.hardware)
                if len(shape.layers) != stacking.layers:
                    raise UnfusableError(f"its steps have {len(shape.layers)} layers, and not {stacking.layers}")
                stacks.append(Stack(shape, stacking.rows or stacking.channels, stacking.columns))
            except UnfusableError as error:
                raise MappingError(f"the stack that starts with {name_of(step.op)} cannot be built: {error}") from None
        return stacks

    def stated_homes(self, stacks: Sequence[Stack] = ()) -> Iterator[tuple[StageBuffer, Memory]]:
        """The homes that the IR gives. For a layer on its own, an operand's is the highest memory that holds it."""
        memories, fused = self.hardware.accelerator.memories, {x for stack in stacks for x in stack.shape.layers}
        for step in self.layers:
            if step in fused:
                yield from self.resident_homes(step, step.op.resident.data if step.op.resident else ())
            elif step.op.mapping is not None:
                holds = {held for loop in step.op.mapping.data.loops for held in loop.holds}
                for operand, view in step.views.items():
                    holding = [memory for memory in memories if (operand, memory.name) in holds]
                    if holding and buffer_of(view) in self.tensors:
                        yield buffer_of(view), holding[-1]

    def resident_homes(self, step: LayerStep, operands: Sequence[str]) -> Iterator[tuple[StageBuffer, Memory]]:
        """The homes of the operands that a layer in a stack says are whole on chip."""
        for operand in operands:
            view, memory = step.views.get(operand), self.hardware.resident(operand)
            if view is None or memory is None or buffer_of(view) not in self.tensors:
                raise MappingError(f"{name_of(step.op)} has no operand {operand} that can stay on chip")
            yield buffer_of(view), memory

    def arrange(self, stacks: Sequence[Stack], prefetched: Collection[int], homes: Homes) -> None:
        """Fuse some steps, and have the groups of others find their constants on chip. Then `settle`."""
        self.stacks = list(stacks)
        self._stack_of = {step.number: stack for stack in stacks for step in stack.shape.steps}
        self.prefetched = set(prefetched)
        self.settle(homes)

    def settle(self, homes: Mapping[StageBuffer, Memory]) -> None:
        """Give buffers these homes, and the rest the top memory, and find each an address."""
        self._homes = dict(homes)
        self.groups: list[StepGroup] = []
        self.lives: dict[StageBuffer, Life] = {}
        """For each buffer that needs a place, its size and its first and last step."""
        self.fetched: dict[tuple[int, str], View] = {}
        for step in self.steps:
            stack = self._stack_of.get(step.number)
            if stack is None or step.number == stack.shape.first:
                self._add_group(StepGroup(stack.shape.steps if stack else [step], stack))
        self._alive: list[list[StageBuffer]] = [[] for _ in self.steps]
        for buffer, life in self.lives.items():
            for number in range(life.first, life.last + 1):
                self._alive[number].append(buffer)
        self.addresses: dict[StageBuffer, int] = {}
        for memory in self.hardware.accelerator.memories:
            buffers = self.residents(memory)
            self.addresses.update(zip(buffers, plan([self.lives[buffer] for buffer in buffers]), strict=True))

    def _add_group(self, group: StepGroup) -> None:
        first, last = group.steps[0].number, group.steps[-1].number
        layers = [step for step in group.steps if isinstance(step, LayerStep)]
        ahead: list[tuple[LayerStep, str]] = []
        if any(step.number in self.prefetched for step in layers):
            ahead = [(step, operand) for step in layers for operand in constants_of(step, self.hardware)]
            if not self.groups:
                raise MappingError(f"{name_of(layers[0].op)} starts its stage, so no step can prefetch for it")
        outside = [view for step in group.steps for view in step.views.values()]
        if stack := group.stack:
            outside = [view for member in stack.shape.members for view in member.views.values()]
            whole = [(use.member.step, use.operand) for use in stack.shape.whole]
            ahead = [pair for pair in ahead if pair in whole]
            late = [pair for pair in whole if pair not in ahead and self._needs_fetch(*pair)]
            group.fetches = self._fetch(late, first, last)
            for tensor, buffer in stack.buffers.items():
                self._homes[buffer], self.lives[buffer] = tensor.memory, Life(buffer.size, first, last)
        if ahead:
            self.groups[-1].prefetches = self._fetch(ahead, self.groups[-1].steps[0].number, last)
        for buffer in (view.buffer for view in outside if view.buffer in self.tensors):
            assert isinstance(buffer, StageBuffer)
            self.lives[buffer] = Life(buffer.size, self.lives[buffer].first if buffer in self.lives else first, last)
        self.groups.append(group)

    def _needs_fetch(self, step: StageStep, operand: str) -> bool:
        return self.hardware.resident(operand) not in (None, self.home(buffer_of(step.views[operand])))

    def _fetch(self, operands: Sequence[tuple[StageStep, str]], first: int, last: int) -> list[MoveStep]:
        """Copy operands into one new buffer in each memory, which lives from one step to another."""
        buffers, fetches = dict[str, StageBuffer](), list[MoveStep]()
        for step, operand in operands:
            memory, view, itemsize = self.hardware.resident(operand), step.views[operand], element_bytes(step, operand)
            assert memory is not None
            buffer, source = buffers.setdefault(memory.name, StageBuffer(0)), view.distinct()
            target = View.dense(source.shape, itemsize, buffer, buffer.size)
            if operand == "W" and isinstance(step, LayerStep) and (loop := packing_loop(step, self.hardware)):
                target = packed(target, axes_of("W").index(loop), self._unroll_of(step, loop))
            buffer.size = target.reach(itemsize).stop
            self._homes[buffer], self.lives[buffer] = memory, Life(buffer.size, first, last)
            self.fetched[step.number, operand] = target.broadcast(view.shape)
            role = "I2" if operand == "W" else None
            fetches.append(MoveStep(step.op, {"O": target, "I": source}, itemsize, number=step.number, role=role))
        return fetches

    def _unroll_of(self, step: LayerStep, loop: str) -> int:
        if step.op.mapping is None:
            return self.unrolls.get(step.number, step.form.sizes)[loop]
        spatial, _ = from_schedule(step.op.mapping.data, step.form.hardware_layer)
        return extent(unrolls(spatial), loop)

    def stack_of(self, step: StageStep) -> Stack | None:
        return self._stack_of.get(step.number)

    def fusion_of(self, step: LayerStep) -> Fusion:
        """What the IR and a mapping file must say of a layer, for the plan to be made again."""
        planes = self.planes.get(step.number, 0)
        if (stack := self.stack_of(step)) is None:
            return Fusion(prefetch=step.number in self.prefetched, planes=planes)
        resident = tuple(name for name, x in step.views.items() if self.home(buffer_of(x)) is not self.hardware.top)
        shape, layers = stack.shape, stack.shape.layers
        if step is not layers[0]:
            return Fusion(resident=resident, planes=planes)
        copies = step.number - shape.first, shape.last - layers[-1].number
        is_prefetched = any(layer.number in self.prefetched for layer in layers)
        rows, channels = (0, stack.rows) if shape.by_channels else (stack.rows, 0)
        return Fusion(Stacking(len(layers), rows, stack.columns, channels, *copies), resident, is_prefetched, planes)

    def placed(self, step: LayerStep) -> LayerStep:
        """A layer on its own, with the copies on chip in place of the constants that are fetched ahead."""
        if step.is_piece:
            return step
        return replace(step, views={name: self.fetched.get((step.number, name), x) for name, x in step.views.items()})

    def home(self, buffer: StageBuffer) -> Memory:
        return self._homes.get(buffer, self.hardware.top)

    def alive(self, number: int) -> list[StageBuffer]:
        """The buffers whose contents must be kept during a step."""
        return self._alive[number]

    def residents(self, memory: Memory, number: int | None = None) -> list[StageBuffer]:
        """The buffers that stay in a memory: during a step, or ever."""
        buffers = self.lives if number is None else self._alive[number]
        return [buffer for buffer in buffers if self.home(buffer) is memory]

    def floor(self, memory: Memory, number: int | None = None) -> int:
        """The address above all that stays in a memory: during a step, or ever."""
        buffers = self.residents(memory, number)
        return arena_size([self.lives[x] for x in buffers], [self.addresses[x] for x in buffers])

    def room(self, memory: Memory, number: int) -> range:
        """The addresses for a step's tiles: the longest stretch that no resident takes."""
        gaps, free = list[range](), 0
        for buffer in sorted(self.residents(memory, number), key=self.addresses.__getitem__):
            gaps.append(range(free, self.addresses[buffer]))
            free = self.addresses[buffer] + self.lives[buffer].aligned_size
        return max([range(free, memory.size // 8), *gaps], key=len)

    def overfull_memory(self) -> tuple[Memory, int] | None:
        """A memory on chip whose residents reach beyond its end, and the first step at which they do."""
        for buffer, life in self.lives.items():
            memory = self.home(buffer)
            if memory is not self.hardware.top and self.addresses[buffer] + life.size > memory.size // 8:
                return memory, life.first
        return None

    def check_fit(self) -> None:
        """Raise `MappingError` unless each memory holds its residents, and the top one the host's buffers too."""
        top, accelerator = self.hardware.top, self.hardware.accelerator
        if self.is_fused and (overfull := self.overfull_memory()):
            memory, number = overfull
            raise MappingError(
                f"at {name_of(self.steps[number].op)}, the stacks, prefetched weights and tensors on chip need "
                f"{self.floor(memory, number):,} bytes of the {memory.size // 8:,} in {accelerator.cite(memory)}. "
                "Give a stack fewer rows, or map the model again for this target"
            )
        buffers = {buffer_of(view) for step in self.steps for view in step.views.values()}
        needed = self.floor(top) + sum(buffer.size for buffer in buffers if buffer.value is not None)
        if needed <= top.size // 8:
            return
        names = [name_of(step.op) for step in self.steps if node_names(step.op)]
        part = f"the stage from {names[0]} to {names[-1]}" if names else f"stage {self.stage.stage}"
        raise MappingError(
            f"{part} does not fit {accelerator.name}: its weights and tensors need "
            f"{needed:,} bytes or more in {accelerator.cite(top)}, which has {top.size // 8:,}. "
            "Describe a larger top memory, or move some nodes off the MLA with --place"
        )

    def homes_of(self, step: LayerStep) -> dict[str, Memory]:
        """The home of each of a layer's operands. To a layer in a stack, that is where its stripes lie."""
        if self.stack_of(step) and not step.is_piece:
            return {operand: self.hardware.resident(operand) or self.hardware.top for operand in step.views}
        return {operand: self.home(buffer_of(view)) for operand, view in self.placed(step).views.items()}

    def in_place(self, layer: Layer, step: LayerStep) -> Layer:
        """A step's layer with its operands in their homes, and with room reserved for the other residents."""
        if self.stack_of(step) and not step.is_piece:
            return on_chip(layer, step, self.hardware)
        homes, operands = self.homes_of(step), (*layer.operands, *layer.extras)
        reserved: list[tuple[str, int]] = []
        for memory in self.hardware.accelerator.memories[:-1]:
            own_bits = sum(prod(layer.shape(x)) * x.bits for x in operands if homes[x.name] is memory)
            has_tiles = any(memory in self.hardware.spanning(name, home)[:-1] for name, home in homes.items())
            room = self.room(memory, step.number)
            other_bits = 8 * (memory.size // 8 - len(room)) - own_bits
            if own_bits and not has_tiles and self.is_fused:  # `check_fit` sees to the residents.
                reserved.append((memory.name, ANY_ROOM))
            elif other_bits > 0 and (has_tiles or own_bits):
                reserved.append((memory.name, round_up(other_bits, ceil_div(memory.size, ROOM_STEPS))))
        is_packed = (step.number, "W") in self.fetched and packing_loop(step, self.hardware) is not None
        return _at_homes(layer, self.placed(step), homes, self.hardware.top, reserved, is_packed)


def on_chip(layer: Layer, step: LayerStep, hardware: Hardware) -> Layer:
    """A step's layer as a stack would run it: its operands are on chip, however large, and those from outside dense."""
    homes = {operand: hardware.resident(operand) or hardware.top for operand in step.views}
    views = dict(step.views)
    for operand, view in views.items():
        is_staged = buffer_of(view).value is not None or (any(view.blocks) and not view.line)
        is_staged |= operand == "W" and has_heads(step)
        if is_staged and homes[operand] is not hardware.top:
            views[operand] = View.dense(view.distinct().shape, element_bytes(step, operand)).broadcast(view.shape)
    reserved = {(memory.name, ANY_ROOM) for memory in homes.values() if memory is not hardware.top}
    is_packed = packing_loop(step, hardware) is not None and buffer_of(step.views["W"]).value is not None
    return _at_homes(layer, replace(step, views=views), homes, hardware.top, reserved, is_packed)


def _at_homes(
    layer: Layer,
    step: LayerStep,
    homes: Mapping[str, Memory],
    top: Memory,
    reserved: Collection[tuple[str, int]],
    is_packed: bool,
) -> Layer:
    placed: dict[str, Operand] = {}
    for operand in (*layer.operands, *layer.extras):
        home = None if homes[operand.name] is top else homes[operand.name].name
        placed[operand.name] = replace(operand, home=home, layout=_layout(step, operand.name))
    if is_packed:
        placed["W"] = replace(placed["W"], layout=(), is_packed=True)
    return replace(layer.with_operands(placed), reserved=tuple(sorted(reserved)))


def _layout(step: LayerStep, name: str) -> tuple[Digits, ...]:
    """How an operand lies in its home, as `Operand.layout` says it."""
    layer, view = step.form.hardware_layer, step.views[name]
    operand = next(x for x in (*layer.operands, *layer.extras) if x.name == name)
    places = [axes_of(name).index(loop) for loop in axis_loops(operand)]
    shape = tuple(length if place in places else 1 for place, length in enumerate(view.shape))
    itemsize = operand.bits // 8
    varying = view.slice([range(length) for length in shape])
    if not places or (varying is not None and varying.is_dense(itemsize)):
        return ()
    return tuple(tuple((size, stride // itemsize) for size, stride in view.axes[place]) for place in places)
