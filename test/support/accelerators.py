"""Small accelerators and layers, by hand and at random."""

from dataclasses import replace

from afe.mapping import Layer, Operand, Window
from afe.targets.accelerator import Accelerator, Memory, Port


def memory(name, size, roles, served=("D1", "D2"), width=64, energy=1.0, narrowest=8, shared_port=False, forced=False):
    traffic = [(role, way) for role in roles for way in (("tl", "th", "fh", "fl") if role == "O" else ("tl", "fh"))]
    reads, writes = ([pair for pair in traffic if pair[1][0] == letter] for letter in "tf")
    groups = {"rw": traffic} if shared_port else {"r": reads, "w": writes}
    ports = tuple(Port(f"{kind}_port_1", min(narrowest, width), width, tuple(x)) for kind, x in groups.items())
    return Memory(name, size, energy, energy * 1.25, tuple(roles), tuple(served), ports, forced)


def toy(l1=1 << 12, l2=1 << 15, forced=False):
    """4 x 4 multipliers; an accumulator for each column; two scratchpads; DRAM."""
    everything = ("I1", "I2", "O")
    memories = (
        memory("acc", 64, ["O"], ["D2"], width=32, energy=0.1),
        memory("l1", l1, everything, width=512, energy=4, forced=forced),
        memory("l2", l2, everything, width=128, energy=20),
        memory("dram", 1 << 30, everything, width=32, energy=200, shared_port=True),
    )
    return Accelerator("toy", (("D1", 4), ("D2", 4)), 0.05, memories)


def random_accelerator(rng):
    """Small enough that the tiles of a small layer compete for room."""

    def some(name, roles, served, sizes, energy):
        width, forced = rng.choice([8, 32, 128]), rng.random() < 0.2 and len(served) == 2
        cost = energy * rng.uniform(0.5, 2)
        return memory(
            name, rng.choice(sizes), roles, served, width, cost, rng.choice([8, 32]), rng.random() < 0.5, forced
        )

    memories = [some("acc", ["O"], rng.choice([[], ["D2"]]), [64, 128], 0.2)]
    if rng.random() < 0.5:
        memories.append(some("rf", rng.choice([["I1"], ["I2"], ["I2", "I1"]]), [], [16, 32], 0.3))
    roles = rng.choice([["I1", "O"], ["I2", "I1"], ["O", "I2", "I1"]])
    memories.append(some("sram", roles, ["D1", "D2"], [200, 300, 450], 5))
    memories.append(memory("dram", 1 << 20, ["I1", "I2", "O"], energy=50, width=16, shared_port=True))
    return Accelerator("random", (("D1", 2), ("D2", 2)), 0.1, tuple(memories))


def random_window(rng, axis, outputs, taps):
    stride, dilation = rng.randint(1, 3), rng.randint(1, 2)
    reach = stride * (outputs - 1) + dilation * (taps - 1) + 1
    before = rng.randint(0, min(taps - 1, (reach - 1) // 2))
    return Window(f"O{axis}", f"F{axis}", reach - before - rng.randint(0, before), stride, dilation, before)


def random_layer(rng):
    """A convolution or a pool, with a bias and a residual half of the time."""
    sizes = {"B": 2, "G": 3, "K": 9, "C": 7, "OX": 7, "OY": 4, "FX": 3, "FY": 2}
    sizes = {loop: rng.randint(1, most) for loop, most in sizes.items()}
    windows = [random_window(rng, axis, sizes[f"O{axis}"], sizes[f"F{axis}"]) for axis in "XY"]
    if rng.random() < 0.2:
        return Layer.pool(sizes, windows)
    layer = Layer.conv(sizes, windows)
    extras = (Operand("bias", "O", ("G", "K"), bits=32), Operand("residual", "O", layer.output.loops))
    return replace(layer, extras=extras) if rng.random() < 0.5 else layer
