"""Measure afe beside ONNX Runtime, OpenVINO, MNN, ncnn and LiteRT, after checking everyone's outputs.

With no arguments: every set of models on one thread and on two, then what it takes to compile and load ResNet-18
(beside IREE, if that is installed). A lead is a rival's time over afe's, so above 1 is a win. The ratio is the lead
over the faster of ONNX Runtime and OpenVINO.
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import afe
from afe.codegen.toolchain import find_toolchain
from afe.runtime.native import available_cpus
from afe.targets.host import processor_name
from afe.targets.target import load_target
from converted import MODULES, engine_version
from engines import RIVALS
from models import FetchError
from results import MAIN_RIVALS, geometric_means, merge
from speed import WrongAnswerError, measure_call, measure_speed
from startup import measure_startup
from workloads import SETS, prepare

COLUMN = 19


def rival_versions() -> dict[str, str]:
    """Of those that are installed."""
    versions = {rival: version(rival) for rival in RIVALS} | {rival: engine_version(rival) for rival in MODULES}
    return {rival: found for rival, found in versions.items() if found}


def describe_machine(target: str) -> dict:
    isa = load_target(target).cpu.isa
    return {
        "processor": processor_name(),
        "cpus": available_cpus(),
        "instruction set": isa.name,
        "cc": find_toolchain(isa).version.splitlines()[0],
    }


def set_of(model: str) -> str:
    return next((name for name, models in SETS.items() if model in models), "other")


def speed_heading(rivals: list[str]) -> str:
    names = "".join(f"{rival:>{COLUMN}}" for rival in rivals)
    return f"\n{'model':24}threads   afe, ms  ratio     quartiles    error{names}  (ms, and afe's lead)"


def speed_row(row: dict, rivals: list[str]) -> str:
    ratio = "{:7.2f}  {:4.2f} to {:4.2f}".format(row["ratio"], *row["ratio_quartiles"]) if "ratio" in row else ""
    line = f"{row['model']:24}{row['threads']:7}{row['ms']['afe']:10.3f}{ratio:21}{row['error']['afe']:9.0e}"
    for rival in rivals:
        cell = f"{row['ms'][rival]:.3f}{row['leads'][rival]:7.2f}" if rival in row["leads"] else "-"
        line += f"{cell:>{COLUMN}}"
    return line + (f"  {row['fallback_nodes']} nodes on the interpreter" if row["fallback_nodes"] else "")


def summary(report: dict) -> str:
    """The means, and why rivals lack figures."""
    lines = [f"\n{'set':7}threads  {'lead over':25}models  geometric mean  lowest"]
    form = "{set:7}{threads:7}  {rival:25}{models:6}{mean:16.2f}{lowest:8.2f}  {lowest_model}"
    lines += [form.format(**mean) for mean in report["geometric_means"]]
    reasons = (f"{row['model']}, {rival}: {why}" for row in report["speed"] for rival, why in row["absent"].items())
    return "\n".join([*lines, "", *dict.fromkeys(reasons)]).rstrip()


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
    add, known, installed = parser.add_argument, [*MAIN_RIVALS, *MODULES], list(rival_versions())
    add("models", nargs="*", metavar="MODEL", help=f"{', '.join(SETS)}, a name or an .onnx file")
    add("--startup", nargs="+", default=[], metavar="MODEL", help="measure compiling and loading these")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--rivals", nargs="+", choices=known, default=installed, help="default: all that are installed")
    add("--rounds", type=int, default=9, help="turns for each engine (default: 9)")
    add("--target", default="host")
    add("--json", type=Path, metavar="FILE", help="also save the results, after each model")
    add("--merge", action="store_true", help="keep what the --json file has of other models, threads and rivals")
    args = parser.parse_args(argv)
    if missing := [rival for rival in args.rivals if rival not in installed]:
        parser.error(f"{missing[0]} is not installed; `make bench` installs it")
    if min(args.rounds, *args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if args.merge and not args.json:
        parser.error("--merge needs --json")
    if not args.models and not args.startup:
        args.models, args.startup = list(SETS), ["resnet18"]
    return args


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    machine, versions = describe_machine(args.target), rival_versions()
    report = {"machine": machine | versions, "speed": [], "startup": {}, "skipped": {}, "failed": {}}
    earlier = json.loads(args.json.read_text()) if args.merge and args.json.exists() else None
    if earlier and (changed := [key for key in machine if earlier["machine"][key] != machine[key]]):
        sys.exit(f"{args.json} was measured with another {changed[0]}; give another file, or leave out --merge")
    print("; ".join(f"{key}: {value}" for key, value in report["machine"].items()))

    def so_far() -> dict:
        return merge(earlier, report) if earlier else report | {"geometric_means": geometric_means(report["speed"])}

    def attempt(name, measure):
        """A model that is absent or wrong does not stop the others."""
        try:
            with tempfile.TemporaryDirectory(prefix="afe-bench-") as folder:
                measure(name, prepare(name, Path(folder)), Path(folder))
        except (FetchError, afe.AfeError, WrongAnswerError, RuntimeError) as error:
            outcome = "skipped" if isinstance(error, FetchError) else "failed"
            report[outcome][name] = str(error)
            print(f"{name:24}{outcome}: {error}", flush=True)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            args.json.write_text(json.dumps(so_far(), indent=2) + "\n")

    def speed(name, workload, folder):
        for result in measure_speed(workload, folder, args.threads, args.rounds, args.target, args.rivals):
            report["speed"].append({"model": name, "set": set_of(name), "quantized": workload.quantized, **result})
            print(speed_row(report["speed"][-1], args.rivals), flush=True)

    def startup(name, workload, folder):
        figures = measure_startup(workload, folder, args.target)
        report["startup"][name] = figures | {"call_us": measure_call(folder, args.target)}
        print(startup_rows(name, report["startup"][name]), flush=True)

    if args.models:
        print(speed_heading(args.rivals))
        for word in args.models:
            for name in SETS.get(word, [word]):
                attempt(name, speed)
        print(summary(so_far()))
    for name in args.startup:
        attempt(name, startup)
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
