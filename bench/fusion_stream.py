"""A small network and a small NPU that both afe and Stream take, and each tool's own fusion of the one on the other."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import yaml
from onnx import helper, numpy_helper

from afe.api.mapper import map_model
from afe.mapping import Options
from afe.tools.columns import columns

SIDE, SRAM_KIB, DRAM_BITS = 64, 64, 8
CONVOLUTIONS = ((16, 64, 1), (64, 64, 1), (64, 16, 3))
"""The channels, the filters and the kernel's side of each. The tensors between them are four times the SRAM."""


def write_network(path: Path, element: int) -> Path:
    """afe quantizes a float model, and Stream takes the widths from the model's types."""
    rng, dtype = np.random.default_rng(0), helper.tensor_dtype_to_np_dtype(element)
    nodes, weights = [], []
    for number, (channels, filters, size) in enumerate(CONVOLUTIONS):
        values = rng.integers(-9, 9, (filters, channels, size, size)).astype(dtype)
        weights.append(numpy_helper.from_array(values, f"w{number}"))
        window = {"kernel_shape": [size, size], "pads": [size // 2] * 4, "strides": [1, 1], "dilations": [1, 1]}
        nodes.append(
            helper.make_node("Conv", [f"x{number}", f"w{number}"], [f"x{number + 1}"], f"conv{number}", **window)
        )
    depths = [CONVOLUTIONS[0][0], *(filters for _, filters, _ in CONVOLUTIONS)]
    first, *between, last = (
        helper.make_tensor_value_info(f"x{number}", element, [1, depth, SIDE, SIDE])
        for number, depth in enumerate(depths)
    )
    if element == onnx.TensorProto.FLOAT:  # As for Stream, the output leaves as bytes.
        weights.append(numpy_helper.from_array(np.array(1e3, np.float32), "scale"))
        nodes.append(helper.make_node("QuantizeLinear", [last.name, "scale"], ["y"]))
        last = helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, [1, depths[-1], SIDE, SIDE])
    graph = helper.make_graph(nodes, "convolutions", [first], [last], weights, value_info=between)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def _memory(bits: int, operands: list[str], served: list[str], *ports: tuple[str, int, list[str]]) -> dict:
    """Each port is its type, its width and what it carries."""
    prefixes = {"read": "r", "write": "w", "read_write": "rw"}
    described = [
        {
            "name": f"{prefixes[kind]}_port_{n}",
            "type": kind,
            "bandwidth_min": 8,
            "bandwidth_max": width,
            "allocation": ways,
        }
        for n, (kind, width, ways) in enumerate(ports, 1)
    ]
    figures = {"size": bits, "r_cost": 1, "w_cost": 1, "area": 0, "latency": 1}
    return {**figures, "operands": operands, "served_dimensions": served, "ports": described}


def write_hardware(folder: Path) -> tuple[Path, Path]:
    """16 x 16 multipliers under one SRAM: as afe's target, and as Stream's core, DRAM and bus."""
    array = {"dimensions": ["D1", "D2"], "sizes": [16, 16], "unit_energy": 0.1, "unit_area": 0}
    everything, both = ["I1", "I2", "O"], ["D1", "D2"]
    on_chip = {
        "registers": _memory(32, ["I2"], [], ("read", 8, ["I2, tl"]), ("write", 8, ["I2, fh"])),
        "accumulators": _memory(
            2048,
            ["O"],
            ["D2"],
            *(("read" if way[0] == "t" else "write", 32, [f"O, {way}"]) for way in ("tl", "th", "fl", "fh")),
        ),
        "sram": _memory(
            8 * 1024 * SRAM_KIB,
            everything,
            both,
            ("read", 512, ["I1, tl"]),
            ("read", 512, ["I2, tl", "O, tl", "O, th"]),
            ("write", 512, ["I1, fh", "I2, fh", "O, fl", "O, fh"]),
        ),
    }
    ways = ["I1, tl", "I1, fh", "I2, tl", "I2, fh", "O, tl", "O, th", "O, fl", "O, fh"]
    dram = {"dram": _memory(1 << 31, everything, both, ("read_write", DRAM_BITS, ways))}
    precision = {"input": "int8", "accumulator": "int32"}
    files = {
        "npu.yaml": {"name": "npu", "operational_array": array, "memories": on_chip | dram},
        "cores/core.yaml": {"name": "core", "type": "zigzag.compute", "operational_array": array, "memories": on_chip},
        "cores/dram.yaml": {"name": "dram", "type": "zigzag.offchip", "memories": dram},
        "system.yaml": {"name": "system", "cores": {0: "core.yaml", 1: "dram.yaml"}, "offchip_core_id": 1},
    }
    files["cores/core.yaml"]["operand_precision"] = precision
    files["cores/dram.yaml"]["operational_array"] = array | {"sizes": [0, 0]}
    bus = {"type": "bus", "cores": [0, 1], "bandwidth": DRAM_BITS}
    files["system.yaml"] |= {"unit_energy_cost": 0, "core_connectivity": [bus]}
    (folder / "cores").mkdir()
    for name, data in files.items():
        (folder / name).write_text(yaml.safe_dump(data, sort_keys=False))
    return folder / "npu.yaml", folder / "system.yaml"


def compare_with_stream(python: str, folder: Path) -> str:
    """A table of both tools' estimates. `python` is an interpreter that has stream-dse."""
    target, system = write_hardware(folder)
    command = [python, str(Path(__file__).with_name("stream_rival.py"))]
    command += [str(write_network(folder / "int8.onnx", onnx.TensorProto.INT8)), str(system)]
    stream = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=folder).stdout)

    network, ours = write_network(folder / "float.onnx", onnx.TensorProto.FLOAT), {}
    for name in ("fused", "unfused"):
        start = time.process_time()
        result = map_model(network, target, options=Options(fuse_layers=name == "fused"))
        stacks = [x.fusion.stack.layers for x in result.mapped if x.fusion.stack]
        groups = len(result.mapped) - sum(stacks) + len(stacks)
        ours[name] = {"cycles": result.latency_cycles, "groups": groups, "seconds": time.process_time() - start}

    rows = [["tool", "unfused cycles", "fused cycles", "gain", "groups", "CPU seconds to fuse"]]
    for tool, found in {"afe": ours, f"Stream {stream['version']}": stream}.items():
        fused, unfused = found["fused"], found["unfused"]
        figures = [f"{unfused['cycles']:,.0f}", f"{fused['cycles']:,.0f}", f"{unfused['cycles'] / fused['cycles']:.2f}"]
        rows.append([tool, *figures, str(fused["groups"]), f"{fused['seconds']:.1f}"])
    steps = sum(channels * filters * size**2 for channels, filters, size in CONVOLUTIONS) * SIDE**2 // 16**2
    return (
        f"{columns(rows, right=range(1, 6))}\nEach is its tool's own estimate. The array alone needs {steps:,} cycles."
    )
