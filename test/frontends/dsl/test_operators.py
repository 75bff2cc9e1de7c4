"""Every operator through its built object, against numpy, on shapes that do not divide a vector."""

import operator
from functools import partial

import numpy as np
import pytest

import afe
from afe import dsl
from support.kernels import assert_same, build, check_cases, placeholders, sample

SHAPE = (3, 37)
FLOATS, INTEGERS = ["float32", "float16"], ["int32", "int8", "uint8"]


def mostly_slow(values, quick=1):
    return [*values[:quick], *(pytest.param(value, marks=pytest.mark.slow) for value in values[quick:])]


def samples(count, dtype, shape=SHAPE):
    return [sample(shape, dtype, seed) for seed in range(count)]


def unary(function, reference):
    return (lambda a, *_: function(a)), (lambda a, *_: reference(a))


def binary(function, reference):
    return (lambda a, b, *_: function(a, b)), (lambda a, b, *_: reference(a, b))


def both(function):
    """Python's operators mean the same on tensors and on arrays."""
    return function, function


ARITHMETIC = {
    "vadd": binary(dsl.vadd, np.add),
    "vsub": binary(dsl.vsub, np.subtract),
    "vmul": binary(dsl.vmul, np.multiply),
    "vmod": binary(dsl.vmod, np.mod),
    "vmax": binary(dsl.vmax, np.maximum),
    "vmin": binary(dsl.vmin, np.minimum),
    "vadds": unary(lambda a: dsl.vadds(a, 3), lambda a: a + 3),
    "vmuls": unary(lambda a: dsl.vmuls(a, 3), lambda a: a * 3),
    "vmaxs": unary(lambda a: dsl.vmaxs(a, 2), lambda a: np.maximum(a, 2)),
    "vmins": unary(lambda a: dsl.vmins(a, 2), lambda a: np.minimum(a, 2)),
    "vabs": unary(dsl.vabs, np.abs),
    "vrelu": unary(dsl.vrelu, lambda a: np.maximum(a, 0)),
    "vlrelu": unary(lambda a: dsl.vlrelu(a, 2), lambda a: np.where(a < 0, a * 2, a)),
    "vaxpy": binary(lambda a, b: dsl.vaxpy(a, b, 3), lambda a, b: 3 * a + b),
    "vmla": (dsl.vmla, lambda a, b, c: a * b + c),
    "vmadd": (dsl.vmadd, lambda a, b, c: a * c + b),
    "vmaddrelu": (dsl.vmaddrelu, lambda a, b, c: np.maximum(a * c + b, 0)),
    "vaddrelu": binary(dsl.vaddrelu, lambda a, b: np.maximum(a + b, 0)),
    "vsubrelu": binary(dsl.vsubrelu, lambda a, b: np.maximum(a - b, 0)),
    "clip": unary(lambda a: dsl.clip(a, 3, 1), lambda a: np.clip(a, 1, 3)),
    "clip to tensors": (dsl.clip, lambda a, b, c: np.minimum(np.maximum(a, c), b)),
    "operators": both(lambda a, b, c: (2 + a) * (3 - b) - 5 * -c + abs(a) % 7 + 9 % b),
    "comparisons": both(lambda a, b, c: ((a < b) & (b >= 2) | (a == c)) ^ ~((b > c) & (a != 1) & (c <= a))),
}


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "int8", "float16", "int32", "uint8"], 2))
def test_arithmetic(tmp_path, dtype):
    check_cases(tmp_path, samples(3, dtype), ARITHMETIC)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_functions(tmp_path, dtype):
    cases = {
        "vdiv": (dsl.vdiv, np.divide),
        "vexp": unary(dsl.vexp, np.exp),
        "vlog": unary(dsl.vlog, np.log),
        "vrec": unary(dsl.vrec, np.reciprocal),
        "vsqrt": unary(partial(dsl.vsqrt, impl_mode="high_precision"), np.sqrt),
        "vrsqrt": unary(dsl.vrsqrt, lambda a: 1 / np.sqrt(a)),
        "division": both(lambda a, b: a / b + 2 / a + b / 3),
        "powers": both(lambda a, b: abs(a) ** 1.5 + 2**b),
        "numpy scalar on the left": both(lambda a, b: np.float16(2) - a),
    }
    check_cases(tmp_path, samples(2, dtype), cases)


@pytest.mark.parametrize("dtype", mostly_slow(["int8", "int32", "uint8"]))
def test_integer_functions(tmp_path, dtype):
    a, b = samples(2, dtype)
    fibonacci = [1, 2]
    while sum(fibonacci[-2:]) <= np.iinfo(dtype).max:
        fibonacci.append(sum(fibonacci[-2:]))
    a[0, :4], b[0, :4] = (fibonacci[-2], 0, 12, 0), (fibonacci[-1], 18, 0, 0)  # Euclid's worst case, and zeros
    cases = {
        "vdiv": (dsl.vdiv, lambda a, b: np.where(b == 0, 0, np.trunc(a / b)).astype(dtype)),
        "vgcd": (dsl.vgcd, np.gcd),
        "vand": (dsl.vand, np.bitwise_and),
        "vor": (dsl.vor, np.bitwise_or),
        "vnot": unary(dsl.vnot, np.invert),
    }
    check_cases(tmp_path, [a, b], cases)


@pytest.mark.parametrize("source", mostly_slow(["float16", "float32", *INTEGERS, "bool"]))
def test_casts(tmp_path, source):
    values = (np.arange(111).reshape(SHAPE) * 0.75).astype(source)
    cases = {
        dtype: (partial(dsl.cast_to, dtype=dtype), partial(np.asarray, dtype=dtype))
        for dtype in [*FLOATS, *INTEGERS, "bool"]
    }
    check_cases(tmp_path, [values], cases)


@pytest.mark.parametrize("dtype", mostly_slow(FLOATS))
def test_rounding(tmp_path, dtype):
    values = sample(SHAPE, dtype)
    values[0, :8] = -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, np.nextafter(values.dtype.type(0.5), 0), 7

    def whole(reference):
        return lambda a: reference(a.astype(float)).astype(np.int32)

    cases = {
        "ceil": (dsl.ceil, whole(np.ceil)),
        "floor": (dsl.floor, whole(np.floor)),
        "trunc": (dsl.trunc, whole(np.trunc)),
        "round": (dsl.round, whole(np.rint)),
        "round_half_up": (dsl.round_half_up, whole(lambda a: np.sign(a) * np.floor(np.abs(a) + 0.5))),
        "decimals": (lambda a: dsl.round(a, "float32", 1), lambda a: np.round(a.astype(np.float32), 1)),
        "tens": (lambda a: dsl.round(a, decimals=-1), whole(partial(np.round, decimals=-1))),
        "cast_to": (lambda a: dsl.cast_to(a, "int8"), lambda a: a.astype(np.int8)),
        "cast_to without the flag": (
            lambda a: dsl.cast_to(dsl.cast_to(a, "float16"), "int8", False),
            lambda a: np.rint(a.astype(np.float16).astype(float) - 0.5).astype(np.int8),
        ),
    }
    check_cases(tmp_path, [values], cases)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float16", "int32", "uint8"]))
@pytest.mark.parametrize("as_bits", [True, False])
def test_compare_and_select(tmp_path, dtype, as_bits):
    a, b, c = samples(3, dtype, (3, 40))
    b[:, ::3] = a[:, ::3]
    cases = {
        "scalar": unary(lambda a: dsl.vcmp(a, 1), lambda a: a < 1),
        "vsel": (lambda a, b, c: dsl.vsel(dsl.vcmp(a, b), b, c), lambda a, b, c: np.where(a < b, b, c)),
        "vsel by bits": (
            lambda a, b, c: dsl.vsel(dsl.vcmp(a, b, "ge", "bit"), 7, c),
            lambda a, b, c: np.where(a >= b, 7, c),
        ),
        "two numbers": binary(lambda a, b: dsl.vsel(a > b, 1, 0.5), lambda a, b: np.where(a > b, 1, np.float16(0.5))),
        "a const": unary(lambda a: dsl.vsel(a > 1, 0, dsl.const(3, "int8")), lambda a: np.where(a > 1, 0, np.int8(3))),
        "vcmpsel(a)": unary(dsl.vcmpsel, lambda a: np.where(a < 2, a, 0)),
        "vcmpsel(a, b)": binary(dsl.vcmpsel, np.minimum),
        "vcmpsel": (lambda a, b, c: dsl.vcmpsel(a, b, "eq", c, 3), lambda a, b, c: np.where(a == b, c, 3)),
        "vcmpsel of numbers": unary(lambda a: dsl.vcmpsel(a, 1, "gt", 5), lambda a: (a > 1).astype(dtype) * 5),
    }
    for name in ("eq", "ne", "lt", "gt", "le", "ge"):
        compare = getattr(operator, name)
        cases[name] = binary(partial(dsl.vcmp, operation=name), compare)
        cases[f"{name} as bits"] = binary(
            partial(dsl.vcmp, operation=name, mode="bit"),
            lambda a, b, compare=compare: np.packbits(compare(a, b), -1, "little"),
        )
    check_cases(tmp_path, [a, b, c], cases, bool_storage_as_1bit=as_bits)


@pytest.mark.parametrize(
    "shape", mostly_slow([(3, 37), (), (1,), (8,), (5, 1), (2, 3, 7), (2, 64), (67, 1031)], 2), ids=str
)
@pytest.mark.parametrize("as_bits", [True, False])
def test_bools_of_every_shape(tmp_path, shape, as_bits):
    cases = {
        "and": binary(dsl.vlogic, np.logical_and),
        "or": binary(partial(dsl.vlogic, operation="logic_or"), np.logical_or),
        "not": unary(partial(dsl.vlogic, operation="logic_not"), np.logical_not),
        "vcmp": (lambda p, q, x: dsl.vcmp(x, 0), lambda p, q, x: x < 0),
        "vsel": (lambda p, q, x: dsl.vsel(p, x, 1), lambda p, q, x: np.where(p, x, 1)),
    }
    check_cases(tmp_path, [*samples(2, "bool", shape), sample(shape)], cases, bool_storage_as_1bit=as_bits)


@pytest.mark.parametrize("as_bits", [True, False])
def test_a_mask_of_bits_as_an_input(tmp_path, as_bits):
    case = dsl.vsel, lambda mask, a, b: np.where(np.unpackbits(mask, -1, bitorder="little"), a, b)
    arrays = [sample((3, 5), "uint8"), *samples(2, "float16", (3, 40))]
    check_cases(tmp_path, arrays, {"vsel": case}, bool_storage_as_1bit=as_bits)


@pytest.mark.parametrize("dtype", mostly_slow([*FLOATS, *INTEGERS]))
@pytest.mark.parametrize(
    ("axis", "keepdims"), [(-1, False), ((0, 2), True), pytest.param(None, False, marks=pytest.mark.slow)]
)
def test_reductions(tmp_path, dtype, axis, keepdims):
    values, is_float = sample((3, 5, 19), dtype), dtype in FLOATS
    factors = 1 + values / 100 if is_float else values | 1
    holes = np.where(np.arange(5)[:, None] % 2, values * (values > 2), 0 * values + (np.arange(5)[:, None] == 2))

    def case(function, reference, which=0, result=dtype):
        return (
            lambda *tensors: function(tensors[which], axis, keepdims),
            lambda *arrays: reference(
                arrays[which].astype(float if is_float else dtype), axis, keepdims=keepdims
            ).astype(result),
        )

    cases = {
        "sum": case(dsl.reduce_sum, np.sum),
        "prod": case(dsl.reduce_prod, np.prod, 1),
        "max": case(dsl.reduce_max, np.max),
        "min": case(dsl.reduce_min, np.min),
        "all": case(dsl.reduce_all, np.all, 2, bool),
        "any": case(dsl.reduce_any, np.any, 2, bool),
        "tuple_sum": case(lambda x, *rest: dsl.tuple_sum([x + 1, x], *rest)[1], np.sum, 1),
    }
    check_cases(
        tmp_path, [values, factors, holes], cases | ({"mean": case(dsl.reduce_mean, np.mean)} if is_float else {})
    )


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float16", "int8", "bool"]))
def test_movement(tmp_path, dtype):
    arrays = [sample((3, 5, 19), dtype), sample((3, 1, 19), dtype, 1), sample((3, 7), "int32") % 10 - 5]
    cases = {
        "broadcast": binary(
            lambda a, b: dsl.broadcast(b, (2, *a.shape)), lambda a, b: np.broadcast_to(b, (2, *a.shape))
        ),
        "converted": unary(lambda a: dsl.broadcast(a, a.shape, "float32"), np.float32),
        "number": unary(lambda a: dsl.broadcast(1, a.shape, a.dtype), np.ones_like),
        "const": unary(
            lambda a: dsl.broadcast(dsl.const(7, "int8"), (301, 301)), lambda a: np.full((301, 301), 7, np.int8)
        ),
        "concat": binary(lambda a, b: dsl.concat([a, b, a], -2), lambda a, b: np.concatenate([a, b, a], -2)),
        "first of split": unary(lambda a: dsl.split(a, 2, [2, 17])[0], lambda a: a[..., :2]),
        "last of split": unary(lambda a: dsl.split(a, -2, [1, 2, 2])[2], lambda a: a[:, 3:]),
        "transpose": unary(lambda a: dsl.transpose(a, (2, 0, 1)), lambda a: a.transpose(2, 0, 1)),
        "reshape": unary(lambda a: dsl.reshape(a, (19, 15)), lambda a: a.reshape(19, 15)),
        "slice": unary(lambda a: dsl.slice(a, (1, 4, 1), (3, 0, -1), (1, -2, 3)), lambda a: a[1:3, 4:0:-2, 1:-1:3]),
        "gather": (lambda a, b, i: dsl.gather(a, i, 1), lambda a, b, i: np.take(a, i, 1)),
        "gather in batches": (
            lambda a, b, i: dsl.gather(a, i, -1, batch_dims=1),
            lambda a, b, i: np.stack([np.take(part, picks, -1) for part, picks in zip(a, i, strict=True)]),
        ),
    }
    check_cases(tmp_path, arrays, cases)


def test_an_index_out_of_range_is_an_error(tmp_path):
    table, indices = placeholders([data := sample((5, 19)), np.int32([0, 0])])
    kernel = afe.load_kernel(build(tmp_path, [table, indices], [dsl.gather(table, indices)]))
    with pytest.raises(afe.AfeError, match="out of range"):
        kernel(data, np.int32([1, 5]))
    assert_same(kernel(data, np.int32([1, 4]))[0], data[[1, 4]])


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "int8", "float16", "uint8"], 2))
def test_matmul(tmp_path, dtype):
    sums = dtype if dtype in FLOATS else "int32"
    arrays = [sample((2, 13, 37), dtype), sample((37, 19), dtype, 1), sample((19,), sums) // 4]

    def exact(reference, result=sums):
        return lambda *arrays: reference(*(array.astype(float) for array in arrays)).astype(result)

    cases = {
        "@": (lambda a, b, c: a @ b, exact(lambda a, b, c: a @ b)),
        "transposed": (lambda a, b, c: dsl.matmul(b, a, True, True), exact(lambda a, b, c: b.T @ a.mT)),
        "bias": (lambda a, b, c: dsl.matmul(a, b, tensor_bias=c), exact(lambda a, b, c: a @ b + c)),
        "type": (lambda a, b, c: dsl.matmul(a, b, dst_dtype="float32"), exact(lambda a, b, c: a @ b, "float32")),
    }
    check_cases(tmp_path, arrays, cases)


def windows(x, size, stride, pads, fill, dilation=(1, 1)):
    """[n, c, y, x, window y, window x] of an NCHW image."""
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), pads[:2], pads[2:]], constant_values=fill)
    reach = [(length - 1) * step + 1 for length, step in zip(size, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, reach, (2, 3))
    return views[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def blocked(x, c0):
    n, c, h, w = x.shape
    return x.reshape(n, c // c0, c0, h, w).transpose(0, 1, 3, 4, 2)


@pytest.mark.parametrize("dtype", mostly_slow(["float32", "float16", "int8"]))
def test_conv(tmp_path, dtype):
    sums = dtype if dtype in FLOATS else "int32"
    arrays = [sample((2, 6, 9, 11), dtype), sample((10, 6, 3, 2), dtype, 1), sample((10,), sums) // 4]
    settings = {"pad_h": [1, 2], "pad_w": 1, "stride_h": 2, "dilate_w": 2}

    def reference(x, w):
        return np.einsum("ncyxij,kcij->nkyx", windows(x, (3, 2), (2, 1), (1, 2, 1, 1), 0, (1, 2)), w)

    cases = {
        "bias": (
            lambda x, w, b: dsl.conv(x, w, settings | {"bias_tensor": b}),
            lambda x, w, b: (reference(x, w) + b[:, None, None]).astype(sums),
        ),
        "groups": binary(
            lambda x, w: dsl.conv(x, dsl.split(w, 1, [3, 3])[0], settings | {"group": 2, "res_dtype": "float32"}),
            lambda x, w: np.float32(np.hstack([reference(x[:, :3], w[:5, :3]), reference(x[:, 3:], w[5:, :3])])),
        ),
    }
    check_cases(tmp_path, arrays, cases)


def test_conv_in_blocked_formats(tmp_path):
    x, w = sample((1, 32, 5, 7)), sample((32, 32, 3, 2), seed=1)
    fractal = w.reshape(2, 16, 2, 16, 3, 2).transpose(2, 4, 5, 0, 1, 3).reshape(12, 2, 16, 16)
    expected = np.einsum("ncyxij,kcij->nkyx", windows(x, (3, 2), (1, 1), (0, 0, 0, 0), 0), w)
    case = partial(dsl.conv, para_dict={"filter_h": 3, "filter_w": 2}), lambda *_: np.float32(blocked(expected, 16))
    check_cases(tmp_path, [blocked(x, 16), fractal], {"conv": case})


@pytest.mark.parametrize(
    ("dtype", "is_blocked"), [("float32", False), pytest.param("float16", True, marks=pytest.mark.slow)]
)
def test_pooling(tmp_path, dtype, is_blocked):
    x = sample((2, 6, 10, 21), dtype)
    arranged = partial(blocked, c0=3) if is_blocked else np.asarray

    def case(expected, *arguments, **keywords):
        return (lambda x: dsl.pooling2d(x, *arguments, **keywords)), lambda _: arranged(expected.astype(dtype))

    same = windows(x, (3, 3), (2, 2), (0, 1, 1, 1), np.nan)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    caffe = {"pad": (1, 1, 1, 1), "data_mode": 0}
    cases = {
        "same max": case(np.nanmax(same, (4, 5)), (3, 3), (2, 2), "MAX"),
        "same mean": case(np.nanmean(same, (4, 5)), (3, 3), (2, 2), "AVG"),
        "dilated": case(
            windows(x, (2, 3), (1, 2), (0,) * 4, 0, (2, 1)).max((4, 5)), (2, 3), (1, 2), "MAX", "VALID", dilation=(2, 1)
        ),
        "ceil": case(np.nanmean(windows(padded, (3, 3), (2, 2), (0, 1, 0, 0), np.nan), (4, 5)), 3, 2, "AVG", **caffe),
        "floor": case(windows(padded, (3, 3), (2, 2), (0,) * 4, 0).mean((4, 5)), 3, 2, "AVG", ceil_mode=1, **caffe),
        "no window starts in the padding": case(
            windows(x, (2, 2), (2, 2), (1,) * 4, -np.inf).max((4, 5)), 2, 2, "MAX", **caffe
        ),
        "global max": case(x.max((2, 3), keepdims=True), (10, 21), (1, 1), "GMP"),
        "global mean": case(x.mean((2, 3), float, keepdims=True), (10, 21), (1, 1), "GAP"),
    }
    check_cases(tmp_path, [arranged(x)], cases)
