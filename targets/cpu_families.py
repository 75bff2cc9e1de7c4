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


_ICE_LAKE = CpuCosts(
    div_slots=19,
    l1_bytes_per_cycle=39,
    l2_bytes_per_cycle=11,
    memory_bytes_per_cycle=5,
    l3_size=12,
    resident_cycles_per_byte=0.05,
    l3_cycles_per_byte=0.19,
    memory_cycles_per_byte=0.59,
    l1_ways=12,
    near_partial_sum_cycles=6,
    memory_exposed_share=1,
    overlap_exposed_share=0.15,
    l2_exposed_share=0.45,
    fused_product_exposed_share=0.7,
    far_run_cycles=30,
    fused_run_cycles=120,
    prefetch_weights_above=0.06,
    prefetch_rows_above=0.4,
    prefetch_results_above=0.5,
    strassen_sum_cycles=5,
    strassen_cached_factors=2,
    strassen_uncached_cycles_per_byte=0.117,
    winograd_word_factor=1.15,
    winograd_transform_cycles=1.1,
    winograd_uncached_cycles_per_byte=0.2,
)
"""From `afe targets --measure` and from timing models, on a Xeon. It stands for all Intel's processors with AVX-512."""

DEFAULT_FAMILY = "zen3"
FAMILIES = {
    "zen3": Family("AuthenticAMD", ("avx2",), CpuCosts()),
    "icelake": Family("GenuineIntel", ("avx512f",), _ICE_LAKE),
}


def family_of(vendor: str, features: Collection[str]) -> str:
    """The first family that a processor belongs to; failing that, the default."""
    for name, family in FAMILIES.items():
        if family.vendor == vendor and all(feature in features for feature in family.features):
            return name
    return DEFAULT_FAMILY
