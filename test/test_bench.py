"""The demo and the benchmark work. No test judges a time."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import run
import speed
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
    assert run.main([model, "--startup", model, "--rounds", "2", "--json", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert [row["threads"] for row in report["speed"]] == [1, 2]
    for row in report["speed"]:
        ours, *theirs = row["ms"].values()
        assert row["ratio"] == min(theirs) / ours
    assert report["startup"][model]["compile"]["afe, cold cache"]["peak_mb"] > 10


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_the_benchmark_times_no_wrong_answer(tmp_path, monkeypatch, capsys, wrong):
    monkeypatch.setitem(speed.LOADERS, "afe", lambda package, threads: lambda feeds: [np.full((1, 10), wrong)])
    onnx.save(classifier(), model := str(tmp_path / "m.onnx"))
    assert run.main([model]) == 1
    assert "failed: the outputs are off" in capsys.readouterr().out
