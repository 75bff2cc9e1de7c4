"""The damage report, the options that set precisions, and the command."""

import json

import numpy as np
import onnx
import pytest

import afe
from afe.api.quantize import quantize
from afe.dialects.common.module import notices
from afe.tools.afe import main
from support import onnxruntime_outputs
from support.int8 import integer_module, named, samples, sandwich, sqnr
from support.onnx_text import model_of, normal

CALIBRATION = samples(4)


def lopsided():
    """Channel 2 of `faint` is a thousand times smaller than the rest, and `loud` undoes that.

    The two pools between them move bytes, so that a scale for each channel cannot be had in integers.
    """
    gains = np.array([1, 1, 1e-3, 1, 1, 1, 1, 1], np.float32)
    weights = {"w1": normal(8, 8, 1, 1), "w4": normal(3, 8, 1, 1)}
    weights |= {"w2": normal(8, 8, 3, 1) * gains[:, None, None, None], "w3": normal(8, 8, 1, 3) / gains[:, None, None]}
    nodes = "first = Conv(x, w1) faint = Conv(first, w2) half = MaxPool <kernel_shape = [2, 1]> (faint)"
    nodes += " pool = MaxPool <kernel_shape = [1, 2]> (half)"
    nodes += " loud = Conv(pool, w3) y = Conv(loud, w4)"
    return onnx.shape_inference.infer_shapes(named(model_of(nodes, CALIBRATION[0], **weights)))


def cancelling():
    """`loud` takes the small differences between channels that are nearly equal, which needs more than 8 bits."""
    weights = {"w1": normal(8, 8, 1, 1), "w2": normal(1, 8, 1, 1) + normal(8, 8, 1, 1)[::-1] / 40}
    weights |= {"w3": normal(8, 8, 1, 3) - normal(8, 8, 1, 3).mean(1, keepdims=True), "w4": normal(3, 8, 1, 1)}
    nodes = "first = Conv(x, w1) alike = Conv(first, w2) loud = Conv(alike, w3) y = Conv(loud, w4)"
    return onnx.shape_inference.infer_shapes(named(model_of(nodes, CALIBRATION[0], **weights)))


def outputs(model):
    return np.array([onnxruntime_outputs(model, feeds)[0] for feeds in CALIBRATION])


def test_the_report_finds_the_layer_and_the_channel():
    quantized = quantize(lopsided(), CALIBRATION, precision="int8")
    first, faint, pool, loud, last = quantized.damage.layers
    assert [layer.nodes[0] for layer in quantized.damage.layers] == ["first", "faint", "pool", "loud", "y"]
    assert min(first.own_sqnr, first.worst_channel_sqnr, faint.own_sqnr, last.own_sqnr) > 25
    assert (pool.worst_channel, pool.worst_channel_sqnr) == (2, pytest.approx(0, abs=0.5))
    assert max(loud.own_sqnr, last.accumulated_sqnr) < 12
    (output,) = quantized.damage.outputs
    found, exact = outputs(quantized.to_onnx()), outputs(lopsided())
    assert output.sqnr == pytest.approx(sqnr(found, exact), abs=0.05)
    by_channel = [sqnr(found[:, :, channel], exact[:, :, channel]) for channel in range(3)]
    assert output.worst_channel == np.argmin(by_channel)


def test_a_compile_tells_of_a_poor_result():
    (warning,) = notices(integer_module(lopsided(), CALIBRATION, precision="int8"))
    assert "output 'y' is only" in warning
    assert "Leave out --precision" in warning
    assert not notices(integer_module(sandwich("relu"), CALIBRATION))


def test_the_report_marks_float_layers():
    damage = quantize(sandwich("residual"), CALIBRATION, keep_float=["y"]).damage
    assert [(layer.nodes[0], layer.in_float) for layer in damage.layers] == [("a", False), ("c", False), ("y", True)]
    assert damage.layers[-1].own_sqnr > 100 > damage.layers[-1].accumulated_sqnr


@pytest.mark.parametrize("least", [-20, 25, 45, 150])
def test_min_sqnr_is_reached_with_few_bits(least):
    quantized = quantize(cancelling(), CALIBRATION, min_sqnr=least)
    assert sqnr(outputs(quantized.to_onnx()), outputs(cancelling())) >= min(least, 100)
    layers = [quantized.precision[name] for name in ("first", "alike", "loud", "y")]
    assert [precision != "int8" for precision in layers].count(True) in {-20: [0], 25: [1, 2]}.get(least, [4])


@pytest.mark.slow
def test_a_metric_keeps_the_fewest_layers():
    exact = outputs(lopsided())

    def metric(model):
        return sqnr(np.array([model.run(feeds)[0] for feeds in CALIBRATION]), exact)

    model = afe.compile(lopsided(), calibration=CALIBRATION, metric=metric, min_metric=25)
    assert metric(model) >= 25
    assert model.manifest.notices == ("1 other operators stay in float to reach the target: pool",)
    with pytest.raises(afe.AfeError, match="even the float model"):
        afe.compile(lopsided(), calibration=CALIBRATION, metric=lambda model: 0, min_metric=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": CALIBRATION, "keep_float": "conv*"}, r"no node matches 'conv\*'.* first, faint"),
        ({"calibration": CALIBRATION, "calibration_method": "best"}, "Choose from mse"),
        ({"calibration": CALIBRATION, "metric": len}, "go together"),
        ({"calibration": CALIBRATION, "min_sqnr": np.nan}, "must be a number"),
        ({"calibration": 5}, "not int"),
        ({"min_sqnr": 30}, "give calibration data"),
        ({"precision": "int8"}, "give calibration data"),
        ({"calibration": CALIBRATION, "precision": 8}, "takes auto, int8"),
        ({"calibration": CALIBRATION, "precision": "int4"}, "cannot read the precision file int4"),
        ({"calibration": CALIBRATION, "precision": __file__}, "is not JSON"),
        ({"calibration": CALIBRATION, "precision": {"lout": "float"}}, "names 'lout'.*'loud'"),
        ({"calibration": CALIBRATION, "precision": {"loud": "half"}}, "Choose from int8, int16x8, int16, float"),
        ({"calibration": CALIBRATION, "precision": {"pool": "int16"}}, "only for ungrouped layers"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(afe.AfeError, match=message):
        afe.compile(lopsided(), **options)


def test_the_command(tmp_path, capsys):
    names = ("m.onnx", "x.npy", "q.onnx", "again.onnx", "precision.json")
    source, data, written, again, saved = (str(tmp_path / name) for name in names)
    onnx.save(lopsided(), source)
    np.save(data, np.array([feeds["x"] for feeds in CALIBRATION]))
    assert main(["quantize", source, "--calibrate", data, "--save-precision", saved, "-o", written, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["precision"] == {"first": "int8", "faint": "int8", "pool": "float", "loud": "int8", "y": "int8"}
    assert main(["quantize", source, "--calibrate", data, "--precision", saved, "-o", again]) == 0
    assert onnx.load(again) == onnx.load(written)
    assert sqnr(outputs(written), outputs(source)) >= 25

    assert main(["quantize", source, "--calibrate", data, "--keep-float", "lo*"]) == 0
    assert "loud (float)" in capsys.readouterr().out
    assert main(["quantize", source, "--calibrate", data, "-o", source]) == 1
    assert "would be lost" in capsys.readouterr().err
    assert main(["quantize", written, "--calibrate", str(tmp_path / "none")]) == 1
