"""`afe.generate`: a language model's tokens, one at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..algebra.sizes import greatest
from ..errors import InputError
from ..runtime.feeds import MASK, Feeds, without_mask
from ..runtime.manifest import Language
from ..runtime.model import Model
from ..runtime.repeater import Repeater
from ..runtime.state import State

PROMPT, STEP, ENCODE = "prompt", "step", "encode"
"""The entry points of a language model: for several tokens, for one, and for an encoder's input."""
PAST = "past"
"""The state's size that counts the tokens read."""

_PIECE = 128
"""A prompt is read this many tokens at a time. Within a piece, attention also computes the scores that it hides."""


def generate(
    model: Model,
    prompt_ids: ArrayLike,
    max_tokens: int | None = None,
    stop: Collection[int] | None = None,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    state: State | None = None,
    source: Feeds | None = None,
    attention_mask: ArrayLike | None = None,
) -> Iterator[int]:
    """Yield the id of each new token as it is made, until `max_tokens`, the end of the context, or an id of `stop`.

    `stop` is by default the model's own, and is not yielded. At a `temperature` of 0 the likeliest token is taken.
    With a `state`, the prompt follows all that the state has read and made so far. `source` has the inputs of the
    model's encoder, if it has one. What is wrong with the arguments is raised at once, and leaves the state as it was.
    """
    language = language_of(model)
    sampler = Sampler(temperature, top_k, top_p, seed)
    if max_tokens is not None and not _is_count(max_tokens, 0):
        raise InputError(f"max_tokens must be a whole number that is not negative, not {max_tokens!r}")
    ends = frozenset(language.stop if stop is None else _ids(stop, "stop", language))
    reader = _Reader(model, model.new_state() if state is None else state)
    prompt = _ids(prompt_ids, "the prompt", language)
    if attention_mask is not None:
        without_mask({MASK: attention_mask})
        if np.size(attention_mask) < len(prompt):
            raise InputError(f"the {MASK} is shorter than the prompt's {len(prompt)} tokens: leave it out")
    ids = [*reader.state.pending, *prompt]
    if not ids:
        raise InputError("the prompt is empty: give at least one token")
    if reader.length + len(ids) > language.context:
        held = f", after the {reader.length} in the state," if reader.length else ","
        raise InputError(
            f"the prompt has {len(ids)} tokens{held} but the context has room for {language.context}. "
            "Shorten it, or compile with a greater --context"
        )
    reader.encode(source)
    reader.state.pending = ids
    return _tokens(reader, sampler, language.context, max_tokens, ends)


def language_of(model: object) -> Language:
    if not isinstance(model, Model) or model.manifest.language is None:
        raise InputError(
            "this is not a language model: compile the folder that its exporter wrote, or load its package"
        )
    return model.manifest.language


def _tokens(reader: _Reader, sampler: Sampler, context: int, most: int | None, ends: Collection[int]) -> Iterator[int]:
    state = reader.state
    for _ in count() if most is None else range(most):
        if state.sizes[PAST] + len(state.pending) > context:
            return
        token = sampler.choose(reader.read_pending())
        state.pending = [token]
        if token in ends:
            return
        yield token


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _ids(given: Any, what: str, language: Language) -> list[int]:
    """One sequence of ids, from a collection or an array, which may have a batch of one."""
    try:
        ids = np.asarray(given if hasattr(given, "shape") or isinstance(given, str) else list(given))
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim == 2 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"{what} must be one list of token ids, which are whole numbers. A tokenizer makes them")
    outside = ids[(ids < 0) | (ids >= language.vocabulary)]
    if outside.size:
        raise InputError(
            f"{what} has the id {outside[0]}, which is outside the vocabulary of 0 to {language.vocabulary - 1}. "
            "Use the model's own tokenizer"
        )
    return ids.tolist()


class _Reader:
    """Gives tokens to the entry points that suit them."""

    def __init__(self, model: Model, state: object):
        if not isinstance(state, State):
            raise InputError(f"a state must come from the model's new_state(), and cannot be a {type(state).__name__}")
        state.address_for(model.manifest.state)
        self.state, self._entries = state, model.entries
        self._prompt, self._step = self._entries[PROMPT], self._entries[STEP]
        self._prompt_goes_on = any(dim.name == PAST for dim in self._prompt.manifest.state_dims)
        self._next_step = Repeater(self._step, state)
        (self._next_id,) = (ids.reshape(-1) for ids in self._next_step.inputs.values())
        self._logits = self._next_step.outputs[0].reshape(-1)
        self._most_in_prompt = greatest(self._prompt.inputs[0].sizes[1])

    @property
    def length(self) -> int:
        return self.state.sizes[PAST]

    def encode(self, source: Feeds | None) -> None:
        """Run the encoder, if the model has one and a text is starting."""
        encoder = self._entries.get(ENCODE)
        is_start = not self.length and not self.state.pending
        if source is None and encoder is not None and is_start:
            raise InputError(f"the model has an encoder: give its {encoder.inputs[0].name!r} in the dict `source`")
        if source is None:
            return
        if encoder is None:
            raise InputError("the model has no encoder, so it takes no `source`")
        if not is_start:
            raise InputError("a `source` begins a text: reset the state first")
        encoder.run(source, state=self.state)

    def read_pending(self) -> NDArray[np.float32]:
        """Returns the logits after the last token. If that is interrupted, the rest are still pending."""
        state = self.state
        if len(state.pending) == 1 and (self._prompt_goes_on or state.sizes[PAST]):
            self._next_id[0] = state.pending[0]
            self._next_step()
            state.pending = []
            return self._logits
        while True:
            entry, size = self._entry_for(state.pending)
            (logits,) = entry.run({entry.inputs[0].name: np.array([state.pending[:size]], np.int64)}, state=state)
            state.pending = state.pending[size:]
            if not state.pending:
                return logits.reshape(-1)

    def _entry_for(self, ids: Sequence[int]) -> tuple[Model, int]:
        """The entry point for the first of some tokens, and how many of them it takes."""
        if not self._prompt_goes_on and not self.length:
            return self._prompt, self._most_in_prompt
        if not self._prompt_goes_on or len(ids) == 1:
            return self._step, 1
        # A short rest joins the last piece, and so spares one pass over the weights.
        size = len(ids) if len(ids) < 2 * _PIECE else _PIECE
        return self._prompt, min(size, self._most_in_prompt)


@dataclass
class Sampler:
    """Chooses a token by its logits: of the `top_k` likeliest, among the fewest that have `top_p` of their weight."""

    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be a number that is not negative, not {self.temperature!r}")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        for name, value, least in (("top_k", self.top_k, 1), ("the seed", self.seed, 0)):
            if value is not None and not _is_count(value, least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
        self._random = np.random.default_rng(self.seed) if self.temperature else None

    def choose(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise InputError(f"the model's greatest logit is {logits[best]}: check its weights, or export it again")
        if self._random is None:
            return best
        ids = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            ids = np.argpartition(logits, -self.top_k)[-self.top_k :]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids] - logits[best]).astype(np.float64) / self.temperature)
        if self.top_p < 1:
            ids, weights = _nucleus(ids, weights, self.top_p)
        ends = np.cumsum(weights)
        return int(ids[np.searchsorted(ends, self._random.random() * ends[-1], side="right")])


def _nucleus(ids: NDArray[Any], weights: NDArray[Any], share: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """The fewest ids that have a share of the weight, with their weights."""
    total = weights.sum()
    # Those below this together have less than what is to be left out, so they need no sorting.
    heavy = np.flatnonzero(weights >= total * (1 - share) / len(weights))
    order = heavy[np.argsort(-weights[heavy], kind="stable")]
    kept = order[: np.searchsorted(np.cumsum(weights[order]), total * share) + 1]
    return ids[kept], weights[kept]
