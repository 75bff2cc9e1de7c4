"""Run random layers under random mappings on the RTL of several small targets, and synthesize one to gates."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "bench"))  # as pytest does, for `support`

from support.rtl import (
    SMALLEST,
    TARGETS,
    check_random_layers,
    check_random_moves,
    check_random_stacks,
    check_rounding,
    synthesize,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="stages of 13 layers for each target")
    parser.add_argument("--target", action="append", choices=TARGETS)
    parser.add_argument("--no-synthesis", action="store_true")
    args = parser.parse_args()
    for name in args.target or TARGETS:
        check_rounding(TARGETS[name])
        for seed in range(args.seeds):
            runs = [
                check(TARGETS[name], seed) for check in (check_random_layers, check_random_moves, check_random_stacks)
            ]
            print(f"{name}, seed {seed}: equal bits in {sum(run.rtl_cycles for run in runs):,} cycles", flush=True)
    if not args.no_synthesis:
        with tempfile.TemporaryDirectory() as folder:
            print(f"Yosys: {sum(synthesize(SMALLEST, Path(folder), to_gates=True).values()):,} gates and flip-flops")


if __name__ == "__main__":
    main()
