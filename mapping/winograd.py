"""Winograd's minimal filtering, F(m x m, 3 x 3): a tile of m x m outputs from (m + 2)**2 products a channel, not 9m**2.

Y = OUTPUT [(WEIGHTS g WEIGHTS') * (INPUT d INPUT')] OUTPUT'
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..targets.cpu import Cpu

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Transforms:
    input: Matrix
    weights: Matrix
    output: Matrix


TRANSFORMS = {
    2: Transforms(
        input=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
        weights=((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
        output=((1, 1, 1, 0), (0, 1, -1, -1)),
    ),
    4: Transforms(
        input=(
            (4, 0, -5, 0, 1, 0),
            (0, -4, -4, 1, 1, 0),
            (0, 4, -4, -1, 1, 0),
            (0, -2, -1, 2, 1, 0),
            (0, 2, -1, -2, 1, 0),
            (0, 4, 0, -5, 0, 1),
        ),
        weights=(
            (1 / 4, 0, 0),
            (-1 / 6, -1 / 6, -1 / 6),
            (-1 / 6, 1 / 6, -1 / 6),
            (1 / 24, 1 / 12, 1 / 6),
            (1 / 24, -1 / 12, 1 / 6),
            (0, 0, 1),
        ),
        output=((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1)),
    ),
}
"""By the size of the output tile. They interpolate at 0, 1, -1, (2, -2) and infinity."""

MEMORY_BYTES_PER_CYCLE = 3.5
"""For weights, which are read once a run and so come from far away."""


def transform_weights(weights: NDArray[Any], tile: int) -> NDArray[Any]:
    """From [3, 3, c, k] to [tile + 2, tile + 2, c, k]."""
    matrix = np.array(TRANSFORMS[tile].weights)
    both = np.kron(matrix, matrix).astype(weights.dtype)
    # Plain sums rather than BLAS, whose rounding differs between machines and thread counts.
    taps = np.ascontiguousarray(weights).reshape(9, *weights.shape[2:])
    planes = np.zeros((len(both), *taps.shape[1:]), weights.dtype)
    for plane, tap in zip(*np.nonzero(both), strict=True):
        planes[plane] += both[plane, tap] * taps[tap]
    return planes.reshape(tile + 2, tile + 2, *taps.shape[1:])


def best_tile(images: int, height: int, width: int, channels: int, filters: int, cpu: Cpu) -> int | None:
    """The output tile that is estimated to be quickest in float32, or None if the direct convolution is."""
    lanes = cpu.isa.vector_bytes // 4
    channel_vectors, filter_vectors = -(-channels // lanes), -(-filters // lanes)

    def products(positions: int, planes: int) -> float:
        arithmetic = positions * planes * channels * max(2, filter_vectors) / 2 * (1 + 2 / positions)
        loading = planes * channels * filters * 4 / MEMORY_BYTES_PER_CYCLE
        return max(arithmetic, loading) + min(arithmetic, loading) / 8

    def cycles(tile: int | None) -> float:
        if tile is None:
            return products(images * height * width, 9)
        tiles, planes = images * -(-height // tile) * -(-width // tile), (tile + 2) ** 2
        return 1.1 * products(tiles, planes) + tiles * planes * (channel_vectors + filter_vectors) * (tile + 2) + 3000

    return min((None, *TRANSFORMS), key=cycles)
