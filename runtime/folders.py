"""Replacing an output file or folder in one step, without losing anything that afe did not write."""

import ctypes
import json
import os
import shutil
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import BuildError

MANIFEST = "manifest.json"


@contextmanager
def replacing_file(destination: Path) -> Generator[BinaryIO]:
    """Yield an empty file, which takes the place of `destination` if the block ends without an error."""
    try:
        if destination.exists() and not destination.is_file():
            raise BuildError(f"cannot write {destination}: it is not an ordinary file")
        path = destination.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".afe-{uuid.uuid4().hex}")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BuildError(f"cannot write {destination}: {error.strerror or error}") from error


def check_destination(folder: Path) -> set[str]:
    """Refuse to write over anything but afe's own output. Returns the files there that afe wrote."""
    try:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return set()
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if {"format", "stages"} <= manifest.keys():
            return {MANIFEST, *manifest["files"]}
    except PermissionError as error:
        raise BuildError(f"cannot write {folder}: {error.strerror}") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise BuildError(f"{folder} exists and is not an afe package, so it was left alone. Remove it or use another path")


@contextmanager
def replacing(destination: Path) -> Generator[Path]:
    """Yield an empty folder, which takes the place of `destination` if the block ends without an error."""
    ours = check_destination(destination)
    folder = destination.resolve()
    # These two cannot be swapped: a mount point will not move, and a shell would be left in a deleted folder.
    pinned = os.path.ismount(folder) or _holds_working_directory(folder)
    staging = (folder if pinned else folder.parent) / f".afe-{uuid.uuid4().hex}"
    try:
        staging.mkdir(parents=True)
        yield staging
        if pinned:
            _move_files(staging, folder, ours)
        elif folder.exists():
            _keep_other_files(folder, staging, check_destination(destination))
            _swap(staging, folder)
        else:
            staging.rename(folder)
    except OSError as error:
        raise BuildError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _holds_working_directory(folder: Path) -> bool:
    try:
        return Path.cwd().is_relative_to(folder)
    except FileNotFoundError:
        return False


def _keep_other_files(old: Path, new: Path, ours: set[str]) -> None:
    def replaced(directory: str, names: list[str]) -> list[str]:
        paths = {name: Path(directory, name).relative_to(old) for name in names}
        return [name for name, path in paths.items() if path.as_posix() in ours or (new / path).is_file()]

    shutil.copytree(old, new, symlinks=True, ignore=replaced, dirs_exist_ok=True)


def _move_files(new: Path, old: Path, ours: set[str]) -> None:
    names = {path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()}
    stale = [path for path in old.rglob("*") if path.relative_to(old).as_posix() in ours - names]
    for name in sorted(names, key=lambda name: name == MANIFEST):
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        (new / name).replace(old / name)
    for path in stale:
        path.unlink()


def _swap(new: Path, old: Path) -> None:
    working_directory, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(working_directory, bytes(new), working_directory, bytes(old), exchange) == 0:
        return
    aside = old.rename(new.with_name(f"{new.name}-earlier"))
    try:
        new.rename(old)
    except OSError:
        aside.rename(old)
        raise
    aside.rename(new)
