"""Comparing a compiled model with an independent runtime, and finding the node and the pass that part from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from ...dialects.common.module import input_names, main_function, output_names
from ...dialects.common.tensors import sizes_of
from ...errors import AfeError, ModelError
from ...frontends.onnx.structure import given_names, needed_nodes, node_name, reads
from ...runtime.arrays import Arrays, example_feeds
from ...runtime.interpreter import interpret
from ...runtime.manifest import TensorSpec
from ...runtime.model import Model
from ...runtime.sizes import sizes_in, sizes_text
from ..compile import Progress, compile
from ..origin import PLACING_OPTIONS, QUANTIZE_OPTIONS, quantize_options
from ..quantize import quantize
from .dump import compile_part
from .reference import Comparison, Expectation, Reference, by_samples, load_whole

BUILD = "build"
"""What follows the passes: printing the C, compiling it and running it."""
_HEIGHTS = (1, 0, 0.5)
"""Where in their ranges run-time sizes are tried. The least follows the greatest, and meets what that left behind."""
_OP_BUDGET = 500_000
"""Loops are interpreted an op at a time, so only small ones can be."""


@dataclass(frozen=True)
class Culprit:
    """The first node whose result is wrong."""

    node: str
    operator: str
    comparison: Comparison
    passes: tuple[str, ...]
    """The pass after which the node is wrong; or several that follow each other, if they could not be told apart."""


@dataclass(frozen=True)
class Verdict:
    """How each output compares with that of the runtime named `reference`."""

    reference: str
    outputs: tuple[Comparison, ...]
    culprit: Culprit | None
    notices: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


def verify(
    path: str | os.PathLike[str],
    given_feeds: Callable[[Sequence[TensorSpec]], Arrays] = lambda inputs: {},
    tolerance: float | None = None,
    progress: Progress = lambda activity, fraction: None,
    seed: int = 0,
    **options: Any,
) -> Verdict:
    """Compile a model, with the `options` of `afe.compile`, and compare its outputs with another runtime's.

    Inputs that `given_feeds` leaves out are random. Run-time sizes that it leaves open take several values.
    """
    if os.fspath(path).lower().endswith(".mlir"):
        raise ModelError(f"{path} is IR, which no other runtime reads. Give the ONNX model")
    if options.get("frame"):
        raise ModelError("the ONNX model has no preprocessing to compare with. Verify it without --frame")
    model = compile(path, progress=progress, **options)
    notices = list(model.manifest.notices)
    if options.get("calibration") is None:
        proto = load_whole(Path(path))
    else:
        # The reference runs the same integers, so that the loss from quantizing is not taken for a fault.
        proto = quantize(path, **quantize_options(options)).to_onnx()
        applied = QUANTIZE_OPTIONS - PLACING_OPTIONS - {"batch_size"}  # the quantized model keeps the file's own batch
        options = {name: value for name, value in options.items() if name not in applied}
        notices.append("the reference runs the quantized model; `afe quantize` shows what quantizing loses")
    if not model.runs_here:
        notices.append(f"this processor cannot run {model.manifest.instruction_set}, so only the IR is checked")

    progress("compare", None)
    reference, trials = Reference(proto, tolerance), _trials(model, given_feeds(model.inputs), seed)
    outputs, culprit = (), None
    for sizes, feeds in trials.items():
        outputs, culprit = _explain(model, _CulpritSearch(reference, feeds, options, progress), notices)
        is_right = all(output.passed for output in outputs)
        if sizes:
            notices.append(f"the outputs {'agree' if is_right else 'differ'} at {sizes}")
        if not is_right:
            break
    return Verdict(reference.name, outputs, culprit, tuple(dict.fromkeys(notices)))


def _trials(model: Model, given: Arrays, seed: int) -> dict[str, Arrays]:
    """The feeds to compare on, by the text of their run-time sizes. A model without any has one trial."""
    trials: dict[str, Arrays] = {}
    for height in _HEIGHTS if model.manifest.input_dims else _HEIGHTS[:1]:
        feeds = example_feeds(model.manifest, given, seed=seed, height=height)
        trials[sizes_text(sizes_in(model.manifest, {name: array.shape for name, array in feeds.items()}))] = feeds
    return trials


def _explain(
    model: Model, search: "_CulpritSearch", notices: list[str]
) -> tuple[tuple[Comparison, ...], Culprit | None]:
    """Compare the outputs for one set of feeds, and trace a mismatch. `notices` gets what the user should know."""
    feeds = search.feeds
    results = _run(model, feeds)
    expectation = search.reference.expect(list(results), feeds)
    outputs, culprit = expectation.compare(results), None
    if others := [name for name in results if name not in expectation.arrays]:
        notices.append(f"{search.reference.name} gives no tensor for {', '.join(others)}, so that is not compared")
    wrong = {output.name for output in outputs if not output.passed}
    if wrong and search.options.get("weights"):
        notices.append("the reference has the model's own weights, so the difference is what --weights costs")
    elif wrong:
        notices += [
            f"the model amplifies rounding, so the mismatch in {own.name} may be no fault: with the inputs' last bits "
            f"changed, {search.reference.name} is {own.error:.2g} away from itself. Try real inputs, or --tolerance"
            for own in search.reference.unsteady(expectation, feeds)
            if own.name in wrong
        ]
        culprit = search.culprit(list(results))
    return outputs, culprit


def _run(model: Model, feeds: Arrays) -> Arrays:
    """The model's results by name. One that is cut short may need only some of the feeds."""
    needed = {tensor.name: feeds[tensor.name] for tensor in model.inputs if tensor.name in feeds}
    return model.named_results(needed, interpret=not model.runs_here)


class _TooLong(Exception):
    """The interpreter has used up its budget of ops."""


@dataclass(frozen=True)
class _CulpritSearch:
    """Finds the first wrong node by compiling ever shorter beginnings of the model.

    Making every tensor an output would be quicker, but would stop the fusion and the reuse of memory that are
    likeliest to be at fault.
    """

    reference: Reference
    feeds: Arrays
    options: Mapping[str, Any]
    progress: Progress

    def culprit(self, outputs: Sequence[str]) -> Culprit | None:
        """Bisects the nodes that the outputs need. None if the mismatch does not come back."""
        graph = self.reference.model.graph
        nodes = needed_nodes(graph.node, outputs, given_names(graph))

        def frontier(count: int) -> list[str]:
            """The tensors that the first `count` nodes hand to the rest."""
            wanted = {*outputs, *(name for node in nodes[count:] for name in reads(node))}
            return [name for node in nodes[:count] for name in node.output if name in wanted]

        right, wrong = 0, len(nodes)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            self.progress(f"look for the first wrong node among {wrong - right}", None)
            if self._faults(self.reference.expect(frontier(middle), self.feeds)):
                wrong = middle
            else:
                right = middle
        expectation = self.reference.expect(frontier(wrong), self.feeds)
        faults = self._faults(expectation)
        if not faults:
            return None
        # A node can also spoil an earlier node's result, by writing over it.
        node = nodes[wrong - 1]
        fault = next((fault for fault in faults if fault.name in node.output), faults[0])
        return Culprit(node_name(node), node.op_type, fault, self._passes(expectation))

    def _compile(self, expectation: Expectation, **hooks: Any) -> Model:
        return compile_part(self.reference.model, list(expectation.arrays), **self.options, **hooks)

    def _faults(self, expectation: Expectation) -> list[Comparison]:
        """Compile the model as far as the expected tensors, and return those that come out wrong."""
        if not expectation.arrays:
            return []
        return expectation.faults(_run(self._compile(expectation), self.feeds))

    def _passes(self, expectation: Expectation) -> tuple[str, ...]:
        """The passes since the IR was last seen to be right, up to the one after which it is seen to be wrong."""
        suspects: list[str] = []
        is_found = False

        def check(name: str, module: ModuleOp) -> None:
            nonlocal is_found
            if is_found:
                return
            self.progress(f"interpret after {name}", None)
            suspects.append(name)
            try:
                is_found = bool(expectation.faults(self._interpret(module)))
            except _TooLong:
                return
            except AfeError:
                is_found = True
            if not is_found:
                suspects.clear()

        self._compile(expectation, after=check)
        return tuple(suspects) if is_found else (*suspects, BUILD)

    def _interpret(self, module: ModuleOp) -> Arrays:
        """The module's results by name. Raises `_TooLong` if they take too many ops."""
        ops_left = _OP_BUDGET

        def count(op: Operation, results: Sequence[Any]) -> None:
            nonlocal ops_left
            ops_left -= 1
            if ops_left < 0:
                raise _TooLong

        def run(feeds: Arrays) -> Arrays:
            results = interpret(module, [feeds[name] for name in names], count)
            return dict(zip(output_names(module), results, strict=True))

        names, shapes = input_names(module), map(sizes_of, main_function(module).args)
        batch_sizes = {
            name: shape[0] for name, shape in zip(names, shapes, strict=True) if shape and isinstance(shape[0], int)
        }
        return by_samples(run, batch_sizes, self.feeds)
