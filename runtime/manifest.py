"""What a package says about itself. Plain data, so that loading needs neither xdsl nor onnx."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..algebra.conditions import Condition
from ..algebra.layout import Layout
from ..algebra.sizes import Dim, OpenSize, Size, dims_in, parse_size, size_text
from ..algebra.state import StateTensor, state_dims
from ..targets.backend import Backend
from ..targets.rules import Reason

OPEN_SIZE = -1
"""In a shape, a size that is known only at run time."""


@dataclass(frozen=True)
class TensorSpec:
    """Describes a dense, row-major array that crosses the boundary of a model, step or kernel."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """numpy's name for it."""
    formulas: tuple[str, ...] = field(default=(), kw_only=True)
    """If the shape has run-time sizes with bounds, each axis's size as text, such as `(w[16, 640] + 1) // 2`."""

    @staticmethod
    def of(name: str, sizes: Sequence[Size], dtype: str) -> "TensorSpec":
        shape = tuple(OPEN_SIZE if isinstance(size, OpenSize) else size for size in sizes)
        return TensorSpec(name, shape, dtype, formulas=tuple(map(size_text, sizes)) if dims_in(sizes) else ())

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The shape, with an expression for each size that has bounds."""
        return tuple(map(parse_size, self.formulas)) or self.shape


_UNWRITTEN = (
    *((name, ()) for name in ("formulas", "state", "reads", "writes", "resizes", "entries")),
    *(("entry", "main"), ("language", None)),
)
"""Fields that are left out where they have these values."""


def as_json_data(record: Any) -> dict[str, Any]:
    """A dataclass as plain data. A tensor of fixed shape has only its name, shape and type."""
    return asdict(record, dict_factory=lambda fields: dict(item for item in fields if item not in _UNWRITTEN))


@dataclass(frozen=True)
class StoredCondition:
    """A `Condition` on the inputs' sizes, with its size as text."""

    size: str
    is_equality: bool
    reason: str

    @property
    def parsed(self) -> Condition:
        size = parse_size(self.size)
        assert isinstance(size, OpenSize)
        return Condition(size, self.is_equality, self.reason)


@dataclass(frozen=True)
class Packed:
    """A tensor in a section. Its shape and type are those that the MLA sees."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: str
    offset: int
    size: int


@dataclass(frozen=True)
class Section:
    """A buffer of bytes that an MLA stage reads or writes."""

    name: str
    size: int
    tensors: tuple[Packed, ...]


@dataclass(frozen=True)
class Stage:
    """A numbered part of the model, which runs on one back end."""

    stage: int
    backend: str
    """A value of `Backend`."""
    nodes: tuple[str, ...]
    inputs: tuple[Section, ...] = ()
    """The sections that an MLA stage reads, in the order of its arguments."""
    outputs: tuple[Section, ...] = ()


@dataclass(frozen=True)
class Step:
    """One native call, or one CPU stage. Steps run in order and pass arrays through numbered slots.

    The model's inputs fill the first slots, and each step's results the next ones.
    """

    function: str
    """A C symbol of type `afe_entry` if `native`, else a function in the package's IR."""
    native: bool
    arguments: tuple[int, ...]
    results: tuple[TensorSpec, ...]


@dataclass(frozen=True)
class Call:
    """One place where a kernel is launched."""

    kernel: str
    stage: int
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Weight:
    """A constant in the weights file, stored as the kernels read it."""

    digest: str
    """How the IR refers to it."""
    offset: int
    dtype: str
    shape: tuple[int, ...]
    layout: Layout


@dataclass(frozen=True)
class Language:
    """What `generate` needs to know of a language model."""

    context: int
    """The most tokens that its state holds."""
    vocabulary: int
    stop: tuple[int, ...]
    """The ids that end a text."""
    start: tuple[int, ...] = ()
    """In a model with an encoder, the ids that begin a text."""


@dataclass(frozen=True)
class Manifest:
    """The fields of manifest.json, which docs/packages.md explains. They describe the first entry point."""

    target: str
    instruction_set: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    stages: tuple[Stage, ...]
    steps: tuple[Step, ...]
    output_slots: tuple[int, ...]
    calls: tuple[Call, ...]
    weights: tuple[Weight, ...]
    weight_bytes: int
    arena_bytes: int
    scratch_bytes: int
    """The working memory of each thread."""
    notices: tuple[str, ...] = ()
    """What the compiler decided on the user's behalf."""
    reasons: tuple[Reason, ...] = ()
    """Why each op that is off the MLA, has no kernel, or is pinned, runs where it does."""
    features: tuple[str, ...] = field(default=(), repr=False)
    """The processor's features that the C compiler was free to use. They are known only once it has run, and so are
    left out of the `repr`, by which the cache knows a package."""
    dims: tuple[str, ...] = ()
    """The variables of the run-time sizes, such as `w[16, 640]`, in the order in which entry functions take them."""
    conditions: tuple[StoredCondition, ...] = ()
    entry: str = "main"
    """The name of the entry point."""
    state: tuple[StateTensor, ...] = ()
    reads: tuple[str, ...] = ()
    """The tensors of the state that the entry point's IR takes after the inputs."""
    writes: tuple[str, ...] = ()
    """Those that it returns after the outputs."""
    resizes: tuple[tuple[str, str], ...] = ()
    """Each of the state's sizes that a run changes, and the formula of its new value."""
    entries: "tuple[Manifest, ...]" = ()
    """The other entry points, without the weights and the state, which all share."""
    language: Language | None = None

    @property
    def entry_points(self) -> "dict[str, Manifest]":
        """The manifest of each entry point by its name, from this one on."""
        shared = ("weights", "weight_bytes", "state", "features", "language")
        others = [replace(other, **{name: getattr(self, name) for name in shared}) for other in self.entries]
        return {manifest.entry: manifest for manifest in (self, *others)}

    @property
    def variables(self) -> list[Dim]:
        """`dims`, parsed."""
        return dims_in(map(parse_size, self.dims))

    @property
    def input_dims(self) -> list[Dim]:
        """The variables that the inputs' shapes settle."""
        return dims_in(size for tensor in self.inputs for size in tensor.sizes)

    @property
    def state_dims(self) -> list[Dim]:
        """The variables that the state settles."""
        kept = state_dims(self.state)
        return [dim for dim in self.variables if dim in kept]

    @property
    def interpreted_nodes(self) -> list[str]:
        """The nodes that have no kernel, and run in CPU stages."""
        return [node for stage in self.stages if stage.backend == Backend.CPU.value for node in stage.nodes]
