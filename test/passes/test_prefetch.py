"""Prefetches change no result, so these tests watch the addresses on the interpreter."""

import pytest

from afe.algebra.schedule import Loop, Mapping, Tag
from afe.dialects import loop
from afe.dialects.common.attributes import MappingAttr, layout_of
from afe.runtime.interpreter import interpret
from afe.targets.cpu import CACHE_LINE
from support.few_bits import Product
from support.onnx_text import model_of, normal
from support.pipeline import kernels_of, mapping, module_after, nest


@pytest.fixture
def share_fetched(monkeypatch):
    """A function that runs a module. It gives the share of the prefetched buffers' lines that came before their use."""
    asked, first_reads = set(), {}
    load = loop.LoadOp.execute

    def line(op, operands):
        return id(operands[0]), op.position(operands) * operands[0].itemsize // CACHE_LINE

    def watched_load(op, machine, *operands):
        first_reads.setdefault(line(op, operands), line(op, operands) in asked)
        return load(op, machine, *operands)

    def watched_prefetch(op, machine, *operands):
        asked.add(line(op, operands))
        return ()

    monkeypatch.setattr(loop.LoadOp, "execute", watched_load)
    monkeypatch.setattr(loop.PrefetchOp, "execute", watched_prefetch)

    def run(module, x):
        interpret(module_after("plan-memory", module, "avx2"), [x])
        buffers = {buffer for buffer, _ in asked}
        in_time = [was_asked for (buffer, _), was_asked in first_reads.items() if buffer in buffers]
        return sum(in_time) / len(in_time)

    return run


def test_a_vector_reads_ahead_in_every_stream(share_fetched):
    """Each of four streams has 32 steps, and the first four of them come unasked."""
    x = normal(1, 256)
    module = module_after("fuse", Product(depth=256, columns=128, level=4).model(x), "avx2")
    assert share_fetched(module, x) == pytest.approx(7 / 8)


def test_a_fused_producer_fetches_the_weights_of_its_own_tile(share_fetched):
    """Of eight panels, all but the first are asked for."""
    x = normal(2, 8)
    model = model_of("p = MatMul(x, w) y = ReduceSum(p, first)", {"x": x}, w=normal(8, 128), first=[0])
    module = module_after("fuse", model, "avx2")
    producer, root = kernels_of(module)
    nest([producer, root])
    k, m, c, columns = ("k",), ("m",), ("c",), ("d1",)
    tile = Loop(k, 8, Tag.UNROLLED), Loop(k, 1, Tag.VECTOR)
    producer.mapping = MappingAttr(Mapping((Loop(k, 16, prefetches=True), Loop(m), Loop(c), *tile)))
    root.mapping = MappingAttr(Mapping((Loop(columns, 32, computes=(0,)), Loop(columns), Loop(("r0",)))))
    assert share_fetched(module, x) == pytest.approx(7 / 8)


def mapped(model, *texts, nested=False):
    module = module_after("fuse", model, "avx2")
    kernels = kernels_of(module)
    if nested:
        nest(kernels)
    for kernel, text in zip(kernels, texts, strict=True):
        kernel.mapping = mapping(text)
    return module


def test_weights_lie_in_the_order_of_slices_and_of_a_split_reduction(share_fetched):
    """Each of two slices has three planes of two blocks of two panels. Only the very first comes unasked."""
    x = normal(3, 2, 8)
    model = model_of("p = MatMul(x, w) y = ReduceSum(p, first)", {"x": x}, w=normal(3, 8, 64), first=[0])
    product = "[b0, c by 4, k by 16 prefetches, m, c, k by 8 unrolled, k vector]"
    module = mapped(model, product, "[d2 by 32 computes(0), d1, d2, r0]", nested=True)
    assert share_fetched(module, x) == pytest.approx(23 / 24)


def test_a_register_tile_fetches_the_rows_of_the_next(share_fetched):
    x = normal(8, 32)
    model = model_of("y = MatMul(x, w)", {"x": x}, w=normal(32, 8))
    assert share_fetched(mapped(model, "[m by 2, c, m unrolled prefetches, k vector]"), x) == pytest.approx(3 / 4)


def test_a_product_fetches_what_the_part_before_it_reads_in_the_next_tile(share_fetched):
    x = normal(8, 32)
    model = model_of("r = Relu(x) y = MatMul(r, w)", {"x": x}, w=normal(32, 8))
    module = mapped(model, "[d0, d1]", "[m by 2 computes(0) prefetches_in 1, m, c, k vector]", nested=True)
    assert share_fetched(module, x) == pytest.approx(3 / 4)


def test_a_slice_that_is_one_register_tile_wide_is_a_panel():
    x = normal(2, 8)
    model = model_of("p = MatMul(x, w) y = ReduceSum(p, first)", {"x": x}, w=normal(8, 64), first=[0])
    module = mapped(model, "[m, c, k by 8 unrolled, k vector]", "[d1 by 16 computes(0), d1, r0]", nested=True)
    (weights,) = (
        op.result for op in module_after("pack-weights", module, "avx2").walk() if op.name == "graph.constant"
    )
    assert layout_of(weights).axes == (((8, 16),), ((4, 128), (16, 1)))
