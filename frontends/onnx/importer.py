"""From an ONNX model to a module of `graph` ops with fixed or bounded shapes."""

import os
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, SSAValue

from ...algebra.conditions import SEED
from ...algebra.sizes import dims_in
from ...dialects.common.locations import node_location
from ...dialects.common.module import HALF_WEIGHTS, add_notice, make_module, set_dims
from ...dialects.common.narrow_ports import set_narrow_types
from ...dialects.common.state import set_ties
from ...dialects.common.tensors import sizes_of
from ...dialects.graph import ConstantOp, HostOp, IfOp, LoopOp, Primitive, SetSizeOp
from ...errors import ModelError
from ...passes.goals import Goal
from ...runtime.feeds import conform
from ...runtime.manifest import OPEN_SIZE, TensorSpec
from ...runtime.memory import is_narrow
from .blockers import Blocked
from .context import TypedBuilder, check
from .element_types import element_type_of
from .graphs import Scope
from .limits import FIRST_OPSET
from .loading import EditedModel, load_model
from .narrow import from_bits, storage_type
from .products import record_products
from .protos import TensorReader
from .registry import PORTS
from .schemas import opsets_of
from .session import Session
from .signature import Given, InputShapes, check_ties, chosen_outputs, declared_shape, real_inputs
from .structure import check_size, functions_by_key, given_names, needed_nodes, reads
from .values import Value, ValueType, tensors_of

Source = str | os.PathLike[str] | ModelProto | EditedModel


def import_onnx(
    source: Source,
    *,
    shapes: Mapping[str, Sequence[Given]] | None = None,
    dims: Mapping[str, Given] | None = None,
    outputs: Sequence[str] | None = None,
    batch_size: int | None = None,
    weights: bool = True,
    optimize: str = "speed",
    data_bound: int | None = None,
    state: Mapping[str, str | None] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
) -> ModuleOp:
    """Import a model from a file or a proto.

    `shapes`, `dims` and `batch_size` fix open dimensions, and `outputs` cuts the model at those tensors.
    A pair in place of a size is a range, within which each run settles it. `data_bound` is the most that a length
    which the model computes may be, unless it has a natural bound or one in `dims`.

    `state` ties outputs to the inputs that they become in the next run, and `constants` gives some inputs their values.
    Without `weights`, external data that is absent becomes constants without data. With `optimize="exact"`, no operator
    is given weights of zero, through which a NaN would spread.
    One `ModelError` lists everything that stands in the way.
    """
    importer = Importer(source, weights, Goal.named(optimize))
    importer.session.dims.default_bound = data_bound
    importer.state, importer.constants = state or {}, constants or {}
    return importer.run(shapes or {}, dims or {}, outputs, batch_size)


class Importer:
    """One import of a model. `import_onnx` explains the arguments."""

    def __init__(self, source: Source, weights: bool = True, goal: Goal = Goal.SPEED):
        if isinstance(source, ModelProto):
            path, self.model = None, source
        elif isinstance(source, EditedModel):
            path, self.model = source.path, source.proto
        else:
            try:
                path = Path(source)
            except TypeError:
                raise ModelError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}") from None
            self.model = load_model(path)
        self.name = str(path or "the model")
        self.session = Session(TensorReader(path, weights), functions_by_key(self.model.functions), goal=goal)
        self.arguments: dict[SSAValue, str] = {}
        """The names of the model's inputs."""
        self.state: Mapping[str, str | None] = {}
        self.constants: Mapping[str, ArrayLike] = {}
        self._narrow_types: dict[str, str] = {}

    def run(
        self,
        shapes: Mapping[str, Sequence[Given]],
        dims: Mapping[str, Given],
        outputs: Sequence[str] | None = None,
        batch_size: int | None = None,
    ) -> ModuleOp:
        """Import the graph, or the part that `outputs` need. All that stops the import is raised as one error."""
        graph, session = self.model.graph, self.session
        check(self.model.HasField("graph"), f"{self.name} has no graph: export it again")
        scope = Scope(session, Block(), self._opsets(), declared={v.name: v.type for v in graph.value_info})
        check_size(graph, session.functions)
        check_ties(graph, self.state, self.constants)
        written = {name: output for name, output in self.state.items() if output is not None}
        names = [name for name in chosen_outputs(graph, outputs) if outputs or name not in written.values()]
        names += written.values()
        # Protobuf gives bytes for text that is not UTF-8.
        for name in (*names, *(input.name for input in real_inputs(graph))):
            check(type(name) is str, f"the name {name!r} is not UTF-8: rename that tensor")
        scope.declare(graph)
        needed = _names_used(graph, names) if outputs else None
        input_shapes = InputShapes(real_inputs(graph), shapes, dims, batch_size, session.dims)
        self._add_inputs(scope, input_shapes, needed)
        of_inputs = dims_in(size for argument in self.arguments for size in sizes_of(argument))
        session.dims.block, session.dims.of_inputs = scope.block, set(of_inputs)
        try:
            results = self._results(scope, names, scope.run(graph.node, names, given_names(graph)))
        except Blocked:
            results = []
        input_shapes.check_all_used()
        if session.blockers:
            raise session.blockers.error(self.name)
        module = make_module(scope.block, results, list(self.arguments.values()), names)
        _drop_unused(module)
        if any(tensor.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16) for tensor in graph.initializer):
            module.attributes[HALF_WEIGHTS] = UnitAttr()
        on_entry = [asked for asked in session.dims.conditions if not session.dims.come_from_data([asked.size])]
        from_data = [op.defined for op in scope.block.ops if isinstance(op, SetSizeOp)]
        seeds = [SEED] if session.dims.draws else []
        set_dims(module, [*of_inputs, *from_data, *seeds], on_entry)
        set_ties(module, [name for name in self.arguments.values() if name in self.state], list(written))
        record_products(module, graph)
        set_narrow_types(module, self._narrow_types)
        for notice in dict.fromkeys(session.notices):
            add_notice(module, notice)
        return module

    def _opsets(self) -> dict[str, int]:
        """The version of each domain. The standard one must be among those that afe reads."""
        opsets, newest = opsets_of(self.model), defs.onnx_opset_version()
        version = opsets.setdefault("", newest)
        if not FIRST_OPSET <= version <= newest:
            way_out = "export it for an older one" if version > newest else "convert it with onnx.version_converter"
            raise ModelError(f"{self.name} has opset {version}, but afe reads {FIRST_OPSET} to {newest}: {way_out}")
        return opsets

    def _add_inputs(self, scope: Scope, shapes: InputShapes, needed: Collection[str] | None) -> None:
        """Make the block's arguments. If the model is cut, only the `needed` inputs stay. State comes last."""
        for input in sorted(real_inputs(self.model.graph), key=lambda input: input.name in self.state):
            if needed is not None and input.name not in (*needed, *self.state, *self.constants):
                self.session.notices.append(f"input {input.name!r} is dropped, as the chosen outputs do not need it")
                continue
            try:
                check(input.name not in scope.names, "it is listed twice: export the model again")
                if input.name in self.constants:
                    scope.names[input.name] = self._add_constant(scope.block, input)
                else:
                    scope.names[input.name] = self._add_input(scope.block, input.name, shapes.type_of(input))
            except ModelError as error:
                self.session.blockers.add("input", input.name, str(error))
                scope.names[input.name] = Blocked()
        self.session.notices += shapes.notices

    def _add_constant(self, block: Block, input: ValueInfoProto) -> SSAValue:
        """The value that the user gives an input, which must suit what the file says of it."""
        value, declared = self.constants[input.name], declared_shape(input)
        sizes = [""] * np.ndim(value) if declared is None else declared
        shape = tuple(size if isinstance(size, int) else OPEN_SIZE for size in sizes)
        tensor = TensorSpec(input.name, shape, element_type_of(input.type.tensor_type.elem_type).name)
        return TypedBuilder(self.session, block, node_location(input.name)).tensor(conform(tensor, value).copy())

    def _add_input(self, block: Block, name: str, type: ValueType) -> SSAValue:
        """An input of a narrow type arrives as its bit patterns."""
        g, dtype = TypedBuilder(self.session, block, node_location(name)), type.dtype
        assert dtype is not None
        argument = g.argument(replace(type, dtype=storage_type(dtype)) if is_narrow(dtype) else type)
        self.arguments[argument] = name
        if name in self.state:
            self.session.state.add(argument)
        if not is_narrow(dtype):
            return argument
        self._narrow_types[name] = dtype.name
        return g.typed(from_bits(g, argument, dtype), dtype)

    def _results(self, scope: Scope, names: Sequence[str], values: Sequence[Value]) -> list[SSAValue]:
        """What the model returns. An output of a narrow type leaves as its bit patterns."""
        results: list[SSAValue] = []
        for name, value in zip(names, values, strict=True):
            g = TypedBuilder(self.session, scope.block, node_location(name))
            if not isinstance(value, SSAValue) or not g.type_of(value).is_tensor:
                self.session.blockers.add("output", name, "it is not a tensor: choose tensors with --outputs")
            elif is_narrow(g.element_type(value)):
                self._narrow_types[name] = g.element_type(value).name
                results += _bit_patterns(scope, name, value)
            else:
                results.append(value)
        return results


def _bit_patterns(scope: Scope, name: str, x: SSAValue) -> list[SSAValue]:
    """Import a node that turns a narrow output into its bits."""
    node = NodeProto(name=name, domain=PORTS, op_type="Bits", input=["x"], output=["bits"])
    return tensors_of(replace(scope, names=ChainMap({"x": x}), declared={}).run([node], ["bits"], ["x"]))


def _names_used(graph: GraphProto, outputs: Sequence[str]) -> set[str]:
    """The outputs, and all that their nodes read."""
    nodes = needed_nodes(graph.node, outputs, given_names(graph))
    return {*outputs, *(name for node in nodes for name in reads(node))}


def _drop_unused(module: ModuleOp) -> None:
    """Erase the ops whose results nothing in the module reads, such as the operands of what has been folded."""
    ops = dict.fromkeys(module.walk())
    values = [value for op in ops for value in op.results]
    blocks = [region.block for op in ops for region in op.regions]
    values += [argument for block in blocks for argument in block.args]
    # Ops that failed, and attempts that were not kept, still count as users of their operands.
    for stray in {use.operation for value in values for use in value.uses if use.operation not in ops}:
        stray.drop_all_references()
    for op in reversed(ops):
        is_unused = all(result.first_use is None for result in op.results)
        if is_unused and isinstance(op, ConstantOp | Primitive | HostOp | IfOp | LoopOp):
            op.detach()
            op.erase()
