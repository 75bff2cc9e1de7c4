"""Stopping the compiler between passes, and making its choices for it."""

from math import prod

from xdsl.parser import Parser

from afe.algebra.schedule import Loop, Mapping, Tag
from afe.api.compiler import read_model, run_passes
from afe.dialects.common.attributes import MappingAttr
from afe.dialects.common.module import set_target
from afe.dialects.graph import PadOp
from afe.dialects.kernel import KernelOp
from afe.dialects.text import make_context, verify
from afe.passes.pipeline import PASSES
from afe.targets.target import load_target

MAX_COPIES = 16
"""Of a loop's body, by unrolling. More only keeps the C compiler busy."""


def module_after(last, model, target="host", skip=(), **options):
    module, names = read_model(model, **options), list(PASSES)
    set_target(module, load_target(target))
    run_passes(module, [PASSES[name]() for name in names[: names.index(last) + 1] if name not in skip])
    verify(module)
    return module


def kernels_of(module):
    return [op for op in module.walk() if isinstance(op, KernelOp)]


def nest(kernels):
    """Make all but the last its fused producers, whatever the cost model would say."""
    *producers, root = kernels
    first = root.body.block.first_op
    for producer in producers:
        for op in (producer, *(use.operation for use in producer.result.uses if isinstance(use.operation, PadOp))):
            op.detach()
            root.body.block.insert_op_before(op, first)


def mapping(text):
    return MappingAttr(MappingAttr.parse_bare(Parser(make_context(), text)))


def _random_axes(random, names):
    axes = []
    for name in names:
        axes.append((*axes.pop(), name) if axes and random.random() < 0.3 else (name,))
    return axes


def random_mapping(random, space, producers=0):
    """Any legal mapping: collapsed dimensions, tiles that do not divide, any order, and any tags."""
    sizes = space.sizes
    axes = [*_random_axes(random, space.parallel), *_random_axes(random, space.reduced)]
    extents = {axis: prod(sizes[name] for name in axis) for axis in axes}
    tiles = {axis: [1] for axis in axes if extents[axis] > 1}
    for axis in random.permutation(len(tiles))[:3]:  # each cut can double the code
        axis = list(tiles)[axis]
        tiles[axis] += sorted(random.integers(2, extents[axis] + 2, random.choice([1, 1, 2])).tolist())
    order = [axis for axis in tiles for _ in tiles[axis]]
    random.shuffle(order)
    loops = [{"axis": axis, "tile": tiles[axis].pop()} for axis in order]

    outer = next((n for n, axis in enumerate(order) if axis[0] in space.reduced), len(order))
    threaded, end = random.integers(outer + 1), len(loops)
    for loop in loops[:threaded]:
        loop["tag"] = Tag.THREADED
    if threaded < end and random.random() < 0.8:
        end -= 1
        loops[end]["tag"] = Tag.VECTOR
    copies, trips = 1, Mapping(tuple(Loop(**loop) for loop in loops)).trips(sizes)
    for depth in reversed(range(threaded, end)):
        if random.random() < 0.5 and copies * trips[depth] <= MAX_COPIES:
            loops[depth]["tag"] = (Tag.UNROLLED, Tag.UNROLLED, Tag.EXPANDED)[random.integers(3)]
            copies *= trips[depth]
        loops[depth]["prefetches"] = bool(random.random() < 0.1)
    if outer := min(outer, end, 3):
        for number, depth in enumerate(sorted(random.integers(outer, size=producers))):
            loops[depth]["computes"] = (*loops[depth].get("computes", ()), number)
        for loop in (loop for loop in loops if "computes" in loop):
            loop["carries"] = () if "tag" in loop else loop["computes"]
            loop["prefetches_in"] = loop["computes"][0]
    return Mapping(tuple(Loop(**loop) for loop in loops))


def map_at_random(random, module):
    for kernel in kernels_of(module):
        kernel.mapping = MappingAttr(random_mapping(random, kernel.space(), len(kernel.producers)))
    verify(module)
