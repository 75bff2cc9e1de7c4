"""The run-time sizes of a package: their values in one run, and values to try it at."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..algebra.conditions import SEED, bind_sizes, new_seed
from ..algebra.sizes import Dim, Size, dims_in, greatest, value_at
from ..errors import InputError
from .manifest import Manifest, TensorSpec

Shape = tuple[int, ...]

REMEMBERED_SHAPES = 256
_FARTHEST_TRIED = 4096
"""How far from the wanted value `example_sizes` looks for one that the graph can take."""


class SizeBinder:
    """Checks the shapes of a run's inputs, and gives the dims their values."""

    def __init__(self, manifest: Manifest):
        self._inputs = [(tensor.name, tensor.sizes) for tensor in manifest.inputs]
        self._conditions = [condition.parsed for condition in manifest.conditions]
        self._least = {dim.name: dim.low for dim in manifest.variables}
        self._state_dims = [dim.name for dim in manifest.state_dims]
        self._checked = lru_cache(REMEMBERED_SHAPES)(self._check)

    def bind(self, shapes: tuple[Shape, ...], of_state: Mapping[str, int]) -> dict[str, int]:
        """Each dim's value, in the manifest's order. Those that come from data start at their least."""
        values = self._least | self._checked(shapes, *map(of_state.__getitem__, self._state_dims))
        if SEED.name in values:
            values[SEED.name] = new_seed()
        return values

    def _check(self, shapes: tuple[Shape, ...], *of_state: int) -> dict[str, int]:
        return bind_sizes(self._inputs, shapes, self._conditions, zip(self._state_dims, of_state, strict=True))


def shape_at(sizes: Sequence[Size], values: Mapping[str, int]) -> Shape:
    return tuple(value_at(size, values) for size in sizes)


def room_for(sizes: Sequence[Size], known: Mapping[str, int]) -> Shape:
    """The shape, at its greatest along each axis that depends on a dim whose value is not known."""
    return tuple(
        value_at(size, known) if all(dim.name in known for dim in dims_in([size])) else greatest(size) for size in sizes
    )


def inputs_at(manifest: Manifest, values: Mapping[str, int]) -> list[TensorSpec]:
    """The inputs, with the shapes that they have for these values of the dims."""
    return [TensorSpec(tensor.name, shape_at(tensor.sizes, values), tensor.dtype) for tensor in manifest.inputs]


def sizes_in(manifest: Manifest, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The values that the shapes of some of the inputs give their dims."""
    inputs = [tensor for tensor in manifest.inputs if tensor.name in shapes and tensor.formulas]
    return bind_sizes([(tensor.name, tensor.sizes) for tensor in inputs], [shapes[tensor.name] for tensor in inputs])


def sizes_text(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def example_sizes(manifest: Manifest, given: Mapping[str, int] | None = None, height: float = 0.5) -> dict[str, int]:
    """A value for each dim of the inputs, which suits the graph and those that are `given`.

    `height` says where in its range, on a logarithmic scale: 0 is the least value, and 1 the greatest.
    """
    values, dims = dict(given or {}), manifest.input_dims
    names = [dim.name for dim in dims]
    if unknown := [name for name in values if name not in names]:
        raise InputError(f"the inputs have no run-time size named {unknown[0]!r}; they have {names or 'none'}")
    conditions = [condition.parsed for condition in manifest.conditions]
    for dim in dims:
        if dim.name in values:
            if not dim.low <= values[dim.name] <= dim.high:
                allowed = f"the model was compiled for {dim.low} to {dim.high}"
                raise InputError(f"{dim.name} is {values[dim.name]}, but {allowed}")
            continue
        known = {*values, dim.name}
        decided = [condition for condition in conditions if known.issuperset(d.name for d in condition.size.dims)]
        candidates = _nearest_first(dim, height)
        suitable = (value for value in candidates if all(c.holds(values | {dim.name: value}) for c in decided))
        values[dim.name] = next(suitable, candidates[0])  # If none suits, the run says why.
    return values


def _nearest_first(dim: Dim, height: float) -> list[int]:
    wanted = round((dim.low + 1) ** (1 - height) * (dim.high + 1) ** height) - 1
    nearby = range(max(dim.low, wanted - _FARTHEST_TRIED), min(dim.high, wanted + _FARTHEST_TRIED) + 1)
    return sorted(nearby, key=lambda value: abs(value - wanted))
