"""The state of one import."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnx import FunctionProto
from xdsl.ir import SSAValue

from ...passes.goals import Goal
from .blockers import Blockers
from .dims import Dims
from .protos import TensorReader
from .structure import FunctionKey, check_count
from .values import ValueType


@dataclass
class Session:
    """What all the graphs of one model share."""

    reader: TensorReader
    functions: Mapping[FunctionKey, FunctionProto]
    is_run_time: bool = False
    """A deferred node is being run. All its inputs are constants, and each result is computed at once."""
    goal: Goal = Goal.SPEED
    blockers: Blockers = field(default_factory=Blockers)
    notices: list[str] = field(default_factory=list[str])
    wanted: list[SSAValue] = field(default_factory=list[SSAValue])
    """Values that would have kept a node in compiled code, had they been constants."""
    types: dict[SSAValue, ValueType] = field(default_factory=dict[SSAValue, ValueType])
    """The types that the IR does not state in full: of narrow tensors, those of unknown rank, and packed values."""
    dims: Dims = field(default_factory=Dims)
    state: set[SSAValue] = field(default_factory=set[SSAValue])
    """The inputs that are tensors of the state."""
    nodes: int = 0
    """How many nodes have been imported."""

    @contextmanager
    def for_any_values(self) -> Generator[None]:
        """Compute no results for a while, as in the body of a loop, whose values are unknown even at run time."""
        was_run_time, self.is_run_time = self.is_run_time, False
        try:
            yield
        finally:
            self.is_run_time = was_run_time

    def count_node(self) -> None:
        self.nodes += 1
        check_count(self.nodes)
