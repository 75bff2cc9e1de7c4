"""What each `mla.step` of a plan costs: a layer, a move or a stack, with the weights that it fetches for the next."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from ...mapping.accelerator.cost.evaluation import Cost, Traffic
from ...mapping.accelerator.cost.links import PortKey
from ...mapping.accelerator.cost.timeline import Piece
from ...mapping.accelerator.fusion.commands import Command, Repeat, cycles_of
from ...targets.dataflow import STEP_CYCLES
from .dataflow import LayerStep, MoveStep, StageStep
from .hardware import Hardware
from .plan import StagePlan, StepGroup
from .pricing import Move, MoveWork, layer_cost, lone_move, planned_work
from .stack import Stack, StackTask


@dataclass
class PricedStep:
    """One step's share of its group."""

    step: StageStep
    cycles: float = 0
    cost: Cost | None = None
    """A layer's, with the cycles of this share and the energy of its moves."""
    moves: list[Move] = field(default_factory=list[Move])
    """All that is moved for it outside its own mapping, in this group or the one before."""

    @property
    def energy(self) -> float:
        return self.cost.energy if self.cost else sum(move.energy for move in self.moves)


@dataclass
class PricedGroup:
    group: StepGroup
    steps: list[PricedStep]
    moved: Counter[tuple[str, str]]
    """The bytes that DMA moves during it, by source and target."""

    @property
    def cycles(self) -> float:
        return sum(step.cycles for step in self.steps)


def moved_by(cost: Cost, hardware: Hardware) -> Counter[tuple[str, str]]:
    """The bytes of a mapping's transfers, by source and target. A link's are those at its upper end."""
    bits = Counter[tuple[str, str]]()
    for traffic in cost.traffic:
        if traffic.direction in ("tl", "fl") and hardware.is_dma(traffic.operand, traffic.link):
            upper, lower = traffic.memory, hardware.chain(traffic.operand)[traffic.link - 1].name
            bits[(upper, lower) if traffic.direction == "tl" else (lower, upper)] += traffic.bits
    return Counter({ends: total // 8 for ends, total in bits.items()})


def price_groups(plan: StagePlan) -> list[PricedGroup]:
    """Raises `MappingError` unless every layer has a mapping that can run."""
    return [price_group(plan, number) for number in range(len(plan.groups))]


def price_group(plan: StagePlan, number: int) -> PricedGroup:
    group = plan.groups[number]
    tally = _Tally(plan, group)
    if group.stack:
        tally.add_stack(group.stack)
    else:
        tally.add_alone(group.steps[0])
    tally.add_prefetches()
    for fetch in plan.groups[number - 1].prefetches if number else ():
        tally.moves[fetch.number].append(planned_work(plan, fetch, "fetch").move)
    return tally.priced()


def _busy_ports(cost: Cost, hardware: Hardware) -> Counter[PortKey]:
    busy = Counter[PortKey]({port: round(beats) for port, beats in cost.array_ports})
    for traffic in cost.traffic:
        if hardware.is_dma(traffic.operand, traffic.link):
            busy[traffic.memory, traffic.port] += round(traffic.cycles)
    return +busy


class _Tally:
    """Adds up the work of one group, for each of its steps."""

    def __init__(self, plan: StagePlan, group: StepGroup):
        self._plan, self._group, self._issue = plan, group, plan.hardware.accelerator.commands
        self._pieces = defaultdict[int, list[tuple[Cost, int]]](list)
        """By step number, the cost of each piece of a layer, and how often it runs."""
        self.moves = defaultdict[int, list[Move]](list)
        self._own_cycles = Counter[int]()
        """What each step would take if no transfer held it up."""
        self._moved, self._busy = Counter[tuple[str, str]](), Counter[PortKey]()
        self._unit_beats = Counter[PortKey]()
        """The part of the ports' beats that the array and the vector unit take."""
        self._cycles = self._issuing = 0.0

    def add_alone(self, step: StageStep) -> None:
        if isinstance(step, LayerStep):
            self._cycles = self._add_piece(step, 1).cycles
        else:
            work = planned_work(self._plan, step)
            self._add_move(step.number, work._replace(move=lone_move(work, self._plan.hardware)), 1)
            self._cycles = self.moves[step.number][-1].cycles

    def add_stack(self, stack: Stack) -> None:
        fetches: list[Command] = []
        for fetch in self._group.fetches:
            work = planned_work(self._plan, fetch, "fetch")
            self._add_move(fetch.number, work, 1)
            fetches.append(Command(stack.queues.fetches, work.pieces, self._issue.dma, (), stack.signals_of(fetch)))
        stripes = defaultdict[int, list[Repeat]](list)
        for strip, stripe in product(stack.strips, stack.stripes):
            times = stack.shape.frames * strip.times * stripe.times
            tasks = stack.tasks(strip.first, stripe.first, self._plan.fetched)
            stripes[strip.first].append(Repeat(stripe.times, [self._command(x, times) for x in tasks], stripe.first))
        frames = Repeat(stack.shape.frames, [Repeat(strip.times, stripes[strip.first]) for strip in stack.strips])
        drain = self._pieces[stack.shape.layers[-1].number][-1][0].drain
        self._cycles = round(self._issue.start + cycles_of([*fetches, frames]) + drain + STEP_CYCLES)

    def _command(self, task: StackTask, times: int) -> Command:
        if isinstance(task.step, MoveStep):
            work = planned_work(self._plan, task.step, task.kind)
            self._add_move(task.step.number, work, times)
            if task.kind == "copy":
                self._own_cycles[task.step.number] += times * work.move.cycles
            return Command(task.queue, work.pieces, self._issue.dma, task.waits, task.signals)
        cost, hardware = self._add_piece(task.step, times), self._plan.hardware
        beats = {port: float(count) for port, count in _busy_ports(cost, hardware).items()}
        # The host is ahead, so a piece does not wait for its first command to be issued.
        issuing = self._issue.dma if moved_by(cost, hardware) else cost.onload
        cycles = max(cost.cycles - cost.issue - cost.drain - issuing, *beats.values(), 1)
        self._own_cycles[task.step.number] += times * round(cycles)
        unit = "vector" if task.step.form.program else "array"
        return Command(task.queue, [Piece(cycles, beats)], cost.host_cycles, task.waits, task.signals, unit)

    def _add_piece(self, step: LayerStep, times: int) -> Cost:
        cost, hardware = layer_cost(self._plan, step), self._plan.hardware
        self._pieces[step.number].append((cost, times))
        self._moved.update({ends: times * size for ends, size in moved_by(cost, hardware).items()})
        self._busy.update({port: times * beats for port, beats in _busy_ports(cost, hardware).items()})
        self._unit_beats.update({port: round(times * beats) for port, beats in cost.array_ports})
        self._issuing += times * cost.host_cycles
        return cost

    def _add_move(self, number: int | None, work: MoveWork, times: int) -> None:
        """`number` is that of the step that it serves, if that is one of this group's."""
        move, commands = work.move, times * work.commands
        if number is not None:
            all_times = replace(move, bytes=times * move.bytes, cycles=times * move.cycles, energy=times * move.energy)
            self.moves[number].append(all_times)
        self._moved[move.source, move.target] += times * move.bytes
        self._busy.update({port: round(commands * beats) for port, beats in work.beats.items()})
        self._issuing += commands * self._issue.dma

    def add_prefetches(self) -> None:
        """They are issued last, and take what the group's own transfers leave of the ports."""
        works = [planned_work(self._plan, fetch, "fetch") for fetch in self._group.prefetches]
        if not works:
            return
        issued = self._issuing + self._issue.dma
        if issued < self._cycles:
            self._cycles += round(sum(map(self._delay_by, works)) + self._overhang(works, self._cycles - issued))
        for work in works:
            self._add_move(None, work, 1)
        ports = {port for work in works for port in work.beats}
        busiest = max(self._busy[port] for port in ports) + self._issue.dma + works[-1].setup
        in_turn = max(issued + sum(work.move.cycles for work in works), self._issuing + works[-1].move.cycles)
        self._cycles = max(self._cycles, round(self._issue.start + max(busiest, in_turn) + STEP_CYCLES))

    def _delay_by(self, work: MoveWork) -> float:
        """The cycles that the array loses to a transfer, as DMA goes first at a port that both use.

        While a command lasts, the array gets only the beats that it leaves. Those are enough for some cycles of work
        at full speed, and the rest of that time is lost.
        """
        duration, delay = max(work.beats.values(), default=0), 0.0
        for port, beats in work.beats.items():
            if needed_per_cycle := self._unit_beats[port] / self._cycles:
                beats_left = duration - beats
                cycles_of_work = beats_left / needed_per_cycle
                delay = max(delay, duration - cycles_of_work)
        return work.commands * delay

    def _overhang(self, works: list[MoveWork], time_left: float) -> float:
        """The cycles that some transfers still need at the group's end, when they have the ports to themselves.

        Until then they stand still while a smaller one has either port, so their data moves in only a share of the
        cycles. Their setup needs no port, and is not slowed.
        """
        taken = max((self._busy[port] - self._unit_beats[port] for work in works for port in work.beats), default=0)
        free_share = max(1 - taken / self._cycles, 0)
        alone, setup = sum(work.move.cycles for work in works), sum(work.commands * work.setup for work in works)
        # They would take (alone - setup) / free_share + setup. Only free cycles are counted, as there may be none.
        free_cycles_needed = max(alone - setup + setup * free_share, 1)
        share_done = time_left * free_share / free_cycles_needed
        return alone * max(1 - share_done, 0)

    def priced(self) -> PricedGroup:
        steps = [PricedStep(step, moves=list(_by_kind(self.moves[step.number]))) for step in self._group.steps]
        self._share_cycles(steps)
        for priced in steps:
            if pieces := self._pieces[priced.step.number]:
                priced.cost = self._layer_cost(priced, pieces)
        return PricedGroup(self._group, steps, self._moved)

    def _share_cycles(self, steps: list[PricedStep]) -> None:
        """Each step has its own cycles, and a part of the waits that goes by its transfers."""
        waits = self._cycles - self._own_cycles.total()
        weights = [1 + sum(move.cycles for move in self.moves[x.step.number]) for x in steps]
        if waits < 0:  # The array and the vector unit work side by side.
            weights = [self._own_cycles[x.step.number] for x in steps]
        for priced, weight in zip(steps[:-1], weights, strict=False):
            priced.cycles = self._own_cycles[priced.step.number] + round(waits * weight / sum(weights))
        steps[-1].cycles = self._cycles - sum(priced.cycles for priced in steps[:-1])

    def _layer_cost(self, priced: PricedStep, pieces: Sequence[tuple[Cost, int]]) -> Cost:
        cost = pieces[0][0] if self._group.stack is None else _summed(pieces)
        waits = priced.cycles - cost.cycles
        top = self._plan.hardware.top
        is_starved = self._group.stack is not None and waits > cost.cycles
        busiest = max(top.ports, key=lambda port: self._busy[top.name, port.name])
        return replace(
            cost,
            cycles=priced.cycles,
            energy=cost.energy + sum(move.energy for move in priced.moves),
            contention=cost.contention + waits,
            utilisation=cost.utilisation * cost.cycles / max(priced.cycles, 1),
            bottleneck=f"{top.name}.{busiest.name}" if is_starved else cost.bottleneck,
        )


def _by_kind(moves: list[Move]) -> Iterator[Move]:
    """One move for all of each kind between two memories."""
    alike = defaultdict[tuple[str, str, str], list[Move]](list)
    for move in moves:
        alike[move.kind, move.source, move.target].append(move)
    for same in alike.values():
        totals = {name: sum(getattr(move, name) for move in same) for name in ("bytes", "cycles", "energy")}
        yield replace(same[0], **totals)


def _summed(pieces: Sequence[tuple[Cost, int]]) -> Cost:
    """A layer's pieces, one after another, with the buffers of the largest. Only a step of its own has a start."""
    steps = sum(times * cost.steps for cost, times in pieces)
    stall = sum(times * cost.stall for cost, times in pieces)
    useful = sum(times * cost.utilisation * cost.cycles for cost, times in pieces)
    traffic: dict[object, Traffic] = {}
    for cost, times in pieces:
        for item in cost.traffic:
            key = item.operand, item.link, item.memory, item.direction
            total = traffic.get(key, replace(item, bits=0, accesses=0, energy=0, cycles=0))
            names = ("bits", "accesses", "energy", "cycles")
            traffic[key] = replace(total, **{x: getattr(total, x) + times * getattr(item, x) for x in names})
    largest, _ = max(pieces, key=lambda piece: piece[0].steps)
    return Cost(
        energy=sum(times * cost.energy for cost, times in pieces),
        cycles=steps + stall,
        steps=steps,
        stall=stall,
        onload=0,
        offload=0,
        contention=0,
        drain=0,
        utilisation=useful / (steps + stall),
        bottleneck=largest.bottleneck,
        traffic=tuple(traffic.values()),
        buffers=largest.buffers,
        finished_in=largest.finished_in,
    )
