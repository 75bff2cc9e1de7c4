"""ncnn, whose models pnnx converts."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

ENGINE, CONVERTERS = "ncnn", ("pnnx",)


def convert(source, folder):
    # The program itself, as its Python package needs PyTorch.
    program = Path(find_spec("pnnx").origin).with_name("pnnx")
    files = f"ncnnparam={folder / 'model.param'}", f"ncnnbin={folder / 'model.bin'}"
    inputs = ",".join(sorted(path.name for path in source.parent.glob("input*.npy")))
    os.execv(program, [program, source.name, *files, f"input={inputs}", "fp16=0"])


def load(folder, feeds, shapes, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for narrow in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_packed", "bf16_storage", "vulkan_compute"):
        setattr(net.opt, f"use_{narrow}", False)
    if net.load_param(str(folder / "model.param")) or net.load_model(str(folder / "model.bin")):
        raise RuntimeError
    # Its tensors have no axis for the batch.
    arrays = [array.astype(np.int32 if array.dtype.kind in "iu" else np.float32) for array in feeds.values()]
    arrays = [array[0] if array.ndim > 1 and len(array) == 1 else array for array in arrays]

    def run():
        extractor = net.create_extractor()
        for number, array in enumerate(arrays):
            extractor.input(f"in{number}", ncnn.Mat(array).clone())
        statuses, results = zip(*(extractor.extract(f"out{number}") for number in range(len(shapes))), strict=True)
        if any(statuses):
            raise RuntimeError(f"a layer ends with error {min(statuses)}")
        return results

    return run, lambda results: [np.array(result) for result in results]
