"""A language model's folder on plain ONNX Runtime, which carries its caches from run to run as its users do."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelError
from ...frontends.onnx.loading import load_model
from ...frontends.onnx.model_folder import ModelFolder

_ONLY_ERRORS = 3
_FLOAT_ACCURACY = 1
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def open_session(path: Path, threads: int = 1, in_float: bool = False) -> Any:
    """An `InferenceSession`. With `in_float`, no `accuracy_level` lets it round activations."""
    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, _ONLY_ERRORS
    source: Path | bytes = path
    wanted = {"sliding_window_cache": 0}  # A cache that starts empty has no room for a window.
    if in_float:
        wanted["accuracy_level"] = _FLOAT_ACCURACY
    model = load_model(path)
    if attributes := [each for node in model.graph.node for each in node.attribute if each.name in wanted]:
        for attribute in attributes:
            attribute.i = wanted[attribute.name]
        source = model.SerializeToString()
        options.add_session_config_entry(_DATA_FOLDER, str(path.parent))
    try:
        return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions have no base class of their own.
        raise ModelError(f"ONNX Runtime cannot load {path}, so there is nothing to compare with: {error}") from None


def _dtype(type: str) -> np.dtype[Any]:
    """numpy's type for one such as `tensor(float)`."""
    return np.dtype(np.float16 if type == "tensor(float16)" else np.float32)


class OrtDecoder:
    """One sequence. `source` has the inputs of the folder's encoder, if it has one."""

    def __init__(self, folder: Path, threads: int = 1, in_float: bool = False):
        files = ModelFolder.read(folder)
        if files.first != files.later:
            raise ModelError(f"{folder} has two decoders. To compare it, export it with a merged one")
        self._encoder: Any = None if files.encoder is None else open_session(files.encoder, threads, in_float)
        self._decoder = open_session(files.later, threads, in_float)
        self._types = {input.name: input.type for input in self._decoder.get_inputs()}
        self._inputs = {input.name: input.shape for input in self._decoder.get_inputs()}
        self._outputs = [output.name for output in self._decoder.get_outputs()]
        self._head_size = files.number("head_size", "head_dim") or 0
        self.reset()

    def reset(self, source: Mapping[str, NDArray[Any]] | None = None) -> None:
        self.length = 0
        self._feeds: dict[str, NDArray[Any]] = {
            name: np.zeros(self._first_shape(shape), _dtype(self._types[name]))
            for name, shape in self._inputs.items()
            if name.startswith("past")
        }
        if source is not None:
            (encoded,) = self._encoder.run(None, dict(source))
            self._feeds["encoder_hidden_states"] = encoded
            self._feeds["encoder_attention_mask"] = np.ones(encoded.shape[:2], np.int64)

    def _first_shape(self, declared: Sequence[object]) -> list[int]:
        """A cache's shape before the first token: a batch of one, and empty if it grows."""
        shape = [size if isinstance(size, int) else 0 for size in declared]
        return [1, *shape[1:-1], shape[-1] or self._head_size]

    def read(self, ids: Sequence[int]) -> NDArray[Any]:
        """The logits after the last of some more tokens."""
        total = self.length + len(ids)
        feeds = self._feeds | {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total)[None],
            "use_cache_branch": np.array([self.length > 0]),
        }
        results = self._decoder.run(None, {name: feeds[name] for name in self._inputs})
        outputs = dict(zip(self._outputs, results, strict=True))
        for name in self._inputs:
            if name.startswith("past") and not (".encoder." in name and self.length):
                self._feeds[name] = outputs[name.replace("past_key_values", "past").replace("past", "present", 1)]
        self.length = total
        return outputs["logits"][0, -1]

    def greedy(self, prompt: Sequence[int], count: int, stop: Sequence[int] = ()) -> list[int]:
        """Up to `count` tokens after a prompt, without the one that stops them."""
        made: list[int] = []
        while len(made) < count:
            token = int(self.read(made[-1:] or prompt).argmax())
            if token in stop:
                break
            made.append(token)
        return made
