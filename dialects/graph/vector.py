"""The op that a vector unit runs, and its instructions as text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, opt_prop_def, prop_def, var_operand_def
from xdsl.parser import AttrParser

from ...algebra.vector import ARITIES, REDUCTIONS, Instruction, Program, Register, Source, along_row, reduces
from ..common.numbers import IntAttr, Setting, format_number, number_from_text, parse_number_text
from ..common.tensors import Array, Shape, dtype_of, require, shape_of, tensor_type
from .builder import GraphBuilder
from .composite import CompositeOp
from .integer import FLOAT32
from .primitive import broadcast_shapes
from .vector_arithmetic import OnArrays, OnValues, run

LOADED_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "float32")
STORED_TYPES = ("int8", "uint8", "int16", "uint16", "float32")


def _format_source(source: Source) -> str:
    return f"r{source.number}" if isinstance(source, Register) else format_number(np.float32(source))


def _format_instruction(instruction: Instruction) -> str:
    arguments = ", ".join(map(_format_source, instruction.sources))
    call = f"{instruction.opcode}({instruction.input if instruction.opcode == 'load' else arguments})"
    return call if instruction.opcode == "store" else f"r{instruction.target} = {call}"


def _register(parser: AttrParser, word: str) -> Register:
    if word[0] != "r" or not word[1:].isdecimal():
        parser.raise_error(f"expected a register, such as r0, or a number, and not {word}")
    return Register(int(word[1:]))


def _parse_source(parser: AttrParser) -> Source:
    word = parser.parse_optional_identifier()
    if word is not None and word not in ("inf", "nan"):
        return _register(parser, word)
    return float(number_from_text(word or parse_number_text(parser), FLOAT32))


def _parse_instruction(parser: AttrParser) -> Instruction:
    opcode, target = parser.parse_identifier(), 0
    if opcode != "store":
        target = _register(parser, opcode).number
        parser.parse_punctuation("=")
        opcode = parser.parse_identifier()
    if opcode == "load":
        with parser.in_parens():
            return Instruction(opcode, target, input=parser.parse_integer())
    sources = parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: _parse_source(parser))
    return Instruction(opcode, target, tuple(sources))


def format_instructions(instructions: Sequence[Instruction]) -> str:
    return f"[{', '.join(map(_format_instruction, instructions))}]"


def parse_instructions(parser: AttrParser) -> tuple[Instruction, ...]:
    return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: _parse_instruction(parser)))


def check_instructions(instructions: Sequence[Instruction], inputs: int, stored: np.dtype[Any]) -> None:
    """Verify that each instruction exists and has its sources, and that the last stores what a type can hold."""
    written: set[int] = set()
    for instruction in instructions:
        opcode = instruction.opcode
        require(opcode in ARITIES, f"there is no instruction {opcode}; there are {', '.join(ARITIES)}")
        require(len(instruction.sources) == ARITIES[opcode], f"{opcode} takes {ARITIES[opcode]} sources")
        require(opcode != "load" or 0 <= instruction.input < inputs, f"there is no input {instruction.input}")
        require(written.issuperset(instruction.reads), f"{opcode} reads a register that nothing has written")
        written.add(instruction.target)
    stores = [instruction for instruction in instructions if instruction.opcode == "store"]
    require(len(stores) == 1 and stores[0] is instructions[-1], "the last instruction, and no other, must be a store")
    require(stored.name in STORED_TYPES, f"the result must be one of {', '.join(STORED_TYPES)}, not {stored}")
    least, most = (-np.inf, np.inf) if stored.kind == "f" else (np.iinfo(stored).min, np.iinfo(stored).max)
    ends = [end for end in stores[0].sources[1:] if not isinstance(end, Register)]
    require(len(ends) == 2 and least <= ends[0] <= ends[1] <= most, f"a store's bounds must be a range of {stored}")


@irdl_attr_definition
class ProgramAttr(Setting):
    """The instructions of a `graph.vector`."""

    name = "graph.program"
    data: Program

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Program:
        return parse_instructions(parser)

    def format_bare(self) -> str:
        return format_instructions(self.data)


@irdl_op_definition
class VectorOp(CompositeOp):
    """A short program on each element of its operands, which broadcast, and on their rows along an axis.

    Registers hold float32. `mad(a, b, c)` is a * b + c, rounded twice; `pick(a, b, c)` is b where a < 0, and else c;
    `row_sum(a, b)` rounds each a * b to an integer, and adds those exactly. There are also `max`, `min`, `div`, `sqrt`,
    `exp2` and `row_max`. `store(a, low, high)` clamps, and rounds half to even if the result is of integers.

    %y = graph.vector %x program [r0 = load(0), r1 = row_sum(r0, 1.0), r2 = mad(r1, -0.125, r0),
                                  store(r2, -128.0, 127.0)] axis 1 : tensor<4x8xi8>
    """

    name = "graph.vector"
    tensors = var_operand_def(TensorType)
    program = prop_def(ProgramAttr)
    axis = opt_prop_def(IntAttr)

    def __init__(self, inputs: Sequence[SSAValue], program: Program, dtype: DTypeLike, axis: int | None = None):
        settings: dict[str, Setting] = {"program": ProgramAttr(program)}
        if axis is not None:
            settings["axis"] = IntAttr(axis)
        super().__init__(inputs, tensor_type((), dtype), **settings)

    @property
    def space(self) -> Shape:
        """The shape that the operands broadcast to. The result has it too, unless it has one value for each row."""
        return broadcast_shapes(*map(shape_of, self.inputs))

    @property
    def row_axis(self) -> int:
        return len(self.space) - 1 if self.axis is None else self.axis.data

    @property
    def inputs_vary(self) -> list[bool]:
        """For each operand, whether it has all of a row."""
        row = slice(self.row_axis, self.row_axis + 1)
        return [self._ranked(value)[row] == self.space[row] for value in self.inputs]

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that it can store."""
        low, high = (end for end in self.program.data[-1].sources[1:] if not isinstance(end, Register))
        return low, high

    def _ranked(self, value: SSAValue) -> Shape:
        shape = shape_of(value)
        return (1,) * (len(self.space) - len(shape)) + shape

    def infer(self) -> TensorType:
        program, dtype = self.program.data, dtype_of(self.result)
        require(len(self.inputs) > 0, "a vector program needs an operand")
        for value in self.inputs:
            require(dtype_of(value).name in LOADED_TYPES, f"a vector program cannot load {dtype_of(value)}")
        check_instructions(program, len(self.inputs), dtype)
        require(all(x.target == n for n, x in enumerate(program[:-1])), "instruction n must write register n")
        require(reduces(program) == (self.axis is not None), "a program has an axis if, and only if, it reduces")
        shape = list(self.space)
        require(all(shape), "a vector program needs elements")
        if self.axis is not None:
            require(0 <= self.axis.data < len(shape), f"there is no axis {self.axis.data}")
            varies = along_row(program, self.inputs_vary)
            reduced = (x for x in program if x.opcode in REDUCTIONS)
            require(all(any(varies[read] for read in x.reads) for x in reduced), "a reduction must read a whole row")
            if not varies[-1]:
                shape[self.axis.data] = 1
        return tensor_type(shape, dtype)

    def evaluate(self, *arrays: Array) -> Array:
        inputs = [array.reshape(self._ranked(value)) for value, array in zip(self.inputs, arrays, strict=True)]
        stored = run(OnArrays(), self.program.data, inputs, self.row_axis, dtype_of(self.result))
        return np.array(np.broadcast_to(stored, self.shape))

    def decompose(self, build: GraphBuilder) -> SSAValue:
        inputs = [build.reshape(value, self._ranked(value)) for value in self.inputs]
        on = OnValues(build.builder, build.location)
        return build.broadcast(run(on, self.program.data, inputs, self.row_axis, dtype_of(self.result)), self.shape)
