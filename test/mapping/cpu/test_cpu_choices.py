"""The CPU mapper's choices for typical layers: what makes them good, and a record of what they are.

The properties come from how processors work, not from the cost model. If a change to that moves a pinned choice, time
the new one with `make bench-mapper` before changing the table.
"""

from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
import pytest

import cost_model
from afe.algebra.schedule import Mapping, Tag
from afe.targets.cpu import INSTRUCTION_SETS, Cpu
from afe.targets.cpu_costs import CpuCosts
from afe.targets.target import Target
from support.onnx_text import model_of
from support.pipeline import kernels_of, module_after

L1_BYTES, L2_BYTES = 32 * 1024, 512 * 1024
APPLICATION_CORES = [name for name, isa in INSTRUCTION_SETS.items() if not isa.is_microcontroller]
PREFETCHING_CORES = [name for name in APPLICATION_CORES if name != "wasm-simd128"]  # It has no such instruction.
SUMS_IN_FLIGHT = 8
"""Two multiply-adds can start in a cycle, and each takes four."""

TO_PLANES, TO_PIXELS = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"


def on_image(node, size, channels, dtype=np.float32):
    """One node on a channels-last image, as it is inside a network."""
    return f"i = {TO_PLANES} (x)  o = {node}  y = {TO_PIXELS} (o)", {"x": np.zeros((1, size, size, channels), dtype)}


def weights(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-60, 60, shape).astype(dtype)


def conv(size, channels, filters, taps, stride=1, groups=1, is_int8=False):
    node = f"{'ConvInteger' if is_int8 else 'Conv'} <group = {groups}, strides = [{stride}, {stride}]> (i, w)"
    w = weights(filters, channels // groups, taps, taps, dtype=np.int8 if is_int8 else np.float32)
    return model_of(*on_image(node, size, channels, np.uint8 if is_int8 else np.float32), w=w)


def matmul(rows, depth, columns):
    sevenths = weights(depth, columns) / np.float32(7)  # Whole numbers would be stored in 16 bits.
    return model_of("y = MatMul (x, w)", {"x": np.zeros((rows, depth), np.float32)}, w=sevenths)


PRODUCTS = {
    "stem": lambda: conv(229, 3, 64, 7, stride=2),
    "3x3": lambda: conv(58, 64, 64, 3),
    "1x1": lambda: conv(28, 128, 512, 1),
    "late 3x3": lambda: conv(9, 256, 256, 3),
    "grouped": lambda: conv(30, 128, 128, 3, groups=4),
    "int8 1x1": lambda: conv(14, 96, 576, 1, is_int8=True),
    "feed-forward": lambda: matmul(128, 384, 1536),
    "attention": lambda: model_of(
        "y = MatMul (q, k)", {"q": np.zeros((12, 128, 32), np.float32), "k": np.zeros((12, 32, 128), np.float32)}
    ),
}
LAYERS = PRODUCTS | {
    "classifier": lambda: matmul(1, 512, 1000),
    "depthwise": lambda: conv(58, 96, 96, 3, groups=96),
    "max pool": lambda: model_of(*on_image("MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (i)", 113, 64)),
    "row sums": lambda: model_of("y = ReduceSum (x, last)", {"x": np.zeros((512, 768), np.float32)}, last=[1]),
}

PINNED = """
layer        | avx512-vnni | avx512 | avx-vnni | avx2 | neon-dot | neon | portable | wasm-simd128
stem         | 6x4         | 6x4    | 4x3      | 4x3  | 6x4      | 6x4  | 6x2      | 4x2
3x3          | 6x4         | 6x4    | 6x2      | 6x2  | 6x4      | 6x4  | 6x2      | 4x2
1x1          | 6x4         | 6x4    | 4x3      | 4x3  | 6x4      | 6x4  | 4x3      | 4x2
late 3x3     | 6x4         | 6x4    | 6x2      | 6x2  | 7x3      | 7x3  | 6x2      | 4x2
grouped      | 14x2        | 14x2   | 6x2      | 6x2  | 6x4      | 6x4  | 6x2      | 4x2
int8 1x1     | 8x3         | 8x3    | 6x2      | 5x2  | 6x4      | 14x2 | 4x3      | 2x4
feed-forward | 6x4         | 6x4    | 4x3      | 4x3  | 6x4      | 6x4  | 4x3      | 4x2
attention    | 5x5         | 5x5    | 6x2      | 6x2  | 5x5      | 5x5  | 4x3      | 4x2
classifier   | 1x8         | 1x8    | 1x7      | 1x7  | 14x1     | 14x1 | 14x1     | 6x1
depthwise    | 14x1        | 14x1   | 12x1     | 12x1 | 14x1     | 14x1 | 12x1     | 8x1
max pool     | 14x1        | 14x1   | 12x1     | 12x1 | 14x1     | 14x1 | 12x1     | 8x1
row sums     | 14x1        | 14x1   | 14x1     | 14x1 | 14x1     | 14x1 | 14x1     | 7x1
"""
"""Each register tile, as rows x vectors."""


@dataclass(frozen=True)
class Choice:
    mapping: Mapping
    sizes: dict
    reduced: dict

    def trips(self, *tags):
        loops = zip(self.mapping.loops, self.mapping.trips(self.sizes), strict=True)
        return [(loop, count) for loop, count in loops if loop.tag in tags]

    @property
    def lane(self):
        ((loop, _),) = self.trips(Tag.VECTOR)
        return loop.axis

    @property
    def tile(self):
        """The rows and the vectors of sums."""
        written_out = self.trips(Tag.UNROLLED, Tag.EXPANDED)
        parallel = [(loop, count) for loop, count in written_out if loop.axis[0] not in self.reduced]
        rows = prod(count for loop, count in parallel if loop.axis != self.lane)
        return rows, prod(count for loop, count in parallel if loop.axis == self.lane)

    @property
    def blocks(self):
        return prod(count for _, count in self.trips(Tag.THREADED))


@cache
def layer_model(layer):
    return LAYERS[layer]()


def choose(model, isa, **costs):
    """The mapping of the model's one reduction, without the rewrites that would make it another layer."""
    target = Target(isa, Cpu(INSTRUCTION_SETS[isa], L1_BYTES, L2_BYTES, CpuCosts(**costs)))
    module = module_after("map-loops", model, target, skip=["winograd", "strassen", "fuse-tiles"])
    (kernel,) = (kernel for kernel in kernels_of(module) if kernel.space().reduction)
    return Choice(kernel.mapping.data, kernel.space().sizes, kernel.space().reduced)


@cache
def choice_for(layer, isa):
    return choose(layer_model(layer), isa)


@pytest.mark.parametrize("isa", APPLICATION_CORES)
def test_the_register_tiles_are_those_on_record(isa):
    names, *rows = ([cell.strip() for cell in line.split("|")] for line in PINNED.strip().splitlines())
    pinned = {row[0]: row[names.index(isa)] for row in rows}
    assert {layer: "{}x{}".format(*choice_for(layer, isa).tile) for layer in LAYERS} == pinned


@pytest.mark.parametrize("isa", APPLICATION_CORES)
@pytest.mark.parametrize("layer", LAYERS)
def test_vectors_are_full_and_follow_memory_and_threads_get_even_shares(layer, isa):
    choice = choice_for(layer, isa)
    last_parallel, last_reduced = (
        [name for name in choice.sizes if name not in choice.reduced][-1],
        [*choice.reduced][-1],
    )
    # A single row may go either way, as its weights are packed to suit.
    contiguous = {"row sums": [last_reduced], "classifier": [last_parallel, last_reduced]}.get(layer, [last_parallel])
    assert choice.lane[-1] in contiguous
    assert [count for _, count in choice.trips(Tag.VECTOR)] == [INSTRUCTION_SETS[isa].float_lanes]
    assert choice.blocks % 2 == 0 or choice.blocks > 8


@pytest.mark.parametrize("isa", APPLICATION_CORES)
@pytest.mark.parametrize("layer", PRODUCTS)
def test_a_product_hides_latency_without_spilling_and_is_not_bound_by_loads(layer, isa):
    rows, vectors = choice_for(layer, isa).tile
    dot = INSTRUCTION_SETS[isa].byte_dot if "int8" in layer else None
    if [count for _, count in choice_for(layer, isa).trips(Tag.DOT)] == [2]:  # The bytes were widened.
        dot = INSTRUCTION_SETS[isa].word_dot
    sums, loads = rows * vectors, rows + vectors
    assert sums >= SUMS_IN_FLIGHT
    assert sums + vectors + 1 + (dot.spare_registers if dot else 0) <= INSTRUCTION_SETS[isa].registers
    assert loads <= 0.75 * sums
    assert bool(choice_for(layer, isa).trips(Tag.DOT)) == bool(dot)


@pytest.mark.parametrize("isa", APPLICATION_CORES)
def test_windows_and_single_rows_keep_several_sums_going(isa):
    for layer in ("classifier", "depthwise", "max pool", "row sums"):
        assert 4 <= prod(choice_for(layer, isa).tile) < INSTRUCTION_SETS[isa].registers, layer


@pytest.mark.parametrize("isa", PREFETCHING_CORES)
def test_weights_that_outgrow_the_cache_are_read_once_and_prefetched(isa):
    for layer in ("late 3x3", "feed-forward"):
        loops = choice_for(layer, isa).mapping.loops
        prefetching = next(depth for depth, loop in enumerate(loops) if loop.prefetches)
        assert all(loop.axis[-1] in ("k", "c", "fy") for loop in loops[: prefetching + 1]), layer


def test_a_tiny_layer_is_not_handed_to_other_threads():
    assert choose(matmul(8, 16, 32), "avx2").blocks == 1


def test_the_costs_of_a_target_steer_the_choice():
    model = layer_model("3x3")
    assert choose(model, "avx2", least_block_cycles=1e9).blocks == 1 < choice_for("3x3", "avx2").blocks
    assert choose(matmul(64, 512, 64), "avx512", l1_ways=4).tile[0] == 4 < choose(matmul(64, 512, 64), "avx512").tile[0]


def test_the_benchmark_fails_on_a_bound_that_is_passed():
    timed = [cost_model.Trial("a", [1.0, 2.0]), cost_model.Trial("b", [1.44, 1.0, 3.0])]
    assert cost_model.failures(timed, max_loss=1.5, max_mean_loss=1.25) == []
    assert cost_model.failures(timed, max_loss=1.4, max_mean_loss=1.1) == [
        "b loses 1.44, over 1.4",
        "the mean loss is 1.20, over 1.1",
    ]
    assert cost_model.failures([], max_loss=9, max_mean_loss=9)
