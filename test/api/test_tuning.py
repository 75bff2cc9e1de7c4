import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import afe
from afe.api import tuning
from support import assert_close

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((48, 96), np.float32)
X = RANDOM.standard_normal((60, 48), np.float32)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("AFE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "TRIED", 3)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (60, size)) for name, size in (("x", 48), ("y", 96)))
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return helper.make_model(helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(WEIGHTS, "w")]))


def kernels(compiled):
    return [call.kernel for call in compiled.manifest.calls]


def test_the_quickest_mapping_is_used_and_remembered(model, monkeypatch):
    measure, asked = tuning.measure, []

    def last_is_quickest(kernel, mappings, build):
        asked.append(seconds := measure(kernel, mappings, build))
        return [*(1.0 for _ in seconds[1:]), 0.5]

    monkeypatch.setattr(tuning, "measure", last_is_quickest)
    tuned = afe.compile(model, tune=True)
    assert_close(tuned.run({"x": X}), [X @ WEIGHTS])
    assert kernels(tuned) != kernels(afe.compile(model))
    assert kernels(afe.compile(model, tune=True)) == kernels(tuned)
    assert [len(seconds) for seconds in asked] == [3]
    assert min(asked[0]) > 0


def test_another_processor_cannot_be_measured(model):
    with pytest.raises(afe.AfeError, match="measures on this machine"):
        afe.compile(model, "portable", tune=True)
