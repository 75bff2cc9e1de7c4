"""Recurrent layers, attention, scattering and sorting, against ONNX Runtime."""

import numpy as np
import pytest

from afe import AfeError
from afe.frontends.onnx.importer import import_onnx
from afe.runtime.interpreter import interpret
from support.nodes import Fixed, check_imported, one_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def recurrent(op, direction="forward", steps=5, lengths=None, **attributes):
    count, width = 1 + (direction == "bidirectional"), GATES[op] * 4
    weights = [Fixed(0.5 * normal(count, *shape)) for shape in ((width, 6), (width, 4), (2 * width,))]
    states = [normal(count, 3, 4), *([-normal(count, 3, 4), Fixed(normal(count, 12))] if op == "LSTM" else [])]
    operands = [normal(steps, 3, 6), *weights, lengths and np.array(lengths, np.int32), *states]
    return one_node(op, *operands, outputs=2 + (op == "LSTM"), hidden_size=4, direction=direction, **attributes)


@pytest.mark.parametrize(("steps", "lengths"), [(1, None), (5, None), (5, [5, 1, 3])])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_recurrent_layers(op, direction, steps, lengths):
    check_imported(*recurrent(op, direction, steps, lengths))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "ScaledTanh", "Softsign"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.6],
            },
        ),
    ],
)
def test_recurrent_options(op, attributes):
    check_imported(*recurrent(op, **attributes))


@pytest.mark.parametrize("mask", [None, normal(4, 7), normal(2, 1, 4, 7) > -1])
@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"softcap": 1.5, "scale": 0.7}])
def test_grouped_attention_with_a_cache(mask, options):
    operands = normal(2, 4, 32), normal(2, 4, 16), normal(2, 4, 10), mask, normal(2, 2, 3, 8), normal(2, 2, 3, 5)
    check_imported(*one_node("Attention", *operands, outputs=3, opset=23, q_num_heads=4, kv_num_heads=2, **options))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    operands = normal(2, 3, 4, 8), normal(9, 3), -normal(9, 3) / 2, np.array([[0, 8, 2, 3], [4, 4, 1, 0]])
    check_imported(*one_node("RotaryEmbedding", *operands, opset=23, interleaved=interleaved, rotary_embedding_dim=6))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    indices = np.array([[0, -1, 2], [3, 1, 3 if reduction != "none" else 0]])
    check_imported(*one_node("ScatterElements", normal(3, 5), indices, normal(2, 3), axis=1, reduction=reduction))
    check_imported(*one_node("ScatterND", normal(4, 4, 2), indices.T.copy(), normal(3, 2), reduction=reduction))


def test_scatter_nd_checks_each_index_against_its_own_axis():
    model, feeds = one_node("ScatterND", normal(4, 4), np.array([[0, 5]]), normal(1))
    with pytest.raises(AfeError, match="node: an index is outside 0 to 3"):
        interpret(import_onnx(model), list(feeds.values()))


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(largest):
    check_imported(*one_node("TopK", normal(3, 40, 2).round(), Fixed([17]), outputs=2, axis=1, largest=largest))


@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("exclusive", [0, 1])
def test_cumulative_sum(exclusive, reverse):
    check_imported(*one_node("CumSum", normal(3, 5, 2), Fixed(-2), exclusive=exclusive, reverse=reverse))
