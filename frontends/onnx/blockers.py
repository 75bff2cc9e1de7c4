"""Everything that stops a model from being compiled, gathered for one message."""

from onnx import NodeProto

from ...errors import ModelError
from .context import NotStatic, UnknownOperator

_NAMES_SHOWN = 5


class Blockers:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], dict[str, None]] = {}
        self._ways_out: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._names)

    def add(self, kind: str, name: str, cause: str) -> None:
        self._names.setdefault((kind, cause), {})[name] = None

    def add_node(self, node: NodeProto, name: str, error: Exception) -> None:
        is_foreseen = type(error).__module__ != "builtins"
        cause = str(error) if is_foreseen else f"its inputs and attributes do not fit together ({error})"
        kind = ".".join(str(part) for part in (node.domain, node.op_type) if part)
        self.add(f"{kind if kind.isprintable() else repr(kind)} node", name, cause)
        if isinstance(error, NotStatic):
            self._ways_out["make the value a constant when you export the model"] = None
        elif isinstance(error, UnknownOperator):
            self._ways_out["define a missing operator in numpy with afe.register_operator"] = None
        else:
            self._ways_out["check the shapes that you gave, or export the model again"] = None
        self._ways_out["cut the model before a node with --outputs TENSOR"] = None

    def error(self, model: str) -> ModelError:
        lines = [f"cannot compile {model}:"]
        for (kind, cause), names in self._names.items():
            shown = ", ".join(map(repr, list(names)[:_NAMES_SHOWN]))
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            lines.append(f"  {kind}{'s' * (len(names) > 1)} {shown}{more}: {cause}")
        if self._ways_out:
            lines.append(f"Ways out: {'; '.join(self._ways_out)}.")
        return ModelError("\n".join(lines))
