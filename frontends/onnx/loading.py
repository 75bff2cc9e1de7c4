"""Reading a model's file, and saying what it is when it is not ONNX."""

import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from ...errors import ModelError
from .protos import LFS_POINTER

_PROTOBUF_LIMIT = 1 << 31
_HEAD_BYTES = 4096
_FROM_TORCH = "export it with torch.onnx.export"
_OTHER_FILES = {
    rb"(\xef\xbb\xbf)?" + LFS_POINTER: "a Git LFS pointer, not the model itself: run `git lfs pull`",
    rb"....TFL3": "a TensorFlow Lite model: convert it with `python -m tf2onnx.convert --tflite`",
    rb"....ORTM": "in ONNX Runtime's own .ort format: give the .onnx file that it was made from",
    rb"PK\x03\x04.*(data\.pkl|constants\.pkl|/version|archive_format)": f"a PyTorch file: {_FROM_TORCH}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint: {_FROM_TORCH}",
    rb"PK\x03\x04": "a zip archive: unpack it, or convert the model in it to ONNX",
    rb"\x1f\x8b": "compressed with gzip: unpack it",
    rb"\x89HDF": "an HDF5 file, such as a Keras model: convert it with tf2onnx",
    rb"GGUF": "a GGUF file: export the original model to ONNX",
    rb"....\0\0\0\0\{": f"a safetensors file, which has weights but no graph: load the model and {_FROM_TORCH}",
    rb"\x93NUMPY": "a numpy array: give the .onnx file",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html)": "a web page: download the raw file",
}
"""How files of other kinds begin, and what to tell the user."""


@dataclass(frozen=True)
class EditedModel:
    """A model that has been read and changed. Its external data still lies beside its file."""

    proto: ModelProto
    path: Path


def load_model(path: Path) -> ModelProto:
    """Read a model, but not its external data."""
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder: give the .onnx file")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            for pattern, kind in _OTHER_FILES.items():
                if re.match(pattern, head, re.DOTALL):
                    raise ModelError(f"{path} is not an ONNX model. It is {kind}")
            if path.stat().st_size >= _PROTOBUF_LIMIT:
                raise ModelError(f"{path} is over 2 GB, which no ONNX file can be: save its weights as external data")
            content = head + file.read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise ModelError(f"{path} is empty: copy, download or export it again")
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        model = ModelProto()
    if model.HasField("graph") and model.opset_import:
        return model
    # Every writer begins with the IR version, which is field 1.
    if content.startswith(b"\x08"):
        raise ModelError(f"{path} is truncated or damaged: copy, download or export it again")
    raise ModelError(f"{path} is not an ONNX model in the binary format: export or convert the model to ONNX")
