"""Roundings that end in saturating packs, against numpy: on this processor, with AVX2, and on the interpreter."""

import numpy as np
import pytest

import afe
from afe.dialects.apu import PackOp
from afe.runtime.interpreter import interpret
from afe.targets.host import missing_features
from afe.targets.target import load_target
from support.onnx_text import model_of
from support.pipeline import module_after

RANDOM = np.random.default_rng(0)


def rounded(x, zero):
    limits = np.iinfo(zero.dtype)
    return np.fmin(np.fmax(np.rint(x) + int(zero), limits.min), limits.max).astype(zero.dtype)


def packs_after_checking(model, x, expected):
    lowered = module_after("lower-to-loops", model, "avx2")
    np.testing.assert_array_equal(interpret(lowered, [x])[0], expected)
    for target in ("host", "avx2"):
        if not missing_features(load_target(target).cpu.isa):
            np.testing.assert_array_equal(afe.compile(model, target).run({"x": x})[0], expected)
    return [op for op in lowered.walk() if isinstance(op, PackOp)]


@pytest.mark.parametrize(
    ("columns", "zero", "scale"),
    [(64, np.uint8(3), 2.0**8), (43, np.int8(-128), 2.0**7), (16, np.uint8(0), 2.0**-24)],
    ids=["whole vectors", "a short vector", "steps beyond int32"],
)
def test_a_layers_results_saturate(columns, zero, scale):
    x, weights = RANDOM.integers(0, 256, (3, 8), np.uint8), RANDOM.integers(-64, 64, (8, columns), np.int8)
    constants = {"one": np.float32(1), "u0": np.uint8(0), "s0": np.int8(0), "scale": np.float32(scale), "zero": zero}
    node = "y = QLinearMatMul (x, one, u0, w, one, s0, scale, zero)"
    model = model_of(node, {"x": x}, w=weights, **{name: np.asarray(value) for name, value in constants.items()})
    packs = packs_after_checking(model, x, rounded(x.astype(float) @ weights / scale, zero))
    assert max(len(pack.vectors) for pack in packs) > 1


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_an_images_channels_are_interleaved(channels):
    x, zero = RANDOM.normal(0, 100, (1, channels, 2, 35)).astype(np.float32), np.uint8(114)
    x[0, 0, 0, :5] = np.nan, np.inf, -np.inf, 1e20, -1e20
    nodes = "q = QuantizeLinear (x, scale, zero)  y = Transpose <perm = [0, 2, 3, 1]> (q)"
    model = model_of(nodes, {"x": x}, scale=np.asarray(np.float32(0.5)), zero=np.asarray(zero))
    packs = packs_after_checking(model, x, rounded(2 * x, zero).transpose(0, 2, 3, 1))
    assert any(pack.interleaving is not None for pack in packs)
