"""The time of a program that can run: the array's, the transfers that it waits for, the busiest port, and the host.

Between the first fetches and the last write-back, the layer advances as fast as the slowest of the array, the ports and
the DMA queues allows. Which transfers are under way changes as it does: a double-buffered input is no longer fetched
during its last tile, and no output is written during its first.
"""

from __future__ import annotations

from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ....targets.dataflow import STEP_CYCLES
from .array_time import ArrayTime, ArrayTiming, Choices, FreeTiming
from .beats import Placement
from .column_time import ColumnTiming
from .lattice import Array, Lattice
from .links import Link, PortKey, look_up
from .model import OUTPUT, Latency, Least, LocatedBatch
from .program import ProgramModel
from .queues import LayerQueues
from .transfers import tile_runs


class _Stream(NamedTuple):
    """The transfers of one queue: as tables over the lattice, or as their entries for a batch."""

    row: int
    goes_up: bool
    commands: Array
    cycles: Array
    """Of all its commands, one after another."""
    beats: Array
    """The part of `cycles` in which data moves."""
    edge_commands: Array
    """Those that nothing can overlap: the fetches for the first tile, or the write-back of the last."""
    edge_cycles: Array
    edge_beats: Array
    """The part of `edge_cycles` in which data moves."""
    latency: Array
    """What one of those commands waits for its data."""
    ports: dict[PortKey, Array]
    """What the other commands take of each port."""

    def at(self, entries: Array) -> _Stream:
        row, goes_up, *tables, ports = self
        looked_up = {port: look_up(table, entries) for port, table in ports.items()}
        return _Stream(row, goes_up, *(look_up(table, entries) for table in tables), ports=looked_up)


def _streams(number: int, link: Link) -> list[_Stream]:
    """The queues of a row's link."""
    streams: list[_Stream] = []
    for goes_up in (False, True):
        commands = cycles = beats = edge_commands = edge_cycles = edge_beats = latency = np.zeros(1)
        ports = defaultdict[PortKey, Any](int)
        for move, moving in zip(link.moves, link.move_cycles, strict=True):
            first = move[0]
            if not first.by_dma or (first.direction == "fl") != goes_up:
                continue
            setup = reduce(np.maximum, (np.where(flow.count > 0, flow.setup, 0) for flow in move))
            # Sums that come back down are never the first thing to move.
            returns_sums = move is not link.moves[0] and first.operand == link.moves[0][0].operand
            at_edge = np.zeros(1) if returns_sums else np.minimum(first.count, 1)
            commands, cycles = commands + first.count, cycles + first.count * (moving + setup)
            beats = beats + first.count * moving
            edge_commands, edge_cycles = edge_commands + at_edge, edge_cycles + at_edge * (moving + setup)
            edge_beats, latency = edge_beats + at_edge * moving, np.maximum(latency, at_edge * setup)
            for flow in move:
                ports[flow.key] = ports[flow.key] + flow.cycles * (flow.count - at_edge)
        if ports:
            edge = edge_commands, edge_cycles, edge_beats, latency
            streams.append(_Stream(number, goes_up, commands, cycles, beats, *edge, ports))
    return streams


class ExecutableTiming:
    def __init__(
        self, model: ProgramModel, links: list[Link], lattice: Lattice, unit: ArrayTiming | None = None
    ) -> None:
        """`unit` times the steps, if they are not the array's."""
        self.model = model
        self.links = links
        if unit is None:
            unit = ColumnTiming(model, links, lattice) if model.array else FreeTiming(model, links)
        self._array: ArrayTiming = unit
        self._streams = [stream for number, link in enumerate(links) for stream in _streams(number, link)]
        below_tiles = {model.rows[x.row].operand for x in self._streams if not model.rows[x.row].is_top}
        self._boxes = {index: model.geometry.box(model.layer.operands[index], lattice) for index in below_tiles}
        self._issue = model.accelerator.commands

    def latency(self, batch: LocatedBatch) -> Latency:
        model, zero = self.model, np.zeros(batch.entries.shape[1])
        choices = self._choices(batch)
        array = self._array.time(choices)
        streams = [self._with_gaps(stream.at(batch.entries[stream.row]), batch.entries) for stream in self._streams]

        first = self._first_fetches(streams) + zero
        last = sum((stream.edge_cycles for stream in streams if stream.goes_up), start=zero)
        loading, unloading = self._waits(streams, choices)
        running = self._running(streams, choices, array, loading + unloading)
        running = running + self._overtaken(streams, choices, array)
        unhindered = np.ceil(first + running + last)
        # The host never waits, so it is late only if it is slower over the whole layer.
        issuing = choices.commands * model.issue_cycles + self._issue.dma * sum(stream.commands for stream in streams)
        total = np.maximum(unhindered, np.ceil(issuing + array.cycles / choices.commands + last - self._issue.dma))

        stall, onload, offload = array.cycles - model.steps, first + loading, unloading + last
        contention = unhindered - array.cycles - onload - offload
        issue = total - unhindered + self._issue.start + STEP_CYCLES
        return Latency(stall, onload, offload, contention, choices.doubled, issue, array.ports, issuing)

    def missed_waits(self, batch: LocatedBatch, cycles: float) -> float:
        """`latency` spreads the work evenly. It comes in lumps, which two buffers cannot always smooth."""
        if isinstance(self._array, FreeTiming) or not self._streams:
            return 0
        choices = self._choices(batch)
        gaps = {x.row: float(self._gapped_beats(x.row, batch.entries)[0]) for x in self._streams if self._has_gaps(x)}
        queues = LayerQueues(self.model, self.links, choices, self._array.time(choices), gaps)
        return max(round(queues.cycles()) + self.model.drain + self._issue.start + STEP_CYCLES - cycles, 0)

    def least_cycles(self, least: Least) -> float:
        """The better of two bounds: the steps with the smallest first and last tiles, and the busiest port."""
        model, stepping, busy = self.model, defaultdict[PortKey, float](float), defaultdict[PortKey, float](float)
        for number, (row, link) in enumerate(zip(model.rows, self.links, strict=True)):
            for port, table in link.port_cycles.items():
                cycles = least(number, table)
                busy[port] += cycles
                if row.level == 0:
                    stepping[port] += cycles
        waiting = sum(least(stream.row, stream.edge_beats) for stream in self._streams)
        working = max(model.steps * model.passes, *stepping.values()) + model.setup
        return max(working + waiting, *busy.values()) + model.drain + self._issue.start + STEP_CYCLES

    def overhead(self, row: int) -> Array | float:
        """The commands' own time, if this link's boundary is the innermost."""
        model = self.model
        if not model.is_dma(model.rows[row]) or model.is_dma(model.rows[row - 1]):
            return 0
        count = self.links[row].count
        return np.maximum(count * model.setup, count * (model.issue_cycles + self._issue.dma) - model.steps)

    def _choices(self, batch: LocatedBatch) -> Choices:
        counts = [look_up(link.count, entries) for link, entries in zip(self.links, batch.entries, strict=True)]
        dma_counts = (count for count, row in zip(counts, self.model.rows, strict=True) if self.model.is_dma(row))
        commands = reduce(np.maximum, dma_counts, np.ones(batch.entries.shape[1]))
        return Choices(batch, counts, self._double_buffering(batch, counts), commands)

    def _has_gaps(self, stream: _Stream) -> bool:
        """Whether a stream moves an operand between two tiles, the lower of which may have gaps inside the upper."""
        row = self.model.rows[stream.row]
        return not row.is_top and stream.goes_up == (row.operand == OUTPUT)

    def _gapped_beats(self, number: int, entries: Array) -> Array:
        """What one transfer of such a stream takes of the upper memory's port."""
        layer, row, link = self.model.layer, self.model.rows[number], self.links[number]
        operand, flow, own = layer.operands[row.operand], link.moves[0][0], entries[number]
        lower, upper = (self._boxes[row.operand].at(entries[x]) for x in (number, number + 1))
        around = Placement.dense(layer, operand, upper.lengths, upper.steps)
        bits = np.where(look_up(link.partial, own), self.model.sum_bits, operand.bits)
        runs = tile_runs(layer, operand, lower, row.memory, around)
        return runs.dma_beats(bits, row.memory, flow.direction, flow.port)

    def _with_gaps(self, stream: _Stream, entries: Array) -> _Stream:
        """A stream with the beats that it loses to gaps."""
        if not self._has_gaps(stream):
            return stream
        link, own, beats = self.links[stream.row], entries[stream.row], self._gapped_beats(stream.row, entries)
        flow = link.moves[0][0]
        longer = np.maximum(beats - look_up(link.move_cycles[0], own), 0)
        busier = np.maximum(beats - look_up(flow.cycles, own), 0)
        count = look_up(link.count, own)
        ports = stream.ports | {flow.key: stream.ports[flow.key] + (count - 1) * busier}
        every = {"cycles": stream.cycles + count * longer, "beats": stream.beats + count * longer}
        edge = {"edge_cycles": stream.edge_cycles + longer, "edge_beats": stream.edge_beats + longer}
        return stream._replace(**every, **edge, ports=ports)

    def _first_fetches(self, streams: list[_Stream]) -> Array:
        """When the array starts. The queues into one level of memory wait out their latencies side by side."""
        fetches = [stream for stream in streams if not stream.goes_up]
        latencies = defaultdict[str, Any](int)
        for stream in fetches:
            source = self.model.rows[stream.row].memory.name
            latencies[source] = np.maximum(latencies[source], stream.latency)
        in_turn = sum(latencies.values()) + sum(stream.edge_beats for stream in fetches)
        fetched = reduce(np.maximum, (stream.edge_cycles for stream in fetches), in_turn)
        issued = self._issue.dma * sum(stream.edge_commands for stream in fetches) + self.model.issue_cycles
        return np.maximum(self._issue.dma + fetched, issued)

    def _waits(self, streams: list[_Stream], choices: Choices) -> tuple[Array, Array]:
        """The cycles for which the array waits between its first step and its last: for inputs, and for outputs."""
        loading = unloading = np.zeros(len(choices.commands))
        for stream in streams:
            number, row = stream.row, self.model.rows[stream.row]
            every = stream.cycles - stream.edge_cycles
            # Fetching ahead starts afresh whenever the tile above is replaced in place.
            restarts = 0 if row.is_top else np.where(choices.doubled[number], 0, choices.counts[number + 1] - 1)
            waited = np.where(choices.doubled[number - 1], np.minimum(every, restarts * stream.edge_cycles), every)
            if row.operand == OUTPUT:
                unloading = unloading + waited
            else:
                loading = loading + waited
        return loading, unloading

    def _running(self, streams: list[_Stream], choices: Choices, array: ArrayTime, waits: Array) -> Array:
        """The cycles from the array's first step to its last. Rates are cycles for a progress of 1, the whole layer."""
        if not streams:
            return array.cycles
        working = array.cycles + waits + self._displaced(streams, choices, array)
        idle_shares = [1 / choices.counts[stream.row] for stream in streams]
        changes = [share if x.goes_up else 1 - share for x, share in zip(streams, idle_shares, strict=True)]
        points = np.sort([np.zeros_like(waits), *changes, np.ones_like(waits)], axis=0)
        middles = (points[1:] + points[:-1]) / 2
        ports, pairs, rates = defaultdict[PortKey, Any](int, array.ports), defaultdict[int, Any](int), [working]
        for stream, share, change in zip(streams, idle_shares, changes, strict=True):
            is_active = middles > change if stream.goes_up else middles < change
            # With one buffer, the waits are spread over all of the array's time, and so must the transfers be.
            weight = np.where(choices.doubled[stream.row - 1], is_active / np.maximum(1 - share, 0.5), 1)
            for port, cycles in stream.ports.items():
                ports[port] = ports[port] + weight * cycles
            rates.append(weight * (stream.cycles - stream.edge_cycles))
            pairs[stream.row] = pairs[stream.row] + rates[-1]
        # Each of two buffers is filled, used and emptied in turn.
        rates += [(array.cycles + queues) / 2 for queues in pairs.values()]
        return (reduce(np.maximum, [*rates, *ports.values()]) * np.diff(points, axis=0)).sum(axis=0)

    def _displaced(self, streams: list[_Stream], choices: Choices, array: ArrayTime) -> Array:
        """The cycles that the array loses to transfers beside it, which come first at the ports that they share."""
        lost = np.zeros_like(array.cycles)
        for stream in streams:
            moving, slowest = np.maximum(stream.beats - stream.edge_beats, 1), 1
            for port in stream.ports.keys() & array.ports.keys():
                spare, needed = 1 - stream.ports[port] / moving, np.maximum(array.ports[port], 1) / array.cycles
                slowest = np.minimum(slowest, np.maximum(spare, 0) / needed)
            lost = lost + np.where(
                choices.doubled[stream.row - 1], (stream.beats - stream.edge_beats) * (1 - slowest), 0
            )
        return lost

    def _overtaken(self, streams: list[_Stream], choices: Choices, array: ArrayTime) -> Array:
        """What a port that is nearly full adds once, when fetches and write-backs of about the same size share it.

        The smaller transfer of the next tile overtakes the larger of this one, which then stays a tile behind. So at
        the end there is a tile during whose work the port has only the larger to do.
        """
        late = np.zeros_like(array.cycles)
        for write in (stream for stream in streams if stream.goes_up):
            tiles = choices.counts[write.row]
            work, steady = array.cycles / tiles, np.maximum(tiles - 1, 1)
            for fetch in (stream for stream in streams if self.model.rows[stream.row].operand != OUTPUT):
                alternate = (choices.counts[fetch.row] == tiles) & (tiles > 2)
                alternate &= choices.doubled[write.row - 1] & choices.doubled[fetch.row - 1]
                for port in write.ports.keys() & fetch.ports.keys():
                    is_full = sum(x.ports.get(port, 0) for x in streams) / steady + fetch.latency > work
                    idle = work - np.maximum(write.ports[port], fetch.ports[port]) / steady
                    late = np.maximum(late, np.where(alternate & is_full, idle, 0))
        return late

    def _double_buffering(self, batch: LocatedBatch, counts: list[Array]) -> Array:
        """A tile that changes gets a second buffer if there is still room for it. The inputs choose first."""
        loads, doubled = dict(batch.loads), np.zeros(batch.entries.shape, bool)
        for number, row in sorted(enumerate(self.model.rows), key=lambda item: item[1].operand == OUTPUT):
            if row.is_top:
                continue
            doubled[number] = counts[number + 1] > 1
            if not row.memory.force_double_buffering:  # otherwise its claim has the second buffer already
                load = loads[row.memory.name]
                with_second = load + look_up(self.links[number + 1].tile_bits, batch.entries[number + 1])
                doubled[number] &= with_second <= self.model.room(row.memory)
                loads[row.memory.name] = np.where(doubled[number], with_second, load)
        return doubled
