"""Lay out the constants of each reduction in the order that its mapping reads them: in panels, a register tile wide.

%w = graph.constant : tensor<64x32xf32>       ->      tensor<64x32xf32, #loop.layout<[64:16], [2:1024, 16:1]>>
apu.kernel mapping [k by 16, m, c, k vector] { graph.matmul %x, %w }
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.index import Index
from ...algebra.layout import Layout
from ...algebra.regions import Span, tiles_of
from ...algebra.rounding import ceil_div, next_power_of_two, round_up
from ...algebra.schedule import REGISTER_TAGS, Mapping, Tag
from ...algebra.space import PAIR, Space, float_factors, reads
from ...dialects.common.attributes import with_layout
from ...dialects.common.module import target_of
from ...dialects.common.tensors import shape_of
from ...dialects.graph import ConstantOp
from ...dialects.graph.builder import is_streamed
from ...dialects.kernel import KernelOp, value_of
from ...mapping.cpu.problem import packed_axes
from ...mapping.cpu.vectors import lanes_of
from ...targets.cpu import DOT_BYTES, InstructionSet
from .traversal import compiled_stages, kernels_in

MAX_PADDING = 4
"""The greatest ratio of the panels' memory to that of the weights in them, unless a dot product needs them."""


@dataclass(frozen=True)
class _Packing:
    """How one kernel's mapping wants its weights."""

    kernel: KernelOp
    space: Space
    mapping: Mapping
    lanes: int
    group_bytes: int
    """The bytes of weights that a dot product takes into one sum."""

    def layout(self, names: list[str | None], shape: tuple[int, ...], itemsize: int) -> Layout:
        """The blocks that outer loops take, then what is left of the axes, then a panel's lanes, then a dot's bytes.

        So the weights are read from first to last. Under `[c by 128, k by 48 prefetches, ...]`, a matrix [512, 96] is
        laid out as [4 blocks of c][2 panels of k][128 of c][48 of k]. `names` has the dimension of each of its axes.
        """
        inner: list[tuple[int, int]] = []
        if (lane := self._dimension(Tag.VECTOR, names)) is not None and lane not in self.space.reduced:
            axis = names.index(lane)
            inner.append((axis, self._panel(lane, shape[axis])))
        if (step := self._dimension(Tag.DOT, names)) is not None:
            axis = names.index(step)
            is_float = self.space.reduction is not None and float_factors(self.space.reduction) is not None
            inner.append((axis, PAIR if is_float else self.group_bytes // itemsize))

        panels, extents = dict(inner), list(shape)
        outer: list[tuple[int, int]] = []
        for name, block in self._blocks(names):
            axis = names.index(name)
            if block < extents[axis] and block % panels.get(axis, 1) == 0:
                if extents[axis] < shape[axis] and extents[axis] % block != 0:
                    break  # Digits cannot describe a block that does not divide the one around it.
                outer.append((axis, ceil_div(extents[axis], block)))
                extents[axis] = block
        for axis in sorted(range(len(shape)), key=lambda axis: names[axis] in self.space.reduced):
            count = ceil_div(extents[axis], panels.get(axis, 1))
            if count > 1 or (axis not in panels and extents[axis] == shape[axis]):
                outer.append((axis, count))
        outer = [(axis, prod(count for _, count in run)) for axis, run in groupby(outer, key=lambda digit: digit[0])]
        layout = Layout.blocked(len(shape), [*outer, *inner])
        if layout.span > MAX_PADDING * prod(shape) and len(inner) < 2:
            return Layout.dense(shape)
        return layout

    def _dimension(self, tag: Tag, names: list[str | None]) -> str | None:
        """The innermost dimension of the loop with this tag, if it is one of `names`."""
        return next((loop.axis[-1] for loop in self.mapping.loops if loop.tag is tag and loop.axis[-1] in names), None)

    def _panel(self, lane: str, size: int) -> int:
        """How many weights along the lanes lie side by side: a register tile's, if tiles start at multiples of that."""
        boxes = self._spans(lane)
        spans = self.mapping.spans(self.space.sizes | {lane: max((box.extent for box in boxes), default=size)})
        loops = zip(self.mapping.loops, spans, strict=True)
        panel = max(span for loop, span in loops if loop.axis[-1] == lane and loop.tag in (Tag.UNROLLED, Tag.VECTOR))
        width = min(self.lanes, next_power_of_two(spans[-1]))
        is_whole_vectors = panel % width == 0
        if panel < size and (not is_whole_vectors or any(box.start % panel != Index() for box in boxes)):
            return round_up(size + width - 1, width)  # One panel, in which a vector may start anywhere.
        if panel < size and prod(self.space.parallel.values()) == size:
            return width  # A single row waits for memory, which delivers more from several places than from one.
        if panel >= size:
            return round_up(panel, width)  # A dot product reads whole vectors, and others are quicker when aligned.
        return panel

    def _blocks(self, names: list[str | None]) -> Iterator[tuple[str, int]]:
        """The dimensions that are cut, and how finely, from the outside in as far as the loop that prefetches."""
        outer = [loop for loop in self.mapping.loops if loop.tag not in REGISTER_TAGS]
        depth = next((depth for depth, loop in enumerate(outer) if loop.prefetches), None)
        if depth is None:
            return
        for name in (name for name in self.space.parallel if name in names):
            boxes = self._spans(name)
            width = max((box.extent for box in boxes), default=self.space.parallel[name])
            if any(box.start % width != Index() for box in boxes):
                return  # The boxes overlap, so no order reads the weights just once.
            yield name, width
        for loop in outer[: depth + 1]:
            if not set(loop.axis) <= set(names):
                continue
            # A step along a collapsed axis takes some whole runs of the later dimensions, or a part of one.
            for position, name in enumerate(loop.axis):
                later = prod(self.space.sizes[other] for other in loop.axis[position + 1 :])
                if loop.tile % later == 0:
                    yield name, loop.tile // later
                    break
                if later % loop.tile != 0:
                    return
                yield name, 1

    def _spans(self, dimension: str) -> list[Span]:
        """The parts of a fused producer along a dimension."""
        axis = list(self.space.parallel).index(dimension)
        return [box[axis] for box in self._boxes]

    @cached_property
    def _boxes(self) -> list[list[Span]]:
        """The box of a fused producer, for each shape of its reader's tiles."""
        reader = self.kernel.parent_op()
        if not isinstance(reader, KernelOp) or reader.mapping is None:
            return []
        loops, number = reader.mapping.data.loops, reader.producers.index(self.kernel)
        depth = max((depth for depth, loop in enumerate(loops, 1) if number in loop.computes), default=0)
        boxes = reader.box_finder()
        return [boxes(tile)[self.kernel.result] for tile in tiles_of(loops[:depth], reader.dimensions)]


def _pack(kernel: KernelOp, mapping: Mapping, isa: InstructionSet) -> None:
    """Lay out each constant that the kernel's reduction reads plainly."""
    space = kernel.space()
    if space.reduction is None:
        return
    group_bytes = isa.byte_dot.group_bytes if isa.byte_dot else DOT_BYTES
    packing = _Packing(kernel, space, mapping, lanes_of(space, isa), group_bytes)
    for read in reads(space.reduction.body):
        weights = value_of(read)
        if not isinstance(weights.owner, ConstantOp) or is_streamed(weights):
            continue
        if (names := packed_axes(space, read)) is not None:
            _lay_out(weights.owner, packing.layout(names, shape_of(weights), read.dtype.itemsize), kernel)


def _lay_out(constant: ConstantOp, layout: Layout, reader: KernelOp) -> None:
    """Give one kernel the constant in a layout. Other readers keep theirs."""
    type = with_layout(constant.result, layout)
    if type == constant.result.type:
        return
    packed = ConstantOp(constant.blob, type)
    packed.location = constant.location
    Rewriter.insert_op(packed, InsertPoint.after(constant))
    constant.result.replace_uses_with_if(packed.result, lambda use: use.operation.parent_op() is reader)
    if not constant.result.uses:
        Rewriter.erase_op(constant)


@dataclass(frozen=True)
class PackWeightsPass(ModulePass):
    name = "pack-weights"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        isa = target_of(op).cpu.isa
        for stage in compiled_stages(op):
            for kernel in kernels_in(stage):
                if kernel.mapping is not None:
                    _pack(kernel, kernel.mapping.data, isa)
