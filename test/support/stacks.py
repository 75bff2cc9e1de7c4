"""Random networks of the kinds of step that a stack can hold, and random ways to fuse them."""

import random
from contextlib import suppress

import numpy as np

from afe.algebra.nest import Stacking
from afe.api.compiler import run_passes
from afe.dialects import graph
from afe.dialects.common.tensors import shape_of
from afe.dialects.mla import LayerOp
from afe.errors import MappingError
from afe.mapping.accelerator.search import Fusion
from afe.passes.mla.channel_shape import ChannelShape
from afe.passes.mla.form_layers import FormLayersPass
from afe.passes.mla.hardware import Hardware
from afe.passes.mla.map_layers import record_fusion
from afe.passes.mla.plan import StagePlan
from afe.passes.mla.stack import Stack
from afe.passes.mla.stack_shape import StackShape
from afe.passes.rewriting import stages
from afe.runtime.interpreter import interpret
from afe.targets.accelerator import Accelerator
from afe.targets.dataflow import array_of

from .accelerators import memory
from .mla import StageBuilder, target_with

EVERYTHING = ("I1", "I2", "O")


def small_npu(sram_bytes=1 << 19):
    """8 columns of 4 multipliers, an SRAM, and DRAM at a byte a cycle."""
    memories = (
        memory("acc", 16 * 32, ["O"], ["D2"], width=32, energy=0.1),
        memory("sram", 8 * sram_bytes, EVERYTHING, width=128, energy=4),
        memory("dram", 1 << 30, EVERYTHING, width=8, energy=200, shared_port=True),
    )
    return Accelerator("small", (("D1", 8), ("D2", 4)), 0.05, memories)


def doubled(build, x):
    """Nearest-neighbour upsampling."""
    batch, height, width, channels = shape_of(x)
    repeated = build.broadcast(
        build.reshape(x, (batch, height, 1, width, 1, channels)), (batch, height, 2, width, 2, channels)
    )
    return build.reshape(repeated, (batch, 2 * height, 2 * width, channels))


def halved(build, x):
    window = graph.SlidingWindow((1, 2, 2, 1), (1, 2, 2, 1), (1,) * 4, (0,) * 4, (0,) * 4)
    return build.add(graph.PoolOp(x, "max", window))


def depthwise(build, x, size=3, **settings):
    channels = shape_of(x)[-1]
    weights = build.constant(build.random((size, size, 1, channels), np.int8))
    padding = {"before": [size // 2] * 2, "after": [size // 2] * 2} | settings
    return build.requantized(build.conv(x, weights, groups=channels, fill=-7, **padding), 6000 * size)


def channels_in_planes(accelerator):
    """A stack whose stripes are two planes of channels, and its last stripe one. Its builder, and its module."""
    build = StageBuilder(0)
    y = depthwise(build, build.layer(build.argument((1, 5, 7, 3), np.int8), 10, 1))
    module = build.module([y], target_with(accelerator))
    run_passes(module, [FormLayersPass()])
    writer, reader = (op for op in module.walk() if isinstance(op, LayerOp))
    record_fusion(writer, Fusion(Stacking(layers=2, rows=0, channels=4)))
    record_fusion(reader, Fusion(planes=2))
    return build, module


def scores_of_keys(accelerator):
    """A product whose second operand is made on chip, and read transposed. Its builder, and its module."""
    build = StageBuilder(0)
    x = build.argument((1, 1, 32, 8), np.int8)
    queries, keys = (build.reshape(build.layer(x, 16, 1), (32, 16)) for _ in range(2))
    scores = build.requantized(build.matmul(queries, build.transpose(keys, (1, 0))), 20000)
    return build, build.module([scores], target_with(accelerator))


def small_unet(build, side=16, width=4):
    top = build.layer(build.layer(build.argument((1, side, side, 3), np.int8), width), width)
    low = build.layer(build.layer(halved(build, top), 2 * width), 2 * width)
    joined = build.concat([doubled(build, low), top], 3)
    return build.layer(build.layer(joined, width), 2, 1)


def _random_block(rng, build, x):
    batch, height, width, channels = shape_of(x)
    filters = rng.randint(2, 8)
    kinds = ["conv", "conv", "residual", "branches", "dilated", "uneven", "scaled", "rows"]
    kinds += ["strided", "pool", "subsampled"] * (min(height, width) > 5) + ["up", "shuffle"] * (height < 12)
    kinds += ["hourglass"] * (height % 2 == width % 2 == 0)
    match rng.choice(kinds):
        case "conv":
            return build.layer(x, filters, rng.choice([1, 3, 5]))
        case "residual":
            return build.layer(depthwise(build, build.layer(x, filters, 1)), channels, 1, residual=x)
        case "branches":
            return build.concat([build.layer(x, filters, 1), build.layer(x, 3), x], 3)
        case "dilated":
            return depthwise(build, x, dilations=[2, 2], before=[2, 2], after=[2, 2])
        case "uneven":
            return depthwise(build, x, before=[0, 2], after=[2, 0])
        case "scaled":
            return build.requantized(x, 100, residual=build.argument((1, rng.choice([1, height]), 1, channels)))
        case "rows":
            sums = build.matmul(
                build.reshape(x, (batch * height * width, channels)),
                build.constant(build.random((channels, 4), np.int8)),
            )
            return build.reshape(build.requantized(sums, 20000), (batch, height, width, 4))
        case "strided":
            return build.layer(x, filters, strides=[2, 2])
        case "subsampled":
            return build.layer(build.layer(x, filters), filters, residual=None, strides=[2, 1])
        case "pool":
            return halved(build, x)
        case "up":
            return doubled(build, x)
        case "shuffle":
            split = build.reshape(build.layer(x, 8, 1), (batch, height, width, 2, 2, 2))
            return build.reshape(build.transpose(split, (0, 1, 4, 2, 5, 3)), (batch, 2 * height, 2 * width, 2))
        case _:
            return build.concat([doubled(build, build.layer(halved(build, x), filters)), x], 3)


def random_network(seed, accelerator, blocks=4):
    rng, build = random.Random(seed), StageBuilder(seed)
    values = [build.argument((rng.choice([1, 1, 2]), rng.randint(6, 20), rng.randint(6, 14), 3), np.int8)]
    for _ in range(blocks):
        values.append(_random_block(rng, build, values[-1]))
    results = dict.fromkeys([build.layer(values[-1], 3), *rng.sample(values[1:], rng.randint(0, 1))])
    return build, build.module(list(results), target_with(accelerator))


def fuse_at_random(rng, module, accelerator):
    """State stacks, stripes, tensors on chip and prefetches, but no mappings. Returns the stacks."""
    run_passes(module, [FormLayersPass()])
    plan = StagePlan(stages(module)[0], Hardware(accelerator))
    if plan.hardware.resident("O") is None:
        return []
    plane, planes = rng.choice([2, 3]), {}
    for step in (step for step in plan.layers if rng.random() < 0.5 and array_of(accelerator).row_axis):
        with suppress(MappingError):
            plan.lay_out(planes | {step.number: plane})
            planes = plan.planes
    plan.lay_out(planes)
    stacks, first = [], 0
    while first < len(plan.steps):
        lasts = [min(first + rng.randint(1, 9), len(plan.steps) - 1) for _ in range(4)]
        drawn = filter(None, (_random_stack(rng, plan, first, last) for last in lasts))
        stack = next((x for x in drawn if _fits(sum(buffer.size for buffer in x.buffers.values()), plan)), None)
        stacks += [stack] if stack else []
        first = stack.shape.last + 1 if stack else first + 1
    plan.arrange(stacks, (), {})
    touched_by_lone_steps = {x.buffer for step in plan.steps if not plan.stack_of(step) for x in step.views.values()}
    blocked = {x.buffer for step in plan.layers for x in step.views.values() if any(x.blocks) and not x.line}
    stated = {x.buffer for step in plan.layers for x in step.views.values()}
    crossing = [x for x in plan.tensors if x in plan.lives and x in stated - touched_by_lone_steps - blocked]
    later = [step.number for step in plan.layers if step not in plan.groups[0].steps]
    homes = {
        buffer: plan.hardware.resident("O") for buffer in crossing if _fits(buffer.size, plan) and rng.random() < 0.5
    }
    plan.arrange(stacks, [number for number in later if rng.random() < 0.4], homes)
    for step in plan.layers:
        record_fusion(step.op, plan.fusion_of(step))
    return stacks


def _fits(size, plan):
    """With room for several such."""
    return 8 * size < plan.hardware.resident("O").size / 4


def randomly_fused(seed, accelerator):
    """A random network that is fused at random, its builder, and the interpreter's results from before that."""
    build, module = random_network(seed, accelerator)
    expected = interpret(module, build.inputs)
    assert fuse_at_random(random.Random(seed), module, accelerator), "no stack was drawn"
    return build, module, expected


def _random_stack(rng, plan, first, last):
    try:
        if rng.random() < 0.4:
            return Stack(ChannelShape(plan.uses, first, min(last, first + 1), plan.hardware), rng.choice([1, 2, 3]))
        shape = StackShape(plan.uses, first, last, plan.hardware)
        columns = shape.columns.members[shape.main].rate * rng.choice([0, 2, 5]) if shape.columns else 0
        return Stack(shape, shape.rows.members[shape.main].rate * rng.choice([1, 1, 2, 3, 20]), columns)
    except MappingError:
        return None
