"""The cost model's constants for each family of processors. Standard library only: the package loader imports it."""

from collections.abc import Collection
from dataclasses import dataclass

from .cpu_costs import CpuCosts


@dataclass(frozen=True)
class Family:
    """Processors whose cores and caches are alike, and the constants that were fitted on one of them."""

    vendor: str
    """As the processor names its maker."""
    features: tuple[str, ...]
    """What tells it from the maker's other processors, by the names in /proc/cpuinfo."""
    costs: CpuCosts


DEFAULT_FAMILY = "zen3"
FAMILIES = {
    "zen3": Family("AuthenticAMD", ("avx2",), CpuCosts()),
    # Fitted by `afe targets --measure` on a Xeon of that generation. It stands for all of Intel's with AVX-512.
    "icelake": Family("GenuineIntel", ("avx512f",), CpuCosts()),
}


def family_of(vendor: str, features: Collection[str]) -> str:
    """The first family that a processor belongs to; failing that, the default."""
    for name, family in FAMILIES.items():
        if family.vendor == vendor and all(feature in features for feature in family.features):
            return name
    return DEFAULT_FAMILY
