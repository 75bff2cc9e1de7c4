"""Models whose weights have few bits, and what their products must give."""

import numpy as np

from .onnx_text import model_of, normal


def packed(numbers, bits):
    """Numbers along the last axis in bytes, from the low bits up."""
    count = 8 // bits
    spare = [(0, 0)] * (numbers.ndim - 1) + [(0, -numbers.shape[-1] % count)]
    fields = np.pad(numbers, spare).reshape(*numbers.shape[:-1], -1, count)
    return (fields << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


class Product:
    """One MatMulNBits. `zeros` is None, "bytes" or "floats"."""

    def __init__(self, depth=96, columns=83, bits=4, block=32, zeros=None, level=0, scale_type=np.float16):
        random, blocks = np.random.default_rng([depth, columns, bits]), -(-depth // block)
        self.depth, self.group = depth, min(block, 32)
        codes = random.integers(0, 2**bits, (columns, blocks, block))
        codes[0], codes[1] = 2**bits - 1, 0  # the greatest sums
        scales = normal(columns, blocks, dtype=scale_type).astype(np.float32)
        points = np.full((columns, blocks), 2 ** (bits - 1))
        self.constants = {"w": packed(codes, bits), "s": scales}
        if zeros == "bytes":
            points = random.integers(0, 2**bits, points.shape)
            self.constants["z"] = packed(points, bits)
        elif zeros == "floats":
            points = self.constants["z"] = np.float32(points + normal(blocks, columns).T)
        self.weights = ((codes - points[..., None]) * scales[..., None]).reshape(columns, -1)[:, :depth].T
        settings = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
        self.node = f"com.microsoft.MatMulNBits<{settings}>(x, {', '.join(self.constants)})"

    def model(self, x):
        return model_of(f"y = {self.node}", {"x": x}, **self.constants)

    def with_int8(self, x):
        """The product of inputs that are rounded to 127 steps either way in each group."""
        groups = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -self.depth % self.group)]).reshape(-1, self.group)
        scales = np.maximum(np.abs(groups).max(1, keepdims=True), np.float32(1e-30)) * np.float32(1 / 127)
        rounded = (np.rint(groups * (1 / scales)) * scales).reshape(*x.shape[:-1], -1)[..., : self.depth]
        return np.float32(rounded @ self.weights)


def inputs(*shape):
    """Normal numbers, but for a group that is all one number, and one of zeros."""
    x = normal(*shape)
    x[..., :32], x[..., 32:64] = -2, 0
    return x
