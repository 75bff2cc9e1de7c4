"""Small accelerators that differ in all that the RTL has a parameter for, and random stages for them."""

import random
import re
import subprocess
from dataclasses import replace

import numpy as np

import afe
from afe.algebra.nest import Stacking, extent, unrolls
from afe.api.compiler import run_passes
from afe.api.inspection.rtl import run_on_rtl
from afe.codegen.rtl.sources import rtl_sources, write_sources
from afe.dialects import graph
from afe.dialects.common.tensors import size_of
from afe.dialects.mla import LayerOp
from afe.mapping.accelerator.search import Fusion
from afe.passes.mla.form_layers import FormLayersPass
from afe.passes.mla.map_layers import record_fusion
from afe.runtime.interpreter import interpret
from afe.targets.accelerator import Accelerator, Commands, VectorUnit
from afe.targets.dataflow import array_of

from .accelerators import memory
from .mla import StageBuilder, map_at_random, random_layer, random_move, target_with
from .stacks import channels_in_planes, fuse_at_random, random_network
from .vector import edge_cases, random_program

_ALL = ("I1", "I2", "O")
_DRAM = memory("dram", 1 << 30, _ALL, width=32, shared_port=True)


def _accelerator(name, sizes, *memories, **fields):
    return Accelerator(name, tuple(zip(("D1", "D2"), sizes, strict=True)), 0.05, memories, **fields)


TARGETS = {
    "two levels": _accelerator(
        "two_levels",
        (4, 4),
        memory("acc", 6 * 32, ["O"], ["D2"], width=32),
        memory("l1", 1 << 20, _ALL, width=128),
        memory("l2", 1 << 21, _ALL, width=64, shared_port=True),
        _DRAM,
        vector_unit=VectorUnit(8),
    ),
    "uneven": _accelerator(
        "uneven",
        (3, 5),
        memory("weight registers", 48, ["I2"], [], width=16),
        memory("acc", 5 * 32, ["O"], ["D1"], width=32),
        replace(memory("weights", 1 << 17, ["I2"], width=24), latency=3),
        replace(memory("activations", 3 << 18, ["I1", "O"], width=56), joins_rows=False),
        replace(memory("dram", 1 << 30, _ALL, width=24), latency=5, burst_size=64, read_burst_cycles=2),
        operand_bits=(16, 16),
        commands=Commands(1, 1, 1, 3),
        vector_unit=VectorUnit(5),
    ),
    "output stationary": _accelerator(
        "output_stationary",
        (2, 3),
        memory("acc", 32, ["O"], [], width=32),
        memory("sram", 1 << 21, _ALL, width=8),
        _DRAM,
    ),
    "sums in place": _accelerator(
        "sums_in_place",
        (4, 2),
        memory("sums", 1 << 20, ["O"], width=128),
        memory("scratchpad", 1 << 20, ["I1", "I2"], width=32),
        _DRAM,
        vector_unit=VectorUnit(1),
    ),
}

SMALLEST = _accelerator(
    "smallest",
    (2, 2),
    memory("acc", 4 * 32, ["O"], ["D2"], width=32),
    memory("sram", 8 * 256, _ALL, width=32),
    replace(_DRAM, latency=1),
)
"""For synthesis, which makes flip-flops of the memories."""


def spatial_in_columns(rng, layer, accelerator):
    """Up to three loops on each axis: those that are summed over down the rows, and the others across."""
    row_axis, reduced = array_of(accelerator).row_axis, layer.irrelevant(layer.output)
    spatial = {}
    for axis, units in accelerator.axes:
        spatial[axis] = {}
        loops = [loop for loop, size in layer.loops if size > 1 and (loop in reduced) == (axis == row_axis)]
        for loop in rng.sample(loops, min(len(loops), rng.randint(1, 3))):
            left = layer.sizes[loop] // extent(unrolls(spatial), loop)
            spatial[axis][loop] = min(left, rng.randint(min(units, 2), units))
            units //= spatial[axis][loop]
    return spatial


def _assert_same_bits(build, module, accelerator, **options):
    expected = interpret(module, build.inputs)
    run = run_on_rtl(afe.compile(module, target_with(accelerator), **options), build.feeds)
    for got, wanted in zip(run.outputs.values(), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)
    return run


def check_random_layers(accelerator, seed, layers=10):
    """Layers of every kind under random mappings, and three that hand their results on."""
    rng, build = random.Random(seed), StageBuilder(seed)
    has_lanes = accelerator.vector_unit is not None
    results = [random_layer(rng, build, words=has_lanes) for _ in range(layers)]
    results += [random_program(rng, build) for _ in range(layers // 2 if has_lanes else 0)]
    first = build.layer(build.argument((1, 5, 4, 3)), 6)
    results.append(build.layer(build.layer(first, 5, 1), 6, residual=first))
    module = build.module(results, target_with(accelerator))
    map_at_random(rng, module, accelerator, spatial_in_columns)
    return _assert_same_bits(build, module, accelerator)


def check_random_moves(accelerator, seed):
    """Views, copies and fills between layers, with tessellated edges."""
    rng, build = random.Random(seed), StageBuilder(seed)
    values = [build.argument((1, 4, 3, 6), np.int8)]
    for _ in range(14):
        x = rng.choice([value for value in values if size_of(value) < 400][-3:])
        is_layer = rng.random() < 0.3
        values.append(build.layer(x, rng.choice([3, 6]), 1) if is_layer else random_move(rng, build, x, values))
    results = list(dict.fromkeys([rng.choice(values[1:]), *(value for value in values if not value.uses)]))
    layout = rng.choice(["hwc", "hwc16", "tiled:2x2x4", "tiled:3x0x0+cblock"])
    module = build.module(results, target_with(accelerator))
    return _assert_same_bits(build, module, accelerator, tessellate={"*": layout})


def check_random_stacks(accelerator, seed):
    """A network with branches and copies, under random stacks, stripes, planes and prefetches."""
    build, module = random_network(seed, accelerator)
    fuse_at_random(random.Random(seed), module, accelerator)
    return _assert_same_bits(build, module, accelerator)


def check_planes(accelerator):
    """A layer with packed weights and a residual, whose steps each write two planes; and a stack of channels."""
    build = StageBuilder(0)
    x = build.layer(build.argument((1, 5, 4, 3)), 6)
    module = build.module([build.layer(build.layer(x, 6, residual=x), 2)], target_with(accelerator))
    run_passes(module, [FormLayersPass()])
    _, writer, reader = (op for op in module.walk() if isinstance(op, LayerOp))
    record_fusion(writer, Fusion(Stacking(layers=2, rows=2), prefetch=True))
    record_fusion(reader, Fusion(planes=2))
    _assert_same_bits(*channels_in_planes(accelerator), accelerator)
    return _assert_same_bits(build, module, accelerator)


def check_rounding(accelerator):
    """Ties, sums that cancel, subnormal numbers, overflow and what is not a number, each as numpy has it."""
    build, count = StageBuilder(0), 600
    rng, tiny = build.rng, np.finfo(np.float32).smallest_subnormal
    special = [0, -0.0, 0.5, -0.5, 1.5, 2.0**-24, 2.0**-16, tiny, -tiny, 3e38, -3e38, np.inf, -np.inf, np.nan]
    x, y = build.argument((count,), np.int32), build.argument((count,), np.int16)
    build.inputs[0] = rng.integers(-(2**31), 2**31, count, np.int32) >> rng.integers(0, 32, count, np.int32)
    scale = (rng.uniform(-3e4, 3e4, count) / np.maximum(np.abs(build.inputs[0].astype(float)), 1)).astype(np.float32)

    def floats(usual):
        return build.constant(np.where(rng.random(count) < 0.2, rng.choice(special, count), usual), np.float32)

    bias, halves = build.constant(build.random(count, np.int32)), rng.integers(-9, 9, count) / 2
    # A huge pair that nearly cancels leaves its last bits in the result.
    opposite = np.nextafter(-scale * 2**18, np.float32(0))
    chains = [
        [x, bias, floats(scale), y, bias, floats(halves), floats(halves)],
        [y, bias, floats(halves)],
        [x, bias, floats(scale * 2**18), x, bias, floats(opposite)],
    ]
    results = [build.add(graph.RequantizeOp(chain, np.int16, 7, -32000, 32000)) for chain in chains]
    if accelerator.vector_unit:
        results += edge_cases(build)
    with np.errstate(all="ignore"):
        return _assert_same_bits(build, build.module(results, target_with(accelerator)), accelerator)


def _written(accelerator, folder):
    write_sources(rtl_sources(target_with(accelerator)), folder)
    return sorted(path.name for path in folder.glob("*.sv"))


def lint(accelerator, folder):
    """What Verilator has to say, with every warning on."""
    command = ["verilator", "--lint-only", "-Wall", "--quiet-exit", "--top-module", "afe_mla"]
    done = subprocess.run([*command, *_written(accelerator, folder)], cwd=folder, capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr)
    return done.stderr


def synthesize(accelerator, folder, to_gates):
    """Yosys's count of each kind of cell: adders, multipliers and memories, or with `to_gates` gates and flip-flops."""
    script = f"read_verilog -sv -defer {' '.join(_written(accelerator, folder))}; "
    # Resource sharing and the search for state machines are optional, and take most of the time.
    script += "synth -top afe_mla -noshare -nofsm "
    script += "-noabc" if to_gates else "-run :fine"
    subprocess.run(["yosys", "-qq", "-p", f"{script}; check -assert; tee -o cells.txt stat"], cwd=folder, check=True)
    totals = (folder / "cells.txt").read_text().partition("=== design hierarchy ===")[2]
    return {cell: int(count) for cell, count in re.findall(r"^ +(\$\w+) +(\d+)$", totals, re.MULTILINE)}
