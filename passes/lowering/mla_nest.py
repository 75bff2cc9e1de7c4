"""One MLA layer as commands: the program that docs/cost-model.md describes.

Every link has a queue for each way, and every buffer an event that passes it between the queue that fills it and the
queue that empties it. So the loops need no prologue to fetch ahead: a queue runs on as far as its waits allow.
"""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.index import Index
from ...algebra.layer import Operand, Window
from ...algebra.view import View
from ...dialects import graph, loop, mla
from ...dialects.common.numbers import IntAttr
from ...dialects.common.tensors import dtype_of
from ...dialects.mla.commands import ARRAY, VECTOR
from ...dialects.mla.form import LOOPS, REDUCED, TABLE_SHAPE, axes_of, is_immediate, is_table
from ...dialects.mla.tiles import POST, RANGE, STATE
from ...targets.accelerator import Memory
from ..mla.dataflow import LayerStep
from .mla_array import StatedLayer, configure_array, vector_command
from .mla_commands import CommandBuilder

_SUM = np.dtype(np.int32)


@dataclass(frozen=True)
class TileLevel:
    """An operand's tiles in a memory below its home, and the queues and events that pass them on."""

    operand: Operand
    memory: Memory
    cut: int
    """How many of the innermost loops a tile covers."""
    event: int
    """The event of the first buffer. The second buffer's is the next."""
    down: int
    up: int
    """The two queues of the link to the memory above. For an input they are the same."""
    users: tuple[int, ...]
    """The queues that work on a tile. The last of them is the last to be done with it."""
    pair: SSAValue | None
    """Tells whose turn it is, if there are two buffers."""


class LayerNest:
    """Builds the loops and commands of one layer, from the outside in."""

    def __init__(self, commands: CommandBuilder, step: LayerStep, offsets: Mapping[str, Index] | None = None):
        """`offsets` are added to the addresses of some operands' views."""
        self._offsets = offsets or {}
        self.commands, self.build, plan = commands, commands.build, commands.plan
        self.stated, self.form = StatedLayer(step), step.form
        self.layer, self.loops = self.stated.layer, self.stated.loops
        self.unit = ARRAY if step.form.program is None else VECTOR
        """The queue that does the layer's arithmetic."""
        self._queues, self._events = count(ARRAY + 1), count()
        self._free = {memory.name: plan.room(memory, step.number) for memory in plan.hardware.accelerator.memories[:-1]}
        """The addresses in each memory that nothing has taken yet."""
        self.chains = {name: plan.hardware.spanning(name, home) for name, home in plan.homes_of(step).items()}
        """Each operand's memories that DMA serves, lowest first."""
        self.levels = {operand.name: self._levels(operand) for operand in self.layer.operands}
        """Each operand's levels, highest first."""
        self.transfer_queues = sorted({queue for own in self.levels.values() for x in own for queue in (x.down, x.up)})
        self.whole_queue = next(self._queues)
        """For the operands that come down whole."""
        self.tiles = {x.name: self._home(x, step.views[x.name]) for x in (*self.layer.operands, *self.layer.extras)}
        """Each operand's lowest tile so far."""
        self.starts = dict.fromkeys(LOOPS, Index())
        """Where the current tile starts along each loop."""

    def lower(self) -> None:
        self._fetch_extras_from_above()
        configuration = configure_array(self.commands, self.stated) if self.unit == ARRAY else None
        levels = [level for own in self.levels.values() for level in own]
        # Once every operand is as low as DMA takes it, the loops that are left are the array's.
        array_cut = min((level.cut for level in levels), default=len(self.loops))
        with ExitStack() as nest:
            for cut in reversed(range(array_cut, len(self.loops) + 1)):
                if cut < len(self.loops):
                    self._enter_loop(nest, cut)
                for level in (level for level in levels if level.cut == cut):
                    is_output = level.operand is self.layer.output
                    nest.enter_context(self._output_tile(level) if is_output else self._input_tile(level))
            self._compute(configuration, array_cut)

    def _compute(self, configuration: SSAValue | None, cut: int) -> None:
        """Run the loops under a cut on the array or, if that has no configuration, on the vector unit."""
        if configuration is None:
            box = [self._range(name, cut) for name in axes_of("O")]
            self.build.insert(vector_command(self.commands, self.stated, box, self.tiles))
            return
        operands = [configuration, *(self._range(name, cut) for name in LOOPS)]
        operands += [self.tiles[name] for name in ("O", "I", "W") if name in self.tiles]
        if not self._holds_sums(self.chains["O"][0]):
            operands.append(self._post())
        self.build.insert(mla.MacOp(operands))

    def _levels(self, operand: Operand) -> list[TileLevel]:
        levels: list[TileLevel] = []
        users = (self.unit,)
        for memory in self.chains[operand.name][:-1]:
            event, pair = next(self._events), None
            if self.stated.buffer(operand.name, memory).count == 2:
                next(self._events)
                pair = self.commands.add(mla.PairOp((), STATE))
            down = next(self._queues)
            up = next(self._queues) if operand is self.layer.output else down
            cut = self.stated.cut(operand.name, memory)
            levels.insert(0, TileLevel(operand, memory, cut, event, down, up, users, pair))
            users = (down,) if up == down else (down, up)
        return levels

    def _role(self, operand: Operand) -> str:
        return "extra" if operand in self.layer.extras else operand.role

    def _home(self, operand: Operand, view: View) -> SSAValue:
        """The tile that is all of an operand."""
        access = self.form.accesses[operand.name]
        if operand in self.layer.extras:  # One element stands for an axis along which it is repeated.
            lengths = (length if varies else 1 for length, varies in zip(view.shape, access.varies, strict=True))
            view = replace(view, shape=tuple(lengths))
        offset = self._offsets.get(operand.name, 0)
        return self.commands.whole(view, dtype_of(access.value), self._role(operand), is_home=True, offset=offset)

    def _holds_sums(self, memory: Memory) -> bool:
        """Whether the output is still unfinished in one of its memories."""
        names = [x.name for x in self.chains["O"]]
        if self.stated.finished_in not in names:
            raise self.stated.mismatch(f"its outputs can be finished in {', '.join(names)}, and nowhere else")
        return names.index(memory.name) < names.index(self.stated.finished_in)

    def _enter_loop(self, nest: ExitStack, cut: int) -> None:
        """Open the temporal loop just outside a cut."""
        name, trips = self.loops[cut]
        counter = nest.enter_context(self.build.loop(trips, name.lower()))
        self.starts[name] += counter * self.stated.span(name, cut)
        if self._may_overrun(name, cut):
            nest.enter_context(self.build.when(self.build.holds(self.form.sizes[name] - 1 - self.starts[name])))

    def _may_overrun(self, name: str, cut: int) -> bool:
        """Whether a loop has iterations that start beyond the size, in the last tile of the loop around it."""
        outer = self.stated.span(name, cut + 1)
        last_index = (self.form.sizes[name] - 1) % outer
        return last_index < outer - self.stated.span(name, cut)

    def _range(self, name: str, cut: int) -> SSAValue:
        """The indices of a loop in the current tile under a cut."""
        return self.commands.range(self.starts[name], self.stated.length(name, cut), self.form.sizes[name])

    def _window(self, window: Window, cut: int) -> tuple[SSAValue, int]:
        """The image's indices that the current tile under a cut sees through a window, and the most that they are."""
        outputs, taps = self.stated.length(window.output, cut), self.stated.length(window.tap, cut)
        op = mla.WindowOp(
            [self._range(window.output, cut), self._range(window.tap, cut)],
            RANGE,
            stride=IntAttr(window.stride),
            dilation=IntAttr(window.dilation),
            padding=IntAttr(window.padding),
            step=IntAttr(window.step(outputs, taps)),
            size=IntAttr(window.size),
        )
        return self.commands.add(op), window.extent(outputs, taps)

    def _box(self, operand: Operand, cut: int) -> list[tuple[SSAValue, int]]:
        """For each axis of an operand's current tile under a cut, its range and the longest that this can be."""
        if is_table(operand.name):
            return [(self.commands.all_of(length), length) for length in TABLE_SHAPE]
        windows = {window.output: window for window in operand.windows}
        box: list[tuple[SSAValue, int]] = []
        for name in axes_of(operand.name):
            if name in windows:
                box.append(self._window(windows[name], cut))
            elif name in operand.loops:
                box.append((self._range(name, cut), self.stated.length(name, cut)))
            else:
                box.append((self.commands.all_of(1), 1))
        return box

    def _tile(self, operand: Operand, memory: Memory, cut: int, turn: Index) -> SSAValue:
        """An operand's current tile in the buffer whose turn it is. This takes the room for all its buffers."""
        buffer, dtype = self.stated.buffer(operand.name, memory), dtype_of(self.form.accesses[operand.name].value)
        if operand is self.layer.output and self._holds_sums(memory):
            dtype = _SUM
        ranges, lengths = zip(*self._box(operand, cut), strict=True)
        if turn.high >= buffer.count or any(needed > room for needed, room in zip(lengths, buffer.shape, strict=True)):
            raise self.stated.mismatch(f"{operand.name} needs {turn.high + 1} x {list(lengths)} in {memory.name}")
        size, free = prod(buffer.shape) * dtype.itemsize, self._free[memory.name]
        start, self._free[memory.name] = free.start, free[buffer.count * size :]
        if buffer.count * size > len(free):
            raise self.stated.mismatch(f"its buffers need more than the {memory.size // 8:,} bytes of {memory.name}")
        strides = View.dense(buffer.shape, dtype.itemsize).strides
        return self.commands.tile(memory, turn * size + start, ranges, dtype, self._role(operand), strides)

    def _fetch(self, operand: Operand, memory: Memory, cut: int, turn: Index, queue: int) -> None:
        """Bring an operand's current tile down into a memory."""
        upper = self.tiles[operand.name]
        self.tiles[operand.name] = self._tile(operand, memory, cut, turn)
        self.commands.dma(queue, self.tiles[operand.name], upper)

    def _fetch_extras_from_above(self) -> None:
        """Bring the extra operands that live above the output's home down to it, whole, before anything uses them."""
        queue, event = self.whole_queue, Index.of(next(self._events))
        home_level = len(self.chains["O"]) - 1
        fetches = [(extra, memory) for extra in self.layer.extras for memory in self.chains[extra.name][home_level:-1]]
        if not fetches:
            return
        for extra, memory in reversed(fetches):
            self._fetch(extra, memory, len(self.loops), Index(), queue)
        self.commands.signal(queue, event)
        for level in self.levels["O"]:
            self.commands.wait(level.down, event)
            self.commands.wait(level.up, event)
        self.commands.wait(self.unit, event)

    def _turn(self, level: TileLevel) -> Index:
        """The number of the buffer for a level's next tile."""
        if level.pair is None:
            return Index()
        return self.build.variable(self.commands.add(mla.TurnOp([level.pair], loop.INDEX)), 2, "turn")

    @contextmanager
    def _lent(self, level: TileLevel, event: Index) -> Generator[None]:
        """Hand a tile to its users, and take it back."""
        for user in level.users:
            self.commands.wait(user, event)
        yield
        self.commands.signal(level.users[-1], event)

    @contextmanager
    def _input_tile(self, level: TileLevel) -> Generator[None]:
        """Fetch an input's tile for the commands inside."""
        turn = self._turn(level)
        event = turn + level.event
        self.commands.wait(level.down, event)
        self._fetch(level.operand, level.memory, level.cut, turn, level.down)
        self.commands.signal(level.down, event)
        with self._lent(level, event):
            yield

    @contextmanager
    def _output_tile(self, level: TileLevel) -> Generator[None]:
        """Open an output tile for the commands inside, and then send it up, finishing its sums if this is the place."""
        commands, chain, turn = self.commands, self.chains["O"], self._turn(level)
        event = turn + level.event
        holds_sums = self._holds_sums(level.memory)
        comes_back = self._holds_sums(chain[chain.index(level.memory) + 1])
        post = self._post() if holds_sums and not comes_back else None
        upper, tile = self.tiles["O"], self._tile(level.operand, level.memory, level.cut, turn)
        self.tiles["O"] = tile

        extras = [x for x in self.layer.extras if not holds_sums and level.memory in self.chains[x.name][:-1]]
        if extras or comes_back:
            commands.wait(level.down, event)
            for extra in extras:
                self._fetch(extra, level.memory, level.cut, turn, level.down)
            if comes_back:
                self._fetch_sums(level, turn, tile, upper)
            commands.signal(level.down, event)
        with self._lent(level, event):
            yield
        commands.wait(level.up, event)
        commands.dma(level.up, upper, tile, post)
        commands.signal(level.up, event)

    def _fetch_sums(self, level: TileLevel, turn: Index, tile: SSAValue, upper: SSAValue) -> None:
        """Bring a tile's unfinished sums back down, unless this is its first visit."""
        if level.pair is not None and self._may_repeat(level.cut):
            other_turn = 1 - turn
            self.commands.wait(level.down, other_turn + level.event)
        progress = Index.sum(self.starts[name] for name in REDUCED)
        with self.build.when(self.build.holds(progress - 1)):
            self.commands.dma(level.down, tile, upper)

    def _may_repeat(self, cut: int) -> bool:
        """Whether an output tile can follow itself, and so must not come back before it has gone up.

        It can if, along every axis, the last run of the loops inside the next reduction loop is a single tile.
        """
        reductions = (at for at, (name, trips) in enumerate(self.loops) if at >= cut and name in REDUCED and trips > 1)
        end, span = next(reductions, len(self.loops)), self.stated.span
        return all((self.form.sizes[name] - 1) % span(name, end) < span(name, cut) for name in axes_of("O"))

    def _post(self) -> SSAValue:
        """The chain of post-processing, on the tiles that the extra operands now have."""
        tables = {x.value: self.tiles[name] for name, x in self.form.extras.items() if is_table(name)}
        tensors = {x.value: self.tiles[name] for name, x in self.form.extras.items() if not is_table(name)}
        link = self.commands.add(mla.SumsOp((), POST))
        for op, running in self.form.post:
            if isinstance(op, graph.LookupOp):
                link = self.commands.add(mla.LookupOp([link, tables[op.inputs[1]]], POST))
                continue
            sources: list[SSAValue] = []
            for position, value in enumerate(op.inputs):
                if is_immediate(op, position):
                    sources.append(self.build.literal(graph.splat_value(value), dtype_of(value)))
                else:
                    sources.append(link if value is running else tensors[value])
            link = self.commands.add(mla.RequantizeOp(sources, POST, zero=op.zero, low=op.low, high=op.high))
        return link
