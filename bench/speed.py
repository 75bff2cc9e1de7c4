"""Inference time beside the rivals', taken in turns so that a machine's drift falls on all alike."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import afe
from converted import MODULES, RivalError, RivalProcess, convert
from engines import LOADERS, RIVALS, load_onnxruntime
from turns import take_turn, wait_until_idle
from workloads import Workload

RIVALS_TOLERANCE, RIVALS_INT8_TOLERANCE = 1e-2, 1 / 3
"""A rival may approximate far more than afe does, and is still timed."""
SLOW_SECONDS = 0.3
SLOW_STRIDE = 3
"""A converted rival whose call is slow takes a turn only in one of so many rounds."""


class WrongAnswerError(Exception):
    pass


def measure_speed(
    workload: Workload, folder: Path, thread_counts: list[int], rounds: int, target: str, rivals: Sequence[str]
) -> Iterator[dict]:
    """One result for each number of threads.

    A lead is a rival's time over ours. The ratio is the lesser of those over ONNX Runtime and OpenVINO.
    """
    model = afe.compile(workload.path, target, calibration=workload.calibration)
    model.save(folder / "package")
    fallbacks = sum(len(stage.nodes) for stage in model.manifest.stages if stage.backend == afe.Backend.CPU.value)
    names, feeds = [tensor.name for tensor in model.outputs], workload.feeds
    del model
    reference = load_onnxruntime(workload.path, 1, optimise=False)(feeds)
    shapes = {name: output.shape for name, output in zip(names, reference, strict=True)}
    yardstick = 0.0
    if workload.quantized:
        yardstick = relative_error(load_onnxruntime(workload.rivals_path, 1)(feeds), reference)
    allowed_of_rivals = RIVALS_INT8_TOLERANCE if workload.quantized else RIVALS_TOLERANCE

    def measure(threads: int, processes: ExitStack) -> dict:
        ours = LOADERS["afe"](folder / "package", threads)
        errors = {"afe": relative_error(ours(feeds), reference)}
        check_errors(errors["afe"], yardstick, reference, workload.quantized)
        players, absent = {"afe": partial(take_turn, partial(ours, feeds))}, {}
        for name in rivals:
            try:
                outputs, player = start_rival(name, workload, shapes, threads, processes)
            except RivalError as error:
                absent[name] = str(error)
                continue
            errors[name] = relative_error(with_shapes(outputs, reference), reference)
            if errors[name] <= allowed_of_rivals:
                players[name] = player
            else:
                absent[name] = f"its outputs are off by {errors.pop(name):.2g} of their size"
        turns = play(players, rounds, absent)
        return {"threads": threads, **figures(turns), "error": errors, "absent": absent, "fallback_nodes": fallbacks}

    for threads in thread_counts:
        with ExitStack() as processes:
            yield measure(threads, processes)


def start_rival(name: str, workload: Workload, shapes: dict, threads: int, processes: ExitStack) -> tuple:
    """A rival's outputs, and a function that takes its turn."""
    if name not in LOADERS:
        process = RivalProcess(name, convert(name, workload), workload.feeds, shapes, threads)
        return processes.enter_context(closing(process)).outputs, process.take_turn
    try:
        call = partial(LOADERS[name](workload.rivals_path, threads), workload.feeds)
        return call(), partial(take_turn, call)
    except Exception as error:  # each has its own kinds
        last_line = str(error).strip().rpartition("\n")[2]
        raise RivalError(f"cannot run: {last_line}") from error


def with_shapes(outputs, reference) -> list:
    """Some rivals leave out axes of size 1."""
    if [output.size for output in outputs] != [output.size for output in reference]:
        return outputs
    return [got.reshape(want.shape) for got, want in zip(outputs, reference, strict=True)]


def figures(turns: dict[str, dict[int, float]]) -> dict:
    """A machine's speed may jump between rounds, so a lead is the median of the leads within each round."""
    times = {name: statistics.median(seconds.values()) * 1e3 for name, seconds in turns.items()}
    rivals = [name for name in turns if name != "afe"]
    ratios = {name: [seconds / turns["afe"][number] for number, seconds in turns[name].items()] for name in rivals}
    leads = {name: statistics.median(ratios[name]) for name in rivals}
    best = min((name for name in rivals if name in RIVALS), key=leads.get, default=None)
    if best is None:
        return {"ms": times, "leads": leads}
    quartiles = np.percentile(ratios[best], [25, 75]).tolist()
    return {"ms": times, "leads": leads, "ratio": leads[best], "ratio_quartiles": quartiles}


def measure_call(folder: Path, target: str) -> dict[str, float]:
    """Each engine's microseconds for a call from Python, on a model that does next to nothing."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Relu (x) }'
    onnx.save(onnx.parser.parse_model(text), path := folder / "relu.onnx")
    afe.compile(path, target).save(folder / "relu")
    engines = {name: LOADERS[name](folder / "relu" if name == "afe" else path, 1) for name in ("afe", *RIVALS)}
    turns = take_turns(engines, {"x": np.ones(4, np.float32)}, 5)
    return {name: statistics.median(seconds) * 1e6 for name, seconds in turns.items()}


def check_errors(ours: float, onnxruntimes: float, reference, quantized: bool) -> None:
    """Refuse to time a wrong answer. The errors are those of `relative_error`."""
    # Rounding differences grow through a quantized network, so ONNX Runtime's own are the yardstick there.
    allowed = max(2 * onnxruntimes, one_step(reference)) if quantized else 1e-4
    if not ours <= allowed:
        raise WrongAnswerError(f"the outputs are off by {ours:.2g} of their size; {allowed:.2g} is allowed")


def relative_error(outputs, reference) -> float:
    """The largest difference in any output, as a fraction of that output's largest magnitude."""
    if [output.shape for output in outputs] != [output.shape for output in reference]:
        return float("inf")
    pairs = [(got.astype(float), want.astype(float)) for got, want in zip(outputs, reference, strict=True)]
    return float(np.max([np.abs(got - want).max() / (np.abs(want).max() or 1) for got, want in pairs]))


def one_step(reference) -> float:
    """One step of an 8-bit output, in the terms of `relative_error`."""
    return max(
        1 / (np.abs(output.astype(float)).max() or 1) if output.dtype.kind in "iu" else 1 / 127 for output in reference
    )


def take_turns(engines: dict, feeds: dict, rounds: int) -> dict[str, list[float]]:
    """Each engine's median time in each round."""
    turns = play({name: partial(take_turn, partial(run, feeds)) for name, run in engines.items()}, rounds, {})
    return {name: list(seconds.values()) for name, seconds in turns.items()}


def play(players: dict[str, Callable[[], float]], rounds: int, absent: dict[str, str]) -> dict[str, dict[int, float]]:
    """The time of each player's turns, by round. One that fails on the way is left out, and `absent` is told why.

    The first player's turn is in the middle of a round, and the next two have theirs just before and after it.
    """
    names = list(players)
    order = [*reversed(names[1::2]), *names[::2]]
    turns = {name: {} for name in names}
    for number in range(rounds):
        for name in order:
            is_slow = name in MODULES and turns[name] and min(turns[name].values()) > SLOW_SECONDS
            if name in absent or (is_slow and number % SLOW_STRIDE):
                continue
            wait_until_idle()
            try:
                turns[name][number] = players[name]()
            except RivalError as error:
                absent[name] = str(error)
    return {name: seconds for name, seconds in turns.items() if name not in absent}
