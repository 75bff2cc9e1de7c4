"""The `zigzag` setting against the figures that ZigZag 3.10.0 itself gave."""

from math import prod

import pytest

from afe.errors import MappingError
from afe.mapping import LomaEngine, Options, Request, evaluate, map_layer
from afe.mapping.accelerator.spatial import reduce_spatial
from support.zigzag import hardware, layer_of, mapping_of, rows

BUGS = ("k206", "pin_dims", "pin_size")
"""The rows that record a bug of ZigZag's."""

REFERENCE = rows("reference.jsonl")
BEYOND = rows("beyond_lpf6.jsonl")
SOUND = [row for name, row in REFERENCE.items() if not any(bug in name for bug in BUGS)]
ACCELERATORS = sorted({row["accelerator"] for row in SOUND})


def close(expected):
    return pytest.approx(expected, rel=1e-9)


def solved(accelerator):
    return [row for row in SOUND if row["accelerator"] == accelerator and "error" not in row]


def recorded(row):
    return [*row["best"].values(), *row["random"], *row["random_unlimited"]]


def search(row, **options):
    pins = tuple((loop, None if size == "*" else size) for loop, size in row["temporal_constraint"] or ())
    request = Request(row["spatial_requested"], pins=pins)
    return map_layer(layer_of(row), hardware(row["accelerator"]), Options(cost_model="zigzag", **options), request)


def engine(row):
    return LomaEngine(
        accelerator=hardware(row["accelerator"]),
        layer=layer_of(row),
        spatial_mapping=row["spatial_mapping"],
        mapping_type=row["mapping_type"],
        loma_lpf_limit=row["lpf_limit"],
        cost_model_name="zigzag",
    )


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_every_recorded_mapping_costs_the_same(accelerator):
    for row in solved(accelerator):
        beyond = [BEYOND[row["id"]][key] for key in ("min_energy", "low_latency")] if row["id"] in BEYOND else []
        for expected in recorded(row) + beyond:
            mapping = mapping_of(row, expected)
            cost = evaluate(layer_of(row), hardware(accelerator), row["spatial_mapping"], mapping, "zigzag")
            assert cost.energy == close(expected["energy"]["total"]), row["id"]
            parts = [expected["latency"][key] for key in ("total", "stall", "onload", "offload", "systolic_drain")]
            assert [cost.cycles, cost.stall, cost.onload, cost.offload, cost.drain] == close(parts), row["id"]
            assert {(x.operand, x.memory, x.direction): x.accesses for x in cost.traffic if x.accesses} == {
                (operand, memory, direction): words
                for operand, memories in row["memory_levels"].items()
                for memory, accesses in zip(memories, expected["word_accesses"][operand], strict=True)
                for direction, words in accesses.items()
                if words
            }, row["id"]
            doubled = {x: [b.double_buffered for b in cost.buffers if b.operand == x] for x in mapping.boundaries}
            assert doubled == expected["double_buffered"], row["id"]


def test_requests_are_reduced_alike():
    for row in REFERENCE.values():
        layer = layer_of(row)
        reduced = reduce_spatial(row["spatial_requested"], layer, hardware(row["accelerator"]), layer.sum_bits)
        expected = {axis: {x: n for x, n in loops.items() if n > 1} for axis, loops in row["spatial_mapping"].items()}
        assert reduced == expected, row["id"]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_loma_makes_the_same_mappings(accelerator):
    for row in solved(accelerator):
        if row["temporal_constraint"] or not row["temporal_loop_sizes"] or row["lpf_limit"] > 7:
            continue
        loma = engine(row)
        assert loma.temporal_loop_dim_size == row["temporal_loop_sizes"]
        assert sorted(loma.lpfs) == list(map(tuple, row["lpfs"]))
        assert loma.nb_permutations == row["nb_permutations"]
        made = {mapping.loops: mapping for mapping in loma.run()}
        assert len(made) == row["nb_evaluated"], row["id"]
        for expected in (*row["best"].values(), *row["random"]):
            merged = mapping_of(row, expected, "allocation_merged")
            assert made[merged.loops] == merged, row["id"]


@pytest.mark.parametrize(
    "objective", ["latency", *(pytest.param(name, marks=pytest.mark.slow) for name in ("energy", "edp"))]
)
def test_loma_finds_the_same_best(objective):
    for row in (row for row in SOUND if "error" not in row):
        options = {"lpf_limit": row["lpf_limit"], "mapping_type": row["mapping_type"]}
        cost, best = search(row, objective=objective, engine="loma", **options).cost, row["best"][objective]
        energy, cycles = best["energy"]["total"], best["latency"]["total"]
        if objective == "edp":
            assert cost.energy * cost.cycles == close(energy * cycles), row["id"]
        else:
            assert (cost.energy, cost.cycles) == close((energy, cycles)), row["id"]


def test_where_zigzag_finds_nothing_the_memory_is_named():
    for row in (row for row in SOUND if "error" in row):
        with pytest.raises(MappingError, match=r"needs at least [\d,]+ bits .* in (l1|rf_2B) \(\w+\.yaml:\d+\)"):
            search(row)


def test_the_energy_search_is_exact():
    assert len(BEYOND) == 75
    for name, row in BEYOND.items():
        found = search(REFERENCE[name], objective="energy")
        assert (found.cost.energy, found.gap) == (close(row["min_energy"]["energy"]["total"]), 0), name


@pytest.mark.slow
def test_the_latency_search_beats_loma_always_and_a_hill_climb_on_average():
    ratios = []
    for name, row in BEYOND.items():
        found, climbed = search(REFERENCE[name]), row["low_latency"]["latency"]["total"]
        assert found.cost.cycles <= REFERENCE[name]["best"]["latency"]["latency"]["total"] * (1 + 1e-9), name
        assert found.cost.cycles / (1 + found.gap) <= climbed * (1 + 1e-8), f"{name}: the bound is no bound"
        ratios.append(found.cost.cycles / climbed)
    assert prod(ratios) <= 1


@pytest.mark.slow
def test_the_edp_search_is_never_worse_than_loma():
    for name in BEYOND:
        cost, best = search(REFERENCE[name], objective="edp").cost, REFERENCE[name]["best"]["edp"]
        assert cost.energy * cost.cycles <= best["energy"]["total"] * best["latency"]["total"] * (1 + 1e-9), name


def test_rounding_adds_no_iteration():
    row = REFERENCE["eyeriss_like/k206/uneven/lpf6"]
    assert row["temporal_loop_sizes"]["K"] == 16
    assert engine(row).temporal_loop_dim_size["K"] == 15


@pytest.mark.parametrize("engine", ["loma", "auto"])
@pytest.mark.parametrize(("name", "inner"), [("pin_dims", "C"), ("pin_size", "OX")])
def test_pins_after_the_gap_are_outermost(name, inner, engine):
    loops = search(REFERENCE[f"tpu_like/r18_down/uneven/lpf6/{name}"], engine=engine).temporal.loops
    assert (loops[0][0], loops[-1][0]) == (inner, "K")
