"""How the array or the vector unit goes through a layer that has operands in planes, and about how long that takes.

Narrow planes let more outputs share a beat of the image, and cost their writer a beat for each plane that it spans.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from ...algebra.nest import SpatialMapping
from ...algebra.rounding import ceil_div
from ...algebra.vector import even_part
from ...algebra.view import View
from ...errors import MappingError
from ...mapping.accelerator.cost.beats import shared_runs
from ...mapping.accelerator.cost.vector import LANES
from ...targets.dataflow import ColumnArray, array_of
from .cuts import element_bytes
from .dataflow import LayerStep
from .hardware import Hardware
from .planes import required_unrolls, spans_planes

_X_AXIS = 2


class PlaneStep(NamedTuple):
    """The axes that the planes settle. The others are free."""

    spatial: SpatialMapping
    cycles: float
    """Of the whole layer, roughly."""


def useful_planes(step: LayerStep, hardware: Hardware) -> list[int]:
    """The sizes of plane that a layer might gain by, for its image."""
    array, sizes = array_of(hardware.accelerator), step.form.sizes
    if array is None or array.row_axis is None or step.form.program or len(hardware.spanning("I")) != 2:
        return []
    if sizes["K"] == sizes["C"] == 1 and 1 < sizes["FX"] <= array.rows:
        widest = {array.columns // pixels for pixels in range(1, array.columns // 2 + 1)}
        dividing = {plane for plane in range(2, array.columns) if sizes["G"] % plane == 0}
        return sorted(widest | dividing | {even_part(sizes["G"], plane) for plane in widest})
    has_idle_columns = 2 * sizes["K"] <= array.columns and sizes["OX"] > 1
    has_idle_rows = sizes["C"] % array.rows and sizes["FX"] > 1
    if sizes["G"] == 1 and (has_idle_columns or has_idle_rows):
        taps = range(1, min(sizes["FX"], array.rows) + 1)
        return sorted({even_part(sizes["C"], array.rows // count) for count in taps})
    return []


def step_in_planes(step: LayerStep, views: Mapping[str, View], hardware: Hardware) -> PlaneStep:
    """The quickest way. Pixels take the lanes that the channels leave."""
    unrolls = required_unrolls({name: view for name, view in views.items() if view.line})
    if len(required := dict(unrolls)) < len(set(unrolls)):
        raise MappingError("two of its operands lie in planes of different sizes")
    accelerator = hardware.accelerator
    if step.form.program and accelerator.vector_unit:
        return _vector_step(step, views, required.get("G", 1), accelerator.vector_unit.lanes)
    array = array_of(accelerator)
    if array is None or array.row_axis is None:
        raise MappingError("only an array of columns with adder trees can step through planes")
    (column_axis,) = (axis for axis, _ in accelerator.axes if axis != array.row_axis)
    rows, are_rows_settled = _rows(step, required, array)
    timed = [(_array_cycles(step, views, rows | x, hardware), x) for x in _columns(step, views["O"], required, array)]
    cycles, columns = min(timed, key=lambda pair: pair[0])
    spatial = {column_axis: columns} | ({array.row_axis: rows} if are_rows_settled else {})
    return PlaneStep({axis: {x: n for x, n in loops.items() if n > 1} for axis, loops in spatial.items()}, cycles)


def _vector_step(step: LayerStep, views: Mapping[str, View], plane: int, lanes: int) -> PlaneStep:
    """An operand that is not in planes takes a beat for each pixel."""
    sizes, work = step.form.sizes, step.form.layer.vector
    assert work is not None
    pixels = even_part(sizes["OX"], max(lanes // plane, 1))
    scattered = sum(not view.line and view.varies(_X_AXIS) for name, view in views.items() if name != "O")
    vectors = sizes["B"] * sizes["OY"] * ceil_div(sizes["OX"], pixels) * ceil_div(sizes["G"], plane)
    each = work.instructions(1, 1) + scattered * (pixels - 1)
    return PlaneStep({LANES: {"G": plane, "OX": pixels}}, vectors * each)


def _rows(step: LayerStep, required: Mapping[str, int], array: ColumnArray) -> tuple[dict[str, int], bool]:
    """What the array's rows unroll, and whether that is settled, or only a guess at what the search will find."""
    sizes = step.form.sizes
    if "C" in required:
        return {"C": required["C"], "FX": even_part(sizes["FX"], max(array.rows // required["C"], 1))}, True
    if sizes["C"] * sizes["FX"] > array.rows:
        return {"C": even_part(sizes["C"], array.rows)}, False
    # A row of taps that lies beyond the window would be fetched all the same.
    room = array.rows // (sizes["C"] * sizes["FX"])
    tap_rows = max(count for count in range(1, room + 1) if sizes["FY"] % count == 0)
    return {"C": sizes["C"], "FX": sizes["FX"], "FY": tap_rows}, sizes["C"] == 1


def _columns(
    step: LayerStep, output: View, required: Mapping[str, int], array: ColumnArray
) -> Iterator[dict[str, int]]:
    """The ways to fill the array's columns, those with the most channels first."""
    sizes = step.form.sizes
    loop = "G" if "G" in required or sizes["K"] == 1 else "K"
    widths = [required.get(loop) or even_part(sizes[loop], array.columns)]
    if loop in required and output.line and spans_planes(step, plane := required[loop]):
        counts = {even_part(sizes[loop] // plane, most) for most in range(1, max(array.columns // plane, 1) + 1)}
        widths = [plane * count for count in sorted(counts, reverse=True)]
    for width in widths:
        for pixels in sorted({even_part(sizes["OX"], most) for most in range(1, max(array.columns // width, 1) + 1)}):
            yield {loop: width, "OX": pixels}


def _array_cycles(step: LayerStep, views: Mapping[str, View], unrolls: Mapping[str, int], hardware: Hardware) -> float:
    """By the image's fetches, or by the drain."""
    sizes, window = step.form.sizes, step.form.windows["OX"]
    lanes = dict.fromkeys(sizes, 1) | dict(unrolls)
    trips = {loop: ceil_div(size, lanes[loop]) for loop, size in sizes.items()}
    image, itemsize = views["I"], element_bytes(step, "I")
    pitch = image.strides[_X_AXIS]
    digits = [
        (lanes["C"] * lanes["G"] * itemsize, 1),
        (lanes["FX"], pitch * window.dilation),
        (lanes["OX"], pitch * window.stride),
    ]
    port = hardware.spanning("I")[0].port("I1", "tl") or hardware.top.ports[0]
    fetch = lanes["FY"] * float(shared_runs(digits, port.bandwidth_max / 8).beats(8, port))

    output, channels = views["O"], lanes["K"] * lanes["G"]
    planes = ceil_div(channels, max(output.blocks) or channels)
    are_pixels_adjacent = output.strides[_X_AXIS] == channels * element_bytes(step, "O")
    drain = max(planes * (1 if are_pixels_adjacent else lanes["OX"]), step.form.layer.post_operations)
    steps = trips["C"] * trips["FX"] * trips["FY"]
    return prod(trips.values()) / steps * max(steps * fetch * itemsize, drain)
