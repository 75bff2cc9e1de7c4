"""The loops along which a step can be cut into frames, rows and columns, and what one box of it is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ...algebra.layer import Window
from ...algebra.view import View
from ...dialects.mla.form import RANK, axes_of, is_table
from .dataflow import LayerStep, MoveStep, StageStep


class Cut(NamedTuple):
    """One loop over a step's outputs."""

    size: int
    axes: dict[str, int]
    """The axis that it walks of each operand that has one."""
    loop: str = ""
    """Its name, in a layer."""
    window: Window | None = None
    """Through which it sees I."""
    taps: int = 1

    def touched(self, operand: str, indices: range) -> range:
        """What some of its indices touch of an operand's axis."""
        if self.window is None or operand != "I":
            return indices
        return self.window.touched(indices, range(self.taps), 1)

    def reach(self, operand: str) -> tuple[int, int, int]:
        """The stride, the first index and the reach of what one index touches, padding included."""
        if self.window is None or operand != "I":
            return 1, 0, 1
        return self.window.stride, -self.window.padding, self.window.dilation * (self.taps - 1) + 1

    @property
    def has_blind_outputs(self) -> bool:
        """Whether an output sees only padding, so that a box could have no input at all."""
        return not (self.touched("I", range(1)) and self.touched("I", range(self.size - 1, self.size)))


def element_bytes(step: StageStep, operand: str) -> int:
    return step.itemsize if isinstance(step, MoveStep) else step.form.accesses[operand].itemsize


def has_heads(step: LayerStep) -> bool:
    """Whether it is a product with a matrix of weights for each of a batch, which so changes with the stripe."""
    return "G" in step.form.hardware_loops.values()


def layer_cuts(step: LayerStep) -> list[Cut]:
    """A layer's long loops over pixels, the outermost first. A batch of matrices, as attention's heads, is one."""
    form = step.form
    in_order = [loop for _, loop in sorted(zip(form.output.order, axes_of("O"), strict=True))]
    cuts: list[Cut] = []
    for loop in in_order[: in_order.index("OX") + 1]:
        if form.sizes[loop] > 1:
            axes = {x: axes_of(x).index(loop) for x in step.views if loop in axes_of(x) and not is_table(x)}
            window = form.windows.get(loop)
            cuts.append(Cut(form.sizes[loop], axes, loop, window, form.sizes[window.tap] if window else 1))
    return cuts


def _pixel_blocks(view: View) -> list[int]:
    """The blocks of each axis, other than planes of channels."""
    return [
        0 if view.line and jump == view.line else block for block, jump in zip(view.blocks, view.jumps, strict=True)
    ]


def plain_copy(step: MoveStep) -> MoveStep | None:
    """The same copy along five axes, with no blocks other than planes, if that can be."""
    if not step.is_copy:
        return None
    shape: list[int] = []
    for length, *blocks in zip(step.views["O"].shape, *map(_pixel_blocks, step.views.values()), strict=True):
        for block in sorted(set(blocks) - {0}, reverse=True):
            if length % block:
                return None
            shape.append(length // block)
            length = block
        shape.append(length)
    shape = [length for length in shape if length > 1]
    views = {operand: view.reshape([1] * (RANK - len(shape)) + shape) for operand, view in step.views.items()}
    plain = {operand: view for operand, view in views.items() if view and not any(_pixel_blocks(view))}
    return replace(step, views=plain) if len(shape) <= RANK and len(plain) == len(views) else None


def copy_cuts(step: MoveStep) -> list[Cut]:
    """The axes along which a plain copy's source varies, the outermost there first."""
    source = step.views["I"]
    axes = [
        axis for axis in range(RANK) if source.varies(axis) and not any(x.blocks[axis] for x in step.views.values())
    ]
    axes.sort(key=lambda axis: -source.strides[axis])
    return [Cut(source.shape[axis], {"O": axis, "I": axis}) for axis in axes]


def cut_views(views: Mapping[str, View], box: list[tuple[Cut, range]]) -> dict[str, View]:
    """Each view with the lengths that a box of some cuts touches. They still start where they did."""
    return {
        operand: view.cut({cut.axes[operand]: len(cut.touched(operand, x)) for cut, x in box if operand in cut.axes})
        for operand, view in views.items()
    }


def layer_piece(step: LayerStep, box: list[tuple[Cut, range]], views: dict[str, View]) -> LayerStep:
    """The layer that computes one box of a step's, on operands that hold only what that box touches."""
    own_names = {hardware: own for own, hardware in step.form.hardware_loops.items()}
    core = step.form.core.cut({own_names.get(cut.loop, cut.loop): indices for cut, indices in box})
    return replace(step, form=replace(step.form, core=core), views=views, is_piece=True)
