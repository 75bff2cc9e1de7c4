"""A copy, a fill or a fetch of whole weights as commands."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue

from ...algebra.layout import Layout
from ...algebra.space import DType
from ...algebra.view import View
from ...dialects import mla
from ...dialects.common.numbers import IntAttr
from ...dialects.mla.form import RANK
from ..mla.dataflow import MoveStep
from .mla_commands import CommandBuilder

_MOVED_AS = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16), 4: np.dtype(np.int32)}


def moved_as(step: MoveStep) -> DType:
    """The element type of a copy or a fill, by its size."""
    return _MOVED_AS[step.itemsize]


def role_name(step: MoveStep) -> str:
    return step.role or "extra"


def _long_axes_last(view: View) -> View:
    """The same elements, with the axes of length 1 first, and as many more of those as make five axes."""
    order = sorted(range(len(view.shape)), key=lambda axis: view.shape[axis] > 1)
    view = view.transpose(order)
    return view.broadcast((1,) * (RANK - len(order)) + view.shape)


def lower_move(step: MoveStep, commands: CommandBuilder, queue: int) -> None:
    """A copy or a fill. The axes that a tile has no room for become loops."""
    views = {operand: _long_axes_last(view) for operand, view in step.views.items()}
    with ExitStack() as nest:
        counters = [nest.enter_context(commands.build.loop(size)) for size in views["O"].shape[:-RANK]]
        tiles: dict[str, SSAValue] = {}
        for operand, view in views.items():
            inner = replace(view, shape=view.shape[-RANK:], axes=view.axes[-RANK:])
            offset = Layout(view.axes[:-RANK]).offset(counters)
            tiles[operand] = commands.whole(inner, moved_as(step), role_name(step), is_home=False, offset=offset)
        if step.is_copy:
            commands.dma(queue, tiles["O"], tiles["I"])
        else:
            commands.build.insert(mla.FillOp([tiles["O"]], value=IntAttr(step.fill), queue=IntAttr(queue)))
