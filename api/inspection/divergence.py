"""How far a compiled language model's predictions lie from those of ONNX Runtime, computing in float."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError, ModelError
from ...runtime.arrays import example_feeds
from ...runtime.model import Model
from ..chat import Tokenizer
from ..compile import Progress
from ..generation import ENCODE, PROMPT, STEP, Sampler, language_of
from .decoding import OrtDecoder

TOLERANCE = 0.005
"""The mean divergence that passes by default. ONNX Runtime's own int8 activations cost about half of it."""
PREDICTIONS = 128


@dataclass(frozen=True)
class Divergence:
    """A comparison of the predictions of each next token of one text."""

    predictions: int
    mean: float
    """The Kullback-Leibler divergence from ONNX Runtime's probabilities, in nats."""
    greatest: float
    same_choices: int
    """How often the likeliest token is the same."""


def divergence(
    model: Model,
    folder: Path,
    text: str | None = None,
    seed: int = 0,
    progress: Progress = lambda activity, fraction: None,
) -> Divergence:
    """Compare on the tokens that ONNX Runtime samples after a `text`, or from the start. Both read the same ones."""
    if find_spec("onnxruntime") is None:
        raise ModelError("a language model is compared with ONNX Runtime: pip install onnxruntime")
    language, entries, state = language_of(model), model.entries, model.new_state()
    ids = [*language.start, *(Tokenizer(model).encode(text) if text else ())] or [*language.stop[:1]] or [0]
    room = min(language.context, entries[PROMPT].manifest.input_dims[0].high)
    if len(ids) > room:
        raise InputError(f"the text has {len(ids)} tokens, and at most {room} are read at once: shorten it")

    reference, sampler = OrtDecoder(folder, model.threads, in_float=True), Sampler(1.0, None, 1.0, seed)
    if ENCODE in entries:
        source = example_feeds(entries[ENCODE].manifest, seed=seed)
        entries[ENCODE].run(source, state=state)
        reference.reset(source)

    count = min(PREDICTIONS, language.context - len(ids) + 1)
    divergences: list[float] = []
    same_choices = 0
    for number in range(count):
        progress("compare", number / count)
        entry = entries[STEP if number else PROMPT]
        (logits,) = entry.run({entry.inputs[0].name: np.array([ids], np.int64)}, state=state)
        expected = reference.read(ids)
        wanted, found = _log_probabilities(expected), _log_probabilities(logits.reshape(-1))
        is_possible = np.isfinite(wanted)
        divergences.append(float(np.exp(wanted[is_possible]) @ (wanted - found)[is_possible]))
        same_choices += int(wanted.argmax() == found.argmax())
        ids = [sampler.choose(expected)]
    return Divergence(count, float(np.mean(divergences)), float(np.max(divergences)), same_choices)


def _log_probabilities(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
