"""The entry points of standalone C: the arguments of each one's function, and the calls that it makes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algebra.sizes import Size, greatest, product
from ..dialects.common.state import MAIN
from ..runtime.feeds import shape_text
from ..runtime.manifest import Manifest, TensorSpec
from ..runtime.memory import FRACTION_BITS, aligned, dtype_named, float_tolerance
from ..runtime.sizes import sizes_in
from .c_sizes import CSizes

_MOST_NAME_LETTERS = 40


@dataclass(frozen=True)
class Port:
    """An input or output, as an argument of a C function."""

    tensor: TensorSpec
    identifier: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_named(self.tensor.dtype)

    @property
    def elements(self) -> int:
        """The most that it can have."""
        return prod(self.bounds)

    @property
    def bounds(self) -> list[int]:
        return list(map(greatest, self.tensor.sizes))

    @property
    def actual_bytes(self) -> Size:
        return product(self.tensor.sizes) * self.dtype.itemsize

    @property
    def shape_text(self) -> str:
        return f"[{shape_text(self.tensor).strip('(,)')}]"

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def fraction_bits(self) -> int:
        return FRACTION_BITS.get(self.tensor.dtype, 0)

    @property
    def c_type(self) -> str:
        """The C type of an element. One that C lacks is passed as its bits."""
        if self.dtype.kind in "iu":
            return f"{self.dtype.name}_t"
        return {"float32": "float", "float64": "double"}.get(self.dtype.name, f"uint{8 * self.dtype.itemsize}_t")

    @property
    def typed_array(self) -> str:
        """The JavaScript class that holds the elements."""
        name = {"float": "float32", "double": "float64"}.get(self.c_type, self.c_type.removesuffix("_t")).capitalize()
        return f"Big{name}Array" if name.endswith(("Int64", "Uint64")) else f"{name}Array"


def _ports(role: str, tensors: Sequence[TensorSpec]) -> list[Port]:
    """The inputs or outputs with their C names, which are numbered if they would not be distinct as macros."""
    words = [re.sub(r"[^a-z0-9]+", "_", tensor.name.lower())[:_MOST_NAME_LETTERS].strip("_") for tensor in tensors]
    if len(set(words)) == len(words):
        identifiers = [f"{role}_{word}" for word in words]
    else:
        identifiers = [f"{role}{number}_{word}" for number, word in enumerate(words)]
    return list(map(Port, tensors, identifiers))


class CEntry:
    """One run function. Each slot has an address: an argument if it can, else a place behind the model's own arena."""

    def __init__(self, manifest: Manifest, first_call: int):
        self.manifest, self.first_call = manifest, first_call
        self.suffix = "" if manifest.entry == MAIN else f"_{manifest.entry}"
        self.inputs, self.outputs = _ports("in", manifest.inputs), _ports("out", manifest.outputs)
        self.ports = [*self.inputs, *self.outputs]
        self.open_outputs = [port for port in self.outputs if port.tensor.formulas]
        self.sizes = CSizes(manifest)
        self.tensor_bytes = aligned(manifest.arena_bytes)
        self.steps: list[tuple[str, list[str]]] = []
        """Each function, and the C for the pointers that it takes."""
        addresses = self._plan_steps()
        sources = zip(self.outputs, (addresses[slot] for slot in manifest.output_slots), strict=True)
        self.copies = [(port, source) for port, source in sources if source != port.identifier]
        used = {*manifest.output_slots, *(slot for step in manifest.steps for slot in step.arguments)}
        self.unused = [port for slot, port in enumerate(self.inputs) if slot not in used]

    def _plan_steps(self) -> list[str]:
        """Returns the address of each slot."""
        manifest = self.manifest
        first_output: dict[int, Port] = {}
        for slot, port in zip(manifest.output_slots, self.outputs, strict=True):
            first_output.setdefault(slot, port)
        addresses = [f"(void *){port.identifier}" for port in self.inputs]
        for step in manifest.steps:
            pointers = [addresses[slot] for slot in step.arguments]
            for slot, tensor in enumerate(step.results, len(addresses)):
                if slot in first_output:
                    addresses.append(first_output[slot].identifier)
                else:
                    addresses.append(f"context->arena + {self.tensor_bytes}")
                    self.tensor_bytes += aligned(Port(tensor, "").bytes)
                pointers.append(addresses[slot])
            if manifest.state:
                pointers.append("(uint8_t *)state + STATE_OFFSET")
            if manifest.dims:
                pointers.append("sizes")
            self.steps.append((step.function, pointers))
        return addresses

    def signature(self, prefix: str) -> str:
        parameters = [f"{prefix}_instance *instance"]
        if self.manifest.state:
            parameters.append(f"{prefix}_state *state")
        parameters += [f"int64_t {name}" for name in self.sizes.arguments]
        parameters += [f"const {port.c_type} *{port.identifier}" for port in self.inputs]
        parameters += [f"{port.c_type} *{port.identifier}" for port in self.outputs]
        parameters += [f"int64_t *shape_{port.identifier}" for port in self.open_outputs]
        return f"int {prefix}_run{self.suffix}({', '.join(parameters)})"


def c_entries(manifest: Manifest) -> dict[str, CEntry]:
    """The package's entry points by name. Their calls are numbered on from one to the next."""
    entries: dict[str, CEntry] = {}
    calls = 0
    for name, own in manifest.entry_points.items():
        entries[name] = CEntry(own, calls)
        calls += len(own.calls)
    return entries


class GoldenRun:
    """One run of the self-test. Its inputs and the outputs that it expects are added to `data`, end to end."""

    def __init__(self, entry: CEntry, arrays: Sequence[NDArray[Any]], data: bytearray, least_tolerance: float):
        self.entry = entry
        self.offsets: dict[str, int] = {}
        self.tolerances: dict[str, float] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for port, array in zip(entry.ports, arrays, strict=True):
            self.offsets[port.identifier], self.shapes[port.identifier] = len(data), np.shape(array)
            elements = np.asarray(array, port.dtype).tobytes()
            data += elements.ljust(aligned(len(elements)), b"\0")
            values = np.abs(np.asarray(array, np.float64))
            largest = float(values[np.isfinite(values)].max(initial=0))
            self.tolerances[port.identifier] = max(float_tolerance(port.dtype), least_tolerance) * largest
        self.sizes = sizes_in(entry.manifest, {port.tensor.name: self.shapes[port.identifier] for port in entry.inputs})
