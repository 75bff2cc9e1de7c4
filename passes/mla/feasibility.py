"""What placement asks about a layer before any is mapped: whether it has a mapping at all, and about how slow it is."""

from collections.abc import Iterable
from math import prod

from xdsl.ir import SSAValue

from ...algebra.layer import Layer
from ...algebra.nest import TemporalMapping
from ...dialects.graph import ConstantOp
from ...dialects.tessellation import bytes_of
from ...errors import MappingError
from ...mapping.accelerator.cost.evaluation import cost_model, price
from ...mapping.accelerator.search import Mapper
from .hardware import Hardware

_USUAL_UTILISATION = 0.5
_SHARE_OF_TENSOR = 0.5
"""The most of a memory that a tensor may take, to be counted on to stay there."""


def least_mapping(layer: Layer, hardware: Hardware) -> TemporalMapping:
    """The mapping that needs the least room: one multiplier, and tiles of one element, each sum finished in turn."""
    reduced = layer.irrelevant(layer.output)
    inner = [(loop, size) for loop, size in layer.loops if size > 1 and loop in reduced]
    outer = [(loop, size) for loop, size in layer.loops if size > 1 and loop not in reduced]
    boundaries: dict[str, dict[str, int]] = {}
    for operand in layer.operands:
        covered = len(inner) if operand is layer.output else 0
        boundaries[operand.name] = {memory.name: covered for memory in hardware.chain(operand.name)[:-1]}
    return TemporalMapping((*inner, *outer), boundaries)


class Feasibility:
    """Tells why a layer has no mapping, even with the accelerator to itself. Equal layers are judged once."""

    def __init__(self, hardware: Hardware):
        self._hardware = hardware
        self._obstacles: dict[Layer, str | None] = {}

    def obstacle(self, layer: Layer) -> str | None:
        if layer not in self._obstacles:
            self._obstacles[layer] = self._find_obstacle(layer)
        return self._obstacles[layer]

    def _find_obstacle(self, layer: Layer) -> str | None:
        top, accelerator = self._hardware.top, self._hardware.described
        if (bits := operand_bits(layer)) > top.size:
            return f"its operands need {bits // 8:,} bytes in {accelerator.cite(top)}, of {top.size // 8:,}"
        if layer.vector is not None:
            return self._search(layer)
        least = least_mapping(layer, self._hardware)
        try:
            price(cost_model(layer, accelerator, {}, "executable", least), least)
        except MappingError:
            # Small tiles can be ruled out where larger ones are not, as by a missing port.
            return self._search(layer)
        return None

    def _search(self, layer: Layer) -> str | None:
        try:
            Mapper(self._hardware.described).map(layer)
        except MappingError as error:
            return f"the {error}"  # which begins with the layer's name, "layer"
        return None


def operand_bits(layer: Layer) -> int:
    """The size of all of a layer's operands."""
    return sum(prod(layer.shape(operand)) * operand.bits for operand in (*layer.operands, *layer.extras))


def rough_cycles(layer: Layer | None, tensors: Iterable[SSAValue], hardware: Hardware) -> float:
    """The time of a layer or a move without a search: that of its unit at half its peak, or of the top memory's port.

    Of its tensors, only constants and those that are too large to stay on chip count as traffic.
    """
    accelerator, memory, computing = hardware.accelerator, hardware.resident("O"), 0.0
    if layer is not None and layer.vector is not None and accelerator.vector_unit is not None:
        computing = layer.vector.instructions(layer.macs, layer.sizes["G"]) / accelerator.vector_unit.lanes
    elif layer is not None:
        computing = layer.macs / accelerator.units
    room = _SHARE_OF_TENSOR * memory.size / 8 if memory else 0
    moved = sum(bytes_of(x) for x in tensors if isinstance(x.owner, ConstantOp) or bytes_of(x) > room)
    return max(computing / _USUAL_UTILISATION, transfer_cycles(moved, hardware))


def transfer_cycles(size: int, hardware: Hardware) -> float:
    """For so many bytes to enter or leave the top memory."""
    return 8 * size / max(port.bandwidth_max for port in hardware.top.ports)
