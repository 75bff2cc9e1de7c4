"""Matrix products that read weights of a few bits, packed as `algebra/codes.py` describes.

The depth is cut into blocks, which have a scale and a zero point for each column, and a block into groups.
"""

from abc import ABC
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def

from ...algebra.codes import BYTE_BITS, EACH_BYTE, WORD_BITS, WORD_BYTES, unpack_words
from ...algebra.index import Index
from ...algebra.space import SIGNED_DOT, UNSIGNED_DOT, Apply, Formula, Literal, PartialSum, Reader, Reduce
from ..common.functions import apply
from ..common.numbers import IntAttr, WordAttr
from ..common.tensors import Array, dtype_of, rank_of, require, shape_of, sizes_of, tensor_type
from .reduction import ReducingOp

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)
CODE_BITS = (2, 4, 8)

INT8_ACTIVATIONS = "int8_activations"
"""A unit attribute on dequantized weights, or on their product: the model lets the other factor be rounded to int8."""

_WHOLE_FLOAT = np.float32(2**23)
"""From here on a float32 counts in ones, so a small integer in its low bits is added to it."""


class BlockedOp(ReducingOp, ABC):
    """What the products share: an input [..., m, blocks, groups, _], and words [k, blocks, groups, _] of codes."""

    bits = prop_def(IntAttr)

    @property
    def group_size(self) -> int:
        """How many codes a group has."""
        return shape_of(self.inputs[1])[-1] * WORD_BITS // self.bits.data

    def _checked_result(self, last_size: int, per_block: Sequence[SSAValue]) -> TensorType:
        """The result's type. `last_size` is what the input's last axis must have."""
        input, words = sizes_of(self.inputs[0]), shape_of(self.inputs[1])
        require(len(input) >= 4 and input[-3:] == (*words[1:3], last_size), f"cannot multiply {input} by {words}")
        fits = all(shape_of(value) == words[:2] for value in per_block)
        require(fits, f"the scales and zero points must have the shape {words[:2]}")
        return tensor_type((*input[:-3], words[0]), FLOAT32)

    def _check_words(self) -> None:
        require(self.bits.data in CODE_BITS, f"codes have 2, 4 or 8 bits, not {self.bits.data}")
        words = self.inputs[1]
        require(dtype_of(words) == INT32 and rank_of(words) == 4, "the words must be int32, with four axes")

    def _variables(self) -> tuple[dict[str, int], Index, Index, Index]:
        """The reduced dimensions, and the indices of a block, of a group in it and of a word in that."""
        _, blocks, groups, words = shape_of(self.inputs[1])
        sizes = {"block": blocks, "group": groups}
        return sizes, Index.variable("block", blocks), Index.variable("group", groups), Index.variable("word", words)

    def dimensions(self) -> tuple[str, ...]:
        return (*(f"b{axis}" for axis in range(rank_of(self.result) - 2)), "m", "k")


def _shifted(word: Formula, bits: int) -> Formula:
    return apply("shift_right", word, bits) if bits else word


@irdl_op_definition
class BlockedMatmulOp(BlockedOp):
    """Floats [..., m, blocks, groups, size] times weights (code - zero) * scale, which gives [..., m, k].

    The scales and the zero points are float32 [k, blocks], and the zero points are whole numbers.

    %y = graph.blocked_matmul %x, %words, %scales, %zeros bits 4 : tensor<1x576xf32>
    """

    name = "graph.blocked_matmul"
    input = operand_def(TensorType)
    words = operand_def(TensorType)
    scales = operand_def(TensorType)
    zeros = operand_def(TensorType)

    def __init__(self, input: SSAValue, words: SSAValue, scales: SSAValue, zeros: SSAValue, bits: int):
        super().__init__([input, words, scales, zeros], bits=IntAttr(bits))

    def infer(self) -> TensorType:
        self._check_words()
        are_floats = all(dtype_of(value) == FLOAT32 for value in (self.input, self.scales, self.zeros))
        require(are_floats, "the input, the scales and the zero points must be float32")
        return self._checked_result(self.group_size, [self.scales, self.zeros])

    def evaluate(self, *arrays: Array) -> Array:
        x, words, scales, zeros = arrays
        weights = (unpack_words(words, self.bits.data) - zeros[..., None, None]) * scales[..., None, None]
        return np.tensordot(x, weights, ((-3, -2, -1), (1, 2, 3)))

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        input, words, scales, zeros = operands
        *row, k = at
        sizes, block, group, position = self._variables()
        bits, count = self.bits.data, shape_of(self.words)[-1]
        word, scale = words([k, block, group, position]), scales([k, block])
        offset = apply("add", zeros([k, block]), float(_WHOLE_FLOAT))
        terms: list[Formula] = []
        for field in range(WORD_BITS // bits):
            code = apply("and", _shifted(word, field * bits), 2**bits - 1)
            raised = Apply(FLOAT32, "bitcast", (apply("or", code, int(_WHOLE_FLOAT.view(np.int32))),))
            weight = apply("mul", apply("sub", raised, offset), scale)
            terms.append(apply("mul", input([*row, block, group, position + field * count]), weight))
        total = PartialSum(FLOAT32, "word", count, Literal(FLOAT32, np.float32(0)), tuple(terms))
        return Reduce(FLOAT32, "add", sizes, total)


@irdl_op_definition
class BlockedDotOp(BlockedOp):
    """A blocked product whose input is int8, with a scale for each group, and packed in words as 8-bit codes are.

    Each group gives the exact sum of its codes times its inputs, plus its offset, which is multiplied by the block's
    int32 zero point if there is one. That integer is multiplied by both scales. Codes of 8 bits may be `signed`.

    %y = graph.blocked_dot %x, %words, %scales, %x_scales, %offsets codes unsigned bits 4 : tensor<1x576xf32>
    """

    name = "graph.blocked_dot"
    input = operand_def(TensorType)
    words = operand_def(TensorType)
    scales = operand_def(TensorType)
    input_scales = operand_def(TensorType)
    offsets = operand_def(TensorType)
    zeros = opt_operand_def(TensorType)
    codes = prop_def(WordAttr)

    def __init__(self, inputs: Sequence[SSAValue], bits: int, is_signed: bool = False):
        super().__init__(inputs, bits=IntAttr(bits), codes=WordAttr("signed" if is_signed else "unsigned"))

    @property
    def is_signed(self) -> bool:
        return self.codes.data == "signed"

    def infer(self) -> TensorType:
        self._check_words()
        kinds = ("unsigned", "signed") if self.bits.data == BYTE_BITS else ("unsigned",)
        require(self.codes.data in kinds, f"codes of {self.bits.data} bits cannot be {self.codes.data}")
        zeros = [] if self.zeros is None else [self.zeros]
        require(all(dtype_of(x) == INT32 for x in (self.input, self.offsets, *zeros)), "expected int32 operands")
        require(dtype_of(self.scales) == dtype_of(self.input_scales) == FLOAT32, "the scales must be float32")
        groups = sizes_of(self.input)[:-1]
        require(sizes_of(self.input_scales) == sizes_of(self.offsets) == groups, f"expected operands of {groups}")
        return self._checked_result(self.group_size // WORD_BYTES, [self.scales, *zeros])

    def evaluate(self, *arrays: Array) -> Array:
        packed, words, scales, input_scales, offsets, *zeros = arrays
        x, codes = unpack_words(packed, BYTE_BITS).view(np.int8), unpack_words(words, self.bits.data)
        if self.is_signed:
            codes = codes.view(np.int8)
        total = np.zeros(self.shape, FLOAT32)
        for block, group in np.ndindex(*words.shape[1:3]):  # float32 holds each group's sums exactly.
            sums = x[..., block, group, :].astype(FLOAT32) @ codes[:, block, group].astype(FLOAT32).T
            sums += offsets[..., block, group, None] * (zeros[0][:, block] if zeros else 1)
            total += sums * (input_scales[..., block, group, None] * scales[:, block])
        return total

    def element(self, at: Sequence[Index], *operands: Reader) -> Formula:
        input, words, scales, input_scales, offsets, *zeros = operands
        *row, k = at
        sizes, block, group, position = self._variables()
        bits, count = self.bits.data, shape_of(self.words)[-1]
        start = offsets([*row, block, group])
        if zeros:
            start = apply("mul", start, zeros[0]([k, block]))
        word, function = words([k, block, group, position]), SIGNED_DOT if self.is_signed else UNSIGNED_DOT
        terms: list[Formula] = []
        for plane in range(BYTE_BITS // bits):
            codes = word
            if bits < BYTE_BITS:
                codes = apply("and", _shifted(word, plane * bits), (2**bits - 1) * EACH_BYTE)
            terms.append(Apply(INT32, function, (codes, input([*row, block, group, position + plane * count]))))
        sums = PartialSum(INT32, "word", count, start, tuple(terms))
        scale = apply("mul", input_scales([*row, block, group]), scales([k, block]))
        return Reduce(FLOAT32, "add", sizes, apply("mul", sums.cast(FLOAT32), scale))
