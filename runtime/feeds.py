"""Checking the arrays that a user gives to a model."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..algebra.sizes import OpenSize, Size, greatest, least
from ..errors import InputError
from .manifest import OPEN_SIZE, TensorSpec
from .memory import dtype_named

Feeds = Mapping[str, ArrayLike]
MASK = "attention_mask"


def describe(tensor: TensorSpec) -> str:
    return f"{tensor.name!r} ({tensor.dtype}, shape {shape_text(tensor)})"


def shape_text(tensor: TensorSpec) -> str:
    """The shape as Python prints a tuple, with a range such as 1..512 for each run-time size."""
    if not tensor.formulas:
        return str(tensor.shape)
    return f"({', '.join(map(_range_text, tensor.sizes))})"


def _range_text(size: Size) -> str:
    return f"{least(size)}..{greatest(size)}" if isinstance(size, OpenSize) else str(size)


def ordered(inputs: Sequence[TensorSpec], feeds: Feeds) -> list[NDArray[Any]]:
    """The feeds in the order of the inputs, each as `conform` leaves it."""
    if problem := _problem_with([tensor.name for tensor in inputs], feeds):
        raise InputError(f"{problem}. The model takes {', '.join(map(describe, inputs)) or 'no inputs'}")
    return [conform(tensor, feeds[tensor.name]) for tensor in inputs]


def _problem_with(names: Sequence[str], feeds: Feeds) -> str | None:
    """What keeps the feeds from having exactly these names."""
    if not hasattr(feeds, "keys"):
        return f"the feeds must be a dict from input names to arrays, not {type(feeds).__name__}"
    for name in feeds:
        if name not in names:
            return f"there is no input named {name!r}"
    for name in names:
        if name not in feeds:
            return f"input {name!r} is missing"
    return None


def without_mask(feeds: Feeds) -> Feeds:
    """A language model's feeds less their `attention_mask`, which it makes itself, and which must hide no token."""
    if not hasattr(feeds, "keys") or MASK not in feeds:
        return feeds
    if not np.all(np.asarray(feeds[MASK]) == 1):
        raise InputError(
            f"the {MASK} hides some tokens, but the model reads one sequence with no padding, on the left or "
            "elsewhere. Leave out the padding's ids"
        )
    return {name: value for name, value in feeds.items() if name != MASK}


def conform(tensor: TensorSpec, value: ArrayLike) -> NDArray[Any]:
    """The value as a dense, aligned array. An array's type is never converted, as that would hide a mistake."""
    dtype = dtype_named(tensor.dtype)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {tensor.name!r} is not an array: {error}") from error
    # Python's own numbers and lists have no type to respect.
    if not hasattr(value, "dtype") and _is_convertible(array.dtype, dtype):
        array = converted(array, dtype, f"input {tensor.name!r}")
    is_text = dtype.kind == "O" and array.dtype.kind in "SU"
    if array.dtype.newbyteorder("=") != dtype and not is_text:
        raise InputError(
            f"input {tensor.name!r} has type {array.dtype}, but the model takes {dtype}. "
            f"Convert it with .astype('{dtype}')"
        )
    if not has_shape(array, tensor.shape):
        raise InputError(
            f"input {tensor.name!r} has shape {array.shape}, but the model was compiled for {shape_text(tensor)}. "
            "Reshape it, or compile for that shape"
        )
    return np.require(array, dtype, ["C", "A"])


def converted(array: NDArray[Any], dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    """A copy in another type. Floats may be rounded, but a number that would wrap or overflow is refused."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype, order="C")
    if dtype.kind == "O" or array.dtype == dtype:
        return result
    if _is_integer(dtype):
        is_lost = result != array
    else:
        is_lost = np.isfinite(array) & ~np.isfinite(result)
    if np.any(is_lost):
        raise InputError(f"{what} has the value {array[is_lost][0]}, which {dtype} cannot hold. Scale or clip it")
    return result


def _is_convertible(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    """Whether the kinds of number agree. A float never becomes an integer."""
    return np.can_cast(source, target, "same_kind") or (source.kind in "iu" and _is_integer(target))


def _is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("int", "uint"))  # numpy gives no kind to those of 4 bits


def has_shape(array: NDArray[Any], shape: Sequence[int]) -> bool:
    return _fits(array.shape, tuple(shape))


@lru_cache(maxsize=1024)
def _fits(actual: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(actual, shape, strict=False)
    return len(actual) == len(shape) and all(wanted in (size, OPEN_SIZE) for size, wanted in pairs)
