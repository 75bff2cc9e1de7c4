"""`afe.quantize`: a float model in, a QDQ model and a report of the damage out."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx import ModelProto
from xdsl.dialects.builtin import ModuleOp

from ..dialects.common.module import notices, set_target
from ..dialects.common.tensors import Array
from ..dialects.text import large_blobs, parse_module, print_module
from ..errors import ModelError
from ..passes.assignments import Assignments
from ..passes.pipeline import SIMPLIFY, configured
from ..runtime.folders import replacing_file
from ..targets.target import Target, load_target
from .compiler import build_for_host, read_model, run_passes
from .int8.damage import Damage
from .int8.export import export_onnx
from .int8.quantization import Int8Options, Placement, quantize_module
from .int8.samples import Source


@dataclass(frozen=True)
class Quantized:
    """A model in int8, with what each of its layers loses."""

    damage: Damage
    notices: tuple[str, ...]
    _module: ModuleOp
    precision: Mapping[str, str]
    """int8, int16x8, int16 or float, for each layer and for each other operator that is kept in float."""

    def __reduce__(self) -> tuple[Any, ...]:
        """xDSL's ops do not pickle, so the module goes as text."""
        constants = {blob.digest: blob.array for blob in large_blobs(self._module)}
        return _from_text, (self.damage, self.notices, print_module(self._module), constants, self.precision)

    def to_onnx(self) -> ModelProto:
        """The model in QDQ form, which `afe.compile` and other tools take."""
        return export_onnx(self._module)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX file. A failure leaves an earlier file whole."""
        with replacing_file(Path(path)) as file:
            file.write(self.to_onnx().SerializeToString())

    def save_precision(self, path: str | os.PathLike[str]) -> None:
        """Write `precision` as JSON, which the option of that name takes back."""
        with replacing_file(Path(path)) as file:
            file.write(f"{json.dumps(self.precision, indent=2)}\n".encode())


def _from_text(
    damage: Damage, notices: tuple[str, ...], text: str, constants: Mapping[str, Array], precision: Mapping[str, str]
) -> Quantized:
    return Quantized(damage, notices, parse_module(text, constant=constants.get), precision)


def quantize(
    model: str | os.PathLike[str] | ModelProto,
    calibration: Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
    outputs: Sequence[str] | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    require: str | None = None,
    place: Assignments = None,
    progress: Callable[[str], None] = lambda activity: None,
    **options: Any,
) -> Quantized:
    """Quantize as `afe.compile` does, and measure what each layer loses. docs/int8.md lists the options."""
    settings = Int8Options(calibration, **{name: value for name, value in options.items() if value is not None})
    progress("import")
    module = read_model(model, shapes=shapes, dims=dims, batch_size=batch_size, outputs=outputs)
    run_passes(module, configured(SIMPLIFY, {}), progress)
    if target is not None:
        set_target(module, load_target(target))
    placement = Placement(require, place)
    outcome = quantize_module(module, settings, build_for_host, progress, placement=placement, measure=True)
    if outcome is None or outcome.damage is None:
        raise ModelError("there is no float convolution or matmul to quantize. Compile the model as it is")
    return Quantized(outcome.damage, tuple(notices(module)), module, outcome.precision)
