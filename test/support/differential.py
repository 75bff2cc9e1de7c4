"""Whether the interpreter and native code agree with ONNX Runtime on a random graph."""

import numpy as np

import afe
from afe.targets.cpu import INSTRUCTION_SETS
from afe.targets.host import missing_features

from .random_graphs import Case, random_case
from .random_moves import STYLES

TARGETS = ("host", "portable") if missing_features(INSTRUCTION_SETS["avx2"]) else ("host", "avx2", "portable")


def case_of(seed):
    return random_case(seed, *STYLES[seed % len(STYLES)])


def compare(case, results, engine):
    for value, result in zip(case.outputs, results, strict=True):
        where = f"{engine}, {value.name}"
        assert (result.shape, result.dtype) == (value.shape, value.dtype), f"{where}: {result.dtype}{result.shape}"
        if value.slack:
            np.testing.assert_allclose(result, value.array, rtol=0, atol=value.slack, err_msg=where)
        else:
            np.testing.assert_array_equal(result, value.array, err_msg=where)


def check_case(case, target):
    model = afe.compile(case.model(), target=target, strict=True)
    compare(case, model.interpret(case.feeds()), "interpreter")
    compare(case, model.run(case.feeds()), f"native code for {target}")
    compare(case, model.run(case.feeds()), f"native code for {target}, run again")


def shrink(case, fails):
    """A smaller case that still fails: fewer outputs, then earlier ones, then later inputs."""

    def smaller(case):
        if len(case.outputs) > 1:
            yield from (Case((output,), case.cut) for output in case.outputs)
            yield from (Case(tuple(v for v in case.outputs if v is not out), case.cut) for out in case.outputs)
        inner = [value for value in case.computed() if value not in case.outputs]
        yield from (Case((value,), case.cut) for value in inner)
        yield from (Case(case.outputs, case.cut | {value}) for value in reversed(inner) if len(value.node.output) == 1)

    while (found := next(filter(fails, smaller(case)), None)) is not None:
        case = found
    return case
