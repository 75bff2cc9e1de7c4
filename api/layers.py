"""Reading a model for the mapper: its products as isolated layers, and the int8 graph that a compile would see."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto
from xdsl.ir import Operation

from ..algebra.layer import Layer
from ..dialects.common.module import notices, set_target
from ..dialects.common.tensors import Array, size_of
from ..dialects.graph import ContractionOp, IfOp, LoopOp
from ..dialects.mla.description import describe
from ..dialects.text import print_module
from ..errors import AfeError, MappingError, ModelError
from ..frontends.onnx.importer import Importer
from ..frontends.onnx.products import Precision, stated_precisions
from ..passes.mla.naming import LayerNames
from ..passes.mla.plan import name_of
from ..passes.pipeline import QUANTIZE, SIMPLIFY, configured
from ..runtime.ir_files import constants_of, read_module
from ..targets.target import Target
from . import stand_ins
from .compiler import run_passes

ModelSource = str | os.PathLike[str] | ModelProto


@dataclass(frozen=True)
class Int8Graph:
    """A model as it is just before it is partitioned. It is kept as text, since a worker cannot be sent ops."""

    texts: dict[bool, str]
    """For targets without a vector unit, and for those with one, as far as they were asked for."""
    constants: dict[str, Array]
    batch_size: int | None
    notes: tuple[str, ...]
    """What had to be assumed."""


class ImportedModel:
    """An imported and simplified model. Only shapes are needed, so the files of its weights may be absent."""

    def __init__(
        self,
        model: ModelSource,
        shapes: Mapping[str, Sequence[int]] | None = None,
        dims: Mapping[str, int] | None = None,
        batch_size: int | None = None,
        *,
        for_compiler: bool = False,
    ):
        """`for_compiler` makes up the absent weights, which `int8_graph` needs."""
        self._batch_size = batch_size
        self._precisions: dict[str, Precision] = {}
        if not isinstance(model, ModelProto) and Path(model).suffix == ".mlir":
            self._module = read_module(Path(model))
        else:
            importer = Importer(model, weights=False)
            self._module = importer.run(shapes or {}, dims or {}, None, batch_size)
            self._precisions = stated_precisions(importer.model.graph)
        absent = stand_ins.absent_weights(self._module)
        self._lacks_weights = bool(absent)
        if for_compiler and stand_ins.can_make_up(absent):
            stand_ins.make_up_weights(absent)
        run_passes(self._module, configured(SIMPLIFY, {}))

        self.notices = notices(self._module)
        products = isolated_layers(self._module, LayerNames(self._module))
        if any(isinstance(op, ContractionOp) and not op.is_fixed for op in self._module.walk()):
            self.notices.append("layers whose sizes are settled at run time are left out: give each input fixed sizes")
        if not products:
            raise ModelError("the model has no convolution or matrix product of fixed size, so there is nothing to map")
        if any(isinstance(op.parent_op(), IfOp | LoopOp) for op in products):
            self.notices.append("layers inside an If or a Loop are counted once, however often they run")
        self.layers = [_with_precision(layer, self._precisions.get(name_of(op))) for op, layer in products.items()]
        """The products in the order that they run, each with a name of its own."""

    def int8_graph(self, targets: Sequence[Target]) -> Int8Graph | str:
        """The graph that the compiler would partition for some targets, or else why there is none."""
        if self._precisions:
            return "the model states its own widths, and the compiler builds int8"
        if stand_ins.absent_weights(self._module):
            return f"over {stand_ins.MOST_WEIGHTS:,} of the model's weights are absent"
        notes = ["The weights are absent, and are taken to be ordinary ones."] if self._lacks_weights else []
        if is_float := stand_ins.needs_calibration(self._module):
            notes.append("The model is in float, and is taken as --calibrate would make it.")
        texts: dict[bool, str] = {}
        constants: dict[str, Array] = {}
        for has_vector_unit, target in {target.has_vector_unit: target for target in targets}.items():
            module = self._module.clone()
            set_target(module, target)
            try:
                if is_float:
                    stand_ins.quantize_without_data(module, target)
                run_passes(module, configured(QUANTIZE, {}))
            except AfeError as error:
                return str(error)
            texts[has_vector_unit] = print_module(module)
            constants |= constants_of(module)
        return Int8Graph(texts, constants, self._batch_size, tuple(notes))


def model_layers(
    model: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    batch_size: int | None = None,
) -> tuple[list[Layer], list[str]]:
    """A model's products as isolated layers, and notices for the user."""
    read = ImportedModel(model, shapes, dims, batch_size)
    return read.layers, read.notices


def isolated_layers(parent: Operation, names: LayerNames) -> dict[Operation, Layer]:
    """Each convolution and matrix product in an op that has work to do, as a layer with 8-bit operands."""
    layers: dict[Operation, Layer] = {}
    for op in parent.walk():
        if not isinstance(op, ContractionOp) or not op.is_fixed or not all(map(size_of, (*op.inputs, op.result))):
            continue
        try:
            layers[op] = names.name(op, describe(op)).layer
        except MappingError:  # It reads only padding.
            continue
    return layers


def _with_precision(layer: Layer, precision: Precision | None) -> Layer:
    if precision is None:
        return layer
    bits = {"W": precision.weights, "I": precision.activations, "O": precision.activations}
    operands = {operand.name: replace(operand, bits=bits[operand.name]) for operand in layer.operands}
    return replace(layer.with_operands(operands), sum_bits=precision.sums)
