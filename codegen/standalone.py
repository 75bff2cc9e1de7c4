"""From a program to a folder of C that needs nothing from afe. docs/deployment.md describes it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from ..errors import BuildError, ModelError
from ..runtime.manifest import Manifest, Tensor
from ..runtime.memory import ALIGNMENT, FRACTION_BITS, aligned, dtype_named, float_tolerance
from ..runtime.package import WEIGHTS, Contents, write_folder
from ..targets.backend import Backend
from ..targets.cpu import INSTRUCTION_SETS
from .build import runtime_sources, weights_file
from .program import Program
from .toolchain import EXACT_FLAGS, zig_flags

_INSTANCE_BYTES = 128
_POOL_BYTES, _WORKER_BYTES = 512, 128  # the emitted C asserts that AFE_POOL_BYTES fits


@dataclass(frozen=True)
class _Port:
    """An input or output, as an argument of a C function."""

    tensor: Tensor
    identifier: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.tensor.dtype)

    @property
    def elements(self) -> int:
        return prod(self.tensor.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def fraction_bits(self) -> int:
        return FRACTION_BITS.get(self.tensor.dtype, 0)

    @property
    def c_type(self) -> str:
        """A type that C lacks is passed as its bits."""
        if self.dtype.kind in "iu":
            return f"{self.dtype.name}_t"
        return {"float32": "float", "float64": "double"}.get(self.dtype.name, f"uint{8 * self.dtype.itemsize}_t")


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", prefix):
        raise BuildError(f"the prefix {prefix!r} must be a letter and then at most 63 letters, digits or underscores")


def check_native(manifest: Manifest) -> None:
    if not all(step.native for step in manifest.steps):
        nodes = [node for stage in manifest.stages if stage.backend == Backend.CPU.value for node in stage.nodes]
        shown = ", ".join(map(repr, nodes[:10])) + ", ..." * (len(nodes) > 10)
        raise ModelError(
            f"standalone C has no interpreter, and these nodes need it: {shown}. "
            "Cut them off with --outputs, or see why they have no kernel with --strict"
        )
    for tensor in (*manifest.inputs, *manifest.outputs):
        if dtype_named(tensor.dtype).kind in "Oc":
            raise ModelError(f"standalone C cannot pass {tensor.name!r}, which has type {tensor.dtype}")


def write_sources(program: Program, folder: Path, prefix: str, golden: Sequence[NDArray[Any]]) -> None:
    """`golden` holds inputs, and then the outputs that the self-test expects from them."""
    manifest, runtime = program.manifest, runtime_sources(program)
    units = {f"kernels/{kernel.name}.c": kernel.source for kernel in program.kernels}
    units |= {"entry.c": program.entry_source, **{name: runtime[name] for name in runtime if name.endswith(".c")}}
    texts = {f"src/{name}": text for name, text in runtime.items()}
    for name, text in units.items():
        up = "../" * name.count("/")
        texts[f"src/{name}"] = re.sub(r'^#include "', f'#include "{up}', f'#include "symbols.h"\n\n{text}', flags=re.M)

    inputs, outputs = _ports("in", manifest.inputs), _ports("out", manifest.outputs)
    ports = [*inputs, *outputs]
    parameters = [f"const {port.c_type} *{port.identifier}" for port in inputs]
    parameters += [f"{port.c_type} *{port.identifier}" for port in outputs]
    golden_file, golden_facts = _golden_data(ports, golden)
    exported = re.findall(r"^(?!typedef|static)\w[\w *]*\b(afe_\w+)\(", "\n".join(runtime.values()), re.MULTILINE)
    symbols = {*exported, *(kernel.name for kernel in program.kernels), *(step.function for step in manifest.steps)}
    isa = INSTRUCTION_SETS[manifest.instruction_set]
    facts: dict[str, object] = {
        "manifest": manifest,
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "isa": isa,
        "zig_flags": zig_flags(isa),
        "exact_flags": EXACT_FLAGS,
        "alignment": ALIGNMENT,
        "weight_bytes": manifest.weight_bytes + ALIGNMENT,
        "fingerprint": hashlib.sha256(ascii(manifest.weights).encode() + golden_file).hexdigest()[:16],
        "inputs": inputs,
        "outputs": outputs,
        "ports": ports,
        "run_signature": f"int {prefix}_run({', '.join([f'{prefix}_instance *instance', *parameters])})",
        "symbols": sorted(symbols),
        "sources": sorted(f"src/{name}" for name in (*units, "model.c", "weights.c")),
        **_plan_run(manifest, inputs, outputs),
        **golden_facts,
    }
    paths = ["src/model.c", "src/weights.c", "src/symbols.h", "src/embed.h", "selftest.c", "Makefile", "CMakeLists.txt"]
    templates = {f"{prefix}.h": "model.h", **{path: Path(path).name for path in paths}}
    texts |= {path: _TEMPLATES.get_template(f"{name}.jinja").render(facts) for path, name in templates.items()}

    files: dict[str, Contents] = {path: [text.encode()] for path, text in texts.items()}
    files |= {"golden.bin": [golden_file], WEIGHTS: weights_file(program, spare=ALIGNMENT)}
    write_folder(folder, manifest, files)


def _ports(role: str, tensors: Sequence[Tensor]) -> list[_Port]:
    """Names that are not distinct as C macros are numbered."""
    words = [re.sub(r"[^a-z0-9]+", "_", tensor.name.lower())[:40].strip("_") for tensor in tensors]
    numbered = len(set(words)) < len(words)
    return [
        _Port(tensor, f"{role}{number if numbered else ''}_{word}")
        for number, (tensor, word) in enumerate(zip(tensors, words, strict=True))
    ]


def _plan_run(manifest: Manifest, inputs: Sequence[_Port], outputs: Sequence[_Port]) -> Mapping[str, object]:
    """Give each slot an address: an argument of the caller's if it can, else a place behind the model's own arena."""
    homes = dict(reversed(list(zip(manifest.output_slots, outputs, strict=True))))
    addresses = [f"(void *){port.identifier}" for port in inputs]
    steps: list[tuple[str, list[str]]] = []
    end = aligned(manifest.arena_bytes)
    for step in manifest.steps:
        first = len(addresses)
        for tensor in step.results:
            if port := homes.get(len(addresses)):
                addresses.append(port.identifier)
            else:
                addresses.append(f"context->arena + {end}")
                end += aligned(_Port(tensor, "").bytes)
        steps.append((step.function, [*(addresses[slot] for slot in step.arguments), *addresses[first:]]))
    sources = [addresses[slot] for slot in manifest.output_slots]
    used = {*manifest.output_slots, *(slot for step in manifest.steps for slot in step.arguments)}
    scratch, scratch_bytes = _INSTANCE_BYTES + end + ALIGNMENT, aligned(manifest.scratch_bytes)
    return {
        "steps": steps,
        "copies": [(port, source) for port, source in zip(outputs, sources, strict=True) if source != port.identifier],
        "unused": [port for slot, port in enumerate(inputs) if slot not in used],
        "arena": {
            "tensors": _INSTANCE_BYTES,
            "scratch": scratch,
            "scratch_bytes": scratch_bytes,
            "fixed": scratch + _POOL_BYTES,
            "per_thread": scratch_bytes + _WORKER_BYTES,
        },
    }


def _golden_data(ports: Sequence[_Port], arrays: Sequence[NDArray[Any]]) -> tuple[bytes, Mapping[str, object]]:
    """The arrays end to end, with the offset of each and the error allowed in it."""
    contents = bytearray()
    offsets: dict[str, int] = {}
    tolerances: dict[str, float] = {}
    for port, array in zip(ports, arrays, strict=True):
        offsets[port.identifier] = len(contents)
        contents += np.asarray(array, port.dtype).tobytes().ljust(aligned(port.bytes), b"\0")
        values = np.abs(np.asarray(array, np.float64))
        tolerances[port.identifier] = float_tolerance(port.dtype) * float(values[np.isfinite(values)].max(initial=0))
    return bytes(contents), {"offsets": offsets, "tolerances": tolerances}


def _escaped(text: str) -> str:
    """With nothing left that could end a C string or comment, or make a trigraph."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?*' else f"\\{byte:03o}"
        for byte in text.encode(errors="replace")
    )


def _string_literal(text: str) -> str:
    return f'"{_escaped(text)}"'


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(comment=_escaped, string_literal=_string_literal)
