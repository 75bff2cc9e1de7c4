"""Files and programs that are not in the repository. A test that asks for a missing one is skipped."""

import shutil
from pathlib import Path

import pytest

from models import CACHE, SHARED, find

ROOT = Path(__file__).resolve().parents[2]


def shared_path(*parts):
    """A file or folder in the `shared` folder beside the checkout."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"{path} is absent", allow_module_level=True)
    return path


def model_path(name):
    """A real model, such as "resnet18" or "yunet"."""
    return find(name) or pytest.skip(f"{name}.onnx is in neither {SHARED / 'models'} nor {CACHE}; see bench/models.py")


def program_path(name):
    """An optional program, such as clang or qemu-aarch64."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")
