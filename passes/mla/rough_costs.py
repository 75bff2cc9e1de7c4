"""Costs that are quick enough to compare thousands of ways to fuse a stage. The cost model prices the one that wins.

They rest on one real search for each layer, of a sample of its rows with all operands on chip.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from math import prod
from typing import NamedTuple

from ...algebra.rounding import ceil_div
from ...algebra.view import View
from ...targets.accelerator import Memory
from ...targets.dataflow import COPY_CYCLES, array_of
from .cuts import element_bytes
from .dataflow import LayerStep, MoveStep, StageBuffer, StageStep, buffer_of
from .hardware import Hardware
from .plan import Homes, StagePlan
from .pricing import Move, lone_move, move_work
from .sampling import Sample
from .stack import buffer_bytes
from .stack_shape import Member, StackShape

ROW_SCALES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096)
CHANNEL_SCALES = (1, 2, 4, 8, 16)
STRIP_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32)

Room = dict[str, int]
"""Bytes, by the name of a memory."""


class Rough(NamedTuple):
    cycles: float
    energy: float
    top_cycles: float
    """For which the top memory is busy."""
    room: Room
    """What it takes on chip, beyond whole tensors and fetched operands."""


class Transfers:
    """What it costs to move whole operands between their homes and the chip. Each is priced once."""

    def __init__(self, hardware: Hardware):
        self._hardware = hardware
        self._known: dict[object, Move] = {}

    def of_operand(self, step: StageStep, operand: str) -> Move:
        """Between the top memory and a dense buffer."""
        key = step, operand
        if key not in self._known:
            hardware, outside, itemsize = self._hardware, step.views[operand].distinct(), element_bytes(step, operand)
            own, other = ("O", "I") if operand == "O" else ("I", "O")
            move = MoveStep(step.op, {own: outside, other: View.dense(outside.shape, itemsize)}, itemsize)
            homes = {own: hardware.top, other: hardware.resident(operand) or hardware.spanning(operand)[0]}
            self._known[key] = move_work(move, homes, hardware).move
        return self._known[key]

    def of_move(self, step: MoveStep, homes: Mapping[str, Memory]) -> Move:
        views = tuple((view.shape, view.axes, homes[operand].name) for operand, view in step.views.items())
        key = views, step.itemsize, step.role
        if key not in self._known:
            self._known[key] = move_work(step, homes, self._hardware).move
        return self._known[key]


class StripeOption(NamedTuple):
    """A size of stripe for a stack, and what follows from it wherever the stack's tensors are."""

    rows: int
    columns: int
    room: Room
    stripes: float
    cycles: float
    """Of the layers, the copies and the halos."""
    energy: float
    reloads: float
    """How many times the loads grow, with the halos of strips."""


class RoughStack:
    """The rough costs of a stack, for each size of stripe."""

    def __init__(self, shape: StackShape, samples: Mapping[LayerStep, Sample], transfers: Transfers):
        self.shape, self._samples, self._transfers = shape, samples, transfers
        self._hardware = shape.hardware
        self._memory = next(iter(shape.tensors)).memory

    @cached_property
    def whole_rows(self) -> list[StripeOption]:
        return list(self._options(0))

    @cached_property
    def strips(self) -> list[StripeOption]:
        columns, cut = self.shape.columns, self.shape.members[self.shape.main].columns
        if columns is None or cut is None:
            return []
        rate = columns.members[self.shape.main].rate
        scales = sorted({ceil_div(cut.size, count * rate) for count in STRIP_COUNTS if count * rate <= cut.size})
        return [option for scale in scales for option in self._options(scale)]

    @cached_property
    def _weight_beats(self) -> Counter[StageStep]:
        """The least that each stripe takes, however thin: the array reads all of a layer's weights for it."""
        beats = Counter[StageStep]()
        port = self._hardware.spanning("W")[0].port("I2", "tl")
        for member, operand in self.shape.whole:
            if operand == "W" and port is not None:
                size = prod(member.views["W"].distinct().shape) * element_bytes(member.step, "W")
                beats[member.step] = ceil_div(8 * size, port.bandwidth_max)
        return beats

    def _scales(self) -> Sequence[int]:
        """The sizes of stripe to try.

        A stripe of channels is a multiple of those that the first layer unrolls. If that layer writes planes, it is
        exactly those: its sample was mapped with the weights packed in blocks of that many filters.
        """
        if not self.shape.by_channels:
            return ROW_SCALES
        first = next(member for member in self.shape.members if isinstance(member.step, LayerStep))
        unrolled = self._samples[self.shape.layers[0]].unrolled[first.rows.loop]
        if first.step.views["O"].line:
            return [unrolled]
        return [unrolled * scale for scale in CHANNEL_SCALES]

    def _options(self, column_scale: int) -> Iterator[StripeOption]:
        """Ever taller stripes, until one is the whole strip, or is too large for its memory."""
        shape = self.shape
        main, rate = shape.members[shape.main], shape.rows.members[shape.main].rate
        for scale in self._scales():
            room = Counter[str]()
            for tensor, size in zip(shape.tensors, buffer_bytes(shape, scale, column_scale), strict=True):
                room[tensor.memory.name] += tensor.buffers * size
            if 8 * room[self._memory.name] > self._memory.size:
                return
            yield self._option(scale, column_scale, room)
            if scale * rate >= main.rows.size:
                return

    def _option(self, row_scale: int, column_scale: int, room: Room) -> StripeOption:
        shape, issue = self.shape, self._hardware.accelerator.commands
        columns = shape.columns if column_scale else None
        main, main_rows = shape.members[shape.main], row_scale * shape.rows.members[shape.main].rate
        main_columns = column_scale * columns.members[shape.main].rate if columns else 0
        strips = ceil_div(main.columns.size, main_columns) if main.columns and main_columns else 1
        stripes = shape.frames * strips * ceil_div(main.rows.size, main_rows)
        cycles = energy = 0.0
        reloads, turns = 1.0, list[tuple[bool, float]]()
        for place, member in enumerate(shape.members):
            width, overlap = 0, 1.0
            if columns and member.columns:
                width = min(columns.members[place].extent(column_scale), member.columns.size)
                overlap = max(strips * width / member.columns.size, 1)
            if isinstance(member.step, LayerStep):
                sample, height = self._samples[member.step], row_scale * shape.rows.members[place].rate
                growth = sample.excess(member.rows, min(height, member.rows.size), max(member.rows.size / height, 1))
                growth *= sample.excess(member.columns, width, strips) if width and member.columns else 1
                own = (sample.cycles - sample.fixed_cycles) * growth + stripes * sample.fixed_cycles
                own = max(own, stripes * self._weight_beats[member.step])
                turns.append((member.step.form.program is not None, own))
                energy += sample.energy * growth
            elif member.kind == "copy":
                copy = self._transfers.of_move(member.step, {"O": self._memory, "I": self._memory})
                cycles, energy = cycles + overlap * copy.cycles, energy + overlap * copy.energy
            elif member.kind == "load":
                reloads = max(reloads, overlap)
        by_unit = [sum(own for _, own in alike) for _, alike in groupby(turns, lambda turn: turn[0])]
        # If the array and the vector unit take only one turn each in a stripe, they work on different stripes at once.
        cycles += max(by_unit) + min(by_unit) / stripes if len(by_unit) == 2 else sum(by_unit)
        sizes = zip(buffer_bytes(shape, row_scale, column_scale), shape.rows.tensors, shape.rows.kept, strict=True)
        halo_bytes = sum(size * len(kept) / pace.extent(row_scale) for size, pace, kept in sizes)
        halo_beats = stripes * 8 * halo_bytes / min(port.bandwidth_max for port in self._memory.ports)
        cycles, energy = (
            cycles + halo_beats,
            energy + halo_beats * (self._memory.read_energy + self._memory.write_energy),
        )
        commands = len(shape.members) + sum(map(bool, shape.rows.kept))
        cycles = max(cycles, stripes * commands * max(issue.dma, issue.conv))
        return StripeOption(main_rows, main_columns, room, stripes, cycles, energy, reloads)

    def _outside(self, member: Member) -> tuple[StageBuffer, str]:
        operand = "I" if member.kind == "load" else "O"
        return buffer_of(member.views[operand]), operand

    def _as_run(self, transfer: MoveStep, outside: str) -> MoveStep:
        """A load or a store with the layout that its buffer will have."""
        if not self.shape.by_channels:
            return transfer
        dense = View.dense(transfer.views["O"].shape, transfer.itemsize)
        return replace(transfer, views={"O": dense, "I": dense, outside: transfer.views[outside]})

    def costs(self, options: list[StripeOption], on_chip: Collection[StageBuffer]) -> list[Rough]:
        """Given the tensors that are whole on chip."""
        loading = storing = local = energy = latency = 0.0
        top_latency = self._hardware.accelerator.latency(self._hardware.top) + COPY_CYCLES
        for member in self.shape.members:
            if member.kind in ("load", "store") and isinstance(member.step, MoveStep):
                buffer, operand = self._outside(member)
                homes = {"O": self._memory, "I": self._memory}
                if buffer not in on_chip:
                    homes[operand] = self._hardware.top
                move = self._transfers.of_move(self._as_run(member.step, operand), homes)
                energy += move.energy
                if buffer in on_chip:
                    local += move.cycles
                elif member.kind == "load":
                    loading, latency = loading + move.cycles, latency + top_latency
                else:
                    storing += move.cycles
        costs: list[Rough] = []
        for option in options:
            working, moving = option.cycles + local, loading * option.reloads + storing
            cycles = max(working, moving, loading * option.reloads + latency * option.stripes)
            cycles += min(working, moving) / option.stripes
            costs.append(Rough(cycles, option.energy + energy * option.reloads, moving, option.room))
        return costs


def least_unfused_cycles(plan: StagePlan, homes: Homes) -> float:
    """What no plan without fusion beats, if at most these tensors are on chip."""
    hardware, cycles = plan.hardware, 0.0
    for step in plan.steps:
        own = {operand: homes.get(buffer_of(view), hardware.top) for operand, view in step.views.items()}
        if isinstance(step, MoveStep):
            cycles += lone_move(move_work(step, own, hardware), hardware).cycles
            continue
        layer, bits = step.form.hardware_layer, 0
        for operand in (x for x in (*layer.operands, *layer.extras) if own[x.name] is hardware.top):
            # A window may pass over elements, so only those under its first tap or its first output count.
            seen = [len(x.touched(range(layer.sizes[x.output]), range(layer.sizes[x.tap]), 1)) for x in operand.windows]
            for place, window in enumerate(operand.windows):
                if window.dilation > 1 or window.stride > layer.sizes[window.tap]:
                    seen[place] = 1
            bits += prod(layer.sizes[loop] for loop in operand.loops) * prod(seen) * operand.bits
        cycles += max(
            bits / sum(port.bandwidth_max for port in hardware.top.ports), _least_array_cycles(step, hardware)
        )
    return cycles


def _least_array_cycles(step: LayerStep, hardware: Hardware) -> float:
    """An array of columns fetches each element of a window anew for each output, and shares it only among filters."""
    if step.form.program is not None:
        return 0
    accelerator, macs = hardware.accelerator, step.form.layer.macs
    port = hardware.spanning("I")[0].port("I1", "tl")
    if port is None or array_of(accelerator) is None or step.op.mapping is not None:
        return macs / accelerator.units
    return max(macs / accelerator.units, 8 * macs / step.form.sizes["K"] / port.bandwidth_max)
