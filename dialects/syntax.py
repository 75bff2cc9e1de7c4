"""Parsing operands without their types, which our syntax leaves out because values are defined before their uses."""

from xdsl.ir import SSAValue
from xdsl.parser import Parser


def parse_optional_value(parser: Parser) -> SSAValue | None:
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error("this value is not defined yet", operand.span)
    return values[operand.index]


def parse_value(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_value(parser), "expected an operand")
