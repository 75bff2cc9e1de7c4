"""The loop dialect: counted loops over flat buffers, on scalars and vectors. It holds exactly what C is printed from.

All ops share one syntax: results, name, operands, settings, an index expression in brackets, result types, regions.

    loop.for count 4 (%i) {
      %x = loop.load %input [%i * 16] : vector<16xf32>
      %y = loop.apply %x, %x function mul : vector<16xf32>
      loop.store %output, %y [%i * 16]
    }
"""

from xdsl.ir import Dialect

from ..common.attributes import IndexAttr, LayoutAttr, MappingAttr
from .buffer import UNTIED as UNTIED
from .buffer import AllocOp, ArenaOp, BorderOp, EnterOp, LocalOp, TensorOp, ViewOp, WeightsOp, WriteOp, arena_bytes
from .nest import (
    AccessOp,
    ApplyOp,
    BreakOp,
    ForOp,
    HalfOp,
    IfOp,
    IndexOp,
    LiteralOp,
    LoadOp,
    LookupOp,
    PrefetchOp,
    SplatOp,
    StoreOp,
)
from .sizes import DefineSizeOp, LoadFirstOp, MaskOp, SizeOp, StoreFirstOp
from .syntax import INDEX, IndexedOp, LowOp

__all__ = [
    "INDEX", "AccessOp", "AllocOp", "ApplyOp", "ArenaOp", "BorderOp", "BreakOp", "DefineSizeOp", "EnterOp", "ForOp",
    "HalfOp", "IfOp", "IndexOp", "IndexedOp", "LiteralOp", "LoadFirstOp", "LoadOp", "LocalOp", "LookupOp", "Loop",
    "LowOp", "MaskOp", "PrefetchOp", "SizeOp", "SplatOp", "StoreFirstOp", "StoreOp", "TensorOp", "ViewOp",
    "WeightsOp", "WriteOp", "arena_bytes",
]  # fmt: skip

Loop = Dialect(
    "loop",
    [
        *(ForOp, BreakOp, IfOp, IndexOp, LookupOp),
        *(LiteralOp, ApplyOp, SplatOp, HalfOp, LoadOp, StoreOp, PrefetchOp),
        *(SizeOp, DefineSizeOp, MaskOp, LoadFirstOp, StoreFirstOp),
        *(AllocOp, ArenaOp, LocalOp, ViewOp, WeightsOp, TensorOp, WriteOp, BorderOp, EnterOp),
    ],
    [IndexAttr, LayoutAttr, MappingAttr],
)
