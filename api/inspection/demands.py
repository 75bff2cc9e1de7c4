"""What one launch asks of a CPU: its arithmetic, the bytes that it touches, and its estimated cycles."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import log2, prod
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...algebra.sizes import Size, dims_in, typical_values, value_at
from ...algebra.space import Apply, Formula, Read, Space, at_typical_size, dot_factors, reads
from ...dialects.common.module import target_of
from ...dialects.common.tensors import dtype_of, sizes_of
from ...dialects.graph import ArgsortOp, ConstantOp, OrderedOp, ScatterOp, StageOp
from ...dialects.kernel import CompiledStageOp, KernelOp
from ...mapping.cpu.parts import Part
from ...mapping.cpu.problem import Problem, periods_of
from ...mapping.cpu.register_choices import register_tiles
from ...mapping.cpu.registers import compute_cycles
from ...mapping.cpu.search import best_mapping
from ...mapping.cpu.vectors import lanes_of
from ...passes.rewriting import stages
from ...passes.schedule.map_loops import problem_of
from ...targets.cpu import Cpu

Launched = KernelOp | OrderedOp
CALL_CYCLES = 200
DIVIDING_CYCLES = 2
"""Finding an element whose index is a quotient or a remainder, as in a Tile."""
SORTING_CYCLES = 4
"""For each element, and each level of the heap that it may go through."""


def launched_ops(stage: StageOp) -> Iterator[Launched]:
    """The ops of a compiled stage that become one launch each, in order."""
    for op in stage.walk():
        if isinstance(op, Launched) and not isinstance(op.parent_op(), KernelOp):
            yield op


@dataclass(frozen=True)
class Demand:
    """The least that a launch must do. What a fused kernel computes twice, at its tiles' edges, counts once."""

    operations: int
    """Scalar arithmetic, in which a multiply-add counts as two."""
    multiply_adds: float
    """The vector multiply-adds in float32 that take as long as that arithmetic, each at its peak."""
    weight_bytes: int
    tensor_bytes: int
    """Of its other operands, as far as it reads them, and of its result."""


class Analyst:
    """Works out a module's demands and estimates at some values of its dims. The others have their typical ones."""

    def __init__(self, module: ModuleOp, dims: Mapping[str, int]):
        self.cpu, self.dims = target_of(module).cpu, dims
        compiled = (stage for stage in stages(module) if isinstance(stage, CompiledStageOp))
        self.demands = {op: self._demand(op) for stage in compiled for op in launched_ops(stage)}
        weight_bytes = sum(demand.weight_bytes for demand in self.demands.values())
        self.run_bytes = weight_bytes + max((demand.tensor_bytes for demand in self.demands.values()), default=0)
        """What goes through the caches between two uses of a weight. Any other tensor has just been written."""

    def _size(self, size: Size) -> int:
        return value_at(size, typical_values(dims_in([size])) | dict(self.dims))

    def _elements(self, value: SSAValue) -> int:
        return prod(map(self._size, sizes_of(value)))

    def _bytes(self, value: SSAValue) -> int:
        return self._elements(value) * dtype_of(value).itemsize

    def knows_sizes_of(self, op: Launched) -> bool:
        return all(dim.name in self.dims for value in (*op.inputs, *op.results) for dim in dims_in(sizes_of(value)))

    def _demand(self, op: Launched) -> Demand:
        operations, multiply_adds, touched = 0, 0.0, Counter[SSAValue]()
        for kernel in _kernels(op):
            space = at_typical_size(kernel.space(), self._size)
            own_operations, own_multiply_adds = _arithmetic(space, self.cpu)
            operations, multiply_adds = operations + own_operations, multiply_adds + own_multiply_adds
            for read in space.reads:
                touched[cast(SSAValue, read.operand)] += _elements_read(read, space) * read.dtype.itemsize
        if isinstance(op, OrderedOp):
            touched.update({value: self._bytes(value) for value in op.inputs})
        return Demand(operations, multiply_adds, *self._weights_and_tensors(op, touched))

    def _weights_and_tensors(self, op: Launched, touched: Mapping[SSAValue, int]) -> tuple[int, int]:
        """The bytes of each, given how many its reads take of each operand."""
        sizes = {value: min(touched[value], self._bytes(value)) for value in op.inputs}
        weight_bytes = sum(size for value, size in sizes.items() if isinstance(value.owner, ConstantOp))
        return weight_bytes, sum(sizes.values()) - weight_bytes + self._bytes(op.results[0])

    def cycles(self, op: Launched) -> float:
        """The estimate for one thread.

        A reduction is priced by the mapper, as if nothing were fused with it. For the rest the mapper only ranks loops,
        and leaves out what none of them changes, such as the cache that the data is in. So they are priced here.
        """
        costs, demand = self.cpu.costs, self.demands[op]
        working, reducing, lines = 0.0, 0.0, Counter[SSAValue]()
        for kernel in _kernels(op):
            space, problem = kernel.space(), problem_of(kernel, self.cpu)
            scale = _points(at_typical_size(space, self._size)) / max(1, _points(at_typical_size(space)))
            if space.reduction:
                reducing += best_mapping(problem, is_threaded=False).cycles * scale
                continue
            working += _instruction_cycles(at_typical_size(space), problem) * scale
            for read, access in zip(space.reads, problem.accesses, strict=False):
                lines[cast(SSAValue, read.operand)] += round(access.total_bytes * scale)
        if reducing:
            return reducing + working
        if isinstance(op, OrderedOp):
            working, moving = self._ordered_cycles(op), self._moving_cycles(demand.weight_bytes, demand.tensor_bytes)
        else:
            moving = self._moving_cycles(*self._weights_and_tensors(op, lines))
        moving += self._bytes(op.results[0]) / costs.l1_bytes_per_cycle  # A line is fetched before it is written.
        return max(working, moving) + min(working, moving) * costs.overlap_exposed_share + CALL_CYCLES

    def _moving_cycles(self, weight_bytes: int, tensor_bytes: int) -> float:
        cpu, costs = self.cpu, self.cpu.costs

        def cycles_a_byte(in_use: int, from_memory: float) -> float:
            if in_use <= cpu.l2_bytes * costs.usable_share:
                return 1 / costs.l1_bytes_per_cycle
            return 1 / costs.l2_bytes_per_cycle if in_use <= cpu.l2_bytes * costs.l3_size else from_memory

        weights = weight_bytes * cycles_a_byte(self.run_bytes, 1 / costs.memory_bytes_per_cycle)
        return weights + tensor_bytes * cycles_a_byte(tensor_bytes, costs.memory_cycles_per_byte)

    def _ordered_cycles(self, op: OrderedOp) -> float:
        """Its elements are visited one by one, unless they make whole rows."""
        costs = self.cpu.costs
        if isinstance(op, ScatterOp):
            return self._elements(op.indices) * costs.gathered_lane_slots
        elements, axis = self._elements(op.inputs[0]), op.axis.data
        if isinstance(op, ArgsortOp):
            return elements * SORTING_CYCLES * log2(2 + self._size(sizes_of(op.result)[axis]))
        row = prod(map(self._size, sizes_of(op.result)[axis + 1 :]))
        return elements / max(1, min(row, self.cpu.isa.float_lanes)) * costs.latency_cycles


def _kernels(op: Operation) -> list[KernelOp]:
    """A kernel and the producers that are fused into it."""
    return [part for part in op.walk() if isinstance(part, KernelOp) and part.mapping is not None]


def _instruction_cycles(space: Space, problem: Problem) -> float:
    """The cycles of a space without a reduction, if all its data is in the first cache."""
    if problem.periods:  # a transform, whose elements share most of their arithmetic
        part = Part(space, None, problem.cpu)
        return part.arithmetic(part.shape)
    cycles = min(compute_cycles(problem, tile) for tile in register_tiles(problem))
    if problem.parallel:
        last, _ = problem.parallel[-1]
        dividing = sum(access.offset.stride(last) is None for access in problem.accesses)
        cycles += dividing * _points(space) * DIVIDING_CYCLES
    return cycles


def _points(space: Space) -> int:
    return prod(space.sizes.values())


def _elements_read(read: Read, space: Space) -> int:
    """At most how many elements of its operand a read takes."""
    along_axes = prod(min(index.high - index.low + 1, prod(index.variables.values())) for index in read.indices)
    return min(along_axes, _points(space) * (space.partial_sum.size if space.partial_sum else 1))


def _arithmetic(space: Space, cpu: Cpu) -> tuple[int, float]:
    """A space's `operations` and `multiply_adds`, as a `Demand` has them."""
    elements, lanes = prod(space.parallel.values()), lanes_of(space, cpu.isa)
    operations, slots = _operations(space.body), _slots(space.body, cpu)
    if space.reduction is None:
        # A transform's elements share most of their arithmetic: each takes about one operation for each plane.
        most = max(periods_of(space).values(), default=operations)
        return elements * min(operations, most), elements / lanes * slots * min(1, most / max(1, operations))

    term, steps = space.reduction.body, prod(space.reduced.values())
    step_operations, step_slots = _operations(term) + 1, _slots(term, cpu) + 0.5  # The last combines the terms.
    if factors := dot_factors(space.reduction):
        step_slots = cpu.work_per_product(factors[0].dtype.itemsize)
    elif inner := space.partial_sum:
        products = inner.size * len(inner.terms) * max(read.dtype.itemsize for read in reads(inner))
        step_operations, step_slots = 2 * products, products * cpu.work_per_product(1)
    operations += steps * step_operations - _operations(term)
    slots += steps * step_slots - _slots(term, cpu)
    return elements * operations, elements / lanes * slots


def _functions(formula: Formula) -> list[str]:
    return [node.function for node in formula.walk() if isinstance(node, Apply) and "cast" not in node.function]


def _operations(formula: Formula) -> int:
    return len(_functions(formula))


def _slots(formula: Formula, cpu: Cpu) -> float:
    """A multiply-add does two simple operations, so each counts half. A slow one counts half its instructions."""
    return sum(map(cpu.costs.slots, _functions(formula))) / 2
