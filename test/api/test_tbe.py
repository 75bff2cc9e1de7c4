"""Code written for TBE, with `afe.tbe` in place of `tbe`, and kernels for an accelerator."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import afe
from afe import tbe
from afe.tbe import dsl, tvm
from support.kernels import assert_same, build, placeholders, sample


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_kernel_in_the_style_of_tbe():
    x = tvm.placeholder((6, 8), name="x", dtype="float16")
    with tvm.target.cce():
        y = dsl.vsel(tbe.dsl.vcmp(x, tvm.const(1, "float16"), "gt"), x, tbe.vabs(x))
        schedule = dsl.auto_schedule(y)
    dsl.build(schedule, {"name": "k", "tensor_list": [x, y], "bool_storage_as_1bit": False})
    values = sample((6, 8), "float16")
    assert_same(afe.load_kernel("kernel_meta/k.json")(values)[0], abs(values))


@pytest.mark.slow
def test_every_form_of_import_gives_the_dsl_itself():
    program = """import afe
assert afe.tbe.dsl.vcmp is afe.tbe.vcmp is afe.dsl.vcmp
import afe.tbe.dsl, afe.tbe.tvm
from afe.tbe.dsl import build
from afe.tbe.tvm import placeholder
assert (build, placeholder) == (afe.dsl.build, afe.dsl.placeholder)"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_unused_input_keeps_its_place():
    arrays = sample((3,), "bool"), sample((4, 5)), sample((2,), "int32")
    flags, x, counts = placeholders(arrays)
    y = -x
    dsl.build(dsl.auto_schedule(y), {"name": "k", "tensor_list": [flags, x, y, counts]})
    path = Path("kernel_meta/k.json")
    parameters = "const uint8_t *input0, const float *input1, float *output2, const int32_t *input3"
    assert json.loads(path.read_text())["signature"] == f"int k__kernel0({parameters})"
    assert_same(afe.load_kernel(path)(*arrays)[0], -arrays[1])


def backends(path):
    return json.loads(path.read_text())["backends"]


def build_for_mla(function, *arrays, **config):
    inputs = placeholders(arrays)
    with dsl.target("mlsoc"):
        return build(".", inputs, [function(*inputs)], **config)


def max_pool(x):
    return dsl.reduce_max(x, (1, 2), keepdims=True)


LAYERS = {
    "matmul": (dsl.matmul, [(5, 32), (32, 16)], lambda a, b: a.astype(np.int32) @ b),
    "batched": (dsl.matmul, [(2, 5, 32), (2, 32, 16)], lambda a, b: a.astype(np.int32) @ b),
    "conv": (
        lambda x, w: dsl.conv(x, w, {}),
        [(1, 8, 6, 6), (4, 8, 1, 1)],
        lambda x, w: np.einsum("nchw,kc->nkhw", x.astype(np.int32), w[:, :, 0, 0]),
    ),
    "pool": (max_pool, [(1, 8, 6, 6)], lambda x: x.max((1, 2), keepdims=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_integer_layers_run_on_the_mla(name):
    function, shapes, reference = LAYERS[name]
    arrays = [sample(shape, "int8") for shape in shapes]
    with warnings.catch_warnings(action="error"):
        path = build_for_mla(function, *arrays)
    assert "mla" in backends(path)
    assert_same(afe.load_kernel(path)(*arrays)[0], reference(*arrays))


def test_a_float_kernel_says_that_it_is_not_on_the_mla():
    with pytest.warns(UserWarning, match="runs on the processor, and not on the MLA\n  abs: it is in float") as caught:
        path = build_for_mla(abs, sample((4, 5)))
    assert caught[0].filename.endswith("kernels.py")
    assert "mla" not in backends(path)


def test_a_mixed_kernel_says_what_is_not_on_the_mla():
    x = sample((1, 8, 6, 6), "int8")
    with pytest.warns(UserWarning, match="only in part on the MLA(.|\n)*xor: "):
        path = build_for_mla(lambda x: max_pool(x) ^ 5, x)
    assert_same(afe.load_kernel(path)(x)[0], LAYERS["pool"][2](x) ^ 5)


@pytest.mark.slow
def test_two_mla_kernels_link_into_one_c_program():
    for name in ("first", "second"):
        assert "mla" in backends(build_for_mla(max_pool, sample((1, 2, 2, 1), "int8"), name=name))
    Path("main.c").write_text("""
        int first__kernel0(const signed char *, signed char *), second__kernel0(const signed char *, signed char *);
        int main(void) {
          signed char x[] = {1, 7, -3, 4}, y[] = {9, 2, 3, 4}, a, b;
          return first__kernel0(x, &a) || second__kernel0(y, &b) ? 1 : a * 10 + b;
        }""")
    subprocess.run(["cc", "main.c", "kernel_meta/first.o", "kernel_meta/second.o", "-lm", "-o", "main"], check=True)
    assert subprocess.run(["./main"], check=False).returncode == 79
