"""`afe map` and `afe targets`, as a user runs them."""

import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from afe.api.layers import model_layers
from afe.api.mapper import map_model
from afe.api.sweep import sweep
from afe.mapping import Options, Window
from afe.mapping.accelerator.files import read_mapping_file
from afe.targets.target import BUNDLED
from afe.tools.afe import main
from support import model_path, shared_path

MLSOC = (BUNDLED / "mlsoc.yaml").read_text()
FIXED = """\
- name: default
  spatial_mapping: {D1: ["K, 16"], D2: ["C, 16"], D3: [], D4: []}
"""


def small_model(first="stem"):
    shapes = {"w": (8, 2, 3, 5), "v": (16, 8 * 5 * 12)}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], first, strides=[2, 1], pads=[1, 2, 1, 2], group=2),
        helper.make_node("Flatten", ["a"], ["b"]),
        helper.make_node("Gemm", ["b", "v"], ["y"], "head", transB=1),
    ]
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", (1, 4, 10, 12)), ("y", (1, 16))))
    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.random(shape, np.float32), name) for name, shape in shapes.items()]
    return helper.make_model(
        helper.make_graph(nodes, "m", [x], [y], weights), opset_imports=[helper.make_opsetid("", 17)]
    )


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_model(), "m.onnx", save_as_external_data=True, location="gone.bin", size_threshold=0)
    Path("gone.bin").unlink()
    Path("fixed.yaml").write_text(FIXED)
    Path("slow.yaml").write_text(
        MLSOC.replace("name: mlsoc", "name: =slow$").replace("_max: 256", "_max: 64").replace("_min: 256", "_min: 64")
    )
    Path("cramped.yaml").write_text(MLSOC.replace("34359738368", "20000"))


@pytest.fixture
def afe(capsys):
    def run(line, status=0):
        assert main(line.split() if isinstance(line, str) else list(map(str, line))) == status
        return capsys.readouterr()

    return run


def test_layers_keep_height_and_width_apart():
    (conv, gemm), _ = model_layers("m.onnx")
    assert conv.sizes == {"B": 1, "K": 4, "G": 2, "OX": 12, "OY": 5, "C": 2, "FX": 5, "FY": 3}
    assert conv.inputs[1].windows == (Window("OX", "FX", 12, 1, 1, 2), Window("OY", "FY", 10, 2, 1, 1))
    assert (gemm.name, gemm.operator, gemm.sizes) == ("head", "Gemm", {"C": 480, "D": 1, "K": 16})


def test_a_broadcast_axis_does_not_index_its_operand():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        m (float[2, 3, 4, 5] a, float[3, 5, 6] b) => (float[2, 3, 4, 6] y) { y = MatMul(a, b) }""")
    (layer,), _ = model_layers(model)
    assert [x.loops for x in layer.operands] == [("B", "H", "D", "K"), ("B", "H", "D", "C"), ("H", "C", "K")]


def test_the_table_and_a_loop_nest(afe):
    lines = afe("map m.onnx --mapping fixed.yaml --no-fusion --nest h*").out.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["layer", "stem", "head", "total"]
    assert "K16 | C16 | - | -" in lines[2]
    assert lines[2].endswith("dram.rw_port_1")
    nest = [line.strip() for line in lines[6:]]
    assert "# W in dram: 7,680 bytes" in nest
    assert nest[-3:-1] == ["for K in range(16):  # at once, across D1", "O += I * W"]


@pytest.mark.parametrize("setting", ["executable", "zigzag"])
def test_saved_mappings_give_the_same_figures(afe, setting):
    onnx.save(small_model('1e5: "a"\n# \U0001f600'), "odd.onnx")
    first = json.loads(afe(f"map odd.onnx --json --cost-model {setting} --save out/m.yaml").out)
    again = json.loads(afe(f"map odd.onnx --json --cost-model {setting} --mapping out/m.yaml --objective energy").out)
    assert first["energy_pj"] == sum(layer["energy_pj"] for layer in first["layers"]) > 0
    assert first["search_seconds"] > 0
    for layer in (*first["layers"], *again["layers"]):
        del layer["gap"]
    assert (again["layers"], again["warnings"]) == (first["layers"], [])


EDITED = f"""{FIXED}\
- name: Gemm
  spatial_mapping: {{D1: [K, 16], D2: "C,16"}}
  temporal_ordering: [[C, 8], [C, 4]]
  memory_boundaries:
    O: {{accumulators: 2, tile_buffer: 2, sram: 2}}
    I: {{tile_buffer: 2, sram: 2}}
    W: {{weight_registers: 0, tile_buffer: 1, sram: 1}}
"""


def test_an_edited_mapping_is_costed_as_it_stands(afe):
    Path("edited.yaml").write_text(EDITED)
    head = json.loads(afe("map m.onnx --json --mapping edited.yaml").out)["layers"][1]
    assert head["temporal_ordering"] == [["C", 8], ["C", 4]]
    buffer = next(x for x in head["buffers"] if (x["operand"], x["memory"]) == ("W", "sram"))
    assert (buffer["shape"], buffer["double_buffered"]) == ([128, 16], True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[C, 4]", "[C, 3]", "as edited.yaml:3 asks: the temporal loops give C 24 iterations, and it needs 30"),
        ("registers: 0", "registers: 1, sram: 0, x: 1", "W passes through weight_registers, tile_buffer, sram, dram"),
        ("[K, 16]", "[K, 17]", "D1 cannot unroll K by 17"),
        ("[C, 4]", '[C, "*"]', "edited.yaml:5: [1].temporal_ordering: boundaries need every loop's size"),
        ("[C, 4]", "[C, *]", 'write a star in quotes, as "*"'),
        ('"C,16"', '"C 16"', "edited.yaml:4: [1].spatial_mapping.D2: expected a loop and a size"),
        ("D4", "D7", "the array of mlsoc has no axis D7"),
        ("temporal_ordering", "temporal_order", "did you mean temporal_ordering?"),
        (EDITED, MLSOC, "expected a list of entries"),
    ],
    ids=range(9),
)
def test_a_bad_mapping_file_says_what_is_wrong(afe, old, new, message):
    Path("edited.yaml").write_text(EDITED.replace(old, new))
    assert message in afe("map m.onnx --mapping edited.yaml", 1).err


def test_what_has_no_effect_is_warned_of(afe):
    Path("typos.yaml").write_text(FIXED.replace("K, 16", "KK, 16") + "- name: haed\n")
    warnings = afe("map m.onnx --mapping typos.yaml").err
    assert "typos.yaml:3: no layer is named haed" in warnings
    assert "typos.yaml:1: ignoring KK" in warnings


def test_a_repeated_entry_and_a_misspelt_hint_are_warned_of(afe):
    Path("twice.yaml").write_text(FIXED + "  spatial_mapping_hint: {D3: [OXX]}\n- name: default\n")
    warnings = afe("map m.onnx --mapping twice.yaml").err
    assert "twice.yaml:4: ignoring this entry: twice.yaml:1 is also named default" in warnings
    assert "twice.yaml:1: ignoring OXX" in warnings


def test_a_long_name_goes_last_and_whole(afe):
    name = "model/conv2d/BiasAdd;" * 5
    onnx.save(small_model(name), "long.onnx")
    header, first, *_ = afe("map long.onnx --mapping fixed.yaml").out.splitlines()
    assert first[header.index("layer") :] == name
    assert header.index("cycles") < 80


@pytest.mark.slow
def test_an_ascii_locale():
    onnx.save(small_model("Zoë/卷积"), "named.onnx")
    Path("named.yaml").write_text(MLSOC.replace("name: mlsoc", "name: Zoë"), "utf-8")
    line = "map named.onnx --target named.yaml --mapping fixed.yaml --nest * --save saved.yaml --csv saved.csv"
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-m", "afe", *line.split()], env=plain)
    assert rb"On Zo\xeb, Zo\xeb/\u5377\u79ef" in printed
    assert "Zoë/卷积" in read_mapping_file("saved.yaml").requests
    assert "Zoë" in Path("saved.csv").read_text("utf-8")


def test_operands_can_swap_roles(afe):
    Path("swap.yaml").write_text(FIXED + "  memory_operand_links: {O: O, I: I2, W: I1}\n")
    afe("map m.onnx --mapping swap.yaml --save saved.yaml")
    assert "weight_registers" in map_model("m.onnx", mapping="saved.yaml").layers[0].temporal.boundaries["I"]


def test_a_layer_that_fits_nowhere_leaves_the_others_reported(afe):
    printed = afe("map m.onnx --target cramped.yaml --mapping fixed.yaml --json", 1)
    report = json.loads(printed.out)
    assert (report["latency_cycles"], report["layers"][0]["latency_cycles"] > 0) == (None, True)
    assert f"needs at least {8 * (16 + 480 + 480 * 16):,} bits" in report["layers"][1]["error"]
    assert "in dram (cramped.yaml:" in printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target host", "host has no accelerator"),
        ("--mapping fixed.yaml --save fixed.yaml", "would be lost"),
        ("--target mlsoc --target slow.yaml --save m.yaml", "one target"),
        ("--mapping fixed.yaml --mapping fixed.yaml", "2 mapping files do not suit 1 targets"),
        ("--plot plot.xyz", "must end in .png"),
        ("--mapping-type even", "only the loma engine"),
        ("--mapping fixed.yaml --nest tail", "no layer is named tail; there are stem, head"),
        ("--mapping fixed.yaml --csv .", "not an ordinary file"),
    ],
)
def test_bad_options(afe, options, message):
    assert message in afe(f"map m.onnx {options}", 1).err
    assert Path("fixed.yaml").read_text() == FIXED


def test_several_targets_are_compared(afe):
    targets = "--target mlsoc --target slow.yaml --target cramped.yaml"
    lines = afe(f"map m.onnx {targets} --mapping fixed.yaml --csv a.csv --plot a.svg", 1).out.splitlines()
    assert [line.rsplit("  ", 1)[-1] for line in lines[1:4:2]] == ["Pareto front", "1 of 2 layers not mapped"]
    assert "Pareto" not in lines[2]
    fast, slow, cramped = csv.DictReader(Path("a.csv").read_text().splitlines())
    assert (slow["target"], cramped["target"], cramped["energy_pj"]) == ("'=slow$", "mlsoc (3: cramped.yaml)", "")
    assert float(fast["latency_cycles"]) == map_model("m.onnx", mapping="fixed.yaml").latency_cycles
    assert float(slow["latency_cycles"]) > float(fast["latency_cycles"])
    assert "=slow$" in Path("a.svg").read_text()


def sweep_with(executor):
    results = sweep("m.onnx", ["mlsoc", "slow.yaml", "cramped.yaml"], ["fixed.yaml"], executor=executor)
    return [(result.target, result.layers) for result in results]


def test_a_sweep_on_threads():
    with ThreadPoolExecutor(2) as executor:
        assert sweep_with(executor) == sweep_with(None)


@pytest.mark.slow
def test_a_sweep_on_dask():
    import distributed

    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, distributed.Client(cluster) as client:
        assert sweep_with(client.get_executor()) == sweep_with(None)


def test_targets_lists_describes_and_checks(afe):
    assert {"avx2", "cortex-a65", "gemmini", "host"} <= {line.split()[0] for line in afe("targets").out.splitlines()}
    assert "25,165,824" in afe("targets slow.yaml").out
    assert json.loads(afe("targets cortex-a65 --json").out)[0]["cpu"]["isa"] == "neon-dot"
    assert "memories" in json.loads(afe("targets --schema").out)["properties"]
    assert afe("targets --source mlsoc").out == MLSOC
    assert "fixed.yaml:1: expected a map" in afe("targets fixed.yaml", 1).err


def test_zigzags_mapping_files_load():
    for path in sorted(shared_path("zigzag", "mapping").glob("*.yaml")):
        name = {"default": "tpu_like", "tpu_like_mixed": "tpu_like", "meta_prototype_like": "meta_prototype"}
        hardware = shared_path("zigzag", "hardware", f"{name.get(path.stem, path.stem)}.yaml")
        assert not map_model("m.onnx", hardware, path, Options("energy", "zigzag")).unmapped, path.name


def test_resnet18_gets_zigzags_totals():
    expected = json.loads(shared_path("zigzag", "end_to_end_resnet18_tpu_like.json").read_text())
    hardware, mapping = (shared_path("zigzag", kind, "tpu_like.yaml") for kind in ("hardware", "mapping"))
    result = map_model(model_path("resnet18"), hardware, mapping, Options("latency", "zigzag", "loma"))
    assert (result.energy_pj, result.latency_cycles) == pytest.approx(
        (expected["energy"], expected["latency"]), rel=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "hardware"), [("resnet18", "eyeriss_like"), ("efficientnet-lite0", "tpu_like"), ("minilm", "gemm_l1_l3")]
)
def test_real_models_map(name, hardware):
    shapes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128)) if name == "minilm" else None
    result = map_model(model_path(name), shared_path("zigzag", "hardware", f"{hardware}.yaml"), shapes=shapes)
    products = [x for x in result.mapped if x.layer.operator != "Pooling"]
    assert len(products) + len(result.off_mla) == {"resnet18": 21, "efficientnet-lite0": 50, "minilm": 48}[name]
    assert 0.1 < result.utilisation <= 1
