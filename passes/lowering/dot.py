"""Choosing the instruction for an exact integer dot product."""

import numpy as np
from xdsl.ir import SSAValue

from ...dialects.apu import DOT_INSTRUCTIONS
from ...dialects.kernel import value_of
from ...dialects.loop import TensorOp, WeightsOp
from ...dialects.tensors import Array
from ...errors import MappingError
from ...mapping.space import Read
from ...targets.cpu import InstructionSet


def is_pair_safe(weights: SSAValue) -> bool:
    """Whether these are int8 constants of which no two neighbours, times any unsigned bytes, can leave 16 bits."""
    array: Array | None = None
    if isinstance(tensor := weights.owner, TensorOp) and isinstance(constant := tensor.values[0].owner, WeightsOp):
        array = constant.value.data.array
    if array is None or array.dtype != np.int8 or array.ndim < 2 or array.size // array.shape[-1] % 2:
        return False
    pairs = array.reshape(-1, 2, array.shape[-1]).astype(np.int16)
    return bool(np.abs(pairs.sum(1)).max(initial=0) <= 128)


def dot_instruction(isa: InstructionSet, activations: Read, weights: Read) -> str:
    if isa.dot is None or np.dtype(DOT_INSTRUCTIONS[isa.dot]) != activations.dtype:
        raise MappingError(f"{isa.name} has no dot product for {activations.dtype}: take `dot` out of the mapping")
    if isa.dot != "vpmaddubsw":
        return isa.dot
    return "vpmaddubsw" if is_pair_safe(value_of(weights)) else "vpmaddwd"
