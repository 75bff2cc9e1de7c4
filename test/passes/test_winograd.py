"""Float Winograd convolutions, with each tile size, whichever the cost model would choose."""

import numpy as np
import pytest

import afe
from afe.dialects.graph.winograd import WinogradInputOp, WinogradOp
from afe.mapping.winograd import TRANSFORMS, transform_weights
from afe.passes import winograd
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, module_after, nest


@pytest.fixture(params=TRANSFORMS)
def tile(request, monkeypatch):
    monkeypatch.setattr(winograd, "best_tile", lambda *_: request.param)
    return request.param


def test_the_transforms_give_a_correlation(tile):
    image, weights = normal(tile + 2, tile + 2, dtype=np.float64), normal(3, 3, dtype=np.float64)
    into, out = np.array(TRANSFORMS[tile].input), np.array(TRANSFORMS[tile].output)
    products = transform_weights(weights[:, :, None, None], tile)[:, :, 0, 0] * (into @ image @ into.T)
    expected = [[(image[y : y + 3, x : x + 3] * weights).sum() for x in range(tile)] for y in range(tile)]
    np.testing.assert_allclose(out @ products @ out.T, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("shape", "filters", "pads", "is_nested"),
    [
        ((1, 16, 8, 8), 16, [1, 1, 1, 1], False),
        ((2, 5, 13, 6), 19, [0, 2, 1, 0], False),
        ((1, 3, 1, 3), 1, [1, 0, 1, 0], False),
        ((2, 24, 15, 9), 40, [1, 1, 1, 1], True),
        pytest.param((1, 512, 7, 7), 64, [1, 1, 1, 1], False, marks=pytest.mark.slow),
        pytest.param((1, 32, 57, 55), 32, [1, 1, 1, 1], True, marks=pytest.mark.slow),
    ],
)
def test_images_that_end_inside_a_tile(tile, shape, filters, pads, is_nested):
    feeds = {"x": np.abs(normal(*shape))}  # as after a ReLU: an offset is what costs Winograd its accuracy
    nodes = f"c = Conv <pads = {pads}> (x, w, b)  y = LeakyRelu (c)"
    model = model_of(nodes, feeds, w=normal(filters, shape[1], 3, 3), b=normal(filters))
    module = module_after("fuse", model)
    assert [op.tile.data for op in module.walk() if isinstance(op, WinogradOp)] == [tile, tile]
    if is_nested:
        kernels = kernels_of(module)
        first = next(n for n, op in enumerate(kernels) if any(isinstance(part, WinogradInputOp) for part in op.walk()))
        nest(kernels[first : first + 3])
    compiled, expected = afe.compile(module), onnxruntime_outputs(model, feeds)
    assert_close(compiled.run(feeds), expected, 3e-5)
    assert_close(compiled.interpret(feeds), expected, 3e-5)


@pytest.mark.parametrize("attribute", ["strides = [1, 2]", "dilations = [2, 1]", "group = 2"])
def test_other_convolutions_are_left_alone(tile, attribute):
    weights = normal(8, 4 if "group" in attribute else 8, 3, 3)
    model = model_of(f"y = Conv <{attribute}> (x, w)", {"x": normal(1, 8, 9, 9)}, w=weights)
    assert not any(isinstance(op, WinogradOp) for op in module_after("winograd", model).walk())


def test_optimizing_for_size_keeps_the_weights_small_and_an_infinity_in_its_window(tile):
    feeds, weights = {"x": normal(1, 16, 12, 12)}, np.abs(normal(16, 16, 3, 3))
    feeds["x"][0, 0, 5, 5] = np.inf
    model = model_of("y = Conv (x, w)", feeds, w=weights)
    compiled = afe.compile(model, optimize="size")
    assert compiled.manifest.weight_bytes == weights.nbytes
    assert_close(compiled.run(feeds), onnxruntime_outputs(model, feeds))
