"""From a program to a folder of C that needs nothing from afe. docs/deployment.md describes it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from ..algebra.state import state_dims
from ..dialects.common.state import MAIN
from ..errors import BuildError, ModelError
from ..runtime.manifest import Manifest
from ..runtime.memory import ALIGNMENT, aligned, dtype_named
from ..runtime.package import WEIGHTS, Contents, write_folder
from ..runtime.state import state_bytes
from ..targets.cpu import INSTRUCTION_SETS
from ..targets.platforms import Platform
from .build import runtime_sources, weights_file
from .c_entries import GoldenRun, Port, c_entries
from .c_sizes import CSizes
from .program import Program
from .toolchain import EXACT_FLAGS, MINGW_GCC_FLAG, zig_flags

# The room in the arena for the instance and for the thread pool. The emitted C asserts that both fit.
_INSTANCE_BYTES = 128
_POOL_BYTES, _WORKER_BYTES = 512, 128

_MOST_NODES_SHOWN = 10
_TEMPLATE_FOLDER = Path(__file__).with_name("templates")
_MODULE = "model.mjs.jinja"
_TEMPLATED = (
    "src/model.c",
    "src/weights.c",
    "src/symbols.h",
    "src/embed.h",
    "selftest.c",
    "Makefile",
    "CMakeLists.txt",
)
"""The files that come from a template of their own name."""
_RUNTIME_FUNCTION = re.compile(r"^(?!typedef|static)\w[\w *]*\b(afe_\w+)\(", re.MULTILINE)
"""The start of a declaration or definition of a function that the C runtime exports."""


def check_prefix(prefix: str) -> None:
    """Refuse a prefix that cannot begin a C identifier."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise BuildError(f"the prefix {prefix!r} must be a letter and then at most 63 letters, digits or underscores")


def check_native(manifest: Manifest) -> None:
    """Refuse a model that needs Python to run."""
    if (manifest.state or manifest.entry != MAIN) and (
        _TEMPLATE_FOLDER / _platform_of(manifest).name / _MODULE
    ).exists():
        raise ModelError("the JavaScript module has no state and no entry points: compile one model, without state")
    for entry in manifest.entry_points.values():
        _check_native_entry(entry)


def _check_native_entry(manifest: Manifest) -> None:
    if not all(step.native for step in manifest.steps):
        nodes = manifest.interpreted_nodes
        shown = ", ".join(map(repr, nodes[:_MOST_NODES_SHOWN]))
        if len(nodes) > _MOST_NODES_SHOWN:
            shown += ", ..."
        raise ModelError(
            f"standalone C has no interpreter, and these nodes need it: {shown}. "
            "Cut them off with --outputs, or see why they have no kernel with --strict"
        )
    for tensor in (*manifest.inputs, *manifest.outputs):
        if dtype_named(tensor.dtype).kind in "Oc":
            raise ModelError(f"standalone C cannot pass {tensor.name!r}, which has type {tensor.dtype}")


def check_addressable(manifest: Manifest) -> None:
    """Refuse a model whose weights, arena, inputs and outputs are together more than the platform can address."""
    bits = _platform_of(manifest).address_bits
    weights, arena = manifest.weight_bytes, arena_bytes(manifest) + state_bytes(manifest.state)
    ports = sum(Port(tensor, "").bytes for tensor in (*manifest.inputs, *manifest.outputs))
    if weights + arena + ports >= 1 << bits:
        raise ModelError(
            f"the model needs {weights:,} bytes of weights, {arena:,} of arena and {ports:,} of inputs and outputs, "
            f"but {manifest.target} can address only {1 << bits:,} in all. Use smaller inputs or ranges, or quantize"
        )


def write_sources(
    program: Program,
    folder: Path,
    prefix: str,
    golden: Sequence[NDArray[Any]],
    later: Sequence[tuple[str, Sequence[NDArray[Any]]]] = (),
    least_tolerance: float = 0.0,
) -> None:
    """Write the folder. `golden` holds inputs, and then the outputs that the self-test expects from them.

    `later` has further runs, each with the name of its entry point. They go on with the same state.
    `least_tolerance` is the share of its largest magnitude by which a float output may be off, whatever its type.
    """
    manifest, runtime = program.manifest, runtime_sources(program)
    headers = {f"src/{name}": text for name, text in runtime.items() if name.endswith(".h")}
    sources = {f"kernels/{kernel.name}.c": kernel.source for kernel in program.kernels}
    sources |= program.entry_sources | {name: text for name, text in runtime.items() if name.endswith(".c")}
    units = {f"src/{name}": _with_prefixed_symbols(name, text) for name, text in sources.items()}

    entries, golden_file = c_entries(manifest), bytearray()
    first = entries[manifest.entry]
    named = (manifest.entry, golden), *later
    runs = [GoldenRun(entries[name], arrays, golden_file, least_tolerance) for name, arrays in named]
    steps = [step for entry in entries.values() for step in entry.manifest.steps]
    exported = _RUNTIME_FUNCTION.findall("\n".join(runtime.values()))
    symbols = {*exported, *(kernel.name for kernel in program.kernels), *(step.function for step in steps)}
    isa = INSTRUCTION_SETS[manifest.instruction_set]
    platform_templates = _platform_templates(isa.platform, prefix)
    facts: dict[str, object] = {
        "manifest": manifest,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "isa": isa,
        "platform": isa.platform,
        "platform_files": platform_templates,
        "zig_flags": zig_flags(isa),
        "mingw_gcc_flag": MINGW_GCC_FLAG,
        "exact_flags": EXACT_FLAGS,
        "alignment": ALIGNMENT,
        "weight_bytes": manifest.weight_bytes + ALIGNMENT,
        "fingerprint": hashlib.sha256(ascii(manifest.weights).encode() + golden_file).hexdigest()[:16],
        "entries": list(entries.values()),
        "inputs": first.inputs,
        "outputs": first.outputs,
        "sizes": first.sizes,
        "has_checks": any(entry.sizes.has_checks for entry in entries.values()),
        "has_seed": any(entry.sizes.has_seed for entry in entries.values()),
        "state": _state_layout(manifest),
        "functions": [f"{prefix}_{name}" for name in _function_names(first.sizes)],
        "symbols": sorted(symbols),
        "sources": sorted([*units, "src/model.c", "src/weights.c"]),
        "selftest_sources": ["selftest.c", *isa.platform.selftest_sources],
        "arena": _arena_layout(manifest),
        "runs": runs,
        "prod": prod,
    }
    templates = {f"{prefix}.h": "model.h", **{path: Path(path).name for path in _TEMPLATED}, **platform_templates}
    rendered = {path: _TEMPLATES.get_template(f"{name}.jinja").render(facts) for path, name in templates.items()}

    files: dict[str, Contents] = {path: [text.encode()] for path, text in (headers | units | rendered).items()}
    files |= {"golden.bin": [bytes(golden_file)], WEIGHTS: weights_file(program, spare=ALIGNMENT)}
    write_folder(folder, manifest, files)


def arena_bytes(manifest: Manifest) -> int:
    """The block of memory that the C needs on one thread."""
    arena = _arena_layout(manifest)
    return arena["fixed"] + arena["per_thread"]


def _function_names(sizes: CSizes) -> list[str]:
    """The functions of the header, without their prefix."""
    names = ["open", "run", "failed_nodes", "close"]
    if sizes.has_checks:
        names.append("size_error")
    if sizes.has_seed:
        names.append("seed")
    return names


def _platform_of(manifest: Manifest) -> Platform:
    return INSTRUCTION_SETS[manifest.instruction_set].platform


def _platform_templates(platform: Platform, prefix: str) -> dict[str, str]:
    """The platform's own files, and the template of each. A file called "model" is named after the prefix."""
    names = sorted(path.stem for path in (_TEMPLATE_FOLDER / platform.name).glob("*.jinja"))
    return {re.sub(r"^model(?=\.)", prefix, name): f"{platform.name}/{name}" for name in names}


def _with_prefixed_symbols(name: str, text: str) -> str:
    """A C file under src/ that first includes symbols.h, and that finds its headers from its own folder."""
    up = "../" * name.count("/")
    return re.sub(r'^#include "', f'#include "{up}', f'#include "symbols.h"\n\n{text}', flags=re.MULTILINE)


def _state_layout(manifest: Manifest) -> Mapping[str, object] | None:
    """A state's block has its sizes, and then its tensors."""
    if not manifest.state:
        return None
    dims = state_dims(manifest.state)
    offset = aligned(max(len(dims), 1) * np.dtype(np.int64).itemsize)
    cleared = [(t.offset, state_bytes([t]) - t.offset) for t in manifest.state if not t.starts_empty]
    return {
        "dims": dims,
        "offset": offset,
        "bytes": offset + state_bytes(manifest.state) + ALIGNMENT,
        "cleared": cleared,
    }


def _arena_layout(manifest: Manifest) -> Mapping[str, int]:
    """The offsets and sizes in the caller's block: the instance, the tensors, each thread's scratch, and the pool."""
    tensor_bytes = max(entry.tensor_bytes for entry in c_entries(manifest).values())
    scratch_bytes, platform = aligned(manifest.scratch_bytes), _platform_of(manifest)
    scratch_offset = _INSTANCE_BYTES + tensor_bytes + ALIGNMENT  # the spare bytes are for vectors that overhang
    pool_bytes, worker_bytes = (_POOL_BYTES, _WORKER_BYTES) if platform.has_threads else (0, 0)
    return {
        "tensors": _INSTANCE_BYTES,
        "scratch": scratch_offset,
        "scratch_bytes": scratch_bytes,
        "fixed": scratch_offset + pool_bytes,
        "per_thread": scratch_bytes + worker_bytes,
    }


def _escaped(text: str) -> str:
    """The text with octal escapes for all that could end a C string or comment, or make a trigraph."""
    return "".join(map(_escaped_byte, text.encode(errors="replace")))


def _escaped_byte(byte: int) -> str:
    letter = chr(byte)
    if letter.isascii() and letter.isprintable() and letter not in '"\\?*':
        return letter
    return f"\\{byte:03o}"


def _string_literal(text: str) -> str:
    return f'"{_escaped(text)}"'


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_TEMPLATE_FOLDER),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(comment=_escaped, string_literal=_string_literal)
