"""C for `apu.pack` on x86. Its pack instructions work within each 16 bytes, so a shuffle then orders the lanes."""

from collections.abc import Sequence

import numpy as np

from .c_values import INT32, CType, Values

_PART_BYTES = 16
_PART_LANES = _PART_BYTES // INT32.itemsize
_ZERO = -1
"""The index with which `vpshufb` clears a byte."""
_TO_BYTES = {"uint8": "vpackuswb", "int8": "vpacksswb"}


def pack(values: Values, vectors: Sequence[str], wide: CType, result: CType, interleaves: bool) -> str:
    """An expression for the vectors' lanes, saturated to the result's type."""

    def instruction(name: str, first: str, second: str) -> str:
        body = f'{values.name(wide)} r; __asm__("{name} %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r;'
        return f"{values.helper(f'{name}_{wide.tag}', wide, [wide, wide], body)}({first}, {second})"

    def table(numbers: Sequence[int]) -> str:
        return f"({values.name(wide)}){{{', '.join(map(str, numbers))}}}"

    count, parts = len(vectors), wide.bytes // _PART_BYTES
    packed = instruction("vpackssdw", vectors[0], vectors[min(1, count - 1)])
    if result.dtype.itemsize == 1:
        upper = instruction("vpackssdw", vectors[2], vectors[-1]) if count > 2 else packed
        packed = instruction(_TO_BYTES[result.dtype.name], packed, upper)

    # Each part now has four lanes of every vector. `order` lists its 32-bit words as the result wants them.
    words = np.arange(wide.width).reshape(parts, -1, result.dtype.itemsize)
    order = words.transpose(1, 0, 2).ravel()
    if interleaves:
        picks = np.full(_PART_BYTES, _ZERO, np.int8)
        picks[: count * _PART_LANES] = np.arange(count * _PART_LANES).reshape(count, -1).T.ravel()
        packed = instruction("vpshufb", packed, table(picks.view("<i4").tolist() * parts))
        order = np.concatenate([words[:, :count].ravel(), words[:, count:].ravel()])
    if parts > 1:
        packed = instruction("vpermd", table(order.tolist()), packed)
    return f"({values.name(result)}){packed}"
