"""Layers with extreme weights and inputs give ONNX Runtime's exact answer, on every instruction set."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import afe
from afe.api.compiler import compile_program
from afe.codegen import c_tables
from afe.codegen.standalone import write_sources
from afe.runtime.interpreter import interpret
from afe.targets.cpu import INSTRUCTION_SETS
from afe.targets.host import missing_features
from afe.targets.target import load_target
from support import assert_close, onnxruntime_outputs
from support.int8 import conversions, integer_module
from support.make import make_check, on_arm
from support.onnx_text import model_of

VPDPBUSD_IN_C = """
  for (int lane = 0; lane < 16; lane++)
    for (int bit = 0; bit < 32; bit += 8) a[lane] += (uint8_t)(b[lane] >> bit) * (int8_t)(c[lane] >> bit);
  return a;"""


def extreme(generator, shape, dtype):
    """Mostly the ends of the type, where a sum in 16 bits would saturate."""
    limits = np.iinfo(dtype)
    values = generator.integers(limits.min, limits.max, shape, endpoint=True)
    ends = generator.choice([limits.min, limits.max], shape, p=[0.2, 0.8])
    return np.where(generator.random(shape) < 0.8, ends, values).astype(dtype)


def random_layer(seed):
    """A conv or matmul whose scales are powers of two, so that float64 gives the exact answer, ties and all."""
    generator = np.random.default_rng(seed)
    x_type, w_type, y_type = (generator.choice([np.int8, np.uint8]) for _ in range(3))
    channels, filters, size = (int(generator.integers(1, limit)) for limit in (40, 36, 4))
    groups = int(generator.choice([1, 1, 2, channels]))
    inner = 1 if groups == channels else channels
    if seed % 4:
        filters = groups if inner == 1 else groups * filters
        x_shape, w_shape, axis = (1, groups * inner, 7, 9), (filters, inner, size, size), 0
        pads, stride = generator.integers(0, size, 4).tolist(), generator.integers(1, 3)
        layer = f"c = Conv <group = {groups}, pads = {pads}, strides = [{stride}, {stride}]> (a, b, bias)"
    else:
        x_shape, w_shape, axis = (2, 5, 3 * channels), (3 * channels, filters), 1
        layer = "m = MatMul(a, b) c = Add(m, bias)"
    scales = (2.0 ** generator.integers(-2, 1, filters)).astype(np.float32)
    zeros = extreme(generator, filters, w_type) if seed % 3 == 0 else np.full(filters, 128 * (w_type == np.uint8))
    constants = {
        "w": extreme(generator, w_shape, w_type),
        "w_scale": scales,
        "w_zero": zeros.astype(w_type),
        "steps": generator.integers(-50000, 50000, filters, np.int32),
        "one": np.float32(1),
        "x_zero": extreme(generator, (), x_type),
        "out_scale": np.float32(2.0 ** round(np.log2(np.prod(w_shape) / filters * 60))),
        "out_zero": y_type(generator.integers(0, 128)),
    }
    feeds = {"x": extreme(generator, x_shape, x_type)}
    nodes = f"""
        a = DequantizeLinear(x, one, x_zero)
        b = DequantizeLinear <axis = {axis}> (w, w_scale, w_zero)
        bias = DequantizeLinear <axis = 0> (steps, w_scale)
        {layer}
        y = QuantizeLinear(c, out_scale, out_zero)"""
    return model_of(nodes, feeds, **{name: np.asarray(value) for name, value in constants.items()}), feeds


def seeds(quick, count):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count))]


def target_with(isa):
    portable = load_target("portable")
    return replace(portable, cpu=replace(portable.cpu, isa=isa))


def check_native(seed, target):
    model, feeds = random_layer(seed)
    assert_close(afe.compile(model, target, strict=True).run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("seed", range(40))
def test_on_the_interpreter(seed):
    model, feeds = random_layer(seed)
    module = integer_module(model)
    assert conversions(module) == (0, 0)
    assert_close(interpret(module, [feeds["x"]]), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_on_this_processor(seed):
    check_native(seed, "host")


@pytest.mark.parametrize("seed", seeds(1, 8))
@pytest.mark.parametrize("name", ["avx512", "avx2", "portable"])
def test_on_lesser_instruction_sets(name, seed):
    if missing := missing_features(isa := INSTRUCTION_SETS[name]):
        pytest.skip(f"this processor lacks {missing}")
    check_native(seed, target_with(isa))


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_the_loops_for_vnni_with_its_instruction_written_in_c(seed, monkeypatch):
    """So that a machine without VNNI checks its tiles, packed weights and signs."""
    vnni, portable = INSTRUCTION_SETS["avx512-vnni"], INSTRUCTION_SETS["portable"]
    vectors = {"vector_bytes": vnni.vector_bytes, "registers": vnni.registers, "byte_dot": vnni.byte_dot}
    isa = replace(portable, name="vnni-in-c", **vectors)
    monkeypatch.setitem(INSTRUCTION_SETS, isa.name, isa)
    monkeypatch.setitem(c_tables.DOT, "vpdpbusd", VPDPBUSD_IN_C)
    check_native(seed, target_with(isa))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are x86's")
@pytest.mark.parametrize("dot", INSTRUCTION_SETS["avx-vnni"].dot_products, ids=lambda dot: dot.name)
def test_avx_vnni_builds_and_is_exact_in_the_encoding_that_this_processor_has(dot, monkeypatch):
    isa, generator = INSTRUCTION_SETS["avx-vnni"], np.random.default_rng(0)
    size = 3 if dot is isa.word_dot else 1  # Winograd's planes are words.
    feeds = {"x": extreme(generator, (1, 64, 26, 26), np.uint8)}
    weights = extreme(generator, (32, 64, size, size), np.int8)
    model = model_of("y = ConvInteger(x, w)", feeds, w=weights)
    assert any(dot.name in kernel.source for kernel in compile_program(model, target_with(isa)).kernels)
    compiled = afe.compile(model, target_with(isa), strict=True)
    if missing_features(isa):
        wider = INSTRUCTION_SETS["avx512-vnni"]
        if missing_features(wider):
            return
        isa = replace(isa, name="avx-vnni-as-evex", flags=wider.flags, features=wider.features)
        isa = replace(isa, byte_dot=wider.byte_dot, word_dot=wider.word_dot)
        monkeypatch.setitem(INSTRUCTION_SETS, isa.name, isa)
        compiled = afe.compile(model, target_with(isa), strict=True)
    wide = np.lib.stride_tricks.sliding_window_view(feeds["x"].astype(np.int32), (size, size), (2, 3))
    assert_close(compiled.run(feeds), [np.einsum("ncyxij,kcij->nkyx", wide, weights.astype(np.int32))])


@pytest.mark.parametrize("seed", seeds(1, 8))
@pytest.mark.parametrize("name", ["neon-dot", "neon"])
def test_on_an_emulated_arm_core(name, seed, tmp_path):
    emulated, (model, feeds) = on_arm(), random_layer(seed)
    program = compile_program(model, target_with(INSTRUCTION_SETS[name]), strict=True)
    write_sources(program, tmp_path, "model", [feeds["x"], *onnxruntime_outputs(model, feeds)])
    assert "the same bits" in make_check(tmp_path, *emulated, "THREADS=0")
