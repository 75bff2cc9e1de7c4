"""The array of columns that the generated RTL has. The cost model, the simulator and the RTL read its shape here."""

from dataclasses import dataclass

from .accelerator import Accelerator, Role

SUM_BITS = 32

# The depths of the RTL's pipelines, in cycles. runtime/c/afe_mla_model.h says what each is.
STEP_CYCLES = 2
FILL_CYCLES = 3
COPY_CYCLES = 5
FINISH_CYCLES = 6
ARRAY_CYCLES = 8
TURN_CYCLES = 3
ADD_IN_PLACE_CYCLES = 5
VECTOR_CYCLES = 6
SLOW_CYCLES = 4

SLOW_OPCODES = ("div", "sqrt")
"""The vector unit's instructions that take `SLOW_CYCLES`, and not one."""

STEPS_AHEAD = 2
"""The steps whose inputs every multiplier has room for."""
MOST_TILES = 8
"""The accumulators hold a ring of as many tiles as fit, up to these."""

_ROLES: tuple[Role, ...] = ("I1", "I2", "O")


@dataclass(frozen=True)
class ColumnArray:
    """Each column adds up the products of its rows, into accumulators of its own.

    So the rows unroll only loops that are summed over, and the columns only the others. An input comes from an SRAM
    whenever it changes in the multipliers: its registers only fetch ahead.
    """

    row_axis: str | None
    """None if each multiplier has its own accumulators, and so is a column."""
    rows: int
    columns: int
    adds_in_place: bool
    """Whether the accumulators are one memory for the whole array, which each step adds its sums to."""


def why_not_columns(accelerator: Accelerator) -> str | None:
    """Why an accelerator's array cannot be a `ColumnArray`, if it cannot."""
    if accelerator.dataflow and accelerator.dataflow.wiring == "free":
        return "its dataflow has free wiring"
    if len(accelerator.axes) != 2:
        return f"its array has {len(accelerator.axes)} dimensions, not rows and columns"
    for role in _ROLES:
        level, chain = accelerator.first_spanning(role), accelerator.chain(role)
        if level == len(chain) - 1:
            return f"{role} has no memory below {chain[-1].name} that serves the whole array"
        if level > 1:
            return f"{role} has {level} levels of memory inside the array, not one or none"
    return None


def array_of(accelerator: Accelerator) -> ColumnArray | None:
    """The array of an accelerator, or None if it is freely wired."""
    if why_not_columns(accelerator):
        return None
    sizes, served = dict(accelerator.axes), accelerator.chain("O")[0].served_axes
    if not served:
        return ColumnArray(None, 1, accelerator.units, adds_in_place=accelerator.units == 1)
    row_axis = [axis for axis in sizes if axis in served][-1]
    rows = sizes[row_axis]
    return ColumnArray(row_axis, rows, accelerator.units // rows, adds_in_place=accelerator.first_spanning("O") == 0)


def hides_preload(accelerator: Accelerator, role: Role) -> bool:
    """Whether an input's registers have room for the next element beside the one in use."""
    if accelerator.first_spanning(role) == 0:
        return False
    registers, bits = accelerator.chain(role)[0], accelerator.operand_bits[_ROLES.index(role)]
    return registers.size * accelerator.instances(registers) >= 2 * bits * accelerator.units
