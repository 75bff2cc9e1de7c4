"""A stack with a size of stripe: its buffers, and the tasks of each stripe with the queues and events that order them.

The stack goes through each image strip by strip, and through each strip from the top down. Stripes that differ only in
where they lie make up a phase, which is one loop of the program. All addresses on chip are fixed within a phase, as
each stripe first moves the rows that it keeps to the start of their buffer.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, groupby
from math import prod
from typing import Literal, NamedTuple

from ...algebra.rounding import ceil_div
from ...algebra.view import View
from ...dialects.mla.commands import ARRAY, EVENTS, VECTOR
from ...mapping.accelerator.fusion.commands import Event
from ...mapping.accelerator.fusion.pacing import Pace, clipped
from .cuts import Cut, cut_views, element_bytes, layer_piece
from .dataflow import LayerStep, MoveStep, StageBuffer, StageStep
from .planes import Planes
from .stack_shape import Member, MemberKind, RollingTensor, StackShape, UnfusableError

FETCH_EVENTS = 8
"""Tell the layers that their weights have come. In a longer stack, neighbours share one."""

FetchedViews = Mapping[tuple[int, str], View]
"""By a step's number and an operand, its whole copy on chip."""


class Phase(NamedTuple):
    first: int
    times: int


class Advance(NamedTuple):
    """How far a transfer's box moves along an axis of its tensor, from one frame, strip or stripe to the next."""

    axis: int
    first: int
    amount: int


@dataclass(frozen=True)
class StackTask:
    """One member's work in one stripe, or the move of a tensor's halo."""

    kind: MemberKind | Literal["halo"]
    step: StageStep
    queue: int
    waits: tuple[Event, ...]
    signals: tuple[Event, ...]
    outside: View | None = None
    """All of the tensor that a load or a store moves a box of."""
    advances: tuple[Advance | None, ...] = ()
    """For the frames, the strips and the stripes."""
    shifts: Mapping[str, int] = field(default_factory=dict[str, int])
    """The bytes by which a layer's place in some whole operands moves on with each stripe."""


class StackQueues:
    """The numbers of a stack's queues and events, which follow those that its layers use below the stack's memory."""

    def __init__(self, shape: StackShape):
        links = {operand: max(len(shape.hardware.spanning(operand)) - 2, 0) for operand in ("I", "W", "O")}
        first = ARRAY + 1 + links["I"] + links["W"] + 2 * links["O"]
        self.loads, self.stores, self.copies, self.fetches = range(first, first + 4)
        numbers = count(2 * sum(links.values()) + 1)
        self.lower_memories = (Event(next(numbers)),) if any(links.values()) else ()
        """Passes the memories below the stack's from one layer to the next, if there are any."""
        fetch_events = [Event(next(numbers)) for _ in shape.layers[:FETCH_EVENTS]]
        self.fetched = {
            step.number: fetch_events[place * len(fetch_events) // len(shape.layers)]
            for place, step in enumerate(shape.layers)
        }
        """The event after which each layer's whole operands are on chip."""

        self._writes = defaultdict[RollingTensor, dict[int, bool]](dict)
        """For each tensor, the queues that touch it, and whether they write it."""
        self._events: dict[tuple[RollingTensor, int], Event] = {}
        for (tensor, uses), kept in zip(shape.tensors.items(), shape.rows.kept, strict=True):
            writes = self._writes[tensor]
            for member, operand in uses:
                writes[self.of(member)] = writes.get(self.of(member), False) or operand == "O"
            if kept:
                writes[self.of_halo(tensor)] = True
            for queue in writes if len(writes) > 1 else ():
                self._events[tensor, queue] = Event(next(numbers), is_pair=tensor.buffers > 1)
                if tensor.buffers > 1:
                    next(numbers)
        if next(numbers) > EVENTS:
            raise UnfusableError(f"it needs more than {EVENTS} events")

    def of(self, member: Member) -> int:
        if isinstance(member.step, LayerStep):
            return ARRAY if member.step.form.program is None else VECTOR
        return {"load": self.loads, "store": self.stores, "copy": self.copies}[member.kind]

    def of_halo(self, tensor: RollingTensor) -> int:
        return self.loads if tensor.buffers > 1 else self.copies

    def order(self, queue: int, touched: Mapping[RollingTensor, bool]) -> tuple[tuple[Event, ...], tuple[Event, ...]]:
        """What a task waits for and signals, given its tensors and whether it writes them.

        It follows the latest task of each other queue on those tensors, unless both only read.
        """
        waits = tuple(
            self._events[tensor, other]
            for tensor, writes in touched.items()
            for other, other_writes in self._writes[tensor].items()
            if other != queue and (writes or other_writes)
        )
        return waits, tuple(self._events[tensor, queue] for tensor in touched if (tensor, queue) in self._events)


def buffer_bytes(shape: StackShape, row_scale: int, column_scale: int) -> list[int]:
    """The size of one buffer of each tensor."""
    rows = [pace.extent(row_scale) for pace in shape.rows.tensors]
    return [count * pitch for count, pitch in zip(rows, _pitches(shape, column_scale), strict=True)]


def _pitches(shape: StackShape, column_scale: int) -> list[int]:
    """The bytes of a row in each tensor's buffer."""
    if not column_scale or shape.columns is None:
        return [tensor.row_bytes for tensor in shape.tensors]
    paces = zip(shape.tensors, shape.columns.tensors, strict=True)
    return [x.row_bytes // x.line_bytes * pace.extent(column_scale) * x.column_bytes for x, pace in paces]


def _scale(length: int, cut: Cut, pace: Pace, what: str) -> int:
    """A stripe that is longer than its layer is all of it."""
    if length % pace.rate:
        raise UnfusableError(f"its {what} must be a multiple of {pace.rate}")
    return min(length // pace.rate, ceil_div(cut.size, pace.rate))


def _phases(steps: range, key: Callable[[int], Hashable]) -> list[Phase]:
    runs = (list(run) for _, run in groupby(steps, key))
    return [Phase(run[0], len(run)) for run in runs]


def _relative(indices: range, origin: int) -> Hashable:
    return (indices.start - origin, len(indices)) if indices else None


def _box_key(cut: Cut, pace: Pace, step: int, scale: int) -> Hashable:
    """What tells one step of a member from the next, apart from where it lies."""
    indices, origin = clipped(pace.at(step, scale), cut.size), step * scale * pace.rate
    if not indices:
        return None
    return _relative(indices, origin), _relative(cut.touched("I", indices), origin * cut.reach("I")[0])


class Stack:
    """`rows` and `columns` are those of the last layer in one stripe. Without `columns`, a stripe has whole rows.

    If the shape is cut by channels, `rows` counts those.
    """

    def __init__(self, shape: StackShape, rows: int, columns: int = 0):
        self.shape, self.rows, self.columns = shape, rows, columns
        self.queues = StackQueues(shape)
        main = shape.members[shape.main]
        self._row_scale, self._column_scale = _scale(rows, main.rows, shape.rows.members[shape.main], "rows"), 0
        if columns:
            if shape.columns is None or main.columns is None:
                raise UnfusableError("its rows cannot be cut into strips")
            self._column_scale = _scale(columns, main.columns, shape.columns.members[shape.main], "columns")
        self._numbers = {tensor: number for number, tensor in enumerate(shape.tensors)}
        self._pitches = _pitches(shape, self._column_scale)
        self._sizes = buffer_bytes(shape, self._row_scale, self._column_scale)
        self.buffers = {x: StageBuffer(x.buffers * size) for x, size in zip(shape.tensors, self._sizes, strict=True)}

    @cached_property
    def _planes(self) -> dict[RollingTensor, int]:
        """In a stack of channels, each buffer's size of plane: its tensor's, if a stripe is whole planes, or else 0."""
        planes: dict[RollingTensor, int] = {}
        for tensor, uses in self.shape.tensors.items():
            views = [use.member.step.views[use.operand] for use in uses if use.member.kind == "layer"]
            plane = max((max(view.blocks) for view in views if view.line), default=0)
            planes[tensor] = plane if plane and self.rows % plane == 0 else 0
        return planes

    @cached_property
    def stripes(self) -> list[Phase]:
        pacing, members, scale = self.shape.rows, self.shape.members, self._row_scale

        def key(stripe: int) -> Hashable:
            boxes = (_box_key(x.rows, pace, stripe, scale) for x, pace in zip(members, pacing.members, strict=True))
            halos = (_relative(self._halo(x, stripe), self._top_row(x, stripe)) for x in self.shape.tensors)
            return (*boxes, *halos)

        return _phases(pacing.steps([member.rows.size for member in members], scale), key)

    @cached_property
    def strips(self) -> list[Phase]:
        if not self.columns or self.shape.columns is None:
            return [Phase(0, 1)]
        pairs = zip(self.shape.members, self.shape.columns.members, strict=True)
        cuts, scale = [(x, x.columns, pace) for x, pace in pairs if x.columns], self._column_scale
        strips = max((ceil_div(cut.size, scale * pace.rate) for x, cut, pace in cuts if x.kind == "store"), default=0)
        return _phases(range(strips), lambda strip: tuple(_box_key(cut, pace, strip, scale) for _, cut, pace in cuts))

    def tasks(self, strip: int, stripe: int, fetched: FetchedViews) -> list[StackTask]:
        """The tasks of one stripe, in the order in which the host issues them.

        A view of a tensor that has two buffers is of the first, and stands for the one whose turn it is.
        """
        tensors = self.shape.tensors
        places = {member: place for place, member in enumerate(self.shape.members)}
        single = (tensor for tensor in tensors if tensor.buffers == 1)
        in_order_of_release = sorted(single, key=lambda tensor: max(places[use.member] for use in tensors[tensor]))
        tasks = [self._halo_task(tensor, stripe) for tensor in in_order_of_release]
        for place, member in enumerate(self.shape.members):
            target = member.views["O"].buffer
            if member.kind == "load" and isinstance(target, RollingTensor) and target.buffers > 1:
                tasks.append(self._halo_task(target, stripe))
            tasks.append(self._member_task(place, strip, stripe, fetched))
        return [task for task in tasks if task is not None]

    def signals_of(self, fetch: MoveStep) -> tuple[Event, ...]:
        """What the fetch of a whole operand signals."""
        return (self.queues.fetched[fetch.number],)

    def _top_row(self, tensor: RollingTensor, stripe: int) -> int:
        """The row that lies at the start of a tensor's buffer."""
        return self.shape.rows.tensors[self._numbers[tensor]].at(stripe, self._row_scale).start

    def _halo(self, tensor: RollingTensor, stripe: int) -> range:
        """The rows that a stripe takes over from the one before."""
        number = self._numbers[tensor]
        origin, kept = stripe * self._row_scale * self.shape.rows.tensors[number].rate, self.shape.rows.kept[number]
        return clipped(range(origin + kept.start, origin + kept.stop), tensor.rows)

    def _halo_task(self, tensor: RollingTensor, stripe: int) -> StackTask | None:
        if not (rows := self._halo(tensor, stripe)):
            return None
        pitch, buffer = self._pitches[self._numbers[tensor]], self.buffers[tensor]
        views = {
            operand: View.dense((1, 1, len(rows), 1, pitch), 1, buffer, (rows.start - self._top_row(tensor, x)) * pitch)
            for operand, x in (("O", stripe), ("I", stripe - 1))
        }
        reader = next(use.member.step for use in self.shape.tensors[tensor] if use.operand != "O")
        queue = self.queues.of_halo(tensor)
        step = MoveStep(reader.op, views, 1, number=reader.number)
        return StackTask("halo", step, queue, *self.queues.order(queue, {tensor: True}))

    def _member_task(self, place: int, strip: int, stripe: int, fetched: FetchedViews) -> StackTask | None:
        member, row_pace = self.shape.members[place], self.shape.rows.members[place]
        rows, columns = clipped(row_pace.at(stripe, self._row_scale), member.rows.size), None
        parts = [
            (member.frames, range(1), 1),
            (None, range(1), 0),
            (member.rows, rows, self._row_scale * row_pace.rate),
        ]
        if self.columns and self.shape.columns and member.columns:
            pace = self.shape.columns.members[place]
            columns = clipped(pace.at(strip, self._column_scale), member.columns.size)
            parts[1] = member.columns, columns, self._column_scale * pace.rate
        box = [(cut, indices) for cut, indices, _ in parts if cut is not None]
        if not all(indices for _, indices in box):
            return None

        number, touched = member.step.number, dict[RollingTensor, bool]()
        views, shifts = cut_views(member.views, box), dict[str, int]()
        for operand, view in views.items():
            if isinstance(tensor := view.buffer, RollingTensor):
                touched[tensor] = touched.get(tensor, False) or operand == "O"
                views[operand] = self._in_buffer(member, operand, view, (strip, columns), (stripe, rows))
            elif member.kind == "layer":
                whole = fetched.get((number, operand), member.views[operand])
                views |= cut_views({operand: whole}, box)
                if member.moves_along(member.rows, operand):
                    stride = whole.strides[member.rows.axes[operand]]
                    views[operand] = replace(views[operand], offset=whole.offset + rows.start * stride)
                    shifts[operand] = self._row_scale * row_pace.rate * stride
        queue = self.queues.of(member)
        waits, signals = self.queues.order(queue, touched)
        if isinstance(member.step, LayerStep):
            step = layer_piece(member.step, box, views)
            waits += (self.queues.fetched[number], *self.queues.lower_memories)
            return StackTask("layer", step, queue, waits, signals + self.queues.lower_memories, shifts=shifts)
        task = StackTask(member.kind, replace(member.step, views=views), queue, waits, signals)
        if member.kind == "copy":
            return task
        advances = tuple(cut and Advance(cut.axes["O"], indices.start, amount) for cut, indices, amount in parts)
        return replace(task, outside=member.views["I" if member.kind == "load" else "O"], advances=advances)

    def _in_buffer(
        self, member: Member, operand: str, view: View, strip: tuple[int, range | None], stripe: tuple[int, range]
    ) -> View:
        """Where a box of an operand lies in its buffer. `view` has the box's lengths, and the tensor's pitch."""
        tensor, whole = view.buffer, member.views[operand]
        assert isinstance(tensor, RollingTensor)
        if self.shape.by_channels:
            itemsize = element_bytes(member.step, operand)
            dense = View.dense(view.distinct().shape, itemsize, self.buffers[tensor])
            if 0 < (plane := self._planes[tensor]) < prod(dense.shape[-2:]):
                dense = Planes.of(dense.shape, itemsize, plane).view(dense) or dense
            return dense.broadcast(view.shape)
        number, old_line, lines_in_row = self._numbers[tensor], tensor.line_bytes, tensor.row_bytes // tensor.line_bytes

        def start_along(cut: Cut, indices: range) -> int:
            return cut.touched(operand, indices).start * whole.strides[cut.axes[operand]]

        line, within_line = divmod(view.offset + start_along(member.rows, stripe[1]), old_line)
        if strip[1] is not None and member.columns and self.shape.columns:
            left = self.shape.columns.tensors[number].at(strip[0], self._column_scale).start
            within_line += start_along(member.columns, strip[1]) - left * tensor.column_bytes
        new_line = self._pitches[number] // lines_in_row
        axes = tuple(
            tuple((size, stride if stride % old_line else stride // old_line * new_line) for size, stride in digits)
            for digits in view.axes
        )
        offset = (line - self._top_row(tensor, stripe[0]) * lines_in_row) * new_line + within_line
        return View(view.shape, axes, self.buffers[tensor], offset, new_line if view.line else 0)
