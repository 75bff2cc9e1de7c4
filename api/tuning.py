"""Choosing mappings by measurement: the mapper's best few are built and timed, and the winner is remembered."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from ..algebra.schedule import Mapping
from ..codegen.cache import cached
from ..dialects.apu import ApuKernelOp, ApuStageOp
from ..dialects.common.attributes import MappingAttr, is_dense, is_open_anywhere
from ..dialects.common.interfaces import free_values
from ..dialects.common.locations import node_location
from ..dialects.common.module import make_module, target_of
from ..dialects.common.tensors import dtype_of, shape_of, tensor_type
from ..dialects.graph import ConstantOp, ContractionOp, YieldOp, constant_value
from ..dialects.kernel import KernelOp
from ..errors import TargetError
from ..mapping.cpu.access import Extents
from ..mapping.cpu.fusion import best_tiling, every_tiling
from ..mapping.cpu.parts import Part
from ..mapping.cpu.search import best_mapping, runners_up
from ..passes.rewriting import stages
from ..passes.schedule.clusters import TILE
from ..passes.schedule.map_loops import fused_mappings, problem_of
from ..runtime.arrays import random_feeds
from ..runtime.model import Model
from ..targets.cpu import Cpu
from ..targets.host import host_cpu

TRIED = 6
"""How many mappings of a kernel are timed, or how many sizes of its tiles if it has fused producers."""
TRIED_INSIDE = 3
"""How many mappings are then timed of each kernel that is fused."""
RUNS = 15
MARGIN = 0.98
"""A rival must be this much quicker than the mapper's choice, or it may only have been lucky."""

Build = Callable[[ModuleOp], Model]
Plan = tuple[Mapping, ...]
"""A mapping for each of a kernel's fused producers, and then its own."""


def tunable_kernels(module: ModuleOp) -> list[ApuKernelOp]:
    """Kernels with a convolution or a matrix product in them, that have no mapping yet and no open sizes."""
    kernels = [op for stage in stages(module) for op in stage.graph.block.ops if isinstance(op, ApuKernelOp)]
    kernels = [kernel for kernel in kernels if kernel.mapping is None and _has_product(kernel)]
    return [kernel for kernel in kernels if not any(map(is_open_anywhere, (kernel.result, *kernel.inputs)))]


def _has_product(kernel: ApuKernelOp) -> bool:
    return any(isinstance(op, ContractionOp) for op in kernel.walk())


def members(kernel: KernelOp) -> list[KernelOp]:
    """The kernels that a plan maps."""
    return [*kernel.producers, kernel]


def rival_tiles(kernel: KernelOp, cpu: Cpu) -> list[Extents]:
    """The other tiles that a kernel with fused producers could be cut into, the best estimates first."""
    *producers, root = (Part(member.space(), member.result, cpu) for member in members(kernel))
    chosen = best_tiling(root, producers, cpu).tile
    ranked = sorted(every_tiling(root, producers, cpu), key=lambda tiling: tiling.cycles)
    return [tiling.tile for tiling in ranked if tiling.tile != chosen]


def _follow(kernel: KernelOp, plan: Plan) -> None:
    kernel.attributes.pop(TILE, None)  # The mapping records the tiles.
    for member, mapping in zip(members(kernel), plan, strict=True):
        member.mapping = MappingAttr(mapping)


def _own_weights(kernel: KernelOp, number: int, body: Block) -> dict[SSAValue, SSAValue]:
    """Add the kernel's weights with their columns rotated. Equal ones would be shared, and cached by another plan."""
    own: dict[SSAValue, SSAValue] = {}
    for value in kernel.inputs:
        if (weights := constant_value(value)) is not None and weights.ndim > 1:
            rotated = ConstantOp(np.roll(weights, number, -1), value.type)
            body.add_op(rotated)
            own[value] = rotated.result
    return own


def measure(kernel: ApuKernelOp, plans: Sequence[Plan], build: Build) -> list[float]:
    """The kernel's median seconds under each plan. They take turns, in one model."""
    body, renamed = Block(), dict[SSAValue, SSAValue]()
    for value in free_values([kernel]):
        if isinstance(value.owner, ConstantOp):
            body.add_op(value.owner.clone(renamed))
            continue
        renamed[value] = body.insert_arg(tensor_type(shape_of(value), dtype_of(value)), len(body.args))
        if not is_dense(value):
            copy = ApuKernelOp(Block(), renamed[value], value.type)
            body.add_op(copy)
            renamed[value] = copy.result
    # The first to run finds its inputs in no cache, so it is not one of those that are compared.
    for number, plan in enumerate([plans[-1], *plans], -1):
        variant = kernel.clone(renamed | _own_weights(kernel, number, body))
        _follow(variant, plan)
        variant.location = node_location(str(number))
        body.add_op(variant)
    # Nothing reads the results, so they lie in the arena, as they would between two layers.
    body.add_op(YieldOp())

    main = Block(arg_types=body.arg_types)
    main.add_op(ApuStageOp(1, main.args, body))
    model = build(make_module(main, [], [f"x{number}" for number in range(len(main.args))], []))
    seconds = {timing.nodes: timing.seconds for timing in model.profile(random_feeds(model.inputs), RUNS)}
    return [seconds[(str(number),)] for number in range(len(plans))]


def tune_mappings(module: ModuleOp, build: Build, keeps_tiles: bool = False) -> None:
    """Give the module's kernels their mappings, just before `map-loops` would.

    `keeps_tiles` is for a limit on memory, which other sizes of fused tiles could pass.
    """
    cpu = target_of(module).cpu
    if replace(cpu, costs=host_cpu().costs) != host_cpu():
        raise TargetError("--tune measures on this machine, so the target's processor must be this one: use host")
    for kernel in tunable_kernels(module):
        if kernel.producers:
            plan = _quickest_fused(kernel, cpu, build, keeps_tiles or TILE in kernel.attributes)
        else:
            problem = problem_of(kernel, cpu)
            plans = [(mapping,) for mapping in (best_mapping(problem).mapping, *runners_up(problem)[: TRIED - 1])]
            plan = plans[_winner(kernel, cpu, plans, build)]
        _follow(kernel, plan)


def _quickest_fused(kernel: ApuKernelOp, cpu: Cpu, build: Build, keeps_tiles: bool) -> Plan:
    """Find the quickest tiles, and then each fused kernel's quickest mapping in those."""
    tiles = [None] if keeps_tiles else [None, *rival_tiles(kernel, cpu)[: TRIED - 1]]
    tile = tiles[_winner(kernel, cpu, [fused_mappings(kernel, cpu, tile) for tile in tiles], build)]
    ranks: dict[KernelOp, int] = {}
    for member in members(kernel):
        plans = [fused_mappings(kernel, cpu, tile, ranks | {member: rank}) for rank in range(TRIED_INSIDE)]
        ranks[member] = _winner(kernel, cpu, plans, build)
    return fused_mappings(kernel, cpu, tile, ranks)


def _winner(kernel: ApuKernelOp, cpu: Cpu, plans: Sequence[Plan], build: Build) -> int:
    """The position of the quickest plan, as timed now or earlier. The first is the mapper's choice."""
    distinct = list(dict.fromkeys(plans))
    if len(distinct) == 1:
        return 0

    def number_of_winner() -> bytes:
        first, *others = measure(kernel, distinct, build)
        return bytes([np.argmin([first * MARGIN, *others])])

    problems = [problem_of(member, cpu) for member in members(kernel)]
    facts = ["tuned", repr(cpu), repr([(problem.sizes, problem.accesses) for problem in problems]), repr(distinct)]
    (winner,) = cached(facts, number_of_winner)
    return plans.index(distinct[winner])
