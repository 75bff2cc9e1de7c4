"""With a vector unit, whole networks are one MLA stage, which gives the same bits wherever it runs."""

import math
from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import read_model, run_passes
from afe.api.inspection.estimates import counted_estimates, layer_estimates
from afe.api.inspection.timeline import record_timeline
from afe.api.int8.costs import Costs
from afe.api.int8.precision_file import op_names
from afe.api.int8.quantization import Int8Options, quantize_module
from afe.api.mapper import map_model
from afe.dialects.common.module import main_function, set_target
from afe.dialects.common.tensors import dtype_of
from afe.dialects.graph import ConvOp, ElementwiseOp, MatmulOp, TransposeOp
from afe.passes.int8.quantize_plan import can_take_words, layers
from afe.passes.pipeline import QUANTIZE, SIMPLIFY, configured
from afe.runtime.interpreter import interpret
from afe.targets.accelerator import VectorUnit
from support.accelerators import memory, toy
from support.flow import assert_same_bits, backends, flow
from support.int8 import named, ops_of
from support.mla import target_with
from support.onnx_text import model_of, normal
from support.oracle import assert_close, onnxruntime_outputs
from support.vector import decoder_block, mobile_block, resizing_block, transformer_block

TARGET = target_with(replace(toy(1 << 16, 1 << 19), vector_unit=VectorUnit(8)))
BLOCKS = (transformer_block, decoder_block, mobile_block, resizing_block)


def quantized(model, samples, precision, target=TARGET):
    """The model in integers. A precision in 16 bits goes to every layer that can have it."""
    module = read_model(model)
    set_target(module, target)
    run_passes(module, configured(SIMPLIFY, {}))
    if precision.startswith("int16"):
        wide = [op for op in layers(main_function(module).body.block) if can_take_words(op, in_groups=True)]
        precision = {op_names(wide[0].parent)[op]: precision for op in wide}
    quantize_module(module, Int8Options(samples, "min-max", precision=precision))
    run_passes(module, configured(QUANTIZE, {}))
    return module


def in_integers(model, target):
    """A model that is quantized already."""
    module = read_model(model)
    set_target(module, target)
    run_passes(module, configured((*SIMPLIFY, *QUANTIZE), {}))
    return module


def worst_sqnr(module, model, samples):
    found = [interpret(module, list(feeds.values())) for feeds in samples]
    exact = [onnxruntime_outputs(model, feeds) for feeds in samples]
    pairs = zip(zip(*found, strict=True), zip(*exact, strict=True), strict=True)
    return min(10 * np.log10(np.square(b).sum() / np.square(np.subtract(a, b)).sum()) for a, b in pairs)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    ("precision", "least_sqnr"), [("int8", 25), ("int16x8", 30), pytest.param("int16", 35, marks=pytest.mark.slow)]
)
def test_a_block_is_one_accurate_mla_stage(block, precision, least_sqnr):
    model, samples = block()
    module = quantized(model, samples, precision)
    assert worst_sqnr(module, model, samples[:3]) > least_sqnr
    assert backends(flow(module, TARGET, whatever_it_costs=True)).count("MLA") == 1


@pytest.mark.parametrize(
    ("block", "precision"),
    [(transformer_block, "int8"), *(pytest.param(x, "int16x8", marks=pytest.mark.slow) for x in BLOCKS[1:])],
)
def test_the_mla_and_the_cpu_give_the_interpreters_bits(block, precision):
    model, samples = block()
    module = quantized(model, samples, precision)
    expected = interpret(module, list(samples[0].values()))
    on_mla = afe.compile(module, TARGET, whatever_it_costs=True)
    assert_same_bits(on_mla.run(samples[0]), expected)
    for row in counted_estimates(on_mla, samples[0]):
        assert [x.counted for x in row.transfers] == [x.predicted for x in row.transfers], row
    assert sum(end - start for start, end in record_timeline(on_mla, samples[0]).units["vector unit"]) > 0
    assert_same_bits(afe.compile(module, TARGET, place={"*": "apu"}, optimize="exact").run(samples[0]), expected)


def _one_program(function, x, scale):
    """What the vector unit makes of a function of some words, as floats."""
    nodes = f"real = DequantizeLinear (x, scale)  y = {function} (real)"
    module = in_integers(model_of(nodes, {"x": x}, scale=np.float32(scale)), TARGET)
    assert [op.name for op in module.walk()].count("graph.vector") == 1
    return interpret(module, [x])[0]


@pytest.mark.parametrize(
    ("function", "exact", "relative", "absolute"),
    [
        ("Exp", np.exp, 1.5e-4, 0),
        ("Tanh", np.tanh, 0, 1e-4),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 1.5e-4, 0),
        ("Erf", np.vectorize(math.erf), 0, 5e-4),
        ("Softmax", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), 3e-4, 0),
    ],
)
def test_functions_are_as_close_as_documented(function, exact, relative, absolute):
    words = np.arange(-(2**15), 2**15).astype(np.int16).reshape(-1, 16)
    np.testing.assert_allclose(_one_program(function, words, 2**-11), exact(words * 2.0**-11), relative, absolute)


@pytest.mark.parametrize("lowest", [-1e9, np.finfo(np.float32).min])
def test_a_softmax_of_a_row_that_is_all_masked_is_even(lowest):
    feeds = {"x": np.arange(-8, 8, dtype=np.int16).reshape(4, 4)}
    nodes = "real = DequantizeLinear (x, scale)  masked = Add (real, mask)  y = Softmax (masked)"
    model = model_of(nodes, feeds, scale=np.float32(0.1), mask=np.triu(np.full((4, 4), lowest, np.float32)))
    assert_close(interpret(in_integers(model, TARGET), list(feeds.values())), onnxruntime_outputs(model, feeds), 1e-3)


def test_a_small_output_is_pooled_on_the_mla():
    rng = np.random.default_rng(0)
    samples = [{"x": rng.normal(size=(1, 3, 8, 8)).astype(np.float32)} for _ in range(4)]
    nodes = "sums = Conv (x, w)  y = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (sums)"
    model = model_of(nodes, samples[0], w=rng.normal(size=(4, 3, 3, 3)).astype(np.float32))
    assert "APU" not in backends(flow(quantized(model, samples, "int8"), TARGET, whatever_it_costs=True))


def test_a_program_reads_reshaped_sums_in_their_stage():
    rng = np.random.default_rng(0)
    samples = [{"x": rng.normal(size=(1, 16, 16, 16)).astype(np.float32)} for _ in range(2)]
    nodes = "sums = Conv (x, w)  flat = Reshape (sums, shape)  y = Sigmoid (flat)"
    weights = rng.normal(size=(1, 16, 3, 3)).astype(np.float32) / 8
    model = model_of(nodes, samples[0], w=weights, shape=np.array([1, -1, 1]))
    stages = backends(flow(quantized(model, samples, "int8"), TARGET, whatever_it_costs=True))
    assert [backend for backend in stages if backend != "EV"] == ["MLA"]


@pytest.mark.parametrize(
    ("nodes", "channels", "transposes"),
    [
        ("first = Conv (x, w)  joined = Add (first, x)", 4, 2),
        ("first = Conv (x, w)  joined = Concat <axis = 1> (x, first)", 8, 2),
        ("first = Conv (x, w)  joined = Mul (z, first)", 4, 3),
        ("active = Relu (x)  first = Conv (active, w)  joined = Sub (x, first)", 4, 3),
    ],
)
def test_an_input_that_skips_a_layer_joins_it_channels_last(nodes, channels, transposes):
    """Only the inputs and the output are transposed, so the next layer finds its channels side by side."""
    feeds = {"x": normal(1, 4, 5, 6), "z": normal(1, 4, 5, 6)[:, ::-1].copy()}
    weights = {"w": normal(4, 4, 1, 1), "v": normal(3, channels, 1, 1)}
    model = model_of(f"{nodes}  positive = Relu (joined)  y = Conv (positive, v)", feeds, **weights)
    module = in_integers(model, TARGET)
    assert len(ops_of(module, TransposeOp)) == transposes
    assert isinstance(ops_of(module, ConvOp)[-1].input.owner, ElementwiseOp)
    assert_close(interpret(module, list(feeds.values())), onnxruntime_outputs(model, feeds))


def test_an_input_that_is_added_to_the_output_is_added_channels_last():
    feeds = {"x": normal(1, 4, 5, 6)}
    model = model_of("sums = Conv (x, w)  y = Add (sums, x)", feeds, w=normal(4, 4, 1, 1))
    module = in_integers(model, TARGET)
    (add,) = ops_of(module, ElementwiseOp)
    assert isinstance(add.inputs[0].owner, ConvOp)
    assert len(ops_of(module, TransposeOp)) == 2
    assert_close(interpret(module, list(feeds.values())), onnxruntime_outputs(model, feeds))


def test_a_model_without_layers_is_refused_for_being_in_float():
    feeds = {"x": normal(4, 16)}
    with pytest.raises(afe.AfeError, match=r"\(softmax\): it is in float.*\n.*no convolution or matmul.*QDQ form"):
        afe.compile(named(model_of("y = Softmax (x)", feeds)), TARGET, calibration=[feeds], require="mla")


def test_layers_that_take_no_time_leave_no_budget_for_more_bits(monkeypatch):
    monkeypatch.setattr(Costs, "layer_on_mla", lambda self, op, precision: 0 if precision == "int8" else 1)
    monkeypatch.setattr("afe.api.int8.precision.TARGET_SQNR", 90)
    feeds = {"x": normal(8, 16)}
    module = quantized(model_of("y = MatMul (x, w)", feeds, w=normal(16, 4)), [feeds], "auto")
    assert [dtype_of(op.lhs).itemsize for op in ops_of(module, MatmulOp)] == [1]


def test_tensors_that_stay_on_chip_do_not_keep_a_block_off_the_mla():
    """With DRAM at a byte a cycle, it would lose to the APU if each of its tensors went there and back."""
    *on_chip, dram = TARGET.accelerator.memories
    slow = replace(dram, ports=tuple(replace(x, bandwidth_min=8, bandwidth_max=8) for x in dram.ports))
    larger = {"axes": (("D1", 16), ("D2", 8)), "vector_unit": VectorUnit(32)}
    target = target_with(replace(TARGET.accelerator, memories=(*on_chip, slow), **larger))
    assert backends(flow(quantized(*transformer_block(), "int8", target), target)).count("MLA") == 1


def test_a_run_that_is_too_long_for_one_program_is_cut():
    steps = " ".join(f"t{n + 1} = Tanh (t{n})" for n in range(20))
    feeds = {"x": np.arange(-300, 300, dtype=np.int16)}
    model = model_of(f"t0 = DequantizeLinear (x, scale) {steps} y = Softmax (t20)", feeds, scale=np.float32(0.01))
    module = in_integers(model, TARGET)
    assert backends(flow(module, TARGET, whatever_it_costs=True)) == ["MLA"]
    assert_close(interpret(module, list(feeds.values())), onnxruntime_outputs(model, feeds), 2e-3)


@pytest.mark.parametrize("vector_unit", [None, VectorUnit(8)])
def test_the_array_multiplies_two_tensors_that_have_zero_points(vector_unit):
    rng, target = np.random.default_rng(0), target_with(replace(TARGET.accelerator, vector_unit=vector_unit))
    feeds = {"a": rng.integers(0, 256, (2, 5, 7), np.uint8), "b": rng.integers(0, 256, (2, 7, 3), np.uint8)}
    zeros = {"za": np.uint8(131), "zb": np.uint8(119), "zy": np.uint8(100)}
    model = model_of("y = QLinearMatMul (a, s, za, b, s, zb, sy, zy)", feeds, s=0.02, sy=0.15, **zeros)
    module = in_integers(model, target)
    assert backends(flow(module, target, whatever_it_costs=True)) == ["EV", "MLA"]  # The EV packs the two inputs.
    assert_same_bits(interpret(module, list(feeds.values())), onnxruntime_outputs(model, feeds))


@pytest.mark.slow
def test_mlsoc_takes_a_whole_block_and_afe_map_agrees():
    model, samples = transformer_block()
    options = {"calibration": samples, "precision": "int8", "require": "mla"}
    compiled = afe.compile(model, "mlsoc", **options)
    assert [stage.backend for stage in compiled.manifest.stages].count("mla") == 1
    assert_same_bits(compiled.run(samples[0]), compiled.interpret(samples[0]))
    mapped = map_model(model, "mlsoc")
    assert not mapped.off_mla
    cycles = sum(row.cycles for row in layer_estimates(compiled.package) if row.is_step)
    assert mapped.latency_cycles == pytest.approx(cycles, rel=0.05)


@pytest.mark.slow
def test_a_saved_mapping_gives_the_same_stacks_of_programs(tmp_path):
    model, _ = transformer_block(tokens=64, width=32, heads=8)
    sums, _, sram, dram = TARGET.accelerator.memories
    memories = sums, memory("sram", sram.size, sram.roles, width=512), memory("dram", dram.size, dram.roles, width=8)
    target = target_with(replace(TARGET.accelerator, memories=memories, vector_unit=VectorUnit(32)))
    mapped = map_model(model, target)
    assert any(x.fusion.stack for x in mapped.mapped)
    mapped.save(tmp_path / "mapping.yaml")
    again = map_model(model, target, tmp_path / "mapping.yaml")
    assert (again.latency_cycles, again.warnings) == (mapped.latency_cycles, ())
