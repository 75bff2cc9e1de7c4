"""What this machine's processor can do. Standard library only: the package loader imports it."""

import ctypes
import os
import platform
import subprocess
import sys
from functools import cache
from pathlib import Path

from .cpu import INSTRUCTION_SETS, Cpu, InstructionSet
from .cpu_families import FAMILIES, family_of

DEFAULT_L1_BYTES = 32 * 1024
DEFAULT_L2_BYTES = 512 * 1024

_SIZE_UNITS = {"K": 1024, "M": 1024 * 1024}
_MOST_CHARACTERS = 16 * 1024
"""No more is read of a system file. The first core is enough, and a long /proc/cpuinfo is slow to make."""
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_MACOS_FEATURES = {
    "avx2": "hw.optional.avx2_0",
    "fma": "hw.optional.fma",
    "f16c": "hw.optional.f16c",
    "asimddp": "hw.optional.arm.FEAT_DotProd",
    **{name: f"hw.optional.{name}" for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")},
}
_WINDOWS_FEATURES = {
    40: ("avx2", "fma", "f16c"),
    41: ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    43: ("asimddp",),
}
"""By the number that IsProcessorFeaturePresent takes. It tells only of the first of each; the others come with it."""


@cache
def host_cpu() -> Cpu:
    """The best instruction set that this machine runs, the data caches of its first core, and its family's costs."""
    isa = next(isa for isa in INSTRUCTION_SETS.values() if not missing_features(isa))
    caches = _macos_caches() if sys.platform == "darwin" else linux_caches(Path("/sys/devices/system/cpu/cpu0/cache"))
    costs = FAMILIES[host_family()].costs
    return Cpu(isa, caches.get(1) or DEFAULT_L1_BYTES, caches.get(2) or DEFAULT_L2_BYTES, costs)


def host_family() -> str:
    """The family whose costs suit this processor. Nothing is timed, so the answer never changes."""
    return family_of(_vendor(), _features())


def processor_name() -> str:
    return _cpuinfo_field(_cpuinfo(), "model name") or platform.processor() or platform.machine()


def missing_features(isa: InstructionSet) -> list[str]:
    """What this machine lacks to run `isa`: the architecture's name if that is another, else feature names."""
    machine = platform.machine().lower()
    if isa.architecture not in ("any", _ARCHITECTURES.get(machine, machine)):
        return [isa.architecture]
    return [feature for feature in isa.features if feature not in _features()]


def linux_features(cpuinfo: str) -> frozenset[str]:
    """The first core's features, from the text of /proc/cpuinfo: x86 says "flags" and Arm "Features"."""
    return frozenset(_cpuinfo_field(cpuinfo, "flags", "Features").split())


def _cpuinfo_field(cpuinfo: str, *keys: str) -> str:
    """The value on the first line that has one of these keys."""
    for line in cpuinfo.splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return ""


def linux_caches(folder: Path) -> dict[int, int]:
    """The bytes of data cache at each level, from a core's folder in sysfs."""
    caches: dict[int, int] = {}
    for index in folder.glob("index*"):
        level, kind, size = (_read(index / name).strip() for name in ("level", "type", "size"))
        digits, unit = size.rstrip("KM"), _SIZE_UNITS.get(size[-1:], 1)
        if kind != "Instruction" and level.isdigit() and digits.isdigit():
            caches[int(level)] = int(digits) * unit
    return caches


@cache
def _features() -> frozenset[str]:
    if sys.platform == "darwin":
        return frozenset(feature for feature, key in _MACOS_FEATURES.items() if _sysctl().get(key))
    if sys.platform == "win32":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return frozenset(name for number, names in _WINDOWS_FEATURES.items() if is_present(number) for name in names)
    return linux_features(_cpuinfo())


def _vendor() -> str:
    """What an x86 processor calls its maker."""
    if sys.platform == "darwin":
        return "GenuineIntel" if platform.machine() == "x86_64" else ""
    if sys.platform == "win32":
        return os.environ.get("PROCESSOR_IDENTIFIER", "").rpartition(", ")[2]
    return _cpuinfo_field(_cpuinfo(), "vendor_id")


@cache
def _cpuinfo() -> str:
    return _read(Path("/proc/cpuinfo"))


def _macos_caches() -> dict[int, int]:
    """The bytes of data cache at each level, for one of Apple's performance cores. A cluster of them shares its L2."""
    values = _sysctl()
    l1 = values.get("hw.perflevel0.l1dcachesize") or values.get("hw.l1dcachesize", 0)
    l2 = values.get("hw.perflevel0.l2cachesize") or values.get("hw.l2cachesize", 0)
    return {1: l1, 2: l2 // (values.get("hw.perflevel0.cpusperl2") or 1)}


@cache
def _sysctl() -> dict[str, int]:
    """The numbers that macOS reports of its hardware, by name."""
    try:
        text = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False).stdout
    except OSError:
        return {}
    pairs = (line.partition(": ") for line in text.splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdigit()}


def _read(path: Path) -> str:
    """The start of a system file, or nothing if this system lacks it."""
    try:
        with path.open(encoding="ascii", errors="replace") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError:
        return ""
