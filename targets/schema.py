"""The target file: ZigZag's hardware file, with an optional `cpu` section."""

import json
import re
from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator, Field

from .accelerator import READS, Accelerator, Direction, Memory, Port, Role
from .cpu import INSTRUCTION_SETS
from .document import Document, Location
from .rules_schema import BackendsSection
from .validation import Amount, Count, Section, validate

FORMAT = 1

AxisName = Annotated[str, Field(pattern=r"^D[0-9]$")]


def _check_traffic(text: object) -> str:
    match = re.fullmatch(r"\s*(I1|I2|O)\s*,\s*(tl|fh|fl|th)\s*", str(text))
    if not match:
        raise ValueError(f"expected an operand (I1, I2, O), a comma and a direction (tl, fh, fl, th), not {text!r}")
    return f"{match[1]}, {match[2]}"


class PortSection(Section):
    name: str
    type: Literal["read", "write", "read_write"]
    bandwidth_min: Count
    """The smallest access, in bits."""
    bandwidth_max: Count
    """Bits a cycle."""
    allocation: list[Annotated[str, BeforeValidator(_check_traffic)]]
    """The traffic that uses this port, such as "I1, tl"."""


class MemorySection(Section):
    size: Count
    """Bits in one instance."""
    r_cost: Amount | None = None
    """Picojoules for a read as wide as the port."""
    w_cost: Amount | None = None
    """Picojoules for a write as wide as the port."""
    operands: list[Role] = Field(min_length=1)
    served_dimensions: list[AxisName]
    """The axes that one instance spans; it is replicated along the others."""
    ports: list[PortSection]
    force_double_buffering: bool = False
    """Always keep room for two of each tile that changes."""
    auto_cost_extraction: bool = False
    """Must be false: afe does not run CACTI."""
    area: Amount | None = None
    latency: Amount | None = None
    mem_type: str = "sram"


class ArraySection(Section):
    is_imc: bool = False
    """Must be false: afe does not model in-memory computing."""
    dimensions: list[AxisName] = Field(min_length=1)
    sizes: list[Count]
    """Multipliers along each axis."""
    unit_energy: Amount | None = None
    """Picojoules for one multiply-accumulate."""
    systolic_dimensions: list[AxisName] = Field(default=[])
    """The axes that take a cycle for each unit to drain."""
    unit_area: Amount | None = None
    input_precision: list[Count] | None = None
    imc_type: str | None = None
    adc_resolution: int = 0
    bit_serial_precision: int | None = None


class CpuSection(Section):
    isa: str = Field(default="host", json_schema_extra={"enum": ["host", *INSTRUCTION_SETS]})
    l1_bytes: Count | None = None
    """The first-level data cache of one core."""
    l2_bytes: Count | None = None


class TargetFile(Section):
    """A target for afe: a processor, and optionally an accelerator."""

    format: Count = FORMAT
    name: str = Field(min_length=1)
    description: str = ""
    cpu: CpuSection = CpuSection()
    """The application processor; this machine's, if left out."""
    operational_array: ArraySection | None = None
    memories: dict[str, MemorySection] | None = None
    """By name, lowest level first."""
    backends: BackendsSection = BackendsSection()
    """What the MLA, the EV and the APU accept, and what they cost."""
    dataflows: Any = None
    """Accepted and ignored, as in ZigZag."""


def check_target_file(document: Document) -> TargetFile:
    data: Any = document.data
    version = cast(dict[str, Any], data).get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise document.error(["format"], f"this afe reads format {FORMAT}, not {version}; upgrade afe")
    file = validate(document, TargetFile)
    if file.cpu.isa not in (names := ["host", *INSTRUCTION_SETS]):
        raise document.error(["cpu", "isa"], f"expected one of {', '.join(names)}, not {file.cpu.isa!r}")
    return file


def build_accelerator(file: TargetFile, document: Document) -> Accelerator | None:
    array, at = file.operational_array, ["operational_array"]
    if array is None and file.memories is None:
        return None
    if array is None or file.memories is None:
        raise document.error(at if array is None else ["memories"], "an accelerator requires this, and it is missing")
    for key in ("is_imc", "imc_type", "adc_resolution", "bit_serial_precision"):
        if getattr(array, key):
            raise document.error([*at, key], "afe does not model in-memory computing arrays; describe a digital array")
    if array.unit_energy is None:
        raise document.error([*at, "unit_energy"], "this is required: the picojoules of one multiply-accumulate")
    if len(array.sizes) != len(array.dimensions):
        raise document.error([*at, "sizes"], f"expected {len(array.dimensions)} sizes, one for each dimension")
    _check_names(document, [*at, "dimensions"], array.dimensions, array.dimensions)
    _check_names(document, [*at, "systolic_dimensions"], array.systolic_dimensions, array.dimensions)
    memories = tuple(_memory(document, name, section, array.dimensions) for name, section in file.memories.items())
    axes = tuple(zip(array.dimensions, array.sizes, strict=True))
    systolic = tuple(array.systolic_dimensions)
    built = Accelerator(file.name, axes, array.unit_energy, memories, systolic, document.path.name, document.line(at))
    for role in ("I1", "I2", "O"):
        _check_chain(document, built.chain(role), role)
    return built


def _memory(document: Document, name: str, section: MemorySection, axes: list[str]) -> Memory:
    at = ["memories", name]
    if section.auto_cost_extraction:
        problem = "afe does not run CACTI; set this to false, and give r_cost and w_cost"
        raise document.error([*at, "auto_cost_extraction"], problem)
    if section.r_cost is None or section.w_cost is None:
        key = "r_cost" if section.r_cost is None else "w_cost"
        raise document.error([*at, key], "expected the picojoules of one access; afe does not run CACTI to find them")
    _check_names(document, [*at, "served_dimensions"], section.served_dimensions, axes)
    _check_names(document, [*at, "operands"], list(section.operands), ["I1", "I2", "O"])
    names = [port.name for port in section.ports]
    _check_names(document, [*at, "ports"], names, names)
    ports = tuple(_port(document, [*at, "ports", index], port) for index, port in enumerate(section.ports))
    return Memory(
        name,
        section.size,
        section.r_cost,
        section.w_cost,
        tuple(section.operands),
        tuple(section.served_dimensions),
        ports,
        section.force_double_buffering,
        document.line(at),
    )


def _port(document: Document, at: Location, section: PortSection) -> Port:
    if section.bandwidth_min > section.bandwidth_max:
        raise document.error([*at, "bandwidth_min"], f"expected at most bandwidth_max, {section.bandwidth_max}")
    carries = cast(list[tuple[Role, Direction]], [tuple(text.split(", ")) for text in section.allocation])
    for index, (_, direction) in enumerate(carries):
        needed = "read" if direction in READS else "write"
        if needed not in section.type:
            problem = f"{direction} needs a {needed} or read_write port, and this is a {section.type} port"
            raise document.error([*at, "allocation", index], problem)
    return Port(section.name, section.bandwidth_min, section.bandwidth_max, tuple(carries))


def _check_names(document: Document, at: Location, names: list[str], known: list[str]) -> None:
    for index, name in enumerate(names):
        if name not in known:
            raise document.error([*at, index], f"expected one of {', '.join(known)}, not {name}")
        if name in names[:index]:
            raise document.error([*at, index], f"{name} is listed twice")


def _check_chain(document: Document, chain: tuple[Memory, ...], role: Role) -> None:
    """Every mapping needs these ports. Those for partial sums going back down are optional."""
    if not chain:
        raise document.error(["memories"], f"no memory holds {role}; add it to the operands of one")
    below, above = ("fl", "th") if role == "O" else ("tl", "fh")
    for memory in chain:
        for direction in (below,) if memory is chain[-1] else (below, above):
            if memory.port(role, direction) is None:
                problem = f'no port carries "{role}, {direction}"; add that to the allocation of one'
                raise document.error(["memories", memory.name, "ports"], problem)


def json_schema() -> str:
    """For editors. It checks keys and types; loading a file also checks that its parts agree."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **TargetFile.model_json_schema()}
    return json.dumps(schema, indent=2)


if __name__ == "__main__":
    print(json_schema())
