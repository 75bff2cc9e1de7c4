"""Making choices for a typical size that serve every size."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import prod

from ...algebra.rounding import round_up
from ...algebra.schedule import REGISTER_TAGS, Axis, Loop, Mapping, Tag
from ...algebra.space import Space
from ...targets.cpu import Cpu
from .access import Extents
from .fusion import FusedTiling, best_tiling, every_tiling, tiling_with
from .parts import Part

GREATEST_SIZE_WEIGHT = 0.5
"""How much a tiling's slowness at the greatest size counts, beside its slowness at the typical size."""


def best_open_tiling(typical: Sequence[Part], greatest: Sequence[Part], cpu: Cpu) -> FusedTiling:
    """The tiles that suit both sizes of a kernel, each given as its producers and then its root.

    The boxes are those of the typical size, which a tile may exceed.
    """
    *producers, root = typical
    *great_producers, great_root = greatest
    usual = tiling_with(great_root, great_producers, best_tiling(root, producers, cpu, is_open=True).tile, cpu)
    large = [usual, *every_tiling(great_root, great_producers, cpu)]
    small = [tiling_with(root, producers, within(tiling.tile, root), cpu) for tiling in large]
    least_large, least_small = (min(tiling.cycles for tiling in tilings) for tilings in (large, small))

    def slowness(pair: tuple[FusedTiling, FusedTiling]) -> float:
        return pair[0].cycles / least_small + GREATEST_SIZE_WEIGHT * pair[1].cycles / least_large

    at_typical, at_greatest = min(zip(small, large, strict=True), key=slowness)
    return replace(at_typical, tile=at_greatest.tile)


def within(tile: Extents, root: Part) -> Extents:
    """A tile without the cuts that a space is too small to have."""
    return {name: extent for name, extent in tile.items() if extent < root.space.parallel[name]}


def for_all_sizes(mapping: Mapping, space: Space, sizes: dict[str, int], lanes: int, is_threaded: bool) -> Mapping:
    """Add the loops that the open dimensions of a space need when they are longer than the `sizes` that were mapped.

    A register tile must not grow with them. Nor must what an outer loop reads again on each trip, so a greater size
    is walked in pieces of the typical one.
    """
    loops = list(mapping.loops)
    walked = {name for loop in loops for name in loop.axis}
    threaded = sum(1 for loop in loops if loop.tag is Tag.THREADED)
    for name in space.extents:
        if name in space.parallel and name not in walked:
            loops.insert(threaded, Loop((name,)))
        elif name not in walked:
            _insert_around_registers(loops, Loop((name,)), space.reduced)

    order = list(space.sizes)
    pieces: list[Loop] = []
    for axis in _open_axes(mapping, space.extents):
        depth, first = next((depth, loop) for depth, loop in enumerate(loops) if loop.axis == axis)
        step = lanes if first.tag is Tag.VECTOR else first.tile
        extent = round_up(prod(sizes.get(name, 1) for name in axis), step)
        is_repeated = any(order.index(outer.axis[0]) > order.index(axis[0]) for outer in loops[:depth])
        if first.tag in REGISTER_TAGS:
            _insert_around_registers(loops, Loop(axis, extent), space.reduced)
        elif is_repeated and axis[0] not in space.reduced:
            pieces.append(Loop(axis, extent, Tag.THREADED if is_threaded else Tag.SERIAL))
    return Mapping((*pieces, *loops))


def _open_axes(mapping: Mapping, open_dimensions: Collection[str]) -> list[Axis]:
    axes = dict.fromkeys(loop.axis for loop in mapping.loops)
    return [axis for axis in axes if any(name in open_dimensions for name in axis)]


def _insert_around_registers(loops: list[Loop], new: Loop, reduced: Collection[str]) -> None:
    """Put a loop just outside the register tile, and, unless it is one of them, outside the reduction's loops."""

    def is_inside(loop: Loop) -> bool:
        return loop.tag in REGISTER_TAGS or (loop.axis[0] in reduced and new.axis[0] not in reduced)

    loops.insert(next((depth for depth, loop in enumerate(loops) if is_inside(loop)), len(loops)), new)
