"""Seeded sweeps over the attributes of convolutions, pools and resampling, against ONNX Runtime."""

import numpy as np
import pytest

from support.nodes import Fixed, check_imported, one_node

sweep = pytest.mark.parametrize("seed", range(30))


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def choose(rng, *options):
    return options[rng.integers(len(options))]


@sweep
def test_conv(seed):
    rng = np.random.default_rng(seed)
    rank, group, auto_pad = (
        seed % 3 + 1,
        choose(rng, 1, 2),
        choose(rng, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"),
    )
    x, w = normal(rng, 2, 2 * group, *ints(rng, 5, 8, rank)), normal(rng, 3 * group, 2, *ints(rng, 1, 3, rank))
    padding = (
        {"auto_pad": auto_pad} if auto_pad else {"pads": ints(rng, 0, 2, 2 * rank), "dilations": ints(rng, 1, 2, rank)}
    )
    check_imported(
        *one_node("Conv", x, w, normal(rng, 3 * group), group=group, strides=ints(rng, 1, 3, rank), **padding)
    )


@pytest.mark.parametrize("seed", range(60))
def test_conv_transpose(seed):
    rng = np.random.default_rng(seed)
    rank, group = seed % 3 + 1, choose(rng, 1, 2)
    strides, shape = ints(rng, 1, 3, rank), ints(rng, 5, 6, rank)
    attributes = {"pads": ints(rng, 0, 2, 2 * rank), "output_padding": [int(rng.integers(s)) for s in strides]}
    kernel = ints(rng, 1, 4, rank)
    if seed % 4 == 0:
        kernel = ints(rng, 3, 4, rank)
        sizes = [n * s - 1 for n, s in zip(shape, strides, strict=True)]
        attributes = choose(rng, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, {"output_shape": sizes})
    operands = normal(rng, 2, 2 * group, *shape), normal(rng, 2 * group, 3, *kernel), normal(rng, 3 * group)
    dilations = ints(rng, 1, 4, rank)
    check_imported(
        *one_node("ConvTranspose", *operands, group=group, strides=strides, dilations=dilations, **attributes)
    )


@pytest.mark.parametrize("seed", range(6))
def test_deform_conv(seed):
    rng = np.random.default_rng(seed)
    group, offset_group = choose(rng, 1, 2), choose(rng, 1, 2, 4)
    x, w = normal(rng, 2, 4, 6, 7), normal(rng, 6, 4 // group, 3, 2)
    offsets, mask = 2 * normal(rng, 2, offset_group * 12, 3, 6), normal(rng, 2, offset_group * 6, 3, 6)
    attributes = {"group": group, "offset_group": offset_group, "strides": [2, 1], "dilations": [1, 2]}
    check_imported(*one_node("DeformConv", x, w, offsets, normal(rng, 6), mask, pads=[1, 0, 1, 1], **attributes))


def test_col2im():
    x = normal(np.random.default_rng(0), 2, 3 * 6, 3 * 5)
    attributes = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check_imported(*one_node("Col2Im", x, Fixed([6, 6]), Fixed([3, 2]), **attributes))


@sweep
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(op, seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    attributes = {
        "kernel_shape": ints(rng, 2, 3, rank),
        "strides": ints(rng, 1, 3, rank),
        "dilations": ints(rng, 1, 2, rank),
        "pads": ints(rng, 0, 1, 2 * rank),
        "ceil_mode": choose(rng, 0, 1),
        {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op]: seed % 2
        + 2 * (op == "LpPool"),
    }
    x = normal(rng, 2, 2, *ints(rng, 5, 8, rank)).round()  # with ties
    check_imported(*one_node(op, x, outputs=1 + (op == "MaxPool"), **attributes))


def test_lrn():
    check_imported(*one_node("LRN", 9 * normal(np.random.default_rng(0), 2, 7, 3, 3), size=5, alpha=0.1, bias=2.0))


@pytest.mark.parametrize("seed", range(120))
def test_resize(seed):
    rng = np.random.default_rng(seed)
    mode = ("nearest", "linear", "cubic")[seed % 3]
    transformation = choose(
        rng, "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    if mode == "nearest":
        attributes["nearest_mode"] = choose(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    elif mode == "cubic":
        attributes |= {"exclude_outside": choose(rng, 0, 1), "cubic_coeff_a": choose(rng, -0.5, -0.75)}
    scales = Fixed([1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 3], 2)], np.float32)
    target = choose(rng, [scales], [None, Fixed([1, 2, *ints(rng, 1, 20, 2)])])
    check_imported(*one_node("Resize", normal(rng, 1, 2, *ints(rng, 4, 10, 2)), None, *target, **attributes))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(mode):
    x = normal(np.random.default_rng(0), 1, 2, 23, 17)
    check_imported(*one_node("Resize", x, None, None, Fixed([1, 2, 5, 9]), mode=mode, antialias=1, exclude_outside=1))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_resizes(mode):
    x = normal(np.random.default_rng(0), 1, 2, 5, 7)
    check_imported(*one_node("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7))
    check_imported(*one_node("Upsample", x, Fixed([1, 1, 3, 2.5], np.float32), mode=mode, opset=9))
    check_imported(*one_node("Resize", x, Fixed([1, 1, 0.7, 1.7], np.float32), mode=mode, opset=10))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)])
def test_grid_sample(mode, rank, padding_mode, align_corners):
    rng = np.random.default_rng(0)
    x, grid = normal(rng, 2, 3, *ints(rng, 3, 6, rank)), 1.5 * normal(rng, 2, *[4] * rank, rank)
    check_imported(*one_node("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners))


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(opset, mode, sampling_ratio):
    rng = np.random.default_rng(0)
    corner = rng.uniform(-4, 14, (9, 2))
    rois = np.hstack([corner, corner + rng.uniform(0.1, 14, (9, 2))]).astype(np.float32)
    attributes = {"mode": mode, "sampling_ratio": sampling_ratio, "output_height": 2, "output_width": 3}
    operands = normal(rng, 2, 3, 8, 9), rois, rng.integers(0, 2, 9)
    check_imported(*one_node("RoiAlign", *operands, spatial_scale=0.5, opset=opset, **attributes))


def test_max_roi_pool():
    rois = np.array([[0, 1, 2, 9, 13], [1, -3, 0, 5, 30], [1, 30, 30, 40, 40]], np.float32)
    x = normal(np.random.default_rng(0), 2, 3, 8, 9)
    check_imported(*one_node("MaxRoiPool", x, rois, pooled_shape=[2, 3], spatial_scale=0.5, opset=13))
