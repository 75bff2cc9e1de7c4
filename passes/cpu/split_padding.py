"""Take the padding out of convolutions and pools, so that their kernels have no edge cases.

The pad costs little: `assign-layouts` has its producer write straight into the padded buffer. A convolution of a
small image is told of its `zero_rows`, whose products its loops then leave out.

    %y = graph.conv %x, %w before [1, 1] after [1, 1]    ->    %p = graph.pad %x before [0, 1, 1, 0] after [0, 1, 1, 0]
                                                               %y = graph.conv %p, %w before [0, 0] after [0, 0]
"""

from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from ...algebra.space import identity
from ...dialects.common.numbers import IntsAttr
from ...dialects.common.tensors import bounds_of, dtype_of, is_open
from ...dialects.graph import ConvOp, GraphBuilder, PoolOp, TransposeOp, constant_value
from ...dialects.kernel import ZERO_ROWS
from ...mapping.cpu.vectors import FEW_CHANNELS
from ..rewriting import rewrite_compiled_stages, rule

LEAST_SKIPPED_SHARE = 0.04
"""Leaving out fewer of the products than this does not repay a loop whose count varies."""


@rule(ConvOp)
def drop_idle_taps(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    """Drop the outer taps that see nothing but zeros, as they do where an image is smaller than the window."""
    window, weights = op.window, constant_value(op.weights)
    if weights is None or op.fill_value != 0 or max(window.dilations) > 1 or 0 in op.result_sizes:
        return None
    before, after = np.array(window.before), np.array(window.after)
    # A tap that is idle at the greatest size is idle at all.
    image, positions = np.array(bounds_of(op.input)[1:-1]), np.array(bounds_of(op.result)[1:-1])
    # The first taps come nearest to the image at the window's last position, and the last taps at its first.
    leading = (before - (positions - 1) * window.strides).clip(min=0)
    trailing = (window.sizes - image - before).clip(min=0)
    idle = leading + trailing
    if not idle.any() or (idle >= window.sizes).any() or not np.isfinite(weights).all():
        return None
    taps = map(range, leading, window.sizes - trailing)
    kept = build.slice(op.weights, [*taps, *map(range, weights.shape[-2:])])
    padding = {"before": IntsAttr.of(before - leading), "after": IntsAttr.of(after - trailing)}
    return build.add(op.rebuilt([op.input, kept], **padding))


def _padded_input(op: ConvOp, build: GraphBuilder) -> SSAValue:
    """The input with its padding. An image of few planes is padded as it lies, since it can be read that way too."""
    before, after = (0, *op.before.data, 0), (0, *op.after.data, 0)
    view = op.input.owner
    has_few_floats = bounds_of(op.input)[-1] <= FEW_CHANNELS and dtype_of(op.input).kind == "f"
    if not isinstance(view, TransposeOp) or not has_few_floats:
        return build.pad(op.input, before, after, op.fill_value)
    inverse = [view.axes.data.index(axis) for axis in range(len(before))]
    planes = build.pad(view.input, [before[axis] for axis in inverse], [after[axis] for axis in inverse], op.fill_value)
    return build.transpose(planes, view.axes.data)


def _share_of_zero_rows(op: ConvOp) -> float:
    """The share of a convolution's products that the padding above and below its image makes zero."""
    window, weights = op.window, constant_value(op.weights)
    if weights is None or op.fill_value != 0 or is_open(op.input) or len(window.sizes) < 2 or 0 in op.result_sizes:
        return 0
    starts = np.arange(bounds_of(op.result)[1]) * window.strides[0] - window.before[0]
    rows = np.add.outer(starts, np.arange(window.sizes[0]) * window.dilations[0])
    is_zero = (rows < 0) | (rows >= bounds_of(op.input)[1])
    if is_zero.all(1).any() or not np.isfinite(weights).all():
        return 0  # A loop over no rows at all is not worth providing for.
    return float(is_zero.mean())


@rule(ConvOp)
def split_conv(op: ConvOp, build: GraphBuilder) -> SSAValue | None:
    if not any(op.before.data + op.after.data):
        return None
    zeros = IntsAttr((0,) * len(op.before.data))
    unpadded = op.rebuilt([_padded_input(op, build), op.weights], before=zeros, after=zeros)
    if _share_of_zero_rows(op) >= LEAST_SKIPPED_SHARE:
        unpadded.attributes[ZERO_ROWS] = IntsAttr((op.before.data[0], op.after.data[0]))
    return build.add(unpadded)


@rule(PoolOp)
def split_pool(op: PoolOp, build: GraphBuilder) -> SSAValue | None:
    before, after = op.before.data, op.after.data
    if not any(before + after):
        return None
    padded = build.pad(op.input, before, after, identity(op.by.data, dtype_of(op.input)))
    zeros = IntsAttr((0,) * len(before))
    return build.add(op.rebuilt([padded], before=zeros, after=zeros))


@dataclass(frozen=True)
class SplitPaddingPass(ModulePass):
    name = "split-padding"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite_compiled_stages(op, drop_idle_taps, split_conv, split_pool)
