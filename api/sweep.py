"""Comparing accelerators on one model."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..mapping.accelerator.files import read_mapping_file
from ..mapping.accelerator.search import Options
from ..runtime.folders import replacing_file
from ..targets.target import Target
from .mapper import ModelMapping, PathLike, accelerator_target, map_layers

if TYPE_CHECKING:
    from onnx import ModelProto

PLOT_FORMATS = (".png", ".svg", ".pdf")
_LEGEND_ROWS = 20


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
    progress: Callable[[str, float | None], None] = lambda activity, fraction: None,
) -> list[ModelMapping]:
    """Map a model onto each target. `mappings` is empty, or one file for all the targets, or one for each.

    With an `executor`, each target is one task. Every file is read here, so the workers need only afe.
    """
    from .layers import model_layers

    if len(mappings) not in (0, 1, len(targets)):
        raise InputError(f"{len(mappings)} mapping files do not suit {len(targets)} targets; give one, or one for each")
    loaded, options = _named_apart([accelerator_target(target) for target in targets]), options or Options()
    files = [read_mapping_file(path) for path in mappings] or [None]
    progress("read the model", None)
    layers, notices = model_layers(model, shapes, dims, batch_size)
    tasks = [(layers, target, files[number % len(files)], options) for number, target in enumerate(loaded)]
    if executor is None:
        fractions = (done / (len(layers) * len(tasks)) for done in range(len(layers) * len(tasks)))
        results = [map_layers(*task, lambda name: progress("search", next(fractions))) for task in tasks]
    else:
        results = [future.result() for future in [executor.submit(map_layers, *task) for task in tasks]]
    return [replace(result, warnings=(*notices, *result.warnings)) for result in results]


def pareto_front(results: Sequence[ModelMapping]) -> list[ModelMapping]:
    """The results that no other beats in both latency and energy, fastest first."""
    points = sorted(_points(results), key=lambda point: point[:2])
    return [
        result
        for cycles, energy, result in points
        if not any(other[:2] != (cycles, energy) and other[0] <= cycles and other[1] <= energy for other in points)
    ]


def write_csv(results: Sequence[ModelMapping], path: PathLike) -> None:
    """A row for each target. The figures of one that cannot run every layer are empty."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["target", "latency_cycles", "energy_pj", "utilisation", "layers", "unmapped_layers"])
    for x in results:
        # A spreadsheet would run a name that starts like a formula.
        name = f"'{x.target}" if x.target.startswith(("=", "+", "-", "@", "\t", "\r")) else x.target
        writer.writerow([name, x.latency_cycles, x.energy_pj, x.utilisation, len(x.layers), len(x.unmapped)])
    with replacing_file(Path(path)) as file:
        file.write(text.getvalue().encode())


def check_plot(path: PathLike) -> None:
    """Refuse before a long search what would be refused after it."""
    if Path(path).suffix.lower() not in PLOT_FORMATS:
        raise InputError(f"cannot plot to {path}: the name must end in {', '.join(PLOT_FORMATS)}")
    if find_spec("matplotlib") is None:
        raise InputError("a plot needs matplotlib: pip install 'afe[plot]'")


def write_plot(results: Sequence[ModelMapping], path: PathLike) -> None:
    """Energy against latency, with a line along the Pareto front. A target that cannot run a layer is left out."""
    check_plot(path)
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    front = _points(pareto_front(results))
    axes.plot([x for x, _, _ in front], [y / 1e6 for _, y, _ in front], color="0.7", drawstyle="steps-post")
    points, marks, names = _points(results), list[Any](), list[str]()
    for point, marker in zip(points, cycle("osD^vPX")):
        # Similar machines land on one spot, so names go in a legend. Of a large sweep only the front is named.
        if len(points) <= _LEGEND_ROWS or point in front:
            marks += axes.plot(point[0], point[1] / 1e6, marker, fillstyle="none", markeredgewidth=1.5)
            names.append(point[2].target)
        else:
            axes.plot(point[0], point[1] / 1e6, ".", color="0.6")
    for text in figure.legend(marks, names, loc="outside right upper", fontsize=9).get_texts():
        text.set_parse_math(False)
    if front and all(energy > 0 for _, energy, _ in front):
        axes.set(xscale="log", yscale="log")
    axes.set(xlabel="estimated latency (cycles)", ylabel="estimated energy (µJ)")
    axes.margins(0.2)
    axes.grid(which="both", alpha=0.2)
    with replacing_file(Path(path)) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())


def _points(results: Sequence[ModelMapping]) -> list[tuple[float, float, ModelMapping]]:
    return [(x.latency_cycles, x.energy_pj, x) for x in results if x.latency_cycles and x.energy_pj is not None]


def _named_apart(targets: list[Target]) -> list[Target]:
    """Variants are often copies of one file, name and all."""
    counts = Counter(target.name for target in targets)
    return [
        replace(x, name=f"{x.name} ({number}: {x.accelerator.source})") if counts[x.name] > 1 and x.accelerator else x
        for number, x in enumerate(targets, 1)
    ]
