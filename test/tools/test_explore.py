"""`afe explore`, as a user runs it."""

import csv
import json
from pathlib import Path

import onnx
import pytest

from afe.api.explore import prices
from afe.api.mapper import map_model
from afe.targets.target import BUNDLED, load_target, target_document
from afe.targets.variation import Variation, variant
from afe.tools.afe import main
from support.networks import network

MLSOC = (BUNDLED / "mlsoc.yaml").read_text()
ARRAYS = "sizes=4x4x1x1,16x16x1x1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, width in (("a", 32), ("b", 48)):
        onnx.save(network(f"g (float[8, 64] x) => (float[8, {width}] y) {{ y = MatMul (x, w) }}", w=(64, width)), name)
    Path("npu.yaml").write_text(MLSOC)


@pytest.fixture
def explore(capsys):
    def run(*vary, models=("a",), options=("--jobs", "1"), status=0):
        varied = [word for text in vary for word in ("--vary", text)]
        assert main(["explore", *models, "--target", "npu.yaml", "-o", "out", "--json", *varied, *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.mark.slow
def test_the_fronts_files_have_the_prices_that_afe_map_gives_them(explore):
    points = explore(ARRAYS, "clock_mhz=100,400", models=("a", "b"))["points"]
    assert [point["pareto"] for point in points] == [False, True, False, True]  # a slower clock buys nothing
    for point in points[1::2]:
        assert load_target(point["target_file"]).accelerator.clock_mhz == 400
        mapped = [map_model(model, point["target_file"]) for model in ("a", "b")]
        assert point["latency_cycles"] == sum(result.latency_cycles for result in mapped)
        assert point["energy_pj"] == sum(result.energy_pj for result in mapped)
    with Path("out/points.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["b cycles"]) for row in rows] == [point["models"][1]["cycles"] for point in points]
    assert Path("out/front.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("afe.api.explore.designs.can_plot", lambda: False)


@pytest.mark.usefixtures("no_plot")
def test_an_interrupted_run_resumes_and_an_edited_file_stays(explore, monkeypatch):
    real, priced = prices.price, []

    def interrupted(task):
        priced.append(task)
        if len(priced) == 2:
            raise KeyboardInterrupt
        return real(task)

    monkeypatch.setattr(prices, "price", interrupted)
    explore(ARRAYS, status=130)
    result = explore(ARRAYS)
    assert (result["reused"], len(priced)) == (1, 3)

    edited, stale = (Path(point["target_file"]) for point in result["points"])
    edited.write_text("mine")
    explore("sizes=4x4x1x1")
    assert edited.read_text() == "mine"
    assert not stale.exists()


@pytest.mark.usefixtures("no_plot")
def test_designs_that_fail_are_reported_and_the_rest_are_priced(explore):
    invalid, cramped, good = explore("dram.size=-1,64,1000000")["points"]
    assert "memories.dram.size" in invalid["error"]
    assert "dram" in cramped["error"]
    assert (cramped["latency_cycles"], good["error"], good["pareto"]) == (None, None, True)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["size=1,2"], "give one of memories."),
        (["dram.sise=1"], "sise"),
        (["sizes.9=1"], "there is no 9"),
        (["sizes"], "expected a field and its values"),
        (["dram.size=1,,2"], "extra comma"),
        (["dram.size={"], "not a YAML value"),
        (["dram.size/dram.area=1"], "one value for each field"),
        (["sizes=1x1x1x1", "sizes.0=2"], "varied twice"),
        ([f"{field}={','.join(map(str, range(101)))}" for field in ("dram.size", "clock_mhz")], "--budget"),
    ],
)
def test_a_bad_variation_is_explained(explore, vary, message):
    assert message in explore(*vary, status=1)


def test_a_file_of_the_users_is_not_written_over(explore):
    Path("out").mkdir()
    Path("out/points.csv").write_text("mine")
    assert "would be lost" in explore(ARRAYS, status=1)


def test_a_variant_changes_one_place_though_aliases_share_it():
    Path("t.yaml").write_text("a: &x {ports: [{name: p, width: 1}], area: 1}\nb: *x")
    document = target_document("t.yaml")
    varied = variant(document, [Variation.parse("a.ports.p.width/a.area=2/[1, 2],3/1e3", document)], [1])
    assert varied.data == {"a": {"ports": [{"name": "p", "width": 3}], "area": 1000}, "b": document.data["a"]}
    assert document.data["a"] == {"ports": [{"name": "p", "width": 1}], "area": 1}


@pytest.mark.slow
def test_processes_and_a_cluster_give_the_same_prices(explore):
    import distributed

    vary = ARRAYS, "dram.size=64,1000000"
    here = explore(*vary, options=("--jobs", "2"))
    Path("out").rename("first")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        assert explore(*vary, options=("--scheduler", cluster.scheduler_address)) == here
