# ruff: noqa: E501 (the table keeps a case to a line)
"""The operators that ONNX Runtime's optimiser and quantizers write, against ONNX Runtime."""

import numpy as np
import pytest

import afe
from support import assert_close, onnxruntime_outputs
from support.onnx_text import imported_outputs, model_of, normal


def octets(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(256, size=shape).astype(dtype)


IMAGE, FILTERS = {"x": normal(1, 4, 5, 5)}, {"w": normal(4, 4, 3, 3), "b": normal(4)}
TOKENS = {"x": normal(2, 3, 8)}
CROSS = TOKENS | {"k": normal(2, 5, 8), "v": normal(2, 5, 12)}
PROJECTION = {"w": normal(8, 24) / 3, "b": normal(24)}
FLAGS = np.int32([[1, 0, 1, 1, 0], [1, 1, 1, 0, 0]])
IDS = {"x": np.int32([[4, 0, 2], [1, 1, 3]]), "s": np.int32([[0, 0, 1], [0, 1, 1]]), "m": FLAGS[:, 2:].copy()}
TABLES = {"w": normal(5, 8), "p": normal(6, 8), "t": normal(2, 8), "a": normal(8), "b": normal(8) * 2}
STEPS = {"x": normal(5, 2, 6), "h": normal(2, 2, 4)}
# Of 7 bits, since ONNX Runtime's sums saturate on AVX2.
MATRICES = {"w": octets(2, 6, 16, dtype=np.int8) // 2, "r": octets(2, 4, 16, dtype=np.int8) // 2, "b": normal(2, 32)}
LSTM = 'y, y2, y3 = com.microsoft.DynamicQuantizeLSTM<hidden_size=4, direction="bidirectional">(x, w, r, b, "", h, "", "", s, z, s, z)'
ROWS = {"x": normal(2, 40)}

CASES = [
    ('y = com.microsoft.FusedConv<activation="Relu", pads=[1, 1, 1, 1]>(x, w, b, x)', IMAGE, FILTERS),
    ('y = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 6.0]>(x, w) y2 = com.microsoft.FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>(x, w, b)', IMAGE, FILTERS),
    ('y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, w, b)', ROWS, {"w": normal(4, 40), "b": normal(4)}),
    ("y, y2, y3 = com.microsoft.EmbedLayerNormalization(x, s, w, p, t, a, b, m)", IDS, TABLES),
    ('y, y2 = com.microsoft.EmbedLayerNormalization(x, "", w, p, "", a, b, "", s)', IDS, TABLES),
    ("y = com.microsoft.Attention<num_heads=2>(x, w, b, m)", TOKENS | {"m": np.int32([2, 3])}, PROJECTION),
    ('y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.2>(x, w, b, "", "", r)', TOKENS, PROJECTION | {"r": normal(1, 2, 3, 3)}),
    ("y, y2 = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, m, p)", TOKENS | {"m": FLAGS, "p": normal(2, 2, 2, 2, 4)}, PROJECTION),
    ("y = com.microsoft.MultiHeadAttention<num_heads=2, mask_filter_value=-2.0>(x, k, v, b, m, r)", CROSS | {"m": FLAGS}, {"b": normal(28), "r": normal(2, 2, 3, 5)}),
    ("y = com.microsoft.MultiHeadAttention<num_heads=2>(x, k, k, b, m)", TOKENS | {"k": normal(2, 2, 5, 4), "m": np.int32(normal(2, 3, 5) > -0.5)}, {"b": normal(24)}),
    ('y, y2, y3 = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", "", "", p, p)', TOKENS | {"p": normal(2, 2, 4, 4)}, {}),
    (LSTM, STEPS, MATRICES | {"s": [0.004, 0.006], "z": np.int8([0, 0])}),
    (LSTM, STEPS, MATRICES | {"s": abs(normal(2, 16)) / 200, "z": np.zeros((2, 16), np.int8)}),
    ("y = com.microsoft.MatMulIntegerToFloat(x, w, s, t, z)", {"x": octets(6, 6)}, {"w": octets(6, 6) // 2, "s": normal(6), "t": np.float32(0.1), "z": np.uint8(9)}),
    ("y = com.microsoft.MatMulIntegerToFloat(x, w, s, t, z, u, b)", {"x": octets(2, 4, 6)}, {"w": octets(6, 4) // 2, "s": normal(2, 4, 1), "t": normal(4), "z": np.uint8(9), "u": octets(4), "b": normal(4)}),
    ("y = com.microsoft.DynamicQuantizeMatMul(x, w, t, u, b)", {"x": normal(4, 4)}, {"w": octets(4, 4) // 2, "t": normal(4), "u": octets(4), "b": normal(4)}),
    ("y = com.microsoft.MatMulNBits<K=40, N=3, bits=4, block_size=16>(x, w, s)", ROWS, {"w": octets(3, 3, 8), "s": normal(9)}),
    ('y = com.microsoft.MatMulNBits<K=40, N=3, bits=4, block_size=16>(x, w, s, z, "", b)', ROWS, {"w": octets(3, 3, 8), "s": normal(3, 3), "z": octets(3, 2), "b": normal(3)}),
    ("y = com.microsoft.MatMulNBits<K=40, N=3, bits=8, block_size=32>(x, w, s, z)", ROWS, {"w": octets(3, 2, 32), "s": normal(3, 2), "z": octets(3, 2)}),
]  # fmt: skip


@pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("nodes", "feeds", "constants"), CASES, ids=[c[0].partition("microsoft.")[2][:40] for c in CASES]
)
def test_agrees_with_onnx_runtime(nodes, feeds, constants, native):
    model = model_of(nodes, feeds, 17, **constants)
    outputs = afe.compile(model, strict=True).run(feeds) if native else imported_outputs(model, feeds)
    assert_close(outputs, onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize(("more", "attributes"), [("", ""), (", b, past", '<activation = "silu", dilation = 2>')])
def test_a_causal_convolution_carries_its_last_tokens(more, attributes):
    feeds = {"x": normal(2, 5, 3), "past": normal(2, 5, 4)}
    nodes = f"y, y_present = com.microsoft.CausalConvWithState {attributes} (x, w{more})"
    model = model_of(nodes, feeds, w=normal(5, 1, 3), b=normal(5))
    assert_close(imported_outputs(model, feeds), onnxruntime_outputs(model, feeds))
