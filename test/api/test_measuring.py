"""Fitting the processor's costs. No test judges a time."""

import pytest

from afe.api.measuring import fit
from afe.targets.cpu import INSTRUCTION_SETS, Cpu
from afe.targets.host import host_cpu
from afe.targets.target import load_target
from afe.tools.afe import main

L1, L2, L3 = 32 << 10, 1 << 20, 8 << 20
HERTZ = 2e9


def imaginary_cycles(function, size, tiles):
    """A processor with one multiplier, which fills its caches at 32, 8 and 2 bytes a cycle."""
    loading = 0 if size <= L1 else 1 / 32 if size <= L2 else 1 / 8 if size <= L3 else 1 / 2
    arithmetic = tiles / 4
    return {
        "cycles": 1,
        "independent_multiply_adds": 1.08,
        "dependent_multiply_adds": 5.1,
        "divisions": 14,
        "reads": loading,
        "streamed_reads": loading * 0.8,
        "round_trips": 1 / 16 + 2 * loading,
        "thin_products": 1 / 64 + loading / 2,
        "plain_products": arithmetic + 0.75 * loading * 0.8,
        "prefetching_products": arithmetic + 0.25 * loading * 0.8,
    }[function]


def test_the_fit_finds_an_imaginary_processors_figures():
    cpu = Cpu(INSTRUCTION_SETS["avx2"], L1, L2)
    costs = fit.fit_costs(cpu, lambda probes: {probe: imaginary_cycles(*probe) / HERTZ for probe in probes})
    assert costs == {
        "ports": 1,
        "latency_cycles": 5,
        "div_slots": 14,
        "l1_bytes_per_cycle": 32,
        "l2_bytes_per_cycle": 8,
        "memory_bytes_per_cycle": 2.5,
        "l3_size": 8,
        "resident_cycles_per_byte": 0.062,
        "l2_cycles_per_byte": 0.062,
        "l3_cycles_per_byte": 0.25,
        "memory_cycles_per_byte": 1,
        "product_l1_bytes_per_cycle": 21,
        "memory_exposed_share": 0.75,
        "overlap_exposed_share": 0.25,
    }


def test_measuring_writes_a_target_for_this_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "TURNS", 1)
    monkeypatch.setattr(fit, "MEMORY_BYTES", 8 << 20)
    assert main(["targets", "--measure", str(tmp_path / "mine.yaml")]) == 0
    cpu, host = load_target(tmp_path / "mine.yaml").cpu, host_cpu()
    assert (cpu.isa, cpu.l1_bytes, cpu.l2_bytes) == (host.isa, host.l1_bytes, host.l2_bytes)
    assert cpu.costs != host.costs


@pytest.mark.parametrize(("words", "message"), [(["."], "not an ordinary file"), (["a.yaml", "avx2"], "no target")])
def test_what_cannot_be_measured_or_written_is_refused(words, message, capsys):
    assert main(["targets", "--measure", *words]) != 0
    assert message in capsys.readouterr().err
