"""Mappings, as text for people."""

from collections import defaultdict
from collections.abc import Sequence

from ..algebra.nest import describe
from ..algebra.rounding import ceil_div
from ..algebra.schedule import Loop, Tag
from ..api.model_mapping import CYCLE_PARTS, ModelMapping, Unmapped
from ..api.sweep import best_results
from ..mapping.accelerator.search import MappedLayer
from ..targets.figures import PICOJOULES_PER_MICROJOULE
from .columns import columns
from .display import counted, duration, printable, some_names

_LAYER_HEADINGS = ("layer", "spatial", "temporal, innermost first", "cycles", "energy uJ", "array", "gap", "bound by")
_TARGET_HEADINGS = ("target", "multipliers", "cycles", "energy uJ", "array")
_NUMBERS = ("multipliers", "cycles", "energy uJ", "array", "gap", "ms", "frames/s", "mW", "mm2")
_LONG_NAME = 60
"""A longer name would push the figures off the screen, so then the names go last."""


def layer_table(result: ModelMapping) -> str:
    """A row for each layer, the totals, and what they leave out."""
    total = ["total", "", "", *_figures(result.latency_cycles, result.energy_pj, result.utilisation), "", ""]
    rows = [list[str](_LAYER_HEADINGS), *map(_layer_row, result.layers), total]
    if any(len(name) > _LONG_NAME for name, *_ in rows):
        rows = [[*others, name] for name, *others in rows]
    figures = [f"In all: {result.figures}"] if result.figures.by_unit() else []
    return "\n".join([_table(rows), *figures, *_stack_lines(result), *_off_mla_lines(result), _footer([result])])


def comparison_table(results: Sequence[ModelMapping]) -> str:
    """A row for each target."""
    front = best_results(results)
    units = list(dict.fromkeys(unit for result in results for unit in result.figures.by_unit()))
    rows = [[*_TARGET_HEADINGS, *units, ""]]
    for result in results:
        remarks: list[str] = []
        if result.unmapped:
            remarks.append(f"{len(result.unmapped)} of {counted(len(result.layers), 'layer')} not mapped")
        if result in front:
            remarks.append("Pareto front")
        if result.off_mla:
            remarks.append(f"leaves out {counted(len(result.off_mla), 'product')} off the MLA")
        figures = _figures(result.latency_cycles, result.energy_pj, result.utilisation)
        figures += [result.figures.by_unit().get(unit, "-") for unit in units]
        rows.append([result.target, f"{result.accelerator.units:,}", *figures, "; ".join(remarks)])
    return f"{_table(rows)}\n{_footer(results)}"


def loop_nest(mapped: MappedLayer, memories: Sequence[str]) -> str:
    """The loops from the outside in, with each buffer just above the loops that it serves."""
    layer, cost, schedule = mapped.layer, mapped.cost, mapped.schedule()
    axes = [axis for axis, loops in mapped.spatial.items() for _ in loops]
    lines = [f"{layer.name}: {describe(layer.loops)}"]
    for depth, (loop, span) in enumerate(zip(schedule.loops, schedule.spans(layer.sizes), strict=True), 1):
        steps = f"0, {span}, {loop.tile}" if loop.tile > 1 else span
        header = f"for {loop.name} in range({steps}):"
        if loop.tag is Tag.SPATIAL and axes:
            header += f"  # at once, across {axes.pop()}"
        lines += ["  " * depth + line for line in (*_buffer_lines(mapped, loop, memories), header)]
    product = " * ".join(sorted(operand.name for operand in layer.inputs))
    lines.append("  " * (len(schedule.loops) + 1) + f"{layer.output.name} += {product}")
    parts = [f"{getattr(cost, part):,.0f} {part}" for part in CYCLE_PARTS if round(getattr(cost, part))]
    lines.append(f"{cost.cycles:,.0f} cycles = {' + '.join(parts)}")
    return "\n".join(map(printable, lines))


def _buffer_lines(mapped: MappedLayer, loop: Loop, memories: Sequence[str]) -> list[str]:
    """A comment for each buffer that holds one run of a loop, the highest memory first."""
    buffers = {(buffer.operand, buffer.memory): buffer for buffer in mapped.cost.buffers}
    heights = {memory: height for height, memory in enumerate(memories, 1)}
    lines: list[str] = []
    for operand, memory in sorted(loop.holds, key=lambda held: -heights.get(held[1], 0)):
        buffer = buffers[operand, memory]
        twice = ", double-buffered" if buffer.double_buffered else ""
        lines.append(f"# {operand} in {memory}: {ceil_div(buffer.bits, 8):,} bytes{twice}")
    return lines


def _table(rows: list[list[str]]) -> str:
    return columns(rows, right=[number for number, heading in enumerate(rows[0]) if heading in _NUMBERS])


def _layer_row(result: MappedLayer | Unmapped) -> list[str]:
    if isinstance(result, Unmapped):
        row = [result.layer.name, "no mapping"]
        return row + [""] * (len(_LAYER_HEADINGS) - len(row))
    cost = result.cost
    spatial = " | ".join(describe(loops.items()) or "-" for loops in result.spatial.values())
    temporal = describe(result.temporal.loops) or "-"
    figures = _figures(cost.cycles, cost.energy, cost.utilisation)
    return [result.layer.name, spatial, temporal, *figures, f"{result.gap:.1%}", cost.bottleneck]


def _stack_lines(result: ModelMapping) -> list[str]:
    """A line for each stack."""
    lines: list[str] = []
    for place, mapped in enumerate(result.layers):
        if isinstance(mapped, MappedLayer) and (stack := mapped.fusion.stack):
            first, last = (printable(result.layers[place + n].layer.name) for n in (0, stack.layers - 1))
            stripe = counted(stack.rows, "row") + (f" of {counted(stack.columns, 'column')}" if stack.columns else "")
            if stack.channels:
                stripe = counted(stack.channels, "channel")
            lines.append(f"Fused, {stripe} at a time: {counted(stack.layers, 'layer')} from {first} to {last}")
    return lines


def _off_mla_lines(result: ModelMapping) -> list[str]:
    """A line for each reason for which products are off the MLA."""
    names = defaultdict[str, list[str]](list)
    for product in result.off_mla:
        names[product.reason].append(product.isolated.layer.name)
    return [f"Off the MLA, and not counted: {some_names(them)}: {printable(reason)}" for reason, them in names.items()]


def _figures(cycles: float | None, energy: float | None, utilisation: float | None) -> list[str]:
    if cycles is None or energy is None:
        return ["-", "-", "-"]
    return [f"{cycles:,.0f}", f"{energy / PICOJOULES_PER_MICROJOULE:,.3f}", f"{utilisation:.1%}"]


def _footer(results: Sequence[ModelMapping]) -> str:
    """One line that says where the figures come from, and what they assume."""
    options, seconds = results[0].options, duration(sum(result.search_seconds for result in results))
    method = (
        f"Estimates of the {options.cost_model} cost model, for the least {options.objective}; searched in {seconds}."
    )
    return " ".join([method, *dict.fromkeys(note for result in results for note in result.notes)])
