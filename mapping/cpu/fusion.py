"""Computing several iteration spaces a tile at a time, so that what passes between them stays in cache.

The last space is cut into tiles; each tile first computes the boxes that it needs of the others. Boxes overlap where
a window reaches across tiles. That overlap, the halo, is computed again, or carried from one tile to the next.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ...algebra.index import Index
from ...algebra.regions import Span, needed_regions
from ...algebra.rounding import ceil_div, round_up
from ...algebra.space import Space
from ...targets.cpu import Cpu
from .access import Extents
from .parts import Part, rereading_cycles, round_trip_cycles
from .tile_choices import blocks_of_a_matrix, families, patches_of_an_image

BLOCKS_A_THREAD = 2
"""The fewest strips for each thread, so that one which is delayed can hand some of its work on."""
ENOUGH_EVEN_TILES = 4
"""The number of tiles that divide their dimension from which on the other tiles are left untried."""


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


def best_tiling(root: Part, producers: Sequence[Part], cpu: Cpu, is_open: bool = False) -> FusedTiling:
    """The quickest way to cut `root` into tiles, each of which first computes what it needs of the producers.

    With `is_open`, the parts stand for ones of open size, whose tiles are unequal and so carry nothing.
    """
    found: list[FusedTiling] = []
    may_carry = not is_open and not cpu.isa.is_microcontroller  # Carried boxes cannot share their memory.

    def try_tile(tile: Extents) -> FusedTiling:
        found.append(tiling := tiling_with(root, producers, tile, cpu))
        if may_carry:
            found.extend(_in_strips(root, producers, tiling, cpu))
        return tiling

    for family in filter(None, families(root)):
        if found and found[0].held <= cpu.l1_bytes and len(family[0]) > 1:
            continue  # Cutting a further dimension only helps if one row of the first is too much.
        even = [tile for tile in family if _divides_last(tile, root.space)]
        for tile in even if len(even) >= ENOUGH_EVEN_TILES else family:
            if try_tile(tile).held > max(cpu.l2_bytes, found[0].held):
                break  # The rest of the family is larger still.

    held = min(found, key=lambda tiling: tiling.cycles).held
    if may_carry and root.shape and held + root.bytes > cpu.l2_bytes:
        for tile in blocks_of_a_matrix(root):
            try_tile(tile)
    has_window = any(len(part.space.reduced) > 1 for part in (*producers, root))
    if may_carry and has_window and held > cpu.l1_bytes:
        for tile in patches_of_an_image(root):
            if try_tile(tile).held > cpu.l1_bytes:
                break
    return min(found, key=lambda tiling: tiling.cycles)


def every_tiling(root: Part, producers: Sequence[Part], cpu: Cpu) -> list[FusedTiling]:
    """The plain ways to cut `root` into bands and slices, however slow."""
    return [tiling_with(root, producers, tile, cpu) for family in families(root) for tile in family]


def _divides_last(tile: Extents, space: Space) -> bool:
    """Whether a tile's extent divides the last dimension that it cuts."""
    name = next(reversed(tile), None)
    return name is None or space.parallel[name] % tile[name] == 0


def _boxes(root: Part, producers: Sequence[Part], tile: Extents) -> dict[object, list[Span]]:
    """The region of each producer that any one tile needs."""
    indices: dict[str, Index] = {}
    for name, size in root.space.parallel.items():
        extent = tile.get(name, size)
        number = Index.variable(name, ceil_div(size, extent) if name in tile else 1)
        indices[name] = Span(number * extent, extent).anywhere(name)
    return needed_regions(root, indices, [(part.result, part) for part in producers])


def _in_strips(root: Part, producers: Sequence[Part], tiling: FusedTiling, cpu: Cpu) -> Iterator[FusedTiling]:
    """The same tiles in strips, as few as keep the threads busy; if a producer's halo or box can be kept."""
    tile, sizes = tiling.tile, root.space.parallel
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
    """The tiling with its estimate: each tile in full, less what the later tiles of a strip save."""
    costs, sizes = cpu.costs, root.space.parallel
    blocks = tiles = prod(ceil_div(sizes[name], extent) for name, extent in tile.items())
    shapes = [(part, [span.extent for span in boxes[part.result]]) for part in producers]
    held = sum(prod(shape) * part.itemsize for part, shape in shapes)

    shapes.append((root, list((sizes | tile).values())))
    streamed = sum(part.operand_bytes(shape, boxes) for part, shape in shapes)
    read_again = sum(part.exposed_rereads(shape, tiles, boxes) for part, shape in shapes)
    cycles = tiles * sum(part.arithmetic(shape) + costs.fused_tile_cycles for part, shape in shapes)
    cycles += round_trip_cycles(tiles * held, held, cpu) + rereading_cycles(read_again, (held + streamed) / 2, cpu)
    cycles += tiles * root.scattering(shapes[-1][1])
    if carry is not None:
        blocks //= carry.strip // tile[carry.dimension]
        steps = sizes[carry.dimension] // tile[carry.dimension]
        for part, shape in shapes[:-1]:
            if part.result in carry.axes:
                cycles -= (tiles - blocks) * part.saving(shape, carry.axes[part.result], steps, held, cpu)
            elif part.result in carry.shared:
                writing = round_trip_cycles(prod(shape) * part.itemsize, held, cpu) / 2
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
