"""What is measured: each model with fixed shapes, an input, and for int8 its quantized form."""

import hashlib
import inspect
import logging
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx

from afe.runtime.arrays import random_feeds
from afe.runtime.manifest import TensorSpec
from models import derived, fetch
from photos import CALIBRATION_PHOTOS, IMAGENET, crops

FLOAT_SET = (
    "resnet18",
    "resnet50",
    "efficientnet-lite0",
    "yunet",
    "ppocr-det",
    "ppocr-cls",
    "minilm",
    "magika",
    "tiny-resnet8",
)
INT8_SET = ("resnet18-int8", "resnet50-int8", "efficientnet-lite0-int8", "mobilenetv2-qdq", "tiny-kws-qdq")
SETS = {
    "float": FLOAT_SET,
    "wider": ("ppocr-rec", "dinov2-small", "espcn"),
    "aside": ("vit", "detr", "distilbert", "whisper-encoder", "wav2vec2", "unet"),
    "int8": INT8_SET,
}
"""afe is tuned on all but `aside`, which shows whether the gains carry over to other models."""

# For models that leave their shapes open. Any other open dimension is 1.
SHAPES = {
    "ppocr-det": (1, 3, 640, 640),
    "ppocr-cls": (1, 3, 48, 192),
    "ppocr-rec": (1, 3, 48, 320),
    "distilbert": (1, 128),
    "minilm": (1, 128),
    "minilm-dynamic-int8": (1, 128),
}
# The mean and deviation of the pixels, for models that are shown a photograph. The others get random numbers, which
# for a model of sound are noise.
PIXELS = {
    "resnet18": IMAGENET,
    "resnet50": IMAGENET,
    "efficientnet-lite0": (127, 128),
    "yunet": (0, 1),
    "ppocr-det": IMAGENET,
    "ppocr-cls": (127.5, 127.5),
    "tiny-resnet8": (0, 1),
    "mobilenetv2-qdq": (0, 1),
    "ppocr-rec": (127.5, 127.5),
    "dinov2-small": IMAGENET,
    "vit": (127.5, 127.5),
    "detr": IMAGENET,
    "unet": (0, 255),
    "espcn": (0, 255),
}
# A detector is shown something to detect.
SUBJECTS = {"yunet": "astronaut", "ppocr-det": "page", "ppocr-cls": "text", "ppocr-rec": "text"}


@dataclass(frozen=True)
class Workload:
    path: Path
    """What afe compiles. Unoptimised ONNX Runtime gives the right answer for it."""
    rivals_path: Path
    feeds: dict
    quantized: bool
    calibration: list | None = None


def prepare(name: str, folder: Path) -> Workload:
    """`name` is a model or an .onnx file.

    MODEL-int8 is quantized on the same photographs by afe for itself, and by ONNX Runtime for the rivals.
    MODEL-qdq gives everyone ONNX Runtime's version, unless the model comes quantized.
    """
    base, _, variant = name.rpartition("-")
    if name in PIXELS or variant not in ("int8", "qdq") or base not in PIXELS:
        base, variant = name, None
    model = onnx.load(Path(base) if base.endswith(".onnx") else fetch(base))
    inputs = fix_shapes(model, SHAPES.get(base))
    onnx.save(model, path := folder / "model.onnx")

    def pictures(photos, count):
        (tensor,) = inputs
        return [{tensor.name: crop} for crop in crops(photos, count, tensor, *PIXELS[base])]

    feeds = pictures([SUBJECTS.get(base, "chelsea")], 1)[0] if base in PIXELS else random_feeds(inputs)
    if "input_ids" in feeds:  # a full sentence, as an engine could skip masked tokens
        feeds["input_ids"] = np.random.default_rng(0).integers(1000, 30000, feeds["input_ids"].shape)
        feeds["attention_mask"] = np.ones_like(feeds["input_ids"])
    if not variant:
        return Workload(path, path, feeds, any("QuantizeLinear" in node.op_type for node in model.graph.node))
    calibration = pictures(CALIBRATION_PHOTOS, 16)
    pixels = hashlib.sha256(b"".join(array.tobytes() for sample in calibration for array in sample.values()))
    recipe = version("onnxruntime"), inspect.getsource(quantize_with_onnxruntime), pixels.hexdigest()
    made = derived("int8", path, recipe, lambda made: quantize_with_onnxruntime(path, made / "model.onnx", calibration))
    quantized = made / "model.onnx"
    if variant == "qdq":
        return Workload(quantized, quantized, feeds, True)
    return Workload(path, quantized, feeds, True, calibration)


def fix_shapes(model: onnx.ModelProto, shape: tuple[int, ...] | None) -> list[TensorSpec]:
    """Write the sizes into the model, so that every engine can specialise as afe does. Returns the inputs."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name not in constants:
            kind = value.type.tensor_type
            sizes = shape or tuple(max(dim.dim_value, 1) for dim in kind.shape.dim)
            for dim, size in zip(kind.shape.dim, sizes, strict=True):
                dim.dim_value = size
            inputs.append(TensorSpec(value.name, sizes, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name))
    return inputs


def quantize_with_onnxruntime(source: Path, destination: Path, calibration: list, **options) -> Path:
    """Per-channel signed weights and unsigned activations, which is the form that it runs fastest on x86."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(calibration)

        def get_next(self):
            return next(self.feeds, None)

    logging.getLogger().setLevel(logging.ERROR)
    quantization.quantize_static(
        source, destination, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8, **options
    )
    return destination
