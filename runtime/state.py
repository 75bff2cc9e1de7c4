"""The state of a model: what it remembers from one run to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algebra.sizes import Dim, parse_size, value_at
from ..algebra.state import StateTensor, state_dims
from ..errors import InputError, SizeError
from .manifest import Manifest
from .memory import aligned, allocate, dtype_named


def state_bytes(tensors: Sequence[StateTensor]) -> int:
    """The size of the block that holds them."""
    ends = (tensor.offset + aligned(prod(tensor.room) * dtype_named(tensor.dtype).itemsize) for tensor in tensors)
    return max(ends, default=0)


class State:
    """The tensors that a model's runs read and update in place. `Model.new_state` makes one.

    It serves one run at a time. `state[name]` is a view of a tensor, and `copy.copy(state)` goes on by itself.
    """

    def __init__(self, tensors: tuple[StateTensor, ...]) -> None:
        self._tensors = tensors
        # A cache seldom fills its room, and only on small pages does the rest take no memory.
        self._memory = allocate(state_bytes(tensors), is_sparse=True)
        self._address: int = self._memory.ctypes.data
        self.sizes: dict[str, int] = {dim.name: dim.low for dim in state_dims(tensors)}
        """The present value of each size that varies, such as the length of a cache."""
        self.pending: list[int] = []
        """The tokens that `generate` has made, and that the model is yet to read."""

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {tensor.name: self[tensor.name] for tensor in self._tensors}
        return _restored, (self._tensors, dict(self.sizes), list(self.pending), arrays)

    def __repr__(self) -> str:
        return f"<afe.State of {len(self._tensors)} tensors, with sizes {self.sizes}>"

    def __getitem__(self, name: str) -> NDArray[Any]:
        tensor = next((tensor for tensor in self._tensors if tensor.name == name), None)
        if tensor is None:
            raise InputError(f"the state has no tensor {name!r}. It has {[tensor.name for tensor in self._tensors]}")
        room = np.frombuffer(self._memory, dtype_named(tensor.dtype), prod(tensor.room), tensor.offset)
        return room.reshape(tensor.room)[(*(slice(value_at(size, self.sizes)) for size in tensor.sizes), ...)]

    def reset(self) -> None:
        """Make it as new: each size is at its least, and every element is zero."""
        self.sizes, self.pending = {dim.name: dim.low for dim in state_dims(self._tensors)}, []
        for tensor in self._tensors:
            if not tensor.starts_empty:
                self[tensor.name][...] = 0

    def address_for(self, tensors: tuple[StateTensor, ...]) -> int:
        """Where its memory is, for a model whose state has these tensors."""
        if tensors is not self._tensors:
            if tensors != self._tensors:
                raise InputError("this state belongs to another model. Make one with this model's new_state()")
            self._tensors = tensors
        return self._address


def _restored(
    tensors: tuple[StateTensor, ...], sizes: dict[str, int], pending: list[int], arrays: Mapping[str, NDArray[Any]]
) -> State:
    state = State(tensors)
    state.sizes, state.pending = sizes, pending
    for name, array in arrays.items():
        state[name][...] = array
    return state


class Resizer:
    """Works out the state's sizes after a run of one entry point."""

    def __init__(self, manifest: Manifest):
        formulas = dict(manifest.resizes)
        self._dims: list[Dim] = state_dims(manifest.state)
        self._changes = [(dim, parse_size(formulas[dim.name])) for dim in self._dims if dim.name in formulas]

    def check(self, state: State) -> None:
        """Refuse sizes that the kernels have no room for, as a user may have set them."""
        for dim in self._dims:
            if not dim.low <= state.sizes[dim.name] <= dim.high:
                value = state.sizes[dim.name]
                raise SizeError(f"the state's {dim.name} is {value}, but must be from {dim.low} to {dim.high}")

    def after(self, values: Mapping[str, int]) -> dict[str, int]:
        """The sizes that change in a run whose dims have these values. Raises `SizeError` if one would not fit."""
        sizes: dict[str, int] = {}
        for dim, formula in self._changes:
            size = sizes[dim.name] = value_at(formula, values)
            if not dim.low <= size <= dim.high:
                raise SizeError(
                    f"this run would take the state's {dim.name} from {values.get(dim.name, 'its value')} to {size}, "
                    f"but it has room for {dim.low} to {dim.high}. Reset the state, or compile with more room"
                )
        return sizes


def run_interpreted(
    call: Callable[[str, Sequence[Any], dict[str, int]], list[Any]],
    manifest: Manifest,
    inputs: Sequence[NDArray[Any]],
    sizes: dict[str, int],
    state: State | None,
) -> list[NDArray[Any]]:
    """The outputs that an interpreter's `call` gives for an entry point. The state, if there is one, is updated."""
    if state is None:
        return [np.array(result, order="C") for result in call("main", inputs, sizes)]
    resized = Resizer(manifest).after(sizes)
    arguments = [*inputs, *(state[name] for name in manifest.reads)]
    results = [np.array(result, order="C") for result in call("main", arguments, sizes)]
    state.sizes.update(resized)
    for name, result in zip(manifest.writes, results[len(manifest.outputs) :], strict=True):
        state[name][...] = result
    return results[: len(manifest.outputs)]
