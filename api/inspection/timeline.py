"""When each unit of an MLA works in one run, by the simulator's clock, and how full its memories are meanwhile."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...dialects.common.module import target_of
from ...dialects.mla.commands import ARRAY, VECTOR
from ...errors import InputError
from ...runtime.feeds import Feeds
from ...runtime.interpreter import package_module
from ...runtime.mla import counting, watching
from ...runtime.model import Model
from .estimates import LayerEstimate, stage_estimates

Span = tuple[float, float]
"""The cycles at which something starts and ends."""


@dataclass(frozen=True)
class TimedStep:
    """A row of the estimates, and its place in the run. An MLA's steps are simulated, and the rest estimated."""

    row: LayerEstimate
    start: float
    end: float

    @property
    def name(self) -> str:
        if self.row.is_step and self.row.nodes:
            return ", ".join(self.row.nodes)
        return f"{self.row.kind} ({self.row.backend}, stage {self.row.stage})"


@dataclass
class RecordedRun:
    """One run of a model, in which stages and steps follow one another."""

    clock_mhz: float | None
    capacities: dict[str, int]
    """The bytes of each memory on chip that DMA serves."""
    steps: list[TimedStep] = field(default_factory=list[TimedStep])
    units: dict[str, list[Span]] = field(default_factory=dict[str, list[Span]])
    """When the array, the vector unit and each DMA channel are at work."""

    @property
    def cycles(self) -> float:
        return self.steps[-1].end


def record_timeline(model: Model, feeds: Feeds) -> RecordedRun:
    """Run a model once, and watch its MLA."""
    module = package_module(model.package)
    rows, accelerator = stage_estimates(module), target_of(module).accelerator
    step_count = sum(row.is_step for row in rows)
    if accelerator is None or not step_count:
        raise InputError("nothing in this package runs on an MLA, so it has no timeline; --profile times its kernels")
    library = model.native_code().library
    with counting(library, step_count) as counts, watching(library) as busy:
        model.run(feeds)

    used = {memory for row in rows for memory, _ in row.occupancy}
    timeline = RecordedRun(accelerator.clock_mhz, {x.name: x.size // 8 for x in accelerator.memories if x.name in used})
    simulated, now = iter(counts["cycles"].tolist()), 0.0
    for row in rows:
        cycles = next(simulated) if row.is_step else row.cycles
        timeline.steps.append(TimedStep(row, now, now + cycles))
        now += cycles
    starts = [step.start for step in timeline.steps if step.row.is_step]
    by_queue = defaultdict[int, list[Span]](list)
    for step, queue, start, end in busy:
        by_queue[queue].append((starts[step] + start, starts[step] + end))
    computing = {ARRAY: "array", VECTOR: "vector unit"} if accelerator.vector_unit else {ARRAY: "array"}
    timeline.units = {name: by_queue.pop(queue, []) for queue, name in computing.items()}
    timeline.units |= {f"DMA {queue}": by_queue[queue] for queue in sorted(by_queue)}
    return timeline


def busy_shares(spans: Sequence[Span], cycles: float, count: int) -> list[float]:
    """The share of each of `count` equal parts of a run that some spans cover."""
    width, shares = cycles / count, [0.0] * count
    for start, end in spans:
        for part in range(int(start / width), min(int(end / width) + 1, count)):
            shares[part] += max(0, min(end, (part + 1) * width) - max(start, part * width)) / width
    return shares


def trace_file(timeline: RecordedRun) -> bytes:
    """The timeline in the Trace Event format, which Perfetto opens. Without a clock, a microsecond is a cycle."""
    microseconds = 1 / (timeline.clock_mhz or 1)
    tracks = {name: number for number, name in enumerate(["steps", *timeline.units], 1)}
    events: list[dict[str, Any]] = []
    for name, number in tracks.items():
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": name}})

    def add_slice(track: str, name: str, span: Span, **facts: object) -> None:
        # The format keeps nanoseconds, and Perfetto drops a slice that overlaps the one before it.
        start, end = (round(cycle * microseconds, 3) for cycle in span)
        place = {"pid": 1, "tid": tracks[track], "ts": start, "dur": round(end - start, 3)}
        events.append({"ph": "X", "name": name, **place, "args": facts})

    for step in timeline.steps:
        row = step.row
        facts = {"estimated_cycles": row.cycles, "utilisation": row.utilisation, "bound_by": row.bound_by}
        add_slice("steps", step.name, (step.start, step.end), cycles=step.end - step.start, **facts)
        for memory in timeline.capacities:
            filled = {"bytes": dict(row.occupancy).get(memory, 0)}
            events.append({"ph": "C", "name": memory, "pid": 1, "ts": step.start * microseconds, "args": filled})
    for unit, spans in timeline.units.items():
        for span in spans:
            add_slice(unit, unit, span)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode()
