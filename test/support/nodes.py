"""Small ONNX models, checked against ONNX Runtime."""

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper, parser

import afe
from afe.frontends.onnx.importer import import_onnx
from afe.runtime.interpreter import interpret

from .oracle import assert_close, onnxruntime_outputs


class Fixed:
    """An operand that is a constant of the model."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


def value_info(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def one_node(op_type, *operands, opset=22, outputs=1, domain="", **attributes):
    """A model and its feeds. An operand is an array, `Fixed` or None; attributes that are None are left out."""
    names = ["" if operand is None else f"x{number}" for number, operand in enumerate(operands)]
    named = list(zip(names, operands, strict=True))
    feeds = {name: operand for name, operand in named if isinstance(operand, np.ndarray)}
    fixed = [numpy_helper.from_array(operand.array, name) for name, operand in named if isinstance(operand, Fixed)]
    results = [f"y{number}" for number in range(outputs)]
    node = helper.make_node(op_type, names, results, "node", domain=domain, **attributes)
    inputs = [value_info(name, array) for name, array in feeds.items()]
    graph = helper.make_graph([node], "test", inputs, [ValueInfoProto(name=name) for name in results], fixed)
    opsets = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def parsed(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')


def check_imported(model, feeds):
    """The imported model, on the interpreter. This takes milliseconds, so it suits sweeps over attributes."""
    assert_close(interpret(import_onnx(model), list(feeds.values())), onnxruntime_outputs(model, feeds))


def check_compiled(model, *all_feeds, strict=True):
    compiled = afe.compile(model, strict=strict)
    for feeds in all_feeds:
        expected = onnxruntime_outputs(model, feeds)
        assert_close(compiled.interpret(feeds), expected)
        assert_close(compiled.run(feeds), expected)
    return compiled
