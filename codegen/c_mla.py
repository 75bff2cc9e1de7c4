"""An MLA's program as C: each op is a value or a call of afe_mla.h."""

from collections.abc import Iterable, Sequence
from hashlib import sha256

import numpy as np
from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation, SSAValue

from ..algebra.vector import Instruction, Register, Source
from ..dialects import mla
from ..dialects.common.attributes import buffer_bytes
from ..dialects.common.interfaces import free_values
from ..dialects.common.numbers import IntAttr, IntsAttr
from ..dialects.mla.tiles import POST, TILE
from .c_printer import CPrinter, print_op
from .c_values import CType

_UNUSED_SETTINGS = ("cycles", "port_cycles")
"""Of `mla.configure` in text of afe 0.1.0."""


def _braced(items: Iterable[object]) -> str:
    """A C initializer, which may not be empty."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def _fields(op: Operation) -> list[str]:
    """An op's numeric settings as designated initializers: each has the name of its field in the header."""
    fields: list[str] = []
    for name, setting in op.properties.items():
        if isinstance(setting, IntAttr | IntsAttr) and name not in _UNUSED_SETTINGS:
            fields.append(f".{name} = {_braced(setting.data) if isinstance(setting, IntsAttr) else setting.data}")
    return fields


def _declare(c: CPrinter, type: str, value: SSAValue, text: str) -> None:
    unused = "" if value.uses else " __attribute__((unused))"
    c.line(f"{type} {c.fresh(value)}{unused} = {text};")


def _pointers(c: CPrinter, *values: SSAValue | None) -> str:
    """The addresses of some values, and a null pointer for each None."""
    return ", ".join("0" if value is None else f"&{c[value]}" for value in values)


def _define_step(op: mla.StepOp, buffers: Sequence[SSAValue], c: CPrinter) -> str:
    """Define a step as a function of the host's buffers, and return its name. Equal steps share a function.

    A C compiler's time and memory grow faster than a function's length, so a stage must not be one function.
    """
    inner = CPrinter(c.values.isa, c.arena)
    parameters = ["afe_mla *mla"]
    for number, buffer in enumerate(buffers):
        inner.inline(buffer, f"host{number}")
        parameters.append(f"void *host{number}")
    inner.block(op.body.block)
    inner.line("afe_mla_finish(mla);")
    definition = "\n".join([f"({', '.join(parameters)}) {{", *(text for text, _ in inner.lines), "}"])
    name = f"step_{sha256(definition.encode()).hexdigest()[:16]}"
    c.includes |= inner.includes
    c.values.definitions |= inner.values.definitions
    c.values.definitions[name] = f"__attribute__((noinline)) static void {name}{definition}"
    return name


@print_op.register
def _(op: mla.ProgramOp, c: CPrinter) -> None:
    c.includes.add('"afe_mla.h"')
    c.line(f"static const afe_mla_chip chip = {_braced([f'.memories = {len(op.bytes.data)}', *_fields(op)])};")
    c.line("afe_mla *mla = afe_mla_open(&chip);")
    c.block(op.body.block)
    c.line("if (afe_mla_close(mla)) return 1;")


@print_op.register
def _(op: mla.StepOp, c: CPrinter) -> None:
    buffers = [value for value in free_values([op]) if not isinstance(value.owner, mla.MemoryOp)]
    if all(isinstance(value.type, MemRefType) for value in buffers):
        c.line(f"{_define_step(op, buffers, c)}({', '.join(['mla', *(c[buffer] for buffer in buffers)])});")
    else:  # It uses ranges or tiles from outside, as only text written by hand does.
        c.nested("{", op.body.block)
        c.line("afe_mla_finish(mla);")


@print_op.register
def _(op: mla.MemoryOp, c: CPrinter) -> None:
    """The host has no address for it."""


@print_op.register
def _(op: mla.RangeOp, c: CPrinter) -> None:
    _declare(c, "afe_mla_range", op.result, f"afe_mla_cut({c.index(op)}, {op.length.data}, {op.size.data})")


@print_op.register
def _(op: mla.WindowOp, c: CPrinter) -> None:
    numbers = (str(setting.data) for setting in (op.stride, op.dilation, op.padding, op.step, op.size))
    arguments = ", ".join([c[op.outputs], c[op.taps], *numbers])
    _declare(c, "afe_mla_range", op.result, f"afe_mla_window({arguments})")


@print_op.register
def _(op: mla.TileOp, c: CPrinter) -> None:
    fields: list[str] = []
    if not isinstance(op.buffer.owner, mla.MemoryOp):
        fields += [f".host = {c[op.buffer]}", f".host_bytes = {buffer_bytes(op.buffer)}"]
    fields += [f".address = {c.index(op)}", f".box = {_braced(c[value] for value in op.box)}"]
    fields += [f".type = AFE_MLA_{op.element.data.upper()}", f".role = AFE_MLA_{op.role.data.upper()}"]
    _declare(c, "afe_mla_tile", op.result, _braced([*fields, *_fields(op)]))


@print_op.register
def _(op: mla.PairOp, c: CPrinter) -> None:
    _declare(c, "int64_t", op.result, "1")


@print_op.register
def _(op: mla.TurnOp, c: CPrinter) -> None:
    c.define(op.result, f"{c[op.pair]} ^= 1")


@print_op.register
def _(op: mla.SumsOp, c: CPrinter) -> None:
    _declare(c, "afe_mla_post", op.result, "{0}")


def _source(value: SSAValue, c: CPrinter) -> str:
    """An `afe_mla_source`."""
    if value.type == POST:
        return "{.is_running = 1}"
    return f"{{.tile = &{c[value]}}}" if value.type == TILE else f"{{.number = {c[value]}}}"


@print_op.register
def _(op: mla.RequantizeOp, c: CPrinter) -> None:
    sources = (_source(value, c) for value in op.sources)
    before = next(value for value in op.sources if value.type == POST)
    fields = [f".before = &{c[before]}", f".count = {len(op.sources)}", *_fields(op)]
    _declare(c, "afe_mla_post", op.result, _braced([*fields, f".sources = (afe_mla_source[]){_braced(sources)}"]))


@print_op.register
def _(op: mla.LookupOp, c: CPrinter) -> None:
    _declare(c, "afe_mla_post", op.result, f"{{.before = &{c[op.before]}, .table = &{c[op.table]}}}")


@print_op.register
def _(op: mla.FeedOp, c: CPrinter) -> None:
    _declare(c, "static const afe_mla_feed", op.result, _braced([f".role = AFE_MLA_{op.role.data}", *_fields(op)]))


@print_op.register
def _(op: mla.ConfigureOp, c: CPrinter) -> None:
    feeds = _braced(f"&{c[feed]}" for feed in op.feeds)
    fields = [f".combine = AFE_MLA_{op.by.data.upper()}", *_fields(op), f".feeds = {feeds}"]
    _declare(c, "static const afe_mla_layer", op.result, _braced(fields))


@print_op.register
def _(op: mla.MacOp, c: CPrinter) -> None:
    loops = f"(afe_mla_range[]){_braced(c[value] for value in op.loops)}"
    c.line(f"afe_mla_mac(mla, &{c[op.layer]}, {loops}, {_pointers(c, op.output, op.image, op.weights, op.post)});")


def _value(source: Source, c: CPrinter) -> str:
    """An `afe_mla_value`."""
    if isinstance(source, Register):
        return f"{{.is_register = 1, .index = {source.number}}}"
    return f"{{.number = {c.values.literal(np.float32(source), CType(np.dtype(np.float32)))}}}"


def _instruction(instruction: Instruction, pass_number: int, c: CPrinter) -> str:
    """An `afe_mla_instruction`."""
    fields = [f".opcode = AFE_MLA_OP_{instruction.opcode.upper()}", f".pass = {pass_number}"]
    fields.append(f".target = {instruction.target}")
    if instruction.opcode == "load":
        return _braced([*fields, f".input = {instruction.input}"])
    return _braced([*fields, f".sources = {_braced(_value(source, c) for source in instruction.sources)}"])


@print_op.register
def _(op: mla.VectorOp, c: CPrinter) -> None:
    c.line("{")
    c.line("  static const afe_mla_instruction instructions[] = {")
    for number, instructions in enumerate(op.routine.data):
        for instruction in instructions:
            c.line(f"    {_instruction(instruction, number, c)},")
    c.line("  };")
    fields = [".instructions = instructions", f".count = {len(op.instructions)}", f".inputs = {len(op.inputs)}"]
    c.line(f"  static const afe_mla_routine routine = {_braced([*fields, *_fields(op)])};")
    box = f"(afe_mla_range[]){_braced(c[value] for value in op.box)}"
    inputs = f"(const afe_mla_tile *[]){{{_pointers(c, *op.inputs)}}}"
    c.line(f"  afe_mla_vector(mla, &routine, {box}, &{c[op.output]}, {inputs});")
    c.line("}")


@print_op.register
def _(op: mla.DmaOp, c: CPrinter) -> None:
    c.line(f"afe_mla_dma(mla, {op.queue.data}, {_pointers(c, op.target, op.source, op.post)});")


@print_op.register
def _(op: mla.FillOp, c: CPrinter) -> None:
    c.line(f"afe_mla_fill(mla, {op.queue.data}, &{c[op.target]}, {op.value.data});")


@print_op.register(mla.SignalOp)
@print_op.register(mla.WaitOp)
def _(op: mla.SignalOp | mla.WaitOp, c: CPrinter) -> None:
    c.line(f"afe_{op.name.replace('.', '_')}(mla, {op.queue.data}, {c.index(op)});")
