"""`afe-opt --emit mlir`, lowered and run by MLIR's own tools, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest

from afe.dialects.common.functions import FUNCTIONS, evaluate
from afe.tools.afe_opt import main
from support import assert_close, onnxruntime_outputs
from support.few_bits import Product, inputs
from support.mlir import run_mlir
from support.networks import classifier
from support.onnx_text import model_of, normal, parse

UPSTREAM = {"func", "scf", "memref", "vector", "arith", "math"}


def emitted(path, *flags):
    assert main([str(path), "--emit", "mlir", "-o", str(path.with_name("upstream.mlir")), *flags]) == 0
    text = path.with_name("upstream.mlir").read_text()
    assert set(re.findall(r"[ =]([a-z]+)\.[a-z_]+[ (]", text)) <= UPSTREAM
    return text


def check(model, feeds, folder, target="avx2"):
    onnx.save(model, folder / "model.onnx")
    text, expected = emitted(folder / "model.onnx", "--target", target), onnxruntime_outputs(model, feeds)
    outputs, status = run_mlir(text, list(feeds.values()), expected, folder)
    assert status == 0
    assert_close(outputs, expected)
    return text


def test_a_float_network(tmp_path):
    check(classifier(), {"input": normal(1, 3, 32, 32)}, tmp_path)


@pytest.mark.parametrize("target", ["avx2", "cortex-a65"])
def test_an_int8_convolution(tmp_path, target):
    random = np.random.default_rng(0)
    feeds = {"x": random.integers(0, 256, (1, 16, 5, 5), np.uint8)}
    weights = random.integers(-60, 60, (20, 16, 3, 3), np.int8)
    nodes = "y = QLinearConv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, s, z, w, ws, wz, s, z)"
    model = model_of(nodes, feeds, w=weights, s=1.0, ws=2.0**-10, z=np.uint8(120), wz=np.int8(0))
    assert "vector.bitcast" in check(model, feeds, tmp_path, target)  # the dot product


@pytest.mark.slow
def test_four_bit_weights_with_sums_in_halves(tmp_path):
    product, x = Product(level=4), inputs(2, 96)
    onnx.save(product.model(x), tmp_path / "model.onnx")
    expected = [product.with_int8(x)]
    outputs, status = run_mlir(emitted(tmp_path / "model.onnx", "--target", "avx2"), [x], expected, tmp_path)
    assert status == 0
    assert_close(outputs, expected)


def test_a_loop_that_ends_early_and_outputs_that_are_copies(tmp_path):
    text = """model (float[3] x) => (float[3] y, float[3] again, float[3] x) {
      y = Loop(limit, go, x) <body = body (int64 i, bool c, float[3] h) => (bool more, float[3] next) {
        next = Add(h, h)
        top = ReduceMax<keepdims = 0>(next)
        more = Less(top, bound)
      }>
      again = Identity(y)
    }"""
    model = parse(text, limit=np.int64(50), go=np.bool_(True), bound=100.0)
    assert "scf.while" in check(model, {"x": np.float32([1, 2, 3])}, tmp_path)


def test_an_index_out_of_range_gives_a_status(tmp_path):
    feeds = {"i": np.int64([0, -1, 2])}
    text = check(model_of("y = Gather(table, i)", feeds, table=normal(4, 5)), feeds, tmp_path)
    assert run_mlir(text, [np.int64([0, 4, 2])], [normal(3, 5)], tmp_path)[1] == 1


@pytest.mark.parametrize(("dtype", "element"), [(np.float64, "f64"), (np.int32, "i32"), (np.uint8, "ui8")])
def test_every_function(tmp_path, dtype, element):
    """Against numpy, since ONNX has no operator for some, and leaves division by zero and long shifts open."""
    numbers = np.array([0, 1, -1, 2, 3, -7, 31, 40, 0.5, -0.25, -(2**31)])
    numbers = (numbers if dtype == np.float64 else numbers.astype(np.int64)).astype(dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(numbers, numbers))
    rows = [row for row in FUNCTIONS.values() if a.dtype.kind in row.kinds and row.arity < 3]
    tensor = f"tensor<{a.size}x{element}>"
    types = [f"tensor<{a.size}xi1>" if row.compares else tensor for row in rows]
    ops = [
        f"%y{n} = graph.{row.name} {', '.join(['%a', '%b'][: row.arity])} : {types[n]}" for n, row in enumerate(rows)
    ]
    ops.append(f"func.return {', '.join(f'%y{n}' for n in range(len(rows)))} : {', '.join(types)}")
    head = f"func.func @main(%a: {tensor}, %b: {tensor}) -> ({', '.join(types)}) {{"
    (tmp_path / "all.mlir").write_text("\n".join([head, *ops, "}"]))
    expected = [evaluate(row.name, bool if row.compares else dtype, *(a, b)[: row.arity]) for row in rows]
    outputs, _ = run_mlir(emitted(tmp_path / "all.mlir", "--target", "portable"), [a, b], expected, tmp_path)
    for row, output, want in zip(rows, outputs, expected, strict=True):
        np.testing.assert_allclose(output, want, rtol=1e-12, err_msg=row.name)


def test_an_interpreted_stage_is_refused(tmp_path, capsys):
    onnx.save(model_of("y = Unique(x)", {"x": normal(4)}), tmp_path / "model.onnx")
    assert main([str(tmp_path / "model.onnx"), "--emit", "mlir"]) == 1
    assert re.search("Unique.* runs on afe's interpreter", capsys.readouterr().err)


def test_an_accelerator_stage_is_refused(tmp_path, capsys):
    feeds = {"x": np.zeros((1, 16, 8, 8), np.int8)}
    weights = np.ones((16, 16, 3, 3), np.int8)
    model = model_of("y = QLinearConv(x, s, z, w, s, z, s, z)", feeds, w=weights, s=0.5, z=np.int8(0))
    onnx.save(model, tmp_path / "model.onnx")
    flags = ["--target", "mlsoc", "--through", "lift-layers", "-p", "partition{require=mla}"]
    assert main([str(tmp_path / "model.onnx"), "--emit", "mlir", *flags]) == 1
    assert "runs on the accelerator" in capsys.readouterr().err
