"""The quantized operators that ONNX's node tests and ONNX Runtime's quantizer leave out."""

import numpy as np
import pytest

from afe import AfeError
from afe.runtime.interpreter import interpret
from support import onnxruntime_outputs
from support.int8 import integer_module
from support.onnx_text import model_of, normal

_BYTES = np.random.default_rng(0).integers(0, 256, 4096, np.uint8)
FEEDS = {"x": _BYTES[:72].reshape(1, 4, 3, 6), "m": _BYTES[100:130].reshape(5, 6), "f": normal(5, 6)}
CONSTANTS = {
    "s": 0.031,
    "t": 0.073,
    "z": np.array(101, np.uint8),
    "w": _BYTES[200:224].reshape(6, 4).view(np.int8) // 4,
    "v": _BYTES[300:306],
    "filters": _BYTES[400:448].reshape(2, 6, 2, 2).view(np.int8) // 4,
    "ws": [0.01, 0.02, 0.005, 0.013],
    "wz": np.array([0, 3, -2, 0], np.int8),
    "none": np.array(0, np.int8),
    "c": np.array([900, -4000, 7, 0], np.int32),
    "bias": normal(4),
    "mask": normal(5, 6) > 0,
}


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.QGemm <alpha = 0.5> (m, s, z, w, ws, wz, c, t, z)",
        "com.microsoft.QGemm (m, s, z, w, ws, wz, c)",
        "com.microsoft.QGemm <transA = 1> (m, s, z, m, s, z)",
        "com.microsoft.QLinearConv <channels_last = 1> (x, s, z, filters, s, none, t, z)",
        "com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (x, s, z, s, z)",
        "com.microsoft.QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (x, s, z, t, z)",
        "com.microsoft.QLinearAdd (m, s, z, v, t, z, t, z)",
        "com.microsoft.QLinearMul (m, s, z, v, s, z, t, z)",
        "com.microsoft.QLinearWhere (mask, m, s, z, v, t, z, t, z)",
        "com.microsoft.QLinearConcat <axis = -1> (t, z, m, s, z, m, t, z)",
        "com.microsoft.QLinearLeakyRelu <alpha = 0.2> (m, s, z, s, z)",
        "com.microsoft.DynamicQuantizeMatMul (f, w, ws, wz, bias)",
        "com.microsoft.MatMulIntegerToFloat (m, w, s, ws, z, wz, bias)",
        "MatMulInteger (x, w, z, wz)",
        "MatMulInteger (m, v, z, z)",
        "MatMulInteger (v, w, z)",
    ],
)
def test_against_onnxruntime(node):
    model = model_of(f"y = {node}", FEEDS, **CONSTANTS)
    (found,), (exact,) = interpret(integer_module(model), list(FEEDS.values())), onnxruntime_outputs(model, FEEDS)
    assert (found.shape, found.dtype) == (exact.shape, exact.dtype)
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-4)


def test_reduce_mean():
    """ONNX Runtime defines this operator, but has no kernel for it."""
    node = "y = com.microsoft.QLinearReduceMean <axes = [1], keepdims = 0> (m, s, z, t, z)"
    (found,) = interpret(integer_module(model_of(node, FEEDS, **CONSTANTS)), list(FEEDS.values()))
    np.testing.assert_array_equal(found, np.rint((FEEDS["m"].mean(1) - 101) * 0.031 / 0.073) + 101)


def test_scales_that_do_not_fit_their_axis():
    with pytest.raises(AfeError, match=r"axis 1 of \(5, 6\) cannot take scales"):
        integer_module(model_of("y = DequantizeLinear(m, ws)", FEEDS, **CONSTANTS))
