# ruff: noqa: E501 (the tables keep a case to a line)
"""What ONNX's node tests leave out: older opsets, odd ranks, empty tensors and other domains."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afe import AfeError
from afe.frontends.onnx.importer import import_onnx
from afe.runtime.interpreter import interpret
from support import assert_close, onnxruntime_outputs
from support.onnx_text import imported_outputs, model_of, normal

X = {"x": normal(2, 3, 4, 5)}
ROWS = {"x": normal(2, 3, 8), "s": normal(2, 3, 8)[::-1].copy()}
INTS = {"x": np.arange(-12, 12, dtype=np.int32).reshape(2, 3, 4)}
EMPTY = {"x": normal(2, 0, 3)}
CHANNELS = {"a": normal(3), "b": normal(3) * 2, "v": normal(3) ** 2}
NORM = {"a": normal(8), "b": normal(8) * 2}

CASES = [
    (7, "y = Slice<starts=[1, -3], ends=[100, -1], axes=[1, 3]>(x)", X, {}),
    (7, "y = Pad<pads=[0, 1, 2, -1, 0, 0, 1, 2], value=1.5>(x)", X, {}),
    (7, 'y = Pad<pads=[0, 0, 2, 1, 0, 0, 1, 2], mode="reflect">(x)', X, {}),
    (7, "y = Clip<min=-0.5>(x) y2 = Clip<max=0.25, min=0.0>(x)", X, {}),
    (7, "u = Unsqueeze<axes=[0, 3]>(x) y = Squeeze<axes=[3]>(u) y2 = Squeeze(u)", X, {}),
    (7, "y, y2 = Split<axis=3, split=[2, 3]>(x) y3, y4 = Split<axis=2>(x)", X, {}),
    (7, "y = BatchNormalization<epsilon=0.1, spatial=1>(x, a, b, b, v)", X, CHANNELS),
    (7, "y = BatchNormalization<spatial=0>(x, a, a, a, v)", X, {"a": normal(3, 4, 5), "v": normal(3, 4, 5) ** 2}),
    (7, "y = Dropout<ratio=0.3>(x)", X, {}),
    (7, "y = PRelu(x, a)", X, {"a": normal(3, 1, 1)}),
    (7, "y = LRN<size=3, alpha=0.5>(x)", X, {}),
    (11, "y = Softmax(x) y2 = LogSoftmax<axis=2>(x) y3 = Hardmax<axis=-2>(x)", X, {}),
    (11, "y = ReduceSum<axes=[1, -1], keepdims=0>(x) y2 = ReduceMean(x) y3 = ReduceL2<axes=[0]>(x)", X, {}),
    (11, "y = Slice(x, s, e, a, t)", X, {"s": [-1, 2], "e": [2**63 - 1, 2**31 - 1], "a": [1, 3], "t": [-1, -2]}),
    (11, " ".join(f"y{op} = {op}Pool<kernel_shape=[5, 7], strides=[2, 7]>(x)" for op in ("Max", "Average", "Lp")), X, {}),
    (13, "y = ReduceMean<axes=[2]>(x) y2 = ReduceL1(x) y3 = ArgMax<axis=1>(x) y4 = Sign(x)", INTS, {}),
    (13, "y = Pow(x, a) y2 = Pow(x, b) y3 = Mod(x, c)", INTS, {"a": 2, "b": [3.0], "c": np.int32(-5)}),
    (13, "a = Abs(x) y = Pow(a, h) y2 = Pow(x, t)", X, {"h": 0.5, "t": np.full((2, 1, 1, 1, 1), 3, np.float32)}),
    (13, "y = Gather<axis=2>(x, a) y2 = Gather<axis=1>(x, b) y3 = Gather<axis=3>(x, c)", X, {"a": -1, "b": [[2, 2]], "c": [[4, 3], [2, 1]]}),
    (13, "y = Gather<axis=-1>(x, i)", X | {"i": np.array([[0, -1, 3], [2, 2, -5]], np.int32)}, {}),
    (13, "y = GatherElements<axis=1>(x, i)", INTS | {"i": np.array([[[0, -1], [2, 1]]])}, {}),
    (13, "y = GatherND<batch_dims=1>(x, i)", X | {"i": np.array([[[0, -1], [2, 1]], [[-3, 3], [1, 0]]])}, {}),
    (13, "y = MatMul(x, a) y2 = MatMul(b, x) y3 = MatMul(a, a)", X, {"a": normal(5), "b": normal(4)}),
    (13, "y = MatMul(x, a)", INTS, {"a": np.arange(8, dtype=np.int32).reshape(4, 2)}),
    (13, "y = Tile(x, r) y2 = Expand(x, s)", X, {"r": [2, 1, 3, 1], "s": [2, 1, 1, 1, 1]}),
    (13, "y = ReduceSum(x, a) y2 = Softmax<axis=1>(x) y3 = Concat<axis=1>(x, c) y4 = Relu(x)", EMPTY, {"a": [1], "c": normal(2, 1, 3)}),
    (13, "y = Exp(x) y2 = ReduceMax(x) y3 = Reshape(x, s) y4 = Shape(x)", {"x": normal()}, {"s": [1, 1]}),
    (13, "y = Sigmoid(x) y2 = Softplus(x) y3 = Tanh(x)", {"x": np.float32([-200, -20, 0, 20, 200])}, {}),
    (13, "y = Det(x)", {"x": normal(3, 6, 6)}, {}),
    (13, "y = Det(x)", {"x": np.float32([[[0, 1], [1, 0]], [[0, 1], [0, 2]]])}, {}),
    (13, "q = SplitToSequence<axis=1, keepdims=0>(x) e = SequenceErase(q, i) t = SequenceAt(q, i) r = SequenceInsert(e, t) y = ConcatFromSequence<axis=-1, new_axis=1>(r) y2 = SequenceLength(e)", X, {"i": 0}),
    (17, "q = SplitToSequence<axis=3>(x, n) r = SequenceMap<body = f (float[] e) => (float[] o) { o = Neg(e) }>(q) y = ConcatFromSequence<axis=3>(r)", X, {"n": 2}),
    (17, "y = DFT<inverse=1>(x, n)", {"x": normal(1, 2500, 2)}, {"n": 4096}),
    (17, "y = STFT(x, s, w)", {"x": normal(2, 200, 1)}, {"s": 12, "w": normal(32)}),
    (17, "i = NonZero(x) a = Cast<to=1>(i) y = STFT(a, s, w)", {"x": normal(60)}, {"s": 5, "w": normal(20)}),
    (18, "y = Mish(x)", {"x": normal(50) * 20}, {}),
    (18, "y = GroupNormalization<num_groups=2>(x, a, a)", {"x": normal(2, 4, 5)}, {"a": normal(2)}),
    (19, 'y = Pad<mode="wrap">(x, p, , a) y2 = Pad<mode="edge">(x, p, , a)', X, {"p": [7, 1, 2, 0], "a": [-1, 1]}),
    (21, "y = Elu(x) y2 = Softmax(x) y3 = ReduceMean(x) y4 = Gelu(x)", {"x": normal(4, 70, dtype=np.float16)}, {}),
    (17, "y = com.microsoft.Gelu(x) y2 = com.microsoft.BiasGelu(x, a) y3 = com.microsoft.FastGelu(x, b) y4 = com.microsoft.QuickGelu(x)", ROWS, NORM),
    (17, "y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, s)", ROWS, {}),
    (17, "y = com.microsoft.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, s)", ROWS, {}),
    (17, 'y, "", "", y2 = com.microsoft.SkipLayerNormalization<epsilon=0.1>(x, s, a, b, a)', ROWS, NORM),
    (17, "y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, s, a) y2 = SimplifiedLayerNormalization(x, a)", ROWS, NORM),
    (17, "y = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 3.0]>(x)", {"x": normal(3, 2)}, {}),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "nodes", "feeds", "constants"), CASES, ids=[f"{c[0]} {c[1][:40]}" for c in CASES])
def test_agrees_with_onnx_runtime(opset, nodes, feeds, constants):
    model = model_of(nodes, feeds, opset, **constants)
    tolerance = 1e-3 if feeds["x"].dtype == np.float16 else 1e-4  # one unit in the last place
    assert_close(imported_outputs(model, feeds), onnxruntime_outputs(model, feeds), tolerance)


@given(st.integers(1, 5), st.integers(-8, 8), st.integers(-8, 8), st.integers(-3, 3).filter(bool))
def test_slices_are_clamped_as_in_onnx_runtime(size, start, end, step):
    feeds = {"x": normal(size)}
    model = model_of("y = Slice(x, s, e, a, t)", feeds, s=[start], e=[end], a=[0], t=[step])
    assert_close(imported_outputs(model, feeds), onnxruntime_outputs(model, feeds), 0)


@settings(max_examples=150)
@given(st.data())
def test_einsum_is_numpys(data):
    sizes = {"a": 2, "b": 3, "C": 1, "d": 4}
    terms = data.draw(st.lists(st.text(list(sizes), max_size=3), min_size=1, max_size=3))
    batches = [data.draw(st.sampled_from([(), (), (2,), (3, 1)])) for _ in terms]
    arrays = [
        normal(*batch, *map(sizes.get, term)) + n for n, (batch, term) in enumerate(zip(batches, terms, strict=True))
    ]
    equation = ",".join("..." * bool(batch) + term for batch, term in zip(batches, terms, strict=True))
    if data.draw(st.booleans()):
        labels = data.draw(st.permutations(sorted(set("".join(terms)))))
        equation += f"->{''.join(labels[: data.draw(st.integers(0, 3))])}..."
    feeds = {f"x{n}": np.asarray(array, np.float64) for n, array in enumerate(arrays)}
    model = model_of(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    assert_close(imported_outputs(model, feeds), [np.asarray(np.einsum(equation, *feeds.values()))], 1e-9)


def test_a_long_transform_is_numpys():
    feeds = {"x": normal(2, 4100, 1)}
    expected = np.fft.rfft(feeds["x"], axis=1).view(np.float32)
    assert_close(imported_outputs(model_of("y = DFT<onesided=1>(x)", feeds), feeds), [expected], 1e-5)


def test_layer_norm_survives_a_large_mean():
    feeds = {"x": normal(2, 64) + 1000}
    wide = feeds["x"].astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    model = model_of("y = LayerNormalization(x, s)", feeds, s=[1.0] * 64)
    assert_close(imported_outputs(model, feeds), [expected.astype(np.float32)])


@pytest.mark.parametrize("index", [[0, 3], [1, -4], [2, 0], [-3, 0]])
def test_gather_nd_checks_each_part_of_an_index(index):
    feeds = {"x": normal(2, 3), "i": np.array([index])}
    with pytest.raises(AfeError, match="outside"):
        imported_outputs(model_of("y = GatherND(x, i)", feeds), feeds)


def test_random_numbers_have_their_distributions_and_change_unless_seeded():
    feeds = {"x": np.full(4000, 0.25, np.float32), "logits": np.log(np.float32([[1, 3]]))}
    nodes = """y = RandomNormalLike<mean=2.0, scale=3.0, seed=1.0>(x)
        y2 = RandomUniform<shape=[4000], low=4.0, high=6.0, seed=2.0>()
        y3 = Bernoulli<seed=3.0>(x) y4 = Multinomial<sample_size=4000, seed=4.0>(logits) y5 = RandomUniformLike(x)"""
    module = import_onnx(model_of(nodes, feeds))
    first, second = (interpret(module, list(feeds.values())) for _ in range(2))
    moments = [(y.mean(), y.std()) for y in first[:4]]
    np.testing.assert_allclose(moments, [(2, 3), (5, 3**-0.5), (0.25, 0.433), (0.75, 0.433)], rtol=0.08)
    assert [np.array_equal(a, b) for a, b in zip(first, second, strict=True)] == [True] * 4 + [False]
