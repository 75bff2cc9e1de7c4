"""Rewrites that skip work keep ONNX Runtime's results."""

import numpy as np
import pytest

import afe
from afe.dialects.graph import ConvOp
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import module_after


@pytest.mark.parametrize(("classes", "is_lookup"), [([0, 1, 2, 3, 4], True), ([0, 1, 1, 3, 4], False)])
def test_a_one_hot_product_is_a_lookup(classes, is_lookup):
    feeds = {"x": np.array([[[3], [0], [-1], [-3], [5], [99], [4], [1]]])}
    nodes = "e = Equal (x, classes)  h = Cast <to = 1> (e)  y = MatMul (h, w)"
    model = model_of(nodes, feeds, classes=classes, w=normal(5, 9))
    assert ("graph.matmul" not in {op.name for op in module_after("fold", model).walk()}) == is_lookup
    assert_close(afe.compile(model).run(feeds), onnxruntime_outputs(model, feeds), 0)


@pytest.mark.parametrize(
    ("image", "pads", "strides", "window"),
    [((2, 9), [2, 2, 2, 2], [1, 1], (3, 5)), ((1, 2), [3, 2, 1, 4], [1, 2], (1, 4)), ((3, 3), [2] * 4, [1, 1], (5, 5))],
)
def test_taps_that_see_only_padding_are_dropped(image, pads, strides, window):
    feeds = {"x": normal(1, 8, *image)}
    model = model_of(f"y = Conv <group = 8, pads = {pads}, strides = {strides}> (x, w)", feeds, w=normal(8, 1, 5, 5))
    module = module_after("split-padding", model)
    assert [op.window.sizes for op in module.walk() if isinstance(op, ConvOp)] == [window]
    assert_close(afe.compile(module).run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("step", ["y = Floor (q)", "r = Relu (q)  y = Floor (r)", "y = Less (q, x)"])
def test_a_quotient_that_meets_a_step_is_not_made_a_product(step):
    feeds = {"x": np.arange(1, 200, dtype=np.float32)[:, None]}
    model = model_of(f"m = MatMul (x, w)  q = Div (m, d)  {step}", feeds, w=[[41.0]], d=41.0)
    assert_close(afe.compile(model).run(feeds), onnxruntime_outputs(model, feeds), 0)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "regrouped"),
    [(8, 4, 4, [4]), (16, 3, 2, [4]), (3, 5, 11, [1, 1, 1]), (4, 6, 24, [4]), (9, 2, 3, [9])],
)
def test_groups_become_whole_vectors(groups, channels, filters, regrouped):
    feeds, weights = {"x": normal(2, groups * channels, 7, 9)}, normal(groups * filters, channels, 3, 3)
    model = model_of(f"y = Conv <group = {groups}, pads = [1, 0, 2, 1], strides = [2, 1]> (x, w)", feeds, w=weights)
    module = module_after("regroup", model, "avx2")
    assert [op.groups.data for op in module.walk() if isinstance(op, ConvOp)] == regrouped
    assert_close(afe.compile(model).run(feeds), onnxruntime_outputs(model, feeds))
