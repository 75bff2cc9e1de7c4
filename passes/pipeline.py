"""The passes, in order. Each leaves alone what it has already done, so a compile can resume from any pass's text."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from xdsl.passes import ModulePass

from .assign_layouts import AssignLayoutsPass
from .bufferize import BufferizePass
from .channels_last import ChannelsLastPass
from .decompose import DecomposePass
from .fit_integers import FitIntegersPass
from .flatten_tuples import FlattenTuplesPass
from .fold import FoldPass
from .form_layers import FormLayersPass
from .fuse import FusePass
from .fuse_tiles import FuseTilesPass
from .insert_pack import InsertPackPass
from .insert_preprocessing import InsertPreprocessingPass
from .insert_tessellation import InsertTessellationPass
from .integerize import IntegerizePass
from .lift_layers import LiftLayersPass
from .lower_to_loops import LowerToLoopsPass
from .map_layers import MapLayersPass
from .map_loops import MapLoopsPass
from .pack_weights import PackWeightsPass
from .pair_channels import PairChannelsPass
from .partition import PartitionPass
from .plan_memory import PlanMemoryPass
from .quantize import QuantizePass
from .regroup import RegroupPass
from .set_batch_size import SetBatchSizePass
from .split_padding import SplitPaddingPass
from .split_sums import SplitSumsPass
from .strassen import StrassenPass
from .winograd import WinogradPass

SIMPLIFY: tuple[type[ModulePass], ...] = (
    FoldPass,
    ChannelsLastPass,
)

# Calibration comes here, and marks what `quantize` is to round.
QUANTIZE: tuple[type[ModulePass], ...] = (
    QuantizePass,
    IntegerizePass,
)

LOWER: tuple[type[ModulePass], ...] = (
    InsertPreprocessingPass,
    SetBatchSizePass,
    LiftLayersPass,
    PartitionPass,
    InsertTessellationPass,
    InsertPackPass,
    FlattenTuplesPass,
    FormLayersPass,
    MapLayersPass,
    DecomposePass,
    SplitSumsPass,
    RegroupPass,
    WinogradPass,
    StrassenPass,
    PairChannelsPass,
    FitIntegersPass,
    SplitPaddingPass,
    FusePass,
    FuseTilesPass,
    AssignLayoutsPass,  # Before mapping: which loops can collapse depends on the strides.
    MapLoopsPass,
    PackWeightsPass,
    BufferizePass,
    LowerToLoopsPass,
    PlanMemoryPass,
)

PASSES = {kind.name: kind for kind in (*SIMPLIFY, *QUANTIZE, *LOWER)}


def configured(kinds: Sequence[type[ModulePass]], options: Mapping[str, Any]) -> list[ModulePass]:
    """Each pass with those of the options that are its own."""
    known = {field.name for kind in kinds for field in fields(kind)}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"there is no option {unknown[0]!r}; the passes take {', '.join(sorted(known))}")
    return [kind(**{f.name: options[f.name] for f in fields(kind) if f.name in options}) for kind in kinds]
