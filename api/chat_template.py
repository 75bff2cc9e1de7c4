"""Rendering a model's chat template, with what transformers' own environment offers one."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InputError


class _Generation(Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # pyright: ignore[reportIncompatibleVariableOverride]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def render_chat(template: str, messages: Sequence[Mapping[str, str]], tokens: Mapping[str, Any]) -> str:
    """The conversation up to where the model is to answer. `tokens` has the special ones, such as `eos_token`."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    names = {**tokens, "raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    names |= {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return environment.from_string(template).render(names)
    except Exception as error:  # A template is a program.
        raise InputError(f"the model's chat template failed: {error}. --raw does without it") from None
