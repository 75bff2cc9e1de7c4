"""DSL functions as ONNX operators."""

import json

import numpy as np
import onnx.parser
import pytest

import afe
from afe import dsl
from afe.api.compile import compile_package
from support.kernels import assert_same, build, sample


def model_of(nodes, outputs="float[5, 19] y"):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20, "test.dsl": 1]>
        model (float[5, 19] x) => ({outputs}) {{ {nodes} }}
    """)


def test_it_fuses_with_its_neighbours_and_needs_no_function_to_run(tmp_path):
    dsl.register_operator("Scaled", lambda x, by=1.0: dsl.vabs(x) * by, domain="test.dsl")
    nodes = "[before] a = Neg(x) [mine] b = test.dsl.Scaled<by = 3.0>(a) [after] y = Sqrt(b)"
    manifest = compile_package(model_of(nodes), tmp_path, strict=True, op_debug_level=1)
    assert [call.nodes for call in manifest.calls] == [("before", "mine", "after")]
    (line_map,) = tmp_path.glob("kernel_meta/*_loc.json")
    assert {entry["loc"][0] for entry in json.loads(line_map.read_text())[0]["cce_line2loc"]} == {
        *manifest.calls[0].nodes
    }
    dsl.register_operator("Scaled", lambda x, by: 1 / 0, domain="test.dsl")
    model, x = afe.load(tmp_path), sample((5, 19))
    for run in model.run, model.interpret:
        assert_same(run({"x": x})[0], np.sqrt(abs(x) * 3))


def test_constants_absent_inputs_and_several_outputs():
    @dsl.register_operator("Pick", domain="test.dsl")
    def pick(x, absent, indices, *, axis):
        assert absent is None
        return dsl.gather(x, indices, axis), x > 0

    nodes = 'i = Constant<value = int64[2] {18, 3}>() y, z = test.dsl.Pick<axis = 1>(x, "", i)'
    y, z = afe.compile(model_of(nodes, "float[5, 2] y, bool[5, 19] z"), strict=True).run({"x": (x := sample((5, 19)))})
    assert_same(y, x[:, [18, 3]])
    assert_same(z, x > 0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: dsl.reduce_sum(x, 5), r"test_dsl_onnx.py:\d+: reduce_sum: there is no axis 5"),
        (lambda x: x + dsl.placeholder((5, 19)), "not among the inputs"),
        (lambda x: None, "expected a tensor"),
        (lambda x, size: x, "size"),
    ],
)
def test_a_mistake_names_the_node(function, cause):
    dsl.register_operator("Wrong", function, domain="test.dsl")
    with pytest.raises(afe.AfeError, match=f"(?s)culprit.*{cause}"):
        afe.compile(model_of("[culprit] y = test.dsl.Wrong(x)"))


@pytest.mark.parametrize(("level", "has_source"), [(0, False), (None, True)])
def test_the_models_debug_level_rules_a_build_inside_it(tmp_path, level, has_source):
    @dsl.register_operator("Built", domain="test.dsl")
    def built(x):
        build(tmp_path, [x], [y := abs(x)], tbe_debug_level=1)
        return y

    afe.compile(model_of("y = test.dsl.Built(x)"), op_debug_level=level)
    assert (tmp_path / "kernel_meta/k.o").exists()
    assert (tmp_path / "kernel_meta/k.cce").exists() == has_source
