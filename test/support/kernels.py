"""Building DSL kernels, and comparing them with numpy."""

from pathlib import Path

import numpy as np

import afe
from afe import dsl


def sample(shape, dtype="float32", seed=0):
    """Integers cover their whole range."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    if dtype.kind == "f":
        return np.asarray(3 * random.standard_normal(shape), dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def placeholders(arrays):
    return [dsl.placeholder(array.shape, array.dtype, f"x{number}") for number, array in enumerate(arrays)]


def build(folder, inputs, outputs, **config):
    """Returns the path of the description."""
    config = {"name": "k", "tensor_list": [*inputs, *outputs], "kernel_meta_parent_dir": folder, **config}
    dsl.build(dsl.auto_schedule(outputs), config)
    return Path(folder, "kernel_meta", f"{config['name']}.json")


def assert_same(actual, expected, what=""):
    """Floats agree to a few roundings of the largest magnitude, and all else exactly."""
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    tolerance = largest * (1e-3 if expected.dtype == np.float16 else 2e-6)
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=tolerance, err_msg=what)


def check_cases(folder, arrays, cases, **config):
    """Each case is a DSL function and numpy's, of all the arrays. They share one object, which saves time."""
    inputs = placeholders(arrays)
    outputs = [function(*inputs) for function, _ in cases.values()]
    results = afe.load_kernel(build(folder, inputs, outputs, **config))(*arrays)
    for (name, (_, reference)), result in zip(cases.items(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_same(result, reference(*arrays), name)
