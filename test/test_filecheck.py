"""The lit tests, each as a test of pytest. `lit test/filecheck` runs them directly."""

import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "filecheck"


@pytest.mark.parametrize("name", sorted(str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.mlir")))
def test_lit(name, tmp_path):
    command = [Path(sys.executable).with_name("lit"), "-v", "-j1", f"-Doutput={tmp_path}", FOLDER / name]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
