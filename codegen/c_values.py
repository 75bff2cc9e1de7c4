"""C for scalars and vectors: types, literals, functions and memory accesses.

Vectors are the GNU extension that gcc and clang share. The few operations that it cannot say, or that compile badly,
are single instructions of inline assembly; `immintrin.h` would cost more time than a whole kernel takes to compile.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from xdsl.ir import Attribute, SSAValue

from ..algebra.space import DType
from ..dialects.common.numbers import format_number
from ..dialects.common.tensors import dtype_of, size_of
from ..targets.cpu import DOT_PRODUCTS, InstructionSet
from . import c_cortex_m as cortex_m
from . import c_tables as tables

INT32, BYTE, HALF = np.dtype(np.int32), np.dtype(np.uint8), np.dtype(np.float16)
_SMALLEST_REGISTER = 16
_PAIR_OF_ONES = np.int32(0x0001_0001)
"""A 32-bit lane whose 16-bit halves are both 1."""


@dataclass(frozen=True)
class CType:
    """A scalar or a vector, as C holds it.

    Halves are held as their bits. Truth values are bytes of 0 or 1, but in a vector, 32-bit lanes of 0 or -1.
    """

    dtype: DType
    width: int = 1

    @staticmethod
    def of(value: SSAValue) -> "CType":
        return _c_type(value.type)

    @cached_property
    def held_as(self) -> DType:
        if self.dtype.kind == "b":
            return BYTE if self.width == 1 else INT32
        return np.dtype(np.uint16) if self.dtype == HALF else self.dtype

    @cached_property
    def tag(self) -> str:
        """A short name, such as f32 or f32x8."""
        lane = f"{self.dtype.kind}{8 * self.dtype.itemsize}"
        return lane if self.width == 1 else f"{lane}x{self.width}"

    @cached_property
    def bytes(self) -> int:
        return self.held_as.itemsize * self.width

    @cached_property
    def lane(self) -> "CType":
        return CType(self.dtype)

    @cached_property
    def bits(self) -> "CType":
        """The signed integers of the same size."""
        return CType(np.dtype(f"i{self.held_as.itemsize}"), self.width)


@cache
def _c_type(type: Attribute) -> CType:
    return CType(dtype_of(type), size_of(type))


@cache
def scalar_name(dtype: DType) -> str:
    held = CType(dtype).held_as
    return {"float32": "float", "float64": "double"}.get(held.name, f"{held.name}_t")


def _scalar_literal(number: Any, dtype: DType) -> str:
    if dtype == HALF:
        return hex(number.view(np.uint16))
    if dtype.kind == "f":
        return _float_literal(number, "f" if dtype == np.float32 else "")
    if dtype.itemsize < INT32.itemsize:
        return str(int(number))
    if dtype.kind == "i" and number == np.iinfo(dtype).min:
        return f"{dtype.name.upper()}_MIN"  # C has no negative literals, and this one's negation does not fit.
    return str(int(number)) + {"int32": "", "uint32": "u", "int64": "ll", "uint64": "ull"}[dtype.name]


def _float_literal(number: Any, suffix: str) -> str:
    if np.isfinite(number):
        return format_number(number) + suffix
    magnitude = f'__builtin_nan{suffix}("")' if np.isnan(number) else f"__builtin_inf{suffix}()"
    return f"-{magnitude}" if np.signbit(number) else magnitude


class Values:
    """Writes expressions, and collects the types and helper functions that they need."""

    def __init__(self, isa: InstructionSet):
        self.isa = isa
        self.definitions: dict[str, str] = {}

    def name(self, type: CType) -> str:
        """The type's name in C, which is then defined."""
        if type.width == 1:
            return scalar_name(type.dtype)
        typedef = f"typedef {scalar_name(type.held_as)} {type.tag} __attribute__((vector_size({type.bytes})));"
        self.definitions.setdefault(type.tag, typedef)
        return type.tag

    def helper(self, name: str, result: CType | None, parameters: Sequence[CType | str], body: str) -> str:
        """Define an inline function, and return its name. Its parameters are called a, b and c."""
        if name not in self.definitions:
            types = [f"{self.name(type)} " if isinstance(type, CType) else type for type in parameters]
            declarations = ", ".join(type + letter for type, letter in zip(types, "abc", strict=False))
            returned = "void" if result is None else self.name(result)
            self.definitions[name] = f"static inline {returned} {name}({declarations}) {{ {body} }}"
        return name

    def is_register(self, type: CType) -> bool:
        """Whether a type fills a vector register, so that assembly can take it."""
        return type.width > 1 and _SMALLEST_REGISTER <= type.bytes <= self.isa.vector_bytes

    def literal(self, number: Any, type: CType, first: int | None = None) -> str:
        """A number, or a vector that has it in all lanes or in the `first` few."""
        if type.width == 1:
            return _scalar_literal(number, type.dtype)
        lane = str(-int(number)) if type.dtype.kind == "b" else _scalar_literal(number, type.dtype)
        count = type.width if first is None else first
        return f"({self.name(type)}){{{', '.join([lane] * count)}}}"

    def splat(self, scalar: str, type: CType) -> str:
        """A vector with one value in all lanes."""
        lane = "-a" if type.dtype.kind == "b" else "a"
        body = f"return ({type.tag}){{{', '.join([lane] * type.width)}}};"
        return f"{self.helper(f'splat_{type.tag}', type, [type.lane], body)}({scalar})"

    def half(self, vector: str, part: int, type: CType) -> str:
        """The lower or the upper half of a vector. `type` is the result's."""
        if type.width == 1:
            return f"-{vector}[{part}]" if type.dtype.kind == "b" else f"{vector}[{part}]"
        if type.held_as.itemsize < INT32.itemsize:  # gcc would take so many lanes one by one.
            whole, name = CType(type.dtype, 2 * type.width), self.name(type)
            body = f"{name} r; __builtin_memcpy(&r, (char *)&a + {part * type.bytes}, sizeof r); return r;"
            return f"{self.helper(f'half{part}_{whole.tag}', type, [whole], body)}({vector})"
        lanes = ", ".join(f"{vector}[{part * type.width + lane}]" for lane in range(type.width))
        return f"({self.name(type)}){{{lanes}}}"

    def load_pair(self, element: str, type: CType) -> str:
        """Two neighbouring floats in each two lanes: a broadcast of 64 bits."""
        words = CType(np.dtype(np.uint64), type.width // 2)
        return f"({self.name(type)}){self.splat(self.in_memory(element, words.lane), words)}"

    def add_pairs(self, vector: str, type: CType, result: CType) -> str:
        """The sums of each two neighbouring floats: each 64 bits plus their upper half, and narrowed to the lower."""
        words, narrow = (self.name(CType(np.dtype(kind), result.width)) for kind in (np.uint64, np.uint32))
        sums = f"({words})(a + ({self.name(type)})(({words})a >> 32))"
        body = f"return ({self.name(result)})__builtin_convertvector({sums}, {narrow});"
        return f"{self.helper(f'add_pairs_{type.tag}', result, [type], body)}({vector})"

    def apply(self, function: str, arguments: Sequence[str], types: Sequence[CType], result: CType) -> str:
        """An elementwise function or a conversion: one of C's operators, or a call of a helper."""
        type = types[-1]
        if function == "cast":
            return self._cast(arguments[0], type, result)
        if function == "not" and type == CType(np.dtype(np.bool_)):
            return f"!{arguments[0]}"
        if (operator := tables.operator(function, type.dtype)) is not None:
            text = f" {operator} ".join(arguments) if len(arguments) > 1 else f"{operator}({arguments[0]})"
            is_mask = function in tables.COMPARISONS and type.width > 1
            return f"__builtin_convertvector({text}, {self.name(result)})" if is_mask else text
        name = f"{function}_{type.tag}"
        if function == "bitcast":
            name += f"_to_{result.tag}"
        if name not in self.definitions:
            self.helper(name, result, types, self._body(function, types, result))
        return f"{name}({', '.join(arguments)})"

    def accumulate(self, arguments: Sequence[str], type: CType) -> str:
        """A multiply-add whose factors are in registers, and whose sum is to stay in its own."""
        body = tables.accumulation(self.isa, type.dtype) if self.is_register(type) else None
        if body is None:
            return self.apply("fma", arguments, [type] * len(arguments), type)
        return f"{self.helper(f'accumulate_{type.tag}', type, [type] * len(arguments), body)}({', '.join(arguments)})"

    def _body(self, function: str, types: Sequence[CType], result: CType) -> str:
        """A helper's statements: an instruction if there is one, else a blend, else a loop over the lanes."""
        type, name = types[-1], self.name(result)
        if function == "bitcast":
            return f"{name} r; __builtin_memcpy(&r, &a, sizeof r); return r;"
        if type.width == 1:
            return tables.scalar_body(function, type.dtype, name)
        if self.is_register(type) and (assembly := tables.instruction(self.isa, function, type.dtype, type.width)):
            return assembly if function == "fma" else f"{name} r; {assembly}"
        if function in ("shift_left", "shift_right"):
            unsigned = CType(np.dtype(f"u{type.dtype.itemsize}"), type.width)
            return tables.vector_shift(function, type.dtype, name, self.name(unsigned))
        bits = self.name(type.bits)
        if function in ("select", "larger", "smaller"):
            test = {"select": "a", "larger": "a > b", "smaller": "a < b"}[function]
            then, otherwise = ("b", "c") if function == "select" else ("a", "b")
            blend = f"(m & ({bits}){then}) | (~m & ({bits}){otherwise})"
            return f"{bits} m = __builtin_convertvector({test}, {bits}); return ({name})({blend});"
        lanes = [f"{parameter}[i]" for parameter in "abc"[: len(types)]]
        return self._each_lane(self.apply(function, lanes, [type.lane] * len(types), result.lane), result)

    def _each_lane(self, expression: str, type: CType) -> str:
        """Statements that return a vector whose lane i is the expression."""
        return f"{self.name(type)} r = {{0}}; for (int i = 0; i < {type.width}; i++) r[i] = {expression}; return r;"

    def _cast(self, value: str, source: CType, target: CType) -> str:
        if source == target:
            return value
        name = f"cast_{source.tag}_to_{target.tag}"
        assembly = tables.conversion(self.isa, source.dtype, target.dtype, source.width)
        if assembly is not None:
            body = f"{self.name(target)} r; {assembly}"
        elif HALF in (source.dtype, target.dtype) and source.width > 1:
            body = self._each_lane(self._cast("a[i]", source.lane, target.lane), target)
        elif HALF in (source.dtype, target.dtype):
            body = tables.TO_HALF if target.dtype == HALF else tables.FROM_HALF
        elif source.width == 1:
            return f"({self.name(target)}){value}"
        elif source.dtype.kind == "b":
            return self._cast(f"-{value}", CType(INT32, source.width), target)
        else:
            return self._convert(value, source, target)
        return f"{self.helper(name, target, [source], body)}({value})"

    def _convert(self, value: str, source: CType, target: CType) -> str:
        """C's own conversion of a vector, in steps: gcc falls back to scalars if the size changes over twofold."""
        size, goal = source.dtype.itemsize, target.dtype.itemsize
        if max(size, goal) > 2 * min(size, goal):
            step = size * 2 if goal > size else size // 2
            middle = CType(np.dtype(f"{source.dtype.kind}{step}"), source.width)
            return self._convert(self._convert(value, source, middle), middle, target)
        return f"__builtin_convertvector({value}, {self.name(target)})"

    def dot(self, using: str, arguments: Sequence[str], types: Sequence[CType]) -> str:
        """A dot product: its instruction on whole registers, and plain C on shorter vectors."""
        type = types[0]
        name = self.name(type)
        if type.width == 1:
            body = cortex_m.SCALAR_DOT[using]
        elif self.is_register(type):
            words = (self.name(CType(np.dtype(kind), 2 * type.width)) for kind in (np.uint16, np.int16))
            body = tables.DOT[using].format(name, *words, one=self.literal(_PAIR_OF_ONES, type))
        else:
            left, right = np.dtype(DOT_PRODUCTS[using].activations), np.dtype(DOT_PRODUCTS[using].weights)
            products = " + ".join(
                f"({scalar_name(left)})(b[i] >> {bit}) * ({scalar_name(right)})(c[i] >> {bit})"
                for bit in range(0, 8 * INT32.itemsize, 8 * left.itemsize)
            )
            body = self._each_lane(f"a[i] + {products}", type)
        return f"{self.helper(f'{using}_{type.tag}', type, types, body)}({', '.join(arguments)})"

    def load(self, element: str, type: CType, count: int, stride: int) -> str:
        """An element, or the vector that begins there, which need not be aligned.

        Lanes from `count` on are zero, and their memory is not touched. In memory, any byte but 0 is true.
        """
        if type.width == 1:
            return f"({element} != 0)" if type.dtype.kind == "b" else element
        if type.dtype.kind == "b":
            lanes = CType(BYTE, type.width)
            widened = self._cast(self.load(element, lanes, count, stride), lanes, CType(INT32, type.width))
            return f"({self.name(type)})({widened} != 0)"
        if count == type.width and stride == 1:
            return self.in_memory(element, type)
        name = self.name(type)
        if stride != 1:
            lanes = ", ".join(f"((const {scalar_name(type.dtype)} *)a)[{lane * stride}]" for lane in range(count))
            body = f"return ({name}){{{lanes}}};"
        elif masked := self._masked(type, count, "load"):
            body = f"{name} r; {masked} return r;"
        else:
            body = f"{name} r = {{0}}; __builtin_memcpy(&r, a, {count * type.held_as.itemsize}); return r;"
        return f"{self.helper(_access_name('load', type, count, stride), type, ['const void *'], body)}(&{element})"

    def store(self, element: str, value: str, type: CType, count: int, stride: int) -> str:
        """An expression that writes a scalar, or the first `count` lanes of a vector, from an element on."""
        if type.width == 1:
            return f"{element} = {value}"
        if type.dtype.kind == "b":
            lanes = CType(BYTE, type.width)
            return self.store(element, self._cast(value, type, lanes), lanes, count, stride)
        if count == type.width and stride == 1:
            return f"{self.in_memory(element, type)} = {value}"
        if stride != 1:
            body = " ".join(f"(({scalar_name(type.dtype)} *)a)[{lane * stride}] = b[{lane}];" for lane in range(count))
        else:
            body = self._masked(type, count, "store") or f"__builtin_memcpy(a, &b, {count * type.held_as.itemsize});"
        name = self.helper(_access_name("store", type, count, stride), None, ["void *", type], body)
        return f"{name}(&{element}, {value})"

    def load_widened(self, element: str, narrow: DType, type: CType) -> str:
        """A vector of the narrow integers from an element on."""
        body = cortex_m.widening_load(narrow, scalar_name(narrow), self.name(type))
        return f"{self.helper(f'load_{CType(narrow).tag}_as_{type.tag}', type, ['void *'], body)}(&{element})"

    def store_narrowed(self, element: str, value: str, narrow: DType, type: CType) -> str:
        """An expression that writes the low bits of a vector's lanes, from an element on."""
        body = cortex_m.narrowing_store(narrow, scalar_name(narrow))
        name = self.helper(f"store_{type.tag}_as_{CType(narrow).tag}", None, ["void *", type], body)
        return f"{name}(&{element}, {value})"

    def in_memory(self, element: str, type: CType) -> str:
        """The memory from an element on, as a value of any type and at any alignment."""
        name = f"{type.tag}_u"
        if name not in self.definitions:
            self.definitions[name] = f"typedef {self.name(type)} {name} __attribute__((aligned(1), may_alias));"
        return f"*({name} *)&{element}"

    def _masked(self, type: CType, count: int, direction: str) -> str | None:
        """The instruction that loads or stores a vector's first lanes, if the processor has a quick one."""
        if not self.is_register(type) or self.isa.architecture != "x86_64":
            return None
        size = count * type.held_as.itemsize
        memory = f"*(char (*)[{size}])a"
        if self.isa.vector_bytes == tables.AVX512_BYTES:
            return tables.MASKED_BY_BYTE[direction].format(memory=memory, mask=f"{(1 << size) - 1:#x}ull")
        word = INT32.itemsize
        mask = self.literal(np.int32(-1), CType(INT32, type.bytes // word), size // word)
        if direction == "load" and size % word == 0:
            return tables.MASKED_LOAD.format(memory=memory, mask=mask)
        return None


def _access_name(verb: str, type: CType, count: int, stride: int) -> str:
    """The name of a helper that loads or stores, such as load_f32x8_first3_stride2."""
    name = f"{verb}_{type.tag}"
    if count < type.width:
        name += f"_first{count}"
    if stride < 0:
        name += f"_stride_back{-stride}"
    elif stride != 1:
        name += f"_stride{stride}"
    return name
