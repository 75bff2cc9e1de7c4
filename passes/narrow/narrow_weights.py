"""Store large matrices of weights as narrowly as is exact, and in streams, and have their readers widen them.

Dequantized bytes are packed in the fewest bits that hold them. Floats that 16 bits hold exactly are stored in 16,
unless they came in 32 and multiply so many rows that widening them would cost more than reading them. Other floats are
laid out in streams if they multiply vectors, or if entry points or a table share them.

    %d = graph.dequantize %codes, %scales, %zero          %words = graph.constant : tensor<..xi32, #loop.layout<..>>
    %w = graph.transpose (graph.reshape %d)        ->     %s = graph.cast %half_scales
    %y = graph.matmul %x, %w                              %y = graph.blocked_matmul (graph.reshape %x), %words, %s, ..

The stored form depends only on the weights and the instruction set. So a table that is also a product's matrix, and
entry points that have different numbers of rows, all get the same constants, which a package holds once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from ...algebra.codes import BFLOAT16_SHIFT, WORD_BITS, in_sixteen_bits, pack_words
from ...algebra.streams import streamed_layout
from ...dialects.common.attributes import with_layout
from ...dialects.common.locations import node_names
from ...dialects.common.module import HALF_WEIGHTS, add_notice, target_of
from ...dialects.common.numbers import Blob
from ...dialects.common.tensors import Array, bounds_of, dtype_of, is_open, rank_of, shape_of, sizes_of
from ...dialects.graph import (
    BitcastOp,
    CastOp,
    ConstantOp,
    DequantizeOp,
    GatherOp,
    GraphBuilder,
    MatmulOp,
    Primitive,
    ViewOp,
    constant_value,
)
from ...dialects.graph.blocked import INT8_ACTIVATIONS, BlockedMatmulOp
from ...targets.cpu import Cpu
from ..goals import Goal
from ..rewriting import rewrite_compiled_stages, unfused_stages
from .matrices import QuantizedMatrix, float_matrix, is_same_matrix, picks_rows, quantized_matrix

FEW_ROWS = 2
"""A product with no more rows waits for memory, not for arithmetic."""
MANY_ROWS = 64
"""A product that always has so many hides the reading of its weights behind its arithmetic."""
NOTED_ELEMENTS = 1 << 16


class _Storing:
    """Builds, before one op, the stored form of its weights and the ops that read that."""

    def __init__(self, op: Operation, cpu: Cpu):
        self.build, self.cpu = GraphBuilder(Builder(InsertPoint.before(op)), op.location), cpu

    def streamed(self, array: Array, axis: int) -> SSAValue:
        """A constant whose vectors lie along an axis. One that is all one number needs no memory."""
        blob = Blob.of(array)
        if blob.splat is not None:
            return self.build.constant(array)
        layout = streamed_layout(array.shape, axis, self.cpu.isa.float_lanes, self.cpu.streams)
        return self.build.insert(ConstantOp(blob, with_layout(ConstantOp(blob).result, layout)))[0]

    def narrowed(self, floats: Array) -> Array:
        """The numbers in 16 bits if that is exact, else as they are."""
        halves = in_sixteen_bits(floats, self.cpu.isa.converts_float16) if floats.dtype == np.float32 else None
        return floats if halves is None else halves

    def widened(self, stored: SSAValue, dtype: np.dtype[np.generic]) -> SSAValue:
        """The floats that `narrowed` was given."""
        build = self.build
        if dtype_of(stored) != np.uint16:
            return build.cast(stored, dtype)
        return build.add(BitcastOp(build.apply("shift_left", build.cast(stored, np.int32), BFLOAT16_SHIFT), dtype))

    def parts(self, matrix: QuantizedMatrix) -> tuple[SSAValue, SSAValue, SSAValue]:
        """The words, the scales and the zero points, as they are stored."""
        zeros = matrix.zeros.astype(np.uint8 if 0 <= matrix.zeros.min() <= matrix.zeros.max() < 2**8 else np.int16)
        arrays = pack_words(matrix.codes, matrix.bits), self.narrowed(matrix.scales), zeros
        words, scales, zeros = (self.streamed(array, 0) for array in arrays)
        return words, scales, zeros

    def swapped(self, x: SSAValue) -> SSAValue:
        """The tensor with its last two axes transposed."""
        *batch, rows, columns = range(rank_of(x))
        return self.build.transpose(x, (*batch, columns, rows))

    def blocked_product(self, input: SSAValue, matrix: QuantizedMatrix) -> SSAValue:
        build, (*rows, _), groups = self.build, sizes_of(input), matrix.codes.shape[1:]
        spare = [*(0 for _ in rows), prod(groups) - bounds_of(input)[-1]]
        x = build.pad(build.cast(input, np.float32), [0] * len(spare), spare)
        words, scales, zeros = self.parts(matrix)
        scales, zeros = self.widened(scales, np.dtype(np.float32)), build.cast(zeros, np.float32)
        product = BlockedMatmulOp(build.reshape(x, (*rows, *groups)), words, scales, zeros, matrix.bits)
        if matrix.permits_int8:
            product.attributes[INT8_ACTIVATIONS] = UnitAttr()
        return build.cast(build.add(product), dtype_of(input))

    def blocked_rows(self, op: GatherOp, matrix: QuantizedMatrix) -> SSAValue:
        """Gather the rows' words, and dequantize only those."""
        build, (*picked, _), (_, blocks, groups, size) = self.build, op.result_sizes, matrix.codes.shape

        def rows_of(table: SSAValue, shape: tuple[int, ...]) -> SSAValue:
            data = build.reshape(table, (*(1 for _ in picked[1:]), len(matrix.codes), *shape))
            return build.gather(data, build.reshape(op.indices, (*picked, *(1 for _ in shape))), op.axis.data)

        words, scales, zeros = self.parts(matrix)
        shifts = np.arange(0, WORD_BITS, matrix.bits)[:, None]
        fields = build.apply("shift_right", rows_of(words, (blocks, groups, 1, shape_of(words)[-1])), shifts)
        codes = build.apply("and", fields, 2**matrix.bits - 1)
        steps = build.apply("sub", codes, build.cast(rows_of(zeros, (blocks, 1, 1, 1)), np.int32))
        scales = self.widened(rows_of(scales, (blocks, 1, 1, 1)), np.dtype(np.float32))
        values = build.cast(build.apply("mul", build.cast(steps, np.float32), scales), dtype_of(op.result))
        whole = build.reshape(values, (*picked, blocks * groups * size))
        return build.slice_axis(whole, len(picked), range(bounds_of(op.result)[-1]))

    def float_product(self, op: MatmulOp, stored: Array) -> SSAValue:
        weights = self.widened(self.streamed(stored, 1), dtype_of(op.result))
        return self.build.reshape(self.build.matmul(op.lhs, weights), op.result_sizes)

    def float_rows(self, op: GatherOp, stored: Array, is_shared: bool) -> SSAValue:
        """A shared table is stored as a product would have it: transposed, and in streams."""
        build = self.build
        table = build.transpose(self.streamed(stored.T, 1), (1, 0)) if is_shared else build.constant(stored)
        rows = build.gather(build.reshape(table, shape_of(op.data)), op.indices, op.axis.data)
        return self.widened(rows, dtype_of(op.result))


def _narrow_quantized(products: list[MatmulOp], gathers: list[GatherOp], cpu: Cpu) -> None:
    for product in products:
        storing = _Storing(product, cpu)
        if (matrix := quantized_matrix(product.rhs, -2)) is not None:
            result = storing.blocked_product(product.lhs, matrix)
        elif (matrix := quantized_matrix(product.lhs, -1)) is not None:
            result = storing.swapped(storing.blocked_product(storing.swapped(product.rhs), matrix))
        else:
            continue
        product.result.replace_all_uses_with(storing.build.reshape(result, product.result_sizes))
    for gather in gathers:
        if (matrix := quantized_matrix(gather.data, -1)) is not None:
            gather.result.replace_all_uses_with(_Storing(gather, cpu).blocked_rows(gather, matrix))


def _has_many_rows(product: MatmulOp) -> bool:
    return not is_open(product.result) and prod(product.shape[:-1]) >= MANY_ROWS


def _narrow_floats(products: list[MatmulOp], gathers: list[GatherOp], module: ModuleOp, goal: Goal) -> None:
    cpu, has_entries = target_of(module).cpu, "afe.entry" in module.attributes
    may_stay_wide = goal.may_enlarge_weights(cpu.isa) and HALF_WEIGHTS not in module.attributes
    matrices = {op: array for op in products if (array := float_matrix(op.rhs)) is not None}
    tables = {op: array for op in gathers if (array := float_matrix(op.data)) is not None}
    tied = {
        op
        for a, table in tables.items()
        for b, weights in matrices.items()
        if is_same_matrix(table, weights.T)
        for op in (a, b)
    }
    of_vectors = {op for op in matrices if prod(bounds_of(op.result)[:-1]) <= FEW_ROWS}
    if sum(matrices[op].nbytes for op in of_vectors) <= cpu.l2_bytes * cpu.costs.l3_size:
        of_vectors.clear()  # They stay in the last cache.

    for product, weights in matrices.items():
        is_shared = has_entries or product in tied
        if may_stay_wide and not is_shared and _has_many_rows(product):
            continue
        storing = _Storing(product, cpu)
        stored = storing.narrowed(weights)
        if stored is not weights or is_shared or product in of_vectors:
            product.result.replace_all_uses_with(storing.float_product(product, stored))
    for gather, table in tables.items():
        storing, is_shared = _Storing(gather, cpu), gather in tied
        stored = storing.narrowed(table)
        if stored is not table or is_shared:
            gather.result.replace_all_uses_with(storing.float_rows(gather, stored, is_shared))


def _is_large_and_quantized(value: SSAValue) -> bool:
    """Whether a value is a view of many bytes that are dequantized from a constant."""
    while isinstance(value.owner, ViewOp | CastOp):
        value = value.owner.input
    codes = constant_value(value.owner.input) if isinstance(value.owner, DequantizeOp) else None
    return codes is not None and codes.itemsize == 1 and codes.size >= NOTED_ELEMENTS


def _note_widened(module: ModuleOp, readers: Sequence[Primitive]) -> None:
    """Tell the user of the products and gathers whose weights will not stay narrow."""
    left = [op for op in readers if op.result.uses and any(map(_is_large_and_quantized, op.inputs))]
    if left:
        nodes = list(dict.fromkeys(name for op in left for name in node_names(op))) or [left[0].name]
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        add_notice(
            module,
            f"the quantized weights of {nodes[0]}{more} become floats. To stay narrow, they must be one matrix, "
            "with a scale for each output or for blocks along the depth that are a multiple of 8",
        )


@dataclass(frozen=True)
class NarrowWeightsPass(ModulePass):
    name = "narrow-weights"

    optimize: str = "speed"
    """With "size", floats are narrowed however many rows they multiply."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = target_of(op).cpu
        ops = [inner for stage in unfused_stages(op) for inner in stage.walk()]
        products = [inner for inner in ops if isinstance(inner, MatmulOp)]
        gathers = [inner for inner in ops if isinstance(inner, GatherOp) and picks_rows(inner)]
        _narrow_quantized(products, gathers, cpu)
        _note_widened(op, [*products, *gathers])
        _narrow_floats(products, gathers, op, Goal.named(self.optimize))
        if any(not inner.result.uses for inner in (*products, *gathers)):
            rewrite_compiled_stages(op)  # drops what was replaced
