"""`afe.compile`: from a model to native code that is ready to run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..codegen.kernel_meta import check_debug_level
from ..codegen.standalone import check_addressable, check_native, check_prefix, write_sources
from ..dialects.text import parse_module
from ..runtime.arrays import example_feeds
from ..runtime.feeds import Feeds
from ..runtime.folders import check_destination
from ..runtime.interpreter import interpret
from ..runtime.manifest import Manifest
from ..runtime.model import Model, thread_count
from ..runtime.native import available_cpus
from ..runtime.package import read_package
from ..targets.target import Target, load_target
from . import kernel_settings
from .compiler import build_model, compilation_of
from .entries import Entry
from .origin import remember_origin

if TYPE_CHECKING:
    from onnx import ModelProto
    from xdsl.dialects.builtin import ModuleOp

    Source = str | os.PathLike[str] | ModelProto | ModuleOp | Mapping[str, Entry]

Progress = Callable[[str, float | None], None]
"""Is told what the compiler is doing, and what fraction of that is done, if it can say."""


def compile(
    model: Source,
    target: str | os.PathLike[str] | Target = "host",
    shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None,
    calibration: Iterable[Feeds] | None = None,
    batch_size: int | None = None,
    strict: bool = False,
    *,
    threads: int | None = None,
    **options: Any,
) -> Model:
    """Compile an ONNX model, given as a path or a `ModelProto`, or IR, given as a `.mlir` file or a module.

    A folder is a language model for `generate`, with room for `context` tokens. A dict of `Entry`s by name gives a
    package with several entry points. `state` ties outputs to inputs, as in `{"input": "output"}`.

    `target` is a bundled name or a YAML file. `shapes` fixes inputs that the model leaves open, and `batch_size` their
    first dimension. A pair in place of a size is an inclusive range, within which each run settles it. With
    `calibration` feeds the model becomes int8. With `strict`, an operator that would fall back to the interpreter is an
    error. docs/usage.md lists the further options.
    """
    threads = thread_count(threads)
    options |= {"shapes": shapes, "calibration": calibration, "batch_size": batch_size, "strict": strict}
    with tempfile.TemporaryDirectory(prefix="afe-") as temporary:
        folder = Path(temporary, "package")
        compile_package(model, folder, target, **options)
        return Model(read_package(folder), threads)


def compile_package(
    model: Source,
    folder: Path,
    target: str | os.PathLike[str] | Target = "host",
    *,
    cc: str | None = None,
    op_debug_level: int | None = None,
    progress: Progress = lambda activity, fraction: None,
    **options: Any,
) -> Manifest:
    """Compile straight to a folder. The `options` are those of `Compilation`."""
    # What can be refused at once is refused before the long work.
    level = kernel_settings.debug_level(0) if op_debug_level is None else op_debug_level
    check_debug_level(level)
    check_destination(folder)

    with kernel_settings.op_debug_level(op_debug_level):  # for the kernels that registered operators build
        manifest = build_model(model, load_target(target), folder, cc, level, progress, options)
    remember_origin(manifest, model, {**options, "cc": cc})
    return manifest


def compile_sources(
    model: Source,
    folder: Path,
    target: str | os.PathLike[str] | Target = "host",
    *,
    prefix: str = "model",
    progress: Progress = lambda activity, fraction: None,
    **options: Any,
) -> Manifest:
    """Compile to standalone C, with a self-test whose answers come from the interpreter."""
    check_prefix(prefix)
    check_destination(folder)
    compilation = compilation_of(model, load_target(target), progress=lambda step: progress(step, None), **options)
    program = compilation.program_by_kernels(available_cpus())
    check_native(program.manifest)
    check_addressable(program.manifest)
    progress("interpret the self-test", None)
    inputs = list(example_feeds(program.manifest).values())
    outputs = interpret(parse_module(program.ir, constant=program.constants.__getitem__), inputs, seed=0)
    write_sources(program, folder, prefix, [*inputs, *outputs])
    return program.manifest
