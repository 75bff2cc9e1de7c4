"""Dot products of narrow integers: which instruction takes them, and whether constant weights can saturate it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...algebra.space import SIGNED_DOT, UNSIGNED_DOT, Apply, Formula, Literal, PartialSum, Read
from ...targets.cpu import PACKED_TYPES, DotProduct, InstructionSet

MAX_SAFE_PAIR = 128
"""Two int8 weights whose sum is no larger in size cannot leave 16 bits, whichever unsigned bytes they multiply."""


def dot_product_for(activations: Read, weights: Read, isa: InstructionSet) -> DotProduct | None:
    """The instruction that takes factors of these types. The mapper and the lowering both ask here, so they agree."""
    types = (activations.dtype.name, weights.dtype.name)
    return next((dot for dot in isa.dot_products if (dot.activations, dot.weights) == types), None)


def partial_sum_dot(node: PartialSum, isa: InstructionSet) -> DotProduct | None:
    """The quickest instruction that is exact for the terms of a partial sum, if they are dot products of bytes."""
    dot, functions = isa.byte_dot, {term.function if isinstance(term, Apply) else None for term in node.terms}
    if dot is None or dot.scalar_sums:
        return None
    if functions == {SIGNED_DOT}:
        return dot if dot.activations == "int8" else None
    if functions != {UNSIGNED_DOT}:
        return None
    greatest = max(_greatest_byte(term.parts[0]) for term in node.terms)
    greatest_pair, limit = 2 * greatest * -np.iinfo(np.int8).min, np.iinfo(np.int16).max
    if dot.activations == "int8":
        return dot if greatest <= np.iinfo(np.int8).max else None
    if dot.in_halves is not None and greatest_pair * node.size * len(node.terms) <= limit:
        return dot.in_halves
    return dot.without_saturation if dot.saturates_pairs and greatest_pair > limit else dot


def _greatest_byte(word: Formula) -> int:
    """A bound on a word's bytes, read as unsigned."""
    match word:
        case Apply(function="and", arguments=(_, Literal(value=mask))):
            return max(np.int32(mask).tobytes())
        case _:
            return np.iinfo(np.uint8).max


def is_packed(result: Formula, isa: InstructionSet) -> bool:
    """Whether a formula ends by clamping int32 to a narrower type, and the processor has packs for that."""
    match result:
        case Apply(function="cast", arguments=(Apply(function="smaller") as clamped,)):
            return isa.has_packs and clamped.dtype == np.int32 and result.dtype.name in PACKED_TYPES
        case _:
            return False


def is_pair_safe(weights: NDArray[Any]) -> bool:
    """Whether these are int8, and no two neighbours in a column, times any unsigned bytes, can leave 16 bits."""
    if weights.dtype != np.int8 or weights.ndim < 2:
        return False
    if weights.size == 0:
        return True
    columns = weights.shape[-1]
    if weights.size // columns % 2:
        return False
    pair_sums = weights.reshape(-1, 2, columns).sum(1, np.int16)
    return bool(np.abs(pair_sums).max() <= MAX_SAFE_PAIR)


def safe_pairing(weights: NDArray[np.int8], most_idle: int) -> list[int | None] | None:
    """An order of a matrix's rows that makes it pair-safe, or None if none is found.

    Up to `most_idle` rows may be paired with a new row of zeros, which is None in the order. This is a greedy matching:
    the row with the fewest possible partners takes the one of them that has the fewest too.
    """
    can_pair = _possible_partners(weights, most_idle)
    if can_pair is None:
        return None
    choices, is_free = can_pair.sum(1), np.ones(len(weights), bool)

    def take_most_constrained(among: NDArray[np.bool_]) -> int:
        row = int(np.where(among, choices, len(weights)).argmin())
        is_free[row] = False
        np.subtract(choices, can_pair[row], out=choices)
        return row

    order: list[int | None] = []
    while is_free.any():
        first = take_most_constrained(is_free)
        partners = can_pair[first] & is_free
        order += [first, take_most_constrained(partners) if partners.any() else None]
    return order if order.count(None) <= most_idle else None


def _possible_partners(weights: NDArray[np.int8], most_lonely: int) -> NDArray[np.bool_] | None:
    """For each two rows, whether they are a safe pair. None, as soon as too many rows prove to have no partner."""
    rows = weights.astype(np.int16)
    can_pair = np.zeros((len(rows), len(rows)), bool)
    lonely = 0
    for number, row in enumerate(rows):
        can_pair[number] = np.abs(rows + row).max(1) <= MAX_SAFE_PAIR
        can_pair[number, number] = False
        if not can_pair[number].any():
            lonely += 1
        if lonely > most_lonely:
            return None
    return can_pair
