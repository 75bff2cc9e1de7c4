"""The body of a kernel function, for each kind of op that has one."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from math import prod

from xdsl.ir import Operation, SSAValue

from ...dialects import loop
from ...dialects.attributes import layout_of
from ...dialects.kernel import KernelOp
from ...dialects.tensors import dtype_of
from ...errors import ModelError
from ...mapping.index import Index
from ...mapping.schedule import cut
from ...targets.target import Target
from .builder import Lanes, LoopBuilder
from .elements import Source
from .nest import Nest


@dataclass(frozen=True)
class KernelFunction:
    """A function that is being written."""

    build: LoopBuilder
    target: Target
    block: SSAValue
    """The argument that says which block to compute."""
    inputs: Mapping[SSAValue, SSAValue]
    """The buffer of each tensor that the op reads."""
    outputs: Sequence[SSAValue]


@singledispatch
def lower_op(op: Operation, function: KernelFunction) -> int:
    """Write the function's body, and return its number of blocks."""
    raise ModelError(f"{op.name} has no lowering: run decompose and fuse first")


@lower_op.register
def _(op: KernelOp, function: KernelFunction) -> int:
    sources: dict[Hashable, Source] = {
        value: Source(buffer, layout_of(buffer)) for value, buffer in function.inputs.items()
    }
    (output,) = function.outputs
    nest = Nest(function.build, function.target.cpu.isa, op, sources, Source(output, layout_of(output)))
    nest.lower(function.build.variable(function.block, nest.blocks, "block"))
    return nest.blocks


@lower_op.register
def _(op: loop.BorderOp, function: KernelFunction) -> int:
    build, (buffer,) = function.build, function.outputs
    layout, dtype = layout_of(buffer), dtype_of(buffer)
    width = function.target.cpu.isa.vector_bytes // (4 if dtype.kind == "b" else dtype.itemsize)
    fill = build.literal(op.fill.value(dtype), dtype)

    def fill_box(axes: list[tuple[int, int]], at: Index) -> None:
        """Each axis is (size, stride)."""
        contiguous = next((n for n in range(len(axes)) if _is_contiguous(axes[n:])), len(axes))
        if contiguous:
            with build.loop(axes[0][0]) as counter:
                fill_box(axes[1:], at + counter * axes[0][1])
            return
        for count, lanes in cut(prod(size for size, _ in axes), width):
            with build.loop(count) as counter:
                build.store(buffer, at + counter * lanes, fill, Lanes(width, lanes))
            at += count * lanes

    for box in op.slabs():
        axes = [(len(part), digits[-1][1]) for part, digits in zip(box, layout.axes, strict=True) if len(part) > 1]
        fill_box(axes, layout.offset([Index.of(part.start) for part in box]))
    return 1


def _is_contiguous(axes: list[tuple[int, int]]) -> bool:
    return all(stride == prod(size for size, _ in axes[axis + 1 :]) for axis, (_, stride) in enumerate(axes))
