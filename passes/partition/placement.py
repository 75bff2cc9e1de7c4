"""Choosing a back end for every op, with the reason for each that is not on the MLA."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import Operation

from ...algebra.sizes import Dim
from ...algebra.tessellation import TensorTessellateParameters
from ...dialects.common.interfaces import free_values
from ...dialects.common.locations import node_names
from ...dialects.common.tensors import is_bounded
from ...dialects.graph import ConstantOp, ContractionOp, HostOp, Primitive, ReducingOp, ReshapeOp, SetSizeOp
from ...dialects.graph.sizes import dims_used
from ...dialects.mla.matching import find_layers
from ...dialects.tessellation import bytes_of
from ...errors import InputError, ModelError
from ...targets.backend import Backend
from ...targets.target import Target
from ..int8.vector_forms import has_instructions
from ..mla.feasibility import Feasibility, rough_cycles, transfer_cycles
from ..mla.hardware import Hardware
from ..staging import leaving, schedule
from .capacity import overflowing
from .patterns import matches_any, suggestion
from .placement_facts import crossing_bytes, has_kernel, is_conversion, operations, operator_name, refusal, variables

_STILL_IN_FLOAT = "it is in float, and the vector unit runs only what quantizing has made into a program"
"""The rules list `vector`, and not the ops that go into one, so they would be the wrong reason."""


class PlacePin(NamedTuple):
    """One `--place PATTERN=BACKEND`."""

    pattern: str
    backend: Backend


def describe(op: Operation) -> str:
    """An op as errors name it."""
    return f"{', '.join(node_names(op))} ({operator_name(op)})" if node_names(op) else op.name


class BackendChoice:
    """The back end of each op, in `places`, and in `reasons` why it is not a better one.

    `pins` send the nodes that match a pattern to a back end; a later one overrules an earlier one. With
    `whatever_it_costs`, the MLA gets all that it can run.
    """

    def __init__(self, ops: Sequence[Operation], target: Target, pins: Mapping[str, Backend], whatever_it_costs: bool):
        self.target, self.rules = target, target.rules
        self.places: dict[Operation, Backend] = dict.fromkeys(ops, Backend.APU)
        self.reasons: dict[Operation, list[str]] = {op: [] for op in ops}
        self._groups: list[list[Operation]] = []
        self._cycles: dict[Operation, float] = {}
        """The rough time of each group on the MLA, by its last op."""
        self._pins = self._match(pins)
        self._from_data = {op.defined for op in ops if isinstance(op, SetSizeOp)}
        hardware = target.accelerator and Hardware(target.accelerator)
        if hardware:
            self._fill_mla(hardware, whatever_it_costs)
        self._place_the_rest()
        if hardware and self.groups and not whatever_it_costs:
            self._drop_islands(hardware)
            self._place_the_rest()
        if self.groups:
            self._grow_ev()
        self._check_pins()

    @property
    def groups(self) -> list[list[Operation]]:
        """What is on the MLA: the ops of each layer, and single ops that move data."""
        return [group for group in self._groups if self._is_on_mla(group[0])]

    def _match(self, pins: Mapping[str, Backend]) -> dict[Operation, PlacePin]:
        """The pin of each op that has one."""
        if not pins:
            return {}
        named = {op: node_names(op) for op in self.places if not isinstance(op, ConstantOp)}
        found: dict[Operation, PlacePin] = {}
        for pattern, backend in pins.items():
            if backend in (Backend.MLA, Backend.EV) and self.target.accelerator is None:
                raise InputError(
                    f"the target {self.target.name} has no {backend.name}: choose one that has, like mlsoc"
                )
            ops = [op for op, names in named.items() if matches_any(names or [""], pattern)]
            if not ops:
                known = suggestion(pattern, [name for names in named.values() for name in names])
                raise InputError(f"--place {pattern!r} matches no node that is left to run; some are {known}")
            found |= dict.fromkeys(ops, PlacePin(pattern, backend))
        for op, (pattern, backend) in found.items():
            if backend is not Backend.MLA:
                self.reasons[op].append(f"pinned by --place {pattern}={backend.name.lower()}")
        return found

    def _pinned_to(self, op: Operation) -> Backend | None:
        return self._pins[op].backend if op in self._pins else None

    def _is_on_mla(self, op: object) -> bool:
        return isinstance(op, Operation) and self.places.get(op) is Backend.MLA

    def _refuse(self, ops: Sequence[Operation], reason: str) -> None:
        """Keep some ops off the MLA."""
        for op in ops:
            self.places[op] = Backend.APU
            self.reasons[op].append(reason)

    def _fill_mla(self, hardware: Hardware, whatever_it_costs: bool) -> None:
        self._take_groups(self._accepted_by_rules(), hardware)
        for op, backend in self.places.items():
            if backend is not Backend.MLA and not self.reasons[op] and not isinstance(op, ConstantOp):
                self._refuse([op], "it is not part of a layer that the MLA can run")
        self._trim(whatever_it_costs)
        while not whatever_it_costs and self._shed_overflow(hardware):
            self._trim(whatever_it_costs)

    def _accepted_by_rules(self) -> list[Operation]:
        """The ops that the MLA's rules accept, and that no pin sends elsewhere."""
        accepted: list[Operation] = []
        for op in self.places:
            if isinstance(op, ConstantOp) or self._pinned_to(op) not in (None, Backend.MLA):
                continue
            if rule := refusal(self.rules.mla, op):
                awaits_quantizing = self.target.has_vector_unit and has_instructions(op)
                self._refuse([op], _STILL_IN_FLOAT if awaits_quantizing else f"the MLA {rule}")
            elif dims := dims_used(op):
                self._refuse_open(op, dims)
            elif isinstance(op, Primitive) and variables([op]):
                accepted.append(op)
        return accepted

    def _refuse_open(self, op: Operation, dims: Sequence[Dim]) -> None:
        """An MLA's program is for fixed sizes. A layer that it could otherwise run does not quietly go elsewhere."""
        reason = f"the MLA needs fixed sizes, and {' and '.join(dim.name for dim in dims)} can vary"
        if isinstance(op, ContractionOp) and self._from_data.isdisjoint(dims):
            raise ModelError(
                f"cannot place {describe(op)}: {reason}. Give one size in place of each range in --dim or --shape, "
                "or keep such nodes off the MLA with --place PATTERN=apu"
            )
        self._refuse([op], reason)

    def _take_groups(self, ops: Sequence[Operation], hardware: Hardware) -> None:
        """Give the MLA every movement among some ops, and every layer that has a mapping."""
        feasibility, unusable = Feasibility(hardware), hardware.obstacle()
        for form, group in find_layers(ops):
            if obstacle := unusable or (form and feasibility.obstacle(form.layer)):
                self._refuse(group, obstacle)
                continue
            tensors = [*free_values(group), group[-1].results[0]]
            self._cycles[group[-1]] = rough_cycles(form and form.layer, tensors, hardware)
            self._groups.append(group)
            self.places |= dict.fromkeys(group, Backend.MLA)

    def _trim(self, whatever_it_costs: bool) -> None:
        """Give back what is at the MLA's edge and is better done on the other side of it."""
        groups = self.groups
        for group in (*groups, *reversed(groups)):
            if not self._is_on_mla(group[0]) or any(isinstance(op, ReducingOp) for op in group):
                continue
            is_pinned = self._pinned_to(group[0]) is Backend.MLA
            taken, given = variables(group), leaving(group)
            is_first = not any(self._is_on_mla(value.owner) for value in taken)
            is_last = not any(self._is_on_mla(use.operation) for value in given for use in value.uses)
            takes_sums = any(isinstance(value.owner, ReducingOp) for value in taken)
            if all(map(is_conversion, group)):
                growth = sum(map(bytes_of, given)) - sum(map(bytes_of, taken))
                adds_no_traffic = (is_first and growth <= 0) or (is_last and growth >= 0)
                may_leave = not is_pinned or all(isinstance(op, ReshapeOp) for op in group)
                if adds_no_traffic and may_leave:
                    self._refuse(group, "it only converts data at the MLA's edge")
            elif is_first and takes_sums and not is_pinned and not whatever_it_costs:
                self._refuse(group, "it finishes a layer that is not on the MLA")

    def _mla_stages(self) -> list[list[Operation]]:
        """The ops of each MLA stage that the present places would give."""
        return [run for run in schedule(self.places, self.groups) if self._is_on_mla(run[0])]

    def _shed_overflow(self, hardware: Hardware) -> bool:
        """Give back the groups that would overfill the top memory. Returns whether there were any."""
        capacity, memory = hardware.top.size // 8, hardware.accelerator.cite(hardware.top)
        tiling = TensorTessellateParameters.parse(self.rules.layout).tiling
        by_last_op, has_shed = {group[-1]: group for group in self.groups}, False
        for stage in self._mla_stages():
            for group, needed in overflowing([by_last_op[op] for op in stage if op in by_last_op], capacity, tiling):
                if all(self._pinned_to(op) is not Backend.MLA for op in group):
                    self._refuse(
                        group, f"with it, a stage would need up to {needed:,} bytes in {memory}, of {capacity:,}"
                    )
                    has_shed = True
        return has_shed

    def _islands(self) -> Iterator[list[Operation]]:
        """The connected parts of each MLA stage."""
        for stage in self._mla_stages():
            unseen = dict.fromkeys(stage)
            while unseen:
                island = [unseen.popitem()[0]]
                for op in island:  # which grows meanwhile
                    users = (use.operation for value in op.results for use in value.uses)
                    for other in (*users, *(value.owner for value in op.operands)):
                        if isinstance(other, Operation) and other in unseen:
                            del unseen[other]
                            island.append(other)
                yield island

    def _drop_islands(self, hardware: Hardware) -> None:
        """Give back the islands that the APU would finish sooner, as it needs no launch and no copies."""
        for island in list(self._islands()):
            if any(self._pinned_to(op) is Backend.MLA or refusal(self.rules.apu, op) for op in island):
                continue
            moved = crossing_bytes(island)
            compute = max(sum(self._cycles.get(op, 0) for op in island), transfer_cycles(moved, hardware))
            transfer = self.rules.launch_cycles + moved / self.rules.ev_bytes_per_cycle
            elsewhere = sum(map(operations, island)) / self.rules.apu_operations_per_cycle
            if compute + transfer > elsewhere:
                self._refuse(
                    island,
                    f"its island would take an estimated {compute:,.0f} cycles on the MLA and {transfer:,.0f} to "
                    f"launch and move {moved:,} bytes, against {elsewhere:,.0f} on the APU",
                )

    def _suits_ev(self, op: Operation) -> bool:
        return isinstance(op, Primitive) and op.is_fixed and refusal(self.rules.ev, op) is None

    def _apu_refusal(self, op: Operation) -> str | None:
        if has_kernel(op):
            return refusal(self.rules.apu, op)
        if isinstance(op, HostOp) and not all(map(is_bounded, (*op.operands, *op.results))):
            return "needs fixed shapes, and here they depend on the data"
        return "has no compiled kernel for it"

    def _place_the_rest(self) -> None:
        """Take from the APU what is pinned to the CPU or the EV, and what it cannot run."""
        for op in [op for op, backend in self.places.items() if backend is Backend.APU]:
            pinned = self._pinned_to(op)
            if pinned is Backend.CPU or (pinned is Backend.EV and self._suits_ev(op)):
                self.places[op] = self._pins[op].backend
            elif rule := self._apu_refusal(op):
                self.places[op] = Backend.CPU
                self.reasons[op].append(f"the APU {rule}")

    def _may_join_ev(self, op: Operation) -> bool:
        is_unclaimed = self.places[op] in (Backend.APU, Backend.CPU) and self._pinned_to(op) in (None, Backend.MLA)
        return is_unclaimed and self._suits_ev(op)

    def _grow_ev(self) -> None:
        """The EV takes what leads only to the MLA, and what follows from it alone: so it adds no stage."""
        before = {op for group in self.groups for op in group}
        after = set(before)
        for op in reversed(self.places):
            is_epilogue = any(isinstance(v.owner, ReducingOp) and v.owner not in before for v in op.operands)
            if self._may_join_ev(op) and not is_epilogue and all(use.operation in before for use in op.results[0].uses):
                before.add(op)
        for op in self.places:
            taken = variables([op]) if self._may_join_ev(op) else []
            if taken and all(value.owner in after for value in taken):
                after.add(op)
        self.places |= {op: Backend.EV for op in before | after if not self._is_on_mla(op)}

    def _check_pins(self) -> None:
        """Refuse a pin that was not honoured. A node's conversions, such as a quantize before it, may stay behind."""
        honoured = {pattern for op, (pattern, backend) in self._pins.items() if self.places[op] is backend}
        for op, (pattern, backend) in self._pins.items():
            if self.places[op] is backend or (is_conversion(op) and pattern in honoured):
                continue
            if backend is Backend.EV:
                why = f"the EV {refusal(self.rules.ev, op) or 'has no kernel for it'}"
            elif backend is Backend.MLA:
                why = self.reasons[op][0]
            else:
                why = self.reasons[op][-1]
            raise ModelError(f"cannot place {describe(op)} on the {backend.name}: {why}. Narrow --place {pattern}.")
