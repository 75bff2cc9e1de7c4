"""What a run of steps becomes if it is fused: its members, and the tensors that pass between them on chip.

A tensor that the steps both write and read keeps its layout, so that reshapes, slices and concatenations stay free.
Each other operand that changes from stripe to stripe gets a dense buffer, and a member that loads or stores it. Nothing
here depends on the size of a stripe.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple

from ...algebra.rounding import ceil_div
from ...algebra.view import View
from ...dialects.mla.form import RANK
from ...errors import MappingError
from ...mapping.accelerator.fusion.pacing import Pacing, Touch, pacing
from ...targets.accelerator import Memory
from .cuts import Cut, copy_cuts, element_bytes, layer_cuts, plain_copy
from .dataflow import LayerStep, MoveStep, StageBuffer, StageStep, buffer_of
from .hardware import Hardware
from .planes import Planes

MemberKind = Literal["layer", "copy", "load", "store"]
_CHANNEL_AXES = 2


class UnfusableError(MappingError):
    """Says why some steps cannot be a stack."""


@dataclass(eq=False)
class RollingTensor:
    """A tensor of which a stack holds only some rows at a time. Its members' views have it as their buffer."""

    memory: Memory
    buffers: int
    """2 if it is only loaded, or has no halo and several units use it. Each can then work on a stripe of its own."""
    row_bytes: int = 0
    line_bytes: int = 0
    """Of a row of one plane. Without planes, that is the row."""
    column_bytes: int = 0
    rows: int = 0


@dataclass(eq=False)
class Member:
    """A step of a stack, or a transfer into or out of it."""

    kind: MemberKind
    step: StageStep
    """A load or a store has the number of the step that it serves."""
    frames: Cut | None
    rows: Cut
    columns: Cut | None
    views: dict[str, View] = field(init=False)

    def __post_init__(self) -> None:
        self.views = dict(self.step.views)

    def moves_along(self, cut: Cut | None, operand: str) -> bool:
        return cut is not None and operand in cut.axes and self.views[operand].varies(cut.axes[operand])

    def one_frame(self, operand: str) -> View:
        view = self.views[operand]
        return view.cut({self.frames.axes[operand]: 1}) if self.frames and operand in self.frames.axes else view

    def reach(self, operand: str) -> range:
        return self.views[operand].reach(element_bytes(self.step, operand))


class Use(NamedTuple):
    member: Member
    operand: str

    @property
    def view(self) -> View:
        return self.member.views[self.operand]


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


class StageUses:
    """The steps that write and read each buffer of a stage, and the loops along which each step can be cut."""

    def __init__(self, steps: list[StageStep]):
        self.steps = steps
        self.writers = defaultdict[StageBuffer, list[StageStep]](list)
        self.last_read: dict[StageBuffer, int] = {}
        self._cuts: dict[StageStep, tuple[StageStep, list[Cut]] | None] = {}
        for step in steps:
            self.writers[buffer_of(step.views["O"])].append(step)
            self.last_read |= {buffer_of(view): step.number for name, view in step.views.items() if name != "O"}

    def cuts(self, step: StageStep) -> tuple[StageStep, list[Cut]] | None:
        """The step as a stack would run it, and its cuts. Returns None if it cannot be cut."""
        if step not in self._cuts:
            if isinstance(step, LayerStep):
                plain, cuts = step, layer_cuts(step)
            else:
                plain = plain_copy(step)
                cuts = [] if plain is None else copy_cuts(plain)
            can_cut = cuts and not any(cut.has_blind_outputs for cut in cuts)
            self._cuts[step] = (plain, cuts) if plain and can_cut else None
        return self._cuts[step]


class StackShape:
    """Raises `UnfusableError` if the steps from `first` to `last` cannot run a stripe at a time."""

    by_channels = False

    def __init__(self, uses: StageUses, first: int, last: int, hardware: Hardware):
        self._uses, self.hardware, self.first, self.last = uses, hardware, first, last
        self.steps = uses.steps[first : last + 1]
        self.layers = [step for step in self.steps if isinstance(step, LayerStep)]
        if not self.layers:
            raise UnfusableError("it has no layer")
        self.frames = self._count_frames()
        self.members = [self._member(step) for step in self.steps]
        self.tensors: dict[RollingTensor, list[Use]] = {}
        self.whole: list[Use] = []
        """The operands that are the same in every stripe, as weights are."""
        own = list(self.members)
        for shared in self._shared_uses(own):
            self._share(shared)
        self._stage_other_operands(own)
        self.main = self.members.index(next(member for member in reversed(own) if member.kind == "layer"))
        """The place among the members of the last layer, in whose rows and columns a stripe is measured."""
        self._places = {member: place for place, member in enumerate(self.members)}
        rows = pacing(len(self.members), self._row_touches(), self.main, keeps_halos=True)
        if rows is None:
            raise UnfusableError("its steps do not pass through their tensors' rows together")
        self.rows: Pacing = rows
        for (tensor, own), kept in zip(self.tensors.items(), rows.kept, strict=True):
            if not kept and len({_unit_of(use.member) for use in own}) > 1:
                tensor.buffers = 2

    @cached_property
    def columns(self) -> Pacing | None:
        """None if the stack cannot be cut into strips."""
        if any(use.member.moves_along(use.member.columns, use.operand) for use in self.whole):
            return None
        touches: list[Touch] = []
        for number, (tensor, uses) in enumerate(self.tensors.items()):
            strides = [_stride(use, use.member.columns) for use in uses]
            tensor.column_bytes = min(strides)
            if not tensor.column_bytes or any(stride % tensor.column_bytes for stride in strides):
                return None
            for use, stride in zip(uses, strides, strict=True):
                cut, cell = use.member.columns, _cell(use, tensor)
                assert cut is not None
                if cell.stop + (use.view.shape[cut.axes[use.operand]] - 1) * stride > tensor.line_bytes:
                    return None
                if (touch := self._touch(use, number, cut, cell, tensor.column_bytes)) is None:
                    return None
                touches.append(touch)
        return pacing(len(self.members), touches, self.main, keeps_halos=False)

    def _count_frames(self) -> int:
        """A batch of images goes through one image at a time."""
        sizes: set[int] = set()
        for step in self.layers:
            _, cuts = self._uses.cuts(step) or (step, [])
            sizes.add(cuts[0].size if len(cuts) > 1 and cuts[0].loop == "B" else 1)
        return sizes.pop() if len(sizes) == 1 else 1

    def _member(self, step: StageStep) -> Member:
        if (found := self._uses.cuts(step)) is None:
            raise UnfusableError("a step has no rows to cut, as a fill or a global pool has not")
        plain, cuts = found
        frames = None
        if self.frames > 1:
            frames, *cuts = cuts
            if frames.size != self.frames or not cuts:
                raise UnfusableError("a step does not take one image at a time")
        kind = "layer" if isinstance(step, LayerStep) else "copy"
        return Member(kind, plain, frames, cuts[0], cuts[1] if len(cuts) > 1 else None)

    def _shared_uses(self, members: list[Member]) -> list[list[Use]]:
        """The uses of each tensor that is both written and read. One buffer, such as a section, may hold several."""
        by_buffer = {member.views["O"].buffer: list[Use]() for member in members}
        for member in members:
            for operand, view in member.views.items():
                by_buffer.get(view.buffer, []).append(Use(member, operand))
        groups: list[list[Use]] = []
        for uses in by_buffer.values():
            end = 0
            for use in sorted(uses, key=lambda use: use.member.reach(use.operand).start):
                reach = use.member.reach(use.operand)
                if reach.start >= end:
                    groups.append([])
                groups[-1].append(use)
                end = max(end, reach.stop)
        return [group for group in groups if len({use.operand == "O" for use in group}) == 2]

    def _share(self, uses: list[Use]) -> None:
        """Make a rolling tensor of one that is written and read, with loads of the parts that earlier steps wrote."""
        buffer, tensor = buffer_of(uses[0].view), RollingTensor(self._memory_for(uses), buffers=1)
        reaches = [use.member.reach(use.operand) for use in uses]
        reach = range(min(x.start for x in reaches), max(x.stop for x in reaches))
        first_user = min((use.member for use in uses), key=self.members.index)
        writers = [use for use in uses if use.operand == "O"]
        for step in self._uses.writers[buffer]:
            if step.number < self.first and _overlap(step.views["O"].reach(element_bytes(step, "O")), reach):
                earlier = self._member(step)
                load = _transfer("load", earlier, "O", earlier.views["O"], earlier.views["O"], first_user.step.number)
                self.members.insert(self.members.index(first_user), load)
                uses.append(Use(load, "O"))
        self.tensors[tensor] = uses
        for writer in writers:
            self._add_store(writer, writer.view, writer.view, tensor)
        if any((any(use.view.blocks) and not use.view.line) or min(use.view.strides) < 0 for use in uses):
            raise UnfusableError("a tensor between its steps lies in blocks, or backwards")
        start = min(use.view.offset for use in uses)
        for use in uses:
            use.member.views[use.operand] = replace(use.view, buffer=tensor, offset=use.view.offset - start)
        if self.frames > 1:
            apart = {_stride(use, use.member.frames) for use in uses}
            if len(apart) > 1 or max(_frame_reach(use).stop for use in uses) > min(apart):
                raise UnfusableError("its steps do not agree on what an image is")

    def _is_needed_later(self, buffer: StageBuffer) -> bool:
        return buffer.value is not None or self._uses.last_read.get(buffer, 0) > self.last

    def _memory_for(self, uses: list[Use]) -> Memory:
        """A copy works where the layers leave their outputs."""
        names = (use.operand if use.member.kind == "layer" else "O" for use in uses)
        memory, *others = map(self.hardware.resident, names)
        if memory is None or any(other is not memory for other in others):
            raise UnfusableError("no memory on chip can hold a tensor for both its producer and its users")
        return memory

    def _stage_other_operands(self, members: list[Member]) -> None:
        """Give a dense buffer to each operand that lies outside the stack, unless it is the same in every stripe."""
        loaded: dict[object, tuple[RollingTensor, View]] = {}
        for member in members:
            for operand, view in member.step.views.items():
                use = Use(member, operand)
                if isinstance(use.view.buffer, RollingTensor):
                    continue
                if self._is_whole(use):
                    if member.moves_along(member.frames, operand):
                        raise UnfusableError("an operand changes from image to image, but not from row to row")
                    self.whole.append(use)
                    continue
                outside, memory = _joined_channels(use), self._memory_for([use])
                key = outside, memory.name, *(cut and cut.axes.get(operand) for cut in (member.rows, member.columns))
                if operand == "O" or key not in loaded:
                    loaded[key] = self._stage(use, outside, memory)
                tensor, inside = loaded[key]
                own = inside.reshape(member.one_frame(operand).distinct().shape)
                assert own is not None
                member.views[operand] = own.broadcast(view.shape)
                self.tensors[tensor].append(use)

    def _is_whole(self, use: Use) -> bool:
        return not use.member.moves_along(use.member.rows, use.operand)

    def _stage(self, use: Use, outside: View, memory: Memory) -> tuple[RollingTensor, View]:
        """A new tensor for one frame of an operand, and the member that loads or stores it."""
        member, operand = use
        tensor = RollingTensor(memory, buffers=2)
        frame = outside.cut({member.frames.axes[operand]: 1}) if member.frames else outside
        inside, plane = self._rows_outermost(use, frame, tensor), max(outside.blocks)
        if member.kind == "layer" and outside.line and plane and not self.by_channels:
            inside = Planes.of(inside.shape, element_bytes(member.step, operand), plane).view(inside) or inside
        self.tensors[tensor] = []
        if operand == "O":
            self._add_store(use, outside, inside.broadcast(outside.shape), tensor)
        else:
            load = _transfer("load", member, operand, outside, inside.broadcast(outside.shape), member.step.number)
            self.members.insert(self.members.index(member), load)
            self.tensors[tensor].append(Use(load, "O"))
        return tensor, inside

    def _rows_outermost(self, use: Use, like: View, tensor: RollingTensor) -> View:
        """A dense view of a tensor, in the shape of another."""
        order = sorted(range(RANK), key=lambda axis: axis != use.member.rows.axes[use.operand])
        dense = View.dense([like.shape[axis] for axis in order], element_bytes(use.member.step, use.operand), tensor)
        return dense.transpose([order.index(axis) for axis in range(RANK)])

    def _add_store(self, writer: Use, outside: View, inside: View, tensor: RollingTensor) -> None:
        """Store what a member writes, unless nothing outside the stack reads it."""
        if self._is_needed_later(buffer_of(outside)):
            store = _transfer("store", writer.member, "O", outside, inside, writer.member.step.number)
            self.members.insert(self.members.index(writer.member) + 1, store)
            self.tensors[tensor].append(Use(store, "I"))

    def _row_touches(self) -> list[Touch]:
        touches: list[Touch] = []
        for number, (tensor, uses) in enumerate(self.tensors.items()):
            strides = [_stride(use, use.member.rows) for use in uses]
            tensor.row_bytes = min(strides)
            if not tensor.row_bytes or any(stride % tensor.row_bytes for stride in strides):
                raise UnfusableError("a step needs all of a tensor that an earlier one gives")
            tensor.line_bytes = uses[0].view.line or tensor.row_bytes
            tensor.rows = ceil_div(max(_frame_reach(use).stop for use in uses), tensor.row_bytes)
            for use in uses:
                member, operand = use
                row = member.one_frame(operand).cut({member.rows.axes[operand]: 1})
                reach = row.reach(element_bytes(member.step, operand))
                if (touch := self._touch(use, number, member.rows, reach, tensor.row_bytes)) is None:
                    raise UnfusableError("the rows of a tensor between its steps do not follow one another")
                touches.append(touch)
        return touches

    def _touch(self, use: Use, tensor: int, cut: Cut, reach: range, pitch: int) -> Touch | None:
        """How a cut passes through a tensor's rows or columns, given the view's bytes at its first index."""
        apart, low, high = _stride(use, cut) // pitch, reach.start // pitch, (reach.stop - 1) // pitch
        if high - low >= apart:
            return None
        stride, first, seen = cut.reach(use.operand)
        window = stride * apart, first * apart + low, (seen - 1) * apart + high - low + 1
        return Touch(self._places[use.member], tensor, use.operand == "O", *window)


def _unit_of(member: Member) -> str:
    return "vector" if isinstance(member.step, LayerStep) and member.step.form.program else member.kind


def _stride(use: Use, cut: Cut | None) -> int:
    """The bytes from one index of a cut to the next, or 0 if the operand does not change along it."""
    if cut is None or not use.member.moves_along(cut, use.operand):
        return 0
    return use.view.strides[cut.axes[use.operand]]


def _frame_reach(use: Use) -> range:
    return use.member.one_frame(use.operand).reach(element_bytes(use.member.step, use.operand))


def _cell(use: Use, tensor: RollingTensor) -> range:
    """The bytes of a tensor's line that a view has at its first column."""
    member, operand = use
    assert member.columns is not None
    view = member.one_frame(operand)
    view = view.cut({axis: block for axis, block in enumerate(view.blocks) if 0 < block < view.shape[axis]})
    across_lines = [axis for axis, stride in enumerate(view.strides) if stride % tensor.line_bytes == 0]
    cell = view.cut(dict.fromkeys((*across_lines, member.columns.axes[operand]), 1))
    return replace(cell, offset=view.offset % tensor.line_bytes).reach(element_bytes(member.step, operand))


def _joined_channels(use: Use) -> View:
    """An operand's distinct elements. Groups are joined to channels, so that layers that differ in those share them."""
    view = use.view.distinct()
    if use.member.kind != "layer" or use.member.rows.loop in ("G", "K"):
        return view
    pixels, channels = view.shape[:-_CHANNEL_AXES], view.shape[-_CHANNEL_AXES:]
    joined = view.reshape([*pixels, 1, prod(channels)])
    return view if joined is None or (joined.blocks[-1] and not view.line) else joined


def _transfer(kind: MemberKind, served: Member, operand: str, outside: View, inside: View, number: int) -> Member:
    """The load or the store of a member's operand, which is cut as that operand is."""

    def follow(cut: Cut | None) -> Cut | None:
        if cut is None or operand not in cut.axes:
            return None
        axis = cut.axes[operand]
        return Cut(outside.shape[axis], {"O": axis, "I": axis}) if outside.shape[axis] > 1 else None

    views = {"O": inside, "I": outside} if kind == "load" else {"O": outside, "I": inside}
    role = "I2" if operand == "W" else None
    step = MoveStep(served.step.op, views, element_bytes(served.step, operand), number=number, role=role)
    rows = follow(served.rows)
    assert rows is not None
    return Member(kind, step, follow(served.frames), rows, follow(served.columns))
