"""The register tiles that a problem allows. Each is one that lowering accepts, and that fits the registers."""

from collections.abc import Iterator

from ...algebra.rounding import ceil_div
from ...algebra.schedule import Axis
from ...algebra.space import PAIR
from .problem import Problem
from .registers import RegisterTile, runs_on

MAX_PRODUCT_VECTORS = 8
MAX_PRODUCT_ROWS = 16
MAX_PRODUCT_STEPS = 4
LEAST_PAIRED_LANES = 8
MAX_BODY = 56
"""The most multiply-adds in one piece of straight code. More only cost time in the C compiler."""
MAX_BLOCKED_VECTORS = 4
UNPACKING_REGISTERS = 3
"""A mask, a broadcast factor and a product. Each vector of a blocked tile also holds its words, and their codes."""
MAX_LANEWISE_VECTORS = 4
MAX_LANEWISE_ROWS = 14
MAX_PACKED = 4
"""The most vectors that one pack interleaves, such as an image's channels."""
MAX_SHORT_AXIS = 9
"""An axis of up to this size, such as a window's, may be written out whole."""


def register_tiles(problem: Problem) -> Iterator[RegisterTile]:
    """The candidates, with vectors along either of the last two parallel axes, along the last reduced one, or none."""
    parallel = problem.collapsed(name for name, _ in problem.parallel)
    reduced = problem.collapsed(name for name, _ in problem.reduced)
    axes = (*parallel, *reduced)
    if problem.periods and not reduced:
        yield _transform(problem, axes)
        return
    if problem.streams and reduced and parallel and _is_streamed_along(problem, parallel[-1]):
        yield from _streamed_products(problem, parallel[-1], reduced)
        return
    for lane in [*reversed(parallel[-2:]), *reduced[-1:], None]:
        if not reduced:
            yield RegisterTile(axes, lane, _width(problem, lane))
        elif lane is not None and _is_outer_product(problem, lane):
            yield from _outer_products(problem, lane, reduced)
            yield from _paired_products(problem, lane, reduced)
        elif lane is not None and (tile := _shared_rows(problem, lane, axes)) is not None:
            yield tile
        elif problem.lanes > 1 or not parallel or lane == parallel[-1]:  # Single lanes are alike along any axis.
            yield from _lanewise(problem, lane, axes)
    if not reduced and problem.is_packed and len(parallel) > 1 and (count := problem.size(parallel[-1])) <= MAX_PACKED:
        yield RegisterTile(axes, parallel[-2], problem.lanes, expanded=((parallel[-1], count),))
    if not reduced and parallel and problem.size(parallel[-1]) <= MAX_SHORT_AXIS:
        yield RegisterTile(axes, lane=None, width=1, row=parallel[-1], rows=problem.size(parallel[-1]))


def _width(problem: Problem, lane: Axis | None) -> int:
    return 1 if lane is None else problem.lanes


def _transform(problem: Problem, axes: tuple[Axis, ...]) -> RegisterTile:
    """The one tile for a space with periods, such as a Winograd transform's: a whole period of each."""
    expanded = tuple(((name,), period) for name, period in problem.periods)
    lane = None if axes[-1] in dict(expanded) else axes[-1]
    return RegisterTile(axes, lane, _width(problem, lane), expanded=expanded)


def _shared_rows(problem: Problem, lane: Axis, axes: tuple[Axis, ...]) -> RegisterTile | None:
    """For a few rows times a transposed matrix: all the rows at once, so that the matrix is read in one pass."""
    if not problem.is_reduced(lane) or len(problem.factors) != 2 or problem.lanes == 1:
        return None
    matrix = max(problem.factors, key=lambda factor: factor.total_bytes)
    shared = [axis for axis in axes if not problem.is_reduced(axis) and not matrix.uses(axis)]
    if matrix.is_packable or len(shared) != 1 or problem.size(shared[0]) > problem.registers // 2:
        return None
    vectors = min(ceil_div(problem.size(lane), problem.lanes), MAX_LANEWISE_VECTORS)
    return RegisterTile(axes, lane, problem.lanes, vectors, shared[0], problem.size(shared[0]), slides=True)


def _lanewise(problem: Problem, lane: Axis | None, axes: tuple[Axis, ...]) -> Iterator[RegisterTile]:
    """Tiles in which each lane works on its own: for depthwise convolutions, pools and other reductions."""
    width = _width(problem, lane)
    row = next((axis for axis in reversed(axes) if axis != lane and not problem.is_reduced(axis)), None)
    window = axes[-1] if axes[-1] != lane and problem.size(axes[-1]) <= MAX_SHORT_AXIS else None
    steps = problem.size(window) if window else 1

    most_vectors = 1
    if lane and not problem.is_reduced(lane) and not window:
        most_vectors = min(ceil_div(problem.size(lane), width), MAX_LANEWISE_VECTORS)
    most_rows = min(problem.size(row), MAX_LANEWISE_ROWS) if row else 1
    # A window's inputs are loaded once each and used at once, so beside the sums only its weights stay in registers.
    temporaries = 2 if problem.step_work > 1 else 1
    accumulators = problem.registers - steps - temporaries
    for vectors in range(1, most_vectors + 1):
        for rows in range(1, max(1, min(accumulators // vectors, most_rows)) + 1):
            yield RegisterTile(axes, lane, width, vectors, row, rows, window, steps, slides=True)


def _is_outer_product(problem: Problem, lane: Axis) -> bool:
    """Whether the reduction has two factors, of which one is the same in all lanes."""
    if problem.is_reduced(lane) or len(problem.factors) != 2:
        return False
    return any(factor.lane_stride(lane) == 0 for factor in problem.factors)


def _outer_products(problem: Problem, lane: Axis, reduced: list[Axis]) -> Iterator[RegisterTile]:
    """Tiles in which one factor is broadcast along the lanes, and the other's vectors are shared by the rows."""
    step = reduced[-1]
    dot = _dot_steps(problem, lane, step)
    free_registers = problem.registers - 1  # One holds the broadcast factor.
    if problem.dot and dot > 1:
        free_registers -= problem.dot.spare_registers

    for row in _row_axes(problem, lane):
        axes = _axes_with_row(problem, row, reduced)
        if lane not in axes:
            continue
        most_rows = _most_rows(problem, row)
        for vectors in _vector_counts(problem, lane):
            rows_that_fit = free_registers // vectors - 1  # One row of registers holds the shared vectors.
            if problem.dot and dot > 1 and problem.dot.scalar_sums:
                rows_that_fit = problem.dot.scalar_sums // (vectors * problem.lanes)
            for rows in range(1, min(rows_that_fit, most_rows) + 1):
                steps = 1
                if not problem.cpu.isa.hoists_loads:  # There, each further step would need registers of its own.
                    steps = _unrolled_steps(problem.size(step) // dot, rows * vectors)
                yield RegisterTile(axes, lane, problem.lanes, vectors, row, rows, step, steps, dot)


def _paired_products(problem: Problem, lane: Axis, reduced: list[Axis]) -> Iterator[RegisterTile]:
    """Outer products of half as many lanes, for two steps at a time, if the last vector would be half empty."""
    inputs, weights = problem.factors
    step, width = reduced[-1], problem.lanes // PAIR
    is_cut = any(name in lane for name, _ in problem.panels)
    if not problem.has_float_factors or problem.lanes < LEAST_PAIRED_LANES or is_cut or inputs.uses(lane):
        return
    are_in_pairs = inputs.stride(step) == 1 and problem.sizes[step[-1]] % PAIR == 0 and weights.is_packable
    if not are_in_pairs or len(lane) > 1 or not 0 < problem.size(lane) % problem.lanes <= width:
        return
    vectors = ceil_div(problem.size(lane), width)
    if vectors > MAX_PRODUCT_VECTORS:
        return
    for row in _row_axes(problem, lane):
        axes = _axes_with_row(problem, row, reduced)
        if lane not in axes:
            continue
        rows_that_fit = (problem.registers - 1) // vectors - 1
        for rows in range(1, min(rows_that_fit, _most_rows(problem, row)) + 1):
            steps = _unrolled_steps(problem.size(step) // PAIR, rows * vectors)
            yield RegisterTile(axes, lane, width, vectors, row, rows, step, steps, PAIR)


def _is_streamed_along(problem: Problem, lane: Axis) -> bool:
    """Whether the weights vary along an axis, and nothing else in the reduction does."""
    return all(factor.uses(lane) == factor.is_packable for factor in problem.factors)


def _streamed_products(problem: Problem, lane: Axis, reduced: list[Axis]) -> Iterator[RegisterTile]:
    """Outer products of weights in streams. One row waits for memory, and so reads from every stream at once."""
    step, row = reduced[-1], _row_axes(problem, lane)[-1]
    axes = _axes_with_row(problem, row, reduced)
    most_vectors = ceil_div(problem.size(lane), problem.lanes)
    if row is None:
        steps = 1 if problem.partial_terms else min(MAX_PRODUCT_STEPS, problem.size(step))
        yield RegisterTile(axes, lane, problem.lanes, min(problem.streams, most_vectors), step=step, steps=steps)
    elif not problem.partial_terms:
        yield from _outer_products(problem, lane, reduced)
    else:
        # The partial sums stay in registers. The others are touched once a step, so the stack will do for them.
        for vectors in range(1, min(most_vectors, MAX_BLOCKED_VECTORS) + 1):
            rows_that_fit = (problem.registers - UNPACKING_REGISTERS) // vectors - 2
            for rows in range(1, min(max(1, rows_that_fit), _most_rows(problem, row)) + 1):
                yield RegisterTile(axes, lane, problem.lanes, vectors, row, rows)


def _dot_steps(problem: Problem, lane: Axis, step: Axis) -> int:
    """How many elements of the reduction one instruction can take: 1, unless a dot product fits."""
    if problem.dot is None or lane not in problem.dot_lanes:
        return 1
    activations, weights = problem.factors
    group = problem.dot.group_bytes // activations.itemsize
    has_whole_groups = activations.stride(step) == 1 and problem.sizes[step[-1]] % group == 0
    return group if has_whole_groups and weights.is_packable and weights.uses(step[-1:]) else 1


def _row_axes(problem: Problem, lane: Axis) -> list[Axis | None]:
    """The axes along which rows can share their vectors: all such dimensions as one, or the last seamless ones."""
    shared = [factor for factor in problem.factors if factor.uses(lane)]
    steady = [name for name, _ in problem.parallel if name not in problem.varying]
    names = tuple(name for name in steady if not any(factor.uses((name,)) for factor in shared))
    if not names:
        return [None]
    seamless = problem.collapsed(names)[-1]
    return [names] if seamless == names else [names, seamless]


def _axes_with_row(problem: Problem, row: Axis | None, reduced: list[Axis]) -> tuple[Axis, ...]:
    """All the axes in their natural order, when the dimensions of `row` are collapsed into one."""
    axes = problem.collapsed(name for name, _ in problem.parallel if row is None or name not in row)
    if row is not None:
        axes.append(row)
    names = list(problem.sizes)
    return tuple(sorted(axes + reduced, key=lambda axis: names.index(axis[0])))


def _most_rows(problem: Problem, row: Axis | None) -> int:
    """The limit on a product's rows that is set by how they lie in memory."""
    if row is None:
        return 1
    costs = problem.cpu.costs
    most = min(problem.size(row), MAX_PRODUCT_ROWS)
    for factor in problem.factors:
        stride = factor.stride(row)
        if stride is None or not runs_on(problem, factor, row):
            most = min(most, costs.pointer_registers)
        if stride is not None and stride > 0 and stride * factor.itemsize % costs.colliding_stride_bytes == 0:
            most = min(most, costs.l1_ways)
    return most


def _vector_counts(problem: Problem, lane: Axis) -> list[int]:
    """How many vectors wide a product's tile may be. Packed weights are cut into panels that wide."""
    most = min(ceil_div(problem.size(lane), problem.lanes), MAX_PRODUCT_VECTORS)
    is_packed = any(factor.is_packable and factor.uses(lane) for factor in problem.factors)
    extents = [extent for name, extent in problem.panels if is_packed and name in lane]

    def fits(vectors: int) -> bool:
        return vectors == 1 or all(extent % (vectors * problem.lanes) == 0 for extent in extents)

    return [vectors for vectors in range(1, most + 1) if fits(vectors)]


def _unrolled_steps(trips: int, accumulators: int) -> int:
    """The most steps that divide a reduction's trips, and keep the straight code short."""
    for steps in range(MAX_PRODUCT_STEPS, 1, -1):
        if trips % steps == 0 and steps * accumulators <= MAX_BODY:
            return steps
    return 1
