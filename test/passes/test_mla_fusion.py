"""Stacks give the graph's bits however they are cut, cost what the model says, and are chosen only where they gain."""

from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import run_passes
from afe.api.inspection.estimates import counted_estimates, stage_estimates
from afe.dialects import mla
from afe.dialects.text import large_blobs, parse_module, print_module
from afe.errors import MappingError, ModelError, PackageError
from afe.mapping import Layer, Request, Window, map_layer
from afe.mapping.accelerator.cost.beats import Placement, step_beats
from afe.passes.mla.map_layers import MapLayersPass
from afe.passes.mla.stack_shape import StackShape
from afe.passes.pipeline import LOWER, configured
from afe.runtime.interpreter import interpret
from support.accelerators import toy
from support.mla import StageBuilder, target_with
from support.stacks import channels_in_planes, depthwise, randomly_fused, scores_of_keys, small_npu, small_unet

MAPPING = LOWER.index(MapLayersPass) + 1
NPUS = {"one level": small_npu(), "two levels": toy(1 << 13, 1 << 22)}


def checked_rows(build, module, expected, **options):
    """The steps of a model that gives the right bits, and moves the bytes and takes the steps that are predicted."""
    model = afe.compile(module, **options)
    for got, wanted in zip(model.run(build.feeds), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    rows = [row for row in counted_estimates(model, build.feeds) if row.is_step]
    for row in rows:
        assert [x.counted for x in row.transfers] == [x.predicted for x in row.transfers], row
        assert row.counted_array_steps == row.array_steps
    return rows


def mapped(module, **options):
    module = module.clone()
    run_passes(module, configured(LOWER[:MAPPING], options))
    return module


def totals(module):
    rows = stage_estimates(module)
    return sum(row.cycles for row in rows), sum(row.top_bytes for row in rows)


def stacks_in(module):
    return [op.stack.data for op in module.walk() if isinstance(op, mla.LayerOp) and op.stack]


def round_trip(module, edit=lambda text: text):
    blobs = {blob.digest: blob.array for blob in large_blobs(module)}
    return parse_module(edit(print_module(module)), constant=blobs.get)


def bottleneck(accelerator, height=24, width=16, blocks=1):
    """Blocks that widen their image eightfold, filter each channel, and narrow it again."""
    build = StageBuilder(0)
    x = build.argument((1, height, width, 4), np.int8)
    for _ in range(blocks):
        x = build.layer(depthwise(build, build.layer(x, 32, 1)), 4, 1, residual=x)
    return build, build.module([x], target_with(accelerator))


@pytest.mark.parametrize("npu", NPUS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 4, 8))])
def test_any_stack_gives_the_same_bits(npu, seed):
    rows = checked_rows(*randomly_fused(seed, NPUS[npu]))
    assert any(row.kind == "stack" for row in rows)


@pytest.mark.parametrize("layout", ["hwc16", "tiled:3x2x2"])
def test_a_stack_loads_and_stores_tessellated_tensors(layout):
    build, module = bottleneck(small_npu(6000))
    rows = checked_rows(build, module, interpret(module, build.inputs), tessellate={"*": layout})
    assert any(row.kind == "stack" for row in rows)


def test_a_residual_block_that_does_not_fit_is_fused():
    build, module = bottleneck(small_npu(6000))
    (row,) = checked_rows(build, module, interpret(module, build.inputs))
    image, weights = 24 * 16 * 4, 4 * 32 + 9 * 32 + 32 * 4 + 8 * (32 + 32 + 4)
    assert row.top_bytes == 2 * image + weights
    assert row.cycles == pytest.approx(row.counted_cycles, rel=0.03)
    assert [part.kind for part in row.parts] == ["layer"] * 3
    assert row.cycles < totals(mapped(module, fuse_layers=False))[0] / 2


@pytest.mark.slow
def test_rows_that_are_too_wide_are_cut_into_strips():
    build, module = bottleneck(small_npu(6000), height=12, width=96)
    assert [stack.columns > 0 for stack in stacks_in(mapped(module))] == [True]
    (row,) = checked_rows(build, module, interpret(module, build.inputs))
    assert row.cycles == pytest.approx(row.counted_cycles, rel=0.03)


def test_planes_do_not_keep_a_long_signal_from_being_fused():
    _, module = bottleneck(small_npu(6000), height=1, width=400)
    assert [stack.layers for stack in stacks_in(mapped(module))] == [3]


def test_weights_that_do_not_fit_stream_through_a_stack_of_channels():
    build = StageBuilder(0)
    y = depthwise(build, build.layer(build.argument((1, 6, 6, 32), np.int8), 200, 1))
    module = build.module([y], target_with(small_npu(7500)))
    assert [stack.channels > 0 for stack in stacks_in(mapped(module))] == [True]
    (row,) = checked_rows(build, module, interpret(module, build.inputs))
    assert row.top_bytes == 36 * (32 + 200) + (32 + 9 + 2 * 8) * 200
    assert row.cycles == pytest.approx(row.counted_cycles, rel=0.05)


def test_a_depthwise_layer_finds_its_image_in_planes():
    """Two outputs' taps of four channels fill a beat of 16 bytes, where without planes each tap takes one."""
    _, module = bottleneck(small_npu(), height=8)
    fused = mapped(module)
    first, second, _ = (op.planes for op in fused.walk() if isinstance(op, mla.LayerOp))
    assert (first, second.data) == (None, 4)
    assert stage_estimates(fused)[2].cycles < 0.6 * stage_estimates(mapped(module, fuse_layers=False))[2].cycles


def test_a_stripe_of_channels_may_be_several_planes():
    build, module = channels_in_planes(small_npu())
    (row,) = checked_rows(build, module, interpret(module, build.inputs))
    assert row.cycles == pytest.approx(row.counted_cycles, rel=0.1)


def test_transposed_weights_are_read_along_their_channels():
    """A step's 8 x 4 weights take a beat for each of 8 keys, and not one for each element."""
    layer, port = Layer.matmul(32, 16, 32), small_npu().memories[1].port("I2", "tl")
    keys = replace(layer.inputs[1], layout=(((16, 1),), ((32, 16),)))
    assert step_beats(keys, Placement.home(layer, keys), {"C": 4, "K": 8}, 8, port) == 8
    build, module = scores_of_keys(small_npu())
    *_, last = checked_rows(build, module, interpret(module, build.inputs))
    assert last.cycles == pytest.approx(last.counted_cycles, rel=0.05)


@pytest.mark.parametrize(("channels", "stride", "beats"), [(4, 1, 1), (4, 2, 2), (8, 1, 2), (32, 1, 6)])
def test_outputs_share_the_beats_of_their_windows(channels, stride, beats):
    """A step has two outputs of four channels, and a row of three taps. It spans 16, 20, 28 or 100 bytes."""
    windows = [Window("OX", "FX", 64 * stride + 2, stride=stride)]
    layer = Layer.pool({"G": channels, "OX": 64, "FX": 3}, windows)
    layer = layer.with_operands({x.name: replace(x, home="sram") for x in layer.operands})
    found = map_layer(layer, small_npu(), request=Request({"D1": {"OX": 2, "G": 4}, "D2": {"FX": 3}}))
    busy = dict(found.cost.array_ports)
    assert busy["sram", small_npu().memories[1].port("I1", "tl").name] == beats * found.cost.steps


def test_weights_are_fetched_while_the_layer_before_runs():
    build = StageBuilder(0)
    module = build.module([build.layer(build.layer(build.argument((1, 16, 16, 8)), 16), 16)], target_with(small_npu()))
    first, second = checked_rows(build, module, interpret(module, build.inputs))
    assert not any(x.source == "dram" for x in second.transfers)
    assert sum(x.counted for x in first.transfers) > 9 * 16 * 16
    np.testing.assert_allclose([first.cycles, second.cycles], [first.counted_cycles, second.counted_cycles], rtol=0.05)


@pytest.mark.parametrize("sram_bytes", [700, *(pytest.param(n, marks=pytest.mark.slow) for n in (2000, 6000, 50000))])
def test_fusion_is_never_worse(sram_bytes):
    build = StageBuilder(0)
    module = build.module([small_unet(build)], target_with(small_npu(sram_bytes)))
    assert totals(mapped(module))[0] <= totals(mapped(module, fuse_layers=False))[0]


def test_a_longer_stage_tries_only_as_many_more_stacks(monkeypatch):
    build_shape, tried = StackShape.__init__, []
    monkeypatch.setattr(StackShape, "__init__", lambda *arguments: tried.append(1) or build_shape(*arguments))
    monkeypatch.setattr("afe.passes.mla.fusion_search.MOST_STEPS", 4)
    counts = []
    for blocks in (3, 6):
        tried.clear()
        mapped(bottleneck(small_npu(6000), blocks=blocks)[1])
        counts.append(len(tried))
    assert counts[0] < counts[1] < 2.5 * counts[0]


def test_stacks_are_in_the_text_and_lowering_follows_it():
    build, module = bottleneck(small_npu(6000), height=6, width=24)
    expected, module = interpret(module, build.inputs), mapped(module)
    (stack,) = stacks_in(module)
    module = round_trip(module, lambda text: text.replace(f"rows {stack.rows}", "rows 1"))
    run_passes(module, configured(LOWER, {}))
    assert {x.rows for x in stacks_in(module)} == {1}
    np.testing.assert_array_equal(interpret(round_trip(module), build.inputs)[0], expected[0], strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": 24}, "need .* bytes of the 6,000 in sram. Give a stack fewer rows"),
        ({"layers": 4}, "its steps have 3 layers, and not 4"),
        ({"copies_before": 1}, "overlaps the stack before it, or an end of the stage"),
    ],
)
def test_a_stack_that_cannot_be_is_refused(changes, message):
    module = mapped(bottleneck(small_npu(6000))[1])
    first = next(op for op in module.walk() if isinstance(op, mla.LayerOp))
    first.stack = type(first.stack)(replace(first.stack.data, **changes))
    with pytest.raises(MappingError, match=message):
        run_passes(module, configured(LOWER, {}))
    with pytest.raises(ModelError, match="a stack needs layers, and either rows or channels"):
        round_trip(module, lambda text: text.replace("stack [layers", "stack [columns"))


def test_the_simulator_refuses_a_stack_that_does_not_wait_for_its_halos():
    build, module = bottleneck(small_npu(6000))
    run_passes(module, configured(LOWER, {}))
    copies = 3  # after the queues of the loads and the stores
    for op in [op for op in module.walk() if isinstance(op, mla.SignalOp) and op.queue.data == copies]:
        op.parent.erase_op(op)
    with pytest.raises(PackageError, match="while it is in flight on queue 3"):
        afe.compile(module).run(build.feeds)
