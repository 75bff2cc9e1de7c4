"""Build results, kept on disk under a hash of everything that went into them."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if folder := os.environ.get("AFE_CACHE_DIR"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "afe"


def cached(ingredients: Iterable[str | bytes], make: Callable[[], bytes]) -> bytes:
    """The result of `make`, which must depend on the ingredients alone.

    Processes need no lock: an entry appears by renaming, and starts with its own hash, so a damaged one is made again.
    A cache that cannot be written only costs time.
    """
    key = hashlib.sha256()
    for ingredient in ingredients:
        key.update(hashlib.sha256(os.fsencode(ingredient)).digest())
    name = key.hexdigest()
    path = cache_folder() / name[:2] / name[2:]
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(result := entry[_DIGEST_BYTES:]).digest():
            return result
    result = make()
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(hashlib.sha256(result).digest() + result)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    return result
