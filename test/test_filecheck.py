"""The lit tests, each as a test of pytest. `lit test/filecheck` runs them directly.

Here afe-opt runs in this process, as starting it takes longer than most of the tests do.
"""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from afe.tools import afe_opt

FOLDER = Path(__file__).parent / "filecheck"
PROGRAMS = Path(sys.executable).parent


@pytest.mark.parametrize("name", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.mlir")))
def test_lit(name, monkeypatch, capsys):
    """Each RUN line is a pipe from afe-opt, perhaps through afe-opt again, to filecheck."""
    lines = re.findall(r"^// RUN: (.*)", (FOLDER / name).read_text("utf-8"), re.MULTILINE)
    assert lines
    for line in lines:
        commands = line.replace("%s", shlex.quote(str(FOLDER / name))).split(" | ")
        *steps, (checker, *options) = map(shlex.split, commands)
        assert [*(program for program, *_ in steps), checker] == [*["afe-opt"] * len(steps), "filecheck"]
        text = ""
        for _, *arguments in steps:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
            status = afe_opt.main(arguments)
            text, errors = capsys.readouterr()
            assert status == 0, f"{line}\n{errors}"
        result = subprocess.run([PROGRAMS / checker, *options], input=text, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"


@pytest.mark.slow
def test_lit_itself_runs_them(tmp_path):
    command = [PROGRAMS / "lit", "-v", "-j1", f"-Doutput={tmp_path}", FOLDER / "dialects" / "apu.mlir"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
