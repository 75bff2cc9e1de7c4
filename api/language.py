"""From the folder of a language model to the entry points of a package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ..errors import ModelError
from ..frontends.onnx import decoders
from ..frontends.onnx.loading import EditedModel, load_model
from ..frontends.onnx.model_folder import ModelFolder
from ..frontends.onnx.protos import copy_of
from ..frontends.onnx.signature import declared_shape, real_inputs
from ..runtime.manifest import Language
from .entries import Entry
from .generation import ENCODE, PROMPT, STEP

DEFAULT_CONTEXT = 2048
MOST_CONTEXT = 1 << 20
PROMPT_TOKENS = 512
"""The most that `prompt` reads in one run. A longer prompt goes in pieces."""


@dataclass(frozen=True)
class LanguageModel:
    """What there is to compile in a folder, and what else its package keeps."""

    entries: dict[str, Entry]
    language: Language
    files: Mapping[str, bytes]

    @staticmethod
    def read(path: Path, context: int | None) -> LanguageModel:
        folder = ModelFolder.read(path)
        context = _checked_context(context, folder.longest_context)
        ranges = {decoders.TOKENS: (1, min(context, PROMPT_TOKENS)), decoders.PAST: (0, context)}
        ranges |= dict.fromkeys((decoders.SOURCE, decoders.ENCODED_LENGTH, decoders.ATTENDED_LENGTH), (1, context))

        encoding: dict[str, Entry] = {}
        frames = None
        if folder.encoder is not None:
            encoder = EditedModel(load_model(folder.encoder), folder.encoder)
            frames = decoders.edit_encoder(encoder.proto)
            state = {decoders.ENCODED: encoder.proto.graph.output[0].name}
            encoding[ENCODE] = Entry(encoder, dims=_dims(encoder, ranges), state=state)

        later = EditedModel(load_model(folder.later), folder.later)
        caches = decoders.find_caches(later.proto.graph, folder.number("head_size", "head_dim"), frames)
        vocabulary = decoders.vocabulary_of(later.proto.graph, folder.number("vocab_size"))
        decoders.fit_rotary_tables(later.proto.graph, context)
        first = later
        if folder.first != folder.later:
            first = EditedModel(load_model(folder.first), folder.first)
        elif decoders.has_branches(later.proto.graph):
            first = EditedModel(copy_of(later.proto), folder.first)
        if first is not later:
            decoders.edit_decoder(first.proto, caches, vocabulary, frames, has_past=False)
        decoders.edit_decoder(later.proto, caches, vocabulary, frames, has_past=True)

        # What is made from the encoder's result is written at the start of a text, and then only read.
        all_written = {name: cache.output for name, cache in caches.items()}
        some_written = {name: None if cache.is_of_encoder else cache.output for name, cache in caches.items()}
        entries = {
            PROMPT: _decoder(first, ranges, some_written if first is later else all_written),
            STEP: _decoder(later, ranges | {decoders.TOKENS: (1, 1)}, some_written),
        }
        start = folder.ids("decoder_start_token_id") if encoding else ()
        language = Language(context, vocabulary, folder.ids("eos_token_id"), start)
        return LanguageModel(entries | encoding, language, folder.files)


def _checked_context(context: object, longest: int | None) -> int:
    if context is None:
        return min(DEFAULT_CONTEXT, longest or DEFAULT_CONTEXT)
    most = min(longest or MOST_CONTEXT, MOST_CONTEXT)
    if not isinstance(context, Integral) or not 2 <= int(context) <= most:
        raise ModelError(f"the context must be from 2 to {most} tokens for this model, not {context!r}")
    return int(context)


def _dims(model: EditedModel, ranges: Mapping[str, tuple[int, int]]) -> dict[str, int | tuple[int, int]]:
    """Those of the ranges that the model's inputs name."""
    named = {size for input in real_inputs(model.proto.graph) for size in declared_shape(input) or ()}
    return {name: limits for name, limits in ranges.items() if name in named}


def _decoder(model: EditedModel, ranges: Mapping[str, tuple[int, int]], caches: Mapping[str, str | None]) -> Entry:
    state = dict(caches)
    if any(input.name == decoders.ENCODED for input in model.proto.graph.input):
        state[decoders.ENCODED] = None
    return Entry(model, dims=_dims(model, ranges), outputs=[decoders.LOGITS], state=state)
