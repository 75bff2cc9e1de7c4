"""A choice of precisions by the names of nodes, as users read, save and give it back."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from xdsl.ir import Block, Operation

from ...dialects.common.locations import node_names
from ...dialects.graph import ConstantOp
from ...errors import InputError
from ...passes.int8.quantize_plan import WORDS, Choice, Precision, can_take_words, embeddings, layers
from ...passes.partition.patterns import suggestion

GivenPrecision = str | os.PathLike[str] | Mapping[str, str]


def op_names(block: Block) -> dict[Operation, str]:
    """A name for each op. A node's layer has the node's name, and its other ops are NAME#2 and so on."""
    first = dict.fromkeys([*layers(block), *embeddings(block)])
    others = [op for op in block.ops if op not in first and op.results and not isinstance(op, ConstantOp)]
    names: dict[Operation, str] = {}
    counts, taken = Counter[str](), set[str]()
    for op in (*first, *others):
        name = stem = next(iter(node_names(op)), op.name)
        while name in taken:
            counts[stem] += 1
            name = f"{stem}#{counts[stem] + 1}"
        taken.add(name)
        names[op] = name
    return names


def named_choice(block: Block, choice: Choice) -> dict[str, str]:
    """The precision of every layer and embedding table, and of each other op that is kept in float, in order."""
    names, listed = op_names(block), {*layers(block), *embeddings(block), *choice}
    return {names[op]: choice.get(op, Precision.INT8).value for op in block.ops if op in listed and op in names}


def read_choice(block: Block, given: GivenPrecision, has_vector_unit: bool = False) -> Choice:
    """The choice in a dictionary or a JSON file. What it does not name is int8."""
    where = "precision" if isinstance(given, Mapping) else str(given)
    ops = {name: op for op, name in op_names(block).items()}
    choice: dict[Operation, Precision] = {}
    for name, word in (given if isinstance(given, Mapping) else _read(Path(given))).items():
        if name not in ops:
            near = suggestion(str(name), list(ops))
            raise InputError(f"{where} names {name!r}, which this model lacks; the nearest are {near}")
        if word not in list(Precision):
            raise InputError(f"{where} gives {name!r} the precision {word!r}. Choose from {', '.join(Precision)}")
        if word in WORDS and not can_take_words(ops[name], in_groups=has_vector_unit):
            kind = "layers" if has_vector_unit else "ungrouped layers"
            raise InputError(
                f"{where} asks for {name!r} in {word}, which is only for {kind} with constant weights. "
                "Choose int8 or float"
            )
        if word != Precision.INT8:
            choice[ops[name]] = Precision(word)
    return choice


def _read(path: Path) -> Mapping[str, str]:
    advice = "Give auto, int8, or a file that `afe quantize --save-precision` wrote"
    try:
        content = json.loads(path.expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the precision file {path}: {error.strerror}. {advice}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. {advice}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not give precisions by name. {advice}")
    return cast(dict[str, str], content)
