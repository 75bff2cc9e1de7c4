"""Each op of loop IR in upstream dialects."""

from collections.abc import Callable, Sequence
from functools import reduce, singledispatch

import numpy as np
from xdsl.dialects.builtin import i1
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from ...algebra.index import Atom, Index, Minimum, Product, Quotient, Ratio, Remainder, Variable
from ...algebra.memory import ALIGNMENT
from ...algebra.sizes import fixed
from ...algebra.space import PAIR
from ...dialects import apu, loop
from ...dialects.common.locations import escape, node_names
from ...dialects.common.tensors import dtype_of
from ...dialects.graph import YieldOp
from ...errors import ModelError
from ...targets.cpu import DOT_PRODUCTS
from . import memory
from .arithmetic import apply_function, dot_product, pack
from .writer import FunctionWriter, MemRef, MlirType, Value

STATUS = MemRef("%status", (), "i32")
"""The last argument of each private function. A lookup that is out of range sets it to 1."""
STATUS_CODE = MlirType(np.dtype(np.int32))

_BOOL = MlirType(np.dtype(np.bool_))
ALIGNED = f"{{alignment = {ALIGNMENT} : i64}}"
_INDEX_OPS = {
    Quotient: "arith.divui",
    Remainder: "arith.remui",
    Minimum: "arith.minsi",
    Product: "arith.muli",
    Ratio: "arith.divui",
}


class Translator:
    """Translates the body of one function. `weights` gives the global that holds an op's constant."""

    def __init__(self, weights: Callable[[loop.WeightsOp], MemRef]):
        self.writer = FunctionWriter()
        self.weights = weights
        self.values: dict[SSAValue, Value] = {}
        self.indices: dict[SSAValue, str] = {}
        self.buffers: dict[SSAValue, MemRef] = {}
        self.arenas: list[MemRef] = []
        self.running: list[str] = []
        """For each enclosing loop that has a break, the flag that the break clears."""

    def block(self, block: Block) -> None:
        self._ops(list(block.ops))

    def _ops(self, ops: Sequence[Operation]) -> None:
        """Translate ops in order. Those after a possible break run only if it was not taken."""
        for position, op in enumerate(ops):
            translate(op, self)
            if _may_break(op) and (rest := ops[position + 1 :]):
                with self.writer.region(f"scf.if {self.is_running()}"):
                    self._ops(rest)
                return

    def is_running(self) -> str:
        """Load the flag that is true until the innermost loop with a break has met it."""
        return self.writer.define(f"memref.load {self.running[-1]}[] : memref<i1>")

    def offset(self, op: loop.IndexedOp) -> str:
        """Compute the op's index expression."""
        writer = self.writer
        variables = dict(zip(op.variable_names, op.variables, strict=True))

        def binary(name: str, left: str, right: str) -> str:
            return writer.define(f"{name} {left}, {right} : index")

        def term(atom: Atom, factor: int) -> str:
            if isinstance(atom, Variable):
                value = self.indices[variables[atom.name]]
            else:
                value = binary(_INDEX_OPS[type(atom)], total(atom.inner), total(Index.of(atom.by)))
            return value if factor == 1 else binary("arith.muli", value, writer.index(factor))

        def total(index: Index) -> str:
            terms = [term(atom, factor) for atom, factor in index.terms]
            if index.constant or not terms:
                terms.append(writer.index(index.constant))
            return reduce(lambda left, right: binary("arith.addi", left, right), terms)

        return total(op.at.data)


def _names_and_types(values: Sequence[Value | MemRef]) -> tuple[str, str]:
    """The names of some values, and their types, each as a list with commas."""
    return ", ".join(map(str, values)), ", ".join(str(value.type) for value in values)


def _may_break(op: Operation) -> bool:
    """Whether the op can leave the loop around it."""
    if isinstance(op, loop.IfOp):
        return any(_may_break(inner) for region in op.regions for inner in region.block.ops)
    return isinstance(op, loop.BreakOp)


@singledispatch
def translate(op: Operation, to: Translator) -> None:
    """Write the upstream ops for one op, and record what its results have become."""
    raise ModelError(f"{op.name} has no form in upstream MLIR: use --emit c")


@translate.register
def _(op: ReturnOp, to: Translator) -> None:
    for arena in to.arenas:
        to.writer.line(f"memref.dealloc {arena} : {arena.type}")
    to.writer.line("return")


@translate.register
def _(op: loop.ForOp, to: Translator) -> None:
    writer, body = to.writer, op.body.block
    counter = to.indices[body.args[0]] = writer.fresh(body.args[0].name_hint)
    zero, one, count = writer.index(0), writer.index(1), writer.index(op.count.data)
    if op.trips is not None:
        count = to.indices[op.trips]
    if not any(map(_may_break, body.ops)):
        with writer.region(f"scf.for {counter} = {zero} to {count} step {one}"):
            to.block(body)
        return
    # scf has no break, so a flag ends the loop, and guards the rest of the iteration.
    to.running.append(writer.fresh("running"))
    writer.line_at_top(f"{to.running[-1]} = memref.alloca() : memref<i1>")
    writer.line(f"memref.store {writer.constant(True, _BOOL)}, {to.running[-1]}[] : memref<i1>")
    trip = writer.fresh("trip")
    with writer.region(f"{writer.fresh()} = scf.while ({trip} = {zero}) : (index) -> index", closing=None):
        has_more = writer.define(f"arith.cmpi slt, {trip}, {count} : index")
        goes_on = writer.define(f"arith.andi {has_more}, {to.is_running()} : i1")
        writer.line(f"scf.condition({goes_on}) {trip} : index")
    with writer.region("} do"):
        writer.line(f"^body({counter}: index):")
        to.block(body)
        following = writer.define(f"arith.addi {counter}, {one} : index")
        writer.line(f"scf.yield {following} : index")
    to.running.pop()


@translate.register
def _(op: loop.BreakOp, to: Translator) -> None:
    to.writer.line(f"memref.store {to.writer.constant(False, _BOOL)}, {to.running[-1]}[] : memref<i1>")


@translate.register
def _(op: loop.IfOp, to: Translator) -> None:
    writer = to.writer
    conditions = [to.values[condition] for condition in op.conditions]
    all_hold = reduce(lambda left, right: writer.apply("arith.andi", left, right), conditions)
    opening = f"scf.if {all_hold}"
    if op.outputs:
        results = [Value(writer.fresh(), MlirType.of(output)) for output in op.outputs]
        to.values.update(zip(op.outputs, results, strict=True))
        names, types = _names_and_types(results)
        opening = f"{names} = {opening} -> ({types})"
    has_else = bool(op.otherwise.block.ops)
    with writer.region(opening, closing=None if has_else else "}"):
        to.block(op.then.block)
    if has_else:
        with writer.region("} else"):
            to.block(op.otherwise.block)


@translate.register
def _(op: YieldOp, to: Translator) -> None:
    if values := [to.values[value] for value in op.values]:
        names, types = _names_and_types(values)
        to.writer.line(f"scf.yield {names} : {types}")


@translate.register
def _(op: loop.IndexOp, to: Translator) -> None:
    writer, index = to.writer, to.offset(op)
    if op.result.type == loop.INDEX:
        to.indices[op.result] = index
    elif op.result.type == i1:
        to.values[op.result] = Value(writer.define(f"arith.cmpi sge, {index}, {writer.index(0)} : index"), _BOOL)
    else:
        type = MlirType.of(op.result)
        to.values[op.result] = Value(writer.define(f"arith.index_cast {index} : index to {type}"), type)


@translate.register
def _(op: loop.LookupOp, to: Translator) -> None:
    """scf cannot return early, so a bad index is reported, and 0 is used in its place."""
    writer, position = to.writer, to.values[op.position]
    zero, size = writer.index(0), writer.index(op.size.data)
    if dtype_of(op.position).kind == "i":
        index = writer.define(f"arith.index_cast {position} : {position.type} to index")
        is_negative = writer.define(f"arith.cmpi slt, {index}, {zero} : index")
        from_end = writer.define(f"arith.addi {index}, {size} : index")
        index = writer.define(f"arith.select {is_negative}, {from_end}, {index} : index")
    else:
        index = writer.define(f"arith.index_castui {position} : {position.type} to index")
    is_outside = writer.define(f"arith.cmpi uge, {index}, {size} : index")
    with writer.region(f"scf.if {is_outside}"):
        writer.line(f"memref.store {writer.constant(1, STATUS_CODE)}, {STATUS}[] : {STATUS.type}")
    to.indices[op.result] = writer.define(f"arith.select {is_outside}, {zero}, {index} : index")


@translate.register
def _(op: loop.LiteralOp, to: Translator) -> None:
    type = MlirType.of(op.result)
    numbers = op.value.value(type.dtype)
    if op.first is not None and type.width > 1:
        numbers = [numbers if lane < op.first.data else 0 for lane in range(type.width)]
    to.values[op.result] = to.writer.constant(numbers, type)


@translate.register
def _(op: loop.ApplyOp, to: Translator) -> None:
    operands = [to.values[value] for value in op.inputs]
    to.values[op.result] = apply_function(to.writer, op.function.data, operands, MlirType.of(op.result))


@translate.register
def _(op: loop.SplatOp, to: Translator) -> None:
    to.values[op.result] = to.writer.convert("vector.broadcast", to.values[op.scalar], MlirType.of(op.result))


@translate.register
def _(op: loop.HalfOp, to: Translator) -> None:
    vector, type = to.values[op.vector], MlirType.of(op.result)
    start = op.part.data * type.width
    if type.width == 1:
        text = f"vector.extract {vector}[{start}] : {type} from {vector.type}"
    else:
        lanes = list(range(start, start + type.width))
        text = f"vector.shuffle {vector}, {vector} {lanes} : {vector.type}, {vector.type}"
    to.values[op.result] = Value(to.writer.define(text), type)


@translate.register
def _(op: apu.LoadPairOp, to: Translator) -> None:
    buffer, type = to.buffers[op.buffer], MlirType.of(op.result)
    pair_type = MlirType(type.dtype, PAIR)
    pair = Value(to.writer.define(f"vector.load {buffer}[{to.offset(op)}] : {buffer.type}, {pair_type}"), pair_type)
    text = f"vector.shuffle {pair}, {pair} {[lane % PAIR for lane in range(type.width)]} : {pair.type}, {pair.type}"
    to.values[op.result] = Value(to.writer.define(text), type)


@translate.register
def _(op: apu.AddPairsOp, to: Translator) -> None:
    vector, type = to.values[op.vector], MlirType.of(op.result)
    lanes = (list(range(start, vector.type.width, PAIR)) for start in range(PAIR))
    first, second = (
        to.writer.define(f"vector.shuffle {vector}, {vector} {each} : {vector.type}, {vector.type}") for each in lanes
    )
    to.values[op.result] = Value(to.writer.define(f"arith.addf {first}, {second} : {type}"), type)


@translate.register
def _(op: apu.PackOp, to: Translator) -> None:
    vectors = [to.values[value] for value in op.vectors]
    to.values[op.result] = pack(to.writer, vectors, MlirType.of(op.result), op.interleaving is not None)


@translate.register
def _(op: apu.DotOp, to: Translator) -> None:
    operands = [to.values[value] for value in op.operands]
    to.values[op.results[0]] = dot_product(to.writer, DOT_PRODUCTS[op.using.data], *operands)


@translate.register
def _(op: loop.LoadOp, to: Translator) -> None:
    to.values[op.value] = memory.load(to.writer, op, to.buffers[op.buffer], to.offset(op))


@translate.register
def _(op: apu.LoadPackedOp, to: Translator) -> None:
    to.values[op.value] = memory.load_packed(to.writer, op, to.buffers[op.buffer], to.offset(op))


@translate.register
def _(op: loop.StoreOp, to: Translator) -> None:
    memory.store(to.writer, op, to.buffers[op.buffer], to.offset(op), to.values[op.stored])


@translate.register
def _(op: loop.PrefetchOp, to: Translator) -> None:
    """Drop a prefetch: its address may lie outside the buffer, which `memref.prefetch` does not promise to allow."""


@translate.register
def _(op: apu.FlushDenormalsOp, to: Translator) -> None:
    """Drop the flushing of denormals: it only permits a shortcut, and these dialects cannot ask for that."""


@translate.register
def _(op: loop.LocalOp, to: Translator) -> None:
    local = to.buffers[op.result] = memory.flat(to.writer.fresh(op.result.name_hint), op.result)
    to.writer.line_at_top(f"{local} = memref.alloca() {ALIGNED} : {local.type}")


@translate.register
def _(op: loop.ArenaOp, to: Translator) -> None:
    arena = to.buffers[op.result] = memory.flat(to.writer.fresh("arena"), op.result)
    to.writer.line(f"{arena} = memref.alloc() {ALIGNED} : {arena.type}")
    to.arenas.append(arena)


@translate.register
def _(op: loop.ViewOp, to: Translator) -> None:
    to.buffers[op.result] = memory.view(to.writer, to.buffers[op.source], fixed(op.offset.data), op.result)


@translate.register
def _(op: loop.WeightsOp, to: Translator) -> None:
    symbol = to.weights(op)
    to.buffers[op.result] = memory.flat(to.writer.define(f"memref.get_global {symbol} : {symbol.type}"), op.result)


@translate.register
def _(op: apu.ParallelOp, to: Translator) -> None:
    writer = to.writer
    block = writer.fresh("block")
    buffers = [*(memory.as_argument(writer, to.buffers[value]) for value in op.operands), STATUS]
    names, types = _names_and_types(buffers)
    call = f"func.call @{op.kernel.data}({block}, {names}) : (index, {types}) -> ()"
    nodes = escape(", ".join(node_names(op))).data
    zero, one, blocks = writer.index(0), writer.index(1), writer.index(fixed(op.blocks.data))
    with writer.region(f"scf.parallel ({block}) = ({zero}) to ({blocks}) step ({one})"):
        writer.line(f'{call} loc("{nodes}")' if nodes else call)
