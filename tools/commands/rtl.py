"""Write SystemVerilog for a target's accelerator, and a driver that runs compiled models on it."""

import argparse
from pathlib import Path

from ..display import print_json, print_notes, printable
from ..options import add_json_option


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="a bundled name or a YAML file")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from ...codegen.rtl.design import Design
    from ...codegen.rtl.sources import TOP_MODULE, rtl_sources, write_sources
    from ...targets.target import load_target

    target = load_target(args.target)
    design, files = Design(target), rtl_sources(target)
    write_sources(files, args.output)
    print_notes(design.notes)
    array = design.array
    if args.json:
        print_json({"top": TOP_MODULE, "rows": array.rows, "columns": array.columns, "files": list(files)})
        return
    scratchpads = ", ".join(f"{memory.name} ({memory.size // 8:,} bytes)" for memory in design.memories[:-1])
    print(printable(f"{args.output}: the module {TOP_MODULE} for {target.name} in *.sv, and its driver in driver/"))
    print(f"  array        {array.columns} columns of {array.rows} multipliers, with {design.depth} sums to a column")
    if design.lanes:
        print(f"  vector unit  {design.lanes} lanes")
    print(printable(f"  scratchpads  {scratchpads}"))
    print(f"  DMA          {design.channels} channels, and a bus of {8 * design.dram_bytes} bits to DRAM")
