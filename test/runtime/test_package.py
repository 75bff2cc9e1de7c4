import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.errors import BuildError, PackageError
from afe.runtime import folders
from afe.runtime.package import read_package, write_folder
from afe.targets.cpu import INSTRUCTION_SETS
from afe.targets.host import missing_features
from support.programs import build, lookup_feeds, lookup_program, lookup_result

FILES = ["manifest.json", "model.mlir", "model.so", "weights.bin", "kernel_meta/gather.o", "kernel_meta/gather.json"]


@pytest.fixture
def package(tmp_path):
    return build(lookup_program(), tmp_path / "a package é")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_scales_by(model, factor):
    np.testing.assert_array_equal(model.run(lookup_feeds())[0], lookup_result(lookup_feeds(), factor))


def test_the_manifest_survives_the_disk(package):
    assert read_package(package).manifest == lookup_program().manifest
    document = json.loads((package / "manifest.json").read_text())
    assert (document["format"], document["stages"][0]["backend"]) == (1, "arm")
    (package / "manifest.json").write_text(json.dumps(document, indent=1, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert_scales_by(afe.load(package), 2)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_damage_is_noticed(package, name, harm):
    data = bytearray((package / name).read_bytes())
    data[len(data) // 2] ^= 1
    (package / name).unlink()
    if harm != "delete":
        (package / name).write_bytes(data if harm == "flip" else data[: len(data) // 2])
    with pytest.raises(PackageError, match=name):
        afe.load(package)


@pytest.mark.parametrize(("change", "message"), [({"format": 4}, "newer"), ({"arena_bytes": 1}, "altered")])
def test_an_edited_manifest_is_refused(package, change, message):
    path = package / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(PackageError, match=message):
        afe.load(package)


def test_what_is_not_a_package(tmp_path):
    (tmp_path / "m.onnx").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "m.onnx"):
        with pytest.raises(PackageError, match="not an afe package"):
            afe.load(path)


def test_code_for_another_processor_is_refused(package):
    loaded = read_package(package)
    foreign = next(name for name, isa in INSTRUCTION_SETS.items() if missing_features(isa))
    replace(loaded, manifest=replace(loaded.manifest, instruction_set=foreign)).save(package)
    with pytest.raises(PackageError, match=f"built for {foreign}, and this processor lacks"):
        afe.load(package)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_building_again_runs_the_new_code(package, monkeypatch, can_exchange):
    old = afe.load(package)
    with monkeypatch.context() as patch:
        if not can_exchange:
            patch.setattr(folders.ctypes, "CDLL", lambda name: None)
        build(lookup_program(factor=3), package)
    assert_scales_by(afe.load(package), 3)
    assert_scales_by(old, 2)
    assert list(package.parent.iterdir()) == [package]


def test_a_loaded_model_needs_no_folder(package, tmp_path):
    model, before = afe.load(package), contents(package)
    (package / "model.so").write_bytes(b"")
    shutil.rmtree(package)
    assert_scales_by(model, 2)
    model.save(tmp_path / "new" / "copy")
    assert contents(tmp_path / "new" / "copy") == before


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_other_folders_and_files_are_never_overwritten(package, tmp_path, name):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text('{"format": 1}')
    for destination in (folder, folder / name):
        with pytest.raises(BuildError, match="not an afe package"):
            afe.load(package).save(destination)
    assert [path.read_text() for path in folder.iterdir()] == ['{"format": 1}']


@pytest.mark.parametrize("from_inside", [False, True])
def test_replacing_keeps_the_users_files_and_drops_stale_ones(tmp_path, monkeypatch, from_inside):
    package = build(lookup_program(), tmp_path / "p", debug_level=1)
    (package / "kernel_meta" / "notes.txt").write_text("mine")
    monkeypatch.chdir(package if from_inside else tmp_path)
    build(lookup_program(factor=3), package)
    assert (package / "kernel_meta" / "notes.txt").read_text() == "mine"
    assert not list(package.rglob("*.cce"))
    assert_scales_by(afe.load("." if from_inside else "p"), 3)


def test_saving_through_a_link_keeps_the_link(package, tmp_path):
    (tmp_path / "link").symlink_to(package)
    build(lookup_program(factor=3), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert_scales_by(afe.load(package), 3)


def test_a_failed_save_changes_nothing(package):
    def full_disk():
        yield b"some"
        raise OSError(28, "No space left on device")

    before = contents(package.parent)
    with pytest.raises(BuildError, match="No space left"):
        write_folder(package, lookup_program().manifest, {"weights.bin": full_disk()})
    assert contents(package.parent) == before


def test_a_killed_save_leaves_the_package_whole(package):
    script = """import os, pathlib, sys
from afe.runtime.package import read_package, write_folder
folder = pathlib.Path(sys.argv[1])
fatal = (os.kill(os.getpid(), 9) for _ in range(1))
write_folder(folder, read_package(folder).manifest, {"model.so": [b""], "weights.bin": fatal})"""
    assert subprocess.run([sys.executable, "-c", script, package]).returncode == -signal.SIGKILL
    assert_scales_by(afe.load(package), 2)
