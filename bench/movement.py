"""The cost model's estimates of gathers and other data movement, beside the measured times on one thread.

The exit status is 1 if any is off by more than a factor of three.
"""

import argparse
import sys

import numpy as np
import onnx.parser
from onnx import numpy_helper

import afe
from afe.api.inspection.report import make_report

FACTOR = 3
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def positions(limit, *shape):
    return RANDOM.integers(limit, size=shape)


def case(node: str, *constants, **feeds):
    """A node in ONNX's text form. It may read the feeds, and the constants as a, b, c and d."""
    return node, dict(zip("abcd", map(np.asarray, constants), strict=False)), feeds


IMAGE = floats(1, 64, 56, 56)
SCALES = np.float32([1, 1, 2, 2])
CASES = {
    "embedding": case("Gather (a, i)", floats(30522, 384), i=positions(30522, 1, 128)),
    "one row": case("Gather (a, i)", floats(50000, 256), i=positions(50000, 1)),
    "short rows": case("Gather (x, i)", x=floats(8400, 4), i=positions(8400, 3000)),
    "channels": case("Gather <axis = 1> (x, i)", x=IMAGE, i=positions(64, 32)),
    "columns": case("Gather <axis = 1> (x, i)", x=floats(256, 1024), i=positions(1024, 300)),
    "table of numbers": case("Gather (a, i)", floats(256), i=positions(256, 256, 256)),
    "GatherElements": case("GatherElements <axis = 1> (x, i)", x=floats(128, 4096), i=positions(4096, 128, 256)),
    "GatherND of rows": case("GatherND (x, i)", x=floats(200, 200, 64), i=positions(200, 1000, 2)),
    "GatherND of numbers": case("GatherND (x, i)", x=floats(512, 512), i=positions(512, 20000, 2)),
    "GridSample": case("GridSample (x, g)", x=floats(1, 16, 64, 64), g=floats(1, 64, 64, 2) / 2),
    "ScatterND": case("ScatterND (x, i, u)", x=floats(4096, 128), i=positions(4096, 256, 1), u=floats(256, 128)),
    "ScatterElements": case(
        "ScatterElements <axis = 1> (x, i, u)", x=floats(256, 1024), i=positions(1024, 256, 64), u=floats(256, 64)
    ),
    "matrix transposed": case("Transpose (x)", x=floats(500, 700)),
    "large one transposed": case("Transpose (x)", x=floats(2048, 2048)),
    "channels last": case("Transpose <perm = [0, 2, 3, 1]> (x)", x=IMAGE),
    "channels first": case("Transpose <perm = [0, 3, 1, 2]> (x)", x=floats(1, 224, 224, 3)),
    "heads": case("Transpose <perm = [0, 2, 1, 3]> (x)", x=floats(1, 197, 12, 64)),
    "bytes transposed": case("Transpose (x)", x=positions(256, 640, 480).astype(np.uint8)),
    "DepthToSpace": case("DepthToSpace <blocksize = 2> (x)", x=IMAGE),
    "SpaceToDepth": case("SpaceToDepth <blocksize = 2> (x)", x=IMAGE),
    "Concat of channels": case("Concat <axis = 1> (x, z)", x=IMAGE, z=IMAGE),
    "Concat of rows": case("Concat <axis = 1> (x, z)", x=floats(1000, 96), z=floats(1000, 160)),
    "Concat of short rows": case("Concat <axis = 1> (x, z)", x=floats(8400, 4), z=floats(8400, 1)),
    "large Concat": case("Concat <axis = 0> (x, z)", x=floats(2048, 2048), z=floats(2048, 2048)),
    "Slice": case("Slice (x, a, b, c)", [8, 8], [48, 48], [2, 3], x=IMAGE),
    "Slice with steps": case("Slice (x, a, b, c, d)", [0, 0], [56, 56], [2, 3], [2, 2], x=IMAGE),
    "Slice backwards": case("Slice (x, a, b, c, d)", [-1], [-1000], [3], [-1], x=IMAGE),
    "Slice of a column": case("Slice (x, a, b, c)", [4], [5], [1], x=floats(25200, 85)),
    "Pad": case("Pad (x, a)", [0, 0, 2, 2, 0, 0, 2, 2], x=IMAGE),
    "Pad of rows": case("Pad (x, a)", [0, 0, 2, 0, 0, 0, 2, 0], x=IMAGE),
    "Pad by reflection": case('Pad <mode = "reflect"> (x, a)', [0, 0, 2, 2, 0, 0, 2, 2], x=IMAGE),
    "Resize, nearest": case('Resize (x, "", a)', SCALES, x=IMAGE),
    "Resize, linear": case('Resize <mode = "linear"> (x, "", a)', SCALES, x=IMAGE),
    "Resize, uneven": case('Resize <mode = "linear"> (x, "", "", a)', [1, 3, 300, 300], x=floats(1, 3, 480, 640)),
    "Tile": case("Tile (x, a)", [4, 3], x=floats(100, 200)),
    "Expand": case("Expand (x, a)", [1, 64, 56, 56], x=floats(1, 64, 1, 1)),
    "CumSum": case("CumSum (x, a)", 1, x=floats(256, 1024)),
    "Trilu": case("Trilu (x)", x=floats(512, 512)),
}


def model_of(node: str, constants: dict, feeds: dict) -> onnx.ModelProto:
    types = {"float32": "float", "int64": "int64", "uint8": "uint8"}
    inputs = ", ".join(f"{types[array.dtype.name]}{list(array.shape)} {name}" for name, array in feeds.items())
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g ({inputs}) => (y) {{ y = {node} }}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return onnx.shape_inference.infer_shapes(model)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose names have one of these")
    words = parser.parse_args().words or [""]
    print(f"{'case':24}{'estimate, µs':>14}{'measured':>10}{'ratio':>8}")
    misses = 0
    for name, (node, constants, feeds) in CASES.items():
        if any(word in name for word in words):
            report = make_report(afe.compile(model_of(node, constants, feeds), threads=1), feeds)
            estimate = sum(layer.estimated_cycles or 0 for layer in report.layers) / report.peaks.clock_hz
            measured = sum(layer.seconds or 0 for layer in report.layers)
            is_off = not 1 / FACTOR <= estimate / measured <= FACTOR
            misses += is_off
            figures = f"{estimate * 1e6:14.1f}{measured * 1e6:10.1f}{estimate / measured:8.2f}"
            print(f"{name:24}{figures}{'  off' if is_off else ''}", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
