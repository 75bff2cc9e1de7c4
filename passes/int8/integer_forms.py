"""Float tensors, described by the integer tensors that they are computed from.

`derive` follows one float op: from the forms of its operands it builds the integer ops that do the op's work, and
gives the form of its result. Constant arithmetic is only noted in the form, so a chain of it costs one multiplier.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.sizes import OpenSize, dims_in
from ...dialects.common.numbers import NumberAttr
from ...dialects.common.tensors import Array, bounds_of, dtype_of, rank_of, room_of, sizes_of
from ...dialects.graph import (
    ConcatOp,
    ConvOp,
    DequantizeOp,
    ElementwiseOp,
    GatherOp,
    GraphBuilder,
    LookupOp,
    MatmulOp,
    PadOp,
    PoolOp,
    Primitive,
    QuantizeOp,
    ReduceOp,
    RequantizeOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
    VectorOp,
    ViewOp,
    constant_value,
    splat_value,
)
from ...dialects.graph.integer import FLOAT32, centered_conv, centered_matmul, is_byte
from .quantize_grid import BYTE_STEPS, HALF_OF_INT32, Grid
from .quantize_plan import picks_elements

MOST_TERMS = 8
"""The most tensors that one requantize adds up. A longer sum of tensors stays in float."""
_SCALE_TOLERANCE = 1e-6
"""The relative difference up to which two scales count as the same."""
_COMMUTATIVE = ("add", "mul", "max", "min", "larger", "smaller")


def compact(array: Array | float) -> Array:
    """The smallest array that broadcasts to the same values."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        whole_axes = (slice(None),) * axis
        first = array[*whole_axes, :1]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    leading = next((axis for axis, size in enumerate(array.shape) if size != 1), array.ndim)
    return array.reshape(array.shape[leading:])


@dataclass(frozen=True)
class Term:
    """(value + bias) * multiplier. The arrays are compact."""

    value: SSAValue
    bias: Array
    multiplier: Array

    @property
    def grid(self) -> Grid | None:
        """What the values stand for, if they are bytes with one scale and zero point."""
        return self.narrow_grid if is_byte(self.value) else None

    @property
    def narrow_grid(self) -> Grid | None:
        """The same, if they are bytes or signed words."""
        dtype = dtype_of(self.value)
        is_per_tensor = self.bias.ndim == 0 and self.multiplier.ndim == 0
        if not (is_byte(self.value) or dtype == np.int16) or not is_per_tensor or not 0 < self.multiplier < np.inf:
            return None
        zero, limits = -int(self.bias), np.iinfo(dtype)
        return Grid(float(self.multiplier), zero, dtype) if limits.min <= zero <= limits.max else None


@dataclass(frozen=True)
class IntegerForm:
    """clamp(sum of terms + offset, low, high). With no terms it is a constant."""

    terms: tuple[Term, ...]
    offset: Array
    low: Array | float = -np.inf
    high: Array | float = np.inf

    @staticmethod
    def of(value: SSAValue, bias: Array, multiplier: Array) -> "IntegerForm":
        """The form (value + bias) * multiplier."""
        term = Term(value, compact(bias).astype(np.int64), compact(multiplier).astype(np.float64))
        return IntegerForm((term,), np.zeros(()))

    @property
    def is_clamped(self) -> bool:
        return bool(np.any(self.low > -np.inf) or np.any(self.high < np.inf))

    @property
    def bounds(self) -> tuple[Array, Array]:
        return np.asarray(self.low), np.asarray(self.high)

    @property
    def term(self) -> Term | None:
        """The one term, if there is nothing else to the form."""
        if len(self.terms) != 1 or self.is_clamped or self.offset.any():
            return None
        return self.terms[0]

    @property
    def constant(self) -> Array | None:
        """The form's value, if all its integers are known."""
        total = self.offset
        for term in self.terms:
            if (steps := constant_value(term.value)) is None:
                return None
            total = total + (steps + term.bias) * term.multiplier
        return compact(np.clip(total, self.low, self.high))

    def times(self, factor: Array) -> "IntegerForm | None":
        """The form of the product with a constant, if there is one."""
        if not np.isfinite(factor).all():
            return None
        terms = tuple(replace(term, multiplier=compact(term.multiplier * factor)) for term in self.terms)
        offset = compact(self.offset * factor)
        if not self.is_clamped:
            return IntegerForm(terms, offset)
        if not factor.all():  # The bounds may be infinite.
            return None
        ends = self.low * factor.astype(np.float64), self.high * factor.astype(np.float64)
        return IntegerForm(terms, offset, compact(np.minimum(*ends)), compact(np.maximum(*ends)))

    def plus(self, other: "IntegerForm") -> "IntegerForm | None":
        """The form of the sum, if there is one."""
        if (addend := other.constant) is not None:
            return self._with_bias(other) or self._shifted(addend)
        if self.constant is not None:
            return other.plus(self)
        if self.is_clamped or other.is_clamped or len(self.terms + other.terms) > MOST_TERMS:
            return None
        return IntegerForm(self.terms + other.terms, compact(self.offset + other.offset))

    def _with_bias(self, other: "IntegerForm") -> "IntegerForm | None":
        """The sum with a dequantized constant of this form's own scale, which is added exactly, in integers."""
        mine, theirs = self.term, other.term
        if mine is None or theirs is None:
            return None
        if not np.allclose(mine.multiplier, theirs.multiplier, rtol=_SCALE_TOLERANCE, atol=0):
            return None
        bias = mine.bias + theirs.bias + np.asarray(constant_value(theirs.value))
        # A dead channel's bias can fill int32, which would leave the sums no room.
        excess = np.where(np.abs(bias) > HALF_OF_INT32, bias, 0)
        return replace(
            IntegerForm.of(mine.value, bias - excess, mine.multiplier), offset=compact(excess * mine.multiplier)
        )

    def _shifted(self, addend: Array) -> "IntegerForm | None":
        """The sum with any constant, which is added in float."""
        if not np.isfinite(addend).all():
            return None
        offset = compact(self.offset + addend)
        if not self.is_clamped:
            return IntegerForm(self.terms, offset)
        if addend.ndim > 0:
            return None
        return IntegerForm(self.terms, offset, self.low + float(addend), self.high + float(addend))

    def clamped(self, low: float, high: float) -> "IntegerForm":
        return replace(self, low=compact(np.clip(self.low, low, high)), high=compact(np.clip(self.high, low, high)))


FormOf = Callable[[SSAValue], IntegerForm | None]


def derive(build: GraphBuilder, op: Primitive, form_of: FormOf, for_mla: bool = False) -> IntegerForm | None:
    """The form of a float op's result, if its operands' forms lead to one. Builds the integer ops that it needs."""
    if isinstance(op, DequantizeOp):
        return _dequantized(op)
    if isinstance(op, ConvOp | MatmulOp):
        factors = _byte_factors(op, form_of)
        if factors is None:
            return _contraction_of_words(build, op, form_of)
        if not _sums_fit(op, weights=factors[1]):
            return None
        if for_mla and isinstance(op, MatmulOp) and op.is_fixed and constant_value(factors[1].value) is None:
            return _product_of_tensors(build, *factors)
        return _contraction(build, op, *factors)
    operands = [form_of(value) for value in op.inputs if dtype_of(value) == FLOAT32]
    forms = [form for form in operands if form is not None]
    if len(forms) < len(operands) or not any(form.terms for form in forms):
        return None
    if isinstance(op, ElementwiseOp):
        return _arithmetic(build, op.FUNCTION, forms)
    # The rest move elements between places, so the integers must have the shape that the floats have.
    if isinstance(op, ConcatOp) or any(sizes_of(term.value) != sizes_of(op.inputs[0]) for term in forms[0].terms):
        return None
    term = forms[0].term
    if isinstance(op, PoolOp | ReduceOp) and op.by.data == "add":
        return None if term is None else _sum(build, op, term)
    if isinstance(op, PadOp):
        return None if term is None else _padded(build, op, term)
    return _moved(build, op, forms[0]) if picks_elements(op) else None


def wide_contraction(build: GraphBuilder, op: ConvOp | MatmulOp, form_of: FormOf) -> SSAValue | None:
    """A product of bytes as floats, from sums in 64 bits. It is slow, and only for sums that int32 might not hold."""
    if (factors := _byte_factors(op, form_of)) is None:
        return None
    steps = [build.apply("add", build.cast(factor.value, np.int64), factor.bias) for factor in factors]
    settings = {"fill": NumberAttr.of(0, np.dtype(np.int64))} if isinstance(op, ConvOp) else {}
    sums = build.add(op.rebuilt(steps, **settings))
    return build.apply("mul", build.cast(sums, FLOAT32), _product_scale(*factors))


def _dequantized(op: DequantizeOp) -> IntegerForm | None:
    """The form (x - zero) * scale, from which all other forms are derived."""
    x, scale, zero = op.input, constant_value(op.scale), constant_value(op.zero)
    if scale is None or zero is None or not np.isfinite(scale).all():
        return None
    # An int32 that is not known may leave no room for a bias.
    is_known_int32 = dtype_of(x) == np.int32 and constant_value(x) is not None
    if dtype_of(x).itemsize > 2 and not is_known_int32:
        return None
    return IntegerForm.of(x, -zero.astype(np.int64), scale)


def _arithmetic(build: GraphBuilder, function: str, forms: Sequence[IntegerForm]) -> IntegerForm | None:
    """The form of an elementwise function of one or two forms."""
    if function in _COMMUTATIVE and forms[0].constant is not None:
        forms = forms[::-1]
    first, last = forms[0], forms[-1]
    constant = last.constant
    is_one_number = constant is not None and constant.ndim == 0 and not np.isnan(constant)
    match function:
        case "add":
            return first.plus(last)
        case "neg":
            return last.times(np.array(-1.0))
        case "sub":
            negated = last.times(np.array(-1.0))
            return None if negated is None else first.plus(negated)
        case "mul" if constant is not None:
            return first.times(constant)
        case "div" if constant is not None:
            return first.times(1 / constant)
        case "mul":
            return _product_of_bytes(build, first.term, last.term)
        case "max" | "larger" if constant is not None and is_one_number:
            return first.clamped(float(constant), np.inf)
        case "min" | "smaller" if constant is not None and is_one_number:
            return first.clamped(-np.inf, float(constant))
        case _:
            return None


def _product_of_bytes(build: GraphBuilder, left: Term | None, right: Term | None) -> IntegerForm | None:
    """The form of an elementwise product of two quantized tensors, which are multiplied in int32."""
    if left is None or right is None or left.grid is None or right.grid is None:
        return None
    steps = [build.apply("add", build.cast(term.value, np.int32), term.bias) for term in (left, right)]
    return IntegerForm.of(build.apply("mul", *steps), np.zeros(()), left.multiplier * right.multiplier)


def _byte_factors(op: ConvOp | MatmulOp, form_of: FormOf) -> tuple[Term, Term] | None:
    """A product's operands, if both are bytes whose scales and zero points can be taken out of its sums."""
    factors: list[Term] = []
    for value in op.inputs:
        form = form_of(value)
        if form is None or form.term is None:
            return None
        if not is_byte(form.term.value) or sizes_of(form.term.value) != sizes_of(value):
            return None
        factors.append(form.term)
    x, weights = factors
    if isinstance(op, ConvOp):
        varies_only_by_filter = max(weights.bias.ndim, weights.multiplier.ndim) < 2
        is_separable = x.grid is not None and op.fill_value == 0 and varies_only_by_filter
    else:
        # No scale or zero point may vary along the summed axis: the last of x, and the one before it of the weights.
        sizes = [size for array in (x.bias, x.multiplier) for size in array.shape[-1:]]
        sizes += [size for array in (weights.bias, weights.multiplier) for size in array.shape[-2:-1]]
        is_separable = all(size == 1 for size in sizes)
    return (x, weights) if is_separable else None


def _sums_fit(op: ConvOp | MatmulOp, weights: Term) -> bool:
    """Whether the sums, whatever the input, leave room in int32 for a bias."""
    shape = bounds_of(weights.value)
    summed_axes = tuple(range(len(shape) - 1)) if isinstance(op, ConvOp) else (len(shape) - 2,)
    if BYTE_STEPS * BYTE_STEPS * prod(shape[axis] for axis in summed_axes) < HALF_OF_INT32:
        return True
    if (values := constant_value(weights.value)) is None:
        return False
    magnitudes = np.abs(values + weights.bias.astype(np.int16))
    return BYTE_STEPS * int(magnitudes.sum(summed_axes, np.int64).max()) < HALF_OF_INT32


def _product_scale(x: Term, weights: Term) -> Array:
    """The scale of a product's sums, in float32 as ONNX Runtime has it, so that results agree even beside a tie."""
    return np.asarray(x.multiplier * weights.multiplier, FLOAT32)


def _contraction(build: GraphBuilder, op: ConvOp | MatmulOp, x: Term, weights: Term) -> IntegerForm:
    """The form of a convolution or matmul of bytes: int32 sums, with the zero points' share as their bias."""
    operands = x.value, build.constant(-x.bias, np.int32), weights.value, build.constant(-weights.bias, np.int32)
    if isinstance(op, ConvOp):
        window_settings = {name: values for name, values in vars(op.window).items() if name != "sizes"}
        sums, bias = centered_conv(build, *operands, **window_settings, groups=op.groups.data)
    else:
        sums, bias = centered_matmul(build, *operands)
    if (known := constant_value(bias)) is None:
        sums, known = build.apply("add", sums, bias), np.zeros(())
    return IntegerForm.of(sums, known, _product_scale(x, weights))


def _product_of_tensors(build: GraphBuilder, left: Term, right: Term) -> IntegerForm:
    """The form of a matmul by a tensor, all in an array's products: the zero points' shares are terms of their own."""
    depth, scale = bounds_of(left.value)[-1], _product_scale(left, right)
    terms = IntegerForm.of(build.matmul(left.value, right.value), depth * left.bias * right.bias, scale).terms
    if right.bias.any():
        rows = build.matmul(left.value, build.constant(np.ones((depth, 1), np.int8)))
        terms += IntegerForm.of(rows, np.zeros(()), right.bias * scale).terms
    if left.bias.any():
        columns = build.matmul(build.constant(np.ones((1, depth), np.int8)), right.value)
        terms += IntegerForm.of(columns, np.zeros(()), left.bias * scale).terms
    return IntegerForm(terms, np.zeros(()))


def _contraction_of_words(build: GraphBuilder, op: ConvOp | MatmulOp, form_of: FormOf) -> IntegerForm | None:
    """The form of a product of int16 by symmetric constant weights, if its sums are proved to fit."""
    x, weights = (form and form.term for form in map(form_of, op.inputs))
    if x is None or weights is None or dtype_of(x.value) != np.int16:
        return None
    if dtype_of(weights.value).name not in ("int8", "int16"):
        return None
    steps = constant_value(weights.value)
    is_whole = [sizes_of(x.value), sizes_of(weights.value)] == [*map(sizes_of, op.inputs)]
    is_separable = not (x.bias.ndim or x.multiplier.ndim or weights.bias.any()) and weights.multiplier.ndim < 2
    if steps is None or not is_whole or not is_separable or (isinstance(op, ConvOp) and op.fill_value != 0):
        return None
    zero, summed_axes = -int(x.bias), tuple(range(steps.ndim - 1)) if isinstance(op, ConvOp) else (-2,)
    greatest_total = int(np.abs(steps.astype(np.int32)).sum(summed_axes, np.int64).max())
    if max(_reach(x.value), abs(zero)) * greatest_total >= HALF_OF_INT32:
        return None
    settings = {"fill": NumberAttr.of(zero, np.dtype(np.int16))} if isinstance(op, ConvOp) else {}
    sums = build.add(op.rebuilt([x.value, weights.value], **settings))
    return IntegerForm.of(sums, -zero * steps.sum(summed_axes, np.int64, keepdims=True), _product_scale(x, weights))


def _reach(words: SSAValue) -> int:
    """A bound on the size of some int16, from the clamp that made them."""
    op = words.owner
    if isinstance(op, PadOp):
        return max(_reach(op.input), abs(int(op.fill_value)))
    if isinstance(op, Primitive) and picks_elements(op):
        return max(map(_reach, op.inputs if isinstance(op, ConcatOp) else op.inputs[:1]))
    if isinstance(op, VectorOp):
        return int(np.abs(op.limits).max())
    if (known := constant_value(words)) is not None:
        return int(np.abs(known.astype(np.int32)).max())
    if isinstance(op, RequantizeOp):
        return max(-op.low.data, op.high.data)
    if isinstance(op, LookupOp) and (table := constant_value(op.table)) is not None:
        return int(np.abs(table.astype(np.int32)).max())
    if isinstance(op, QuantizeOp):
        scale, zero = splat_value(op.scale), splat_value(op.zero)
        clamp = clamp_of(op.input, "smaller", "larger")  # which is not NaN, even if its operand is
        if scale is not None and zero is not None and clamp is not None:
            ends = Grid(float(scale), int(zero), dtype_of(words)).quantize(clamp[1])
            return int(np.abs(ends.astype(np.int32)).max())
    return -np.iinfo(np.int16).min


def clamp_of(value: SSAValue, upper: str, lower: str) -> tuple[SSAValue, Array] | None:
    """The x and the limits of upper(lower(x, low), high)."""
    ends: list[float] = []
    for function in (upper, lower):
        op = value.owner
        if not isinstance(op, ElementwiseOp) or function != op.FUNCTION or (end := splat_value(op.inputs[1])) is None:
            return None
        value = op.inputs[0]
        ends.append(end)
    return value, np.array(ends[::-1])


def _sum(build: GraphBuilder, op: PoolOp | ReduceOp, x: Term) -> IntegerForm | None:
    """The form of a sum of bytes or words over a window or some axes."""
    if x.narrow_grid is None:
        return None
    greatest = BYTE_STEPS if is_byte(x.value) else max(_reach(x.value), abs(int(x.bias)))
    terms = prod(op.window.sizes) if isinstance(op, PoolOp) else room_of(op.input) // room_of(op.result)
    if greatest * terms >= HALF_OF_INT32:
        return None
    if not op.is_fixed:  # The number of zero points in a sum varies, so they are taken out first.
        steps = build.apply("add", build.cast(x.value, np.int32), x.bias)
        return IntegerForm.of(build.add(op.rebuilt([steps])), np.zeros(()), x.multiplier)
    # Near the border a window holds fewer zero points.
    bias = op.evaluate(np.broadcast_to(x.bias, bounds_of(op.input)))
    return IntegerForm.of(build.add(op.rebuilt([build.cast(x.value, np.int32)])), bias, x.multiplier)


def _padded(build: GraphBuilder, op: PadOp, x: Term) -> IntegerForm | None:
    """The form of bytes or words padded with a real 0, which is their zero point."""
    grid = replace(x, multiplier=np.ones(())).narrow_grid  # The scale may vary: only the zero point must be one number.
    if op.fill_value != 0 or grid is None:
        return None
    multiplier, sides = x.multiplier, list(zip(op.before.data, op.after.data, strict=True))
    if multiplier.ndim:
        multiplier = multiplier.reshape((1,) * (rank_of(op.input) - multiplier.ndim) + multiplier.shape)
        sides = [side if size > 1 else (0, 0) for side, size in zip(sides, multiplier.shape, strict=True)]
        multiplier = np.pad(multiplier, sides, "edge")
    return IntegerForm.of(build.pad(x.value, op.before.data, op.after.data, grid.zero), x.bias, multiplier)


def _moved(build: GraphBuilder, op: Primitive, form: IntegerForm) -> IntegerForm | None:
    """The form after an op that picks elements: the op picks from the integers, and from the constants that vary."""
    constants = [form.offset, *form.bounds, *(array for term in form.terms for array in (term.bias, term.multiplier))]
    indices = op.inputs[1:]
    known_indices = [array for value in indices if (array := constant_value(value)) is not None]
    if isinstance(op, ViewOp | GatherOp):
        if len(known_indices) < len(indices) and any(array.ndim for array in constants):
            return None
    else:  # The greatest byte gives the greatest value only if all have one scale.
        is_uniform = (
            len(form.terms) == 1 and form.terms[0].narrow_grid is not None and not any(x.ndim for x in constants)
        )
        if not is_uniform:
            return None
    varying_rank = max(array.ndim for array in constants)
    if varying_rank and not _moves_alike_at_all_sizes(op, varying_rank):
        return None
    dims = dims_in([*sizes_of(op.inputs[0]), *op.result_sizes, *op.size_settings])

    def move(array: Array) -> Array:
        if array.ndim == 0:
            return array
        if isinstance(op, ReshapeOp) and not op.is_fixed:
            return array
        greatest = op.fixed_at({dim.name: dim.high for dim in dims})
        whole = np.broadcast_to(array, bounds_of(greatest.inputs[0]))
        return compact(greatest.evaluate(whole, *known_indices))

    terms: list[Term] = []
    for term in form.terms:
        integers = build.add(op.rebuilt([term.value, *indices]))
        terms.append(Term(integers, move(term.bias), move(term.multiplier)))
    return IntegerForm(tuple(terms), move(form.offset), *map(move, form.bounds))


def _moves_alike_at_all_sizes(op: Primitive, rank: int) -> bool:
    """Whether a constant that varies along the last `rank` axes is moved to the same one at any run-time size."""
    if op.is_fixed or isinstance(op, TransposeOp):
        return True
    before = sizes_of(op.inputs[0])
    if isinstance(op, SliceOp):
        axes = zip(before[-rank:], op.picks[-rank:], strict=True)
        return all(isinstance(size, OpenSize) or not dims_in(pick) for size, pick in axes)
    return isinstance(op, ReshapeOp) and before[-rank:] == op.result_sizes[-rank:]
