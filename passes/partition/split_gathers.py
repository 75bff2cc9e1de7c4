"""A gather by constant indices along one axis, as a resize makes, in the ops that an MLA has."""

from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.common.tensors import Array, dtype_of, shape_of, size_of
from ...dialects.graph import GatherOp, GraphBuilder, RequantizeOp, constant_value

_MOST_PIECES = 8
"""Each is a copy of its own. With more, the array picks the elements."""
_LONGEST_AXIS = 1 << 12
"""That the array picks from: each element takes as many products."""


class _Piece(NamedTuple):
    """Evenly spaced positions, each of which is taken several times."""

    positions: range
    times: int


def _pieces(indices: Array) -> list[_Piece]:
    starts = np.flatnonzero(np.diff(indices, prepend=-1))
    pieces: list[_Piece] = []
    for position, times in zip(indices[starts].tolist(), np.diff(starts, append=len(indices)).tolist(), strict=True):
        if pieces and pieces[-1].times == times:
            earlier = pieces[-1].positions
            step = position - earlier[-1]
            if step > 0 and (len(earlier) == 1 or step == earlier.step):
                pieces[-1] = _Piece(range(earlier.start, position + 1, step), times)
                continue
        pieces.append(_Piece(range(position, position + 1), times))
    return pieces


def _moved(build: GraphBuilder, x: SSAValue, axis: int, piece: _Piece) -> SSAValue:
    outer, inner, count = shape_of(x)[:axis], shape_of(x)[axis + 1 :], len(piece.positions)
    picked = build.slice_axis(x, axis, piece.positions)
    if piece.times == 1:
        return picked
    repeated = build.broadcast(build.reshape(picked, (*outer, count, 1, *inner)), (*outer, count, piece.times, *inner))
    return build.reshape(repeated, (*outer, count * piece.times, *inner))


def _multiplied(build: GraphBuilder, x: SSAValue, axis: int, indices: Array) -> SSAValue:
    """The product with a matrix that has one 1 in each row, which is exact."""
    shape, limits = shape_of(x), np.iinfo(dtype_of(x))
    ones = (indices[:, None] == np.arange(shape[axis])).astype(np.int8)
    outer, inner = int(np.prod(shape[:axis])), int(np.prod(shape[axis + 1 :]))
    if inner == 1:
        sums = build.matmul(build.reshape(x, (1, outer, shape[axis])), build.constant(ones.T.copy()))
    else:
        sums = build.matmul(build.constant(ones), build.reshape(x, (outer, shape[axis], inner)))
    operands = [sums, build.constant(0, np.int32), build.constant(1, np.float32)]
    return build.add(RequantizeOp(operands, dtype_of(x), 0, limits.min, limits.max))


def split_gather(op: GatherOp, build: GraphBuilder) -> SSAValue | None:
    indices, axis = constant_value(op.indices), op.axis.data
    if indices is None or not op.is_fixed or constant_value(op.data) is not None or not size_of(op.result):
        return None
    length = shape_of(op.data)[axis]
    if dtype_of(op.data).name not in ("int8", "uint8", "int16") or indices.size != indices.shape[axis]:
        return None
    if not -length <= indices.min() <= indices.max() < length:
        return None
    positions = indices.ravel().astype(np.int64) % length
    pieces = _pieces(positions)
    if len(pieces) <= _MOST_PIECES:
        return build.concat([_moved(build, op.data, axis, piece) for piece in pieces], axis)
    return build.reshape(_multiplied(build, op.data, axis, positions), op.shape) if length <= _LONGEST_AXIS else None
