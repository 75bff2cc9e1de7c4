"""Operators on axes whose sizes are settled at run time, against ONNX Runtime at several sizes."""

import numpy as np
import pytest

import afe
from afe.dialects.graph import HostOp
from afe.dialects.text import large_blobs, make_context, parse_module, print_module
from afe.errors import ModelError, SizeError
from afe.frontends.onnx.importer import import_onnx
from afe.passes.pipeline import SIMPLIFY
from afe.runtime.interpreter import interpret
from support import assert_close, onnxruntime_outputs
from support.onnx_text import normal, parse
from support.open_sizes import run_on_nans

CONSTANTS = {
    **{
        "zero": 0,
        "one": 1,
        "two": 2,
        "last": -1,
        "half": 0.5,
        "limit": 3.0,
        "w": normal(3, 2, 3, 3),
        "t": normal(2, 3, 3, 3),
    },
    **{"at0": [0], "at1": [1], "at2": [2], "at3": [3], "back1": [-1], "back3": [-3], "far": [2**63 - 1]},
    **{"doubled": [1.0, 1.0, 2.0, 2.0], "uneven": [1.0, 1.0, 1.5, 0.75], "pads": [0, 0, 1, 2, 0, 0, 2, 1]},
}
DIMS = {"batch": (1, 3), "height": (3, 12), "width": (3, 20)}
SHAPES = ((3, 2, 12, 20), (1, 2, 3, 3), (2, 2, 7, 10))
WIDTH = "s = Shape(x) n = Gather(s, last) ns = Unsqueeze(n, at0)"
CASES = [
    'y = Conv<auto_pad = "SAME_UPPER", strides = [2, 3]>(x, w)',
    'y = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [3, 2], strides = [2, 2]>(x)',
    "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 0]>(x)",
    "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1]>(x, t)",
    "a = GlobalAveragePool(x) b = ReduceMean(x, at3) y = Add(a, b)",
    "y = Resize(x, , doubled)",
    'y = Resize<mode = "linear">(x, , uneven)',
    'a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) s = Shape(x) y = Resize<nearest_mode = "floor">(a, , , s)',
    'a = Pad<mode = "reflect">(x, pads) y = Pad<mode = "wrap">(a, pads)',
    "a = Slice(x, back3, far, at3) y = Slice(a, back1, at0, at2, back1)",
    "a = Gather<axis = 3>(x, last) y = Flatten<axis = 0>(a)",
    "a, b = Split<axis = 3, num_outputs = 2>(x) y = Concat<axis = 3>(b, a)",
    f"{WIDTH} p = Concat<axis = 0>(back1, ns) a = Reshape(x, p) y = Softmax<axis = 0>(a)",
    f"{WIDTH} r = Range(zero, n, one) a = Cast<to = 1>(r) y = Mul(x, a)",
    f"{WIDTH} m = Mod(ns, at2) p = Concat<axis = 0>(m, ns) y = Pad(x, p, half, at3)",
    f"{WIDTH} a = Cast<to = 1>(ns) b = Mul(a, half) c = Floor(b) d = Cast<to = 7>(c) y = Slice(x, d, far, at3)",
    "s = Shape(x) e = Equal(s, last) p = Where(e, one, s) y = Expand(half, p)",
    """m = ReduceMax<keepdims = 0>(x) c = Less(m, limit)
    y = If(c) <then_branch = t () => (p) { p = Neg(x) }, else_branch = f () => (p) { p = Relu(x) }>""",
    "y = Loop(two, , x) <body = b (int64 i, bool c, h) => (d, n) { d = Identity(c) n = Add(h, x) }>",
    'y = Einsum<equation = "bcij,bckj->bik">(x, x)',
    "y = Attention<is_causal = 1>(q, q, q) q = Transpose<perm = [0, 1, 3, 2]>(a) a = Slice(x, at0, at3, at2)",
]


def image_model(nodes):
    return parse(f"g (float[batch, 2, height, width] x) => (y) {{ {nodes} }}", 23, **CONSTANTS)


def simplified(model, **options):
    """The module after the first passes, read back from its text. It must need no CPU stage."""
    module = import_onnx(model, **options)
    for kind in SIMPLIFY:
        kind().apply(make_context(), module)
    assert not any(isinstance(op, HostOp) for op in module.walk())
    return parse_module(print_module(module), constant={blob.digest: blob.array for blob in large_blobs(module)}.get)


@pytest.mark.parametrize("nodes", CASES)
def test_one_import_serves_every_size(nodes):
    model = image_model(nodes)
    module = simplified(model, dims=DIMS)
    for shape in SHAPES:
        x = normal(*shape)
        assert_close(interpret(module, [x]), onnxruntime_outputs(model, {"x": x}))


@pytest.mark.slow
@pytest.mark.parametrize("nodes", CASES)
def test_one_package_serves_every_size(nodes):
    model = image_model(nodes)
    compiled = afe.compile(model, dims=DIMS, strict=True)
    for shape in SHAPES:
        feeds = {"x": normal(*shape)}
        assert_close(run_on_nans(compiled, feeds), onnxruntime_outputs(model, feeds))


def test_sizes_that_the_graph_cannot_take_are_refused_on_entry():
    model = image_model(
        "a = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) b = Resize(a, , doubled) y = Add(b, x)"
    )
    module = simplified(model, shapes={"x": (1, 2, 4, (2, 20))})
    x = normal(1, 2, 4, 6)
    assert_close(interpret(module, [x]), onnxruntime_outputs(model, {"x": x}))
    with pytest.raises(SizeError, match=r"axis 3 of input 'x' \(width\) is 7, but Add:y needs .* to equal width"):
        interpret(module, [normal(1, 2, 4, 7)])
    with pytest.raises(SizeError, match="axis 3 of input 'x' is 22, but the model was compiled for width from 2 to 20"):
        interpret(module, [normal(1, 2, 4, 22)])


def test_kernels_take_over_again_after_an_operator_that_needs_fixed_sizes():
    model = parse("g (float[n, 2, 2] x) => (y) { a = Det(x) y = Relu(a) }")
    compiled, feeds = afe.compile(model, dims={"n": (1, 9)}), {"x": normal(5, 2, 2)}
    assert compiled.manifest.interpreted_nodes == ["Det:a"]
    assert_close(compiled.run(feeds), onnxruntime_outputs(model, feeds))


def test_a_range_for_no_dimension_is_refused():
    with pytest.raises(ModelError, match="no open dimension named 'depth'"):
        import_onnx(image_model("y = Relu(x)"), dims={"height": 2, "width": 2, "depth": (1, 4)})


def test_the_mla_needs_fixed_sizes():
    model = parse(
        """g (int8[1, 2, 8, width] x) => (y) { y = QLinearConv(x, scale, zero, w, scale, zero, scale, zero) }""",
        scale=0.1,
        zero=np.int8(0),
        w=np.ones((4, 2, 3, 3), np.int8),
    )
    with pytest.raises(ModelError, match=r"the MLA needs fixed sizes, and width can vary\. Give one size"):
        afe.compile(model, target="mlsoc", dims={"width": (4, 16)})


@pytest.mark.slow
def test_a_detector_is_compiled_with_its_tail():
    model = parse(
        """g (float[2, n, 4] boxes, float[2, 3, n] scores, float level, int64[1] k) => (rows, picked, places, top) {
            rows = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, level)
            numbers = Gather<axis = 1>(rows, two) picked = Gather<axis = 1>(boxes, numbers)
            hot = Greater(scores, level) places = NonZero(hot)
            top, order = TopK(scores, k) }""",
        most=[9],
        overlap=0.3,
        two=2,
    )
    compiled = afe.compile(model, dims={"n": (1, 70)}, strict=True)
    for count, level, k in ((70, -9, 70), (1, -9, 1), (33, 0.5, 4), (20, 9, 0)):
        scores = np.round(normal(2, 3, count), 1)  # with ties
        feeds = {
            "boxes": abs(normal(2, count, 4)),
            "scores": scores,
            "level": np.array(level, np.float32),
            "k": np.int64([k]),
        }
        expected = onnxruntime_outputs(model, feeds)
        assert_close(run_on_nans(compiled, feeds), expected)
        assert_close(compiled.interpret(feeds), expected)
    with pytest.raises(SizeError, match="do not suit the model at TopK"):
        compiled.run(feeds | {"k": np.int64([21])})


def test_int8_is_measured_before_a_length_that_its_noise_could_change():
    model = parse(
        """g (float[40, 8] x) => (y, z) {
            a = MatMul(x, w) hot = Greater(a, half) kept = Compress(a, hot) y = Exp(kept) z = ReduceSum(y) }""",
        w=normal(8, 6),
        half=0.5,
    )
    damage = afe.quantize(model, calibration=[{"x": normal(40, 8) * scale} for scale in (1, 0.9, 0.8)]).damage
    assert [output.name for output in damage.outputs] == ["z"]


def test_a_predicted_length_needs_a_bound():
    model = parse("g (float n) => (y) { r = Range(half, n, half) y = Neg(r) }", half=0.5)
    assert "bound it with --dim Range_r=0..N" in print_module(import_onnx(model))
    module = simplified(model, dims={"Range_r": (0, 8)})
    for limit in (4.5, 0, 1.2):
        feeds = {"n": np.array(limit, np.float32)}
        assert_close(interpret(module, [feeds["n"]]), onnxruntime_outputs(model, feeds))
    with pytest.raises(SizeError, match="make the size Range_r 9, but the model has room for 8"):
        interpret(module, [np.float32(5)])


@pytest.mark.slow
def test_a_recurrence_takes_as_many_steps_as_its_input_has():
    model = parse(
        """g (float[steps, batch, 3] x) => (y, h) {
            y, h = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r) }""",
        w=normal(2, 8, 3),
        r=normal(2, 8, 2),
    )
    compiled = afe.compile(model, dims={"steps": (1, 9), "batch": (1, 3)}, strict=True)
    for shape in ((9, 3, 3), (1, 1, 3), (4, 2, 3)):
        feeds = {"x": normal(*shape)}
        expected = onnxruntime_outputs(model, feeds)
        assert_close(run_on_nans(compiled, feeds), expected)
        assert_close(compiled.interpret(feeds), expected)


def test_parameters_of_an_open_length_must_fit_the_channels():
    model = parse("g (float[1, 3, 4] x, float[n] p) => (y) { y = InstanceNormalization(x, p, p) }", 23)
    module, feeds = simplified(model, dims={"n": (1, 5)}), {"x": normal(1, 3, 4), "p": normal(3)}
    assert_close(interpret(module, list(feeds.values())), onnxruntime_outputs(model, feeds))
    with pytest.raises(SizeError, match="needs n to equal 3"):
        interpret(module, [feeds["x"], normal(4)])


def test_an_open_size_that_is_never_as_large_is_expanded_from_one():
    model = parse("g (float[n, 2] x) => (y) { y = Expand(x, shape) }", 23, shape=[3, 2])
    module, feeds = simplified(model, dims={"n": (1, 2)}), {"x": normal(1, 2)}
    assert_close(interpret(module, [feeds["x"]]), onnxruntime_outputs(model, feeds))
    with pytest.raises(SizeError, match="needs n to equal 1"):
        interpret(module, [normal(2, 2)])


def test_a_long_sum_over_an_axis_that_may_be_empty():
    nodes = "a = Slice(x, at1, at2, at0) y = ReduceSum(a)"
    model = parse(f"g (float[n, 3000] x) => (y) {{ {nodes} }}", 23, **CONSTANTS)
    compiled = afe.compile(model, dims={"n": (1, 2)}, strict=True)
    for rows in (2, 1):
        feeds = {"x": np.abs(normal(rows, 3000))}
        assert_close(run_on_nans(compiled, feeds), onnxruntime_outputs(model, feeds))
