"""The loops of a reduction: its accumulators, and their updates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.index import Index, ravel
from ...algebra.regions import Span, ranging
from ...algebra.rounding import round_up
from ...algebra.schedule import Tag
from ...algebra.space import Apply, DType, Formula, Literal, Read, Reduce, dot_factors, identity, reads
from ...dialects import apu
from ...dialects.common.functions import apply
from ...dialects.common.numbers import WordAttr
from ...dialects.common.tensors import size_of
from ...errors import MappingError
from ...mapping.cpu.integers import is_packed
from ...targets.cpu import DOT_BYTES, DotProduct
from .builder import Lanes, value_type
from .dot import dot_instruction
from .elements import LANE, Elements, Point
from .prefetch import prefetch_rows, prefetch_weights
from .walk import Body, LoopTile, Walker

INT32 = np.dtype(np.int32)


@dataclass(frozen=True)
class Sums:
    """The accumulators of a tile, in a buffer with the vector axis last."""

    buffer: SSAValue
    offset: Index
    """Where a point's accumulator lies, in terms of the parallel axes."""
    has_whole_vectors: bool
    """Whether a short vector may be accessed at full width, which lets it stay in a register."""


class Accumulation:
    """Lowers the loops of one reduction. "Sum" stands for any of its kinds: sum, product, maximum or minimum."""

    sums_per_result = 1
    """The neighbouring lanes that each result takes while it is summed."""

    def __init__(self, reduction: Reduce, walker: Walker, elements: Elements, before_step: Body | None = None):
        """`before_step` may add code in front of each register tile's straight code."""
        self.reduction, self.walker, self.elements, self.before_step = reduction, walker, elements, before_step
        self.build, self.loops, self.width = walker.build, walker.loops, walker.width

    def run(self, depths: Sequence[int], tile: LoopTile, result: Formula, finish: Callable[[Point], None]) -> None:
        """Reduce over the loops at these depths, then call `finish` at each result, with its sum given there."""
        reduction = self.reduction
        total, start = self._with_bias(result)
        sums = self._new_sums(depths, tile, lambda inner: self.elements.value(start, inner.point()))
        with self.build.located(self.elements.origins.get(reduction)):
            self._reduce(depths, tile, sums)

        def finish_at(inner: LoopTile) -> None:
            finish(replace(inner.point(), given={total: self._total(self._load(sums, inner))}))

        # A pack takes several vectors, which must then be finished in one piece of straight code.
        walk = self.walker.walk_written_out if is_packed(result, self.elements.isa) else self.walker.walk
        walk(self.walker.parallel(depths), tile, finish_at)

    def _with_bias(self, result: Formula) -> tuple[Formula, Formula]:
        """The part of the result that the sums will hold, and their first value. Integers can start at their bias."""
        reduction = self.reduction
        match [node for node in result.walk() if reduction in node.parts]:
            case [Apply(function="add", arguments=(Reduce(function="add"), Read() as bias)) as total]:
                if reduction.dtype.kind != "f" and not self._sums_across_lanes:
                    return total, bias
            case _:
                pass
        return reduction, Literal(reduction.dtype, identity(reduction.function, reduction.dtype))

    @property
    def _sums_across_lanes(self) -> bool:
        """Whether the vector loop is a reduction, so that a sum is spread over a vector until the end."""
        return self.loops[-1].tag is Tag.VECTOR and self.walker.is_reduced(len(self.loops) - 1)

    @cached_property
    def _dot(self) -> DotProduct | None:
        """The instruction for the mapping's dot loop, if it has one and the reduction is a sum of narrow products."""
        factors = dot_factors(self.reduction)
        if factors is None or not any(step.tag is Tag.DOT for step in self.loops):
            return None
        return dot_instruction(self.elements.isa, *factors)

    def _new_sums(
        self, depths: Sequence[int], tile: LoopTile, initial: Callable[[LoopTile], SSAValue], dtype: DType | None = None
    ) -> Sums:
        """Accumulators for the results that the loops at these depths visit in a tile, set to their first values."""
        parallel = self.walker.parallel(depths)
        loops = [self.loops[depth] for depth in parallel]
        innermost_first = dict.fromkeys(step.name for step in reversed(loops))
        axes = list(reversed(innermost_first))
        shape = [tile.spans[axis].extent for axis in axes]
        at = [Index.variable(axis, self.walker.whole.spans[axis].extent) - tile.spans[axis].start for axis in axes]
        is_aligned = True
        if self._sums_across_lanes:
            shape, at = [*shape, self.width], [*at, Index()]
        elif self.width > 1:
            shape[-1] = round_up(shape[-1], self.width)
            is_aligned = all(step.tile % self.width == 0 for step in loops[:-1] if step.name == axes[-1])
        offset = ravel(at, shape) * self.sums_per_result
        if self.sums_per_result > 1:
            shape = [*shape, self.sums_per_result]
        sums = Sums(self.build.buffer(shape, dtype or self.reduction.dtype, name="sums"), offset, is_aligned)
        self.walker.walk(parallel, tile, lambda inner: self._store(sums, inner, initial(inner)))
        return sums

    def _place(self, sums: Sums, tile: LoopTile) -> tuple[SSAValue, Index, Lanes]:
        """The buffer, offset and lanes of an innermost tile's accumulators."""
        lanes = Lanes(self.width, self.width) if sums.has_whole_vectors else tile.lanes
        first, _ = tile.point().split(sums.offset)
        return sums.buffer, first, lanes.times(self.sums_per_result)

    def _load(self, sums: Sums, tile: LoopTile) -> SSAValue:
        return self.build.load(*self._place(sums, tile))

    def _store(self, sums: Sums, tile: LoopTile, value: SSAValue) -> None:
        buffer, at, lanes = self._place(sums, tile)
        self.build.store(buffer, at, value, lanes)

    def _reduce(self, depths: Sequence[int], tile: LoopTile, sums: Sums) -> None:
        """Write the loops at these depths, which add a tile's terms to its sums."""
        last_reduced = max(depth for depth in depths if self.walker.is_reduced(depth))
        serial = [depth for depth in depths if self.loops[depth].tag is Tag.SERIAL]
        among_sums = [depth for depth in self.walker.parallel(serial) if depth < last_reduced]
        if among_sums:
            # The sums are too many for registers, so each inner tile's are there only while its part runs.
            inside = range(among_sums[-1] + 1, len(self.loops))
            self.walker.walk(range(depths[0], inside[0]), tile, lambda inner: self._resume(inside, inner, sums))
        else:
            unrolled = serial[-1] + 1 if serial else depths[0]
            self.walker.walk(range(depths[0], unrolled), tile, lambda inner: self._register_tile(unrolled, inner, sums))

    def _resume(self, depths: Sequence[int], tile: LoopTile, sums: Sums) -> None:
        """Copy a tile's sums to accumulators of their own, add to them, and copy them back."""
        own = self._new_sums(depths, tile, lambda at: self._load(sums, at))
        self._reduce(depths, tile, own)
        self.walker.walk(self.walker.parallel(depths), tile, lambda at: self._store(sums, at, self._load(own, at)))

    def _register_tile(self, depth: int, tile: LoopTile, sums: Sums) -> None:
        """Write the loops from this depth on, which become straight code."""

        def accumulate(inner: LoopTile) -> None:
            if self._dot is not None and self._dot.scalar_sums:
                self._accumulate_each_lane(sums, inner)
            else:
                self._store(sums, inner, self._accumulated(self._load(sums, inner), inner))

        self._prefetch(tile)
        if self.before_step is not None:
            self.before_step(tile)
        rest = depth
        for step in self.loops[depth:]:
            if step.tag is not Tag.EXPANDED or tile.spans[step.name].length is not None:
                break
            rest += 1
        expanded: list[LoopTile] = []
        self.walker.walk(range(depth, rest), tile, expanded.append)
        if len(expanded) > 1:
            # In this order each input of a sliding window serves all its sums at once, and frees its register.
            expanded.sort(key=self._first_address)
        for each in expanded:
            self.walker.walk(range(rest, len(self.loops)), each, accumulate)

    def _accumulate_each_lane(self, sums: Sums, tile: LoopTile) -> None:
        """Update a vector's sums as scalars. They become a vector again only when they are finished."""
        for lane in range(tile.lanes.count):
            at_lane = {LANE: Index.of(lane)}
            spans = {axis: replace(span, start=span.start.substitute(at_lane)) for axis, span in tile.spans.items()}
            scalar = LoopTile(spans)
            at = scalar.point().of(sums.offset)
            self.build.store(sums.buffer, at, self._accumulated(self.build.load(sums.buffer, at), scalar))

    def _first_address(self, tile: LoopTile) -> int:
        """Where a tile's first read lies, among those of the other iterations of some expanded loops."""
        operands = reads(self.reduction.body)
        if not operands:
            return 0
        first, _ = tile.point().split(self.elements.offset_of(operands[0]))
        return first.constant

    def _accumulated(self, sum: SSAValue, tile: LoopTile) -> SSAValue:
        """The sum after the innermost tile's part of the reduction."""
        axis = next((step.name for step in self.loops if step.tag is Tag.DOT), None)
        if axis is None:
            return self._plain_step(sum, tile)
        if (total := self._dot_step(sum, tile, axis)) is not None:
            return total
        group = tile.spans[axis]
        for step in range(group.extent):
            sum = self._plain_step(sum, replace(tile, spans=tile.spans | {axis: Span(group.start + step, 1)}))
        return sum

    def _plain_step(self, sum: SSAValue, tile: LoopTile, given: Mapping[Formula, SSAValue] | None = None) -> SSAValue:
        """The sum with one more term, of which some parts may be `given`."""
        point, body = tile.point(), self.reduction.body
        old = Formula(self.reduction.dtype)
        is_product = isinstance(body, Apply) and (self.reduction.function, body.function) == ("add", "mul")
        if is_product and body.dtype.kind == "f":
            formula = apply("fma", *body.parts, old)
        else:
            formula = apply(self.reduction.function, old, body)
        new = self.elements.value(formula, replace(point, given={old: sum, **(given or {})}))
        if self._sums_across_lanes and tile.lanes.are_partial:
            return self.build.apply("select", self.build.mask(tile.lanes), new, sum)
        return new

    def _dot_step(self, sum: SSAValue, tile: LoopTile, axis: str) -> SSAValue | None:
        """Several products a lane in one instruction: of a group of bytes that all lanes share, and one for each.

        None if this tile's groups do not lie so in memory, as when its lanes straddle two panels of weights.
        """
        factors, dot, span, width = dot_factors(self.reduction), self._dot, tile.spans[axis], size_of(sum)
        if factors is None or dot is None or span.extent * factors[0].dtype.itemsize != dot.group_bytes:
            group = "four bytes, or two 16-bit words,"
            if dot is not None and dot.group_bytes != DOT_BYTES:
                group = f"{dot.group_bytes} bytes"
            raise MappingError(f"dot loop {axis} must walk {group} of a sum of their products")
        point = Point({**tile.point().indices, axis: span.anywhere("dot")}, tile.lanes)
        activations, weights = factors
        shared = self._group_start(activations, point, lane_stride=0)
        packed = self._group_start(weights, point, lane_stride=span.extent)
        if shared is None or packed is None:
            return None
        if packed.high + width * span.extent > self.elements.sources[weights.operand].layout.span:
            return None  # The instruction reads a whole vector, however few of its lanes matter.
        broadcast = self._load_groups(activations, shared, 1, dot)
        if width > 1:
            broadcast = self.build.splat(broadcast, width)
        operands = [sum, broadcast, self._load_groups(weights, packed, width, dot)]
        return self.build.insert(apu.DotOp(operands, sum.type, using=WordAttr(dot.name))).results[0]

    def _group_start(self, read: Read, point: Point, lane_stride: int) -> Index | None:
        """The offset of the first lane's group, if each group is contiguous and the lanes' are this far apart."""
        first, stride = point.split(self.elements.offset_of(read))
        if first.stride(ranging("dot")) != 1 or (stride != lane_stride and point.lanes.count > 1):
            return None
        return first.substitute({ranging("dot"): Index()})

    def _load_groups(self, read: Read, at: Index, count: int, dot: DotProduct) -> SSAValue:
        """Some groups of a factor's bytes: each as a 32-bit integer, or a longer one as a vector."""
        buffer = self.elements.sources[read.operand].buffer
        if dot.group_bytes > DOT_BYTES:
            length = count * dot.group_bytes // read.dtype.itemsize
            return self.build.load(buffer, at, Lanes(length, length))
        load = self.build.indexed(apu.LoadPackedOp, [buffer], at, value_type(INT32, count))
        return self.build.insert(load).results[0]

    def _total(self, sums: SSAValue) -> SSAValue:
        """The finished sums. Those that are spread over a vector are combined by halves."""
        while self._sums_across_lanes and size_of(sums) > 1:
            halves = {Formula(self.reduction.dtype): self.build.half(sums, part) for part in (0, 1)}
            sums = self.elements.value(apply(self.reduction.function, *halves), Point({}, given=halves))
        return sums

    def _prefetch(self, tile: LoopTile) -> None:
        prefetch_weights(self.reduction, self.walker, self.elements, tile)
        prefetch_rows(self.reduction, self.walker, self.elements, tile)
