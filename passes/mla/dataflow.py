"""An MLA stage as steps on buffers. An op that moves data costs nothing if a view can say it, and is a copy if not."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from xdsl.ir import Operation, SSAValue

from ...algebra.layout import Layout
from ...algebra.view import View
from ...dialects import graph
from ...dialects.common.tensors import shape_of
from ...dialects.mla import LayerOp, MlaStageOp
from ...dialects.mla.form import LayerForm, TensorAccess
from ...dialects.mla.matching import is_movement
from ...dialects.tessellation import BoundaryOp, FromTilesOp, PackOp, TilingOp, ToTilesOp, bytes_of
from ...errors import ModelError
from ...targets.accelerator import Role
from .views import itemsize_of, operand_views, result_view


@dataclass(eq=False)
class StageBuffer:
    """Memory for one whole tensor, or for several that lie in one another."""

    size: int
    value: SSAValue | None = None
    """The argument, constant or result of the stage that it is. The other buffers need a place."""


@dataclass(eq=False)
class LayerStep:
    """A run of the array."""

    op: LayerOp
    form: LayerForm
    views: dict[str, View]
    """Each operand, along the five axes."""
    number: int = 0
    is_piece: bool = False
    """Whether it is only a box of the op's layer, so that the op's mapping must be cut down to it."""


@dataclass(eq=False)
class MoveStep:
    """A copy or a fill."""

    op: Operation
    views: dict[str, View]
    """The target O, and a copy's source I."""
    itemsize: int
    fill: int = 0
    number: int = 0
    role: Role | None = None
    """Whose ports it takes. Without one, it borrows the first that suit."""

    @property
    def is_copy(self) -> bool:
        return "I" in self.views


StageStep = LayerStep | MoveStep


def buffer_of(view: View) -> StageBuffer:
    assert isinstance(view.buffer, StageBuffer)
    return view.buffer


def stage_steps(stage: MlaStageOp) -> list[StageStep]:
    """The steps of a stage whose layers are formed, in order."""
    return _Dataflow(stage).steps


def _new_buffer(value: SSAValue) -> View:
    return View.dense(shape_of(value), itemsize_of(value), StageBuffer(bytes_of(value)))


def _hosts_buffer(value: SSAValue) -> View:
    return View.dense(shape_of(value), itemsize_of(value), StageBuffer(bytes_of(value), value))


class _Dataflow:
    """First, from the results backwards, each value is told where it is wanted. Then the steps are listed."""

    def __init__(self, stage: MlaStageOp):
        self.steps: list[StageStep] = []
        self._views: dict[SSAValue, View] = {value: _hosts_buffer(value) for value in stage.graph.block.args}
        self._wanted: dict[SSAValue, View] = {}
        self._parts: dict[Operation, list[View]] = {}
        """Where an op's operands must lie for its result to be in place."""
        self._fills: dict[StageBuffer, list[MoveStep]] = {}
        """The padding that is due before anything else is written to a buffer."""

        *ops, end = stage.graph.block.ops
        results = list(zip(end.operands, map(_hosts_buffer, stage.results), strict=True))
        for value, view in results:
            self._want(value, view)
        for op in reversed(ops):
            if isinstance(op, graph.Primitive):
                self._place_operands(op)
        for op in ops:
            self._add(op)
        for value, view in results:
            self._copy(end, self._views[value], view, itemsize_of(value))

    def _want(self, value: SSAValue, view: View) -> None:
        """Ask for a value to be computed straight into a view. The first to ask decides."""
        if isinstance(value.owner, Operation) and not isinstance(value.owner, graph.ConstantOp):
            self._wanted.setdefault(value, view)

    def _place_operands(self, op: graph.Primitive) -> None:
        """Ask for an op's operands inside its result, so that the op has nothing to move."""
        whole = self._wanted.get(op.result)
        parts = None if whole is None else operand_views(op, whole)
        if parts is None and isinstance(op, graph.ConcatOp | graph.PadOp | PackOp | ToTilesOp):
            whole = _new_buffer(op.result)  # Such a result is never a view of an operand.
            parts = operand_views(op, whole)
        if whole is None or parts is None:
            return
        self._views[op.result], self._parts[op] = whole, parts
        for value, part in zip(op.inputs, parts, strict=False):
            self._want(value, part)
        if isinstance(op, graph.PadOp | ToTilesOp) and bytes_of(op.result) > bytes_of(op.inputs[0]):
            self._plan_fill(op, whole)

    def _plan_fill(self, op: graph.PadOp | ToTilesOp, whole: View) -> None:
        fill = int(op.fill_value) if isinstance(op, graph.PadOp) else 0
        if isinstance(op, ToTilesOp) and op.is_identity:  # Its padding is all at the end.
            whole = whole.slice([range(bytes_of(op.plain), op.size)]) or whole
        self._fills.setdefault(buffer_of(whole), []).append(MoveStep(op, {"O": whole}, itemsize_of(op.result), fill))

    def _emit(self, step: StageStep) -> None:
        """Append a step, after the padding of the buffer that it writes."""
        for due in (*self._fills.pop(buffer_of(step.views["O"]), ()), step):
            due.number = len(self.steps)
            self.steps.append(due)

    def _copy(self, op: Operation, source: View, target: View, itemsize: int) -> None:
        if source != target and prod(target.shape):
            self._emit(MoveStep(op, {"O": target, "I": source}, itemsize))

    def _densely(self, op: Operation, view: View, itemsize: int) -> View:
        """The same elements in row-major order, which takes a copy unless they lie so."""
        if view.is_dense(itemsize):
            return View.dense(view.shape, itemsize, view.buffer, view.offset)
        dense = View.dense(view.shape, itemsize, StageBuffer(prod(view.shape) * itemsize))
        self._copy(op, view, dense, itemsize)
        return dense

    def _derive(self, op: Operation, value: SSAValue, derive: Callable[[View], View | None]) -> View | None:
        """A view derived from a value's: from where that lies if possible, and otherwise from a dense copy."""
        view = self._views[value]
        return derive(view) or derive(self._densely(op, view, itemsize_of(value)))

    def _add(self, op: Operation) -> None:
        if isinstance(op, graph.ConstantOp):
            self._views[op.result] = _hosts_buffer(op.result)
        elif isinstance(op, LayerOp):
            self._add_layer(op)
        elif not isinstance(op, graph.Primitive) or not (isinstance(op, BoundaryOp) or is_movement(op)):
            raise ModelError(f"{op.name} is in no layer: run form-layers first")
        elif op in self._parts:
            self._gather_operands(op)
        else:
            self._view_operand(op)

    def _gather_operands(self, op: graph.Primitive) -> None:
        """Copy into an op's result those of its operands that were not computed there."""
        for value, part in zip(op.inputs, self._parts[op], strict=False):
            self._copy(op, self._views[value], part, itemsize_of(value))
        if isinstance(op, ToTilesOp) and not self._parts[op]:
            plain = self._densely(op, self._views[op.plain], itemsize_of(op.plain))
            self._copy_tiles(op, plain, self._views[op.result])

    def _view_operand(self, op: graph.Primitive) -> None:
        """Make an op's result a view of its operand. Only tiles can defeat that, and are then copied out."""
        view = self._derive(op, op.inputs[0], lambda operand: result_view(op, operand))
        if view is None:
            assert isinstance(op, FromTilesOp)
            view = _new_buffer(op.result)
            self._copy_tiles(op, view, self._densely(op, self._views[op.inputs[0]], 1))
        self._views[op.result] = view

    def _copy_tiles(self, op: TilingOp, plain: View, tiles: View) -> None:
        """Copy between a dense tensor and its tiles, byte by byte, in the op's direction."""
        for copy in op.copies():
            shape, plain_strides, tile_strides = zip(*copy.loops, strict=True)
            in_plain = View.laid_out(
                shape, Layout.strided(shape, plain_strides), 1, plain.buffer, plain.offset + copy.plain_offset
            )
            in_tiles = View.laid_out(
                shape, Layout.strided(shape, tile_strides), 1, tiles.buffer, tiles.offset + copy.offset
            )
            if isinstance(op, ToTilesOp):
                self._copy(op, in_plain, in_tiles, 1)
            else:
                self._copy(op, in_tiles, in_plain, 1)

    def _read(self, op: LayerOp, access: TensorAccess) -> View:
        """A layer's operand along the five axes."""
        view = self._derive(op, access.value, access.of_view)
        if view is None:  # It is repeated along only a part of an axis, so the repeats must be written out.
            repeated = self._views[access.value].broadcast(access.seen)
            view = access.of_view(self._densely(op, repeated, itemsize_of(access.value)))
        assert view is not None
        return view

    def _add_layer(self, op: LayerOp) -> None:
        form, target = op.form, self._wanted.get(op.result)
        if target is None or form.output.of_view(target) is None:
            target = _new_buffer(op.result)
        self._views[op.result] = target
        written = form.output.of_view(target)
        assert written is not None
        read = {name: self._read(op, access) for name, access in form.accesses.items() if name != "O"}
        self._emit(LayerStep(op, form, {"O": written, **read}))
