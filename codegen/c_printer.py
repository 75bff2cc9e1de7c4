"""Loop IR as C, one statement for each op. It makes no decisions."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, singledispatch

from xdsl.dialects.builtin import IndexType, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from ..algebra.index import Atom, Index, Minimum, Product, Quotient, Ratio, Variable, join_terms
from ..algebra.sizes import Dim, OpenSize, Size
from ..dialects import apu, loop
from ..dialects.common.attributes import layout_of
from ..dialects.common.locations import origins
from ..dialects.common.module import dims_of
from ..dialects.common.tensors import dtype_of
from ..dialects.graph import YieldOp
from ..errors import ModelError
from ..targets.cpu import InstructionSet
from . import c_partial_vectors as partial_vectors
from .c_packs import pack
from .c_tables import FLUSH_DENORMALS, LESSER_SIZE, PRAGMAS
from .c_values import CType, Values, scalar_name

Terms = tuple[tuple[str, int], ...]
"""The variable part of an index: C expressions and their factors."""


class CPrinter:
    """Prints the body of one function."""

    def __init__(self, isa: InstructionSet, arena: str, dims: Sequence[Dim] = ()):
        """`dims` are the module's, in the order in which the array `sizes` holds their values."""
        self.values = Values(isa)
        self.arena, self.dims = arena, dims
        self.lines: list[tuple[str, Operation | None]] = []
        self.includes = {"<stdint.h>"}
        self.weight_offset: Callable[[loop.WeightsOp], int] | None = None
        """Only an entry function has this, and `call_number`."""
        self.call_number: Callable[[apu.ParallelOp], int] | None = None
        self._texts: dict[SSAValue, str] = {}
        self._types: dict[SSAValue, CType] = {}
        self._counts = Counter[str]()
        self._at_hand: dict[SSAValue | None, dict[str, str]] = {}
        """The variable that holds each expression of this straight-line code, by the buffer that it loads from."""
        self._bases: dict[tuple[str, Terms], tuple[str, int]] = {}
        """A pointer in scope for each buffer and variable part of an index, and the constant part that it includes."""
        self._depth = 1
        self._op: Operation | None = None

    def __getitem__(self, value: SSAValue) -> str:
        """The C for a value that has been printed."""
        return self._texts[value]

    def line(self, text: str) -> None:
        self.lines.append(("  " * self._depth + text, self._op))

    def inline(self, value: SSAValue, text: str) -> None:
        """Have a value written out wherever it is used."""
        self._texts[value] = text

    def fresh(self, value: SSAValue) -> str:
        """A new variable. Its number keeps it clear of C's own words."""
        hint = "".join(c if c.isalnum() else "_" for c in value.name_hint or "v")
        self._texts[value] = self._numbered(hint if hint == "v" else f"{hint}_")
        return self._texts[value]

    def _numbered(self, stem: str) -> str:
        number = self._counts[stem]
        self._counts[stem] += 1
        return f"{stem}{number}"

    def c_type(self, value: SSAValue) -> CType:
        """A value's type. It is remembered, as unrolled code asks many times and xDSL's types are slow to hash."""
        if value not in self._types:
            self._types[value] = CType.of(value)
        return self._types[value]

    def type(self, value: SSAValue) -> str:
        """The name of a value's type."""
        return "intptr_t" if isinstance(value.type, IndexType) else self.values.name(self.c_type(value))

    def define(self, value: SSAValue, text: str) -> None:
        """Print a new variable that holds an expression."""
        unused = "" if value.uses else " __attribute__((unused))"
        self.line(f"{self.type(value)} {self.fresh(value)}{unused} = {text};")

    def reuse(self, value: SSAValue, text: str, buffer: SSAValue | None = None) -> None:
        """Define a value, unless this straight-line code already has it, and has not stored to `buffer` since.

        Unrolled code repeats its loads, and the C compiler is slow to find that out.
        """
        known = self._at_hand.setdefault(buffer, {})
        if text in known:
            self.inline(value, known[text])
        else:
            self.define(value, text)
            known[text] = self[value]

    def stored(self, buffer: SSAValue) -> None:
        """Forget what was loaded from a buffer."""
        self._at_hand.pop(buffer, None)

    def pointer(self, buffer: SSAValue, address: str, qualifier: str = "") -> None:
        """Print a variable that points to a buffer, if anything uses it."""
        element = scalar_name(dtype_of(buffer))
        if buffer.uses:
            self.line(f"{element} *{qualifier}{self.fresh(buffer)} = ({element} *)({address});")

    def index(self, op: loop.IndexedOp) -> str:
        """The C for an op's index."""
        return join_terms(*self._index_parts(op))

    def _index_parts(self, op: loop.IndexedOp) -> tuple[Terms, int]:
        names = {f"d{number}": self._texts[variable] for number, variable in enumerate(op.variables)}
        return _index_parts(op.at.data, names)

    def size(self, size: Size) -> str:
        """The C for a size."""
        if not isinstance(size, OpenSize):
            return str(size)
        if unknown := [dim.name for dim in size.dims if dim not in self.dims]:
            raise ModelError(f"the size {unknown[0]} is not among the module's afe.dims")
        text = size.format(lambda dim: f"sizes[{self.dims.index(dim)}]", divide="/", least="lesser_size")
        if "lesser_size" in text:
            self.values.definitions["lesser_size"] = LESSER_SIZE
        return text

    def element(self, op: loop.IndexedOp) -> str:
        """The element that an op's index names in its buffer, which is its first operand.

        Elements that are a constant apart share a pointer. That spares gcc nearly a third of its time.
        """
        buffer = op.operands[0]
        terms, constant = self._index_parts(op)
        if not terms:
            return f"{self[buffer]}[{constant}]"
        key = self[buffer], terms
        if key not in self._bases:
            name = self._numbered("p")
            self.line(f"{scalar_name(dtype_of(buffer))} *{name} = &{self[buffer]}[{join_terms(terms, constant)}];")
            self._bases[key] = name, constant
        base, offset = self._bases[key]
        return f"{base}[{constant - offset}]"

    def address(self, op: loop.IndexedOp) -> str:
        """The address of an op's element as a number, since C allows no pointer outside its buffer."""
        buffer = self[op.operands[0]]
        terms, constant = self._index_parts(op)
        key = f"(uintptr_t){buffer}", terms
        if key not in self._bases:
            name = self._numbered("a")
            self.line(f"uintptr_t {name} = (uintptr_t){buffer} + sizeof *{buffer} * ({join_terms(terms, 0)});")
            self._bases[key] = name, 0
        return f"{self._bases[key][0]} + sizeof *{buffer} * {constant}"

    def block(self, block: Block) -> None:
        outer = self._op
        for op in block.ops:
            self._op = op
            print_op(op, self)
        self._op = outer

    def nested(self, opening: str, block: Block, closing: str | None = "}") -> None:
        """Print a block in braces."""
        self.line(opening)
        outer_bases = self._bases
        self._depth, self._at_hand, self._bases = self._depth + 1, {}, dict(outer_bases)
        self.block(block)
        self._depth, self._at_hand, self._bases = self._depth - 1, {}, outer_bases
        if closing is not None:
            self.line(closing)


def _index_parts(index: Index, names: Mapping[str, str]) -> tuple[Terms, int]:
    """An index's terms in C, and its constant. The counters of unrolled loops are numbers, and join the constant."""
    terms: list[tuple[str, int]] = []
    constant = index.constant
    for atom, factor in index.terms:
        text = _atom_text(atom, names)
        if text.isdecimal():
            constant += int(text) * factor
        else:
            terms.append((text, factor))
    return tuple(terms), constant


def _index_text(index: Index, names: Mapping[str, str]) -> str:
    return join_terms(*_index_parts(index, names))


def _atom_text(atom: Atom, names: Mapping[str, str]) -> str:
    if isinstance(atom, Variable):
        return names[atom.name]
    inner = _index_text(atom.inner, names)
    if isinstance(atom, Product):
        return f"({inner}) * ({_index_text(atom.by, names)})"
    if isinstance(atom, Ratio):
        return f"(intptr_t)((uintptr_t)({inner}) / (uintptr_t)({_index_text(atom.by, names)}))"
    if isinstance(atom, Minimum):
        return f"({inner} < {atom.by} ? {inner} : {atom.by})"
    operator = "/" if isinstance(atom, Quotient) else "%"
    return f"(intptr_t)((uintptr_t)({inner}) {operator} {atom.by})"  # Unsigned division is quicker.


def _lanes(op: loop.AccessOp, type: CType) -> int:
    """`op.lanes`, without looking at xDSL's type again."""
    first = op.first
    return type.width if first is None else first.data


@singledispatch
def print_op(op: Operation, c: CPrinter) -> None:
    """Print the statements of one op."""
    raise ModelError(f"{op.name} has no C: run lower-to-loops and plan-memory first")


@print_op.register
def _(op: ReturnOp, c: CPrinter) -> None:
    c.line("return 0;")


@print_op.register
def _(op: loop.ForOp, c: CPrinter) -> None:
    (counter,), count = op.body.block.args, op.count.data
    if op.unroll is not None and op.unroll.data >= count:
        # gcc unrolls nested loops too late to keep the arrays that they index in registers.
        for number in range(count):
            c.inline(counter, str(number))
            c.block(op.body.block)
        return
    # The mapping has decided; left to itself, a C compiler unrolls further and runs out of registers.
    c.line(f"#pragma GCC unroll {1 if op.unroll is None else op.unroll.data}")
    name = c.fresh(counter)
    if op.trips is not None:
        count = c[op.trips]
    c.nested(f"for (intptr_t {name} = 0; {name} < {count}; {name}++) {{", op.body.block)


@print_op.register
def _(op: loop.BreakOp, c: CPrinter) -> None:
    c.line("break;")


@print_op.register
def _(op: loop.IfOp, c: CPrinter) -> None:
    for result in op.results:
        c.line(f"{c.type(result)} {c.fresh(result)};")
    opening = f"if ({' && '.join(c[value] for value in op.conditions)}) {{"
    if op.otherwise.block.ops:
        c.nested(opening, op.then.block, closing=None)
        c.nested("} else {", op.otherwise.block)
    else:
        c.nested(opening, op.then.block)


@print_op.register
def _(op: YieldOp, c: CPrinter) -> None:
    parent = op.parent_op()
    assert parent is not None
    for result, value in zip(parent.results, op.operands, strict=True):
        c.line(f"{c[result]} = {c[value]};")


@print_op.register
def _(op: loop.IndexOp, c: CPrinter) -> None:
    is_test = op.result.type != loop.INDEX and dtype_of(op.result).kind == "b"
    c.define(op.result, f"{c.index(op)} >= 0" if is_test else c.index(op))


@print_op.register
def _(op: loop.LookupOp, c: CPrinter) -> None:
    position, size = c[op.position], str(op.size.data) if op.extent is None else c[op.extent]
    limit = size if op.extent is None else f"(uint64_t){size}"
    if dtype_of(op.position).kind == "i":
        position = f"{position} < 0 ? (int64_t){position} + {size} : {position}"
    c.line(f"if ((uint64_t)({position}) >= {limit}) return 1;")  # First, since an index may have only 32 bits.
    c.define(op.result, position)


@print_op.register
def _(op: loop.SizeOp, c: CPrinter) -> None:
    c.define(op.result, c.size(op.of.data))


@print_op.register
def _(op: loop.DefineSizeOp, c: CPrinter) -> None:
    slot, dim = c.size(op.dim.data), op.defined
    c.line(f"{slot} = {c[op.count]};")
    c.line(f"if ({slot} < {dim.low} || {slot} > {dim.high}) return AFE_BAD_SIZE;")


@print_op.register
def _(op: loop.MaskOp, c: CPrinter) -> None:
    c.reuse(op.result, partial_vectors.mask(c.values, c[op.count], c.c_type(op.result)))


@print_op.register
def _(op: loop.LoadFirstOp, c: CPrinter) -> None:
    text = partial_vectors.load(c.values, c.element(op), c[op.count], c.c_type(op.result), op.step)
    if c.call_number is None:
        c.reuse(op.result, text, op.buffer)
    else:
        c.define(op.result, text)


@print_op.register
def _(op: loop.StoreFirstOp, c: CPrinter) -> None:
    c.stored(op.buffer)
    text = partial_vectors.store(c.values, c.element(op), c[op.stored], c[op.count], c.c_type(op.stored), op.step)
    c.line(f"{text};")


@print_op.register
def _(op: loop.LiteralOp, c: CPrinter) -> None:
    type = c.c_type(op.result)
    text = c.values.literal(op.value.value(type.dtype), type, None if op.first is None else op.first.data)
    if type.width == 1:
        c.inline(op.result, text)
    else:
        c.define(op.result, text)


@print_op.register
def _(op: loop.ApplyOp, c: CPrinter) -> None:
    inputs, result = op.inputs, op.result
    arguments, types = [c[value] for value in inputs], [c.c_type(value) for value in inputs]
    if op.function.data == "fma" and _updates_sum(op) and not _has_own_broadcast(op):
        c.reuse(result, c.values.accumulate(arguments, c.c_type(result)))
    else:
        c.reuse(result, c.values.apply(op.function.data, arguments, types, c.c_type(result)))


def _updates_sum(op: loop.ApplyOp) -> bool:
    """Whether an op's last operand comes from a buffer, and its result goes back there."""
    load, store = op.inputs[-1].owner, op.result.get_user_of_unique_use()
    return isinstance(load, loop.LoadOp) and isinstance(store, loop.StoreOp) and load.operands[0] is store.operands[0]


def _has_own_broadcast(op: loop.ApplyOp) -> bool:
    """Whether an op takes a number that is loaded anew in each trip of its loop, and so can be a memory operand."""
    counters = op.parent.args if op.parent is not None else ()
    sources = [value.owner.scalar.owner for value in op.inputs if isinstance(value.owner, loop.SplatOp)]
    return any(value in counters for load in sources if isinstance(load, loop.LoadOp) for value in load.operands)


@print_op.register
def _(op: loop.SplatOp, c: CPrinter) -> None:
    c.reuse(op.result, c.values.splat(c[op.scalar], c.c_type(op.result)))


@print_op.register
def _(op: loop.HalfOp, c: CPrinter) -> None:
    c.define(op.result, c.values.half(c[op.vector], op.part.data, c.c_type(op.result)))


@print_op.register
def _(op: loop.LoadOp, c: CPrinter) -> None:
    result = op.result
    type = c.c_type(result)
    text = c.values.load(c.element(op), type, _lanes(op, type), op.step)
    if c.call_number is None:
        c.reuse(result, text, op.buffer)
    else:
        c.define(result, text)  # In an entry function, a launch may have written any buffer.


@print_op.register
def _(op: apu.LoadPackedOp, c: CPrinter) -> None:
    c.reuse(op.result, c.values.in_memory(c.element(op), c.c_type(op.result)), op.buffer)


@print_op.register
def _(op: apu.LoadPairOp, c: CPrinter) -> None:
    c.reuse(op.result, c.values.load_pair(c.element(op), c.c_type(op.result)), op.buffer)


@print_op.register
def _(op: apu.AddPairsOp, c: CPrinter) -> None:
    c.define(op.result, c.values.add_pairs(c[op.vector], c.c_type(op.vector), c.c_type(op.result)))


@print_op.register
def _(op: loop.StoreOp, c: CPrinter) -> None:
    stored = op.stored
    type = c.c_type(stored)
    c.stored(op.buffer)
    c.line(f"{c.values.store(c.element(op), c[stored], type, _lanes(op, type), op.step)};")


@print_op.register
def _(op: apu.LoadWidenedOp, c: CPrinter) -> None:
    c.reuse(op.result, c.values.load_widened(c.element(op), dtype_of(op.buffer), c.c_type(op.result)), op.buffer)


@print_op.register
def _(op: apu.StoreNarrowedOp, c: CPrinter) -> None:
    c.stored(op.buffer)
    c.line(f"{c.values.store_narrowed(c.element(op), c[op.stored], dtype_of(op.buffer), c.c_type(op.stored))};")


@print_op.register
def _(op: loop.PrefetchOp, c: CPrinter) -> None:
    c.line(f"__builtin_prefetch((void *)({c.address(op)}), 0, 2);")


@print_op.register
def _(op: apu.FlushDenormalsOp, c: CPrinter) -> None:
    if c.values.isa.architecture == "x86_64":
        c.values.definitions["flush_denormals"] = FLUSH_DENORMALS
        c.line("uint32_t modes __attribute__((cleanup(set_modes), unused)) = flush_denormals();")


@print_op.register
def _(op: apu.PackOp, c: CPrinter) -> None:
    vectors, wide = [c[value] for value in op.vectors], c.c_type(op.vectors[0])
    c.define(op.result, pack(c.values, vectors, wide, c.c_type(op.result), op.interleaving is not None))


@print_op.register
def _(op: apu.DotOp, c: CPrinter) -> None:
    arguments, types = [c[value] for value in op.operands], [c.c_type(value) for value in op.operands]
    c.define(op.result, c.values.dot(op.using.data, arguments, types))


@print_op.register
def _(op: loop.LocalOp, c: CPrinter) -> None:
    size = max(1, layout_of(op.result).span)
    alignment = c.values.isa.stack_alignment
    c.line(f"{scalar_name(dtype_of(op.result))} {c.fresh(op.result)}[{size}] __attribute__((aligned({alignment})));")


@print_op.register
def _(op: loop.ArenaOp, c: CPrinter) -> None:
    c.inline(op.result, c.arena)


@print_op.register
def _(op: loop.ViewOp, c: CPrinter) -> None:
    if op.result.uses:
        c.pointer(op.result, f"(uint8_t *){c[op.source]} + {c.size(op.offset.data)}")


@print_op.register
def _(op: loop.WeightsOp, c: CPrinter) -> None:
    if c.weight_offset is None:
        raise ModelError("a kernel gets its weights as arguments")
    c.pointer(op.result, f"context->weights + {c.weight_offset(op)}")


@print_op.register
def _(op: apu.ParallelOp, c: CPrinter) -> None:
    if c.call_number is None:
        raise ModelError("a kernel cannot launch another")
    buffers = ", ".join([*(c[value] for value in op.buffers), *(["sizes"] if c.dims else [])])
    arguments = f"{c.call_number(op)}, {op.kernel.data}, (void *[]){{{buffers}}}, {c.size(op.blocks.data)}"
    c.line(f"if (afe_launch(context, {arguments})) return 1;")


def dims_around(function: FuncOp) -> list[Dim]:
    """The dims of a function's module. If there are any, the last pointer that the function gets is to their values."""
    module = function.parent_op()
    return dims_of(module) if isinstance(module, ModuleOp) else []


def kernel_signature(name: str) -> str:
    return f"int {name}(void *const *arguments, void *scratch, int64_t block)"


def print_kernels(functions: Sequence[FuncOp], isa: InstructionSet) -> tuple[str, list[tuple[int, str, int]]]:
    """A translation unit, and where its lines came from, as `Kernel.origins` has it."""
    printers = [CPrinter(isa, "scratch", dims_around(function)) for function in functions]
    lines: list[tuple[str, Operation | None]] = []
    for function, c in zip(functions, printers, strict=True):
        block, *buffers = function.args
        c.inline(block, "(intptr_t)block")
        c.line("(void)scratch, (void)block;")
        for position, buffer in enumerate(buffers):
            c.pointer(buffer, f"arguments[{position}]", "restrict ")
        if c.dims and any(isinstance(op, loop.SizeOp) for op in function.body.block.ops):
            c.line(f"const int64_t *sizes = arguments[{len(buffers)}];")
        c.block(function.body.block)
        lines += [(f"{kernel_signature(function.sym_name.data)} {{", None), *c.lines, ("}", None), ("", None)]
    head = preamble(printers)
    first = "\n".join(head).count("\n") + 2
    origins_of = cache(origins)
    places: list[tuple[int, str, int]] = []
    for number, (_, op) in enumerate(lines, first):
        if op is not None and origins_of(op):
            places.append((number, *origins_of(op)[-1]))
    return "\n".join([*head, *(text for text, _ in lines)]), places


def preamble(printers: Sequence[CPrinter]) -> list[str]:
    """What the printed functions need above them."""
    includes = sorted({name for c in printers for name in c.includes}, reverse=True)
    definitions = {name: text for c in printers for name, text in c.values.definitions.items()}
    pragma = [PRAGMAS] if definitions else []
    return [*(f"#include {name}" for name in includes), *pragma, *definitions.values(), ""]
