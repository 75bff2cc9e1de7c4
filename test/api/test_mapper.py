"""`afe map` and the compiler describe one program, and read mapping files alike."""

from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from afe.algebra.nest import Stacking
from afe.api.compiler import compile_program
from afe.api.inspection.estimates import stage_estimates
from afe.api.layers import model_layers
from afe.api.mapper import map_model
from afe.dialects.text import parse_module
from afe.errors import InputError, MappingError, ModelError
from afe.mapping import Options
from afe.targets.rules import Rules
from afe.targets.target import BUNDLED, load_target
from support import model_path, shared_path
from support.flow import SAME, samples, split_model, target_with
from support.mla import target_with as target_of_accelerator
from support.networks import classifier, network
from support.stacks import small_npu

FIXED = '- name: default\n  spatial_mapping: {D1: ["K, 16"], D2: ["C, 16"], D3: [], D4: []}\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fixed.yaml").write_text(FIXED)
    # mlsoc's hardware with no rules takes a matrix product as it is. mlsoc itself makes a convolution of it.
    Path("plain.yaml").write_text((BUNDLED / "mlsoc.yaml").read_text().partition("\nbackends:")[0])


def dense(named=True):
    model = network(
        """dense (float[2, 24, 64] x) => (float[48, 40] y) {
            shape = Constant <value = int64[2] {48, 96}> ()
            wide = MatMul (x, a)
            active = Relu (wide)
            rows = Reshape (active, shape)
            y = Gemm (rows, b, bias)
        }""",
        a=(64, 96),
        b=(96, 40),
        bias=(40,),
    )
    for node in () if named else model.graph.node:
        node.name = ""
    return model


def compiled(model, target, **options):
    """The program, and the estimates of its MLA steps."""
    if isinstance(model, onnx.ModelProto):
        options["calibration"] = samples(model, 1)
    program = compile_program(model, load_target(target), **options)
    rows = stage_estimates(parse_module(program.ir, constant=program.constants.get))
    return program, [row for row in rows if row.is_step]


def assert_one_program(model, target):
    result = map_model(model, target)
    result.save("saved.yaml")
    program, steps = compiled(model, target)
    assert result.latency_cycles == sum(step.cycles for step in steps)
    assert result.energy_pj == pytest.approx(sum(step.energy_pj for step in steps))
    assert len(result.layers) == sum(part.kind == "layer" for step in steps for part in step.parts or [step])
    assert compiled(model, target, mapping="saved.yaml")[0].ir == program.ir
    return result


@pytest.mark.parametrize(("model", "target"), [(classifier, "mlsoc"), (dense, "mlsoc"), (dense, "plain.yaml")])
def test_map_reports_the_compiled_program_and_saves_it(model, target):
    result = assert_one_program(model(), target)
    assert any(mapped.layer.output.home for mapped in result.mapped)
    assert {"C", "D", "K"} <= result.mapped[-1].layer.sizes.keys()


def inverted_residual():
    return network(
        f"""block (float[1, 4, 24, 16] x) => (float[1, 4, 24, 16] y) {{
            wide = Conv (x, a)
            filtered = Conv <group = 32, {SAME[1:-1]}> (wide, b)
            narrow = Conv (filtered, c)
            y = Add (narrow, x)
        }}""",
        a=(32, 4, 1, 1),
        b=(32, 1, 3, 3),
        c=(4, 32, 1, 1),
    )


def test_stacks_are_reported_as_they_are_compiled_and_are_saved():
    target = replace(target_of_accelerator(small_npu(9000)), rules=Rules(apu_operations_per_cycle=0.1))
    result = assert_one_program(inverted_residual(), target)
    assert result.mapped[0].fusion.stack.layers == 3
    assert "planes: " in Path("saved.yaml").read_text()
    unfused = map_model(inverted_residual(), target, options=Options(fuse_layers=False))
    assert unfused.latency_cycles > 1.5 * result.latency_cycles

    Path("stack.yaml").write_text("- {name: /wide, stack: {layers: 2, rows: 1}}")
    assert [x.fusion.stack for x in map_model(inverted_residual(), target, "stack.yaml").mapped] == [
        Stacking(2, 1),
        None,
        None,
    ]

    for entry, cause in {"stack: {layers: 4, rows: 1}": "have 3 layers", "resident: [I]": "in no stack"}.items():
        Path("wrong.yaml").write_text(f"- {{name: /wide, {entry}}}")
        with pytest.raises(MappingError, match=f"wrong.yaml:1: .*{cause}"):
            map_model(inverted_residual(), target, "wrong.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["mlsoc", "kestrel"])
def test_mobilenet_is_mapped_as_it_is_compiled(target):
    target = shared_path("accelerators", "kestrel.yaml") if target == "kestrel" else target
    assert_one_program(model_path("mobilenetv2-qdq"), target)


@pytest.mark.slow
def test_a_model_with_two_stages_is_mapped_as_it_is_compiled():
    assert_one_program(split_model(), "mlsoc")


def test_a_mapping_saved_for_energy_compiles_to_that_energy():
    result = map_model(dense(), "plain.yaml", "fixed.yaml", Options("energy"))
    result.save("saved.yaml")
    _, steps = compiled(dense(), "plain.yaml", mapping="saved.yaml")
    assert sum(step.energy_pj for step in steps) == pytest.approx(result.energy_pj)


def test_a_mapping_file_for_layers_that_are_mapped_already_gets_a_notice():
    first, _ = compiled(dense(), "plain.yaml", mapping="fixed.yaml")
    mapped = parse_module(first.ir, constant=first.constants.get)
    again, _ = compiled(mapped, "plain.yaml", mapping="fixed.yaml")
    assert not first.manifest.notices
    assert "has no effect" in again.manifest.notices[0]


@pytest.mark.parametrize("target", ["mlsoc", "plain.yaml"])
def test_a_mapping_of_isolated_products_compiles(target):
    """As afe 0.1.0 saved them. The compiler may join the batch to the rows, and the Gemm's entry fits as it is."""
    isolated = map_model(dense(), target, "fixed.yaml", isolated=True)
    isolated.save("saved.yaml")
    program, _ = compiled(dense(), target, mapping="saved.yaml")
    searched_again = [notice for notice in program.manifest.notices if "keeping only its spatial mapping" in notice]
    assert [notice.count("/wide") for notice in searched_again] == [1]
    assert map_model(dense(), target, "saved.yaml").mapped[1].temporal == isolated.mapped[1].temporal


def entry(name, unrolled):
    return f'- name: {name}\n  spatial_mapping: {{D1: ["{unrolled}"], D2: [], D3: [], D4: []}}\n'


@pytest.mark.parametrize(
    ("named", "entries", "expected"),
    [
        (True, entry("MatMul", "K, 2") + entry("Gemm", "K, 4") + entry("Conv", "K, 8"), [("K", 2), ("K", 4)]),
        (False, entry("MatMul", "K, 2") + entry("Gemm", "K, 4"), [("K", 2), ("K", 4)]),
        (False, entry("Op4", "D, 3") + entry("Gemm", "K, 4"), [("K", 4), ("D", 3)]),
    ],
    ids=["named", "unnamed", "by position"],
)
def test_a_layer_takes_its_own_entry(named, entries, expected):
    Path("entries.yaml").write_text(entries)
    for options in (Options(), Options(cost_model="zigzag")):
        result = map_model(dense(named), "mlsoc", "entries.yaml", options)
        assert [next(iter(mapped.spatial["D1"].items())) for mapped in result.mapped] == expected
        assert not result.warnings
    _, steps = compiled(dense(named), "plain.yaml", mapping="entries.yaml")
    layers = [step for step in steps if step.kind == "layer"]
    assert [step.macs // step.array_steps for step in layers] == [factor for _, factor in expected]


def test_the_hardwares_name_for_the_rows_is_understood():
    Path("rows.yaml").write_text(entry("MatMul", "OX, 4"))
    result = map_model(dense(), "plain.yaml", "rows.yaml")
    assert ([mapped.spatial["D1"] for mapped in result.mapped], result.warnings) == ([{"D": 4}] * 2, ())


def test_a_product_off_the_mla_is_listed_and_not_counted(tmp_path):
    target = target_with(tmp_path, {"mla": {"operators": {"conv": {"stride": 1}, "requantize": None}}})
    result = map_model(classifier(), target, "fixed.yaml")
    (stem,) = [product for product in result.off_mla if product.isolated.layer.name == "/stem"]
    assert "stride 1, not 2" in stem.reason
    assert result.latency_cycles == sum(x.cycles for x in compiled(classifier(), target, mapping="fixed.yaml")[1])


def with_attributes(**sizes):
    model = network(
        f"one (float[1, 8, 6, 6] x) => (float[1, 16, 6, 6] y) {{ y = Conv {SAME} (x, w) }}", w=(16, 8, 3, 3)
    )
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(name, size) for name, size in sizes.items())
    return model


def test_precision_attributes_give_the_widths():
    (layer,), _ = model_layers(with_attributes(weight_size=4, act_size=6, output_size=20))
    assert ({x.name: x.bits for x in layer.operands}, layer.sum_bits) == ({"O": 6, "W": 4, "I": 6}, 20)
    result = map_model(with_attributes(weight_size=4), "mlsoc", "fixed.yaml")
    weights = next(x for x in result.mapped[0].cost.buffers if (x.operand, x.memory) == ("W", "dram"))
    assert weights.bits == 16 * 8 * 3 * 3 * 4
    assert "in isolation, as the model states its own widths" in result.warnings[0]
    with pytest.raises(ModelError, match="act_size of /y must be an integer from 1"):
        model_layers(with_attributes(act_size=0.5))


def annotated():
    """Unnamed nodes, with ZigZag's attributes. The last product reads two results, so ZigZag gives it no weights."""
    model = network(
        f"""annotated (float[1, 8, 6, 6] x) => (float[1, 1] y) {{
            a = Conv <kernel_shape = [3, 3], {SAME[1:-1]}, weight_size = 4, act_size = 6> (x, w)
            flat = Flatten (a)
            b = Gemm <weight_size = 2, output_size = 14> (flat, v)
            column = Transpose (b)
            y = MatMul <weight_size = 2, act_size = 4> (b, column)
        }}""",
        w=(16, 8, 3, 3),
        v=(576, 48),
    )
    for node in model.graph.node:
        node.name = ""
    return model


def test_precision_attributes_give_zigzags_figures():
    """The figures are ZigZag 3.10.0's, for the least latency."""
    hardware, mapping = (shared_path("zigzag", kind, "tpu_like.yaml") for kind in ("hardware", "mapping"))
    result = map_model(annotated(), hardware, mapping, Options("latency", "zigzag", "loma"))
    assert [x.cost.cycles for x in result.mapped] == [375, 933, 38]
    assert [x.cost.energy for x in result.mapped] == pytest.approx([122632.672, 667704.032, 4961.28], rel=1e-9)


def test_a_workload_file_is_mapped_in_isolation():
    Path("layers.yaml").write_text(
        "- {id: 0, operator_type: Gemm, equation: 'O[d][k]+=I[d][c]*W[c][k]', loop_dims: [C, D, K],\n"
        "   loop_sizes: [32, 8, 16], operand_precision: {W: 8, I: 8, O: 32, O_final: 8}}\n"
    )
    result = map_model("layers.yaml", "mlsoc", "fixed.yaml")
    assert (result.is_compiled, result.mapped[0].cost.steps) == (False, 32 * 8 * 16 // (16 * 16))
    with pytest.raises(InputError, match="leave out --shape"):
        map_model("layers.yaml", batch_size=2)
