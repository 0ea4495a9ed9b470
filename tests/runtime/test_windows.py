import numpy as np
import pytest

from tests.ops.cases import codes, normal, positive
from tests.runtime.plans import FLOAT_TYPES, check
from tests.runtime.test_linear import TWO_DQ, nvfp4

pytestmark = pytest.mark.usefixtures("isa")

# The input's shape, the filters', and the attributes.
CONVOLUTIONS = [
    ((2, 3, 17, 15), (70, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
    ((1, 68, 9, 9), (130, 68, 1, 1), "group = 1"),
    ((1, 64, 9, 9), (20, 64, 1, 1), "strides = [2, 2]"),
    ((1, 70, 5, 6), (66, 70, 3, 3), "pads = [1, 0, 2, 1]"),
    ((2, 5, 30), (6, 5, 4), 'dilations = [3], auto_pad = "SAME_LOWER"'),
    ((1, 2, 5, 6, 7), (4, 2, 2, 3, 2), 'strides = [1, 2, 3], auto_pad = "SAME_UPPER"'),
    ((2, 12, 7, 7), (18, 4, 3, 3), "group = 3, pads = [1, 1, 1, 1]"),
    ((2, 83, 9, 8), (83, 1, 3, 3), "group = 83, pads = [1, 1, 1, 1], strides = [2, 1]"),
    ((1, 4, 6, 6), (8, 1, 2, 2), "group = 4, dilations = [2, 2]"),
    ((0, 3, 4, 4), (2, 3, 2, 2), "group = 1"),
]
convolutions = pytest.mark.parametrize(("shape", "filters", "attributes"), CONVOLUTIONS)


@convolutions
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_float_convolution(shape, filters, attributes, dtype):
    weights = {"w": normal(*filters, dtype=dtype), "b": normal(filters[0], dtype=dtype)}
    text = f"h = Conv <{attributes}> (x, w, b) \n y = Relu(h)"
    check(text, {"x": normal(*shape, dtype=dtype)}, weights, ["convolution float32"])


@convolutions
@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_integer_convolution_is_exact(shape, filters, attributes, left, right):
    count, feed = filters[0], {"x": codes(left, *shape)}
    weights = {
        "xz": codes(left),
        "w": codes(right, *filters),
        "wz": codes(right, count),
        "yz": codes(left, seed=1),
    }
    check(f"y = ConvInteger <{attributes}> (x, w, xz, wz)", feed, weights, ["convolution int8"])
    weights |= {"xs": np.float32(0.02), "ws": positive(count) / 99, "ys": np.float32(0.4)}
    weights["b"] = codes(np.int16, count).astype(np.int32)
    text = f"y = QLinearConv <{attributes}> (x, xs, xz, w, ws, wz, ys, yz, b)"
    check(text, feed, weights, ["convolution int8"])


QDQ = """
    xf = DequantizeLinear(x, xs, xz)
    wf = DequantizeLinear <axis = 0> (w, ws)
    h = Conv <pads = [1, 1, 1, 1]> (xf, wf, b)
"""
QDQ_ENDINGS = [
    "a = Relu(h) \n y = QuantizeLinear(a, ys, xz)",
    "a = HardSwish(h) \n y = QuantizeLinear(a, ys, xz)",
    "q = QuantizeLinear(h, ys, hz) \n d = DequantizeLinear(q, ys, hz) \n"
    "s = Add(xf, d) \n y = QuantizeLinear(s, ss, xz)",
    "y = Relu(h)",
]


@pytest.mark.parametrize("ending", QDQ_ENDINGS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantized_block_is_one_integer_step(ending, dtype):
    weights = {
        "xs": np.float32(0.021),
        "xz": dtype(9),
        "hz": dtype(101),
        "ys": np.float32(0.37),
        "ss": np.float32(0.41),
    }
    weights |= {"w": codes(np.int8, 70, 70, 3, 3), "ws": positive(70) / 333, "b": normal(70)}
    check(QDQ + ending, {"x": codes(dtype, 2, 70, 6, 5)}, weights, ["convolution int8"], flips=1e-3)


def test_the_profile_says_why_a_quantized_convolution_runs_in_floats():
    feed = {"x": normal(1, 3, 5, 5)}
    weights = nvfp4(4, 27) | {"shape": np.array([4, 3, 3, 3])}
    rep = check(TWO_DQ + "w = Reshape(d, shape) \n y = Conv(x, w)", feed, weights, ["convolution float32"])
    assert rep.profile(feed)[0].note == "the input is not quantized"


def test_batch_normalization_and_a_residual_are_folded_in():
    text = """
        h = Conv <pads = [1, 1, 1, 1]> (x, w)
        n = BatchNormalization(h, gain, bias, mean, variance)
        s = Add(n, x)
        y = Relu(s)
    """
    weights = {
        "w": normal(5, 5, 3, 3),
        "gain": normal(5),
        "bias": normal(5, seed=1),
        "mean": normal(5, seed=2),
    }
    check(text, {"x": normal(2, 5, 4, 4)}, weights | {"variance": positive(5)}, ["convolution float32"])


def test_a_constant_along_the_width_is_no_bias():
    weights = {"w": normal(4, 4, 1, 1), "row": normal(4)}
    check(
        "h = Conv(x, w) \n y = Add(h, row)",
        {"x": normal(1, 4, 4, 4)},
        weights,
        ["convolution float32", "map"],
    )


POOLS = [
    ((2, 70, 9, 8), "kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]"),
    ((1, 3, 10), "kernel_shape = [3], strides = [2], ceil_mode = 1, pads = [1, 0]"),
    ((1, 3, 4, 4), "kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1, pads = [0, 0, 1, 1]"),
    ((1, 5, 5, 6, 7), 'kernel_shape = [2, 3, 2], auto_pad = "SAME_UPPER", strides = [1, 2, 2]'),
    ((1, 17, 9, 9), "kernel_shape = [2, 3], dilations = [3, 2], pads = [1, 1, 1, 1]"),
]


@pytest.mark.parametrize(("shape", "attributes"), POOLS)
def test_pools(shape, attributes):
    for dtype in FLOAT_TYPES:
        for op in ("MaxPool <", "AveragePool <", "AveragePool <count_include_pad = 1, "):
            check(f"y = {op}{attributes}> (x)", {"x": normal(*shape, dtype=dtype)}, None, ["pool"])
    for dtype in (np.int8, np.uint8):
        text = (
            f"f = DequantizeLinear(x, s, z) \n p = MaxPool <{attributes}> (f) \n y = QuantizeLinear(p, s, z)"
        )
        check(text, {"x": codes(dtype, *shape)}, {"s": np.float32(0.3), "z": dtype(7)}, ["pool"])


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_the_quantized_global_pool_sums_exactly(channels_last, dtype):
    text = f"y = com.microsoft.QLinearGlobalAveragePool <channels_last = {channels_last}> (x, s, z, s, yz)"
    check(text, {"x": codes(dtype, 9, 20, 2, 20)}, {"s": np.float32(0.3), "z": dtype(7), "yz": dtype(3)})
