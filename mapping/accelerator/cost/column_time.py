"""The time of an array of columns if DMA were free: its steps, its fetches, and the drain of its sums."""

from collections import defaultdict
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from ....algebra.layer import Operand
from ....targets.accelerator import Dataflow, Direction
from ....targets.dataflow import ADD_IN_PLACE_CYCLES, MOST_TILES, STEPS_AHEAD, TURN_CYCLES, hides_preload
from ..dataflow import stationary_operand
from .array_time import ArrayTime, Choices
from .beats import Count, Placement, step_beats
from .drain import Access, Work, drain
from .lattice import Array, Lattice
from .links import Link, PortKey, look_up
from .model import OUTPUT
from .program import ProgramModel


class _Edge:
    """An operand in the memory from which the array takes it, or to which it drains."""

    def __init__(self, model: ProgramModel, index: int, operand: Operand, lattice: Lattice) -> None:
        """`index` is the operand's place in the layer, or the output's for an extra operand."""
        level = model.spanning_levels[index]
        self.operand, self.lowest_row = operand, model.first_rows[index]
        self.row = self.lowest_row + level
        self.memory = model.chain(operand)[level]
        self._tile_row = (
            None if model.rows[self.row].is_top or self.memory is model.chain(operand)[-1] else self.row + 1
        )
        if self._tile_row is None:
            placement = Placement.home(model.layer, operand, model.unrolled)
        else:
            placement = model.geometry.buffer(operand, lattice)
        self._model, self._placement = model, placement
        self._beats: dict[tuple[Direction, int], Array] = {}

    def access(self, direction: Direction, bits: int, entries: Array) -> Access:
        """One step's elements. A port that the memory lacks is one that no legal mapping uses."""
        port = self._model.port(self.operand, self.memory, direction) or self.memory.ports[0]
        if (direction, bits) not in self._beats:
            beats = step_beats(self.operand, self._placement, self._model.unrolled, bits, port)
            self._beats[direction, bits] = np.atleast_1d(beats)
        table = self._beats[direction, bits]
        beats = table[0] if len(table) == 1 else look_up(table, entries[self._tile_row])
        return Access((self.memory.name, port.name), beats)


class ColumnTiming:
    def __init__(self, model: ProgramModel, links: list[Link], lattice: Lattice) -> None:
        self.model, self.links, self.lattice = model, links, lattice
        self.dataflow = model.accelerator.dataflow or Dataflow()
        layer = model.layer
        self.output, *self.inputs = (_Edge(model, n, operand, lattice) for n, operand in enumerate(layer.operands))
        self.extras = [_Edge(model, OUTPUT, extra, lattice) for extra in layer.extras]
        self.adds_in_place = self.output.row == 0
        self.vectors = prod(model.trips[loop] for loop in layer.output.loops)
        """The steps' worth of outputs that the layer has."""
        tiles = {loop: np.ceil(trips / lattice.extents[loop]) for loop, trips in model.trips.items()}
        ones = np.ones(lattice.size)
        self._visits = prod((tiles[loop] for loop in layer.irrelevant(layer.output)), start=ones)
        per_axis = (tiles[x] if layer.kind(x) == "pixels" else model.trips[x] for x in layer.output.loops)
        self._channel_vectors: Array = ones * prod(per_axis)
        slots = prod((np.minimum(lattice.extents[x], model.trips[x]) for x in layer.output.loops), start=ones)
        fitting = MOST_TILES * ones if self.adds_in_place else model.rows[0].memory.size // model.sum_bits // slots
        self._ring = np.clip(fitting, 1, MOST_TILES)

    def time(self, choices: Choices) -> ArrayTime:
        model, commands = self.model, choices.commands
        fetching, first_fetch = defaultdict[PortKey, Any](int), defaultdict[PortKey, Any](int)
        loads: list[Array] = []
        for edge in self.inputs:
            port, beats = edge.access("tl", edge.operand.bits, choices.batch.entries)
            loads.append(np.maximum(choices.counts[edge.lowest_row], commands))
            first_fetch[port] += beats
            fetching[port] += beats * (loads[-1] * model.passes - commands)
        stepping = self._stream_cycles(choices, loads) * model.passes
        stepping = reduce(np.maximum, self._register_cycles(choices), stepping)
        compute = reduce(np.maximum, fetching.values(), stepping)

        draining, tiles = self._drain(choices), model.steps if self.adds_in_place else choices.counts[1]
        # The last tile of a command drains after its steps, and any other beside those of the next tile.
        overlapping = 1 - np.minimum(commands / tiles, 1)
        # With one tile, the feeds run ahead during its drain, which saves time if the steps would wait for them.
        step_beats, pauses = reduce(np.maximum, first_fetch.values()), draining.cycles + tiles * TURN_CYCLES
        ahead = np.minimum(np.minimum(compute - stepping, tiles * STEPS_AHEAD * step_beats), pauses)
        fetched_ahead = overlapping * np.minimum(ahead, pauses - reduce(np.maximum, draining.ports.values()))
        if self._drain_takes_steps():
            stepping = stepping + overlapping * self.vectors * look_up(self._visits, choices.batch.entries[1])
        bounds = [fetching[port] + overlapping * beats for port, beats in draining.ports.items()]
        bounds += [stepping, overlapping * draining.cycles + (1 - overlapping) * compute]
        # Each tile of the ring is filled and drained in turn.
        in_turn = compute + pauses
        bounds.append(
            overlapping * in_turn / look_up(self._ring, choices.batch.entries[1]) + (1 - overlapping) * compute
        )
        beside = reduce(np.maximum, bounds, compute) + (1 - overlapping) * draining.cycles
        overlaps = self.adds_in_place | choices.doubled[0] | (tiles == 1)
        setup = commands * (model.setup + step_beats)

        busy = defaultdict[PortKey, Any](int, draining.ports)
        for port, beats in first_fetch.items():
            busy[port] = busy[port] + fetching[port] + commands * beats
        last_share = np.where(overlaps, 1 - overlapping, 1)
        last_drains = Work(last_share * draining.cycles, {port: last_share * x for port, x in draining.ports.items()})
        cycles = setup + np.where(overlaps, beside, in_turn - fetched_ahead)
        return ArrayTime(cycles, busy, commands * model.setup, last_drains)

    def _drain(self, choices: Choices) -> Work:
        """All the work of emptying the accumulators."""
        model, entries, output = self.model, choices.batch.entries, self.output
        if self.adds_in_place:
            visits, finishes = model.steps / self.vectors, np.zeros(entries.shape[1], bool)
        else:
            visits, finishes = look_up(self._visits, entries[1]), ~look_up(self.links[1].partial, entries[1])
        write_sums = output.access("fl", model.sum_bits, entries)
        extras = [(edge.operand, edge.access("tl", edge.operand.bits, entries)) for edge in self.extras]
        finishing = drain(
            model.layer,
            extras,
            vectors=np.where(finishes, self.vectors, 0),
            channel_vectors=np.where(finishes, look_up(self._channel_vectors, entries[1]), 0),
            write=output.access("fl", output.operand.bits, entries),
        )
        first_visits, revisits = np.where(finishes, 0, self.vectors), self.vectors * (visits - 1)
        read_sums = output.access("tl", model.sum_bits, entries)
        cycles = first_visits * write_sums.beats + revisits * np.maximum(read_sums.beats, write_sums.beats)
        ports = defaultdict[PortKey, Any](int, finishing.ports)
        ports[write_sums.port] = ports[write_sums.port] + (first_visits + revisits) * write_sums.beats
        ports[read_sums.port] = ports[read_sums.port] + revisits * read_sums.beats
        return Work(finishing.cycles + cycles, ports)

    def _drain_takes_steps(self) -> bool:
        """Whether the drain reads the accumulators through the port that the steps read them through."""
        accumulators = self.model.rows[0].memory
        return not self.adds_in_place and accumulators.port("O", "tl") is accumulators.port("O", "th")

    def _register_cycles(self, choices: Choices) -> list[Array]:
        """What the steps take of each port of the registers and accumulators. Only a narrow one holds them back."""
        busy = defaultdict[PortKey, Any](int)
        for edge in (self.output, *self.inputs):
            if edge.row > edge.lowest_row:
                for port, table in self.links[edge.lowest_row].port_cycles.items():
                    busy[port] += look_up(table, choices.batch.entries[edge.lowest_row])
        return list(busy.values())

    def _stream_cycles(self, choices: Choices, loads: list[Array]) -> Array:
        """The steps, with the cycles that instructions, preloads and waits for sums in memory add to them."""
        model, dataflow, steps = self.model, self.dataflow, self.model.steps
        cycles: Count = np.full(len(choices.commands), float(steps))
        if self.adds_in_place and dataflow.instruction_pixels is None:
            apart = steps / reduce(np.minimum, loads)
            cycles = self.vectors + (steps - self.vectors) * np.maximum(1, ADD_IN_PLACE_CYCLES / apart)
        staying = stationary_operand(model.accelerator, model.layer)
        if staying not in model.layer.inputs:
            return cycles
        place = model.layer.inputs.index(staying)
        first_instruction = steps / loads[place]
        if dataflow.instruction_pixels is not None:
            width, row = self._row(choices, self.inputs[place])
            cycles = steps / width * (width // row * self._row_cycles(row) + self._row_cycles(width % row))
            first_instruction = self._row_cycles(np.minimum(row, dataflow.instruction_pixels))
        hidden = first_instruction if hides_preload(model.accelerator, staying.role) else 0
        return cycles + loads[place] * np.maximum(dataflow.preload_cycles - hidden, 0)

    def _row(self, choices: Choices, weights: _Edge) -> tuple[int, Array]:
        """The pixels in a row of the layer, and those of them that stream past one load of weights."""
        model, entries = self.model, choices.batch.entries
        loop = next((x for x in ("OX", "D") if x in model.trips), None)
        if loop is None:
            return 1, np.ones_like(choices.commands)
        rows = [weights.lowest_row, *(number for number, row in enumerate(model.rows) if model.is_dma(row))]
        narrowest = look_up(self.lattice.extents[loop], entries[rows]).min(axis=0)
        return model.trips[loop], np.minimum(narrowest, model.trips[loop])

    def _row_cycles(self, pixels: Array) -> Array:
        """The cycles of the instructions that stream some pixels of one row."""
        most, least = self.dataflow.instruction_pixels or 1, self.dataflow.instruction_cycles
        whole, rest = np.divmod(pixels, most)
        return whole * max(most, least) + np.where(rest > 0, np.maximum(rest, least), 0)
