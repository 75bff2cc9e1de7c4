"""Tensors whose rows lie in planes of a few channels: [y][plane][x][channel], in place of [y][x][channel].

An array of columns fetches consecutive bytes in one beat. In a plane, one beat holds a row of a depthwise window for
several outputs, or the pixels of a layer that has too few filters to fill the columns. The array can only step from
plane to plane, so each layer that touches such a tensor unrolls its channels by exactly one, or its filters by several.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from ...algebra.rounding import ceil_div
from ...algebra.view import Digits, View
from ...dialects.mla.form import RANK, axes_of
from ...targets.dataflow import array_of
from .cuts import element_bytes, has_heads
from .dataflow import LayerStep, StageStep
from .hardware import Hardware

_CHANNEL_AXES = (3, 4)


class Planes(NamedTuple):
    """The layout of a tensor that would otherwise be dense."""

    rows: int
    """Of all its images."""
    width: int
    channels: int
    itemsize: int
    plane: int
    """The channels of one."""

    @staticmethod
    def of(shape: tuple[int, ...], itemsize: int, plane: int) -> "Planes":
        """For a layer's operand, along its five axes."""
        batch, height, width, *channels = shape
        return Planes(batch * height, width, prod(channels), itemsize, plane)

    @property
    def line_bytes(self) -> int:
        """Of one row of one plane."""
        return self.width * self.plane * self.itemsize

    @property
    def row_bytes(self) -> int:
        return ceil_div(self.channels, self.plane) * self.line_bytes

    def view(self, dense: View) -> View | None:
        """The same elements in this layout, if each axis walks only rows, only columns or only channels."""
        cell, plane_cell = self.channels * self.itemsize, self.plane * self.itemsize
        row, within_row = divmod(dense.offset, self.width * cell)
        column, channel = divmod(within_row // self.itemsize, self.channels)
        last_column, axes = column, list[Digits]()
        for length, digits in zip(dense.shape, dense.axes, strict=True):
            if digits == ((length, self.itemsize),):
                if channel + length > self.channels or (channel % self.plane and length > 1):
                    return None
                if length > self.plane:
                    digits = (ceil_div(length, self.plane), self.line_bytes), (self.plane, self.itemsize)
                axes.append(digits)
                continue
            moved: list[tuple[int, int]] = []
            for size, stride in digits:
                rows, rest = divmod(stride, self.width * cell)
                if stride < 0 or stride % cell or (rows and rest):
                    return None
                last_column += (size - 1) * rest // cell
                moved.append((size, rows * self.row_bytes + rest // cell * plane_cell))
            axes.append(tuple(moved))
        if last_column >= self.width:
            return None
        plane, within_plane = divmod(channel, self.plane)
        offset = row * self.row_bytes + plane * self.line_bytes + column * plane_cell + within_plane * self.itemsize
        return replace(dense, axes=tuple(axes), offset=offset, line=self.line_bytes)


def packing_loop(step: LayerStep, hardware: Hardware) -> str | None:
    """The loop along which a layer's weights are cut into blocks as they are fetched whole, if they can be.

    One step's weights are then consecutive, where otherwise each of the array's rows would take a beat.
    """
    long = [loop for loop in ("G", "K") if step.form.sizes[loop] > 1]
    is_direct = len(hardware.spanning("W")) == 2 and array_of(hardware.accelerator) is not None
    if "W" not in step.views or not is_direct or len(long) != 1 or has_heads(step):
        return None
    return long[0] if step.views["W"].varies(axes_of("W").index(long[0])) else None


def packed(dense: View, axis: int, block: int) -> View:
    """Dense weights in blocks along their innermost long axis, with the blocks outermost."""
    length, itemsize = dense.shape[axis], dense.strides[axis]
    if block >= length:
        return dense
    one = View.dense(dense.cut({axis: block}).shape, itemsize)
    digits = ((ceil_div(length, block), prod(one.shape) * itemsize), (block, itemsize))
    return replace(dense, axes=(*one.axes[:axis], digits, *one.axes[axis + 1 :]))


def planes_for(reader: LayerStep, image: View, plane: int, size: int) -> Planes | None:
    """The layout in which a layer would find its image, if that is all of a dense buffer of this size."""
    itemsize = element_bytes(reader, "I")
    is_whole = not image.line and image.is_dense(itemsize) and prod(image.shape) * itemsize == size
    return Planes.of(image.shape, itemsize, plane) if is_whole and plane < prod(image.shape[3:]) else None


def views_in(planes: Planes, step: StageStep, views: Mapping[str, View], buffer: object) -> dict[str, View] | None:
    """A step's views with one buffer in planes. Returns None if the step could not address them."""
    moved = dict(views)
    for operand, dense in views.items():
        if dense.buffer is not buffer:
            continue
        if element_bytes(step, operand) != planes.itemsize or (view := planes.view(dense)) is None:
            return None
        moved[operand] = view
        if isinstance(step, LayerStep) and any(view.blocks):
            has_one_channel_axis = sum(view.shape[axis] > 1 for axis in _CHANNEL_AXES) == 1
            if (
                (step.form.layer.vector and step.form.layer.vector.reduces)
                or operand == "W"
                or any(view.blocks[:3])
                or not has_one_channel_axis
            ):
                return None
    return moved


def required_unrolls(views: Mapping[str, View]) -> list[tuple[str, int]]:
    """For each of a layer's operands that is in blocks, a loop and what the array must unroll it by."""
    return [
        (axes_of(operand)[axis], view.blocks[axis])
        for operand, view in views.items()
        for axis in range(RANK)
        if view.blocks[axis] and view.shape[axis] > view.blocks[axis]
    ]


def spans_planes(step: LayerStep, plane: int) -> bool:
    """Whether a step of a layer may write several planes of this size at once."""
    sizes = step.form.sizes
    return sizes["G"] == 1 and sizes["K"] % plane == 0
