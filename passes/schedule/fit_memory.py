"""Choosing the kernels to fuse by tiles, and their tiles, so that a stage fits a limit on memory.

A fused producer's result is never whole, at the price of computing its halo again. The sizes here foresee those of
`plan-memory`, which has the last word. They may fall short for a box that is whole along an open axis.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import Operation, SSAValue

from ...algebra.memory import Life, arena_size, live_bytes, plan
from ...algebra.regions import tile_layout
from ...algebra.space import at_typical_size
from ...dialects.common.interfaces import free_values
from ...dialects.common.tensors import dtype_of, room_of
from ...dialects.graph import ConcatOp, ConstantOp, PadOp, ReshapeOp, yielded
from ...dialects.kernel import CompiledStageOp, KernelOp
from ...mapping.cpu.fusion import FusedTiling, best_tiling, every_tiling, tiling_with
from ...mapping.cpu.parts import Part
from ...mapping.cpu.segments import Segment, memory_of, quickest_cover, smallest_cover
from ...targets.cpu import Cpu
from .clusters import MAX_PRODUCERS, Cluster, pads_of, readers_of


def _home(value: SSAValue) -> SSAValue:
    """The tensor whose buffer holds a value: the whole that it is computed into, or what it is a view of."""
    if isinstance(value.owner, KernelOp | PadOp | ConcatOp):
        for use in value.uses:
            if isinstance(use.operation, PadOp | ConcatOp) and use.operation.parent is value.owner.parent:
                return _home(use.operation.result)
    return _home(value.owner.input) if isinstance(value.owner, ReshapeOp) else value


def _callers_tensors(stage: CompiledStageOp) -> Iterator[SSAValue]:
    """The stage's arguments and results that take no room in the arena, as no other compiled stage has them."""
    for outer, inner in zip(stage.inputs, stage.graph.block.args, strict=True):
        if not isinstance(outer.owner, CompiledStageOp):
            yield inner
    for outer, inner in zip(stage.results, yielded(stage.graph), strict=True):
        if not all(isinstance(use.operation, CompiledStageOp) for use in outer.uses):
            yield _home(inner)


def _planned_bytes(lives: Sequence[Life]) -> int:
    return arena_size(lives, plan(lives))


class _StageMemory:
    """The memory that a stage needs, for any choice of clusters. Its steps are the ops that compute something."""

    def __init__(self, stage: CompiledStageOp, cpu: Cpu):
        self.cpu = cpu
        *ops, _ = stage.graph.block.ops
        self.steps = [op for op in ops if not isinstance(op, ConstantOp | PadOp | ConcatOp | ReshapeOp)]
        self.positions = {op: position for position, op in enumerate(self.steps)}
        kernels = [op for op in self.steps if isinstance(op, KernelOp)]
        spaces = {kernel: at_typical_size(kernel.space(as_if_fused=True)) for kernel in kernels}
        self.parts = {kernel: Part(space, kernel.result, cpu) for kernel, space in spaces.items()}

        outside = set(_callers_tensors(stage))
        self.users: dict[SSAValue, list[Operation]] = {}
        """The steps that write or read each buffer of the arena."""
        for op in self.steps:
            for home in map(_home, (*free_values([op]), *op.results)):
                if home not in outside and not isinstance(home.owner, ConstantOp):
                    self.users.setdefault(home, []).append(op)

    def lives(self, clusters: Sequence[Sequence[KernelOp]]) -> list[Life]:
        """The arena's buffers, when each cluster runs at the step of its root."""
        positions = self.positions | {member: self.positions[group[-1]] for group in clusters for member in group}
        tiled = {_home(producer.result) for group in clusters for producer in group[:-1]}
        lives: list[Life] = []
        for home, users in self.users.items():
            if home not in tiled:
                steps = [positions[user] for user in users]
                lives.append(Life(room_of(home) * dtype_of(home).itemsize, min(steps), max(steps)))
        return lives

    def scratch(self, kernels: Sequence[KernelOp], tiling: FusedTiling) -> int:
        """The bytes for the boxes of a cluster's producers, but for those that lie on the stack."""
        lives: list[Life] = []
        for position, producer in enumerate(kernels[:-1]):
            shape = [span.extent for span in tiling.boxes[producer.result]]
            for pad in pads_of(producer):
                shape = [sum(parts) for parts in zip(pad.before.data, shape, pad.after.data, strict=True)]
            itemsize = dtype_of(producer.result).itemsize
            if (size := tile_layout(shape, itemsize).span * itemsize) > self.cpu.isa.stack_bytes:
                first, last = position, max(map(kernels.index, readers_of(producer)))
                if tiling.carry is not None and producer.result in (*tiling.carry.axes, *tiling.carry.shared):
                    first, last = 0, len(kernels) - 1
                lives.append(Life(size, first, last))
        return _planned_bytes(lives)

    def total(self, clusters: Sequence[Cluster]) -> int:
        """The arena and the scratch together."""
        scratch = 0
        for cluster in clusters:
            *producers, root = (self.parts[kernel] for kernel in cluster.kernels)
            if not producers:
                continue
            if cluster.tile is None:
                tiling = best_tiling(root, producers, self.cpu)
            else:
                tiling = tiling_with(root, producers, cluster.tile, self.cpu)
            scratch = max(scratch, self.scratch(cluster.kernels, tiling))
        return _planned_bytes(self.lives([cluster.kernels for cluster in clusters])) + scratch

    def segments(self) -> Iterator[Segment]:
        """Each step alone, and each tiling of each run of kernels in which only the last one's result is kept."""
        unfused = dict(enumerate(live_bytes(self.lives([]))))
        for last, op in enumerate(self.steps):
            alone = self.parts[op].alone + self.parts[op].round_trip if isinstance(op, KernelOp) else 0
            yield Segment(last, last, unfused.get(last, 0), cycles=alone)
            for kernels in self._runs_ending_at(last):
                arena = sum(life.aligned_size for life in self.lives([kernels]) if life.first <= last <= life.last)
                *producers, root = (self.parts[kernel] for kernel in kernels)
                for tiling in every_tiling(root, producers, self.cpu):
                    scratch, cycles = self.scratch(kernels, tiling), tiling.cycles + root.round_trip
                    yield Segment(last - len(producers), last, arena, scratch, cycles, tiling.tile)

    def _runs_ending_at(self, last: int) -> Iterator[list[KernelOp]]:
        kernels: list[KernelOp] = []
        for op in reversed(self.steps[max(0, last - MAX_PRODUCERS) : last + 1]):
            if not isinstance(op, KernelOp):
                return
            if kernels:
                readers = readers_of(op)
                if not readers or not set(readers) <= set(kernels):
                    return
                yield [op, *kernels]
            kernels.insert(0, op)

    def clusters(self, cover: Sequence[Segment]) -> list[Cluster]:
        clusters: list[Cluster] = []
        for segment in cover:
            kernels = tuple(op for op in self.steps[segment.first : segment.last + 1] if isinstance(op, KernelOp))
            if kernels:
                clusters.append(Cluster(kernels, segment.cycles, segment.tile))
        return clusters


def clusters_within(limit: int, quickest: list[Cluster], stage: CompiledStageOp, cpu: Cpu) -> list[Cluster]:
    """The `quickest` clusters if they fit; else the quickest that do; else those that come nearest."""
    memory = _StageMemory(stage, cpu)
    if not quickest or memory.total(quickest) <= limit:
        return quickest
    segments, allowed = list(memory.segments()), limit
    while (cover := quickest_cover(segments, allowed)) is not None:
        if memory.total(memory.clusters(cover)) <= limit:
            return memory.clusters(cover)
        allowed = memory_of(cover) - 1  # The gaps between its buffers took it over the limit.
    return min(quickest, memory.clusters(smallest_cover(segments)), key=memory.total)
