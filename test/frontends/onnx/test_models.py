"""Real float models, wholly in compiled kernels, against ONNX Runtime."""

import numpy as np
import pytest

import afe
from photos import crops
from support import assert_close, model_path, onnxruntime_outputs, random_feeds
from workloads import PIXELS, SUBJECTS

TOKENS = (1, 128)
SHAPES = {
    "resnet18": {},
    "resnet50": {},
    "efficientnet-lite0": {},
    "yunet": {},
    "ppocr-det": {"x": (1, 3, 640, 640)},
    "ppocr-cls": {"x": (1, 3, 48, 192)},
    "minilm": {"input_ids": TOKENS},
    "magika": {},
    "tiny-resnet8": {},
    "tiny-anomaly": {},
    "silero-vad": {"input": (1, 576), "state": (2, 1, 128)},
    # bench/export_transformers.py makes these.
    "vit": {},
    "detr": {},
    "distilbert": {"input_ids": TOKENS},
}


def feeds_for(name, inputs):
    """A detector is shown something: on noise its scores are all below the error of ONNX Runtime's own sigmoid."""
    if name in PIXELS:
        return {inputs[0].name: next(crops([SUBJECTS.get(name, "chelsea")], 1, inputs[0], *PIXELS[name]))}
    feeds, generator = random_feeds(inputs), np.random.default_rng(0)
    for input, array in feeds.items():
        if input in ("input_ids", "bytes"):
            array[...] = generator.integers(256 if input == "bytes" else 30_000, size=array.shape)
        elif input == "sr":
            array[...] = 16_000
    return feeds


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_model(name):
    model = afe.compile(model_path(name), shapes=SHAPES[name], strict=True)
    feeds = feeds_for(name, model.inputs)
    assert_close(model.run(feeds), onnxruntime_outputs(model_path(name), feeds))
