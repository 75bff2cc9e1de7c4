"""Give every op a back end, and gather the ops into few, numbered stages. The module keeps the reasons.

%q = graph.quantize %x                %q = ev.stage 1 (%a = %x) { graph.quantize }
%s = graph.conv %q, %w        ->      %s = mla.stage 2 (%b = %q) { graph.conv }
%y = graph.dequantize %s              %y = ev.stage 3 (%c = %s) { graph.dequantize }
%z = graph.host %y                    %z = graph.stage 4 (%d = %y) { graph.host }
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from ...dialects.common.locations import node_names
from ...dialects.common.module import add_notice, main_function, target_of
from ...dialects.common.reasons import set_reasons
from ...dialects.common.tensors import dtype_of
from ...dialects.graph import ConstantOp, ContractionOp, DequantizeOp, Primitive, QuantizeOp, VectorOp
from ...dialects.text import make_context
from ...errors import InputError, ModelError, TargetError
from ...targets.backend import Backend
from ...targets.rules import Reason
from ...targets.target import Target
from ..assignments import Assignments, assignments
from ..rewriting import is_partitioned
from ..staging import STAGES, form_stages
from .flatten_tuples import forward_items
from .patterns import suggestion
from .placement import BackendChoice, describe
from .placement_facts import is_conversion, operator_name

_SHOWN = 8
"""The most nodes that one error names."""
_NOTHING_TO_QUANTIZE = (
    "the MLA takes only a quantized model, and --calibrate leaves one that has no convolution or matmul in float: "
    "leave out --require mla, or give a model that is already in QDQ form"
)


def _pins(place: Assignments) -> Mapping[str, Backend]:
    pins: dict[str, Backend] = {}
    for pattern, name in assignments(place, "--place", "/head/*=apu").items():
        backend = name if isinstance(name, Backend) else Backend.get_backend_from_name(str(name).strip())
        if backend is None or backend not in STAGES:
            raise InputError(f"cannot place {pattern!r} on {name!r}: the back ends are mla, ev, apu and cpu")
        pins[pattern] = backend
    return pins


def _check_rules(target: Target) -> None:
    """Refuse a rule for an operator that does not exist, which would quietly keep its layers off the back end."""
    listed = [(unit, rule) for unit in target.rules.units if unit.source for rule in unit.operators or ()]
    known = [operator_name(op) for op in make_context().get_dialect("graph").operations] if listed else []
    for unit, rule in listed:
        if rule.name not in known:
            near = suggestion(rule.name.lower(), known)
            raise TargetError(f"{unit.cite(rule.line)}: there is no operator {rule.name!r}; the nearest are {near}")


def _explained(placement: BackendChoice, ops: Sequence[Operation]) -> str:
    """For an error: a line for each of the first few ops, with the reasons for its place."""
    lines = [f"{describe(op)}: {'; '.join(placement.reasons[op])}" for op in ops[:_SHOWN]]
    if len(ops) > _SHOWN:
        lines.append(f"and {len(ops) - _SHOWN} more")
    return "".join(f"\n  {line}" for line in lines)


@dataclass(frozen=True)
class PartitionPass(ModulePass):
    """Gives every op a back end, and gathers the ops into few, numbered stages."""

    name = "partition"

    strict: bool = False
    """Refuse a model that needs a CPU stage."""
    place: Assignments = None
    """A back end for the nodes whose names match each pattern."""
    require: str | None = None
    """With "mla", refuse a model that computes anything elsewhere."""
    whatever_it_costs: bool = False
    """Give the MLA all that it can run, even where the APU is estimated to be faster."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if is_partitioned(op):
            return
        target, block = target_of(op), main_function(op).body.block
        _check_rules(target)
        if self.require is not None and Backend.get_backend_from_name(self.require) is not Backend.MLA:
            raise InputError(f"only mla can be required, not {self.require!r}")
        if self.require is not None and target.accelerator is None:
            raise InputError(f"the target {target.name} has no MLA: choose one that has, like mlsoc")
        forward_items(block)
        *ops, end = block.ops
        ops = [inner for inner in ops if not isinstance(inner, ConstantOp) or inner.result in end.operands]
        placement = BackendChoice(ops, target, _pins(self.place), self.whatever_it_costs or self.require is not None)
        self._report_fallbacks(op, placement)
        if target.accelerator is not None:
            self._report_misses(op, placement)
        reasons = (
            Reason(tuple(node_names(inner)), operator_name(inner), backend.value, "; ".join(placement.reasons[inner]))
            for inner, backend in placement.places.items()
            if placement.reasons[inner]
        )
        set_reasons(op, reasons)
        form_stages(op, placement.places, placement.groups)

    def _report_fallbacks(self, module: ModuleOp, placement: BackendChoice) -> None:
        """Tell of the ops that are left to the interpreter, or refuse them."""
        fallbacks = [op for op, backend in placement.places.items() if backend is Backend.CPU]
        nodes = list(dict.fromkeys(name for op in fallbacks for name in node_names(op) or [op.name]))
        names = ", ".join(nodes[:_SHOWN])
        if len(nodes) > _SHOWN:
            names += f" and {len(nodes) - _SHOWN} more"
        if fallbacks and self.strict:
            raise ModelError(
                f"these nodes have no compiled kernel: {names}{_explained(placement, fallbacks)}\n"
                "Leave out --strict to run them in a CPU stage, or end the model before them with --outputs."
            )
        if fallbacks:
            add_notice(module, f"these nodes have no compiled kernel, and run on the interpreter: {names}")

    def _report_misses(self, module: ModuleOp, placement: BackendChoice) -> None:
        """Tell the user if the MLA gets nothing, and refuse what it misses if it is required."""
        missed = [op for op, at in placement.places.items() if at is not Backend.MLA and not is_conversion(op)]
        products = [dtype_of(op.result).kind for op in placement.places if isinstance(op, ContractionOp)]
        advice = ""
        if products and set(products) == {"f"}:
            advice = "the model is in float, and the MLA runs int8: calibrate it with --calibrate PATH"
            add_notice(module, advice)
        elif missed and not placement.groups:
            add_notice(module, "no part of the model runs on the MLA")
            is_quantized = any(isinstance(op, QuantizeOp | DequantizeOp | VectorOp) for op in placement.places)
            is_float = any(dtype_of(op.result).kind == "f" for op in missed if isinstance(op, Primitive))
            if is_float and not is_quantized and not products:
                advice = _NOTHING_TO_QUANTIZE
        if missed and self.require is not None:
            raise ModelError(
                f"these nodes are not on the MLA:{_explained(placement, missed)}\n"
                + (advice or "leave out --require mla, or end the model before them with --outputs")
            )
