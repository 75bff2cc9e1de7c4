"""An MLA stage becomes one kernel: a program with a step for each stack, lone layer and copy."""

from xdsl.ir import Block, Region, SSAValue, Use

from ...dialects import mla
from ...dialects.common.locations import fused_location
from ...dialects.graph import ConstantOp
from ...dialects.mla.form import is_immediate
from ..mla.dataflow import LayerStep
from ..mla.hardware import Hardware
from ..mla.plan import StagePlan, StepGroup
from ..mla.pricing import record_buffers
from .buffers import Bufferizer, bufferize_op
from .kernels import KernelFunction, lower_op
from .mla_commands import CommandBuilder
from .mla_moves import lower_move
from .mla_nest import LayerNest
from .mla_stack import StackNest

COPY_QUEUE = 1


def _needs_memory(use: Use) -> bool:
    return not is_immediate(use.operation, use.index)


@bufferize_op.register
def _(op: mla.MlaStageOp, buffers: Bufferizer) -> None:
    """The stage stays whole. Its constants become arguments, so that they get buffers."""
    buffers.stage, block = op.stage, op.graph.block
    outside: list[SSAValue] = []
    for constant in [inner for inner in block.ops if isinstance(inner, ConstantOp)]:
        if any(map(_needs_memory, constant.result.uses)):
            argument = block.insert_arg(constant.result.type, len(block.args))
            constant.result.replace_uses_with_if(argument, _needs_memory)
            outside.append(ConstantOp(constant.blob).result)
        if not constant.result.uses:
            block.erase_op(constant)
    op.operands = [*op.operands, *outside]
    op.location = fused_location(inner for inner in block.ops if not isinstance(inner, ConstantOp))
    buffers.compute(op)


def _lower_group(group: StepGroup, commands: CommandBuilder) -> None:
    """The next group's weights are asked for last, so that they hold up nothing that this one needs."""
    step = group.steps[0]
    if group.stack:
        StackNest(commands, group, group.stack).lower()
        spare_queue = group.stack.queues.fetches
    elif isinstance(step, LayerStep):
        nest = LayerNest(commands, commands.plan.placed(step))
        nest.lower()
        spare_queue = nest.whole_queue
    else:
        lower_move(step, commands, COPY_QUEUE)
        spare_queue = COPY_QUEUE + 1
    for fetch in group.prefetches:
        lower_move(fetch, commands, spare_queue)


@lower_op.register
def _(op: mla.MlaStageOp, function: KernelFunction) -> int:
    build, plan = function.build, StagePlan(op, Hardware.of(function.target))
    plan.check_fit()
    for step in plan.layers:
        if step.op.buffers is None or step.op.finished_in is None:  # Text of afe 0.1.0, or text written by hand.
            record_buffers(plan, step)

    buffers = [*(function.inputs[value] for value in op.inputs), *function.outputs]
    commands = CommandBuilder(plan, build, dict(zip((*op.graph.block.args, *op.results), buffers, strict=True)))
    program = Block()
    build.insert(commands.program(program))
    for group in plan.groups:
        ops, body = [step.op for step in group.steps], Block()
        build.location = fused_location(ops) if group.stack else ops[0].location
        with build.inside(program):
            build.insert(mla.StepOp(regions=[Region(body)]))
        with build.inside(body):
            _lower_group(group, commands)
    commands.drop_unused_memories()
    return 1  # block
