"""`afe.compile`: from a model to native code that is ready to run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..algebra.conditions import SEED
from ..codegen.kernel_meta import check_debug_level
from ..codegen.program import Program
from ..codegen.standalone import check_addressable, check_native, check_prefix, write_sources
from ..dialects.graph.blocked import BlockedDotOp
from ..errors import SizeError
from ..runtime.arrays import example_feeds
from ..runtime.feeds import Feeds
from ..runtime.folders import check_destination
from ..runtime.interpreter import load_program
from ..runtime.manifest import Manifest
from ..runtime.memory import as_bits, float_tolerance, from_bits
from ..runtime.model import Model, thread_count
from ..runtime.native import available_cpus
from ..runtime.package import ir_file, read_package
from ..runtime.sizes import SizeBinder
from ..runtime.state import State, run_interpreted
from ..targets.target import Target, load_target
from . import kernel_settings
from .compiler import build_model, compilation_of
from .entries import Entry
from .origin import remember_origin

if TYPE_CHECKING:
    from onnx import ModelProto
    from xdsl.dialects.builtin import ModuleOp

    Source = str | os.PathLike[str] | ModelProto | ModuleOp | Mapping[str, Entry]

_ROUNDED_ACTIVATIONS_TOLERANCE = 0.1
"""With int8 activations, the logits of two correct runs of 30 layers differ by up to 4% of the largest."""
_LOW_IN_RANGE = 0.3
"""Where in their ranges the self-test of a model with state takes its sizes, so that several runs fit."""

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
    (_, golden), *later = _golden_runs(program)
    write_sources(program, folder, prefix, golden, later, _least_tolerance(program))
    return program.manifest


def _least_tolerance(program: Program) -> float:
    """What the roundings inside a model allow. The last bit of a sum can tip one, and the next layers follow."""
    texts = [program.ir, *(program.files[ir_file(entry.entry)].decode() for entry in program.manifest.entries)]
    if any(f"= {BlockedDotOp.name} " in text for text in texts):
        return _ROUNDED_ACTIVATIONS_TOLERANCE
    return max((float_tolerance(np.dtype(tensor.dtype)) for tensor in program.manifest.state), default=0.0)


def _golden_runs(program: Program) -> list[tuple[str, list[NDArray[Any]]]]:
    """The inputs and outputs of a run of each entry point. With state there are two rounds, if it has room for them."""
    first, entries = program.manifest, program.manifest.entry_points
    texts = {name: program.ir if name == first.entry else program.files[ir_file(name)].decode() for name in entries}
    interpreters = {name: load_program(text, program.constants.__getitem__) for name, text in texts.items()}
    state = State(first.state) if first.state else None
    runs: list[tuple[str, list[NDArray[Any]]]] = []
    for name in [*entries] * (1 if state is None else 2):
        manifest, height = entries[name], 0.5 if state is None else _LOW_IN_RANGE
        inputs = list(example_feeds(manifest, seed=len(runs), height=height).values())
        try:
            sizes = SizeBinder(manifest).bind(tuple(x.shape for x in inputs), {} if state is None else state.sizes)
            if SEED.name in sizes:
                sizes[SEED.name] = sum(SEED in entries[earlier].variables for earlier, _ in runs)
            results = run_interpreted(interpreters[name].call, manifest, list(map(as_bits, inputs)), sizes, state)
        except SizeError:
            if not runs:
                raise
            continue
        outputs = [from_bits(result, tensor.dtype) for result, tensor in zip(results, manifest.outputs, strict=True)]
        runs.append((name, [*inputs, *outputs]))
    return runs
