"""What constant weights prove about integer sums of products."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sum_bounds(weights: NDArray[Any], low: int, high: int) -> tuple[int, int]:
    """The least and the greatest sum that a column of a matrix gives with inputs from `low` to `high`."""
    positive, negative = (part.sum(0, np.int64) for part in (weights.clip(min=0), weights.clip(max=0)))
    return int((positive * low + negative * high).min(initial=0)), int(
        (positive * high + negative * low).max(initial=0)
    )


def is_pair_safe(weights: NDArray[Any]) -> bool:
    """Whether these are int8, and no two neighbours in a column, times any unsigned bytes, can leave 16 bits."""
    if weights.dtype != np.int8 or weights.ndim < 2 or weights.size // max(1, weights.shape[-1]) % 2:
        return False
    return bool(np.abs(weights.reshape(-1, 2, weights.shape[-1]).sum(1, np.int16)).max(initial=0) <= 128)
