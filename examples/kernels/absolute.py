"""The smallest kernel: describe, schedule, build and run. It writes `kernel_meta/` in the working directory."""

import numpy as np

import afe
from afe import dsl

data = dsl.placeholder((28, 28), name="data", dtype="float16")
with dsl.target.cce():
    result = dsl.vabs(data)
    schedule = dsl.auto_schedule(result)
print(schedule)
dsl.build(schedule, {"name": "abs_28_28_float16", "tensor_list": [data, result]})

kernel = afe.load_kernel("kernel_meta/abs_28_28_float16.json")
values = np.linspace(-4, 4, 28 * 28, dtype=np.float16).reshape(28, 28)
np.testing.assert_array_equal(kernel(values)[0], np.abs(values))
print("the kernel agrees with numpy")
