"""The target file: ZigZag's hardware file, with an optional `cpu` section."""

import json
from dataclasses import replace
from typing import Any, cast

from pydantic import AliasChoices, Field

from .accelerator import Accelerator
from .accelerator_schema import ArraySection, MemorySection, VectorUnitSection, build_accelerator
from .cpu import INSTRUCTION_SETS
from .cpu_costs_schema import CpuCostsSection
from .cpu_families import FAMILIES
from .document import Document
from .old_zigzag import OldArraySection, OldMemorySection, is_old_zigzag_file
from .rules_schema import BackendsSection
from .timing_schema import Clock, CommandsSection
from .validation import Count, Section, validate

FORMAT = 1
_OTHER_TOOLS_KEYS = ("dataflows", "operator_types", "operand_precision", "banks")


class CpuSection(Section):
    """The application processor."""

    isa: str = Field(default="host", json_schema_extra={"enum": ["host", *INSTRUCTION_SETS]})
    """The instruction set; `host` is the best that this machine has."""
    l1_bytes: Count | None = None
    """The first-level data cache of one core."""
    l2_bytes: Count | None = None
    """The second-level cache of one core."""
    family: str | None = Field(default=None, json_schema_extra={"enum": [*FAMILIES, None]})
    """Whose constants the cost model takes. By default this machine's family for `host`, and otherwise zen3."""
    costs: CpuCostsSection = CpuCostsSection()  # pyright: ignore[reportInvalidTypeForm]
    """The constants of the cost model that differ from the family's."""


class _CommonKeys(Section):
    """The keys that mean the same whichever version of ZigZag a file was written for."""

    format: Count = FORMAT
    name: str = Field(min_length=1)
    description: str = ""
    cpu: CpuSection = CpuSection()
    """The application processor; this machine's, if left out."""
    backends: BackendsSection = BackendsSection()
    """What the MLA, the EV and the APU accept, and what they cost."""
    clock_mhz: Clock | None = None
    """The accelerator's clock. With it, reports give times and power."""
    commands: CommandsSection = CommandsSection()
    """What it costs to issue the accelerator's commands."""
    vector_unit: VectorUnitSection | None = None
    """Lanes beside the array, for softmax, normalisation, products of tensors and 16-bit activations."""
    dataflows: Any = None
    """ZigZag's; ignored, with a warning. afe's own is `operational_array.dataflow`."""
    type: str | None = None
    """The kind of a Stream core. Only `compute` and `zigzag.compute` describe an accelerator."""
    operator_types: list[str] | None = None
    """Of a Stream core; ignored, with a warning."""
    operand_precision: Any = None
    """Of a Stream core; ignored, with a warning."""
    banks: Any = None
    """Of a Stream core; ignored, with a warning."""


class TargetFile(_CommonKeys):
    """A target for afe: a processor, and optionally an accelerator."""

    operational_array: ArraySection | None = None
    memories: dict[str, MemorySection] | None = None
    """By name, lowest level first."""


class OldTargetFile(_CommonKeys):
    """A hardware file of ZigZag 3.1 to 3.8.1."""

    operational_array: OldArraySection = Field(validation_alias=AliasChoices("operational_array", "multipliers"))
    memories: dict[str, OldMemorySection]


def check_target_file(document: Document) -> TargetFile | OldTargetFile:
    """The file's contents, with their keys and types checked."""
    data: Any = document.data
    keys = cast(dict[str, Any], data) if isinstance(data, dict) else {}
    version = keys.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise document.error(["format"], f"this afe reads format {FORMAT}, not {version}; upgrade afe")
    _check_stream_file(document, keys)
    file = validate(document, OldTargetFile if is_old_zigzag_file(keys) else TargetFile)
    names = ["host", *INSTRUCTION_SETS]
    if file.cpu.isa not in names:
        raise document.error(["cpu", "isa"], f"expected one of {', '.join(names)}, not {file.cpu.isa!r}")
    if file.cpu.family is not None and file.cpu.family not in FAMILIES:
        raise document.error(["cpu", "family"], f"expected one of {', '.join(FAMILIES)}, not {file.cpu.family!r}")
    return file


def accelerator_of(file: TargetFile | OldTargetFile, document: Document) -> Accelerator | None:
    """The accelerator that a file describes, if any."""
    accelerator = build_accelerator(file.name, file.operational_array, file.memories, document)
    if accelerator is None:
        for key in ("clock_mhz", "commands", "vector_unit"):
            if key in file.model_fields_set:
                raise document.error([key], "this describes an accelerator, and the file has none")
        return None
    ignored = [key for key in _OTHER_TOOLS_KEYS if getattr(file, key) is not None]
    if any("mem_type" in memory.model_fields_set for memory in (file.memories or {}).values()):
        ignored.append("mem_type")
    return replace(
        accelerator,
        commands=file.commands.build(),
        clock_mhz=file.clock_mhz,
        ignored=tuple(ignored),
        vector_unit=file.vector_unit.build() if file.vector_unit else None,
    )


def _check_stream_file(document: Document, keys: dict[str, Any]) -> None:
    """Refuse those of Stream's files that describe no single accelerator."""
    if "cores" in keys:
        problem = (
            "this is a Stream file, which joins several cores, and afe maps onto one; "
            "give the file of one of its compute cores as the target"
        )
        raise document.error(["cores"], problem)
    kind = keys.get("type")
    if kind not in (None, "compute", "zigzag.compute"):
        problem = f"this is a Stream core of type {kind}; afe maps only onto one of type compute or zigzag.compute"
        raise document.error(["type"], problem)


def json_schema() -> str:
    """The JSON schema of a target file, for editors. It checks keys and types, but not that the parts agree."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **TargetFile.model_json_schema()}
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(json_schema())
