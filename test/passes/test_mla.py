"""Any legal mapping of any layer gives the graph's bits, and moves the bytes that the cost model says."""

import random
from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import run_passes
from afe.api.inspection.estimates import counted_estimates
from afe.dialects import mla
from afe.dialects.common.tensors import size_of
from afe.dialects.text import large_blobs, parse_module, print_module
from afe.errors import PackageError
from afe.passes.pipeline import LOWER, configured
from afe.runtime.interpreter import interpret
from afe.targets.accelerator import VectorUnit
from support.accelerators import memory, toy
from support.mla import StageBuilder, map_at_random, random_layer, random_move, target_with
from support.vector import edge_cases, random_program

ROOMY = toy(1 << 20, 1 << 21)
ACC, L1, L2, DRAM = ROOMY.memories
HIERARCHIES = {
    "shared": ROOMY,
    "flat": replace(ROOMY, memories=(DRAM,)),
    "split": replace(
        ROOMY,
        memories=(
            memory("weight registers", 256, ["I2"], []),
            ACC,
            memory("inputs", 1 << 17, ["I1"]),
            memory("sums", 1 << 18, ["O"], forced=True),
            memory("l2 (shared)", 1 << 21, ["I1", "O"], shared_port=True),
            DRAM,
        ),
    ),
    "no registers": replace(ROOMY, memories=(L1, L2, DRAM)),
}


def check(build, module, target, **options):
    expected = interpret(module, build.inputs)
    model = afe.compile(module, target, **options)
    for got, wanted in zip(model.run(build.feeds), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    rows = [row for row in counted_estimates(model, build.feeds) if row.is_step]
    assert rows
    for row in rows:
        assert [x.counted for x in row.transfers] == [x.predicted for x in row.transfers], row
        assert row.counted_array_steps == row.array_steps


def random_stage(seed, accelerator, layers):
    rng, build = random.Random(seed), StageBuilder(seed)
    results = [random_layer(rng, build) for _ in range(layers)]
    first = build.layer(build.argument((1, 5, 4, 3)), 6)
    results.append(build.layer(build.layer(first, 5, 1), 6, residual=first))
    module = build.module(results, target_with(accelerator))
    map_at_random(rng, module, accelerator)
    return build, module


@pytest.mark.parametrize("hierarchy", HIERARCHIES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 3))])
def test_any_legal_mapping_gives_the_same_bits(hierarchy, seed):
    build, module = random_stage(100 * len(hierarchy) + seed, HIERARCHIES[hierarchy], 8)
    check(build, module, target_with(HIERARCHIES[hierarchy]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_any_movement_between_layers_gives_the_same_bits(seed):
    rng, build = random.Random(seed), StageBuilder(seed)
    values = [build.argument((1, 4, 3, 6), np.int8)]
    for _ in range(14):
        x = rng.choice([value for value in values if size_of(value) < 400][-3:])
        is_layer = rng.random() < 0.3
        values.append(build.layer(x, rng.choice([3, 6]), 1) if is_layer else random_move(rng, build, x, values))
    results = list(dict.fromkeys([rng.choice(values[1:]), *(value for value in values if not value.uses)]))
    layout = rng.choice(["hwc", "hwc16", "tiled:2x2x4", "tiled:3x0x0+cblock"])
    check(build, build.module(results, target_with(ROOMY)), target_with(ROOMY), tessellate={"*": layout})


def vector_stage(seed, accelerator, programs):
    rng, build = random.Random(seed), StageBuilder(seed)
    results = [random_program(rng, build) for _ in range(programs)] + [random_layer(rng, build, words=True)]
    module = build.module(results, target_with(accelerator))
    map_at_random(rng, module, accelerator)
    return build, module


@pytest.mark.parametrize(
    "hierarchy", [name if name == "split" else pytest.param(name, marks=pytest.mark.slow) for name in HIERARCHIES]
)
def test_any_vector_program_under_any_legal_mapping_gives_the_same_bits(hierarchy):
    accelerator = replace(HIERARCHIES[hierarchy], vector_unit=VectorUnit(len(hierarchy)))
    check(*vector_stage(len(hierarchy), accelerator, 10), target_with(accelerator))


def test_the_vector_unit_rounds_as_the_interpreter_does():
    build, target = StageBuilder(0), target_with(replace(ROOMY, vector_unit=VectorUnit(4)))
    check(build, build.module(edge_cases(build), target), target)


def test_vector_commands_mean_the_same_on_the_interpreter_after_a_round_trip():
    build, module = vector_stage(1, replace(ROOMY, vector_unit=VectorUnit(4)), 8)
    assert_same_after_a_round_trip(build, module)


def test_a_program_that_does_not_wait_is_refused():
    build = StageBuilder(0)
    module = build.module([build.layer(build.argument((1, 5, 4, 3)), 6)], target_with(ROOMY))
    run_passes(module, configured(LOWER, {}))
    for op in [op for op in module.walk() if isinstance(op, mla.WaitOp) and op.queue.data == 0]:
        op.parent.erase_op(op)
    with pytest.raises(PackageError, match=r"refused its program: in step 0, queue 0 reads .* in flight"):
        afe.compile(module, target_with(ROOMY)).run(build.feeds)


@pytest.mark.parametrize(
    "hierarchy", [name if name == "flat" else pytest.param(name, marks=pytest.mark.slow) for name in HIERARCHIES]
)
def test_commands_mean_the_same_on_the_interpreter_after_a_round_trip(hierarchy):
    build, module = random_stage(len(hierarchy), HIERARCHIES[hierarchy], 2)
    assert_same_after_a_round_trip(build, module)


def assert_same_after_a_round_trip(build, module):
    expected = interpret(module, build.inputs)
    run_passes(module, configured(LOWER, {}))
    text = print_module(module)
    module = parse_module(text, constant={blob.digest: blob.array for blob in large_blobs(module)}.get)
    assert print_module(module) == text
    for got, wanted in zip(interpret(module, build.inputs), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
