"""How close int8 is to float: afe beside ONNX Runtime's per-channel `quantize_static`, run exactly.

Both calibrate on the same crops, and are judged on crops of other photographs.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import afe
from models import fetch
from photos import CALIBRATION_PHOTOS, crops
from workloads import PIXELS, fix_shapes, quantize_with_onnxruntime

MODELS = ("resnet18", "resnet50", "efficientnet-lite0")
TEST_PHOTOS = ("chelsea", "retina", "coins", "brick", "clock", "grass", "moon", "gravel")


def onnxruntime_outputs(path, feeds, optimise=False):
    """Unoptimised is exact. The fused int8 kernels saturate on some processors."""
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, feed)[0] for feed in feeds], dtype=np.float64)


def closeness(found, exact):
    noise = max(np.square(found - exact).sum(), 1e-30)
    agreement = (found.argmax(-1) == exact.argmax(-1)).mean()
    return {"sqnr_db": float(10 * np.log10(np.square(exact).sum() / noise)), "top1_agreement": float(agreement)}


def measure(name, folder, args):
    model = onnx.load(fetch(name))
    (tensor,) = fix_shapes(model, None)
    onnx.save(model, path := folder / "model.onnx")
    calibration = [{tensor.name: x} for x in crops(CALIBRATION_PHOTOS, args.calibration, tensor, *PIXELS[name])]
    feeds = [{tensor.name: x} for x in crops(TEST_PHOTOS, args.crops, tensor, *PIXELS[name], seed=1)]
    exact = onnxruntime_outputs(path, feeds)
    rival = onnxruntime_outputs(quantize_with_onnxruntime(path, folder / "rival.onnx", calibration), feeds)
    start = time.perf_counter()
    compiled = afe.compile(path, calibration=calibration, calibration_method=args.method, threads=1)
    seconds = time.perf_counter() - start
    ours = np.concatenate([compiled.run(feed)[0] for feed in feeds])
    return {
        "model": name,
        "afe": closeness(ours, exact),
        "onnxruntime": closeness(rival, exact),
        "equals_interpreter": np.array_equal(ours[:1], compiled.interpret(feeds[0])[0]),
        "compile_seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--calibration", type=int, default=48, metavar="N", help="crops to calibrate on")
    parser.add_argument("--crops", type=int, default=200, metavar="N", help="crops to judge on")
    parser.add_argument("--method", default="mse", help="afe's calibration method")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not args.json:
        print("| model | afe SQNR, dB | ONNX Runtime | afe top-1 agreement | ONNX Runtime | native = interpreted |")
        print("|---|---|---|---|---|---|")
    rows = []
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row := measure(name, Path(folder), args))
        if not args.json:
            both = row["afe"], row["onnxruntime"]
            cells = [f"{side['sqnr_db']:.1f}" for side in both] + [f"{side['top1_agreement']:.1%}" for side in both]
            print(f"| {name} | {' | '.join(cells)} | {'yes' if row['equals_interpreter'] else 'NO'} |", flush=True)
    if args.json:
        print(json.dumps(rows, indent=2))
    return int(not all(row["equals_interpreter"] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
