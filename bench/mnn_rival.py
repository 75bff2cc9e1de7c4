"""MNN. Nothing here imports MNN.tools, which reports each use to its makers."""

import json
from pathlib import Path

import numpy as np

ENGINE, CONVERTERS = "mnn", ("mnn",)


def convert(source, folder):
    import _tools

    files = ["--modelFile", str(source), "--MNNModel", str(folder / "model.mnn")]
    _tools.mnnconvert(["mnnconvert", "--framework", "ONNX", *files, "--optimizePrefer", "2"])
    if not (folder / "model.mnn").exists():
        raise RuntimeError


def quantize(source, folder):
    import _tools
    import onnx

    convert(source, source.parent)
    graph = onnx.load(source).graph
    samples = np.load(source.with_name("calibration.npy"))
    inputs = [{"name": graph.input[0].name, "shape": samples.shape[1:]}]
    for number, sample in enumerate(samples):
        (place := Path("samples", f"input_{number}")).mkdir(parents=True)
        sample.tofile(place / f"{graph.input[0].name}.txt", "\n", "%.6g")
        (place / "input.json").write_text(json.dumps({"inputs": inputs, "outputs": [x.name for x in graph.output]}))
    methods = {"feature_quantize_method": "KL", "weight_quantize_method": "MAX_ABS"}
    Path("settings.json").write_text(json.dumps({"input_type": "sequence", "path": "samples/", **methods}))
    _tools.mnnquant(["mnnquant", str(source.with_name("model.mnn")), str(folder / "model.mnn"), "settings.json"])


def load(folder, feeds, shapes, threads):
    import MNN

    interpreter = MNN.Interpreter(str(folder / "model.mnn"))
    # Only at the precision "low" would it compute in 16 bits.
    settings = {"backend": "CPU", "numThread": threads, "precision": "normal", "memory": "high", "power": "high"}
    session = interpreter.createSession(settings)
    types = {"float32": MNN.Halide_Type_Float, "int32": MNN.Halide_Type_Int, "uint8": MNN.Halide_Type_Uint8}

    def on_host(array):
        array = array.astype({"int64": "int32", "int8": "uint8"}.get(array.dtype.name, array.dtype))
        return MNN.Tensor(array.shape, types[array.dtype.name], array, MNN.Tensor_DimensionType_Caffe)

    inputs = [(interpreter.getSessionInput(session, name), on_host(array)) for name, array in feeds.items()]
    outputs = [interpreter.getSessionOutput(session, name) for name in shapes]
    results = [MNN.Tensor(x.getShape(), x.getDataType(), MNN.Tensor_DimensionType_Caffe) for x in outputs]

    def run():
        for tensor, given in inputs:
            tensor.copyFrom(given)
        if status := interpreter.runSession(session):
            raise RuntimeError(f"its session ends with error {status}")
        for tensor, result in zip(outputs, results, strict=True):
            tensor.copyToHostTensor(result)
        return results

    return run, lambda results: [result.getNumpyData().copy() for result in results]
