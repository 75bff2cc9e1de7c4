"""The passes, in order. Each leaves alone what it has already done, so a compile can resume from any pass's text."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from xdsl.passes import ModulePass

from .connect.insert_pack import InsertPackPass
from .connect.insert_tessellation import InsertTessellationPass
from .cpu.decompose import DecomposePass
from .cpu.fit_integers import FitIntegersPass
from .cpu.pair_channels import PairChannelsPass
from .cpu.regroup import RegroupPass
from .cpu.shorten_rounding import ShortenRoundingPass
from .cpu.split_padding import SplitPaddingPass
from .cpu.split_sums import SplitSumsPass
from .cpu.strassen import StrassenPass
from .cpu.winograd import WinogradPass
from .int8.integerize import IntegerizePass
from .int8.quantize import QuantizePass
from .lowering.bufferize import BufferizePass
from .lowering.lower_to_loops import LowerToLoopsPass
from .lowering.plan_memory import PlanMemoryPass
from .mla.form_layers import FormLayersPass
from .mla.map_layers import MapLayersPass
from .narrow.narrow_weights import NarrowWeightsPass
from .narrow.round_activations import RoundActivationsPass
from .narrow.round_weights import RoundWeightsPass
from .partition.flatten_tuples import FlattenTuplesPass
from .partition.insert_preprocessing import InsertPreprocessingPass
from .partition.lift_layers import LiftLayersPass
from .partition.partition import PartitionPass
from .partition.set_batch_size import SetBatchSizePass
from .schedule.assign_layouts import AssignLayoutsPass
from .schedule.fuse import FusePass
from .schedule.fuse_tiles import FuseTilesPass
from .schedule.keep_denormals import KeepDenormalsPass
from .schedule.map_loops import MapLoopsPass
from .schedule.pack_weights import PackWeightsPass
from .simplify.channels_last import ChannelsLastPass
from .simplify.fold import FoldPass
from .simplify.hoist_slices import HoistSlicesPass
from .simplify.narrow_state import NarrowStatePass
from .simplify.read_in_place import ReadInPlacePass

SIMPLIFY: tuple[type[ModulePass], ...] = (
    HoistSlicesPass,
    FoldPass,
    ChannelsLastPass,
    ReadInPlacePass,
    NarrowStatePass,
)

# Calibration comes here, and marks what `quantize` is to round.
QUANTIZE: tuple[type[ModulePass], ...] = (
    QuantizePass,
    IntegerizePass,
)

LOWER: tuple[type[ModulePass], ...] = (
    RoundWeightsPass,
    InsertPreprocessingPass,
    SetBatchSizePass,
    LiftLayersPass,
    PartitionPass,
    InsertTessellationPass,
    InsertPackPass,
    FlattenTuplesPass,
    FormLayersPass,
    MapLayersPass,
    ShortenRoundingPass,
    NarrowWeightsPass,  # Before a dequantize is decomposed, and folded to floats.
    DecomposePass,
    SplitSumsPass,
    RegroupPass,
    WinogradPass,
    StrassenPass,
    PairChannelsPass,
    FitIntegersPass,
    SplitPaddingPass,
    KeepDenormalsPass,  # Before fusion, which hides from an op what its operands are.
    RoundActivationsPass,  # Late, as the passes above would spare whatever leads to a rounding.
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
