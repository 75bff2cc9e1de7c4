"""What fusion needs to know of one iteration space: the cycles and the bytes of a box of it."""

from collections import ChainMap, Counter
from collections.abc import Container, Sequence
from math import prod

from ...algebra.index import Index
from ...algebra.regions import Reach, Span, sliding_axis
from ...algebra.rounding import ceil_div, round_up
from ...algebra.space import Read, Space, dot_factors, reads
from ...targets.cpu import Cpu
from .problem import periods_of
from .vectors import lanes_of, work

MAX_WORK = 20
"""The slots counted for one vector. Formulas with more are transforms, whose elements share most of their work."""
PREFETCHED_RUN_BYTES = 2048
"""The length of a row from which on a hardware prefetcher has time to get ahead."""
REGISTER_AXES = 2
"""A register tile takes the last two axes: one for its rows, and one for its lanes."""


def round_trip_cycles(size: float, in_use: float, cpu: Cpu) -> float:
    """Writing `size` bytes and reading them back, when `in_use` bytes are touched between the two."""
    costs = cpu.costs
    if in_use <= cpu.l1_bytes * costs.fused_l1_share:
        return 0
    if in_use <= cpu.l2_bytes * costs.resident_share:
        return size * costs.resident_cycles_per_byte
    if in_use <= cpu.l2_bytes:
        return size * costs.l2_cycles_per_byte
    if in_use <= cpu.l2_bytes * costs.l3_size:
        return size * costs.l3_cycles_per_byte
    return size * costs.memory_cycles_per_byte


def rereading_cycles(size: float, in_use: float, cpu: Cpu) -> float:
    return round_trip_cycles(size, in_use, cpu) / 2


def _are_rows_and_columns(factors: Sequence[Read], space: Space) -> bool:
    """Whether there are two factors, and only the second varies along a space's last dimension."""
    last = next(reversed(space.parallel), None)
    return [any(last in index.variables for index in read.indices) for read in factors] == [False, True]


class Part(Reach):
    """One space, with the estimates that fusion needs of it."""

    def __init__(self, space: Space, result: object, cpu: Cpu):
        super().__init__(space)
        self.result = result
        """How other spaces name it."""
        self.shape = list(space.parallel.values())
        self.itemsize = space.body.dtype.itemsize
        self.bytes = prod(self.shape) * self.itemsize
        self.periods = periods_of(space)
        self.operands = list({read.operand: read for read in space.reads}.values())
        """One read of each operand."""

        self._costs, self._lanes = cpu.costs, lanes_of(space, cpu.isa)
        self._stays_cached = self.bytes <= cpu.l2_bytes * cpu.costs.resident_share / 2
        self._work = min(work(space.body, cpu.costs) + len(space.reads), MAX_WORK)
        factors = reads(space.reduction.body) if space.reduction else []
        self._weights = factors[-1] if factors else None
        self.is_product = _are_rows_and_columns(factors, space)
        """Whether it multiplies rows by columns, and so uses what it loads many times."""
        narrow = dot_factors(space.reduction) if space.reduction else None
        self._step_work = cpu.work_per_product(narrow[0].dtype.itemsize) if narrow else 1

        self.alone = self.arithmetic(self.shape) + cpu.costs.launch_cycles
        """Its cycles as a kernel of its own."""
        self.round_trip = round_trip_cycles(self.bytes, 2 * self.bytes, cpu)
        """The cycles for storing its whole result and loading that in a later kernel, which stores as much."""

    def arithmetic(self, box: Sequence[int]) -> float:
        """The cycles for computing a box of this shape, if all data is in the first cache."""
        costs, vectors = self._costs, prod(box) / self._lanes
        extents = dict(zip(self.space.parallel, box, strict=True))
        if self._weights is None:
            # A transform computes whole periods, however little of one the box needs.
            excess = prod(round_up(extents[name], period) / extents[name] for name, period in self.periods.items())
            return vectors * excess * self._work / costs.ports

        # Register tiles lose their efficiency when the box is thin.
        used = {name for index in self._weights.indices for name in index.variables}
        rows = prod(extent for name, extent in extents.items() if name not in used)
        columns = box[-1] if box else 1
        thinness = 1 + costs.thin_box_rows / rows + costs.thin_box_vectors * self._lanes / columns
        steps = prod(self.space.reduced.values())
        return vectors * (steps * self._step_work * thinness + self._work) / costs.ports

    def scattering(self, box: Sequence[int]) -> float:
        """The wait for writing a slice of a large result, as no hardware prefetcher follows its short rows."""
        is_slice = bool(box) and box[-1] < self.shape[-1] and box[-1] * self.itemsize < PREFETCHED_RUN_BYTES
        if not is_slice or self._weights is not None or self._stays_cached:
            return 0
        return prod(box[:-1]) * self._costs.fused_run_cycles

    def halo_axis(self, box: Sequence[Span], counter: str, tiles: int) -> int | None:
        """The axis along which the boxes of so many tiles overlap, if a plain loop outside the registers walks it."""
        axis = sliding_axis(box, counter)
        if axis is None or self.periods:
            return None
        has_halo = box[axis].extent * tiles > self.shape[axis]
        inner_axes = sum(span.extent > 1 for span in box[axis + 1 :])
        return axis if has_halo and inner_axes >= REGISTER_AXES else None

    def saving(self, box: Sequence[int], axis: int, tiles: int, in_use: int, cpu: Cpu) -> float:
        """The cycles that one of so many tiles saves, if it copies its halo along an axis in place of computing it."""
        new = [*box[:axis], ceil_div(self.shape[axis], tiles), *box[axis + 1 :]]
        halo = prod(box) - prod(new)
        moving = halo / self._lanes * cpu.costs.halo_copy_cycles
        waiting = rereading_cycles(halo * self.itemsize, in_use, cpu)
        return self.arithmetic(box) - self.arithmetic(new) - moving - waiting

    def read_bytes(self, read: Read, box: Sequence[int]) -> int:
        """The bytes that a box reads of one operand, leaving halos aside."""
        extents = dict(zip(self.space.parallel, box, strict=True))

        def extent(index: Index) -> int:
            longest = max((extents.get(name, size) for name, size in index.variables.items()), default=1)
            return min(longest, index.high + 1)

        return read.dtype.itemsize * prod(map(extent, read.indices))

    def operand_bytes(self, box: Sequence[int], fused: Container[object]) -> int:
        """The bytes that a box reads of all operands but the `fused` ones."""
        return sum(self.read_bytes(read, box) for read in self.operands if read.operand not in fused)

    def exposed_rereads(self, box: Sequence[int], tiles: int, fused: Container[object]) -> float:
        """The bytes that so many boxes read more than the whole does, as far as arithmetic does not hide them."""
        again = max(0, tiles * self.operand_bytes(box, fused) - self.operand_bytes(self.shape, fused))
        return again if self._weights is None else again * self._costs.fused_product_exposed_share


def shared_reads(groups: Sequence[Sequence[Part]], cpu: Cpu) -> float:
    """The cycles that separate groups spend on reading again what one of them has already read."""
    sizes_by_group = [
        {read.operand: part.read_bytes(read, part.shape) for part in group for read in part.operands}
        for group in groups
    ]
    readers = Counter(operand for sizes in sizes_by_group for operand in sizes)
    sizes = ChainMap(*sizes_by_group)
    return sum(rereading_cycles(size * (readers[operand] - 1), 2 * size, cpu) for operand, size in sizes.items())
