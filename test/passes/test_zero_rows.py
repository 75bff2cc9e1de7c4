"""Convolutions that leave out the rows of their padding give ONNX Runtime's answer, however they are mapped."""

import numpy as np
import pytest

import afe
from afe.dialects import loop
from afe.dialects.kernel import ZERO_ROWS
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of
from support.pipeline import kernels_of, map_at_random, module_after

NO_REWRITES = ["winograd", "fuse-tiles"]


def convolution(random, images=1, taps=3, stride=1, dilation=1, pads=(1, 1)):
    feeds = {"x": random.integers(0, 256, (images, 8, 7, 14), np.uint8)}
    settings = f"strides = [{stride}, 1], dilations = [{dilation}, 1], pads = [{pads[0]}, 1, {pads[1]}, 1]"
    weights = random.integers(-64, 64, (8, 8, taps, 3), np.int8)
    return model_of(f"y = ConvInteger <{settings}> (x, w)", feeds, w=weights), feeds


def has_varying_loop(model):
    lowered = module_after("lower-to-loops", model, "avx2", skip=NO_REWRITES)
    return any(isinstance(op, loop.ForOp) and op.trips is not None for op in lowered.walk())


def test_only_rows_of_zeros_are_left_out():
    random = np.random.default_rng(0)
    model, feeds = convolution(random)
    assert has_varying_loop(model)
    scales = {"one": np.asarray(np.float32(1)), "z": np.asarray(np.uint8(3)), "wz": np.asarray(np.int8(0))}
    node = "y = QLinearConv <pads = [1, 1, 1, 1]> (x, one, z, w, one, wz, one, z)"
    assert not has_varying_loop(model_of(node, feeds, w=random.integers(-64, 64, (8, 8, 3, 3), np.int8), **scales))
    assert_close(afe.compile(model, optimize="size").run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize(
    "shape",
    [
        {"stride": 2},
        {"dilation": 3, "pads": (4, 2)},
        {"taps": 5, "pads": (0, 4)},
        {"images": 2, "taps": 9, "pads": (4, 4)},
    ],
    ids=str,
)
def test_with_any_mapping(shape):
    random = np.random.default_rng(0)
    model, feeds = convolution(random, **shape)
    module = module_after("assign-layouts", model, skip=NO_REWRITES)
    assert any(ZERO_ROWS in op.attributes for kernel in kernels_of(module) for op in kernel.walk())
    expected = onnxruntime_outputs(model, feeds)
    assert_close(afe.compile(module).run(feeds), expected)
    map_at_random(random, module)
    assert_close(afe.compile(module).run(feeds), expected)
