"""An operator that ONNX lacks, written in the DSL. It fuses into the kernel of the product before it."""

import numpy as np
import onnx.parser

import afe
from afe import dsl


@dsl.register_operator("Squareplus", domain="com.example")
def squareplus(x, b=4.0):
    return (x + dsl.vsqrt(x * x + b)) * 0.5


model = afe.compile(
    onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "com.example": 1]>
        layer (float[5, 19] x, float[19, 21] w) => (float[5, 21] y) {
            [product] p = MatMul(x, w)
            [activation] y = com.example.Squareplus<b = 2.0>(p)
        }
    """),
    strict=True,
)
for call in model.manifest.calls:
    print("one kernel computes", " and ".join(call.nodes))

random = np.random.default_rng(0)
x, w = random.standard_normal((5, 19), np.float32), random.standard_normal((19, 21), np.float32)
np.testing.assert_allclose(model.run({"x": x, "w": w})[0], (x @ w + np.sqrt((x @ w) ** 2 + 2)) / 2, atol=1e-4)
print("the model agrees with numpy")
