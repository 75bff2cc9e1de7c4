"""How the right-hand matrix of a product lies in memory."""

import numpy as np
import pytest

import afe
from afe.algebra.index import Index
from afe.algebra.regions import Span
from afe.api.compiler import run_passes
from afe.dialects.common.attributes import layout_of
from afe.dialects.common.tensors import dtype_of, size_of
from afe.dialects.graph import ConstantOp, MatmulOp
from afe.passes.schedule.assign_layouts import AssignLayoutsPass
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, module_after, nest

HALVES = normal(64, 64).astype(np.float16)


@pytest.mark.parametrize(
    ("rows", "weights", "itemsize"),
    [(8, HALVES.astype(np.float32), 2), (64, HALVES.astype(np.float32), 4), (64, HALVES, 2)],
)
def test_weights_that_came_in_32_bits_keep_them_for_many_rows(rows, weights, itemsize):
    model = model_of("f = Cast <to = 1> (w)  y = MatMul (x, f)", {"x": normal(rows, 64)}, w=weights)
    constants = [op.result for op in module_after("narrow-weights", model, "avx2").walk() if isinstance(op, ConstantOp)]
    assert [dtype_of(value).itemsize for value in constants if size_of(value) == weights.size] == [itemsize]


def right_side(model):
    module = module_after("assign-layouts", model, "avx2", skip=["fuse-tiles"])
    (product,) = (op for op in module.walk() if isinstance(op, MatmulOp))
    return product.rhs


def test_the_rows_of_transposed_keys_start_on_cache_lines():
    feeds = {"q": normal(2, 20, 8), "k": normal(2, 71, 8)}
    model = model_of("t = Transpose <perm = [0, 2, 1]> (k)  y = MatMul (q, t)", feeds)
    assert layout_of(right_side(model)).strides == (8 * 80, 80, 1)
    assert_close(afe.compile(model).run(feeds), onnxruntime_outputs(model, feeds), 1e-5)


@pytest.mark.parametrize(("length", "reader"), [(100, "graph.transpose"), (600, "apu.kernel")])
def test_each_head_of_a_long_sequences_values_is_copied_together(length, reader):
    feeds = {"p": normal(2, 20, length), "v": normal(length, 2, 16)}
    model = model_of("t = Transpose <perm = [1, 0, 2]> (v)  y = MatMul (p, t)", feeds)
    assert right_side(model).owner.name == reader


@pytest.mark.parametrize(
    ("target", "limit", "stride"), [("avx2", None, 80), ("avx2", 10**9, 72), ("cortex-m4", None, 72)]
)
def test_a_producers_rows_are_aligned_only_where_memory_is_plentiful(target, limit, stride):
    module = module_after(
        "fuse",
        model_of("p = MatMul (x, w)  y = MatMul (p, v)", {"x": normal(8, 4)}, w=normal(4, 72), v=normal(72, 4)),
        target,
    )
    producer, _ = kernels = kernels_of(module)
    nest(kernels)
    run_passes(module, [AssignLayoutsPass(max_memory=limit)])
    assert producer.box_layout([Span(Index(), 4), Span(Index(), 72)]).strides == (stride, 1)
