"""What passes from one tile of a fused kernel to the next: halos, shared boxes and prefetches."""

from collections import Counter

import numpy as np
import pytest

import afe
from afe.dialects import loop
from afe.dialects.text import large_blobs, parse_module, print_module
from afe.errors import MappingError
from afe.runtime.interpreter import interpret
from support import assert_close, onnxruntime_outputs
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, mapping, module_after, nest

FEEDS = {"x": normal(1, 4, 24, 6)}


def two_windows(stride=1, window=3):
    """A pointwise layer under two depthwise ones, as one kernel."""
    half = window // 2
    nodes = f"""e = Conv (x, expand)
        d = Conv <group = 8, pads = [{half}, {half}, {half}, {half}], strides = [{stride}, 1]> (e, first)
        y = Conv <group = 8, pads = [1, 1, 1, 1]> (d, second)"""
    weights = {"expand": normal(8, 4, 1, 1), "first": normal(8, 1, window, window), "second": normal(8, 1, 3, 3)}
    model = model_of(nodes, FEEDS, **weights)
    module = module_after("fuse", model, "avx2")
    *producers, root = kernels = [kernel for kernel in kernels_of(module) if kernel.space().reduction]
    nest(kernels)
    for producer in producers:
        producer.mapping = mapping(
            f"[y, x, {', '.join(n for n, size in producer.space().reduced.items() if size > 1)}, k vector]"
        )
    return model, module, root


@pytest.mark.parametrize(
    ("stride", "window", "tiles"),
    [
        (1, 3, "y by 12 threaded, y by 2"),
        (1, 5, "x by 3 threaded, y by 3"),
        (2, 5, "y by 8 threaded, y by 4"),
        (2, 3, "y by 5"),
    ],
)
def test_carried_halos_change_no_result(stride, window, tiles):
    model, module, root = two_windows(stride, window)
    root.mapping = mapping(f"[{tiles} computes(0, 1) carries(0, 1), y, x, fy, fx, k vector]")
    lowered = module_after("plan-memory", module, "avx2")
    weights = {blob.digest: blob.array for blob in large_blobs(lowered)}
    reread = parse_module(print_module(lowered), constant=weights.get)  # which checks that every access is in bounds
    assert_close(afe.compile(reread).run(FEEDS), onnxruntime_outputs(model, FEEDS), 1e-5)


@pytest.mark.parametrize(("carries", "rows"), [("", 6 * 8), ("carries(0, 1)", 24)])
def test_a_carried_row_is_computed_once(carries, rows, monkeypatch):
    """Six tiles of four rows need eight each of the first layer, which alone reads the input."""
    _, module, root = two_windows()
    root.mapping = mapping(f"[y by 4 computes(0, 1) {carries}, y, x, fy, fx, k vector]")
    loads, load = Counter(), loop.LoadOp.execute

    def counted(op, machine, *operands):
        loads[np.array_equal(operands[0], FEEDS["x"].ravel())] += 1
        return load(op, machine, *operands)

    monkeypatch.setattr(loop.LoadOp, "execute", counted)
    interpret(module_after("plan-memory", module, "avx2"), [FEEDS["x"]])
    assert loads[True] == rows * 6 * 4


@pytest.mark.parametrize("text", ["y by 4 threaded computes(0) carries(0)", "y by 4 computes(0) carries(1)"])
def test_only_a_serial_loop_carries_and_only_what_it_computes(text):
    with pytest.raises(MappingError, match="can carry only"):
        mapping(f"[{text}, y]").data.check({"y": 8}, frozenset())


def test_the_mapper_carries_the_halo_of_a_costly_layer():
    """Its channels are too few to be sliced, which would need no halo."""
    nodes = "e = Conv (x, expand)  y = Conv <group = 32, pads = [2, 2, 2, 2]> (e, window)"
    model = model_of(nodes, {"x": normal(1, 64, 160, 160)}, expand=normal(32, 64, 1, 1), window=normal(32, 1, 5, 5))
    module = module_after("fuse", model, "avx2")
    nest([kernel for kernel in kernels_of(module) if kernel.space().reduction])
    mapped = kernels_of(module_after("map-loops", module, "avx2"))
    assert any(step.carries for kernel in mapped for step in kernel.mapping.data.loops)
