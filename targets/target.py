"""A target: all the hardware that a model is compiled for."""

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import TargetError
from .accelerator import Accelerator
from .cpu import INSTRUCTION_SETS, Cpu
from .cpu_costs import CpuCosts
from .cpu_families import FAMILIES
from .host import DEFAULT_L1_BYTES, DEFAULT_L2_BYTES, host_cpu
from .rules import Rules

if TYPE_CHECKING:
    from .document import Document

BUNDLED = Path(__file__).parent / "bundled"
SCHEMA = Path(__file__).parent / "target.schema.json"
"""Made by `python -m afe.targets.schema`."""


@dataclass(frozen=True)
class Target:
    """A processor, and perhaps an accelerator, with the rules that say which of them may run what."""

    name: str
    cpu: Cpu
    """The application processor."""
    accelerator: Accelerator | None = None
    description: str = field(default="", compare=False)
    rules: Rules = field(default_factory=Rules)

    @property
    def has_vector_unit(self) -> bool:
        return self.accelerator is not None and self.accelerator.vector_unit is not None

    def to_text(self) -> str:
        """One line of ASCII JSON that needs no other file and means the same on every machine."""
        data: dict[str, Any] = {"name": self.name, "cpu": _cpu_as_data(self.cpu)}
        if self.accelerator:
            data["accelerator"] = asdict(self.accelerator)
        if self.rules != Rules():
            data["rules"] = asdict(self.rules)
        return json.dumps(data, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Target":
        """The inverse of `to_text`."""
        try:
            data = json.loads(text)
            cpu = _cpu_from_data(data["cpu"])
            if "accelerator" not in data and "rules" not in data:
                return cls(data["name"], cpu)
            from pydantic import TypeAdapter  # Slow to import, and most targets are only a processor.

            accelerator = TypeAdapter[Accelerator | None](Accelerator | None).validate_python(data.get("accelerator"))
            return cls(data["name"], cpu, accelerator, rules=TypeAdapter(Rules).validate_python(data.get("rules", {})))
        except (ValueError, KeyError, TypeError) as error:
            problem = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise TargetError(f"the stored target is damaged ({problem}); give the target again") from None


def _cpu_as_data(cpu: Cpu) -> dict[str, Any]:
    data: dict[str, Any] = {"isa": cpu.isa.name, "l1_bytes": cpu.l1_bytes, "l2_bytes": cpu.l2_bytes}
    if changes := cpu.costs.changes():
        data["costs"] = changes
    return data


def _cpu_from_data(data: dict[str, Any]) -> Cpu:
    isa = INSTRUCTION_SETS[data["isa"]]
    return Cpu(isa, int(data["l1_bytes"]), int(data["l2_bytes"]), CpuCosts(**data.get("costs", {})))


def bundled_targets() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def load_target(name_or_path: "str | os.PathLike[str] | Target") -> Target:
    """A bundled target by its name, or a target file by its path."""
    if isinstance(name_or_path, Target):
        return name_or_path
    return target_of(target_document(name_or_path))


def target_document(name_or_path: str | os.PathLike[str]) -> "Document":
    """The file of a bundled target or of a user's, read but not checked."""
    from .document import read_document

    path = BUNDLED / f"{name_or_path}.yaml" if name_or_path in bundled_targets() else Path(name_or_path)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise TargetError(f"there is no target {name_or_path}; give a YAML file, or {', '.join(bundled_targets())}")
    return read_document(path)


def target_of(document: "Document") -> Target:
    """The target that a file describes."""
    if document.path.parent == BUNDLED and "memories" not in document.data:
        # The tests validate these, and importing the validator would double the time to start.
        return Target(document.data["name"], _cpu(**document.data["cpu"]), None, document.data["description"])
    from .rules_schema import build_rules
    from .schema import accelerator_of, check_target_file

    file = check_target_file(document)
    cpu = _cpu(**file.cpu.model_dump(exclude_unset=True))
    accelerator = accelerator_of(file, document)
    rules = build_rules(file.backends, document)
    if accelerator and accelerator.vector_unit:
        rules = rules.with_vector_unit()
    return Target(file.name, cpu, accelerator, file.description, rules)


def _cpu(
    isa: str = "host",
    l1_bytes: int | None = None,
    l2_bytes: int | None = None,
    family: str | None = None,
    costs: dict[str, Any] | None = None,
) -> Cpu:
    """The processor that a file's `cpu` section describes, with defaults for what that leaves out."""
    base = host_cpu() if isa == "host" else Cpu(INSTRUCTION_SETS[isa], DEFAULT_L1_BYTES, DEFAULT_L2_BYTES)
    fitted = FAMILIES[family].costs if family else base.costs
    return Cpu(base.isa, l1_bytes or base.l1_bytes, l2_bytes or base.l2_bytes, replace(fitted, **(costs or {})))
