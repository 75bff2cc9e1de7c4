"""Mapping files: ZigZag's, with an optional `memory_boundaries` that settles a mapping in full."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import yaml
from pydantic import BeforeValidator, Field

from ...algebra.layer import Layer
from ...algebra.nest import Factor, SpatialMapping, Stacking, TemporalMapping, describe, unrolls
from ...targets.accelerator import Role
from ...targets.accelerator_schema import AxisName
from ...targets.document import Document, read_document
from ...targets.validation import YamlSection, validate
from .constraints import ANY, Pin
from .cost.evaluation import Setting
from .cost.vector import LANES
from .search import Fusion, MappedLayer, Request

DEFAULT = "default"

_FAMILIES = (
    ("Conv", "QLinearConv", "ConvInteger", "ConvTranspose", "Conv_downsample"),
    ("MatMul", "Gemm", "QLinearMatMul", "MatMulInteger", "Einsum"),
    ("Pooling", "Pool", "Max", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"),
    ("Add",),
)
"""Operators that are mapped alike. An entry for one serves the others, unless they have their own."""

_HEADER = """\
# Loops run innermost first. A memory boundary is the number of innermost loops that the operand's tile there covers.
# Delete a layer's memory_boundaries, then its temporal_ordering, then its spatial_mapping, to have them searched.
# The boundaries of a layer that is in a stack, or prefetches, suit only that: delete them with its stack or prefetch.
"""


def _pin(value: object) -> Pin:
    """Parse a loop and its size, written as `K, 32` or `[K, 32]`. The size, or both, may be a star."""
    parts = cast(list[object], value) if isinstance(value, list) else str(value).split(",")
    match = re.fullmatch(r"(\w+|\*),([1-9][0-9]{0,14}|\*)", ",".join(str(part).strip() for part in parts))
    if not match or (match[1] == ANY and match[2] != ANY):
        raise ValueError(f"expected a loop and a size above 0, such as K, 32; not {value!r}")
    loop, size = match.groups()
    return loop.upper(), None if size == ANY else int(size)


def _unrolls(value: object) -> list[Pin]:
    """Parse the loops of one axis: none, a list of them, or a single one."""
    if value is None:
        return []
    items = cast(list[object], value) if isinstance(value, list) else [value]
    is_one_pair = len(items) == 2 and isinstance(items[1], int)  # `D1: [K, 32]`
    pins = [_pin(items)] if is_one_pair else list(map(_pin, items))
    if any(size is None for _, size in pins) or len(dict(pins)) < len(pins):
        raise ValueError("expected each loop once, with a number for its size")
    return pins


_UnrollingAxis = Annotated[str, Field(pattern=rf"^(D[0-9]|{LANES})$")]
"""An axis of the array, or the lanes of the vector unit."""
_Count = Annotated[int, Field(ge=0, le=1 << 24)]


class StackSection(YamlSection):
    layers: Annotated[_Count, Field(ge=1)]
    rows: _Count = 0
    columns: _Count = 0
    channels: _Count = 0
    copies_before: _Count = 0
    copies_after: _Count = 0


class EntrySection(YamlSection):
    name: str
    """A layer's name, an operator, or "default"."""
    spatial_mapping: dict[_UnrollingAxis, Annotated[list[Factor], BeforeValidator(_unrolls)]] | None = None
    spatial_mapping_hint: dict[AxisName, list[str]] | None = None
    memory_operand_links: dict[Literal["O", "W", "I"], Role] | None = None
    temporal_ordering: list[Annotated[Pin, BeforeValidator(_pin)]] | None = None
    memory_boundaries: dict[str, dict[str, Annotated[int, Field(ge=0, le=1000)]]] | None = None
    stack: StackSection | None = None
    resident: list[str] | None = None
    prefetch: bool = False
    planes: _Count = 0
    core_allocation: list[int] | int | None = None
    """ZigZag before 3.7 has this key and the next. They are ignored, since a target has one core."""
    core_allocation_is_fixed: bool = False


@dataclass(frozen=True)
class MappingFile:
    """What a user has settled, for layers by name, by operator, and by default."""

    requests: dict[str, Request]
    repeats: tuple[str, ...] = ()
    """A warning for each entry whose name an earlier one has."""
    default_before_family: bool = False
    """Whether `default` is preferred to the entry of a like operator, as in ZigZag, which knows no like operators."""

    def for_cost_model(self, setting: Setting) -> "MappingFile":
        """The file as that cost model reads it: under `zigzag`, each layer gets the entry that ZigZag gives it."""
        return replace(self, default_before_family=setting == "zigzag")

    @property
    def states_fusion(self) -> bool:
        return any(request.fusion != Fusion() for request in self.requests.values())

    def request(self, layer: Layer) -> Request:
        """The entry that applies to a layer, or an empty one."""
        family = next((names for names in _FAMILIES if layer.operator in names), ())
        fallbacks = (DEFAULT, *family) if self.default_before_family else (*family, DEFAULT)
        names = (layer.name, *layer.aliases, layer.operator, *fallbacks)
        return next((self.requests[name] for name in names if name in self.requests), Request())

    def warnings(self, layers: Sequence[Layer]) -> list[str]:
        """What in the file has no effect on these layers, and so may be misspelt."""
        known = {DEFAULT, *(name for family in _FAMILIES for name in family)}
        known |= {name for layer in layers for name in (layer.name, *layer.aliases, layer.operator)}
        warnings = [f"{x.origin}: no layer is named {name}" for name, x in self.requests.items() if name not in known]
        for request in self.requests.values():
            users = [layer for layer in layers if self.request(layer) is request]
            unknown = sorted(_named_loops(request).difference(*(layer.sizes for layer in users)))
            if users and unknown:
                warnings.append(f"{request.origin}: ignoring {', '.join(unknown)}: its layers have no such loop")
        return [*self.repeats, *warnings]


def _named_loops(request: Request) -> set[str]:
    """The loops that an entry asks something of. A factor of 1 asks nothing."""
    sized = {loop for loop, size in (*unrolls(request.spatial), *request.pins) if size != 1 and loop != ANY}
    return sized.union(*request.hints.values())


def read_mapping_file(path: str | os.PathLike[str]) -> MappingFile:
    """Raises `TargetError`, with the line, if the file is malformed."""
    document = read_document(Path(path))
    if not isinstance(document.data, list):
        raise document.error([], "expected a list of entries, each starting with `- name:`")
    requests, repeats = dict[str, Request](), list[str]()
    for index, entry in enumerate(validate(document, list[EntrySection])):
        request = _request(entry, document, index)
        first = requests.setdefault(entry.name, request)
        if first is not request:
            repeats.append(f"{request.origin}: ignoring this entry: {first.origin} is also named {entry.name}")
    return MappingFile(requests, tuple(repeats))


def _request(entry: EntrySection, document: Document, index: int) -> Request:
    """What entry number `index` of the file settles."""
    spatial: SpatialMapping = {axis: dict(factors) for axis, factors in (entry.spatial_mapping or {}).items()}
    hints = {axis: tuple(loop.upper() for loop in x) for axis, x in (entry.spatial_mapping_hint or {}).items()}
    links, pins = entry.memory_operand_links or {}, tuple(entry.temporal_ordering or ())
    if links and (links.get("O") != "O" or set(links.values()) != {"O", "I1", "I2"}):
        raise document.error([index, "memory_operand_links"], "expected O: O, and I1 and I2 for I and W, in any order")
    temporal = None
    if entry.memory_boundaries is not None:
        loops = tuple((loop, size) for loop, size in pins if size is not None)
        if len(loops) < len(pins):
            problem = "boundaries need every loop's size; give numbers, or delete memory_boundaries"
            raise document.error([index, "temporal_ordering"], problem)
        temporal = TemporalMapping(loops, entry.memory_boundaries)
    origin = f"{document.path}:{document.line([index])}"
    stack = None if entry.stack is None else Stacking(**entry.stack.model_dump())
    if stack and not stack.is_valid:
        raise document.error([index, "stack"], "expected either rows or channels, as in {layers: 3, rows: 4}")
    fusion = Fusion(stack, tuple(entry.resident or ()), entry.prefetch, entry.planes)
    return Request(spatial, hints, pins, temporal, {str(name): role for name, role in links.items()}, origin, fusion)


def format_mapping_file(layers: Iterable[MappedLayer]) -> str:
    """A file that gives back exactly these mappings."""
    return _HEADER + ("".join(map(_format_entry, layers)) or "[]\n")


def _format_entry(mapped: MappedLayer) -> str:
    lines = ["", f"- name: {_quoted(mapped.layer.name)}", f"  # {describe(mapped.layer.loops)}", "  spatial_mapping:"]
    for axis, loops in mapped.spatial.items():
        factors = ", ".join(_quoted(f"{loop}, {size}") for loop, size in loops.items())
        lines.append(f"    {axis}: [{factors}]")
    roles = {operand.name: operand.role for operand in mapped.layer.operands}
    if roles.get("I") == "I2":
        lines.append("  memory_operand_links: {O: O, I: I2, W: I1}")
    ordering = ", ".join(f"[{loop}, {size}]" for loop, size in mapped.temporal.loops)
    lines += [f"  temporal_ordering: [{ordering}]", "  memory_boundaries:"]
    for operand, cuts in mapped.temporal.boundaries.items():
        below_home = [f"{_key(memory)}: {cut}" for memory, cut in cuts.items()][:-1]
        lines.append(f"    {_key(operand)}: {{{', '.join(below_home)}}}")
    fusion = mapped.fusion
    if fusion.stack:
        lines.append(f"  stack: {{{', '.join(f'{name}: {n}' for name, n in fusion.stack.stated().items())}}}")
    if fusion.resident:
        lines.append(f"  resident: [{', '.join(fusion.resident)}]")
    if fusion.prefetch:
        lines.append("  prefetch: true")
    if fusion.planes:
        lines.append(f"  planes: {fusion.planes}")
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    """The text as a YAML string in double quotes, on one line."""
    return cast(Any, yaml).safe_dump(text, default_style='"', width=inf).strip()


def _key(text: str) -> str:
    """The text as a YAML key: bare if it is a word that YAML reads as itself, unlike `no` or `null`."""
    is_plain = re.fullmatch(r"[A-Za-z]\w*", text, re.ASCII) and yaml.safe_load(text) == text
    return text if is_plain else _quoted(text)
