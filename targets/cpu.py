"""Processors that run compiled kernels: their instruction sets and caches."""

from dataclasses import dataclass, field, replace

from .cpu_costs import CpuCosts
from .platforms import CORTEX_M4, CORTEX_M55, HOSTED, WASM, Platform

CACHE_LINE = 64
ALIASING_BYTES = 1024
"""Addresses a multiple of this apart crowd into a few sets of the first cache."""
STACK_BYTES = 4096
"""The size of the largest buffer on a kernel's stack."""

DOT_BYTES = 4
"""Most dot products take this many bytes of each factor into each lane: the size of the int32 sum."""

PACKED_TYPES = ("uint8", "int8", "int16")
"""The types to which a pack narrows int32."""
LEAST_PACKED_LANES = 4


@dataclass(frozen=True)
class DotProduct:
    """An instruction, or a short sequence, that adds several products of narrow integers to each int32 lane."""

    name: str
    """How `apu.dot` and the C printer's table know it."""
    activations: str
    """The type of the first factor, by numpy's name."""
    weights: str
    """The type of the second factor."""
    work: float = 1
    """Its time, where a float multiply-add takes 1."""
    spare_registers: int = 0
    """Vector registers that it needs for constants and intermediate values."""
    without_saturation: "DotProduct | None" = None
    """If this one saturates each pair of products to 16 bits, a slower one that does not."""
    group_bytes: int = DOT_BYTES
    """The bytes of each factor that go into one sum."""
    scalar_sums: int | None = None
    """If its sum is in a general register, not in a vector's lane: how many sums those registers have room for."""
    in_halves: "DotProduct | None" = None
    """A quicker one for sums that are known to stay small, which `sums_halves`."""
    sums_halves: bool = False
    """Whether it keeps two 16-bit sums in each lane, and adds a pair of products to each."""

    @property
    def saturates_pairs(self) -> bool:
        return self.without_saturation is not None or self.sums_halves


@dataclass(frozen=True)
class InstructionSet:
    """All that the compiler knows about a family of processors."""

    name: str
    architecture: str
    """As `uname -m` prints it on Linux; "any" for portable C."""
    vector_bytes: int
    registers: int
    """The number of vector registers."""
    fused_multiply_add: bool
    flags: tuple[str, ...]
    """What the C compiler needs to be told."""
    features: tuple[str, ...]
    """What a processor must offer, by the names in /proc/cpuinfo."""
    byte_dot: DotProduct | None = None
    """Sums four 8-bit products into each lane."""
    word_dot: DotProduct | None = None
    """Sums two 16-bit products into each lane."""
    platform: Platform = HOSTED
    integer_registers: int | None = None
    """The registers for integers, if those are not the vector registers."""
    has_converting_accesses: bool = False
    """Whether a vector's load can widen narrow integers to 32 bits, and its store narrow them."""
    hoists_loads: bool = False
    """Whether straight code does all its loads before its arithmetic, so that each takes a register. V8's does."""
    has_saturating_rounding: bool = False
    """Whether floats are best rounded by `round_saturating`, and then clamped as integers."""
    is_microcontroller: bool = False
    """Whether memory is so scarce that no speed is worth larger weights or tensors, or a deep stack."""

    @property
    def converts_float16(self) -> bool:
        """Whether one instruction widens a vector of float16."""
        return self.architecture in ("x86_64", "aarch64")

    @property
    def has_packs(self) -> bool:
        """Whether a few instructions clamp several vectors of int32, and narrow them into one."""
        return self.architecture == "x86_64"

    @property
    def stack_bytes(self) -> int:
        """The size of the largest box of a fused producer on the stack. Larger ones go to the scratch memory."""
        return 0 if self.is_microcontroller else STACK_BYTES

    @property
    def stack_alignment(self) -> int:
        """The alignment of buffers on the stack. More than the calling convention gives takes a register."""
        return 8 if self.is_microcontroller else CACHE_LINE

    def lanes(self, itemsize: int) -> int:
        """How many values of this size a vector holds. One lane is a scalar."""
        return max(1, self.vector_bytes // itemsize)

    @property
    def float_lanes(self) -> int:
        """How many float32 or int32 values a vector holds."""
        return self.vector_bytes // 4

    @property
    def dot_products(self) -> list[DotProduct]:
        """The dot products that a mapping may choose."""
        return [dot for dot in (self.byte_dot, self.word_dot) if dot is not None]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

_SDOT = DotProduct("sdot", "int8", "int8")
# These need no registers of their own, but gcc spills the sums of a tile that leaves it none.
_VNNI_BYTES = DotProduct("vpdpbusd", "uint8", "int8", spare_registers=2)
_VNNI_WORDS = DotProduct("vpdpwssd", "int16", "int16", spare_registers=2)
# The same two for processors without AVX-512, which know them by another encoding.
_VEX_BYTES, _VEX_WORDS = (replace(dot, name=f"{dot.name}_vex", spare_registers=1) for dot in (_VNNI_BYTES, _VNNI_WORDS))
# These two do not accumulate, so additions follow them. With AVX2 those find idle ports; AVX-512 has only two ports.
_AVX2_WORDS = DotProduct("vpmaddwd", "int16", "int16", work=1.25, spare_registers=1)
_AVX2_BYTES = DotProduct(
    "vpmaddubsw",
    "uint8",
    "int8",
    work=2,
    spare_registers=2,
    without_saturation=DotProduct("vpmaddwd_bytes", "uint8", "int8", work=3, spare_registers=4),
    in_halves=DotProduct("vpmaddubsw_halves", "uint8", "int8", work=1.25, spare_registers=1, sums_halves=True),
)
_AVX512_WORDS = replace(_AVX2_WORDS, work=2)
_AVX512_BYTES = replace(_AVX2_BYTES, work=3)


def _x86(
    name: str, vector_bytes: int, registers: int, features: tuple[str, ...], byte_dot: DotProduct, word_dot: DotProduct
) -> InstructionSet:
    flags = tuple(f"-m{feature.replace('_', '')}" for feature in features)
    return InstructionSet(name, "x86_64", vector_bytes, registers, True, flags, features, byte_dot, word_dot)


# Its "vectors" are the 32-bit registers: 32 for floats, and for integers those that addresses and counters leave.
_ARMV7EM = InstructionSet(
    "armv7e-m",
    "arm",
    vector_bytes=4,
    registers=32,
    fused_multiply_add=True,
    flags=("-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"),
    features=(),
    byte_dot=DotProduct("smlad", "int8", "int8", work=2, scalar_sums=4),
    platform=CORTEX_M4,
    integer_registers=9,
    has_saturating_rounding=True,
    is_microcontroller=True,
)
_HELIUM = InstructionSet(
    "helium",
    "arm",
    vector_bytes=16,
    registers=8,
    fused_multiply_add=True,
    flags=("-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard"),
    features=(),
    byte_dot=DotProduct("vmladava", "int8", "int8", work=4, group_bytes=16, scalar_sums=4),
    platform=CORTEX_M55,
    has_converting_accesses=True,
    has_saturating_rounding=True,
    is_microcontroller=True,
)
_WASM = InstructionSet(
    "wasm-simd128",
    "wasm32",
    vector_bytes=16,
    registers=15,  # The fewest that an engine has: x86-64's, less one that it keeps for itself.
    fused_multiply_add=False,
    flags=("--target=wasm32-wasi", "-msimd128", "-mbulk-memory", "-mnontrapping-fptoint", "-msign-ext"),
    features=(),
    # There is an instruction only for words. Bytes take two of it, for the odd ones and the even, and shifts.
    byte_dot=DotProduct("wasm_bytes", "uint8", "int8", work=3, spare_registers=4),
    word_dot=DotProduct("wasm_words", "int16", "int16", spare_registers=1),
    platform=WASM,
    hoists_loads=True,
)

INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (  # best first
        _x86("avx512-vnni", 64, 32, (*_AVX512, "avx512_vnni"), _VNNI_BYTES, _VNNI_WORDS),
        _x86("avx512", 64, 32, _AVX512, _AVX512_BYTES, _AVX512_WORDS),
        _x86("avx-vnni", 32, 16, (*_AVX2, "avx_vnni"), _VEX_BYTES, _VEX_WORDS),
        _x86("avx2", 32, 16, _AVX2, _AVX2_BYTES, _AVX2_WORDS),
        InstructionSet("neon-dot", "aarch64", 16, 32, True, ("-march=armv8.2-a+dotprod",), ("asimddp",), _SDOT),
        InstructionSet("neon", "aarch64", 16, 32, True, (), ()),
        InstructionSet("portable", "any", 16, 16, False, (), ()),
        _HELIUM,
        _ARMV7EM,
        _WASM,
    )
}

DOT_PRODUCTS = {
    dot.name: dot
    for isa in INSTRUCTION_SETS.values()
    for quickest in isa.dot_products
    for dot in (quickest, quickest.without_saturation, quickest.in_halves)
    if dot is not None
}
"""Every dot product that IR may name. A name fixes the arithmetic; the cost depends on the instruction set."""


@dataclass(frozen=True)
class Cpu:
    """One core, as the mapper sees it. The number of threads is chosen when a package is loaded."""

    isa: InstructionSet
    l1_bytes: int
    l2_bytes: int
    costs: CpuCosts = field(default_factory=CpuCosts)

    @property
    def streams(self) -> int:
        """From how many places a product of one row reads its weights at once. Each takes up to four registers."""
        return min(self.costs.memory_streams, self.isa.registers // 4)

    def work_per_product(self, itemsize: int) -> float:
        """The time of one vector's products of integers of this size, where a float multiply-add takes 1."""
        dot = self.isa.byte_dot if itemsize == 1 else self.isa.word_dot
        if dot is None:
            return self.costs.integer_product_slots
        return dot.work * itemsize / dot.group_bytes
