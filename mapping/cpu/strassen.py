"""At how many levels Strassen's product is estimated to beat the plain one."""

from dataclasses import dataclass

from ...algebra.rounding import ceil_div
from ...algebra.strassen import BLOCKS, MAX_LEVELS, PRODUCTS
from ...targets.cpu import Cpu
from .vectors import FLOAT_BYTES

GROWTH = PRODUCTS / BLOCKS
"""How much larger the factors and the results of the products are with each level."""
PANEL_VECTORS = 2
"""The width of the narrowest good panel, in vectors. Each block's columns must be whole panels."""


@dataclass(frozen=True)
class Product:
    """A batch of float32 matrices, each times the same constant weights."""

    batch: int
    rows: int
    depth: int
    columns: int

    def splits_evenly(self, levels: int, cpu: Cpu) -> bool:
        """Whether the blocks are whole vectors deep, and whole panels wide."""
        lanes = cpu.isa.float_lanes << levels
        return self.depth % lanes == 0 and self.columns % (PANEL_VECTORS * lanes) == 0

    def arithmetic_cycles(self, levels: int, cpu: Cpu) -> float:
        side = 2**levels
        block = self.batch * ceil_div(self.rows, side) * self.depth * self.columns / side**2
        return PRODUCTS**levels * block / cpu.isa.float_lanes / cpu.costs.ports

    def loading_cycles(self, levels: int, cpu: Cpu) -> float:
        """Reading the weights from memory."""
        return GROWTH**levels * self.depth * self.columns * FLOAT_BYTES / cpu.costs.memory_bytes_per_cycle

    def sum_cycles(self, levels: int, cpu: Cpu) -> float:
        """The sums before and after the products. They wait for the caches, and longer if the factors outgrow them."""
        costs, rows = cpu.costs, self.batch * self.rows
        elements = rows * (self.depth + self.columns) * GROWTH**levels
        cycles = elements / cpu.isa.float_lanes * costs.strassen_sum_cycles
        if elements * FLOAT_BYTES > cpu.l2_bytes * costs.strassen_cached_factors:
            cycles += elements * FLOAT_BYTES * costs.strassen_uncached_cycles_per_byte
        return cycles * costs.strassen_level_factor ** (levels - 1)


def worthwhile_levels(product: Product, cpu: Cpu) -> list[int]:
    """The numbers of levels that are estimated to beat the plain product, the quickest first."""
    costs, plain = cpu.costs, product.arithmetic_cycles(0, cpu)
    cycles = {
        levels: product.arithmetic_cycles(levels, cpu) + product.sum_cycles(levels, cpu) * costs.strassen_margin
        for levels in range(1, MAX_LEVELS + 1)
        if product.splits_evenly(levels, cpu)
        and product.loading_cycles(levels, cpu) < plain * costs.strassen_loading_share
    }
    return sorted((levels for levels in cycles if cycles[levels] < plain), key=lambda levels: cycles[levels])
