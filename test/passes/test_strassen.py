"""Strassen's matmul keeps ONNX Runtime's results, and its epilogue."""

import numpy as np
import pytest

import afe
from afe.dialects.graph.strassen import StrassenOutputOp
from afe.runtime.interpreter import interpret
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, module_after


def has_strassen(op):
    return any(isinstance(inner, StrassenOutputOp) for inner in op.walk())


@pytest.mark.parametrize(
    ("epilogue", "fused"),
    [
        ("b = Add (p, bias)  e = Erf (b)  y = Mul (b, e)", {"graph.add", "graph.erf", "graph.mul"}),
        ("y = Sub (skip, p)", {"graph.sub"}),
        ("r = Relu (p)  y = Mul (r, gate)", {"graph.max"}),
        ("y = Softmax (p)  y2 = Relu (p)", set()),
    ],
)
def test_a_product_and_what_follows_it(epilogue, fused):
    feeds = {"x": normal(2, 66, 272), "skip": normal(2, 66, 448), "gate": normal(2, 66, 1)}
    model = model_of(f"p = MatMul (x, w)  {epilogue}", feeds, w=normal(272, 448) / 16, bias=normal(448))
    (kernel,) = filter(has_strassen, kernels_of(module_after("fuse", model, "avx2")))
    assert fused <= {op.name for op in kernel.walk()}
    module, expected = module_after("strassen", model), onnxruntime_outputs(model, feeds)
    compiled = afe.compile(module)
    assert_close(compiled.run(feeds), expected, 1e-5)
    assert_close(compiled.interpret(feeds), expected, 1e-5)


@pytest.mark.parametrize("shape", [(132, 272), (132, 1, 272), (4, 33, 272), (66, 2, 272), (1, 2, 272)])
def test_samples_of_a_batch_are_never_mixed_and_few_rows_gain_nothing(shape):
    model = model_of("y = MatMul (x, w)", {"x": np.zeros(shape, np.float32)}, w=normal(272, 448))
    assert not has_strassen(module_after("strassen", model, "avx2"))


@pytest.mark.parametrize("other", [(1, 1, 2, 1), (3, 1, 1, 1)])
def test_the_model_may_cut_the_result_in_halves_itself(other):
    feeds = {"x": normal(2, 66, 272), "other": normal(*other)}
    nodes = "p = MatMul (x, w)  h = Reshape (p, halves)  a = Add (h, other)  r = Reshape (a, rows)  y = Add (r, bias)"
    model = model_of(nodes, feeds, w=normal(272, 448), halves=[132, 2, 224], rows=[-1, 448], bias=normal(448))
    module = module_after("strassen", model, "avx2")
    assert has_strassen(module)
    assert_close(interpret(module, [*feeds.values()]), onnxruntime_outputs(model, feeds), 1e-5)


@pytest.mark.parametrize(("part", "factor"), [(np.s_[0], 1e-5), (np.s_[0], 0), (np.s_[:, 0], 1e5), ((3, 5), np.inf)])
def test_weights_of_unlike_sizes_are_not_summed(part, factor):
    weights = normal(272, 448)
    weights[part] *= factor
    model = model_of("y = MatMul (x, w)", {"x": normal(2, 66, 272)}, w=weights)
    assert not has_strassen(module_after("strassen", model, "avx2"))
