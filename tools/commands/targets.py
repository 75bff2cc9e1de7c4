"""List the bundled targets, check and describe some, or measure this machine."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from ..columns import columns
from ..display import print_json, printable
from ..options import add_json_option

if TYPE_CHECKING:
    from ...targets.accelerator import Accelerator
    from ...targets.cpu_costs import CpuCosts
    from ...targets.target import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="a bundled name or a YAML file")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--schema", action="store_true", help="print the JSON schema of target files")
    choice("--source", metavar="NAME", help="print a bundled target's file, to start your own from")
    choice(
        "--measure",
        nargs="?",
        const="-",
        metavar="FILE",
        help="fit the processor's costs to this machine, and write a target file (default: print it)",
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from ...errors import TargetError
    from ...targets.target import BUNDLED, SCHEMA, bundled_targets, load_target

    if args.measure is not None:
        if args.targets:
            raise TargetError(f"--measure measures this machine, and takes no target; leave out {args.targets[0]}")
        _measure(args.measure, args.json)
        return
    if args.source and args.source not in bundled_targets():
        raise TargetError(f"no bundled target is named {args.source}; there are {', '.join(bundled_targets())}")
    if args.schema or args.source:
        file = SCHEMA if args.schema else BUNDLED / f"{args.source}.yaml"
        print(file.read_text("utf-8"), end="")
        return
    targets = [load_target(name) for name in args.targets or bundled_targets()]
    if args.json:
        print_json([json.loads(target.to_text()) | {"description": target.description} for target in targets])
    elif args.targets:
        print("\n\n".join(map(_details, targets)))
    else:
        rows = [[target.name, target.cpu.isa.name, _array(target), target.description] for target in targets]
        print(columns([["target", "instruction set", "accelerator", ""], *rows]))


def _measure(destination: str, as_json: bool) -> None:
    import yaml

    from ...api.measuring.fit import measured_target
    from ...runtime.folders import replacing_file

    def text() -> str:
        target = measured_target()
        return json.dumps(target, indent=2) + "\n" if as_json else yaml.safe_dump(target, sort_keys=False, width=120)

    if destination == "-":
        print(text(), end="")
        return
    with replacing_file(Path(destination)) as file:  # A place that cannot be written is refused before the wait.
        file.write(text().encode())
    if not as_json:
        print(printable(f"wrote {destination}; compile with --target {destination}"))


def _array(target: Target) -> str:
    """The size of the accelerator's array, such as "16 x 16"."""
    if not target.accelerator:
        return "none"
    return " x ".join(str(size) for _, size in target.accelerator.axes)


def _timing(accelerator: Accelerator) -> list[str]:
    """What decides an accelerator's times, whether its file says so or not."""
    from ...mapping.accelerator.fitting import fit_accelerator
    from ...targets.accelerator import Dataflow
    from ...targets.dataflow import array_of, why_not_columns

    array, commands = array_of(accelerator), accelerator.commands
    wiring = f"freely wired, as {why_not_columns(accelerator)}"
    if array:
        wiring = f"{array.columns} columns, each adding up {array.rows}"
    lines = [
        f"dataflow: {wiring}; stationary: {(accelerator.dataflow or Dataflow()).stationary}",
        f"multipliers: {' x '.join(map(str, accelerator.operand_bits))} bits",
        f"cycles to issue: {commands.dma} a transfer, {commands.matmul} a product, {commands.conv} a convolution",
    ]
    if unit := accelerator.vector_unit:
        lines.append(f"vector unit: {unit.lanes} lanes, at {unit.lane_energy:g} pJ an instruction each")
    if accelerator.clock_mhz:
        lines.append(f"clock: {accelerator.clock_mhz:g} MHz")
    if accelerator.area:
        lines.append(f"area: {accelerator.area:.3g} mm2")
    lines += [f"warning: {warning}" for warning in fit_accelerator(accelerator)[1]]
    return list(map(printable, lines))


def _costs(costs: CpuCosts) -> str:
    """The family whose constants are nearest, and those that differ from them."""
    from ...targets.cpu_families import FAMILIES

    changes = {name: costs.changes(family.costs) for name, family in FAMILIES.items()}
    nearest = min(changes, key=lambda name: len(changes[name]))
    figures = ", ".join(f"{key} {value:g}" for key, value in changes[nearest].items())
    return f"those of {nearest}, but for {figures}" if figures else f"those of {nearest}"


def _details(target: Target) -> str:
    """A target's processor, array and memories."""
    cpu = target.cpu
    lines = [
        printable(f"{target.name}: {target.description}" if target.description else target.name),
        f"processor: {cpu.isa.name}, with {cpu.l1_bytes:,} bytes of L1 and {cpu.l2_bytes:,} of L2",
        f"costs: {_costs(cpu.costs)}",
        f"accelerator: {_array(target)}",
    ]
    if target.accelerator:
        lines += _timing(target.accelerator)
        rows = [["memory", "bytes", "read pJ", "write pJ", "latency", "operands", "serves", "ports, bits a cycle"]]
        for memory in target.accelerator.memories:
            figures = f"{memory.size // 8:,}", f"{memory.read_energy:g}", f"{memory.write_energy:g}"
            latency = str(target.accelerator.latency(memory))
            served = " ".join(memory.served_axes) or "one unit"
            ports = ", ".join(f"{port.name} {port.bandwidth_max}" for port in memory.ports)
            rows.append([memory.name, *figures, latency, " ".join(memory.roles), served, ports])
        lines.append(columns(rows, right=(1, 2, 3, 4)))
    return "\n".join(lines)
