"""Memory for kernels, and the types of its elements."""

import mmap
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import PackageError

ALIGNMENT = 64
"""Of the weights, the arena and each thread's scratch. As many spare bytes follow them, for vectors that overhang."""
_HUGE_PAGE = 2 << 20


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def allocate(size: int) -> NDArray[np.uint8]:
    """Zeroed, aligned bytes. Large blocks lie on huge pages, which spare the TLB."""
    length = size + ALIGNMENT
    alignment = _HUGE_PAGE if length > _HUGE_PAGE // 4 else ALIGNMENT
    try:
        pages = mmap.mmap(-1, aligned(length, alignment) + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise PackageError(f"this machine cannot provide the {size:,} bytes of memory that the model needs") from error
    if alignment == _HUGE_PAGE:
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return memory[-memory.ctypes.data % alignment :][:size]


FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def float_tolerance(dtype: np.dtype[Any]) -> float:
    """How far a result may be off, as a fraction of its tensor's largest magnitude. 16 bits cannot hold 1e-4."""
    return max(1e-4, 4 / 2 ** FRACTION_BITS[dtype.name]) if dtype.name in FRACTION_BITS else 0.0


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        import_module("ml_dtypes")  # teaches numpy bfloat16 and the other narrow types
        return np.dtype(name)
