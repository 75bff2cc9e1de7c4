"""MiniLM up to the end of its first block, on the RTL of an NPU with a vector unit.

    python bench/transformer_rtl.py [--target npu.yaml]

It fails unless the block is one MLA stage that gives the interpreter's bits, within 5% of the estimated cycles.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import afe
from afe.api.inspection.rtl import run_on_rtl
from afe.tools.columns import columns
from models import SHARED, fetch
from samples import feeds_for
from workloads import SHAPES, fix_shapes

BLOCK_END = "/encoder/layer.0/output/LayerNorm/Add_1_output_0"
KESTREL = SHARED / "accelerators" / "kestrel.yaml"
MOST_ERROR = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", type=Path, help="a target file (default: kestrel with a vector unit)")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the package")
    args = parser.parse_args()
    if args.target is None and not KESTREL.exists():
        parser.error(f"{KESTREL} is absent: give --target")
    source = onnx.load(fetch("minilm"))
    calibration, (feeds,) = feeds_for("minilm", fix_shapes(source, SHAPES["minilm"]), 8, 1)
    with tempfile.TemporaryDirectory() as folder:
        target = args.target or Path(folder, KESTREL.name)
        if args.target is None:
            target.write_text(KESTREL.read_text() + "\nvector_unit: {lanes: 32}\n")
        model = afe.compile(source, target, outputs=[BLOCK_END], calibration=calibration)
    if args.save:
        model.save(args.save)

    run = run_on_rtl(model, feeds)
    rows = [["step", "estimate", "RTL", "error"]]
    steps = [
        (row.nodes[-1] if row.nodes else row.kind, row.cycles, x) for row, x in zip(run.rows, run.cycles, strict=True)
    ]
    for name, estimate, cycles in (*steps, ("all", run.estimated_cycles, run.rtl_cycles)):
        if cycles:
            rows.append([name, f"{estimate:,.0f}", f"{cycles:,}", f"{estimate / cycles - 1:+.1%}"])
    stages = [stage.backend for stage in model.manifest.stages].count("mla")
    is_equal = all(map(np.array_equal, run.outputs.values(), model.interpret(feeds)))
    print(columns(rows, right=(1, 2, 3)))
    print(f"MLA stages: {stages}. The bits {'are' if is_equal else 'DIFFER from'} the interpreter's.")
    return 0 if stages == 1 and is_equal and abs(run.estimated_cycles / run.rtl_cycles - 1) < MOST_ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
