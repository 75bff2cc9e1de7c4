"""Weights of a few bits, packed in 32-bit words, and floats that 16 bits hold.

A row of codes is cut into *groups*, and each group fills some whole words. Code i of a group lies in word
i % words, at field i // words, counted from the low bits. So a field of neighbouring words holds neighbouring codes,
and one shift and one mask of a word give four bytes that match one word of a group of packed bytes.
"""

from dataclasses import dataclass
from math import sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .rounding import ceil_div

WORD_BITS = 32
BYTE_BITS = 8
WORD_BYTES = WORD_BITS // BYTE_BITS
EACH_BYTE = 0x0101_0101
"""Times a byte, a word that has it four times."""
GROUP_SIZES = (32, 16, 8)
"""How many weights are summed as integers before they are scaled: the first of these that divides a block."""
BFLOAT16_SHIFT = 16
"""A bfloat16 is the upper half of a float32."""
BLOCK_SIZE = 32
"""How many weights share a scale, where afe rounds them itself."""

_REACHES = (0.0, 0.6, -0.6)
"""How many steps beyond the least code a block's extreme may lie. Clipping it a little makes the other steps finer."""
_BLOCKS_IN_CACHE = 2048


def split_bytes(packed: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The numbers that the bytes along the last axis hold, from their low bits up, as ONNX Runtime packs them."""
    if bits == BYTE_BITS:
        return packed
    count = BYTE_BITS // bits
    numbers = np.empty((*packed.shape, count), np.uint8)
    for field in range(count):
        np.bitwise_and(packed >> (field * bits), 2**bits - 1, out=numbers[..., field])
    return numbers.reshape(*packed.shape[:-1], -1)


def pack_words(codes: NDArray[np.uint8], bits: int) -> NDArray[np.int32]:
    """Groups of codes along the last axis, as words."""
    *outer, group = codes.shape
    words, planes = group * bits // WORD_BITS, BYTE_BITS // bits
    fields = codes.reshape(-1, WORD_BYTES, planes, words)
    packed = np.zeros((len(fields), words, WORD_BYTES), np.uint8)
    for byte, word in np.ndindex(WORD_BYTES, words):  # numpy is slow along short axes, so those are the outer loops.
        for plane in range(planes):
            packed[:, word, byte] |= fields[:, byte, plane, word] << (plane * bits)
    return packed.view("<i4").reshape(*outer, words)


def unpack_words(words: NDArray[np.int32], bits: int) -> NDArray[np.uint8]:
    """The groups of codes that `pack_words` was given."""
    fields = [(words >> shift).astype(np.uint8) & (2**bits - 1) for shift in range(0, WORD_BITS, bits)]
    return np.concatenate(fields, -1)


def in_sixteen_bits(floats: NDArray[np.float32], allows_float16: bool) -> NDArray[Any] | None:
    """The same numbers as float16, or else as bfloat16's bit patterns in uint16. None if neither holds them all."""
    sample = floats[(slice(16),) * floats.ndim]
    if allows_float16 and _is_float16(sample) and _is_float16(floats):
        return floats.astype(np.float16)
    if _is_bfloat16(sample) and _is_bfloat16(floats):
        return (floats.view(np.uint32) >> BFLOAT16_SHIFT).astype(np.uint16)
    return None


def _is_bfloat16(floats: NDArray[np.float32]) -> bool:
    return not floats.view(np.uint32).astype(np.uint16).any()


def _is_float16(floats: NDArray[np.float32]) -> bool:
    with np.errstate(over="ignore"):
        return all(np.array_equal(part.astype(np.float16), part) for part in np.array_split(floats, 16))


@dataclass(frozen=True)
class RoundedBlocks:
    """A matrix as signed codes [rows, blocks, size] times scales [rows, blocks, 1], which are bfloat16 numbers."""

    codes: NDArray[np.int8]
    scales: NDArray[np.float32]
    power: float
    """The sum of the squares of the weights."""
    noise: float
    """The sum of the squares of their errors."""

    @property
    def error(self) -> float:
        """The root mean square of the errors, as a share of the weights'."""
        return sqrt(self.noise / self.power) if self.power else 0


def round_blocks(matrix: NDArray[Any], bits: int) -> RoundedBlocks:
    """Round the rows of a finite matrix in blocks. A ragged last block is filled with zeros."""
    rows, depth = matrix.shape
    floats = np.zeros((rows, ceil_div(depth, BLOCK_SIZE) * BLOCK_SIZE), np.float32)
    floats[:, :depth] = matrix
    blocks = floats.reshape(-1, BLOCK_SIZE)
    codes, scales = np.empty(blocks.shape, np.int8), np.empty(len(blocks), np.float32)
    power = noise = 0.0
    for start in range(0, len(blocks), _BLOCKS_IN_CACHE):
        part = slice(start, start + _BLOCKS_IN_CACHE)
        columns = np.ascontiguousarray(blocks[part].T)  # numpy is slow along short axes.
        scales[part] = _best_scales(columns, bits)
        steps = _steps(columns, scales[part], bits)
        codes[part] = steps.T
        power += float(np.square(columns, dtype=np.float64).sum())
        noise += float(np.square(steps * scales[part] - columns, dtype=np.float64).sum())
    return RoundedBlocks(codes.reshape(rows, -1, BLOCK_SIZE), scales.reshape(rows, -1, 1), power, noise)


def _steps(columns: NDArray[np.float32], scales: NDArray[np.float32], bits: int) -> NDArray[np.float32]:
    middle = 2 ** (bits - 1)
    return np.rint(columns / np.where(scales == 0, 1, scales)).clip(-middle, middle - 1)


def _best_scales(columns: NDArray[np.float32], bits: int) -> NDArray[np.float32]:
    """For each column, the best of a few scales. Their sign puts the extreme on the side that has one more code."""
    low: NDArray[np.float32] = columns.min(0)
    high: NDArray[np.float32] = columns.max(0)
    extremes = np.where(high > -low, high, low)
    exact = np.stack([extremes / np.float32(-(2 ** (bits - 1)) - reach) for reach in _REACHES])
    nearest = (exact.view(np.uint32) + (1 << BFLOAT16_SHIFT - 1)) >> BFLOAT16_SHIFT
    candidates = (nearest << BFLOAT16_SHIFT).view(np.float32)
    with np.errstate(over="ignore"):
        noises = [np.square(_steps(columns, each, bits) * each - columns).sum(0) for each in candidates]
    return np.take_along_axis(candidates, np.argmin(noises, 0)[None], 0)[0]
