"""Entry points: several models in one package, which share their weights and their state."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike
from xdsl.dialects.builtin import ModuleOp

from ..algebra.sizes import OpenSize, Size, dims_in, greatest, size_text
from ..algebra.state import StateTensor, sizes_after, state_dims
from ..dialects.common.locations import node_names
from ..dialects.common.module import add_notice, dims_of, input_names, main_function
from ..dialects.common.state import set_state_tensors, state_reads, state_writes
from ..dialects.common.tensors import dtype_of, is_bounded, sizes_of
from ..dialects.graph import DequantizeOp
from ..dialects.graph.blocked import INT8_ACTIVATIONS
from ..errors import ModelError
from ..runtime.state import state_bytes

if TYPE_CHECKING:
    from onnx import ModelProto

    from ..frontends.onnx.loading import EditedModel


CACHES = ("float16", "float32")


@dataclass(frozen=True)
class Entry:
    """One entry point of a package: an ONNX model, and how to read it. The fields are those of `afe.compile`."""

    model: str | os.PathLike[str] | ModelProto | EditedModel
    shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None
    dims: Mapping[str, int | tuple[int, int]] | None = None
    outputs: Sequence[str] | None = None
    state: Mapping[str, str | None] | None = None
    """For each tensor of the state, the output that it becomes, or None. An input of its name reads it."""
    constants: Mapping[str, ArrayLike] | None = None
    """Values for some of the inputs, which are then inputs no more."""


def check_entries(entries: Mapping[str, object]) -> None:
    """Refuse entry points that cannot be compiled, or whose names cannot name files and C functions."""
    if not entries:
        raise ModelError("there are no entry points: give a model, or a dict of at least one afe.Entry")
    for name, entry in entries.items():
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,31}", str(name)) or name == "model":
            raise ModelError(
                f"{name!r} cannot name an entry point: give a small letter and then at most 31 small letters, "
                "digits or underscores, and not 'model'"
            )
        if not isinstance(entry, Entry):
            raise ModelError(f"entry point {name!r} must be an afe.Entry, not {type(entry).__name__}")


def halves_caches(modules: Sequence[ModuleOp], cache: str | None, options: Mapping[str, Any]) -> bool:
    """Whether caches are stored in float16: if asked, and by default where activations are rounded to int8 anyway."""
    if cache not in (None, *CACHES):
        raise ModelError(f"the cache cannot be {cache!r}: choose {' or '.join(CACHES)}")
    if cache is not None:
        return cache == "float16"
    if options.get("activations") == "float" or options.get("optimize") == "exact":
        return False
    ops = [op for module in modules for op in module.walk()]
    has_narrow_weights = options.get("weights") is not None or any(isinstance(op, DequantizeOp) for op in ops)
    is_asked = options.get("activations") == "int8" and has_narrow_weights
    return is_asked or any(INT8_ACTIVATIONS in op.attributes for op in ops)


def declare_state(modules: Sequence[ModuleOp], halves: bool = False) -> None:
    """Tell each module where the tensors of the state lie. Each has room for the most that may be read of it.

    A run that would write more is refused before it starts. With `halves`, the float32 tensors that grow are stored in
    float16.
    """
    read: dict[str, list[tuple[str, tuple[Size, ...]]]] = {}
    written: dict[str, list[tuple[str, tuple[Size, ...]]]] = {}
    for module in modules:
        _check_bounded(module)
        for types, values in ((read, state_reads(module)), (written, state_writes(module))):
            for name, value in values.items():
                types.setdefault(name, []).append((dtype_of(value).name, sizes_of(value)))
    if unread := [name for name in written if name not in read]:
        raise ModelError(f"no input is named {unread[0]!r}, so nothing would read that state: name it after an input")

    tensors: list[StateTensor] = []
    offset = 0
    for name, types in read.items():
        dtype, sizes = types[0]
        _check_types(name, types, written.get(name, []))
        room = tuple(map(greatest, sizes))
        tensor = StateTensor(name, dtype, tuple(map(size_text, sizes)), room, offset)
        if halves and dtype == "float32" and tensor.starts_empty:
            tensor = replace(tensor, dtype="float16")
            add_notice(modules[0], "the caches are stored in float16; --cache float32 keeps them exact")
        tensors.append(tensor)
        offset = state_bytes([tensor])
    for module in modules:
        if tensors:
            _check_sizes(module, tensors)
        set_state_tensors(module, tensors)


def _check_bounded(module: ModuleOp) -> None:
    if all(map(is_bounded, state_writes(module).values())):
        return
    first = next(op for op in module.walk() if not all(map(is_bounded, op.results)))
    raise ModelError(
        f"the state has no bound on its size, since node {next(iter(node_names(first)), first.name)!r} has no kernel "
        "for these run-time sizes. Try smaller ranges or a smaller --context, or compile without state"
    )


def _check_types(
    name: str, read: Sequence[tuple[str, tuple[Size, ...]]], written: Sequence[tuple[str, tuple[Size, ...]]]
) -> None:
    """All must read a tensor as one type, and write it as that, but for its open sizes."""
    dtype, sizes = read[0]

    def fits(shape: Sequence[Size]) -> bool:
        pairs = zip(sizes, shape, strict=False)
        return len(shape) == len(sizes) and all(isinstance(old, OpenSize) or old == new for old, new in pairs)

    misfits = [type for type in read if type != read[0]]
    misfits += [(other, shape) for other, shape in written if other != dtype or not fits(shape)]
    if misfits:
        first, second = (f"{kind} [{', '.join(map(size_text, shape))}]" for kind, shape in (read[0], misfits[0]))
        raise ModelError(
            f"the state {name!r} is {first} in one place and {second} in another. Give it one type, "
            "and an axis that grows a range from 0, as in --dim past=0..512"
        )


def _check_sizes(module: ModuleOp, tensors: Sequence[StateTensor]) -> None:
    """The state alone gives its sizes to a run, and the new ones must be known before the run starts."""
    kept = {dim.name: dim for dim in state_dims(tensors)}
    arguments = main_function(module).args
    plain = arguments[: len(arguments) - len(state_reads(module))]
    for name, argument in zip(input_names(module), plain, strict=False):
        if shared := [dim.name for dim in dims_in(sizes_of(argument)) if dim.name in kept]:
            raise ModelError(f"input {name!r} and the state share the size {shared[0]}: fix it, or give each its own")
    if clashes := [dim.name for dim in dims_of(module) if kept.get(dim.name, dim) != dim]:
        raise ModelError(f"the state's size {clashes[0]} has two ranges: give it one in all entry points")

    given = set(dims_in(size for argument in arguments for size in sizes_of(argument)))
    written = {name: sizes_of(value) for name, value in state_writes(module).items()}
    for dim, sizes in sizes_after(tensors, written).items():
        if len(sizes) > 1:
            found = " and ".join(sorted(map(str, sizes)))
            raise ModelError(f"a run would make the state's size {dim.name} both {found}: tie all tensors that have it")
        if not given.issuperset(dims_in(sizes - {dim.size})):
            raise ModelError(f"the state's size {dim.name} would depend on the data: keep that tensor as an output")
