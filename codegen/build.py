"""From a program to a package on disk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..runtime.manifest import Manifest
from ..runtime.memory import dtype_named
from ..runtime.native import available_cpus
from ..runtime.package import IR, LIBRARY, WEIGHTS, Contents, write_folder
from .kernel_meta import FOLDER, build_kernel, file_stem
from .program import Kernel, Program
from .toolchain import Toolchain

_RUNTIME = Path(__file__).parents[1] / "runtime" / "c"

Progress = Callable[[int, int], None]
"""A callback that takes the number of kernels built so far, and the number in all."""


def runtime_sources(program: Program) -> dict[str, str]:
    """The files of the C runtime that a program needs, by name."""
    sources = [*program.entry_sources.values(), *(kernel.source for kernel in program.kernels)]
    return _runtime_files(sources)


def _runtime_files(sources: Sequence[str]) -> dict[str, str]:
    """The core of the C runtime, the headers that some C includes, and the files named after each of those."""
    headers = [path for path in _RUNTIME.glob("*.h") if any(f'#include "{path.name}"' in text for text in sources)]
    stems = {"afe_runtime", *(header.stem for header in headers)}
    paths = {path for stem in stems for path in _RUNTIME.glob(f"{stem}*.[ch]")}
    return {path.name: path.read_text(encoding="utf-8") for path in sorted(paths)}


def _headers(files: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in files.items() if name.endswith(".h")}


def weights_file(program: Program, spare: int = 0) -> Iterator[bytes | memoryview]:
    """The weights in their layouts, packed one at a time, and then `spare` zeros."""
    position = 0
    for weight in sorted(program.manifest.weights, key=lambda weight: weight.offset):
        array = np.asarray(program.constants[weight.digest], dtype_named(weight.dtype)).reshape(weight.shape)
        packed = weight.layout.pack(array).view(np.uint8)
        if packed.size:
            yield bytes(weight.offset - position)
            yield packed.data
            position = weight.offset + packed.size
    yield bytes(program.manifest.weight_bytes - position + spare)


class PackageBuilder(AbstractContextManager["PackageBuilder"]):
    """Runs the C compiler in the background, on the runtime at once and on each kernel as soon as it is given one."""

    def __init__(self, toolchain: Toolchain, instruction_set: str, debug_level: int = 0):
        self.toolchain, self.instruction_set, self.debug_level = toolchain, instruction_set, debug_level
        self._threads = ThreadPoolExecutor(available_cpus())
        self._kernels: dict[Kernel, Future[dict[str, bytes]]] = {}
        self._objects: dict[str, Future[bytes]] = {}
        self._features = self._threads.submit(toolchain.features)
        self._start_sources(_runtime_files([]))

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def start(self, kernel: Kernel) -> None:
        if kernel not in self._kernels:
            headers = _headers(_runtime_files([kernel.source])) if '#include "' in kernel.source else {}
            arguments = kernel, self.toolchain, self.instruction_set, self.debug_level, headers
            self._kernels[kernel] = self._threads.submit(build_kernel, *arguments)

    def _start_sources(self, files: Mapping[str, str]) -> None:
        headers = _headers(files)
        for name in files:
            if name not in headers and name not in self._objects:
                self._objects[name] = self._threads.submit(self.toolchain.compile, name, files[name], headers)

    def finish(self, program: Program, folder: Path, progress: Progress | None = None) -> Manifest:
        """Compile what is left, link, and write the package. Returns its manifest."""
        # The largest go first, so that no long build starts last.
        for kernel in sorted(program.kernels, key=lambda kernel: -len(kernel.source)):
            self.start(kernel)
        sources = runtime_sources(program) | program.entry_sources
        self._start_sources(sources)

        files: dict[str, bytes] = {}
        for count, built in enumerate(as_completed(self._kernels[kernel] for kernel in program.kernels), 1):
            files |= {f"{FOLDER}/{name}": contents for name, contents in built.result().items()}
            if progress is not None:
                progress(count, len(program.kernels))
        objects = [self._objects[name].result() for name in sources if name in self._objects]
        objects += [files[f"{FOLDER}/{file_stem(kernel)}.o"] for kernel in program.kernels]
        files |= {LIBRARY: self.toolchain.link(objects), IR: program.ir.encode(), **program.files}

        contents: dict[str, Contents] = {name: [data] for name, data in files.items()}
        manifest = replace(program.manifest, features=self._features.result())
        write_folder(folder, manifest, {**contents, WEIGHTS: weights_file(program)})
        return manifest


def build_package(
    program: Program, folder: Path, toolchain: Toolchain, debug_level: int = 0, progress: Progress | None = None
) -> Manifest:
    """Compile, link and write a whole program."""
    with PackageBuilder(toolchain, program.manifest.instruction_set, debug_level) as builder:
        return builder.finish(program, folder, progress)
