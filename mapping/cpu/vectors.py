"""How a formula uses a processor's vectors."""

from collections.abc import Collection

from ...algebra.space import Apply, Formula, Lookup, Read, Space, reads
from ...targets.cpu import Cpu, InstructionSet
from ...targets.cpu_costs import CpuCosts
from .integers import partial_sum_dot

FEW_CHANNELS = 4
"""A product can read up to this many channels from separate planes, with one load each."""
FLOAT_BYTES = 4


def lanes_of(space: Space, isa: InstructionSet) -> int:
    """The lanes of a kernel's vectors: as many as fit a register with the formula's widest type."""
    lookups = [node for node in space.nodes if isinstance(node, Lookup)]
    positions = {node for lookup in lookups for node in lookup.position.walk()}  # These are computed as scalars.
    return isa.lanes(max(_lane_bytes(node) for node in space.nodes if node not in positions))


def _lane_bytes(node: Formula) -> int:
    """The room that a value takes in a vector. Truth values and half floats are computed in 32 bits."""
    is_widened = node.dtype.kind == "b" or (node.dtype.kind == "f" and isinstance(node, Apply))
    return max(node.dtype.itemsize, FLOAT_BYTES) if is_widened else node.dtype.itemsize


def work(formula: Formula, costs: CpuCosts) -> float:
    """The instruction slots that one vector of a formula takes, without its loads."""
    return sum(costs.slots(node.function) for node in formula.walk() if isinstance(node, Apply))


def streamed_work(space: Space, weights: Collection[Read], cpu: Cpu) -> tuple[float, float]:
    """The slots in one step of a product: for each vector of sums, and for unpacking each vector of its weights."""
    assert space.reduction is not None
    inner = space.partial_sum
    repeated = {node for term in inner.terms for node in term.walk()} if inner else set[Formula]()
    dot = partial_sum_dot(inner, cpu.isa) if inner else None
    own = shared = 0.0
    for node in space.reduction.body.walk():
        if not isinstance(node, Apply) or node.function == "bitcast":
            continue
        slots = dot.work if dot and inner and node in inner.terms else cpu.costs.slots(node.function)
        if inner and node in repeated:
            slots *= inner.size
        if all(read in weights for read in reads(node)):
            shared += slots
        else:
            own += slots
    return own, shared
