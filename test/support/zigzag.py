"""ZigZag's recorded results, in the mapper's terms."""

import json
from dataclasses import replace
from functools import cache
from itertools import accumulate

from afe.mapping import Layer, TemporalMapping, Window
from afe.targets.target import load_target

from .files import shared_path


@cache
def rows(name):
    return {row["id"]: row for row in map(json.loads, shared_path("zigzag", name).read_text().splitlines())}


@cache
def hardware(name):
    return load_target(shared_path("zigzag", "hardware", f"{name}.yaml")).accelerator


def layer_of(row):
    given = row["layer"]
    sizes = given["loop_sizes"]
    if given["kind"] == "conv":
        windows = [
            Window(f"O{x}", f"F{x}", given["pr_sizes"][f"I{x}"], stride, dilation, given["padding"][f"I{x}"][0])
            for x, stride, dilation in zip("XY", given["strides"], given["dilations"], strict=True)
        ]
        layer = Layer.conv(sizes, windows, given["name"])
    else:
        layer = Layer.matmul(sizes["D"], sizes["C"], sizes["K"], given["name"])
    bits = given["precision"]
    output, inputs = replace(layer.output, bits=bits["O_final"]), [replace(x, bits=bits[x.name]) for x in layer.inputs]
    return replace(layer, loops=tuple(sizes.items()), output=output, inputs=tuple(inputs), sum_bits=bits["O"])


def mapping_of(row, recorded, allocation="allocation"):
    boundaries = {
        operand: dict(zip(row["memory_levels"][operand], accumulate(map(len, levels)), strict=True))
        for operand, levels in recorded[allocation].items()
    }
    return TemporalMapping(tuple(map(tuple, recorded["ordering"])), boundaries)
