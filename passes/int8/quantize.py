"""Rounds a calibrated model's layers to 8 bits, in the form that a QDQ model has. It still computes in float.

    %x = graph.observed %input, %mean low -1.0 high 1.0
    %y = graph.add (graph.conv %x, %weights), %bias

becomes

    %x = graph.dequantize (graph.quantize %input, %scale, %zero), %scale, %zero
    %y = graph.add (graph.conv %x, (graph.dequantize %int8_weights, ...)), (graph.dequantize %int32_bias, ...)
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
from xdsl.builder import Builder
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint

from ...dialects.common.locations import node_names
from ...dialects.common.module import main_function
from ...dialects.common.tensors import Array, rank_of
from ...dialects.graph import (
    ConcatOp,
    ContractionOp,
    DequantizeOp,
    GatherOp,
    GraphBuilder,
    ObservedOp,
    PoolOp,
    Primitive,
    constant_value,
)
from ...errors import ModelError
from .equalisation import Equalisation
from .layer_weights import (
    Observation,
    RoundedWeights,
    bias_of,
    byte_weights,
    finite_weights,
    other_operand,
    word_weights,
)
from .quantize_grid import SMALLEST_SCALE, WORD_REACH, Grid, round_rows
from .quantize_plan import (
    WORDS,
    Choice,
    Precision,
    Role,
    RoundingPlan,
    activations,
    embeddings,
    has_plain_weights,
    is_constant,
    layers,
    picks_elements,
)
from .words import Span, WordRounding, on_grid


@dataclass(frozen=True)
class RoundedTensor:
    """The dequantized bytes of a tensor, and the scales by which its channels were divided first."""

    value: SSAValue
    scales: Array | None


@dataclass(frozen=True)
class QuantizePass(ModulePass):
    name = "quantize"

    keep_float: tuple[str, ...] = ()
    """Patterns, as in a shell, for the names of nodes that stay in float."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        block = main_function(op).body.block
        if seen := take_observations(block):
            round_layers(block, seen, dict.fromkeys(matching(block, self.keep_float), Precision.FLOAT))


def matching(block: Block, patterns: Iterable[str]) -> set[Operation]:
    """The ops of the nodes that some patterns name. A name that holds brackets also matches itself."""
    found: set[Operation] = set()
    for pattern in patterns:
        ops = [op for op in block.ops if _matches(op, pattern)]
        if not ops:
            names = ", ".join(name for op in layers(block)[:3] for name in node_names(op)[:1])
            raise ModelError(
                f"no node matches {pattern!r}, so none can be kept in float. Layers are named like {names}"
            )
        found.update(ops)
    return found


def _matches(op: Operation, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in node_names(op))


def take_observations(block: Block) -> dict[SSAValue, Observation]:
    """Removes calibration's marks, and gives what each said of its tensor."""
    seen: dict[SSAValue, Observation] = {}
    for op in [op for op in block.ops if isinstance(op, ObservedOp)]:
        x, mean = op.input, op.mean
        if (means := constant_value(mean)) is None:
            raise ModelError("the means of graph.observed must be a constant: keep the .weights file beside the IR")
        seen[x] = Observation(Grid.covering(*op.range), means, op.range)
        op.result.replace_all_uses_with(x)
        block.erase_op(op)
        _erase_if_unused(mean)
    return seen


def with_centred_factors(block: Block, seen: Mapping[SSAValue, Observation]) -> dict[SSAValue, Observation]:
    """With no zero point in either operand of a product of two tensors, so that an array has nothing to correct."""
    centred = dict(seen)
    factors = [value for op in layers(block) if not has_plain_weights(op) for value in activations(op)]
    for value in factors:  # which grows meanwhile, as an op that moves a tensor keeps its grid
        if value in seen:
            centred[value] = replace(seen[value], grid=seen[value].grid.centred(), equalisation=None)
        if isinstance(value.owner, Operation) and picks_elements(value.owner):
            factors += [operand for operand in activations(value.owner) if operand not in factors]
    return centred


def round_layers(
    block: Block,
    seen: dict[SSAValue, Observation],
    choice: Choice | None = None,
    weights: Mapping[Operation, RoundedWeights] | None = None,
    spans: Mapping[SSAValue, Span] | None = None,
) -> dict[SSAValue, RoundedTensor]:
    """Quantizes embeddings, and the layers whose inputs were seen, as `choice` says. Gives each tensor's new value.

    Without `weights`, which calibration rounds with what it knows of their inputs, each is rounded by itself.
    With `spans`, the target has a vector unit, and what passes between that and the array is rounded to words.
    """
    choice = choice or {}
    known = [op for op in layers(block) if all(value in seen for value in activations(op))]
    chosen = [op for op in known if op not in choice]
    inputs = {op: op.inputs[0] for op in known}
    plan = RoundingPlan(block, chosen, choice)
    equalised = equalisations(plan, seen)
    by_rows = row_grids(plan, seen)
    grids = _choose_grids(block, seen, plan, equalised)
    rounded = {
        value: _round(value, grid, equalised.get(value), plan)
        for value, grid in grids.items()
        if value in plan.rounded and value not in by_rows
    }
    peaks = {value: _round_by_rows(value, grid, plan) for value, grid in by_rows.items()}
    precisions: Choice = {op: choice.get(op, Precision.INT8) for op in known if choice.get(op) is not Precision.FLOAT}
    word_grids = {} if spans is None else WordRounding(block, spans, precisions).grids
    for op, x in inputs.items():
        if choice.get(op) in WORDS:
            observation = seen[x]
            if op.inputs[0] in word_grids or choice[op] is Precision.INT16X8:
                observation = replace(observation, equalisation=None)
            grid, reach = word_grids.get(op.inputs[0]) or (_round_to_words(op, observation), WORD_REACH)
            if choice[op] is Precision.INT16:
                steps = word_weights(op, observation, grid.scale, reach)
            else:
                steps = weights[op] if weights else byte_weights(op, observation, is_equalised=False)
            _replace_weights(op, steps, grid.scale)
        elif op not in choice and is_constant(op.inputs[1]):
            steps = weights[op] if weights else byte_weights(op, seen[x], x in equalised)
            _replace_weights(op, steps, by_rows.get(x, grids[x]).scale)
            if x in peaks:
                _multiply_result(op, peaks[x])
        elif op not in choice and is_constant(op.inputs[0]):
            _round_left_weights(op)
    for gather in embeddings(block):
        if gather not in choice:
            _round_embeddings(gather)
    return rounded


def equalisations(plan: RoundingPlan, seen: dict[SSAValue, Observation]) -> dict[SSAValue, Equalisation]:
    """The rounded tensors that gain from a scale for each channel, and whose neighbours can take those scales in."""
    by_rows = row_grids(plan, seen)
    wanted = {value: seen[value].equalisation for value in plan.rounded if value in seen and value not in by_rows}
    return {value: scales for value, scales in wanted.items() if scales is not None and not plan.obstacles(value)}


def row_grids(plan: RoundingPlan, seen: dict[SSAValue, Observation]) -> dict[SSAValue, Grid]:
    """The rounded tensors that gain from a scale for each row, and whose neighbours allow it."""
    wanted = {value: observation.row_grid for value, observation in seen.items() if value in plan.rounded}
    return {value: grid for value, grid in wanted.items() if grid is not None and plan.can_scale_rows(value)}


def _choose_grids(
    block: Block, seen: dict[SSAValue, Observation], plan: RoundingPlan, equalised: dict[SSAValue, Equalisation]
) -> dict[SSAValue, Grid]:
    """Each rounded tensor's own grid. An op that moves one tensor keeps that tensor's, so it needs no rescaling."""
    grids: dict[SSAValue, Grid] = {}
    for value in (*block.args, *(result for op in block.ops for result in op.results)):
        op = value.owner
        is_move = isinstance(op, Primitive) and plan.roles.get(op) is Role.MOVE and not isinstance(op, ConcatOp)
        if value in equalised:
            grids[value] = equalised[value].grid
        elif isinstance(op, Primitive) and is_move and op.inputs[0] in grids:
            grids[value] = grids[op.inputs[0]]
        elif value in plan.rounded and value in seen:
            grids[value] = seen[value].grid
    return grids


def _round(value: SSAValue, grid: Grid, equalisation: Equalisation | None, plan: RoundingPlan) -> RoundedTensor:
    """Puts a quantize and a dequantize between a tensor and those who are to read it rounded."""
    owner = value.owner
    if isinstance(owner, Operation):
        build = GraphBuilder(Builder(InsertPoint.after(owner)), owner.location)
    else:
        first = next(op for op in owner.ops if op in plan.integer and value in op.operands)
        build = GraphBuilder(Builder(InsertPoint.at_start(owner)), first.location)
    uses = [use for use in value.uses if plan.reads_rounded(use.operation, value)]
    scales = None if equalisation is None else equalisation.scales
    rounded = restored = on_grid(build, value if scales is None else _divided(build, value, scales, plan), grid)
    weighted = {use.operation for use in uses if use.operation in plan.integer and has_plain_weights(use.operation)}
    if scales is not None and len(weighted) < len(uses):
        restored = build.apply("mul", rounded, scales)
    for use in uses:
        use.operation.operands[use.index] = rounded if use.operation in weighted else restored
    _erase_if_unused(value)  # a pool that was made anew
    return RoundedTensor(rounded, scales)


def _divided(build: GraphBuilder, value: SSAValue, scales: Array, plan: RoundingPlan) -> SSAValue:
    """A tensor over its channels' scales. They go before a max pool, to join the multipliers of the layer there."""
    pool = value.owner
    if not plan.passes_scales(pool):
        return build.apply("mul", value, 1 / scales)
    return build.add(PoolOp(build.apply("mul", pool.input, 1 / scales), pool.by.data, pool.window))


def _round_by_rows(value: SSAValue, grid: Grid, plan: RoundingPlan) -> SSAValue:
    """Gives the layers that read a tensor its rounded rows, each over its own peak. Returns those peaks."""
    assert isinstance(value.owner, Operation)
    build = GraphBuilder(Builder(InsertPoint.after(value.owner)), value.owner.location)
    readers = [use.operation for use in value.uses if use.operation in plan.integer]
    peaks = build.apply("max", build.reduce(build.apply("abs", value), "max", [rank_of(value) - 1]), SMALLEST_SCALE)
    rounded = on_grid(build, build.apply("mul", value, build.apply("div", 1, peaks)), grid)
    for op in readers:
        op.operands[0] = rounded
    return peaks


def _multiply_result(op: ContractionOp, factor: SSAValue) -> None:
    product = GraphBuilder(Builder(InsertPoint.after(op)), op.location).apply("mul", op.result, factor)
    op.result.replace_uses_with_if(product, lambda use: use.operation is not product.owner)


def _round_to_words(op: ContractionOp, input: Observation) -> Grid:
    """Rounds a layer's input to int16, and gives its grid. The clamp is what proves that the sums fit."""
    build, x = GraphBuilder(Builder(InsertPoint.before(op)), op.location), op.inputs[0]
    if input.equalisation is not None:
        x = build.apply("mul", x, 1 / input.equalisation.scales)
        grid = Grid.of_words(input.equalisation.low, input.equalisation.high)
    else:
        grid = Grid.of_words(*input.extremes)
    low, high = grid.reached(WORD_REACH)
    op.operands[0] = on_grid(build, build.apply("smaller", build.apply("larger", x, low), high), grid)
    return grid


def _round_left_weights(op: ContractionOp) -> None:
    """Rounds a constant on the left of a matmul to symmetric int8, with a scale for each row."""
    build = GraphBuilder(Builder(InsertPoint.before(op)), op.location)
    _replace_constant(op, 0, _dequantized(build, *round_rows(finite_weights(op, op.inputs[0]))))


def _round_embeddings(op: GatherOp) -> None:
    """Stores a table in int8, with a scale for each row. Only the rows that are picked become floats."""
    table = constant_value(op.data)
    if table is None or not np.isfinite(table).all():
        return
    build, data = GraphBuilder(Builder(InsertPoint.before(op)), op.location), op.data
    steps, scales = (build.gather(build.constant(part), op.indices, op.axis.data) for part in round_rows(table))
    product = build.apply("mul", build.cast(steps, np.float32), scales)
    op.result.replace_all_uses_with(product)
    op.detach()
    op.erase()
    _erase_if_unused(data)


def _replace_weights(op: ContractionOp, weights: RoundedWeights, input_scale: float) -> None:
    """Gives a layer its rounded weights, and an int32 bias that makes up for their mean error."""
    adder, bias = bias_of(op)
    build = GraphBuilder(Builder(InsertPoint.before(op)), op.location)
    _replace_constant(op, 1, _dequantized(build, weights.steps, weights.scales))

    bias_scales = weights.scales * np.float32(input_scale)
    limits = np.iinfo(np.int32)
    bias_steps = np.rint((bias - weights.drift) / bias_scales).clip(limits.min, limits.max)
    build = GraphBuilder(Builder(InsertPoint.after(op)), op.location)
    bias_value = _dequantized(build, bias_steps.astype(np.int32), bias_scales)
    if adder is not None:
        _replace_constant(adder, other_operand(adder, op.result), bias_value)
    else:
        total = build.apply("add", op.result, bias_value)
        op.result.replace_uses_with_if(total, lambda use: use.operation is not total.owner)


def _dequantized(build: GraphBuilder, steps: Array, scales: Array) -> SSAValue:
    operands: Sequence[SSAValue] = build.constant(steps), build.constant(scales), build.constant(0, steps.dtype)
    return build.add(DequantizeOp(*operands))


def _replace_constant(op: Operation, index: int, value: SSAValue) -> None:
    old, op.operands[index] = op.operands[index], value
    _erase_if_unused(old)


def _erase_if_unused(value: SSAValue) -> None:
    if isinstance(value.owner, Operation) and not value.uses:
        value.owner.detach()
        value.owner.erase()
