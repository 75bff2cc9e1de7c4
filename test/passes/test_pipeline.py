"""What holds after every pass: the meaning, the text and the locations. And what holds of a whole compile."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest

import afe
from afe.api.compiler import compile_program
from afe.dialects import apu, loop
from afe.dialects.common.locations import node_names
from afe.dialects.graph import ConstantOp, Primitive
from afe.dialects.kernel import KernelOp
from afe.dialects.text import large_blobs, parse_module, print_module, verify
from afe.passes.pipeline import PASSES
from afe.runtime.interpreter import interpret
from afe.targets.target import load_target
from memory import arena_and_peak
from support import ROOT, assert_close, model_path, onnxruntime_outputs, random_feeds
from support.networks import classifier, network
from workloads import prepare

MODELS = {
    "convolutions": network(
        """g (float[1, 3, 6, 6] x) => (float[1, 5] y) {
            stem = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
            active = Relu (stem)
            pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
            body = Conv <group = 8, pads = [1, 1, 1, 1]> (pooled, w2)
            sum = Add (body, pooled)
            both = Concat <axis = 1> (sum, pooled)
            mean = GlobalAveragePool (both)
            flat = Flatten (mean)
            y = Gemm <transB = 1> (flat, w3) }""",
        w1=(8, 3, 3, 3),
        b1=(8,),
        w2=(8, 1, 3, 3),
        w3=(5, 16),
    ),
    "attention": network(
        """g (float[2, 5, 6] x) => (float[2, 5, 6] y, float[2, 5, 5] weights) {
            keys = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul (x, keys)
            weights = Softmax (scores)
            mixed = MatMul (weights, x)
            curved = Erf (mixed)
            y = LayerNormalization (curved, scale, bias) }""",
        scale=(6,),
        bias=(6,),
    ),
    "fallback": network(
        """g (float[4, 4] x) => (float[4, 4] y) {
            bent = Tanh (x)  volume = Det (bent)  y = Mul (bent, volume) }"""
    ),
    "classifier": classifier(),
}
TINY = ["convolutions", "attention", "fallback"]
"""Small enough for their loops to be interpreted."""


@cache
def history(name):
    """The program, and a copy of the module after each pass that changed it."""
    modules = {}

    def keep(step, module):
        verify(module)
        modules.setdefault(print_module(module), (step, module.clone()))

    return compile_program(MODELS[name], load_target("host"), after=keep), dict(modules.values())


def reread(module, generic=False):
    weights = {blob.digest: blob.array for blob in large_blobs(module)}
    return parse_module(print_module(module, generic=generic), constant=weights.get)


@pytest.mark.parametrize("name", MODELS)
def test_the_interpreter_runs_the_module_after_every_pass(name):
    program, modules = history(name)
    feeds = random_feeds(program.manifest.inputs)
    expected = onnxruntime_outputs(MODELS[name], feeds)
    assert {"import", "partition", "fuse", "map-loops", "bufferize", "lower-to-loops"} <= modules.keys()
    for step, module in modules.items():
        if name in TINY or step not in ("lower-to-loops", "plan-memory"):
            print(step)
            assert_close(interpret(module, list(feeds.values())), expected, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_a_compile_resumes_from_the_text_after_every_pass(name):
    program, modules = history(name)
    for step, module in modules.items():
        read = reread(module)
        assert print_module(read) == print_module(module), step
        resumed = compile_program(read, load_target("host"))
        assert resumed.manifest == program.manifest, step
        assert (resumed.kernels, resumed.entry_source) == (program.kernels, program.entry_source), step
        assert resumed.ir == program.ir, step


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_the_generic_form_says_the_same(name):
    for step, module in history(name)[1].items():
        assert print_module(reread(module, generic=True)) == print_module(module), step


@pytest.mark.parametrize("name", MODELS)
def test_node_names_survive_every_pass(name):
    program, modules = history(name)
    nodes = {node.name for node in MODELS[name].graph.node}
    computing = nodes - {"/flat"}
    for step, module in modules.items():
        ops = [op for op in module.walk() if isinstance(op, Primitive | KernelOp | apu.ParallelOp | loop.AccessOp)]
        assert [op.name for op in ops if not node_names(op)] == [], step
        found = {node for op in module.walk() if not isinstance(op, ConstantOp) for node in node_names(op)}
        assert computing <= found <= nodes, step
    launched = {node for call in program.manifest.calls for node in call.nodes}
    assert launched >= computing - {"/volume", "/both"}


def test_the_architecture_page_lists_the_passes():
    page = (ROOT / "docs" / "architecture.md").read_text()
    assert [name for name in PASSES if f"`{name}`" not in page] == []


@pytest.mark.slow
def test_two_cold_compiles_give_the_same_bytes(tmp_path):
    onnx.save(MODELS["convolutions"], tmp_path / "model.onnx")
    packages = []
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "AFE_CACHE_DIR": str(tmp_path / f"cache{seed}")}
        command = [sys.executable, "-m", "afe", "compile", tmp_path / "model.onnx", "-o", folder := tmp_path / seed]
        subprocess.run(command, env=environment, check=True)
        packages.append({path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()})
    assert len(packages[0]) > 5
    assert packages[0] == packages[1]


def test_results_have_the_same_bits_on_any_number_of_threads(tmp_path):
    model = classifier(batch=8)
    assert max(kernel.blocks for kernel in compile_program(model, load_target("host")).kernels) > 1
    compiled = afe.compile(model, threads=1)
    compiled.save(tmp_path)
    feeds = random_feeds(compiled.inputs)
    assert_close(expected := compiled.run(feeds), onnxruntime_outputs(model, feeds))
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(afe.load(tmp_path, threads).run(feeds), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnet_runs_wholly_in_kernels(name, tmp_path):
    model = afe.compile(model_path(name), strict=True, threads=2)
    assert [step.native for step in model.manifest.steps] == [True]
    feeds = random_feeds(model.inputs)
    assert_close(outputs := model.run(feeds), onnxruntime_outputs(model_path(name), feeds), 1e-4)
    model.save(tmp_path)
    np.testing.assert_array_equal(afe.load(tmp_path, threads=1).run(feeds), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "ppocr-cls", "mobilenetv2-qdq"])
def test_the_arena_is_within_a_tenth_of_the_live_tensors(name, tmp_path):
    model_path(name)
    arena, peak = arena_and_peak(prepare(name, tmp_path), "avx2")
    assert peak <= arena <= 1.1 * peak
