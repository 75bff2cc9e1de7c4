"""Models with run-time sizes: running one on spoilt memory, and opening the sizes of a random graph."""

from contextlib import suppress
from functools import cached_property

import numpy as np
from onnx import ValueInfoProto, numpy_helper

import afe
from afe.errors import SizeError
from afe.frontends.onnx.importer import import_onnx
from afe.runtime.interpreter import Interpreter, interpret

from .oracle import assert_close, onnxruntime_outputs

MOST_DIMS = 3
MOST_GROWTH = 3
"""An input grows by at most about this factor along one axis."""


def run_on_nans(model, feeds):
    """Run a model whose arena and scratch hold bytes that are NaN as any float."""
    code = model.native_code()
    workspace = code.acquire()
    workspace.arena[:] = workspace.scratch[:] = 0xFF
    code.release(workspace)
    return model.run(feeds)


class OpenCase:
    """A random graph in which some lengths are dims. All axes of inputs that had one length share its dim."""

    def __init__(self, case, seed):
        self.case, self.lengths = case, {}
        """For each drawn length that is open, the others at which ONNX Runtime runs the graph."""
        drawn = sorted({length for array in case.feeds().values() for length in array.shape})
        for length in sorted(drawn, key=lambda length: np.random.default_rng([seed, length]).random()):
            if len(self.lengths) < MOST_DIMS:
                self._try_opening(length, np.random.default_rng([seed, length, 1]))

    def _try_opening(self, length, rng):
        self.lengths[length] = []
        model, greatest = self.model(), min(MOST_GROWTH * length, length + 40) + 2
        candidates = {1, 2, length + 1, 2 * length, *rng.integers(1, greatest, 4).tolist()} - {length}
        self.lengths[length] = [n for n in sorted(candidates) if expected(model, self.feeds({length: n})) is not None]
        if not self.lengths[length]:
            del self.lengths[length]

    @property
    def dims(self):
        return {f"n{length}": (min(length, *others), max(length, *others)) for length, others in self.lengths.items()}

    def model(self):
        model = self.case.model()
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value in self.lengths:
                    dim.dim_param = f"n{dim.dim_value}"
        constants = {tensor.name: tensor for tensor in model.graph.initializer}
        for value in self.case.computed():
            if value.node.op_type == "Reshape" and value.operands[1].name in constants:
                x, shape = value.operands
                constants[shape.name].CopyFrom(numpy_helper.from_array(_keeping(shape.array, x.shape), shape.name))
        return model

    def feeds(self, lengths):
        """The drawn inputs, cut short or repeated along each axis whose length is a key of `lengths`."""
        return {
            name: array[np.ix_(*(np.arange(lengths.get(n, n)) % n for n in array.shape))] if array.ndim else array
            for name, array in self.case.feeds().items()
        }

    @cached_property
    def _interpreter(self):
        return Interpreter(import_onnx(self.model(), dims=self.dims))

    def takes(self, feeds):
        """Whether both runtimes take these sizes. ONNX Runtime also pools with a window that overhangs the image."""
        if expected(self.model(), feeds) is None:
            return False
        try:
            self._interpreter.bind(list(feeds.values()))
        except SizeError:
            return False
        return True

    def trials(self, seed):
        """Lengths to run at: the greatest, then the least, the drawn ones, and two mixtures."""
        rng, choices = np.random.default_rng(seed), {n: [n, *others] for n, others in self.lengths.items()}
        pickers = [max, min, lambda options: options[0], rng.choice, rng.choice]
        return [{length: int(pick(options)) for length, options in choices.items()} for pick in pickers]


def _keeping(shape, operand_shape):
    """A Reshape's shape, with 0 for each leading size that stays as it is."""
    shape = shape.copy()
    for axis, (new, old) in enumerate(zip(shape.tolist(), operand_shape, strict=False)):
        if new != old:
            break
        shape[axis] = 0
    return shape


def expected(model, feeds):
    """ONNX Runtime's outputs, or None if it refuses these sizes or gives an empty output."""
    try:
        outputs = onnxruntime_outputs(model, feeds)
    except Exception:
        return None
    return outputs if all(output.size for output in outputs) else None


def check_open_case(case, target, seed):
    """Compile once for ranges of sizes, and compare with ONNX Runtime at several."""
    opened = OpenCase(case, seed)
    proto, options = opened.model(), {}
    if case.is_calibrated:
        samples = [opened.feeds(lengths) for lengths in opened.trials(seed)]
        options = {"calibration": [feeds for feeds in samples if opened.takes(feeds)], "precision": "int8"}
    model = afe.compile(proto, target=target, dims=opened.dims, **options)
    for lengths in opened.trials(seed):
        feeds, where = opened.feeds(lengths), f"with {opened.dims} at {lengths}"
        if (outputs := expected(proto, feeds)) is None:
            with suppress(afe.AfeError):  # It may refuse or answer, but must not crash.
                run_on_nans(model, feeds)
            continue
        try:
            interpreted, results = model.interpret(feeds), run_on_nans(model, feeds)
        except SizeError:
            may_broadcast = 1 in lengths.values() or _has_open_axis_of_one(opened, feeds)
            if not may_broadcast and _is_right_when_fixed(case, proto, feeds, outputs):
                raise
            continue
        if case.is_calibrated:
            assert_close(results, interpreted, tolerance=0)
            assert [result.shape for result in results] == [output.shape for output in outputs]
            continue
        for engine, found in (("the interpreter", interpreted), ("native code", results)):
            if difference := _difference(case, found, outputs):
                # Other sizes may bring cases that ONNX leaves undefined, such as a window that sees only padding.
                assert not _is_right_when_fixed(case, proto, feeds, outputs), f"{engine} {where}: {difference}"


def _difference(case, results, outputs):
    """How the results are wrong, if they are. The drawn slack is widened, as sums may be longer."""
    for value, result, output in zip(case.outputs, results, outputs, strict=True):
        if (result.shape, result.dtype) != (output.shape, output.dtype):
            return f"{value.name} is {result.dtype}{result.shape}, not {output.dtype}{output.shape}"
        growth = max(1, float(np.abs(output.astype(np.float64)).max()) / (value.magnitude or 1))
        allowed = value.slack * MOST_GROWTH * growth
        is_close = np.isclose(result, output, 0, allowed, equal_nan=True) if allowed else result == output
        if not np.all(is_close):
            return (
                f"{value.name} has {result[~is_close][:4]} for {output[~is_close][:4]}, in {np.sum(~is_close)} places"
            )
    return None


def _is_right_when_fixed(case, proto, feeds, outputs):
    """Whether the interpreter agrees with ONNX Runtime on the model with these sizes fixed."""
    try:
        module = import_onnx(proto, shapes={name: array.shape for name, array in feeds.items()})
        return _difference(case, interpret(module, list(feeds.values())), outputs) is None
    except afe.AfeError:
        return False


def _has_open_axis_of_one(opened, feeds):
    """Whether some axis is 1 at these sizes, but not at all others. It is refused if it meets a longer one."""
    probe, names = opened.model(), [value.name for value in opened.case.computed()]
    del probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=name) for name in names)
    other_lengths = [{}, *({drawn: n} for drawn, others in opened.lengths.items() for n in others)]
    here = onnxruntime_outputs(probe, feeds)
    for lengths in other_lengths:
        for array, other in zip(here, onnxruntime_outputs(probe, opened.feeds(lengths)), strict=True):
            if any(size == 1 != other_size for size, other_size in zip(array.shape, other.shape, strict=False)):
                return True
    return False
