"""Measures language and speech models beside onnxruntime-genai, llama.cpp and ONNX Runtime: `make bench-generate`.

The status is 1 if an answer is wrong. A figure that misses its goal is only marked.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import afe
from afe.api.inspection.decoding import OrtDecoder
from afe.api.inspection.divergence import TOLERANCE, divergence
from language_assets import asset
from language_engines import CONTEXT, DECODED_TOKENS, Afe, Genai, LlamaCpp, OnnxRuntime
from run import describe_machine
from turns import wait_until_idle

INT4, FLOAT, WHISPER = "smollm2-135m-int4", "smollm2-135m", "whisper-tiny"
QUESTION = "Tell me a long story about a lighthouse keeper."
SHORT, LONG = 112, 1500
"""The tokens before those that are decoded."""
LONG_REPEATS = 3
DECODE_GOALS, PREFILL_GOAL, FLOAT_GOAL, WHISPER_GOAL = {1: 1.9, 2: 1.4}, 2.0, 1.4, 1.3
PARTS = ("size", "answers", "int4", "long", "float32", "whisper")
AFE = (sys.executable, "-m", "afe")


class Benchmark:
    """Each of the `PARTS` is a method, which prints its figures as it has them."""

    def __init__(self, folder: Path, threads: list[int], rounds: int, as_json: bool):
        self.folder, self.threads, self.rounds, self.as_json = folder, threads, rounds, as_json
        self.rows: list[dict] = []
        self.is_wrong = False

    def report(self, name: str, value: float, *, least: float | None = None, most: float | None = None, **details):
        is_met = (least is None or value >= least) and (most is None or value <= most)
        self.rows.append({"name": name, "value": value, "least": least, "most": most, "met": is_met, **details})
        goal = ""
        if least is not None or most is not None:
            goal = f"at least {least}" if most is None else f"at most {most}"
            goal += "" if is_met else ": SHORT"
        figures = ", ".join(f"{key.replace('_', ' ')} {number:.4g}" for key, number in details.items())
        print(f"{name:44} {value:8.4g}  {goal:22} {figures}", file=sys.stderr if self.as_json else sys.stdout)
        return is_met

    def package(self, name: str) -> Path:
        if not (self.folder / name).exists():
            afe.compile(asset(name)).save(self.folder / name)
        return self.folder / name

    def size(self) -> None:
        source, package = asset(INT4), self.folder / INT4
        with tempfile.TemporaryDirectory() as empty:
            command = [*AFE, "compile", source, "-o", package, "--context", str(CONTEXT)]
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, env=os.environ | {"AFE_CACHE_DIR": empty})
            self.report("int4: seconds to compile, cold", time.perf_counter() - start, most=120)
        ours = sum(path.stat().st_size for path in package.rglob("*") if path.is_file())
        theirs = sum(path.stat().st_size for path in source.glob("*.onnx*"))
        self.report("int4: package over ONNX files", ours / theirs, most=1.15, MB=ours / 1e6)
        for name, prompt in (("a short chat", QUESTION), ("a full context", "one " * (CONTEXT - 100))):
            command = [*AFE, "generate", str(package), "--prompt", prompt, "--max-tokens", "64"]
            self.report(f"int4: MB of a process, {name}", peak_megabytes(command), most=250)

    def answers(self) -> None:
        model = afe.load(self.package(FLOAT))
        prompt = afe.Tokenizer(model).encode_chat([{"role": "user", "content": QUESTION}])
        same = same_start(list(afe.generate(model, prompt, 64, stop=[])), OrtDecoder(asset(FLOAT)).greedy(prompt, 64))
        self.is_wrong |= not self.report("float: greedy tokens as ONNX Runtime's", same, least=64)
        found = divergence(afe.load(self.package(INT4)), asset(INT4), QUESTION)
        self.is_wrong |= not self.report("int4: mean KL from accuracy level 1", found.mean, most=TOLERANCE)

    def _int4_engines(self, threads: int) -> dict:
        return {
            "afe": Afe(self.package(INT4), threads),
            "genai": Genai(asset(INT4), threads),
            "llama.cpp": LlamaCpp(asset("llama-bench"), asset("smollm2-135m-q4_0.gguf"), threads),
        }

    def int4(self) -> None:
        for threads in self.threads:
            engines = self._int4_engines(threads)
            decode = self._in_turns(engines, lambda engine: engine.decode(SHORT)[0])
            limit = self._memory_limit(engines["afe"].model, SHORT + DECODED_TOKENS // 2, threads)
            self._compare(f"int4 decode, {threads} thread(s)", decode, DECODE_GOALS.get(threads), memory_limit=limit)
            prefill = self._in_turns(engines, lambda engine: engine.prefill())
            self._compare(f"int4 prefill, {threads} thread(s)", prefill, PREFILL_GOAL)

    def long(self) -> None:
        for threads in self.threads:
            engines, rates = self._int4_engines(threads), {}
            for name, engine in engines.items():
                wait_until_idle()
                rates[name] = statistics.median(engine.decode(LONG, LONG_REPEATS))
            limit = self._memory_limit(engines["afe"].model, LONG + DECODED_TOKENS * LONG_REPEATS // 2, threads)
            self._compare(f"int4 decode after {LONG}, {threads} thread(s)", rates, None, memory_limit=limit)

    def float32(self) -> None:
        for threads in self.threads:
            engines = {"afe": Afe(self.package(FLOAT), threads), "onnxruntime": OnnxRuntime(asset(FLOAT), threads)}
            rates = self._in_turns(engines, lambda engine: engine.decode(SHORT)[0])
            limit = self._memory_limit(engines["afe"].model, SHORT + DECODED_TOKENS // 2, threads)
            self._compare(f"float decode, {threads} thread(s)", rates, FLOAT_GOAL, memory_limit=limit)

    def whisper(self) -> None:
        """From the sound's samples to the last token."""
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "transcribe.py"))
        samples = example["read_sound"](str(asset("speech.wav")))
        for threads in self.threads:
            model, oracle = afe.load(self.package(WHISPER), threads), OrtDecoder(asset(WHISPER), threads)
            (heard,), language = model.entries["encode"].inputs, model.manifest.language
            prompt, transcripts = example["start_ids"](afe.Tokenizer(model), "en"), {}

            def rate(engine, heard=heard, language=language, prompt=prompt, transcripts=transcripts) -> float:
                start = time.perf_counter()
                source = {heard.name: example["features"](samples, *heard.shape[1:])}
                if isinstance(engine, OrtDecoder):
                    engine.reset(source)
                    transcripts[engine] = engine.greedy(prompt, language.context - len(prompt), language.stop)
                else:
                    transcripts[engine] = list(afe.generate(engine, prompt, source=source))
                return 1 / (time.perf_counter() - start)

            rates = self._in_turns({"afe": model, "onnxruntime": oracle}, rate)
            ours, theirs = transcripts[model], transcripts[oracle]
            name, count = f"whisper, {threads} thread(s)", max(len(ours), len(theirs))
            self.is_wrong |= not self.report(f"{name}: tokens as ONNX Runtime's", same_start(ours, theirs), least=count)
            self._compare(f"{name}: transcripts a second", rates, WHISPER_GOAL)

    def _in_turns(self, engines: dict, measure) -> dict:
        """Each engine's median. They take turns, so that a machine's drift falls on all alike."""
        rates = defaultdict(list)
        for _ in range(self.rounds):
            for name, engine in engines.items():
                wait_until_idle()
                rates[name].append(measure(engine))
        return {name: statistics.median(each) for name, each in rates.items()}

    def _compare(self, name: str, rates: dict, goal, **details) -> None:
        best = max(rate for engine, rate in rates.items() if engine != "afe")
        self.report(name, rates["afe"] / best, least=goal, **rates, **details)

    def _memory_limit(self, model: afe.Model, past: int, threads: int):
        """The tokens a second at which this machine can read the weights and a cache of `past` tokens."""
        program = self.folder / "bandwidth"
        if not program.exists():
            source = Path(__file__).with_name("bandwidth.c")
            subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True)
        state = model.new_state()
        state.sizes["past"] = past
        size = model.manifest.weight_bytes + sum(state[tensor.name].nbytes for tensor in model.manifest.state)
        wait_until_idle()
        return float(subprocess.check_output([program, str(size / 1e6), str(threads)])) * 1e9 / size


def same_start(ours: list[int], theirs: list[int]) -> int:
    """How many tokens agree before the first that does not."""
    count = min(len(ours), len(theirs))
    return int(np.cumprod(np.equal(ours[:count], theirs[:count])).sum())


def peak_megabytes(command: list[str]) -> float:
    """A small process starts the command, as a child's peak includes its parent's size."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, *command])) * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N", help="default: 1 2")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--packages", type=Path, metavar="DIR", help="keep the packages here, and use those it has")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    machine = describe_machine("host")
    print(*(f"{key}: {value}" for key, value in machine.items()), sep="; ", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="afe-bench-") as temporary:
        benchmark = Benchmark(args.packages or Path(temporary), args.threads, args.rounds, args.json)
        benchmark.folder.mkdir(parents=True, exist_ok=True)
        for part in args.parts or PARTS:
            getattr(benchmark, part)()
    if args.json:
        print(json.dumps({"machine": machine, "results": benchmark.rows}, indent=2))
    return int(benchmark.is_wrong)


if __name__ == "__main__":
    sys.exit(main())
