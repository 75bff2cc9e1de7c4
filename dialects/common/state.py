"""What a module says of its place in a package: the name of its entry point, and the state that it reads and writes.

State is no op. @main takes the old tensors as its last arguments and returns the new ones as its last results, so that
passes see a pure function. Only `assign-layouts` and `bufferize` know that the two share their memory.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue

from ...algebra.state import StateTensor
from ...errors import ModelError
from .module import main_function, returned, set_texts, texts_of

MAIN = "main"
"""The name of a package's entry point, if it has only one."""

_ENTRY, _TENSORS, _READS, _WRITES = "afe.entry", "afe.state", "afe.reads", "afe.writes"


def entry_name(module: ModuleOp) -> str:
    name = module.attributes.get(_ENTRY)
    return name.data if isinstance(name, StringAttr) else MAIN


def set_entry_name(module: ModuleOp, name: str) -> None:
    """Make the module one of several that share their weights."""
    module.attributes[_ENTRY] = StringAttr(name)


def state_tensors(module: ModuleOp) -> tuple[StateTensor, ...]:
    """All the tensors of the package's state, whether or not this module touches them."""
    try:
        records = map(json.loads, texts_of(module, _TENSORS))
        return tuple(
            StateTensor(r["name"], r["dtype"], tuple(r["axes"]), tuple(r["room"]), r["offset"]) for r in records
        )
    except (ValueError, KeyError, TypeError):
        raise ModelError(f"the module's {_TENSORS} is damaged: import the model again") from None


def set_state_tensors(module: ModuleOp, tensors: Sequence[StateTensor]) -> None:
    if tensors:
        set_texts(module, _TENSORS, [json.dumps(asdict(tensor)) for tensor in tensors])


def state_reads(module: ModuleOp) -> dict[str, SSAValue]:
    """The last arguments of @main, by the tensor of the state that each is."""
    return _last(texts_of(module, _READS), main_function(module).args)


def state_writes(module: ModuleOp) -> dict[str, SSAValue]:
    """The last results of @main, by the tensor of the state that each becomes."""
    return _last(texts_of(module, _WRITES), returned(main_function(module)))


def set_ties(module: ModuleOp, reads: Sequence[str], writes: Sequence[str]) -> None:
    """Say which tensors of the state the last arguments and the last results of @main are."""
    for key, names in ((_READS, reads), (_WRITES, writes)):
        if names:
            set_texts(module, key, names)


def _last(names: Sequence[str], values: Sequence[SSAValue]) -> dict[str, SSAValue]:
    if len(names) > len(values):
        raise ModelError(f"@main has no value for the state {names[0]!r}: import the model again")
    return dict(zip(names, values[len(values) - len(names) :], strict=True))
