"""Kernels: fused groups of `graph` ops that become one loop nest."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, ClassVar, Self, cast

from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import IRDLOperation, opt_prop_def, region_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import RecursiveMemoryEffect

from ..algebra.index import Index
from ..algebra.layout import Layout
from ..algebra.regions import Reach, Span, needed_regions, tile_layout
from ..algebra.schedule import Mapping, Tag
from ..algebra.sizes import OpenSize, Size
from ..algebra.space import Apply, Formula, Literal, Read, Reduce, Space
from .common.attributes import MappingAttr
from .common.interfaces import Executable, Machine, free_values
from .common.syntax import parse_attributes
from .common.tensors import Sizes, bounds_of, dtype_of, require, sizes_of, tensor_type
from .graph import Computation, ConstantOp, PadOp, ReducingOp, StageOp, YieldOp, splat_value, yielded
from .graph.stage import require_same

KEEPS_DENORMALS = "keeps_denormals"
"""A unit attribute on a `graph` op, for which a float32 under 1.2e-38 must not be taken for zero."""
ZERO_ROWS = "zero_rows"
"""An attribute of a `graph.conv`: so many of its input's first and last rows are zero, and need not be multiplied."""
ALIGNED_ROWS = "aligned_rows"
"""A unit attribute on a fused producer, the long rows of whose boxes are to start on cache lines."""


class KernelOp(IRDLOperation, Executable, ABC):
    """Computes what its region yields, from the values around it. The ops inside keep no results in memory.

    A kernel nested in another is a fused producer: it is computed a tile at a time, where the outer mapping says.

    %y = apu.kernel mapping [m by 4 threaded, m, k vector] -> tensor<8x16xf32> { ... }
    """

    mapping = opt_prop_def(MappingAttr)
    result = result_def()
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, block: Block, value: SSAValue, type: Attribute | None = None):
        """`block` has no terminator yet. The result is dense, unless `type` has a layout."""
        block.add_op(YieldOp(value))
        type = type or tensor_type(sizes_of(value), dtype_of(value))
        super().__init__(result_types=[type], regions=[Region(block)])

    @property
    def producers(self) -> list[KernelOp]:
        """The kernels nested in this one, in the order in which a mapping numbers them."""
        return [op for op in self.body.block.ops if isinstance(op, KernelOp)]

    @property
    def inputs(self) -> list[SSAValue]:
        """What it reads from memory. A constant that is all one number is not among them."""
        return [value for value in free_values([self]) if splat_value(value) is None]

    @property
    def keeps_denormals(self) -> bool:
        """Whether any op in it, or in its producers, asks for that."""
        return any(KEEPS_DENORMALS in op.attributes for op in self.walk())

    @property
    def border(self) -> PadOp | None:
        """The padding of a fused producer. Its tiles are stored with it, so they are read without guards."""
        if not _is_producer(self):
            return None
        return next((use.operation for use in self.result.uses if isinstance(use.operation, PadOp)), None)

    def box_finder(self) -> Callable[[dict[str, Index]], dict[object, list[Span]]]:
        """A function from any point of a tile of this kernel to the part of each producer's result that it needs."""
        producers = [(op.result, Reach(op.space())) for op in self.producers]
        return partial(needed_regions, Reach(self.space()), producers=producers)

    def box_sizes(self, box: Sequence[Span]) -> Sizes:
        """The shape in which a part of a fused producer is stored. Only a whole axis is open in it."""
        axes = zip(box, sizes_of(self.result), strict=True)
        shape: list[Size] = [size if span == Span.whole(size) else span.extent for span, size in axes]
        if (border := self.border) is not None:
            padded = zip(border.before.data, shape, border.after.data, strict=True)
            shape = [before + size + after for before, size, after in padded]
        return tuple(shape)

    def box_layout(self, box: Sequence[Span]) -> Layout:
        """How a part of a fused producer is stored."""
        return tile_layout(self.box_sizes(box), dtype_of(self.result).itemsize, ALIGNED_ROWS in self.attributes)

    def space(self, as_if_fused: bool = False) -> Space:
        """The kernel's iteration space. Its reads name SSA values: `inputs`, and the results of `producers`.

        A read of a producer's border is one outside its shape. With `as_if_fused`, that goes for any padded kernel.
        """
        block, (root,) = self.body.block, yielded(self.body)
        origins: dict[Formula, object] = {}

        def is_border(pad: PadOp) -> bool:
            inside = pad.input.owner
            return _is_producer(inside) or (as_if_fused and isinstance(inside, KernelOp))

        @cache
        def element(value: SSAValue, at: tuple[Index, ...]) -> Formula:
            op = value.owner
            if isinstance(op, PadOp) and is_border(op):
                return reader(op.input, [index - before for index, before in zip(at, op.before.data, strict=True)])
            if isinstance(op, Computation) and op.parent is block:
                formula = op.element(at, *(partial(reader, operand) for operand in op.inputs))
                origins.setdefault(formula, op.location)
                return formula
            if (number := splat_value(value)) is not None:
                return Literal(dtype_of(value), number)
            return Read(dtype_of(value), value, at)

        def reader(value: SSAValue, at: Sequence[Index]) -> Formula:
            return element(value, tuple(at))

        parallel = self.dimensions
        body = reader(root, [Index.variable(name, size) for name, size in parallel.items()])
        sizes = zip(parallel, sizes_of(root), strict=True)
        return Space(parallel, body, origins, {name: size for name, size in sizes if isinstance(size, OpenSize)})

    @property
    def dimensions(self) -> dict[str, int]:
        """The greatest size of each axis of the result, by name. The reduction names them, if it has that shape."""
        (root,) = yielded(self.body)
        shape = bounds_of(root)
        for op in self.body.block.ops:
            if isinstance(op, ReducingOp) and sizes_of(op.result) == sizes_of(root):
                return dict(zip(op.dimensions(), shape, strict=True))
        return {f"d{axis}": size for axis, size in enumerate(shape)}

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return machine.run(self.body)

    def verify_(self) -> None:
        require_same(yielded(self.body), self.results, "what the kernel yields")
        for op in self.body.block.ops:
            is_literal = isinstance(op, ConstantOp) and op.blob.splat is not None
            require(is_literal or isinstance(op, Computation | KernelOp | YieldOp), f"{op.name} cannot be in a kernel")
        pads = {use.operation for use in self.result.uses if isinstance(use.operation, PadOp)}
        require(len(pads) < 2 or not _is_producer(self), "a fused producer can be padded in only one way")
        space = self.space()
        require(sum(isinstance(node, Reduce) for node in space.nodes) < 2, "a kernel can hold only one reduction")
        require(not _hides_reduction(space), "only elementwise ops can follow a reduction")
        if self.mapping is not None:
            # An open dimension needs a loop even if it is never longer than 1, as it may be empty.
            sizes = space.sizes | {name: max(2, space.sizes[name]) for name in space.extents}
            self.mapping.data.check(sizes, frozenset(space.reduced))
            self._verify_producers(self.mapping.data, space)

    def _verify_producers(self, mapping: Mapping, space: Space) -> None:
        """Check that producers are computed outside the reduction, and no later than those that read them."""
        producers, depths = self.producers, dict[object, int]()
        is_outer = True
        for depth, loop in enumerate(mapping.loops):
            is_outer = is_outer and loop.axis[0] not in space.reduced and loop.tag is not Tag.VECTOR
            if loop.prefetches_in is not None:
                is_part = loop.prefetches_in in (*loop.computes, len(producers))
                require(
                    is_part and bool(loop.computes), f"loop {loop.name} can prefetch only in a part that it computes"
                )
            for number in loop.computes:
                require(0 <= number < len(producers), f"loop {loop.name} computes producer {number}: there is none")
                require(is_outer, f"loop {loop.name} cannot compute a producer: it is not outside the reduction")
                depths[producers[number].result] = depth
        for producer in producers:
            operands = (read.operand for read in producer.space().reads)
            is_late = (depths.get(value, -1) > depths.get(producer.result, -1) for value in operands)
            require(not any(is_late), "a producer is computed further in than another that reads it")

    def print(self, printer: Printer) -> None:
        if self.mapping is not None:
            printer.print_string(f" mapping {self.mapping.format_bare()}")
        printer.print_string(" -> ")
        printer.print_attribute(self.result.type)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if parser.parse_optional_keyword("mapping") is not None:
            properties["mapping"] = MappingAttr(MappingAttr.parse_bare(parser))
        parser.parse_punctuation("->")
        type = parser.parse_type()
        attributes = parse_attributes(parser)
        return cls.create(
            properties=properties,
            result_types=[type],
            attributes=attributes,
            regions=[parser.parse_region()],
        )


def _hides_reduction(space: Space) -> bool:
    """Whether the reduction lies under a guard, a lookup or another reduction, where no epilogue could run."""
    parts = [part for node in space.nodes if not isinstance(node, Apply) for part in node.parts]
    return any(isinstance(node, Reduce) for part in parts for node in part.walk())


def value_of(read: Read) -> SSAValue:
    """What a read in a kernel's space reads."""
    return cast(SSAValue, read.operand)


def _is_producer(op: object) -> bool:
    """Whether an op is a kernel nested in another."""
    return isinstance(op, KernelOp) and isinstance(op.parent_op(), KernelOp)


class CompiledStageOp(StageOp, ABC):
    """A stage whose ops are fused into kernels for the target's CPU."""

    KERNEL: ClassVar[type[KernelOp]]
