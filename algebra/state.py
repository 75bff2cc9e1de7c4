"""State: tensors that outlive a run, and where they lie in the one block of memory that holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .layout import Layout
from .sizes import Dim, OpenSize, Size, dims_in, parse_size, product


@dataclass(frozen=True)
class StateTensor:
    """A tensor of the state. Its strides are those of its room, so it can grow and no element has to move."""

    name: str
    dtype: str
    axes: tuple[str, ...]
    """Each axis's size as text: a number, or a dim whose value the state keeps."""
    room: tuple[int, ...]
    offset: int
    """In bytes."""

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(map(parse_size, self.axes))

    @property
    def starts_empty(self) -> bool:
        """Whether a new state has none of its elements, so that its memory need not be cleared."""
        return any(dim.low == 0 for dim in dims_in(self.sizes))

    def layout(self, sizes: Sequence[Size]) -> Layout:
        """Where its elements lie while it has these sizes."""
        return Layout.strided(sizes, [product(self.room[axis + 1 :]) for axis in range(len(self.room))])


def state_dims(tensors: Sequence[StateTensor]) -> list[Dim]:
    """The sizes that a state keeps. Each starts at its least value."""
    return dims_in(size for tensor in tensors for size in tensor.sizes)


def sizes_after(tensors: Sequence[StateTensor], written: Mapping[str, Sequence[Size]]) -> dict[Dim, set[Size]]:
    """What each of the state's dims becomes, by each of its tensors, when some are `written` with these shapes."""
    after: dict[Dim, set[Size]] = {}
    for tensor in tensors:
        for old, new in zip(tensor.sizes, written.get(tensor.name, tensor.sizes), strict=True):
            if isinstance(old, OpenSize):
                after.setdefault(old.dims[0], set()).add(new)
    return after
