"""Is the mapper's choice a good one? Time it beside 20 other legal mappings, on a sample of real layers.

The others are the ten next best by the cost model, and ten drawn from the rest of its candidates. A layer that
is fused a tile at a time is timed with the six next best sizes of tile, and two other mappings of each of its kernels.
With a bound on the loss, which is the time of the choice over that of the fastest, the exit status is 1 if the bound
is passed.
"""

import argparse
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import afe
from afe.api.compiler import read_model, run_passes
from afe.api.tuning import Plan, measure, members, rival_tiles, tunable_kernels
from afe.dialects.apu import ApuKernelOp
from afe.dialects.common.locations import node_names
from afe.dialects.common.module import set_target
from afe.mapping.cpu.search import best_mapping, runners_up
from afe.passes.pipeline import PASSES
from afe.passes.schedule.map_loops import fused_mappings, problem_of
from afe.targets.cpu import Cpu
from afe.targets.target import Target, load_target
from workloads import prepare

MODELS = ("resnet50", "efficientnet-lite0", "minilm", "ppocr-det")
NEXT_BEST = 10
AT_RANDOM = 10
OTHER_TILES = 6
OTHERS_INSIDE = 2
TILE_SLACK = 1.5
"""The rivals' register tiles may be estimated to be this much slower than the best."""


@dataclass(frozen=True)
class Trial:
    layer: str
    seconds: Sequence[float]
    """The mapper's choice comes first."""

    @property
    def loss(self) -> float:
        return self.seconds[0] / min(self.seconds)


def distinct_layers(name: str, target: Target) -> list[ApuKernelOp]:
    """A model's kernels with convolutions and matrix products, as they are just before they are mapped."""
    with tempfile.TemporaryDirectory() as folder:
        module = read_model(prepare(name, Path(folder)).path)
    set_target(module, target)
    names = list(PASSES)
    run_passes(module, [PASSES[name]() for name in names[: names.index("map-loops")]])
    kernels = tunable_kernels(module)
    return list(
        {tuple(problem_of(each, target.cpu) for each in members(kernel)): kernel for kernel in kernels}.values()
    )


def plain_plans(kernel: ApuKernelOp, cpu: Cpu, draw: random.Random) -> list[Plan]:
    """The mapper's choice and then its rivals; none if there are too few to compare."""
    problem = problem_of(kernel, cpu)
    others = runners_up(problem, slack=TILE_SLACK)
    if len(others) < NEXT_BEST + AT_RANDOM:
        return []
    mappings = [best_mapping(problem).mapping, *others[:NEXT_BEST], *draw.sample(others[NEXT_BEST:], AT_RANDOM)]
    return [(mapping,) for mapping in mappings]


def fused_plans(kernel: ApuKernelOp, cpu: Cpu) -> list[Plan]:
    """The mapper's choice, then other sizes of tile, and then other mappings of each fused kernel in turn."""
    plans = [fused_mappings(kernel, cpu, tile) for tile in (None, *rival_tiles(kernel, cpu)[:OTHER_TILES])]
    for member in members(kernel):
        plans += [fused_mappings(kernel, cpu, ranks={member: rank + 1}) for rank in range(OTHERS_INSIDE)]
    return list(dict.fromkeys(plans))


def trials(name: str, target: Target, plain: int, fused: int, draw: random.Random) -> Iterator[Trial]:
    """Time so many of a model's plain and fused layers, drawn from those that have enough mappings to compare."""
    layers, cpu = distinct_layers(name, target), target.cpu
    draw.shuffle(layers)
    plain_layers = ((kernel, plain_plans(kernel, cpu, draw)) for kernel in layers if not kernel.producers)
    fused_layers = ((kernel, fused_plans(kernel, cpu)) for kernel in layers if kernel.producers)
    for kind, count in ((plain_layers, plain), (fused_layers, fused)):
        for kernel, plans in islice(((kernel, plans) for kernel, plans in kind if len(plans) > 1), count):
            seconds = measure(kernel, plans, lambda module: afe.compile(module, target=target, threads=1))
            note = f" ({len(members(kernel))} fused)" if kernel.producers else ""
            yield Trial(node_names(kernel)[0] + note, seconds)


def failures(timed: Sequence[Trial], max_loss: float, max_mean_loss: float) -> list[str]:
    """A sentence for each bound that is passed."""
    if not timed:
        return ["no layer has enough mappings to compare"]
    found = [f"{trial.layer} loses {trial.loss:.2f}, over {max_loss}" for trial in timed if trial.loss > max_loss]
    mean = statistics.geometric_mean(trial.loss for trial in timed)
    if mean > max_mean_loss:
        found.append(f"the mean loss is {mean:.2f}, over {max_mean_loss}")
    return found


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--layers", type=int, default=3, help="how many plain ones to draw from each model")
    parser.add_argument("--fused", type=int, default=1, help="how many of those that are fused a tile at a time")
    parser.add_argument("--target", default="host", help="a target whose code this machine can run")
    parser.add_argument("--max-loss", type=float, default=math.inf, help="the bound for any one layer")
    parser.add_argument("--max-mean-loss", type=float, default=math.inf, help="the bound for their geometric mean")
    args = parser.parse_args(arguments)
    target, draw = load_target(args.target), random.Random(0)

    print("| model | layer | chosen (us) | fastest (us) | slowest (us) | chosen / fastest |")
    print("|---|---|---|---|---|---|")
    timed: list[Trial] = []
    for name in args.models:
        for trial in trials(name, target, args.layers, args.fused, draw):
            times = (trial.seconds[0], min(trial.seconds), max(trial.seconds))
            figures = " | ".join(f"{seconds * 1e6:.0f}" for seconds in times)
            print(f"| {name} | {trial.layer} | {figures} | {trial.loss:.2f} |", flush=True)
            timed.append(trial)
    problems = failures(timed, args.max_loss, args.max_mean_loss)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
