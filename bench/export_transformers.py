"""Exports pretrained transformers from Hugging Face to ONNX, into the folder of fetched models.

    python bench/export_transformers.py [NAME ...]

It needs torch, transformers and onnxscript, which afe itself does not, so give it an environment of its own.
"""

import argparse
import os
import re
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnx-models"
RESNET_NAMES = [
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers"),
    (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
    (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
]


class Outputs(torch.nn.Module):
    """A model with positional inputs and a plain tuple of outputs."""

    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


def export(name, model, inputs, outputs, **options):
    torch.onnx.export(
        Outputs(model, list(inputs), outputs).eval(),
        tuple(inputs.values()),
        FOLDER / f"{name}.onnx",
        input_names=list(inputs),
        output_names=outputs,
        **options,
    )


def vit():
    """By torch.export, with the weights in a file of their own."""
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export("vit", model, {"pixel_values": torch.randn(1, 3, 224, 224)}, ["logits"], dynamo=True, external_data=True)


def detr():
    """By tracing. The checkpoint's backbone goes into transformers' own ResNet, which needs no timm."""
    repo = "facebook/detr-resnet-50"
    config = transformers.DetrConfig.from_pretrained(repo)
    config.backbone_config = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    model = transformers.DetrForObjectDetection.from_pretrained(repo, config=config)
    backbone = {}
    for key, tensor in load_file(hf_hub_download(repo, "model.safetensors")).items():
        if (name := key.partition("backbone.conv_encoder.model.")[2]) and "num_batches" not in name:
            for pattern, replacement in RESNET_NAMES:
                name = re.sub(pattern, replacement, name)
            backbone[name] = tensor
    model.model.backbone.model.load_state_dict(backbone)
    inputs = {"pixel_values": torch.randn(1, 3, 480, 640)}
    export("detr", model, inputs, ["logits", "pred_boxes"], dynamo=False, opset_version=17)


def distilbert():
    """By tracing, with an open batch and sequence length."""
    model = transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased", attn_implementation="eager")
    inputs = {"input_ids": torch.randint(1000, (2, 16)), "attention_mask": torch.tril(torch.ones(2, 16), 12).long()}
    axes = {name: {0: "batch", 1: "sequence"} for name in inputs}
    export("distilbert", model, inputs, ["last_hidden_state"], dynamo=False, opset_version=14, dynamic_axes=axes)


def dinov2_small():
    """By tracing, for 224 x 224 pixels. The embeddings of the positions are resized to that in the graph."""
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    export("dinov2-small", model, inputs, ["last_hidden_state"], dynamo=False, opset_version=17)


def whisper_encoder():
    """By tracing. It always takes 30 seconds."""
    model = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": torch.randn(1, 80, 3000)}
    export("whisper-encoder", model, inputs, ["last_hidden_state"], dynamo=False, opset_version=17)


def wav2vec2():
    """By tracing, for three seconds at 16 kHz."""
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    export("wav2vec2", model, {"input_values": torch.randn(1, 48000)}, ["logits"], dynamo=False, opset_version=17)


if __name__ == "__main__":
    functions = vit, detr, distilbert, dinov2_small, whisper_encoder, wav2vec2
    exports = {function.__name__.replace("_", "-"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(exports))
    names = parser.parse_args().names or list(exports)
    if unknown := set(names) - set(exports):
        parser.error(f"there is no model {unknown.pop()!r}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in names:
        with torch.no_grad():
            exports[name]()
        print(FOLDER / f"{name}.onnx")
