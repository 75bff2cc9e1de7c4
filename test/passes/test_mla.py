"""Any legal mapping of any layer gives the graph's bits, and moves the bytes that the cost model says."""

import random
from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import run_passes
from afe.api.estimates import counted_estimates
from afe.dialects.text import large_blobs, parse_module, print_module
from afe.passes.pipeline import LOWER, configured
from afe.runtime.interpreter import interpret
from support.accelerators import memory, toy
from support.mla import StageBuilder, map_at_random, random_layer, target_with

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


def check(build, module, target):
    """Returns the estimates of the compiled stage, with its counts."""
    expected = interpret(module, build.inputs)
    model = afe.compile(module, target)
    for got, wanted in zip(model.run(build.feeds), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    rows = [row for row in counted_estimates(model, build.feeds) if row.is_step]
    assert rows
    for row in rows:
        assert [x.counted for x in row.transfers] == [x.predicted for x in row.transfers], row
        assert row.counted_array_steps == row.array_steps
    return rows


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


@pytest.mark.parametrize(
    "hierarchy", [name if name == "flat" else pytest.param(name, marks=pytest.mark.slow) for name in HIERARCHIES]
)
def test_commands_mean_the_same_on_the_interpreter_after_a_round_trip(hierarchy):
    build, module = random_stage(len(hierarchy), HIERARCHIES[hierarchy], 2)
    expected = interpret(module, build.inputs)
    run_passes(module, configured(LOWER, {}))
    text = print_module(module)
    module = parse_module(text, constant={blob.digest: blob.array for blob in large_blobs(module)}.get)
    assert print_module(module) == text
    for got, wanted in zip(interpret(module, build.inputs), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
