"""Checking the arrays that a user gives to a model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from .manifest import Tensor
from .memory import dtype_named

Feeds = Mapping[str, ArrayLike]


def describe(tensor: Tensor) -> str:
    return f"{tensor.name!r} ({tensor.dtype}, shape {tensor.shape})"


def ordered(inputs: Sequence[Tensor], feeds: Feeds) -> list[NDArray[Any]]:
    """The feeds in the order of the inputs, each as `conform` leaves it."""
    names = [tensor.name for tensor in inputs]
    if not hasattr(feeds, "keys"):
        problem = f"the feeds must be a dict from input names to arrays, not {type(feeds).__name__}"
    elif unknown := [name for name in feeds if name not in names]:
        problem = f"there is no input named {unknown[0]!r}"
    elif missing := [name for name in names if name not in feeds]:
        problem = f"input {missing[0]!r} is missing"
    else:
        return [conform(tensor, feeds[tensor.name]) for tensor in inputs]
    raise InputError(f"{problem}. The model takes {', '.join(map(describe, inputs)) or 'no inputs'}")


def conform(tensor: Tensor, value: ArrayLike) -> NDArray[Any]:
    """The value as a dense, aligned array. An array's type is never converted, as that would hide a mistake."""
    dtype = dtype_named(tensor.dtype)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {tensor.name!r} is not an array: {error}") from error
    if not hasattr(value, "dtype") and (
        np.can_cast(array.dtype, dtype, "same_kind") or _are_integers(array.dtype, dtype)
    ):
        with suppress(OverflowError):
            array = np.asarray(value, dtype)  # Python's own numbers have no type to respect
    if array.dtype.newbyteorder("=") != dtype and not (dtype.kind == "O" and array.dtype.kind in "SU"):
        raise InputError(
            f"input {tensor.name!r} has type {array.dtype}, but the model takes {dtype}. "
            f"Convert it with .astype('{dtype}')"
        )
    if array.ndim != len(tensor.shape) or any(
        wanted not in (size, -1) for size, wanted in zip(array.shape, tensor.shape, strict=True)
    ):
        raise InputError(
            f"input {tensor.name!r} has shape {array.shape}, but the model was compiled for {tensor.shape}. "
            "Reshape it, or compile for that shape"
        )
    return np.require(array, dtype, ["C", "A"])


def _are_integers(*dtypes: np.dtype[Any]) -> bool:
    return all(dtype.kind in "iu" for dtype in dtypes)
