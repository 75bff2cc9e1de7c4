"""The driver: read a model, run the pipeline, and hand over a program."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..codegen.build import PackageBuilder, Progress
from ..codegen.emit import WeightsFile, emit
from ..codegen.link import link
from ..codegen.program import Kernel, Program
from ..codegen.toolchain import find_toolchain
from ..dialects.common.module import has_target, set_target, target_of
from ..dialects.common.state import set_entry_name
from ..dialects.text import make_context
from ..errors import ModelError
from ..passes.lowering.lower_to_loops import LowerToLoopsPass
from ..passes.lowering.outline import outline_kernels, set_blocks
from ..passes.pipeline import LOWER, QUANTIZE, SIMPLIFY, configured
from ..passes.schedule.map_loops import MapLoopsPass
from ..runtime.ir_files import read_module
from ..runtime.manifest import Manifest
from ..runtime.model import Model
from ..runtime.native import available_cpus
from ..runtime.package import read_package
from ..targets.target import Target, load_target
from .entries import Entry, check_entries, declare_state, halves_caches
from .int8.quantization import Int8Options, Placement, quantize_module
from .kernel_sources import kernel_sources
from .package_cache import CachedPackage
from .tuning import tune_mappings

if TYPE_CHECKING:
    from onnx import ModelProto

    from ..frontends.onnx.loading import EditedModel
    from .language import LanguageModel

    Source = str | os.PathLike[str] | ModelProto | ModuleOp | EditedModel


def read_model(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
    outputs: Sequence[str] | None = None,
    batch_size: int | None = None,
    optimize: str = "speed",
    data_bound: int | None = None,
    state: Mapping[str, str | None] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
) -> ModuleOp:
    """A module that the caller may change, from an ONNX model, an .mlir file or another module."""
    is_text = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".mlir"
    if (is_text or isinstance(source, ModuleOp)) and (shapes or dims or outputs or state or constants):
        raise ModelError("IR has its own shapes, state and outputs: give those options when reading the ONNX model")
    if isinstance(source, ModuleOp):
        return source.clone()
    if is_text and isinstance(source, str | os.PathLike):
        return read_module(Path(source))
    # onnx takes a second to import, which IR text should not pay.
    from ..frontends.onnx.importer import import_onnx

    return import_onnx(
        source,
        shapes=shapes,
        dims=dims,
        outputs=outputs,
        batch_size=batch_size,
        optimize=optimize,
        data_bound=data_bound,
        state=state,
        constants=constants,
    )


def run_passes(
    module: ModuleOp,
    passes: Iterable[ModulePass],
    before: Callable[[str], None] | None = None,
    after: Callable[[str, ModuleOp], None] | None = None,
) -> None:
    """`before` and `after` are told each pass's name, and `after` sees the module."""
    context = make_context()
    for step in passes:
        if before is not None:
            before(step.name)
        step.apply(context, module)
        if after is not None:
            after(step.name, module)


@contextmanager
def _collector_paused() -> Generator[None]:
    """Nearly all of a compile's millions of objects live to its end, so searching them for garbage only takes time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # These two make them old at once, where they would be searched three times.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def compile_program(source: Source, target: Target, **options: Any) -> Program:
    """Run every pass on a model, and print its C. `Compilation` has the options."""
    return Compilation(source, target, **options).program()


class Compilation:
    """A model that has been read, and the passes that are to compile it."""

    def __init__(
        self,
        source: Source,
        target: Target,
        *,
        shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None,
        dims: Mapping[str, int | tuple[int, int]] | None = None,
        outputs: Sequence[str] | None = None,
        batch_size: int | None = None,
        data_bound: int | None = None,
        state: Mapping[str, str | None] | None = None,
        constants: Mapping[str, ArrayLike] | None = None,
        cache: str | None = None,
        entry: str | None = None,
        tune: bool = False,
        progress: Callable[[str], None] | None = None,
        after: Callable[[str, ModuleOp], None] | None = None,
        **options: Any,
    ):
        """The `options` go to the passes that have them. IR keeps its own target, unless another is asked for.

        `progress` is told the name of each step before it runs, and `after` sees the module that it leaves.
        A model that is one `entry` of several is yet to be told of their state.
        """
        self.tune, self.progress, self.after = tune, progress, after
        if options.get("calibration") is not None and (state or entry):
            raise ModelError(
                "calibration feeds no state and no entry points: quantize each model first, with afe quantize"
            )
        self.int8 = Int8Options.take(options)
        self._placement = Placement(options.get("require"), options.get("place"))
        options |= {"batch_size": batch_size, "mean": self.int8.mean, "std": self.int8.std, "bgr": self.int8.bgr}
        self.passes = configured((*SIMPLIFY, *QUANTIZE, *LOWER), options)
        self._limits_memory = options.get("max_memory") is not None
        # A hook, or an explanation of the memory's peak, needs every kernel's loops in the module.
        self._needs_whole_module = after is not None or self._limits_memory
        if progress is not None:
            progress("import")
        with _collector_paused():
            optimize = options.get("optimize", "speed")
            self.module = read_model(
                source,
                shapes=shapes,
                dims=dims,
                outputs=outputs,
                batch_size=batch_size,
                optimize=optimize,
                data_bound=data_bound,
                state=state,
                constants=constants,
            )
        if entry is not None:
            set_entry_name(self.module, entry)
        elif state:
            declare_state([self.module], halves_caches([self.module], cache, options))
        if not has_target(self.module) or target.name != "host":
            set_target(self.module, target)
        if after is not None:
            after("import", self.module)

    def program(self, weights: WeightsFile | None = None) -> Program:
        """The plain way: each pass in turn, on the whole module."""
        self._simplify_and_quantize()
        with _collector_paused():
            self._run(self.passes[len(SIMPLIFY) :])
            return emit(self.module, (), weights)

    def program_by_kernels(
        self, processes: int, on_kernel: Callable[[Kernel], None] | None = None, weights: WeightsFile | None = None
    ) -> Program:
        """Make the program kernel by kernel, so that each can come from the cache or from a worker process."""
        if self._needs_whole_module:
            return self.program(weights)
        self._simplify_and_quantize()
        lowering = next(number for number, step in enumerate(self.passes) if isinstance(step, LowerToLoopsPass))
        with _collector_paused():
            self._run(self.passes[len(SIMPLIFY) : lowering])
            if self.progress is not None:
                self.progress(LowerToLoopsPass.name)
            kernels: list[Kernel] = []
            with closing(kernel_sources(outline_kernels(self.module), target_of(self.module), processes)) as sources:
                for kernel in sources:
                    kernels.append(kernel)
                    if on_kernel is not None:
                        on_kernel(kernel)
            set_blocks(self.module, {kernel.name: kernel.blocks for kernel in kernels})
            self._run(self.passes[lowering + 1 :])
            return emit(self.module, kernels, weights)

    def build(
        self, folder: Path, cc: str | None = None, debug_level: int = 0, built: Progress | None = None
    ) -> Manifest:
        """Write a package. The C compiler starts on each kernel while the next are being lowered."""
        return _build(self, target_of(self.module), folder, cc, debug_level, built)

    def _simplify_and_quantize(self) -> None:
        self._run(self.passes[: len(SIMPLIFY)])
        quantize_module(self.module, self.int8, build_for_host, self.progress, placement=self._placement)

    def _run(self, passes: Sequence[ModulePass]) -> None:
        for step in passes:
            if self.tune and isinstance(step, MapLoopsPass):
                tune_mappings(self.module, build_for_host, keeps_tiles=self._limits_memory)
            run_passes(self.module, [step], self.progress, self.after)


class JointCompilation:
    """The entry points of one package, each of which goes through the passes by itself."""

    def __init__(
        self,
        entries: Mapping[str, Entry],
        target: Target,
        language: LanguageModel | None = None,
        *,
        cache: str | None = None,
        progress: Callable[[str], None] | None = None,
        **options: Any,
    ):
        check_entries(entries)
        own = [field.name for field in fields(Entry) if field.name != "model"]
        if given := [name for name in own if options.pop(name, None)]:
            way_out = "give it to each afe.Entry" if language is None else "a language model takes only its context"
            raise ModelError(f"the option {given[0]!r} is for one model: {way_out}")
        self._target, self._language = target, language
        self._parts: list[Compilation] = []
        for name, entry in entries.items():
            settings = options | {option: getattr(entry, option) for option in own}
            told = None if progress is None else partial(_tell_step, progress, name)
            self._parts.append(Compilation(entry.model, target, entry=name, progress=told, **settings))
        modules = [part.module for part in self._parts]
        declare_state(modules, halves_caches(modules, cache, options))

    def program_by_kernels(self, processes: int, on_kernel: Callable[[Kernel], None] | None = None) -> Program:
        weights = WeightsFile()
        program = link([part.program_by_kernels(processes, on_kernel, weights) for part in self._parts])
        if self._language is None:
            return program
        manifest = replace(program.manifest, language=self._language.language)
        return replace(program, manifest=manifest, files={**program.files, **self._language.files})

    def build(
        self, folder: Path, cc: str | None = None, debug_level: int = 0, built: Progress | None = None
    ) -> Manifest:
        return _build(self, self._target, folder, cc, debug_level, built)


def _tell_step(progress: Callable[[str], None], entry: str, step: str) -> None:
    progress(f"{entry}: {step}")


def compilation_of(
    source: Source | Mapping[str, Entry],
    target: Target,
    *,
    context: int | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Compilation | JointCompilation:
    """The compilation of one model, of some entry points, or of a language model's folder."""
    if isinstance(source, str | os.PathLike) and (context is not None or Path(source).is_dir()):
        from .language import LanguageModel

        language = LanguageModel.read(Path(source), context)
        return JointCompilation(language.entries, target, language, progress=progress, **options)
    if context is not None:
        raise ModelError("a context is for a language model: give the path of the folder that its exporter wrote")
    if isinstance(source, Mapping):
        return JointCompilation(source, target, progress=progress, **options)
    return Compilation(source, target, progress=progress, **options)


def _build(
    compilation: Compilation | JointCompilation,
    target: Target,
    folder: Path,
    cc: str | None,
    debug_level: int,
    built: Progress | None,
) -> Manifest:
    isa = target.cpu.isa
    with PackageBuilder(find_toolchain(isa, cc), isa.name, debug_level) as builder:
        # The C compiler needs more time for a kernel than the lowering does, so it keeps half of the processors.
        program = compilation.program_by_kernels(available_cpus() // 2, builder.start)
        return builder.finish(program, folder, built)


def build_model(
    source: Source | Mapping[str, Entry],
    target: Target,
    folder: Path,
    cc: str | None,
    debug_level: int,
    progress: Callable[[str, float | None], None],
    options: Mapping[str, Any],
) -> Manifest:
    """Write a model's package, from the cache if it is there. `progress` is told each step, and how much is done."""
    entry = CachedPackage.of(source, target, find_toolchain(target.cpu.isa, cc), debug_level, options)
    if entry is not None and (manifest := entry.restore(folder)) is not None:
        return manifest
    compilation = compilation_of(source, target, progress=lambda step: progress(step, None), **options)
    manifest = compilation.build(folder, cc, debug_level, lambda done, total: progress("build kernels", done / total))
    if entry is not None:
        entry.store(folder, manifest)
    return manifest


def build_for_host(module: ModuleOp) -> Model:
    """Native code for this machine, whatever the module's own target. The module is not changed."""
    host, module = load_target("host"), module.clone()
    set_target(module, host)
    with tempfile.TemporaryDirectory(prefix="afe-") as temporary:
        folder = Path(temporary, "package")
        Compilation(module, host).build(folder)
        return Model(read_package(folder))
