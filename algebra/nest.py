"""A layer's mapping onto an accelerator, as data: what is unrolled across the array, and what runs in time."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from math import prod

Factor = tuple[str, int]
"""A loop's name, and a number of its iterations."""

SpatialMapping = dict[str, dict[str, int]]
"""For each axis of the array, the loops unrolled along it, with their factors."""


@dataclass(frozen=True)
class TemporalMapping:
    """The loops that run in time, and where each memory's tiles end among them."""

    loops: tuple[Factor, ...]
    """Innermost first."""
    boundaries: dict[str, dict[str, int]]
    """For each operand and each of its memories, lowest first: its tile there covers this many innermost loops."""

    def allocation(self, operand: str) -> dict[str, tuple[Factor, ...]]:
        """The loops that each of an operand's memories adds to the one below."""
        cuts = self.boundaries[operand]
        starts = [0, *cuts.values()]
        return {memory: self.loops[start:cut] for (memory, cut), start in zip(cuts.items(), starts, strict=False)}

    def fused(self) -> "TemporalMapping":
        """The same mapping, with neighbouring factors of a loop joined where no boundary parts them."""
        parted = {cut for cuts in self.boundaries.values() for cut in cuts.values()}
        loops: list[Factor] = []
        new_position = [0]
        for position, (loop, size) in enumerate(self.loops):
            continues_last = bool(loops) and loops[-1][0] == loop
            if continues_last and position not in parted:
                _, inner_size = loops.pop()
                size *= inner_size
            loops.append((loop, size))
            new_position.append(len(loops))
        boundaries = {
            operand: {memory: new_position[cut] for memory, cut in cuts.items()}
            for operand, cuts in self.boundaries.items()
        }
        return TemporalMapping(tuple(loops), boundaries)


@dataclass(frozen=True)
class Stacking:
    """A layer and those after it run together, a stripe at a time."""

    layers: int
    rows: int = 0
    """Of the last layer, in one stripe."""
    columns: int = 0
    """Of the last layer, in one strip. With 0, a stripe has whole rows."""
    channels: int = 0
    """In one stripe, if the stack is cut along its channels. It then has no `rows`."""
    copies_before: int = 0
    """How many of the copies just before the first layer belong to the stack. Those between its layers all do."""
    copies_after: int = 0

    @property
    def is_valid(self) -> bool:
        return self.layers > 0 and (self.rows > 0) != (self.channels > 0)

    def stated(self) -> dict[str, int]:
        """The fields that are not 0."""
        return {name: value for name, value in asdict(self).items() if value}


def unrolls(spatial: SpatialMapping, axes: Iterable[str] | None = None) -> list[Factor]:
    """The unrolled loops, on these axes or on all."""
    chosen = spatial.keys() if axes is None else axes
    return [factor for axis in chosen for factor in spatial.get(axis, {}).items()]


def extent(factors: Iterable[Factor], loop: str) -> int:
    """The iterations of one loop that these factors cover."""
    return prod(size for name, size in factors if name == loop)


def describe(factors: Iterable[Factor]) -> str:
    """The factors as short text, such as "K32 C4"."""
    return " ".join(f"{loop}{size}" for loop, size in factors)
