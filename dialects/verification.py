"""Verification that a user can read: one op, its line and its ONNX node. xDSL's own report prints the whole module."""

from collections import defaultdict
from collections.abc import Callable

from xdsl.dialects.builtin import MemRefType, ModuleOp, TensorType, i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from ..algebra.bounds import Branch, Domain, Interval
from ..algebra.index import Index, Variable
from ..algebra.sizes import greatest
from ..errors import AfeError, ModelError
from . import apu, loop
from .common.attributes import layout_of, numbered
from .common.locations import node_names
from .common.module import functions
from .common.tensors import require

Place = Callable[[Operation], str | None]
"""Gives an op's `file:line`, if it was read from text."""

INVALID = (DiagnosticException, AfeError, ValueError, OverflowError)
"""What building or verifying an invalid op can raise."""

_ANY_INDEX = Interval(-(1 << 63), (1 << 63) - 1)


def _nowhere(op: Operation) -> None:
    return None


def describe_error(error: Exception) -> str:
    """The message on one line, without xDSL's preamble."""
    return str(error).removeprefix("Operation does not verify: ").replace(" does not verify:\n", ": ")


def _invalid(op: Operation, reason: str, place: Place) -> ModelError:
    subject = op.name
    if names := node_names(op):
        subject += f" ({', '.join(names)})"
    return ModelError(": ".join(filter(None, (place(op), subject, reason))))


def verify(module: ModuleOp, place: Place = _nowhere) -> None:
    """Raise `ModelError` for the first invalid op."""
    _verify_block(module.body.block, set(), place)


def _verify_block(block: Block, defined: set[SSAValue], place: Place) -> None:
    local: list[SSAValue] = [*block.args]
    defined.update(local)
    for op in block.ops:
        nested = [inner for region in op.regions for inner in region.blocks]
        for inner in nested:
            _verify_block(inner, defined, place)
        try:
            require(defined.issuperset(op.operands), "an operand is used before it is defined")
            for value in (*op.results, *(argument for inner in nested for argument in inner.args)):
                if isinstance(value.type, TensorType | MemRefType):
                    layout_of(value)  # checks it against the shape
            op.verify(verify_nested_ops=False)
        except INVALID as error:
            raise _invalid(op, describe_error(error), place) from None
        local += op.results
        defined.update(op.results)
    defined.difference_update(local)


def verify_accesses(module: ModuleOp, place: Place = _nowhere) -> None:
    """Raise `ModelError` for a load or store that leaves its buffer, in a module that is otherwise valid.

    Views and launches are checked by their own verifiers, so a buffer has the room that its type says.
    A function that uses run-time sizes is taken on trust: intervals cannot follow their products.
    """
    blocks = defaultdict[str, int](lambda: 1)
    for op in module.walk():
        if isinstance(op, apu.ParallelOp):
            blocks[op.kernel.data] = max(blocks[op.kernel.data], greatest(op.blocks.data))
    for function in functions(module):
        if not any(isinstance(op, loop.SizeOp) for op in function.walk()):
            _AccessChecker(place).check_function(function, blocks[function.sym_name.data])


class _AccessChecker:
    """Walks a function, keeping the `Domain` of the indices in scope."""

    def __init__(self, place: Place):
        self.place = place
        self.numbers: dict[SSAValue, int] = {}

    def check_function(self, function: FuncOp, blocks: int) -> None:
        for body in function.body.blocks:
            indices = [argument for argument in body.args if argument.type == loop.INDEX]
            self._check_block(body, Domain({self._name(index): Interval(0, blocks - 1) for index in indices}))

    def _number(self, value: SSAValue) -> int:
        return self.numbers.setdefault(value, len(self.numbers))

    def _name(self, value: SSAValue) -> str:
        return f"d{self._number(value)}"

    def _expression(self, op: loop.IndexedOp) -> Index:
        """The op's expression, with each value under one name throughout the function."""
        variables = dict(zip(op.variable_names, op.variables, strict=True))
        return numbered(op.at.data, lambda name: self._number(variables[name]))

    def _check_block(self, block: Block, domain: Domain) -> None:
        for op in block.ops:
            if isinstance(op, loop.AccessOp):
                self._check_access(op, domain)
            elif isinstance(op, loop.ForOp):
                self._check_loop(op, domain)
            elif isinstance(op, loop.IfOp):
                self._check_sides(op, domain)
            elif isinstance(op, loop.LowOp):
                for region in op.regions:
                    self._check_block(region.block, domain)
            for result in op.results:
                if result.type == loop.INDEX:
                    domain = self._define(op, self._name(result), domain)

    def _define(self, op: Operation, name: str, domain: Domain) -> Domain:
        if isinstance(op, loop.IndexOp):
            return domain.with_definition(name, self._expression(op))
        if isinstance(op, loop.LookupOp):
            return domain.with_counter(name, Interval(0, op.size.data - 1))
        return domain.with_counter(name, _ANY_INDEX)

    def _check_loop(self, op: loop.ForOp, domain: Domain) -> None:
        """The counter stays below the greatest count, and below the actual one if the loop is given that."""
        counter = self._name(op.body.block.args[0])
        domain = domain.with_counter(counter, Interval(0, op.count.data - 1))
        for count in op.operands:
            margin = Index(((Variable(self._name(count), 0), 1), (Variable(counter, 0), -1)), -1)
            domain = domain.within(Branch([margin], is_then=True))
        self._check_block(op.body.block, domain)

    def _check_sides(self, op: loop.IfOp, domain: Domain) -> None:
        """A condition that comes from the data may go either way, so it tells nothing."""
        tests = [value.owner for value in op.conditions]
        conditions = [self._expression(t) for t in tests if isinstance(t, loop.IndexOp) and t.result.type == i1]
        self._check_block(op.then.block, domain.within(Branch(conditions, is_then=True)))
        if len(conditions) == len(tests):
            domain = domain.within(Branch(conditions, is_then=False))
        self._check_block(op.otherwise.block, domain)

    def _check_access(self, op: loop.AccessOp, domain: Domain) -> None:
        size, (first, last) = layout_of(op.buffer).span, op.reach
        offset = domain.find_outside(self._expression(op), Interval(-first, size - 1 - last))
        if offset is not None:
            element = offset + first if offset + first < 0 else offset + last
            reason = (
                f"the offset is out of range: it reaches element {element:,} of a buffer of {size:,}. "
                "Check its expression, the counts of the loops around it, and the blocks of the launch"
            )
            raise _invalid(op, reason, self.place)
