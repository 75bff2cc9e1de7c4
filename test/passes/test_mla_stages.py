"""Whole MLA stages: what does not fit leaves, long ones stay cheap, and their buffers are in the IR."""

from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import compile_program, run_passes
from afe.dialects import mla
from afe.dialects.common.reasons import reasons
from afe.dialects.mla.buffers import BuffersAttr
from afe.dialects.text import print_module
from afe.errors import MappingError
from afe.mapping.accelerator.cost.model import CostModel
from afe.passes.mla.map_layers import MapLayersPass
from afe.passes.mla.plan import StagePlan
from afe.passes.pipeline import LOWER, configured
from afe.runtime.interpreter import interpret
from support.accelerators import memory, toy
from support.flow import SAME, backends, flow, int8, samples
from support.mla import StageBuilder, target_with
from support.networks import network

MAPPING = LOWER.index(MapLayersPass) + 1
ACC, L1, L2, DRAM = toy().memories


def chain(count):
    nodes = " ".join(f"t{n + 1} = Conv {SAME} (t{n}, w{n})" for n in range(count))
    graph = f"chain (float[1, 16, 8, 8] t0) => (float[1, 16, 8, 8] t{count}) {{ {nodes} }}"
    return network(graph, **{f"w{n}": (16, 16, 3, 3) for n in range(count)})


def with_memories(*memories):
    return target_with(replace(toy(), axes=(("D1", 16), ("D2", 16)), memories=memories))


def test_a_stage_that_would_overfill_the_top_memory_is_cut():
    target = with_memories(ACC, L1, replace(DRAM, size=8 * 14_000))
    module = flow(int8(chain(6)), target)
    assert backends(module).count("MLA") == 2
    assert any("a stage would need up to" in reason.text for reason in reasons(module))
    run_passes(module, configured(LOWER, {}))


@pytest.mark.parametrize(
    ("memories", "reason"),
    [
        ((ACC, replace(L1, size=24), DRAM), "cannot be mapped onto toy: it needs at least"),
        ((ACC, L1, memory("flash", 1 << 30, ["I2"])), "the top memory, must hold I1, I2 and O"),
    ],
    ids=["no room for a tile", "no memory for the host"],
)
def test_a_layer_that_has_no_mapping_runs_on_the_apu(memories, reason):
    program = compile_program(chain(1), with_memories(*memories), calibration=samples(chain(1), 1))
    assert [stage.backend for stage in program.manifest.stages] == ["arm"]
    assert any(reason in given.text for given in program.manifest.reasons)


def stage_of(count, side=4):
    build = StageBuilder(0)
    x = build.argument((1, side, side, 8), np.int8)
    for _ in range(count):
        x = build.layer(x, 8, 1)
    return build, build.module([x], target_with(toy()))


@pytest.mark.slow
def test_homes_take_no_more_rounds_for_a_longer_stage(monkeypatch):
    """Two of these tensors do not fit on chip together, so every other one must go."""
    settle, rounds = StagePlan.settle, []
    monkeypatch.setattr(StagePlan, "settle", lambda plan, homes: rounds.append(plan) or settle(plan, homes))
    counts = []
    for length in (6, 24):
        rounds.clear()
        run_passes(stage_of(length, side=16)[1], configured(LOWER[:MAPPING], {}))
        counts.append(len(rounds))
    assert counts[1] <= counts[0]


def test_equal_steps_share_a_c_function():
    def step_functions(count):
        kernels = compile_program(stage_of(count)[1], target_with(toy())).kernels
        return sum(kernel.source.count("static void step_") for kernel in kernels)

    assert 0 < step_functions(6) == step_functions(12)


def mapped_stage():
    build, module = stage_of(2, side=12)
    run_passes(module, configured(LOWER[:MAPPING], {}))
    return build, module, [op for op in module.walk() if isinstance(op, mla.LayerOp)]


def test_lowering_asks_no_cost_model(monkeypatch):
    _, module, _ = mapped_stage()
    monkeypatch.setattr("afe.passes.mla.pricing.layer_cost", None)
    monkeypatch.setattr(CostModel, "__init__", None)
    run_passes(module, configured(LOWER[MAPPING:], {}))
    assert "mla.mac" in print_module(module)


def test_the_buffers_in_the_ir_decide_the_program():
    build, module, layers = mapped_stage()
    expected = interpret(module, build.inputs)
    assert any(buffer.count == 2 and buffer.memory != "acc" for op in layers for buffer in op.buffers.data)
    for op in layers:
        op.buffers = BuffersAttr(tuple(replace(buffer, count=1) for buffer in op.buffers.data))
    np.testing.assert_array_equal(afe.compile(module).run(build.feeds)[0], expected[0])
    run_passes(module, configured(LOWER, {}))
    assert "mla.turn" not in print_module(module)


@pytest.mark.parametrize(("length", "message"), [(1, "needs . x .* in l"), (99, "need more than the .* bytes of l")])
def test_buffers_that_do_not_suit_the_mapping(length, message):
    """Lowering refuses them, and map-layers chooses them again."""
    _, module, (op, _) = mapped_stage()
    right = op.buffers
    op.buffers = BuffersAttr(tuple(replace(buffer, shape=(length,) * 5) for buffer in right.data))
    with pytest.raises(MappingError, match=message):
        run_passes(module.clone(), configured(LOWER[MAPPING:], {}))
    run_passes(module, [MapLayersPass()])
    assert op.buffers == right


def test_a_product_of_two_inputs_is_lifted_with_its_epilogue():
    build = StageBuilder(0)
    sums = build.matmul(build.argument((24, 32)), build.argument((32, 16), np.int8))
    module = flow(build.unstaged([build.requantized(sums, 50000)]), require="mla")
    assert backends(module).count("MLA") == 1
