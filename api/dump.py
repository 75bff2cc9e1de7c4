"""The values of a package's intermediate tensors."""

from collections.abc import Sequence
from pathlib import Path

from ..dialects.module import target_of
from ..dialects.text import parse_module
from ..frontends.onnx.loading import load_model
from ..frontends.onnx.structure import node_name
from ..runtime.model import Model
from .compile import compile
from .origin import find_origin


def cut_at(model: Model, names: Sequence[str], source: Path | None = None) -> Model:
    """A model whose outputs are the named ONNX tensors, or those of the named nodes.

    It is compiled afresh, since the package has fused many tensors away and keeps others in layouts of its own.
    """
    origin = find_origin(model.manifest, source)
    nodes = load_model(origin.path).graph.node
    tensors = {name for node in nodes for name in node.output}
    results = {node_name(node): list(filter(None, node.output)) for node in nodes}
    outputs = [tensor for name in names for tensor in ([name] if name in tensors else results.get(name, [name]))]
    options = {**origin.options, "outputs": list(dict.fromkeys(outputs)), "max_memory": None}
    return compile(origin.path, target_of(parse_module(model.package.ir)), threads=model.threads, **options)
