"""A compiled model, ready to run."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..targets.backend import Backend
from .destinations import Out, deliver, destinations
from .feeds import Feeds, has_shape, ordered, without_mask
from .manifest import Manifest, TensorSpec
from .memory import as_bits, dtype_named, from_bits, is_narrow
from .native import NativeCode, available_cpus, lacking
from .package import Package, read_package
from .sizes import SizeBinder
from .state import Resizer, State, run_interpreted

if TYPE_CHECKING:
    from .interpreter import Interpreter

MAX_THREADS = 1024


@dataclass(frozen=True)
class Timing:
    """The measured time of one kernel launch, or of one CPU stage."""

    stage: int
    kernel: str | None
    """None for a CPU stage."""
    nodes: tuple[str, ...]
    seconds: float


@dataclass
class _Library:
    """The native code, once it is loaded, which the entry points of a package share."""

    code: NativeCode | None = None


class Model:
    """What `afe.compile` and `afe.load` return. It may be used from several threads, and after a fork."""

    def __init__(self, package: Package, threads: int | None = None, entry: str | None = None) -> None:
        self.threads = thread_count(threads)
        self.package = package
        self._library = _Library()
        self._manifest = manifest = package.manifest if entry is None else package.manifest.entry_points[entry]
        self._resizer = Resizer(manifest) if manifest.state else None
        self._input_types = [(tensor.name, tensor.shape, dtype_named(tensor.dtype)) for tensor in manifest.inputs]
        self._binder = SizeBinder(manifest) if manifest.dims else None
        self._input_dims = [dim.name for dim in (*manifest.input_dims, *manifest.state_dims)]
        self._output_slots = _output_slots(manifest)
        self._only_step = _only_step(manifest)
        self._has_narrow_inputs = any(is_narrow(dtype) for _, _, dtype in self._input_types)
        self._has_narrow_outputs = any(is_narrow(dtype_named(tensor.dtype)) for tensor in manifest.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the package, and loads its own library and threads."""
        return Model, (self.package, self.threads, self._manifest.entry)

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def entries(self) -> dict[str, Model]:
        """The package's entry points by name. They share their weights and threads, and take the same states."""
        return {name: self._others.get(name, self) for name in self._entry_names}

    @cached_property
    def _entry_names(self) -> list[str]:
        return list(self.package.manifest.entry_points)

    @cached_property
    def _others(self) -> dict[str, Model]:
        names = [name for name in self._entry_names if name != self._manifest.entry]
        others = {name: Model(self.package, self.threads, name) for name in names}
        for other in others.values():
            other._library = self._library
        return others

    def new_state(self) -> State:
        """A state in which each size is at its least, and every element is zero."""
        if not self._manifest.state:
            raise InputError("the model has no state. Tie an output to an input when you compile it, with `state`")
        return State(self._manifest.state)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.manifest.outputs

    @property
    def runs_here(self) -> bool:
        """Whether this processor has every instruction that the kernels may use."""
        return not lacking(self.manifest.instruction_set, self.manifest.features)

    def __repr__(self) -> str:
        inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (self.inputs, self.outputs))
        return f"<afe.Model {inputs} -> {outputs} for {self.manifest.target}>"

    def run(self, feeds: Feeds, out: Out | None = None, *, state: State | None = None) -> list[NDArray[Any]]:
        """Compute the outputs, in the graph's order. They are new arrays, but for those that `out` gives.

        `out` is a dict of arrays by the outputs' names, or a list with an array or None for each output.
        A model with state updates `state` in place; without one, it starts from a new state and keeps nothing.
        """
        arguments = self._arguments(feeds)
        if state is not None or self._resizer is not None:
            state = self._checked(state)
        sizes = self._sizes(arguments, state)
        if out is None:
            return self._as_outputs(self._run(arguments, sizes, {}, state))
        given = destinations(self.outputs, out, {name: sizes[name] for name in self._input_dims})
        results = self._as_outputs(self._run(arguments, sizes, self._written_in_place(given, arguments), state))
        return [deliver(result, given[n]) if n in given else result for n, result in enumerate(results)]

    def interpret(self, feeds: Feeds, *, state: State | None = None) -> list[NDArray[Any]]:
        """As `run`, but on the interpreter, which works on any processor."""
        arguments = self._arguments(feeds)
        if state is not None or self._resizer is not None:
            state = self._checked(state)
        results = run_interpreted(
            self._interpreter.call, self._manifest, arguments, self._sizes(arguments, state), state
        )
        return self._as_outputs(results)

    def named_results(self, feeds: Feeds, interpret: bool = False) -> dict[str, NDArray[Any]]:
        """The results of `run` or of `interpret`, by the outputs' names."""
        results = self.interpret(feeds) if interpret else self.run(feeds)
        return {tensor.name: result for tensor, result in zip(self.outputs, results, strict=True)}

    def profile(self, feeds: Feeds, runs: int = 10) -> list[Timing]:
        """The median time of each kernel launch and CPU stage over some runs, in the order of the stages."""
        if runs < 1:
            raise InputError(f"a profile needs at least one run, not {runs}")
        places = [(call.stage, call.kernel, call.nodes) for call in self.manifest.calls]
        places += [
            (stage.stage, None, stage.nodes) for stage in self.manifest.stages if stage.backend == Backend.CPU.value
        ]
        seconds = np.zeros((runs, len(places)))
        self.run(feeds)
        for row in seconds:
            arguments = self._arguments(feeds)
            state = None if self._resizer is None else self.new_state()
            self._run(arguments, self._sizes(arguments, state), {}, state, row)
        timings = [Timing(*place, median) for place, median in zip(places, np.median(seconds, 0).tolist(), strict=True)]
        return sorted(timings, key=lambda timing: timing.stage)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the package. An earlier one is replaced in one step; any other folder with files in it is refused."""
        self.package.save(Path(path))

    @cached_property
    def _interpreter(self) -> Interpreter:
        from .interpreter import load_program

        return load_program(self.package.ir_of(self._manifest.entry), self.package.constant)

    def native_code(self) -> NativeCode:
        """The library. It is loaded on first use, so a model for another processor can be saved and interpreted."""
        code = self._library.code
        if code is None or code.is_inherited:
            code = self._library.code = NativeCode(self.package, self.threads)
        return code

    def _checked(self, state: object) -> State:
        """The state that a run is given, or else a new one."""
        if state is None or self._resizer is None:
            return self.new_state()
        if not isinstance(state, State):
            raise InputError(f"a state must come from the model's new_state(), and cannot be a {type(state).__name__}")
        state.address_for(self._manifest.state)
        self._resizer.check(state)
        return state

    def _arguments(self, feeds: Feeds) -> list[NDArray[Any]]:
        """The feeds in order, as the IR holds them. Those that are just right take a quick way past `ordered`."""
        if hasattr(feeds, "keys") and len(feeds) == len(self._input_types) and not self._has_narrow_inputs:
            arrays: list[NDArray[Any]] = []
            for name, shape, dtype in self._input_types:
                array: Any = feeds.get(name)
                is_dense = array.__class__ is np.ndarray and array.flags.carray
                if not (is_dense and array.dtype == dtype and (array.shape == shape or has_shape(array, shape))):
                    break
                arrays.append(array)
            else:
                return arrays
        if self._manifest.language is not None:
            feeds = without_mask(feeds)
        return [as_bits(array) for array in ordered(self.inputs, feeds)]

    def _sizes(self, arguments: list[NDArray[Any]], state: State | None) -> dict[str, int]:
        """The dims' values at the start of a run. Raises `SizeError` if the model cannot take these shapes."""
        if self._binder is None:
            return {}
        return self._binder.bind(tuple([array.shape for array in arguments]), {} if state is None else state.sizes)

    def _written_in_place(
        self, given: Mapping[int, NDArray[Any]], arguments: list[NDArray[Any]]
    ) -> dict[int, NDArray[Any]]:
        """Those of the caller's arrays that kernels can write to, by slot. Kernels' results overlap no input."""
        in_place: dict[int, NDArray[Any]] = {}
        for position, array in given.items():
            slot, is_fresh = self._output_slots[position]
            if is_fresh and not any(np.may_share_memory(array, argument) for argument in arguments):
                in_place[slot] = as_bits(array)
        return in_place

    def _as_outputs(self, results: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """The program's results, in the types that the user sees."""
        if not self._has_narrow_outputs:
            return results
        return [from_bits(result, tensor.dtype) for result, tensor in zip(results, self.outputs, strict=True)]

    def _run(
        self,
        slots: list[NDArray[Any]],
        sizes: dict[str, int],
        given: Mapping[int, NDArray[Any]],
        state: State | None,
        seconds: NDArray[np.float64] | None = None,
    ) -> list[NDArray[Any]]:
        """Run the steps on slots that hold the inputs. `given` has the caller's arrays for some later slots.

        `seconds` gets the time of each call, then each CPU stage.
        """
        manifest, code = self._manifest, self.native_code()
        address, resized = None, {}
        if state is not None and self._resizer is not None:
            address, resized = state.address_for(manifest.state), self._resizer.after(sizes)
        workspace = code.acquire()
        workspace.context.seconds = None if seconds is None else seconds.ctypes.data
        cpu_stage = len(manifest.calls)
        try:
            if self._only_step is not None:
                by_position = given and {slot - len(slots): array for slot, array in given.items()}
                results = code.steps[self._only_step](workspace, slots, sizes, by_position, address)
                if state is not None:
                    state.sizes.update(resized)
                return results
            for step in manifest.steps:
                arguments = [slots[slot] for slot in step.arguments]
                if step.native:
                    by_position = given and {slot - len(slots): array for slot, array in given.items()}
                    slots += code.steps[step.function](workspace, arguments, sizes, by_position)
                    continue
                start = time.perf_counter()
                results = self._interpreter.call(step.function, arguments, sizes)
                slots += [
                    np.require(result, dtype_named(tensor.dtype), ["C", "A"])
                    for result, tensor in zip(results, step.results, strict=True)
                ]
                if seconds is not None:
                    seconds[cpu_stage] = time.perf_counter() - start
                cpu_stage += 1
        finally:
            code.release(workspace)
        return [slots[slot] if fresh else slots[slot].copy() for slot, fresh in self._output_slots]


def _only_step(manifest: Manifest) -> str | None:
    """The native function, if a run is one call of it on the inputs and the outputs. With state it always is."""
    if len(manifest.steps) != 1:
        return None
    (step,), inputs = manifest.steps, len(manifest.inputs)
    slots = (*step.arguments, *manifest.output_slots)
    is_whole = len(step.arguments) == inputs and slots == tuple(range(inputs + len(step.results)))
    return step.function if step.native and is_whole else None


def _output_slots(manifest: Manifest) -> list[tuple[int, bool]]:
    """Each output's slot, and whether its array is sure to share memory with nothing, and so needs no copy.

    That holds only for a kernel's result that is returned once.
    """
    is_from_kernel = [False for _ in manifest.inputs] + [step.native for step in manifest.steps for _ in step.results]
    uses = Counter(manifest.output_slots)
    return [(slot, is_from_kernel[slot] and uses[slot] == 1) for slot in manifest.output_slots]


def thread_count(threads: object) -> int:
    """The `threads` that a user gave, checked. None means every CPU that the process may use."""
    if threads is None:
        return min(available_cpus(), MAX_THREADS)
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise InputError(f"the number of threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def load(path: str | os.PathLike[str], threads: int | None = None, *, share_weights: bool = True) -> Model:
    """Load a package, and check that it is whole and can run here. By default it uses every CPU that it may.

    With `share_weights`, all processes that load the same weights map one copy of them.
    """
    model = Model(read_package(Path(path), share_weights), threads)
    model.native_code()
    return model
