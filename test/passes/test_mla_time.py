"""The simulator, which sees only commands, against the cost model, which sees only mappings."""

import numpy as np
import pytest

import afe
from afe.api.inspection.estimates import counted_estimates
from afe.runtime.interpreter import interpret
from support.mla import StageBuilder
from support.timing import npu_with, weights_stay

FIELDS = {
    "slow host": {"top": {"commands": {"issue_cycles": 300, "conv_issue_cycles": 900, "start_cycles": 2000}}},
    "latency": {"dram": {"latency": 900}, "sram": {"latency": 9}},
    "bursts": {"dram": {"burst_size": 128, "read_burst_cycles": 9, "write_burst_cycles": 14, "joins_rows": False}},
    "preload": weights_stay(preload_cycles=40),
    "instructions": weights_stay(instruction_pixels=4, instruction_cycles=9),
    "narrow multipliers": {"array": {"input_precision": [4, 4]}},
    "free": {"array": {"dataflow": {"wiring": "free"}, "input_precision": [8, 4]}},
}


def cycles_on(target):
    """The estimated and the simulated cycles of each layer of a small network."""
    build = StageBuilder(0)
    first = build.layer(build.argument((1, 14, 14, 12)), 24, 1)
    module = build.module([build.layer(build.layer(first, 8), 24, 1, residual=first)], target)
    expected = interpret(module, build.inputs)
    model = afe.compile(module, target, fuse_layers=False)  # Fusion would avoid the transfers that the fields slow.
    np.testing.assert_array_equal(model.run(build.feeds), expected)
    rows = [row for row in counted_estimates(model, build.feeds) if row.is_step]
    return np.array([(row.cycles, row.counted_cycles) for row in rows]).T


@pytest.fixture(scope="module")
def plain_cycles(tmp_path_factory):
    return cycles_on(npu_with(tmp_path_factory.mktemp("plain")))


def test_they_agree_on_a_silent_target(plain_cycles):
    np.testing.assert_allclose(*plain_cycles, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELDS)
def test_both_obey_each_field(name, plain_cycles, tmp_path):
    estimated, simulated = cycles_on(npu_with(tmp_path, **FIELDS[name]))
    np.testing.assert_allclose(estimated, simulated, rtol=0.15)
    assert simulated.sum() > 1.25 * plain_cycles[1].sum()
