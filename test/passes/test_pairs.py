"""Float products that take two steps at a time."""

import pytest

import afe
from afe.algebra.schedule import Tag
from afe.dialects import apu
from afe.runtime.interpreter import interpret
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, mapping, module_after


def product(depth, columns):
    feeds = {"x": normal(7, depth)}
    return model_of("p = MatMul (x, w)  y = Add (p, b)", feeds, w=normal(depth, columns), b=normal(columns)), feeds


@pytest.mark.parametrize(("columns", "is_paired"), [(12, True), (11, True), (16, False), (14, False)])
def test_pairs_are_chosen_where_the_last_vector_would_be_half_empty(columns, is_paired):
    (kernel,) = kernels_of(module_after("map-loops", product(128, columns)[0], "avx2"))
    assert any(step.tag is Tag.DOT for step in kernel.mapping.data.loops) == is_paired


@pytest.mark.parametrize(
    ("depth", "columns", "outer"),
    [(16, 12, "m by 3, c by 2"), (13, 11, "m by 3, c by 2"), (16, 10, "c by 4, m by 3, c by 2")],
)
def test_pairs_change_no_result(depth, columns, outer):
    """With an odd step left over, a short last vector, and sums that are taken up again."""
    model, feeds = product(depth, columns)
    module = module_after("assign-layouts", model, "avx2")
    (kernel,) = kernels_of(module)
    kernel.mapping = mapping(f"[{outer}, m unrolled, k by 4 unrolled, c dot, k vector]")
    lowered, expected = module_after("plan-memory", module, "avx2"), onnxruntime_outputs(model, feeds)
    assert any(isinstance(op, apu.LoadPairOp) for op in lowered.walk())
    assert_close(interpret(lowered, [feeds["x"]]), expected, 1e-5)
    assert_close(afe.compile(module).run(feeds), expected, 1e-5)
