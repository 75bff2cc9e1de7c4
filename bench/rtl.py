"""Does hardware confirm the cycles? Run int8 models on the RTL of some targets, beside the estimate and the simulator.

The targets are variations on one small NPU, or your own files. Each run must give the interpreter's bits. The exit
status is 1 if it does not, if the estimate is too far from the RTL, or if the two order two targets differently.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import numpy as np

import afe
from afe.api.inspection.estimates import counted_estimates
from afe.api.inspection.rtl import run_on_rtl
from afe.targets.accelerator import Accelerator, Direction, Memory, Port, Role
from afe.targets.target import Target, load_target
from afe.tools.columns import columns

MODEL_ERROR, LAYER_ERROR = 0.05, 0.15
LAYER_SHARE = 0.01
"""A layer is judged if it takes more of its model's cycles than this."""
APART = 1.05
"""Two targets are a pair to be ordered if the RTL of one takes this many times the other's cycles."""
KIB = 8 * 1024

_ALL: tuple[Role, ...] = ("I1", "I2", "O")


def _port(name: str, bits: int, *carries: tuple[Role, Direction]) -> Port:
    return Port(name, min(bits, 64), bits, carries)


def _sram(name: str, kib: int, bits: int) -> Memory:
    ports = (
        _port("r_port_1", bits, ("I1", "tl")),
        _port("r_port_2", bits, ("I2", "tl"), ("O", "tl"), ("O", "th")),
        _port("w_port_1", bits, ("I1", "fh"), ("I2", "fh"), ("O", "fl"), ("O", "fh")),
    )
    return Memory(name, kib * KIB, 25, 28, _ALL, ("D1", "D2"), ports)


def npu(
    across: int, down: int, sram_kib: int, dram_bytes: int, *, sums: int = 64, l1_kib: int = 0, latency: int = 20
) -> Target:
    """An array of `across` columns, each with `down` multipliers and some sums, under an SRAM or two and a DRAM."""
    ways: tuple[Direction, ...] = ("tl", "th", "fl", "fh")
    accumulators = Memory(
        "accumulators", 32 * sums, 0.2, 0.2, ("O",), ("D2",), tuple(_port(x, 32, ("O", x)) for x in ways)
    )
    srams = [_sram("sram", sram_kib, 16 * across)]
    if l1_kib:
        srams = [_sram("l1", l1_kib, 16 * across), _sram("l2", sram_kib, 8 * across)]
    bus = _port("rw_port_1", 8 * dram_bytes, ("I1", "tl"), ("I2", "tl"), ("O", "tl"), ("O", "fl"))
    dram = Memory("dram", 1 << 31, 400, 420, _ALL, ("D1", "D2"), (bus,), latency=latency)
    name = f"{across}x{down}-{f'{l1_kib}+' if l1_kib else ''}{sram_kib}k-{dram_bytes}b"
    accelerator = Accelerator(name, (("D1", across), ("D2", down)), 0.1, (accumulators, *srams, dram))
    return replace(load_target("host"), name=name, accelerator=accelerator)


VARIATIONS = (
    npu(8, 8, 64, 4),
    npu(8, 8, 16, 1),
    npu(16, 8, 128, 8, l1_kib=16, latency=60),
    npu(16, 16, 256, 16),
    npu(16, 16, 32, 2, sums=16),
    npu(16, 16, 16, 8),
    npu(32, 8, 64, 1),
    npu(32, 32, 64, 4),
)


@dataclass(frozen=True)
class Result:
    """The cycles of each step of one model on one target."""

    target: str
    estimate: np.ndarray
    simulator: np.ndarray
    rtl: np.ndarray
    is_exact: bool

    @property
    def error(self) -> float:
        return self.estimate.sum() / self.rtl.sum() - 1

    @property
    def worst_layer(self) -> float:
        errors = (self.estimate / self.rtl - 1)[self.rtl > LAYER_SHARE * self.rtl.sum()]
        return max(errors.tolist(), key=abs, default=0)

    @property
    def is_confirmed(self) -> bool:
        return self.is_exact and abs(self.error) <= MODEL_ERROR and abs(self.worst_layer) <= LAYER_ERROR


def _random_input(rng: np.random.Generator, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    if dtype.itemsize == 1:
        return rng.integers(0, 256, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def measure(path: Path, target: Target, fuse_layers: bool) -> Result:
    model, rng = afe.compile(path, target, fuse_layers=fuse_layers), np.random.default_rng(0)
    feeds = {x.name: _random_input(rng, x.shape, np.dtype(x.dtype)) for x in model.inputs}
    steps, run = [row for row in counted_estimates(model, feeds) if row.is_step], run_on_rtl(model, feeds)
    return Result(
        target.name,
        estimate=np.array([row.cycles for row in steps]),
        simulator=np.array([row.counted_cycles for row in steps]),
        rtl=np.array([cycles for cycles in run.cycles if cycles is not None]),
        is_exact=all(map(np.array_equal, run.outputs.values(), model.interpret(feeds))),
    )


def report(results: Sequence[Result]) -> bool:
    """Print one model's table, and return whether the RTL confirms the estimates."""
    rows = [["target", "estimate", "simulator", "RTL", "error", "worst layer", "bits"]]
    for x in results:
        totals = (f"{cycles.sum():,.0f}" for cycles in (x.estimate, x.simulator, x.rtl))
        rows.append(
            [x.target, *totals, f"{x.error:+.1%}", f"{x.worst_layer:+.1%}", "equal" if x.is_exact else "DIFFER"]
        )
    print(columns(rows, right=range(1, 6)))
    pairs = [(slow, fast) for slow, fast in permutations(results, 2) if slow.rtl.sum() > APART * fast.rtl.sum()]
    in_order = sum(1 for slow, fast in pairs if slow.estimate.sum() > fast.estimate.sum())
    print(f"pairs of targets in the RTL's order: {in_order} of {len(pairs)}\n", flush=True)
    return in_order == len(pairs) and all(result.is_confirmed for result in results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="an ONNX model in QDQ form")
    names = {target.name: target for target in VARIATIONS}
    parser.add_argument("--target", action="append", help=f"a file, or one of {', '.join(names)} (default: all these)")
    parser.add_argument("--no-fusion", action="store_true", help="run the layers one at a time")
    args = parser.parse_args()
    targets = [names.get(name) or load_target(name) for name in args.target or names]
    verdicts: list[bool] = []
    for path in args.models:
        print(path.stem)
        verdicts.append(report([measure(path, target, not args.no_fusion) for target in targets]))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
