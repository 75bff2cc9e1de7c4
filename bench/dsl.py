"""Kernels written in the DSL against numpy, on one thread: python bench/dsl.py [--seconds S] [--json] [NAME ...]

Both sides are called from Python and allocate their results. numpy works in place wherever it can.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import argparse
import json
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import afe
from afe import dsl

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "kernels" / "transformer.py"))
CALLS_PER_TURN = 10


def gated_gelu(x, gate):
    y = x * -1.702
    np.exp(y, out=y)
    y += 1
    np.divide(x, y, out=y)
    y *= gate
    return y


def softmax(x):
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y *= 1 / y.sum(-1, keepdims=True)
    return y


def layer_norm(x, scale, shift):
    y = x - x.mean(-1, keepdims=True)
    y *= 1 / np.sqrt(np.vecdot(y, y)[:, None] / y.shape[-1] + 1e-5)
    y *= scale
    y += shift
    return y


CASES = {  # name: the DSL function, numpy's, the shapes, and the least speed-up that is wanted
    "chain": (EXAMPLES["gated_gelu"], gated_gelu, [(512, 1024)] * 2, 2),
    "softmax": (EXAMPLES["softmax"], softmax, [(512, 1024)], 2),
    "layer_norm": (EXAMPLES["layer_norm"], layer_norm, [(512, 1024), (1024,), (1024,)], 2),
    "matmul": (dsl.matmul, np.matmul, [(512, 512)] * 2, 0.9),
}


def built(function, shapes):
    inputs = [dsl.placeholder(shape) for shape in shapes]
    result = function(*inputs)
    with tempfile.TemporaryDirectory() as folder:
        dsl.build(dsl.auto_schedule(result), {"tensor_list": [*inputs, result], "kernel_meta_parent_dir": folder})
        return afe.load_kernel(Path(folder, "kernel_meta", "cce_op.json"), threads=1)


def race(contestants, arrays, seconds):
    """The median CPU time of each. They take turns, so that noise falls on both."""
    times = [[] for _ in contestants]
    end = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end:
        for contestant, taken in zip(contestants, times, strict=True):
            for _ in range(CALLS_PER_TURN):
                start = time.process_time()
                contestant(*arrays)
                taken.append(time.process_time() - start)
    return map(median, times)


def measure(name, seconds):
    function, rival, shapes, goal = CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    kernel, expected = built(function, shapes), rival(*arrays)
    np.testing.assert_allclose(kernel(*arrays)[0], expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    ours, theirs = race([kernel, rival], arrays, seconds)
    times = {"afe_ms": ours * 1e3, "numpy_ms": theirs * 1e3}
    return {"name": name, "shape": shapes[0], **times, "speedup": theirs / ours, "goal": goal}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seconds", type=float, default=3, help="for each case")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    rows = [measure(name, args.seconds) for name in args.names or CASES]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print("| kernel | shape | afe (ms) | numpy (ms) | speed-up | goal |\n|---|---|---|---|---|---|")
    for row in rows:
        print("| {name} | {shape} | {afe_ms:.3f} | {numpy_ms:.3f} | {speedup:.2f} | {goal} |".format_map(row))


if __name__ == "__main__":
    main()
