"""Reductions whose every step has a short sum inside it, as a product of blocked weights has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.index import Index
from ...algebra.space import Apply, Formula, PartialSum, Reduce
from ...dialects import apu
from ...dialects.common.functions import apply
from ...dialects.common.numbers import WordAttr
from ...dialects.common.tensors import size_of
from ...mapping.cpu.integers import partial_sum_dot
from ...targets.cpu import DotProduct
from .accumulate import Accumulation, Sums
from .elements import Elements, Point
from .walk import LoopTile, Walker

MAX_UNROLLED_TERMS = 8
"""A partial sum with more terms in all keeps its loop, which spares the C compiler."""
_PAIR_OF_ONES = 0x0001_0001


@dataclass(frozen=True)
class _Step:
    """One term of a partial sum, at one value of its variable."""

    term: Formula
    position: Index


class NestedAccumulation(Accumulation):
    """Takes each term of the partial sum through the whole register tile, so that no update waits for the last."""

    def __init__(self, reduction: Reduce, inner: PartialSum, walker: Walker, elements: Elements):
        super().__init__(reduction, walker, elements)
        self.inner = inner
        self.instruction = partial_sum_dot(inner, elements.isa) if self.width > 1 else None

    def _register_tile(self, depth: int, tile: LoopTile, sums: Sums) -> None:
        self._prefetch(tile)
        end = len(self.loops)
        split = max((later + 1 for later in range(depth, end) if self.walker.is_reduced(later)), default=depth)
        self.walker.walk(range(depth, split), tile, partial(self._one_step, range(split, end), sums))

    def _one_step(self, depths: Sequence[int], sums: Sums, tile: LoopTile) -> None:
        """One step of the reduction, for the results that the loops at these depths visit."""
        inner, in_halves = self.inner, self.instruction is not None and self.instruction.sums_halves

        def start(at: LoopTile) -> SSAValue:
            return self.build.literal(0, inner.dtype) if in_halves else self.elements.value(inner.start, at.point())

        def finish(at: LoopTile) -> None:
            total = self._load(own, at)
            if in_halves:
                total = self._with_halves_joined(total, at)
            self._store(sums, at, self._plain_step(self._load(sums, at), at, {inner: total}))

        own = self._new_sums(depths, tile, start, inner.dtype)
        for step in self._steps():
            self.walker.walk(depths, tile, self._updater(own, step))
        self.walker.walk(depths, tile, finish)

    def _steps(self) -> Iterator[_Step]:
        """Write the partial sum's loop, if it keeps one, and yield each step with the builder inside it."""
        inner = self.inner
        if inner.size * len(inner.terms) <= MAX_UNROLLED_TERMS:
            yield from (_Step(term, Index.of(position)) for position in range(inner.size) for term in inner.terms)
            return
        with self.build.loop(inner.size, inner.variable) as position:
            yield from (_Step(term, position) for term in inner.terms)

    def _updater(self, sums: Sums, step: _Step) -> Callable[[LoopTile], None]:
        def update(tile: LoopTile) -> None:
            point = Point({**tile.point().indices, self.inner.variable: step.position}, tile.lanes)
            self._store(sums, tile, self._with_term(self._load(sums, tile), step.term, point))

        return update

    def _with_term(self, total: SSAValue, term: Formula, point: Point) -> SSAValue:
        if self.instruction is not None:
            return self._dot_product(self.instruction, total, *(self.elements.value(x, point) for x in term.parts))
        old = Formula(term.dtype)
        if isinstance(term, Apply) and term.function == "mul" and term.dtype.kind == "f":
            formula = apply("fma", *term.parts, old)
        else:
            formula = apply("add", old, term)
        return self.elements.value(formula, replace(point, given={old: total}))

    def _with_halves_joined(self, halves: SSAValue, tile: LoopTile) -> SSAValue:
        """The start of the partial sum, plus the two 16-bit sums in each lane."""
        words = self.elements.isa.word_dot
        assert words is not None, "an instruction set that sums in halves can also join them"
        start = self.build.splat(self.elements.value(self.inner.start, tile.point()), size_of(halves))
        return self._dot_product(words, start, halves, self.build.literal(_PAIR_OF_ONES, np.dtype(np.int32)))

    def _dot_product(self, dot: DotProduct, total: SSAValue, *factors: SSAValue) -> SSAValue:
        operands = [total, *(self.build.splat(factor, size_of(total)) for factor in factors)]
        return self.build.insert(apu.DotOp(operands, total.type, using=WordAttr(dot.name))).results[0]
