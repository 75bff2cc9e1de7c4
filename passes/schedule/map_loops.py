"""Choose each kernel's loop nest. A kernel that has a mapping keeps it. Open sizes are mapped as typical ones.

%y = apu.kernel -> tensor<64x64xf32> {
  graph.matmul                   ->    apu.kernel mapping [m by 32 threaded, k by 16, m by 6, c, m unrolled, ...]
}
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.layout import Layout
from ...algebra.regions import Span
from ...algebra.schedule import Loop, Mapping, Tag
from ...algebra.sizes import Size, dims_in, typical, typical_values
from ...algebra.space import Space, at_typical_size
from ...dialects.common.attributes import MappingAttr, layout_of
from ...dialects.common.module import target_of
from ...dialects.common.numbers import IntsAttr
from ...dialects.common.tensors import is_open, sizes_of
from ...dialects.graph import ConstantOp
from ...dialects.kernel import KernelOp
from ...mapping.cpu.access import Extents
from ...mapping.cpu.fusion import FusedTiling, best_tiling, prefetching_part, tiling_with
from ...mapping.cpu.open_sizes import best_open_tiling, for_all_sizes, within
from ...mapping.cpu.parts import Part
from ...mapping.cpu.problem import Problem
from ...mapping.cpu.search import best_mapping, candidates, runners_up
from ...targets.cpu import Cpu
from .clusters import TILE
from .traversal import compiled_stages, kernels_in


def _is_constant(operand: Hashable) -> bool:
    return isinstance(cast(SSAValue, operand).owner, ConstantOp)


def problem_of(kernel: KernelOp, cpu: Cpu) -> Problem:
    """A whole kernel, as the mapper sees it."""
    return _problem(kernel, at_typical_size(kernel.space()), cpu, None, {})


def _typical_layout(layout: Layout, sizes: Sequence[Size]) -> Layout:
    return layout.at(sizes, typical_values(dims_in([*sizes, *layout.steps])))


def _typical_box_layout(producer: KernelOp, box: Sequence[Span]) -> Layout:
    """How a box that was found for the typical size is stored at that size."""
    axes = zip(box, sizes_of(producer.result), strict=True)
    box = [Span.whole(size) if span.extent >= typical(size) else span for span, size in axes]
    return _typical_layout(producer.box_layout(box), producer.box_sizes(box))


def _problem(
    kernel: KernelOp, space: Space, cpu: Cpu, extents: Sequence[int] | None, boxes: dict[object, Layout]
) -> Problem:
    """A part of a kernel with these extents, among fused producers that are stored in `boxes`."""

    def layout(operand: Hashable) -> Layout:
        value = cast(SSAValue, operand)
        return boxes.get(value) or _typical_layout(layout_of(value), sizes_of(value))

    return Problem.of(space, layout, _is_constant, layout(kernel.result), cpu, extents)


def _tiling(kernel: KernelOp, root: Part, producers: Sequence[Part], cpu: Cpu) -> FusedTiling:
    """The tiles that the kernel asks for, which its mapping will then record; else the quickest."""
    asked = kernel.attributes.pop(TILE, None)
    if isinstance(asked, IntsAttr):
        tile = {name: extent for name, extent in zip(root.space.parallel, asked.data, strict=False) if extent > 0}
        return tiling_with(root, producers, tile, cpu)
    members = (*kernel.producers, kernel)
    if any(is_open(op.result) for op in members):
        return best_open_tiling([*producers, root], [Part(op.space(), op.result, cpu) for op in members], cpu)
    return best_tiling(root, producers, cpu)


def _map_tiled(kernel: KernelOp, cpu: Cpu, ranks: dict[KernelOp, int]) -> Mapping:
    """Map a kernel and its producers. Threads share out tiles, and each computes its part of every producer."""
    space, spaces = kernel.space(), {producer: producer.space() for producer in kernel.producers}
    root = Part(at_typical_size(space), None, cpu)
    parts = {producer: Part(at_typical_size(spaces[producer]), producer.result, cpu) for producer in spaces}
    tiling = _tiling(kernel, root, list(parts.values()), cpu)
    boxes: dict[object, Layout] = {op.result: _typical_box_layout(op, tiling.boxes[op.result]) for op in parts}
    for producer, part in parts.items():
        if producer.mapping is None:
            extents = [span.extent for span in tiling.boxes[producer.result]]
            problem = _problem(producer, part.space, cpu, extents, boxes)
            if tiling.carry is not None and producer.result in tiling.carry.axes:
                sliding = list(part.space.parallel)[tiling.carry.axes[producer.result]]
                problem = replace(problem, varying=frozenset([sliding]))
            mapping = _covering(_map_inside((), problem, ranks.get(producer, 0)), spaces[producer])
            producer.mapping = MappingAttr(_widened(mapping, spaces[producer], problem, is_threaded=False))

    tile, usual = tiling.tile, within(tiling.tile, root)
    problem = _problem(kernel, root.space, cpu, list((root.space.parallel | usual).values()), boxes)
    problem = replace(problem, apart=problem.apart | (tile.keys() - usual.keys()))
    inner = _widened(_map_inside(tile, problem, ranks.get(kernel, 0)), space, problem, is_threaded=False)
    outer = _tile_loops(kernel, tiling, inner)
    if outer and not space.extents:
        outer[-1] = replace(outer[-1], prefetches_in=prefetching_part([*parts.values(), root], tiling, cpu))
    return Mapping((*outer, *inner.loops))


def _tile_loops(kernel: KernelOp, tiling: FusedTiling, inner: Mapping) -> list[Loop]:
    """The loops over a kernel's tiles, of which the last computes its producers. `inner` has the loops in a tile."""
    sizes, carry = kernel.dimensions, tiling.carry

    def loop_by(name: str, extent: int, tag: Tag) -> Loop:
        axis = next((loop.axis for loop in inner.loops if loop.axis[0] == name), (name,))
        return Loop(axis, extent * prod(sizes[other] for other in axis[1:]), tag)

    blocks = tiling.tile if carry is None else tiling.tile | {carry.dimension: carry.strip}
    loops = [loop_by(name, extent, Tag.THREADED) for name, extent in blocks.items()]
    numbers = {producer.result: number for number, producer in enumerate(kernel.producers)}
    if carry is not None:
        carried = tuple(number for result, number in numbers.items() if result in carry.axes)
        computed = tuple(number for result, number in numbers.items() if result not in carry.shared)
        steps = loop_by(carry.dimension, tiling.tile[carry.dimension], Tag.SERIAL)
        loops.append(replace(steps, computes=computed, carries=carried))
    elif loops:
        loops[-1] = replace(loops[-1], computes=tuple(numbers.values()))
    return loops


def fused_mappings(
    kernel: KernelOp, cpu: Cpu, tile: Extents | None = None, ranks: dict[KernelOp, int] | None = None
) -> tuple[Mapping, ...]:
    """The mappings that a kernel's producers and then the kernel itself would get. The IR is left as it was.

    `tile` takes the place of the quickest tiles. A kernel in `ranks` gets the mapping so many places behind its best.
    """
    producers, attributes = kernel.producers, dict(kernel.attributes)
    given = [producer.mapping for producer in producers]
    if tile is not None:
        kernel.attributes[TILE] = IntsAttr.of(tile.get(name, 0) for name in kernel.dimensions)
    try:
        own = _map_tiled(kernel, cpu, ranks or {})
        return (*(producer.mapping.data for producer in producers if producer.mapping is not None), own)
    finally:
        kernel.attributes = attributes
        for producer, mapping in zip(producers, given, strict=True):
            producer.mapping = mapping


def _widened(mapping: Mapping, space: Space, problem: Problem, is_threaded: bool) -> Mapping:
    """A mapping of the typical `problem`, as one of the open space."""
    return for_all_sizes(mapping, space, problem.sizes, problem.lanes, is_threaded)


def _map_inside(tile: Collection[str], problem: Problem, rank: int) -> Mapping:
    """The mapping of one tile that so many others are estimated to beat; the best, if there are no more.

    A dimension that is cut into tiles can be collapsed only with later, whole ones.
    """

    def fits(mapping: Mapping) -> bool:
        return not any(name in tile for loop in mapping.loops for name in loop.axis[1:])

    if rank > 0 and len(rivals := list(filter(fits, runners_up(problem, is_threaded=False)))) >= rank:
        return rivals[rank - 1]
    best = best_mapping(problem, is_threaded=False)
    if not fits(best.mapping):
        every = candidates(problem, is_threaded=False, slack=inf)
        others = [candidate for candidate in every if fits(candidate.mapping)]
        best = min(others, key=lambda candidate: candidate.cycles)
    return best.mapping


def _covering(mapping: Mapping, space: Space) -> Mapping:
    """Add loops for the dimensions in which a producer's box is one element thick, to suit any other box too."""
    walked = {name for loop in mapping.loops for name in loop.axis}
    thin = [Loop((name,)) for name, size in space.parallel.items() if size > 1 and name not in walked]
    return Mapping((*thin, *mapping.loops))


def map_kernel(kernel: KernelOp, cpu: Cpu) -> None:
    """Give a kernel its mapping, unless it has one."""
    if kernel.mapping is not None:
        return
    if kernel.producers:
        kernel.mapping = MappingAttr(_map_tiled(kernel, cpu, {}))
    else:
        is_outermost = not isinstance(kernel.parent_op(), KernelOp)
        space = kernel.space()
        problem = _problem(kernel, at_typical_size(space), cpu, None, {})
        kernel.mapping = MappingAttr(
            _widened(best_mapping(problem, is_outermost).mapping, space, problem, is_outermost)
        )


@dataclass(frozen=True)
class MapLoopsPass(ModulePass):
    name = "map-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = target_of(op).cpu
        for stage in compiled_stages(op):
            for kernel in kernels_in(stage):
                map_kernel(kernel, cpu)
