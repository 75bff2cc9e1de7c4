"""Group ops into kernels, so that only each kernel's result goes to memory.

A kernel holds at most one reduction, the elementwise ops after it, and the views and cheap arithmetic before it.
Pads, concatenations and lone reshapes stay outside: they become views of buffers.

    %c = graph.conv %x, %w                %y = apu.kernel {
    %b = graph.add %c, %bias                %c = graph.conv %x, %w
    %r = graph.add %b, %skip      ->        ...
    %y = graph.max %r, %zero                graph.yield %y
                                          }
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from ...algebra.index import Index, ravel
from ...algebra.sizes import at_typical_sizes, typical
from ...algebra.space import Read
from ...dialects.common.locations import fused_location
from ...dialects.common.tensors import bounds_of, dtype_of, room_of, sizes_of
from ...dialects.graph import (
    CastOp,
    Computation,
    ConcatOp,
    ContractionOp,
    ElementwiseOp,
    MatmulOp,
    PadOp,
    ReduceOp,
    ReducingOp,
    ReshapeOp,
    ViewOp,
    splat_value,
)
from ...dialects.graph.builder import is_streamed
from ...dialects.graph.integer import is_byte
from ...dialects.graph.winograd import TransformOp
from ...dialects.kernel import KernelOp
from ...mapping.cpu.vectors import FEW_CHANNELS
from .traversal import compiled_stages, tensor_blocks

MAX_OPS = 64
"""The most ops in one kernel. It keeps formulas shallow, and the C compiler quick."""
MAX_INDEX_OPERATIONS = 24
"""The most divisions in the indices of one read. Each reshape between two transposes can double them."""
MAX_PLACES = 8
"""The most elements of an op that a kernel computes for one result. In a chain of diamonds they would multiply."""
MAX_UNPACKING_OPS = 4
MIN_GATHERED_ROWS = 512
"""From so many on, rows with gaps between them crowd the sets of the second cache. At half, a copy gains nothing."""
MAX_ROWS_IN_PLACE = 8
"""The most rows that read a transposed or narrow matrix where it lies, as a token's queries read a cache of keys."""


class Reuse(IntEnum):
    """How often a kernel reads each element of a value."""

    IN_STEP = 0
    """Once, at the position of the result that it is computing."""
    ONCE = 1
    REPEATEDLY = 2


@dataclass(eq=False)
class Group:
    """The ops of one kernel."""

    anchor: Operation | None
    """The reduction that it is to hold."""
    ops: list[Computation] = field(default_factory=list[Computation])
    """In reverse order: the first gives the result."""


@dataclass(frozen=True)
class Reading:
    """One place at which a kernel reads a value."""

    group: Group
    use: Reuse
    at: tuple[Index, ...]
    is_inner: bool = False
    """Whether a convolution's, matrix product's or pool's inner loops read it."""


def _anywhere(value: SSAValue) -> tuple[Index, ...]:
    """Indices that range over a whole tensor. Each variable is named by the number of its axis."""
    return tuple(Index.variable(str(axis), size) for axis, size in enumerate(bounds_of(value)))


def _in_step(op: Operation, operand: SSAValue) -> bool:
    """Whether an op reads its operand at the position of the result that it is computing."""
    return isinstance(op, ElementwiseOp) and sizes_of(operand) == sizes_of(op.result)


def _is_read_in_step(value: SSAValue) -> bool:
    return all(_in_step(use.operation, value) for use in value.uses)


def _widens(op: Operation) -> bool:
    """Whether an op is a cast to a larger type."""
    return isinstance(op, CastOp) and dtype_of(op.inputs[0]).itemsize < dtype_of(op.result).itemsize


def unpacks_weights(op: object, depth: int = MAX_UNPACKING_OPS) -> bool:
    """Whether an op only widens or views weights in their stored form, which is to be done as they are loaded."""
    if not isinstance(op, ViewOp | ElementwiseOp) or depth == 0:
        return False
    varying = [value for value in op.inputs if splat_value(value) is None]
    return len(varying) == 1 and (is_streamed(varying[0]) or unpacks_weights(varying[0].owner, depth - 1))


def _anchors(ops: list[Computation]) -> dict[Operation, Operation]:
    """For each op that could be in the epilogue of a reduction, the latest such reduction."""
    anchors: dict[Operation, Operation] = {}
    order = {op: position for position, op in enumerate[Operation](ops)}
    for op in ops:
        sources = [value.op for value in op.inputs if isinstance(value, OpResult) and value.op in anchors]
        followed = [anchors[source] for source in sources if _is_read_in_step(source.results[0])]
        if isinstance(op, ReducingOp | TransformOp):
            anchors[op] = op
        elif followed and not (_widens(op) and is_byte(op.inputs[0])):  # Bytes are the cheapest place to stop.
            anchors[op] = max(followed, key=order.__getitem__)
    return anchors


def _operand_indices(op: Computation, at: tuple[Index, ...]) -> list[tuple[SSAValue, tuple[Index, ...]]]:
    """Where the op reads its operands, for one element of its result."""
    if isinstance(op, ReducingOp | TransformOp):
        return [(operand, _anywhere(operand)) for operand in op.inputs]
    found: list[tuple[SSAValue, tuple[Index, ...]]] = []

    def read(operand: SSAValue, indices: Sequence[Index]) -> Read:
        found.append((operand, tuple(indices)))
        return Read(dtype_of(operand), operand, tuple(indices))

    op.element(at, *(partial(read, operand) for operand in op.inputs))
    return found


def _stays_simple(view: ViewOp, reading: Reading) -> bool:
    """Whether a read can go through a view. In inner loops it may take no division, and long rows stay contiguous."""
    ((_, at),) = _operand_indices(view, reading.at)
    at = [at_typical_sizes(index) for index in at]
    if sum(index.operations for index in at) > MAX_INDEX_OPERATIONS:
        return False
    if not reading.is_inner:
        return True
    offset = ravel(at, [typical(size) for size in sizes_of(view.input)])
    strides = [offset.stride(name) for name in sorted(offset.variables, key=int)]
    is_contiguous = (not strides or strides[-1] == 1) and not _has_scattered_rows(view, reading, strides)
    is_short = reading.at[-1].high < FEW_CHANNELS and dtype_of(view.input).kind == "f"
    is_transposed = list(strides[-2:-1]) == [1]
    return None not in strides and (is_contiguous or is_short or (is_transposed and _is_read_seldom(view, reading)))


def _has_scattered_rows(view: ViewOp, reading: Reading, strides: Sequence[int | None]) -> bool:
    """Whether a view gives a matmul's right side, with gaps between so many rows that a dense copy is quicker."""
    product = _matmul_with_right_side(view, reading)
    if product is None or _is_read_seldom(view, reading):
        return False
    *_, depth, columns = map(typical, sizes_of(product.rhs))
    return depth >= MIN_GATHERED_ROWS and list(strides[-2:]) != [columns, 1]


def _matmul_with_right_side(op: Computation, reading: Reading) -> MatmulOp | None:
    """The reading kernel's float matmul, if an op gives its right side, directly or through views."""
    product = reading.group.anchor
    if not isinstance(product, MatmulOp) or dtype_of(op.inputs[0]).kind != "f":
        return None
    right = product.rhs
    while right is not op.result and isinstance(right.owner, ViewOp):
        right = right.owner.input
    return product if right is op.result else None


def _is_read_seldom(op: Computation, reading: Reading) -> bool:
    """Whether an op gives a float matmul's right side, and too few rows on the left read that to repay a copy."""
    if (product := _matmul_with_right_side(op, reading)) is None:
        return False
    *rows, _ = map(typical, product.result_sizes)
    matrices = prod(map(typical, sizes_of(product.rhs)[:-2]))
    return prod(rows) <= MAX_ROWS_IN_PLACE * matrices


def _can_join(op: Computation, readings: list[Reading], anchor: Operation | None) -> bool:
    """Whether the kernels that read an op can compute it themselves. `anchor` is the reduction that the op follows."""
    places = Counter(reading.group for reading in readings)
    if places and unpacks_weights(op):
        return True
    if not places or any(len(group.ops) >= MAX_OPS or count > MAX_PLACES for group, count in places.items()):
        return False
    if not op.inputs:
        return True  # It only counts, which is cheaper than a load.
    if isinstance(op, ViewOp):
        return all(_stays_simple(op, reading) for reading in readings)
    is_factor = any(each.is_inner and isinstance(each.group.anchor, ContractionOp) for each in readings)
    if _widens(op) and anchor is None and (not is_factor or all(_is_read_seldom(op, each) for each in readings)):
        return True  # Outside a product, widening a value as it is loaded is cheaper than loading the wide one.
    if len(places) > 1:
        return False
    use = max(reading.use for reading in readings)
    if anchor is None:
        return use < Reuse.REPEATEDLY
    return use is Reuse.IN_STEP and anchor is readings[0].group.anchor


def _operand_reading(op: Computation, operand: SSAValue, at: tuple[Index, ...], reading: Reading) -> Reading:
    """How a kernel reads an operand, given how it reads the op's result."""
    if _in_step(op, operand):
        return reading
    if isinstance(op, ReducingOp) and not isinstance(op, ReduceOp):
        return Reading(reading.group, Reuse.REPEATEDLY, at, is_inner=True)
    is_once = isinstance(op, ViewOp | ReduceOp | ElementwiseOp) and room_of(operand) >= room_of(op.result)
    use = max(reading.use, Reuse.ONCE if is_once else Reuse.REPEATEDLY)
    return Reading(reading.group, use, at, reading.is_inner and isinstance(op, ViewOp))


def _groups(ops: list[Computation]) -> list[Group]:
    """Working back from the results, each op joins the groups that read it, or starts one."""
    anchors, fusable = _anchors(ops), set[Operation](ops)
    readings: dict[SSAValue, dict[Reading, None]] = defaultdict(dict)
    groups: list[Group] = []
    for op in reversed(ops):
        mine = list(readings.pop(op.result, ()))
        is_private = all(use.operation in fusable for use in op.result.uses)
        if not (is_private and _can_join(op, mine, anchors.get(op))):
            groups.append(Group(anchors.get(op)))
            mine = [Reading(groups[-1], Reuse.IN_STEP, _anywhere(op.result))]
        for group in dict.fromkeys(reading.group for reading in mine):
            group.ops.append(op)
        for reading in mine:
            for operand, at in _operand_indices(op, reading.at):
                readings[operand][_operand_reading(op, operand, at, reading)] = None
    return groups


def fuse(block: Block, kind: type[KernelOp]) -> None:
    """Wrap the block's computations in kernels of this kind."""
    ops = [op for op in block.ops if isinstance(op, Computation) and not isinstance(op, PadOp | ConcatOp)]
    for group in _groups(ops):
        root = group.ops[0]
        if len(group.ops) == 1 and isinstance(root, ReshapeOp):
            continue
        renamed: dict[SSAValue, SSAValue] = {}
        body = Block([op.clone(renamed) for op in reversed(group.ops)])
        kernel = kind(body, renamed[root.result])
        kernel.location = fused_location(body.ops)
        block.insert_op_before(kernel, root)
        root.result.replace_all_uses_with(kernel.result)
    for op in reversed(ops):
        if not op.result.uses:
            block.erase_op(op)


@dataclass(frozen=True)
class FusePass(ModulePass):
    name = "fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in compiled_stages(op):
            for block in tensor_blocks(stage):
                fuse(block, stage.KERNEL)
