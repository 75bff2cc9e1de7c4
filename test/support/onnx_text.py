"""Small ONNX models, written in ONNX's own text syntax."""

import numpy as np
import onnx
import onnx.parser

from afe.dialects.text import verify
from afe.frontends.onnx.importer import import_onnx
from afe.runtime.interpreter import interpret


def normal(*shape, dtype=np.float32):
    """The same for the same shape."""
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), dtype)


def parse(text, opset=21, **constants):
    """`text` is a graph and any functions. Lists of integers among the constants are int64, and other lists float32."""
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.ml": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def model_of(nodes, feeds, opset=21, **constants):
    """The inputs are those of the feeds, and the outputs are the tensors whose names begin with y."""
    model = parse(f"model () => () {{ {nodes} }}", opset, **constants)
    for name, array in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model


def imported_outputs(model, feeds, **options):
    """What the model means as imported, before any pass."""
    module = import_onnx(model, **options)
    verify(module)
    return interpret(module, list(feeds.values()))
