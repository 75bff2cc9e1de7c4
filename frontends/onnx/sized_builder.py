"""Building ops on tensors with open sizes, where ONNX checks at run time what the IR wants proved."""

from collections.abc import Sequence

import numpy as np
from xdsl.builder import Builder
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint

from ...algebra.conditions import Condition, is_implied
from ...algebra.sizes import OpenSize, Size, dims_in, greatest, least, minimum, product
from ...algebra.space import DType
from ...dialects.common.tensors import Shape, dtype_of, is_open, rank_of, room_of, sizes_of
from ...dialects.graph import GraphBuilder, Pick, Primitive, SetSizeOp, SizesOp
from ...errors import ModelError, OpenSizeError
from .limits import MAX_ROOM_FROM_DATA, check_shape
from .session import Session
from .shape_arithmetic import worked_out


class SizedBuilder(GraphBuilder):
    """Builds at the end of a block. Two sizes that must be equal, and may not be, become a condition of the model."""

    name = "the model"
    """The node that is being built."""

    def __init__(self, session: Session, block: Block, location: LocationAttr | None = None):
        super().__init__(Builder(InsertPoint.at_end(block)), location)
        self.session = session
        self.block = block

    def add(self, op: Primitive) -> SSAValue:
        dims = self.session.dims
        if dims.found and room_of(op.result) > MAX_ROOM_FROM_DATA and dims.come_from_data(op.result_sizes):
            op.drop_all_references()
            raise OpenSizeError(f"a result of {op.result_sizes} could be too large to plan memory for")
        check_shape(op.result_sizes, "its result")
        if dims.found and (sizes := worked_out(op)) is not None:
            op.drop_all_references()
            return self.tensor_of_sizes(list(sizes.flat), op.shape, dtype_of(op.result))
        return super().add(op)

    def tensor_of_sizes(self, sizes: Sequence[Size], shape: Shape, dtype: DType | None = None) -> SSAValue:
        """A small tensor of sizes, by default of int64. It is a constant if none is open."""
        dtype = dtype or np.dtype(np.int64)
        if dims_in(sizes):
            return self.insert(SizesOp(sizes, shape, dtype))[0]
        return self.constant(np.array(sizes, dtype).reshape(shape))

    def require_at_least(self, size: Size, limit: Size, problem: str) -> None:
        """Make `size >= limit` a condition of the model. If no sizes satisfy it, refuse the node with `problem`."""
        excess = size - limit
        if greatest(excess) < 0:
            raise ModelError(problem)
        if isinstance(excess, OpenSize) and least(excess) < 0:
            self._require(Condition(excess, False, f"{self.name} needs {size} to be at least {limit}"))

    def require_equal(self, size: Size, other: Size, problem: str) -> None:
        """Make `size == other` a condition of the model. If no sizes satisfy it, refuse the node with `problem`."""
        excess = size - other
        if greatest(excess) < 0 or least(excess) > 0:
            raise ModelError(problem)
        if isinstance(excess, OpenSize) and excess.bounds != (0, 0):
            self._require(Condition(excess, True, f"{self.name} needs {size} to equal {other}"))

    def _require(self, condition: Condition) -> None:
        """One on the inputs' sizes is checked on entry. Any other sets a dim that has no room for a shortfall."""
        dims, size = self.session.dims, condition.size
        if is_implied(condition, dims.conditions):
            return
        self.require_own_block()
        dims.conditions.append(condition)
        if dims.come_from_data([size]):
            shortfall = minimum(size, -size if condition.is_equality else 0)
            self.require_no_shortfall(self.tensor_of_sizes([shortfall], ()))

    def require_no_shortfall(self, shortfall: SSAValue) -> None:
        """Stop the run unless an int64, which is never positive, is 0."""
        self.require_own_block()
        self.insert(SetSizeOp(shortfall, self.session.dims.new(f"{self.name}_fits", 0, 0)))

    def require_own_block(self) -> None:
        """Leave a node in a branch or a loop until run time, rather than let it set a dim or a condition."""
        if self.block is not self.session.dims.block:
            raise OpenSizeError("a size inside a branch or a loop is known only at run time")

    def resized(self, x: SSAValue, sizes: Sequence[Size]) -> SSAValue:
        """The tensor, with other expressions for sizes that must be the same."""
        for old, new in zip(sizes_of(x), sizes, strict=True):
            self.require_equal(old, new, f"the shape {sizes_of(x)} cannot be {tuple(sizes)}")
        return self.slice(x, [Pick(0, size) for size in sizes])

    def _agreeing(self, values: Sequence[SSAValue], axes: Sequence[int], broadcasts: bool = True) -> list[SSAValue]:
        """The values, with one size for each of these axes, which count from the end."""
        if not any(map(is_open, values)):
            return list(values)
        shapes = [list(sizes_of(value)) for value in values]
        for axis in axes:
            sharing = [shape for shape in shapes if -axis <= len(shape) and not (broadcasts and shape[axis] == 1)]
            sizes = [shape[axis] for shape in sharing]
            if broadcasts and len(set(sizes)) > 1:
                self._refuse_stretching(sizes)
            if dims_in(sizes):
                for shape in sharing:
                    shape[axis] = plainest(sizes)
        return list(map(self.resized, values, shapes))

    def _refuse_stretching(self, sizes: Sequence[Size]) -> None:
        """An open size is never broadcast. The user can keep an input from needing that, but not a size from data."""
        if any(least(size) <= 1 and self.session.dims.come_from_data([size]) for size in sizes):
            raise OpenSizeError(f"whether {tuple(sizes)} are equal, or one is 1, is known only at run time")

    def elementwise(self, function: str, operands: Sequence[SSAValue]) -> SSAValue:
        if self.session.dims.found:
            operands = self._agreeing(operands, range(-max(map(rank_of, operands)), 0))
        return super().elementwise(function, operands)

    def matmul(self, left: SSAValue, right: SSAValue) -> SSAValue:
        if (is_open(left) or is_open(right)) and min(rank_of(left), rank_of(right)) >= 2:
            left, right = self._agreeing([left, right], range(-max(rank_of(left), rank_of(right)), -2))
            (*rows, left_depth), (*batch, right_depth, columns) = sizes_of(left), sizes_of(right)
            depth = plainest([left_depth, right_depth])
            left, right = self.resized(left, [*rows, depth]), self.resized(right, [*batch, depth, columns])
        return super().matmul(left, right)

    def concat(self, parts: Sequence[SSAValue], axis: int) -> SSAValue:
        return super().concat(self._agreeing(parts, _other_axes(parts[0], axis), broadcasts=False), axis)

    def gather(self, data: SSAValue, indices: SSAValue, axis: int) -> SSAValue:
        data, indices = self._agreeing([data, indices], _other_axes(data, axis))
        return super().gather(data, indices, axis)

    def broadcast(self, x: SSAValue, shape: Sequence[Size]) -> SSAValue:
        if self.session.dims.found and rank_of(x) <= len(shape):
            for size in shape:
                self.require_at_least(size, 0, f"cannot broadcast to {tuple(shape)}")
            pairs = list(zip(sizes_of(x), shape[len(shape) - rank_of(x) :], strict=True))
            self._refuse_stretching([old for old, new in pairs if new not in (1, old)])
            x = self.resized(x, [_before_broadcast(old, new) for old, new in pairs])
        return super().broadcast(x, shape)

    def reshape(self, x: SSAValue, shape: Sequence[Size]) -> SSAValue:
        if self.session.dims.found:
            problem, old, new = f"cannot reshape {sizes_of(x)} to {tuple(shape)}", product(sizes_of(x)), product(shape)
            for size in shape:
                self.require_at_least(size, 0, problem)
            if old != new:
                self.require_equal(old, new, problem)
                x = self.slice(super().reshape(x, [old]), [Pick(0, new)])
        return super().reshape(x, shape)


def plainest(sizes: Sequence[Size]) -> Size:
    """Of some expressions for one size, that with the least room, and then the shortest."""
    return min(sizes, key=lambda size: (isinstance(size, OpenSize), greatest(size), len(str(size))))


def _before_broadcast(old: Size, new: Size) -> Size:
    """What a size must be to broadcast with another: the same, or 1 if it is never as large."""
    if 1 in (old, new):
        return old
    return 1 if isinstance(old, OpenSize) and greatest(old) < least(new) else new


def _other_axes(x: SSAValue, axis: int) -> list[int]:
    """All axes but one, counted from the end."""
    return [other - rank_of(x) for other in range(rank_of(x)) if other != axis]
