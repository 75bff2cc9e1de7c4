import json
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

from afe.api import compiler
from afe.api.inspection import reference, verify
from afe.api.inspection.reference import compare
from afe.dialects.common.locations import node_names
from afe.dialects.graph import ElementwiseOp
from afe.passes.pipeline import PASSES
from afe.tools.afe import main
from support import model_path
from support.language import write_folder
from support.networks import network

CHAIN = """chain (float[2, 8] x) => (float[2, 4] y) {
    product = MatMul (x, w)
    active = Tanh (product)
    sum = Add (active, product)
    bent = Sigmoid (sum)
    y = Mul (bent, active)
}"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # These tests plant faults in the compiler, which a cached package would hide, or keep.
    monkeypatch.setattr("afe.api.package_cache.CachedPackage.of", lambda *_: None)
    onnx.save(network(CHAIN, w=(8, 4)), "chain.onnx")


def verdict_of(capsys, *arguments):
    status = main(["verify", *map(str, arguments), "--json"])
    verdict = json.loads(capsys.readouterr().out)
    assert status == (not verdict["passed"])
    return verdict


def plant_wrong_rewrite(monkeypatch, pass_name, node):
    """After the pass has done its work, the node adds its first operand to itself."""
    apply = PASSES[pass_name].apply

    def wrong(self, context, module):
        apply(self, context, module)
        for op in module.walk():
            if isinstance(op, ElementwiseOp) and node_names(op) == [node]:
                op.operands = [op.operands[0]] * len(op.operands)

    monkeypatch.setattr(PASSES[pass_name], "apply", wrong)


def test_a_right_model_passes(capsys):
    verdict = verdict_of(capsys, "chain.onnx")
    assert (verdict["passed"], verdict["reference"], verdict["culprit"]) == (True, "ONNX Runtime", None)


@pytest.mark.parametrize(("pass_name", "node"), [("channels-last", "/sum"), ("partition", "/y")])
def test_a_wrong_rewrite_is_traced_to_its_node_and_pass(capsys, monkeypatch, pass_name, node):
    plant_wrong_rewrite(monkeypatch, pass_name, node)
    culprit = verdict_of(capsys, "chain.onnx")["culprit"]
    assert (culprit["node"], culprit["passes"]) == (node, [pass_name])


def test_without_onnx_runtime_and_in_words(capsys, monkeypatch):
    monkeypatch.setattr(reference, "find_spec", lambda name: None)
    plant_wrong_rewrite(monkeypatch, "fold", "/sum")
    np.save("x.npy", np.ones((2, 8), np.float32))
    assert main(["verify", "chain.onnx", "-i", "x.npy"]) == 1
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("onnx.reference", "differs is /sum (Add)", "after fold."))


@pytest.mark.parametrize(("budget", "passes"), [(10**6, ["build"]), (60, ["lower-to-loops", "plan-memory", "build"])])
def test_wrong_c_is_blamed_on_the_build(capsys, monkeypatch, budget, passes):
    emit = compiler.emit

    def wrong(module, *printed):
        program = emit(module, *printed)
        idle = "int {}(void *const *a, void *s, long block) {{ __builtin_memset(a[2], 0, 32); return 0; }}"
        kernels = [replace(k, source=idle.format(k.name)) if "matmul" in k.name else k for k in program.kernels]
        return replace(program, kernels=tuple(kernels))

    monkeypatch.setattr(compiler, "emit", wrong)
    monkeypatch.setattr(verify, "_OP_BUDGET", budget)
    culprit = verdict_of(capsys, "chain.onnx")["culprit"]
    assert (culprit["node"], culprit["passes"]) == ("/product", passes)


def test_onnx_runtimes_own_rounding_is_no_fault_but_a_small_fault_is(capsys):
    rare = "rare (float[64] x) => (float[64] y) { sum = Add (x, x)  y = Sigmoid (sum) }"
    onnx.save(network(rare), "rare.onnx")
    np.save("x.npy", np.linspace(-9, -7.5, 64, dtype=np.float32))
    assert verdict_of(capsys, "rare.onnx", "-i", "x.npy")["passed"]
    for size, result, passes in [(1e-7, 2, True), (1e-7, 3, False), (1, 2, False)]:
        first = np.float32([size])
        expectation = reference.Expectation({"y": first}, {"y": 1e-4}, partial(dict, y=2 * first))
        assert expectation.compare({"y": result * first})[0].passed == passes


def test_a_mismatch_says_whether_the_model_amplifies_rounding(capsys, monkeypatch):
    chaos = """chaos (float[2, 512] x) => (float[2, 16] y) {
        product = MatMul (x, w)
        gain = Constant <value_float = 1e6> ()
        phase = Mul (product, gain)
        y = Sin (phase)
    }"""
    onnx.save(network(chaos, w=(512, 16)), "chaos.onnx")
    verdict = verdict_of(capsys, "chaos.onnx")
    assert not verdict["passed"]
    assert any("amplifies rounding" in notice for notice in verdict["notices"])
    plant_wrong_rewrite(monkeypatch, "fold", "/sum")
    verdict = verdict_of(capsys, "chain.onnx")
    assert (verdict["passed"], verdict["notices"]) == (False, [])


def test_a_calibrated_model_is_compared_with_its_own_integers(capsys):
    np.save("samples.npy", np.random.default_rng(1).standard_normal((16, 2, 8), np.float32))
    assert verdict_of(capsys, "chain.onnx", "--calibrate", "samples.npy")["passed"]


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        ([np.nan, np.inf, 100.001], [np.nan, np.inf, 100], True),
        ([np.inf, 101], [np.inf, 100], False),
        ([np.nan], [1.0], False),
        ([1.0], [np.nan], False),
        ([np.inf], [-np.inf], False),
        ([[1.0]], [1.0], False),
        (1.0, 2.0, False),
        ([], [], True),
    ],
)
def test_comparing_floats(actual, expected, passed):
    assert compare("y", np.array(actual), np.array(expected), 1e-4).passed == passed


def test_integers_must_be_equal():
    assert not compare("y", np.array([2**62 + 1]), np.array([2**62]), 0).passed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiny-resnet8", "yunet", "tiny-kws-qdq", "mobilenetv2-qdq"])
def test_real_models_pass(capsys, name):
    assert verdict_of(capsys, model_path(name))["passed"]


def test_a_batch_that_the_file_lacks_is_compared_sample_by_sample(capsys, monkeypatch):
    onnx.save(network(CHAIN.replace("[2,", "[1,"), w=(8, 4)), "single.onnx")
    assert verdict_of(capsys, "single.onnx", "--batch-size", "3")["passed"]
    plant_wrong_rewrite(monkeypatch, "partition", "/sum")
    culprit = verdict_of(capsys, "single.onnx", "--batch-size", "3")["culprit"]
    assert (culprit["node"], culprit["passes"]) == ("/sum", ["partition"])


def test_a_classifiers_labels_and_dicts_are_compared(capsys):
    labels = 'classlabels_strings = ["z", "a", "m"]'
    classifier = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]>
        g (float[9, 2] x) => (string[9] label, seq(map(string, float)) scores) {{
            label, rows = ai.onnx.ml.LinearClassifier <
                {labels}, coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], intercepts = [0.0, 0.0, 0.0]
            > (x)
            scores = ai.onnx.ml.ZipMap <{labels}> (rows)
        }}""")
    onnx.save(classifier, "classifier.onnx")
    outputs = verdict_of(capsys, "classifier.onnx")["outputs"]
    assert [(output["name"], output["error"] <= 1e-4) for output in outputs] == [("label", True), ("scores", True)]


@pytest.mark.slow
def test_a_language_model_is_judged_by_its_divergence(capsys, tmp_path):
    folder = write_folder(tmp_path, "plain")
    exact = verdict_of(capsys, folder, "--context", 8)
    assert (exact["passed"], exact["predictions"], exact["same_choices"]) == (True, 8, 8)
    assert abs(exact["mean"]) < 1e-8
    rounded = verdict_of(capsys, folder, "--context", 8, "--weights", "int4")
    assert not rounded["passed"]
    assert rounded["greatest"] > rounded["mean"] > 0.005
