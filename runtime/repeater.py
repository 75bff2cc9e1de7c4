"""Running an entry point again and again on the same arrays and one state, with as little Python as can be.

A language model's step streams its weights through every cache, so whatever Python does between two steps runs from
memory, ten times as slowly as usual.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..algebra.sizes import Dim, OpenSize, Size, parse_size
from .memory import address_of, dtype_named
from .model import Model
from .state import State


class Repeater:
    """Each call is a `Model.run` from `inputs` into `outputs`, whose shapes must be fixed. Fill the inputs in place."""

    def __init__(self, model: Model, state: State):
        manifest = model.manifest
        self._model, self._state, self._function = model, state, manifest.steps[0].function
        self.inputs = {tensor.name: np.zeros(tensor.shape, dtype_named(tensor.dtype)) for tensor in manifest.inputs}
        self.outputs = [np.zeros(tensor.shape, dtype_named(tensor.dtype)) for tensor in manifest.outputs]
        dims, formulas = manifest.variables, dict(manifest.resizes)
        self._is_direct = dims == manifest.state_dims and formulas.keys() <= {dim.name for dim in dims}
        """Whether the state's sizes are all that the kernels need, and all that they change."""
        self._names = [dim.name for dim in dims]
        self._sizes = (ctypes.c_int64 * len(dims))()
        pointers = [*map(address_of, (*self.inputs.values(), *self.outputs)), state.address_for(manifest.state)]
        self._io = struct.pack(f"{len(pointers) + 1}P", *pointers, ctypes.addressof(self._sizes))

        after = [parse_size(formulas[dim.name]) if dim.name in formulas else dim.size for dim in dims]
        ranges = [(size, dim.low, dim.high) for dim, new in zip(dims, after, strict=True) for size in (dim.size, new)]
        conditions = [stored.parsed for stored in manifest.conditions]
        ranges += [(each.size, 0, 0 if each.is_equality else each.size.bounds[1]) for each in conditions]
        self._sizes_after = _as_function(dims, after, ranges)

    def __call__(self) -> None:
        sizes = self._state.sizes
        if self._is_direct and (after := self._sizes_after(*(before := [sizes[name] for name in self._names]))):
            self._sizes[:] = before
            self._model.native_code().enter(self._function, self._io)
            sizes.update(zip(self._names, after, strict=True))
        else:  # This also says what is wrong with the sizes.
            self._model.run(self.inputs, self.outputs, state=self._state)


def _as_function(
    dims: Sequence[Dim], sizes: Sequence[Size], ranges: Sequence[tuple[Size, int, int]]
) -> Callable[..., Any]:
    """A function from the dims' values to some sizes, or to False unless other sizes are within their ranges."""

    def text(size: Size) -> str:
        return size.format(lambda dim: f"d{dims.index(dim)}") if isinstance(size, OpenSize) else str(int(size))

    tests = [f"{int(low)} <= {text(size)} <= {int(high)}" for size, low, high in ranges]
    result = f"[{', '.join(map(text, sizes))}]"
    parameters = ", ".join(text(dim.size) for dim in dims)
    return eval(f"lambda {parameters}: {' and '.join([*tests, result])}")  # The text has only numbers and arithmetic.
