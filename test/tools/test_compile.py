import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import afe
from afe.tools.afe import main
from support import assert_close, onnxruntime_outputs, random_feeds
from support.networks import classifier, network

# The shape of Unique's result depends on the data, and no kernel computes it.
MIXED = """mixed (float[3, 4] x) => (float[n] where, float[3, 4] y) {
    positive = Relu (x)
    where = Unique (positive)
    y = Add (positive, x)
}"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier("batch"), "open.onnx")
    onnx.save(network(MIXED), "mixed.onnx")


def test_compile_run_interpret_save_and_load():
    model = afe.compile(classifier(), strict=True)
    feeds = random_feeds(model.inputs)
    expected = onnxruntime_outputs(classifier(), feeds)
    assert_close(model.run(feeds), expected)
    assert_close(model.interpret(feeds), expected)
    model.save("out")
    np.testing.assert_array_equal(afe.load("out", threads=3).run(feeds), model.run(feeds))
    assert {"/stem", "/body", "/logits"} <= {node for timing in model.profile(feeds, 1) for node in timing.nodes}


@pytest.mark.parametrize("option", ["--shape input=2x3x32x32", "--dim batch=2", "--batch-size 2"])
def test_open_dimensions_are_fixed(capsys, option):
    assert main(["compile", "open.onnx", "-o", "out", "--json", "--outputs", "active", *option.split()]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"] == [
        {"name": "active", "shape": [2, 16, 16, 16], "dtype": "float32"}
    ]


def test_a_fallback_is_reported_runs_and_is_profiled(capsys):
    assert main(["compile", "mixed.onnx", "-o", "out"]) == 0
    assert "1 node on the interpreter: /where" in capsys.readouterr().out
    model = afe.load("out")
    feeds = random_feeds(model.inputs)
    assert_close(model.run(feeds), onnxruntime_outputs("mixed.onnx", feeds))
    assert [(timing.nodes, timing.seconds > 0) for timing in model.profile(feeds) if not timing.kernel] == [
        (("/where",), True)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mixed.onnx --strict", "/where"),
        ("mixed.onnx --emit c", "/where"),
        ("mixed.onnx --cc no-such-cc", "no-such-cc"),
        ("mixed.onnx --target no-such-target", "no-such-target"),
        ("absent.onnx", "absent.onnx"),
    ],
)
def test_a_failed_compile_leaves_the_earlier_package(capsys, arguments, message):
    assert main(["compile", "mixed.onnx", "-o", "out"]) == 0
    before = Path("out/manifest.json").read_text()
    capsys.readouterr()
    assert main(["compile", *arguments.split(), "-o", "out"]) == 1
    assert message in capsys.readouterr().err
    assert Path("out/manifest.json").read_text() == before
    afe.load("out")


@pytest.mark.parametrize("options", ["--prefix mine", "--emit c --cc gcc"])
def test_an_option_that_does_nothing_is_pointed_out(capsys, options):
    assert main(["compile", "mixed.onnx", "--outputs", "y", "-o", "out", *options.split()]) == 0
    assert "no effect" in capsys.readouterr().err


def test_debug_files_name_the_nodes():
    assert main(["compile", "open.onnx", "--batch-size", "1", "-o", "out", "--op-debug-level", "1"]) == 0
    maps = [json.loads(path.read_text())[0] for path in Path("out/kernel_meta").glob("*_loc.json")]
    assert "/body" in {line["loc"][0] for lines in maps for line in lines["cce_line2loc"]}
    assert all(Path("out", lines["cce_full_path"]).is_file() for lines in maps)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    monkeypatch.setenv("AFE_CACHE_DIR", str(tmp_path / "cache"))  # a cached package has no steps to show
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "afe", "compile", "mixed.onnx", "-o", "out", "--json"]
    shown = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as child:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end is closed
            while more := os.read(screen, 4096):
                shown += more
        os.close(screen)
        assert json.load(child.stdout)["fallback_nodes"] == ["/where"]
    assert b"build kernels" in shown


def test_operators_come_from_a_file():
    model = network("g (float[3] x) => (float[3] y) { y = test.files.Reverse (x) }")
    model.opset_import.add(domain="test.files", version=1)
    onnx.save(model, "custom.onnx")
    Path("mine.py").write_text("import afe\nafe.register_operator('Reverse', lambda x: x[::-1], domain='test.files')")
    np.save("x.npy", np.float32([1, 2, 3]))
    assert main(["compile", "custom.onnx", "-o", "out", "--operators", "absent.py"]) == 1
    assert main(["compile", "custom.onnx", "-o", "out", "--operators", "mine.py"]) == 0
    command = ["run", "out", "-i", "x.npy", "-o", "y.npy", "--operators", "mine.py"]
    subprocess.run([sys.executable, "-m", "afe", *command], check=True)
    assert np.load("y.npy").tolist() == [3, 2, 1]
