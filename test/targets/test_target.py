import codecs
import json
import subprocess
import sys

import jsonschema
import pytest
import yaml

from afe.errors import TargetError
from afe.targets import host
from afe.targets.cpu import INSTRUCTION_SETS
from afe.targets.schema import json_schema
from afe.targets.target import BUNDLED, SCHEMA, Target, bundled_targets, load_target
from support import shared_path

TINY = """\
name: tiny
operational_array:
  dimensions: [D1, D2]
  sizes: [4, 4]
  unit_energy: 0.1
memories:
  sram:
    size: 65536
    r_cost: 2
    w_cost: 3
    operands: [I1, I2, O]
    served_dimensions: [D1, D2]
    ports:
      - name: rw_port_1
        type: read_write
        bandwidth_min: 8
        bandwidth_max: 64
        allocation:
          - I1, tl
          - I2, tl
          - O, fl
"""


@pytest.fixture
def load(tmp_path):
    def load(contents):
        path = tmp_path / "hw.yaml"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return load_target(path)

    return load


@pytest.mark.parametrize("name", bundled_targets())
def test_bundled_targets_are_valid_files_and_survive_as_text(name):
    target = load_target(name)
    assert target.name == name
    assert load_target(BUNDLED / f"{name}.yaml") == target
    assert target.to_text().isascii()
    assert Target.from_text(target.to_text()).to_text() == target.to_text()
    jsonschema.validate(yaml.safe_load((BUNDLED / f"{name}.yaml").read_text()), json.loads(SCHEMA.read_text()))


def test_a_processor_alone_loads_without_the_validator():
    code = "import sys, afe.targets.target as t; t.load_target('host'); sys.exit('pydantic' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_zigzags_files_load_and_meet_the_schema():
    paths = sorted(shared_path("zigzag", "hardware").glob("*.yaml"))
    assert len(paths) == 8
    for path in paths:
        target = load_target(path)
        assert target.accelerator.memories
        assert target.cpu == host.host_cpu()
        jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(SCHEMA.read_text()))


def test_the_shipped_schema_is_current():
    shipped = json.loads(SCHEMA.read_text())
    assert shipped == json.loads(json_schema()), "run python -m afe.targets.schema > targets/target.schema.json"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(TINY.replace("r_cost", "rcost")), shipped)


def test_text_keeps_the_lines_for_messages(load):
    accelerator = Target.from_text(load(TINY).to_text()).accelerator
    assert accelerator.cite(accelerator.memory("sram")) == "sram (hw.yaml:7)"


@pytest.mark.parametrize("text", ["", "[]", '{"name": "x"}', '{"name": "x", "cpu": {"isa": "z80"}}'])
def test_damaged_text(text):
    with pytest.raises(TargetError, match="the stored target is damaged"):
        Target.from_text(text)


def test_a_cpu_section(load):
    cpu = load("name: board\ncpu: {isa: neon, l2_bytes: 1048576}").cpu
    assert (cpu.isa.name, cpu.l1_bytes, cpu.l2_bytes) == ("neon", 32768, 1048576)


@pytest.mark.parametrize(
    "contents",
    [
        TINY.replace("\n", "\r\n"),
        TINY.replace("\n", " \t\n"),
        TINY.replace("  ", "\xa0\xa0"),
        TINY.replace("65536", "6.5536e4").replace("0.1", "1e-1"),
        TINY.replace("65536", "'65536'").replace("I1, tl", "I1,tl"),
        TINY.replace("65536", "065536").replace("bandwidth_max: 64", "bandwidth_max: 064"),
        TINY.replace("    size:", "    size: 1\n    size:"),
        codecs.BOM_UTF8 + TINY.encode(),
        TINY.encode("utf-16"),
        f"# 0.1 \xb5J\n{TINY}".encode("cp1252"),
        f"---\n{TINY}...\n",
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it(load, contents):
    assert load(contents) == load(TINY)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size: 65536", "size: 8KB", r"hw.yaml:8: memories.sram.size: expected a valid integer, not '8KB'"),
        ("size: 65536", "size: 0", r":8: memories.sram.size: expected greater than or equal to 1, not 0"),
        ("size: 65536", "size: yes", r":8: memories.sram.size: expected a number, not true"),
        ("    size: 65536\n", "", r":7: memories.sram.size: this is required"),
        ("r_cost", "rcost", r":9: memories.sram.rcost: unknown key; did you mean r_cost\?"),
        ("r_cost: 2", "r_cost: .nan", r":9: memories.sram.r_cost: expected a finite number"),
        ("r_cost: 2", "r_cost: null", r":9: memories.sram.r_cost: .*CACTI"),
        ("r_cost: 2", "auto_cost_extraction: true", r":9: memories.sram.auto_cost_extraction: afe does not run CACTI"),
        ("unit_energy: 0.1", "is_imc: true", r":5: operational_array.is_imc: afe does not model in-memory computing"),
        ("[4, 4]", "[4]", r":4: operational_array.sizes: expected 2 sizes"),
        ("d_dimensions: [D1, D2]", "d_dimensions: [D3]", r":12: .*served_dimensions\[0\]: expected one of D1, D2"),
        ("type: read_write", "type: read", r":21: .*ports\[0\].allocation\[2\]: fl needs a write or read_write port"),
        ("bandwidth_min: 8", "bandwidth_min: 80", r":16: .*bandwidth_min: expected at most bandwidth_max, 64"),
        ("I2, tl", "W, tl", r":20: .*allocation\[1\]: expected an operand \(I1, I2, O\)"),
        ("          - I2, tl\n", "", r':13: memories.sram.ports: no port carries "I2, tl"'),
        ("[I1, I2, O]", "[I1, O]", r":6: memories: no memory holds I2"),
        ("name: tiny", "name: tiny\nformat: 2\nnovelty: 1", r":2: format: this afe reads format 1, not 2"),
        ("name: tiny", "name: tiny\ncpu: {isa: sse}", r":2: cpu.isa: expected one of host, "),
        ("  sizes", "\tsizes", r":4: not valid YAML: .*spaces, not tabs"),
        ("name: tiny", "name: !!python/name:os.getcwd", r":1: not valid YAML"),
        (TINY, "", r":1: the file is empty"),
        (TINY, "- name: default", r":1: expected a map"),
        (TINY, "a: &a [*a]", r"an alias contains itself"),
        (TINY, "- " * 5000, r"nest more than 32 deep"),
    ],
    ids=range(24),
)
def test_errors_give_the_line_the_key_and_what_was_expected(load, old, new, message):
    with pytest.raises(TargetError, match=message):
        load(TINY.replace(old, new))


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_a_file_that_expands_is_refused(load, form):
    levels = [f"a{n + 1}: &a{n + 1} {form.format(', '.join([f'*a{n}'] * 9))}" for n in range(12)]
    with pytest.raises(TargetError, match="expands to more than 500,000 values"):
        load("\n".join(["a0: &a0 {x: 1}", *levels]))


def test_what_is_no_target(tmp_path):
    with pytest.raises(TargetError, match=r"there is no target mlsok; give a YAML file, or .*mlsoc"):
        load_target("mlsok")
    with pytest.raises(TargetError, match="cannot read"):
        load_target(tmp_path)


def test_the_host_runs_its_own_instruction_set_and_no_foreign_one():
    assert host.missing_features(host.host_cpu().isa) == []
    assert [host.missing_features(INSTRUCTION_SETS[name]) for name in ("avx2", "neon")].count([]) <= 1


def test_linux_is_read_rightly(tmp_path):
    assert host.linux_features("processor\t: 0\nFeatures\t: fp asimd asimddp\n") == {"fp", "asimd", "asimddp"}
    assert host.linux_features("vmx flags\t: ept\nflags\t\t: fma avx2\n") == {"fma", "avx2"}
    for index, fields in enumerate([("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "2M")]):
        (tmp_path / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size"), fields, strict=True):
            (tmp_path / f"index{index}" / name).write_text(f"{value}\n")
    (tmp_path / "index3").mkdir()
    assert host.linux_caches(tmp_path) == {1: 48 << 10, 2: 2 << 20}
