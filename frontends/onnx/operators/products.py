"""Matrix products."""

from math import prod

from xdsl.ir import SSAValue

from ....dialects.tensors import shape_of
from ..context import Context
from ..registry import operator


@operator("Gemm")
def gemm(
    g: Context,
    a: SSAValue,
    b: SSAValue,
    c: SSAValue | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> SSAValue:
    y = g.matmul(g.transpose(a, (1, 0)) if transA else a, g.transpose(b, (1, 0)) if transB else b)
    y = y if alpha == 1 else g.apply("mul", y, alpha)
    return y if c is None else g.apply("add", y, c if beta == 1 else g.apply("mul", c, beta))


@operator("Flatten")
def flatten(g: Context, x: SSAValue, *, axis: int = 1) -> SSAValue:
    return g.reshape(x, (prod(shape_of(x)[:axis]), prod(shape_of(x)[axis:])))
