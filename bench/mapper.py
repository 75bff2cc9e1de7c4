"""Time the mapper beside ZigZag, on ZigZag's own ResNet-18, hardware and mapping files.

ZigZag runs at its default limit of 6 factors, in any Python that has it: pip install zigzag-dse==3.10.0. Both sides
report the CPU seconds of their searches alone, each in a new process. The gain from searching the spatial mapping is
shown apart, since ZigZag takes that from the mapping file.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

OBJECTIVES = ("energy", "latency")


def zigzag_inputs() -> dict:
    from importlib.metadata import version
    from importlib.util import find_spec

    return {"folder": str(Path(find_spec("zigzag").origin).parent / "inputs"), "version": version("zigzag-dse")}


def run_zigzag(model: str, hardware: str, mapping: str, objective: str) -> dict:
    import logging
    import tempfile

    from zigzag.api import get_hardware_performance_zigzag
    from zigzag.opt.loma.engine import LomaEngine

    logging.disable(logging.CRITICAL)
    searches, run = [], LomaEngine.run

    def timed(engine):
        """Each mapping is costed as it is yielded, so this spans the search and leaves out parsing and reports."""
        start = time.process_time()
        yield from run(engine)
        searches.append(time.process_time() - start)

    LomaEngine.run = timed
    with tempfile.TemporaryDirectory() as folder:
        options = {"opt": objective, "dump_folder": folder, "lpf_limit": 6, "loma_show_progress_bar": False}
        start = time.process_time()
        energy, cycles, _ = get_hardware_performance_zigzag(model, hardware, mapping, **options)
    return {"seconds": sum(searches), "whole_seconds": time.process_time() - start, "energy": energy, "cycles": cycles}


def run_afe(model: str, hardware: str, mapping: str, objective: str, engine: str) -> dict:
    from afe.api.layers import model_layers
    from afe.api.mapper import map_layers
    from afe.mapping import Options
    from afe.mapping.accelerator.files import read_mapping_file
    from afe.targets.target import load_target

    first = time.process_time()
    layers, target, file = (
        model_layers(model)[0],
        load_target(hardware),
        read_mapping_file(mapping) if mapping else None,
    )
    start = time.process_time()
    result = map_layers(layers, target, file, Options(objective, "zigzag", engine))
    end = time.process_time()
    return {
        "seconds": end - start,
        "whole_seconds": end - first,
        "energy": result.energy_pj,
        "cycles": result.latency_cycles,
    }


def call(python: str, function, *arguments) -> dict:
    command = [python, __file__, "--call", function.__name__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function.__name__} failed under {python}; see --help\n{done.stderr[-1000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(args: argparse.Namespace) -> list[dict]:
    inputs = call(args.zigzag_python, zigzag_inputs)
    folder = Path(inputs["folder"])
    model, hardware = folder / "workload" / f"{args.model}.onnx", folder / "hardware" / f"{args.hardware}.yaml"
    mapping = folder / "mapping" / f"{args.mapping or args.hardware}.yaml"
    searches = {"afe, loma": (mapping, "loma"), "afe": (mapping, "auto"), "afe, spatial search": ("", "auto")}
    rows = []
    for objective in args.objective or OBJECTIVES:
        rival = call(args.zigzag_python, run_zigzag, model, hardware, mapping, objective)
        results = {f"ZigZag {inputs['version']}": rival}
        for name, (file, engine) in searches.items():
            runs = [call(sys.executable, run_afe, model, hardware, file, objective, engine) for _ in range(args.runs)]
            results[name] = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
        figure = "energy" if objective == "energy" else "cycles"
        for name, result in results.items():
            ratios = {"speed_up": rival["seconds"] / result["seconds"], "gain": rival[figure] / result[figure]}
            rows.append({"objective": objective, "mapper": name, **result, **ratios})
    return rows


def main() -> None:
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zigzag-python", default=sys.executable, metavar="PYTHON", help="one that has zigzag-dse")
    parser.add_argument("--model", default="resnet18", help="among ZigZag's workloads")
    parser.add_argument("--hardware", default="tpu_like", help="among ZigZag's hardware files")
    parser.add_argument("--mapping", help="among ZigZag's mapping files (default: the hardware's name)")
    parser.add_argument("--objective", choices=OBJECTIVES, action="append", help="default: both")
    parser.add_argument("--runs", type=int, default=3, help="of afe, for the median; ZigZag runs once")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = measure(args)
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print("objective  mapper                search s with I/O  faster  energy uJ     cycles   gain")
    for x in rows:
        times = f"{x['seconds']:9.2f}{x['whole_seconds']:9.2f}{x['speed_up']:7.0f}x"
        print(
            f"{x['objective']:11}{x['mapper']:21}{times}{x['energy'] / 1e6:11.1f}{x['cycles']:11,.0f}{x['gain']:7.3f}"
        )


if __name__ == "__main__":
    main()
