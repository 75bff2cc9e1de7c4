"""Roughly what it costs to give an op more bits. No processor's figures come into it, so all get the same model."""

from math import prod

from xdsl.ir import Block, Operation

from ...dialects.common.tensors import bounds_of, is_bounded, room_of
from ...dialects.graph import ConstantOp, ContractionOp, ConvOp, GatherOp, Primitive, ViewOp
from ...passes.int8.quantize_plan import (
    WORDS,
    Precision,
    Role,
    RoundingPlan,
    activations,
    can_take_words,
    groups_of,
    is_constant,
)
from ...passes.int8.vector_forms import has_instructions
from ...passes.partition.placement_facts import facts, operator_name
from ...targets.target import Target

_PRODUCT_TIMES = {Precision.INT8: 1 / 3, Precision.INT16X8: 2 / 3, Precision.INT16: 2 / 3, Precision.FLOAT: 1.0}
"""The time of one product. The unit of all costs is a float multiply-add."""
_BYTES = {Precision.INT8: 1, Precision.INT16X8: 2, Precision.INT16: 2, Precision.FLOAT: 4}
_WEIGHT_BYTE_TIME = 4
"""Weights come from memory."""
_TENSOR_BYTE_TIME = 2
"""Tensors are written to a cache, and read from it."""
_LOOKED_UP = (Role.TABLE, Role.SOFTMAX)
_LOOKUP_TIME = 40
"""What a table takes for an element beyond the float arithmetic that it stands for, which works on whole vectors."""
_NOTICEABLE = 0.05
"""The least saving, beside the time of the layers, for which exact integer results are given up."""
_LEAST_LOOKUPS = 1 << 17
"""A model with fewer gains microseconds. It may be meant for a microcontroller, where floats take scarce memory."""

_PASSES = {Precision.INT8: 1, Precision.INT16X8: 2, Precision.INT16: 4}
"""Of an array of 8-bit multipliers. On an MLA the unit of time is one such product, in an array that is kept full."""
_GROUPED_PRODUCT, _MLA_WEIGHT_BYTE, _MLA_TENSOR_BYTE, _VECTOR_INSTRUCTION = 6, 128, 32, 16
"""In those units, for an MLA with some hundreds of multipliers. They only rank steps, so all get the same model."""
_INSTRUCTIONS_OF_OP, _WORD_BYTES = 2, 2

_INTERPRETED_PRODUCT, _INTERPRETED_ELEMENT = 2.5e-11, 1.5e-9
"""The order of the seconds that numpy takes for a matrix product's term, and for any other step on an element."""


def products(op: Operation) -> int:
    """The multiply-adds of a convolution or a matmul."""
    if isinstance(op, ConvOp):
        return room_of(op.result) * prod(bounds_of(op.weights)[:-1])
    return room_of(op.results[0]) * bounds_of(op.operands[0])[-1]


def interpreted_seconds(block: Block) -> float:
    """An estimate of one run, by counting: how many samples a step uses must not depend on the clock."""
    total = 0.0
    for op in block.ops:
        if isinstance(op, Primitive) and not isinstance(op, ViewOp) and is_bounded(op.result):
            total += room_of(op.result) * _INTERPRETED_ELEMENT
        if isinstance(op, ContractionOp):
            total += products(op) * (_INTERPRETED_ELEMENT if groups_of(op) > 1 else _INTERPRETED_PRODUCT)
    return total


class Costs:
    """What a step up in precision adds to the time of a run."""

    def __init__(self, target: Target | None):
        self._rules = target.rules if target is not None and target.accelerator is not None else None
        self.has_vector_unit = target is not None and target.has_vector_unit

    @property
    def has_mla(self) -> bool:
        return self._rules is not None

    def step(self, op: Operation, old: Precision, new: Precision, plan: RoundingPlan) -> float:
        """It is 0 for what a CPU computes in float anyway, or as quickly as it looks it up."""
        if isinstance(op, GatherOp) and is_constant(op.data):  # Its size is what counts, so it is priced as weights.
            return room_of(op.data) * (_BYTES[new] - _BYTES[old]) * _WEIGHT_BYTE_TIME
        role = plan.roles.get(op)
        elements = sum(room_of(value) for value in (*activations(op), *op.results) if is_bounded(value))
        if self._rules is not None and op in plan.integer and self.runs_on_mla(op, plan):
            # The APU does its work, and its operands and result cross between the two.
            work = products(op) if isinstance(op, ContractionOp) else elements
            cycles = self._rules.launch_cycles + elements * _BYTES[new] / self._rules.ev_bytes_per_cycle
            return work + cycles * self._rules.apu_operations_per_cycle
        if groups_of(op) > 1 or role in _LOOKED_UP:
            return 0
        if not isinstance(op, ContractionOp):
            return elements * (_BYTES[new] - _BYTES[old]) * _TENSOR_BYTE_TIME / 2
        weights = sum(room_of(value) for value in op.inputs if isinstance(value.owner, ConstantOp))
        traffic = weights * (_BYTES[new] - _BYTES[old]) * _WEIGHT_BYTE_TIME
        return products(op) * (_PRODUCT_TIMES[new] - _PRODUCT_TIMES[old]) + traffic

    def next_on_mla(self, op: Operation, old: Precision, plan: RoundingPlan) -> list[Precision]:
        """The higher precisions at which an op stays on an MLA with a vector unit, or was never there."""
        if isinstance(op, ContractionOp):
            return (
                list(WORDS[WORDS.index(old) + 1 if old in WORDS else 0 :]) if can_take_words(op, in_groups=True) else []
            )
        if op in plan.tables:
            return [Precision.FLOAT] if all(map(has_instructions, plan.tables[op][1])) else []
        return [Precision.FLOAT]

    def layer_on_mla(self, op: Operation, precision: Precision) -> float:
        """The time of a layer on an MLA."""
        work = products(op) * _PASSES[precision]
        if groups_of(op) > 1:  # It waits for its image, which each pass fetches again.
            work *= _GROUPED_PRODUCT * _BYTES[precision]
        weights = sum(room_of(value) for value in op.operands if is_constant(value))
        weight_bytes = weights * (_WORD_BYTES if precision is Precision.INT16 else 1)
        tensor_bytes = sum(map(room_of, activations(op))) * _BYTES[precision]
        return work + weight_bytes * _MLA_WEIGHT_BYTE + tensor_bytes * _MLA_TENSOR_BYTE

    def step_on_mla(self, op: Operation, old: Precision, new: Precision, plan: RoundingPlan) -> float:
        """What one of `next_on_mla` adds to that time."""
        if isinstance(op, ContractionOp):
            return self.layer_on_mla(op, new) - self.layer_on_mla(op, old)
        if isinstance(op, GatherOp) and is_constant(op.data):
            return room_of(op.data) * (_BYTES[new] - _BYTES[old]) * _MLA_WEIGHT_BYTE
        if op in plan.tables:  # It becomes a step of its own, whose words are written and read again.
            instructions = _INSTRUCTIONS_OF_OP * (len(plan.tables[op][1]) + 1)
            return room_of(op.results[0]) * (instructions * _VECTOR_INSTRUCTION + 2 * _WORD_BYTES * _MLA_TENSOR_BYTE)
        return sum(map(room_of, activations(op))) * _MLA_TENSOR_BYTE

    def quicker_in_float(self, plan: RoundingPlan) -> list[Operation]:
        """Where lookups take a noticeable share of the time: those, and all else that costs nothing in float."""
        if self.has_mla:
            return []
        ops = [op for op in plan.roles if op in plan.integer]
        lookups = sum(room_of(op.results[0]) for op in ops if plan.roles[op] in _LOOKED_UP)
        sums = sum(products(op) for op in ops if plan.roles[op] is Role.LAYER) * _PRODUCT_TIMES[Precision.INT8]
        if lookups < _LEAST_LOOKUPS or lookups * _LOOKUP_TIME < _NOTICEABLE * sums:
            return []
        return [op for op in ops if not self.step(op, Precision.INT8, Precision.FLOAT, plan)]

    def runs_on_mla(self, op: Operation, plan: RoundingPlan) -> bool:
        """Whether the MLA's rules would take the op's form in bytes."""
        if self._rules is None:
            return False
        integer_names = {Role.TABLE: "lookup", Role.LINEAR: "requantize", Role.UNIFORM: "requantize"}
        integer_names[Role.CLAMP] = "requantize"
        name = integer_names.get(plan.roles.get(op, Role.TABLE), operator_name(op))
        return self._rules.mla.refusal(name, {**facts(op), "type": ["uint8"]}) is None
