"""Choosing Winograd's tile for a convolution, or the direct convolution, by estimated cycles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from ...algebra.rounding import ceil_div
from ...algebra.winograd import MAX_PLANES, POINTS, WHOLE_POINTS, Algorithm, algorithm, points_needed
from ...targets.cpu import Cpu
from .vectors import FLOAT_BYTES

TILES = (2, 3, 4, 6)
"""The numbers of outputs along one axis that are tried."""
WORD_BYTES = 2
LEAST_FILTER_VECTORS = 2
"""A product with one vector of filters is bound by its loads, and no quicker than one with two."""


@dataclass(frozen=True)
class Convolution:
    """A convolution, as far as the choice of an algorithm needs it. Each tuple has a number for each spatial axis."""

    images: int
    positions: tuple[int, ...]
    """The size of an output image."""
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    channels: int
    filters: int
    is_integer: bool

    def tilings(self) -> Iterator[tuple[int, ...]]:
        """The output tiles for which there is an algorithm. A tile of 1 leaves its axis as it is."""
        for tiling in product(*map(self._tiles, self.taps, self.strides)):
            if max(tiling) > 1 and max(axis.planes for axis in self.algorithms(tiling)) <= MAX_PLANES:
                yield tiling

    def _tiles(self, taps: int, stride: int) -> list[int]:
        """The tiles to try along one axis."""
        if taps <= stride:
            return [1]  # Neighbouring windows share no inputs.
        is_nested = sum(size > 1 for size in self.taps) > 1
        points = WHOLE_POINTS if self.is_integer or is_nested else len(POINTS)
        return [1, *(tile for tile in TILES if points_needed(tile, taps, stride) <= points)]

    def algorithms(self, tiling: Sequence[int]) -> list[Algorithm]:
        return [algorithm(*axis, self.is_integer) for axis in zip(tiling, self.taps, self.strides, strict=True)]

    @property
    def _itemsize(self) -> int:
        return 1 if self.is_integer else FLOAT_BYTES

    def direct_cycles(self, cpu: Cpu) -> float:
        return self._product_cycles(self.images * prod(self.positions), prod(self.taps), self._itemsize, cpu)

    def winograd_cycles(self, tiling: Sequence[int], cpu: Cpu) -> float:
        costs, lanes = cpu.costs, cpu.isa.float_lanes
        tiles = self.images * prod(map(ceil_div, self.positions, tiling))
        planes = [axis.planes for axis in self.algorithms(tiling)]
        plane_itemsize = WORD_BYTES if self.is_integer else FLOAT_BYTES
        products = self._product_cycles(tiles, prod(planes), plane_itemsize, cpu) * costs.winograd_product_factor
        if self.is_integer:
            products *= costs.winograd_word_factor

        input_vectors = ceil_div(self.channels, lanes) * plane_itemsize / FLOAT_BYTES
        vectors = tiles * prod(planes) * (input_vectors + ceil_div(self.filters, lanes))
        transforms = vectors * max(planes) * len(planes) / 2 * costs.winograd_transform_cycles

        # A direct kernel hides the reading and writing of large images behind its arithmetic, and transforms do not.
        elements = self.images * prod(self.positions) * (self.channels * prod(self.strides) + self.filters)
        uncached_bytes = max(0, elements * self._itemsize - cpu.l2_bytes * costs.winograd_cached_images)
        waiting = uncached_bytes / costs.memory_bytes_per_cycle

        # Weights that outgrow the second cache take all the tiles at once, and so their planes may outgrow it too.
        if prod(planes) * self.channels * self.filters * plane_itemsize > cpu.l2_bytes:
            plane_bytes = tiles * prod(planes) * (self.channels + self.filters) * plane_itemsize
            waiting += max(0, plane_bytes - cpu.l2_bytes) * costs.winograd_uncached_cycles_per_byte
        return products + transforms + waiting + costs.winograd_start_cycles

    def _product_cycles(self, rows: int, matrices: int, itemsize: int, cpu: Cpu) -> float:
        """Multiplying so many rows by each of some matrices of channels by filters."""
        costs = cpu.costs
        work = cpu.work_per_product(itemsize) if self.is_integer else 1
        filter_vectors = max(LEAST_FILTER_VECTORS, ceil_div(self.filters, cpu.isa.float_lanes))
        thinness = 1 + 1 / rows  # Loading the weights into registers costs as much as one more row.
        arithmetic = rows * matrices * self.channels * filter_vectors * work / costs.ports * thinness
        loading = matrices * self.channels * self.filters * itemsize / costs.memory_bytes_per_cycle
        return max(arithmetic, loading) + min(arithmetic, loading) * costs.overlap_exposed_share


def worthwhile_tilings(layer: Convolution, cpu: Cpu) -> list[tuple[int, ...]]:
    """The output tiles that are estimated to beat the direct convolution, the quickest first."""
    if layer.images * prod(layer.positions) == 0:
        return []
    direct = layer.direct_cycles(cpu)
    cycles = {tiling: layer.winograd_cycles(tiling, cpu) for tiling in layer.tilings()}
    return sorted((tiling for tiling in cycles if cycles[tiling] < direct), key=lambda tiling: cycles[tiling])
