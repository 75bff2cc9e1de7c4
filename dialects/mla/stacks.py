"""How the IR records which layers run together, and what of their operands is on chip."""

from dataclasses import fields

from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from ...algebra.nest import Stacking
from ..common.numbers import Setting


@irdl_attr_definition
class StackAttr(Setting):
    """The stack that starts with a layer. What is left out is 0.

    [layers 3, rows 4, columns 64]
    """

    name = "mla.stack"
    data: Stacking

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Stacking:
        names = [field.name for field in fields(Stacking)]

        def parse_field() -> tuple[str, int]:
            name = parser.parse_optional_keyword_in(names) or parser.raise_error(f"expected one of {', '.join(names)}")
            return name, parser.parse_integer(allow_negative=False)

        given = dict(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parse_field))
        if not (stacking := Stacking(**{"layers": 0, **given})).is_valid:
            parser.raise_error("a stack needs layers, and either rows or channels")
        return stacking

    def format_bare(self) -> str:
        return f"[{', '.join(f'{name} {value}' for name, value in self.data.stated().items())}]"


@irdl_attr_definition
class OperandNamesAttr(Setting):
    """Some of a layer's operands, such as [I, E2]."""

    name = "mla.operand_names"
    data: tuple[str, ...]

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[str, ...]:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, parser.parse_identifier))

    def format_bare(self) -> str:
        return f"[{', '.join(self.data)}]"
