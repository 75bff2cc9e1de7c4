"""A stack as commands: a loop for each phase of its strips and stripes, with the tasks of one stripe inside."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ...algebra.index import Index
from ...mapping.accelerator.fusion.commands import Event
from ..mla.dataflow import LayerStep, MoveStep, buffer_of
from ..mla.plan import StepGroup
from ..mla.stack import Phase, Stack, StackTask
from .mla_commands import CommandBuilder
from .mla_moves import lower_move, moved_as, role_name
from .mla_nest import LayerNest

_JOINING_EVENT = Index()
"""A layer's own events are free again once its last command is issued."""


class StackNest:
    def __init__(self, commands: CommandBuilder, group: StepGroup, stack: Stack):
        self.commands, self.build, self.plan = commands, commands.build, commands.plan
        self.group, self.stack = group, stack
        self._turn = Index()
        """Which of two buffers the current stripe has."""

    def lower(self) -> None:
        stack, build = self.stack, self.build
        for fetch in self.group.fetches:
            lower_move(fetch, self.commands, stack.queues.fetches)
            self._signal(stack.queues.fetches, stack.signals_of(fetch))
        with build.loop(stack.shape.frames, "frame") as frame:
            for strips in stack.strips:
                with build.loop(strips.times, "strip") as strip:
                    for stripes in stack.stripes:
                        with build.loop(stripes.times, "stripe") as stripe:
                            self._lower_stripe(strips, stripes, (frame, strip, stripe))
        self.commands.shifts = {}

    def _lower_stripe(self, strips: Phase, stripes: Phase, counters: tuple[Index, Index, Index]) -> None:
        self._turn = self.build.let((counters[-1] + stripes.first) % 2, 2, "turn")
        pairs = [buffer for tensor, buffer in self.stack.buffers.items() if tensor.buffers == 2]
        self.commands.shifts = {buffer: self._turn * (buffer.size // 2) for buffer in pairs}
        for task in self.stack.tasks(strips.first, stripes.first, self.plan.fetched):
            with self.build.located(task.step.op.location):
                if isinstance(task.step, LayerStep):
                    self._lower_layer(task, task.step, counters[-1])
                else:
                    self._wait(task.queue, task.waits)
                    self._lower_transfer(task, task.step, counters)
            self._signal(task.queue, task.signals)

    def _event(self, event: Event) -> Index:
        return self._turn + event.number if event.is_pair else Index.of(event.number)

    def _wait(self, queue: int, events: Sequence[Event]) -> None:
        for event in events:
            self.commands.wait(queue, self._event(event))

    def _signal(self, queue: int, events: Sequence[Event]) -> None:
        for event in events:
            self.commands.signal(queue, self._event(event))

    def _lower_layer(self, task: StackTask, piece: LayerStep, stripe: Index) -> None:
        """Below the stack's memory a layer has transfers of its own, which start and end with it."""
        nest = LayerNest(self.commands, piece, {operand: stripe * shift for operand, shift in task.shifts.items()})
        for queue in (task.queue, *nest.transfer_queues):
            self._wait(queue, task.waits)
        nest.lower()
        for queue in nest.transfer_queues:
            self.commands.signal(queue, _JOINING_EVENT)
            self.commands.wait(task.queue, _JOINING_EVENT)

    def _lower_transfer(self, task: StackTask, step: MoveStep, counters: Sequence[Index]) -> None:
        commands, dtype, role = self.commands, moved_as(step), role_name(step)
        if task.outside is None:
            buffer = buffer_of(step.views["I"])
            # A halo comes from the stripe before, which had the other of two buffers.
            back = (1 - 2 * self._turn) * (buffer.size // 2) if task.kind == "halo" and buffer in commands.shifts else 0
            target = commands.whole(step.views["O"], dtype, role, is_home=False)
            commands.dma(task.queue, target, commands.whole(step.views["I"], dtype, role, is_home=False, offset=back))
            return
        inside, outside = step.views["O" if task.kind == "load" else "I"], task.outside
        corner = [Index()] * len(inside.shape)
        for advance, counter in zip(task.advances, counters, strict=True):
            if advance is not None:
                corner[advance.axis] = counter * advance.amount + advance.first
        box = [commands.range(*along) for along in zip(corner, inside.shape, outside.shape, strict=True)]
        tiles: list[SSAValue] = [commands.whole(inside, dtype, role, is_home=False, box=box)]
        if self.plan.home(buffer_of(outside)) is self.plan.hardware.top:
            tiles.append(commands.whole(outside, dtype, role, is_home=True))
        else:  # Within one memory the target's box is what moves, so this tile too must be only the box.
            offset = Index.sum(first * stride for first, stride in zip(corner, outside.strides, strict=True))
            tiles.append(commands.whole(outside, dtype, role, is_home=True, offset=offset, box=box))
        commands.dma(task.queue, *(tiles if task.kind == "load" else reversed(tiles)))
