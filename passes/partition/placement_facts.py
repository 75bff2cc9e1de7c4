"""What placement knows of an op: the facts that a target's rules limit, and roughly how much work it is."""

from collections.abc import Iterable
from math import prod

from xdsl.ir import Operation, SSAValue

from ...dialects.common.interfaces import free_values
from ...dialects.common.numbers import IntAttr, WordAttr
from ...dialects.common.tensors import bounds_of, dtype_of, is_bounded, room_of, shape_of, sizes_of
from ...dialects.graph import (
    BitcastOp,
    CastOp,
    ConcatOp,
    ConstantOp,
    ConvOp,
    DequantizeOp,
    MatmulOp,
    PadOp,
    Pick,
    PoolOp,
    Primitive,
    QuantizeOp,
    ReduceOp,
    SetSizeOp,
    SliceOp,
    StageOp,
    TransposeOp,
    VectorOp,
    ViewOp,
    YieldOp,
)
from ...dialects.tessellation import BoundaryOp, bytes_of
from ...targets.backend import Backend
from ...targets.rules import Facts, Rules, Unit
from ..staging import leaving


def variables(ops: Iterable[Operation]) -> list[SSAValue]:
    """What some ops read, other than constants."""
    return [value for value in free_values(ops) if not isinstance(value.owner, ConstantOp)]


def has_kernel(op: Operation) -> bool:
    """Whether an op can be compiled. Control flow can be, if all that is in it can."""
    return all(
        (isinstance(inner, Primitive | ConstantOp | SetSizeOp | YieldOp) or inner.regions)
        and all(map(is_bounded, (*inner.operands, *inner.results)))
        for inner in op.walk()
    )


def is_conversion(op: Operation) -> bool:
    """Whether an op only moves data or changes its type, as opposed to computing."""
    moves = isinstance(op, ConstantOp | ViewOp | PadOp | ConcatOp | BoundaryOp)
    return moves or isinstance(op, QuantizeOp | DequantizeOp | CastOp | BitcastOp)


def operator_name(op: Operation | type[Operation]) -> str:
    """An op's name without its dialect, as rules write it."""
    return op.name.partition(".")[2]


def _axes(op: Primitive) -> list[int]:
    """The axes that an op works along, moves, cuts or pads."""
    if isinstance(axis := op.properties.get("axis"), IntAttr):
        return [axis.data]
    match op:
        case ReduceOp():
            return list(op.axes.data)
        case TransposeOp():
            changed = [axis != source for axis, source in enumerate(op.axes.data)]
        case PoolOp():
            changed = [size > 1 or stride > 1 for size, stride in zip(op.sizes.data, op.strides.data, strict=True)]
        case SliceOp():
            changed = [picked != Pick(0, size) for picked, size in zip(op.picks, sizes_of(op.input), strict=True)]
        case PadOp():
            changed = [old != new for old, new in zip(sizes_of(op.input), op.result_sizes, strict=True)]
        case _:
            changed = []
    return [axis for axis, is_changed in enumerate(changed) if is_changed]


def facts(op: Operation) -> Facts:
    """The values of an op that a rule can limit, by the limit's name."""
    found: dict[str, list[int] | list[str]] = {"type": [dtype_of(value).name for value in variables([op])]}
    if not isinstance(op, Primitive):
        return found
    first, shape = bounds_of((*op.inputs, op.result)[0]), bounds_of(op.result)
    found |= {"rank": [len(shape)], "channels": [*first[-1:], *shape[-1:]], "axis": _axes(op)}
    if isinstance(by := op.properties.get("by"), WordAttr):
        found["by"] = [by.data]
    if isinstance(op, ConvOp | PoolOp):
        lists = {"window": op.window.sizes, "stride": op.window.strides, "dilation": op.window.dilations}
        axes = range(len(op.window.sizes)) if isinstance(op, ConvOp) else _axes(op)
        found |= {name: [values[axis] for axis in axes] for name, values in lists.items()}
    if isinstance(op, ConvOp):
        found["groups"] = [op.groups.data]
    if isinstance(op, ReduceOp):
        found["window"] = [first[axis] for axis in op.axes.data]
    if isinstance(op, SliceOp):
        found["stride"] = list(op.steps.data)
    return found


def refusal(unit: Unit, op: Operation) -> str | None:
    """The first of a back end's rules that an op, or one nested in it, breaks."""
    if unit.operators is None:
        return None
    for part in op.walk():
        if isinstance(part, ConstantOp | YieldOp | BoundaryOp):
            continue
        if rule := unit.refusal(operator_name(part), facts(part)):
            return rule
    return None


def operations(op: Operation) -> int:
    """How much work an op is, in multiply-accumulates or steps on one element, at the greatest sizes."""
    match op:
        case ConvOp():
            return room_of(op.result) * prod(shape_of(op.inputs[1])[:-1])
        case MatmulOp():
            return room_of(op.result) * bounds_of(op.inputs[0])[-1]
        case PoolOp():
            return room_of(op.result) * prod(op.sizes.data)
        case ReduceOp():
            return room_of(op.input)
        case VectorOp():
            return prod(op.space) * len(op.program.data)
        case Primitive() if not isinstance(op, ViewOp):
            return room_of(op.result)
        case _:
            return 0


def crossing_bytes(ops: list[Operation]) -> int:
    """The bytes that some ops take from others, and give to them."""
    return sum(map(bytes_of, (*variables(ops), *leaving(ops))))


def estimate_stage(stage: StageOp, rules: Rules) -> tuple[float, float]:
    """The cycles and picojoules of a stage off the MLA, fused or not. A loop's body counts once."""
    if stage.backend is Backend.EV:
        cycles = sum(map(bytes_of, (*stage.inputs, *stage.outputs))) / rules.ev_bytes_per_cycle
        return cycles, cycles * rules.ev_energy_per_cycle
    cycles = sum(map(operations, stage.walk())) / rules.apu_operations_per_cycle
    return cycles, cycles * rules.apu_energy_per_cycle
