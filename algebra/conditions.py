"""What a model asks of its run-time sizes, and the check of a call's arrays against it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import SystemRandom
from typing import Any

import numpy as np

from ..errors import SizeError
from .sizes import MOST_POINTS, Dim, OpenSize, Size, value_at

SEED = Dim("afe_random_seed", 0, 2**31 - 1)
"""What a model's random numbers follow from. It is no size, but the caller passes it among them, anew for each run."""


UNPADDED = "afe_unpadded"
"""Begins the name of a dim that is 0 if a mask covers all the tokens in the state and all the new ones."""


def new_seed() -> int:
    return SystemRandom().randint(SEED.low, SEED.high)


@dataclass(frozen=True)
class Condition:
    """Something that the graph needs and the ranges do not prove: that `size` is 0, or that it is not negative."""

    size: OpenSize
    is_equality: bool
    reason: str
    """Which node needs it, and what, in words."""

    def holds(self, values: Mapping[str, Any]) -> Any:
        """Whether it holds for the dims' values, which may be arrays."""
        value = value_at(self.size, values)
        return value == 0 if self.is_equality else value >= 0


def is_implied(condition: Condition, known: Iterable[Condition]) -> bool:
    """Whether a condition is sure to hold if some others do. One on a single dim is tried at each value."""
    dim, *other_dims = condition.size.dims
    alike = [other for other in known if other.size.dims == condition.size.dims]
    if other_dims or dim.high - dim.low > MOST_POINTS:
        return any((other.size, other.is_equality) == (condition.size, condition.is_equality) for other in alike)
    values = np.arange(dim.low, dim.high + 1)
    for other in alike:
        values = values[other.holds({dim.name: values})]
    return bool(np.all(condition.holds({dim.name: values})))


def bind_sizes(
    inputs: Iterable[tuple[str, Sequence[Size]]],
    shapes: Iterable[Sequence[int]],
    conditions: Iterable[Condition] = (),
    of_state: Iterable[tuple[str, int]] = (),
) -> dict[str, int]:
    """The value of each dim of some named inputs, for arrays of these shapes. Raises `SizeError` on a misfit."""
    values = dict(of_state)
    places = dict.fromkeys(values, "the state's size")
    for (name, sizes), shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(sizes):
            raise SizeError(f"input {name!r} must have {len(sizes)} axes, not {len(shape)}")
        for axis, (size, actual) in enumerate(zip(sizes, shape, strict=True)):
            if not isinstance(size, OpenSize):
                if actual != size:
                    raise SizeError(f"{_place(name, axis)} is {actual}, but must be {size}")
                continue
            dim = size.dims[0]
            if dim.name not in values:
                if not dim.low <= actual <= dim.high:
                    allowed = f"the model was compiled for {dim.name} from {dim.low} to {dim.high}"
                    raise SizeError(f"{_place(name, axis)} is {actual}, but {allowed}", dim.name, actual)
                values[dim.name], places[dim.name] = actual, _place(name, axis)
            elif actual != values[dim.name]:
                other = f"{places[dim.name]}, which is {values[dim.name]}"
                raise SizeError(f"{_place(name, axis)} is {actual}, but must equal {other}")
    for condition in conditions:
        if not condition.holds(values):
            given = " and ".join(f"{places[d.name]} ({d.name}) is {values[d.name]}" for d in condition.size.dims)
            raise SizeError(f"{given}, but {condition.reason}")
    return values


def check_size_from_data(dim: Dim, value: int) -> None:
    """Raise `SizeError` if a size that the model has computed is outside its range."""
    if value > dim.high:
        way_out = f"compile it with --dim {dim.name}={dim.low}..N for a greater N"
        problem = f"these inputs make the size {dim.name} {value}, but the model has room for {dim.high}: {way_out}"
        raise SizeError(problem, dim.name, value)
    if value < dim.low and dim.name.startswith(UNPADDED):
        raise SizeError("the mask must have a 1 for each token in the state and each new one: leave out the padding")
    if value < dim.low:
        raise SizeError(f"these inputs give sizes that do not suit the model at {dim.name}")


def _place(input: str, axis: int) -> str:
    return f"axis {axis} of input {input!r}"
