"""Editing an exported decoder so that it takes token ids alone, and gives the logits of the last.

Exporters leave it to their caller to make the mask and the positions, and to carry the caches from run to run. For one
sequence without padding, the first two follow from the sizes. The caches become state.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ...errors import ModelError
from .protos import subgraphs
from .signature import Dimension, declared_shape, real_inputs

IDS, LOGITS, ENCODED = "input_ids", "logits", "encoder_hidden_states"
TOKENS, PAST, SOURCE = "tokens", "past", "source"
"""The dims of the new tokens, of those in the caches, and of an encoder's input."""
ENCODED_LENGTH, ATTENDED_LENGTH = "encoded", "attended"
"""The dims of an encoder's result and of the caches that are made from it, if their length is open."""

_MASK, _POSITIONS, _BRANCH = "attention_mask", "position_ids", "use_cache_branch"
_ROTATING = {"GroupQueryAttention", "RotaryEmbedding"}
_TOKEN_AXIS = -2
_END = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Cache:
    """An input that an output of the run before feeds."""

    output: str
    shape: list[Dimension]

    @property
    def is_of_encoder(self) -> bool:
        """Whether it is made once, from an encoder's result."""
        return "encoder" in self.output.split(".")


def find_caches(graph: GraphProto, head_size: int | None, frames: int | None) -> dict[str, Cache]:
    """The caches by their inputs' names. `frames` is the length of an encoder's result, if that is fixed."""
    caches: dict[str, Cache] = {}
    for input in real_inputs(graph):
        if not input.name.startswith("past"):
            continue
        output = input.name.replace("past_key_values", "present", 1).replace("past", "present", 1)
        shape = declared_shape(input) or []
        cache = caches[input.name] = Cache(output, shape)
        if len(shape) < 3:
            raise ModelError(f"the cache {input.name!r} has the shape {shape}, but needs an axis of tokens")
        if isinstance(shape[-1], str) and head_size is not None:
            shape[-1] = head_size
        if isinstance(shape[_TOKEN_AXIS], str):
            shape[_TOKEN_AXIS] = (frames or ATTENDED_LENGTH) if cache.is_of_encoder else PAST
        batch = next((axis for axis, size in enumerate(shape[:_TOKEN_AXIS]) if isinstance(size, str)), None)
        if batch is not None:
            shape[batch] = 1
    if not any(PAST in cache.shape for cache in caches.values()):
        raise ModelError(
            "the model has no cache of keys and values, such as an input 'past_key_values.0.key' of open length. "
            "Export it with one: optimum's tasks for that end in -with-past"
        )
    return caches


def vocabulary_of(graph: GraphProto, configured: int | None) -> int:
    """The number of ids: that of the logits, if the file gives it."""
    shapes = [declared_shape(output) for output in graph.output if output.name == LOGITS]
    for size in (*(shape[-1] for shape in shapes if shape), configured):
        if isinstance(size, int):
            return size
    raise ModelError(f"the model has no output {LOGITS!r} of a known size: export one that generates text")


def has_branches(graph: GraphProto) -> bool:
    """Whether it holds two decoders, of which one starts a text and the other goes on with it."""
    return any(input.name == _BRANCH for input in graph.input)


def edit_decoder(
    model: ModelProto, caches: Mapping[str, Cache], vocabulary: int, frames: int | None, has_past: bool
) -> None:
    """Change a decoder in place. Without `has_past` it starts a text, and does not read its caches."""
    graph = model.graph
    inputs = {input.name: input for input in real_inputs(graph)}
    if IDS not in inputs or all(output.name != LOGITS for output in graph.output):
        raise ModelError(f"a language model needs an input {IDS!r} and an output {LOGITS!r}: export one that generates")
    edit = _Editor(graph)
    ids, logits = edit.renamed(IDS), edit.renamed(LOGITS)
    tokens = edit.size(IDS, 1)
    past = edit.constant(0)
    if has_past:
        past = edit.size(next(name for name, cache in caches.items() if PAST in cache.shape), _TOKEN_AXIS)
    total = edit.node("Add", past, tokens)

    edit.replace(inputs.pop(IDS), edit.checked_ids(vocabulary), ids)
    graph.input.insert(0, helper.make_tensor_value_info(IDS, TensorProto.INT64, [1, TOKENS]))
    for name, input in inputs.items():
        if name in caches and has_past:
            _set_shape(input, caches[name].shape)
        elif name in caches:
            graph.input.remove(input)
        elif name == ENCODED:
            _set_shape(input, [1, frames or ENCODED_LENGTH, *(declared_shape(input) or [])[2:]])
        elif name == _MASK:
            edit.replace(input, edit.ones(total))
        elif name == f"encoder_{_MASK}":
            attended = [name for name, cache in caches.items() if cache.is_of_encoder and has_past]
            edit.replace(input, edit.ones(edit.size([*attended, ENCODED][0], _TOKEN_AXIS)))
        elif name in (_POSITIONS, "cache_position"):
            positions = edit.node("Range", past, total, edit.constant(1))
            shape = [1, -1] if name == _POSITIONS else [-1]
            edit.replace(input, edit.node("Reshape", positions, edit.constant(shape)))
        elif name == _BRANCH:
            edit.replace(input, edit.constant([has_past]))
        else:
            raise ModelError(
                f"afe cannot make the decoder's input {name!r}. Compile its .onnx file without --context, "
                "tie its caches with --state, and feed that input yourself"
            )
    last = [edit.constant([bound]) for bound in (-1, _END, 1)]
    edit.node("Slice", edit.node("Cast", logits, to=TensorProto.FLOAT), *last, output=LOGITS)
    graph.output.append(ValueInfoProto(name=LOGITS))


def fit_rotary_tables(graph: GraphProto, context: int) -> None:
    """Give one length to the tables of angles that an If chooses between, so that it has kernels.

    A model may change its angles once a text outgrows its first table. So no run reads past the end of either.
    """
    readers: dict[str, set[str]] = defaultdict(set)
    for node in graph.node:
        for name in node.input:
            readers[name].add(node.op_type)
    for node in graph.node:
        if node.op_type != "If" or not all(readers[name] and readers[name] <= _ROTATING for name in node.output):
            continue
        sources = [source for branch in subgraphs(node) for source in branch.node]
        tables = [each.t for source in sources if source.op_type == "Constant" for each in source.attribute]
        is_plain = all(len(table.dims) == 2 and table.data_location != TensorProto.EXTERNAL for table in tables)
        if is_plain and len(tables) == len(sources):
            for table in tables:
                rows = numpy_helper.to_array(table)[:context]
                table.CopyFrom(numpy_helper.from_array(np.pad(rows, [(0, context - len(rows)), (0, 0)]), table.name))


def edit_encoder(model: ModelProto) -> int | None:
    """Change an encoder in place, to take one sequence. Returns the length of its result, if that is fixed."""
    graph = model.graph
    masks = [input for input in real_inputs(graph) if input.name == _MASK]
    others = [input for input in real_inputs(graph) if input.name != _MASK]
    if not others or not graph.output:
        raise ModelError("the encoder has no input or no output: export the model again")
    for input in others:
        _, *sizes = declared_shape(input) or [1]
        _set_shape(input, [1, *(SOURCE if isinstance(size, str) else size for size in sizes)])
    edit = _Editor(graph)
    for mask in masks:
        edit.replace(mask, edit.ones(edit.size(others[0].name, 1)))
    frames = (declared_shape(graph.output[0]) or [])[1:2]
    return frames[0] if frames and isinstance(frames[0], int) else None


def _set_shape(input: ValueInfoProto, shape: Sequence[Dimension]) -> None:
    input.type.CopyFrom(helper.make_tensor_type_proto(input.type.tensor_type.elem_type, list(shape)))


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


class _Editor:
    """Adds nodes to a graph. The importer sorts them."""

    def __init__(self, graph: GraphProto):
        self.graph = graph

    def node(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"afe/{operator}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def constant(self, value: int | Sequence[int]) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.array(value)))

    def size(self, tensor: str, axis: int) -> str:
        return self.node("Gather", self.node("Shape", tensor), self.constant(axis))

    def ones(self, length: str) -> str:
        """A mask of one row."""
        shape = self.node("Concat", self.constant([1]), self.node("Reshape", length, self.constant([1])), axis=0)
        return self.node("Expand", self.constant(1), shape)

    def checked_ids(self, vocabulary: int) -> str:
        """The ids, by way of a lookup that fails for one outside the vocabulary. An embedding's own may not."""
        zero, last = self.constant(0), self.constant(vocabulary - 1)
        is_outside = self.node("Or", self.node("Less", IDS, zero), self.node("Less", last, IDS))
        name = f"the check that each id is in the vocabulary, 0 to {vocabulary - 1}"
        nothing = self.node(
            "Gather", self.constant([0]), self.node("Cast", is_outside, to=TensorProto.INT64), output=name
        )
        return self.node("Add", IDS, nothing)

    def replace(self, input: ValueInfoProto, value: str, name: str = "") -> None:
        """Compute what was an input."""
        self.node("Cast", value, output=name or input.name, to=input.type.tensor_type.elem_type)
        self.graph.input.remove(input)

    def renamed(self, name: str) -> str:
        """Free a tensor's name, in nodes and outputs at every depth. Returns its new one."""
        new = f"afe/{name}"
        for graph in _graphs(self.graph):
            for names in [each for node in graph.node for each in (node.input, node.output) if name in each]:
                names[:] = [new if other == name else other for other in names]
            for output in graph.output:
                if output.name == name:
                    output.name = new
        return new
