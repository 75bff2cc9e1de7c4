"""Pricing the variants of a target: all of them, or as many as a budget allows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

from ...algebra.pareto import Point, Score, search_grid
from ...errors import AfeError, InputError
from ...mapping.accelerator.search import Options
from ...targets.accelerator import VectorUnit
from ...targets.document import Document
from ...targets.target import Target, target_document, target_of
from ...targets.variation import Variation, check_independent, variant
from ..mapper import MappingJob, accelerator_target, read_job
from ..progress import Countdown
from .designs import PLOT, PRICES, TABLE, Exploration, Variant
from .prices import Price, PriceBook, Pricer, Task

MOST_POINTS = 10_000


def explore(
    models: Sequence[Path],
    target: str,
    vary: Sequence[str],
    folder: Path,
    pricer: Pricer,
    options: Options,
    *,
    budget: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
    progress: Callable[[str, float | None], None] = lambda activity, fraction: None,
) -> Exploration:
    """Price variants of a target on some models. Each price is kept in `folder` as soon as it is found."""
    document = target_document(target)
    base = accelerator_target(target_of(document))
    variations = [Variation.parse(text, document) for text in vary]
    check_independent(variations)
    sizes = [len(variation.choices) for variation in variations]
    count = min(prod(sizes), budget or prod(sizes))
    if count > MOST_POINTS:
        raise InputError(f"{count:,} points are over the limit of {MOST_POINTS:,}; give fewer values, or a --budget")
    _claim(folder)

    kinds = _with_and_without_lanes(base) if any("vector_unit" in text for text in vary) else [base]
    jobs: dict[Path, MappingJob] = {}
    for model in models:
        progress(f"read {model.name}", None)
        jobs[model] = read_job(model, kinds, options, shapes, dims, batch_size, isolated=False)
    book = PriceBook(folder / PRICES, ascii([options, shapes, dims, batch_size]))
    explorer = _Explorer(document, variations, jobs, options, book, pricer, count * len(jobs), progress)
    search_grid(sizes, count, explorer.score)

    designs = [explorer.designs[point] for point in sorted(explorer.designs)]
    notes = [f"{model.name}: {note}" for model, job in jobs.items() for note in _notes(job)]
    return Exploration(folder, list(jobs), designs, prod(sizes), explorer.reused, notes)


def _with_and_without_lanes(target: Target) -> list[Target]:
    """A model is quantized differently for these two."""
    assert target.accelerator is not None
    return [replace(target, accelerator=replace(target.accelerator, vector_unit=x)) for x in (VectorUnit(1), None)]


def _claim(folder: Path) -> None:
    """Make the folder an exploration's, unless that would lose a file of the user's."""
    if not (folder / PRICES).is_dir():
        for name in (TABLE, PLOT):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not from an exploration, and would be lost; use another folder")
    (folder / PRICES).mkdir(parents=True, exist_ok=True)


def _notes(job: MappingJob) -> list[str]:
    return [*job.warnings, *(job.graph.notes if job.graph else ())]


class _Explorer:
    """Turns points of the grid into priced designs."""

    def __init__(
        self,
        document: Document,
        variations: Sequence[Variation],
        jobs: Mapping[Path, MappingJob],
        options: Options,
        book: PriceBook,
        pricer: Pricer,
        total: int,
        progress: Callable[[str, float | None], None],
    ):
        self._document, self._variations = document, variations
        self._jobs, self._options = jobs, options
        self._book, self._pricer = book, pricer
        self._countdown = Countdown(lambda activity: progress(activity, None), "explore", total)
        self.designs: dict[Point, Variant] = {}
        self.reused = 0

    def score(self, points: Sequence[Point]) -> dict[Point, Score]:
        """Price some points, and give the scores of those that did not fail."""
        targets = {point: target for point in points if (target := self._add_design(point))}
        prices = self._prices(targets)
        for point in targets:
            results = {model: prices[point, model] for model in self._jobs}
            errors = [f"{model.name}: {result}" for model, result in results.items() if isinstance(result, str)]
            if errors:
                self.designs[point] = replace(self.designs[point], error=errors[0])
            else:
                found = [result for result in results.values() if isinstance(result, Price)]
                self.designs[point] = replace(self.designs[point], prices=found)
        return {point: self.designs[point].score for point in points if self.designs[point].error is None}

    def _add_design(self, point: Point) -> Target | None:
        """Record a point's design, still without prices. Returns its target, unless that is not a valid one."""
        choices = {x.name: x.choices[position] for x, position in zip(self._variations, point, strict=True)}
        document = variant(self._document, self._variations, point)
        try:
            target = accelerator_target(target_of(document))
        except AfeError as error:
            self.designs[point] = Variant(choices, document.data, error=str(error))
            self._skip(len(self._jobs))
            return None
        self.designs[point] = Variant(choices, document.data, target.accelerator)
        return target

    def _prices(self, targets: Mapping[Point, Target]) -> dict[tuple[Point, Path], Price | str]:
        prices: dict[tuple[Point, Path], Price | str] = {}
        missing: list[tuple[Point, Path]] = []
        for point, target in targets.items():
            for model in self._jobs:
                if known := self._book.read(model, target):
                    prices[point, model] = known
                else:
                    missing.append((point, model))
        self.reused += len(prices)
        self._skip(len(prices))
        tasks = [Task(self._jobs[model], targets[point], self._options) for point, model in missing]
        for number, result in self._pricer(tasks):
            point, model = missing[number]
            prices[point, model] = result
            if isinstance(result, Price):
                self._book.write(model, targets[point], result)
            self._countdown.advance()
        return prices

    def _skip(self, count: int) -> None:
        """Take prices that cost no time out of the estimate of the time left."""
        assert self._countdown.total is not None
        self._countdown.total -= count
