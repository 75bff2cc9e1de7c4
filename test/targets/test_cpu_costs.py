"""A target's processor as data: its costs, and its instructions."""

import re
from dataclasses import fields, replace

import pytest

from afe.errors import TargetError
from afe.targets.cpu import DOT_PRODUCTS
from afe.targets.cpu_costs import CpuCosts
from afe.targets.cpu_families import FAMILIES, family_of
from afe.targets.host import host_family
from afe.targets.target import Target, load_target
from support import ROOT


@pytest.fixture
def load(tmp_path):
    def load(costs):
        (tmp_path / "t.yaml").write_text(f"name: t\ncpu:\n  isa: neon\n  costs: {costs}\n")
        return load_target(tmp_path / "t.yaml")

    return load


def sources(*folders):
    return {path: path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py")}


def test_changed_costs_travel_with_the_target_and_the_others_keep_their_defaults(load):
    target = load("{ports: 1, threads: 4, memory_bytes_per_cycle: 1.5}")
    assert target.cpu.costs == CpuCosts(ports=1, threads=4, memory_bytes_per_cycle=1.5)
    assert Target.from_text(target.to_text()) == target
    assert "costs" not in load("{ports: 2}").to_text()


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ("{port: 1}", "t.yaml:4: cpu.costs.port: unknown key; did you mean ports?"),
        ("{ports: 0}", "t.yaml:4: cpu.costs.ports: expected greater than"),
        ("{ports: .inf}", "t.yaml:4: cpu.costs.ports: expected"),
        ("{ports: true}", "expected a number, not true"),
        ("{threads: 1.5}", "t.yaml:4: cpu.costs.threads: expected"),
        ("{threads: 10000000000}", "t.yaml:4: cpu.costs.threads: expected less than"),
    ],
)
def test_a_bad_cost_is_named_with_its_line(load, costs, message):
    with pytest.raises(TargetError, match=re.escape(message)):
        load(costs)


@pytest.mark.parametrize("damage", ['"ports":0', '"port":1', '"threads":1.5', '"ports":"2"'])
def test_damaged_costs_in_stored_text_are_refused(load, damage):
    text = load("{l1_ways: 4}").to_text().replace('"l1_ways":4', damage)
    with pytest.raises(TargetError, match="the stored target is damaged"):
        Target.from_text(text)


def test_a_file_changes_the_costs_of_its_family(tmp_path):
    (path := tmp_path / "t.yaml").write_text("name: t\ncpu: {isa: avx512, family: icelake, costs: {ports: 1}}\n")
    assert load_target(path).cpu.costs == replace(FAMILIES["icelake"].costs, ports=1)
    path.write_text("name: t\ncpu: {isa: avx512}\n")
    assert load_target(path).cpu.costs == CpuCosts()
    path.write_text("name: t\ncpu: {family: zen3}\n")
    assert load_target(path).cpu.costs == CpuCosts()
    path.write_text("name: t\ncpu: {family: zen}\n")
    with pytest.raises(TargetError, match=r"t.yaml:2: cpu.family: expected one of zen3, icelake, not 'zen'"):
        load_target(path)


@pytest.mark.parametrize(
    ("vendor", "features", "family"),
    [
        ("GenuineIntel", "avx2 avx512f", "icelake"),
        ("GenuineIntel", "avx2", "zen3"),
        ("AuthenticAMD", "avx2 avx512f", "zen3"),
        ("", "asimd", "zen3"),
    ],
)
def test_a_processor_has_the_family_of_its_maker_and_features(vendor, features, family):
    assert family_of(vendor, features.split()) == family


def test_the_host_has_its_familys_costs():
    assert load_target("host").cpu.costs == FAMILIES[host_family()].costs


def test_every_cost_is_read():
    text = "".join(sources("mapping/cpu", "targets").values())
    assert [field.name for field in fields(CpuCosts) if not re.search(rf"(costs|self)\.{field.name}\b", text)] == []


def test_no_pass_or_mapper_names_an_instruction():
    named = [
        (path.name, name)
        for path, text in sources("passes", "mapping").items()
        for name in DOT_PRODUCTS
        if name in text
    ]
    assert named == []
