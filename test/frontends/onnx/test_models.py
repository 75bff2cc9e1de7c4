"""Real float models, wholly in compiled kernels, against ONNX Runtime."""

import numpy as np
import pytest

import afe
from support import assert_close, model_path, onnxruntime_outputs, random_feeds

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


def feeds_for(inputs):
    feeds, generator = random_feeds(inputs), np.random.default_rng(0)
    for name, array in feeds.items():
        if name in ("input_ids", "bytes"):
            array[...] = generator.integers(256 if name == "bytes" else 30_000, size=array.shape)
        elif name == "sr":
            array[...] = 16_000
    return feeds


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_model(name):
    model = afe.compile(model_path(name), shapes=SHAPES[name], strict=True)
    feeds = feeds_for(model.inputs)
    assert_close(model.run(feeds), onnxruntime_outputs(model_path(name), feeds))
