"""A compiled model as text and arrays: what the toolchain turns into a package."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..algebra.sizes import Size
from ..runtime.manifest import Manifest, TensorSpec


@dataclass(frozen=True)
class Kernel:
    """One translation unit, which defines the `afe_kernel` called `name`."""

    name: str
    source: str
    """C that needs at most headers of runtime/c. Equal kernels have equal names and sources, whatever their nodes."""
    blocks: Size
    scratch_bytes: int
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    origins: tuple[tuple[int, str, int], ...] = ()
    """For lines of `source`: the C line, then the ONNX node name and 0, or the Python file and line."""


@dataclass(frozen=True)
class Program:
    manifest: Manifest
    kernels: tuple[Kernel, ...]
    entry_source: str
    """C that includes "afe_runtime.h" and defines the function of each native step."""
    constants: Mapping[str, NDArray[Any]]
    """The arrays of `manifest.weights` by digest, not yet in their layouts."""
    ir: str
    """The tensor-level program, which `interpret` and the CPU stages run."""
    other_sources: Mapping[str, str] = field(default_factory=dict[str, str])
    """As `entry_source`, for the other entry points, by the files' names."""
    files: Mapping[str, bytes] = field(default_factory=dict[str, bytes])
    """What else a package is to hold: the IR of the other entry points, and a tokenizer."""

    @property
    def entry_sources(self) -> dict[str, str]:
        return {"entry.c": self.entry_source, **self.other_sources}
