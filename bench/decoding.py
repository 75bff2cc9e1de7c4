"""A language model's folder on plain ONNX Runtime, which carries its caches from run to run as its users do."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime


def open_session(path: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OrtDecoder:
    """One sequence. `source` has the inputs of the folder's encoder, if it has one."""

    def __init__(self, folder: Path, threads: int = 1):
        has_encoder = (folder / "encoder_model.onnx").exists()
        self._encoder = open_session(folder / "encoder_model.onnx", threads) if has_encoder else None
        self._decoder = open_session(folder / ("decoder_model_merged.onnx" if has_encoder else "model.onnx"), threads)
        self._inputs = {input.name: input.shape for input in self._decoder.get_inputs()}
        self._outputs = [output.name for output in self._decoder.get_outputs()]
        genai = folder / "genai_config.json"
        self._head_size = json.loads(genai.read_text())["model"]["decoder"]["head_size"] if genai.exists() else None
        self.reset()

    def reset(self, source: Mapping[str, np.ndarray] | None = None) -> None:
        self.length = 0
        self._feeds = {
            name: np.zeros((1, shape[1], 0, self._head_size or shape[3]), np.float32)
            for name, shape in self._inputs.items()
            if name.startswith("past")
        }
        if source is not None:
            (encoded,) = self._encoder.run(None, dict(source))
            self._feeds["encoder_hidden_states"] = encoded
            self._feeds["encoder_attention_mask"] = np.ones(encoded.shape[:2], np.int64)

    def read(self, ids: Sequence[int]) -> np.ndarray:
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
                self._feeds[name] = outputs[name.replace("past_key_values", "present")]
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
