"""The programs of a vector unit, and their division into passes over a row.

A *program* names each value once, and ends in a store. A *routine* is the same work as lanes do it: in passes, which
run either once for a row or once for each of its vectors, on a few registers. A pass computes again what it needs of
the earlier passes' vectors, so a row may be of any length.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .rounding import ceil_div

ARITIES = {
    "load": 0, "store": 3, "mad": 3, "max": 2, "min": 2, "pick": 3, "div": 2, "sqrt": 1, "exp2": 1,
    "row_sum": 2, "row_max": 1,
}  # fmt: skip
"""The opcodes, each with the number of its sources. dialects/graph/vector_arithmetic.py defines them."""
REDUCTIONS = ("row_sum", "row_max")

MOST_INPUTS, MOST_REGISTERS, MOST_INSTRUCTIONS = 8, 16, 64
"""Of one routine."""
LONGEST_ROW = 1 << 18
"""That is reduced. Its sum then has at most 49 bits."""


class Register(NamedTuple):
    number: int


Source = Register | float


@dataclass(frozen=True)
class Instruction:
    opcode: str
    target: int
    """The register that it writes. A store writes none."""
    sources: tuple[Source, ...] = ()
    input: int = 0
    """The tensor that a load reads."""

    @property
    def reads(self) -> list[int]:
        return [source.number for source in self.sources if isinstance(source, Register)]


Program = tuple[Instruction, ...]
"""Instruction n writes register n."""

Routine = tuple[tuple[Instruction, ...], ...]
"""Passes, which may be empty. Those with an even number run once for a row, and the others for each vector."""


def reduces(instructions: Sequence[Instruction]) -> bool:
    return any(instruction.opcode in REDUCTIONS for instruction in instructions)


def along_row(program: Program, inputs_vary: Sequence[bool]) -> list[bool]:
    """For each instruction, whether its value changes along a row, given which inputs do."""
    varies: list[bool] = []
    for instruction in program:
        if instruction.opcode == "load":
            varies.append(inputs_vary[instruction.input])
        else:
            varies.append(instruction.opcode not in REDUCTIONS and any(varies[x] for x in instruction.reads))
    return varies


def schedule(program: Program, inputs_vary: Sequence[bool]) -> Routine | None:
    """A program's routine, or None if it needs more inputs, registers or instructions than a vector unit has."""
    if reduces(program):
        passes = _passes(program, along_row(program, inputs_vary))
    else:
        passes = [[], list(range(len(program)))]
    if len(inputs_vary) > MOST_INPUTS or sum(map(len, passes)) > MOST_INSTRUCTIONS:
        return None
    return _with_registers(program, passes)


def _passes(program: Program, varies: list[bool]) -> list[list[int]]:
    """The instructions of each pass. A reduction, and a store of a whole row, each end a pass over the row."""
    passes: list[list[int]] = [[]]
    for number, instruction in enumerate(program):
        if instruction.opcode in REDUCTIONS or (instruction.opcode == "store" and varies[number]):
            needed = {number}
            for earlier in reversed(range(number + 1)):
                if earlier in needed:
                    needed.update(x for x in program[earlier].reads if varies[x])
            passes += [sorted(needed), []]
        elif not varies[number]:
            passes[-1].append(number)
    return passes


def _with_registers(program: Program, passes: list[list[int]]) -> Routine | None:
    """Give each value the lowest register that is free until its last use."""
    places = [(number, value) for number, values in enumerate(passes) for value in values]
    pass_ends = {number: position for position, (number, _) in enumerate(places)}
    made_at: dict[int, int] = {}
    busy_until: list[int] = []
    for position, (number, value) in enumerate(places):
        for read in program[value].reads:
            # What an earlier pass has made must last until this one has run for every vector.
            outlasts_pass = number % 2 == 1 and places[made_at[read]][0] != number
            busy_until[made_at[read]] = pass_ends[number] + 1 if outlasts_pass else position
        made_at[value] = position
        busy_until.append(position)

    routine: list[list[Instruction]] = [[] for _ in passes]
    registers: dict[int, int] = {}
    free_from = [0] * MOST_REGISTERS
    for position, (number, value) in enumerate(places):
        instruction = program[value]
        sources = tuple(Register(registers[x.number]) if isinstance(x, Register) else x for x in instruction.sources)
        target = next((register for register, first in enumerate(free_from) if first <= position), None)
        if target is None:
            return None
        registers[value], free_from[target] = target, busy_until[position]
        routine[number].append(
            replace(instruction, target=0 if instruction.opcode == "store" else target, sources=sources)
        )
    return tuple(map(tuple, routine))


@dataclass(frozen=True)
class PassWork:
    """What one pass asks of the lanes and the ports."""

    repeats: bool
    """Whether it runs for each vector of a row, and not once."""
    loads: tuple[str, ...]
    """The operands that it reads."""
    opcodes: tuple[str, ...]
    """Of its other instructions."""


@dataclass(frozen=True)
class VectorWork:
    """A routine as the mapper sees it. Its numbers are left out, so that like layers are equal."""

    passes: tuple[PassWork, ...]

    @staticmethod
    def of(routine: Routine, operands: Sequence[str]) -> "VectorWork":
        """`operands` has a name for each input."""
        passes: list[PassWork] = []
        for number, instructions in enumerate(routine):
            loads = tuple(operands[x.input] for x in instructions if x.opcode == "load")
            passes.append(PassWork(number % 2 == 1, loads, tuple(x.opcode for x in instructions if x.opcode != "load")))
        return VectorWork(tuple(passes))

    @property
    def reduces(self) -> bool:
        """If it does, a row cannot be cut."""
        return any(opcode in REDUCTIONS for work in self.passes for opcode in work.opcodes)

    def instructions(self, elements: int, row: int) -> int:
        """Those that a single lane would run, for some elements in rows of this length."""
        return sum((len(x.loads) + len(x.opcodes)) * (elements if x.repeats else elements // row) for x in self.passes)


def even_part(count: int, lanes: int) -> int:
    """The fewest lanes that cover some elements in as few vectors as all the lanes do."""
    return ceil_div(count, ceil_div(count, lanes))
