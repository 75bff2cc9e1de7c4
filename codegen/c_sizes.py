"""What the emitted C's `run` function does about run-time sizes: its arguments, its checks, and sizes as C."""

from dataclasses import dataclass

from ..algebra.conditions import SEED
from ..algebra.sizes import Dim, OpenSize, Size, parse_size
from ..algebra.state import state_dims
from ..runtime.manifest import Manifest


@dataclass(frozen=True)
class SizeCheck:
    """A C condition that a run must meet, and what to say if it does not."""

    holds: str
    message: str


class CSizes:
    """A model's dims, which the C keeps in an array called `sizes`."""

    def __init__(self, manifest: Manifest):
        self._manifest = manifest
        self.dims = manifest.variables
        self.arguments = {f"size_{dim.name}": dim for dim in manifest.input_dims}
        """The dims that the caller gives, by the names of their parameters."""
        self.has_seed = SEED in self.dims
        self.has_checks = any(dim != SEED for dim in self.dims) or bool(manifest.resizes)
        self._kept = {dim: f"state->sizes[{number}]" for number, dim in enumerate(state_dims(manifest.state))}

    def text(self, size: Size) -> str:
        if not isinstance(size, OpenSize):
            return str(size)
        return size.format(lambda dim: f"sizes[{self.dims.index(dim)}]", divide="/", least="LESSER")

    @property
    def initial_values(self) -> list[str]:
        given = {dim: name for name, dim in self.arguments.items()} | {SEED: f"instance->seed++ & {SEED.high}"}
        given |= self._kept
        return [given.get(dim, str(dim.low)) for dim in self.dims]

    @property
    def entry_checks(self) -> list[SizeCheck]:
        """The ranges come first, so that no condition's arithmetic can overflow."""
        checks = [
            SizeCheck(self._is_in_range(dim), f"{self.place(dim)} ({dim.name}) must be from {dim.low} to {dim.high}")
            for dim in self.arguments.values()
        ]
        for condition in (stored.parsed for stored in self._manifest.conditions):
            comparison = "== 0" if condition.is_equality else ">= 0"
            places = " and ".join(f"{self.place(dim)} ({dim.name})" for dim in condition.size.dims)
            checks.append(SizeCheck(f"{self.text(condition.size)} {comparison}", f"at {places}: {condition.reason}"))
        for dim, size in self._resizes:
            message = f"the run would take the state's {dim.name} outside its room of {dim.low} to {dim.high}"
            checks.append(SizeCheck(f"{dim.low} <= {size} && {size} <= {dim.high}", message))
        return checks

    @property
    def _resizes(self) -> list[tuple[Dim, str]]:
        formulas = dict(self._manifest.resizes)
        return [(dim, self.text(parse_size(formulas[dim.name]))) for dim in self._kept if dim.name in formulas]

    @property
    def state_updates(self) -> list[str]:
        """The assignments that follow a run."""
        return [f"{self._kept[dim]} = {size}" for dim, size in self._resizes]

    @property
    def data_checks(self) -> list[SizeCheck]:
        """One of these fails when an entry function has returned `AFE_BAD_SIZE`."""
        from_data = [dim for dim in self.dims if dim not in (SEED, *self.arguments.values(), *self._kept)]
        return [
            SizeCheck(self._is_in_range(dim), f"the computed size {dim.name} must be from {dim.low} to {dim.high}")
            for dim in from_data
        ]

    @property
    def numbered_axes(self) -> list[list[int | None]]:
        """For each axis of each input, which of the arguments is its size. None if that is fixed."""
        numbers: dict[Size, int] = {dim.size: number for number, dim in enumerate(self.arguments.values())}
        return [[numbers.get(size) for size in tensor.sizes] for tensor in self._manifest.inputs]

    @property
    def first_axes(self) -> list[tuple[int, int]]:
        return list(map(self._first_axis, self.arguments.values()))

    def place(self, dim: Dim) -> str:
        if dim in self._kept:
            return "the state's size"
        number, axis = self._first_axis(dim)
        return f"axis {axis} of input {self._manifest.inputs[number].name!r}"

    def _first_axis(self, dim: Dim) -> tuple[int, int]:
        """The number of the first input that has this size, and the axis."""
        inputs = enumerate(tensor.sizes for tensor in self._manifest.inputs)
        return next((number, sizes.index(dim.size)) for number, sizes in inputs if dim.size in sizes)

    def _is_in_range(self, dim: Dim) -> str:
        return f"{dim.low} <= {self.text(dim.size)} && {self.text(dim.size)} <= {dim.high}"
