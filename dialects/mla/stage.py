"""An MLA's stages and layers, on whole tensors."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from xdsl.ir import Block, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, opt_prop_def, region_def, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import RecursiveMemoryEffect

from ...targets.backend import Backend
from ..common.attributes import MappingAttr
from ..common.interfaces import Executable, Machine
from ..common.numbers import IntAttr, parse_settings, print_settings
from ..common.syntax import parse_attributes
from ..common.tensors import require
from ..graph import StageOp, YieldOp, yielded
from ..graph.stage import require_same
from .buffers import BuffersAttr, MemoryNameAttr
from .form import RANK, REDUCED, LayerForm
from .matching import form_of
from .stacks import OperandNamesAttr, StackAttr


@irdl_op_definition
class MlaStageOp(StageOp):
    """What runs on the accelerator: layers, and ops between them that only move data. It becomes one program."""

    name = "mla.stage"
    BACKEND: ClassVar[Backend] = Backend.MLA


@irdl_op_definition
class LayerOp(IRDLOperation, Executable):
    """One run of the array with its post-processing, or of the vector unit. It reads the values around it.

    Its `mapping` gives the loops, and `buffers` the room for each operand's tiles. The memories below `finished_in`
    hold the output as sums. With `stack`, it and the next layers run together, a stripe at a time; each of those
    lists as `resident` the operands that are whole on chip. With `prefetch 1`, the step before fetches its constants,
    or those of its stack. With `planes`, its image lies in planes of so many channels.

    %y = mla.layer mapping [OY by 4 holds(O: dram, ...), ..., K spatial across D1]
                   buffers [O: sram 2 x [1, 4, 7, 1, 8], ...] finished_in sram -> tensor<1x7x7x8xi8> {
      %sums = graph.conv %x, %w ...
      %r = graph.requantize %sums, %bias, %multiplier ...
      graph.yield %r
    }
    """

    name = "mla.layer"
    mapping = opt_prop_def(MappingAttr)
    buffers = opt_prop_def(BuffersAttr)
    finished_in = opt_prop_def(MemoryNameAttr)
    stack = opt_prop_def(StackAttr)
    resident = opt_prop_def(OperandNamesAttr)
    prefetch = opt_prop_def(IntAttr)
    planes = opt_prop_def(IntAttr)
    result = result_def()
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(self, block: Block, value: SSAValue):
        """Wraps a block that has no terminator yet, and yields `value` from it."""
        block.add_op(YieldOp(value))
        super().__init__(result_types=[value.type], regions=[Region(block)])

    @property
    def form(self) -> LayerForm:
        form = form_of(list(self.body.block.ops)[:-1])
        require(
            form is not None and form.output.value in yielded(self.body),
            "a layer is one integer convolution of up to two axes, matrix product, pool or reduction, "
            "followed by a chain of requantize and lookup; either part may be missing. Or it is one short graph.vector",
        )
        assert form is not None
        return form

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return machine.run(self.body)

    def verify_(self) -> None:
        require_same(yielded(self.body), self.results, "what the layer yields")
        sizes = self.form.sizes
        if self.mapping is not None:
            self.mapping.data.check(sizes, frozenset(REDUCED))
        for buffer in self.buffers.data if self.buffers else ():
            is_valid = buffer.count in (1, 2) and len(buffer.shape) == RANK and min(buffer.shape) > 0
            require(is_valid, f"{buffer.operand} needs 1 or 2 buffers in {buffer.memory}, with {RANK} positive lengths")

    def print(self, printer: Printer) -> None:
        print_settings(printer, self)
        printer.print_string(" -> ")
        printer.print_attribute(self.result.type)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        settings = parse_settings(parser, cls)
        parser.parse_punctuation("->")
        type = parser.parse_type()
        attributes = parse_attributes(parser)
        return cls.create(
            properties=settings,
            result_types=[type],
            attributes=attributes,
            regions=[parser.parse_region()],
        )
