"""Files and programs that are not in the repository. A test that asks for a missing one is skipped."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("AFE_SHARED_DIR") or ROOT.parent / "shared")
FETCHED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-models"


def shared_path(*parts):
    """A file or folder in the `shared` folder beside the checkout."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"{path} is absent", allow_module_level=True)
    return path


def model_path(name):
    """A real model, such as "resnet18" or "yunet"."""
    for folder in (SHARED / "models", FETCHED):
        if (path := folder / f"{name}.onnx").is_file():
            return path
    pytest.skip(f"{name}.onnx is in neither {SHARED / 'models'} nor {FETCHED}; see `python bench/models.py --list`")


def program_path(name):
    """An optional program, such as clang or qemu-aarch64."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
