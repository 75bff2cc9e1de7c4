"""Give every op a back end, and gather the ops into few, numbered stages.

%a = graph.exp %x                 %a = apu.stage 1 (%p = %x) { graph.exp }
%b = graph.host %a        ->      %b = graph.stage 2 (%q = %a) { graph.host }
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import heappop, heappush

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from ..dialects.apu import ApuStageOp
from ..dialects.graph import ConstantOp, CpuStageOp, Primitive, StageOp, YieldOp
from ..dialects.interfaces import free_values
from ..dialects.locations import node_names
from ..dialects.module import add_notice, main_function
from ..dialects.tensors import is_static
from ..errors import ModelError
from .rewriting import is_partitioned


def _has_kernel(op: Operation) -> bool:
    """Control flow is compiled if all that is in it is."""
    return all(
        (isinstance(inner, Primitive | ConstantOp | YieldOp) or inner.regions)
        and all(map(is_static, (*inner.operands, *inner.results)))
        for inner in op.walk()
    )


def schedule(places: Mapping[Operation, type[StageOp]]) -> list[list[Operation]]:
    """Runs of ops with one back end, in an order that can run. A run takes every op that becomes ready."""
    ops = list(places)
    users: dict[Operation, list[int]] = defaultdict(list)
    waiting = Counter[int]()
    for number, op in enumerate(ops):
        for producer in {value.owner for value in free_values([op])}:
            if isinstance(producer, Operation) and producer in places:
                users[producer].append(number)
                waiting[number] += 1
    ready: dict[type[StageOp], list[int]] = defaultdict(list)
    for number, op in enumerate(ops):
        if not waiting[number]:
            ready[places[op]].append(number)
    runs: list[list[Operation]] = []
    while queue := min(filter(None, ready.values()), default=None):
        runs.append([])
        while queue:
            runs[-1].append(op := ops[heappop(queue)])
            for user in users[op]:
                waiting[user] -= 1
                if not waiting[user]:
                    heappush(ready[places[ops[user]]], user)
    return runs


def outline(kind: type[StageOp], number: int, ops: list[Operation], before: Operation) -> None:
    """Move ops into a new stage, which gets its own copy of each constant that they use."""
    inside = {inner for op in ops for inner in op.walk()}
    results = [value for op in ops for value in op.results if any(use.operation not in inside for use in value.uses)]
    body, inputs, renamed = Block(), list[SSAValue](), dict[SSAValue, SSAValue]()
    for op in ops:
        for value in free_values([op]):
            if value in renamed or value.owner in inside:
                continue
            if isinstance(value.owner, ConstantOp):
                body.add_op(value.owner.clone(renamed))
            else:
                inputs.append(value)
                renamed[value] = body.insert_arg(value.type, len(body.args))
        op.detach()
        body.add_op(op)
        for inner in op.walk():
            inner.operands = [renamed.get(value, value) for value in inner.operands]
    body.add_op(end := YieldOp(*results))
    stage = kind(number, inputs, body)
    for old, new in zip(results, stage.results, strict=True):
        old.replace_uses_with_if(new, lambda use: use.operation is not end and use.operation not in inside)
    assert before.parent is not None
    before.parent.insert_op_before(stage, before)


@dataclass(frozen=True)
class PartitionPass(ModulePass):
    name = "partition"

    strict: bool = False
    """Refuse a model that needs a CPU stage."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_partitioned(op):
            return
        block = main_function(op).body.block
        *ops, end = block.ops
        places: dict[Operation, type[StageOp]] = {
            inner: ApuStageOp if _has_kernel(inner) else CpuStageOp
            for inner in ops
            if not isinstance(inner, ConstantOp) or inner.result in end.operands
        }
        self._report(op, [inner for inner, kind in places.items() if kind is CpuStageOp])
        for number, run in enumerate(schedule(places), 1):
            outline(places[run[0]], number, run, end)
        for inner in ops:
            if inner not in places:
                block.erase_op(inner)

    def _report(self, module: ModuleOp, fallbacks: list[Operation]) -> None:
        names = ", ".join(dict.fromkeys(name for op in fallbacks for name in node_names(op) or [op.name]))
        if fallbacks and self.strict:
            raise ModelError(
                f"these nodes have no compiled kernel: {names}. Leave out --strict to run them in a CPU stage, "
                "or end the model before them with --outputs."
            )
        if fallbacks:
            add_notice(module, f"these nodes have no compiled kernel, and run on the interpreter: {names}")
