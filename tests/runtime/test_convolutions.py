"""The ways of convolving beside the plain one: in strips, by phases, by Winograd, and into a Concat."""

import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, normal, positive
from tests.runtime.plans import assert_same, by_definition, check, graph, kernels_of

every_target = pytest.mark.usefixtures("isa")
QUANTIZED = "xf = DequantizeLinear(x, xs, xz) \n wf = DequantizeLinear <axis = {axis}> (w, ws, wz) \n"


def quantized_operands(filters, axis, zeros):
    count = filters[axis]
    weights = {"xs": np.float32(0.021), "xz": np.uint8(9), "ys": np.float32(0.137), "yz": np.int8(-3)}
    weights |= {"w": codes(np.int8, *filters), "ws": positive(count) / 333}
    return weights | {"wz": codes(np.int8, count) if zeros else np.zeros(count, np.int8)}


@every_target
@pytest.mark.parametrize(("channels", "kernel"), [(5, 3), (40, 5), (131, 2)])
def test_depthwise_filters_that_fit_int8(channels, kernel):
    text = f"y = ConvInteger <group = {channels}, pads = [1, 2, 0, 1], dilations = [1, 2]> (x, w, xz)"
    weights = {"w": codes(np.int8, channels, 1, kernel, kernel), "xz": np.uint8(200)}
    check(text, {"x": codes(np.uint8, 2, channels, 6, 9)}, weights, ["convolution int8"])


@pytest.mark.parametrize("attributes", ["pads = [1, 2, 0, 1]", "pads = [2, 0, 1, 3], strides = [2, 3]"])
@pytest.mark.parametrize("groups", [1, 6])
def test_a_large_image_is_padded_only_at_its_edges(attributes, groups):
    text = f"t = Transpose <perm = [0, 3, 1, 2]> (x) \n y = {{}} <{attributes}, group = {groups}> (t, w{{}})"
    filters = (6, 6 // groups, 3, 3)
    check(text.format("Conv", ""), {"x": normal(2, 90, 101, 6)}, {"w": normal(*filters)})
    weights = {"w": codes(np.int8, *filters), "z": np.uint8(7)}
    check(text.format("ConvInteger", ", z"), {"x": codes(np.uint8, 2, 130, 131, 6)}, weights)


# The input's shape, the filters', the attributes, and the output's channels.
TRANSPOSED = [
    ((2, 5, 6, 7), (5, 20, 3, 3), "strides = [2, 2], pads = [1, 0, 1, 2], output_padding = [1, 0]", 20),
    ((2, 6, 5), (6, 19, 16), "strides = [8], pads = [4, 3]", 19),
    ((1, 7, 3, 4), (7, 1, 2, 2), "strides = [2, 2]", 1),
    ((1, 6, 9), (6, 2, 4), "group = 3, dilations = [2], strides = [3]", 6),
    ((1, 4, 5), (4, 3, 3), "dilations = [4], strides = [6], output_padding = [5]", 3),
    ((2, 21, 4, 3), (21, 1, 4, 3), "group = 21, strides = [2, 2], pads = [1, 1, 1, 1]", 21),
    ((1, 2, 3, 3, 3), (2, 3, 2, 1, 2), "strides = [3, 2, 1]", 3),
    ((1, 3, 1, 4), (3, 2, 3, 4), 'strides = [2, 3], auto_pad = "SAME_UPPER"', 2),
    ((1, 3, 3, 3), (3, 2, 3, 3), "strides = [3, 2], output_shape = [10, 6]", 2),
]
transposed = pytest.mark.parametrize(("shape", "filters", "attributes", "outputs"), TRANSPOSED)


@every_target
@transposed
def test_transposed_convolution_with_its_epilogue(shape, filters, attributes, outputs):
    text = f"h = ConvTranspose <{attributes}> (x, w, b) \n y = LeakyRelu(h)"
    weights = {"w": normal(*filters), "b": normal(outputs)}
    check(text, {"x": normal(*shape)}, weights, ["transposed_convolution float32"])


@every_target
@transposed
def test_transposed_convolution_in_int8(shape, filters, attributes, outputs):
    text = QUANTIZED.format(axis=1) + f"h = ConvTranspose <{attributes}> (xf, wf, b) \n"
    weights = quantized_operands(filters, 1, zeros=True) | {"b": normal(outputs)}
    text += "y = QuantizeLinear(h, ys, yz)"
    check(text, {"x": codes(np.uint8, *shape)}, weights, ["transposed_convolution int8"], flips=1e-3)


def test_a_transposed_convolution_adds_a_residual_and_spreads_no_nan():
    feed = {"x": normal(1, 3, 4, 4), "r": normal(1, 5, 9, 9)}
    feed["x"][0, 1, 2, 1] = np.nan
    text = "h = ConvTranspose <strides = [2, 2]> (x, w) \n y = Add(h, r)"
    check(text, feed, {"w": normal(3, 5, 3, 3)}, ["transposed_convolution float32"])


@every_target
@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        ((2, 19, 9, 14), (70, 19, 3, 3), "pads = [1, 0, 2, 1]"),
        ((1, 16, 11, 13), (17, 16, 3, 3), "pads = [2, 3, 2, 3], dilations = [2, 3]"),
        ((2, 33, 50), (40, 33, 3), "pads = [1, 1]"),
        ((1, 32, 61), (32, 32, 5), "pads = [8, 0], dilations = [2]"),
        ((1, 32, 70), (32, 32, 11), "pads = [25, 25], dilations = [5]"),
        ((1, 32, 37, 2), (32, 32, 7, 1), "pads = [3, 1, 3, 0]"),
    ],
)
def test_winograd(shape, filters, attributes):
    text = f"h = Conv <{attributes}> (x, w, b) \n y = Relu(h)"
    check(text, {"x": normal(*shape)}, {"w": normal(*filters), "b": normal(filters[0])}, ["winograd float32"])


@pytest.mark.parametrize("filters", [(64, 256, 3, 3), (160, 512, 3, 3), (32, 1024, 3), (32, 256, 11)])
def test_winograd_stays_within_the_bound_of_exact(filters):
    """On inputs like those after a Relu, and against sums in float64."""
    rank = len(filters) - 2
    x, w = np.maximum(normal(1, filters[1], *[(60,), (12, 12)][rank - 1]), 0), normal(*filters, seed=1)
    rep = sonnx_q.prepare(graph("y = Conv(x, w)", {"x": x}, {"w": w}))
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(np.float64), w.shape[1:])[0]
    expected = np.tensordot(w, windows, (range(1, rank + 2), range(rank, 2 * rank + 1)))
    assert kernels_of(rep, {"x": x}) == ["winograd float32"]
    assert np.linalg.norm(rep.run([x])[0][0] - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_winograd_leaves_what_is_not_finite_to_the_definition(odd):
    feed = {"x": normal(1, 16, 12, 12)}
    feed["x"][0, 3, 5, 6] = odd
    rep = check("y = Conv(x, w)", feed, {"w": normal(16, 16, 3, 3)}, ["python"])
    assert np.count_nonzero(~np.isfinite(rep.run(feed)[0])) == 16 * 9
    assert "finite" in rep.profile(feed)[0].note


BRANCHES = """
    a = Conv <pads = [1, 1, 1, 1]> (x, wide)
    p = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)
    h = Conv(x, narrow)
    s = Add(h, r)
    y = Concat <axis = 1> (s, x, a, p)
"""


@pytest.mark.parametrize("outputs", [("y",), ("y", "a")])
@pytest.mark.parametrize("odd", [1, np.nan])
def test_the_parts_of_a_concat_are_written_in_their_place(outputs, odd):
    """With a NaN the first writer falls back, and the next allocates."""
    feed = {"x": normal(2, 16, 7, 9), "r": normal(2, 5, 7, 9)}
    feed["x"][1, 2, 3, 4] = odd
    first = "python" if np.isnan(odd) else "winograd float32"
    weights = {"wide": normal(18, 16, 3, 3), "narrow": normal(5, 16, 1, 1)}
    check(BRANCHES, feed, weights, [first, "pool", "convolution float32", "join_channels"], outputs=outputs)


@pytest.mark.parametrize(
    ("text", "shape", "weights"),
    [("y = MatMul(x, w)", (11, 96), (96, 70)), ("y = MatMul(x, w)", (3, 7), (7, 5)),
     ("y = Conv <pads = [1, 1, 1, 1]> (x, w)", (1, 6, 5, 5), (20, 6, 3, 3))],
)  # fmt: skip
@every_target
def test_bfloat16_products_under_fast(text, shape, weights):
    feed = {"x": normal(*shape, dtype=ml_dtypes.bfloat16)}
    model = graph(text, feed, {"w": normal(*weights, dtype=ml_dtypes.bfloat16)})
    rep = sonnx_q.prepare(model, precision="fast")
    assert_same(rep.run(feed)[0], by_definition(model, feed)[0])
    assert kernels_of(rep, feed)[0].endswith("bfloat16 x bfloat16")
