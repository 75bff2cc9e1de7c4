"""Write an HTML page on what the compiler made of a model.

If the package can run here, its layers are timed on one thread. Inputs that are not given are random.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from ...errors import InputError
from ..display import print_json, progress_bar
from ..options import (
    add_input_options,
    add_json_option,
    add_operators_option,
    add_origin_option,
    add_package_argument,
    add_run_size_option,
    given_or_random_feeds,
)


def configure(parser: argparse.ArgumentParser) -> None:
    add_package_argument(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: DIR/report.html")
    parser.add_argument("--no-run", action="store_true", help="show estimates alone")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write the MLA's timeline, for Perfetto")
    add_input_options(parser)
    add_run_size_option(parser)
    add_origin_option(parser)
    add_operators_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    with progress_bar() as progress:
        from ...api.inspection.page import render
        from ...api.inspection.report import make_report
        from ...api.inspection.timeline import trace_file
        from ...runtime.folders import replacing_file
        from ...runtime.model import Model
        from ...runtime.package import read_package

        progress("measure and analyse", None)
        model = Model(read_package(args.package), threads=1)
        feeds = given_or_random_feeds(args, model.manifest)
        is_timed = model.runs_here and not args.no_run
        report = make_report(model, feeds if is_timed else None, args.model)
    if args.trace:
        if report.timeline is None:
            raise InputError("--trace needs a package of this afe with an MLA stage, and runs it; leave out --no-run")
        with replacing_file(args.trace) as file:
            file.write(trace_file(report.timeline))
    output: Path = args.output or args.package / "report.html"
    with replacing_file(output) as file:
        file.write(render(report, args.package.resolve().name))
    if args.json:
        facts = {
            key: value
            for key, value in asdict(report).items()
            if key in ("layers", "edges", "memory", "notes", "peaks")
        }
        print_json({"page": str(output), **facts})
    else:
        print(f"Wrote {output}")
