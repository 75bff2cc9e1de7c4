"""An accelerator as its programs see it: which memories an operand passes through, and which of them DMA serves."""

from collections.abc import Sequence

from ...dialects.mla.commands import EVENTS, MEMORIES, PORTS, QUEUES
from ...errors import TargetError
from ...mapping.accelerator.fitting import fit_accelerator
from ...targets.accelerator import Accelerator, Direction, Memory, Port, Role
from ...targets.target import Target

_ROLES: dict[str, Role] = {"O": "O", "I": "I1", "W": "I2"}
_SAME_WAY: dict[Direction, Direction] = {"tl": "th", "th": "tl", "fh": "fl", "fl": "fh"}
"""For each direction, the other that reads a memory, or writes it, as well."""


def role_of(operand: str) -> Role:
    """Whose memories an operand passes through. Extra operands use the output's."""
    return _ROLES.get(operand, "O")


def port_of(memory: Memory, role: Role | None, direction: Direction) -> Port | None:
    """The port that carries some traffic. Extra operands and copies have no role, and borrow the first that suits."""
    if role == "I2" and direction == "fl":  # A copy of weights within one memory writes them as a fetch does.
        return memory.port(role, "fh")
    if role is not None:
        return memory.port(role, direction)
    ports = [memory.port(lender, direction) for lender in _ROLES.values()]
    ports.append(memory.port("O", _SAME_WAY[direction]))
    return next((port for port in ports if port is not None), None)


class Hardware:
    """An accelerator, fitted to hold sums, and each operand's way through its memories."""

    def __init__(self, described: Accelerator):
        self.described = described
        """As the target file has it, which is what the mapper takes."""
        self.accelerator, self.notices = fit_accelerator(described)
        self.top = self.accelerator.memories[-1]
        self._chains = {role: self.accelerator.chain(role) for role in _ROLES.values()}
        self._first_spanning = {role: self.accelerator.first_spanning(role) for role in _ROLES.values()}

    @staticmethod
    def of(target: Target) -> "Hardware":
        """The hardware that a target's MLA stages run on."""
        if target.accelerator is None:
            raise TargetError(f"the model has an MLA stage, but the target {target.name} has no accelerator")
        hardware = Hardware(target.accelerator)
        if obstacle := hardware.obstacle():
            raise TargetError(obstacle)
        return hardware

    def obstacle(self) -> str | None:
        """Why no program can run on this accelerator, if none can."""
        name, memories = self.accelerator.name, self.accelerator.memories
        if set(self.top.roles) != set(_ROLES.values()):
            return f"to run a model, {self.accelerator.cite(self.top)}, the top memory, must hold I1, I2 and O"
        if len(memories) > MEMORIES or sum(len(memory.ports) for memory in memories) > PORTS:
            return f"to run a model, {name} may have {MEMORIES} memories and {PORTS} ports"
        links = {operand: len(self.spanning(operand)) - 1 for operand in _ROLES}
        queues = 2 + links["I"] + links["W"] + 2 * links["O"]  # with the array's, and one for the extra operands
        if queues + bool(self.accelerator.vector_unit) > QUEUES or 2 * sum(links.values()) + 1 > EVENTS:
            return f"the operands of {name} pass through more memories than {QUEUES} queues can serve"
        return None

    def chain(self, operand: str) -> Sequence[Memory]:
        """All the memories that can hold an operand, lowest first."""
        return self._chains[role_of(operand)]

    def served_axes(self, operand: str, level: int) -> list[str]:
        """The axes of the array that one instance of an operand's memory number `level` serves, or those below it."""
        below = self.chain(operand)[: level + 1]
        return [axis for axis, _ in self.accelerator.axes if any(axis in memory.served_axes for memory in below)]

    def first_spanning(self, operand: str) -> int:
        """The level of an operand's lowest memory that has a single instance. DMA serves the links above it."""
        return self._first_spanning[role_of(operand)]

    def spanning(self, operand: str, home: Memory | None = None) -> list[Memory]:
        """An operand's memories that span the array, lowest first, up to its home."""
        memories = list(self.chain(operand)[self.first_spanning(operand) :])
        if home is None:
            return memories
        if home not in memories:
            raise TargetError(f"{operand} cannot stay in {self.accelerator.cite(home)}")
        return memories[: memories.index(home) + 1]

    def resident(self, operand: str) -> Memory | None:
        """The highest memory on chip in which an operand can stay. One that only accumulates holds no outputs."""
        on_chip = self.spanning(operand)[:-1]
        if not on_chip or (role_of(operand) == "O" and on_chip[-1] is self.chain("O")[0]):
            return None
        return on_chip[-1]

    def is_dma(self, operand: str, link: int) -> bool:
        """Whether DMA serves the link between an operand's memories `link - 1` and `link`."""
        return link > self.first_spanning(operand)
