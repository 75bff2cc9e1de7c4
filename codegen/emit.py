"""From a lowered module to a `Program`: its C, its weights, and the manifest that ties them together."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from ..algebra.layout import Layout
from ..algebra.memory import ALIGNMENT
from ..algebra.rounding import round_up
from ..algebra.sizes import Size, size_text
from ..algebra.state import sizes_after
from ..dialects import apu, loop
from ..dialects.common.attributes import layout_of
from ..dialects.common.locations import node_names
from ..dialects.common.module import (
    REFERENCE,
    conditions_of,
    dims_of,
    functions,
    input_names,
    main_function,
    make_function,
    notices,
    output_names,
    returned,
    target_of,
)
from ..dialects.common.narrow_ports import narrow_types
from ..dialects.common.numbers import Blob, IntAttr
from ..dialects.common.reasons import reasons
from ..dialects.common.sections import INPUTS, OUTPUTS
from ..dialects.common.state import entry_name, state_reads, state_tensors, state_writes
from ..dialects.common.tensors import OPEN, Array, bounds_of, dtype_of, sizes_of
from ..dialects.graph import ConstantOp, CpuStageOp, StageOp
from ..dialects.text import large_blobs, print_module
from ..errors import ModelError
from ..runtime.manifest import OPEN_SIZE, Call, Manifest, Stage, Step, StoredCondition, TensorSpec, Weight
from ..targets.cpu import InstructionSet
from . import c_mla as c_mla  # registers its ops
from .c_printer import CPrinter, dims_around, kernel_signature, preamble, print_kernels
from .program import Kernel, Program
from .sections import sections


def _tensor(name: str, value: SSAValue) -> TensorSpec:
    sizes = [OPEN_SIZE if size == OPEN else size for size in sizes_of(value)]
    return TensorSpec.of(name, sizes, dtype_of(value).name)


def _ports(module: ModuleOp, names: Sequence[str], values: Sequence[SSAValue]) -> tuple[TensorSpec, ...]:
    """The model's inputs or outputs, with the types that the user sees."""
    narrow = narrow_types(module)
    return tuple(replace(tensor, dtype=narrow.get(tensor.name, tensor.dtype)) for tensor in map(_tensor, names, values))


def _tensors(prefix: str, values: Sequence[SSAValue]) -> tuple[TensorSpec, ...]:
    return tuple(_tensor(f"{prefix}{position}", value) for position, value in enumerate(values))


def _rooms(prefix: str, buffers: Sequence[SSAValue]) -> tuple[TensorSpec, ...]:
    """A kernel's buffers, at their greatest."""
    return tuple(
        TensorSpec(f"{prefix}{n}", bounds_of(buffer), dtype_of(buffer).name) for n, buffer in enumerate(buffers)
    )


def _nodes(stage: StageOp) -> tuple[str, ...]:
    """The ONNX nodes that a stage computes."""
    ops = (op for op in stage.walk() if not isinstance(op, ConstantOp))
    return tuple(dict.fromkeys(name for op in ops for name in node_names(op)))


def _stage(op: StageOp) -> Stage:
    return Stage(op.stage, op.backend.value, _nodes(op), sections(op.ports(INPUTS)), sections(op.ports(OUTPUTS)))


class WeightsFile:
    """The weights file, in the order of first use."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Layout], Weight] = {}
        self.arrays: dict[str, Array] = {}
        self.size = 0

    def add(self, blob: Blob, layout: Layout) -> int:
        """The offset of a constant in a layout. Each pair is stored once."""
        key = blob.digest, layout
        if key not in self.entries:
            array = self.arrays[blob.digest] = blob.array
            self.entries[key] = Weight(blob.digest, self.size, array.dtype.name, array.shape, layout)
            self.size += round_up(layout.span * array.itemsize, ALIGNMENT)
        return self.entries[key].offset


def _addresses(module: ModuleOp, function: FuncOp) -> tuple[list[str], int]:
    """The C for where each of an entry function's buffers lies, and how many of the pointers in `io` that takes."""
    offsets = {tensor.name: tensor.offset for tensor in state_tensors(module)}
    if not offsets:
        return [f"io[{position}]" for position in range(len(function.args))], len(function.args)
    reads, writes = state_reads(module), state_writes(module)
    inputs = len(main_function(module).args) - len(reads)
    plain = [f"io[{position}]" for position in range(len(function.args) - len(reads) - len(writes))]
    old, new = ([f"(uint8_t *)io[{len(plain)}] + {offsets[name]}" for name in names] for names in (reads, writes))
    return [*plain[:inputs], *old, *plain[inputs:], *new], len(plain) + 1


def _entry_source(
    module: ModuleOp, entries: Sequence[FuncOp], weights: WeightsFile, calls: dict[apu.ParallelOp, int]
) -> str:
    """The C of the functions that launch the kernels. It adds the weights that they use to `weights`."""
    isa = target_of(module).cpu.isa
    printers = [CPrinter(isa, "context->arena", dims_around(function)) for function in entries]
    lines: list[str] = []
    for function, c in zip(entries, printers, strict=True):
        c.includes.add('"afe_runtime.h"')
        c.weight_offset = lambda op: weights.add(op.value.data, layout_of(op.result))
        c.call_number = calls.__getitem__
        c.line("(void)context, (void)io;")
        addresses, pointers = _addresses(module, function)
        for buffer, address in zip(function.args, addresses, strict=True):
            c.pointer(buffer, address)
        if c.dims:
            c.line(f"int64_t *sizes __attribute__((unused)) = io[{pointers}];")
        c.block(function.body.block)
        signature = f"int {function.sym_name.data}(afe_context *context, void *const *io)"
        lines += ["", f"{signature} {{", *(text for text, _ in c.lines), "}"]
    kernels = [f"{kernel_signature(name)};" for name in dict.fromkeys(op.kernel.data for op in calls)]
    return "\n".join([*preamble(printers or [CPrinter(isa, "")]), *kernels, *lines, ""])


def emit_kernel(function: FuncOp, blocks: Size, isa: InstructionSet) -> Kernel:
    """A kernel function whose memory is planned, as a translation unit."""
    source, origins = print_kernels([function], isa)
    count = function.attributes["results"]
    assert isinstance(count, IntAttr)
    buffers = function.args[1:]
    inputs, outputs = _rooms("in", buffers[: -count.data]), _rooms("out", buffers[-count.data :])
    return Kernel(function.sym_name.data, source, blocks, loop.arena_bytes(function), inputs, outputs, tuple(origins))


def _stage_function(stage: StageOp) -> FuncOp:
    """A CPU stage as a function, which the package interprets."""
    body = Block(arg_types=stage.operand_types)
    copy = stage.clone(dict(zip(stage.inputs, body.args, strict=True)))
    body.add_op(copy)
    return make_function(f"stage{stage.stage}", body, copy.results)


def _steps(main: FuncOp) -> tuple[tuple[Step, ...], tuple[int, ...]]:
    """The calls that make up a run, and the slots of its outputs. Slots number the inputs, then each call's results."""
    slots: dict[SSAValue, int] = {value: slot for slot, value in enumerate(main.args)}
    steps: list[Step] = []
    for op in list(main.body.block.ops)[:-1]:
        if not isinstance(op, loop.EnterOp | CpuStageOp):
            raise ModelError(f"{op.name} is not lowered: run the passes up to plan-memory first")
        name = op.function.data if isinstance(op, loop.EnterOp) else f"stage{op.stage}"
        arguments = tuple(slots[value] for value in op.operands)
        steps.append(Step(name, isinstance(op, loop.EnterOp), arguments, _tensors(f"{name}.", op.results)))
        slots.update({value: slot for slot, value in enumerate(op.results, len(slots))})
    return tuple(steps), tuple(slots[value] for value in returned(main))


def _tensor_module(module: ModuleOp, reference: FuncOp, stages: Sequence[StageOp]) -> ModuleOp:
    """What the package interprets. With its constants bound, it can also be compiled again."""
    main = reference.clone()
    main.sym_name = StringAttr("main")
    ops: list[Operation] = [main, *(_stage_function(stage) for stage in stages if isinstance(stage, CpuStageOp))]
    return ModuleOp(ops, module.attributes)


def _with_state(manifest: Manifest, module: ModuleOp) -> Manifest:
    """The manifest with the state's tensors taken out of its inputs and outputs, and out of its one step."""
    tensors, reads, writes = state_tensors(module), state_reads(module), state_writes(module)
    inputs, outputs = len(manifest.inputs) - len(reads), len(manifest.outputs) - len(writes)
    (step,) = manifest.steps
    after = sizes_after(tensors, {name: sizes_of(value) for name, value in writes.items()})
    return replace(
        manifest,
        inputs=manifest.inputs[:inputs],
        outputs=manifest.outputs[:outputs],
        steps=(replace(step, arguments=step.arguments[:inputs], results=step.results[:outputs]),),
        output_slots=tuple(range(inputs, inputs + outputs)),
        state=tensors,
        reads=tuple(reads),
        writes=tuple(writes),
        resizes=tuple((dim.name, size_text(size)) for dim, (size,) in after.items() if size != dim.size),
    )


def emit(module: ModuleOp, printed: Iterable[Kernel] = (), weights: WeightsFile | None = None) -> Program:
    """`printed` has the kernels whose functions were lowered apart, and `weights` those of earlier entry points."""
    target, main = target_of(module), main_function(module)
    by_name = {function.sym_name.data: function for function in functions(module)}
    steps, output_slots = _steps(main)
    if REFERENCE not in by_name:
        raise ModelError("the module is not lowered: run the passes up to plan-memory first")
    entries = [by_name[step.function] for step in steps if step.native]
    launches = [op for function in entries for op in function.walk() if isinstance(op, apu.ParallelOp)]
    ready = {kernel.name: kernel for kernel in printed}
    blocks = {op.kernel.data: op.blocks.data for op in launches}
    kernels = tuple(
        ready.get(name) or emit_kernel(by_name[name], count, target.cpu.isa) for name, count in blocks.items()
    )

    weights = weights or WeightsFile()
    entry_source = _entry_source(module, entries, weights, {op: n for n, op in enumerate(launches)})
    stages = [op for op in by_name[REFERENCE].body.block.ops if isinstance(op, StageOp)]
    tensors = _tensor_module(module, by_name[REFERENCE], stages)
    for blob in large_blobs(tensors):
        if blob.digest not in weights.arrays:
            weights.add(blob, Layout.dense(blob.array.shape))

    manifest = Manifest(
        target=target.name,
        instruction_set=target.cpu.isa.name,
        inputs=_ports(module, input_names(module), main.args),
        outputs=_ports(module, output_names(module), returned(main)),
        stages=tuple(map(_stage, stages)),
        steps=steps,
        output_slots=output_slots,
        calls=tuple(Call(op.kernel.data, op.stage.data, tuple(node_names(op))) for op in launches),
        weights=tuple(weights.entries.values()),
        weight_bytes=weights.size,
        arena_bytes=max(map(loop.arena_bytes, entries), default=0),
        scratch_bytes=max((kernel.scratch_bytes for kernel in kernels), default=0),
        notices=tuple(notices(module)),
        reasons=reasons(module),
        dims=tuple(size_text(dim.size) for dim in dims_of(module)),
        conditions=tuple(StoredCondition(size_text(c.size), c.is_equality, c.reason) for c in conditions_of(module)),
        entry=entry_name(module),
    )
    if state_tensors(module):
        manifest = _with_state(manifest, module)
    return Program(manifest, kernels, entry_source, weights.arrays, print_module(tensors))
