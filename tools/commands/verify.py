"""Compare a compiled model with ONNX Runtime.

Without ONNX Runtime it uses onnx.reference. On a mismatch it names the first node that differs and the pass after
which it does, and exits with status 1. Inputs that are not given are random.

For a language model's folder it compares the probabilities of the next token along a text, which shows what --weights
and int8 activations cost.
"""

from __future__ import annotations

import argparse
import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..display import print_json, print_notes, printable, progress_bar
from ..exits import FAILED
from ..options import add_compile_options, add_input_options, add_json_option, compile_options, input_feeds, positive

if TYPE_CHECKING:
    from ...api.inspection.reference import Comparison
    from ...api.inspection.verify import Verdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an .onnx file, or a language model's folder")
    add_input_options(parser)
    parser.add_argument("--seed", type=_seed, default=0, help="of the random inputs (default: 0)")
    parser.add_argument(
        "--tolerance", type=float, metavar="X", help="as a fraction of a tensor's largest magnitude (default: 1e-4)"
    )
    group = parser.add_argument_group("language models", "The tolerance is of the mean KL divergence (default: 0.005).")
    group.add_argument("--prompt", metavar="TEXT", help="how the text begins; ONNX Runtime samples the rest")
    group.add_argument("--context", type=positive, metavar="N", help="as for `afe compile`")
    add_json_option(parser)
    add_compile_options(parser)


def _seed(text: str) -> int:
    return abs(int(text))


def run(args: argparse.Namespace) -> int:
    from ...api.inspection.verify import verify

    if args.model.is_dir() or args.context is not None:
        return _run_language_model(args)
    with progress_bar() as progress:
        verdict = verify(
            args.model, partial(input_feeds, args), args.tolerance, progress, args.seed, **compile_options(args)
        )
    print_notes(verdict.notices)
    if args.json:
        print_json({"passed": verdict.passed, **asdict(verdict, dict_factory=_finite)})
    else:
        _print_verdict(verdict)
    return 0 if verdict.passed else FAILED


def _run_language_model(args: argparse.Namespace) -> int:
    from ...api.compile import compile
    from ...api.inspection.divergence import TOLERANCE, divergence

    with progress_bar() as progress:
        model = compile(args.model, context=args.context, progress=progress, **compile_options(args))
        found = divergence(model, args.model, args.prompt, args.seed, progress)
    tolerance = TOLERANCE if args.tolerance is None else args.tolerance
    passed = found.mean <= tolerance
    print_notes(model.manifest.notices)
    if args.json:
        print_json({"passed": passed, **asdict(found, dict_factory=_finite)})
    else:
        print(f"{'ok   ' if passed else 'OVER '}  mean KL divergence {found.mean:.2g} with {tolerance:.2g} allowed")
        print(
            f"Over {found.predictions} predictions, it is at most {found.greatest:.2g} from ONNX Runtime in float, "
            f"and the likeliest token is the same in {found.same_choices}."
        )
    return 0 if passed else FAILED


def _print_verdict(verdict: Verdict) -> None:
    for output in verdict.outputs:
        print(f"{'ok   ' if output.passed else 'WRONG'}  {_describe(output)}")
    print(f"The outputs {'agree with' if verdict.passed else 'differ from'} those of {verdict.reference}.")
    if culprit := verdict.culprit:
        print(f"The first node that differs is {printable(culprit.node)} ({printable(culprit.operator)}):")
        print(f"  {_describe(culprit.comparison)}")
        doubt = " (its loops are too long to interpret)" if len(culprit.passes) > 1 else ""
        print(f"It differs after {' or '.join(culprit.passes)}{doubt}.")


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """The fields as a dict, with None for infinity, which JSON lacks."""
    return {name: None if value == math.inf else value for name, value in fields}


def _describe(comparison: Comparison) -> str:
    figures = ""
    if comparison.error:
        figures = f"off by {comparison.error:.2g} with {comparison.allowed:.2g} allowed; "
    return printable(f"{comparison.name}: {figures}{comparison.detail}")
