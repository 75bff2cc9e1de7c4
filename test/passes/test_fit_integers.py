"""Integer layers give numpy's exact results in every form that they take on a CPU."""

import numpy as np
import pytest

import afe
from afe.dialects.graph import ContractionOp
from afe.dialects.tensors import dtype_of
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import module_after


def requantized(sums, multiplier, zero):
    limits, steps = np.iinfo(zero.dtype), np.rint(sums.astype(np.float32) * np.float32(multiplier))
    return (steps + zero).clip(limits.min, limits.max).astype(zero.dtype)


def bottleneck(dtype, peak):
    """Expand, depthwise and project, with scales that are powers of two, so that there are ties to round."""
    random, limits = np.random.default_rng(peak), np.iinfo(dtype)
    x = random.integers(limits.min, limits.max + 1, (1, 12, 9, 11)).astype(dtype)
    zero, value, nodes = dtype(7), x, []
    constants = {"one": np.float32(1), "zero": zero, "none": np.int8(0)}
    for number, shape in enumerate([(44, 12, 1, 1), (44, 1, 3, 3), (20, 44, 1, 1)]):
        weights, bias = random.integers(-peak, peak, shape).astype(np.int8), random.integers(-999, 999, shape[0])
        constants |= {f"w{number}": weights, f"b{number}": bias.astype(np.int32), f"s{number}": np.float32(4 * peak)}
        settings = "<group = 44, pads = [1, 1, 1, 1]>" * (number == 1)
        source, result = ["x", "t0", "t1", "y"][number : number + 2]
        nodes += [
            f"{result} = QLinearConv {settings} ({source}, one, zero, w{number}, one, none, s{number}, zero, b{number})"
        ]
        centered = value.astype(np.int64) - zero
        if number == 1:
            padded = np.pad(centered, [(0, 0), (0, 0), (1, 1), (1, 1)])
            windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
            sums = np.einsum("nkyxab,kab->nkyx", windows, weights[:, 0])
        else:
            sums = np.einsum("ncyx,kc->nkyx", centered, weights[:, :, 0, 0])
        value = requantized(sums + bias[:, None, None], 1 / (4 * peak), zero)
    return model_of("  ".join(nodes), {"x": x}, **constants), {"x": x}, value


@pytest.mark.parametrize("optimize", ["speed", "size"])
@pytest.mark.parametrize("peak", [64, 128])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_bottleneck_is_exact(dtype, peak, optimize):
    model, feeds, expected = bottleneck(dtype, peak)
    np.testing.assert_array_equal(afe.compile(model, optimize=optimize).run(feeds)[0], expected)


@pytest.mark.parametrize(
    ("target", "peak", "dense"), [("avx2", 64, "uint8"), ("avx2", 128, "int16"), ("cortex-a65", 128, "int8")]
)
def test_only_pairs_that_could_saturate_become_words(target, peak, dense):
    module = module_after("fit-integers", bottleneck(np.int8, peak)[0], target)
    factors = [dtype_of(op.inputs[0]).name for op in module.walk() if isinstance(op, ContractionOp)]
    assert factors == [dense, "float32", dense]


def test_integers_that_wrap_or_truncate_do_not_stay_in_floats():
    feeds = {"x": normal(40) * 300}
    nodes = (
        "a = Cast <to = 6> (x)  b = Add (a, c)  y = Cast <to = 1> (b)  d = Cast <to = 2> (a)  y2 = Cast <to = 1> (d)"
    )
    model = model_of(nodes, feeds, c=np.int32(2**31 - 100))
    assert_close(afe.compile(model).run(feeds), onnxruntime_outputs(model, feeds), 0)
