"""Calling compiled code: its library, its threads and its working memory."""

import _ctypes
import ctypes
import math
import os
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algebra.conditions import check_size_from_data
from ..algebra.sizes import Size, dims_in
from ..errors import InputError, PackageError
from ..targets.cpu import INSTRUCTION_SETS
from ..targets.host import missing_features
from .cgroups import cpu_quota
from .manifest import Manifest, Step
from .memory import address_of, aligned, allocate, dtype_named
from .mla import fault
from .package import LIBRARY, WEIGHTS, Package
from .signals import Poll, SignalWatch
from .sizes import REMEMBERED_SHAPES, Shape, room_for, shape_at

_BAD_SIZE = 3
"""`AFE_BAD_SIZE` of afe_runtime.h."""


def available_cpus() -> int:
    """The CPUs that this process may use, within a container's quota."""
    count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = len(os.sched_getaffinity(0))
    return min(count, cpu_quota() or count)


def lacking(instruction_set: str, features: Sequence[str] = ()) -> list[str]:
    """What this processor lacks to run code for an instruction set that may also use `features`."""
    isa = INSTRUCTION_SETS.get(instruction_set)
    if isa is None:
        return [instruction_set]
    return missing_features(isa) or missing_features(replace(isa, features=tuple(features)))


def check_processor(instruction_set: str, features: Sequence[str] = ()) -> None:
    """Refuse code that would stop this process with an illegal instruction."""
    if missing := lacking(instruction_set, features):
        raise PackageError(
            f"this code was built for {instruction_set}, and this processor lacks {', '.join(missing)}. "
            "Compile it again on this machine with the target 'host' and no $CFLAGS, or use the interpreter"
        )


def open_library(contents: bytes) -> ctypes.CDLL:
    """Load a private copy. The system would take a path that it has seen for the library that was there before."""
    try:
        with tempfile.NamedTemporaryFile(prefix=f"afe-{os.urandom(8).hex()}-", suffix=".so", delete=False) as file:
            file.write(contents)
        try:
            return ctypes.CDLL(file.name)
        finally:
            with suppress(PermissionError):  # Windows keeps a library's file for as long as it is loaded.
                Path(file.name).unlink()
    except OSError as error:
        raise PackageError(
            f"cannot load the compiled code: {error}. It must be built for this system, "
            "and $TMPDIR must be a folder from which programs may run"
        ) from error


def _close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
        with suppress(OSError):
            Path(library._name).unlink()
    else:
        _ctypes.dlclose(library._handle)


def start_pool(owner: object, library: ctypes.CDLL, threads: int) -> int | None:
    """Start the library's thread pool. It stops, and the library closes, when `owner` is collected."""
    library.afe_pool_bytes.restype = ctypes.c_size_t
    library.afe_pool_start.restype = ctypes.c_void_p
    memory = allocate(library.afe_pool_bytes(threads))
    pool = library.afe_pool_start(ctypes.c_void_p(memory.ctypes.data), threads)

    def stop() -> None:
        library.afe_pool_stop(ctypes.c_void_p(pool))
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(memory))
        _close_library(library)

    # Not at exit, when a daemon thread may still be in a kernel. The workers then outlive the interpreter,
    # so they get a reference to their memory that its shutdown does not drop.
    weakref.finalize(owner, stop).atexit = False
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    return pool


class RunContext(ctypes.Structure):
    """`afe_context` of afe_runtime.h."""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("arena", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_size_t),
        ("pool", ctypes.c_void_p),
        ("seconds", ctypes.c_void_p),
        ("failed_call", ctypes.c_int32),
        ("poll", Poll),
        ("next_poll", ctypes.c_double),
    )


class Workspace:
    """The memory of one run at a time."""

    def __init__(self, package: Package, threads: int, pool: int | None) -> None:
        scratch_bytes = aligned(package.manifest.scratch_bytes)
        self.arena = allocate(package.manifest.arena_bytes)
        self.scratch = allocate(scratch_bytes * threads)
        self.signals = SignalWatch()
        self.context = RunContext(
            weights=package.files[WEIGHTS].ctypes.data,
            arena=self.arena.ctypes.data,
            scratch=self.scratch.ctypes.data,
            scratch_bytes=scratch_bytes,
            pool=pool,
            poll=self.signals.poll,
        )
        self.address = ctypes.addressof(self.context)


class NativeStep:
    """One entry function of a library."""

    def __init__(self, library: ctypes.CDLL, step: Step, manifest: Manifest):
        self._library, self._calls = library, manifest.calls
        self._entry = library[step.function]
        self._entry.argtypes = (ctypes.c_void_p, ctypes.c_void_p)
        self._dims = manifest.variables
        self._results = [(tensor.sizes, dtype_named(tensor.dtype)) for tensor in step.results]
        self._types = [(tensor.shape, dtype_named(tensor.dtype)) for tensor in step.results]
        given = [*manifest.input_dims, *manifest.state_dims]
        used = dims_in(size for sizes, _ in self._results for size in sizes)
        self._given_dims = [dim.name for dim in used if dim in given]
        self._rooms = lru_cache(REMEMBERED_SHAPES)(partial(_rooms, self._results, self._given_dims))
        self._has_sizes_from_data = len(self._dims) > len(given)
        pointers = len(step.arguments) + len(step.results) + bool(manifest.state) + bool(self._dims)
        self._pack_pointers, self._sizes = struct.Struct(f"{pointers}P").pack, ctypes.c_int64 * len(self._dims)

    def __call__(
        self,
        workspace: Workspace,
        arguments: Sequence[NDArray[Any]],
        values: dict[str, int],
        given: Mapping[int, NDArray[Any]],
        state: int | None = None,
    ) -> list[NDArray[Any]]:
        """Compute the results, of which some may be `given` arrays, by position. `state` is the address of its memory.

        `values` has those of all the dims, and gets the ones that this step takes from data.
        """
        types = self._rooms(*[values[name] for name in self._given_dims]) if values else self._types
        if given:
            results = [given[n] if n in given else np.empty(*type) for n, type in enumerate(types)]
        else:
            results = [*starmap(np.empty, types)]
        pointers = [*map(address_of, arguments), *map(address_of, results)]
        if state is not None:
            pointers.append(state)
        slots: Any = ()
        if values:
            slots = self._sizes(*values.values())
            pointers.append(ctypes.addressof(slots))
        if status := self._entry(workspace.address, self._pack_pointers(*pointers)):
            if status == _BAD_SIZE:
                for dim, value in zip(self._dims, slots, strict=True):
                    check_size_from_data(dim, value)
            raise self._failure(workspace)
        if not self._has_sizes_from_data:
            return results
        values.update(zip(values, slots, strict=True))
        shapes = [shape_at(sizes, values) for sizes, _ in self._results]
        return list(map(_start_of, results, shapes))

    def enter(self, workspace: Workspace, io: bytes) -> None:
        if self._entry(workspace.address, io):
            raise self._failure(workspace)

    def _failure(self, workspace: Workspace) -> BaseException:
        """Why the function stopped early."""
        if workspace.signals.raised:
            return workspace.signals.raised[0]
        if reason := fault(self._library):
            return PackageError(f"the accelerator refused its program: {reason}")
        nodes = ", ".join(map(repr, self._calls[int(workspace.context.failed_call)].nodes))
        return InputError(f"an index is out of range in node {nodes}. Check the inputs that it is computed from")


def _rooms(
    results: Sequence[tuple[Sequence[Size], np.dtype[Any]]], names: Sequence[str], *values: int
) -> list[tuple[Shape, np.dtype[Any]]]:
    """The shape and type to allocate for each result, given the values of the dims that are known before the run."""
    known = dict(zip(names, values, strict=True))
    return [(room_for(sizes, known), dtype) for sizes, dtype in results]


def _start_of(room: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """The dense array of this shape that lies at the start of a larger one."""
    return room if room.shape == shape else room.reshape(-1)[: math.prod(shape)].reshape(shape)


class NativeCode:
    """A package's library, with one thread pool. Runs that overlap share the pool, but each has its own workspace."""

    def __init__(self, package: Package, threads: int) -> None:
        check_processor(package.manifest.instruction_set, package.manifest.features)
        self._package, self._threads = package, threads
        self.library = open_library(package.files[LIBRARY].tobytes())
        self._pool = start_pool(self, self.library, threads)
        self.is_inherited = False
        """Whether it was loaded before a fork, which its threads do not survive."""
        self._main_thread = threading.main_thread().ident
        _LOADED.add(self)
        self.steps = {
            step.function: NativeStep(self.library, step, manifest)
            for manifest in package.manifest.entry_points.values()
            for step in manifest.steps
            if step.native
        }
        self._idle: list[Workspace] = []

    def acquire(self) -> Workspace:
        """A workspace for one run on this thread."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self._package, self._threads, self._pool)
        handles_signals = threading.get_ident() == self._main_thread
        workspace.context.next_poll = 0 if handles_signals else math.inf
        return workspace

    def enter(self, function: str, io: bytes) -> None:
        """Call an entry function that takes no sizes from data, with its pointers ready."""
        workspace = self.acquire()
        workspace.context.seconds = None
        try:
            self.steps[function].enter(workspace, io)
        finally:
            self.release(workspace)

    def release(self, workspace: Workspace) -> None:
        """Keep a workspace for the next run, unless its watch for signals is spent."""
        if not workspace.signals.raised:
            self._idle.append(workspace)


_LOADED = weakref.WeakSet[NativeCode]()


def _after_fork() -> None:
    for code in _LOADED:
        code.is_inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
