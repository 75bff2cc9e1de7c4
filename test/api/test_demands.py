"""What the profile and the report count for a kernel. No test judges a time."""

import json

import numpy as np
import onnx
import pytest

import afe
from afe.api.inspection import shares
from afe.api.inspection.demands import Analyst
from afe.errors import BuildError
from afe.runtime.interpreter import package_module
from afe.tools.afe import main
from support.networks import network
from support.pipeline import module_after

PRODUCT = "g (float[n, 64] x) => (float[n, 32] y) { y = MatMul (x, w) }"


def analyse(model, target="avx2"):
    """The one launch's demand, and its estimated cycles."""
    analyst = Analyst(module_after("map-loops", model, target), {})
    ((op, demand),) = analyst.demands.items()
    return demand, analyst.cycles(op)


@pytest.mark.parametrize(
    ("inputs", "node"),
    [("int64[16] i", "Gather (w, i)"), ("int64[16, 1] i", "GatherND (w, i)")],
)
def test_a_gather_costs_its_rows_and_not_its_table(inputs, node):
    graph = f"g ({inputs}) => (float[16, 64] y) {{ y = {node} }}"
    (small, small_cycles), (large, large_cycles) = (analyse(network(graph, w=(rows, 64))) for rows in (100, 10_000))
    assert small.weight_bytes == large.weight_bytes == 16 * 64 * 4
    assert small_cycles == large_cycles < 16 * 64 * 4


def test_a_column_costs_a_cache_line_for_each_element():
    def cycles(columns):
        graph = (
            f"g (float[100000, {columns}] x) => (float[100000] y) <int64 i = {{1}}> {{ y = Gather <axis = 1> (x, i) }}"
        )
        return analyse(network(graph))[1]

    assert cycles(2) * 3 < cycles(16) == pytest.approx(cycles(64))


def test_winograds_kernels_count_their_fewer_multiplications():
    graph = "g (float[1, 64, 24, 24] x) => (float[1, 64, 24, 24] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w) }"
    analyst = Analyst(module_after("map-loops", network(graph, w=(64, 64, 3, 3)), "avx2"), {})
    direct = 24 * 24 * 64 * 64 * 9
    multiply_adds = sum(demand.multiply_adds for demand in analyst.demands.values()) * 8
    assert direct / 4 < multiply_adds < direct / 2  # F(4, 3) multiplies a quarter as often.


def test_a_profile_counts_the_sizes_of_its_run(tmp_path, capsys):
    onnx.save(network(PRODUCT, w=(64, 32)), tmp_path / "m.onnx")
    model = afe.compile(tmp_path / "m.onnx", dims={"n": (1, 500)})
    (demand,) = Analyst(package_module(model.package), {"n": 24}).demands.values()
    assert (demand.operations, demand.weight_bytes, demand.tensor_bytes) == (2 * 24 * 64 * 32, 64 * 32 * 4, 24 * 96 * 4)

    model.save(tmp_path / "package")
    np.save(tmp_path / "x.npy", np.ones((24, 64), np.float32))
    assert main(["run", str(tmp_path / "package"), "-i", str(tmp_path / "x.npy"), "--profile", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    (launch,), peaks = printed["profile"], printed["peaks"]
    assert launch["arithmetic_share"] == pytest.approx(24 * 64 * 32 / launch["seconds"] / peaks["multiply_adds"])
    assert launch["bandwidth_share"] == pytest.approx(
        (64 * 32 + 24 * 96) * 4 / launch["seconds"] / peaks["bytes"]["L1"]
    )


def test_a_profile_without_a_compiler_still_has_its_times(monkeypatch):
    def refuse(*arguments):
        raise BuildError("found no C compiler")

    model = afe.compile(network(PRODUCT.replace("[n,", "[4,"), w=(64, 32)))
    monkeypatch.setattr(shares, "time_probes", refuse)
    profile = shares.profile_with_bounds(model, {"x": np.ones((4, 64), np.float32)})
    assert (len(profile.timings), profile.bounds) == (1, [None])
    assert "found no C compiler" in profile.note
