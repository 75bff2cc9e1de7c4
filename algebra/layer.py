"""A layer as the mapper sees it: named loops, and the operands that they index."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import gcd, prod

from ..errors import MappingError
from ..targets.accelerator import LoopKind, Role
from .loops import Grouping, Indexing
from .space import Space
from .vector import VectorWork
from .view import Digits


@dataclass(frozen=True)
class Window:
    """An axis of an input that is indexed by `stride * output + dilation * tap - padding`."""

    output: str
    tap: str
    size: int
    """Without padding."""
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    """Before the first element."""

    def step(self, outputs: int, taps: int) -> int:
        """The distance between the elements of a tile that covers this many outputs and taps."""
        between_outputs = self.stride if outputs > 1 else 0
        between_taps = self.dilation if taps > 1 else 0
        return gcd(between_outputs, between_taps) or 1

    def extent(self, outputs: int, taps: int) -> int:
        """The length of that tile's buffer, which stores no padding."""
        reach = min(self.size - 1, self.stride * (outputs - 1) + self.dilation * (taps - 1))
        return reach // self.step(outputs, taps) + 1

    def touched(self, outputs: range, taps: range, step: int) -> range:
        """The elements that one tile moves: every `step`th from its first to its last, less those in the padding."""
        first = self.stride * outputs[0] + self.dilation * taps[0] - self.padding
        last = self.stride * outputs[-1] + self.dilation * taps[-1] - self.padding
        return range(first if first >= 0 else first % step, min(last + 1, self.size), step)

    def cut(self, outputs: range, taps: int) -> "Window":
        """The window of some outputs over only the elements that they touch, both counted from 0."""
        touched = self.touched(outputs, range(taps), 1)
        return replace(self, size=len(touched), padding=touched.start + self.padding - self.stride * outputs.start)


@dataclass(frozen=True)
class Operand:
    """A tensor that a layer reads or writes, and the loops that move through it."""

    name: str
    role: Role
    loops: tuple[str, ...]
    """The loops that index it directly."""
    windows: tuple[Window, ...] = ()
    bits: int = 8
    home: str | None = None
    """The memory that holds all of it before the layer runs (or after, for the output). None is the top one."""
    layout: tuple[Digits, ...] = ()
    """How it lies there, in elements, along the axes of `Layer.shape`. Empty if it is dense, with its channels last."""
    is_packed: bool = False
    """Whether it lies there in blocks of as many filters, or groups, as the array unrolls. Only weights can."""

    @cached_property
    def relevant(self) -> frozenset[str]:
        """The loops that move through it. It is reused over all the others."""
        return frozenset(self.loops).union(*((window.output, window.tap) for window in self.windows))


@dataclass(frozen=True)
class Layer:
    """`output += product of inputs`, over every point of the loops. Layers that differ only in name are equal."""

    loops: tuple[tuple[str, int], ...]
    """Each loop with its size. The order breaks ties."""
    output: Operand
    inputs: tuple[Operand, ...]
    """One or two."""
    extras: tuple[Operand, ...] = ()
    """What turns a finished sum into an output: a bias, scales, a residual. They travel with the output's tiles."""
    reserved: tuple[tuple[str, int], ...] = ()
    """The bits of each named memory that other tensors occupy while this layer runs."""
    sum_bits: int | None = None
    """The width of an unfinished sum. None leaves it to the cost model."""
    name: str = field(default="layer", compare=False)
    operator: str = field(default="", compare=False)
    """The ONNX operator, by which a mapping file may name it."""
    aliases: tuple[str, ...] = field(default=(), compare=False)
    """Further names that a mapping file may use for it, the most particular first."""
    post_operations: int = 1
    """The multiplications and offsets that turn a finished sum into an output."""
    vector: VectorWork | None = None
    """What the vector unit does with each row along G, if the layer runs there and not on the array."""

    def __post_init__(self) -> None:
        for loop, size in self.loops:
            if size < 1:
                raise MappingError(f"loop {loop} of {self.name} has size {size}; an empty layer has no mapping")
        for operand in (*self.operands, *self.extras):
            if unknown := sorted(operand.relevant - self.sizes.keys()):
                raise MappingError(f"{operand.name} is indexed by {unknown[0]}, which is no loop of {self.name}")
        if len(self.inputs) not in (1, 2) or len({operand.role for operand in self.operands}) != len(self.operands):
            raise MappingError(f"{self.name} needs an output and one or two inputs, each in a role of its own")

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.loops)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.output, *self.inputs)

    @property
    def macs(self) -> int:
        return prod(self.sizes.values())

    def irrelevant(self, operand: Operand) -> list[str]:
        """The loops over which an operand is reused. For the output, the reduction."""
        return [loop for loop in self.sizes if loop not in operand.relevant]

    def kind(self, loop: str) -> LoopKind:
        """What a loop walks, by the operands that it indexes."""
        if loop not in self.output.relevant:
            is_tap = any(window.tap == loop for operand in self.inputs for window in operand.windows)
            return "taps" if is_tap else "channels"
        indexed = {operand.name for operand in self.inputs if loop in operand.relevant}
        if loop == "G" or len(indexed) > 1:
            return "groups"
        return "filters" if indexed == {"W"} else "pixels"

    def shape(self, operand: Operand) -> tuple[int, ...]:
        """The whole operand's lengths: along its loops, then along its windows."""
        return (*(self.sizes[loop] for loop in operand.loops), *(window.size for window in operand.windows))

    def renamed(self, names: Mapping[str, str]) -> "Layer":
        """The same layer, with new names for some of its loops."""

        def new(loop: str) -> str:
            return names.get(loop, loop)

        def rename(operand: Operand) -> Operand:
            windows = (replace(window, output=new(window.output), tap=new(window.tap)) for window in operand.windows)
            return replace(operand, loops=tuple(map(new, operand.loops)), windows=tuple(windows))

        return replace(
            self,
            loops=tuple((new(loop), size) for loop, size in self.loops),
            output=rename(self.output),
            inputs=tuple(map(rename, self.inputs)),
            extras=tuple(map(rename, self.extras)),
        )

    def cut(self, box: Mapping[str, range]) -> "Layer":
        """The layer that computes a box of this one's outputs, from only the part of each input that it touches."""

        def cut_window(window: Window) -> Window:
            return window.cut(box[window.output], self.sizes[window.tap]) if window.output in box else window

        loops = tuple((loop, len(box[loop]) if loop in box else size) for loop, size in self.loops)
        inputs = tuple(replace(x, windows=tuple(map(cut_window, x.windows))) for x in self.inputs)
        return replace(self, loops=loops, inputs=inputs)

    def with_operands(self, operands: Mapping[str, Operand]) -> "Layer":
        """The same layer, with these operands in place of those of the same names."""
        return replace(
            self,
            output=operands.get(self.output.name, self.output),
            inputs=tuple(operands.get(operand.name, operand) for operand in self.inputs),
            extras=tuple(operands.get(operand.name, operand) for operand in self.extras),
        )

    @classmethod
    def of(cls, space: Space, shapes: Mapping[str, Sequence[int]], grouping: Grouping | None = None) -> "Layer":
        """The layer of an iteration space that reads "I" and perhaps "W", which have these shapes.

        `grouping` says which of the space's dimensions each loop walks. By default each has a loop of its own, named as
        ZigZag names those of a convolution or a matrix product.
        """
        indexing = Indexing.of(space)
        if indexing.reads.keys() != shapes.keys():
            raise MappingError("a layer that reads nothing but padding has no mapping")
        grouping = grouping or indexing.zigzag_loops()
        sizes = tuple((loop, prod(indexing.sizes[name] for name in walked)) for loop, walked in grouping.items())
        outputs = [loop for loop in ("OX", "OY", "OZ") if loop in grouping]
        windows = tuple(_window(indexing, shapes["I"], grouping, loop) for loop in outputs)
        sliding = {loop for window in windows for loop in (window.output, window.tap)}

        output = Operand("O", "O", indexing.output_loops(grouping))
        image = Operand("I", "I1", tuple(x for x in indexing.loops_of("I", grouping) if x not in sliding), windows)
        if "W" not in shapes:
            return cls(sizes, output, (image,), operator="Pooling")
        weights = Operand("W", "I2", indexing.loops_of("W", grouping))
        # The order of the inputs breaks ties, and is ZigZag's.
        if windows:
            return cls(sizes, output, (weights, image), operator="Conv")
        return cls(sizes, output, (image, weights), operator="MatMul")

    @classmethod
    def conv(cls, sizes: Mapping[str, int], windows: Sequence[Window], name: str = "conv") -> "Layer":
        """A convolution over B, G, K (outputs of a group), C (inputs of a group) and the windows' loops."""
        outputs, taps = [window.output for window in windows], [window.tap for window in windows]
        loops = tuple((loop, sizes.get(loop, 1)) for loop in ("B", "K", "G", *outputs, "C", *taps))
        weights = Operand("W", "I2", ("G", "K", "C", *taps))
        image = Operand("I", "I1", ("B", "G", "C"), tuple(windows))
        return cls(loops, Operand("O", "O", ("B", "G", "K", *outputs)), (weights, image), name=name, operator="Conv")

    @classmethod
    def pool(cls, sizes: Mapping[str, int], windows: Sequence[Window], name: str = "pool") -> "Layer":
        """A layer without weights, over B, G (channels) and the windows' loops."""
        outputs, taps = [window.output for window in windows], [window.tap for window in windows]
        loops = tuple((loop, sizes.get(loop, 1)) for loop in ("B", "G", *outputs, *taps))
        image = Operand("I", "I1", ("B", "G"), tuple(windows))
        return cls(loops, Operand("O", "O", ("B", "G", *outputs)), (image,), name=name, operator="Pooling")

    @classmethod
    def matmul(cls, rows: int, depth: int, columns: int, name: str = "matmul") -> "Layer":
        """O[D, K] += I[D, C] * W[C, K]."""
        inputs = (Operand("I", "I1", ("D", "C")), Operand("W", "I2", ("C", "K")))
        loops = (("C", depth), ("D", rows), ("K", columns))
        return cls(loops, Operand("O", "O", ("D", "K")), inputs, name=name, operator="MatMul")


def _window(indexing: Indexing, shape: Sequence[int], grouping: Grouping, output: str) -> Window:
    """The window along the axis of I that an output loop, such as OX, slides over with its tap, FX."""
    tap = output.replace("O", "F")
    for index, size in zip(indexing.reads["I"], shape, strict=True):
        stride = sum(index.stride(name) or 0 for name in grouping[output])
        dilation = sum(index.stride(name) or 0 for name in grouping[tap])
        if stride or dilation:
            return Window(output, tap, size, stride or 1, dilation or 1, -index.constant)
    return Window(output, tap, size=1)
