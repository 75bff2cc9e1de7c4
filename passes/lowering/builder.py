"""Building loop IR."""

from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import numpy as np
from xdsl.dialects.builtin import LocationAttr, UnknownLoc, VectorType, i1
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.index import Atom, Index, Variable
from ...algebra.layout import Layout
from ...algebra.sizes import Size, SizeName, as_index, greatest
from ...algebra.space import DType
from ...dialects import loop
from ...dialects.common.attributes import IndexAttr, buffer_type, numbered
from ...dialects.common.functions import BOOL, FUNCTIONS
from ...dialects.common.numbers import IntAttr, NumberAttr, SizeAttr, WordAttr
from ...dialects.common.tensors import ELEMENT_TYPES, dtype_of, size_of
from ...dialects.graph import YieldOp
from ...targets.cpu import STACK_BYTES


@cache
def value_type(dtype: DType, width: int = 1) -> Attribute:
    """A scalar type, or a vector of it."""
    return ELEMENT_TYPES[dtype] if width == 1 else VectorType(ELEMENT_TYPES[dtype], [width])


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, of which the first `count` matter. One lane is a scalar."""

    width: int = 1
    count: int = 1
    length: Index | None = None
    """How many matter in this run, if that varies: from 1 to `count`."""

    @property
    def are_partial(self) -> bool:
        return self.count < self.width or self.length is not None

    def times(self, factor: int) -> "Lanes":
        """The vector that has so many neighbouring lanes for each of these."""
        return Lanes(self.width * factor, self.count * factor, None if self.length is None else self.length * factor)


SCALAR = Lanes()


class LoopBuilder:
    """Appends ops to a block. Indices are `Index` expressions, and a value that is at hand is not computed again."""

    def __init__(self, block: Block):
        self.block = block
        self.location: LocationAttr = UnknownLoc()
        self._variables: dict[str, SSAValue] = {}
        self._known: dict[Hashable, SSAValue] = {}
        self._start = block, block.last_op
        """The first block, and the op after which it began to append there."""

    def insert(self, op: Operation) -> Operation:
        op.location = self.location
        self.block.add_op(op)
        return op

    def has(self, key: Hashable) -> bool:
        """Whether `once` has a value at hand for this key."""
        return key in self._known

    def once(self, key: Hashable, make: Callable[[], SSAValue], location: object = None) -> SSAValue:
        """What `make` gave for this key in this block or one around it, else what it gives now, `located` there."""
        value = self._known.get(key)
        if value is None:
            outer = self.location  # As `located` does, but this is the builder's busiest path.
            if location is not None and isinstance(location, LocationAttr):
                self.location = location
            value = self._known[key] = make()
            self.location = outer
        return value

    def _pure(self, key: Hashable, make: Callable[[], loop.LowOp]) -> SSAValue:
        """The result of an op without effects, which is inserted unless an equal one is at hand."""
        return self.once(key, lambda: self.insert(make()).results[0])

    @contextmanager
    def inside(self, block: Block) -> Generator[None]:
        """Append to a nested block. What is computed there is forgotten on leaving it."""
        outer = self.block, self._known
        self.block, self._known = block, self._known.copy()
        yield
        self.block, self._known = outer

    @contextmanager
    def located(self, location: object) -> Generator[None]:
        """Gives new ops this location, if it is one."""
        outer = self.location
        self.location = location if isinstance(location, LocationAttr) else outer
        yield
        self.location = outer

    def variable(self, value: SSAValue, size: int, name: str = "i") -> Index:
        """An SSA index that is known to lie below `size`."""
        value.name_hint = name
        unique = f"%{len(self._variables)}"
        self._variables[unique] = value
        return Index.variable(unique, size)

    def _value_of(self, name: str) -> SSAValue:
        """A variable's SSA value. A size gets one when it is first used, before all loops."""
        if name not in self._variables and isinstance(name, SizeName):
            block, last = self._start
            op = loop.SizeOp((), loop.INDEX, of=SizeAttr(name.size))
            op.result.name_hint = "size"
            Rewriter.insert_op(op, InsertPoint.at_start(block) if last is None else InsertPoint.after(last))
            self._variables[name] = op.result
        return self._variables[name]

    def indexed(
        self,
        kind: type[loop.IndexedOp],
        arguments: Sequence[SSAValue],
        at: Index,
        type: Attribute | None = None,
        **settings: Attribute | None,
    ) -> loop.IndexedOp:
        """An op that takes an index, with the index's variables as its last operands. It is not inserted."""
        # Outer counters come first, so that the C compiler can hoist a prefix of the sum.
        terms = sorted(at.terms, key=_latest_variable)
        at = Index(tuple(terms), at.constant)
        names = list(at.variables)
        operands = [*arguments, *map(self._value_of, names)]
        return kind(operands, type, (), at=IndexAttr(numbered(at, names.index)), **settings)

    @contextmanager
    def loop(
        self, count: Index | int, name: str = "i", unroll: int | None = None, most: int | None = None
    ) -> Generator[Index]:
        """Append to the body of a new loop, and yield its counter. One iteration needs no loop.

        `most` is a bound of a count that varies, if the caller knows a closer one than its range.
        """
        count = Index.of(count)
        if count.constant == 1 and not count.terms:
            yield Index()
            return
        trips = [self.computed(count)] if count.terms else []
        bound = count.high if most is None else min(count.high, most)
        body = Block(arg_types=[loop.INDEX])
        unrolling = None if unroll is None else IntAttr(unroll)
        self.insert(loop.ForOp(trips, regions=[Region(body)], count=IntAttr(bound), unroll=unrolling))
        with self.inside(body):
            yield self.variable(body.args[0], bound, name)

    @contextmanager
    def provided(self, *margins: Index) -> Generator[None]:
        """Append to a block that runs if none of these indices is negative."""
        with self.when(*[self.holds(margin) for margin in margins if margin.low < 0]):
            yield

    @contextmanager
    def when(self, *conditions: SSAValue) -> Generator[None]:
        """Append to a block that runs if all the conditions hold."""
        if not conditions:
            yield
            return
        then = Block()
        self.insert(loop.IfOp(conditions, regions=[Region(then), Region(Block())]))
        with self.inside(then):
            yield

    def choose(self, conditions: Sequence[SSAValue], *sides: Callable[[], SSAValue]) -> SSAValue:
        """The first side's value if all conditions hold, else the second's. Only that side runs."""
        blocks = [Block() for _ in sides]
        values: list[SSAValue] = []
        for block, side in zip(blocks, sides, strict=True):
            with self.inside(block):
                values.append(side())
        width = max(map(size_of, values))
        for block, value in zip(blocks, values, strict=True):
            with self.inside(block):
                self.insert(YieldOp(self.splat(value, width)))
        type = value_type(dtype_of(values[0]), width)
        return self.insert(loop.IfOp(conditions, type, [Region(block) for block in blocks])).results[0]

    def holds(self, condition: Index) -> SSAValue:
        """Whether an index is at least 0."""
        return self._pure(("holds", condition), lambda: self.indexed(loop.IndexOp, (), condition, i1))

    def integer(self, index: Index, dtype: DType) -> SSAValue:
        """An index as a number."""
        return self._pure((index, dtype), lambda: self.indexed(loop.IndexOp, (), index, value_type(dtype)))

    def computed(self, index: Index) -> SSAValue:
        """An index as an SSA value."""
        match index:
            case Index(terms=[(Variable(name=name), 1)], constant=0):
                return self._value_of(name)
            case _:
                return self._pure((index, loop.INDEX), lambda: self.indexed(loop.IndexOp, (), index, loop.INDEX))

    def let(self, index: Index, size: int, name: str = "i") -> Index:
        """A name for an index that is known to lie below `size` here."""
        if size == 1:
            return Index()
        if not index.terms:
            return index
        return self.variable(self.insert(self.indexed(loop.IndexOp, (), index, loop.INDEX)).results[0], size, name)

    def lookup(self, position: SSAValue, size: Size) -> Index:
        """An integer from the data as a checked index."""
        operands = [position] if isinstance(size, int) else [position, self.computed(as_index(size))]
        op = self.insert(loop.LookupOp(operands, loop.INDEX, size=IntAttr(greatest(size))))
        return self.variable(op.results[0], greatest(size))

    def mask(self, lanes: Lanes) -> SSAValue:
        """A vector that is true in the lanes that matter."""
        if lanes.length is None:
            return self.literal(True, BOOL, lanes)
        count = self.computed(lanes.length)
        return self._pure(("mask", lanes), lambda: loop.MaskOp([count], value_type(BOOL, lanes.width)))

    def literal(self, number: Any, dtype: DType, lanes: Lanes = SCALAR) -> SSAValue:
        """A number in the lanes that matter, and zero in the others."""
        value = NumberAttr.of(number, dtype)
        first = IntAttr(lanes.count) if lanes.count < lanes.width else None
        type = value_type(dtype, lanes.width)
        return self._pure((value, dtype, lanes), lambda: loop.LiteralOp((), type, value=value, first=first))

    def splat(self, value: SSAValue, width: int) -> SSAValue:
        if size_of(value) == width:
            return value
        return self._pure((value, width), lambda: loop.SplatOp([value], value_type(dtype_of(value), width)))

    def half(self, vector: SSAValue, part: int) -> SSAValue:
        type = value_type(dtype_of(vector), size_of(vector) // 2)
        return self.insert(loop.HalfOp([vector], type, part=IntAttr(part))).results[0]

    def apply(self, function: str, *values: SSAValue, dtype: DType | None = None) -> SSAValue:
        """An elementwise function of some values. Scalars among vectors are splat. Conversions need `dtype`."""

        def make() -> SSAValue:
            width = max(map(size_of, values))
            result = dtype
            if result is None:
                result = FUNCTIONS[function].result_dtype([dtype_of(value) for value in values])
            operands = [self.splat(value, width) for value in values]
            op = loop.ApplyOp(operands, value_type(result, width), function=WordAttr(function))
            return self.insert(op).results[0]

        return self.once((function, dtype, *values), make)

    def buffer(
        self,
        shape: Sequence[int],
        dtype: DType,
        layout: Layout | None = None,
        name: str = "tile",
        stack_bytes: int = STACK_BYTES,
    ) -> SSAValue:
        """Memory for one thread: on its stack, or in its scratch memory if it is larger than `stack_bytes`."""
        elements = prod(shape) if layout is None else layout.span
        kind = loop.LocalOp if elements * np.dtype(dtype).itemsize <= stack_bytes else loop.AllocOp
        (buffer,) = self.insert(kind((), buffer_type(shape, dtype, layout))).results
        buffer.name_hint = name
        return buffer

    def load(self, buffer: SSAValue, at: Index, lanes: Lanes = SCALAR, stride: int = 1) -> SSAValue:
        type = value_type(dtype_of(buffer), lanes.width)
        kind, operands = loop.LoadOp, [buffer]
        if lanes.length is not None:
            kind, operands = loop.LoadFirstOp, [buffer, self.computed(lanes.length)]
        return self.insert(self.indexed(kind, operands, at, type, **_access(lanes, stride))).results[0]

    def store(self, buffer: SSAValue, at: Index, value: SSAValue, lanes: Lanes = SCALAR, stride: int = 1) -> None:
        kind, operands = loop.StoreOp, [buffer, self.splat(value, lanes.width)]
        if lanes.length is not None:
            kind, operands = loop.StoreFirstOp, [*operands, self.computed(lanes.length)]
        self.insert(self.indexed(kind, operands, at, **_access(lanes, stride)))


def _latest_variable(term: tuple[Atom, int]) -> int:
    """The number of the innermost of the builder's variables that a term uses."""
    names = [name for name in Index((term,)).variables if not isinstance(name, SizeName)]
    return max((int(name.removeprefix("%")) for name in names), default=-1)


def _access(lanes: Lanes, stride: int) -> dict[str, IntAttr | None]:
    """The settings of a load or a store, with None for those that have their default."""
    return {
        "stride": IntAttr(stride) if stride != 1 and lanes.count > 1 else None,
        "first": IntAttr(lanes.count) if lanes.count < lanes.width else None,
    }
