"""What afe does with nothing but calibration data, against the float model in ONNX Runtime."""

import json
import re

import numpy as np
import onnx
import pytest

import afe
from afe.api import progress
from afe.api.quantize import quantize
from afe.dialects import graph
from afe.dialects.apu import DotOp
from afe.dialects.common.locations import node_names
from afe.dialects.common.module import notices
from afe.dialects.common.tensors import dtype_of
from afe.dialects.text import large_blobs
from afe.passes.int8.quantize_grid import round_windows, weight_peaks, weight_scales
from afe.passes.int8.weight_rounding import Covariance, round_with_feedback
from afe.runtime.interpreter import interpret
from afe.tools import display
from support import SHARED, assert_close, onnxruntime_outputs, shared_path
from support.flow import without_vector_unit
from support.int8 import conversions, float_layers, integer_module, named, ops_of, samples, sandwich, sqnr
from support.onnx_text import model_of, normal
from support.pipeline import module_after

CASES = sorted(path.parent.name for path in SHARED.glob("more-cases/*/ptq.json"))
IMAGES, (UNSEEN,) = samples(4), samples(1, seed=1)
GAINS = np.geomspace(1, 1e-3, 8, dtype=np.float32)


def model_with(nodes, feeds=IMAGES[0], **constants):
    return onnx.shape_inference.infer_shapes(named(model_of(nodes, feeds, **constants)))


def closeness(module, model, feeds, where=...):
    return sqnr(interpret(module, list(feeds.values()))[0][where], onnxruntime_outputs(model, feeds)[0][where])


def integer_layers(module):
    products = ops_of(module, graph.ContractionOp)
    return {node_names(op)[0]: dtype_of(op.inputs[1]).name for op in products if dtype_of(op.result).kind == "i"}


@pytest.mark.parametrize("case", CASES or ["absent"])
def test_shared_case(case):
    folder = shared_path("more-cases", case)
    model, wanted = onnx.load(folder / "model.onnx"), json.loads((folder / "ptq.json").read_text())

    def arrays(number, kind):
        paths = sorted(folder.glob(f"test_data_set_{number}/{kind}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    names = [value.name for value in model.graph.input]
    module = integer_module(model, [dict(zip(names, arrays(number, "input"), strict=True)) for number in range(4)])
    assert min(map(sqnr, interpret(module, arrays(0, "input")), arrays(0, "output"))) >= wanted["min_db"]
    assert {integer_layers(module).get(node) for node in wanted["int8_nodes"]} <= {"int8", "uint8"}


def uneven(middle):
    """The channels of `a` span three orders of magnitude, and `y` needs them all."""
    weights = {"first": normal(8, 8, 1, 1) * GAINS[:, None, None, None], "six": np.float32(6), "zero": np.float32(0)}
    weights |= {"last": normal(4, 8, 1, 1) / GAINS[:, None, None], "depthwise": normal(8, 1, 3, 3)}
    weights |= {"mix": normal(8, 8, 1, 1)}
    return model_with(f"a = Conv(x, first) {middle} y = Conv(b, last)", **weights)


@pytest.mark.parametrize(
    "middle",
    [
        "b = Relu(a)",
        "r = Relu(a) b = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r)",
        "r = Clip(a, zero, six) d = Conv <group = 8> (r, depthwise) b = Clip(d, zero, six)",
        "d = Conv <group = 8, pads = [1, 1, 1, 1]> (a, depthwise) b = Add(a, d)",
    ],
)
def test_uneven_channels_are_equalised_in_integers(middle):
    module = integer_module(uneven(middle), IMAGES)
    assert (conversions(module), float_layers(module), notices(module)) == ((1, 1), [], [])
    assert closeness(module, uneven(middle), UNSEEN) > 28


@pytest.mark.parametrize(
    "middle", ["b = HardSwish(a)", "m = GlobalAveragePool(a) c = Conv(m, mix) s = HardSigmoid(c) b = Mul(a, s)"]
)
def test_an_operator_in_the_way_of_equalising_becomes_float(middle):
    module = integer_module(uneven(middle), IMAGES)
    assert [integer_layers(module).get(name) for name in "ay"] == ["int8", "int8"]
    assert closeness(module, uneven(middle), UNSEEN) > 28


def test_an_mla_keeps_what_is_required_of_it_and_warns():
    quantized = quantize(uneven("b = HardSwish(a)"), IMAGES, target=without_vector_unit(), require="mla")
    assert set(quantized.precision.values()) == {"int8"}
    assert "output 'y' is only" in quantized.notices[0]
    assert "leaving out --require" in quantized.notices[0]
    assert quantize(uneven("b = HardSwish(a)"), IMAGES, target=without_vector_unit()).damage.outputs[0].sqnr > 24


def test_a_vector_unit_gives_more_bits_on_the_mla():
    """Its words have one scale, so channels that span 60 dB keep about 23 of their 14 bits' 84."""
    model, options = uneven("b = HardSwish(a)"), {"target": "mlsoc", "require": "mla"}
    assert quantize(model, IMAGES, precision="int8", **options).damage.outputs[0].sqnr < 10
    quantized = quantize(model, IMAGES, min_sqnr=30, **options)
    assert quantized.damage.outputs[0].sqnr > 20
    assert "float" not in (quantized.precision["a"], quantized.precision["y"])
    assert "output 'y' is only" in quantized.notices[-1]
    assert "leaving out --require" in quantized.notices[-1]


def test_an_mla_gives_up_no_layer_that_it_can_keep():
    """On a CPU the depthwise layer is the first to be float, as that costs nothing there."""
    model = sandwich("d = Conv <group = 8> (a, depthwise) b = Softmax <axis = 1> (d)")
    all_in_bytes = quantize(model, IMAGES, precision="int8").damage.outputs[0].sqnr
    targets = ("avx2", without_vector_unit())
    on_cpu, on_mla = (quantize(model, IMAGES, target=target, min_sqnr=all_in_bytes + 0.1) for target in targets)
    assert (on_cpu.precision["d"], on_mla.precision["d"]) == ("float", "int8")


def test_many_lookups_become_float_arithmetic():
    feeds = samples(2, shape=(1, 8, 128, 128))
    nodes = "a = Conv(x, w) h = HardSwish(a) d = Conv <group = 8> (h, depthwise) y = Conv(d, w)"
    model = model_with(nodes, feeds[0], w=normal(8, 8, 1, 1), depthwise=normal(8, 1, 3, 3))
    module = integer_module(model, feeds[:1])
    assert (integer_layers(module), ops_of(module, graph.LookupOp)) == ({"a": "int8", "y": "int8"}, [])
    assert "in float, which is quicker" in notices(module)[0]
    assert closeness(module, model, feeds[1]) > 30
    assert ops_of(integer_module(model, feeds[:1], precision="int8"), graph.LookupOp)


def test_the_processor_makes_no_difference():
    model = uneven("b = HardSwish(a)")
    first, second = (quantize(model, IMAGES, target=name, min_sqnr=45).to_onnx() for name in ("avx2", "cortex-a65"))
    assert first == second


def test_every_channel_of_a_small_output_counts():
    model = model_with(
        "a = Conv(x, first) p = MaxPool <kernel_shape = [2, 2]> (a) y = Conv <group = 8> (p, each)",
        first=normal(8, 8, 1, 1) * GAINS[:, None, None, None],
        each=normal(8, 1, 1, 1),
    )
    assert closeness(integer_module(model, IMAGES), model, UNSEEN, np.s_[:, -1]) > 20
    assert re.search(r"channel [5-7] of output .y.", notices(integer_module(model, IMAGES, precision="int8"))[0])


def test_what_only_an_argmax_reads_is_kept_accurate():
    model = uneven("b = HardSwish(a)")
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["best"], axis=1))
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="best"))
    (found,) = interpret(integer_module(model, IMAGES), [UNSEEN["x"]])
    assert (found == onnxruntime_outputs(model, UNSEEN)[0]).mean() > 0.9


@pytest.mark.parametrize("middle", ["relu", "residual", "tanh", "b = InstanceNormalization(a, bias, bias)"])
def test_16_bit_layers(middle):
    model, names = sandwich(middle), ("a", "c", "y") if middle == "residual" else ("a", "y")
    module = integer_module(model, IMAGES, precision=dict.fromkeys(names, "int16"))
    assert integer_layers(module) == dict.fromkeys(names, "int16")
    assert closeness(module, model, IMAGES[0]) > 50


@pytest.mark.slow
def test_16_bit_layers_compile_and_cannot_wrap():
    feeds = samples(2, shape=(1, 5, 3001))
    model = model_with("y = MatMul(x, w)", feeds[0], w=np.abs(normal(3001, 7)))
    compiled = afe.compile(model, calibration=feeds, precision={"y": "int16"}, strict=True)
    huge = {"x": np.full((1, 5, 3001), 1e9, np.float32)}
    assert_close(compiled.run(huge), compiled.interpret(huge), tolerance=0)
    assert (compiled.run(huge)[0] > 3001).all()
    assert sqnr(compiled.run(feeds[0])[0], onnxruntime_outputs(model, feeds[0])[0]) > 45


def test_16_bit_layers_with_odd_channels_have_dot_products():
    feeds = samples(2, shape=(1, 3, 10, 10))
    model = model_with("y = Conv <pads = [1, 1, 1, 1]> (x, w)", feeds[0], w=normal(16, 3, 3, 3))
    exported = quantize(model, feeds, precision={"y": "int16"}).to_onnx()
    assert any(isinstance(op, DotOp) for op in module_after("lower-to-loops", exported, "avx2").walk())
    assert sqnr(afe.compile(exported).run(feeds[0])[0], onnxruntime_outputs(model, feeds[0])[0]) > 50


def test_padded_positions_set_no_ranges():
    mask = np.arange(12).reshape(1, 1, 12) < 7
    bias = np.where(mask, 0, -1e4).astype(np.float32)
    feeds = [{"x": np.where(mask.mT, 1, 300) * x["x"], "bias": bias} for x in samples(4, shape=(1, 12, 16))]
    feeds = [{name: array.astype(np.float32) for name, array in feed.items()} for feed in feeds]
    nodes = "q = MatMul(x, w) k = Transpose <perm = [0, 2, 1]> (x) t = MatMul(q, k) s = Tanh(t) m = Add(s, bias)"
    model = model_with(f"{nodes} p = Softmax(m) v = MatMul(p, q) y = Add(v, q)", feeds[0], w=normal(16, 16) / 16)
    module = integer_module(model, feeds)
    assert not float_layers(module)
    assert closeness(module, model, feeds[0], np.s_[:, :7]) > 30


def test_uneven_rows_get_scales_of_their_own():
    def tokens(seed):
        sizes = np.random.default_rng(seed).permutation(np.geomspace(1, 1e-3, 12, dtype=np.float32))
        return {"x": samples(1, seed, (1, 12, 32))[0]["x"] * sizes[:, None]}

    feeds, unseen = [tokens(seed) for seed in range(4)], {"x": tokens(4)["x"] * 5}
    model = model_with("g = Gelu(x) y = MatMul(g, w)", feeds[0], w=normal(32, 128))
    quantized = quantize(model, feeds, precision={"g": "float"})
    assert quantized.damage.layers[-1].own_sqnr > 35
    module = integer_module(model, feeds, precision=quantized.precision)
    assert integer_layers(module) == {"y": "int8"}
    assert closeness(module, model, unseen) > 30  # One range for all would clip it.
    assert closeness(module, quantized.to_onnx(), unseen) > 50
    assert conversions(integer_module(model, feeds, precision="int8")) == (1, 1)


def test_embedding_tables_become_bytes():
    feeds = [{"ids": np.random.default_rng(seed).integers(0, 1000, (1, 9))} for seed in range(3)]
    table = normal(1000, 32) * np.geomspace(1, 1e-3, 1000, dtype=np.float32)[:, None]
    nodes = "e = Gather(table, ids) n = LpNormalization(e) y = MatMul(n, w)"
    model = model_with(nodes, feeds[0], table=table, w=normal(32, 8))
    module = integer_module(model, feeds[:2])
    assert sum(blob.array.nbytes for blob in large_blobs(module)) < 0.3 * table.nbytes
    assert closeness(module, model, feeds[2]) > 30
    exported = quantize(model, feeds[:2]).to_onnx()
    assert closeness(module, exported, feeds[2]) > 50


def test_float16_with_quantized_weights():
    feeds = [{"x": feed["x"].astype(np.float16)} for feed in IMAGES]
    steps, scales = np.rint(normal(8, 8, 3, 3) * 30).clip(-127, 127).astype(np.int8), GAINS.astype(np.float16) / 8
    nodes = "w = DequantizeLinear <axis = 0> (q, s) a = Conv(x, w) r = Relu(a) y = Conv(r, last)"
    constants = {"q": steps, "s": scales, "last": (normal(4, 8, 1, 1) / GAINS[:, None, None] / 9).astype(np.float16)}
    model = model_with(nodes, feeds[0], **constants)
    module = integer_module(model, feeds)
    assert integer_layers(module) == {"a": "int8", "y": "int8"}
    assert interpret(module, [feeds[0]["x"]])[0].dtype == np.float16
    assert closeness(module, model, feeds[0]) > 30


@pytest.mark.parametrize("tested", ["x", "a"])
def test_nans_that_the_model_masks_after_a_layer(tested):
    feeds = [{"x": np.where(np.arange(10)[:, None] < 8, feed["x"], np.float32("nan"))} for feed in IMAGES]
    nodes = f"a = MatMul(x, w) n = IsNaN({tested}) m = Where(n, zero, a) y = MatMul(m, w)"
    model = model_with(nodes, feeds[0], w=normal(10, 10), zero=np.float32(0))
    module = integer_module(model, feeds)
    assert list(integer_layers(module)) == (["a", "y"] if tested == "x" else ["y"])
    assert closeness(module, model, feeds[0]) > 30


@pytest.mark.parametrize("inputs", [10, 800])
def test_weights_are_rounded_for_the_least_output_error(inputs):
    generator = np.random.default_rng(0)
    x = generator.standard_normal((4000, 4)) @ generator.standard_normal((4, inputs)) + normal(4000, inputs) / 10
    weights = normal(inputs, 24)
    exact = weights / weight_scales(weight_peaks(weights[None], paired=True), np.zeros(24), 1)
    seen = Covariance(1, 1, inputs)
    seen.add(x[None, :2000].astype(np.float32))
    (steps,) = round_with_feedback(exact[None], seen, np.ones((1, inputs)), np.arange(inputs) ^ 1)
    ours, nearest = (np.square(x[2000:] @ (found - exact)).sum() for found in (steps, round_windows(exact[None])[0]))
    assert ours < 0.7 * nearest
    assert np.abs(steps.reshape(-1, 2, 24).sum(1)).max() <= 128


def test_long_steps_tell_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(display, "_LOG_SECONDS", 0)
    with display.progress_bar() as show:
        quantize(sandwich("relu"), IMAGES, progress=lambda activity: show(activity, None))
    lines = capsys.readouterr().err.splitlines()
    assert all(line.endswith(" s left") for line in lines)
    steps = {line.split()[1].rstrip(":") for line in lines}
    assert steps == {"calibrate", "round", "measure", "try"}
