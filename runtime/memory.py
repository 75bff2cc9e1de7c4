"""Memory for kernels, and the types of its elements."""

import ctypes
import mmap
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algebra.memory import ALIGNMENT as ALIGNMENT
from ..algebra.rounding import round_up
from ..errors import PackageError

HUGE_PAGE = 2 << 20
_WORTH_A_HUGE_PAGE = HUGE_PAGE // 4
_USER_DEFINED = 2
"""What `dtype.isbuiltin` is for a type that another library added to numpy."""


def aligned(size: int) -> int:
    """The size, rounded up to the alignment of the weights, the arena and each thread's scratch."""
    return round_up(size, ALIGNMENT)


def allocate(size: int, is_sparse: bool = False) -> NDArray[np.uint8]:
    """Zeroed, aligned bytes. A large block lies on huge pages, which spare the TLB, unless little of it may be used."""
    length = size + ALIGNMENT  # the spare bytes are for vectors that overhang
    alignment = HUGE_PAGE if length > _WORTH_A_HUGE_PAGE else ALIGNMENT
    try:
        pages = mmap.mmap(-1, round_up(length, alignment) + alignment, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise PackageError(f"this machine cannot provide the {size:,} bytes of memory that the model needs") from error
    if alignment == HUGE_PAGE:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE if is_sparse else mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    start = round_up(memory.ctypes.data, alignment) - memory.ctypes.data
    return memory[start : start + size]


_NO_BYTES = ctypes.c_char * 0


def address_of(array: Any) -> int:
    """Where a dense array's elements start. This is several times quicker than `array.ctypes.data`."""
    try:
        return ctypes.addressof(_NO_BYTES.from_buffer(array))
    except (TypeError, ValueError):  # It is read-only, or of a type that Python's buffers lack.
        return array.ctypes.data


FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def float_tolerance(dtype: np.dtype[Any]) -> float:
    """How far a result may be off, as a fraction of its tensor's largest magnitude. Integers must be exact."""
    if dtype.name not in FRACTION_BITS:
        return 0.0
    last_place = 2.0 ** -FRACTION_BITS[dtype.name]
    return max(1e-4, 4 * last_place)  # 16 bits cannot hold 1e-4


def is_narrow(dtype: np.dtype[Any]) -> bool:
    """Whether it is one of ml_dtypes' types, such as bfloat16 and int4, which the IR holds as bit patterns."""
    return dtype.isbuiltin == _USER_DEFINED


def as_bits(array: NDArray[Any]) -> NDArray[Any]:
    """The array as the IR holds it: unsigned integers for a narrow type, and otherwise as it is."""
    return array.view(f"u{array.itemsize}") if is_narrow(array.dtype) else array


def from_bits(array: NDArray[Any], type_name: str) -> NDArray[Any]:
    """Undo `as_bits`, for a tensor whose type has this name."""
    dtype = dtype_named(type_name)
    return array.view(dtype) if is_narrow(dtype) else array


def dtype_named(name: str) -> np.dtype[Any]:
    """The type that numpy calls `name`."""
    try:
        return np.dtype(name)
    except TypeError:
        import_module("ml_dtypes")  # teaches numpy bfloat16 and the other narrow types
        return np.dtype(name)
