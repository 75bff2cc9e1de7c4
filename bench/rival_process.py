"""What runs in the rivals' own environment, for converted.py.

    rival_process.py convert|quantize MODULE SOURCE FOLDER
    rival_process.py serve MODULE FOLDER DESCRIPTOR

A rival's module has `ENGINE` and `CONVERTERS`, which name its packages, and two functions:

    convert(source, folder)               writes the model into the folder. It may spoil `source` and the current folder
    load(folder, feeds, shapes, threads)  gives a function that runs the model, and one that makes arrays of its results

`shapes` has the outputs' shapes, by name. Beside `source` lie examples of its inputs, as input*.npy.
A rival with a quantizer of its own has `quantize`, which is like `convert`. Its samples are in calibration.npy.
"""

import os
import sys
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

from turns import take_turn, wait_until_idle


def serve(rival, folder: Path, connection: Connection) -> None:
    """Answer the first message with the model's outputs, and each later one with the time of a turn."""
    run, as_arrays = rival.load(folder, *connection.recv())
    answer = as_arrays(run())
    while True:
        wait_until_idle()
        connection.send(answer)
        connection.recv()
        answer = take_turn(run)


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnx2tf runs ONNX Runtime.
    task, module, first, second = sys.argv[1:]
    try:
        if task == "serve":
            serve(import_module(module), Path(first), Connection(int(second)))
        else:
            getattr(import_module(module), task)(Path(first), Path(second))
    except Exception as error:  # One without a message comes after the rival has printed its own.
        sys.exit(f"{type(error).__name__}: {error}" if str(error) else 1)
