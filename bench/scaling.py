"""How the time and memory of a cold compilation grow: 500 nodes against 5,000, and MiniLM against its file size.

    python bench/scaling.py [--nodes 500 5000] [--models minilm] [--json]

Each compilation has a process and an empty object cache of its own. Processor time includes the C compiler's.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from models import fetch

NODES_IN_BLOCK = 10
SHAPES = {"minilm": {"input_ids": (1, 128)}}


def chain(nodes):
    """Residual blocks of convolutions. Their widths come in 250 combinations, and equal layers share a kernel."""
    generator, graph = np.random.default_rng(0), onnx.GraphProto(name="chain")

    def add(op_type, *inputs, **attributes):
        names = []
        for input in inputs:
            if not isinstance(input, str):
                array = (generator.standard_normal(input) / np.sqrt(np.prod(input[1:]))).astype(np.float32)
                graph.initializer.append(numpy_helper.from_array(array, f"w{len(graph.initializer)}"))
            names.append(input if isinstance(input, str) else graph.initializer[-1].name)
        graph.node.append(helper.make_node(op_type, names, [f"t{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    x = "x"
    for block in range(nodes // NODES_IN_BLOCK):
        first, second = 8 + block % 25, 8 + (block // 25 + block) % 20
        y = add("Relu", add("Conv", x, (first, 16, 1, 1), (first,)))
        y = add("Conv", y, (second, first, 3, 3), (second,), pads=[1] * 4)
        y = add("Mul", y, add("Sigmoid", y))
        y = add("Conv", add("MaxPool", y, kernel_shape=[3, 3], pads=[1] * 4), (16, second, 1, 1))
        x = add("Tanh", add("Add", add("Mul", y, (16, 1, 1)), x))
    graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, 16, 14, 14)))
    graph.output.append(helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def compile_here(path):
    start = time.perf_counter()
    import afe

    afe.compile(path, shapes=SHAPES.get(path.stem), strict=True)
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    # ru_maxrss would count the parent's memory at the time of the fork.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "seconds": time.perf_counter() - start,
        "python_cpu_seconds": own.ru_utime + own.ru_stime,
        "cc_cpu_seconds": children.ru_utime + children.ru_stime,
        "peak_mb": int(status["VmHWM"].split()[0]) * 1024 / 1e6,
        "file_mb": path.stat().st_size / 1e6,
    }


def measure(path):
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__, "--child", path], os.environ | {"AFE_CACHE_DIR": cache}
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="*", default=[500, 5000])
    parser.add_argument("--models", nargs="*", default=["minilm"])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(compile_here(args.child)))
        return

    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for nodes in args.nodes:
            onnx.save(chain(nodes), path := Path(folder, "chain.onnx"))
            rows[f"{nodes} nodes"] = measure(path)
    if len(rows) > 1:
        first, *_, last = rows.values()
        rows[f"ratio, for {args.nodes[-1] / args.nodes[0]:g}x"] = {key: last[key] / first[key] for key in first}
    rows |= {name: measure(fetch(name)) for name in args.models}
    if args.json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(" " * 16, *(f"{key:>18}" for key in next(iter(rows.values()))))
        for name, row in rows.items():
            print(f"{name:16}", *(f"{value:18.1f}" for value in row.values()))


if __name__ == "__main__":
    main()
