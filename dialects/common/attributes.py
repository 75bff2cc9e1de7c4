"""The values of `algebra` as attributes: mappings, layouts and index expressions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from xdsl.dialects.builtin import MemRefLayoutAttr, MemRefType, NoneAttr, StringAttr, TensorType
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.ir.affine import AffineMap
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ...algebra.index import Atom, Index, Minimum, Product, Quotient, Ratio, Remainder, Variable
from ...algebra.layout import Layout, OpenLayout
from ...algebra.schedule import Loop, Mapping, Tag
from ...algebra.sizes import OpenSize, Size, greatest
from ...algebra.space import DType
from .locations import escape, unescape
from .numbers import Setting, SizeAttr
from .tensors import (
    ELEMENT_TYPES,
    Shape,
    SizesAttr,
    bounds_of,
    dtype_of,
    encoding_of,
    is_open,
    require,
    sizes_of,
    type_parameters,
)

ItemT = TypeVar("ItemT")


def _format_name(name: str) -> str:
    """A memory's name, in quotes unless it is an identifier: a target file may call it anything."""
    if name.isascii() and name.isidentifier():
        return name
    return f'"{escape(name).data}"'


def _format_loop(loop: Loop) -> str:
    words = [loop.name]
    if loop.tile != 1:
        words.append(f"by {loop.tile}")
    if loop.tag is not Tag.SERIAL:
        words.append(loop.tag.value)
    if loop.across:
        words.append(f"across {loop.across}")
    if loop.holds:
        held = (f"{operand}: {_format_name(memory)}" for operand, memory in loop.holds)
        words.append(f"holds({', '.join(held)})")
    if loop.computes:
        words.append(f"computes({', '.join(map(str, loop.computes))})")
    if loop.carries:
        words.append(f"carries({', '.join(map(str, loop.carries))})")
    if loop.prefetches:
        words.append("prefetches")
    if loop.prefetches_in is not None:
        words.append(f"prefetches_in {loop.prefetches_in}")
    return " ".join(words)


def _parse_loop(parser: AttrParser) -> Loop:
    def parse_boundary() -> tuple[str, str]:
        operand = parser.parse_identifier()
        parser.parse_punctuation(":")
        if (quoted := parser.parse_optional_str_literal()) is not None:
            return operand, unescape(StringAttr(quoted))
        return operand, parser.parse_identifier()

    def parse_list(keyword: str, parse_item: Callable[[], ItemT]) -> tuple[ItemT, ...]:
        if not parser.parse_optional_keyword(keyword):
            return ()
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_item))

    axis = [parser.parse_identifier()]
    while parser.parse_optional_punctuation("*"):
        axis.append(parser.parse_identifier())
    tile = parser.parse_integer() if parser.parse_optional_keyword("by") else 1
    tag = next((tag for tag in Tag if parser.parse_optional_keyword(tag.value)), Tag.SERIAL)
    across = parser.parse_identifier() if parser.parse_optional_keyword("across") else ""
    holds = parse_list("holds", parse_boundary)
    computes = parse_list("computes", parser.parse_integer)
    carries = parse_list("carries", parser.parse_integer)
    prefetches = parser.parse_optional_keyword("prefetches") is not None
    prefetches_in = parser.parse_integer() if parser.parse_optional_keyword("prefetches_in") else None
    return Loop(tuple(axis), tile, tag, holds, computes, prefetches, across, carries, prefetches_in)


@irdl_attr_definition
class MappingAttr(Setting):
    """A kernel's or a layer's loops, from the outside in.

    [y*x by 56 threaded, k by 16, y*x by 6, c, y*x unrolled, k vector]
    """

    name = "loop.mapping"
    data: Mapping

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Mapping:
        return Mapping(tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_loop(parser))))

    def format_bare(self) -> str:
        return f"[{', '.join(map(_format_loop, self.data.loops))}]"


@irdl_attr_definition
class LayoutAttr(MemRefLayoutAttr, Data[Layout]):
    """Where the elements of a tensor or a buffer lie: for each axis, its digits as size:stride.

    #loop.layout<[9:16], [4:144, 16:1]>

    In a layout without blocks, a stride may be an open size.
    """

    name = "loop.layout"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        def parse_digit() -> tuple[int, Size]:
            size = parser.parse_integer(allow_negative=False)
            parser.parse_punctuation(":")
            stride = SizeAttr.parse_bare(parser)
            if greatest(stride) < 0:
                parser.raise_error("a stride cannot be negative")
            return size, stride

        def parse_axis() -> tuple[tuple[int, Size], ...]:
            return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_digit))

        axes = parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_axis)
        digits = [digit for axis in axes for digit in axis]
        if not any(isinstance(stride, OpenSize) for _, stride in digits):
            return Layout(tuple(tuple((size, greatest(stride)) for size, stride in axis) for axis in axes))
        if any(len(axis) != 1 for axis in axes):
            parser.raise_error("a layout with an open stride has one digit for each axis")
        return Layout.strided([size for size, _ in digits], [stride for _, stride in digits])

    def print_parameter(self, printer: Printer) -> None:
        layout = self.data
        axes = [", ".join(f"{size}:{stride}" for size, stride in axis) for axis in layout.axes]
        if isinstance(layout, OpenLayout):
            digits = zip(layout.padded_shape, layout.steps, strict=True)
            axes = [f"{size}:{SizeAttr(step).format_bare()}" for size, step in digits]
        printer.print_string(f"<{', '.join(f'[{axis}]' for axis in axes)}>")

    def get_affine_map(self) -> AffineMap:
        raise NotImplementedError("afe reads layouts through layout_of")


def layout_of(value: SSAValue | Attribute) -> Layout:
    """The layout of a tensor or a buffer: dense and row-major, unless its type says otherwise."""
    layout = encoding_of(value)
    if isinstance(layout, SizesAttr):
        layout = layout.data.layout
    if not isinstance(layout, LayoutAttr):
        return Layout.dense(sizes_of(value))
    shape, padded = bounds_of(value), layout.data.padded_shape
    covers = len(shape) == len(padded) and all(size <= room for size, room in zip(shape, padded, strict=True))
    require(covers, f"the layout does not cover {shape}")
    return layout.data


def is_dense(value: SSAValue) -> bool:
    return layout_of(value) == Layout.dense(sizes_of(value))


def is_open_anywhere(value: SSAValue) -> bool:
    """Whether a size or a stride is settled at run time."""
    return is_open(value) or isinstance(layout_of(value), OpenLayout)


def _laid_out(sizes: Sequence[Size], layout: Layout | None) -> tuple[Shape, Any]:
    """A type's shape and attribute. A dense layout is not written, so that equal types compare equal."""
    if layout is None or layout == Layout.dense(sizes):
        return type_parameters(sizes, NoneAttr())
    return type_parameters(sizes, LayoutAttr(layout))


def with_layout(value: SSAValue, layout: Layout) -> TensorType:
    """The tensor type with the value's shape and elements, and this layout."""
    return TensorType(ELEMENT_TYPES[dtype_of(value)], *_laid_out(sizes_of(value), layout))


def buffer_type(sizes: Sequence[Size], dtype: DType, layout: Layout | None = None) -> MemRefType:
    return MemRefType(ELEMENT_TYPES[dtype], *_laid_out(sizes, layout))


def buffer_for(value: SSAValue) -> MemRefType:
    """The type of a buffer that holds a tensor."""
    return buffer_type(sizes_of(value), dtype_of(value), layout_of(value))


def buffer_bytes(value: SSAValue) -> int:
    """The bytes from the first element to the last, gaps included."""
    return layout_of(value).span * dtype_of(value).itemsize


def numbered(index: Index, number: Callable[[str], int]) -> Index:
    """The same expression over d0, d1, ..., which stand for an op's operands. It has lost its variables' ranges."""

    def rename(atom: Atom) -> Atom:
        if isinstance(atom, Variable):
            return Variable(f"d{number(atom.name)}", 0)
        if isinstance(atom, Product | Ratio):
            return type(atom)(numbered(atom.inner, number), numbered(atom.by, number))
        return type(atom)(numbered(atom.inner, number), atom.by)

    return Index(tuple((rename(atom), factor) for atom, factor in index.terms), index.constant)


def parse_index(parser: AttrParser, parse_variable: Callable[[], str | None]) -> Index:
    """Parse what `Index.format` writes, without simplifying it. `parse_variable` gives None where there is none."""
    terms: list[tuple[Atom, int]] = []
    constant = 0
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    while True:
        number = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
        if number is not None:
            constant += sign * number
        else:
            atom = _parse_atom(parser, parse_variable)
            factor = parser.parse_integer() if parser.parse_optional_punctuation("*") else 1
            terms.append((atom, sign * factor))
        if parser.parse_optional_punctuation("+"):
            sign = 1
        elif parser.parse_optional_punctuation("-"):
            sign = -1
        else:
            return Index(tuple(terms), constant)


def _parse_atom(parser: AttrParser, parse_variable: Callable[[], str | None]) -> Atom:
    """Parse `x`, `min(index, n)`, `mul` or `div` of two indices, or `x` or `(index)` and `floordiv n` or `mod n`."""
    for keyword, operation in (("mul", Product), ("div", Ratio)):
        if parser.parse_optional_keyword(keyword):
            with parser.in_parens():
                inner = parse_index(parser, parse_variable)
                parser.parse_punctuation(",")
                return operation(inner, parse_index(parser, parse_variable))
    if parser.parse_optional_keyword("min"):
        with parser.in_parens():
            inner = parse_index(parser, parse_variable)
            parser.parse_punctuation(",")
            return Minimum(inner, parser.parse_integer())
    name = parse_variable()
    if name is None:
        with parser.in_parens():
            inner = parse_index(parser, parse_variable)
    else:
        inner = Index(((Variable(name, 0), 1),))
    for keyword, kind in (("floordiv", Quotient), ("mod", Remainder)):
        if parser.parse_optional_keyword(keyword):
            divisor = parser.parse_integer(allow_negative=False)
            if divisor == 0:
                parser.raise_error("division by 0")
            return kind(inner, divisor)
    if name is None:
        parser.raise_error("expected floordiv or mod")
    return Variable(name, 0)


@irdl_attr_definition
class IndexAttr(Setting):
    """An index expression, whose variables d0, d1, ... stand for operands."""

    name = "loop.index"
    data: Index

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Index:
        return parse_index(parser, parser.parse_optional_identifier)
