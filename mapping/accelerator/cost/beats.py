"""The beats that a box of a tensor takes of a port. A beat is consecutive bytes, up to the port's width."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ....algebra.layer import Layer, Operand
from ....targets.accelerator import Direction, LoopKind, Memory, Port
from .lattice import Array

Count = Array | float
"""One number, or one for each of many tiles."""

Digit = tuple[Count, Count]
"""A number of elements, and the distance from one to the next."""

_ORDER: tuple[LoopKind, ...] = ("pixels", "taps", "groups", "filters", "channels")
_WEIGHT_ORDER: tuple[LoopKind, ...] = ("taps", "channels", "pixels", "groups", "filters")
_PLACES = {"OZ": 1, "FZ": 1, "OY": 2, "FY": 2, "OX": 3, "FX": 3, "D": 4}
"""Among the loops of one kind, from the outside in. A batch comes before these."""


class Runs(NamedTuple):
    """Some elements, as `number` runs of `length` consecutive ones."""

    length: Count
    number: Count

    def beats(self, bits: Count, port: Port) -> Array:
        """What the array takes of a port, for elements of this width."""
        return self.number * np.ceil(self.length * bits / port.bandwidth_max)

    def dma_beats(self, bits: Count, memory: Memory, direction: Direction, port: Port) -> Array:
        """What DMA takes, which cuts each run into bursts."""
        if memory.burst_size is None:
            return self.beats(bits, port)
        whole, rest = np.divmod(self.length * bits, memory.burst_size)
        beats = whole * np.ceil(memory.burst_size / port.bandwidth_max) + np.ceil(rest / port.bandwidth_max)
        return self.number * (beats + (whole + np.sign(rest)) * memory.burst_cycles(direction))


def runs_of(digits: Iterable[Digit]) -> Runs:
    """From the innermost digit on, each joins the run until one leaves a gap."""
    length, count, has_gap = np.float64(1), np.float64(1), np.False_
    for elements, stride in digits:
        has_gap = has_gap | ((elements > 1) & (stride != length))
        length, count = np.where(has_gap, length, length * elements), np.where(has_gap, count * elements, count)
    return Runs(length, count)


def axis_loops(operand: Operand) -> list[str]:
    """A loop for each axis of `Layer.shape`. A window goes by its output."""
    return [*operand.loops, *(window.output for window in operand.windows)]


def inside_out(layer: Layer, operand: Operand, loops: Iterable[str]) -> list[str]:
    """Some loops in the order of a buffer's axes, the innermost first: channels last, and weights as in HWIO."""
    kinds = _WEIGHT_ORDER if operand.name == "W" else _ORDER
    return sorted(loops, key=lambda loop: (kinds.index(layer.kind(loop)), _PLACES.get(loop, 0)))[::-1]


class Placement(NamedTuple):
    """Where the elements of a tile lie. Each dict has the operand's axes, the innermost first."""

    strides: dict[str, Count]
    """In elements, from one of the tile's to the next."""
    steps: Mapping[str, Count]
    """For a window, how far apart in the tensor the tile's elements are."""
    blocks: Mapping[str, tuple[int, int]]
    """For an axis that is cut into blocks, the elements of one and the distance to the next."""

    @staticmethod
    def dense(layer: Layer, operand: Operand, lengths: Mapping[str, Count], steps: Mapping[str, Count]) -> "Placement":
        """A buffer of these lengths."""
        strides, size = dict[str, Count](), 1.0
        for loop in inside_out(layer, operand, lengths):
            strides[loop], size = size, size * lengths[loop]
        return Placement(strides, steps, {})

    @staticmethod
    def home(layer: Layer, operand: Operand, lanes: Mapping[str, Count] | None = None) -> "Placement":
        """The whole operand or, if it is packed for the array's `lanes`, one of its blocks."""
        loops = axis_loops(operand)
        if not operand.layout:
            lengths: dict[str, Count] = dict(zip(loops, layer.shape(operand), strict=True))
            if operand.is_packed and lanes is not None:
                lengths |= {loop: lanes[loop] for loop in loops if loop in layer.output.relevant}
            return Placement.dense(layer, operand, lengths, {})
        axes = dict(zip(loops, operand.layout, strict=True))
        strides: dict[str, Count] = {loop: axes[loop][-1][1] for loop in inside_out(layer, operand, loops)}
        blocks = {loop: (digits[1][0], digits[0][1]) for loop, digits in axes.items() if len(digits) > 1}
        return Placement(strides, {}, blocks)

    def runs(self, counts: Mapping[str, Count], steps: Mapping[str, Count] | None = None) -> Runs:
        """Of a box inside the tile, which takes every `step`th element of the tensor along a window."""
        digits: list[Digit] = []
        for loop, stride in self.strides.items():
            step = np.ceil((steps or {}).get(loop, 1) / self.steps.get(loop, 1))
            if loop in self.blocks:
                block, jump = self.blocks[loop]
                within = np.minimum(counts[loop], np.ceil(block / step))
                digits += [(within, stride * step), (np.ceil(counts[loop] / within), jump)]
            else:
                digits.append((counts[loop], stride * step))
        return runs_of(digits)


def step_beats(operand: Operand, placement: Placement, lanes: Mapping[str, Count], bits: int, port: Port) -> Array:
    """What one step of the array takes of a port, for elements of this width."""
    if operand.name == "W" and operand.layout and np.all(placement.strides.get("C") == 1):
        # They are transposed, as the keys of attention are.
        placement = placement._replace(strides={"C": 1} | placement.strides)
    if operand.name != "I" and not operand.windows:
        return placement.runs(lanes).beats(bits, port)
    windows, digits = {window.output: window for window in operand.windows}, list[Digit]()
    for loop, stride in placement.strides.items():
        if window := windows.get(loop):
            apart = stride / placement.steps.get(loop, 1)
            digits += [(lanes[window.tap], apart * window.dilation), (lanes[loop], apart * window.stride)]
        elif loop in placement.blocks:
            block, jump = placement.blocks[loop]
            within = np.minimum(lanes[loop], block)
            digits += [(within, stride), (np.ceil(lanes[loop] / within), jump)]
        else:
            digits.append((lanes[loop], stride))
    return shared_runs(digits, port.bandwidth_max / bits).beats(bits, port)


def shared_runs(digits: Iterable[Digit], beat: float) -> Runs:
    """The runs of an image, of which a beat holds so many elements.

    Each multiplier picks its own out of a beat. So windows that overlap share a run, and a run passes over a gap if
    that saves a beat.
    """
    length, count = np.float64(1), np.float64(1)
    for elements, stride in digits:
        if not isinstance(elements, np.ndarray) and elements == 1:
            continue
        joined = length + (elements - 1) * stride
        saves = np.ceil(joined / beat) < elements * np.ceil(length / beat)
        joins = (count == 1) & (stride > 0) & ((stride <= length) | saves)
        length, count = np.where(joins, joined, length), np.where(joins, count, count * elements)
    return Runs(length, count)
