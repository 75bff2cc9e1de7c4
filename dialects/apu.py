"""The apu dialect: what runs on the application processor."""

from abc import ABC
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects.builtin import MemRefType, VectorType
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, var_operand_def

from ..algebra.sizes import value_at
from ..algebra.space import PAIR
from ..targets.backend import Backend
from ..targets.cpu import DOT_BYTES, DOT_PRODUCTS, LEAST_PACKED_LANES, PACKED_TYPES
from .common.interfaces import Machine
from .common.numbers import IntAttr, SizeAttr, WordAttr
from .common.tensors import dtype_of, require, shape_of, size_of
from .kernel import CompiledStageOp, KernelOp
from .loop import INDEX, AccessOp, LowOp
from .loop.buffer import require_callee


@irdl_op_definition
class ApuKernelOp(KernelOp):
    """Ops that are computed together, by one loop nest on the application processor."""

    name = "apu.kernel"


@irdl_op_definition
class ApuStageOp(CompiledStageOp):
    """A part of the model that is compiled for the application processor."""

    name = "apu.stage"
    BACKEND: ClassVar[Backend] = Backend.APU
    KERNEL: ClassVar[type[KernelOp]] = ApuKernelOp


@irdl_op_definition
class ParallelOp(LowOp):
    """Calls a kernel function on some buffers, once for each block, on any threads, and waits for them all.

    apu.parallel %x, %w, %y kernel conv_9c1e blocks 8 stage 1
    """

    name = "apu.parallel"
    buffers = var_operand_def(MemRefType)
    kernel = prop_def(WordAttr)
    blocks = prop_def(SizeAttr)
    stage = prop_def(IntAttr)

    def check(self) -> None:
        require_callee(self, self.kernel.data, [INDEX, *self.operand_types])

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        for block in range(value_at(self.blocks.data, machine.sizes)):
            machine.call(self.kernel.data, [block, *operands])
        return ()


@irdl_op_definition
class FlushDenormalsOp(LowOp):
    """Lets the rest of the function take floats under 1.2e-38 for zero. x86 is a hundred times slower on them."""

    name = "apu.flush_denormals"

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return ()


@irdl_op_definition
class LoadPackedOp(AccessOp):
    """Reads four neighbouring bytes, or two words, as one 32-bit integer: a scalar, or one in each lane."""

    name = "apu.load_packed"
    result = result_def()

    def check(self) -> None:
        fits = dtype_of(self.buffer).itemsize < DOT_BYTES and dtype_of(self.result) == np.int32
        require(fits and self.stride is None and self.first is None, "it reads whole groups of bytes into i32")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        buffer, start = operands[0], self.position(operands)
        count = size_of(self.result) * DOT_BYTES // buffer.itemsize
        groups = buffer[start : start + count].copy().view(np.int32)
        return (groups.reshape(shape_of(self.result)),)


@irdl_op_definition
class LoadPairOp(AccessOp):
    """Reads two neighbouring floats into each two lanes of a vector."""

    name = "apu.load_pair"
    result = result_def(VectorType)

    @property
    def reach(self) -> tuple[int, int]:
        return 0, PAIR - 1

    def check(self) -> None:
        fits = dtype_of(self.buffer) == dtype_of(self.result) == np.float32 and size_of(self.result) >= 2 * PAIR
        require(fits and self.stride is None and self.first is None, "it fills a vector of four or more f32")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return (np.resize(operands[0][self.places(operands, PAIR)], size_of(self.result)),)


@irdl_op_definition
class AddPairsOp(LowOp):
    """Adds each two neighbouring lanes of a vector of floats, into a vector half as long."""

    name = "apu.add_pairs"
    vector = operand_def(VectorType)
    result = result_def(VectorType)

    def check(self) -> None:
        fits = dtype_of(self.vector) == dtype_of(self.result) == np.float32
        require(fits and size_of(self.vector) == PAIR * size_of(self.result), "it takes f32, and gives half as many")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        with np.errstate(all="ignore"):
            return (operands[0][::PAIR] + operands[0][1::PAIR],)


class ConvertingAccessOp(AccessOp, ABC):
    """Moves a whole vector of i32 from or to neighbouring integers that are narrower."""

    @property
    def reach(self) -> tuple[int, int]:
        return 0, self.lanes - 1

    def check(self) -> None:
        narrow = dtype_of(self.buffer)
        fits = narrow.kind in "iu" and narrow.itemsize < DOT_BYTES and dtype_of(self.value) == np.int32
        require(fits and self.stride is None and self.first is None, "it converts whole vectors of i32")


@irdl_op_definition
class LoadWidenedOp(ConvertingAccessOp):
    """Reads a narrow integer into each 32-bit lane."""

    name = "apu.load_widened"
    result = result_def(VectorType)

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        return (operands[0][self.places(operands)].astype(np.int32),)


@irdl_op_definition
class StoreNarrowedOp(ConvertingAccessOp):
    """Writes the low bits of each 32-bit lane."""

    name = "apu.store_narrowed"
    buffer = operand_def(MemRefType)  # Again, since xDSL puts a subclass's operands first.
    stored = operand_def(VectorType)

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        operands[0][self.places(operands)] = operands[1].astype(operands[0].dtype)
        return ()


@irdl_op_definition
class PackOp(LowOp):
    """Clamps some vectors of i32 to a narrower type, and puts them in one vector with as many bytes as each had.

    They follow one another, or with `interleaving`, which is their number, their lanes take turns.
    What the remaining lanes hold is left open.

    %p = apu.pack %a, %b, %c, %d : vector<32xui8>
    """

    name = "apu.pack"
    vectors = var_operand_def(VectorType)
    result = result_def(VectorType)
    interleaving = opt_prop_def(IntAttr)

    def check(self) -> None:
        dtype, count = dtype_of(self.result), len(self.vectors)
        require(dtype.name in PACKED_TYPES, f"it packs to {', '.join(PACKED_TYPES)}")
        most = DOT_BYTES // dtype.itemsize
        require(1 <= count <= most, f"it takes from 1 to {most} vectors")
        fits = all(dtype_of(each) == np.int32 and size_of(each) * most == size_of(self.result) for each in self.vectors)
        require(fits, "each vector must be of i32, with as many bytes as the result")
        require(size_of(self.vectors[0]) >= LEAST_PACKED_LANES, f"each must have {LEAST_PACKED_LANES} lanes or more")
        if self.interleaving is not None:
            require(self.interleaving.data == count and dtype.itemsize == 1, "it interleaves all its vectors, as bytes")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        result = np.zeros(size_of(self.result), dtype_of(self.result))
        lanes, limits = np.stack(operands, 0 if self.interleaving is None else 1).ravel(), np.iinfo(result.dtype)
        result[: lanes.size] = lanes.clip(limits.min, limits.max)
        return (result,)


@irdl_op_definition
class DotOp(LowOp):
    """Adds to each lane of `sums` the products of the bytes or words in that lane of the other two operands.

    `using` names one of the dot products in `targets/cpu.py`. The sum is exact, unless that one saturates pairs
    or sums in halves.
    A scalar sum gets all the products, and its factors may then be vectors of bytes.
    """

    name = "apu.dot"
    sums = operand_def()
    activations = operand_def()
    weights = operand_def()
    result = result_def()
    using = prop_def(WordAttr)

    def check(self) -> None:
        require(self.using.data in DOT_PRODUCTS, f"there is no dot product {self.using.data}")
        is_sum = self.sums.type == self.result.type and dtype_of(self.result) == np.int32
        size = size_of(self.result) * DOT_PRODUCTS[self.using.data].group_bytes
        sizes = {size_of(factor) * dtype_of(factor).itemsize for factor in (self.activations, self.weights)}
        require(is_sum and sizes == {size}, f"the sums and the result must be i32, and each factor {size} bytes")

    def execute(self, machine: Machine, *operands: Any) -> Sequence[Any]:
        sums, activations, weights = map(np.atleast_1d, operands)
        dot = DOT_PRODUCTS[self.using.data]
        products = activations.view(dot.activations).astype(np.int64) * weights.view(dot.weights)
        pairs = products.reshape(len(sums), -1, 2).sum(2)
        if dot.saturates_pairs:
            pairs = pairs.clip(np.iinfo(np.int16).min, np.iinfo(np.int16).max)
        if dot.sums_halves:
            halves = np.ascontiguousarray(sums).view(np.int16) + pairs.reshape(-1).astype(np.int16)
            return (halves.view(np.int32).reshape(shape_of(self.result)),)
        return ((sums + pairs.sum(1).astype(np.int32)).reshape(shape_of(self.result)),)


Apu = Dialect(
    "apu",
    [
        ApuStageOp,
        ApuKernelOp,
        ParallelOp,
        FlushDenormalsOp,
        LoadPackedOp,
        LoadPairOp,
        AddPairsOp,
        LoadWidenedOp,
        StoreNarrowedOp,
        PackOp,
        DotOp,
    ],
)
