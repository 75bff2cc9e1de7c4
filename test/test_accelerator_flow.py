"""Whole models on accelerators, through the public interface."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

import afe
from afe import dsl
from afe.algebra.tessellation import HWC16, Tiling
from afe.api.compiler import read_model
from afe.api.inspection.estimates import counted_estimates
from afe.api.int8.calibration import input_tensors
from afe.runtime.arrays import random_feeds
from afe.tools.afe import main
from support import ROOT, model_path, shared_path
from support.flow import assert_same_bits, samples, split_model, two_heads, without_vector_unit
from support.networks import classifier, network
from support.oracle import assert_close, onnxruntime_outputs


def stage_backends(model):
    return [stage.backend for stage in model.manifest.stages]


def assert_runs_as_on_the_host(compiled, host, batch):
    """The host's package takes one sample, and knows nothing of layouts or batches."""
    singles = [random_feeds(host.inputs, seed) for seed in range(batch)]
    feeds = {name: np.concatenate([single[name] for single in singles]) for name in singles[0]}
    expected = [np.concatenate(parts) for parts in zip(*map(host.run, singles), strict=True)]
    assert_same_bits(compiled.run(feeds), expected)
    assert_close(compiled.interpret(feeds), expected, 1e-6)


def assert_counts_as_predicted(compiled):
    """Returns the estimated cycles as a share of the clock's."""
    steps = [row for row in counted_estimates(compiled, random_feeds(compiled.inputs, 0)) if row.is_step]
    assert any(step.transfers for step in steps)
    for step in steps:
        assert all(link.counted == link.predicted for link in step.transfers), step
    return sum(step.cycles for step in steps) / sum(step.counted_cycles for step in steps)


def test_check_files_hold_each_section(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = network(
        """exact (uint8[1, 20, 9, 9] x) => (int32[1, 3, 9, 9] a, int32[1, 18, 9, 9] b) {
            a = ConvInteger (x, wa) b = ConvInteger (x, wb)
        }"""
    )
    rng = np.random.default_rng(0)
    for name, count in (("wa", 3), ("wb", 18)):
        weights = rng.integers(0, 128, (count, 20, 1, 1), np.uint8)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, "m.onnx")
    np.save("x.npy", x := rng.integers(0, 256, (1, 20, 9, 9), np.uint8))
    layouts = "--tessellate x=tiled:4x4x16 --tessellate a=hwc16 --tessellate b=hwc --section ../out=b,a"
    assert main(f"compile m.onnx --target mlsoc --require mla {layouts} -o package".split()) == 0
    assert "out      ../out, 11,016 bytes: b (hwc), a (hwc16)" in capsys.readouterr().out
    assert main(["run", "package", "-i", "x.npy", "--check-files", "checks", "-o", "y.npz"]) == 0

    a, b = onnxruntime_outputs(model, {"x": x})
    assert_same_bits(np.load("y.npz").values(), [a, b])
    x, a, b = (array.transpose(0, 2, 3, 1) for array in (x, a, b))
    (stage,) = json.loads((tmp_path / "checks/sections.json").read_text())["stages"]
    (ifm,), (ofm,) = stage["inputs"], stage["outputs"]
    assert (tmp_path / "checks" / ifm["file"]).read_bytes() == Tiling((4, 4, 16)).tessellate(x).tobytes()
    assert (tmp_path / "checks" / ofm["file"]).read_bytes() == b.tobytes() + HWC16.tessellate(a).tobytes()
    assert [(tensor["name"], tensor["offset"]) for tensor in ofm["tensors"]] == [("b", 0), ("a", b.nbytes)]

    assert main(["run", "package", "-i", "x.npy", "--check-files", "x.npy"]) == 1
    assert "cannot write check files to x.npy" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["hwc", "hwc16", "tiled", "tiled:5x7x3+align_c16", "tiled:4x6x0+cblock"])
def test_every_layout_gives_the_same_bits(layout):
    options = {"calibration": samples(two_heads())}
    compiled = afe.compile(
        two_heads(), "mlsoc", batch_size=2, tessellate={"*": layout}, sections={"b": "boxes"}, **options
    )
    assert stage_backends(compiled) == ["ev", "mla", "ev"]
    assert_runs_as_on_the_host(compiled, afe.compile(two_heads(), **options), 2)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 4])
def test_a_model_that_is_split_in_the_middle(batch):
    options = {"calibration": samples(split_model())}
    compiled = afe.compile(split_model(), without_vector_unit(), batch_size=batch, strict=True, **options)
    assert stage_backends(compiled) == ["ev", "mla", "ev", "arm", "ev", "mla", "ev"]
    assert_runs_as_on_the_host(compiled, afe.compile(split_model(), **options), batch)


@pytest.fixture(scope="module")
def quantized(request, tmp_path_factory):
    """A real model in QDQ form, and its package for the host."""
    path = model_path(request.param)
    if not request.param.endswith("qdq"):
        source, path = path, tmp_path_factory.mktemp("int8") / "model.onnx"
        inputs = input_tensors(read_model(source))
        afe.quantize(source, [random_feeds(inputs, seed) for seed in (7, 8)], precision="int8").save(path)
    return path, afe.compile(path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantized", "batch", "backends", "outputs"),
    [
        ("resnet18", 1, ["ev", "mla", "ev"], 1),
        *(("mobilenetv2-qdq", batch, ["ev", "mla", "ev", "arm"], 1) for batch in (1, 4)),
        *(("yunet", batch, ["ev", "mla", "ev"], 12) for batch in (1, 4)),
    ],
    indirect=["quantized"],
    scope="module",
)
def test_real_models_on_mlsoc(quantized, batch, backends, outputs):
    path, host = quantized
    compiled = afe.compile(path, without_vector_unit(), batch_size=batch, strict=True)
    assert stage_backends(compiled) == backends
    assert [len(section.tensors) for section in compiled.manifest.stages[1].outputs] == [outputs]
    assert_runs_as_on_the_host(compiled, host, batch)
    assert assert_counts_as_predicted(compiled) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("quantized", ["resnet18"], indirect=True, scope="module")
@pytest.mark.parametrize(
    "name", ["ascend_like", "edge_tpu_like", "gemm_l1_l3", "meta_prototype", "tesla_npu_like", "tpu_like"]
)
def test_resnet_on_zigzags_hardware(quantized, name):
    path, host = quantized
    compiled = afe.compile(path, shared_path("zigzag", "hardware", f"{name}.yaml"))
    assert stage_backends(compiled) == ["ev", "mla", "ev"]
    assert_runs_as_on_the_host(compiled, host, 1)
    assert_counts_as_predicted(compiled)


@pytest.mark.slow
def test_a_small_model_on_eyeriss():
    """Its tiles are so small that ResNet-18 takes half a minute a frame."""
    options = {"calibration": samples(classifier())}
    compiled = afe.compile(classifier(), shared_path("zigzag", "hardware", "eyeriss_like.yaml"), **options)
    assert stage_backends(compiled) == ["ev", "mla", "ev"]
    assert_runs_as_on_the_host(compiled, afe.compile(classifier(), **options), 1)
    assert_counts_as_predicted(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("quantized", ["resnet18"], indirect=True, scope="module")
def test_a_model_too_large_for_the_top_memory_is_shared_with_the_apu(quantized):
    path, host = quantized
    target = shared_path("zigzag", "hardware", "gemm_l1.yaml")
    compiled = afe.compile(path, target)
    assert "mla" in stage_backends(compiled)
    assert any("of 524,288" in reason.text for reason in compiled.manifest.reasons)
    assert_runs_as_on_the_host(compiled, host, 1)


def test_a_dsl_operator_runs_on_the_mla_and_is_profiled(tmp_path, monkeypatch, capsys):
    @dsl.register_operator("Dense", domain="test.mla")
    def dense(x, first, second):
        hidden = dsl.matmul(x, first)
        return dsl.matmul(hidden / (dsl.vexp(-hidden) + 1.0), second)

    model = network(
        "dense (float[24, 32] x) => (float[24, 8] y) { y = test.mla.Dense (x, a, b) }", a=(32, 16), b=(16, 8)
    )
    model.opset_import.add(domain="test.mla", version=1)
    (feeds,) = calibration = samples(model, 1)
    compiled = afe.compile(model, "mlsoc", calibration=calibration, require="mla")
    first, second = map(onnx.numpy_helper.to_array, model.graph.initializer)
    hidden = feeds["x"] @ first
    assert_close(compiled.run(feeds), [hidden / (np.exp(-hidden) + 1) @ second], 0.03)  # three roundings to 8 bits
    assert_same_bits(compiled.run(feeds), compiled.interpret(feeds))

    monkeypatch.chdir(tmp_path)
    compiled.save("package")
    np.save("x.npy", feeds["x"])
    assert main(["run", "package", "-i", "x.npy", "--profile"]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^ +\d  (ev|mla launch|mla layer) ", printed, re.M) == [
        "ev",
        "mla launch",
        *["mla layer"] * 2,
        "ev",
    ]
    assert re.search(r"sram > dram +768 +768$", printed, re.M)  # the int32 sums
    assert re.search(r"%  +2  \w+ +/y$", printed, re.M)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/accelerators.md").read_text(), re.MULTILINE | re.DOTALL)
    assert {language for language, _ in blocks} == {"yaml", "python", "sh", "text"}
    alias, printed = f'afe() {{ {shlex.quote(sys.executable)} -m afe "$@"; }}\n', ""
    for language, text in blocks:
        if language == "yaml":
            (tmp_path / text.split()[1]).write_text(text)  # its first line names it
        elif language == "text":
            assert set(text.splitlines()) <= set(printed.splitlines()), printed
        else:
            command = {"sh": ["sh", "-e", "-c", alias + text], "python": [sys.executable, "-c", text]}[language]
            printed = subprocess.check_output(command, cwd=tmp_path, text=True, env=os.environ)
    assert (tmp_path / "checks/stage2_input0.bin").stat().st_size == 64 * 64 * 3
