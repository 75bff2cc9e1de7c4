"""The worked examples of docs/contributing.md, carried out on a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import ROOT
from support.networks import classifier
from support.onnx_text import normal

SECTIONS = dict(
    re.findall(r"^## (Add .*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/contributing.md").read_text(), re.M | re.S)
)


def apply_diff(text, source):
    header, *lines = text.splitlines(keepends=True)
    path = source / header.split()[1]
    old, new = ("".join(line[1:] for line in lines if line[0] in kept) for kept in (" -", " +"))
    assert path.read_text().count(old) == 1, f"the guide's change to {path.name} no longer fits"
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("title", ["Add an op", "Add a pass, outside the tree", "Add an instruction set"])
def test_the_example_works(tmp_path, title):
    source = tmp_path / "afe"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "test", "docs", "bench", "build", "dist"))
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", normal(4, 3, 32, 32))
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "PATH": programs}
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", SECTIONS[title], re.M | re.S)
    assert blocks[-1][0] == "sh"
    for language, text in blocks:
        if language == "diff":
            apply_diff(text, source)
        elif language == "sh":
            folder = source if text.startswith("pytest") else tmp_path
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], cwd=folder, env=environment, check=True)
        else:
            name = text.split()[1]
            path = source / name if "/" in name else tmp_path / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
