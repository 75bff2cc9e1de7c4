"""Finding the runs of `graph` ops that an MLA can do as one layer."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...algebra.index import Index
from ...algebra.layer import Layer, Window
from ...algebra.loops import Grouping, Indexing
from ...algebra.space import Space, identity
from ...algebra.vector import LONGEST_ROW
from ...errors import MappingError
from .. import graph
from ..common.tensors import Shape, dtype_of, shape_of, size_of
from ..graph.integer import is_byte
from .description import describe, elementwise_space, space_of
from .form import MOST_TERMS, LayerForm, PostOp, TensorAccess, axes_of, hardware_sizes, hardware_windows

_WINDOWS = 2
_IMAGE_RANK = 4
"""A batch, the two axes of the windows, and channels."""


def _is_integer(value: SSAValue, most_bytes: int = 4) -> bool:
    """Whether a tensor has elements, and they are integers that int32 holds."""
    dtype = dtype_of(value)
    return dtype.kind in "iu" and dtype.itemsize <= most_bytes and dtype != np.uint32 and size_of(value) > 0


def _reshaped(name: str, value: SSAValue, core: Layer) -> TensorAccess:
    """An operand whose axes are in the hardware's order already."""
    lengths = hardware_sizes(core, {})
    if name == "I":
        lengths |= {loop: window.size for loop, window in hardware_windows(core, lengths).items()}
    return TensorAccess(value, shape_of(value), tuple(lengths[loop] for loop in axes_of(name)))


def _conv(op: graph.ConvOp) -> LayerForm | None:
    if len(op.window.sizes) > _WINDOWS:
        return None
    core = describe(op)
    image, weights, output = (_reshaped(*pair, core) for pair in zip("IWO", (*op.inputs, op.result), strict=True))
    return LayerForm(core, {}, "add", image, weights, output, int(op.fill_value))


def _matmul(op: graph.MatmulOp) -> LayerForm:
    """If one matrix of weights serves the whole batch, the batch joins the rows. Otherwise it is the loop G."""
    loops = Indexing.of(space_of(op)).zigzag_loops()
    batch_loops = [loop for loop in loops if loop not in ("C", "D", "K")]
    batch = tuple(name for loop in batch_loops for name in loops[loop])
    grouping = {loop: loops[loop] for loop in ("C", "D", "K")}
    (left, right), (*leading, _, columns) = op.inputs, op.shape
    depth = shape_of(left)[-1]

    if size_of(right) == depth * columns:
        core = describe(op, grouping | {"D": (*batch, *loops["D"])})
        groups, weights_shape, hardware_loops = 1, shape_of(right), {"D": "OX"}
    else:
        group_loop = batch_loops[-1]
        core = _indexed_by(describe(op, grouping | {group_loop: batch}), group_loop)
        groups, weights_shape, hardware_loops = prod(leading), (*leading, depth, columns), {"D": "OX", group_loop: "G"}

    rows, rows_before_groups = core.sizes["D"], (0, 1, 3, 2, 4)
    image = TensorAccess(left, (*op.shape[:-1], depth), (1, 1, groups, rows, depth), rows_before_groups)
    weights = TensorAccess(right, weights_shape, (groups, 1, depth, 1, columns), (3, 1, 2, 0, 4))
    output = TensorAccess(op.result, op.shape, (1, 1, groups, rows, columns), rows_before_groups)
    return LayerForm(core, hardware_loops, "add", image, weights, output)


def _indexed_by(layer: Layer, loop: str) -> Layer:
    """The layer with every input indexed by a loop. The hardware reuses nothing along G, not even a broadcast."""
    lacking = (operand for operand in layer.inputs if loop not in operand.loops)
    return layer.with_operands({operand.name: replace(operand, loops=(loop, *operand.loops)) for operand in lacking})


def _pool_loops(space: Space, shape: Shape) -> Grouping | None:
    """Up to two neighbouring axes become OY and OX, those before them B, and those after them G.

    Returns None if the window slides along an axis beyond those two.
    """
    names, indices = list(space.parallel), space.reads[0].indices
    sliding = [axis for axis, name in enumerate(names) if _slides(indices[axis], name, shape[axis], space)]
    end = sliding[-1] + 1 if sliding else max(len(names) - 1, 0)
    first = max(end - _WINDOWS, 0)
    if sliding and sliding[0] < first:
        return None
    if sliding and len(names) < _IMAGE_RANK:
        first = sliding[0]

    outputs: dict[str, tuple[str, ...]] = {}
    taps: dict[str, tuple[str, ...]] = {}
    for letter, axis in zip("XY", reversed(range(first, end)), strict=False):
        outputs[f"O{letter}"] = (names[axis],)
        taps[f"F{letter}"] = tuple(name for name in indices[axis].variables if name in space.reduced)
    return {"B": tuple(names[:first]), "G": tuple(names[end:]), **outputs, **taps}


def _slides(index: Index, dimension: str, length: int, space: Space) -> bool:
    """Whether an axis of the image is read in any other way than each element once, for the result's same element."""
    if length != space.parallel[dimension] or index.constant:
        return True
    return any(name != dimension or index.stride(name) != 1 for name in index.variables)


def _pool(space: Space, image: SSAValue, result: SSAValue, by: str) -> LayerForm | None:
    if not space.reads or (grouping := _pool_loops(space, shape_of(image))) is None:
        return None
    core = Layer.of(space, {"I": shape_of(image)}, grouping)
    fill = int(identity(by, dtype_of(image)))
    return LayerForm(core, {}, by, _reshaped("I", image, core), None, _reshaped("O", result, core), fill)


def _combining(op: Operation, image: SSAValue) -> LayerForm | None:
    """A pool or a reduction. `image` is the op's operand before it was widened, if it was."""
    if not isinstance(op, graph.PoolOp | graph.ReduceOp) or op.by.data == "mul":
        return None
    result_dtype = np.int32 if op.by.data == "add" else dtype_of(image)
    if not _is_integer(image, 2) or not _is_integer(op.result) or dtype_of(op.result) != result_dtype:
        return None
    return _pool(space_of(op), image, op.result, op.by.data)


def _product(op: graph.ConvOp | graph.MatmulOp) -> LayerForm | None:
    if not all(_is_integer(value, 2) and dtype_of(value) != np.uint16 for value in op.inputs):
        return None
    if not size_of(op.result):
        return None
    try:
        return _conv(op) if isinstance(op, graph.ConvOp) else _matmul(op)
    except MappingError:
        return None


def _can_follow(op: PostOp, running: SSAValue) -> bool:
    """Whether the post-processing unit can apply an op to a layer's running value."""
    if running not in op.inputs or op.shape != shape_of(running):
        return False
    if isinstance(op, graph.LookupOp):
        return running is not op.inputs[1] and _is_integer(op.result)
    return len(op.terms) <= MOST_TERMS and all(bias is not running for _, bias, _ in op.terms)


def _elementwise(op: PostOp) -> LayerForm | None:
    """The layer that only passes one of an op's operands on to the post-processing unit."""
    candidates = [op.inputs[0]] if isinstance(op, graph.LookupOp) else [value for value, _, _ in op.terms]
    for image in candidates:
        if _is_integer(image) and _can_follow(op, image):
            return _pool(elementwise_space(image), image, image, "add")
    return None


def _vector(op: graph.VectorOp) -> LayerForm | None:
    """The rows lie along G, and the other axes along B, OY and OX in their order. The largest operand is the image."""
    space = op.space or (1,)
    axis = max(op.row_axis, 0)
    row, before, after = space[axis], (1, 1, *space[:axis]), prod(space[axis + 1 :])
    if op.axis is not None and row > LONGEST_ROW:
        return None

    def access(value: SSAValue, seen: Shape, length: int) -> TensorAccess:
        if axis == len(space) - 1:
            return TensorAccess(value, seen, (prod(before[:-2]), *before[-2:], length, 1))
        return TensorAccess(value, seen, (prod(before[:-1]), before[-1], length, after, 1), (0, 1, 3, 2, 4))

    largest = max(op.inputs, key=lambda value: (size_of(value), _is_integer(value)))
    image, output = access(largest, op.space, row), access(op.result, op.shape, row if op.shape == op.space else 1)
    sizes = dict(zip(axes_of("O"), (image.split[place] for place in image.order), strict=True))
    core = Layer.pool(sizes, [Window("OX", "FX", sizes["OX"]), Window("OY", "FY", sizes["OY"])], name="layer")
    if op.shape != op.space:
        core = replace(core, output=replace(core.output, loops=tuple(x for x in core.output.loops if x != "G")))
    form = LayerForm(replace(core, operator="Vector"), {}, "add", image, None, output, program=op)
    return form if form.routine else None


def _only_user(op: Operation, allowed: Collection[Operation]) -> Operation | None:
    """The one op that uses an op's result, if there is one and it is allowed."""
    users = {use.operation for use in op.results[0].uses}
    user = users.pop() if len(users) == 1 else None
    return user if user in allowed else None


def _start(op: graph.Primitive, allowed: Collection[Operation]) -> tuple[LayerForm | None, list[Operation]]:
    """The shortest layer that begins with an op, and the ops that it covers."""
    if isinstance(op, graph.ConvOp | graph.MatmulOp):
        return _product(op), [op]
    if isinstance(op, graph.VectorOp):
        return _vector(op), [op]
    if isinstance(op, PostOp):
        form = _elementwise(op)
        return form and form.followed_by(op), [op]
    is_widening = isinstance(op, graph.CastOp) and dtype_of(op.result) == np.int32
    if is_widening and (user := _only_user(op, allowed)) is not None:
        return _combining(user, op.inputs[0]), [op, user]
    return _combining(op, op.inputs[0]), [op]


def grow_layer(first: Operation, allowed: Collection[Operation]) -> tuple[LayerForm, list[Operation]] | None:
    """The longest layer that begins with an op and uses only allowed ones, and its ops."""
    if not isinstance(first, graph.Primitive) or not first.inputs:
        return None
    form, ops = _start(first, allowed)
    if form is None:
        return None
    if form.program is not None:
        return form, ops
    while isinstance(op := _only_user(ops[-1], allowed), PostOp) and _can_follow(op, form.output.value):
        form = form.followed_by(op)
        ops.append(op)
    return form, ops


def form_of(ops: Sequence[Operation]) -> LayerForm | None:
    """The layer that is exactly these ops."""
    grown = grow_layer(ops[0], set(ops)) if ops else None
    if grown is None or grown[1] != list(ops):
        return None
    return grown[0]


def is_movement(op: Operation) -> bool:
    """Whether an op only moves bytes, so that it is a view or a copy."""
    if isinstance(op, graph.CastOp):
        return is_byte(op.inputs[0]) and is_byte(op.result) and size_of(op.result) > 0
    moves = isinstance(op, graph.ViewOp | graph.PadOp | graph.ConcatOp)
    return moves and all(map(_is_integer, (*op.operands, *op.results)))


def find_layers(ops: Iterable[Operation]) -> list[tuple[LayerForm | None, list[Operation]]]:
    """Group ops into what an MLA can run: layers, and single ops that move data and have no form.

    The other ops are left out.
    """
    ops = list(ops)
    free = set(ops)
    groups: list[tuple[LayerForm | None, list[Operation]]] = []
    for op in ops:
        if op not in free:
            continue
        if grown := grow_layer(op, free):
            groups.append(grown)
            free.difference_update(grown[1])
        elif is_movement(op):
            groups.append((None, [op]))
    return groups
