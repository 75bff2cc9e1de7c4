"""List the bundled targets, or check and describe some."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from ..columns import columns
from ..display import printable
from ..options import add_json_option

if TYPE_CHECKING:
    from ...targets.target import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="a bundled name or a YAML file")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--schema", action="store_true", help="print the JSON schema of target files")
    choice("--source", metavar="NAME", help="print a bundled target's file, to start your own from")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from ...errors import TargetError
    from ...targets.target import BUNDLED, SCHEMA, bundled_targets, load_target

    if args.schema or args.source:
        if args.source and args.source not in bundled_targets():
            raise TargetError(f"no bundled target is named {args.source}; there are {', '.join(bundled_targets())}")
        print((SCHEMA if args.schema else BUNDLED / f"{args.source}.yaml").read_text("utf-8"), end="")
        return
    targets = [load_target(name) for name in args.targets or bundled_targets()]
    if args.json:
        print(json.dumps([json.loads(x.to_text()) | {"description": x.description} for x in targets], indent=2))
    elif args.targets:
        print("\n\n".join(map(_details, targets)))
    else:
        rows = [[x.name, x.cpu.isa.name, _array(x), x.description] for x in targets]
        print(columns([["target", "instruction set", "accelerator", ""], *rows]))


def _array(target: Target) -> str:
    return " x ".join(str(size) for _, size in target.accelerator.axes) if target.accelerator else "none"


def _details(target: Target) -> str:
    cpu = target.cpu
    lines = [
        printable(f"{target.name}: {target.description}" if target.description else target.name),
        f"processor: {cpu.isa.name}, with {cpu.l1_bytes:,} bytes of L1 and {cpu.l2_bytes:,} of L2",
        f"accelerator: {_array(target)}",
    ]
    if target.accelerator:
        rows = [["memory", "bytes", "read pJ", "write pJ", "operands", "serves", "ports, bits a cycle"]]
        for x in target.accelerator.memories:
            ports = ", ".join(f"{port.name} {port.bandwidth_max}" for port in x.ports)
            figures = f"{x.size // 8:,}", f"{x.read_energy:g}", f"{x.write_energy:g}"
            rows.append([x.name, *figures, " ".join(x.roles), " ".join(x.served_axes) or "one unit", ports])
        lines.append(columns(rows, right=(1, 2, 3)))
    return "\n".join(lines)
