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
