"""The packages of the ONNX files that were compiled last, so that compiling one again is only a copy.

A package is kept only if the file, the options and the tools are all that it depends on. Weights are large, so unlike
the rest of the cache this part has a limit.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..codegen.cache import SOURCE_DIGEST, digest_of, read_entry, versions_of, write_entry
from ..codegen.toolchain import Toolchain
from ..dialects.common.operators import has_user_operators
from ..errors import AfeError
from ..runtime.folders import cache_folder, check_destination, replacing
from ..runtime.manifest import Manifest
from ..runtime.package import read_package
from ..targets.host import host_cpu
from ..targets.target import Target

MAX_BYTES = 2 << 30
MAX_PACKAGES = 100
_OUTSIDE_OPTIONS = ("calibration", "mapping", "tune")
"""They bring in files or measurements."""
_EXTERNAL_DATA = b"location"
"""The key by which an ONNX tensor names another file."""
_REGISTRY = f"{__name__.partition('.')[0]}.frontends.onnx.registry"


@dataclass(frozen=True)
class CachedPackage:
    """The place in the cache for what one compile makes, whether or not it is there yet."""

    key: str
    model: Path
    stamp: tuple[int, int]
    """The stamp that the model's file had before it was read for the key."""

    @staticmethod
    def of(
        source: object, target: Target, toolchain: Toolchain, debug_level: int, options: Mapping[str, Any]
    ) -> "CachedPackage | None":
        """The cache's entry for a compile, or None if the compile depends on more than the key could hold."""
        if not isinstance(source, str | Path) or has_user_code():
            return None
        if any(options.get(name) is not None and options[name] is not False for name in _OUTSIDE_OPTIONS):
            return None
        if options.get("context") is not None:  # It brings in the files around the model.
            return None
        path = Path(source)
        try:
            if path.suffix.lower() != ".onnx" or not path.is_file() or path.stat().st_size > MAX_BYTES:
                return None
            stamp, model = _stamp(path), path.read_bytes()
            json.dumps(options)  # Raises TypeError unless they are plain data, whose text says all about them.
        except (OSError, TypeError, ValueError):
            return None
        if _EXTERNAL_DATA in model:
            return None
        # numpy's functions, which fold constants, may round differently on another processor.
        tools = [SOURCE_DIGEST, versions_of("onnx", "ml_dtypes"), repr(host_cpu()), repr(toolchain)]
        settings = [target.to_text(), ascii(sorted(options.items())), str(debug_level)]
        return CachedPackage(digest_of([*tools, *settings, hashlib.sha256(model).digest()]), path, stamp)

    @property
    def folder(self) -> Path:
        return packages_folder() / self.key

    def restore(self, destination: Path) -> Manifest | None:
        """Copy the package out, if it is there and whole."""
        try:
            package = read_package(self.folder)
        except AfeError:
            return None
        # Another process may have replaced the folder that `store` copied from.
        if read_entry(["package", self.key]) != ascii(package.manifest).encode():
            return None
        with suppress(OSError):
            os.utime(self.folder)
        package.save(destination)
        return package.manifest

    def store(self, built: Path, manifest: Manifest) -> None:
        """Keep a copy of a package. A cache that cannot be written only costs time."""
        with suppress(AfeError, OSError):
            if _stamp(self.model) != self.stamp or manifest.weight_bytes > MAX_BYTES // 2:
                return
            shutil.rmtree(self.folder, ignore_errors=True)
            with replacing(self.folder) as staging:
                for name in check_destination(built):
                    (staging / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(built / name, staging / name)
            write_entry(["package", self.key], ascii(manifest).encode())
            forget_oldest(self.folder.parent)


def packages_folder() -> Path:
    return cache_folder() / "packages"


def _stamp(path: Path) -> tuple[int, int]:
    """What changes when a file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_ctime_ns


def has_user_code() -> bool:
    """Whether the program has defined operators of its own. The registry is slow to import, and empty until then."""
    return has_user_operators() or (_REGISTRY in sys.modules and sys.modules[_REGISTRY].has_user_operators())


def forget_oldest(packages: Path) -> None:
    """Delete the packages that were used longest ago, until the rest are within the limits."""
    total = 0
    newest_first = sorted(packages.iterdir(), key=lambda folder: -folder.stat().st_mtime_ns)
    for count, folder in enumerate(newest_first, 1):
        total += sum(path.stat().st_size for path in folder.iterdir())
        if total > MAX_BYTES or count > MAX_PACKAGES:
            shutil.rmtree(folder, ignore_errors=True)
