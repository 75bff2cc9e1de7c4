"""Generate text with a language model's package.

Without --prompt it holds a conversation, with a line of standard input for each turn.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ...errors import InputError
from ..display import counted, print_json, print_notes
from ..exits import FAILED
from ..options import add_json_option, add_package_argument, add_threads_option, positive

if TYPE_CHECKING:
    from ...runtime.model import Model


def configure(parser: argparse.ArgumentParser) -> None:
    add_package_argument(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="the user's message, or the text to go on with")
    parser.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    parser.add_argument("--raw", action="store_true", help="do without the chat template")
    parser.add_argument("--max-tokens", type=positive, metavar="N", help="default: until the model or the context ends")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy; or 1 with --top-k or --top-p")
    add("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the fewest tokens that have this probability")
    add("--seed", type=int, metavar="N", help="the same seed draws the same text")
    add_threads_option(parser)
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    from ...runtime.model import load

    conversation = _Conversation(load(args.package, args.threads), args)
    status = 0
    for prompt in _lines() if args.prompt is None else [args.prompt]:
        answer = _Answer()
        try:
            for piece in conversation.answer(prompt, answer):
                if not args.json:
                    print(piece, end="", flush=True)
        except InputError as error:
            if args.prompt is not None:
                raise
            print(f"afe: error: {error}", file=sys.stderr)
            status = FAILED
            continue
        if args.json:
            print_json(asdict(answer) | answer.speeds)
        else:
            print(flush=True)
            print(answer.summary, file=sys.stderr)
        if answer.ended_by == "context":
            print_notes(["the context is full. Compile with a greater --context for more"])
    return status


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\n")


@dataclass
class _Answer:
    """What one turn gave, and the time that the model took for it."""

    text: str = ""
    ids: list[int] = field(default_factory=list[int])
    ended_by: str = "stop"
    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    """Until the first token was made."""
    decode_seconds: float = 0.0
    """From then until the last."""

    @property
    def speeds(self) -> dict[str, float | None]:
        later = len(self.ids) - 1
        return {
            "prompt_tokens_per_second": self.prompt_tokens / self.prompt_seconds,
            "tokens_per_second": later / self.decode_seconds if later > 0 else None,
        }

    @property
    def summary(self) -> str:
        reading, writing = self.speeds.values()
        read = f"read {counted(self.prompt_tokens, 'token')} at {reading:,.0f} tokens/s"
        return f"{read}; wrote {len(self.ids)}" + (f" at {writing:,.1f} tokens/s" if writing else "")

    def timed(self, ids: Iterator[int]) -> Iterator[int]:
        while True:
            start = time.perf_counter()
            id = next(ids, None)
            if not self.ids:
                self.prompt_seconds = time.perf_counter() - start
            elif id is not None:
                self.decode_seconds += time.perf_counter() - start
            if id is None:
                return
            self.ids.append(id)
            yield id


class _Conversation:
    """The messages so far, and a state that has read them."""

    def __init__(self, model: Model, args: argparse.Namespace):
        from ...api.chat import Tokenizer
        from ...api.generation import language_of

        self._language = language_of(model)
        self._model, self._args, self._tokenizer = model, args, Tokenizer(model)
        self._is_chat = self._tokenizer.has_chat_template and not args.raw
        if args.system is not None and not self._is_chat:
            raise InputError("--system needs the model's chat template. Without one, put that text in the prompt")
        self._messages = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._state = model.new_state()
        self._known: list[int] = []
        """The ids that the state has read, or has pending."""

    def answer(self, prompt: str, answer: _Answer) -> Iterator[str]:
        from ...api.generation import PAST, generate

        args, state = self._args, self._state
        ids, source = self._ids(prompt)
        if source is not None or ids[: len(self._known)] != self._known or ids == self._known:
            state.reset()
            self._known = []
        temperature = args.temperature
        if temperature is None:
            temperature = 0.0 if args.top_k is None and args.top_p is None else 1.0
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": args.top_k, "seed": args.seed}
        sampling["top_p"] = 1.0 if args.top_p is None else args.top_p
        new = ids[len(self._known) :]
        made = generate(self._model, new, args.max_tokens, state=state, source=source, **sampling)
        answer.prompt_tokens = len(state.pending)
        for piece in self._tokenizer.stream(answer.timed(made), after=() if self._is_chat or source else ids):
            answer.text += piece
            yield piece

        self._known = [*ids, *answer.ids]
        if state.sizes[PAST] == len(self._known):
            self._known += state.pending  # the id that ended the text
        else:
            answer.ended_by = "max_tokens" if len(answer.ids) == args.max_tokens else "context"
        self._messages += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer.text}]

    def _ids(self, prompt: str) -> tuple[list[int], dict[str, Sequence[Sequence[int]]] | None]:
        """All that the decoder is to have read before it answers, and the encoder's inputs, if there is one."""
        from ...api.generation import ENCODE

        if (encoder := self._model.entries.get(ENCODE)) is not None:
            if [tensor.dtype for tensor in encoder.inputs] != ["int64"]:
                name = encoder.inputs[0].name
                raise InputError(f"the model's encoder takes {name!r}, and no text. Give that to afe.generate")
            return list(self._language.start), {encoder.inputs[0].name: [self._tokenizer.encode(prompt)]}
        if not self._is_chat:
            return self._tokenizer.encode(prompt), None
        return self._tokenizer.encode_chat([*self._messages, {"role": "user", "content": prompt}]), None
