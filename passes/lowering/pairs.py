"""Float products that take two steps of the reduction in each multiply-add, so that few filters fill a wide vector.

    inputs    x0   x1   x0   x1   x0   x1   ...      one load
    weights   w00  w10  w01  w11  w02  w12  ...      24 filters are three vectors of 16 for two steps, and not four

Each result has two neighbouring sums, which are added at the end. A mapping asks for this with a `dot` loop.
"""

from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.index import Index
from ...algebra.regions import Span
from ...algebra.space import PAIR, float_factors
from ...dialects import apu
from ...dialects.common.tensors import dtype_of
from .accumulate import Accumulation
from .builder import Lanes, value_type
from .elements import Point
from .walk import LoopTile


class PairedAccumulation(Accumulation):
    """Lowers a sum of float32 products whose mapping has a `dot` loop."""

    sums_per_result = PAIR

    def _accumulated(self, sum: SSAValue, tile: LoopTile) -> SSAValue:
        factors, axis = float_factors(self.reduction), self.loops[-2].name
        assert factors is not None
        (inputs, weights), span, width = factors, tile.spans[axis], PAIR * self.width
        point = Point({**tile.point().indices, axis: span.anywhere("dot")}, tile.lanes)
        shared = self._group_start(inputs, point, lane_stride=0)
        packed = self._group_start(weights, point, lane_stride=PAIR)
        source = self.elements.sources[weights.operand]
        is_pair = span.extent == PAIR and span.length is None
        if not is_pair or shared is None or packed is None or packed.high + width > source.layout.span:
            return self._accumulated_singly(sum, tile, axis)
        buffer = self.elements.sources[inputs.operand].buffer
        pair = self.build.insert(self.build.indexed(apu.LoadPairOp, [buffer], shared, sum.type)).results[0]
        return self.build.apply("fma", pair, self.build.load(source.buffer, packed, Lanes(width, width)), sum)

    def _accumulated_singly(self, sum: SSAValue, tile: LoopTile, axis: str) -> SSAValue:
        """One step after another, into the first of each two sums: for factors that do not lie in pairs."""
        build, span = self.build, tile.spans[axis]
        both, firsts = Lanes(PAIR * self.width, PAIR * self.width), Lanes(self.width, self.width)
        lanes = build.buffer([both.width], dtype_of(sum), name="lanes")
        build.store(lanes, Index(), sum, both)
        with build.loop(span.count, "step") as step:
            at = replace(tile, spans=tile.spans | {axis: Span(span.start + step, 1)})
            build.store(lanes, Index(), self._plain_step(build.load(lanes, Index(), firsts, PAIR), at), firsts, PAIR)
        return build.load(lanes, Index(), both)

    def _total(self, sums: SSAValue) -> SSAValue:
        return self.build.insert(apu.AddPairsOp([sums], value_type(np.dtype(np.float32), self.width))).results[0]
