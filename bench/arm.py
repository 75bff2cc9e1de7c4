"""Count the instructions that one inference executes on an Armv8.2 core, from qemu's log.

An emulator's time says nothing about a real core, and neither does a count say how many cycles it takes. The count
shows how much of the work is vector multiply-adds, and whether a change adds instructions.
It needs aarch64-linux-gnu-gcc and qemu-aarch64.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from afe.api.compile import compile_sources
from models import FetchError
from workloads import prepare

# (mask, value) of the 128-bit forms, by vector and by element.
MULTIPLY_ADDS = (
    (0xFFE0FC00, 0x4E20CC00),  # fmla .4s
    (0xFFC0F400, 0x4F801000),
    (0xDFE0FC00, 0x4E809400),  # sdot and udot .4s
    (0xDFC0F400, 0x4F80E000),
)


def count_instructions(log: Iterable[bytes], first: bytes, last: bytes) -> tuple[int, int]:
    """The instructions from entering function `first` until entering `last`, and the multiply-adds among them.

    qemu lists a block of code when it translates it, and writes a trace line each time that it enters it.
    """
    blocks, entries, listing, counting = {}, Counter(), [], False
    for line in log:
        if line in blocks:
            entries[line] += counting
        elif line.startswith(b"0x"):
            listing.append(int(line.split()[1], 16))
        elif line.startswith(b"Trace"):
            counting = {first: True, last: False}.get(line.split()[-1], counting)
            blocks[line], listing = listing, []
            entries[line] += counting
    words = Counter()
    for line, count in entries.items():
        for word in blocks[line]:
            words[word] += count
    return words.total(), sum(words[word] for word in words if any(word & mask == bits for mask, bits in MULTIPLY_ADDS))


def trace(program: Path, first: bytes, last: bytes) -> tuple[int, int]:
    command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-d", "in_asm,exec,nochain", program]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as emulator:
        counts = count_instructions(emulator.stderr, first, last)
    if emulator.returncode:
        sys.exit(f"{program.name} failed on the emulator")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet18", "yunet", "mobilenetv2-qdq"], metavar="MODEL")
    parser.add_argument("--target", default="cortex-a65")
    args = parser.parse_args()
    print(f"{'model':24}{'instructions':>16}{'multiply-adds':>16}")
    for name in args.models:
        with tempfile.TemporaryDirectory(prefix="afe-bench-") as temporary:
            try:
                workload = prepare(name, Path(temporary))
            except FetchError as error:
                print(f"{name:24}skipped: {error}")
                continue
            folder = Path(temporary, "c")
            compile_sources(workload.path, folder, args.target, calibration=workload.calibration)
            options = ["CC=aarch64-linux-gnu-gcc", "LDFLAGS=-static", "THREADS=0"]
            subprocess.run(["make", "-s", "-j4", "-C", folder, "selftest", *options], check=True)
            total, multiply_adds = trace(folder / "selftest", b"model_run", b"model_close")
        print(f"{name:24}{total:16,}{multiply_adds:16,}  {multiply_adds / total:4.0%}", flush=True)


if __name__ == "__main__":
    main()
