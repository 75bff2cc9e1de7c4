"""Strassen's product of two matrices of 2 x 2 blocks, from seven products of blocks and not eight.

Each table has a row for each product, and a column for each of the blocks 11, 12, 21 and 22. `LEFT` and `RIGHT` give
the signs with which blocks are summed into the product's factors, and `RESULT` those with which the product is added to
the result's blocks. At a second level, each of the seven products is computed in the same way: 49 for 64.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

Table = tuple[tuple[int, ...], ...]

LEFT = ((1, 0, 0, 1), (0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 0, 0), (-1, 0, 1, 0), (0, 1, 0, -1))
RIGHT = ((1, 0, 0, 1), (1, 0, 0, 0), (0, 1, 0, -1), (-1, 0, 1, 0), (0, 0, 0, 1), (1, 1, 0, 0), (0, 0, 1, 1))
RESULT = ((1, 0, 0, 1), (0, 0, 1, -1), (0, 1, 0, 1), (1, 0, 1, 0), (-1, 1, 0, 0), (0, 0, 0, 1), (1, 0, 0, 0))
PRODUCTS = 7
BLOCKS = 4
MAX_LEVELS = 2
MAX_IMBALANCE = 256
"""The ratio in size of two summed rows at which rounding errors grow to 3e-5. Trained transformers reach 60."""
ERROR_GROWTH = 3
"""How much greater the rounding errors are with each further level."""


def nested(table: Table, levels: int) -> NDArray[np.int8]:
    """A table's signs at so many levels, by product, row of blocks and column of blocks."""
    return reduce(np.kron, [np.array(table, np.int8).reshape(PRODUCTS, 2, 2)] * levels)


def right_factors(matrix: NDArray[np.float32], levels: int) -> NDArray[np.float32]:
    """The right factors for a matrix [c, k]: at one level [7, c / 2, k / 2], and at two [7, 7, c / 4, k / 4]."""
    for _ in range(levels):
        blocks = [block for half in np.split(matrix, 2, axis=-2) for block in np.split(half, 2, axis=-1)]
        *outer, depth, columns = blocks[0].shape
        factors = np.zeros((*outer, PRODUCTS, depth, columns), matrix.dtype)
        for factor, signs in zip(np.moveaxis(factors, -3, 0), RIGHT, strict=True):
            for sign, block in zip(signs, blocks, strict=True):
                if sign != 0:
                    (np.add if sign > 0 else np.subtract)(factor, block, out=factor)
        matrix = factors
    return matrix


def is_balanced(matrix: NDArray[np.float32], levels: int) -> bool:
    """Whether the rows that the blocks' sums bring together are alike in size, and the columns too.

    A small row may be there for a large input, which would meet the other row's weights and drown the result.
    """
    magnitudes = np.abs(matrix)
    column_peaks, row_peaks = magnitudes.max(axis=0), magnitudes.max(axis=1)
    most = MAX_IMBALANCE / ERROR_GROWTH ** (levels - 1)
    for peaks in (column_peaks, row_peaks):
        parts = peaks.reshape(2**levels, -1)  # The sums join each line of the first block with its like in the others.
        larger, smaller = parts.max(axis=0), parts.min(axis=0)
        if not np.isfinite(peaks).all() or (larger / most > smaller).any():
            return False
    return True
