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
from afe.api.arrays import random_feeds
from afe.api.calibration import input_tensors
from afe.api.compiler import read_model
from afe.mapping.tessellation import HWC16, Tiling
from afe.tools.afe import main
from support import ROOT, model_path
from support.flow import assert_same_bits, samples, split_model, two_heads
from support.networks import network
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
    compiled = afe.compile(split_model(), "mlsoc", batch_size=batch, strict=True, **options)
    assert stage_backends(compiled) == ["ev", "mla", "ev", "arm", "ev", "mla", "ev"]
    assert_runs_as_on_the_host(compiled, afe.compile(split_model(), **options), batch)


@pytest.fixture(scope="module")
def quantized(request, tmp_path_factory):
    """A real model in QDQ form, and its package for the host."""
    path = model_path(request.param)
    if not request.param.endswith("qdq"):
        source, path = path, tmp_path_factory.mktemp("int8") / "model.onnx"
        inputs = input_tensors(read_model(source))
        afe.quantize(source, [random_feeds(inputs, seed) for seed in (7, 8)]).save(path)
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
    compiled = afe.compile(path, "mlsoc", batch_size=batch, strict=True)
    assert stage_backends(compiled) == backends
    assert [len(section.tensors) for section in compiled.manifest.stages[1].outputs] == [outputs]
    assert_runs_as_on_the_host(compiled, host, batch)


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
