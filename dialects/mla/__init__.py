"""The mla dialect: what runs on the accelerator, as layers on tensors and then as commands on tiles."""

from xdsl.ir import Dialect

from .array import ConfigureOp, FeedOp, MacOp
from .buffers import BuffersAttr, MemoryNameAttr
from .commands import DmaOp, FillOp, ProgramOp, SignalOp, StepOp, WaitOp
from .post import LookupOp, RequantizeOp, SumsOp
from .stacks import OperandNamesAttr, StackAttr
from .stage import LayerOp, MlaStageOp
from .tiles import (
    MemoryOp,
    PairOp,
    PostType,
    RangeOp,
    RangeType,
    StateType,
    TileOp,
    TileType,
    TurnOp,
    WindowOp,
)
from .vector import RoutineAttr, VectorOp

__all__ = [
    "ConfigureOp", "DmaOp", "FeedOp", "FillOp", "LayerOp", "LookupOp", "MacOp", "MemoryOp", "Mla", "MlaStageOp",
    "PairOp", "ProgramOp", "RangeOp", "RequantizeOp", "SignalOp", "StepOp", "SumsOp", "TileOp", "TurnOp",
    "VectorOp", "WaitOp", "WindowOp",
]  # fmt: skip

Mla = Dialect(
    "mla",
    [
        *(MlaStageOp, LayerOp),
        *(RangeOp, WindowOp, MemoryOp, TileOp, PairOp, TurnOp, SumsOp, RequantizeOp, LookupOp),
        *(ProgramOp, StepOp, FeedOp, ConfigureOp, MacOp, VectorOp, DmaOp, FillOp, SignalOp, WaitOp),
    ],
    [RangeType, TileType, PostType, StateType, BuffersAttr, MemoryNameAttr, RoutineAttr, StackAttr, OperandNamesAttr],
)
