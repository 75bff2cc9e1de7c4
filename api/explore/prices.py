"""What a model costs on one target: found by the compiler's passes, in any process, and kept on disk."""

import hashlib
import json
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from ...codegen.cache import SOURCE_DIGEST, digest_of
from ...errors import AfeError, InputError, MappingError
from ...mapping.accelerator.files import MappingFile
from ...mapping.accelerator.search import Options
from ...runtime.folders import replacing_file
from ...targets.target import Target
from ..compiled_mapping import map_as_compiled
from ..mapper import MappingJob, map_layers
from ..workers import share_out

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Price:
    """The totals of one run of a model's MLA stages."""

    cycles: float
    energy_pj: float
    macs_off_mla: int
    """The work that the other figures leave out."""
    apu_cycles: float = 0


class Task(NamedTuple):
    job: MappingJob
    target: Target
    options: Options


def price(task: Task) -> Price | str:
    """The price, or why there is none. No error is raised, since one target must not end an exploration."""
    job, target, options = task
    try:
        if job.graph is None:
            result = map_layers(job.layers, target, None, options)
        else:
            result = map_as_compiled(job.graph, target, MappingFile({}), options, None)
        if result.latency_cycles is None or result.energy_pj is None:
            raise MappingError(result.unmapped[0].reason)
    except AfeError as error:
        return str(error)
    except Exception as error:
        return f"afe failed: {type(error).__name__}: {error}"
    return Price(result.latency_cycles, result.energy_pj, result.macs_off_mla, result.apu_cycles)


Pricer = Callable[[Sequence[Task]], Iterator[tuple[int, Price | str]]]
"""Gives each task's number and result, as they are ready."""


def on_this_machine(processes: int) -> Pricer:
    def price_all(tasks: Sequence[Task]) -> Iterator[tuple[int, Price | str]]:
        return share_out(tasks, price, lambda number: price(tasks[number]), min(processes, len(tasks)) - 1)

    return price_all


@contextmanager
def on_cluster(scheduler: str) -> Generator[Pricer]:
    """Yield a pricer that uses a Dask cluster, whose workers need afe but none of the files."""
    try:
        distributed: Any = import_module("distributed")
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'afe[cluster]'") from None
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler} ({error}); start one, or leave it out") from None

    def price_all(tasks: Sequence[Task]) -> Iterator[tuple[int, Price | str]]:
        jobs = {id(task.job): task.job for task in tasks}
        sent = {key: client.scatter(job, hash=False) for key, job in jobs.items()}  # each model's weights go once
        numbers = {
            client.submit(_price_parts, sent[id(job)], target.to_text(), options, pure=False): number
            for number, (job, target, options) in enumerate(tasks)
        }
        for future in distributed.as_completed(numbers, loop=client.loop):
            try:
                result = future.result()
            except Exception as error:
                result = f"the cluster failed: {type(error).__name__}: {error}"
            yield numbers[future], result

    with client:
        yield price_all


def _price_parts(job: MappingJob, target: str, options: Options) -> Price | str:
    return price(Task(job, Target.from_text(target), options))


class PriceBook:
    """The prices that are known, each in a file named for all that it depends on. Failures are tried again."""

    def __init__(self, folder: Path, settings: str):
        """`settings` stands for the options that every task shares."""
        self._folder, self._settings = folder, settings
        self._model_digests: dict[Path, str] = {}

    def read(self, model: Path, target: Target) -> Price | None:
        try:
            return Price(**json.loads(self._path(model, target).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, model: Path, target: Target, found: Price) -> None:
        with replacing_file(self._path(model, target)) as file:
            file.write(json.dumps(asdict(found)).encode())

    def _path(self, model: Path, target: Target) -> Path:
        if model not in self._model_digests:
            with model.open("rb") as file:
                self._model_digests[model] = hashlib.file_digest(file, "sha256").hexdigest()
        key = digest_of([SOURCE_DIGEST, self._settings, self._model_digests[model], target.to_text()])
        return self._folder / f"{key}.json"
