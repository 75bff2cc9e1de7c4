"""Comparing accelerators on one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import astuple, fields, replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from ..algebra.pareto import Score, pareto_front
from ..errors import InputError
from ..mapping.accelerator.files import read_mapping_file
from ..mapping.accelerator.search import Options
from ..targets.figures import PICOJOULES_PER_MICROJOULE, Figures
from ..targets.target import Target
from .mapper import PathLike, Progress, accelerator_target, read_job
from .model_mapping import ModelMapping
from .pareto_plot import Mark, plot_marks
from .spreadsheet import write_rows

if TYPE_CHECKING:
    from onnx import ModelProto


def sweep(
    model: PathLike | ModelProto,
    targets: Sequence[PathLike | Target],
    mappings: Sequence[PathLike] = (),
    options: Options | None = None,
    *,
    executor: Executor | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
    isolated: bool = False,
    progress: Callable[[str, float | None], None] = lambda activity, fraction: None,
) -> list[ModelMapping]:
    """Map a model onto each target. `mappings` is empty, or one file for all the targets, or one for each.

    With an `executor`, each target is one task. Every file is read here, so the workers need only afe.
    """
    if len(mappings) not in (0, 1, len(targets)):
        raise InputError(f"{len(mappings)} mapping files do not suit {len(targets)} targets; give one, or one for each")
    loaded, options = _named_apart([accelerator_target(target) for target in targets]), options or Options()
    files = [read_mapping_file(path) for path in mappings] or [None]
    progress("read the model", None)
    job = read_job(model, loaded, options, shapes, dims, batch_size, isolated)
    tasks = list(zip(loaded, cycle(files)))
    if executor is not None:
        futures = [executor.submit(job.run, target, file, options) for target, file in tasks]
        return [future.result() for future in futures]

    def progress_of(number: int) -> Progress:
        """Reports the search of one target as a share of the whole sweep."""
        searched: set[str] = set()

        def report(name: str) -> None:
            progress("search", (number + min(1, len(searched) / len(job.layers))) / len(tasks))
            searched.add(name)

        return report

    return [job.run(target, file, options, progress_of(number)) for number, (target, file) in enumerate(tasks)]


def best_results(results: Sequence[ModelMapping]) -> list[ModelMapping]:
    """The Pareto front in latency, energy and the work left off the MLA, fastest first."""
    scores: dict[int, Score] = {}
    for number, result in enumerate(results):
        if result.latency_cycles and result.energy_pj is not None:
            scores[number] = result.latency_cycles, result.energy_pj, result.macs_off_mla
    return [results[number] for number in pareto_front(scores)]


def write_csv(results: Sequence[ModelMapping], path: PathLike) -> None:
    """A row for each target. The figures of one that cannot run every layer are empty."""
    headings = ["target", "latency_cycles", "energy_pj", "utilisation", "layers", "unmapped_layers", "off_mla"]
    rows: list[list[object]] = [[*headings, *(field.name for field in fields(Figures))]]
    for x in results:
        counts = len(x.layers), len(x.unmapped), len(x.off_mla)
        rows.append([x.target, x.latency_cycles, x.energy_pj, x.utilisation, *counts, *astuple(x.figures)])
    write_rows(rows, Path(path))


def write_plot(results: Sequence[ModelMapping], path: PathLike) -> None:
    """Energy against latency, with a line along the Pareto front. A target that cannot run a layer is left out."""
    front, marks = best_results(results), list[Mark]()
    for result in results:
        if result.latency_cycles and result.energy_pj is not None:
            microjoules = result.energy_pj / PICOJOULES_PER_MICROJOULE
            marks.append(Mark(result.target, result.latency_cycles, microjoules, result in front))
    plot_marks(marks, Path(path))


def _named_apart(targets: list[Target]) -> list[Target]:
    """The targets, with a number and a file added to each name that several have, as copies of one file do."""
    counts, named = Counter(target.name for target in targets), list[Target]()
    for number, target in enumerate(targets, 1):
        if counts[target.name] > 1 and target.accelerator is not None:
            named.append(replace(target, name=f"{target.name} ({number}: {target.accelerator.source})"))
        else:
            named.append(target)
    return named
