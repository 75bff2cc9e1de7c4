"""Random programs for a vector unit, and programs that try the edges of its arithmetic."""

import numpy as np

from afe.algebra.vector import ARITIES, REDUCTIONS, Instruction, Register, along_row
from afe.dialects import graph
from afe.dialects.common.tensors import tensor_type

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
