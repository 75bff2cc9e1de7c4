import numpy as np

import afe
from afe.dialects.graph import ReduceOp
from support import assert_close
from support.onnx_text import model_of
from support.pipeline import module_after


def test_long_sums_stay_accurate():
    shapes = {"image": (3, 160, 160), "prime": (2, 100_003), "round": (1, 1 << 16)}
    feeds = {name: np.full(shape, 0.7, np.float32) for name, shape in shapes.items()}
    for array in feeds.values():
        array[:, ::7] = 0.3
    nodes = "y = ReduceSum(image, two) y2 = ReduceSum(prime, one) y3 = ReduceSum(round, one)"
    model = afe.compile(model_of(nodes, feeds, one=[1], two=[1, 2]))
    sums = [x.sum(tuple(range(1, x.ndim)), np.float64, keepdims=True).astype(np.float32) for x in feeds.values()]
    assert_close(model.run(feeds), sums, 1e-5)


def test_a_whole_tensors_extremes_are_found_by_columns():
    x = np.random.default_rng(0).standard_normal((9, 20, 30), np.float32)
    model = model_of("t = Transpose(x)  y = ReduceMax(t)  y2 = ReduceMin(x)", {"x": x})
    assert sum(isinstance(op, ReduceOp) for op in module_after("split-sums", model).walk()) == 4
    compiled = afe.compile(model)
    for corner in (0, 9, -9, np.nan):
        x[-1, -1, -1] = corner
        np.testing.assert_array_equal(compiled.run({"x": x}), [x.max(keepdims=True), x.min(keepdims=True)])
