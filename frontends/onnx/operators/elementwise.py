"""Operators that work on each element alone."""

from xdsl.ir import SSAValue

from ..context import Context
from ..registry import operator


@operator("Add")
def add(g: Context, a: SSAValue, b: SSAValue) -> SSAValue:
    return g.apply("add", a, b)


@operator("Relu")
def relu(g: Context, x: SSAValue) -> SSAValue:
    return g.apply("max", x, 0)
