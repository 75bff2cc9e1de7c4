"""Made-up weights and scales, with which a model becomes the int8 graph that real ones would give.

An accelerator's program depends on which tensors are rounded and which parameters vary by channel, not on any value.
"""

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ..algebra.space import DType
from ..dialects.common.module import main_function
from ..dialects.common.numbers import Blob
from ..dialects.common.tensors import Array, Shape, dtype_of, is_static, shape_of, size_of
from ..dialects.graph import ContractionOp, DequantizeOp
from ..dialects.text import large_blobs
from ..passes.int8.layer_weights import Observation
from ..passes.int8.quantize import round_layers, with_centred_factors
from ..passes.int8.quantize_grid import Grid
from ..passes.int8.quantize_plan import layers
from ..passes.int8.words import Span
from ..targets.target import Target

MOST_WEIGHTS = 1 << 27
"""The most elements that are made up for one model."""
_RANGE_STEP = 1 / 1024
"""By this, each tensor's range differs from the last one's. A requantize between equal ranges would vanish."""
_MEAN = 0.25


def absent_weights(module: ModuleOp) -> list[Blob]:
    """The constants whose data is not at hand."""
    return [blob for blob in large_blobs(module) if not blob.is_bound]


def can_make_up(blobs: list[Blob]) -> bool:
    return sum(size_of(blob.type) for blob in blobs) <= MOST_WEIGHTS


def make_up_weights(blobs: list[Blob]) -> None:
    """Give some constants seeded random data."""
    generator = np.random.default_rng(0)
    for blob in blobs:
        if not blob.is_bound:
            blob.bind(_random_array(generator, shape_of(blob.type), dtype_of(blob.type)))


def _random_array(generator: np.random.Generator, shape: Shape, dtype: DType) -> Array:
    """Floats are positive, as a variance or a scale must be. A vector of bytes is taken for zero points, and is 0."""
    if dtype.kind == "f":
        return np.asarray((1 + generator.random(shape, np.float32)) / 16, dtype)
    if dtype.itemsize == 1 and len(shape) < 2:
        return np.zeros(shape, dtype)
    return generator.integers(0, 64, shape, np.uint8).astype(dtype)


def needs_calibration(module: ModuleOp) -> bool:
    """Whether a simplified model has layers to quantize, and nothing that is quantized already."""
    for op in module.walk():
        if isinstance(op, DequantizeOp) or (isinstance(op, ContractionOp) and dtype_of(op.result).kind != "f"):
            return False
    return bool(layers(main_function(module).body.block))


def quantize_without_data(module: ModuleOp, target: Target) -> None:
    """Bring a simplified float model to QDQ form, as calibration for an MLA would, but with made-up ranges."""
    block = main_function(module).body.block
    values = (*block.args, *(result for op in block.ops for result in op.results))
    floats = [value for value in values if is_static(value) and dtype_of(value) == np.float32]
    observations: dict[SSAValue, Observation] = {
        value: Observation(
            Grid.covering(-1, 1 + number * _RANGE_STEP), np.full(shape_of(value)[-1:], _MEAN, np.float32), (-1, 1)
        )
        for number, value in enumerate(floats)
    }
    spans = {value: Span(*seen.grid.table()[[0, -1]].tolist(), is_even=True) for value, seen in observations.items()}
    round_layers(block, with_centred_factors(block, observations), spans=spans if target.has_vector_unit else None)
