"""Text for a language model: its tokenizer and its chat template, from the files that its package keeps."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any, cast

from ..errors import InputError, PackageError
from ..runtime.model import Model
from .chat_template import render_chat
from .generation import language_of

Message = Mapping[str, str]
"""A `role` and its `content`."""

_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """Turns text into a model's ids and back. It needs the extra `afe[generate]`."""

    def __init__(self, model: Model):
        language_of(model)
        files = model.package.files
        if _TOKENIZER not in files:
            raise PackageError(
                f"the package has no {_TOKENIZER}, as the model's folder had none. Put it there, and compile again"
            )
        try:
            library = import_module("tokenizers")
        except ImportError:
            raise InputError("text needs the library tokenizers: pip install 'afe[generate]'") from None
        self._settings: dict[str, Any] = {}
        name = _TOKENIZER
        try:
            self._tokenizer: Any = library.Tokenizer.from_buffer(files[name].tobytes())
            for name in _SETTINGS:
                self._settings |= json.loads(files[name].tobytes()) if name in files else {}
            name = _TEMPLATE
            self._template = files[name].tobytes().decode() if name in files else _template_in(self._settings)
        except Exception as error:  # The library raises plain Exceptions.
            raise PackageError(f"the model's {name} is damaged: {error}. Export and compile it again") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, plain: bool = False) -> list[int]:
        """The ids of a text, with those that the model expects around one, unless it is to be `plain`."""
        try:
            text.encode()
        except (AttributeError, UnicodeEncodeError):
            raise InputError("the text must be one string of valid Unicode") from None
        return self._tokenizer.encode(text, add_special_tokens=not plain).ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a conversation, up to where the model is to answer. A message has a `role` and a `content`."""
        if self._template is None:
            raise InputError("the model has no chat template: give it plain text")
        if not _are_messages(messages):
            raise InputError('a conversation is a list of messages such as {"role": "user", "content": "Hello"}')
        tokens = {name: _text_of(token) for name, token in self._settings.items() if name.endswith("_token") and token}
        return self.encode(render_chat(self._template, messages, tokens), plain=True)

    def decode(self, ids: Iterable[int]) -> str:
        try:
            return self._tokenizer.decode(list(ids))
        except (TypeError, OverflowError):
            raise InputError("token ids are whole numbers, and not negative") from None

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of ids in pieces, as they come. A character of several tokens waits until it is whole."""
        # A token's text depends on the one before it, as where a word's first space is left out at the start.
        window = list(after[-1:])
        shown, waiting = self.decode(window), 0
        for id in ids:
            window.append(id)
            waiting += 1
            text = self.decode(window)
            if len(text) > len(shown) and not text.endswith(_INCOMPLETE):
                yield text[len(shown) :]
                window, waiting = window[-waiting:], 0
                shown = self.decode(window)
        if rest := self.decode(window)[len(shown) :]:
            yield rest


def _template_in(settings: Mapping[str, Any]) -> str | None:
    """Older folders have the template among the settings, or a list of named ones."""
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in cast(list[Any], template) if each["name"] == "default"), None)
    return template


def _text_of(token: Any) -> Any:
    """A special token is its text, or a record that has it."""
    return cast(dict[str, Any], token).get("content") if isinstance(token, dict) else token


def _are_messages(messages: Any) -> bool:
    listed = cast(Sequence[Any], messages) if isinstance(messages, list | tuple) else [None]
    return all(isinstance(message, Mapping) and "role" in message for message in listed)
