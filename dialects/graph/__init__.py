"""The graph dialect: a small set of primitives on whole tensors.

A primitive is one class, with its syntax, shape rule, numpy meaning and iteration space.
"""

from xdsl.ir import Dialect

from ..common.numbers import BlobAttr, IntAttr, IntsAttr, NumberAttr, SizeAttr, SizeListAttr, WordAttr
from ..common.tensors import SizesAttr
from .blocked import BlockedDotOp, BlockedMatmulOp
from .builder import GraphBuilder
from .composite import CompositeOp, DequantizeOp, QuantizeOp, SoftmaxOp
from .control import IfOp, LoopOp
from .elementwise import ELEMENTWISE_OPS, BitcastOp, CastOp, ElementwiseOp
from .host import HostOp
from .integer import LookupOp, ObservedOp, RequantizeOp
from .movement import BroadcastOp, ConcatOp, GatherOp, PadOp, Pick, ReshapeOp, SliceOp, TransposeOp, ViewOp
from .ordered import ArgsortOp, CumulateOp, OrderedOp, ScatterOp
from .primitive import Computation, ConstantOp, Pointwise, Primitive, constant_value, splat_value
from .reduction import ContractionOp, ConvOp, MatmulOp, PoolOp, ReduceOp, ReducingOp, SlidingWindow
from .sizes import IotaOp, SetSizeOp, SizesOp
from .stage import CpuStageOp, StageOp, YieldOp, yielded
from .strassen import StrassenInputOp, StrassenOutputOp
from .suppress import SuppressOp
from .tuples import GetOp, TupleOp
from .vector import ProgramAttr, VectorOp
from .winograd import WinogradInputOp, WinogradOutputOp

__all__ = [
    "ELEMENTWISE_OPS", "ArgsortOp", "BitcastOp", "BroadcastOp", "CastOp", "CompositeOp", "Computation", "ConcatOp",
    "ConstantOp", "ContractionOp", "ConvOp", "CpuStageOp", "CumulateOp", "DequantizeOp", "ElementwiseOp", "GatherOp",
    "GetOp", "Graph", "GraphBuilder", "HostOp", "IfOp", "IotaOp", "LookupOp", "LoopOp", "MatmulOp", "ObservedOp",
    "OrderedOp", "PadOp", "Pick", "Pointwise", "PoolOp", "Primitive", "QuantizeOp", "ReduceOp", "ReducingOp",
    "RequantizeOp", "ReshapeOp", "ScatterOp", "SetSizeOp", "SizesOp", "SliceOp", "SlidingWindow", "SoftmaxOp",
    "StageOp", "SuppressOp", "TransposeOp", "TupleOp", "VectorOp", "ViewOp", "YieldOp", "constant_value",
    "splat_value", "yielded",
]  # fmt: skip

Graph = Dialect(
    "graph",
    [
        ConstantOp,
        *ELEMENTWISE_OPS.values(),
        *(CastOp, BitcastOp),
        *(ReshapeOp, TransposeOp, BroadcastOp, SliceOp, PadOp, ConcatOp, GatherOp),
        *(WinogradInputOp, WinogradOutputOp, StrassenInputOp, StrassenOutputOp),
        *(MatmulOp, ConvOp, ReduceOp, PoolOp),
        *(BlockedMatmulOp, BlockedDotOp),
        *(SoftmaxOp, QuantizeOp, DequantizeOp),
        *(RequantizeOp, LookupOp, VectorOp, ObservedOp),
        *(ScatterOp, ArgsortOp, CumulateOp, SuppressOp),
        *(IfOp, LoopOp, HostOp),
        *(IotaOp, SizesOp, SetSizeOp),
        *(TupleOp, GetOp),
        *(CpuStageOp, YieldOp),
    ],
    [BlobAttr, IntAttr, IntsAttr, NumberAttr, ProgramAttr, SizeAttr, SizeListAttr, SizesAttr, WordAttr],
)
