"""With a vector unit, whole networks are one MLA stage, which gives the same bits wherever it runs."""

from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import read_model, run_passes
from afe.api.inspection.estimates import counted_estimates
from afe.api.int8.precision_file import op_names
from afe.api.int8.quantization import Int8Options, quantize_module
from afe.dialects.common.module import main_function, set_target
from afe.passes.int8.quantize_plan import can_take_words, layers
from afe.passes.pipeline import QUANTIZE, SIMPLIFY, configured
from afe.runtime.interpreter import interpret
from afe.targets.accelerator import VectorUnit
from support.accelerators import toy
from support.flow import assert_same_bits, backends, flow
from support.mla import target_with
from support.oracle import onnxruntime_outputs
from support.vector import decoder_block, mobile_block, resizing_block, transformer_block

TARGET = target_with(replace(toy(1 << 16, 1 << 19), vector_unit=VectorUnit(8)))
BLOCKS = (transformer_block, decoder_block, mobile_block, resizing_block)


def quantized(model, samples, precision, target=TARGET):
    """The model in integers. A precision in 16 bits goes to every layer that can have it."""
    module = read_model(model)
    set_target(module, target)
    run_passes(module, configured(SIMPLIFY, {}))
    if precision.startswith("int16"):
        wide = [op for op in layers(main_function(module).body.block) if can_take_words(op, in_groups=True)]
        precision = {op_names(wide[0].parent)[op]: precision for op in wide}
    quantize_module(module, Int8Options(samples, "min-max", precision=precision))
    run_passes(module, configured(QUANTIZE, {}))
    return module


def worst_sqnr(module, model, samples):
    found = [interpret(module, list(feeds.values())) for feeds in samples]
    exact = [onnxruntime_outputs(model, feeds) for feeds in samples]
    pairs = zip(zip(*found, strict=True), zip(*exact, strict=True), strict=True)
    return min(10 * np.log10(np.square(b).sum() / np.square(np.subtract(a, b)).sum()) for a, b in pairs)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("precision", "least_sqnr"), [("int8", 25), ("int16x8", 30), ("int16", 35)])
def test_a_block_is_one_accurate_mla_stage(block, precision, least_sqnr):
    model, samples = block()
    module = quantized(model, samples, precision)
    assert worst_sqnr(module, model, samples[:3]) > least_sqnr
    assert backends(flow(module, TARGET, whatever_it_costs=True)).count("MLA") == 1


@pytest.mark.parametrize(
    ("block", "precision"),
    [(transformer_block, "int8"), *(pytest.param(x, "int16x8", marks=pytest.mark.slow) for x in BLOCKS[1:])],
)
def test_the_mla_and_the_cpu_give_the_interpreters_bits(block, precision):
    model, samples = block()
    module = quantized(model, samples, precision)
    expected = interpret(module, list(samples[0].values()))
    on_mla = afe.compile(module, TARGET, whatever_it_costs=True)
    assert_same_bits(on_mla.run(samples[0]), expected)
    for row in counted_estimates(on_mla, samples[0]):
        assert [x.counted for x in row.transfers] == [x.predicted for x in row.transfers], row
    assert_same_bits(afe.compile(module, TARGET, place={"*": "apu"}, optimize="exact").run(samples[0]), expected)
