"""Loop IR for the value of a formula, at one point or in the lanes of a vector."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from xdsl.ir import SSAValue

from ...algebra.index import Index
from ...algebra.layout import Layout
from ...algebra.lazy import lazy
from ...algebra.space import Apply, Formula, Guard, Literal, Lookup, PartialSum, Position, Read, Reduce, indices_of
from ...dialects.common.tensors import dtype_of
from ...errors import ModelError
from ...targets.cpu import InstructionSet
from .builder import SCALAR, Lanes, LoopBuilder
from .expansions import expand

LANE = "lane"


@dataclass(frozen=True, eq=False)
class Source:
    """A buffer that holds a tensor, or only its part from `origin` on."""

    buffer: SSAValue
    layout: Layout
    origin: tuple[Index, ...] = ()

    def offset(self, indices: tuple[Index, ...]) -> Index:
        """Where an element of the whole tensor lies in the buffer."""
        if self.origin:
            indices = tuple(index - start for index, start in zip(indices, self.origin, strict=True))
        return self.layout.offset(indices)


@dataclass(frozen=True, eq=False)
class Point:
    """Values for index variables. They may use the variable `LANE`."""

    indices: Mapping[str, Index]
    lanes: Lanes = SCALAR
    given: Mapping[Formula, SSAValue] = field(default_factory=dict[Formula, SSAValue])
    """Parts of the formula that are already computed."""

    def in_lane(self, lane: Index) -> "Point":
        """The scalar point that one lane of this one stands for."""
        return Point({name: index.substitute({LANE: lane}) for name, index in self.indices.items()})

    def split(self, index: Index) -> tuple[Index, int | None]:
        """An index in the first lane, and its step to the next lane, if that is constant."""
        index = self.of(index)
        return index.substitute({LANE: Index()}), index.stride(LANE)

    def of(self, index: Index) -> Index:
        """An index's value at this point."""
        if index.terms not in self._values:  # Many reads and guards differ only in their constants.
            self._values[index.terms] = Index(index.terms).substitute(self.indices)
        return self._values[index.terms] + index.constant

    @lazy
    def _values(self) -> dict[Hashable, Index]:
        return {}


class Elements:
    """Evaluates formulas over `dimensions`, which give a space's dimensions in terms of a nest's axes."""

    def __init__(
        self,
        build: LoopBuilder,
        isa: InstructionSet,
        sources: dict[Hashable, Source],
        dimensions: Mapping[str, Index],
        origins: Mapping[Formula, object],
        keeps_denormals: bool = False,
    ):
        self.build = build
        self.isa = isa
        self.sources = sources
        self.dimensions = dimensions
        self.origins = origins
        self.keeps_denormals = keeps_denormals
        self._offsets: dict[tuple[Source, tuple[Index, ...]], Index] = {}
        self._axes: dict[Formula, frozenset[str] | None] = {}
        self._indices: dict[Index, Index] = {}
        self._expansions: dict[Formula, Formula | None] = {}

    def offset(self, source: Source, indices: tuple[Index, ...]) -> Index:
        """Where an element lies, in terms of the axes. That lets the digits of a collapsed axis join up again."""
        if (source, indices) not in self._offsets:
            self._offsets[source, indices] = source.offset(tuple(map(self._over_axes, indices)))
        return self._offsets[source, indices]

    def offset_of(self, read: Read) -> Index:
        return self.offset(self.sources[read.operand], read.indices)

    def value(self, formula: Formula, point: Point) -> SSAValue:
        """The formula's value at a point: a scalar if it is the same in all lanes.

        Operands come first, from the left. The stack is explicit, as a chain of expanded functions can be very deep.
        """
        values = dict(point.given)
        pending = [(formula, self.origins.get(formula))]
        while pending:
            node, origin = pending[-1]
            if node in values:
                pending.pop()
                continue
            key = self._key(node, point)
            missing = [operand for operand in self._operands(node) if operand not in values]
            if missing and not self.build.has(key):
                pending += [(operand, self.origins.get(operand, origin)) for operand in reversed(missing)]
            else:
                values[node] = self.build.once(key, partial(self._compute, node, point, values), origin)
        return values[formula]

    def _key(self, formula: Formula, point: Point) -> Hashable:
        """Equal for the points at which the formula has the same value."""
        axes = self._axes_of(formula)
        if axes is None:
            return formula, point
        return formula, point.lanes, *map(point.indices.get, axes)

    def _operands(self, formula: Formula) -> tuple[Formula, ...]:
        """What must be computed before a node: its expansion, or its arguments. Other nodes compute their own parts."""
        if not isinstance(formula, Apply):
            return ()
        expansion = self._expansion(formula)
        return formula.arguments if expansion is None else (expansion,)

    def _expansion(self, formula: Apply) -> Formula | None:
        if formula not in self._expansions:
            self._expansions[formula] = expand(formula, self.isa, self.keeps_denormals)
        return self._expansions[formula]

    def _axes_of(self, formula: Formula) -> frozenset[str] | None:
        """The variables that a value depends on, so that points which agree in them share it; None if it is `given`."""
        if formula not in self._axes:
            parts = [self._axes_of(part) for part in formula.parts]
            if type(formula) in (Formula, Reduce, PartialSum) or None in parts:
                self._axes[formula] = None
            else:
                own = frozenset(name for index in indices_of(formula) for name in self._over_axes(index).variables)
                self._axes[formula] = own.union(*(part for part in parts if part is not None))
        return self._axes[formula]

    def _over_axes(self, index: Index) -> Index:
        if index not in self._indices:
            self._indices[index] = index.substitute(self.dimensions)
        return self._indices[index]

    def store(self, target: Source, indices: tuple[Index, ...], value: SSAValue, point: Point) -> None:
        """Write a value to memory: lane by lane, if its lanes do not lie evenly spaced."""
        offset = self.offset(target, indices)
        first, stride = point.split(offset)
        if stride is not None:
            self.build.store(target.buffer, first, value, point.lanes, stride)
            return
        lanes = self.build.buffer([point.lanes.width], dtype_of(value), name="lanes")
        self.build.store(lanes, Index(), value, point.lanes)
        with self.build.loop(point.lanes.length or point.lanes.count, LANE) as lane:
            self.build.store(target.buffer, point.in_lane(lane).split(offset)[0], self.build.load(lanes, lane))

    def _compute(self, formula: Formula, point: Point, values: Mapping[Formula, SSAValue]) -> SSAValue:
        """Write the ops for one node. `values` has its `_operands`."""
        match formula:
            case Literal():
                return self.build.literal(formula.value, formula.dtype)
            case Apply():
                return self._apply(formula, values)
            case Read():
                return self._read(formula, point)
            case Position():
                return self._position(formula, point)
            case Guard():
                return self._guard(formula, point)
            case Lookup():
                return self._lookup(formula, point)
            case PartialSum():
                return self._partial_sum(formula, point)
            case _:
                raise ModelError("a kernel has a second reduction: an op whose formula reduces must be a ReducingOp")

    def _apply(self, formula: Apply, values: Mapping[Formula, SSAValue]) -> SSAValue:
        if (expansion := self._expansion(formula)) is not None:
            return values[expansion]
        arguments = [values[argument] for argument in formula.arguments]
        return self.build.apply(formula.function, *arguments, dtype=formula.dtype)

    def _read(self, read: Read, point: Point) -> SSAValue:
        source = self.sources[read.operand]
        first, stride = point.split(self.offset(source, read.indices))
        if stride is None:
            return self._lane_by_lane(read, point)
        lanes = point.lanes if stride else SCALAR
        key = (source.buffer, first, lanes, stride)
        return self.build.once(key, lambda: self.build.load(source.buffer, first, lanes, stride))

    def _position(self, position: Position, point: Point) -> SSAValue:
        """The first lane's index, plus each lane's distance from it."""
        first, stride = point.split(self._over_axes(position.index))
        if stride is None:
            return self._lane_by_lane(position, point)
        build, dtype, width = self.build, position.dtype, point.lanes.width
        if stride == 0:
            return build.integer(first, dtype)

        def distances() -> SSAValue:
            lanes = build.buffer([width], dtype, name="lanes")
            with build.loop(width, LANE, unroll=width) as lane:  # The C compiler folds this to a constant.
                build.store(lanes, lane, build.integer(lane * stride, dtype))
            return build.load(lanes, Index(), Lanes(width, width))

        return build.apply("add", build.integer(first, dtype), build.once(("lanes", stride, width, dtype), distances))

    def _guard(self, guard: Guard, point: Point) -> SSAValue:
        """A branch, unless the point decides the conditions."""
        conditions = [point.of(self._over_axes(condition)) for condition in guard.conditions]
        if any(condition.high < 0 for condition in conditions):
            return self.value(guard.otherwise, point)
        undecided = [condition for condition in conditions if condition.low < 0]
        if not undecided:
            return self.value(guard.then, point)
        if any(LANE in condition.variables for condition in undecided):
            return self._lane_by_lane(guard, point)
        sides = (lambda: self.value(guard.then, point), lambda: self.value(guard.otherwise, point))
        return self.build.choose([self.build.holds(condition) for condition in undecided], *sides)

    def _lookup(self, lookup: Lookup, point: Point) -> SSAValue:
        if self._varies(lookup.position, point):
            return self._lane_by_lane(lookup, point)
        size = lookup.size if lookup.extent is None else lookup.extent
        index = self.build.lookup(self.value(lookup.position, point), size)
        return self.value(lookup.body, replace(point, indices={**point.indices, lookup.variable: index}))

    def _partial_sum(self, node: PartialSum, point: Point) -> SSAValue:
        """One term after another, which is the fallback where there is no register tile."""
        total = self.value(node.start, point)
        for position in range(node.size):
            inner = replace(point, indices={**point.indices, node.variable: Index.of(position)})
            for term in node.terms:
                total = self.build.apply("add", total, self.value(term, inner))
        return total

    def _varies(self, formula: Formula, point: Point) -> bool:
        """Whether the value may differ between lanes."""
        return any(point.split(self._over_axes(index))[1] != 0 for node in formula.walk() for index in indices_of(node))

    def _lane_by_lane(self, formula: Formula, point: Point) -> SSAValue:
        """Compute a vector in a scalar loop, which is the fallback for what vectors cannot do."""
        lanes = self.build.buffer([point.lanes.width], formula.dtype, name="lanes")
        with self.build.loop(point.lanes.length or point.lanes.count, LANE) as lane:
            self.build.store(lanes, lane, self.value(formula, point.in_lane(lane)))
        return self.build.load(lanes, Index(), point.lanes)
