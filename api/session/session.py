"""`afe.InferenceSession`: ONNX Runtime's session, which compiles its model for the shapes that it is given."""

import os
import threading
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, MappingError, ModelError, SizeError
from ...runtime.feeds import Feeds, ordered
from ...runtime.manifest import OPEN_SIZE, TensorSpec
from ...runtime.model import Model, thread_count
from ...runtime.sizes import Shape
from .interface import ModelMetadata, NodeArg
from .options import PROVIDER, SessionOptions
from .plans import FIRST_DATA_BOUND, Plan, exactly, including, plans_for, with_room
from .store import LOG, ModelStore

KEPT_EXCEPTIONS = 16
"""The most packages that a session keeps for single shapes, besides the one with ranges."""

Provider = str | tuple[str, dict[str, Any]]


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes. It may be used from several threads.

    It compiles at the first run, and again when a size passes its bound. `sess_options` may be afe's or ONNX Runtime's.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[dict[str, Any]] | None = None,
        threads: int | None = None,
        **settings: object,
    ):
        self._options = sess_options or SessionOptions()
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InputError(
                f"sess_options must be a SessionOptions, not {sess_options!r}. Pass providers as providers=[...]"
            )
        self._threads = thread_count(self._options.intra_op_num_threads or None if threads is None else threads)
        fixed_dims: dict[str, int] = getattr(self._options, "fixed_dims", {})
        self._store = ModelStore(path_or_bytes, fixed_dims)
        self._inputs = [_with_fixed(input, fixed_dims) for input in self._store.interface.inputs]
        self._outputs = [_with_fixed(output, fixed_dims) for output in self._store.interface.outputs]
        self._models: dict[Plan, Model] = {}
        self._recent: tuple[list[Shape], Model] | None = None
        """The shapes of the last run that gave all the outputs, and the model that served it."""
        self._compiling = threading.RLock()
        if others := [input for input in self._inputs if input.dtype is None]:
            raise ModelError(f"input {others[0].name!r} is a {others[0].type}, but afe takes only tensors")
        self.set_providers(providers)

    def get_inputs(self) -> list[NodeArg]:
        return deepcopy(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None, as initializers are compiled into the kernels' weights."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._store.interface.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Sequence[Provider] | None = None, provider_options: object = None) -> None:
        """The model runs on the processor whatever is asked for. Asking for another provider gives a warning."""
        listed = [providers] if isinstance(providers, str) else providers or ()
        names = [str(provider[0] if isinstance(provider, tuple) else provider) for provider in listed]
        if others := [name for name in names if name != PROVIDER]:
            LOG.warning("afe runs %s on the processor, and not with %s", self._store.name, " or ".join(others))

    def disable_fallback(self) -> None:
        """Does nothing, as there is no other provider to fall back to."""

    def enable_fallback(self) -> None:
        """Does nothing, as there is no other provider to fall back to."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: object = None
    ) -> list[NDArray[Any]]:
        """Compute the named outputs, or all of them, in order."""
        if output_names is None and (recent := self._recent) is not None and recent[0] == self._shapes(input_feed):
            try:  # `suppress` would take a tenth of a small model's run.
                return recent[1].run(input_feed)
            except SizeError:
                self._recent = None
        names = self._checked_outputs(output_names)
        shapes = self._shapes(input_feed)
        plan = self._covering(shapes) or self._widen(input_feed, shapes)
        while True:
            model = self._model(plan)
            try:
                results = model.named_results(input_feed)
                if output_names is None and list(results) == names:
                    self._recent = shapes, model
                return [results[name] for name in names]
            except SizeError as error:
                plan = self._after(error, plan, model, shapes)

    def _checked_outputs(self, names: Sequence[str] | None) -> Sequence[str]:
        types = {output.name: output.type for output in self._outputs}
        if isinstance(names, str) or not hasattr(names or (), "__len__"):
            raise InputError(f"the outputs must be a list of names, or None for all, not {names!r}")
        for name in names or types:
            if name not in types:
                raise InputError(f"there is no output named {name!r}. The model gives {list(types)}")
            if not types[name].startswith("tensor"):
                raise ModelError(f"output {name!r} is a {types[name]}, but afe gives only tensors. Name the others")
        return names or list(types)

    def _shapes(self, feeds: Feeds) -> list[Shape]:
        try:
            values: list[Any] = [feeds[input.name] for input in self._inputs]
            return [value.shape if value.__class__ is np.ndarray else np.shape(value) for value in values]
        except (LookupError, TypeError, ValueError):
            return [array.shape for array in self._conformed(feeds)]

    def _conformed(self, feeds: Feeds) -> list[NDArray[Any]]:
        """The feeds in order. Raises `InputError` unless they have the types and the sizes that the file fixes."""
        tensors: list[TensorSpec] = []
        for input in self._inputs:
            shape = tuple(size if isinstance(size, int) else OPEN_SIZE for size in input.shape)
            if not input.is_ranked and hasattr(feeds, "keys") and input.name in feeds:
                shape = (OPEN_SIZE,) * np.ndim(feeds[input.name])
            tensors.append(TensorSpec(input.name, shape, str(input.dtype)))
        return ordered(tensors, feeds)

    def _covering(self, shapes: Sequence[Shape]) -> Plan | None:
        return next((plan for plan in self._store.plans if plan.covers(shapes)), None)

    def _model(self, plan: Plan) -> Model:
        if (model := self._models.get(plan)) is not None:
            return model
        with self._compiling:
            if plan not in self._models:
                self._models[plan] = self._store.model_for(plan, self._threads)
            return self._models[plan]

    def _widen(self, feeds: Feeds, shapes: Sequence[Shape]) -> Plan:
        """Compile for shapes that no plan covers."""
        self._conformed(feeds)
        with self._compiling:
            if plan := self._covering(shapes):  # Another thread has done it meanwhile.
                return plan
            data_bound = max((plan.data_bound for plan in self._store.plans), default=FIRST_DATA_BOUND)
            *wishes, last = plans_for(self._inputs, including(self._store.seen, shapes), shapes, data_bound)
            for plan in wishes:
                try:
                    return self._adopt(plan, shapes)
                except (ModelError, MappingError) as error:
                    LOG.info("afe tries narrower bounds, as %s", error)
            return self._adopt(last, shapes)

    def _after(self, error: SizeError, plan: Plan, model: Model, shapes: Sequence[Shape]) -> Plan:
        """The plan to try after one has refused a run's sizes. Raises the error again if none could do better."""
        limits = {dim.name: dim.high for dim in model.manifest.variables}
        if error.dim is not None and error.value is not None and error.value > limits[error.dim]:
            better = replace(plan, data_bound=max(plan.data_bound, with_room(error.value)))
        else:
            # Ranges assume that axes which meet are equal. With fixed sizes, one of them may also be 1.
            better = Plan(exactly(shapes), plan.data_bound, is_exception=True)
        if (better.ranges, better.data_bound) == (plan.ranges, plan.data_bound):
            raise error
        try:
            return self._adopt(better, shapes)
        except ModelError:
            raise error from None

    def _adopt(self, plan: Plan, shapes: Sequence[Shape]) -> Plan:
        """Compile a plan, and drop those that it replaces. Exceptions come first, as the others may cover them."""
        with self._compiling:
            self._model(plan)
            self._recent = None
            plans = [plan, *(other for other in self._store.plans if other.ranges != plan.ranges)]
            exceptions = [other for other in plans if other.is_exception][:KEPT_EXCEPTIONS]
            ranged = [other for other in plans if not other.is_exception][:1]
            self._store.remember(including(self._store.seen, shapes), [*exceptions, *ranged])
            self._models = {other: model for other, model in self._models.items() if other in self._store.plans}
        return plan


def _with_fixed(value: NodeArg, dims: dict[str, int]) -> NodeArg:
    return replace(value, shape=[dims.get(size, size) if isinstance(size, str) else size for size in value.shape])
