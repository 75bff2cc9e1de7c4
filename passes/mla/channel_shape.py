"""A stack that is cut along its channels, and not its rows.

Its first layer gives some filters at a time, and the layers after it each work on one channel alone, as a depthwise
convolution or an activation does. Each weight is then needed by one stripe only, so the weights stream, however large.
"""

from functools import cached_property

from ...algebra.view import View
from ...dialects.mla.form import axes_of, is_table
from .cuts import Cut
from .dataflow import LayerStep, StageStep, buffer_of
from .stack_shape import Member, RollingTensor, StackShape, UnfusableError, Use

_PIXEL_AXES = 3


def channel_cut(step: StageStep) -> Cut | None:
    """The loop over a layer's output channels, if it has only one, and no reduction crosses it."""
    if not isinstance(step, LayerStep):
        return None
    sizes, vector = step.form.sizes, step.form.layer.vector
    loop, other = ("K", "G") if sizes["K"] > 1 else ("G", "C")
    if sizes[loop] == 1 or sizes[other] > 1 or (vector and vector.reduces):
        return None
    axes = {name: axes_of(name).index(loop) for name in step.views if loop in axes_of(name) and not is_table(name)}
    return Cut(sizes[loop], axes, loop)


class ChannelShape(StackShape):
    """Its "rows" are channels. Views have them outermost, and `Stack` puts those of one stripe last again."""

    by_channels = True

    @cached_property
    def columns(self) -> None:
        return None

    def _count_frames(self) -> int:
        return 1

    def _member(self, step: StageStep) -> Member:
        if (cut := channel_cut(step)) is None:
            raise UnfusableError("a step cannot be cut along its channels")
        return Member("layer", step, None, cut, None)

    def _share(self, uses: list[Use]) -> None:
        writer = next(use for use in uses if use.operand == "O")
        outside, tensor = writer.view, RollingTensor(self._memory_for(uses), buffers=1)
        is_alike = all(use.operand != "W" and _elements(use) == _elements(writer) for use in uses)
        if not is_alike or len(self._uses.writers[buffer_of(outside)]) > 1:
            raise UnfusableError("a step does not take the channels of a tensor as an earlier one gives them")
        for use in uses:
            use.member.views[use.operand] = self._rows_outermost(use, use.view, tensor)
        self.tensors[tensor] = uses
        self._add_store(writer, outside, writer.view, tensor)

    def _is_whole(self, use: Use) -> bool:
        """A bias or a scale is too small to be worth a transfer in each stripe."""
        is_small = use.operand not in ("I", "W", "O") and not any(map(use.view.varies, range(_PIXEL_AXES)))
        return super()._is_whole(use) or (is_small and not any(use.view.blocks))


def _elements(use: Use) -> object:
    """Where an operand's pixels and channels lie. It is the same for two that are cut alike."""
    view: View = use.view
    if not use.member.moves_along(use.member.rows, use.operand):
        return None
    axes = (*range(_PIXEL_AXES), use.member.rows.axes[use.operand])
    return view.offset, [(view.shape[axis], view.axes[axis]) for axis in axes]
