"""Compile ResNet-18, classify a photograph, and time it beside ONNX Runtime.

With no network it runs a small network with random weights instead.
"""

import json
import logging
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import afe

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "bench"))
from engines import load_onnxruntime
from models import FetchError, fetch, hub_file
from photos import IMAGENET, crops
from speed import relative_error, take_turns

SMALL_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
small (float[1, 3, 224, 224] input) => (float[1, 64] logits) {
    a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (input, first)
    b = Relu (a)
    c = Conv <pads = [1, 1, 1, 1]> (b, second)
    d = Relu (c)
    e = GlobalAveragePool (d)
    logits = Flatten (e)
}"""


def small_network(path: Path) -> Path:
    model, generator = onnx.parser.parse_model(SMALL_NETWORK), np.random.default_rng(0)
    for name, shape in {"first": (32, 3, 3, 3), "second": (64, 32, 3, 3)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(generator.standard_normal(shape, np.float32), name))
    onnx.save(model, path)
    return path


def imagenet_labels() -> list[str]:
    try:
        labels = json.loads(Path(hub_file("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]
    except Exception:  # each layer of the hub's client has its own kinds
        print("The names of the classes could not be fetched.")
        return [f"class {number}" for number in range(1000)]
    return [labels[str(number)].partition(",")[0] for number in range(1000)]


def main(folder: Path) -> int:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        print("Fetching ResNet-18 (timm/resnet18.a1_in1k) from Hugging Face.")
        path, labels = fetch("resnet18"), imagenet_labels()
    except FetchError as error:
        print(
            f"{str(error).splitlines()[0]}\nThere seems to be no network, so here is a small model with random weights."
        )
        path, labels = small_network(folder / "small.onnx"), None

    start = time.perf_counter()
    model = afe.compile(path)
    model.save(folder / "package")
    print(f"Compiled {path.name} to {folder / 'package'} in {time.perf_counter() - start:.1f} s.")

    feeds = {"input": next(crops(["chelsea"], 1, model.inputs[0], *IMAGENET))}
    (logits,) = model.run(feeds)
    if labels:
        chances = np.exp(logits[0] - logits.max())
        print("\nscikit-image's photograph of a cat is:")
        for number in np.argsort(-chances)[:3]:
            print(f"  {chances[number] / chances.sum():5.1%}  {labels[number]}")

    rival = load_onnxruntime(path, model.threads)
    error = relative_error([logits], rival(feeds))
    print(f"\nThe outputs differ from ONNX Runtime's by {error:.0e} of their size. With {model.threads} thread(s):")
    turns = take_turns({"afe": model.run, "ONNX Runtime": rival}, feeds, rounds=7)
    for name, seconds in turns.items():
        print(f"  {statistics.median(seconds) * 1e3:7.2f} ms  {name}")
    return 0 if error <= 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else "build/demo")))
