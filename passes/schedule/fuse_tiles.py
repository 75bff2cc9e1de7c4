"""Nest kernels in the kernel that reads them, where computing them a tile at a time is estimated to be quicker.

This is what keeps Winograd's planes, an expanded bottleneck, attention's scores and a softmax's rows in cache.
Under a limit on memory, it is also done where it is slower.

    %e = apu.kernel { graph.conv %x, %expand }          %y = apu.kernel {
    %p = graph.pad %e                            ->       %e = apu.kernel { graph.conv %x, %expand }
    %y = apu.kernel { graph.conv %p, %depthwise }         %p = graph.pad %e
                                                          graph.conv %p, %depthwise
                                                        }
"""

from dataclasses import dataclass
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...algebra.sizes import typical
from ...algebra.space import at_typical_size
from ...dialects.common.attributes import is_dense
from ...dialects.common.locations import fused_location
from ...dialects.common.module import add_notice, target_of
from ...dialects.common.numbers import IntsAttr
from ...dialects.common.tensors import bounds_of, dtype_of, is_open
from ...dialects.graph import ConstantOp, ElementwiseOp, MatmulOp
from ...dialects.graph.builder import is_streamed
from ...dialects.kernel import CompiledStageOp, KernelOp, value_of
from ...mapping.cpu.fusion import best_tiling
from ...mapping.cpu.parts import Part, shared_reads
from ...targets.cpu import ALIASING_BYTES, Cpu
from .clusters import MAX_PRODUCERS, TILE, Cluster, pads_of, readers_of
from .fit_memory import clusters_within
from .fuse import unpacks_weights
from .traversal import compiled_stages, kernels_in, tensor_blocks

MIN_COPIED = 64
"""The fewest rows, and the least depth, of a matmul that repay a copy of its right-hand matrix."""
MIN_WIDENED = 256
"""The fewest rows that repay widening 16-bit weights into memory, rather than in each register tile."""
ROUNDS = 2
"""How often each kernel is tried. A reader that has become part of a later kernel is cut along other dimensions."""


class _Clustering:
    """Starts with each kernel alone, and merges clusters greedily."""

    def __init__(self, kernels: list[KernelOp], cpu: Cpu):
        self.cpu = cpu
        self.order = {kernel: position for position, kernel in enumerate(kernels)}
        spaces = {kernel: at_typical_size(kernel.space(as_if_fused=True)) for kernel in kernels}
        self.parts = {kernel: Part(space, kernel.result, cpu) for kernel, space in spaces.items()}
        self.clusters = {kernel: Cluster((kernel,), self.parts[kernel].alone) for kernel in kernels}
        self._tried: set[frozenset[Cluster]] = set()

    def _closure(self, first: Cluster) -> list[Cluster]:
        """A cluster, its readers, and so on until only the last one's result is needed outside; or none."""
        found = [first]
        for position in range(MAX_PRODUCERS):
            if position > 0 and position == len(found) - 1:
                return found
            readers = readers_of(found[position].root)
            if not readers:
                break
            wider = {*found, *(self.clusters[reader] for reader in readers)}
            found = sorted(wider, key=lambda cluster: self.order[cluster.root])
        return []

    def _cycles_apart(self, clusters: list[Cluster]) -> float:
        """The cycles of clusters left unfused: their own, results' trips through memory, and shared operands' reads."""
        cycles = sum(cluster.cycles for cluster in clusters)
        cycles += sum(self.parts[cluster.root].round_trip for cluster in clusters[:-1])
        parts = [[self.parts[member] for member in cluster.kernels] for cluster in clusters]
        return cycles + shared_reads(parts, self.cpu)

    def _is_best_alone(self, kernel: KernelOp) -> bool:
        """Whether a kernel streams its weights, which tiles would read again, for a result that stays in cache.

        Or whether it is to widen them in tiles of its own.
        """
        part = self.parts[kernel]
        streams = part.space.reduction is not None and any(is_streamed(value_of(read)) for read in part.operands)
        return streams and (part.bytes <= self.cpu.l2_bytes or _widening_product(kernel) is not None)

    def try_merging(self, kernel: KernelOp) -> None:
        """Nest a kernel in its readers, if the estimate falls."""
        if self.clusters[kernel].root is not kernel:
            return
        clusters = self._closure(self.clusters[kernel])
        merged = sorted((member for cluster in clusters for member in cluster.kernels), key=self.order.__getitem__)
        if not 1 < len(merged) <= MAX_PRODUCERS + 1 or frozenset(clusters) in self._tried:
            return
        self._tried.add(frozenset(clusters))
        if any(map(self._is_best_alone, merged)):
            return
        *producers, root = (self.parts[member] for member in merged)
        has_open_size = any(is_open(member.result) for member in merged)
        tiling = best_tiling(root, producers, self.cpu, has_open_size)
        if tiling.held > self.cpu.l2_bytes and has_open_size:
            return  # It would gain only at sizes for which the last cache is too small, and lose at the others.
        if tiling.cycles < self._cycles_apart(clusters):
            self.clusters.update(dict.fromkeys(merged, Cluster(tuple(merged), tiling.cycles)))


def _clusters(kernels: list[KernelOp], cpu: Cpu) -> list[Cluster]:
    """Group kernels into the clusters that are estimated to gain by fusion.

    The largest results have the most to gain, and go first. Small ones gain only by sharing a large operand.
    """
    clustering = _Clustering(kernels, cpu)
    by_size = sorted(kernels, key=lambda kernel: clustering.parts[kernel].bytes)
    for _ in range(ROUNDS):
        for kernel in reversed(by_size):
            part = clustering.parts[kernel]
            if part.bytes > cpu.l1_bytes / 2 or part.operand_bytes(part.shape, ()) > cpu.l2_bytes / 2:
                clustering.try_merging(kernel)
    return list(dict.fromkeys(clustering.clusters.values()))


def _nest(clusters: list[Cluster], block: Block, cpu: Cpu) -> None:
    """Move each cluster's producers, with their pads, into its root."""
    for cluster in clusters:
        *producers, root = cluster.kernels
        nested: list[Operation] = [op for producer in producers for op in (producer, *pads_of(producer))]
        Rewriter.insert_op([block.detach_op(op) for op in nested], InsertPoint.at_start(root.body.block))
        root.location = fused_location(cluster.kernels)
        if producers and cluster.tile is not None:
            root.attributes[TILE] = IntsAttr.of(cluster.tile.get(name, 0) for name in root.dimensions)
        if not producers and cluster.tile is None and not cpu.isa.is_microcontroller:
            _copy_crowded_columns(root)
            _widen_weights_apart(root)


def _widening_product(kernel: KernelOp) -> MatmulOp | None:
    """The kernel's matmul, if that widens 16-bit weights for so many rows that it had better do so only once."""
    for op in kernel.body.block.ops:
        if isinstance(op, MatmulOp) and isinstance(op.rhs.owner, ElementwiseOp) and unpacks_weights(op.rhs.owner):
            return op if prod(map(typical, op.result_sizes[:-1])) >= MIN_WIDENED else None
    return None


def _widen_weights_apart(kernel: KernelOp) -> None:
    """Make the ops that widen a product's weights a producer, which does that a slice at a time."""
    if (product := _widening_product(kernel)) is None:
        return
    body, widening, value = kernel.body.block, list[Operation](), product.rhs
    while isinstance(op := value.owner, ElementwiseOp):
        widening.insert(0, op)
        value = op.inputs[0]
    producer = type(kernel)(Block([body.detach_op(op) for op in widening]), product.rhs)
    producer.location = product.location
    Rewriter.insert_op(producer, InsertPoint.at_start(body))
    product.operands = [product.lhs, producer.result]


def _copy_crowded_columns(kernel: KernelOp) -> None:
    """Copy a matmul's right-hand matrix a slice at a time, if its rows would share cache sets. Constants get packed."""
    for op in [op for op in kernel.body.block.ops if isinstance(op, MatmulOp)]:
        shape = bounds_of(op.result)
        is_data = op.rhs in kernel.inputs and not isinstance(op.rhs.owner, ConstantOp) and len(shape) == 2
        is_crowded = not is_open(op.rhs) and shape[-1] * dtype_of(op.rhs).itemsize % ALIASING_BYTES == 0
        if is_data and is_crowded and min(bounds_of(op.lhs)) >= MIN_COPIED:
            copy = type(kernel)(Block(), op.rhs)
            copy.location = op.location
            Rewriter.insert_op(copy, InsertPoint.at_start(kernel.body.block))
            op.operands = [op.lhs, copy.result]


def _is_settled(stage: CompiledStageOp) -> bool:
    """Whether this pass's choices have been made: some kernel is nested, has a layout or is mapped."""
    return any(op.producers or op.mapping is not None or not is_dense(op.result) for op in kernels_in(stage))


@dataclass(frozen=True)
class FuseTilesPass(ModulePass):
    name = "fuse-tiles"

    max_memory: int | None = None
    """Fuse so that the arena and one thread's scratch together have no more bytes, if that can be done."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = target_of(op).cpu
        for stage in compiled_stages(op):
            if _is_settled(stage):
                continue
            for block in tensor_blocks(stage):
                clusters = _clusters([inner for inner in block.ops if isinstance(inner, KernelOp)], cpu)
                if self.max_memory is not None and block is stage.graph.block:
                    clusters = clusters_within(self.max_memory, clusters, stage, cpu)
                if any(cluster.tile is not None for cluster in clusters):
                    add_notice(op, "to fit --max-memory, layers are computed a tile at a time, which is slower")
                _nest(clusters, block, cpu)
