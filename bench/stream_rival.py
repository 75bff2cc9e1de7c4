"""Runs Stream on a network and its hardware, with its own fusion and layer by layer, and prints what it finds as JSON.

This imports nothing of afe's, so it can run in a Python that has only Stream: pip install stream-dse==2.1.1, on
Python 3.12.
"""

import contextlib
import json
import logging
import sys
import tempfile
import time
from importlib.metadata import version


def solve(network: str, hardware: str, is_fused: bool) -> dict:
    """Stream's estimate of the cycles, the groups that it made, and the CPU seconds that it took."""
    from stream.api import SolveOptions, evaluate_mapping

    cuts = {} if is_fused else {"fusion_cut_points": "per-layer"}
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        estimate = evaluate_mapping(
            hardware, network, folder, options=SolveOptions(artifacts=False, stage_options=cuts)
        )
    return {"cycles": estimate.cycles, "groups": len(estimate.group_cycles), "seconds": time.process_time() - start}


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    results = {name: solve(*sys.argv[1:], is_fused=name == "fused") for name in ("fused", "unfused")}
    print(json.dumps({"version": version("stream-dse"), **results}))
