"""The mla dialect: what runs on the accelerator, as layers on tensors and then as commands on tiles."""

from xdsl.ir import Dialect

from .commands import ConfigureOp, DmaOp, FillOp, MacOp, ProgramOp, SignalOp, StepOp, WaitOp
from .form import Form, find_layers
from .stage import LayerOp, MlaStageOp
from .tiles import (
    LookupOp,
    MemoryOp,
    PairOp,
    PostType,
    RangeOp,
    RangeType,
    RequantizeOp,
    StateType,
    SumsOp,
    TileOp,
    TileType,
    TurnOp,
    WindowOp,
)

__all__ = [
    "ConfigureOp", "DmaOp", "FillOp", "Form", "LayerOp", "LookupOp", "MacOp", "MemoryOp", "Mla", "MlaStageOp", "PairOp",
    "ProgramOp", "RangeOp", "RequantizeOp", "SignalOp", "StepOp", "SumsOp", "TileOp", "TurnOp", "WaitOp", "WindowOp",
    "find_layers",
]  # fmt: skip

Mla = Dialect(
    "mla",
    [
        *(MlaStageOp, LayerOp),
        *(RangeOp, WindowOp, MemoryOp, TileOp, PairOp, TurnOp, SumsOp, RequantizeOp, LookupOp),
        *(ProgramOp, StepOp, ConfigureOp, MacOp, DmaOp, FillOp, SignalOp, WaitOp),
    ],
    [RangeType, TileType, PostType, StateType],
)
