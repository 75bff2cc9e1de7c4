"""The command of the vector unit."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def, prop_def, var_operand_def
from xdsl.parser import AttrParser

from ...algebra.vector import MOST_INPUTS, MOST_INSTRUCTIONS, MOST_REGISTERS, Instruction, Routine, reduces
from ..common.interfaces import Machine
from ..common.numbers import IntsAttr, Setting
from ..common.tensors import require
from ..graph.vector import check_instructions, format_instructions, parse_instructions
from ..graph.vector_arithmetic import OnArrays, run
from ..loop import LowOp
from .commands import VECTOR, require_issued
from .form import RANK
from .tiles import RangeType, TileType, TileValue, tile_op

ROW_AXIS = 3
"""Rows lie along G."""


@irdl_attr_definition
class RoutineAttr(Setting):
    """Passes of instructions, which in turn run once for a row, and for each vector of it."""

    name = "mla.routine"
    data: Routine

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Routine:
        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_instructions(parser)))

    def format_bare(self) -> str:
        return f"[{', '.join(map(format_instructions, self.data))}]"


@irdl_op_definition
class VectorOp(LowOp):
    """Runs the vector unit over a box of B, OY, OX, G and K: five ranges, the output, and the inputs.

    The instructions are those of `graph.vector`, with rows along G. One vector covers `unrolls` of the box.
    """

    name = "mla.vector"
    b = operand_def(RangeType)
    oy = operand_def(RangeType)
    ox = operand_def(RangeType)
    g = operand_def(RangeType)
    k = operand_def(RangeType)
    output = operand_def(TileType)
    inputs = var_operand_def(TileType)
    routine = prop_def(RoutineAttr)
    unrolls = prop_def(IntsAttr)

    @property
    def box(self) -> Sequence[SSAValue]:
        return self.b, self.oy, self.ox, self.g, self.k

    @property
    def instructions(self) -> list[Instruction]:
        return [instruction for instructions in self.routine.data for instruction in instructions]

    def check(self) -> None:
        require_issued(self, VECTOR)
        instructions, unrolls = self.instructions, self.unrolls.data
        check_instructions(instructions, len(self.inputs), tile_op(self.output).dtype)
        require(len(self.inputs) <= MOST_INPUTS, f"a routine has at most {MOST_INPUTS} inputs")
        require(len(instructions) <= MOST_INSTRUCTIONS, f"a routine has at most {MOST_INSTRUCTIONS} instructions")
        require(all(x.target < MOST_REGISTERS for x in instructions), f"the registers are r0 to r{MOST_REGISTERS - 1}")
        for number, own in enumerate(self.routine.data):
            require(not reduces(own[:-1] if number % 2 else own), "a reduction must end a pass over the row")
        require(len(unrolls) == RANK and min(unrolls) > 0, f"expected {RANK} positive unrolls")
        require(not reduces(instructions) or prod(unrolls) == unrolls[ROW_AXIS], "a reduction takes a row at a time")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        box: list[range] = list(operands[:RANK])
        output: TileValue = operands[RANK]
        inputs = [tile.read(box) for tile in operands[RANK + 1 :]]
        with np.errstate(all="ignore"):
            stored = run(OnArrays(), self.instructions, inputs, ROW_AXIS, output.op.dtype)
        store_pass = max(number for number, instructions in enumerate(self.routine.data) if instructions)
        if store_pass % 2 == 0:
            box[ROW_AXIS], stored = output.box[ROW_AXIS], stored.take([0], ROW_AXIS)
        output.write(box, stored)
        return ()
