"""Compile a model into a package."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ...targets.backend import Backend
from ...targets.cpu import INSTRUCTION_SETS
from ..display import counted, duration, print_json, print_notes, progress_bar, some_names
from ..options import add_compile_options, add_json_option, compile_options, positive
from ..placement_report import placement_lines

if TYPE_CHECKING:
    from ...codegen.footprint import Footprint
    from ...runtime.manifest import Manifest

_REPORTED = (
    *("target", "instruction_set", "inputs", "outputs", "stages"),
    *("weight_bytes", "arena_bytes", "scratch_bytes", "notices", "reasons", "dims", "language"),
)
"""The fields of the manifest that --json prints."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an .onnx or .mlir file, or a language model's folder"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the package's folder")
    parser.add_argument("--emit", choices=("package", "c"), default="package", help="c: sources that need no Python")
    parser.add_argument("--prefix", metavar="NAME", help="of the symbols in C (default: model)")
    add_json_option(parser)
    add = parser.add_argument_group("state").add_argument
    add("--context", type=positive, metavar="N", help="the tokens that a language model has room for (default: 2048)")
    add("--state", type=_tie, action="append", metavar="INPUT=OUTPUT", help="keep an output as the next run's input")
    add("--constant", type=_constant, action="append", metavar="INPUT=VALUE", help="fix an input, as in sr=16000")
    add(
        "--cache",
        choices=("float16", "float32"),
        help="the type of state that grows (default: float16 if the model rounds its activations to int8)",
    )
    add_compile_options(parser)


def _constant(text: str) -> tuple[str, object]:
    name, _, value = text.rpartition("=")
    try:
        return name, json.loads(value)
    except (ValueError, RecursionError):
        examples = "like sr=16000 or scales=[0,1,0]"
        raise argparse.ArgumentTypeError(f"expected an input's name and value, {examples}, not {text!r}") from None


def _tie(text: str) -> tuple[str, str]:
    input, _, output = text.partition("=")
    if not input or not output:
        raise argparse.ArgumentTypeError(f"expected the names of an input and an output, like h=h_next, not {text!r}")
    return input, output


def run(args: argparse.Namespace) -> None:
    from ...runtime.manifest import as_json_data
    from ...runtime.state import state_bytes

    atexit.register(gc.freeze)  # Or Python would spend half a second on freeing the IR as it exits.
    start = time.perf_counter()
    with progress_bar() as progress:
        from ...api.compile import compile_package, compile_sources

        options = compile_options(args)
        of_state = {"context": args.context, "state": args.state and dict(args.state), "cache": args.cache}
        of_state["constants"] = args.constant and dict(args.constant)
        options |= {name: value for name, value in of_state.items() if value is not None}
        if args.emit == "c":
            del options["cc"], options["op_debug_level"]
            prefix = "model" if args.prefix is None else args.prefix
            manifest = compile_sources(args.model, args.output, prefix=prefix, progress=progress, **options)
        else:
            manifest = compile_package(args.model, args.output, progress=progress, **options)
        footprint = None
        if INSTRUCTION_SETS[manifest.instruction_set].is_microcontroller:
            from ...codegen.footprint import measure_footprint

            progress("measure the code", None)
            footprint = measure_footprint(args.output, manifest)
    seconds = time.perf_counter() - start
    print_notes([*manifest.notices, *_idle_options(args), *_excess_ram(footprint, args.max_memory)])
    if args.json:
        facts = {key: value for key, value in as_json_data(manifest).items() if key in _REPORTED}
        extra = {"kernels": _kernel_count(manifest), "fallback_nodes": manifest.interpreted_nodes, "seconds": seconds}
        if footprint is not None:
            facts["footprint"] = asdict(footprint)
        if manifest.state or manifest.entries:
            facts |= {"entries": list(manifest.entry_points), "state_bytes": state_bytes(manifest.state)}
        print_json({"package": str(args.output), **facts, **extra})
    else:
        print(f"Wrote {args.output} for {manifest.target} ({manifest.instruction_set}) in {duration(seconds)}")
        print(_summary(manifest), *placement_lines(manifest), sep="\n")
        if footprint is not None:
            print(_flash_and_ram(footprint))


def _idle_options(args: argparse.Namespace) -> list[str]:
    """Notes on the options that do nothing for what is being emitted."""
    if args.emit != "c" and args.prefix is not None:
        return ["--prefix has no effect without --emit c"]
    if args.emit == "c" and (args.cc is not None or args.op_debug_level):
        return ["--cc and --op-debug-level have no effect with --emit c: give CC and CFLAGS to make"]
    return []


def _excess_ram(size: Footprint | None, limit: int | None) -> list[str]:
    """A note if the RAM passes --max-memory. The stack is known only once the layers have been fitted and built."""
    if size is None or limit is None:
        return []
    excess = size.arena + (size.stack or 0) - limit
    if excess <= 0:
        return []
    return [f"RAM is {excess:,} bytes over --max-memory, which leaves out the instance and the stack. Lower it to fit"]


def _flash_and_ram(size: Footprint) -> str:
    if size.code is None or size.stack is None:
        return (
            f"  flash      {size.weights:,} of weights, and the code\n"
            f"  RAM        {size.arena:,} in one block, and the stack\n"
            "  The code and the stack were not measured: `make size` failed. It needs arm-none-eabi-gcc and newlib"
        )
    return (
        f"  flash      {size.weights + size.code:,}: {size.weights:,} of weights and {size.code:,} of code\n"
        f"  RAM        {size.arena + size.stack:,}: {size.arena:,} in one block and {size.stack:,} of stack"
    )


def _kernel_count(manifest: Manifest) -> int:
    return len({call.kernel for entry in manifest.entry_points.values() for call in entry.calls})


def _summary(manifest: Manifest) -> str:
    from ...algebra.conditions import SEED
    from ...runtime.state import state_bytes

    backends = Counter(Backend(stage.backend).name for stage in manifest.stages)
    stages = ", ".join(f"{count} {name}" for name, count in backends.items()) or "none"
    fallbacks = "none"
    if nodes := manifest.interpreted_nodes:
        fallbacks = f"{counted(len(nodes), 'node')} on the interpreter: {some_names(nodes)}"
    launches = sum(len(entry.calls) for entry in manifest.entry_points.values())
    calls = f"{counted(launches, 'call')} to {counted(_kernel_count(manifest), 'kernel')}"
    ranges = ", ".join(
        f"{dim.name}={dim.low}..{dim.high}" for dim in manifest.variables if dim.low < dim.high and dim != SEED
    )
    head = f"  entries    {', '.join(manifest.entry_points)}\n" if manifest.entries else ""
    if manifest.state:
        head += f"  state      {counted(len(manifest.state), 'tensor')} in {state_bytes(manifest.state):,} bytes\n"
    if ranges:
        head += f"  sizes      {ranges}\n"
    return head + (
        f"  stages     {stages}; {calls}\n"
        f"  fallbacks  {fallbacks}\n"
        f"  bytes      {manifest.weight_bytes:,} of weights, {manifest.arena_bytes:,} of arena, "
        f"{manifest.scratch_bytes:,} of scratch a thread"
    )
