"""Reading and writing packages. docs/packages.md describes the format."""

import hashlib
import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from ..errors import PackageError
from .folders import MANIFEST, read_between_writes, replacing
from .manifest import Manifest, Weight, as_json_data
from .memory import allocate, dtype_named
from .shared_weights import map_shared

FORMAT = 3
_FORMAT_WITHOUT_STATE = 2
"""Earlier releases read this format, and know nothing of state or of further entry points."""
_FORMAT_WITHOUT_DIMS = 1
"""Earlier releases read this format, and would not pass run-time sizes to the entry functions."""
IR = "model.mlir"
LIBRARY = "model.so"
WEIGHTS = "weights.bin"

Contents = Iterable[bytes | memoryview]
"""A file in pieces, so that a large one need never be whole in memory."""


def ir_file(entry: str) -> str:
    """The file with the IR of an entry point other than the first."""
    return f"{entry}.mlir"


@dataclass(frozen=True)
class Package:
    """A package, checked, which nothing done to its folder can disturb."""

    manifest: Manifest
    files: Mapping[str, NDArray[np.uint8]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self.manifest, {name: contents.tobytes() for name, contents in self.files.items()})

    @cached_property
    def _weights(self) -> dict[str, Weight]:
        return {weight.digest: weight for weight in self.manifest.weights}

    @property
    def ir(self) -> str:
        return self.files[IR].tobytes().decode()

    def ir_of(self, entry: str) -> str:
        return self.ir if entry == self.manifest.entry else self.files[ir_file(entry)].tobytes().decode()

    def constant(self, digest: str) -> NDArray[Any]:
        """A weight in its own shape, whatever its layout."""
        weight, memory = self._weights[digest], self.files[WEIGHTS]
        elements = np.frombuffer(memory, dtype_named(weight.dtype), weight.layout.span, weight.offset)
        elements.flags.writeable = False
        return weight.layout.read(elements, weight.shape)

    def save(self, folder: Path) -> None:
        write_folder(folder, self.manifest, {name: [contents.data] for name, contents in self.files.items()})


def _from_bytes(manifest: Manifest, contents: Mapping[str, bytes]) -> Package:
    files = {name: _memory_for(name, len(data)) for name, data in contents.items()}
    for name, memory in files.items():
        memory[:] = np.frombuffer(contents[name], np.uint8)
    return Package(manifest, files)


def _memory_for(name: str, size: int) -> NDArray[np.uint8]:
    """Room for a file. Kernels read the weights where they lie, so those are aligned."""
    return allocate(size) if name == WEIGHTS else np.empty(size, np.uint8)


def write_folder(folder: Path, manifest: Manifest, files: Mapping[str, Contents]) -> None:
    """Write the files and a manifest that vouches for them: all of them, or none."""
    with replacing(folder) as staging:
        records = {name: _write_file(staging / name, files[name]) for name in sorted(files)}
        document = {"format": _format_of(manifest), **as_json_data(manifest), "files": records}
        (staging / MANIFEST).write_text(_format_manifest({**document, "sha256": _digest_of(document)}))


def _format_of(manifest: Manifest) -> int:
    """The earliest format that can hold a package."""
    if manifest.state or manifest.entries:
        return FORMAT
    return _FORMAT_WITHOUT_STATE if manifest.dims else _FORMAT_WITHOUT_DIMS


def _write_file(path: Path, contents: Contents) -> dict[str, int | str]:
    """Returns the file's record for the manifest."""
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in contents:
            digest.update(piece)
            file.write(piece)
        return {"bytes": file.tell(), "sha256": digest.hexdigest()}


def _digest_of(document: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _format_manifest(document: Mapping[str, Any]) -> str:
    """JSON with a line for each tensor, stage, weight or file."""

    def format_value(value: Any) -> str:
        if value and value.__class__ is tuple:
            return _indented("[", [json.dumps(item) for item in value], "]")
        if value and value.__class__ is dict:
            return _indented("{", [f"{json.dumps(key)}: {json.dumps(value[key])}" for key in value], "}")
        return json.dumps(value)

    return _indented("{", [f'"{key}": {format_value(value)}' for key, value in document.items()], "}") + "\n"


def _indented(opening: str, items: Sequence[str], closing: str) -> str:
    return "\n".join([opening, textwrap.indent(",\n".join(items), "  "), closing])


def read_package(folder: Path, share_weights: bool = False) -> Package:
    """Read and check every file. If another process is replacing the package, this gets the old or the new."""
    return read_between_writes(folder / MANIFEST, lambda: _read_folder(folder, share_weights))


def _read_folder(folder: Path, share_weights: bool) -> Package:
    document = _read_manifest(folder)
    if IR not in document["files"]:
        raise PackageError(f"{folder} holds C sources. Build them with `make`, or compile again without `--emit c`")
    files = {
        name: _read_file(folder, name, record, is_shared=share_weights and name == WEIGHTS)
        for name, record in document["files"].items()
    }
    return Package(_decode(Manifest, document), files)


def read_constants(folder: Path) -> dict[str, NDArray[Any]]:
    """A package's weights by digest. No other file is checked, so its IR may have been edited."""
    document = _read_manifest(folder)
    package = Package(_decode(Manifest, document), {WEIGHTS: _read_file(folder, WEIGHTS, document["files"][WEIGHTS])})
    return {weight.digest: package.constant(weight.digest) for weight in package.manifest.weights}


def _damaged(folder: Path, reason: str) -> PackageError:
    return PackageError(f"the package {folder} is damaged: {reason}. Copy it afresh, or compile the model again")


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        version = document["format"]
    except (FileNotFoundError, NotADirectoryError):
        reason = f"it is not a folder with a {MANIFEST}" if folder.exists() else "it does not exist"
        raise PackageError(f"{folder} is not an afe package: {reason}. `afe compile` makes one from a model") from None
    except OSError as error:
        raise PackageError(f"cannot read {folder / MANIFEST}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _damaged(folder, f"{MANIFEST} is cut short, or was not written by afe") from None
    if isinstance(version, int) and version > FORMAT:
        raise PackageError(
            f"the package {folder} has format {version}, which is newer than this afe reads ({FORMAT}). "
            "Upgrade afe, or compile the model again"
        )
    if document.pop("sha256", None) != _digest_of(document):
        raise _damaged(folder, f"{MANIFEST} was altered")
    return document


def _read_file(folder: Path, name: str, record: Mapping[str, Any], is_shared: bool = False) -> NDArray[np.uint8]:
    path = folder / name
    is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
    try:
        if not (is_inside and path.is_file()):
            raise _damaged(folder, f"{name} is missing")
        size = path.stat().st_size
        if size != record["bytes"]:
            raise _damaged(folder, f"{name} has {size:,} bytes instead of {record['bytes']:,}")
        if is_shared and (mapped := map_shared(path, size, record["sha256"])) is not None:
            return mapped
        contents = _memory_for(name, size)
        with path.open("rb") as file:
            file.readinto(contents.data)
    except OSError as error:
        raise PackageError(f"cannot read {path}: {error.strerror}") from error
    if hashlib.sha256(contents.data).hexdigest() != record["sha256"]:
        raise _damaged(folder, f"{name} was altered")
    return contents


_field_types = cache(get_type_hints)


def _decode(kind: Any, value: Any) -> Any:
    """Undo `as_json_data` and JSON. Unknown fields are ignored, so that a format can gain some."""
    if value is None or kind in (int, str):
        return value
    if get_origin(kind) is UnionType:
        return _decode(next(option for option in get_args(kind) if option is not NoneType), value)
    if get_origin(kind) is tuple:
        kinds = get_args(kind)
        if kinds[-1] is ...:
            return tuple(_decode(kinds[0], item) for item in value)
        return tuple(map(_decode, kinds, value))
    if hasattr(kind, "__dataclass_fields__"):
        types = _field_types(kind)
        return kind(**{name: _decode(types[name], value[name]) for name in types if name in value})
    return value
