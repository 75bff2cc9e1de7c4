"""Calibration data as people have it, and the ranges that come of it."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from afe import AfeError
from afe.api.int8 import calibration
from afe.api.int8.histogram import METHODS, Histogram
from afe.api.int8.samples import Samples
from afe.api.quantize import quantize
from afe.dialects.common.module import notices
from afe.dialects.text import print_module
from afe.runtime.images import Pixels
from afe.runtime.manifest import TensorSpec
from support.int8 import integer_module, samples, sandwich
from support.onnx_text import model_of, normal

IMAGE = TensorSpec("x", (1, 3, 4, 6), "float32")
PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def read(source, *inputs):
    return [sample for _, sample in Samples(source, inputs or [IMAGE], Pixels((0,), (1,)))]


def test_a_folder_of_pictures(tmp_path):
    picture = Image.fromarray(PICTURE)
    turned = Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "more").mkdir()
    picture.save(tmp_path / "a.PNG")
    picture.convert("RGBA").save(tmp_path / "b.png")
    picture.rotate(90, expand=True).save(tmp_path / "c.png", exif=turned)
    picture.convert("L").save(tmp_path / "d.png")
    picture.resize((50, 31)).save(tmp_path / "more" / "e.JPG")
    for stray in ("labels.txt", "._a.PNG", "page.jpg", "Thumbs.db"):
        (tmp_path / stray).write_text("not a picture")
    source = Samples(tmp_path, [IMAGE], Pixels((0,), (1,)))
    found = [sample[0] for _, sample in source]
    assert (source.count, len(source.skipped)) == (5, 4)
    for array in found[:3]:
        np.testing.assert_array_equal(array[0], PICTURE.transpose(2, 0, 1))
    np.testing.assert_array_equal(found[3][0, 2], np.asarray(picture.convert("L")))

    model = model_of("y = Conv(x, w)", {"x": found[0]}, w=normal(2, 3, 1, 1))
    assert "5 samples, and skipped 4" in notices(integer_module(model, tmp_path))[0]


def test_every_way_of_saving_arrays_gives_the_same_model(tmp_path):
    feeds, model = samples(3), sandwich("relu")
    stack = np.concatenate([feed["x"] for feed in feeds])
    (tmp_path / "each").mkdir()
    for number, array in enumerate(stack):
        np.save(tmp_path / "each" / f"{number}.npy", array)
    np.save(tmp_path / "stack.npy", stack)
    np.save(tmp_path / "nested.npy", np.asfortranarray(stack[:, None], ">f8"))
    np.savez(tmp_path / "named.npz", x=stack, labels=np.arange(3))
    np.savez_compressed(tmp_path / "unnamed.npz", stack)
    expected = print_module(integer_module(model, feeds))
    for source in (*tmp_path.iterdir(), iter(feeds), stack, {"x": stack}):
        assert print_module(integer_module(model, source)) == expected, source


def test_samples_are_joined_into_batches():
    rows = normal(5, 7)
    found = read([{"x": row} for row in rows], TensorSpec("x", (4, 7), "float32"))
    np.testing.assert_array_equal([sample[0] for sample in found], [rows[:4], rows[[4] * 4]])


def test_several_inputs(tmp_path):
    inputs = TensorSpec("a", (1, 4), "float32"), TensorSpec("mask", (1, 4), "int64"), TensorSpec("rate", (), "int64")
    np.savez(tmp_path / "data.npz", a=normal(3, 4), mask=np.ones((3, 1, 4), np.int32), rate=[8, 8, 8])
    assert [[array.shape for array in sample] for sample in read(tmp_path, *inputs)] == [[(1, 4), (1, 4), ()]] * 3
    np.savez(tmp_path / "data.npz", a=normal(3, 4))
    with pytest.raises(AfeError, match=r"data\.npz has no array named 'mask'"):
        read(tmp_path, *inputs)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((0, 3, 4, 6), np.float32), "is empty"),
        (np.ones((2, 3, 4, 6), np.float32), "is constant"),
        (normal(2, 3, 4, 6).astype(np.float64) * 1e300, "has values too large"),
        (normal(2, 4, 6, 3), r"has shape \(2, 4, 6, 3\)"),
        (np.ones((2, 3, 4, 6), np.uint8), "has type uint8"),
    ],
)
def test_bad_data_is_named(array, message, tmp_path):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(AfeError, match=rf"bad\.npy {message}"):
        read(tmp_path)


def test_no_data_is_an_error(tmp_path):
    for source, message in [(tmp_path, "holds no samples"), ([], "holds no samples"), (tmp_path / "no", "no file")]:
        with pytest.raises(AfeError, match=message):
            read(source)
    Image.new("RGB", (9, 9), (10, 20, 30)).save(tmp_path / "plain.png")
    with pytest.raises(AfeError, match=r"plain\.png is constant"):
        read(tmp_path)
    (tmp_path / "cut.npy").write_bytes(b"\x93NUMPY")
    with pytest.raises(AfeError, match=r"cannot read .*cut\.npy"):
        read(tmp_path)


def test_a_model_that_gives_nan_is_named():
    with pytest.raises(AfeError, match=r"on calibration sample 0, .* NaN or infinity at b\b"):
        integer_module(sandwich("b = Log(a)"), samples(1))
    with pytest.raises(AfeError, match=r"on calibration sample 1, .* NaN or infinity at "):
        integer_module(sandwich("relu"), [*samples(1), {"x": np.where(samples(1)[0]["x"] > 2, np.nan, 1.0)}])


@pytest.mark.slow
def test_many_samples_run_compiled_with_the_same_result(monkeypatch):
    model, feeds = sandwich("residual"), samples(calibration.MOST_INTERPRETED + 1)
    interpreted = quantize(model, feeds).damage.outputs[0].sqnr
    monkeypatch.setattr(calibration, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(calibration, "forward", None)
    assert quantize(model, feeds).damage.outputs[0].sqnr == pytest.approx(interpreted, abs=0.3)


def histogram_of(*arrays):
    histogram = Histogram(1)
    for array in arrays:
        histogram.add(np.asarray(array, np.float32))
    return histogram


def test_a_histogram_that_grew_is_that_of_all_the_data():
    parts = [np.zeros(9), normal(1000) * 1e-3, normal(1001), normal(1002) * 50]
    streamed, whole = histogram_of(*parts), histogram_of(np.concatenate(parts))
    np.testing.assert_array_equal(streamed.counts, whole.counts)
    assert streamed.counts.sum() == 3003
    np.testing.assert_allclose(streamed.mean, np.concatenate(parts).mean(), rtol=1e-4)


def test_ranges():
    values = np.random.default_rng(0).laplace(size=1_000_000).astype(np.float32)
    histogram = histogram_of(values)
    assert METHODS["min-max"](histogram) == (values.min(), values.max())
    np.testing.assert_allclose(METHODS["percentile"](histogram), np.quantile(values, [1e-5, 1 - 1e-5]), rtol=0.01)
    np.testing.assert_allclose(METHODS["moving-average"](histogram_of([-1, 1], [-2, 11])), [-1.1, 2])

    def error(low, high):
        step = (high - low) / 255
        return np.square(np.rint(values.clip(low, high) / step) * step - values).mean()

    assert error(*METHODS["mse"](histogram)) < 1.02 * min(error(-end, end) for end in range(6, 15))
    low, high = METHODS["entropy"](histogram_of(values, [100]))
    assert -16 < low < -4
    assert 4 < high < 20


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("values", [[0, 0], [3, 3], [-1e-42, 0], [-1e30, 1e30]])
def test_degenerate_tensors_get_a_range(method, values):
    low, high = METHODS[method](histogram_of(values))
    assert -np.inf < low <= high < np.inf


@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples():
    def peak(count):
        tracemalloc.start()
        integer_module(model, (samples(1, seed, shape)[0] for seed in range(count)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    shape = (1, 8, 40, 40)
    model = model_of("y = Conv(x, w)", samples(1, shape=shape)[0], w=normal(2, 8, 1, 1))
    assert peak(300) < 1.5 * peak(40)
