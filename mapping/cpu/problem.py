"""An iteration space as a CPU sees it: axes to loop over, and accesses to memory."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from ...algebra.index import Atom, Index, Quotient, Remainder, Variable, ravel
from ...algebra.layout import Layout
from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis
from ...algebra.space import Apply, Guard, Lookup, Position, Read, Space, dot_factors, float_factors, indices_of, reads
from ...algebra.streams import streams_of
from ...algebra.winograd import MAX_PLANES
from ...targets.cpu import Cpu, DotProduct, InstructionSet
from .access import Extents, MemoryAccess
from .integers import dot_product_for, is_packed
from .vectors import lanes_of, streamed_work, work


@dataclass(frozen=True)
class Problem:
    """All that the search reads. Equal layers give equal problems, and are searched once."""

    cpu: Cpu
    parallel: tuple[tuple[str, int], ...]
    """The names and sizes of the result's dimensions, without those of size 1."""
    reduced: tuple[tuple[str, int], ...]
    accesses: tuple[MemoryAccess, ...]
    """The reads, and then the write of the result. An index that is used as a number counts as a read at it."""
    guarded: frozenset[str]
    """Dimensions that a guard or a lookup depends on."""
    periods: tuple[tuple[str, int], ...]
    """See `periods_of`."""
    lanes: int
    registers: int
    """The registers that can hold the reduction's sums and factors."""
    step_work: float
    """Instruction slots for one vector in one step of the reduction, without a dot product."""
    final_work: float
    """Instruction slots for one vector of results, outside the reduction."""
    dot: DotProduct | None
    """The instruction that takes the reduction's factors, if the processor has one."""
    dot_lanes: frozenset[Axis]
    """The axes that the dot product's lanes may lie along."""
    result_bytes: int
    """The size of the whole result, or of the box that a fused producer is stored in."""
    parts: tuple[tuple[str, int], ...]
    """Dimensions of which this is one of several parts, and how many. Packed weights run on from part to part."""
    panels: frozenset[tuple[str, int]]
    """Extents that a product's register tile must divide, if its lanes lie along that dimension."""
    apart: frozenset[str] = frozenset()
    """Dimensions that an outer loop may cut, so that they do not run on from the one before them."""
    varying: frozenset[str] = frozenset()
    """Dimensions whose length varies from tile to tile, so that they are best left to plain loops of their own."""
    rows_bytes: int = 0
    """The size of the buffer that a reduction's first factor lies in."""
    has_float_factors: bool = False
    """Whether it sums float32 products, which can be taken in pairs."""
    streams: int = 0
    """The number of streams that a product's weights lie in, if they do."""
    unpacking_work: float = 0
    """Instruction slots for one vector of such weights in one step, which the rows of a register tile share."""
    partial_terms: int = 0
    """The terms of the partial sum in each step, if there is one."""
    is_packed: bool = False
    """Whether its results are narrowed by packs."""

    @staticmethod
    def of(
        space: Space,
        layout: Callable[[Hashable], Layout],
        is_constant: Callable[[Hashable], bool],
        result: Layout,
        cpu: Cpu,
        extents: Sequence[int] | None = None,
    ) -> "Problem":
        """The problem of a whole space, or of a part with these `extents`, such as a fused producer computes."""
        parallel = dict(zip(space.parallel, extents or space.parallel.values(), strict=True))
        parts = {n: ceil_div(whole, parallel[n]) for n, whole in space.parallel.items() if parallel[n] < whole}
        panels = {(name, parallel[name]) for name in parts}
        lanes, variables = lanes_of(space, cpu.isa), _variables(space, parallel)

        factors = reads(space.reduction.body) if space.reduction else []
        streamed = [read for read in factors if streams_of(layout(read.operand))]
        accesses: list[MemoryAccess] = []
        apart = frozenset[str]()
        for read in space.reads:
            indices = tuple(index.substitute(variables) for index in read.indices)
            offset, is_reduced = layout(read.operand).offset(indices), read in factors
            if streams_of(layout(read.operand)):  # Its panels are one vector wide, and suit any tile.
                offset = ravel(indices, layout(read.operand).padded_shape)
            if is_reduced:
                offset, groups = _without_groups(offset, space, lanes)
                panels |= groups
            elif space.reduction is None and (whole := _within_runs(offset, space, lanes)) != offset:
                offset, apart = whole, frozenset(list(parallel)[-1:])
            is_packable = is_reduced and is_constant(read.operand) and packed_axes(space, read) is not None
            is_packable = is_packable or read in streamed
            positions = _positions(read, space, parallel)
            accesses.append(MemoryAccess(indices, offset, read.dtype.itemsize, is_packable, is_reduced, positions))
        for counted in (node.index.substitute(variables) for node in space.nodes if isinstance(node, Position)):
            accesses.append(MemoryAccess((counted,), counted, 1, is_packable=False, is_reduced=False))
        at, itemsize = tuple(variables[name] for name in parallel), space.body.dtype.itemsize
        accesses.append(MemoryAccess(at, result.offset(at), itemsize, is_packable=False, is_reduced=False))

        periods = periods_of(space)
        inner_work = work(space.reduction.body, cpu.costs) if space.reduction else 0
        is_multiply_add = _is_product(space) and space.body.dtype.kind == "f"
        dot, dot_lanes = _dot_product(space, cpu, lanes)
        problem = Problem(
            cpu=cpu,
            parallel=tuple((name, size) for name, size in parallel.items() if size != 1),
            reduced=tuple((name, size) for name, size in space.reduced.items() if size != 1),
            accesses=tuple(accesses),
            guarded=_guarded(space, periods),
            periods=tuple((name, period) for name, period in periods.items() if parallel[name] > 1),
            lanes=lanes,
            registers=_registers(space, cpu.isa),
            step_work=inner_work if is_multiply_add else inner_work + 1,
            final_work=work(space.body, cpu.costs) - inner_work,
            dot=dot,
            dot_lanes=dot_lanes,
            result_bytes=result.span * itemsize,
            parts=tuple(parts.items()),
            panels=frozenset(panels),
            apart=apart,
            has_float_factors=space.reduction is not None and float_factors(space.reduction) is not None,
            rows_bytes=layout(factors[0].operand).span * factors[0].dtype.itemsize if factors else 0,
            is_packed=is_packed(space.body, cpu.isa),
        )
        if not streamed:
            return problem
        step_work, unpacking_work = streamed_work(space, streamed, cpu)
        inner = space.partial_sum
        return replace(
            problem,
            streams=streams_of(layout(streamed[0].operand)),
            step_work=step_work,
            unpacking_work=unpacking_work,
            partial_terms=0 if inner is None else inner.size * len(inner.terms),
        )

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.parallel + self.reduced)

    @cached_property
    def factors(self) -> list[MemoryAccess]:
        """The reads inside the reduction."""
        return [access for access in self.accesses if access.is_reduced]

    def size(self, axis: Axis) -> int:
        return prod(self.sizes[name] for name in axis)

    def is_reduced(self, axis: Axis) -> bool:
        return any(axis[0] == name for name, _ in self.reduced)

    def is_seamless(self, outer: str, inner: str) -> bool:
        """Whether two dimensions can be one loop: every access runs on from the end of one row into the next."""
        if inner in self.apart or not {outer, inner}.isdisjoint((*self.guarded, *self.varying, *dict(self.periods))):
            return False
        for access in self.accesses:
            stride = access.offset.stride(inner)
            if stride is None or access.offset.stride(outer) != stride * self.sizes[inner]:
                return False
        return True

    def collapsed(self, names: Iterable[str]) -> list[Axis]:
        """Dimensions as axes, with seamless neighbours made one."""
        axes: list[Axis] = []
        for name in names:
            if axes and self.is_seamless(axes[-1][-1], name):
                axes[-1] += (name,)
            else:
                axes.append((name,))
        return axes

    def extents(self, tile: dict[Axis, int]) -> Extents:
        """The extent in each dimension of a tile, which fills a collapsed axis from its last dimension."""
        extents: Extents = {}
        for axis, extent in tile.items():
            for name in reversed(axis):
                extents[name] = min(extent, self.sizes[name])
                extent = ceil_div(extent, self.sizes[name])
        return extents


def packed_axes(space: Space, read: Read) -> list[str | None] | None:
    """The dimension that indexes each axis of an operand (None for an axis of size 1), if it can be laid out freely.

    It can be if the kernel reads it in one place, and each index is a plain dimension.
    """
    if sum(other.operand is read.operand for other in space.reads) > 1:
        return None
    names = [next(iter(index.variables), None) for index in read.indices]
    plain = [Index() if name is None else Index.variable(name, space.sizes.get(name, 0)) for name in names]
    return names if tuple(plain) == read.indices else None


def periods_of(space: Space) -> dict[str, int]:
    """Dimensions whose guards all vanish if they are expanded so many at a time, as a Winograd transform's do."""
    conditions = _conditions(space)
    periods = {name: _period(name, conditions) for name in space.parallel}
    return {name: period for name, period in periods.items() if period is not None and period <= MAX_PLANES}


def _period(name: str, conditions: list[Index]) -> int | None:
    """A number, if all that the conditions ask about a dimension is its remainder by that."""
    atoms = {atom for condition in conditions if name in condition.variables for atom, _ in condition.terms}
    match [*atoms]:
        case [Variable(size=period)] | [Remainder(Index(terms=[(Variable(), 1)], constant=0), period)]:
            return period
        case _:
            return None


def _conditions(space: Space) -> list[Index]:
    return [condition for node in space.nodes if isinstance(node, Guard) for condition in node.conditions]


def _lookups(space: Space) -> list[Lookup]:
    return [node for node in space.nodes if isinstance(node, Lookup)]


def _positions(read: Read, space: Space, parallel: dict[str, int]) -> tuple[tuple[str, int], ...] | None:
    """See `MemoryAccess.positions`."""
    names = {name for index in read.indices for name in index.variables}
    lookups = [lookup for lookup in _lookups(space) if lookup.variable in names]
    if not lookups:
        return None
    for lookup in lookups:
        names |= {name for node in lookup.position.walk() for index in indices_of(node) for name in index.variables}
    return tuple((name, size) for name, size in (parallel | space.reduced).items() if name in names)


def _guarded(space: Space, periods: dict[str, int]) -> frozenset[str]:
    """The dimensions on which a lookup's position depends, or a guard that expanding does not remove."""
    indices = [condition for condition in _conditions(space) if periods.keys().isdisjoint(condition.variables)]
    for lookup in _lookups(space):
        indices += [index for read in reads(lookup.position) for index in read.indices]
    return frozenset(name for index in indices for name in index.variables if name in space.sizes)


def _variables(space: Space, parallel: dict[str, int]) -> dict[str, Index]:
    """What stands for each of the space's variables in a problem with these parallel sizes."""
    variables = {name: Index.variable(name, size) for name, size in parallel.items()}
    # A lookup's own name is arbitrary, and must not tell equal problems apart.
    for number, lookup in enumerate(_lookups(space)):
        variables[lookup.variable] = Index.variable(f"lookup.{number}", lookup.size)
    return variables


def _registers(space: Space, isa: InstructionSet) -> int:
    sums_integers = space.reduction is not None and space.reduction.dtype.kind != "f"
    return isa.integer_registers if sums_integers and isa.integer_registers else isa.registers


def _is_product(space: Space) -> bool:
    body = space.reduction.body if space.reduction else None
    return isinstance(body, Apply) and body.function == "mul"


def _group(atom: Atom, space: Space, lanes: int) -> tuple[str, int] | None:
    """The dimension and the width, if an atom numbers groups of whole vectors along a product's last dimension."""
    match atom:
        case Quotient(Index(terms=[(Variable(name=name), 1)], constant=0), width) if width % lanes == 0:
            is_last = name == next(reversed(space.parallel), None)
            return (name, width) if is_last and _is_product(space) else None
        case _:
            return None


def _without_groups(index: Index, space: Space, lanes: int) -> tuple[Index, set[tuple[str, int]]]:
    """An index without the terms that pick a group, as in a grouped convolution; and those groups.

    Such a term is the same in all lanes, as long as register tiles lie within groups.
    """
    kept: list[tuple[Atom, int]] = []
    groups: set[tuple[str, int]] = set()
    for atom, factor in index.terms:
        if (group := _group(atom, space, lanes)) is None:
            kept.append((atom, factor))
        else:
            groups.add(group)
    return Index(tuple(kept), index.constant), groups


def _within_runs(index: Index, space: Space, lanes: int) -> Index:
    """An index as the lanes of a vector see it, if it cuts the last dimension into runs of whole vectors."""
    last = next(reversed(space.parallel), None)
    parts = [Index.of(index.constant)]
    for atom, factor in index.terms:
        match atom:
            case Quotient(Index(terms=[(Variable(name=name), 1)], constant=0), run) if name == last and not run % lanes:
                pass
            case Remainder(Index(terms=[(Variable(name=name), 1)], constant=0) as inner, run) if (
                name == last and not run % lanes
            ):
                parts.append(inner * factor)
            case _:
                parts.append(Index(((atom, factor),)))
    return Index.sum(parts)


def _dot_product(space: Space, cpu: Cpu, lanes: int) -> tuple[DotProduct | None, frozenset[Axis]]:
    """The instruction for the space's products, and the axes along which all lanes share an activation but no weight.

    This looks at the whole space: a part of it may be narrower than a group, and still start in the middle of one.
    """
    factors = dot_factors(space.reduction) if space.reduction else None
    if factors is None or (dot := dot_product_for(*factors, cpu.isa)) is None:
        return None, frozenset()
    activations, weights = factors
    varying = {name for index in activations.indices for name in _without_groups(index, space, lanes)[0].variables}
    packed = packed_axes(space, weights) or []
    return dot, frozenset((name,) for name in space.parallel if name in packed and name not in varying)
