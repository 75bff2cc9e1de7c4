"""What a module holds besides its ops: the names of its inputs and outputs, its target, and notices for the user."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.utils.hints import isa

from ...algebra.conditions import Condition
from ...algebra.sizes import Dim, OpenSize, dims_in, parse_size, size_text
from ...errors import ModelError
from ...targets.target import Target, load_target
from .locations import escape, unescape

REFERENCE = "reference"
"""The function that keeps the model on tensors once @main works on buffers. A package interprets this one."""
HALF_WEIGHTS = "afe.half_weights"
"""A unit attribute on a module whose model came with 16-bit floats, which folding may have widened since."""


def make_function(name: str, body: Block, results: Sequence[SSAValue]) -> FuncOp:
    """A function from a block that has no terminator yet."""
    body.add_op(ReturnOp(*results))
    return FuncOp(name, (body.arg_types, [value.type for value in results]), Region(body))


def make_module(body: Block, results: Sequence[SSAValue], inputs: Sequence[str], outputs: Sequence[str]) -> ModuleOp:
    """A model whose inputs are the block's arguments."""
    main = make_function("main", body, results)
    set_texts(main, "inputs", inputs)
    set_texts(main, "outputs", outputs)
    return ModuleOp([main])


def functions(module: ModuleOp) -> Iterator[FuncOp]:
    return (op for op in module.ops if isinstance(op, FuncOp))


def find_function(module: ModuleOp, name: str) -> FuncOp | None:
    return next((function for function in functions(module) if function.sym_name.data == name), None)


def main_function(module: ModuleOp) -> FuncOp:
    if (main := find_function(module, "main")) is None:
        raise ModelError("the module has no function @main: give the model's function that name")
    return main


def returned(function: FuncOp) -> Sequence[SSAValue]:
    """The values that a function returns."""
    end = function.body.block.last_op
    return () if end is None else end.operands


def input_names(module: ModuleOp) -> list[str]:
    main = main_function(module)
    return texts_of(main, "inputs") or [f"input{position}" for position in range(len(main.args))]


def output_names(module: ModuleOp) -> list[str]:
    main = main_function(module)
    return texts_of(main, "outputs") or [f"output{position}" for position in range(len(returned(main)))]


def notices(module: ModuleOp) -> list[str]:
    """What `add_notice` has recorded."""
    return texts_of(module, "afe.notices")


def add_notice(module: ModuleOp, text: str) -> None:
    """Tell the user of something decided on their behalf."""
    set_texts(module, "afe.notices", list(dict.fromkeys([*notices(module), text])))


def dims_of(module: ModuleOp) -> list[Dim]:
    """The variables of the model's run-time sizes: those of its inputs, and then those that come from data."""
    return dims_in(map(parse_size, texts_of(module, "afe.dims")))


def conditions_of(module: ModuleOp) -> list[Condition]:
    """What the inputs' sizes must satisfy, besides their ranges."""
    conditions: list[Condition] = []
    for text in texts_of(module, "afe.conditions"):
        parts = re.fullmatch(r"(.+?) (==|>=) 0: (.*)", text, re.DOTALL)
        if parts is None or not isinstance(size := parse_size(parts[1]), OpenSize):
            raise ModelError(f"{text!r} is not a condition such as 'n[1, 9] - m[1, 9] == 0: the reason'")
        conditions.append(Condition(size, parts[2] == "==", parts[3]))
    return conditions


def set_dims(module: ModuleOp, dims: Sequence[Dim], conditions: Sequence[Condition] = ()) -> None:
    """Record the model's run-time sizes. A model that has none gets no attributes."""
    if dims:
        set_texts(module, "afe.dims", [size_text(dim.size) for dim in dims])
    if conditions:
        texts = [f"{size_text(c.size)} {'==' if c.is_equality else '>='} 0: {c.reason}" for c in conditions]
        set_texts(module, "afe.conditions", texts)


def set_target(module: ModuleOp, target: Target) -> None:
    module.attributes["afe.target"] = StringAttr(target.to_text())


def has_target(module: ModuleOp) -> bool:
    return "afe.target" in module.attributes


def target_of(module: ModuleOp) -> Target:
    """The target that the module records, or else this machine."""
    text = module.attributes.get("afe.target")
    return _parse_target(text.data) if isinstance(text, StringAttr) else load_target("host")


@lru_cache(maxsize=8)
def _parse_target(text: str) -> Target:
    return Target.from_text(text)


def texts_of(op: Operation, key: str) -> list[str]:
    """The strings in an op's attribute, which may be absent."""
    texts = op.attributes.get(key)
    return [unescape(text) for text in texts] if isa(texts, ArrayAttr[StringAttr]) else []


def set_texts(op: Operation, key: str, texts: Sequence[str]) -> None:
    op.attributes[key] = ArrayAttr(map(escape, texts))
