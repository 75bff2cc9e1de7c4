"""Stages: the parts of a model that each run on one back end."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import FunctionType
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure, RecursiveMemoryEffect

from ...targets.backend import Backend
from ..interfaces import Executable, Machine
from ..numbers import IntAttr
from ..syntax import parse_value, parse_values
from ..tensors import require, same_tensor


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends a region, and gives its results."""

    name = "graph.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator(), Pure())

    def __init__(self, *values: SSAValue):
        super().__init__(operands=[values])

    def print(self, printer: Printer) -> None:
        printer.print_string(" " * bool(self.values))
        printer.print_list(self.values, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(*parse_values(parser))


def yielded(region: Region) -> Sequence[SSAValue]:
    end = region.block.last_op
    require(isinstance(end, YieldOp), "the region must end with graph.yield")
    return end.operands if end is not None else ()


def require_same(values: Sequence[SSAValue], expected: Sequence[SSAValue], what: str) -> None:
    agree = len(values) == len(expected) and all(map(same_tensor, values, expected))
    require(agree, f"{what} must be ({', '.join(str(value.type) for value in expected)})")


def print_bindings(printer: Printer, arguments: Sequence[SSAValue], operands: Sequence[SSAValue]) -> None:
    """(%argument = %operand, ...)"""

    def print_binding(pair: tuple[SSAValue, SSAValue]) -> None:
        printer.print_ssa_value(pair[0])
        printer.print_string(" = ")
        printer.print_ssa_value(pair[1])

    with printer.in_parens():
        printer.print_list(zip(arguments, operands, strict=True), print_binding)


def parse_bindings(parser: Parser) -> tuple[list[Parser.Argument], list[SSAValue]]:
    def parse_binding() -> tuple[Parser.Argument, SSAValue]:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        operand = parse_value(parser)
        return argument.resolve(operand.type), operand

    pairs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_binding)
    return [argument for argument, _ in pairs], [operand for _, operand in pairs]


def print_result_types(printer: Printer, op: Operation) -> None:
    """-> type, ..."""
    printer.print_string(" -> " * bool(op.results))
    printer.print_list(op.result_types, printer.print_attribute)


def parse_result_types(parser: Parser) -> list[Attribute]:
    if not parser.parse_optional_punctuation("->"):
        return []
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


class StageOp(IRDLOperation, Executable, ABC):
    """A computation lowered for one back end. Stages are numbered from 1 in the order in which they run.

    %y = apu.stage 1 (%a = %x) -> tensor<8xf32> { ... }
    """

    BACKEND: ClassVar[Backend]

    number = prop_def(IntAttr)
    inputs = var_operand_def()
    outputs = var_result_def()
    graph = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), RecursiveMemoryEffect())

    def __init__(self, stage: int, inputs: Sequence[SSAValue], body: Block):
        region = Region(body)
        types = [value.type for value in yielded(region)]
        super().__init__(
            operands=[inputs], properties={"number": IntAttr(stage)}, result_types=[types], regions=[region]
        )

    @property
    def stage(self) -> int:
        return self.number.data

    @property
    def backend(self) -> Backend:
        return self.BACKEND

    @property
    def type(self) -> FunctionType:
        return FunctionType.from_lists(self.operand_types, self.result_types)

    def get_type(self) -> FunctionType:
        """The type that the stage has as a node of the model."""
        return self.type

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return machine.run(self.graph, *operands)

    def verify_(self) -> None:
        require(self.stage > 0, "stages are numbered from 1")
        require_same(self.graph.block.args, self.inputs, "the stage's arguments")
        require_same(yielded(self.graph), self.outputs, "what the stage yields")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.stage} ")
        print_bindings(printer, self.graph.block.args, self.inputs)
        print_result_types(printer, self)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.graph, print_entry_block_args=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        number = IntAttr(parser.parse_integer())
        arguments, inputs = parse_bindings(parser)
        types = parse_result_types(parser)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        return cls.create(
            operands=inputs,
            result_types=types,
            properties={"number": number},
            attributes={} if attributes is None else attributes.data,
            regions=[parser.parse_region(arguments)],
        )


@irdl_op_definition
class CpuStageOp(StageOp):
    """What has no compiled kernel. The interpreter runs it."""

    name = "graph.stage"
    BACKEND: ClassVar[Backend] = Backend.CPU
