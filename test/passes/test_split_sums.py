import numpy as np

import afe
from support import assert_close
from support.onnx_text import model_of


def test_long_sums_stay_accurate():
    shapes = {"image": (3, 160, 160), "prime": (2, 100_003), "round": (1, 1 << 16)}
    feeds = {name: np.full(shape, 0.7, np.float32) for name, shape in shapes.items()}
    for array in feeds.values():
        array[:, ::7] = 0.3
    nodes = "y = ReduceSum(image, two) y2 = ReduceSum(prime, one) y3 = ReduceSum(round, one)"
    model = afe.compile(model_of(nodes, feeds, one=[1], two=[1, 2]))
    sums = [x.sum(tuple(range(1, x.ndim)), np.float64, keepdims=True).astype(np.float32) for x in feeds.values()]
    assert_close(model.run(feeds), sums, 1e-5)
