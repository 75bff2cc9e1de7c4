"""Engines that generate text, each timed at prefill and at decode. All rates are in tokens a second."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import afe
from afe.api.inspection.decoding import OrtDecoder

PROMPT_TOKENS, DECODED_TOKENS, CONTEXT = 128, 32, 2048
_IDS = np.random.default_rng(0).integers(1000, 40000, CONTEXT).tolist()


class Engine:
    """One that runs in this process."""

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        """Greedy tokens without end. Nothing is computed before the first is asked for."""
        raise NotImplementedError

    def prefill(self) -> float:
        """Up to the first new token."""
        tokens = self.tokens(_IDS[:PROMPT_TOKENS])
        start = time.perf_counter()
        next(tokens)
        return PROMPT_TOKENS / (time.perf_counter() - start)

    def decode(self, depth: int, repeats: int = 1) -> list[float]:
        """The tokens after a prompt of `depth`, in so many groups."""
        tokens = self.tokens(_IDS[:depth])
        next(tokens)
        rates = []
        for _ in range(repeats):
            start = time.perf_counter()
            for _ in range(DECODED_TOKENS):
                next(tokens)
            rates.append(DECODED_TOKENS / (time.perf_counter() - start))
        return rates


class Afe(Engine):
    def __init__(self, package: Path, threads: int):
        self.model = afe.load(package, threads)
        self._state = self.model.new_state()

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        self._state.reset()
        return afe.generate(self.model, prompt, stop=[], state=self._state)


class OnnxRuntime(Engine):
    def __init__(self, folder: Path, threads: int):
        self._decoder = OrtDecoder(folder, threads)

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        self._decoder.reset()
        while True:
            prompt = [int(self._decoder.read(prompt).argmax())]
            yield prompt[0]


class Genai(Engine):
    """onnxruntime-genai, with one buffer for the past and the present, as its builder sets it up."""

    def __init__(self, folder: Path, threads: int):
        import onnxruntime_genai

        self._library, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = onnxruntime_genai.Model(config)

    def tokens(self, prompt: list[int]) -> Iterator[int]:
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(do_sample=False, max_length=CONTEXT, min_length=CONTEXT - 1)
        generator = self._library.Generator(self._model, settings)

        def made() -> Iterator[int]:
            generator.append_tokens(prompt)
            while True:
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])

        return made()


class LlamaCpp:
    """llama.cpp's own benchmark, with flash attention or without: whichever is quicker the first time."""

    def __init__(self, program: Path, model: Path, threads: int):
        self._command = [str(program), "--model", str(model), "--threads", str(threads), "--output", "json"]
        self._flash_attention: dict[tuple[int, ...], str] = {}

    def _rates(self, prompt: int, decoded: int, depth: int, repeats: int) -> list[float]:
        test = prompt, decoded, depth
        choices = [self._flash_attention[test]] if test in self._flash_attention else ["0", "1"]
        options = {"-p": prompt, "-n": decoded, "-d": depth, "-r": repeats, "-fa": ",".join(choices)}
        words = [str(word) for option in options.items() for word in option]
        results = json.loads(subprocess.run([*self._command, *words], capture_output=True, check=True).stdout)
        self._flash_attention[test], best = max(zip(choices, results, strict=True), key=lambda pair: pair[1]["avg_ts"])
        return best["samples_ts"]

    def prefill(self) -> float:
        return self._rates(PROMPT_TOKENS, 0, 0, 1)[0]

    def decode(self, depth: int, repeats: int = 1) -> list[float]:
        return self._rates(0, DECODED_TOKENS, depth, repeats)
