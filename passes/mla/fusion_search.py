"""Choosing a stage's stacks, their stripes, the tensors that stay on chip and the weights that are fetched ahead.

The steps keep their order, so this is a shortest path through the places between them. A path's state there is
the tensors that it has on chip, and the room and the idle time that its last group has for the next one's weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...algebra.memory import Life, live_bytes
from ...mapping.accelerator.objective import Objective
from ...targets.accelerator import Memory
from .channel_shape import ChannelShape, channel_cut
from .dataflow import LayerStep, MoveStep, StageBuffer, StageStep, buffer_of
from .plan import Homes, StagePlan, constants_of
from .pricing import Move
from .rough_costs import Room, Rough, RoughStack, StripeOption, Transfers
from .sampling import Sample
from .stack import Stack, StackQueues
from .stack_shape import StackShape, UnfusableError

MOST_STEPS = 16
"""In one stack. This keeps the search's time in proportion to the stage's length."""
SHORT_STEPS = 3
"""A longer stack is not cut by channels, and starts and ends only where few bytes are live."""
PLATEAU_STEPS = 4
"""Where as many bytes are live from step to step, it may do so at every so many."""
BEAM = 6
"""The sets of tensors on chip that are kept at each place."""
SHARES = (0.98, 0.92, 0.84, 0.7, 0.5)
"""Of each memory, that the search may fill. The next is tried if the buffers cannot be packed so tightly."""
CROWDED = 0.4
"""A stack only goes on past a step whose live tensors take this share of their memory, or up to one."""
LEAST_TILE_SHARE, WANTED_TILE_SHARE = 1 / 10, 1 / 4
"""Of a memory, for the tiles of a layer on its own."""
FIRST_TILE_SHARE = 1 / 4
"""Of such a layer's transfers or work, whichever is less, at most this part overlaps nothing."""
FIRST_TILE_ROOM = 1 / 8
"""Nor does more than this part of its tiles' room."""
NEARLY = 1.01
"""A smaller stripe that is within this of the best is tried too, as it leaves room for the next weights."""
STRIPS_FROM = 1.08
"""Strips are tried if stripes of whole rows take this many times the cycles that the layers do."""
_WEIGHTS: dict[Objective, tuple[float, float]] = {"latency": (1, 0.02), "energy": (0.01, 1), "edp": (1, 1)}
"""How much a share of all cycles, and of all energy, count."""


class Arrangement(NamedTuple):
    stacks: list[Stack]
    prefetched: list[int]
    homes: Homes


class _Choice(NamedTuple):
    """One group of a path."""

    first: int
    stripes: tuple[StackShape, StripeOption] | None
    is_prefetched: bool
    on_chip: frozenset[StageBuffer]


class _Path(NamedTuple):
    figure: float
    on_chip: frozenset[StageBuffer]
    spare: Room
    idle: float
    """The cycles of its last group in which the top memory is free."""
    choice: _Choice | None = None
    before: _Path | None = None


class _Fetches(NamedTuple):
    """Some operands that come on chip whole."""

    room: Room
    cycles: float
    energy: float


class FusionSearch:
    """Layers that have no sample stay on their own, and `fixed` tensors keep their homes."""

    def __init__(self, plan: StagePlan, samples: Mapping[LayerStep, Sample], fixed: Homes, objective: Objective):
        self._plan, self._hardware, self._samples = plan, plan.hardware, samples
        self._transfers = Transfers(plan.hardware)
        self._fixed = {buffer: home for buffer, home in fixed.items() if home is not plan.hardware.top}
        self._homes = {buffer: home for buffer, home in self._possible_homes().items() if buffer not in fixed}
        self._homes |= self._fixed
        self._memories = list(
            dict.fromkeys([*filter(None, map(self._hardware.resident, "OIW")), *self._fixed.values()])
        )
        self._born: list[list[StageBuffer]] = [[] for _ in plan.steps]
        for buffer in self._homes:
            self._born[plan.tensors[buffer].first].append(buffer)
        self._is_crowded = self._find_crowded()
        self._is_border = self._find_borders()
        self._constants = {step: constants_of(step, self._hardware) for step in samples}
        self._stacks: dict[tuple[int, int, type[StackShape]], RoughStack | None] = {}

        weights = self._fetches([(step, name) for step, names in self._constants.items() for name in names])
        cycles = sum(sample.cycles for sample in samples.values()) + weights.cycles
        energy = sum(sample.energy for sample in samples.values()) + weights.energy
        self._cycle_weight, energy_weight = _WEIGHTS[objective]
        self._energy_weight = energy_weight * cycles / energy if energy else 0

    def arrangements(self) -> Iterator[Arrangement]:
        """The best arrangement, and then those that leave ever more room."""
        for share in SHARES:
            if path := self._best_path({memory.name: int(share * memory.size / 8) for memory in self._memories}):
                yield self._arrangement(path)

    def _possible_homes(self) -> Homes:
        """A tensor can stay where all its users would keep it. A layer must use it, as only layers state homes."""
        homes, stated = dict[StageBuffer, set[Memory | None]](), set[StageBuffer]()
        for step in self._plan.steps:
            for operand, view in step.views.items():
                is_layer = isinstance(step, LayerStep)
                memory = self._hardware.resident(operand if is_layer else "O")
                needs_dma = is_layer and any(view.blocks) and not view.line
                homes.setdefault(buffer_of(view), set()).add(None if needs_dma else memory)
                if is_layer and operand in ("I", "W", "O"):
                    stated.add(buffer_of(view))
        single = {x: next(iter(homes[x])) for x in self._plan.tensors if x in stated and len(homes[x]) == 1}
        return {buffer: home for buffer, home in single.items() if home and 8 * buffer.size <= home.size}

    def _find_crowded(self) -> list[bool]:
        memory, steps = self._hardware.resident("O"), len(self._plan.steps)
        if memory is None:
            return [False] * steps
        live = [*live_bytes(list(self._plan.tensors.values())), *[0] * steps]
        return [8 * size > CROWDED * memory.size for size in live[:steps]]

    def _find_borders(self) -> list[bool]:
        """For the place before each step, and the end: whether a long stack may start or end there."""
        steps = self._plan.steps
        lives = [Life(x.size, x.first + 1, x.last) for x in self._plan.tensors.values() if x.first < x.last]
        crossing = [*live_bytes(lives), *[0] * (len(steps) + 1)][: len(steps) + 1]

        def is_border(place: int) -> bool:
            own, sides = crossing[place], (crossing[max(place - 2, 0) : place], crossing[place + 1 : place + 3])
            if not all(sides) or not all(map(self._plan.uses.cuts, steps[place - 1 : place + 1])):
                return True
            is_peak = all(2 * min(side) < own for side in sides)
            return not is_peak and (own < max(sides[0][-1], sides[1][0]) or place % PLATEAU_STEPS == 0)

        return [is_border(place) for place in range(len(crossing))]

    def _figure(self, cycles: float, energy: float) -> float:
        return self._cycle_weight * cycles + self._energy_weight * energy

    def _best_path(self, capacity: Room) -> _Path | None:
        paths = [[_Path(0, frozenset(), {}, 0)]]
        for step in self._plan.steps:
            found = [longer for path in paths[step.number] for longer in self._extend(path, step, capacity)]
            for stack in filter(None, self._stacks_up_to(step.number, capacity)):
                found += [longer for path in paths[stack.shape.first] for longer in self._extend(path, stack, capacity)]
            paths.append(self._pruned(found))
        return min(paths[-1], key=lambda path: path.figure, default=None)

    def _stacks_up_to(self, last: int, capacity: Room) -> Iterator[RoughStack | None]:
        """The stacks that are worth a look, of those that end with a step."""
        steps, is_crowded = self._plan.steps, self._is_crowded
        for first in reversed(range(max(last + 1 - MOST_STEPS, 0), last)):
            if not (is_crowded[first] or is_crowded[first + 1]):
                break
            if last - first < SHORT_STEPS or (self._is_border[first] and self._is_border[last + 1]):
                if not self._can_fuse(first, last, capacity):
                    break
                yield self._rough_stack(first, last, StackShape)
        for first in reversed(range(max(last + 1 - SHORT_STEPS, 0), last)):
            if not self._follows_channels(steps[first + 1]) or steps[first] not in self._samples:
                break
            yield self._rough_stack(first, last, ChannelShape)

    def _can_fuse(self, first: int, last: int, capacity: Room) -> bool:
        """Whether a run of steps, or a longer one, might be a stack."""
        steps = self._plan.steps[first : last + 1]
        layers = [step for step in steps if isinstance(step, LayerStep)]
        if any(layer not in self._samples for layer in layers) or not all(map(self._plan.uses.cuts, steps)):
            return False
        weights = self._fetches([(layer, name) for layer in layers for name in self._constants[layer]])
        return _left(capacity, weights.room) is not None

    def _follows_channels(self, step: StageStep) -> bool:
        """Whether a layer works on each channel alone."""
        return step in self._samples and (cut := channel_cut(step)) is not None and cut.loop == "G"

    def _pruned(self, paths: list[_Path]) -> list[_Path]:
        """For each of the best sets of tensors on chip: the best path, and the best if idle time is used."""
        by_tensors: dict[frozenset[StageBuffer], list[_Path]] = {}
        for path in sorted(paths, key=lambda path: path.figure):
            by_tensors.setdefault(path.on_chip, []).append(path)
        emptiest = min(by_tensors, key=lambda buffers: sum(buffer.size for buffer in buffers), default=None)
        bytes_a_cycle = max(port.bandwidth_max for port in self._hardware.top.ports) / 8

        def hopeful(path: _Path) -> float:
            return path.figure - self._cycle_weight * min(path.idle, sum(path.spare.values()) / bytes_a_cycle)

        kept: list[_Path] = []
        for place, (tensors, alike) in enumerate(by_tensors.items()):
            if place < BEAM or tensors == emptiest:
                other = min(alike, key=hopeful)
                kept += [alike[0]] if other is alike[0] else [alike[0], other]
        return kept

    def _extend(self, path: _Path, group: RoughStack | StageStep, capacity: Room) -> Iterator[_Path]:
        """The ways to go on with one group."""
        first, last = (group.shape.first, group.shape.last) if isinstance(group, RoughStack) else (group.number,) * 2
        lives = self._plan.tensors
        born = [x for step in range(first, last + 1) for x in self._born[step] if first == last or lives[x].last > last]
        forced = [buffer for buffer in born if buffer in self._fixed]
        free = sorted((buffer for buffer in born if buffer not in self._fixed), key=lambda buffer: buffer.size)
        for count in range(len(free) + 1):
            on_chip = path.on_chip.union(forced, free[:count])
            room = capacity
            for buffer in on_chip:
                room = room | {self._homes[buffer].name: room[self._homes[buffer].name] - lives[buffer].aligned_size}
            if min(room.values(), default=0) < 0 and count:
                return
            after = frozenset(buffer for buffer in on_chip if lives[buffer].last > last)
            ways = (
                self._fused(group, on_chip, room)
                if isinstance(group, RoughStack)
                else self._alone(group, on_chip, room)
            )
            for rough, ahead, stripes in ways:
                if ahead and _left(path.spare, ahead.room) is None:
                    continue
                waits = max(ahead.cycles - path.idle, 0) if ahead else 0
                figure = path.figure + self._figure(rough.cycles + waits, rough.energy)
                spare = {name: size - rough.room.get(name, 0) for name, size in room.items()}
                choice = _Choice(first, stripes, ahead is not None, on_chip)
                yield _Path(figure, after, spare, rough.cycles - rough.top_cycles, choice, path)

    def _fetches(self, operands: list[tuple[StageStep, str]]) -> _Fetches:
        moves, room = [self._transfers.of_operand(step, name) for step, name in operands], Counter[str]()
        for move in moves:
            room[move.target] += move.bytes
        return _Fetches(room, sum(move.cycles for move in moves), sum(move.energy for move in moves))

    def _alone(self, step: StageStep, on_chip: frozenset[StageBuffer], room: Room) -> list[_Way]:
        """A step on its own, with its constants streamed or fetched ahead."""
        if isinstance(step, MoveStep):
            top = self._hardware.top
            homes = {x: self._homes[buffer_of(v)] if v.buffer in on_chip else top for x, v in step.views.items()}
            move = self._transfers.of_move(step, homes)
            top_cycles = move.cycles if top in homes.values() else 0
            return [(Rough(move.cycles, move.energy, top_cycles, {}), None, None)]
        outside = [operand for operand, view in step.views.items() if view.buffer not in on_chip]
        if step not in self._samples:  # Its cost is settled, and its tiles may need all the room.
            return [(Rough(0, 0, 0, room), None, None)] if on_chip <= self._fixed.keys() else []
        ways: list[_Way] = []
        if streamed := self._streamed(step, outside, room):
            ways.append((streamed, None, None))
        if constants := self._constants[step]:
            ahead = self._fetches([(step, name) for name in constants])
            left = _left(room, ahead.room)
            if left is not None and (rest := self._streamed(step, [x for x in outside if x not in constants], left)):
                ways.append((_with(rest, ahead, cycles=0), ahead, None))
        return ways

    def _streamed(self, step: LayerStep, outside: list[str], room: Room) -> Rough | None:
        """A layer that moves tiles of some operands itself. Returns None if it has too little room for them."""
        sample, hardware = self._samples[step], self._hardware
        moves = {operand: self._transfers.of_operand(step, operand) for operand in outside}
        moving, energy = sum(x.cycles for x in moves.values()), sum(x.energy for x in moves.values())
        needs = Counter[Memory]()
        for operand, move in moves.items():
            if memory := hardware.resident(operand):
                needs[memory] += move.bytes
        taken: Room = {}
        for memory, size in needs.items():
            if room[memory.name] < min(size, LEAST_TILE_SHARE * memory.size / 8):
                return None
            taken[memory.name] = min(size, int(WANTED_TILE_SHARE * memory.size / 8), room[memory.name])
        if "I" in moves and "W" in moves and (memory := hardware.resident("I")):
            # One of the two stays in part, and the other passes by once for each part.
            smaller, larger = sorted((moves["I"], moves["W"]), key=lambda move: move.bytes)
            again = _repeats(smaller, room[memory.name])
            moving, energy = moving + again * larger.cycles, energy + again * larger.energy
            taken[memory.name] = min(taken[memory.name] + smaller.bytes, room[memory.name])
        first_tile = FIRST_TILE_SHARE * min(sample.cycles, moving)
        if total := sum(move.bytes for move in moves.values()):
            first_tile = min(first_tile, FIRST_TILE_ROOM * sum(taken.values()) * moving / total)
        latency = len(moves) * hardware.accelerator.latency(hardware.top)
        return Rough(max(sample.cycles, moving) + first_tile + latency, sample.energy + energy, moving, taken)

    def _rough_stack(self, first: int, last: int, kind: type[StackShape]) -> RoughStack | None:
        if (key := (first, last, kind)) not in self._stacks:
            try:
                shape = kind(self._plan.uses, first, last, self._hardware)
                StackQueues(shape)  # which refuses a stack that has too few events
                self._stacks[key] = RoughStack(shape, self._samples, self._transfers)
            except UnfusableError:
                self._stacks[key] = None
        return self._stacks[key]

    def _fused(self, stack: RoughStack, on_chip: frozenset[StageBuffer], room: Room) -> list[_Way]:
        """A stack, with the best stripes that fit and with the smallest that are nearly as good."""
        shape, resident = stack.shape, self._hardware.resident
        whole = [
            (x.member.step, x.operand) for x in shape.whole if x.view.buffer not in on_chip and resident(x.operand)
        ]
        fetches = self._fetches(whole)
        ahead = self._fetches(
            [(x, name) for x, name in whole if isinstance(x, LayerStep) and name in self._constants[x]]
        )
        if (left := _left(room, fetches.room)) is None:
            return []
        options = [option for option in stack.whole_rows if _left(left, option.room) is not None]
        if self._wants_strips(stack, fetches.room):
            options += [option for option in stack.strips if _left(left, option.room) is not None]
        if not options:
            return []
        costs = stack.costs(options, on_chip)
        figures = [self._figure(cost.cycles, cost.energy) for cost in costs]
        good = [place for place, figure in enumerate(figures) if figure <= NEARLY * min(figures)]
        ways: list[_Way] = []
        for place in {figures.index(min(figures)), min(good, key=lambda place: sum(options[place].room.values()))}:
            stripes = shape, options[place]
            ways.append((_with(costs[place], fetches, fetches.cycles), None, stripes))
            if ahead.room:
                ways.append((_with(costs[place], fetches, fetches.cycles - ahead.cycles), ahead, stripes))
        return ways

    def _wants_strips(self, stack: RoughStack, fetched: Room) -> bool:
        """Whether stripes of whole rows are slow or too large, even with no whole tensor on chip."""
        room = {x.name: int(SHARES[1] * x.size / 8) - fetched.get(x.name, 0) for x in self._memories}
        working = sum(self._samples[layer].cycles for layer in stack.shape.layers)
        return all(x.cycles > STRIPS_FROM * working or _left(room, x.room) is None for x in stack.whole_rows)

    def _arrangement(self, path: _Path | None) -> Arrangement:
        stacks, prefetched, homes = list[Stack](), list[int](), dict(self._fixed)
        while path and (choice := path.choice):
            first_layer = choice.first
            if choice.stripes:
                shape, option = choice.stripes
                stacks.insert(0, Stack(shape, option.rows, option.columns))
                first_layer = shape.layers[0].number
            if choice.is_prefetched:
                prefetched.append(first_layer)
            homes |= {buffer: self._homes[buffer] for buffer in choice.on_chip}
            path = path.before
        return Arrangement(stacks, prefetched, homes)


_Way = tuple[Rough, _Fetches | None, tuple[StackShape, StripeOption] | None]
"""A group's cost, what the group before must fetch for it, and its stripes."""


def _left(room: Room, taken: Room) -> Room | None:
    """What is left of some room, or None if it is too small."""
    if any(size > room.get(name, 0) for name, size in taken.items()):
        return None
    return {name: size - taken.get(name, 0) for name, size in room.items()}


def _with(rough: Rough, fetches: _Fetches, cycles: float) -> Rough:
    """A cost with the room and energy of some fetches, and the cycles for which it waits for them."""
    room = {name: rough.room.get(name, 0) + fetches.room.get(name, 0) for name in (*rough.room, *fetches.room)}
    return Rough(rough.cycles + cycles, rough.energy + fetches.energy, rough.top_cycles + cycles, room)


def _repeats(staying: Move, room: int) -> int:
    """How many more times than once an operand passes by another, which stays in most of some room."""
    return int(staying.bytes / max((1 - WANTED_TILE_SHARE) * room, 1))
