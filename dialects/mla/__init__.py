"""The mla dialect: what runs on the accelerator, as layers on tensors and then as commands on tiles."""

from xdsl.ir import Dialect

from .form import Form, find_layers
from .stage import LayerOp, MlaStageOp

__all__ = ["Form", "LayerOp", "Mla", "MlaStageOp", "find_layers"]

Mla = Dialect("mla", [MlaStageOp, LayerOp])
