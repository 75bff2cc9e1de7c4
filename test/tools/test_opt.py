"""afe-opt's flags and files. The lit tests cover what it does to IR."""

import re
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from xdsl.universe import XDSL_UNIVERSE

import afe
from afe.runtime.interpreter import interpret
from afe.runtime.ir_files import read_module
from afe.tools.afe_opt import main
from afe.tools.universe import UNIVERSE
from support import assert_close, onnxruntime_outputs
from support.networks import classifier

EXP = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = graph.exp %x : tensor<4xf32>
  func.return %y : tensor<4xf32>
}
"""
X = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "exp.mlir").write_text(EXP)
    onnx.save(classifier(), tmp_path / "model.onnx")
    return tmp_path


def expected():
    return onnxruntime_outputs(classifier(), {"input": X})


def test_times_go_to_standard_error(capsys):
    assert main(["exp.mlir", "-p", "fold,cse", "--time-passes"]) == 0
    output, errors = capsys.readouterr()
    assert re.findall(r"Pass (\S+) took [\d.]+ seconds", errors) == ["fold", "cse"]
    assert output.startswith("builtin.module")


def test_ir_is_printed_between_passes(capsys):
    assert main(["exp.mlir", "-p", "fold,partition,fuse", "--print-between-passes"]) == 0
    _, folded, partitioned_and_fused = re.split(r"// IR after \w+:", capsys.readouterr().out)
    assert "apu.stage" not in folded
    assert (partitioned_and_fused.count("apu.stage"), partitioned_and_fused.count("apu.kernel")) == (2, 1)


@pytest.mark.parametrize("wrong", ["graph.transpose %x axes [1] : tensor<4xf32>", "graph.constant 1.0 : tensor<4xi7>"])
def test_an_invalid_op_is_reported_with_its_line(folder, capsys, wrong):
    (folder / "bad.mlir").write_text(EXP + "// -----\n" + EXP.replace("graph.exp %x : tensor<4xf32>", wrong))
    assert main(["bad.mlir", "--split-input-file"]) == 1
    assert "error: bad.mlir:7: " in capsys.readouterr().err


def test_weights_come_back_from_the_side_file(folder):
    assert main(["model.onnx", "--through", "fold", "-o", "out/model.mlir"]) == 0
    assert_close(interpret(read_module(folder / "out" / "model.mlir"), [X]), expected())


@pytest.mark.parametrize("too_large", ["model.mlir", "model.weights"])
@pytest.mark.slow
def test_a_full_disk_leaves_both_files_as_they_were(folder, too_large):
    assert main(["model.onnx", "-o", "model.mlir"]) == 0
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    limit = len(before[too_large]) // 2
    result = subprocess.run(
        [sys.executable, "-c", "from afe.tools.afe_opt import main; exit(main())", "model.mlir", "-o", "model.mlir"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 1
    assert re.search(f"cannot write {too_large}: File too large", result.stderr)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_the_ir_of_a_package_compiles_by_itself(folder):
    first = afe.compile("model.onnx")
    first.save("package")
    with (folder / "package" / "model.mlir").open("a") as file:
        file.write("// An edit does not matter.\n")
    again = afe.compile("package/model.mlir").run({"input": X})
    np.testing.assert_array_equal(again, first.run({"input": X}))
    assert_close(again, expected())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ny = z\n", "plugin.py:2: NameError"),
        ("def f(:\n", "SyntaxError"),
        ("x = 1\n", "defines no pass and no dialect"),
        (
            "from xdsl.passes import ModulePass\nclass P(ModulePass):\n name = 'fold'\n def apply(s, c, o): pass\n",
            "defines the pass fold, but there is one",
        ),
    ],
)
def test_a_bad_plugin_is_refused(folder, capsys, source, message):
    (folder / "plugin.py").write_text(source)
    assert main(["exp.mlir", "--load", "plugin.py"]) == 1
    assert message in capsys.readouterr().err


def test_a_loaded_pass_that_breaks_the_ir_is_named(folder, capsys):
    (folder / "plugin.py").write_text(
        """from xdsl.passes import ModulePass
class Break(ModulePass):
    name = "break"
    def apply(self, ctx, module):
        next(op for op in module.walk() if op.name == "graph.exp").operands = []
"""
    )
    assert main(["exp.mlir", "--load", "plugin.py", "-p", "break"]) == 1
    assert "after break: graph.exp: Expected 1 operand, but got 0" in capsys.readouterr().err


def test_no_name_clashes_with_xdsl():
    """A clash would break `xdsl-opt` for everyone who installs afe."""
    assert UNIVERSE.all_dialects["graph"]().name == "graph"
    assert UNIVERSE.all_passes["fold"]().name == "fold"
    assert UNIVERSE.all_dialects.keys().isdisjoint(XDSL_UNIVERSE.all_dialects)
    assert UNIVERSE.all_passes.keys().isdisjoint(XDSL_UNIVERSE.all_passes)
