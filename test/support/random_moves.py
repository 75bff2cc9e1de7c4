"""The moves of which random graphs are made. Each adds a node or a few to a `random_graphs.Graph`."""

from math import prod

import numpy as np
from onnx import ValueInfoProto, helper

from .nodes import value_info
from .random_graphs import DTYPES, FLOATS, SIZES, need

MOVES = []


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


def floating(value):
    return value.kind == "f"


def image(value):
    return value.kind == "f" and 3 <= value.rank <= 5


def with_axis(g, wanted=lambda value: True):
    x = g.pick(lambda value: value.rank and wanted(value))
    return x, g.ints(-x.rank, x.rank - 1)


@move(5)
def arithmetic(g):
    x = g.pick()
    y = g.partner(x)
    logic = {"b": ["And", "Or", "Xor"], "f": []}.get(x.kind, ["BitwiseAnd", "BitwiseOr", "BitwiseXor"])
    op = g.choose(logic if x.kind == "b" else ["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", *logic])
    gain = max(x.magnitude, y.magnitude) if op == "Mul" else 1
    result = g.add(op, *g.choose([(x, y), (y, x)]), gain=gain, rounds=True)
    if floating(result) and not x.slack + y.slack and result.dtype != np.float16 and (result.array * 64 % 1 == 0).all():
        result.slack = 0


@move(1)
def division(g):
    x = g.pick(lambda value: value.kind != "b")
    divisor = g.fresh(g.partner(x).shape, x.dtype)
    divisor.array = np.where(np.isin(divisor.array, (0, -1)), 3, divisor.array).astype(x.dtype)
    if g.chance(0.5):
        g.add("Div", x, divisor, gain=8, rounds=True)
    else:
        need(x.magnitude < 1 << 53)  # ONNX Runtime takes fmod in doubles
        g.add("Mod", x, divisor, jumps=True, fmod=1 if floating(x) else g.ints(0, 1))


@move(3)
def activation(g):
    smooth = [
        "Sigmoid",
        "Tanh",
        "Erf",
        "Softplus",
        "HardSwish",
        "HardSigmoid",
        "Gelu",
        "Elu",
        "LeakyRelu",
        "Sin",
        "Mish",
    ]
    x = g.pick()
    if g.chance(0.5):
        g.add(g.choose(["Relu", "Relu", "Abs", "Neg", "Not", "BitwiseNot", "Identity"]), x)
    elif g.chance(0.2):
        g.add("Clip", x, g.given(np.array(0, x.dtype)), g.given(np.array(g.choose([1, 6]), x.dtype)))
    elif g.chance(0.2) and floating(x):
        positive = g.add("Add", g.add("Abs", x), g.given(np.ones((), x.dtype)), rounds=True)
        g.add(g.choose(["Sqrt", "Log", "Reciprocal"]), positive, rounds=True)
    else:
        g.add(g.choose(smooth), x, gain=1.5, rounds=True)


@move(2)
def decision(g):
    x = g.pick(lambda value: not value.slack)
    if g.chance(0.25):
        g.add(g.choose(["Floor", "Ceil", "Round", "Sign"]), x, jumps=True)
    elif g.chance(0.5):
        g.add(g.choose(["Less", "Equal", "GreaterOrEqual"]), x, g.partner(x), jumps=True)
    else:
        x = g.pick()
        g.add("Where", g.partner(x, np.dtype(bool)), x, g.partner(x))


@move(2)
def cast(g):
    x, dtype = g.pick(), np.dtype(g.choose(DTYPES))
    if floating(x) and dtype.kind in "iu":
        need(np.iinfo(dtype).min <= float(x.array.min()) and float(x.array.max()) <= np.iinfo(dtype).max)
    to, narrows = helper.np_dtype_to_tensor_dtype(dtype), floating(x) and dtype.itemsize < x.dtype.itemsize
    g.add("Cast", x, to=to, jumps=dtype.kind != "f", rounds=narrows)


@move(4)
def transpose(g):
    x = g.pick(lambda value: value.rank > 1)
    g.add("Transpose", x, perm=g.rng.permutation(x.rank).tolist())


@move(3)
def reshape(g):
    x = g.pick()
    left, shape = x.array.size, []
    if x.rank > 1 and g.chance(0.5):
        axis = g.ints(0, x.rank - 2)
        shape, left = list(x.shape[:axis]), prod(x.shape[axis:])
    for _ in range(g.ints(0, 3)):
        shape.append(g.choose([size for size in range(1, min(left, 200) + 1) if left % size == 0]))
        left //= shape[-1]
    g.add("Reshape", x, g.given([*shape, -1]))


@move(3)
def slice_(g):
    x, _ = with_axis(g)
    axes = g.rng.permutation(x.rank)[: g.ints(1, 2)].tolist()
    steps = [g.choose([1, 1, 1, 2, 3, -1, -2]) for _ in axes]
    ends = [(g.ints(0, x.shape[axis] // 2), g.ints(x.shape[axis] // 2, x.shape[axis] + 1)) for axis in axes]
    bounds = [
        (low, high) if step > 0 else (high, low - x.shape[axis] - 1)
        for (low, high), step, axis in zip(ends, steps, axes, strict=True)
    ]
    g.add("Slice", x, *(g.given(list(values)) for values in (*zip(*bounds, strict=True), axes, steps)))


@move(2)
def pad(g):
    x, _ = with_axis(g)
    mode = g.choose(["constant", "constant", "constant", "edge", "reflect", "wrap"])
    pads = [g.choose([0, 0, 1, 2]) if mode == "constant" else min(g.ints(0, 2), size - 1) for size in x.shape * 2]
    g.add("Pad", x, g.given(pads), g.fresh((), x.dtype, 0.9) if g.chance(0.5) else None, mode=mode)


@move(3)
def concat(g):
    x, axis = with_axis(g)

    def others(value):
        return value.dtype, value.rank == x.rank and np.delete(value.shape, axis).tolist()

    parts = [x]
    for _ in range(g.ints(1, 3)):
        shape = list(x.shape)
        shape[axis] = g.choose(SIZES[:12])
        old = g.choose([value for value in g.values if others(value) == others(x)])
        parts.insert(g.ints(0, len(parts)), old if g.chance(0.6) else g.fresh(shape, x.dtype, 0.3))
    g.add("Concat", *parts, axis=axis)


@move(1)
def split(g):
    x, axis = with_axis(g)
    need(x.shape[axis] > 1)
    first = g.ints(1, x.shape[axis] - 1)
    g.add("Split", x, g.given([first, x.shape[axis] - first]), axis=axis, outputs=2)


@move(1)
def repeat(g):
    x = g.pick()
    if g.chance(0.5):
        g.add("Expand", x, g.given([g.ints(1, 3) if size == 1 else 1 for size in (1, *x.shape)]))
    else:
        g.add("Tile", x, g.given(np.array([g.choose([1, 1, 2, 3]) for _ in x.shape], np.int64)))


@move(2)
def gather_or_scatter(g):
    x, axis = with_axis(g)
    op, size = g.choose(["Gather", "Gather", "GatherElements", "ScatterElements"]), x.shape[axis]
    shape = g.ints(1, 5, g.ints(0, 2)) if op == "Gather" else [g.ints((n + 1) // 2, n) for n in x.shape]
    indices = g.given(np.asarray(g.rng.integers(-size, size, shape), g.choose([np.int32, np.int64])), g.chance(0.5))
    if op != "ScatterElements":
        g.add(op, x, indices, axis=axis)
    else:
        g.add(
            op, x, indices, g.fresh(shape, x.dtype), axis=axis, reduction=g.choose(["add", "max", "min"]), rounds=True
        )


@move(1)
def index_by_tuples(g):
    x, _ = with_axis(g)
    sizes = x.shape[: g.ints(1, x.rank)]
    places = g.rng.permutation(prod(sizes))[: g.ints(1, 9)]
    indices = g.given(np.stack(np.unravel_index(places, sizes), -1) - np.array(sizes) * g.ints(0, 1), g.chance(0.5))
    if g.chance(0.5):
        g.add("GatherND", x, indices)
    else:
        g.add("ScatterND", x, indices, g.fresh((len(places), *x.shape[len(sizes) :]), x.dtype))


@move(1)
def rearrange(g):
    x = g.pick(lambda value: value.rank > 1)
    if x.rank == 4 and g.chance(0.7):
        g.add(g.choose(["DepthToSpace", "SpaceToDepth"]), x, blocksize=g.ints(2, 3))
    elif g.chance(0.5):
        g.add("Trilu", x, g.given(g.ints(-3, 3), g.chance(0.5)), upper=g.ints(0, 1))
    else:
        g.add("ReverseSequence", x, g.given(g.ints(1, x.shape[0], x.shape[1]), g.chance(0.5)))


@move(3)
def reduce(g):
    # ONNX Runtime's integer reductions pass through floats, or saturate.
    x, _ = with_axis(g, lambda value: value.magnitude < 1 << 15)
    axes = g.rng.permutation(x.rank)[: g.ints(1, x.rank)].tolist()
    op = g.choose(["Sum", "Max", "Min", *(["Mean", "L2", "LogSumExp"] if floating(x) else [])])
    gain = prod(x.shape[axis] for axis in axes) if op in ("Sum", "L2") else 1
    g.add(f"Reduce{op}", x, g.given(axes), keepdims=g.ints(0, 1), gain=gain, rounds=op not in ("Max", "Min"))


@move(1)
def order(g):
    x, axis = with_axis(g)
    if g.chance(0.3):
        options = {"exclusive": g.ints(0, 1), "reverse": g.ints(0, 1)}
        need(x.dtype != np.float16)
        g.add("CumSum", x, g.given(axis), gain=x.shape[axis], rounds=True, **options)
    elif g.chance(0.5):
        g.add("TopK", x, g.given([g.ints(1, x.shape[axis])]), axis=axis, largest=g.ints(0, 1), outputs=2, jumps=True)
    else:
        options = {"keepdims": g.ints(0, 1), "select_last_index": g.ints(0, 1)}
        g.add(g.choose(["ArgMax", "ArgMin"]), x, axis=axis, jumps=True, **options)


@move(2)
def normalise(g):
    x, axis = with_axis(g, floating)
    if g.chance(0.5):
        g.add(g.choose(["Softmax", "LogSoftmax"]), x, axis=axis, gain=2, rounds=True)
    elif g.chance(0.5):
        need(x.rank > 1)
        scale, bias, mean, variance = (g.fresh(x.shape[1:2], x.dtype, 0.95) for _ in range(4))
        variance.array = np.abs(variance.array) + 1
        g.add("BatchNormalization", x, scale, bias, mean, variance, gain=2, rounds=True)
    else:
        need(x.magnitude < 20)
        scale, bias = (g.fresh(x.shape[axis:], x.dtype, 0.9) for _ in range(2))
        g.add("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.5, gain=6, rounds=True)


@move(1)
def normalise_channels(g):
    x = g.pick(lambda value: image(value) and value.magnitude < 20 and value.dtype != np.float16)
    scale, bias = (g.fresh(x.shape[1:2], x.dtype, 0.9) for _ in range(2))
    if g.chance(0.4):
        g.add("InstanceNormalization", x, scale, bias, epsilon=0.5, gain=6, rounds=True)
    elif g.chance(0.6):
        groups = g.choose([n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0])
        g.add("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=0.5, gain=6, rounds=True)
    else:
        g.add("LRN", x, size=g.choose([3, 5]), alpha=0.1, gain=2, rounds=True)


@move(1)
def einsum(g):
    x, _ = with_axis(g, floating)
    sizes = dict(zip("abcdef", x.shape, strict=False))
    own, sizes["z"] = "".join(sizes), g.choose(SIZES)
    other, kept = (g.rng.permutation([label for label in sizes if g.chance(0.6)]) for _ in range(2))
    result = [label for label in kept if label in own or label in other]
    gain = 2 * prod(sizes[label] for label in {*own, *other} - {*result})
    y = g.fresh([sizes[label] for label in other], x.dtype)
    g.add("Einsum", x, y, equation=f"{own},{''.join(other)}->{''.join(result)}", gain=gain, rounds=True)


@move(1)
def recur(g):
    x = g.pick(lambda value: value.rank == 3 and value.dtype == np.float32 and value.shape[0] < 20)
    op, gates = g.choose([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    hidden, direction = g.choose(SIZES), g.choose(["forward", "reverse", "bidirectional"])
    count, (steps, batch, features) = 1 + (direction == "bidirectional"), x.shape
    weights, recurrence = (g.fresh((count, gates * hidden, size), x.dtype, 0.9) for size in (features, hidden))
    for matrices in (weights, recurrence):
        matrices.array = matrices.array / 2 ** matrices.shape[2].bit_length()  # so that errors die down
    optional = [
        g.fresh((count, 2 * gates * hidden), x.dtype, 0.9),
        g.given(np.int32(g.ints(1, steps, batch)), g.chance(0.3)),
        g.fresh((count, batch, hidden), x.dtype),
    ]
    operands = [value if g.chance(0.6) else None for value in optional]
    options = {"hidden_size": hidden, "direction": direction} | (
        {"linear_before_reset": g.ints(0, 1)} if gates == 3 else {}
    )
    g.add(op, x, weights, recurrence, *operands, outputs=g.ints(1, 2), gain=4, rounds=True, **options)


@move(3)
def matmul(g):
    x, _ = with_axis(g)
    batch = [g.choose([1, size]) for size in x.shape[:-2]] if g.chance(0.4) else []
    if x.dtype.itemsize == 1:
        g.add("MatMulInteger", x, g.fresh((x.shape[-1], g.choose(SIZES)), x.dtype, 0.8))
    elif x.rank > 1 and g.chance(0.3):
        g.add("MatMul", g.fresh((*batch, g.choose(SIZES), x.shape[-2]), x.dtype), x, gain=x.shape[-2], rounds=True)
    else:
        g.add("MatMul", x, g.fresh((*batch, x.shape[-1], g.choose(SIZES)), x.dtype, 0.7), gain=x.shape[-1], rounds=True)


def window(g, rank):
    """Half of the time, one of the windows that networks use and compilers treat specially."""
    if g.chance(0.5):
        size = g.choose([1, 3, 3, 3, 5])
        return {"kernel_shape": [size] * rank, "strides": [g.choose([1, 1, 2])] * rank, "pads": [size // 2] * 2 * rank}
    kernel = g.ints(1, 4, rank)
    pads = [g.ints(0, size - 1) for size in kernel * 2]
    return {"kernel_shape": kernel, "strides": g.ints(1, 3, rank), "pads": pads, "dilations": g.ints(1, 2, rank)}


@move(6)
def convolve(g):
    x = g.pick(image)
    channels, options = x.shape[1], window(g, x.rank - 2)
    group = g.choose([1, 1, channels, g.choose([n for n in range(1, channels + 1) if channels % n == 0])])
    filters = g.choose(SIZES) if group == 1 else g.choose([1, 1, 2, 8 if group < 9 else 1])
    op = "ConvTranspose" if g.chance(0.15) else "Conv"
    shape = (group * filters, channels // group) if op == "Conv" else (channels, filters)
    weights = g.fresh((*shape, *options["kernel_shape"]), x.dtype, 0.85)
    terms = weights.array.size // (group * filters)
    weights.array = (weights.array / 2 ** (terms.bit_length() // 2)).astype(x.dtype)
    bias = g.fresh([group * filters], x.dtype, 0.85) if g.chance(0.7) else None
    g.add(op, x, weights, bias, group=group, gain=3, rounds=True, **options)


@move(2)
def pool(g):
    x = g.pick(image)
    if g.chance(0.2):
        g.add(g.choose(["GlobalAveragePool", "GlobalMaxPool"]), x, rounds=True)
        return
    options = window(g, x.rank - 2) | {"ceil_mode": g.ints(0, 1)}
    # A window that sees only padding has no defined result.
    dilations = options.get("dilations", [1] * (x.rank - 2))
    need(all(n > (k - 1) * d for n, k, d in zip(x.shape[2:], options["kernel_shape"], dilations, strict=True)))
    if g.chance(0.5):
        g.add("MaxPool", x, **options)
    else:
        g.add("AveragePool", x, count_include_pad=g.ints(0, 1), rounds=True, **options)


@move(1)
def resize(g):
    x, mode = g.pick(lambda value: value.rank == 4 and value.dtype == np.float32), g.choose(["nearest", "linear"])
    scales = np.array([1, 1, *g.rng.choice([0.5, 1, 1.5, 2, 2, 3], 2)], np.float32)
    # ONNX Runtime copies the input whenever the shape stays, whatever the scales.
    need(all(scale == 1 or int(scale * size) != size for scale, size in zip(scales, x.shape, strict=True)))
    g.add("Resize", x, None, g.given(scales), mode=mode, rounds=mode == "linear")


@move(1)
def sample(g):
    x = g.pick(lambda value: value.rank == 4 and value.dtype == np.float32 and min(value.shape[2:]) > 1)
    grid = g.fresh((x.shape[0], *g.ints(1, 9, 2), 2), x.dtype, 0.3)
    options = {"padding_mode": g.choose(["zeros", "border", "reflection"]), "align_corners": g.ints(0, 1)}
    g.add("GridSample", x, grid, mode=g.choose(["linear", "nearest"]), rounds=True, **options)


@move(1)
def start_an_image(g):
    shape = (g.choose([1, 1, 2]), g.choose(SIZES), *g.ints(1, 20, 2))
    g.values.append(g.fresh(shape, g.choose(FLOATS), 0))


def subgraph(nodes, inputs, outputs):
    return helper.make_graph(nodes, "inner", inputs, [ValueInfoProto(name=name) for name in outputs])


@move(1)
def branch(g):
    result, nodes, outer = g.nested(MOVES, g.pick(), g.pick())
    other, name = g.fresh(result.shape, result.dtype), next(g.names)
    graphs = [
        subgraph(nodes, [], [result.name]),
        subgraph([helper.make_node("Identity", [other.name], [name])], [], [name]),
    ]
    then, otherwise = graphs if g.chance(0.5) else graphs[::-1]
    y = g.add("If", g.fresh((), bool, 0.1), captured=[*outer, other], then_branch=then, else_branch=otherwise)
    y.slack = result.slack


@move(1)
def loop(g):
    """The carried value is only shuffled, so that later trips see numbers like those of the first."""
    x, axis = with_axis(g)
    carried, trip, flag = (g.given(array, False) for array in (x.array, 0, True))
    carried.slack = x.slack
    row, nodes, outer = g.nested([move for move in MOVES if move is not cast], g.pick(), carried)
    order, following, on = g.given(g.rng.permutation(x.shape[axis]), g.chance(0.5)), next(g.names), next(g.names)
    nodes.append(helper.make_node("Gather", [carried.name, order.name], [following], axis=axis))
    nodes.append(helper.make_node("Identity", [flag.name], [on]))
    inputs = [value_info(value.name, value.array) for value in (trip, flag, carried)]
    body, captured = subgraph(nodes, inputs, [on, following, row.name]), [v for v in outer if v is not carried]
    g.add("Loop", g.given(g.ints(1, 3)), None, x, outputs=2, captured=[*captured, order], body=body)
    g.values[-1].slack = 4 * row.slack


def layer(g, x, filters, size, stride=1, group=1):
    weights = g.fresh((filters, x.shape[1] // group, size, size), x.dtype, 1)
    weights.array = weights.array / 2 ** (weights.array[0].size.bit_length() // 2 + 1)
    options = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
    y = g.add("Conv", x, weights, g.fresh([filters], x.dtype, 1), rounds=True, **options)
    return g.add(g.choose(["Relu", "Relu", "HardSwish", "Identity"]), y)


def convolutional_block(g):
    """As networks have them, and large enough for the compiler to tile them, fuse them and transform them."""
    x = g.pick(lambda value: value.rank == 4 and value.dtype == np.float32)
    width, stride = g.choose([8, 16, 24, 32, 40, 64, 72, 96, 128]), g.choose([1, 1, 1, 2])
    filters = g.choose([x.shape[1], width])
    if g.chance(0.5):
        y = layer(g, layer(g, x, width, 3, stride), filters, 3)
    else:
        y = layer(g, layer(g, layer(g, x, width, 1), width, g.choose([3, 5]), stride, width), filters, 1)
    if y.shape == x.shape:
        g.add("Add", y, x, rounds=True)


def transformer_block(g):
    x = g.pick(lambda value: value.rank == 3 and value.dtype == np.float32)
    batch, tokens, width = x.shape
    heads = g.choose([n for n in (1, 2, 3, 4) if width % n == 0])

    def dense(x, features):
        weights = g.fresh((x.shape[-1], features), x.dtype, 1)
        weights.array = weights.array / 2 ** (x.shape[-1].bit_length() // 2 + 1)
        return g.add("Add", g.add("MatMul", x, weights, rounds=True), g.fresh([features], x.dtype, 1))

    def split(perm):
        return g.add("Transpose", g.add("Reshape", dense(x, width), g.given([batch, tokens, heads, -1])), perm=perm)

    if g.chance(0.5):
        y = dense(g.add("Gelu", dense(x, g.choose([48, 100, 256])), rounds=True), width)
    else:
        scores = g.add("MatMul", split([0, 2, 1, 3]), split([0, 2, 3, 1]), rounds=True)
        weights = g.add("Softmax", g.add("Mul", scores, g.given(np.float32(1 / 8)), gain=1 / 8), rounds=True)
        y = g.add("Transpose", g.add("MatMul", weights, split([0, 2, 1, 3]), rounds=True), perm=[0, 2, 1, 3])
        y = g.add("Reshape", y, g.given(x.shape))
    g.add("LayerNormalization", g.add("Add", y, x), *(g.fresh([width], x.dtype, 1) for _ in range(2)), rounds=True)


def image_shape(g):
    return g.choose([1, 1, 2]), g.choose([3, 16, 24, 32, 64]), *g.ints(5, 50, 2)


def sequence_shape(g):
    return g.choose([1, 1, 2]), g.choose([1, 7, 49, 64, 130]), g.choose([24, 36, 64, 96])


STYLES = [
    *[(MOVES, None)] * 3,
    ([*[convolutional_block] * 6, pool, concat, resize, arithmetic, slice_, convolve], image_shape),
    ([*[transformer_block] * 6, transpose, arithmetic, slice_, reduce], sequence_shape),
]
"""The moves of a graph, and its first shape."""
