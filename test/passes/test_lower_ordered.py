"""The native kernels of scatter, argsort and cumulate, against numpy and Python's own sort."""

import numpy as np
import pytest

import afe
from support import assert_close
from support.nodes import Fixed, check_compiled, one_node

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("dtype", "count", "largest"),
    [("float32", 1, 1), ("float32", 37, 0), ("float16", 8, 1), ("float64", 3, 1), ("int8", 37, 1), ("uint64", 7, 0)],
)
def test_top_k_is_stable_at_the_extremes(dtype, count, largest):
    if np.dtype(dtype).kind == "f":
        pool = np.array(
            [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, np.finfo(dtype).smallest_subnormal], dtype
        )
    else:
        pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 5], dtype)
    x = RNG.choice(pool, (2, 37, 3))

    def best(line):
        ranks = [(number != number, number if number == number else 0) for number in line.tolist()]
        return sorted(range(len(line)), key=ranks.__getitem__, reverse=bool(largest))[:count]

    model, feeds = one_node("TopK", x, Fixed([count]), outputs=2, axis=1, largest=largest)
    compiled = afe.compile(model, strict=True)
    for run in (compiled.run, compiled.interpret):
        np.testing.assert_array_equal(run(feeds)[1], np.apply_along_axis(best, 1, x))


def test_long_lines_are_shared_among_threads():
    x = RNG.standard_normal((6, 9000), np.float32)
    check_compiled(*one_node("TopK", x, Fixed([600]), outputs=2))
    check_compiled(*one_node("CumSum", x, Fixed(1)))


def test_cumulative_product_along_an_outer_axis():
    x = RNG.integers(-3, 4, (5, 2, 19)).astype(np.int32)
    model, feeds = one_node("CumProd", x, Fixed(0), opset=26)
    assert_close(afe.compile(model, strict=True).run(feeds), [np.cumprod(x, 0, dtype=np.int32)])


@pytest.mark.parametrize("reduction", ["none", "max"])
def test_scatter_moves_whole_rows(reduction):
    data, updates = RNG.standard_normal((2, 5, 21), np.float32), RNG.standard_normal((3, 21), np.float32)
    check_compiled(*one_node("ScatterND", data, np.array([[1, -1], [0, 2], [1, 0]]), updates, reduction=reduction))


def test_an_index_out_of_range_is_an_error():
    model, feeds = one_node("ScatterElements", np.zeros(4, np.float32), np.array([0]), np.ones(1, np.float32))
    compiled = afe.compile(model, strict=True)
    for index in (4, -5, 1 << 32, -(1 << 63)):
        with pytest.raises(afe.AfeError, match="out of range in node 'node'"):
            compiled.run(feeds | {"x1": np.array([index])})
    assert compiled.run(feeds | {"x1": np.array([-4])})[0].tolist() == [1, 0, 0, 0]
