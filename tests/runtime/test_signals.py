"""The native Resize, GridSample, Fourier transforms and noise."""

import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, ints, normal
from tests.runtime.plans import FLOAT_TYPES, check, graph, kernels_of

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "manner",
    [
        *(
            f'nearest_mode = "{name}"'
            for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        ),
        'mode = "linear"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
        'mode = "cubic", antialias = 1',
    ],
)
def test_resize_modes(coordinates, manner):
    node, x = f'y = Resize <coordinate_transformation_mode = "{coordinates}", {manner}>', normal(2, 3, 10, 6)
    check(f'{node} (x, "", s)', {"x": x}, {"s": np.float32([1, 1, 0.7, 2.5])}, ["resize"])
    check(f'{node} (x, "", "", s)', {"x": channels_last(x), "s": ints(2, 3, 25, 1)}, None, ["resize"])


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, np.uint8, np.int8])
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_resize_types(isa, dtype, layout):
    x = layout((normal(1, 19, 3, 5, 9) * 30 % 100).astype(dtype))
    for mode in "nearest", "linear":
        check(f'y = Resize <mode = "{mode}"> (x, "", s)', {"x": x}, {"s": np.float32([1, 1, 2, 4, 2])})


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio(policy):
    text = (
        f'y = Resize <mode = "linear", axes = [3, 2], keep_aspect_ratio_policy = "{policy}"> (x, "", "", s)'
    )
    check(text, {"x": normal(1, 2, 5, 8)}, {"s": ints(12, 13)}, ["resize"])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("parameters", ["s, z", "t, u"])
def test_resize_stays_in_bytes(isa, mode, parameters):
    text = f"""
        a = DequantizeLinear (x, s, z)
        b = Resize <mode = "{mode}"> (a, "", k)
        y = QuantizeLinear (b, {parameters})
    """
    weights = {"s": np.float32(0.1), "z": np.uint8(100), "t": np.float32(0.07), "u": np.int8(-3)}
    feed = {"x": channels_last(codes(np.uint8, 1, 21, 6, 7))}
    check(text, feed, weights | {"k": np.float32([1, 1, 2, 3])}, ["resize"])


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding, aligned):
    text = f'y = GridSample <mode = "{mode}", padding_mode = "{padding}", align_corners = {aligned}> (x, g)'
    check(text, {"x": normal(2, 19, 5, 6), "g": 2 * normal(2, 7, 9, 2)}, None, ["grid_sample"])
    check(text, {"x": normal(1, 2, 4, 1, 3), "g": normal(1, 3, 4, 5, 3)}, None, ["grid_sample"])


@pytest.mark.parametrize("coordinates", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(coordinates, ratio):
    options = (
        f'coordinate_transformation_mode = "{coordinates}", sampling_ratio = {ratio}, spatial_scale = 0.5'
    )
    regions = np.float32([[1, 2, 15, 11], [-5, -4, 30, 30], [6, 6, 6.5, 6], [9, 3, 4, 8]])
    feed = {"x": normal(2, 19, 8, 11), "r": regions, "i": ints(1, 0, 1, 1)}
    check(
        f"y = RoiAlign <output_height = 2, output_width = 3, {options}> (x, r, i)", feed, None, ["roi_align"]
    )


@pytest.mark.parametrize("size", [1, 20, 63, 400, 512])
def test_fourier_transforms(size):
    window = {"step": np.int64(7), "w": normal(size)}
    check("y = STFT (x, step, w)", {"x": normal(2, size + 30, 1)}, window, ["stft"])
    check("y = STFT <onesided = 0> (x, step, w)", {"x": normal(1, size + 30, 2)}, window, ["stft"])
    options = {"n": np.int64(size), "axis": np.int64(1)}
    check("y = DFT (x, n, axis)", {"x": normal(2, 50, 3, 2)}, options, ["dft"])
    check("y = DFT <onesided = 1> (x)", {"x": normal(5, size, 1)}, None, ["dft"])


@pytest.mark.parametrize(
    ("node", "quantiles"),
    [
        ("RandomNormalLike <mean = 1.0, scale = 2.0>", [1 - 2 * 1.2816, 1, 1 + 2 * 0.6745]),
        ("RandomUniformLike <low = -1.0, high = 3.0>", [-0.6, 1, 2]),
    ],
)
def test_noise(node, quantiles):
    feed = {"x": np.zeros((500, 401), np.float32)}
    rep = sonnx_q.prepare(graph(f"y = {node} (x)", feed))
    [first], [second] = rep.run(feed), rep.run(feed)
    assert kernels_of(rep, feed) == ["random_like"]
    np.testing.assert_allclose(
        np.quantile(first, [0.1, 0.5, 0.75]), quantiles, atol=0.06
    )  # 8 standard errors
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
    assert abs(np.corrcoef(first.ravel()[1:], first.ravel()[:-1])[0, 1]) < 0.02
