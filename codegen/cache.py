"""Build results, kept on disk under a hash of everything that went into them.

Processes need no lock: an entry appears by renaming, and starts with its own hash, so a damaged one counts as absent.
A cache that cannot be written only costs time.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import BuildError
from ..runtime.folders import replacing_file

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if folder := os.environ.get("AFE_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afe"


def cached(ingredients: Sequence[str | bytes], make: Callable[[], bytes]) -> bytes:
    """The result of `make`, which must depend on the ingredients alone."""
    if (result := read_entry(ingredients)) is None:
        write_entry(ingredients, result := make())
    return result


def read_entry(ingredients: Sequence[str | bytes]) -> bytes | None:
    with suppress(OSError):
        entry = _path(ingredients).read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(contents := entry[_DIGEST_BYTES:]).digest():
            return contents
    return None


def write_entry(ingredients: Sequence[str | bytes], contents: bytes) -> None:
    with suppress(BuildError), replacing_file(_path(ingredients)) as file:
        file.write(hashlib.sha256(contents).digest() + contents)


def _path(ingredients: Sequence[str | bytes]) -> Path:
    name = hashlib.sha256(b"".join(hashlib.sha256(os.fsencode(part)).digest() for part in ingredients)).hexdigest()
    return cache_folder() / name[:2] / name[2:]
