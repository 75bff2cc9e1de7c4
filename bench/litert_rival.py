"""LiteRT with XNNPACK, which is its default delegate. onnx2tf converts its models."""

from pathlib import Path

import numpy as np

ENGINE, CONVERTERS = "ai-edge-litert", ("onnx2tf", "onnxsim")


def convert(source, folder):
    import onnx
    import onnx2tf
    import onnxsim

    # onnx2tf would start onnxsim as a process of its own, which a time limit does not stop.
    onnx.save(onnxsim.simplify(str(source))[0], source)
    onnx2tf.convert(
        str(source),
        output_folder_path="converted",
        copy_onnx_input_output_names_to_tflite=True,
        not_use_onnxsim=True,
        verbosity="error",
    )
    Path("converted", f"{source.stem}_float32.tflite").rename(folder / "model.tflite")


def quantize(source, folder):
    import onnx
    import onnx2tf
    import onnxsim

    _pad_pools_with_zeros(model := onnxsim.simplify(str(source))[0])
    onnx.save(model, source)
    np.save("channels_last.npy", np.moveaxis(np.load(source.with_name("calibration.npy"))[:, 0], 1, -1))
    onnx2tf.convert(
        str(source),
        output_folder_path="converted",
        output_integer_quantized_tflite=True,
        custom_input_op_name_np_data_path=[[model.graph.input[0].name, "channels_last.npy", 0.0, 1.0]],
        not_use_onnxsim=True,
        verbosity="error",
    )
    Path("converted", f"{source.stem}_integer_quant.tflite").rename(folder / "model.tflite")


def _pad_pools_with_zeros(model):
    """onnx2tf would pad a MaxPool with minus infinity, which it cannot quantize. After a Relu, zeros do as well."""
    from onnx import helper, numpy_helper

    graph = model.graph
    rectified = {node.output[0] for node in graph.node if node.op_type == "Relu"}
    for place, node in reversed(list(enumerate(graph.node))):
        pads = next((attribute.ints for attribute in node.attribute if attribute.name == "pads"), [])
        if node.op_type == "MaxPool" and node.input[0] in rectified and len(pads) == 4 and any(pads):
            amounts = numpy_helper.from_array(np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]), f"pads{place}")
            pad = helper.make_node("Pad", [node.input[0], amounts.name], [f"padded{place}"], f"pad{place}")
            node.input[0], pads[:] = pad.output[0], [0] * 4
            graph.initializer.append(amounts)
            graph.node.insert(place, pad)


def load(folder, feeds, shapes, threads):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(folder / "model.tflite"), num_threads=threads)
    interpreter.allocate_tensors()
    # The converter moves channels last. The feeds are laid out so beforehand, which is not timed.
    inputs = []
    for tensor, array in zip(_in_order(interpreter.get_input_details(), feeds), feeds.values(), strict=True):
        arranged = array if array.shape == tuple(tensor["shape"]) else np.moveaxis(array, 1, -1)
        inputs.append((tensor["index"], np.ascontiguousarray(arranged, tensor["dtype"])))
    outputs = [tensor["index"] for tensor in _in_order(interpreter.get_output_details(), shapes)]

    def run():
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    def as_onnx(results):
        pairs = zip(results, shapes.values(), strict=True)
        return [result if result.shape == shape else np.moveaxis(result, -1, 1) for result, shape in pairs]

    return run, as_onnx


def _in_order(tensors, names):
    """By ONNX's names, if the converter kept them all."""
    by_name = {tensor["name"]: tensor for tensor in tensors}
    return [by_name[name] for name in names] if set(names) <= set(by_name) else tensors
