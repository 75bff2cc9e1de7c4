"""The options that several commands share."""

from __future__ import annotations

import argparse
import re
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError

if TYPE_CHECKING:
    from ..runtime.arrays import Arrays
    from ..runtime.manifest import Manifest, TensorSpec


_POWERS = {None: 0, "K": 1, "M": 2, "G": 3}


def positive(text: str) -> int:
    """Parse a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _size_or_range(text: str) -> int | tuple[int, int] | None:
    """Parse N or LOW..HIGH. None if it is neither."""
    match = re.fullmatch(r"(\d{1,18})(?:\.\.(\d{1,18}))?", text.strip(), re.ASCII)
    if match is None:
        return None
    if match[2] is None:
        return int(match[1])
    if int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"a range has its least size first, like 1..512, not {text!r}")
    return int(match[1]), int(match[2])


def named_shape(text: str) -> tuple[str, tuple[int | tuple[int, int], ...]]:
    """Parse NAME=1x3x8x4..64. The sizes may also be written as a Python list or tuple, and are absent for a scalar."""
    name, _, shape = text.rpartition("=")
    bare = shape.strip("[]() ").lower()
    sizes = list(map(_size_or_range, re.split(r"[x,]", bare.rstrip(",")))) if bare else []
    if not name or None in sizes:
        examples = "like x=1x3x224x224 or x=1x3x48x16..1600"
        raise argparse.ArgumentTypeError(f"expected an input's name and sizes, {examples}, not {text!r}")
    return name, tuple(size for size in sizes if size is not None)


def named_size(text: str) -> tuple[str, int | tuple[int, int]]:
    """Parse NAME=N or NAME=LOW..HIGH."""
    name, _, sizes = text.rpartition("=")
    size = _size_or_range(sizes)
    if not name or size is None:
        examples = "like sequence=128 or sequence=1..512"
        raise argparse.ArgumentTypeError(f"expected a dimension's name and size, {examples}, not {text!r}")
    return name, size


def _named_number(text: str) -> tuple[str, int]:
    name, size = named_size(text)
    if not isinstance(size, int):
        raise argparse.ArgumentTypeError(f"expected one size to run at, like sequence=128, not the range {text!r}")
    return name, size


def byte_count(text: str) -> int:
    """Parse a size with the suffixes of `dd`: K and KiB are 1024, and KB is 1000."""
    match = re.fullmatch(r"(?P<number>\d+(\.\d+)?) ?((?P<prefix>[KMG])(?P<unit>IB|B)?|B)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a number of bytes, like 500000, 512K or 1.5M, not {text!r}")
    base = 1000 if match["unit"] == "B" else 1024
    return int(float(match["number"]) * base ** _POWERS[match["prefix"]])


def numbers(text: str) -> tuple[float, ...]:
    """Parse numbers with commas between them."""
    return tuple(map(float, text.split(",")))


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def add_fixed_size_options(parser: argparse.ArgumentParser) -> None:
    """Declare the options that give sizes to a model for an accelerator, which takes no ranges."""
    add = parser.add_argument
    add("--shape", type=named_shape, action="append", metavar="NAME=1x3x224x224", help="fix an input's shape")
    add("--dim", type=named_size, action="append", metavar="NAME=N", help="fix a named dimension in every input")
    add("--batch-size", type=positive, metavar="N", help="the first dimension of the inputs")


def add_objective_option(parser: argparse.ArgumentParser) -> None:
    choices, meaning = ("latency", "energy", "edp"), "what each layer's mapping minimises (default: latency)"
    parser.add_argument("--objective", type=str.lower, choices=choices, default="latency", help=meaning)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `model_options` reads."""
    add = parser.add_argument_group("model").add_argument
    add(
        "--shape",
        type=named_shape,
        action="append",
        metavar="NAME=1x3x224x224",
        help="an input's shape; a size may be a range, like 16..1600",
    )
    add(
        "--dim",
        type=named_size,
        action="append",
        metavar="NAME=N",
        help="the size of a named dimension, or its range, like 1..512",
    )
    add("--batch-size", type=positive, metavar="N", help="the first dimension of the inputs")
    add("--outputs", action="append", metavar="NAME,...", help="compute these tensors instead of the model's outputs")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that fix a model's shapes and outputs. One that was not given is None."""
    return {
        "shapes": args.shape and dict(args.shape),
        "dims": args.dim and dict(args.dim),
        "batch_size": args.batch_size,
        "outputs": args.outputs and [name for names in args.outputs for name in names.split(",")],
    }


def add_int8_options(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Declare the options that `int8_options` reads."""
    add = parser.add_argument_group("int8").add_argument
    add(
        "--calibrate",
        type=Path,
        required=required,
        metavar="PATH",
        help="quantize, with ranges from these inputs: an .npy, an .npz, or a folder of those or of images",
    )
    methods = ("mse", "min-max", "moving-average", "percentile", "entropy")
    add("--calibration-method", choices=methods, default="mse", help="how to choose each range (default: mse)")
    add("--keep-float", action="append", metavar="PATTERN", help="leave these nodes in float, such as '/head/*'")
    add("--min-sqnr", type=float, metavar="DB", help="give each output this SQNR, at the least cost in time")
    add("--precision", metavar="auto|int8|FILE", help="int8 throughout, or a saved choice (default: chosen by harm)")
    add_pixel_options(parser)


def int8_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that steer quantization."""
    names = ("calibration_method", "keep_float", "min_sqnr", "precision", "mean", "std", "bgr")
    return {"calibration": args.calibrate} | {name: getattr(args, name) for name in names}


def add_compile_options(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `compile_options` reads."""
    add_operators_option(parser)
    add_model_options(parser)
    add_int8_options(parser)
    add = parser.add_argument_group("compilation").add_argument
    add("--target", default="host", help="a name from `afe targets`, or a YAML file (default: host)")
    add("--strict", action="store_true", help="fail if an operator would fall back to the interpreter")
    add("--max-memory", type=byte_count, metavar="BYTES", help="fit arena and scratch in it, such as 512K, or fail")
    add(
        "--optimize",
        choices=("speed", "size", "exact"),
        default="speed",
        help="size does without what enlarges the weights, and exact without what changes rounding",
    )
    add("--weights", choices=("int4", "int8"), help="round the large matrices of float weights, in blocks of 32")
    add(
        "--activations",
        choices=("int8", "float"),
        help="what multiplies 4-bit and 8-bit weights (default: int8 where accuracy_level is 4, else float)",
    )
    add("--tune", action="store_true", help="time each layer's best few mappings here, and remember the quickest")
    add("--cc", metavar="COMMAND", help="the C compiler (default: $CC, then cc)")
    add(
        "--op-debug-level",
        type=int,
        choices=(0, 1, 2),
        help="1 keeps each kernel's C and a map from its lines to nodes; 2 also builds with -O0 -g",
    )
    add_accelerator_options(parser)


def add_fusion_option(add: Callable[..., object]) -> None:
    meaning = "run the MLA's layers one at a time, and fetch no weights ahead"
    add("--no-fusion", dest="fuse_layers", action="store_false", help=meaning)


def add_accelerator_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("accelerator").add_argument
    add("--place", action="append", metavar="PATTERN=BACKEND", help="pin the nodes that match to mla, ev, apu or cpu")
    add("--mapping", metavar="FILE", help="a mapping file for the MLA's layers, as `afe map` reads")
    add_fusion_option(add)
    add("--require", choices=("mla",), help="fail if anything but conversions of data runs off the MLA")
    add(
        "--tessellate",
        action="append",
        metavar="TENSOR=LAYOUT",
        help="at the MLA's edge: hwc, hwc16, or tiled[:HxWxC][+align_c16][+cblock]",
    )
    add("--section", action="append", metavar="NAME=TENSOR,...", help="pack these tensors into one buffer for the MLA")
    add(
        "--frame", action="append", metavar="INPUT=HxW", help="take uint8 RGB frames; resize, then --mean, --std, --bgr"
    )


def compile_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of `afe.compile`."""
    return {
        "target": args.target,
        **model_options(args),
        **int8_options(args),
        "strict": args.strict,
        "mapping": args.mapping,
        "fuse_layers": args.fuse_layers,
        "place": args.place,
        "require": args.require,
        "tessellate": args.tessellate,
        "sections": args.section,
        "frame": args.frame,
        "max_memory": args.max_memory,
        "optimize": args.optimize,
        "weights": args.weights,
        "activations": args.activations,
        "tune": args.tune,
        "cc": args.cc,
        "op_debug_level": args.op_debug_level,
    }


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `input_feeds` reads."""
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an .npy, .npz, ONNX .pb or image file; once for each input",
    )
    add_pixel_options(parser)


def add_pixel_options(parser: argparse.ArgumentParser) -> None:
    """Declare how an image becomes an input, unless that is done: calibration and inputs share these options."""
    if parser.get_default("mean") is not None:
        return
    add = parser.add_argument_group("images", "A float input gets (pixel - mean) / std.").add_argument
    add("--mean", type=numbers, default=(0.0,), metavar="M[,M,M]", help="default: 0")
    add("--std", type=numbers, default=(255.0,), metavar="S[,S,S]", help="default: 255")
    add("--bgr", action="store_true", help="put blue first")


def input_feeds(args: argparse.Namespace, inputs: Sequence[TensorSpec]) -> Arrays:
    """The arrays in the files that `-i` names."""
    from ..runtime.arrays import read_feeds
    from ..runtime.images import Pixels

    return read_feeds(inputs, args.input, Pixels(args.mean, args.std, args.bgr))


def add_run_size_option(parser: argparse.ArgumentParser) -> None:
    """Declare the option that chooses the run-time sizes of random inputs."""
    parser.add_argument(
        "--dim",
        dest="run_sizes",
        type=_named_number,
        action="append",
        default=[],
        metavar="NAME=N",
        help="a run-time size of the random inputs (default: the geometric middle of its range)",
    )


def given_or_random_feeds(args: argparse.Namespace, manifest: Manifest) -> Arrays:
    """The arrays that `-i` gives, and random ones for the other inputs, at the sizes that `--dim` gives."""
    from ..runtime.arrays import example_feeds

    return example_feeds(manifest, input_feeds(args, manifest.inputs), dict(args.run_sizes))


def add_package_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("package", type=Path, metavar="DIR", help="a folder that `afe compile` wrote")


def add_operators_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--operators", type=Path, action="append", metavar="FILE.py", help="run this first, to register operators"
    )


def load_operators(args: argparse.Namespace) -> None:
    """Run the files that `--operators` names, if the command has that option."""
    for path in getattr(args, "operators", None) or ():
        if not path.is_file():
            raise InputError(f"there is no file {path}. --operators takes a Python file that registers operators")
        runpy.run_path(str(path))


def add_origin_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=Path, metavar="FILE", help="the package's ONNX model, if afe cannot find it")


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="default: every CPU that this process may use")
