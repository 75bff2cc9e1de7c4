"""Place each function's buffers in one arena, reusing the memory of those that are no longer needed.

%a = loop.alloc : memref<16xf32>              %arena = loop.arena : memref<128xui8>
%b = loop.alloc : memref<16xf32>      ->      %a = loop.view %arena offset 0 : memref<16xf32>
%c = loop.alloc : memref<16xf32>              %b = loop.view %arena offset 64 : memref<16xf32>
                                              %c = loop.view %arena offset 0 : memref<16xf32>
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ..dialects import loop
from ..dialects.attributes import buffer_bytes, buffer_type
from ..dialects.module import functions
from ..dialects.numbers import IntAttr
from ..errors import ModelError
from ..mapping.memory import Life, arena_size, plan


def users(buffer: SSAValue) -> Iterator[Operation]:
    """The ops that work on a buffer, or on a view of it."""
    for use in buffer.uses:
        if isinstance(op := use.operation, loop.ViewOp):
            yield from users(op.result)
        elif isinstance(op, loop.TensorOp):
            raise ModelError("plan-memory works on loops: run lower-to-loops first")
        else:
            yield op


def lives(function: FuncOp) -> dict[loop.AllocOp, Life]:
    """Steps count the function's ops in the order of their text."""
    steps = {op: step for step, op in enumerate(function.walk())}
    ends = {op: max(map(steps.__getitem__, op.walk())) for op in steps if isinstance(op, loop.ForOp)}

    def life(alloc: loop.AllocOp) -> Life:
        used = list(users(alloc.result)) or [alloc]
        first, last = min(steps[op] for op in used), max(steps[op] for op in used)
        for op, end in ends.items():
            # What one trip of a loop leaves in the buffer, the next may read.
            if steps[alloc] < steps[op] and any(steps[op] < steps[user] <= end for user in used):
                first, last = min(first, steps[op]), max(last, end)
        return Life(buffer_bytes(alloc.result), first, last)

    return {op: life(op) for op in steps if isinstance(op, loop.AllocOp)}


def plan_function(function: FuncOp) -> None:
    if not (buffers := lives(function)):
        return
    offsets = plan(list(buffers.values()))
    arena = loop.ArenaOp((), buffer_type([arena_size(list(buffers.values()), offsets)], np.dtype(np.uint8)))
    arena.result.name_hint = "arena"
    Rewriter.insert_op(arena, InsertPoint.at_start(function.body.block))
    for alloc, offset in zip(buffers, offsets, strict=True):
        view = loop.ViewOp([arena.result], alloc.result.type, offset=IntAttr(offset))
        view.location = alloc.location
        Rewriter.replace_op(alloc, view)


@dataclass(frozen=True)
class PlanMemoryPass(ModulePass):
    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            plan_function(function)
