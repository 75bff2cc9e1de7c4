"""The generated RTL gives the interpreter's bits, and its tools accept it. test/fuzz_rtl.py tries more targets."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import afe
from afe.codegen.rtl.sources import rtl_sources, write_sources
from afe.errors import TargetError
from afe.targets.accelerator import Dataflow
from afe.tools.afe import main
from support import program_path
from support.accelerators import memory
from support.mla import StageBuilder, target_with
from support.rtl import (
    SMALLEST,
    TARGETS,
    check_planes,
    check_random_layers,
    check_random_moves,
    check_random_stacks,
    check_rounding,
    lint,
    synthesize,
)

ACC, SRAM, DRAM = SMALLEST.memories
FILE = """
name: "tiny */ \\n npu"
operational_array: {dimensions: [D1, D2], sizes: [%d, 2], unit_energy: 1}
memories:
  sums:
    {size: 64, r_cost: 1, w_cost: 1, operands: [O], served_dimensions: [D2], ports: [
      {name: r_port_1, type: read, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, tl", "O, th"]},
      {name: w_port_1, type: write, bandwidth_min: 32, bandwidth_max: 32, allocation: ["O, fl", "O, fh"]}]}
  sram:
    {size: 4096, r_cost: 1, w_cost: 1, operands: [I1, I2, O], served_dimensions: [D1, D2], ports: [
      {name: rw_port_1, type: read_write, bandwidth_min: 8, bandwidth_max: 32,
       allocation: ["I1, tl", "I2, tl", "O, tl", "O, th", "I1, fh", "I2, fh", "O, fl", "O, fh"]}]}
  dram:
    {size: 800000, r_cost: 1, w_cost: 1, operands: [I1, I2, O], served_dimensions: [D1, D2], ports: [
      {name: rw_port_1, type: read_write, bandwidth_min: 8, bandwidth_max: 8,
       allocation: ["I1, tl", "I2, tl", "O, tl", "O, fl"]}]}
"""


@pytest.mark.slow
def test_any_legal_mapping_gives_the_same_bits():
    """One test, as its parts share a build."""
    program_path("verilator")
    for seed in range(2):
        check_random_layers(TARGETS["uneven"], seed)
    check_random_moves(TARGETS["uneven"], 0)
    check_random_stacks(TARGETS["uneven"], 2)
    check_planes(TARGETS["uneven"])
    check_rounding(TARGETS["uneven"])


@pytest.mark.parametrize("name", [x if x == "uneven" else pytest.param(x, marks=pytest.mark.slow) for x in TARGETS])
def test_lint_is_clean(name, tmp_path):
    program_path("verilator")
    assert lint(TARGETS[name], tmp_path) == ""


@pytest.mark.slow
def test_yosys_synthesizes_it(tmp_path):
    program_path("yosys")
    cells = synthesize(SMALLEST, tmp_path, to_gates=False)
    assert "$mem_v2" in cells
    assert not any("latch" in cell for cell in cells)


def test_the_driver_is_plain_c(tmp_path):
    write_sources(rtl_sources(target_with(SMALLEST)), tmp_path)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run(["cc", *flags, *tmp_path.glob("driver/*.c")], check=True)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"axes": (("D1", 2), ("D2", 2), ("D3", 2))}, "3 dimensions"),
        ({"axes": (("D1", 1024), ("D2", 1024))}, "1,048,576 multipliers"),
        ({"memories": (ACC, DRAM)}, "no memory below dram"),
        ({"memories": (replace(ACC, size=16), SRAM, DRAM)}, "acc has 16 bits"),
        ({"memories": (memory("acc", 64, ["O"], ["D2"], shared_port=True), SRAM, DRAM)}, "through two ports"),
        ({"memories": (ACC, memory("sram", 999, SRAM.roles, width=12), DRAM)}, "12 bits, not whole bytes"),
        ({"memories": (ACC, replace(SRAM, burst_size=64), DRAM)}, "sram has bursts"),
        ({"memories": (ACC, replace(SRAM, size=4), DRAM)}, "fewer bits than its widest port"),
        ({"memories": (ACC, SRAM, replace(DRAM, burst_size=1 << 40))}, "bursts of over"),
        ({"operand_bits": (4, 4)}, "8 or 16 bits"),
        ({"dataflow": Dataflow("weights", preload_cycles=4)}, "time of a preload"),
    ],
)
def test_a_refusal_names_its_cause(changes, cause):
    with pytest.raises(TargetError, match=f"no RTL for smallest: .*{cause}"):
        rtl_sources(target_with(replace(SMALLEST, **changes)))


def test_the_command_replaces_only_its_own_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = tmp_path / "out/afe_config.sv"
    for columns in (3, 5):
        (tmp_path / "npu.yaml").write_text(FILE % columns)
        assert main(["rtl", "npu.yaml", "-o", "out", "--json"]) == 0
        assert "afe_mla.sv" in json.loads(capsys.readouterr().out)["files"]
        assert f"COLUMNS = {columns};" in config.read_text()
    assert "tiny______npu" in config.read_text()
    config.write_text("mine")
    assert main(["rtl", "npu.yaml", "-o", "out"]) == 1
    assert "afe_config.sv was edited" in capsys.readouterr().err
    assert config.read_text() == "mine"
    assert main(["rtl", "host", "-o", "other"]) == 1
    assert "has no accelerator" in capsys.readouterr().err


def test_without_verilator_the_error_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    stage, target = StageBuilder(0), target_with(TARGETS["two levels"])
    module = stage.module([stage.layer(stage.argument((1, 2, 2, 2)), 2, 1)], target)
    afe.compile(module, target).save(tmp_path / "package")
    np.savez(tmp_path / "x.npz", **stage.feeds)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert main(["run", str(tmp_path / "package"), "-i", str(tmp_path / "x.npz"), "--rtl"]) == 1
    assert "apt-get install verilator" in capsys.readouterr().err


def test_a_package_with_no_mla_stage_is_refused(tmp_path, capsys):
    text = '<ir_version: 8, opset_import: ["": 17]> net (float[4] x) => (float[4] y) { y = Relu (x) }'
    afe.compile(onnx.parser.parse_model(text)).save(tmp_path / "package")
    np.savez(tmp_path / "x.npz", x=np.ones(4, np.float32))
    assert main(["run", str(tmp_path / "package"), "-i", str(tmp_path / "x.npz"), "--rtl"]) == 1
    assert "nothing in this package runs on an MLA" in capsys.readouterr().err
