"""Run a package on input files."""

from __future__ import annotations

import argparse
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ...targets.figures import Figures
from ..display import duration, print_json, print_notes, printable, progress_bar, some_names
from ..mla_profile import format_estimates, format_rtl_cycles
from ..options import (
    add_input_options,
    add_json_option,
    add_operators_option,
    add_origin_option,
    add_package_argument,
    add_threads_option,
    input_feeds,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ...api.inspection.estimates import LayerEstimate
    from ...api.inspection.rtl import RtlRun
    from ...api.inspection.shares import Profile
    from ...runtime.feeds import Feeds
    from ...runtime.model import Model


def configure(parser: argparse.ArgumentParser) -> None:
    add_package_argument(parser)
    add_input_options(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="save the outputs by name, as an .npz")
    parser.add_argument(
        "--dump", action="append", metavar="NAME", help="add an ONNX tensor, or a node's, to the outputs"
    )
    add_origin_option(parser)
    add_threads_option(parser)
    way = parser.add_mutually_exclusive_group()
    way.add_argument(
        "--profile", action="store_true", help="time each kernel beside the peaks, and count an MLA's traffic"
    )
    way.add_argument("--interpret", action="store_true", help="use the interpreter instead of the kernels")
    parser.add_argument("--rtl", action="store_true", help="run the MLA stages on the target's RTL, in Verilator")
    parser.add_argument("--waveform", type=Path, metavar="FILE", help="as --rtl, and write its signals as a .vcd")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write the MLA's timeline as JSON, for Perfetto")
    add_operators_option(parser)
    parser.add_argument(
        "--check-files", type=Path, metavar="DIR", help="write each MLA stage's input and expected output sections"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    from ...runtime.arrays import write_arrays
    from ...runtime.model import Model
    from ...runtime.package import read_package

    model = Model(read_package(args.package), args.threads)
    feeds = input_feeds(args, model.inputs)
    if args.check_files:
        from ...runtime.check_files import write_check_files

        write_check_files(model.package, feeds, args.check_files)
    if args.trace:
        from ...api.inspection.timeline import record_timeline, trace_file
        from ...runtime.folders import replacing_file

        with replacing_file(args.trace) as file:
            file.write(trace_file(record_timeline(model, feeds)))
    rtl = _run_on_rtl(model, feeds, args) if args.rtl or args.waveform else None
    arrays = dict(rtl.outputs) if rtl else model.named_results(feeds, args.interpret)
    if args.dump:
        from ...api.inspection.dump import cut_at

        part = cut_at(model, args.dump, args.model)
        arrays |= part.named_results({tensor.name: feeds[tensor.name] for tensor in part.inputs}, args.interpret)
    if args.output:
        write_arrays(args.output, arrays)
    outputs = [_describe(name, array) for name, array in arrays.items()]
    profile, estimates, in_time = None, [], Figures()
    if args.profile:
        profile, estimates, in_time = _profile(model, feeds)

    if args.json:
        results: dict[str, Any] = {"outputs": outputs}
        if profile:
            results["profile"] = _launches(profile)
            results["peaks"] = profile.peaks and asdict(profile.peaks)
        if estimates:
            results["estimates"] = [asdict(row) for row in estimates]
            results |= asdict(in_time)
        if rtl:
            results |= {"rtl_cycles": rtl.rtl_cycles, "estimated_cycles": rtl.estimated_cycles}
            for row, cycles in zip(results.get("estimates", []), rtl.cycles, strict=False):
                row["rtl_cycles"] = cycles
        print_json(results)
        return
    for output in outputs:
        figures = "".join(f"  {key} {output[key]:.7g}" for key in ("min", "max", "argmax") if key in output)
        print(f"{printable(output['name'])}: {output['dtype']} {output['shape']}{figures}")
    if profile and profile.timings:
        _print_profile(profile)
    if estimates:
        print(f"\n{format_estimates(estimates)}")
    if in_time.by_unit():
        print(f"In all, by the estimates: {in_time}")
    if rtl and estimates:
        print(f"\n{format_rtl_cycles(estimates, rtl.cycles)}")
    elif rtl:
        print(f"the MLA's steps took {rtl.rtl_cycles:,} cycles on the RTL; the estimate is {rtl.estimated_cycles:,}")


def _run_on_rtl(model: Model, feeds: Feeds, args: argparse.Namespace) -> RtlRun:
    from ...api.inspection.rtl import run_on_rtl

    if args.interpret:
        raise InputError("--interpret runs no kernels, and so nothing on the RTL. Leave out one of the two")
    with progress_bar() as progress:
        rtl = run_on_rtl(model, feeds, args.waveform, progress)
    print_notes(rtl.notes)
    return rtl


def _profile(model: Model, feeds: Feeds) -> tuple[Profile, list[LayerEstimate], Figures]:
    """The measured times, and, if the model uses an accelerator, its estimates beside what was counted."""
    from ...api.inspection.shares import Profile, profile_with_bounds

    if not any(stage.backend in ("mla", "ev") for stage in model.manifest.stages):
        return profile_with_bounds(model, feeds), [], Figures()
    from ...api.inspection.estimates import counted_estimates, total_figures
    from ...dialects.common.module import target_of
    from ...runtime.interpreter import package_module

    # The time that this machine takes to imitate an accelerator is not worth ten runs.
    timings, rows = model.profile(feeds, runs=1), counted_estimates(model, feeds)
    return Profile(timings, [None] * len(timings)), rows, total_figures(rows, target_of(package_module(model.package)))


def _describe(name: str, array: NDArray[Any]) -> dict[str, Any]:
    """An output's type and shape, and for numbers their range and the place of the greatest."""
    from ...runtime.memory import is_narrow

    facts: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
    if is_narrow(array.dtype):
        array = array.astype("float32")
    if array.size and array.dtype.kind in "fiu":
        figures = {"min": array.min().item(), "max": array.max().item(), "argmax": array.argmax().item()}
        facts |= {key: value for key, value in figures.items() if math.isfinite(value)}  # JSON has no others
    return facts


def _launches(profile: Profile) -> list[dict[str, Any]]:
    """Each timing, with its shares of the peaks if those are known."""
    launches: list[dict[str, Any]] = []
    for timing, bound in zip(profile.timings, profile.bounds, strict=True):
        launches.append(asdict(timing))
        if bound and timing.seconds:
            launches[-1] |= {
                "arithmetic_share": bound.arithmetic_seconds / timing.seconds,
                "bandwidth_share": bound.moving_seconds / timing.seconds,
                "level": bound.level,
            }
    return launches


def _print_profile(profile: Profile) -> None:
    launches, total = _launches(profile), sum(timing.seconds for timing in profile.timings)
    kernels = [timing.kernel or "(interpreter)" for timing in profile.timings]
    width = max(map(len, ["kernel", *kernels]))

    def shares(arithmetic: str = "", bandwidth: str = "", level: str = "") -> str:
        return f"{arithmetic:>10}  {bandwidth:>9} {level:6}  " if profile.peaks else ""

    print(f"\n{'time':>10}  {'share':>6}  {shares('arithmetic', 'bandwidth', 'of')}stage  {'kernel':{width}}  nodes")
    for launch, kernel in zip(launches, kernels, strict=True):
        of_peaks = shares()
        if "level" in launch:
            of_peaks = shares(f"{launch['arithmetic_share']:.0%}", f"{launch['bandwidth_share']:.0%}", launch["level"])
        time = f"{duration(launch['seconds']):>10}  {launch['seconds'] / total if total else 0:6.1%}"
        print(f"{time}  {of_peaks}{launch['stage']:5}  {kernel:{width}}  {some_names(launch['nodes'])}")
    print(f"{duration(total):>10}  in all")
    if profile.peaks:
        least = sum(
            max(bound.arithmetic_seconds, bound.moving_seconds) if bound else timing.seconds
            for timing, bound in zip(profile.timings, profile.bounds, strict=True)
        )
        print(f"{duration(least):>10}  if each kernel reached one of its peaks")
        print(f"peaks: {profile.peaks}")
    print_notes([profile.note] if profile.note else [])
