"""exp, tanh and erf are as accurate as docs/architecture.md says, against double precision."""

import math

import numpy as np
import pytest

import afe
from support.differential import TARGETS
from support.onnx_text import model_of

RELATIVE_ERROR = 5e-7
SMALLEST_EXP = 2e-38


@pytest.mark.parametrize("target", TARGETS)
def test_exp_tanh_and_erf(target):
    every_magnitude = np.arange(0x00800000, 0x7F800000, 20011, np.uint32).view(np.float32)
    sizes = np.concatenate([every_magnitude, np.linspace(0, 10, 200_001), np.linspace(10, 90, 100_001), [np.inf]])
    feeds = {"x": np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)}
    model = model_of("y0 = Exp (x)  y1 = Tanh (x)  y2 = Erf (x)", feeds)
    exp, tanh, erf = afe.compile(model, target).run(feeds)

    x = feeds["x"].astype(np.float64)
    np.testing.assert_allclose(tanh, np.tanh(x), RELATIVE_ERROR)
    np.testing.assert_allclose(erf, np.vectorize(math.erf)(x), RELATIVE_ERROR)
    assert np.nanmax(np.abs([tanh, erf])) == 1
    with np.errstate(over="ignore"):
        expected = np.exp(x)
    expected[expected > np.finfo(np.float32).max] = np.inf
    is_tiny = expected < SMALLEST_EXP
    np.testing.assert_allclose(exp[~is_tiny], expected[~is_tiny], RELATIVE_ERROR)
    assert 0 == exp[is_tiny].min() <= exp[is_tiny].max() <= SMALLEST_EXP
    assert (exp[x == 0] == 1).all()
