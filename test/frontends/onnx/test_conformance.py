"""ONNX's node tests do no worse than docs/operators.md says. `python test/conformance.py` runs them all natively."""

import onnx
import pytest
from conformance import SHORTFALLS, is_regression, node_tests, outcome

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(f"onnx {onnx.__version__};" not in SHORTFALLS.read_text(), reason="recorded with another onnx"),
]


@pytest.mark.parametrize(("interpreted", "stride"), [(True, 1), (False, 13)], ids=["all interpreted", "some native"])
def test_node_tests(interpreted, stride):
    outcomes = {name: outcome(name, interpreted) for name in sorted(node_tests())[::stride]}
    assert len(outcomes) > 100
    assert not {name: found for name, found in outcomes.items() if is_regression(name, found[0], interpreted)}
