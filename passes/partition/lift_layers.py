"""Where the MLA's rules refuse a layer for its form alone, write it in the form that they take, which is 4-D.

                                               %pixels = graph.reshape %x : tensor<1x1x1x512xi8>
%sums = graph.matmul %x, %w             ->     %sums = graph.conv %pixels, %w_1x1 : tensor<1x1x1x10xi32>
%y = graph.requantize %sums, ...               %y = graph.reshape (graph.requantize %sums, ...) : tensor<1x10xi8>

A product with constant weights becomes a convolution. Each pool and reduction also gets a cast of its own. Beside
a vector unit, a gather by constant indices, as in a resize, becomes slices and a concatenation, or a product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...dialects.common.module import target_of
from ...dialects.common.numbers import IntsAttr
from ...dialects.common.tensors import Shape, dtype_of, shape_of
from ...dialects.graph import (
    CastOp,
    ConvOp,
    GatherOp,
    GraphBuilder,
    LookupOp,
    MatmulOp,
    Pointwise,
    PoolOp,
    Primitive,
    ReduceOp,
    ReshapeOp,
    constant_value,
)
from ...dialects.graph.integer import is_byte
from ...targets.rules import Unit
from ..rewriting import Rule, rewrite
from ..simplify.fold import merge_views
from .placement_facts import facts, operator_name, refusal
from .split_gathers import split_gather

_RANK = 4
_NEUTRAL = {"sizes": 1, "strides": 1, "dilations": 1, "before": 0, "after": 0}
"""A window's settings along an axis that it does not slide over."""

Lifting = Callable[[Shape], Shape]


def _after_batch(shape: Shape) -> Shape:
    """A shape with new axes of length 1 after its first."""
    return (shape[0], *[1] * (_RANK - len(shape)), *shape[1:])


def _in_front(shape: Shape) -> Shape:
    """A shape with new axes of length 1 before its first."""
    return (1,) * (_RANK - len(shape)) + shape


def _lifted_axis(axis: int, rank: int) -> int:
    """Where `_after_batch` puts an axis."""
    return 0 if axis == 0 else axis + _RANK - rank


def _lift(build: GraphBuilder, x: SSAValue, rank: int, lifting: Lifting = _after_batch) -> SSAValue:
    """An operand of an op of some rank, reshaped to suit the 4-D op. A vector broadcasts as it is."""
    shape = shape_of(x)
    if len(shape) <= 1:
        return x
    return build.reshape(x, lifting((1,) * (rank - len(shape)) + shape))


def _would_take(mla: Unit, op: Primitive, operator: str) -> bool:
    """Whether the MLA's rules would accept an op if it were 4-D, and this operator."""
    old = facts(op)
    axes = [_lifted_axis(int(axis), len(op.shape)) for axis in old["axis"]]
    return mla.refusal(operator, {**old, "rank": [_RANK], "axis": axes}) is None


def _lifting_before(op: Primitive) -> Lifting | None:
    """How the layer that gives one of an op's operands was lifted, if one was."""
    for value in op.inputs:
        if isinstance(value.owner, ReshapeOp) and len(shape_of(value)) > 1:
            for lifting in (_after_batch, _in_front):
                if shape_of(value.owner.input) == lifting(shape_of(value)):
                    return lifting
    return None


def _lift_matmul(mla: Unit, op: MatmulOp, build: GraphBuilder) -> SSAValue | None:
    (left, right), rank = op.inputs, len(op.shape)
    if len(shape_of(right)) == 2 and constant_value(right) is not None and _would_take(mla, op, "conv"):
        return build.conv(_lift(build, left, rank), build.reshape(right, _in_front(shape_of(right))))
    if rank < _RANK and _would_take(mla, op, "matmul"):
        return build.matmul(_lift(build, left, rank, _in_front), _lift(build, right, rank, _in_front))
    return None


def _lift_window(op: ConvOp | PoolOp | ReduceOp, build: GraphBuilder) -> SSAValue:
    rank = len(op.shape)
    x = _lift(build, op.inputs[0], rank)
    if isinstance(op, ReduceOp):
        return build.reduce(x, op.by.data, [_lifted_axis(axis, rank) for axis in op.axes.data])
    settings: dict[str, IntsAttr] = {}
    if isinstance(op, PoolOp):  # Its window has every axis, and a convolution's only the spatial ones.
        for name, (batch, *others) in vars(op.window).items():
            settings[name] = IntsAttr.of((batch, *[_NEUTRAL[name]] * (_RANK - rank), *others))
        return build.add(op.rebuilt([x], **settings))
    for name in ("strides", "dilations", "before", "after"):
        settings[name] = IntsAttr.of((_NEUTRAL[name], *getattr(op.window, name)))
    weights = build.reshape(op.inputs[1], (1, *shape_of(op.inputs[1])))
    return build.add(op.rebuilt([x, weights], **settings))


def _lift_pointwise(mla: Unit, op: Primitive, build: GraphBuilder) -> SSAValue | None:
    """Post-processing is also lifted where the rules accept it, to stay next to its lifted layer."""
    lifting = _lifting_before(op)
    if dtype_of(op.result).kind == "f" or (lifting is None and refusal(mla, op) is None):
        return None
    return build.add(op.rebuilt([_lift(build, x, len(op.shape), lifting or _after_batch) for x in op.inputs]))


def _lift_layer(mla: Unit, op: Primitive, build: GraphBuilder) -> SSAValue | None:
    rank, lifted = len(op.shape), None
    if isinstance(op, MatmulOp):
        if rank <= _RANK and refusal(mla, op) is not None:
            lifted = _lift_matmul(mla, op, build)
    elif 2 <= rank < _RANK and _would_take(mla, op, operator_name(op)):
        if isinstance(op, Pointwise | LookupOp):
            lifted = _lift_pointwise(mla, op, build)
        elif isinstance(op, ConvOp | PoolOp | ReduceOp) and refusal(mla, op) is not None:
            lifted = _lift_window(op, build)
    return None if lifted is None else build.reshape(lifted, op.shape)


def _unshare_widening(module: ModuleOp) -> None:
    """Give each pool and reduction its own cast. The MLA widens bytes as it sums them, and has no result to share."""
    for op in [op for op in module.walk() if isinstance(op, PoolOp | ReduceOp)]:
        cast = op.inputs[0].owner
        if isinstance(cast, CastOp) and is_byte(cast.inputs[0]) and not cast.result.has_one_use():
            own = cast.clone()
            Rewriter.insert_op(own, InsertPoint.before(op))
            op.operands[0] = own.result


@dataclass(frozen=True)
class LiftLayersPass(ModulePass):
    """Rewrites as 4-D the layers that the MLA's rules refuse for their form alone."""

    name = "lift-layers"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        if target.has_vector_unit:
            rewrite(op, Rule(GatherOp, split_gather))
        if target.accelerator is not None:
            rewrite(op, Rule(Primitive, partial(_lift_layer, target.rules.mla)), merge_views)
            _unshare_widening(op)
