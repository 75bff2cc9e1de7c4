"""Printing for people."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager


def printable(text: str) -> str:
    """A name from a model, with whatever could steer a terminal written as an escape."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def some_names(names: Sequence[str], limit: int = 3) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(printable, names[:limit])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


@contextmanager
def progress_bar() -> Generator[Callable[[str, float | None], None]]:
    """Yield a function that takes an activity and the fraction of it that is done. Only a terminal shows it."""
    if not sys.stderr.isatty():
        yield lambda activity, fraction: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("start", total=None)

        def show(activity: str, fraction: float | None) -> None:
            # The bar pulses until it has a total. It never fills, as that would stop the clock.
            bar.update(task, description=activity, total=None if fraction is None else 1.01, completed=fraction or 0)

        yield show
