"""The demo and the benchmark work. No test judges a time."""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest

import converted
import models
import results
import run
import speed
from engines import RIVALS
from support import ROOT
from support.networks import classifier


@pytest.mark.slow
def test_the_demo_works_without_a_network(tmp_path):
    empty = {name: str(tmp_path / "empty") for name in ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "AFE_SHARED_DIR")}
    command = [sys.executable, ROOT / "examples" / "demo.py", tmp_path]
    printed = subprocess.check_output(command, env=os.environ | empty | {"HF_HUB_OFFLINE": "1"}, text=True)
    assert "no network" in printed
    assert "ms  ONNX Runtime" in printed


@pytest.mark.slow
def test_the_benchmark_reports_ratios_and_startup(tmp_path):
    onnx.save(classifier(), model := str(tmp_path / "m.onnx"))
    options = "--rounds", "2", "--json", str(tmp_path / "report.json"), "--rivals", *RIVALS
    assert run.main([model, "--startup", model, *options]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["threads"] for row in report["speed"]] == [1, 2]
    for row in report["speed"]:
        assert row["ratio"] == min(row["leads"][rival] for rival in RIVALS) > 0
    assert report["startup"][model]["compile"]["afe, cold cache"]["peak_mb"] > 10


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_the_benchmark_times_no_wrong_answer(tmp_path, monkeypatch, capsys, wrong):
    monkeypatch.setitem(speed.LOADERS, "afe", lambda package, threads: lambda feeds: [np.full((1, 10), wrong)])
    onnx.save(classifier(), model := str(tmp_path / "m.onnx"))
    assert run.main([model]) == 1
    assert "failed: the outputs are off" in capsys.readouterr().out


def test_a_lead_is_taken_within_each_round():
    """The machine slows to a half between afe's second turn and the rival's."""
    turns = {"afe": {0: 1, 1: 1, 2: 2}, "onnxruntime": {0: 3, 1: 6, 2: 6}, "mnn": {2: 8}}
    figures = speed.figures(turns)
    assert (figures["ratio"], figures["leads"]["mnn"]) == (3, 4)


RIVAL = """
import os, time, numpy as np
ENGINE, CONVERTERS = "numpy", ()
def convert(source, folder):
    {convert}
def load(folder, feeds, shapes, threads):
    def run():
        {run}
    return run, list
"""
CONVERTS = '(folder / "model").touch()'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "answer", "reason"),
    [
        (CONVERTS, "return [np.maximum(feeds['x'], 0).ravel()]", None),
        (CONVERTS, "return [feeds['x'] + 1]", "its outputs are off by"),
        (CONVERTS, "os.abort()", "cannot run: it crashes with SIGABRT"),
        ("raise ValueError('no such layer')", "pass", "cannot convert: ValueError: no such layer"),
        ("time.sleep(60)", "pass", "cannot convert: it takes over 0.2 s"),
    ],
    ids=["right", "wrong", "crash", "refusal", "hang"],
)
def test_a_converted_rival_is_timed_or_listed_with_its_reason(tmp_path, monkeypatch, convert, answer, reason):
    (tmp_path / "mock_rival.py").write_text(RIVAL.format(convert=convert, run=answer))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mock_rival", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setitem(converted.MODULES, "mock", "mock_rival")
    monkeypatch.setattr(converted, "ENVIRONMENT", Path(sys.prefix))
    monkeypatch.setattr(converted, "CONVERT_SECONDS", 0.2 if "sleep" in convert else 60)
    monkeypatch.setattr(models, "CACHE", tmp_path)
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1, 4] x) => (float[1, 4] y) { y = Relu (x) }'
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "relu.onnx")
    workload = run.prepare(str(model), tmp_path)
    (row,) = speed.measure_speed(workload, tmp_path, [1], 1, "host", ["mock"])
    assert list(row["leads"]) == ([] if reason else ["mock"])
    assert row["absent"].get("mock", "").startswith(reason or "")
    assert len(list((tmp_path / "derived").iterdir())) == 1


def report_of(*rows):
    speeds = [{"model": name, "set": "float", "threads": 1, "leads": leads, "absent": {}} for name, leads in rows]
    for row in speeds:
        row["ratio"] = min(lead for rival, lead in row["leads"].items() if rival in results.MAIN_RIVALS)
    machine = {"processor": "a processor", "instruction set": "avx2"}
    return {"machine": machine, "speed": speeds, "startup": {}, "skipped": {}, "failed": {}}


@pytest.mark.slow
def test_merged_results_keep_what_was_not_measured_again_and_are_drawn(tmp_path):
    old = report_of(("a", {"onnxruntime": 9, "openvino": 2, "mnn": 3}), ("b", {"onnxruntime": 8}))
    merged = results.merge(old, report_of(("a", {"onnxruntime": 4})))
    assert merged["speed"][0]["leads"] == {"onnxruntime": 4, "openvino": 2, "mnn": 3}
    best = merged["geometric_means"][0]
    assert (best["rival"], best["mean"], best["lowest"]) == (results.BEST, pytest.approx(4), 2)
    (tmp_path / "r.json").write_text(json.dumps(merged))
    import_module("chart").main([str(tmp_path / "r.json"), str(tmp_path / "r.svg")])
    assert all(text in (tmp_path / "r.svg").read_text() for text in (">2.00<", ">8.00<", ">4.00<", ">MNN<"))
