"""Computing several iteration spaces a tile at a time, so that what passes between them stays in cache.

The last space is cut into tiles; each tile first computes the boxes that it needs of the others. Boxes overlap where
a window reaches across tiles. That overlap, the halo, is computed again, or carried from one tile to the next.
"""

from collections import ChainMap, Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from ...algebra.index import Index
from ...algebra.regions import Reach, Span, needed_regions, sliding_axis
from ...algebra.rounding import ceil_div, round_up
from ...algebra.space import Read, Space, dot_factors, reads
from ...targets.cpu import Cpu
from .access import Extents
from .problem import periods_of
from .vectors import FEW_CHANNELS, lanes_of, work

MAX_WORK = 20
"""The slots counted for one vector. Formulas with more are transforms, whose elements share most of their work."""
BAND_ROWS = (1, 2, 4, 5, 7, 8, 10, 14, 16, 20, 28, 30, 32, 40, 64, 80, 256, 1024)
"""The extents tried for an outer dimension."""
SLICE_WIDTHS = (32, 48, 64, 128, 256, 1024, 4096)
"""The extents tried for the last dimension. They keep vectors aligned."""
TALL_BAND_ROWS = (64, 128, 256, 512)
"""The most rows tried for a band that is sliced too."""
PATCH_ROWS, PATCH_COLUMNS = (1, 2, 4), (14, 16, 20, 24, 28)
LEAST_SLICED_BAND = 4
PREFETCHED_RUN_BYTES = 2048
"""The length of a row from which on a hardware prefetcher has time to get ahead."""
BLOCKS_A_THREAD = 2
"""The fewest strips for each thread, so that one which is delayed can hand some of its work on."""
REGISTER_AXES = 2
"""A register tile takes the last two axes: one for its rows, and one for its lanes."""
ENOUGH_EVEN_TILES = 4
"""The number of tiles that divide their dimension from which on the other tiles are left untried."""


def _round_trip_cycles(size: float, in_use: float, cpu: Cpu) -> float:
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


def _rereading_cycles(size: float, in_use: float, cpu: Cpu) -> float:
    return _round_trip_cycles(size, in_use, cpu) / 2


def _are_rows_and_columns(rows: Read, columns: Read, space: Space) -> bool:
    """Whether only the second of two factors varies along a space's last dimension."""
    last = next(reversed(space.parallel), None)
    return [any(last in index.variables for index in read.indices) for read in (rows, columns)] == [False, True]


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
        self.is_product = len(factors) == 2 and _are_rows_and_columns(*factors, space)
        """Whether it multiplies rows by columns, and so uses what it loads many times."""
        narrow = dot_factors(space.reduction) if space.reduction else None
        self._step_work = cpu.work_per_product(narrow[0].dtype.itemsize) if narrow else 1

        self.alone = self.arithmetic(self.shape) + cpu.costs.launch_cycles
        """Its cycles as a kernel of its own."""
        self.round_trip = _round_trip_cycles(self.bytes, 2 * self.bytes, cpu)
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
        if axis is None or self.periods or self.space.extents:
            return None
        has_halo = box[axis].extent * tiles > self.shape[axis]
        inner_axes = sum(span.extent > 1 for span in box[axis + 1 :])
        return axis if has_halo and inner_axes >= REGISTER_AXES else None

    def saving(self, box: Sequence[int], axis: int, tiles: int, in_use: int, cpu: Cpu) -> float:
        """The cycles that one of so many tiles saves, if it copies its halo along an axis in place of computing it."""
        new = [*box[:axis], ceil_div(self.shape[axis], tiles), *box[axis + 1 :]]
        halo = prod(box) - prod(new)
        copying = (
            halo / self._lanes * cpu.costs.halo_copy_cycles + _round_trip_cycles(halo * self.itemsize, in_use, cpu) / 2
        )
        return self.arithmetic(box) - self.arithmetic(new) - copying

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
    return sum(_rereading_cycles(size * (readers[operand] - 1), 2 * size, cpu) for operand, size in sizes.items())


@dataclass(frozen=True)
class Carry:
    """Tiles that follow one another in strips, within which halos are kept and not computed again."""

    dimension: str
    strip: int
    """The extent of a strip along that dimension."""
    axes: dict[object, int]
    """The producers whose halos are kept, and the axis along which each one's box slides."""
    shared: frozenset[object]
    """The producers of which all tiles of a strip need the same box. It is computed once."""


@dataclass(frozen=True)
class FusedTiling:
    """One way to cut a kernel with fused producers into tiles, and its estimate."""

    cycles: float
    tile: Extents
    """The extent of each dimension that is cut, in the space's order."""
    boxes: dict[object, list[Span]]
    """What one tile needs of each producer."""
    held: int
    """The bytes of the boxes."""
    carry: Carry | None = None


def best_tiling(root: Part, producers: Sequence[Part], cpu: Cpu) -> FusedTiling:
    """The quickest way to cut `root` into tiles, each of which first computes what it needs of the producers."""
    found: list[FusedTiling] = []
    for family in filter(None, _families(root)):
        if found and found[0].held <= cpu.l1_bytes and len(family[0]) > 1:
            continue  # Cutting a further dimension only helps if one row of the first is too much.
        even = [tile for tile in family if _divides_last(tile, root.space)]
        candidates = even if len(even) >= ENOUGH_EVEN_TILES else family
        for tile in candidates:
            tiling = tiling_with(root, producers, tile, cpu)
            found += [tiling, *_with_carried_halos(root, producers, tiling, cpu)]
            if tiling.held > max(cpu.l2_bytes, found[0].held):
                break  # The rest of the family is larger still.
    best = min(found, key=lambda tiling: tiling.cycles)
    if best.held + root.bytes > cpu.l2_bytes and root.shape:
        for tile in _blocks_of_a_matrix(root):
            tiling = tiling_with(root, producers, tile, cpu)
            found += [tiling, *_with_carried_halos(root, producers, tiling, cpu)]
    if best.held > cpu.l1_bytes and any(len(part.space.reduced) > 1 for part in (*producers, root)):
        for tile in _patches_of_an_image(root):
            tiling = tiling_with(root, producers, tile, cpu)
            if tiling.held > cpu.l1_bytes:
                break
            found += [tiling, *_with_carried_halos(root, producers, tiling, cpu)]
    return min(found, key=lambda tiling: tiling.cycles)


def _patches_of_an_image(root: Part) -> Iterator[Extents]:
    """Growing patches of a few rows and columns, if the space is one image. They may fit the first cache."""
    outer = [(name, size) for name, size in root.space.parallel.items() if size > 1][:-1]
    if len(outer) != 2 or root.periods:
        return
    (down, height), (across, width) = outer
    patches = [(rows, columns) for rows, columns in product(PATCH_ROWS, PATCH_COLUMNS) if columns < width]
    for rows, columns in sorted(patches, key=prod):
        if height % rows == 0 and width % columns == 0:
            yield {down: rows, across: columns}


def _blocks_of_a_matrix(root: Part) -> Iterator[Extents]:
    """Tall bands cut into slices, if the space is a long matrix, or the planes of one."""
    *outer, last = root.space.parallel
    lengths = {name: size for name in outer if (size := root.space.parallel[name]) > root.periods.get(name, 1)}
    if len(lengths) != 1:
        return
    ((name, rows),), columns = lengths.items(), root.space.parallel[last]
    bands = {round_up(ceil_div(rows, ceil_div(rows, most)), root.periods.get(name, 1)) for most in TALL_BAND_ROWS}
    for band, width in product(sorted(bands), SLICE_WIDTHS):
        if band < rows and width < columns and columns % width == 0:
            yield {name: band, last: width}


def every_tiling(root: Part, producers: Sequence[Part], cpu: Cpu) -> list[FusedTiling]:
    """All the ways to cut `root` into tiles that are ever tried, however slow."""
    return [tiling_with(root, producers, tile, cpu) for family in _families(root) for tile in family]


def _divides_last(tile: Extents, space: Space) -> bool:
    """Whether a tile's extent divides the last dimension that it cuts."""
    name = next(reversed(tile), None)
    return name is None or space.parallel[name] % tile[name] == 0


def _families(root: Part) -> Iterator[list[Extents]]:
    """Lists of growing tiles: bands of rows along each outer dimension, slices of the last, and the uncut whole."""
    dimensions = [(name, size) for name, size in root.space.parallel.items() if size > 1]
    thinnest: Extents = {}
    for name, size in dimensions[:-1]:
        period = root.periods.get(name, 1)
        yield [thinnest | {name: rows} for rows in BAND_ROWS if rows < size and rows % period == 0]
        is_few_planes = not thinnest and size <= FEW_CHANNELS and len(dimensions) == REGISTER_AXES + 1
        if not is_few_planes or root.space.reduction is not None:  # An image's planes are made from the same pixels.
            thinnest[name] = min(size, period)

    if dimensions:
        name, size = dimensions[-1]
        slices = [{name: width} for width in SLICE_WIDTHS if width < size and size % width == 0]
        yield slices
        # A slice of a large image can be too much for the cache, where a band of all channels is mostly halo.
        if slices and len(dimensions) > 2 and not root.periods:
            outer, height = dimensions[0]
            bands = [rows for rows in BAND_ROWS if LEAST_SLICED_BAND <= rows < height and height % rows == 0]
            yield [{outer: rows} | slices[0] for rows in bands]
    yield [{}]


def _boxes(root: Part, producers: Sequence[Part], tile: Extents) -> dict[object, list[Span]]:
    """The region of each producer that any one tile needs."""
    indices: dict[str, Index] = {}
    for name, size in root.space.parallel.items():
        extent = tile.get(name, size)
        number = Index.variable(name, ceil_div(size, extent) if name in tile else 1)
        indices[name] = Span(number * extent, extent).anywhere(name)
    return needed_regions(root, indices, [(part.result, part) for part in producers])


def _with_carried_halos(root: Part, producers: Sequence[Part], tiling: FusedTiling, cpu: Cpu) -> Iterator[FusedTiling]:
    """The same tiles in strips, as few as keep the threads busy; if any producer has a halo that can be carried."""
    tile, sizes = tiling.tile, root.space.parallel
    if cpu.isa.is_microcontroller:  # Carried boxes cannot share their memory.
        return
    for name, extent in tile.items():
        tiles, rest = divmod(sizes[name], extent)
        axes = {part.result: part.halo_axis(tiling.boxes[part.result], name, tiles) for part in producers}
        carried = {result: axis for result, axis in axes.items() if axis is not None}
        shared = frozenset(part.result for part in producers if not _moves(tiling.boxes[part.result], name))
        others = prod(ceil_div(sizes[other], tile[other]) for other in tile if other != name)
        least_strips = ceil_div(BLOCKS_A_THREAD * cpu.costs.threads, others)
        strips = next((count for count in range(least_strips, tiles) if tiles % count == 0), None)
        if (carried or shared) and rest == 0 and strips is not None:
            carry = Carry(name, sizes[name] // strips, carried, shared)
            yield _priced(root, producers, tile, tiling.boxes, carry, cpu)


def _moves(box: Sequence[Span], counter: str) -> bool:
    return any(counter in span.start.variables for span in box)


def tiling_with(root: Part, producers: Sequence[Part], tile: Extents, cpu: Cpu) -> FusedTiling:
    """The cycles and the memory that `root` and its fused producers take with one size of tile."""
    return _priced(root, producers, tile, _boxes(root, producers, tile), None, cpu)


def _priced(
    root: Part, producers: Sequence[Part], tile: Extents, boxes: dict[object, list[Span]], carry: Carry | None, cpu: Cpu
) -> FusedTiling:
    costs, sizes = cpu.costs, root.space.parallel
    blocks = tiles = prod(ceil_div(sizes[name], extent) for name, extent in tile.items())
    shapes = [(part, [span.extent for span in boxes[part.result]]) for part in producers]
    held = sum(prod(shape) * part.itemsize for part, shape in shapes)

    shapes.append((root, list((sizes | tile).values())))
    streamed = sum(part.operand_bytes(shape, boxes) for part, shape in shapes)
    read_again = sum(part.exposed_rereads(shape, tiles, boxes) for part, shape in shapes)
    cycles = tiles * sum(part.arithmetic(shape) + costs.fused_tile_cycles for part, shape in shapes)
    cycles += _round_trip_cycles(tiles * held, held, cpu) + _rereading_cycles(read_again, (held + streamed) / 2, cpu)
    cycles += tiles * root.scattering(shapes[-1][1])
    if carry is not None:
        blocks //= carry.strip // tile[carry.dimension]
        steps = sizes[carry.dimension] // tile[carry.dimension]
        for part, shape in shapes[:-1]:
            if part.result in carry.axes:
                cycles -= (tiles - blocks) * part.saving(shape, carry.axes[part.result], steps, held, cpu)
            elif part.result in carry.shared:
                writing = _round_trip_cycles(prod(shape) * part.itemsize, held, cpu) / 2
                cycles -= (tiles - blocks) * (part.arithmetic(shape) + writing)

    # Take the mean of the work on one thread and on several, some of which may be idle at the end.
    imbalance = round_up(blocks, costs.threads) / blocks
    cycles = cycles * (1 + imbalance) / 2
    if any(sizes[name] % extent for name, extent in tile.items()):
        cycles *= 1 + costs.ragged_tile_penalty
    return FusedTiling(cycles + costs.launch_cycles, tile, boxes, held, carry)


def prefetching_part(parts: Sequence[Part], tiling: FusedTiling, cpu: Cpu) -> int | None:
    """The number of the largest product among fused parts, if their tensors are so large that it should fetch them."""
    shared = tiling.carry.shared if tiling.carry is not None else ()
    products = [number for number, part in enumerate(parts) if part.is_product and part.result not in shared]
    others = [part for part in parts if not part.is_product]
    touched = sum(part.operand_bytes(part.shape, tiling.boxes) for part in others)
    if not parts[-1].is_product:
        touched += parts[-1].bytes
    if touched <= cpu.l2_bytes * cpu.costs.prefetch_rows_above:
        return None
    return max(products, key=lambda number: parts[number].alone, default=None)
