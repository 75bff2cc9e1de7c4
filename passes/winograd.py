"""Compute 3x3 convolutions with fewer multiplications, where the cost model expects a gain. The weights grow.

                                  %v = graph.winograd_input (graph.pad %x) tile 4
%y = graph.conv %x, %w     ->     %m = graph.matmul %v, %w_transformed
                                  %y = graph.winograd_output %m tile 4
"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ..dialects.graph import ConvOp, GraphBuilder, constant_value
from ..dialects.graph.winograd import WinogradInputOp, WinogradOutputOp
from ..dialects.module import target_of
from ..errors import ModelError
from ..mapping.winograd import best_tile, transform_weights
from .rewriting import rewrite_compiled_stages, rule


@dataclass(frozen=True)
class WinogradPass(ModulePass):
    name = "winograd"

    optimize: str = "speed"
    """With "size", the pass does nothing."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.optimize not in ("speed", "size"):
            raise ModelError(f"cannot optimize for {self.optimize!r}: choose speed or size")
        cpu = target_of(op).cpu

        @rule(ConvOp)
        def use_winograd(conv: ConvOp, build: GraphBuilder) -> SSAValue | None:
            window, weights = conv.window, constant_value(conv.inputs[1])
            is_plain = (window.sizes, window.strides, window.dilations, conv.groups.data) == ((3, 3), (1, 1), (1, 1), 1)
            if not is_plain or weights is None or weights.dtype != np.float32:
                return None
            n, height, width, filters = conv.shape
            if (tile := best_tile(n, height, width, weights.shape[2], filters, cpu)) is None:
                return None
            after = [side + -size % tile for side, size in zip(window.after, (height, width), strict=True)]
            padded = build.pad(conv.inputs[0], (0, *window.before, 0), (0, *after, 0), conv.fill_value)
            planes = build.constant(transform_weights(weights, tile)[:, :, None, None])
            products = build.matmul(build.add(WinogradInputOp(padded, tile)), planes)
            return build.add(WinogradOutputOp(products, tile, conv.shape))

        if self.optimize == "speed":
            rewrite_compiled_stages(op, use_winograd)
