"""Whole networks on an NPU: cycles and DRAM traffic with fused layers and without, and fusion beside Stream's.

    python bench/fusion.py                          seven models on kestrel with a vector unit
    python bench/fusion.py unet --target npu.yaml --rtl
    python bench/fusion.py --scaling 20
    python bench/fusion.py --stream PYTHON          PYTHON is an interpreter that has stream-dse

Cycles are the estimate for the whole model, with the stages off the MLA. The least traffic is the layers' weights, the
inputs and the outputs, at a byte each.
"""

import argparse
import os
import runpy
import statistics
import sys
import tempfile
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
import onnx

import afe
from accuracy import outputs, sqnr
from afe.api.compiler import run_passes
from afe.api.inspection.estimates import counted_estimates, stage_estimates
from afe.api.inspection.rtl import run_on_rtl
from afe.dialects.common.tensors import size_of
from afe.dialects.graph import ConstantOp
from afe.dialects.mla import LayerOp
from afe.passes.mla.map_layers import MapLayersPass, forget_mappings
from afe.runtime.interpreter import package_module
from afe.tools.columns import columns
from engines import load_onnxruntime
from fusion_stream import compare_with_stream
from models import SHARED, fetch
from samples import PIXELS, feeds_for
from scaling import chain_model, int8_layer
from scaling import measure as measure_compile
from workloads import SHAPES, fix_shapes

ACCELERATORS = SHARED / "accelerators"
BEFORE = {
    "mobilenetv2-qdq": 3_477_118,
    "efficientnet-lite0": 3_628_995,
    "yunet": 2_284_166,
    "ppocr-cls": 576_637,
    "minilm": 10_780_348,
    "unet": 10_124_913,
    "espcn": 5_261_378,
}
"""Cycles on kestrel before afe had fusion or a vector unit, and when its commands took no time."""
GENERATED = ("unet", "espcn")
SAMPLES = {"ppocr-cls": 32, "efficientnet-lite0": 4, "minilm": 4, "yunet": 8}
"""A model with few outputs needs more samples for its dB than the 2 that the others get."""
NODES_IN_A_LAYER, SCALING_SIDE = 4, 160


@dataclass(frozen=True)
class Result:
    name: str
    stages: str
    cycles: float
    unfused_cycles: float
    traffic: int
    unfused_traffic: int
    least_traffic: int
    simulator_error: float
    sqnr_db: float
    """Over all the outputs together."""
    worst_output_db: float
    is_exact: bool
    """Whether it gives the interpreter's bits. Stages in float may differ by rounding."""
    compile_seconds: float
    rtl: str


def model_path(name: str, folder: Path) -> Path:
    if name in GENERATED:
        PIXELS[name] = (0, 255)
        return runpy.run_path(str(ACCELERATORS / "networks.py"))["write"](folder)[name]
    return fetch(name)


def least_traffic(module, feeds, results) -> int:
    layers = [op.form for op in module.walk() if isinstance(op, LayerOp)]
    weights = {x.weights.value for x in layers if x.weights and isinstance(x.weights.value.owner, ConstantOp)}
    return sum(map(size_of, weights)) + sum(prod(array.shape) for array in (*feeds.values(), *results))


def on_rtl(model, feeds) -> str:
    run = run_on_rtl(model, feeds)
    is_equal = all(map(np.array_equal, run.outputs.values(), model.interpret(feeds)))
    error = run.estimated_cycles / run.rtl_cycles - 1
    return f"{run.rtl_cycles:,}, estimate {error:+.1%}, {'equal' if is_equal else 'DIFFERS'}"


def measure(name: str, target: Path, folder: Path, args: argparse.Namespace) -> Result:
    source = onnx.load(model_path(name, folder))
    inputs = fix_shapes(source, SHAPES.get(name))
    onnx.save(source, path := folder / "model.onnx")
    calibration, samples = feeds_for(name, inputs, args.calibration, args.samples or SAMPLES.get(name, 2))
    is_quantized = any("QuantizeLinear" in node.op_type for node in source.graph.node)
    start = sum(os.times()[:4])
    model = afe.compile(path, target, calibration=None if is_quantized else calibration)
    seconds = sum(os.times()[:4]) - start

    rows, module = counted_estimates(model, samples[0]), package_module(model.package)
    steps, backends = [row for row in rows if row.is_step], [stage.backend for stage in model.manifest.stages]
    results = model.run(samples[0])
    least = least_traffic(module, samples[0], results)
    found, exact = outputs(model.run, samples), outputs(load_onnxruntime(path, 1), samples)
    forget_mappings(module)
    run_passes(module, [MapLayersPass(fuse_layers=False)])
    unfused = stage_estimates(module)
    return Result(
        name,
        stages=f"{len(backends)} ({backends.count('mla')})",
        cycles=sum(row.cycles for row in rows),
        unfused_cycles=sum(row.cycles for row in unfused),
        traffic=sum(row.top_bytes for row in rows),
        unfused_traffic=sum(row.top_bytes for row in unfused),
        least_traffic=least,
        simulator_error=sum(row.cycles for row in steps) / sum(row.counted_cycles for row in steps) - 1,
        sqnr_db=sqnr(*(np.concatenate(arrays, axis=None) for arrays in (found, exact))),
        worst_output_db=min(map(sqnr, found, exact)),
        is_exact=all(map(np.array_equal, results, model.interpret(samples[0]))),
        compile_seconds=seconds,
        rtl=on_rtl(model, samples[0]) if args.rtl else "",
    )


def table(results: list[Result], is_kestrel: bool) -> str:
    ratios = {
        "fewer than unfused": [x.unfused_cycles / x.cycles for x in results],
        "than before": [BEFORE[x.name] / x.cycles for x in results] if is_kestrel else [],
        "times the least": [x.traffic / x.least_traffic for x in results],
        "unfused": [x.unfused_traffic / x.least_traffic for x in results],
    }
    cells = {
        "model": [x.name for x in results],
        "stages (MLA)": [x.stages for x in results],
        "cycles": [f"{x.cycles:,.0f}" for x in results],
        "fewer than unfused": [],
        "than before": [],
        "DRAM bytes": [f"{x.traffic:,}" for x in results],
        "times the least": [],
        "unfused": [],
        "dB": [f"{x.sqnr_db:.1f}" for x in results],
        "worst output": [f"{x.worst_output_db:.1f}" for x in results],
        "interpreter's bits": ["yes" if x.is_exact else "no" for x in results],
        "against the simulator": [f"{x.simulator_error:+.1%}" for x in results],
        "compile, CPU s": [f"{x.compile_seconds:.0f}" for x in results],
        "RTL": [x.rtl for x in results if x.rtl],
    }
    for heading, values in ratios.items():
        cells[heading] = [f"{value:.2f}" for value in (*values, statistics.geometric_mean(values))] if values else []
    cells["model"].append("geometric mean")
    kept = [[heading, *column, ""][: len(results) + 2] for heading, column in cells.items() if column]
    return columns(list(zip(*kept, strict=True)), right=range(1, len(kept)))


def scaling(target: Path, folder: Path, layers: int) -> str:
    """Cold compiles of two chains of convolutions on large images, one ten times as long as the other."""
    rows = []
    for count in (layers, 10 * layers):
        model = chain_model(int8_layer, NODES_IN_A_LAYER * count)
        for dim in model.graph.input[0].type.tensor_type.shape.dim[2:]:
            dim.dim_value = SCALING_SIDE
        onnx.save(model, path := folder / f"chain{count}.onnx")
        rows.append(measure_compile(path, str(target)))
    lines = [
        [name, *(f"{x:.1f}" for x in (rows[0][name], rows[1][name], rows[1][name] / rows[0][name]))] for name in rows[0]
    ]
    return columns([["", f"{layers} layers", f"{10 * layers} layers", "ratio"], *lines], right=range(1, 4))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {', '.join(BEFORE)} (default: all)")
    parser.add_argument("--target", type=Path, help="a target file (default: kestrel with a vector unit)")
    parser.add_argument(
        "--calibration", type=int, default=16, metavar="N", help="samples to calibrate on (default: 16)"
    )
    parser.add_argument("--samples", type=int, metavar="N", help="samples for the dB (default: 2 to 32)")
    parser.add_argument("--rtl", action="store_true", help="also run each model on the RTL, which takes minutes")
    parser.add_argument("--stream", metavar="PYTHON", help="compare with Stream, in place of the models' table")
    parser.add_argument("--scaling", type=int, metavar="N", help="time compiles of N and 10 N layers, in its place")
    args = parser.parse_args()
    names = args.models or list(BEFORE)
    if unknown := sorted(set(names) - set(BEFORE)):
        parser.error(f"there is no model {unknown[0]}; there are {', '.join(BEFORE)}")
    with tempfile.TemporaryDirectory() as name:
        folder, target = Path(name), args.target
        if args.stream:
            print(compare_with_stream(args.stream, folder))
            return 0
        if not ACCELERATORS.is_dir() and (target is None or set(names) & set(GENERATED)):
            parser.error(f"kestrel, unet and espcn are in {ACCELERATORS}, which is absent: give --target and models")
        if target is None:
            target = folder / "kestrel.yaml"
            target.write_text((ACCELERATORS / target.name).read_text() + "\nvector_unit: {lanes: 32}\n")
        if args.scaling:
            print(scaling(target, folder, args.scaling))
            return 0
        results = []
        for model in names:
            results.append(measure(model, target, folder, args))
            print(results[-1], file=sys.stderr, flush=True)
    print(table(results, is_kestrel=args.target is None))
    return 1 if any("DIFFERS" in result.rtl for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
