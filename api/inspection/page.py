"""A report as one HTML page that needs no other file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from ...targets.backend import Backend
from .report import Report, Roof
from .report_rows import LayerRow
from .timeline import RecordedRun, busy_shares

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 545, 12, 240
"""The edges of a chart's plotting area, in pixels."""
_TIMELINE_LEFT, _TIMELINE_RIGHT = 110, 1090
_TICKS = 5
_SI_PREFIXES = {-4: "p", -3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T"}
"""By the power of 1000."""

Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """An axis of a chart. It maps the values from `low` to `high` to the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[float]
    is_logarithmic: bool = False

    @staticmethod
    def decades(values: Sequence[float], start: float, end: float) -> "Scale":
        """A logarithmic axis over whole powers of ten. Its `low` and `high` are exponents."""
        first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
        ticks = [10.0**power for power in range(first, last + 1)]
        return Scale(first, last, start, end, ticks, is_logarithmic=True)

    @staticmethod
    def from_zero(largest: float, start: float, end: float) -> "Scale":
        """A linear axis with a few ticks at round numbers."""
        unit = 10 ** math.floor(math.log10(max(largest / _TICKS, 1)))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * _TICKS >= largest)
        count = math.floor(largest / step) + 1
        return Scale(0, count * step, start, end, [step * number for number in range(count + 1)])

    def __call__(self, value: float) -> float:
        position = math.log10(value) if self.is_logarithmic else value
        return round(self.start + (position - self.low) / (self.high - self.low) * (self.end - self.start), 1)


@dataclass(frozen=True)
class _Roofline:
    """The roofline chart of one back end."""

    backend: str
    is_measured: bool
    x: Scale
    y: Scale
    points: list[tuple[int, float, float]]
    """A layer's number, its operations a byte, and its operations a cycle."""
    roofs: dict[str, list[Point]]
    """The corners of the line for each type of arithmetic."""


def _roofline(report: Report, roof: Roof) -> _Roofline | None:
    """A back end's roofline chart, or None if none of its layers has the figures for a point."""
    layers = {number: layer for number, layer in enumerate(report.layers, 1) if layer.backend == roof.backend}
    clock_hz = report.peaks.clock_hz if report.peaks else 0
    is_measured = clock_hz > 0 and any(layer.seconds for layer in layers.values())

    def cycles(layer: LayerRow) -> float:
        if is_measured:
            return (layer.seconds or 0) * clock_hz
        return layer.estimated_cycles or 0

    speeds = {number: x.operations / cycles(x) for number, x in layers.items() if x.operations and cycles(x)}
    intensities = {
        number: layers[number].operations / layers[number].bytes for number in speeds if layers[number].bytes
    }
    if not intensities:
        return None
    knees = {name: (peak / roof.bytes, peak) for name, peak in roof.operations.items()}
    x = Scale.decades([*intensities.values(), *(intensity for intensity, _ in knees.values())], _LEFT, _RIGHT)
    leftmost, rightmost = x.ticks[0], x.ticks[-1]
    lowest = leftmost * roof.bytes
    y = Scale.decades([*speeds.values(), *roof.operations.values(), lowest], _BOTTOM, _TOP)
    roofs = {name: [(leftmost, lowest), knees[name], (rightmost, peak)] for name, peak in roof.operations.items()}
    points = [(number, intensities.get(number, rightmost), speed) for number, speed in speeds.items()]
    return _Roofline(roof.backend, is_measured, x, y, points, roofs)


@dataclass(frozen=True)
class _TimelineChart:
    x: Scale
    busy: dict[str, list[float]]
    """For each unit, the share of each pixel's cycles in which it works."""


def _timeline_chart(timeline: RecordedRun) -> _TimelineChart:
    ticks = [tick for tick in Scale.from_zero(timeline.cycles, 0, 1).ticks if tick <= timeline.cycles]
    pixels = _TIMELINE_RIGHT - _TIMELINE_LEFT
    busy = {unit: busy_shares(spans, timeline.cycles, pixels) for unit, spans in timeline.units.items()}
    return _TimelineChart(Scale(0, timeline.cycles, _TIMELINE_LEFT, _TIMELINE_RIGHT, ticks), busy)


def _short(value: float, unit: str = "") -> str:
    """A number as three digits and an SI prefix. One below 1 gets a prefix only if it has a unit."""
    rounded = float(f"{value:.3g}")
    power = math.floor(math.log10(rounded) / 3) if rounded else 0
    least = min(_SI_PREFIXES) if unit else 0
    power = min(max(power, least), max(_SI_PREFIXES))
    return f"{value / 1000**power:.3g}\N{NO-BREAK SPACE}{_SI_PREFIXES[power]}{unit}".strip()


def _backend_name(value: str) -> str:
    return Backend(value).name


def render(report: Report, title: str) -> bytes:
    """The page, in UTF-8."""
    launches = len(report.memory.live)
    launch_ticks = [tick for tick in Scale.from_zero(launches, _LEFT, _RIGHT).ticks if tick <= launches]
    page = _TEMPLATES.get_template("report.html.jinja").render(
        report=report,
        manifest=report.manifest,
        title=title,
        short=_short,
        backend_name=_backend_name,
        rooflines=[chart for roof in report.roofs if (chart := _roofline(report, roof))],
        timeline_chart=report.timeline and _timeline_chart(report.timeline),
        memory_x=Scale(0, max(launches, 1), _LEFT, _RIGHT, launch_ticks),
        memory_y=Scale.from_zero(report.manifest.arena_bytes, _BOTTOM, _TOP),
    )
    return page.encode(errors="replace")
