"""The designs that an exploration has priced, and the files that it leaves."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...algebra.pareto import Score, pareto_front
from ...runtime.folders import replacing_file
from ...targets.accelerator import Accelerator
from ...targets.figures import PICOJOULES_PER_MICROJOULE, Figures
from ..pareto_plot import Mark, can_plot, plot_marks
from ..spreadsheet import write_rows
from .prices import Price

TABLE, PLOT, FRONT, PRICES = "points.csv", "front.png", "front", "prices"
"""What an exploration writes in its folder."""
_DIGEST_LETTERS = 8


@dataclass(frozen=True, eq=False)
class Variant:
    """One point of the space: a target, and what one run of each model costs on it in all."""

    choices: Mapping[str, str]
    """The value of each varied field."""
    data: Any
    """The contents of its target file."""
    accelerator: Accelerator | None = None
    prices: Sequence[Price] = ()
    """For each model, unless there is an error."""
    error: str | None = None

    @property
    def cycles(self) -> float:
        return sum(price.cycles for price in self.prices)

    @property
    def energy_pj(self) -> float:
        return sum(price.energy_pj for price in self.prices)

    @property
    def macs_off_mla(self) -> int:
        return sum(price.macs_off_mla for price in self.prices)

    @property
    def apu_cycles(self) -> float:
        return sum(price.apu_cycles for price in self.prices)

    @property
    def figures(self) -> Figures:
        if self.accelerator is None:
            return Figures()
        return Figures.of(self.accelerator, self.cycles, self.energy_pj)

    @property
    def latency(self) -> float:
        """In milliseconds if the target has a clock, and else in cycles."""
        return self.figures.milliseconds or self.cycles

    @property
    def area(self) -> tuple[float, ...]:
        """The square millimetres of the parts that state theirs, and then a count of each kind that does not."""
        accelerator = self.accelerator
        assert accelerator is not None
        multipliers = 0 if accelerator.unit_area else accelerator.units
        unit = accelerator.vector_unit
        lanes = unit.lanes if unit and not unit.lane_area else 0
        bits = sum(x.size * accelerator.instances(x) for x in accelerator.memories[:-1] if not x.area)
        return accelerator.area or 0.0, multipliers, bits, lanes

    @property
    def score(self) -> Score:
        """Work that is left off the MLA counts against a design, or the one that ran least would win."""
        return self.latency, self.energy_pj, *self.area, self.macs_off_mla, self.apu_cycles

    @cached_property
    def text(self) -> str:
        """Its target file."""
        return yaml.safe_dump(self.data, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)

    @property
    def file_name(self) -> str:
        values = re.sub(r"[^\w.]+", "_", "_".join(self.choices.values()), flags=re.ASCII).strip("_.")
        return f"{values[:80]}-{_digest(self.text.encode())}.yaml"


@dataclass(frozen=True)
class Exploration:
    """The designs that were tried, in the order of the grid."""

    folder: Path
    models: Sequence[Path]
    designs: Sequence[Variant]
    grid_size: int
    reused: int
    """The number of prices that an earlier run had found."""
    notes: Sequence[str]

    @cached_property
    def front(self) -> list[Variant]:
        """The designs that no other beats, fastest first."""
        return pareto_front({design: design.score for design in self.designs if design.error is None})

    def rows(self) -> list[dict[str, Any]]:
        """A record for each design. The figures of one that failed are None."""
        front, rows = set(self.front), list[dict[str, Any]]()
        for design in self.designs:
            totals = {"latency_cycles": design.cycles, "energy_pj": design.energy_pj, **asdict(design.figures)}
            totals |= {"macs_off_mla": design.macs_off_mla, "apu_cycles": design.apu_cycles}
            if design.error:
                totals = dict.fromkeys(totals)
            row: dict[str, Any] = {"fields": dict(design.choices), **totals}
            row["pareto"] = design in front
            row["target_file"] = str(self.folder / FRONT / design.file_name) if design in front else None
            rows.append({**row, "error": design.error, "models": list(map(asdict, design.prices))})
        return rows

    def save(self) -> None:
        """Write the table, the front's target files and, with matplotlib, the plot."""
        self._write_table()
        self._write_front()
        if can_plot():
            self._write_plot()

    def _write_table(self) -> None:
        lines: list[dict[str, Any]] = []
        for row in self.rows():
            fields, prices = row.pop("fields"), row.pop("models")
            line = fields | row
            if len(self.models) > 1:
                for number, model in enumerate(self.models):
                    for figure in ("cycles", "energy_pj"):
                        line[f"{model} {figure}"] = prices[number][figure] if prices else None
            lines.append(line)
        write_rows([lines[0].keys(), *(line.values() for line in lines)], self.folder / TABLE)

    def _write_front(self) -> None:
        """A file's name ends in a digest of its text, which shows if it has been edited. If so, it is left alone."""
        folder = self.folder / FRONT
        for path in folder.glob("*.yaml"):
            if path.stem.endswith(_digest(path.read_bytes())):
                path.unlink()
        for design in self.front:
            if not (folder / design.file_name).exists():
                with replacing_file(folder / design.file_name) as file:
                    file.write(design.text.encode())

    def _write_plot(self) -> None:
        front = set(self.front)
        priced = [*self.front, *(x for x in self.designs if x.error is None and x not in front)]
        has_clock = all(design.figures.milliseconds for design in priced)
        has_area = all(design.figures.area_mm2 for design in priced)
        marks: list[Mark] = []
        for design in priced:
            square_millimetres, multipliers, *_ = design.area
            name, microjoules = ", ".join(design.choices.values()), design.energy_pj / PICOJOULES_PER_MICROJOULE
            area = square_millimetres if has_area else multipliers
            marks.append(Mark(name, design.latency, microjoules, design in front, area))
        plot_marks(marks, self.folder / PLOT, "ms" if has_clock else "cycles", "mm²" if has_area else "multipliers")


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:_DIGEST_LETTERS]
