"""The fitted constants of the CPU's cost model. A target file may change any of them, under `cpu: costs:`.

The defaults were fitted to measurements on a Zen 3, and `cpu_families` has those of other processors. They decide which
loops and which algorithm a layer gets, and so its speed.
"""

from dataclasses import asdict, dataclass, fields
from typing import ClassVar

LEAST_COST = 1e-6
GREATEST_COST = 1e9


@dataclass(frozen=True)
class CpuCosts:
    """Times are in cycles, or in slots: a slot is one simple vector instruction. Every figure is positive."""

    __pydantic_config__: ClassVar[dict[str, bool]] = {"use_attribute_docstrings": True}

    # The core
    issue_width: float = 4
    """Instructions that can start in one cycle."""
    ports: float = 2
    """Vector operations that can start in one cycle, and also loads."""
    latency_cycles: float = 4
    """The cycles from one multiply-add to the next on the same sum."""
    pointer_registers: int = 8
    """General registers free for the addresses of rows that are not a constant distance apart."""

    # Instructions
    exp_slots: float = 12
    """A vector's exponential."""
    erf_slots: float = 30
    """A vector's error function."""
    tanh_slots: float = 28
    """A vector's hyperbolic tangent."""
    div_slots: float = 16
    """A vector's division."""
    sqrt_slots: float = 24
    """A vector's square root."""
    integer_product_slots: float = 3
    """Widening, multiplying and adding narrow integers, where there is no dot product."""
    strided_lane_slots: float = 3
    """Loading or storing one lane of a vector whose lanes are a constant distance apart."""
    gathered_lane_slots: float = 6
    """Loading or storing one lane of a vector whose lanes are not a constant distance apart."""
    lane_sum_slots: float = 12
    """Combining the lanes of a vector into one value."""
    loop_slots: float = 3
    """Counting and branching in one iteration of a loop."""

    # Register tiles
    load_drag_cycles: float = 0.2
    """Added for each load, as loads seldom hide perfectly behind arithmetic."""
    spill_cycles: float = 1
    """Putting a vector on the stack and fetching it back, for want of a register."""
    lopsided_factor: float = 1.06
    """How much slower a product's tile is if it has one vector, or more vectors than rows."""
    reduction_start_cycles: float = 8
    """Setting up the sums of a register tile."""
    row_address_cycles: float = 2
    """Finding a row, where rows are not a constant distance apart."""
    elementwise_tile_cycles: float = 1.5
    """The overhead of a register tile that has no reduction."""
    code_copy_penalty: float = 0.01
    """The share of a kernel's time that is charged for each copy of its register tile's code."""

    # Caches and memory
    l1_ways: int = 8
    """The lines in one set of the first cache."""
    colliding_stride_bytes: int = 2048
    """Rows a multiple of this apart compete for the ways of the first cache."""
    l1_bytes_per_cycle: float = 48
    """How fast the first cache fills."""
    l2_bytes_per_cycle: float = 10
    """How fast the second cache fills."""
    memory_bytes_per_cycle: float = 4.5
    """How fast data arrives that is read once in a run, such as weights."""
    memory_streams: int = 8
    """From how many distant places a core must read at once to get all of its memory bandwidth."""
    l1_exposed_share: float = 0.03
    """The share of the first cache's filling time that no amount of arithmetic hides."""
    product_l1_bytes_per_cycle: float = 20
    """How fast the first cache is filled without slowing a product that keeps the multipliers busy."""
    integer_l1_bytes_per_cycle: float = 20
    """The same for a product of narrow integers."""
    product_l1_exposed_share: float = 0.5
    """The share of any further filling that the product waits for."""
    l2_exposed_share: float = 0.22
    """The share of the second cache's filling time that no amount of arithmetic hides."""
    memory_exposed_share: float = 0.5
    """The share of the weights' loading time that is not hidden, unless they are prefetched."""
    usable_share: float = 0.6
    """The share of a cache that a loop's data may fill, as it is neither fully associative nor the kernel's alone."""
    resident_share: float = 0.5
    """The share of a cache in which data stays while other data streams through."""
    near_run_cycles: float = 2
    """Starting to read a new stretch of a tensor that stays in the second cache."""
    far_run_cycles: float = 12
    """Starting to read a new stretch of a tensor that does not stay in the second cache."""
    near_partial_sum_cycles: float = 4
    """Loading and storing a vector of partial sums that stay in the first cache."""
    far_partial_sum_cycles: float = 12
    """Loading and storing a vector of partial sums that do not stay in the first cache."""
    prefetch_weights_above: float = 0.125
    """Weights are prefetched if they are larger than this, in sizes of the second cache."""
    prefetch_rows_above: float = 2
    """A product's rows are prefetched if their tensor is larger than this, in sizes of the second cache."""
    prefetch_results_above: float = 2
    """A product's results are prefetched if they are larger than this, in sizes of the second cache."""

    # Threads
    threads: int = 2
    """The number that mappings are planned for. A package runs on any number."""
    launch_cycles: float = 2000
    """Starting a kernel, and waiting for the other threads at its end."""
    least_block_cycles: float = 3000
    """The least work that repays handing it to another thread."""
    block_delay_share: float = 0.1
    """The share of one block's time by which the threads are expected to finish apart."""

    # Kernels that are fused a tile at a time
    fused_tile_cycles: float = 100
    """Starting one kernel's part of a tile."""
    fused_l1_share: float = 0.7
    """The share of the first cache in which intermediate results cost nothing."""
    fused_product_exposed_share: float = 1
    """The share of the time for reading a product's operands again in each tile that arithmetic does not hide."""
    fused_run_cycles: float = 40
    """Starting on each row of a slice of a large tensor, where no product's arithmetic hides the wait."""
    resident_cycles_per_byte: float = 0.025
    """Writing a byte and reading it back, if it stays in the second cache."""
    l2_cycles_per_byte: float = 0.08
    """Writing a byte and reading it back, if the data in use barely fits the second cache."""
    l3_cycles_per_byte: float = 0.15
    """Writing a byte and reading it back, through the third cache."""
    memory_cycles_per_byte: float = 0.3
    """Writing a byte and reading it back, through memory."""
    l3_size: float = 16
    """One core's part of the third cache, in sizes of the second."""
    halo_copy_cycles: float = 2.5
    """Moving one vector of a halo that is carried to the next tile, within the first cache."""
    thin_box_rows: float = 2
    """A product over a box takes as long as if the box had this many more rows."""
    thin_box_vectors: float = 0.125
    """A product over a box takes as long as if its rows had this many more vectors."""
    ragged_tile_penalty: float = 0.05
    """The share of a kernel's time that is charged for a short last tile, which needs its own copy of all the code."""

    # Winograd's convolution
    overlap_exposed_share: float = 1 / 3
    """Arithmetic and the loading of weights overlap, but for this share of the shorter of the two."""
    winograd_product_factor: float = 1.05
    """How much slower the products of planes are than a direct convolution's products."""
    winograd_word_factor: float = 1
    """How much slower still they are in 16-bit integers, beside a direct convolution of bytes."""
    winograd_transform_cycles: float = 0.8
    """For each transformed vector, and each plane along a tile's longer axis. With one spatial axis, half of it."""
    winograd_uncached_cycles_per_byte: float = 0.05
    """Writing and reading back the planes that do not fit the second cache, if the weights do not either."""
    winograd_start_cycles: float = 3000
    """The overhead of three kernels in place of one."""
    winograd_cached_images: float = 8
    """How much of the input and output images is read and written without waiting, in sizes of the second cache."""

    # Strassen's matrix product
    strassen_sum_cycles: float = 3.5
    """The cycles for each vector that the sums before and after the products make."""
    strassen_margin: float = 1.2
    """The saved multiplications must take this many times as long as those sums."""
    strassen_loading_share: float = 0.5
    """Loading the enlarged weights may take this share of the arithmetic's time."""
    strassen_cached_factors: float = 6
    """The size up to which the left factors and the products stay in the caches, in sizes of the second."""
    strassen_uncached_cycles_per_byte: float = 0.045
    """The further wait for each of their bytes, if they are larger."""
    strassen_level_factor: float = 1.6
    """How much more each vector costs at the second level, whose sums spill and whose products are shallow."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not isinstance(value, int):
                raise ValueError(f"{field.name} must be a whole number, not {value}")
            if not LEAST_COST <= value <= GREATEST_COST:
                raise ValueError(f"{field.name} must be from {LEAST_COST:g} to {GREATEST_COST:g}, not {value}")

    def changes(self, base: "CpuCosts | None" = None) -> dict[str, float]:
        """The figures that differ from those of `base`, or from the defaults."""
        base = base or CpuCosts()
        return {name: value for name, value in asdict(self).items() if value != getattr(base, name)}

    def slots(self, function: str) -> float:
        """The cost of an elementwise function of a vector."""
        slow = {
            "exp": self.exp_slots,
            "erf": self.erf_slots,
            "tanh": self.tanh_slots,
            "div": self.div_slots,
            "sqrt": self.sqrt_slots,
        }
        return slow.get(function, 1)
