"""What an MLA runs as one layer: a sliding window that sums or picks, and then post-processing.

The hardware has eight loops, and sees each operand along five axes:

    O[B, OY, OX, G, K] = post(combine over FY, FX, C of I[B, y(OY, FY), x(OX, FX), G, C] * W[FY, FX, C, G, K])

A matrix product has its rows along OX. A pool has no W, and an elementwise layer is a pool with a window of one.
A layer of the vector unit has that pool's shape, with a program in place of `post`, and its rows along G.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from xdsl.ir import Operation, SSAValue

from ...algebra.layer import Layer, Operand, Window
from ...algebra.vector import Routine, VectorWork, schedule
from ...algebra.view import View
from .. import graph
from ..common.tensors import Shape, dtype_of, shape_of

RANK = 5
LOOPS: tuple[str, ...] = ("B", "OY", "OX", "G", "K", "FY", "FX", "C")
REDUCED = ("FY", "FX", "C")
TAPS = {"OY": "FY", "OX": "FX"}
"""The two windows: the loop over each one's positions, and that over its taps."""
MOST_TERMS = 8
"""The most terms that one requantize may add up."""
TABLE_SHAPE = (1, 1, 1, 1, 256)

_AXES = {"I": ("B", "OY", "OX", "G", "C"), "W": ("FY", "FX", "C", "G", "K"), "O": ("B", "OY", "OX", "G", "K")}
_TERM_OPERANDS = 3
"""A term of a requantize is a value, a bias and a multiplier."""

PostOp = graph.RequantizeOp | graph.LookupOp


def axes_of(operand: str) -> tuple[str, ...]:
    """The loop along each axis of an operand. I's second and third are windows, and extra operands have O's."""
    return _AXES.get(operand, _AXES["O"])


def is_table(operand: str) -> bool:
    """Tables are named T0, T1 and so on, and the other extra operands E0, E1 and so on."""
    return operand.startswith("T")


def is_immediate(op: Operation, position: int) -> bool:
    """Whether an operand is a bias, multiplier or offset that is all one number, and so needs no memory."""
    if not isinstance(op, graph.RequantizeOp):
        return False
    term, place = divmod(position, _TERM_OPERANDS)
    is_value_of_term = place == 0 and term < len(op.terms)
    return not is_value_of_term and graph.splat_value(op.operands[position]) is not None


@dataclass(frozen=True)
class TensorAccess:
    """A tensor along the five axes: broadcast to `seen`, reshaped to `split`, and transposed by `order`."""

    value: SSAValue
    seen: Shape
    split: Shape
    order: Shape = tuple(range(RANK))

    def of_view(self, view: View) -> View | None:
        """The five axes of the tensor that lies in a view, or None if no view can address them."""
        split = view.broadcast(self.seen).reshape(self.split)
        return split and split.transpose(self.order)

    @cached_property
    def itemsize(self) -> int:
        return dtype_of(self.value).itemsize

    @cached_property
    def varies(self) -> tuple[bool, ...]:
        """For each of the five axes, whether the tensor changes along it and is not just repeated."""
        view = self.of_view(View.dense(shape_of(self.value), 1))
        if view is None:
            return (True,) * RANK
        return tuple(any(stride for _, stride in axis) for axis in view.axes)


@dataclass(frozen=True)
class LayerForm:
    """A layer of the mapper, fitted to the hardware's loops and axes, with the post-processing that follows it."""

    core: Layer
    """What the op's iteration space gives: no post-processing, and operands of 8 bits."""
    hardware_loops: dict[str, str]
    """The hardware's loop for each of the core's that goes by another name."""
    combine: str
    """How the window's values are combined: add, max or min."""
    image: TensorAccess
    weights: TensorAccess | None
    output: TensorAccess
    fill: int = 0
    """What the image counts as in its padding."""
    post: tuple[tuple[PostOp, SSAValue], ...] = ()
    """The post-processing: each op, with the operand that is the layer's running value."""
    program: graph.VectorOp | None = None
    """What the vector unit runs, if the layer is not the array's."""

    def followed_by(self, op: PostOp) -> "LayerForm":
        """The layer with one more op of post-processing."""
        return replace(self, output=replace(self.output, value=op.result), post=(*self.post, (op, self.output.value)))

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each of the eight loops."""
        return hardware_sizes(self.core, self.hardware_loops)

    @cached_property
    def windows(self) -> dict[str, Window]:
        """The image's windows along OY and OX."""
        return hardware_windows(self.core, self.sizes)

    @cached_property
    def extras(self) -> dict[str, TensorAccess]:
        """The tensors that post-processing reads, by name. A parameter that is all one number is not among them."""
        found: dict[tuple[str, SSAValue], TensorAccess] = {}
        for value in self.program.inputs if self.program else ():
            if value is not self.image.value:
                found["E", value] = replace(self.image, value=value)
        for op, running in self.post:
            if isinstance(op, graph.LookupOp):
                table = op.inputs[1]
                found["T", table] = TensorAccess(table, shape_of(table), TABLE_SHAPE)
                continue
            for position, value in enumerate(op.inputs):
                if value is not running and not is_immediate(op, position):
                    found["E", value] = replace(self.output, value=value)
        return {f"{letter}{number}": access for number, ((letter, _), access) in enumerate(found.items())}

    @cached_property
    def accesses(self) -> dict[str, TensorAccess]:
        """Every operand, by the name that mappings give it."""
        weights = {"W": self.weights} if self.weights else {}
        return {"O": self.output, **weights, "I": self.image, **self.extras}

    @cached_property
    def loaded(self) -> list[str]:
        """The operand that each of the program's inputs is."""
        names = {access.value: name for name, access in self.accesses.items()}
        return [names[value] for value in self.program.inputs] if self.program else []

    @cached_property
    def routine(self) -> Routine | None:
        """The program as the lanes run it. None if there is none, or it is too long for them."""
        return None if self.program is None else schedule(self.program.program.data, self.program.inputs_vary)

    @cached_property
    def layer(self) -> Layer:
        """The core with its operands' real widths and its extra operands, all in the top memory."""
        operands = {x.name: replace(x, bits=self._bits(x.name)) for x in self.core.operands}
        requantizes = (op for op, _ in self.post if isinstance(op, graph.RequantizeOp))
        operations = sum(sum(divmod(len(op.inputs), _TERM_OPERANDS)) for op in requantizes)  # terms, and an offset
        extras = tuple(map(self._extra, self.extras))
        vector = VectorWork.of(self.routine, self.loaded) if self.routine else None
        return replace(self.core.with_operands(operands), extras=extras, post_operations=operations, vector=vector)

    @cached_property
    def hardware_layer(self) -> Layer:
        """`layer` over the eight loops, which is how the IR writes its mapping."""
        return replace(self.layer.renamed(self.hardware_loops), loops=tuple(self.sizes.items()))

    def _bits(self, operand: str) -> int:
        return 8 * dtype_of(self.accesses[operand].value).itemsize

    def _extra(self, name: str) -> Operand:
        if is_table(name):  # It moves whole, like one wide element.
            return Operand(name, "O", (), bits=prod(TABLE_SHAPE) * self._bits(name))
        varies = dict(zip(axes_of(name), self.extras[name].varies, strict=True))
        all_loops = self.core.output.loops
        if self.program and "G" not in all_loops:  # It reads whole rows, and leaves one value of each.
            all_loops += ("G",)
        loops = tuple(loop for loop in all_loops if varies[self.hardware_loops.get(loop, loop)])
        return Operand(name, "O", loops, bits=self._bits(name))


def hardware_sizes(core: Layer, hardware_loops: dict[str, str]) -> dict[str, int]:
    """The sizes of the eight loops. Those that a layer lacks have size 1."""
    return dict.fromkeys(LOOPS, 1) | {hardware_loops.get(loop, loop): size for loop, size in core.loops}


def hardware_windows(core: Layer, sizes: dict[str, int]) -> dict[str, Window]:
    """The windows along OY and OX. Where a layer has none, the loop reads the image's axis directly."""
    plain = {output: Window(output, tap, sizes[output]) for output, tap in TAPS.items()}
    return plain | {window.output: window for operand in core.inputs for window in operand.windows}
