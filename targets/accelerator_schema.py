"""The `operational_array` and `memories` sections of a target file, as ZigZag 3.10 writes them."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from math import ceil
from typing import Annotated, Literal, cast

from pydantic import BeforeValidator, Field

from .accelerator import (
    BURST_BITS,
    LANE_ENERGY,
    OPERAND_BITS,
    READS,
    Accelerator,
    Direction,
    Memory,
    Port,
    Role,
    VectorUnit,
)
from .document import Document, Location
from .timing_schema import Cycles, DataflowSection, Figure, build_dataflow
from .validation import Amount, Count, YamlSection

AxisName = Annotated[str, Field(pattern=r"^D[0-9]$")]
_MOST_LANES = 1 << 16
_BURST_KEYS = {"burst_size", "read_burst_cycles", "write_burst_cycles"}


def _check_traffic(text: object) -> str:
    """An entry of a port's `allocation`, with its spacing made regular."""
    match = re.fullmatch(r"\s*(I1|I2|O)\s*,\s*(tl|fh|fl|th)\s*", str(text))
    if not match:
        raise ValueError(f"expected an operand (I1, I2, O), a comma and a direction (tl, fh, fl, th), not {text!r}")
    return f"{match[1]}, {match[2]}"


class PortSection(YamlSection):
    name: str
    type: Literal["read", "write", "read_write"]
    bandwidth_min: Count
    """The smallest access, in bits."""
    bandwidth_max: Count
    """Bits a cycle."""
    allocation: list[Annotated[str, BeforeValidator(_check_traffic)]]
    """The traffic that uses this port, such as "I1, tl"."""


class MemorySectionBase(YamlSection):
    """What every version of ZigZag says of a memory. They differ in how they describe its ports."""

    size: Count
    """Bits in one instance."""
    r_cost: Amount | None = None
    """Picojoules for a read as wide as the port."""
    w_cost: Amount | None = None
    """Picojoules for a write as wide as the port."""
    operands: list[Role] = Field(min_length=1)
    served_dimensions: list[AxisName]
    """The axes that one instance spans; it is replicated along the others."""
    force_double_buffering: bool = False
    """Always keep room for two of each tile that changes."""
    auto_cost_extraction: bool = False
    """Must be false: afe does not run CACTI."""
    area: Figure | None = None
    """Square millimetres of one instance."""
    latency: Figure | None = None
    """Cycles from a read to its data: by default 20 for the top memory, and 1 for the others."""
    burst_size: Annotated[Count, Field(multiple_of=8)] | None = None
    """The most consecutive bits that DMA moves as one burst: 512 if only the cycles of a burst are given."""
    read_burst_cycles: Cycles = 1
    """The cycles that each burst read takes of its port, beyond those of its data. 0 if no key mentions bursts."""
    write_burst_cycles: Cycles = 1
    """The same for each burst written."""
    joins_rows: bool = True
    """With false, DMA moves each pixel's channels, and each row of weights, as a run of its own."""
    mem_type: str = "sram"
    """For CACTI; ignored, with a warning."""

    @abstractmethod
    def build_ports(self, document: Document, at: Location) -> tuple[Port, ...]:
        """`at` is the memory's place in the file."""


class MemorySection(MemorySectionBase):
    ports: list[PortSection]

    def build_ports(self, document: Document, at: Location) -> tuple[Port, ...]:
        names = [port.name for port in self.ports]
        _check_names(document, [*at, "ports"], names, names)
        return tuple(_port(document, [*at, "ports", index], port) for index, port in enumerate(self.ports))


class ArraySection(YamlSection):
    is_imc: bool = False
    """Must be false: afe does not model in-memory computing."""
    dimensions: list[AxisName] = Field(min_length=1)
    sizes: list[Count]
    """Multipliers along each axis."""
    unit_energy: Amount | None = None
    """Picojoules for one multiply-accumulate."""
    systolic_dimensions: list[AxisName] = Field(default=[])
    """The axes that take a cycle for each unit to drain."""
    unit_area: Figure | None = None
    """Square millimetres of one multiplier."""
    input_precision: list[Count] | None = None
    """The bits of a multiplier's activation and weight. By default 8 and 8. A wider operand takes several passes."""
    dataflow: DataflowSection | None = None
    """What stays in the array, and what streams through it."""
    imc_type: str | None = None
    adc_resolution: int = 0
    bit_serial_precision: int | None = None


class VectorUnitSection(YamlSection):
    lanes: Annotated[Count, Field(le=_MOST_LANES)]
    """The elements that one instruction works on."""
    lane_energy: Figure = LANE_ENERGY
    """Picojoules for one instruction in one lane."""
    lane_area: Figure | None = None
    """Square millimetres of one lane."""

    def build(self) -> VectorUnit:
        return VectorUnit(self.lanes, self.lane_energy, self.lane_area)


def build_accelerator(
    name: str, array: ArraySection | None, sections: Mapping[str, MemorySectionBase] | None, document: Document
) -> Accelerator | None:
    """The accelerator that a file describes, if any, after checking that its parts agree."""
    at = ["multipliers" if "multipliers" in document.data else "operational_array"]
    if array is None and sections is None:
        return None
    if array is None or sections is None:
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
    widths = array.input_precision
    if widths is not None and len(widths) != 2:
        raise document.error([*at, "input_precision"], "expected two widths in bits: the activation's and the weight's")
    accelerator = Accelerator(
        name,
        axes=tuple(zip(array.dimensions, array.sizes, strict=True)),
        mac_energy=array.unit_energy,
        memories=tuple(_memory(document, key, section, array.dimensions) for key, section in sections.items()),
        systolic_axes=tuple(array.systolic_dimensions),
        source=document.path.name,
        line=document.line(at),
        operand_bits=(widths[0], widths[1]) if widths else OPERAND_BITS,
        unit_area=array.unit_area,
    )
    for role in ("I1", "I2", "O"):
        _check_chain(document, accelerator.chain(role), role)
        for memory in accelerator.chain(role)[: accelerator.first_spanning(role)]:
            if memory.burst_size or not memory.joins_rows:
                problem = "bursts and joins_rows describe DMA, which does not reach inside the array; leave them out"
                raise document.error(["memories", memory.name], problem)
    if array.dataflow is None:
        return accelerator
    return replace(accelerator, dataflow=build_dataflow(array.dataflow, accelerator, document, [*at, "dataflow"]))


def _memory(document: Document, name: str, section: MemorySectionBase, axes: list[str]) -> Memory:
    at = ["memories", name]
    if section.auto_cost_extraction:
        problem = "afe does not run CACTI; set this to false, and give r_cost and w_cost"
        raise document.error([*at, "auto_cost_extraction"], problem)
    if section.r_cost is None or section.w_cost is None:
        key = "r_cost" if section.r_cost is None else "w_cost"
        raise document.error([*at, key], "expected the picojoules of one access; afe does not run CACTI to find them")
    _check_names(document, [*at, "served_dimensions"], section.served_dimensions, axes)
    _check_names(document, [*at, "operands"], list(section.operands), ["I1", "I2", "O"])
    memory = Memory(
        name,
        section.size,
        section.r_cost,
        section.w_cost,
        tuple(section.operands),
        tuple(section.served_dimensions),
        section.build_ports(document, at),
        section.force_double_buffering,
        document.line(at),
        latency=None if section.latency is None else ceil(section.latency),
        joins_rows=section.joins_rows,
        area=section.area,
    )
    if not section.model_fields_set & _BURST_KEYS:
        return memory
    return replace(
        memory,
        burst_size=section.burst_size or BURST_BITS,
        read_burst_cycles=section.read_burst_cycles,
        write_burst_cycles=section.write_burst_cycles,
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
    """Each of the names must be known, and be listed once."""
    for index, name in enumerate(names):
        if name not in known:
            raise document.error([*at, index], f"expected one of {', '.join(known)}, not {name}")
        if name in names[:index]:
            raise document.error([*at, index], f"{name} is listed twice")


def _check_chain(document: Document, chain: tuple[Memory, ...], role: Role) -> None:
    """Check that an operand has a memory, and the ports that every mapping needs. Sums need no way back down."""
    if not chain:
        raise document.error(["memories"], f"no memory holds {role}; add it to the operands of one")
    below, above = ("fl", "th") if role == "O" else ("tl", "fh")
    for memory in chain:
        needed = (below,) if memory is chain[-1] else (below, above)
        for direction in needed:
            if memory.port(role, direction) is None:
                problem = f'no port carries "{role}, {direction}"; give that traffic to one'
                raise document.error(["memories", memory.name, "ports"], problem)
