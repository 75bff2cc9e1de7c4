"""A product that reads a softmax is scaled by the reciprocal of its sum afterwards."""

import numpy as np
import pytest

import afe
from support.onnx_text import model_of, normal
from support.oracle import assert_close, onnxruntime_outputs


@pytest.mark.parametrize("weights", ["p", "guarded"])
def test_rows_that_are_wholly_masked_stay_nan_or_become_zero(weights):
    nodes = f"""
        p = Softmax (scores)
        is_nan = IsNaN (p)
        guarded = Where (is_nan, zero, p)
        y = MatMul ({weights}, values)
    """
    feeds = {"scores": 30 * normal(2, 5, 21), "values": normal(2, 21, 4)}
    feeds["scores"][0, 1] = feeds["scores"][1, 2, 3:] = -np.inf
    model = model_of(nodes, feeds, zero=0.0)
    compiled = afe.compile(model)
    assert_close(compiled.run(feeds), onnxruntime_outputs(model, feeds))
    assert any("graph.mul" in line and "2x5x4" in line for line in compiled.package.ir.splitlines())
