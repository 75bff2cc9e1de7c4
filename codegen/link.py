"""Joining the programs of several entry points into that of one package."""

from collections.abc import Sequence
from dataclasses import replace

from ..runtime.package import ir_file
from .program import Program


def link(programs: Sequence[Program]) -> Program:
    """The programs must have been emitted in turn into one `WeightsFile`, so that the last knows all the weights."""
    first, *others = programs
    if not others:
        return first
    manifests, last = [program.manifest for program in programs], others[-1]
    manifest = replace(
        first.manifest,
        weights=last.manifest.weights,
        weight_bytes=last.manifest.weight_bytes,
        arena_bytes=max(each.arena_bytes for each in manifests),
        scratch_bytes=max(each.scratch_bytes for each in manifests),
        notices=tuple(dict.fromkeys(notice for each in manifests for notice in each.notices)),
        entries=tuple(replace(each, weights=(), weight_bytes=0, state=(), notices=()) for each in manifests[1:]),
    )
    return replace(
        first,
        manifest=manifest,
        kernels=tuple({kernel.name: kernel for program in programs for kernel in program.kernels}.values()),
        constants=last.constants,
        other_sources={f"entry_{program.manifest.entry}.c": program.entry_source for program in others},
        files={ir_file(program.manifest.entry): program.ir.encode() for program in others},
    )
