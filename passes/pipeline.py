"""The passes, in order. Each leaves alone what it has already done, so a compile can resume from any pass's text."""

from xdsl.passes import ModulePass

from .channels_last import ChannelsLastPass
from .decompose import DecomposePass
from .fold import FoldPass
from .fuse import FusePass
from .partition import PartitionPass
from .split_padding import SplitPaddingPass

SIMPLIFY: tuple[type[ModulePass], ...] = (
    FoldPass,
    ChannelsLastPass,
)

LOWER: tuple[type[ModulePass], ...] = (
    PartitionPass,
    DecomposePass,
    SplitPaddingPass,
    FusePass,
)

PASSES = {kind.name: kind for kind in (*SIMPLIFY, *LOWER)}
