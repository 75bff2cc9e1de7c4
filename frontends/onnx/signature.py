"""Fixing the shapes of a model's inputs, and choosing its outputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from ...algebra.sizes import OpenSize, Size, greatest, least
from ...errors import ModelError
from .context import check
from .dims import Dims, Range
from .element_types import element_type_of
from .limits import check_shape
from .values import ValueType

Dimension = int | str
"""A size, or the name of an open one, which may be empty."""
Given = int | Range
"""What the user says of an axis: its size, or the range of its sizes."""

_A_RANGE = "a pair of the least and the greatest"
_NAMES_LISTED = 10
"""A message lists up to this many names in full. Of more, it shows those closest to the one that was asked for."""
_NAMES_COMPARED = 5000
_NAMES_SUGGESTED = 5
_LEAST_SIMILARITY = 0.3


def real_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that take a feed. An initializer stays a constant even if it is listed as an input."""
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {sparse.values.name for sparse in graph.sparse_initializer}
    return [input for input in graph.input if input.name not in constants]


def declared_shape(input: ValueInfoProto) -> list[Dimension] | None:
    """The shape as the file gives it, if it does."""
    tensor = input.type.tensor_type
    return list(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dimension(size: TensorShapeProto.Dimension) -> Dimension:
    if size.HasField("dim_value") and size.dim_value >= 0:
        return size.dim_value
    # Exporters also write these for an open size, and unrelated sizes then share that name.
    return "" if size.dim_param in ("?", "-1", "None") else str(size.dim_param)


def _with_sizes(shape: Sequence[Dimension], sizes: Mapping[str, Size]) -> list[Size | str]:
    """The shape, with a size in place of each name that has one."""
    return [sizes.get(size, size) if isinstance(size, str) else size for size in shape]


def _require_among(name: str, known: Collection[str], what: str) -> None:
    """Refuse a name that the user gave and the model lacks."""
    if name in known:
        return
    near = list(known)
    if len(near) > _NAMES_LISTED:
        near = get_close_matches(str(name), near[-_NAMES_COMPARED:], n=_NAMES_SUGGESTED, cutoff=_LEAST_SIMILARITY)
    raise ModelError(f"the model has no {what} named {name!r}; it has {', '.join(map(repr, near)) or 'none like it'}")


def _is_size(size: object) -> bool:
    return not isinstance(size, bool) and isinstance(size, Integral) and int(size) >= 0


def _range_of(given: Any) -> Range | None:
    """The least and the greatest value that a size or a pair allows. None if it is neither."""
    match given:
        case [low, high] if _is_size(low) and _is_size(high) and low <= high:
            return int(low), int(high)
        case _:
            return (int(given), int(given)) if _is_size(given) else None


def check_ties(graph: GraphProto, state: Mapping[str, str | None], constants: Mapping[str, object]) -> None:
    """Refuse state and constants that name what the graph does not have."""
    for option, given in (("state", state), ("constants", constants)):
        check(hasattr(given, "items"), f"{option} must be a dict by the names of inputs, not {given!r}")
    inputs = [input.name for input in real_inputs(graph)]
    for name in (*constants, *(name for name, output in state.items() if output is None)):
        _require_among(name, inputs, "input")
    if written := [output for output in state.values() if output is not None]:
        chosen_outputs(graph, written)


def chosen_outputs(graph: GraphProto, outputs: Sequence[str] | None) -> list[str]:
    """The names of the tensors that the user asks for, or else of the graph's own outputs."""
    if outputs is None:
        check(graph.output, "the model has no outputs: name some with --outputs")
        return [output.name for output in graph.output]
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    check(names, "the list of outputs is empty: name a tensor, or leave the option out")
    tensors = dict.fromkeys(tensor.name for tensor in (*graph.input, *graph.initializer))
    tensors |= dict.fromkeys(name for node in graph.node for name in node.output if name)
    for name in names:
        node = next((node for node in graph.node if node.name == name), None)
        if name not in tensors and node is not None:
            raise ModelError(f"{name!r} is a node, not a tensor; its outputs are {', '.join(map(repr, node.output))}")
        _require_among(name, tensors, "tensor")
    return names


class InputShapes:
    """The inputs' shapes, from the file and the user's options.

    A named dimension has one size in all inputs, so a shape given for one input also fixes the others.
    """

    def __init__(
        self,
        inputs: Sequence[ValueInfoProto],
        shapes: Mapping[str, Sequence[Given]],
        dims: Mapping[str, Given],
        batch_size: int | None,
        variables: Dims,
    ):
        self.declared = {input.name: declared_shape(input) for input in inputs}
        self.batch_size, self.variables = batch_size, variables
        self.notices: list[str] = []
        known_shapes = [shape for shape in self.declared.values() if shape is not None]
        self.named = dict.fromkeys(size for shape in known_shapes for size in shape if isinstance(size, str) and size)
        check(batch_size is None or (_is_size(batch_size) and batch_size), "the batch size must be a positive integer")
        bound = variables.default_bound
        check(bound is None or _is_size(bound), f"data_bound must be a whole number, not {bound!r}")
        self.sizes: dict[str, Size] = {}
        """The sizes of the named dimensions."""
        for name, given in dims.items():
            if (limits := _range_of(given)) is None:
                raise ModelError(f"dimension {name!r} must be a whole number or {_A_RANGE}, not {given!r}")
            if name in self.named or _is_size(given):
                _require_among(name, self.named, "open dimension")
                self.sizes[name] = self._size(name, limits)
            else:
                variables.given[name] = limits
        stated = dict(self.sizes)
        self.shapes = {name: self._learn(name, shape, stated) for name, shape in shapes.items()}
        self.inner = {size for shape in known_shapes for size in shape[1:] if size}
        """The dimensions that some input has after its first axis."""

    def _size(self, name: str, limits: Range) -> Size:
        low, high = limits
        return low if low == high else self.variables.new(name, low, high).size

    def _learn(self, name: str, shape: Sequence[Given], stated: Mapping[str, Size]) -> list[Size]:
        """Check the shape that the user gives an input, and note the sizes of the dimensions that it settles."""
        _require_among(name, self.declared, "input")
        ranges = [limits for limits in map(_range_of, shape) if limits] if hasattr(shape, "__len__") else None
        if ranges is None or len(ranges) != len(shape):
            raise ModelError(f"the shape of {name!r} must be a list of whole numbers, or {_A_RANGE}, not {shape!r}")
        declared = self.declared[name]
        if declared is None:
            declared = [""] * len(ranges)
        expected = _with_sizes(declared, stated)
        fits = len(ranges) == len(expected) and all(
            isinstance(old, str) or (least(old), greatest(old)) == new
            for old, new in zip(expected, ranges, strict=True)
        )
        asked = _format([low if low == high else f"{low}..{high}" for low, high in ranges])
        check(fits, f"input {name!r} is {_format(expected)}, so it cannot be {asked}: only open dimensions can be set")
        sizes: list[Size] = []
        for axis, (old, limits) in enumerate(zip(expected, ranges, strict=True)):
            if not isinstance(old, str):
                sizes.append(old)
                continue
            # Exporters give unrelated axes one name, so within a shape each keeps a range of its own.
            shared = self.sizes.get(old)
            if shared is not None and shared not in sizes and (least(shared), greatest(shared)) == limits:
                sizes.append(shared)
                continue
            sizes.append(self._size(old if old and shared is None else f"{name}_{axis}", limits))
            if old:
                self.sizes.setdefault(old, sizes[-1])
        return sizes

    def check_all_used(self) -> None:
        """Refuse a range whose name is neither that of an input's dimension nor that of a size that comes from data."""
        for name in self.variables.given:
            _require_among(name, [*self.named, *self.variables.found], "open dimension")

    def type_of(self, input: ValueInfoProto) -> ValueType:
        """The input's type, with every size fixed or bounded."""
        kind = str(input.type.WhichOneof("value") or "no_type").removesuffix("_type")
        check(kind == "tensor", f"its type is {kind!r}, but inputs must be tensors: export the model with tensors")
        dtype = element_type_of(input.type.tensor_type.elem_type)
        shape = self.shapes[input.name] if input.name in self.shapes else self._fixed(input.name)
        check_shape(shape, "it")
        return ValueType(dtype, tuple(shape))

    def _batch_axes(self, shape: Sequence[Dimension]) -> list[int]:
        """The axes that are named as a batch, or else the first, unless its dimension also stands further in."""
        named = [axis for axis, size in enumerate(shape) if re.fullmatch(r"(?i)batch[_ ]?(size)?", str(size))]
        if named:
            return named
        return [0] if shape and shape[0] not in self.inner else []

    def _fixed(self, name: str) -> list[Size]:
        """The shape of an input for which the user gives none."""
        declared = self.declared[name]
        if declared is None:
            raise ModelError(f"the model does not give its shape: set it with --shape {name}=AxBx...")
        shape = _with_sizes(declared, self.sizes)
        for axis in self._batch_axes(declared):
            batch = shape[axis]
            if isinstance(batch, str):
                shape[axis] = self.batch_size or 1
                if self.batch_size is None:
                    self.notices.append(_batch_notice(name, shape, batch))
        if any(isinstance(size, str) for size in shape):
            raise _open_error(name, shape)
        return [size for size in shape if not isinstance(size, str)]


def _batch_notice(input: str, shape: Sequence[Size | str], batch: str) -> str:
    if batch:
        return f"the open batch dimension {batch!r} is taken as 1; set it with --dim {batch}=N"
    return f"the open batch of input {input!r} is taken as 1; set it with --shape {input}={_format(['N', *shape[1:]])}"


def _open_error(input: str, shape: Sequence[Size | str]) -> ModelError:
    """Names the open axes, and the flags that would fix them."""
    names = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
    axes = [f"axis {axis} ({name!r})" if name else f"axis {axis}" for axis, name in names.items()]
    pattern = ["N" if axis in names else size for axis, size in enumerate(shape)]
    flags = [f"--shape {input}={_format(pattern)}"]
    if all(names.values()):
        flags.append(" ".join(f"--dim {name}=N" for name in dict.fromkeys(names.values())))
    verb = "is" if len(axes) == 1 else "are"
    return ModelError(
        f"{' and '.join(axes)} {verb} open: give {' or '.join(flags)}, where N is a size or a range such as 1..512"
    )


def _format(shape: Sequence[Size | str]) -> str:
    """A shape as text, in the form that `--shape` takes."""
    texts = (f"{least(size)}..{greatest(size)}" if isinstance(size, OpenSize) else str(size) for size in shape)
    return "x".join(text or "?" for text in texts) or "a scalar"
