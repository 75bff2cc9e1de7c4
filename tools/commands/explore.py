"""Vary a target's fields, and find the designs that are best in latency, energy and area.

Each design is priced by the compiler's own mapping of the models. Run the same command again to resume.
"""

from __future__ import annotations

import argparse
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import MappingError
from ..columns import columns
from ..display import counted, print_json, print_notes, printable, progress_bar
from ..options import add_fixed_size_options, add_json_option, add_objective_option, positive

if TYPE_CHECKING:
    from ...api.explore.designs import Exploration

_MOST_ROWS = 30
"""A longer table shows only the front."""
_ERRORS_SHOWN = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL", help="an .onnx or .mlir file, or a ZigZag workload in YAML")
    add("--target", required=True, help="the hardware YAML file, or the bundled name, to start from")
    add("--vary", required=True, action="append", metavar="FIELD=A,B,C", help="such as sizes=16x16,32x32; repeat it")
    add("-o", "--output", type=Path, default=Path("explore"), metavar="DIR", help="for the results (default: explore)")
    add("--budget", type=positive, metavar="N", help="search for the front with N designs (default: price them all)")
    add_objective_option(parser)
    add_fixed_size_options(parser)
    where = parser.add_mutually_exclusive_group().add_argument
    where("--jobs", type=positive, metavar="N", help="the processes to use (default: one for each CPU)")
    where("--scheduler", metavar="ADDRESS", help="use the Dask cluster there, such as tcp://host:8786")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from ...api.explore.designs import TABLE
    from ...api.explore.explore import explore
    from ...api.explore.prices import on_cluster, on_this_machine
    from ...mapping.accelerator.search import Options
    from ...runtime.native import available_cpus

    pricing = nullcontext(on_this_machine(args.jobs or available_cpus()))
    if args.scheduler:
        pricing = on_cluster(args.scheduler)
    with pricing as pricer, progress_bar() as progress:
        result = explore(
            args.models,
            args.target,
            args.vary,
            args.output,
            pricer,
            Options(args.objective),
            budget=args.budget,
            shapes=args.shape and dict(args.shape),
            dims=args.dim and dict(args.dim),
            batch_size=args.batch_size,
            progress=progress,
        )
    print_notes(result.notes)
    failed = [design for design in result.designs if design.error]
    for design in failed[:_ERRORS_SHOWN]:
        choices = ", ".join(f"{name}={value}" for name, value in design.choices.items())
        print(f"afe: warning: {printable(f'{choices}: {design.error}')}", file=sys.stderr)
    if not result.front:
        raise MappingError(f"no design can run the models; correct --vary or the target. First: {failed[0].error}")
    result.save()
    if args.json:
        print_json({"grid_size": result.grid_size, "reused": result.reused, "points": result.rows()})
        return
    print(_table(result))
    print(f"Estimates for {len(result.designs):,} of {counted(result.grid_size, 'design')}; {len(failed):,} failed.")
    if result.reused:
        print(f"{counted(result.reused, 'price')} came from an earlier run.")
    print(f"{result.folder / TABLE} lists them all. {_about_plot(result)}")


def _table(result: Exploration) -> str:
    """The front first, and then the other designs if they are few."""
    from ...api.explore.designs import FRONT
    from ...targets.figures import PICOJOULES_PER_MICROJOULE

    shown = list(result.front)
    if len(result.designs) <= _MOST_ROWS:
        shown += [design for design in result.designs if design.error is None and design not in result.front]
    fields = list(shown[0].choices)
    figures = ["cycles", "energy uJ", *shown[0].figures.by_unit()]
    rows = [[*fields, *figures, "Pareto front", ""]]
    for design in shown:
        microjoules = design.energy_pj / PICOJOULES_PER_MICROJOULE
        values = {"cycles": f"{design.cycles:,.0f}", "energy uJ": f"{microjoules:,.3f}", **design.figures.by_unit()}
        file = str(result.folder / FRONT / design.file_name) if design in result.front else ""
        remark = f"leaves {design.macs_off_mla:,} multiply-adds off the MLA" if design.macs_off_mla else ""
        if design.apu_cycles:
            remark = "; ".join(filter(None, [remark, f"the APU adds {design.apu_cycles:,.0f} cycles"]))
        rows.append([*design.choices.values(), *(values.get(name, "-") for name in figures), file, remark])
    return columns(rows, right=range(len(fields) + len(figures)))


def _about_plot(result: Exploration) -> str:
    from ...api.explore.designs import PLOT
    from ...api.pareto_plot import can_plot

    if can_plot():
        return f"{result.folder / PLOT} plots them."
    return "For a plot, pip install 'afe[plot]' and run this again."
