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


@pytest.mark.parametrize("shape", [(132, 272), (132, 1, 272), (66, 2, 272), (1, 2, 272)])
def test_samples_of_a_batch_are_never_mixed_and_few_rows_gain_nothing(shape):
    model = model_of("y = MatMul (x, w)", {"x": np.zeros(shape, np.float32)}, w=normal(272, 448))
    assert not has_strassen(module_after("strassen", model, "avx2"))


def levels_in(module):
    return [op.levels for op in module.walk() if isinstance(op, StrassenOutputOp)]


@pytest.fixture
def free_sums(tmp_path):
    """A target on which the sums cost next to nothing, so that small products take every level that fits."""
    path = tmp_path / "cpu.yaml"
    path.write_text("name: cpu\ncpu: {isa: avx2, costs: {strassen_sum_cycles: 0.001, strassen_loading_share: 100}}\n")
    return path


@pytest.mark.parametrize(("shape", "levels"), [((3, 31, 48), 1), ((2, 39, 64), 2), ((1, 40, 32), 2)])
def test_rows_that_do_not_fill_their_blocks_keep_to_their_sample(shape, levels, free_sums):
    feeds = {"x": normal(*shape), "skip": normal(*shape[:2], 64)}
    feeds["x"][:-1, -1] = np.inf
    model = model_of("p = MatMul (x, w)  y = Add (p, skip)", feeds, w=normal(shape[-1], 64))
    module, (expected,) = module_after("strassen", model, free_sums), onnxruntime_outputs(model, feeds)
    assert levels_in(module) == [levels]
    compiled = afe.compile(module)
    for (result,) in (compiled.run(feeds), compiled.interpret(feeds)):
        assert_close([result[-1], result[:, :28]], [expected[-1], expected[:, :28]], 1e-5)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_pointwise_convolution(stride, free_sums):
    feeds = {"x": normal(2, 32, 13, 9)}
    nodes = (
        f"c = Conv <strides = [{stride}, {stride}]> (x, w, b)  r = Relu (c)  y = MaxPool <kernel_shape = [2, 2]> (r)"
    )
    model = model_of(nodes, feeds, w=normal(64, 32, 1, 1), b=normal(64))
    module = module_after("strassen", model, free_sums)
    assert levels_in(module) == [2]
    assert_close(afe.compile(module).run(feeds), onnxruntime_outputs(model, feeds), 1e-5)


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
