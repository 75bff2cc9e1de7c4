"""MLA stages built by hand, and random layers and mappings for them."""

from dataclasses import replace

import numpy as np
from xdsl.builder import Builder
from xdsl.ir import Block
from xdsl.rewriter import InsertPoint

from afe.algebra.nest import extent, unrolls
from afe.api.compiler import run_passes
from afe.dialects import graph
from afe.dialects.common.attributes import MappingAttr
from afe.dialects.common.module import make_module, set_target
from afe.dialects.common.tensors import dtype_of, shape_of, tensor_type
from afe.dialects.mla import MlaStageOp
from afe.errors import MappingError
from afe.mapping import TemporalMapping, evaluate
from afe.mapping.accelerator.cost.evaluation import cost_model
from afe.mapping.accelerator.cost.vector import lanes_for
from afe.mapping.accelerator.stored import stored
from afe.passes.mla.form_layers import FormLayersPass
from afe.passes.mla.hardware import Hardware
from afe.passes.mla.plan import StagePlan
from afe.passes.rewriting import stages
from afe.targets.target import load_target

BYTES = (np.int8, np.uint8)


def target_with(accelerator):
    host = load_target("host")
    rules = host.rules.with_vector_unit() if accelerator.vector_unit else host.rules
    return replace(host, name=accelerator.name, accelerator=accelerator, rules=rules)


class StageBuilder(graph.GraphBuilder):
    """Builds the body of an MLA stage, with random data."""

    def __init__(self, seed):
        self.body, self.rng, self.inputs = Block(), np.random.default_rng(seed), []
        super().__init__(Builder(InsertPoint.at_end(self.body)))

    def random(self, shape, dtype):
        limits = np.iinfo(dtype)
        return self.rng.integers(max(limits.min, -255), min(limits.max, 255) + 1, shape).astype(dtype)

    def argument(self, shape, dtype=np.uint8):
        self.inputs.append(self.random(shape, dtype))
        return self.body.insert_arg(tensor_type(shape, np.dtype(dtype)), len(self.body.args))

    def requantized(self, x, spread, dtype=np.int8, residual=None, per_channel=True, offset=False):
        """`spread` is about the size of x's values, so that few outputs are clamped."""
        shape = shape_of(x)[-1:] if per_channel else ()
        multiplier = self.constant(self.rng.uniform(20, 60, shape) / spread, np.float32)
        operands = [x, self.constant(self.random(shape, np.int32)), multiplier]
        if residual is not None:
            operands += [residual, self.constant(-3, np.int32), self.constant(0.25, np.float32)]
        operands += [self.constant(self.rng.uniform(-9, 9, shape), np.float32)] * offset
        low = np.iinfo(dtype).min
        return self.add(graph.RequantizeOp(operands, dtype, low + 120, low + 2, low + 250))

    def layer(self, x, filters, size=3, residual=None, **settings):
        """A padded convolution, requantized."""
        weights = self.constant(self.random((size, size, shape_of(x)[-1], filters), np.int8))
        sums = self.conv(x, weights, before=[size // 2] * 2, after=[size // 2] * 2, fill=5, **settings)
        return self.requantized(sums, 8000 * size * shape_of(x)[-1] ** 0.5, residual=residual)

    def unstaged(self, results):
        """The ops as a model that is not partitioned yet."""
        names = [f"x{number}" for number in range(len(self.inputs))]
        return make_module(self.body, results, names, [f"y{number}" for number in range(len(results))])

    def module(self, results, target):
        self.body.add_op(graph.YieldOp(*results))
        main = Block(arg_types=self.body.arg_types)
        main.add_op(stage := MlaStageOp(1, main.args, self.body))
        self.feeds = {f"x{number}": array for number, array in enumerate(self.inputs)}
        module = make_module(main, stage.results, list(self.feeds), [f"y{n}" for n in range(len(results))])
        set_target(module, target)
        return module


def _window(rng, rank):
    sizes, dilations = [rng.randint(1, 3) for _ in range(rank)], [rng.randint(1, 2) for _ in range(rank)]
    lengths = [(size - 1) * dilation + rng.randint(1, 7) for size, dilation in zip(sizes, dilations, strict=True)]
    before, after = ([rng.randint(0, size - 1) for size in sizes] for _ in range(2))
    return lengths, sizes, [rng.randint(1, 3) for _ in range(rank)], dilations, before, after


def random_layer(rng, build, words=False):
    """The result of any kind of layer, with any post-processing. With `words`, its image may have 16 bits."""
    kind, byte = rng.choice(["conv", "conv", "conv", "matmul", "pool", "sum", "reduce", "map"]), rng.choice(BYTES)
    lengths, sizes, strides, dilations, before, after = _window(rng, rng.randint(1, 2))
    batch, groups, channels, filters = (rng.randint(1, most) for most in (2, 3, 6, 19))
    spread = 200
    if words and kind != "map" and rng.random() < 0.6:
        byte = np.int16
    if kind == "conv":
        channels, filters = (1, 1) if rng.random() < 0.2 else (channels, filters)
        x = build.argument((batch, *lengths, groups * channels), byte)
        weights = build.random((*sizes, channels, groups * filters), rng.choice([*BYTES, np.int16]))
        settings = {"strides": strides, "dilations": dilations, "before": before, "after": after, "groups": groups}
        y, spread = build.conv(x, build.constant(weights), fill=rng.randint(0, 99), **settings), 50000
    elif kind == "matmul":
        left = build.argument((*rng.choice([(), (2, 3), (2, 1)]), lengths[0], channels), byte)
        y, spread = build.matmul(left, build.argument((*rng.choice([(), (3,)]), channels, filters), np.int8)), 20000
    else:
        y = build.argument((batch, *lengths, filters), byte)
        lists = [(1, *values, 1) for values in (sizes, strides, dilations)] + [(0, *x, 0) for x in (before, after)]
        if kind == "pool":
            y = build.add(graph.PoolOp(y, rng.choice(["max", "min"]), graph.SlidingWindow(*lists)))
        elif kind == "sum":
            y, spread = build.add(graph.PoolOp(build.cast(y, np.int32), "add", graph.SlidingWindow(*lists))), 600
        elif kind == "reduce":
            y, spread = build.add(graph.ReduceOp(build.cast(y, np.int32), "add", range(1, len(lengths) + 1))), 3000
    for _ in range(rng.randint(kind == "map", 3)):
        if dtype_of(y).itemsize == 1 and rng.random() < 0.4:
            y = build.add(graph.LookupOp(y, build.constant(build.random(256, rng.choice(BYTES)))))
            continue
        residual = build.argument([n if rng.random() < 0.8 else 1 for n in shape_of(y)]) if rng.random() < 0.5 else None
        y = build.requantized(y, spread, rng.choice(BYTES), residual, rng.random() < 0.7, rng.random() < 0.3)
        spread = 100
    return y


def random_move(rng, build, x, others):
    """Any op that only moves a 4-D tensor's bytes."""
    shape, axis = shape_of(x), rng.randrange(4)
    match rng.choice(["transpose", "reshape", "slice", "pad", "concat", "concat", "broadcast"]):
        case "transpose":
            return build.transpose(x, rng.sample(range(4), 4))
        case "reshape":
            return build.reshape(x, rng.sample(shape, 4))
        case "slice":
            picked = range(rng.randrange(shape[axis]), shape[axis], rng.randint(1, 2))
            return build.slice_axis(x, axis, picked[:: rng.choice([1, 1, -1])])
        case "pad":
            before, after = ([rng.choice([0, 0, 1]) for _ in shape] for _ in range(2))
            return build.pad(x, before, after, rng.randint(-9, 9))
        case "concat":
            alike = [y for y in others if np.array_equal(np.delete(shape_of(y), axis), np.delete(shape, axis))]
            return build.concat(rng.sample([x, rng.choice(alike)], 2), axis)
        case _:
            return build.broadcast(x, [2 if size == 1 else size for size in shape])


def _any_spatial(rng, layer, accelerator):
    spatial = {}
    for axis, units in accelerator.axes:
        loop = rng.choice(list(layer.sizes))
        spatial[axis] = {loop: min(layer.sizes[loop], rng.randint(1, min(units, 4)))}
    return spatial


def _random_mapping(rng, layer, accelerator, spatial):
    """With tiles that need not divide their loops. It may be illegal."""
    pieces = {}
    for loop, size in layer.loops:
        left, pieces[loop] = -(-size // extent(unrolls(spatial), loop)), []
        while left > 1:
            pieces[loop].append(rng.randint(2, left))
            left = -(-left // pieces[loop][-1])
    names = [loop for loop, sizes in pieces.items() for _ in sizes]
    rng.shuffle(names)
    reduced = layer.irrelevant(layer.output)
    if finish_early := rng.random() < 0.2:
        names.sort(key=lambda loop: loop not in reduced)
    finished = max((at + 1 for at, loop in enumerate(names) if loop in reduced), default=0)
    loops, model = (
        tuple((loop, pieces[loop].pop(0)) for loop in names),
        cost_model(layer, accelerator, spatial, "executable"),
    )
    boundaries = {}
    for operand, chain in zip(layer.operands, model.chains, strict=True):
        cuts = sorted(rng.randint(0, len(loops)) for _ in chain[1:])
        cuts[:1] = [min(cut, rng.randint(0, 1)) if chain[0].size < 1000 else cut for cut in cuts[:1]]
        if operand is layer.output:
            cuts = [max(cut, finished) if finish_early or at == len(cuts) - 1 else cut for at, cut in enumerate(cuts)]
        boundaries[operand.name] = dict(zip((memory.name for memory in chain), [*cuts, len(loops)], strict=True))
    return model.spatial, TemporalMapping(loops, boundaries)


def map_at_random(rng, module, accelerator, draw_spatial=_any_spatial):
    """Give each layer a legal mapping, and each tensor between layers a home."""
    run_passes(module, [FormLayersPass()])
    plan = StagePlan(stages(module)[0], Hardware(accelerator))
    if plan.layers == plan.steps:
        homes = [x for x in plan.hardware.chain("O")[1:] if len(x.roles) == 3 and len(x.served_axes) == 2]
        plan.settle({buffer: rng.choice(homes) for buffer in plan.lives})
    for step in plan.layers:
        op, layer = step.op, plan.in_place(step.form.hardware_layer, step)
        for _ in range(300):
            spatial = lanes_for(layer, accelerator) if layer.vector else draw_spatial(rng, layer, accelerator)
            spatial, temporal = _random_mapping(rng, layer, accelerator, spatial)
            try:
                evaluate(layer, accelerator, spatial, temporal)
            except MappingError:
                continue
            op.mapping = MappingAttr(stored(layer, spatial, temporal))
            break
        assert op.mapping is not None, "no legal mapping was drawn"
