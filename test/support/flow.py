"""Small int8 models and targets for the accelerator flow, and the passes up to where the MLA's own begin."""

from dataclasses import replace

import numpy as np
import yaml

from afe.api.compiler import run_passes
from afe.api.int8.calibration import input_tensors
from afe.dialects.common.module import set_target
from afe.dialects.text import parse_module, print_module, verify
from afe.passes.partition.flatten_tuples import FlattenTuplesPass
from afe.passes.pipeline import LOWER, configured
from afe.passes.rewriting import stages
from afe.runtime.arrays import random_feeds
from afe.runtime.interpreter import interpret
from afe.targets.target import BUNDLED, load_target, target_document, target_of

from .int8 import integer_module
from .networks import network

FLOW = LOWER[: LOWER.index(FlattenTuplesPass) + 1]
SAME = "<pads = [1, 1, 1, 1]>"


def samples(model, count=2):
    rng = np.random.default_rng(1)
    shapes = {x.name: [size.dim_value for size in x.type.tensor_type.shape.dim] for x in model.graph.input}
    return [{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)]


def int8(model):
    return integer_module(model, samples(model))


def two_heads():
    """Two inputs and three outputs, of 20, 4 and 16 channels."""
    return network(
        f"""heads (float[1, 3, 12, 12] image, float[1, 16, 12, 12] depth)
            => (float[1, 20, 12, 12] scores, float[1, 4, 12, 12] boxes, float[1, 16, 12, 12] features) {{
            stem = Conv {SAME} (image, w1)
            other = Conv {SAME} (depth, w2)
            sum = Add (stem, other)
            features = Relu (sum)
            scores = Conv (features, w3)
            boxes = Conv (features, w4)
        }}""",
        w1=(16, 3, 3, 3),
        w2=(16, 16, 3, 3),
        w3=(20, 16, 1, 1),
        w4=(4, 16, 1, 1),
    )


def split_model():
    """The MLA has no running sum."""
    return network(
        f"""split (float[1, 8, 16, 16] input) => (float[1, 16, 16, 16] output) {{
            axis = Constant <value = int64 {{2}}> ()
            before = Conv {SAME} (input, w1)
            after = CumSum (before, axis)
            output = Conv {SAME} (after, w2)
        }}""",
        w1=(16, 8, 3, 3),
        w2=(16, 16, 3, 3),
    )


def target_with(folder, backends):
    """mlsoc's array and memories, with other rules."""
    hardware = (BUNDLED / "mlsoc.yaml").read_text().partition("\nbackends:")[0].replace("\nvector_unit:", "\n#")
    text = backends if isinstance(backends, str) else yaml.safe_dump({"backends": backends})
    (path := folder / "soc.yaml").write_text(f"{hardware}\n{text}")
    return path


def without_vector_unit():
    """mlsoc, as far as its array goes."""
    document = target_document("mlsoc")
    return target_of(replace(document, data={key: x for key, x in document.data.items() if key != "vector_unit"}))


def backends(module):
    return [stage.backend.name for stage in stages(module)]


def inputs_of(module, seed=0):
    return list(random_feeds(input_tensors(module), seed).values())


def assert_same_bits(found, expected):
    for got, want in zip(found, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def flow(module, target="mlsoc", passes=FLOW, **options):
    """Runs the passes. After each the module must be valid, and compute what it did; and its text must read back."""
    set_target(module, load_target(target))
    inputs = inputs_of(module)
    expected = interpret(module, inputs)

    def check(name, module):
        verify(module)
        assert_same_bits(interpret(module, inputs), expected)

    run_passes(module, configured(passes, options), after=check)
    text = print_module(module)
    assert print_module(parse_module(text)) == text
    return module
