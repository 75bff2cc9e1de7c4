"""Give each distinct kernel a function of its own, which then depends on nothing but its text and the target.

%a = loop.tensor %x                   apu.parallel %x, %y kernel exp_41c7 blocks 1 stage 1
%r = apu.kernel {...}         ->      ...
loop.write %y, %r stage 1             func.func @exp_41c7(%block, %in0, %out) {
                                        %a = loop.tensor %in0
                                        %r = apu.kernel {...}
                                        loop.write %out, %r stage 1
                                      }
"""

import hashlib
from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...algebra.sizes import Dim, Size
from ...dialects import apu, loop
from ...dialects.common.interfaces import free_values
from ...dialects.common.module import dims_of, functions, make_function
from ...dialects.common.numbers import IntAttr, SizeAttr, WordAttr
from ...dialects.graph import ConstantOp, ContractionOp, ReducingOp, YieldOp, splat_value
from ...dialects.kernel import KEEPS_DENORMALS
from ...errors import ModelError
from ...mapping.cpu.integers import is_pair_safe
from .dot import PAIR_SAFE, has_safe_pairs

RESULTS = "results"
"""The attribute of a kernel function that says how many of its last arguments it writes."""
_WORDS_IN_NAME = 3
_DIGITS_IN_NAME = 10


def outline_kernels(module: ModuleOp) -> list[FuncOp]:
    """Replace each kernel and border by a launch. Returns the kernel functions that have no loops yet."""
    outliner = _Outliner(module)
    for function in [function for function in functions(module) if RESULTS not in function.attributes]:
        for op in _writers(function):
            if isinstance(op, loop.BorderOp):
                Rewriter.replace_op(op, outliner.launch(op, [op.buffer], op.stage))
            elif op.parent is not None:  # An op with several results goes with the first of their writes.
                outliner.replace_source_of(op)
    return [function for function in functions(module) if _writers(function)]


def set_blocks(module: ModuleOp, blocks: Mapping[str, Size]) -> None:
    """Tell the launches of these kernels how many blocks their loops have."""
    for function in functions(module):
        if RESULTS in function.attributes:
            continue
        for op in function.walk():
            if isinstance(op, apu.ParallelOp) and op.kernel.data in blocks:
                op.blocks = SizeAttr(blocks[op.kernel.data])


def _writers(function: FuncOp) -> list[loop.WriteOp | loop.BorderOp]:
    return [op for op in function.walk() if isinstance(op, loop.WriteOp | loop.BorderOp)]


class _Outliner:
    def __init__(self, module: ModuleOp):
        self.module = module
        self.dims = dims_of(module)
        self.names = {function.sym_name.data for function in functions(module)}

    def replace_source_of(self, first: loop.WriteOp) -> None:
        """Replace the op whose result this writes by a launch, along with its reads and writes."""
        source = first.tensor.owner
        results = source.results if isinstance(source, Operation) else ()
        users = [result.get_user_of_unique_use() for result in results]
        writes = [user for user in users if isinstance(user, loop.WriteOp)]
        if not isinstance(source, Operation) or len(writes) != len(users):
            raise ModelError("each result of a kernel must be used by one loop.write, and by nothing else")
        launch = self.launch(source, [write.buffer for write in writes], first.stage)
        operands = free_values([source])
        for write in writes:
            Rewriter.erase_op(write)
        Rewriter.replace_op(source, launch, [None] * len(results))
        for value in operands:
            if not value.uses and isinstance(value.owner, Operation):
                Rewriter.erase_op(value.owner)

    def launch(self, op: Operation, outputs: Sequence[SSAValue], stage: IntAttr) -> apu.ParallelOp:
        """A call of the op's function, which is added to the module unless an equal op has one."""
        reads = [value.owner for value in free_values([op]) if isinstance(value.owner, loop.TensorOp)]
        for read in reads:
            weights = read.buffer.owner
            if isinstance(weights, loop.WeightsOp) and is_pair_safe(weights.value.data.array):
                read.attributes[PAIR_SAFE] = UnitAttr()
        buffers = [*(read.buffer for read in reads), *outputs]
        name = f"{_summary(op)}_{_digest(op, buffers, self.dims)}"
        if name not in self.names:
            self.names.add(name)
            self.module.body.block.add_op(_function(name, op, [read.buffer for read in reads], outputs, stage))
        launch = apu.ParallelOp(buffers, kernel=WordAttr(name), blocks=SizeAttr(1), stage=stage)
        launch.location = op.location
        return launch


def _function(
    name: str, op: Operation, inputs: Sequence[SSAValue], outputs: Sequence[SSAValue], stage: IntAttr
) -> FuncOp:
    """A function of a block's number and some buffers, which holds a copy of the op."""
    body = Block(arg_types=[loop.INDEX, *(buffer.type for buffer in (*inputs, *outputs))])
    sources, targets = body.args[1 : 1 + len(inputs)], body.args[1 + len(inputs) :]
    for position, source in enumerate(sources):
        source.name_hint = f"in{position}"
    for target in targets:
        target.name_hint = "out"

    renamed = dict[SSAValue, SSAValue](zip(outputs, targets, strict=True))
    unread = iter(sources)
    for value in free_values([op]):
        if isinstance(value.owner, loop.TensorOp | ConstantOp):
            copy = value.owner.clone(renamed)
            copy.operands = [next(unread) for _ in copy.operands]
            body.add_op(copy)
    copy = op.clone(renamed)
    body.add_op(copy)
    body.add_ops(
        loop.WriteOp([target, value], stage=stage) for target, value in zip(targets, copy.results, strict=False)
    )
    function = make_function(name, body, [])
    function.attributes[RESULTS] = IntAttr(len(outputs))
    return function


def _summary(op: Operation) -> str:
    """The names of the first few ops that a kernel is made of, reductions first."""
    leaves = [inner for inner in op.walk() if not inner.regions and not isinstance(inner, YieldOp | ConstantOp)]
    leaves.sort(key=lambda inner: not isinstance(inner, ReducingOp))
    words = list(dict.fromkeys(inner.name.split(".")[1] for inner in leaves))
    return "_".join(words[:_WORDS_IN_NAME]) or "copy"


def _digest(op: Operation, buffers: Sequence[SSAValue], dims: Sequence[Dim]) -> str:
    """A hash of everything that an op's code depends on. Its location and its stage are not part of that."""
    ignored = ["stage"]
    if not any(isinstance(inner, ContractionOp) or inner.name == "graph.exp" for inner in op.walk()):
        ignored.append(KEEPS_DENORMALS)  # Nothing else would flush them.
    facts: list[object] = [str(buffer.type) for buffer in buffers]
    facts += dims  # Its code finds a size by the dim's place, which differs between the entry points of a package.
    for value in free_values([op]):
        facts.append((str(value.type), repr(splat_value(value)), has_safe_pairs(value)))
    numbers: dict[SSAValue, int] = {}
    for inner in op.walk():
        attributes = inner.properties | inner.attributes
        settings = sorted((name, str(value)) for name, value in attributes.items() if name not in ignored)
        values = [numbers.setdefault(value, len(numbers)) for value in (*inner.operands, *inner.results)]
        facts.append((inner.name, settings, values, [str(type) for type in inner.result_types]))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGITS_IN_NAME]
