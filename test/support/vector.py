"""Random programs for a vector unit, and programs that try the edges of its arithmetic."""

import numpy as np

from afe.algebra.vector import ARITIES, REDUCTIONS, Instruction, Register, along_row
from afe.dialects import graph
from afe.dialects.common.tensors import tensor_type

from .onnx_text import model_of, normal

_TYPES = (np.int8, np.uint8, np.int16, np.int32, np.float32)
_EVERY_FLOAT = (-np.inf, np.inf)


def floats(build, array):
    """An argument of the stage that holds these float32."""
    build.inputs.append(array.astype(np.float32))
    return build.body.insert_arg(tensor_type(array.shape, np.dtype(np.float32)), len(build.body.args))


def program_of(inputs, *steps, limits=_EVERY_FLOAT):
    """Loads of all the inputs, some steps, and a store of the last. In a step, an int is a register."""
    program = [Instruction("load", number, input=number) for number in range(inputs)]
    for opcode, *sources in (*steps, ("store", inputs + len(steps) - 1, *map(float, limits))):
        sources = tuple(Register(x) if isinstance(x, int) else float(np.float32(x)) for x in sources)
        program.append(Instruction(opcode, 0 if opcode == "store" else len(program), sources))
    return tuple(program)


def random_program(rng, build):
    """The result of any instructions on up to three tensors that broadcast, with rows along any axis."""
    shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))] + [rng.randint(2, 23)]
    axis = rng.choice([len(shape) - 1, rng.randrange(len(shape))])
    inputs, inputs_vary = [], []
    for number in range(rng.randint(1, 3)):
        own, dtype = [n if number == 0 or rng.random() < 0.6 else 1 for n in shape], rng.choice(_TYPES)
        is_float = dtype is np.float32
        inputs.append(floats(build, build.rng.normal(0, 50, own)) if is_float else build.argument(own, dtype))
        inputs_vary.append(own[axis] == shape[axis])

    steps, may_reduce = [], rng.random() < 0.6
    for _ in range(rng.randint(1, 7)):
        count, varies = len(inputs) + len(steps), along_row(program_of(len(inputs), *steps), inputs_vary)
        opcode = rng.choice(["mad", "mad", "max", "min", "pick", "div", "sqrt", "exp2", *REDUCTIONS * 2 * may_reduce])
        sources = [count - 1] + [rng.choice([rng.randrange(count), rng.uniform(-1, 1)]) for _ in range(2)]
        if opcode in REDUCTIONS and not varies[count - 1]:
            opcode, sources = "mad", [count - 1, 0.01, 0]
        steps.append((opcode, *sources[: ARITIES[opcode]]))
    dtype = rng.choice([np.int8, np.uint8, np.int16, np.float32, np.float32])
    limits = _EVERY_FLOAT if dtype is np.float32 else (np.iinfo(dtype).min + 1, np.iinfo(dtype).max - 2)
    has_rows = any(opcode in REDUCTIONS for opcode, *_ in steps)
    program = program_of(len(inputs), *steps, limits=limits)
    return build.add(graph.VectorOp(inputs, program, dtype, axis if has_rows else None))


def edge_cases(build, rows=40):
    """Each instruction on floats of every size, with zeros, subnormal numbers, infinities and NaN among them."""
    rng, tiny = build.rng, np.finfo(np.float32).smallest_subnormal
    special = [0, -0.0, 0.5, -1.5, 2.5, 4, tiny, -tiny, 77 * tiny, 3e38, -3e38, -127, 127, np.inf, -np.inf, np.nan]
    inputs = []
    for _ in range(3):
        any_bits = rng.integers(0, 1 << 32, (rows, 7), np.uint32).view(np.float32)
        usual = rng.normal(0, 40, (rows, 7)).astype(np.float32)
        kinds = [any_bits, usual, rng.choice(np.array(special, np.float32), (rows, 7))]
        inputs.append(floats(build, np.choose(rng.integers(0, 3, (rows, 7)), kinds)))
    results = []
    for opcode in sorted(ARITIES.keys() - {"load", "store"}):
        program = program_of(3, (opcode, *range(ARITIES[opcode])))
        results.append(build.add(graph.VectorOp(inputs, program, np.float32, 1 if opcode in REDUCTIONS else None)))
    return [*results, build.add(graph.VectorOp(inputs[:1], program_of(1, limits=(-99, 300)), np.int16))]


def _weights(*shape):
    """For a matmul, or with four axes for a convolution, such that its result is about as large as its input."""
    terms = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
    return normal(*shape) / np.float32(np.sqrt(terms))


def transformer_block(tokens=12, width=16, heads=2):
    """BERT's: attention under a mask that is an input, GELU, and a layer norm after each residual."""
    nodes = """
        q = MatMul (x, wq)  k = MatMul (x, wk)  v = MatMul (x, wv)
        qs = Reshape (q, split)  ks = Reshape (k, split)  vs = Reshape (v, split)
        qh = Transpose <perm = [0, 2, 1, 3]> (qs)  kh = Transpose <perm = [0, 2, 3, 1]> (ks)
        vh = Transpose <perm = [0, 2, 1, 3]> (vs)
        products = MatMul (qh, kh)  scores = Mul (products, temperature)  masked = Add (scores, mask)
        attention = Softmax <axis = -1> (masked)
        context = MatMul (attention, vh)  rows = Transpose <perm = [0, 2, 1, 3]> (context)
        joined = Reshape (rows, whole)  projected = MatMul (joined, wo)  first = Add (projected, x)
        middle = LayerNormalization (first, gain, bias)
        wide = MatMul (middle, up)  active = Gelu (wide)  narrow = MatMul (active, down)
        second = Add (narrow, middle)  y = LayerNormalization (second, gain, bias)"""
    mask = np.where(np.arange(tokens) < tokens - 3, 0, np.finfo(np.float32).min).astype(np.float32)
    square = _weights(width, 4 * width)
    constants = dict(zip(("wq", "wk", "wv", "wo"), np.split(square, 4, axis=1), strict=True))
    constants |= {"up": _weights(width, 2 * width), "down": _weights(2 * width, width)}
    constants |= {"gain": 1 + normal(width) / 4, "bias": normal(1, width)[0] / 4, "temperature": (heads / width) ** 0.5}
    constants |= {"split": [1, tokens, heads, -1], "whole": [1, tokens, width]}
    return _with_samples(nodes, (1, tokens, width), constants, mask=mask.reshape(1, 1, 1, -1))


def decoder_block():
    """An RMS norm that comes first, a causal mask by `Where`, a gated SiLU, and a row's least and greatest."""
    nodes = """
        squares = Pow (x, two)  mean = ReduceMean (squares, last)  safe = Add (mean, tiny)  root = Sqrt (safe)
        normed = Div (x, root)  q = MatMul (normed, w1)  turned = Transpose <perm = [0, 2, 1]> (q)
        products = MatMul (q, turned)  scores = Mul (products, tenth)  masked = Where (causal, scores, lowest)
        attention = Softmax <axis = -1> (masked)  context = MatMul (attention, q)
        gate = MatMul (context, w2)  value = MatMul (context, w3)  sigmoid = Sigmoid (gate)
        silu = Mul (gate, sigmoid)  gated = Mul (silu, value)  y = MatMul (gated, w4)
        y_most = ReduceMax (gated, last)  y_least = ReduceMin (gated, last)"""
    w2, w3 = np.split(_weights(8, 20), 2, axis=1)
    constants = {"two": 2.0, "last": [-1], "tiny": 1e-6, "tenth": 0.1, "lowest": -np.inf, "w2": w2, "w3": w3}
    constants |= {"w1": _weights(8, 8), "w4": _weights(10, 8), "causal": np.tri(6, dtype=bool)}
    return _with_samples(nodes, (1, 6, 8), constants)


def mobile_block():
    """A hard swish, a max pool, a depthwise layer, squeeze and excitation, a PRelu, and a softmax down the columns."""
    nodes = """
        stem = Conv <pads = [1, 1, 1, 1]> (x, w1)  active = HardSwish (stem)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
        deep = Conv <group = 6, pads = [1, 1, 1, 1]> (pooled, w2)
        squeezed = GlobalAveragePool (deep)  excited = Conv (squeezed, w3)  gate = Sigmoid (excited)
        gated = Mul (deep, gate)  mixed = Conv (gated, w4)  leaky = PRelu (mixed, slopes)
        columns = Softmax <axis = 2> (leaky)  y = Conv (columns, w5)"""
    constants = {"w1": _weights(6, 3, 3, 3), "w2": _weights(6, 1, 3, 3), "w3": _weights(6, 6, 1, 1)}
    constants |= {"w4": _weights(5, 6, 1, 1) * 4, "w5": _weights(4, 5, 1, 1), "slopes": normal(5, 1, 1) / 4}
    return _with_samples(nodes, (1, 3, 8, 8), constants)


def resizing_block():
    """Resizes of three kinds, a concatenation, an instance norm and a pixel shuffle."""
    nodes = """
        low = Conv <strides = [2, 2]> (x, w1)  skip = Conv (x, w2)
        smooth = Resize <mode = "linear"> (low, , twice)  blocky = Resize <mode = "nearest"> (low, , twice)
        joined = Concat <axis = 1> (smooth, blocky, skip)  mixed = Conv (joined, w3)
        normed = InstanceNormalization (mixed, gain, bias)  shuffled = DepthToSpace <blocksize = 2> (normed)
        uneven = Resize <mode = "nearest"> (shuffled, , , size)  y = Conv (uneven, w4)"""
    constants = {"w1": _weights(3, 2, 2, 2), "w2": _weights(2, 2, 1, 1), "w3": _weights(8, 8, 1, 1)}
    constants |= {"w4": _weights(3, 2, 1, 1), "gain": 1 + normal(8) / 4, "bias": normal(1, 8)[0] / 4}
    return _with_samples(nodes, (1, 2, 8, 8), constants | {"twice": [1.0, 1.0, 2.0, 2.0], "size": [1, 2, 16, 25]})


def _with_samples(nodes, shape, constants, **other_feeds):
    rng = np.random.default_rng(0)
    samples = [{"x": rng.standard_normal(shape, np.float32), **other_feeds} for _ in range(16)]
    model = model_of(nodes, samples[0], **constants)
    for node in model.graph.node:
        node.name = node.output[0]
    return model, samples
