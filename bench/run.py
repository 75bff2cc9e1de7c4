"""Measure afe beside ONNX Runtime and OpenVINO, after checking its outputs.

With no arguments: every set of models on one thread and on two, then what it takes to compile and load
ResNet-18 (beside IREE, if that is installed). A ratio is the fastest rival's time over afe's, so above 1 is a win.
"""

import argparse
import json
import platform
import re
import statistics
import sys
import tempfile
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import afe
from afe.codegen.toolchain import find_toolchain
from afe.runtime.native import available_cpus
from afe.targets.target import load_target
from engines import RIVALS
from models import FetchError
from speed import WrongAnswerError, measure_call, measure_speed
from startup import measure_startup
from workloads import SETS, prepare


def describe_machine(target: str) -> dict:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    isa = load_target(target).cpu.isa
    return {
        "processor": name[1] if name else platform.machine(),
        "cpus": available_cpus(),
        "instruction set": isa.name,
        "cc": find_toolchain(isa).version.splitlines()[0],
        **{rival: version(rival) for rival in RIVALS},
    }


def speed_row(result: dict) -> str:
    times = "".join(f"{milliseconds:16.3f}" for milliseconds in result["ms"].values())
    low, high = result["ratio_quartiles"]
    note = f"  {result['fallback_nodes']} nodes on the interpreter" if result["fallback_nodes"] else ""
    figures = f"{result['ratio']:7.2f}  {low:4.2f} to {high:4.2f}{result['error']['afe']:9.0e}"
    return f"{result['model']:24}{result['threads']:7}{times}{figures}{note}"


def set_of(model: str) -> str:
    return next((name for name, models in SETS.items() if model in models), "other")


def geometric_means(results: list[dict]) -> list[dict]:
    groups = defaultdict(list)
    for result in results:
        groups[set_of(result["model"]), result["threads"]].append(result["ratio"])
    return [
        {
            "set": kind,
            "threads": threads,
            "models": len(ratios),
            "mean": statistics.geometric_mean(ratios),
            "lowest": min(ratios),
        }
        for (kind, threads), ratios in groups.items()
    ]


def startup_rows(name: str, figures: dict) -> str:
    rows = [f"\n{f'compiling {name}':32}{'seconds':>9}{'peak MB':>9}"]
    rows += [f"{who:32}{row['seconds']:9.2f}{row['peak_mb']:9.0f}" for who, row in figures["compile"].items()]
    rows += [f"\n{f'loading {name}':32}{'load, s':>9}{'peak MB':>9}  from the process's start to its first result, s"]
    rows += [
        f"{who:32}{row['load_seconds']:9.3f}{row['peak_mb']:9.0f}{row['seconds']:7.2f}"
        for who, row in figures["load"].items()
    ]
    calls = ", ".join(f"{who} {microseconds:.1f}" for who, microseconds in figures["call_us"].items())
    return "\n".join([*rows, f"\na call from Python, in microseconds: {calls}"])


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"{', '.join(SETS)}, a name or an .onnx file")
    parser.add_argument("--startup", nargs="+", default=[], metavar="MODEL", help="measure compiling and loading these")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    parser.add_argument("--rounds", type=int, default=15, help="turns for each engine (default: 15)")
    parser.add_argument("--target", default="host")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")
    args = parser.parse_args(argv)
    if not args.models and not args.startup:
        args.models, args.startup = list(SETS), ["resnet18"]
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    report = {"machine": describe_machine(args.target), "speed": [], "startup": {}, "skipped": {}, "failed": {}}
    print("; ".join(f"{key}: {value}" for key, value in report["machine"].items()))

    def attempt(name, measure):
        """A model that is absent or wrong does not stop the others."""
        try:
            with tempfile.TemporaryDirectory(prefix="afe-bench-") as folder:
                measure(name, prepare(name, Path(folder)), Path(folder))
        except (FetchError, afe.AfeError, WrongAnswerError, RuntimeError) as error:
            outcome = "skipped" if isinstance(error, FetchError) else "failed"
            report[outcome][name] = str(error)
            print(f"{name:24}{outcome}: {error}", flush=True)

    def speed(name, workload, folder):
        for result in measure_speed(workload, folder, args.threads, args.rounds, args.target):
            report["speed"].append({"model": name, "quantized": workload.quantized, **result})
            print(speed_row(report["speed"][-1]), flush=True)

    def startup(name, workload, folder):
        report["startup"][name] = measure_startup(workload, folder, args.target)
        report["startup"][name]["call_us"] = measure_call(folder, args.target)
        print(startup_rows(name, report["startup"][name]), flush=True)

    if args.models:
        engines = "".join(f"{f'{name}, ms':>16}" for name in ("afe", *RIVALS))
        print(f"\n{'model':24}threads{engines}  ratio     quartiles    error")
    for word in args.models:
        for name in SETS.get(word, [word]):
            attempt(name, speed)
    report["geometric_means"] = geometric_means(report["speed"])
    for mean in report["geometric_means"]:
        print(
            "{set}, threads {threads}, models {models}: geometric mean {mean:.2f}, lowest {lowest:.2f}".format(**mean)
        )
    for name in args.startup:
        attempt(name, startup)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
