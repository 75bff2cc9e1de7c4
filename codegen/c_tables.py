"""How C and each instruction set spell the elementwise functions. Bodies call their parameters a, b and c."""

from ..algebra.space import DType
from ..targets.cpu import InstructionSet
from . import c_cortex_m as cortex_m

AVX2_BYTES, AVX512_BYTES = 32, 64
COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "neg": "-", "and": "&", "or": "|", "xor": "^", "not": "~"}


def operator(function: str, dtype: DType) -> str | None:
    """C's operator for a function, if it has one that means the same on scalars and vectors."""
    if function == "div" and dtype.kind == "f":
        return "/"
    return COMPARISONS.get(function) or _OPERATORS.get(function)


_SCALAR = {
    "select": "return a ? b : c;",
    "larger": "return a > b ? a : b;",
    "smaller": "return a < b ? a : b;",
    "round_to_int": "return (int32_t)__builtin_rintf(a);",
    "round_saturating": cortex_m.ROUND_SATURATING,
}
_POWER = "{T} r = 1; for (; b; b >>= 1, a *= a) if (b & 1) r *= a; return r;"
_SHIFT_LEFT = "return (uint64_t)b < 8 * sizeof a ? ({T})((uint64_t)a << b) : 0;"
_INTEGER = {
    # What C leaves undefined, and x86 traps on, gets numpy's answer.
    "i": {
        "div": "return b == 0 ? 0 : b == -1 ? -a : a / b;",
        "rem": "return b == 0 || b == -1 ? 0 : a % b;",
        "pow": "if (b < 0) return a == 1 || a == -1 ? (b & 1 ? a : 1) : 0; " + _POWER,
        "shift_left": _SHIFT_LEFT,
        "shift_right": "return (uint64_t)b < 8 * sizeof a ? a >> b : -(a < 0);",
    },
    "u": {
        "div": "return b ? a / b : 0;",
        "rem": "return b ? a % b : 0;",
        "pow": _POWER,
        "shift_left": _SHIFT_LEFT,
        "shift_right": "return b < 8 * sizeof a ? a >> b : 0;",
    },
}
_LIBM = {"rem": ("fmod", "a, b"), "pow": ("pow", "a, b"), "fma": ("fma", "a, b, c"), "round": ("rint", "a")}


def vector_shift(function: str, dtype: DType, type: str, unsigned: str) -> str:
    """Statements that return a shifted vector. For a constant count, the C compiler leaves only the shift."""
    last = 8 * dtype.itemsize - 1
    start = f"{type} fits = ({type})(({unsigned})b <= {last}), n = b & {last};"
    if function == "shift_left":
        return f"{start} return ({type})(({unsigned})a << ({unsigned})n) & fits;"
    if dtype.kind == "u":
        return f"{start} return a >> n & fits;"
    return f"{start} return a >> (n | (~fits & {last}));"


def scalar_body(function: str, dtype: DType, type: str) -> str:
    """Statements that return a function of scalars. `type` is the result's name in C."""
    if function in _SCALAR:
        return _SCALAR[function]
    if dtype.kind != "f":
        return _INTEGER[dtype.kind][function].replace("{T}", type)
    name, arguments = _LIBM.get(function, (function, "a"))
    suffix = "f" if dtype.name == "float32" else ""
    return f"return __builtin_{name}{suffix}({arguments});"


FROM_HALF = """
  uint32_t bits = (uint32_t)(a & 0x7fff) << 13; float r;
  __builtin_memcpy(&r, &bits, 4);
  r *= 0x1p112f; /* rebiases normal and subnormal numbers alike */
  __builtin_memcpy(&bits, &r, 4);
  bits |= ((a & 0x7c00) == 0x7c00 ? 0x7f800000u : 0) | (uint32_t)(a & 0x8000) << 16;
  __builtin_memcpy(&r, &bits, 4);
  return r;
"""
TO_HALF = """
  uint32_t sign = __builtin_signbit(a) ? 0x8000 : 0, bits; float size = __builtin_fabsf(a);
  if (!(size < 65520.0f)) return sign | (size == size ? 0x7c00 : 0x7e00);
  if (size < 0x1p-14f) return sign | (uint32_t)__builtin_rintf(size * 0x1p24f);
  __builtin_memcpy(&bits, &size, 4);
  return sign | (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13; /* rounds half to even */
"""

_X86_ROUNDING_MODES = {"round": 8, "floor": 9, "ceil": 10, "trunc": 11}
_X86_EXTREMES = {"larger": "max", "smaller": "min"}
_ARM_UNARY = {
    "round": "frintn",
    "floor": "frintm",
    "ceil": "frintp",
    "trunc": "frintz",
    "sqrt": "fsqrt",
    "round_to_int": "fcvtns",
}
_WASM_FLOAT = {
    "round": "r = __builtin_wasm_nearest_f32x4(a); return r;",
    **{name: f"r = __builtin_wasm_{name}_f32x4(a); return r;" for name in ("floor", "ceil", "trunc", "sqrt")},
    "larger": "r = __builtin_wasm_pmax_f32x4(b, a); return r;",
    "smaller": "r = __builtin_wasm_pmin_f32x4(b, a); return r;",
    "round_to_int": "r = __builtin_wasm_trunc_saturate_s_i32x4_f32x4(__builtin_wasm_nearest_f32x4(a)); return r;",
}


def instruction(isa: InstructionSet, function: str, dtype: DType, width: int) -> str | None:
    """Statements that return a function of whole registers, if there are any. All but fma's may use a variable r."""
    if isa.architecture == "x86_64":
        if dtype.kind == "f":
            return _x86_float(isa, function, dtype, width)
        return _x86_integer(function, dtype)
    if isa.architecture == "aarch64" and dtype.kind == "f":
        return _arm_float(function, dtype, width)
    if isa.architecture == "arm":
        return cortex_m.helium_instruction(function, dtype)
    if isa.architecture == "wasm32" and dtype.name == "float32":
        return _WASM_FLOAT.get(function)
    return None


def _arm_float(function: str, dtype: DType, width: int) -> str | None:
    lanes = f"{width}s" if dtype.name == "float32" else f"{width}d"
    if function == "fma":
        return f'__asm__("fmla %0.{lanes}, %1.{lanes}, %2.{lanes}" : "+w"(c) : "w"(a), "w"(b)); return c;'
    if function in _ARM_UNARY:
        return f'__asm__("{_ARM_UNARY[function]} %0.{lanes}, %1.{lanes}" : "=w"(r) : "w"(a)); return r;'
    return None


# Through its builtin, gcc folds a broadcast into the instruction. clang's builtins change between versions.
_GCC_FMA = """
#ifdef __clang__
  {}
#else
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#endif
"""


def accumulation(isa: InstructionSet, dtype: DType) -> str | None:
    """Statements that return c + a * b, for a register tile, if its plain multiply-add would not do.

    Left to order these and to pick their forms, gcc moves sums between registers, spills some, and repeats loads.
    """
    if isa.architecture != "x86_64" or dtype.name != "float32":
        return None
    return '__asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c;'


def _x86_integer(function: str, dtype: DType) -> str | None:
    size = {1: "b", 2: "w", 4: "d"}.get(dtype.itemsize)
    if function in _X86_EXTREMES and size is not None:
        sign = "s" if dtype.kind == "i" else "u"
        return _binary(f"vp{_X86_EXTREMES[function]}{sign}{size}")
    return None


def _x86_float(isa: InstructionSet, function: str, dtype: DType, width: int) -> str | None:
    packed = "ps" if dtype.name == "float32" else "pd"
    if function == "fma":
        assembly = f'__asm__("vfmadd231{packed} %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c;'
        is_avx512_float32 = packed == "ps" and width * dtype.itemsize == AVX512_BYTES
        return _GCC_FMA.format(assembly) if is_avx512_float32 else assembly
    if function == "round_to_int":
        return _unary("vcvtps2dq")
    if function == "sqrt":
        return _unary(f"vsqrt{packed}")
    if function in _X86_ROUNDING_MODES:
        name = "vrndscale" if isa.vector_bytes == AVX512_BYTES else "vround"
        return _unary(f"{name}{packed} ${_X86_ROUNDING_MODES[function]},")
    if function in _X86_EXTREMES:
        return _binary(f"v{_X86_EXTREMES[function]}{packed}")
    return None


def _unary(name: str) -> str:
    return f'__asm__("{name} %1, %0" : "=v"(r) : "v"(a)); return r;'


def _binary(name: str) -> str:
    return f'__asm__("{name} %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r;'


_CONVERSIONS = {
    ("float16", "float32"): "vcvtph2ps",
    ("float32", "float16"): "vcvtps2ph $0,",
    ("int8", "int32"): "vpmovsxbd",
    ("uint8", "int32"): "vpmovzxbd",
    ("int16", "int32"): "vpmovsxwd",
    ("uint16", "int32"): "vpmovzxwd",
    ("int8", "int16"): "vpmovsxbw",
    ("uint8", "int16"): "vpmovzxbw",
}
_WIDEN_EIGHT = """typedef int64_t pair __attribute__((vector_size(16))); pair bytes = {{(int64_t)a, 0}};
  __asm__("{} %1, %0" : "=v"(r) : "v"(bytes)); return r;"""
_NARROW_EIGHT = """typedef int64_t pair __attribute__((vector_size(16))); pair low, high;
  static const int64_t picks[4] __attribute__((aligned(32))) = {{{0}, 0, {0}, 0}};
  __asm__("vpshufb %3, %2, %t0\\n\\tvextracti128 $1, %t0, %1\\n\\tvpunpckl{1} %1, %0, %0"
          : "=x"(low), "=x"(high) : "x"(a), "m"(picks));
  __builtin_memcpy(&r, &low, sizeof r); return r;"""
_NARROWINGS = {1: ("vpmovdb", "0x0c080400", "dq"), 2: ("vpmovdw", "0x0d0c090805040100", "qdq")}
"""How int32 lanes are narrowed, by the bytes of a resulting lane.

Each has AVX-512's instruction, and for AVX2 the bytes to pick from each half and how to join them.
"""


def conversion(isa: InstructionSet, source: DType, target: DType, width: int) -> str | None:
    """Statements that return a converted vector in the variable r, if the compiler's own would be slow."""
    size = width * max(source.itemsize, target.itemsize)
    if isa.architecture == "arm" and size == isa.vector_bytes and width > 1:
        return cortex_m.helium_conversion(source, target)
    if (
        isa.architecture == "aarch64"
        and size == isa.vector_bytes
        and (source.name, target.name) == ("float16", "float32")
    ):
        return '__asm__("fcvtl %0.4s, %1.4h" : "=w"(r) : "w"(a)); return r;'
    if isa.architecture != "x86_64" or not AVX2_BYTES <= size <= isa.vector_bytes:
        return None
    if source.name == "int32" and target.kind in "iu" and target.itemsize < 4:
        name, *picks = _NARROWINGS[target.itemsize]
        return _unary(name) if size == AVX512_BYTES else _NARROW_EIGHT.format(*picks)
    name = _CONVERSIONS.get((source.name, target.name))
    if name is None:
        return None
    return _WIDEN_EIGHT.format(name) if source.itemsize * width == 8 else _unary(name)


MASKED_BY_BYTE = {
    "load": '__asm__("vmovdqu8 %1, %0%{{%2%}}%{{z%}}" : "=v"(r) : "m"({memory}), "Yk"({mask}));',
    "store": '__asm__("vmovdqu8 %1, %0%{{%2%}}" : "=m"({memory}) : "v"(b), "Yk"({mask}));',
}
MASKED_STORE_OF_SOME = MASKED_BY_BYTE["store"].replace('"=m"', '"+m"')
"""The store for a mask that varies. Its operand is a whole vector's memory, of which some keeps its value."""
MASKED_LOAD = '__asm__("vmaskmovps %1, %2, %0" : "=x"(r) : "m"({memory}), "x"({mask}));'
"""AVX2's masked load. Its masked store is not used: on AMD's cores it costs as much as twenty plain ones."""

LESSER_SIZE = "static inline int64_t lesser_size(int64_t a, int64_t b) { return a < b ? a : b; }"

DOT = {
    "vpdpbusd": '__asm__("vpdpbusd %2, %1, %0" : "+v"(a) : "v"(b), "v"(c)); return a;',
    "vpdpwssd": '__asm__("vpdpwssd %2, %1, %0" : "+v"(a) : "v"(b), "v"(c)); return a;',
    "vpdpbusd_vex": '__asm__("%{{vex%}} vpdpbusd %2, %1, %0" : "+x"(a) : "x"(b), "x"(c)); return a;',
    "vpdpwssd_vex": '__asm__("%{{vex%}} vpdpwssd %2, %1, %0" : "+x"(a) : "x"(b), "x"(c)); return a;',
    "sdot": '__asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(a) : "w"(b), "w"(c)); return a;',
    "wasm_words": "return a + __builtin_wasm_dot_s_i32x4_i16x8(({2})b, ({2})c);",
    "wasm_bytes": """a += __builtin_wasm_dot_s_i32x4_i16x8(({2})(({1})b >> 8), ({2})c >> 8);
  return a + __builtin_wasm_dot_s_i32x4_i16x8(({2})b & 255, ({2})(({1})c << 8) >> 8);""",
    "vpmaddubsw": """{0} t;
  __asm__("vpmaddubsw %3, %2, %1\\n\\tvpmaddwd %4, %1, %1\\n\\tvpaddd %1, %0, %0"
          : "+v"(a), "=&v"(t) : "v"(b), "v"(c), "v"({one}));
  return a;""",
    # The addition is C's, so that it vanishes where the sum starts at zero. The empty statement keeps it in its place.
    "vpmaddubsw_halves": """{1} t;
  __asm__("vpmaddubsw %2, %1, %0" : "=v"(t) : "v"(b), "v"(c));
  t += ({1})a;
  __asm__ volatile("" : "+v"(t));
  return ({0})t;""",
    "vpmaddwd": """{0} t;
  __asm__("vpmaddwd %3, %2, %1\\n\\tvpaddd %1, %0, %0" : "+v"(a), "=&v"(t) : "v"(b), "v"(c));
  return a;""",
    "vpmaddwd_bytes": """{0} t;
  __asm__("vpmaddwd %3, %2, %1\\n\\tvpaddd %1, %0, %0" : "+v"(a), "=&v"(t) : "v"(({1})b >> 8), "v"(({2})c >> 8));
  __asm__("vpmaddwd %3, %2, %1\\n\\tvpaddd %1, %0, %0"
          : "+v"(a), "=&v"(t) : "v"(({1})b & 255), "v"(({2})(({1})c << 8) >> 8));
  return a;""",
}
"""Each dot product's statements. They are formatted with the vector's type, then the unsigned and the signed
types of twice as many 16-bit lanes."""

FLUSH_DENORMALS = """\
static inline void set_modes(uint32_t *a) { __asm__ volatile("ldmxcsr %0" : : "m"(*a) : "memory"); }
static inline uint32_t flush_denormals(void) {
  uint32_t old, flushing;
  __asm__ volatile("stmxcsr %0" : "=m"(old));
  flushing = old | 0x8040; /* flush to zero, and denormals are zero */
  set_modes(&flushing);
  return old;
}"""

PRAGMAS = """\
/* Vectors wider than a register only pass between static functions, so their calling convention does not matter. */
#pragma GCC diagnostic ignored "-Wpsabi"
#if __GNUC__ >= 12 && !defined(__clang__)
/* Carrying a window's loads from one iteration to the next would take the registers of the sums. */
#pragma GCC optimize("no-predictive-commoning", "no-tree-loop-distribute-patterns")
#if __ARM_ARCH_PROFILE == 'M'
/* With so few registers, reordering a register tile spills it. */
#pragma GCC optimize("no-schedule-insns", "no-tree-reassoc", "no-tree-ter")
#endif
#endif"""
