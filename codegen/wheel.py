"""From a package to a wheel that needs only numpy. docs/deployment.md describes it.

The wheel holds the modules of afe that load and run a package, as they are. They import one another by relative
paths, so they work under any name.
"""

import ast
import base64
import hashlib
import keyword
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path

from ..errors import BuildError, PackageError
from ..runtime.folders import replacing_file
from ..runtime.manifest import Manifest
from ..runtime.memory import dtype_named, is_narrow
from ..runtime.package import IR, LIBRARY, WEIGHTS, Package, write_folder
from ..version import __version__
from .platform_tag import platform_tag

_ROOT = Path(__file__).parents[1]
_TEMPLATES = Path(__file__).with_name("templates")
_LOADER = "afe.runtime.model"
_NAME = re.compile(r"[A-Za-z]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")
_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){0,5}((a|b|rc)[0-9]{1,9})?(\.post[0-9]{1,9})?(\.dev[0-9]{1,9})?")
_NAMES_IN_USE = {"afe", "numpy", "ml_dtypes", *sys.stdlib_module_names}
_MOST_NODES_SHOWN = 10
_FILE_MODE = 0o100644


def write_wheel(package: Package, folder: Path, name: str, version: str) -> Path:
    """Write a wheel into a folder, and return its path. Its module is `name`, with underscores for hyphens."""
    module = _module_name(name)
    if not _VERSION.fullmatch(version):
        raise BuildError(f"{version!r} is not a version that pip takes. Give one such as 1.0, 2.1.3 or 1.0rc1")
    for manifest in package.manifest.entry_points.values():
        _check_native(manifest)
    tag, info = f"py3-none-{platform_tag(package.files[LIBRARY].tobytes())}", f"{module}-{version}.dist-info"

    files = {f"{module}/__init__.py": (_TEMPLATES / "wheel_init.py.txt").read_bytes()}
    files |= {f"{module}/_afe/{path}": text for path, text in runtime_files().items()}
    files |= {f"{module}/package/{path}": contents for path, contents in _package_files(package)}
    files[f"{info}/METADATA"] = _metadata(package.manifest, name, version).encode()
    wheel = f"Wheel-Version: 1.0\nGenerator: afe {__version__}\nRoot-Is-Purelib: false\nTag: {tag}\n"
    files[f"{info}/WHEEL"] = wheel.encode()
    files[f"{info}/RECORD"] = f"{_record(files)}{info}/RECORD,,\n".encode()

    path = folder / f"{module}-{version}-{tag}.whl"
    with replacing_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for member, contents in files.items():
            entry = zipfile.ZipInfo(member)  # Its date is fixed, so the same package gives the same bytes.
            entry.external_attr = _FILE_MODE << 16
            archive.writestr(entry, contents, zipfile.ZIP_DEFLATED)
    return path


def runtime_files() -> dict[str, bytes]:
    """The loader's module and all of afe that it imports as it starts, by path. The interpreter only refuses."""
    files = {"__init__.py": b"", "runtime/interpreter.py": (_TEMPLATES / "wheel_interpreter.py.txt").read_bytes()}
    pending = [_LOADER]
    while pending:
        module = pending.pop()
        path = Path(*module.split(".")[1:]).with_suffix(".py")
        if path.as_posix() not in files:
            source = files[path.as_posix()] = (_ROOT / path).read_bytes()
            files |= {(folder / "__init__.py").as_posix(): b"" for folder in path.parents}
            pending += _relative_imports(source, module)
    return dict(sorted(files.items()))


def _relative_imports(source: bytes, module: str) -> Iterator[str]:
    """The modules that one's top-level statements import by a relative path."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ImportFrom) and statement.level:
            origin = resolve_name("." * statement.level + (statement.module or ""), module.rpartition(".")[0])
            if _ROOT.joinpath(*origin.split(".")[1:]).is_dir():
                yield from (f"{origin}.{alias.name}" for alias in statement.names)
            else:
                yield origin


def _module_name(name: str) -> str:
    module = re.sub(r"[-_]+", "_", name.lower())
    if not _NAME.fullmatch(name) or keyword.iskeyword(module):
        raise BuildError(
            f"{name!r} cannot name a wheel and its module. Give --name a letter, then at most 63 letters, digits, "
            "hyphens or underscores, and no keyword of Python"
        )
    if module in _NAMES_IN_USE:
        raise BuildError(f"a wheel named {name!r} would clash with the module {module}. Give another --name")
    return module


def _check_native(manifest: Manifest) -> None:
    if not all(step.native for step in manifest.steps):
        nodes = manifest.interpreted_nodes
        shown = [*map(repr, nodes[:_MOST_NODES_SHOWN]), *(["..."] if len(nodes) > _MOST_NODES_SHOWN else [])]
        raise PackageError(
            f"a wheel has no interpreter, and these nodes need it: {', '.join(shown)}. Compile again and cut them off "
            "with --outputs, or see why they have no kernel with --strict; or install afe, and use afe.load"
        )


def _package_files(package: Package) -> Iterator[tuple[str, bytes]]:
    """The package without its kernels' objects, which the library holds too."""
    with tempfile.TemporaryDirectory(prefix="afe-") as temporary:
        folder = Path(temporary, "package")
        write_folder(folder, package.manifest, {name: [package.files[name].data] for name in (IR, LIBRARY, WEIGHTS)})
        yield from ((path.name, path.read_bytes()) for path in sorted(folder.iterdir()))


def _metadata(manifest: Manifest, name: str, version: str) -> str:
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Summary: A model compiled by afe for {manifest.instruction_set}", "Requires-Python: >=3.11"]
    lines.append("Requires-Dist: numpy>=2.0")
    if any(is_narrow(dtype_named(tensor.dtype)) for tensor in (*manifest.inputs, *manifest.outputs)):
        lines.append("Requires-Dist: ml_dtypes>=0.5")  # numpy alone has no arrays of such a type.
    return "\n".join([*lines, ""])


def _record(files: Mapping[str, bytes]) -> str:
    def digest(contents: bytes) -> str:
        return base64.urlsafe_b64encode(hashlib.sha256(contents).digest()).rstrip(b"=").decode()

    return "".join(f"{path},sha256={digest(contents)},{len(contents)}\n" for path, contents in files.items())
