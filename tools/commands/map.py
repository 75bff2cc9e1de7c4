"""Map a model's layers onto an accelerator, and estimate their cycles and energy.

With several targets, compare them. Only shapes are needed, so the files of the model's weights may be absent.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import InputError
from ..display import print_json, printable, progress_bar, some_names
from ..options import add_fixed_size_options, add_fusion_option, add_json_option, add_objective_option, positive

if TYPE_CHECKING:
    from ...api.model_mapping import ModelMapping
    from ...mapping.accelerator.search import MappedLayer

_ERRORS_SHOWN = 3
"""The most layers without a mapping that a comparison lists for each target."""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx or .mlir file, or a ZigZag workload in YAML")
    add("--target", action="append", help="a hardware YAML file or a bundled name; repeat to compare (default: mlsoc)")
    add("--mapping", type=Path, action="append", metavar="FILE", help="settled mappings; one file, or one a target")
    add_fixed_size_options(parser)
    add_objective_option(parser)
    add = parser.add_argument_group("search").add_argument
    add("--cost-model", choices=("executable", "zigzag"), default="executable", help="default: executable")
    add("--isolated", action="store_true", help="map each product alone, and not the stages that a compile builds")
    add_fusion_option(add)
    add("--engine", choices=("auto", "loma"), default="auto", help="default: auto, which is never worse than loma")
    add("--lpf-limit", type=positive, default=6, metavar="N", help="the factors that LOMA permutes (default: 6)")
    add("--mapping-type", choices=("uneven", "even"), default="uneven", help="of the loma engine (default: uneven)")
    add = parser.add_argument_group("results").add_argument
    add("--nest", action="append", metavar="LAYER", help="print the loop nests of these layers; * and ? match")
    add("--save", type=Path, metavar="FILE", help="write the mappings as YAML, to edit and give back with --mapping")
    add("--csv", type=Path, metavar="FILE", help="write a row for each target")
    add("--plot", type=Path, metavar="FILE", help="plot energy against latency, as .png, .svg or .pdf")
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from ...api.pareto_plot import check_plot
    from ...api.sweep import sweep, write_csv, write_plot
    from ...mapping.accelerator.search import Options
    from ..mapping_report import comparison_table, layer_table

    targets, mappings = args.target or ["mlsoc"], args.mapping or ()
    _check_outputs([args.save, args.csv, args.plot], [args.model, *map(Path, targets), *mappings])
    if args.save and len(targets) > 1:
        raise InputError("--save writes the mappings of one target; give only one --target")
    if args.plot:
        check_plot(args.plot)
    options = Options(args.objective, args.cost_model, args.engine, args.lpf_limit, args.mapping_type)
    options = replace(options, fuse_layers=args.fuse_layers)
    shapes, dims = args.shape and dict(args.shape), args.dim and dict(args.dim)
    with progress_bar() as progress:
        results = sweep(
            args.model,
            targets,
            mappings,
            options,
            shapes=shapes,
            dims=dims,
            batch_size=args.batch_size,
            isolated=args.isolated,
            progress=progress,
        )
    if args.json:
        reports = [result.to_json() for result in results]
        print_json(reports[0] if len(reports) == 1 else {"targets": reports})
    else:
        print(layer_table(results[0]) if len(results) == 1 else comparison_table(results))
    _print_problems(results)
    if args.save:
        results[0].save(args.save)
    if args.csv:
        write_csv(results, args.csv)
    if args.plot:
        write_plot(results, args.plot)
    for pattern in args.nest or ():
        print(_nests(results, pattern), file=sys.stderr if args.json else sys.stdout)
    return 1 if any(result.unmapped for result in results) else 0


def _check_outputs(outputs: list[Path | None], inputs: list[Path]) -> None:
    """Refuse to write over an input, or to write two things to one file."""
    taken = [path.resolve() for path in inputs]
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is also an input or another output, and would be lost; choose another name")
        taken.append(path.resolve())


def _nests(results: list[ModelMapping], pattern: str) -> str:
    """The loop nests, on each target, of the layer with this name or else of those that match it."""
    from ..mapping_report import loop_nest

    names = [x.layer.name for result in results for x in (*result.layers, *_off_mla(result))]
    names = list(dict.fromkeys(names))
    chosen = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
    if not chosen:
        raise InputError(f"--nest: no layer is named {printable(pattern)}; there are {some_names(names)}")
    nests: list[str] = []
    for result in results:
        memories = [memory.name for memory in result.accelerator.memories]
        for mapped in (*result.mapped, *_off_mla(result)):
            if mapped.layer.name in chosen:
                nests.append(f"\nOn {printable(result.target)}, {loop_nest(mapped, memories)}")
    return "\n".join(nests)


def _off_mla(result: ModelMapping) -> list[MappedLayer]:
    return [product.isolated for product in result.off_mla]


def _print_problems(results: list[ModelMapping]) -> None:
    sys.stdout.flush()
    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        print(f"afe: warning: {printable(warning)}", file=sys.stderr)
    for result in results:
        failures = result.unmapped if len(results) == 1 else result.unmapped[:_ERRORS_SHOWN]
        for failure in failures:
            print(f"afe: error: {printable(failure.reason)}", file=sys.stderr)
