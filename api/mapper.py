"""Mapping a whole model onto an accelerator."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..algebra.layer import Layer
from ..errors import AfeError, InputError, MappingError, TargetError
from ..mapping.accelerator.cost.zigzag import unread_fields
from ..mapping.accelerator.files import MappingFile, read_mapping_file
from ..mapping.accelerator.fitting import fit_accelerator
from ..mapping.accelerator.search import MappedLayer, Mapper, Options
from ..mapping.accelerator.workload import is_workload_file, read_workload
from ..targets.accelerator import Accelerator
from ..targets.target import Target, load_target
from .model_mapping import ModelMapping, Unmapped

if TYPE_CHECKING:
    from onnx import ModelProto

    from .layers import Int8Graph

__all__ = ["ModelMapping", "Unmapped", "map_layers", "map_model"]

PathLike = str | os.PathLike[str]
Progress = Callable[[str], None]
"""Is told the name of each layer that is searched, perhaps more than once."""


@dataclass(frozen=True)
class MappingJob:
    """What is needed of a model to map it onto any target. It can be sent to another process."""

    layers: Sequence[Layer]
    """The products, in isolation."""
    warnings: Sequence[str] = ()
    graph: Int8Graph | None = None
    """With this, the compiler's stages are mapped in place of the isolated layers."""

    def run(
        self, target: Target, file: MappingFile | None, options: Options, progress: Progress | None = None
    ) -> ModelMapping:
        warnings, result = list(self.warnings), None
        if self.graph is not None:
            from .compiled_mapping import map_as_compiled

            try:
                result = map_as_compiled(self.graph, target, file or MappingFile({}), options, progress)
            except AfeError as error:
                if file and file.states_fusion:  # Isolated products would say nothing of what was asked.
                    raise
                warnings.append(_in_isolation(f"the compiler would build nothing for {target.name}: {error}"))
        result = result or map_layers(self.layers, target, file, options, progress)
        return replace(result, warnings=(*warnings, *result.warnings))


def _in_isolation(reason: str) -> str:
    return f"each product is mapped in isolation, as {reason}"


def read_job(
    model: PathLike | ModelProto,
    targets: Sequence[Target],
    options: Options,
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    batch_size: int | None,
    isolated: bool,
) -> MappingJob:
    """Read an ONNX model, IR text or a ZigZag workload, for targets like these in having a vector unit or none."""
    if isinstance(model, str | os.PathLike) and is_workload_file(model):
        if shapes or dims or batch_size:
            raise InputError("a workload file has fixed sizes: leave out --shape, --dim and --batch-size")
        return MappingJob(read_workload(model, options.cost_model))
    from .layers import ImportedModel  # which imports onnx and xDSL

    for_compiler = options.cost_model == "executable" and not isolated
    imported = ImportedModel(model, shapes, dims, batch_size, for_compiler=for_compiler)
    graph = imported.int8_graph(targets) if for_compiler else None
    if isinstance(graph, str):
        return MappingJob(imported.layers, [*imported.notices, _in_isolation(graph)])
    return MappingJob(imported.layers, imported.notices, graph)


def map_model(
    model: PathLike | ModelProto,
    target: PathLike | Target = "mlsoc",
    mapping: PathLike | None = None,
    options: Options | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
    isolated: bool = False,
) -> ModelMapping:
    """Map the layers that the compiler puts on the accelerator. A layer that has no mapping is reported, not raised.

    With `isolated`, or the zigzag cost model, each product is mapped alone, from the top memory and back to it.
    """
    target, options = accelerator_target(target), options or Options()
    file = None if mapping is None else read_mapping_file(mapping)
    return read_job(model, [target], options, shapes, dims, batch_size, isolated).run(target, file, options)


def accelerator_target(name_or_path: PathLike | Target) -> Target:
    """Load a target, and refuse one that has no accelerator."""
    target = load_target(name_or_path)
    _accelerator_of(target)
    return target


def map_layers(
    layers: Sequence[Layer],
    target: Target,
    file: MappingFile | None,
    options: Options,
    progress: Progress | None = None,
) -> ModelMapping:
    """Map each of some layers in isolation."""
    accelerator, start = _accelerator_of(target), time.perf_counter()
    file = (file or MappingFile({})).for_cost_model(options.cost_model)
    mapper, results = Mapper(accelerator, options), list[MappedLayer | Unmapped]()
    for layer in layers:
        if progress is not None:
            progress(layer.name)
        try:
            results.append(mapper.map(layer, file.request(layer)))
        except MappingError as error:
            results.append(Unmapped(layer, str(error)))
    seconds = time.perf_counter() - start
    changes = fit_accelerator(accelerator)[1] if options.cost_model == "executable" else unread_fields(accelerator)
    warnings = (*changes, *file.warnings(layers), *mapper.warnings)
    return ModelMapping(target.name, accelerator, options, tuple(results), seconds, warnings)


def _accelerator_of(target: Target) -> Accelerator:
    if target.accelerator is None:
        raise TargetError(f"target {target.name} has no accelerator to map onto; give mlsoc, or a hardware YAML file")
    return target.accelerator
