"""Compile random graphs, and compare the interpreter and native code with ONNX Runtime.

    python test/fuzz.py --seeds 1000 2000 [--open] [--small] [--sanitize] [--target T] [--no-shrink] [--out DIR]

About half are small graphs of any operators and types. The rest are networks of realistic sizes: in float, in QDQ form,
or for afe to calibrate. They are built for every instruction set in turn, Arm's under emulation, and for an MLA.
With --open, some of each graph's sizes get ranges, and it runs natively at five sizes, on memory full of NaN.
A seed always gives the same graph on one machine. Each failure is shrunk, printed, and saved as SEED.onnx with its
inputs in SEED.npz.
"""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import onnx

sys.path.append(str(Path(__file__).parents[1] / "bench"))  # as pytest does, for `support`

import afe
from afe.algebra.memory import ALIGNMENT
from afe.runtime import native
from support.differential import KINDS, NATIVE, STYLES, check_case, draw, shrink, target_named
from support.nodes import one_node, value_info
from support.open_sizes import OpenCase, check_open_case

# Unoptimised, every access in the source is checked. Traps build faster than UBSan's messages do,
# and AddressSanitizer reports where a trap was.
SANITIZERS = "-fsanitize=address,undefined -fsanitize-undefined-trap-on-error -fno-sanitize-address-use-after-scope -O0"
# Python runs under these too, so what only slows it down is off.
SANITIZER_OPTIONS = (
    "handle_sigill=1:detect_leaks=0:malloc_context_size=0:allocator_release_to_os_interval_ms=-1:quarantine_size_mb=4"
)
SECONDS = 300
GRAPHS_IN_A_PROCESS = 50
FORKING = multiprocessing.get_context("fork")


def restart_with_sanitizers():
    """AddressSanitizer must be loaded before Python is."""
    compiler = os.environ.get("CC", "cc")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    os.environ["CFLAGS"] = f"{os.environ.get('CFLAGS', '')} {SANITIZERS}"
    os.environ |= {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": SANITIZER_OPTIONS}
    os.execv(sys.executable, [sys.executable, *sys.argv])


def allocate_on_heap(size):
    """As `allocate`, whose mapped pages AddressSanitizer does not guard."""
    memory = np.zeros(size + 2 * ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def check(case, target, open_seed):
    """With `open_seed`, that chooses sizes to open."""
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    if open_seed is None:
        check_case(case, target)
    else:
        check_open_case(case, target_named(target), open_seed)


def failure_of(work):
    """What went wrong, or None. The work runs in a process of its own, since it may crash."""

    def in_child():
        os.dup2(log.fileno(), sys.stderr.fileno())
        try:
            work()
        except Exception:
            sys.exit(traceback.format_exc(limit=-4))

    with tempfile.TemporaryFile("w+") as log:
        process = FORKING.Process(target=in_child)
        process.start()
        process.join()
        log.seek(0)
        return f"{log.read()[:2500]}(exit status {process.exitcode})" if process.exitcode else None


def failure(case, target, open_seed=None):
    return failure_of(partial(check, case, target, open_seed))


def drawn(seed, options):
    """The graph of a seed, its target, and the seed that opens its sizes, if any are to be open."""
    case, target = draw(seed, options.target)
    if not options.open:
        return case, target, None
    if target not in NATIVE:
        case, target = draw(seed, NATIVE[seed % len(NATIVE)])
    return case, target, seed


def first_failure(seeds, options):
    """How many of the seeds pass in a row, and what went wrong with the next. One process checks them all."""
    passed = FORKING.Value("i", 0)

    def check_each():
        for seed in seeds:
            check(*drawn(seed, options))
            passed.value += 1

    found = failure_of(check_each)
    return passed.value, found


def outline(case):
    """The graph, without the data of its larger constants."""
    graph = case.model().graph
    for tensor in graph.initializer:
        if np.prod(tensor.dims) > 10:
            tensor.ClearField("raw_data")
    for output, value in zip(graph.output, case.outputs, strict=True):
        output.CopyFrom(value_info(value.name, value.array))
    return graph


def report(seed, case, target, open_seed, folder, at_first):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model() if open_seed is None else OpenCase(case, open_seed).model(), folder / f"{seed}.onnx")
    np.savez(folder / f"{seed}.npz", **case.feeds())
    print(f"== seed {seed} fails on {target}; saved in {folder}")
    print(onnx.printer.to_text(outline(case)))
    print(failure(case, target, open_seed) or f"It passed when run again. At first:\n{at_first}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 300), metavar=("FIRST", "END"))
    parser.add_argument("--target", help="a target or an instruction set, in place of each in turn")
    parser.add_argument("--open", action="store_true", help="give some sizes ranges, and run at several")
    parser.add_argument("--small", action="store_true", help="skip the seeds of networks, which take longest")
    parser.add_argument("--no-shrink", action="store_true", help="report a failure as it was drawn, which is quicker")
    parser.add_argument("--sanitize", action="store_true", help="build with AddressSanitizer and UBSan (gcc)")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="where failures are saved")
    options = parser.parse_args()
    if options.sanitize:
        if os.environ.get("ASAN_OPTIONS") != SANITIZER_OPTIONS:
            restart_with_sanitizers()
        del os.environ["LD_PRELOAD"]  # the C compiler needs no sanitizer
        native.allocate = allocate_on_heap
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    failures, seeds = 0, range(*options.seeds)
    if options.small:
        seeds = [seed for seed in seeds if seed % KINDS < len(STYLES)]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["AFE_CACHE_DIR"] = cache
        afe.compile(one_node("Relu", np.zeros(1, np.float32))[0])  # loads the compiler here, and not in every child
        gc.freeze()  # so that a child's collector does not copy the compiler's pages
        done = 0
        while done < len(seeds):
            passed, found = first_failure(seeds[done : done + GRAPHS_IN_A_PROCESS], options)
            done += passed
            if found:
                case, target, open_seed = drawn(seeds[done], options)
                if not options.no_shrink:
                    case = shrink(case, partial(failure, target=target, open_seed=open_seed))
                report(seeds[done], case, target, open_seed, options.out, found)
                failures += 1
                done += 1
            print(f"up to seed {seeds[done - 1]}: {failures} failed", flush=True)
    print(f"{len(seeds) - failures} of {len(seeds)} graphs agree")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
