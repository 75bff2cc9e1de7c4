"""The rivals that need a model converted: MNN, ncnn and LiteRT.

They have an environment of their own, which `make bench` installs. Each converts and runs in a process of its own, so a
crash or a hang costs only its figure.
"""

import hashlib
import inspect
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from importlib.metadata import distributions
from multiprocessing import Pipe
from pathlib import Path

import numpy as np

from models import derived
from workloads import Workload

MODULES = {"mnn": "mnn_rival", "ncnn": "ncnn_rival", "litert": "litert_rival"}
ENVIRONMENT = Path(sys.prefix, "rivals")
CONVERT_SECONDS = 300
ANSWER_SECONDS = 120
"""For loading and running once, or for a turn."""
BARE_CHARACTERS, REASON_CHARACTERS = 20, 200
_FAILURE = "failure.txt"


class RivalError(Exception):
    """Why a rival has no figure for a model."""


def version_of(package: str) -> str | None:
    """A package's version in the rivals' environment, if it is there."""
    folders = [str(folder) for folder in ENVIRONMENT.glob("lib/python*/site-packages")]
    return next((found.version for found in distributions(name=package, path=folders)), None)


def engine_version(name: str) -> str | None:
    return version_of(import_module(MODULES[name]).ENGINE)


def _command(task: str, name: str, *arguments: object) -> list[str]:
    script = Path(__file__).with_name("rival_process.py")
    return [str(word) for word in (ENVIRONMENT / "bin" / "python", script, task, MODULES[name], *arguments)]


def _reason(status: int, printed: bytes) -> str:
    """Why a process failed: its signal, or else the last that it printed."""
    if status < 0:
        return f"it crashes with {signal.Signals(-status).name}"
    plain = re.sub(r"\x1b\[[\d;]*m|\[[\d:]+\] :\d+: ", "", printed.decode(errors="replace"))  # colours, and MNN's times
    lines = [line.strip() for line in plain.splitlines() if line.strip()] or [f"it ends with status {status}"]
    is_bare = len(lines[-1]) < BARE_CHARACTERS  # such as "Converted Failed!"
    return " ".join(lines[-2:] if is_bare else lines[-1:])[:REASON_CHARACTERS]


def convert(name: str, workload: Workload) -> Path:
    """The folder of a model in a rival's format. Where afe quantizes for itself, so does a rival that can."""
    rival = import_module(MODULES[name])
    arrays = {f"input{number:03}": array for number, array in enumerate(workload.feeds.values())}
    recipe = [*map(version_of, rival.CONVERTERS), inspect.getsource(rival.convert)]
    if workload.calibration and hasattr(rival, "quantize"):
        samples = np.stack([array for sample in workload.calibration for array in sample.values()])
        quantizing = [*recipe, inspect.getsource(rival.quantize), hashlib.sha256(samples).hexdigest()]
        with suppress(RivalError):
            return _made(name, "quantize", workload.path, arrays | {"calibration": samples}, quantizing)
    return _made(name, "convert", workload.rivals_path, arrays, recipe)


def _made(name: str, task: str, source: Path, arrays: dict, recipe: list) -> Path:
    """The folder that a task fills. It is made once, and a failure is remembered too."""

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="afe-convert-") as work:
            for stem, array in arrays.items():
                np.save(Path(work, stem), array)
            command = _command(task, name, shutil.copy(source, Path(work, "model.onnx")), folder)
            try:
                output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
                done = subprocess.run(command, cwd=work, timeout=CONVERT_SECONDS, **output)
            except subprocess.TimeoutExpired:
                (folder / _FAILURE).write_text(f"it takes over {CONVERT_SECONDS} s")
                return
        if done.returncode or not any(folder.iterdir()):
            (folder / _FAILURE).write_text(_reason(done.returncode, done.stdout))

    folder = derived(name, source, recipe, make)
    if (folder / _FAILURE).exists():
        raise RivalError(f"cannot convert: {(folder / _FAILURE).read_text()}")
    return folder


class RivalProcess:
    """A rival that has loaded a model and run it once. It times its own turns, and is idle between them."""

    def __init__(self, name: str, folder: Path, feeds: dict, shapes: dict, threads: int):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (close() closes it)
        self._connection, theirs = Pipe()
        with theirs:
            command = _command("serve", name, folder, theirs.fileno())
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdout=self._log, stderr=self._log)
        try:
            self.outputs = self._ask((feeds, shapes, threads))
        except BaseException:
            self.close()
            raise

    def take_turn(self) -> float:
        return self._ask("turn")

    def _ask(self, message: object):
        try:
            self._connection.send(message)
            if not self._connection.poll(ANSWER_SECONDS):
                self._process.kill()
                raise RivalError(f"cannot run: it takes over {ANSWER_SECONDS} s")
            return self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self._log.seek(0)
            raise RivalError(f"cannot run: {_reason(status, self._log.read())}") from None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()
