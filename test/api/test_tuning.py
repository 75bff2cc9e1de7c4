from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import afe
import cost_model
from afe.algebra.schedule import Tag
from afe.api import tuning
from afe.targets.target import load_target
from support import assert_close
from support.onnx_text import model_of
from support.pipeline import kernels_of, module_after, nest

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


def fused_layers():
    """Two products as one kernel, just before it would be mapped; and their result."""
    x, back = RANDOM.standard_normal((256, 48), np.float32), WEIGHTS.T.copy()
    model = model_of("h = MatMul (x, w)  y = MatMul (h, v)", {"x": x}, w=WEIGHTS, v=back)
    module = module_after("fuse", model)
    nest(kernels_of(module))
    return module, x, x @ WEIGHTS @ back


@pytest.mark.parametrize("keeps_tiles", [False, True])
def test_fused_layers_get_the_quickest_tiles_and_then_the_quickest_mappings(model, monkeypatch, keeps_tiles):
    asked = []

    def last_is_quickest(kernel, plans, build):
        asked.append(plans)
        return [*(1.0 for _ in plans[1:]), 0.5]

    monkeypatch.setattr(tuning, "measure", last_is_quickest)
    module, x, expected = fused_layers()
    tuning.tune_mappings(module, build=None, keeps_tiles=keeps_tiles)
    tiles = [{tuple(loop for loop in plan[-1].loops if loop.tag is Tag.THREADED) for plan in plans} for plans in asked]
    assert len(tiles[0]) == (1 if keeps_tiles else 3)
    assert len(tiles[-1]) == 1 < len(asked[-1])
    assert all(later[0] == earlier[-1] for earlier, later in pairwise(asked))
    (kernel,) = (kernel for kernel in kernels_of(module) if kernel.producers)
    assert tuple(member.mapping.data for member in tuning.members(kernel)) == asked[-1][-1]
    assert_close(afe.compile(module).run({"x": x}), [expected])


def test_the_benchmark_times_fused_layers():
    (kernel,) = tuning.tunable_kernels(fused_layers()[0])
    plans = cost_model.fused_plans(kernel, load_target("host").cpu)
    assert len(plans) > 1 + cost_model.OTHER_TILES
    assert [seconds > 0 for seconds in tuning.measure(kernel, [plans[0], plans[-1]], afe.compile)] == [True, True]


def test_another_processor_cannot_be_measured(model):
    with pytest.raises(afe.AfeError, match="measures on this machine"):
        afe.compile(model, "portable", tune=True)
