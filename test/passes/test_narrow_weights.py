"""Weights that stay narrow: the results against ONNX Runtime and numpy, and the size of the package."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from xdsl.dialects.builtin import StringAttr

import afe
from afe.api.compiler import compile_program, read_model
from afe.codegen.standalone import write_sources
from afe.runtime.interpreter import interpret
from afe.targets.platforms import HOSTED
from afe.targets.target import load_target
from support import assert_close, onnxruntime_outputs
from support.differential import EMULATED, NATIVE, target_named
from support.few_bits import Product, inputs, packed
from support.make import make_check, need_cortex_m, on_arm
from support.onnx_text import model_of, normal
from support.pipeline import map_at_random, module_after

WITH_DOT = [name for name in NATIVE if target_named(name).cpu.isa.byte_dot]
IDS = np.int64([[3, 127, 0, -1, 64]])


def check(model, feeds, expected=None, target="host", tolerance=1e-4, **options):
    compiled = afe.compile(model, target, strict=True, **options)
    expected = onnxruntime_outputs(model, feeds) if expected is None else expected
    assert_close(compiled.run(feeds), expected, tolerance)
    assert_close(compiled.interpret(feeds), expected, tolerance)
    return compiled


def bits_per_weight(compiled, count):
    return 8 * compiled.manifest.weight_bytes / count


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (1, {}),
        (3, {"bits": 8, "zeros": "bytes", "depth": 70, "scale_type": np.float32}),
        slow(5, {"bits": 2, "block": 16}),
        slow(2, {"block": 128, "depth": 300, "zeros": "floats"}),
        slow(1, {"depth": 32, "columns": 200}),
    ],
)
def test_float_activations(rows, settings):
    product = Product(**settings)
    x = normal(rows, product.depth)
    check(product.model(x), {"x": x})


@pytest.mark.parametrize("isa", WITH_DOT)
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (1, {}),
        slow(7, {"bits": 8}),
        slow(4, {"block": 64, "depth": 150, "zeros": "bytes"}),
        slow(2, {"bits": 2, "block": 16}),
    ],
)
def test_int8_activations(isa, rows, settings):
    product = Product(level=4, **settings)
    x = inputs(rows, product.depth)
    check(product.model(x), {"x": x}, [product.with_int8(x)], target_named(isa))


@pytest.mark.parametrize(
    ("level", "options", "is_rounded"),
    [
        (3, {}, False),
        (4, {}, True),
        (4, {"activations": "float"}, False),
        (4, {"optimize": "exact"}, False),
        (0, {"activations": "int8"}, True),
    ],
)
def test_activations_are_rounded_only_by_permission(level, options, is_rounded):
    model = Product(level=level).model(normal(1, 96))
    assert ("graph.blocked_dot" in compile_program(model, load_target("avx2"), **options).ir) == is_rounded


def test_a_nan_spoils_its_own_row_alone():
    product, x = Product(level=4), inputs(3, 96)
    x[1, 70] = np.nan
    (y,) = afe.compile(product.model(x)).run({"x": x})
    assert np.isnan(y).all(1).tolist() == np.isnan(y).any(1).tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.skipif(not WITH_DOT, reason="this processor has no dot product")
def test_any_number_of_rows_and_threads():
    product = Product(depth=256, columns=400, level=4)
    model = product.model(normal(1, 256))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    one, three = (afe.compile(model, dims={"rows": (1, 40)}, threads=threads) for threads in (1, 3))
    for x in (inputs(rows, 256) for rows in (40, 1, 23)):
        assert_close(one.run({"x": x}), [product.with_int8(x)])
        assert_close(three.run({"x": x}), one.run({"x": x}), tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("isa", [*EMULATED, "helium", "armv7e-m"])
@pytest.mark.parametrize("bits", [4, 8])
def test_on_arm(isa, bits, tmp_path):
    product, x, target = Product(bits=bits, level=4), inputs(3, 96), target_named(isa)
    expected = product.with_int8(x) if isa == "neon-dot" else np.float32(x @ product.weights)
    write_sources(compile_program(product.model(x), target), tmp_path / "c", "model", [x, expected])
    if target.cpu.isa.platform == HOSTED:
        make_check(tmp_path / "c", *on_arm(), "THREADS=0")
    else:
        need_cortex_m()
        make_check(tmp_path / "c")


@pytest.mark.parametrize("seed", range(4))
def test_any_mapping_and_the_loops_on_the_interpreter(seed):
    product, x = Product(depth=128, columns=32, block=64, level=4), inputs(2, 128)
    module = module_after("assign-layouts", product.model(x), "avx2")
    if seed:
        map_at_random(np.random.default_rng(seed), module)
    assert_close(interpret(module_after("plan-memory", module, "avx2"), [x]), [product.with_int8(x)])


@pytest.mark.parametrize(
    ("nodes", "codes", "scales", "most_bits"),
    [
        ("w = DequantizeLinear<axis=0, block_size=32>(q, s)", ml_dtypes.int4, (4, 128), 5.1),
        ("t = DequantizeLinear<axis=1, block_size=64>(q, s) w = Transpose(t)", ml_dtypes.uint4, (128, 2), 4.6),
        ("w = DequantizeLinear<axis=1>(q, s)", np.int8, (128,), 8.3),
        slow("w = DequantizeLinear(q, s)", np.uint8, (), 8.1),
        slow("w = DequantizeLinear<axis=0>(q, s)", np.int8, (128,), 33),  # Scales along the depth: folded.
        slow("w = DequantizeLinear<axis=1, block_size=32>(q, s)", np.int8, (128, 4), 33),
    ],
)
def test_dequantized_weights(nodes, codes, scales, most_bits):
    limits, feeds = ml_dtypes.iinfo(codes), {"x": normal(2, 128)}
    q = np.random.default_rng(0).integers(limits.min, limits.max + 1, (128, 128)).astype(codes)
    compiled = check(model_of(f"{nodes} y = MatMul(x, w)", feeds, q=q, s=normal(*scales)), feeds)
    assert bits_per_weight(compiled, q.size) < most_bits


@pytest.mark.slow
def test_dequantized_weights_on_the_left():
    q, feeds = np.random.default_rng(0).integers(-128, 128, (128, 96), np.int8), {"x": normal(2, 96, 3)}
    compiled = check(model_of("w = DequantizeLinear<axis=0>(q, s) y = MatMul(w, x)", feeds, q=q, s=normal(128)), feeds)
    assert bits_per_weight(compiled, q.size) < 8.4


def test_notes_on_what_stays_or_becomes_float():
    def notices(model, target="avx2", **options):
        return " ".join(compile_program(model, load_target(target), **options).manifest.notices)

    q, feeds = np.random.default_rng(0).integers(-128, 128, (256, 256), np.int8), {"x": normal(1, 256)}
    by_depth = model_of("w = DequantizeLinear<axis=0>(q, s) y = MatMul(x, w)", feeds, q=q, s=normal(256))
    assert "weights of MatMul:y become floats" in notices(by_depth)
    assert "no product has narrow" in notices(model_of("y = Relu(x)", feeds), activations="int8")
    assert "floats are quicker" in notices(Product().model(normal(1, 96)), "portable", activations="int8")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, slow(9), slow(260)])
def test_sixteen_bit_weights(dtype, rows):
    feeds, w = {"x": normal(rows, 70)}, (normal(70, 128) ** 9 / 1e3).astype(dtype)
    compiled = check(model_of("f = Cast<to=1>(w) y = MatMul(x, f)", feeds, w=w), feeds)
    assert bits_per_weight(compiled, w.size) == 16


def tied_floats(table):
    feeds = {"ids": IDS}
    return model_of("x = Gather(t, ids) w = Transpose(t) y = MatMul(x, w)", feeds, t=table), feeds


@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, 32), (ml_dtypes.bfloat16, 16)])
def test_a_float_embedding_that_is_the_output_layer_is_stored_once(dtype, bits):
    table = normal(128, 48).astype(dtype).astype(np.float32)
    assert bits_per_weight(check(*tied_floats(table)), table.size) == bits


@pytest.mark.parametrize("zeros", [None, slow("bytes")])
def test_a_four_bit_embedding_that_is_the_output_layer_is_stored_once(zeros):
    product, feeds = Product(depth=128, columns=128, zeros=zeros), {"ids": IDS}
    gather = f"com.microsoft.GatherBlockQuantized<block_size=32>(t, ids, s{', z' if zeros else ''})"
    nodes = f"t = Reshape(w, rows) x = {gather} y = {product.node}"
    compiled = check(model_of(nodes, feeds, rows=[128, 64], **product.constants), feeds)
    assert bits_per_weight(compiled, 128 * 128) < 4.9


def test_a_ragged_four_bit_table():
    codes, feeds = np.random.default_rng(0).integers(0, 16, (128, 40)), {"ids": IDS}
    node = "y = com.microsoft.GatherBlockQuantized<block_size=16>(t, ids, s)"
    check(model_of(node, feeds, t=packed(codes, 4), s=normal(128, 3)), feeds)


def test_entry_points_get_the_same_weights_whatever_their_rows():
    def weights(rows):
        module = read_model(model_of("y = MatMul(x, w)", {"x": normal(rows, 384)}, w=normal(384, 384)))
        module.attributes["afe.entry"] = StringAttr("any")
        return compile_program(module, load_target("avx2")).manifest.weights

    assert weights(1) == weights(128)


def test_vectors_times_float_weights_that_pass_the_cache():
    host, feeds = load_target("host"), {"x": normal(1, 70)}
    target = replace(host, cpu=replace(host.cpu, l1_bytes=4096, l2_bytes=4096))
    compiled = check(model_of("y = MatMul(x, w)", feeds, w=normal(70, 333)), feeds, target=target)
    assert len(compiled.manifest.weights[0].layout.axes[1]) == 3


@pytest.mark.parametrize(("weights", "bits", "error"), [("int4", 4.5, 0.09), ("int8", 8.5, 0.006)])
def test_rounding_float_weights(weights, bits, error):
    """A uniform step of a sixteenth, or a 256th, of a block's range has about these errors on normal numbers."""
    table = normal(128, 128)
    model, _ = tied_floats(table)
    compiled = afe.compile(model, weights=weights)
    assert bits_per_weight(compiled, table.size) == pytest.approx(bits, abs=0.1)

    model.graph.output.append(onnx.ValueInfoProto(name="x"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 128
    y, rounded = afe.compile(model, weights=weights).run({"ids": np.arange(128)[None]})
    assert_close([y], [rounded @ rounded[0].T])
    found = np.linalg.norm(rounded - table) / np.linalg.norm(table)
    assert error / 2 < found < error
    assert f"error is {found:.2%}" in compiled.manifest.notices[0]


def test_a_table_of_positions_is_not_rounded():
    model = model_of("y = Gather(t, ids)", {"ids": IDS}, t=normal(2048, 32))
    assert "changed nothing" in compile_program(model, load_target("avx2"), weights="int4").manifest.notices[0]


def test_rounding_with_nothing_to_round_or_to_an_unknown_type():
    model = model_of("y = Relu(x)", {"x": normal(4)})
    assert "changed nothing" in compile_program(model, load_target("avx2"), weights="int4").manifest.notices[0]
    with pytest.raises(afe.AfeError, match="choose int4 or int8"):
        afe.compile(model, weights="int3")
    with pytest.raises(afe.AfeError, match="choose int8 or float"):
        afe.compile(model, activations="int4")


def test_weights_of_the_wrong_size():
    product = Product()
    product.constants["w"] = product.constants["w"][1:]
    with pytest.raises(afe.AfeError, match="B must hold 83 x 96 weights"):
        afe.compile(product.model(normal(1, 96)))
