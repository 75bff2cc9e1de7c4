"""`dsl.build` and its files, as Python and C programs use them."""

import gc
import hashlib
import inspect
import json
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import afe
from afe import dsl
from support import program_path
from support.kernels import assert_same, build, sample

EXAMPLES = Path(afe.__file__).parent / "examples" / "kernels"
TRANSFORMER = runpy.run_path(str(EXAMPLES / "transformer.py"))
PLAIN, DEBUG = ["k.json", "k.o"], ["k.cce", "k.json", "k.o", "k_loc.json"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return sorted(path.name for path in Path("kernel_meta").iterdir())


def build_abs(**config):
    x = dsl.placeholder((3, 7))
    return build(".", [x], [abs(x)], **config)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def run_c(source, *objects, cc=("cc",), runner=()):
    Path("main.c").write_text(source)
    subprocess.run([*cc, "-Wall", "-Werror", "main.c", *objects, "-lm", "-o", "main"], check=True)
    return subprocess.run([*runner, "./main"], check=True, capture_output=True).stdout


def test_the_defaults_and_the_description(capsys):
    a, b = dsl.placeholder((3, 7), name="a"), dsl.placeholder((3, 7), "int8", 'b */ "é"\n')
    result = a - dsl.cast_to(b, "float32")
    assert dsl.build(dsl.auto_schedule(result), {"tensor_list": (b, result, a)}) is None
    assert files() == ["cce_op.json", "cce_op.o"]
    assert not capsys.readouterr().out
    fields = json.loads(Path("kernel_meta/cce_op.json").read_text())
    expected = {
        "binFileName": "cce_op",
        "binFileSuffix": ".o",
        "blockDim": 1,
        "kernelName": "cce_op__kernel0",
        "magic": "RT_DEV_BINARY_MAGIC_ELF",
        "opParaSize": 0,
        "parameters": [0, 0, 0],
        "sha256": hashlib.sha256(Path("kernel_meta/cce_op.o").read_bytes()).hexdigest(),
    }
    assert {key: fields[key] for key in expected} == expected
    assert [(x["name"], x["shape"], x["dtype"], x["role"]) for x in fields["arguments"]] == [
        (b.name, [3, 7], "int8", "input"),
        ("output0", [3, 7], "float32", "output"),
        ("a", [3, 7], "float32", "input"),
    ]
    x, y = sample((3, 7)), sample((3, 7), "int8")
    assert_same(afe.load_kernel("kernel_meta/cce_op.json")(y, x)[0], x - y)


@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=pytest.mark.slow)], ids=["stack", "heap"])
def test_a_c_program_links_two_objects(rows):
    x = dsl.placeholder((rows, 37))
    y = TRANSFORMER["softmax"](x)
    build(".", [x], [y], name="main", tensor_list=[y, x])
    build(".", [x], [y], name="exp")  # the same kernels again, under names that C has taken
    output = run_c(
        f"""
        #include <stdio.h>
        int main__kernel0(float *y, const float *x);
        {json.loads(Path("kernel_meta/exp.json").read_text())["signature"]};
        static float x[{rows * 37}], y[{rows * 37}], z[{rows * 37}];
        int main(void) {{
          for (int i = 0; i < {rows * 37}; i++) x[i] = i % 11;
          if (main__kernel0(y, x) || exp__kernel0(y, z)) return 1;
          return !fwrite(z, sizeof z, 1, stdout);
        }}
        """,
        "kernel_meta/main.o",
        "kernel_meta/exp.o",
    )
    values = np.arange(rows * 37, dtype=np.float32).reshape(rows, 37) % 11
    assert_same(np.frombuffer(output, np.float32).reshape(rows, 37), softmax(softmax(values)))


MASKS_IN_C = """
    #include <stdio.h>
    #include <string.h>
    int k__kernel0(const float *x, const unsigned char *wanted, unsigned char *result);
    int main(void) {
      float x[22];
      unsigned char wanted[] = {%s}, result[23];
      for (int i = 0; i < 22; i++) x[i] = i %% 3;
      memset(result, 0xEE, sizeof result);
      return k__kernel0(x, wanted, result) || !fwrite(result, sizeof result, 1, stdout);
    }
"""


def check_masks_in_c(as_bits, **tools):
    x, wanted = dsl.placeholder((2, 11)), dsl.placeholder((2, 11), "bool")
    build(".", [x, wanted], [(x > 0) & wanted], **({} if as_bits else {"bool_storage_as_1bit": False}))
    mask = sample((2, 11), "bool")
    expected = (np.arange(22).reshape(2, 11) % 3 > 0) & mask
    if as_bits:
        mask, expected = (np.packbits(bools, -1, "little") for bools in (mask, expected))
        mask[:, 1] |= 0xF8  # the spare bits of an input mean nothing
    output = run_c(MASKS_IN_C % ", ".join(map(str, mask.tobytes())), "kernel_meta/k.o", **tools)
    assert output == expected.tobytes().ljust(23, b"\xee")


@pytest.mark.parametrize("as_bits", [True, False])
def test_c_sees_bools_as_bits_or_bytes(as_bits):
    check_masks_in_c(as_bits)


def test_another_target():
    compiler, emulator = program_path("aarch64-linux-gnu-gcc"), program_path("qemu-aarch64")
    with dsl.target("cortex-a65"):
        check_masks_in_c(True, cc=[compiler, "-static"], runner=[emulator])
    assert json.loads(Path("kernel_meta/k.json").read_text())["instructionSet"] == "neon-dot"


def test_a_target_holds_inside_its_block():
    y = abs(dsl.placeholder((64,)))
    Path("mine.yaml").write_text("name: mine\ncpu: {isa: portable}\n")
    with dsl.target("mine.yaml"):
        with dsl.target.cce():
            assert dsl.auto_schedule(y).target.name == "host"
        assert "in 0..4 (vector)" in str(dsl.auto_schedule(y))
    assert dsl.auto_schedule(y).target.name == "host"


def test_a_chain_is_one_threaded_vector_kernel():
    x = dsl.placeholder((512, 1000))
    schedule = dsl.auto_schedule(dsl.vexp(abs(x) * 2) + x)
    text = str(schedule)
    assert text.count("kernel ") == 1
    assert all(part in text for part in ("(threaded)", "(vector)", "abs, mul, exp, add", "test_kernel_build.py:"))


def test_softmax_is_one_kernel_that_works_on_a_few_rows_at_a_time():
    text = str(dsl.auto_schedule(TRANSFORMER["softmax"](dsl.placeholder((512, 1000)))))
    assert text.count("kernel ") == 1
    rows = re.search(r"step (\d+) \(threaded\)", text)[1]
    assert f"first compute: float32[{rows}, 1000]" in text


@pytest.mark.slow
def test_threads_and_overlapping_calls_change_nothing():
    x = dsl.placeholder((301, 517))
    path = build(".", [x], [TRANSFORMER["softmax"](x)])
    assert json.loads(path.read_text())["blockDim"] > 1
    alone, shared = afe.load_kernel(path, threads=1), afe.load_kernel(path, threads=3)
    gc.collect()
    arrays = [sample(x.shape, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for array, (result,) in zip(arrays, pool.map(shared, arrays), strict=True):
            np.testing.assert_array_equal(result, alone(array)[0])
            assert_same(result, softmax(array))


def test_outputs_that_simplify_to_inputs_or_to_each_other():
    x = dsl.placeholder((3, 7))
    y, values = -x, sample((3, 7))
    for outputs, signs in ([x * 1], [1]), ([y, x + 0, y * 1], [-1, 1, -1]):
        for result, sign in zip(afe.load_kernel(build(".", [x], outputs))(values), signs, strict=True):
            assert_same(result, sign * values)


@pytest.mark.slow
def test_a_long_chain():
    y = x = dsl.placeholder((19,), "int32")
    for _ in range(1100):  # deeper than Python's stack
        y = -y
    assert_same(afe.load_kernel(build(".", [x], [y]))(values := sample((19,), "int32"))[0], values)


def test_print_ir_without_building(capsys):
    build_abs(print_ir=True, need_build=False)
    assert "loop.store" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_debug_levels():
    contents = []
    for level, expected in [(0, PLAIN), (1, DEBUG), (2, DEBUG), (0, PLAIN)]:
        kernel = afe.load_kernel(build_abs(tbe_debug_level=level))
        assert_same(kernel(values := sample((3, 7)))[0], abs(values))
        assert files() == expected
        contents.append(Path("kernel_meta/k.o").read_bytes())
    assert contents[0] == contents[1] == contents[3]
    assert [b".debug_info" in binary for binary in contents] == [False, False, True, False]


@pytest.mark.parametrize(("around", "own", "expected"), [(1, 0, DEBUG), (0, 2, PLAIN), (None, 1, DEBUG)])
def test_op_debug_level_takes_precedence(around, own, expected):
    with dsl.op_debug_level(around):
        build_abs(tbe_debug_level=own)
    assert files() == expected


def test_the_line_map_names_the_python_line_of_each_op():
    x = dsl.placeholder((3, 37))
    first = inspect.currentframe().f_lineno + 1
    a = x * 3
    b = dsl.vsub(a, x)
    c = dsl.reduce_sum(b, -1)
    d = c / 7
    build(".", [x], [d], tbe_debug_level=1)
    (document,) = json.loads(Path("kernel_meta/k_loc.json").read_text())
    source = Path(document["cce_full_path"]).read_text().splitlines()
    assert {entry["loc"][0] for entry in document["cce_line2loc"]} == {__file__}
    for symbol, line in ("*", first), ("-", first + 1), ("+", first + 2), ("/", first + 3):
        arithmetic = re.compile(rf" = \(?\w+ {re.escape(symbol)} .*;")
        lines = {e["loc"][1] for e in document["cce_line2loc"] if arithmetic.search(source[e["cce_line"] - 1])}
        assert lines == {line}, symbol


def test_names_at_the_limit_and_folders_with_spaces():
    path = build_abs(name="_" + "a" * 199, tbe_debug_level=1, kernel_meta_parent_dir="some/new földer")
    assert afe.load_kernel("some/new földer" / path)(np.full((3, 7), -2, np.float32))[0].min() == 2


def test_a_line_map_never_replaces_another_kernels_description():
    other = build_abs(name="k_loc").read_bytes()
    build_abs()
    with pytest.raises(afe.AfeError, match="belongs to another kernel"):
        build_abs(tbe_debug_level=1)
    assert Path("kernel_meta/k_loc.json").read_bytes() == other


def test_load_refuses_damaged_files():
    path = build_abs()
    text, binary = path.read_text(), path.with_suffix(".o")
    for damaged, message in [
        (text[:50], "does not describe a kernel"),
        ("[]", "does not describe a kernel"),
        (text.replace('"format": 1', '"format": 2'), "Upgrade afe"),
        (text.replace('"format": 1,', ""), "afe.load"),
        (text.replace("k__parallel", "other"), "lacks the function"),
    ]:
        path.write_text(damaged)
        with pytest.raises(afe.AfeError, match=message):
            afe.load_kernel(path)
    path.write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    afe.load_kernel(path)
    binary.write_bytes(binary.read_bytes() + b"\0")
    with pytest.raises(afe.AfeError, match="sha256"):
        afe.load_kernel(path)
    binary.unlink()
    with pytest.raises(afe.AfeError, match=r"cannot read .*k\.o"):
        afe.load_kernel(path)


def test_a_call_checks_its_arrays():
    kernel, values = afe.load_kernel(build_abs()), sample((7, 3))
    assert_same(kernel(values.T)[0], abs(values.T))
    for arrays, message in ([], "takes 1 arrays"), ([values], "has shape"), ([np.zeros((3, 7))], "has type"):
        with pytest.raises(afe.AfeError, match=message):
            kernel(*arrays)


@pytest.mark.parametrize("name", ["absolute", "onnx_operator"])
def test_examples_that_check_themselves(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "agrees with numpy" in capsys.readouterr().out


@pytest.mark.slow
def test_the_transformer_example():
    runpy.run_path(str(EXAMPLES / "transformer.py"), run_name="__main__")
    arrays = [sample(shape, seed=seed) / 6 for seed, shape in enumerate([(197, 64), (64,), (64,), (197, 64)])]
    x, scale, shift, gate = (array.astype(float) for array in arrays)
    normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift
    mixed = softmax(normal @ normal.T / 8) @ normal
    (result,) = afe.load_kernel("kernel_meta/block.json")(*arrays)
    np.testing.assert_allclose(result, mixed / (1 + np.exp(-1.702 * mixed)) * gate, atol=1e-5)


def test_the_guides_first_example():
    guide = (EXAMPLES.parents[1] / "docs" / "dsl.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names := {})
    assert_same(names["result"], np.full((197, 768), 1 / 768, np.float32))


def test_code_written_for_tbe_needs_only_other_imports():
    from afe import dsl as tbe
    from afe import dsl as tvm

    x = tvm.placeholder([5, 9], name="x", dtype="Float16")
    with tvm.target.cce():
        y = tbe.vmuls(x, tvm.const(2, dtype="float16"))
        schedule = dsl.auto_schedule(y)
    dsl.build(schedule, {"name": "k", "need_build": True, "tensor_list": [x, y]})
    assert_same(afe.load_kernel("kernel_meta/k.json")(values := sample((5, 9), "float16"))[0], values * 2)
