"""Does the cost model predict real hardware? Price each measured run of Gemmini in a CSV file, and compare.

A row has the array's side (`array`), the layer (`kind`, `input`, `stride` and the loops OX, OY, C, K, FX, FY), the tile
of one command (`tile_OX` and so on), the source's `mapping` in Timeloop's notation, and the measured `cycles`, which
--json does not read. The runs are those of DOSA (Hong et al., MICRO 2023). Every prediction is
`afe.mapping.evaluate` on the target.
"""

import argparse
import csv
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from afe.algebra.nest import SpatialMapping
from afe.algebra.rounding import ceil_div
from afe.errors import AfeError
from afe.mapping import Layer, TemporalMapping, Window, evaluate
from afe.targets.accelerator import Accelerator, Memory
from afe.targets.target import load_target

TILE_ORDER = ("OX", "OY", "C", "FX", "FY", "K")
"""The hardware's loops inside a tile, innermost first."""
SUMMED = ("C", "FX", "FY")
TIMELOOP_NAMES = {"P": "OX", "Q": "OY", "R": "FX", "S": "FY", "C": "C", "K": "K"}
APART = 1.1
"""Two runs of a layer are a pair to be ordered if one takes this many times the other's cycles."""

ISSUE_TIMES = ("matmul_issue_cycles", "conv_issue_cycles")
BURST_TIMES = ("burst_beats", "read_burst_cycles", "write_burst_cycles")
ROUGH_ROUNDS = 4
SAMPLED_RUNS = 200
"""The most runs that a rough round of a fit prices, spread evenly over those that it is given."""
NUDGE = 0.1
"""The share by which a field is changed to find its slope."""
TYPICAL_ERROR = 0.1
"""Runs that are much further off than this count for little in a fit."""

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Run:
    side: int
    layer: Layer
    spatial: SpatialMapping
    temporal: TemporalMapping
    cycles: int
    """Measured, or 0 if that was not read."""


class Fields(NamedTuple):
    """The fields of the target that are fitted, with the round numbers from which a fit starts."""

    matmul_issue_cycles: float = 100
    conv_issue_cycles: float = 100
    start_cycles: float = 500
    burst_beats: int = 8
    """Those of a whole burst, which give the DRAM's `bandwidth_max`."""
    read_burst_cycles: int = 1
    write_burst_cycles: int = 1

    def set_in(self, target: Accelerator) -> Accelerator:
        *on_chip, dram = target.memories
        bandwidth = ceil_div(dram.burst_size, self.burst_beats)
        dram = replace(
            dram,
            read_burst_cycles=self.read_burst_cycles,
            write_burst_cycles=self.write_burst_cycles,
            ports=tuple(replace(port, bandwidth_max=bandwidth) for port in dram.ports),
        )
        issue = {"matmul": self.matmul_issue_cycles, "conv": self.conv_issue_cycles, "start": self.start_cycles}
        return replace(target, memories=(*on_chip, dram), commands=replace(target.commands, **issue))


def parse_run(row: dict[str, str], is_measured: bool) -> Run:
    side, sizes = int(row["array"]), {loop: int(row[loop]) for loop in TILE_ORDER}
    lengths = {"Y": int(row["input"]) if row["kind"] == "conv" else 1, "X": int(row["input"])}
    windows = [
        Window(f"O{axis}", f"F{axis}", length, int(row["stride"]), padding=sizes[f"F{axis}"] // 2)
        for axis, length in lengths.items()
    ]
    tile = {loop: min(int(row[f"tile_{loop}"]), size) for loop, size in sizes.items()}
    # A tile is whole steps of the array, so its channels are cut into equal blocks.
    steps = tile | {loop: ceil_div(tile[loop], side) for loop in ("K", "C")}
    lanes = {loop: ceil_div(tile[loop], steps[loop]) for loop in tile}
    tiles = {loop: ceil_div(size, steps[loop] * lanes[loop]) for loop, size in sizes.items()}

    # Whatever the source's order says, the hardware finishes a tile's sums before it moves on.
    _, *outermost_first = row["mapping"].split(" - ")[0].split()
    stated = [TIMELOOP_NAMES[word[0]] for word in reversed(outermost_first) if word[0] in TIMELOOP_NAMES]
    order = dict.fromkeys([*stated, *TILE_ORDER])
    pixels = [(loop, steps[loop]) for loop in TILE_ORDER[:2] if steps[loop] > 1]
    in_tile = [(loop, steps[loop]) for loop in TILE_ORDER if steps[loop] > 1]
    in_sums = in_tile + [(loop, tiles[loop]) for loop in order if loop in SUMMED and tiles[loop] > 1]
    loops = in_sums + [(loop, tiles[loop]) for loop in order if loop not in SUMMED and tiles[loop] > 1]
    boundaries = {
        "O": {"accumulator": len(in_sums)},
        "W": {"registers": len(pixels), "scratchpad": len(in_tile)},
        "I": {"scratchpad": len(in_tile)},
    }
    spatial = {"D1": {"K": lanes["K"]}, "D2": {"C": lanes["C"]}}
    cycles = int(row["cycles"]) if is_measured else 0
    return Run(side, Layer.conv(sizes, windows), spatial, TemporalMapping(tuple(loops), boundaries), cycles)


def read_runs(path: Path, is_measured: bool = True) -> list[Run]:
    runs: list[Run] = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file, restval="")
        for row in rows:
            try:
                runs.append(parse_run(row, is_measured))
            except KeyError as error:
                sys.exit(f"{path} has no column {error}; see --help")
            except (ValueError, ZeroDivisionError, AfeError) as error:
                sys.exit(f"{path}:{rows.line_num}: {error}")
    return runs or sys.exit(f"{path} has no runs")


@cache
def with_side(target: Accelerator, side: int) -> Accelerator:
    """The target with another array, and so with other rows in its memories on chip."""
    _, old_side = target.axes[0]

    def scaled(memory: Memory) -> Memory:
        if memory is target.memories[-1] or not memory.served_axes:
            return memory
        widths = [port.bandwidth_max * side // old_side for port in memory.ports]
        ports = (
            replace(x, bandwidth_min=bits, bandwidth_max=bits) for x, bits in zip(memory.ports, widths, strict=True)
        )
        return replace(memory, ports=tuple(ports))

    return replace(
        target,
        axes=tuple((axis, side) for axis, _ in target.axes),
        memories=tuple(map(scaled, target.memories)),
        dataflow=target.dataflow and replace(target.dataflow, preload_cycles=side, instruction_pixels=side),
    )


def predict(runs: Sequence[Run], target: Accelerator) -> Floats:
    return np.array([evaluate(x.layer, with_side(target, x.side), x.spatial, x.temporal).cycles for x in runs])


def errors_of(fields: Fields, runs: Sequence[Run], target: Accelerator) -> Floats:
    """The logarithm of each run's predicted cycles over its measured ones."""
    return np.log([_cycles_with(fields, run, target) / run.cycles for run in runs])


@cache
def _cycles_with(fields: Fields, run: Run, target: Accelerator) -> float:
    """Kept, since the fits of different folds try many of the same fields."""
    return predict([run], fields.set_in(target))[0]


def with_host_times_improved(fields: Fields, names: Sequence[str], runs: Sequence[Run], target: Accelerator) -> Fields:
    """A Gauss-Newton step of some of the host's times, with Cauchy's weights against outliers."""
    errors, values = errors_of(fields, runs, target), fields._asdict()
    nudged = (fields._replace(**{name: values[name] * (1 + NUDGE)}) for name in names)
    slopes = np.array([errors_of(x, runs, target) - errors for x in nudged]).T / NUDGE
    change = np.zeros(len(names))
    for _ in range(20):
        weights = 1 / np.hypot(1, (errors + slopes @ change) / TYPICAL_ERROR)
        change = np.linalg.lstsq(slopes * weights[:, None], -errors * weights)[0]
    factors = np.clip(1 + change, 1 / 2, 3).tolist()  # The slopes hold only nearby.
    return fields._replace(**{name: round(values[name] * x) for name, x in zip(names, factors, strict=True)})


def with_best_bursts(fields: Fields, runs: Sequence[Run], target: Accelerator) -> Fields:
    """Change a burst's times by a cycle for as long as that helps. They are too few cycles to have a slope."""

    def loss(fields: Fields) -> float:
        return np.log1p((errors_of(fields, runs, target) / TYPICAL_ERROR) ** 2).sum()

    while True:
        values = fields._asdict()
        steps = [(name, values[name] + step) for name in BURST_TIMES for step in (-1, 1)]
        neighbours = [fields._replace(**{name: cycles}) for name, cycles in steps if cycles > 0]
        best = min([fields, *neighbours], key=loss)
        if best == fields:
            return fields
        fields = best


def fit(runs: Sequence[Run], target: Accelerator) -> Fields:
    """The issue times roughly, then the bursts, and then all of the host's times."""
    fields, sample = Fields(), runs[:: ceil_div(len(runs), SAMPLED_RUNS)]
    for _ in range(ROUGH_ROUNDS):
        fields = with_host_times_improved(fields, ISSUE_TIMES, sample, target)
    # Rounded to tens, the issue times of different folds mostly agree, so their searches for bursts share a cache.
    fields = fields._replace(**{name: round(getattr(fields, name), -1) for name in ISSUE_TIMES})
    fields = with_best_bursts(fields, runs, target)
    return with_host_times_improved(fields, [*ISSUE_TIMES, "start_cycles"], runs, target)


def predict_held_out(runs: Sequence[Run], target: Accelerator, folds: int) -> Floats:
    """Each run's cycles, by fields that were fitted without any run of its layer."""
    fold_of, predicted = layer_numbers(runs) % folds, np.zeros(len(runs))
    for fold in range(folds):
        fields = fit([run for run, own in zip(runs, fold_of, strict=True) if own != fold], target)
        print(f"without fold {fold + 1}: {fields}", file=sys.stderr)
        held_out = [run for run, own in zip(runs, fold_of, strict=True) if own == fold]
        predicted[fold_of == fold] = predict(held_out, fields.set_in(target))
    return predicted


def layer_numbers(runs: Sequence[Run]) -> NDArray[np.int64]:
    numbers: dict[Layer, int] = {}
    return np.array([numbers.setdefault(run.layer, len(numbers)) for run in runs])


def scores(runs: Sequence[Run], predicted: Floats) -> dict[str, float]:
    measured, layers = np.array([run.cycles for run in runs]), layer_numbers(runs)
    errors = np.abs(predicted / measured - 1)
    slower, faster = np.nonzero((layers[:, None] == layers) & (measured[:, None] > APART * measured))
    picks = [
        measured[own][predicted[own].argmin()] / measured[own].min()
        for own in (layers == n for n in set(layers.tolist()))
    ]
    figures = {
        "median error": float(np.median(errors)),
        "90th percentile": float(np.quantile(errors, 0.9)),
        "pairs in order": float(np.mean(predicted[slower] > predicted[faster])) if len(slower) else float("nan"),
        "mean loss of the run that it picks": float(np.mean(picks)) - 1,
    }
    sides = np.array([run.side for run in runs])
    return figures | {
        f"median error, side {n}": float(np.median(errors[sides == n])) for n in sorted(set(sides.tolist()))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="the CSV file")
    parser.add_argument("--target", default="gemmini", help="a bundled name, or a file with the same memories")
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="write the cycles of each row, one a line")
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--fit", action="store_true", help="fit the target's fields to these runs first, and print them")
    choice(
        "--folds", type=int, choices=range(2, 11), help="predict each of so many sets of layers by a fit to the others"
    )
    choice("--json", action="store_true", help='print {"cycles": [...]}, with a prediction for each row')
    args = parser.parse_args()
    try:
        runs, target = read_runs(args.runs, is_measured=not args.json), load_target(args.target).accelerator
    except (OSError, UnicodeDecodeError, AfeError) as error:
        sys.exit(str(error))
    if target is None:
        parser.error(f"{args.target} has no accelerator")
    if args.fit:
        print(fields := fit(runs, target))
        target = fields.set_in(target)
    predicted = predict_held_out(runs, target, args.folds) if args.folds else predict(runs, target)
    if args.predictions:
        np.savetxt(args.predictions, predicted, "%.0f")
    if args.json:
        print(json.dumps({"cycles": np.rint(predicted).astype(np.int64).tolist()}))
        return
    print(f"{len(runs):,} runs of {layer_numbers(runs).max() + 1} layers")
    for name, share in scores(runs, predicted).items():
        print(f"{name}: {share:.1%}")


if __name__ == "__main__":
    main()
