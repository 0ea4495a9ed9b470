"""An int8 network stays in bytes, and any activation can be an epilogue."""

import numpy as np
import pytest

from tests.ops.cases import codes, normal, positive
from tests.runtime.plans import check

every_target = pytest.mark.usefixtures("isa")
SCALES = {"s": np.float32(0.031), "z": np.uint8(120), "t": np.float32(0.0173), "u": np.int8(-90)}
ACTIVATIONS = [
    *(f"a = {op}(h)" for op in ("Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Softplus", "Mish", "Elu")),
    *(f"a = {op}(h)" for op in ("Selu", "Softsign", "ThresholdedRelu", "Shrink", "Sign", "Ceil", "Atan")),
    "a = Celu <alpha = 2.0> (h)",
    "n = Sin(h) \n m = Mul(n, n) \n k = Div(m, s) \n a = Sub(k, h)",
]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "a = PRelu(h, row)", "r = Relu(h) \n a = Mul(r, row)"])
def test_any_activation_is_an_epilogue(activation):
    text = f"h = MatMul(x, w) \n {activation}"
    weights = {"w": np.eye(70, dtype=np.float32), "row": normal(70), "s": np.float32(0.7)}
    check(text, {"x": 3 * normal(5, 70)}, weights, ["linear float32"], outputs=("a",))


@every_target
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_on_special_values(activation):
    x = np.float32([0, -0.0, 1e-42, -1e-20, 0.3, -0.49, 0.51, -2.5, 9, -30, np.nan])
    check(activation, {"h": x}, {"s": np.float32(0.7)}, ["map"], outputs=("a",))


@every_target
def test_log_over_its_whole_range():
    x = np.float32(
        [*np.geomspace(1e-44, 3e38, 999), *np.linspace(0.6, 1.5, 999), 0, -0.0, -1, np.inf, np.nan]
    )
    [y] = check("y = Log(x)", {"x": x}, None, ["map"]).run([x])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, np.log(x.astype(np.float64)), 2e-7)


def test_an_activation_whose_input_is_read_elsewhere_is_no_epilogue():
    text = "h = MatMul(x, w) \n y = Tanh(h)"
    check(text, {"x": normal(3, 4)}, {"w": normal(4, 5)}, ["linear float32", "map"], outputs=("y", "h"))


SILU_IN_BYTES = """
    h = DequantizeLinear(q, s, z)
    g = Sigmoid(h)
    gq = QuantizeLinear(g, t, u)
    gf = DequantizeLinear(gq, t, u)
    a = Mul(h, gf)
    y = QuantizeLinear(a, t, u)
"""


@every_target
@pytest.mark.parametrize("outputs", [("y",), ("y", "h")])
def test_a_function_of_bytes_is_a_table(outputs):
    q = np.resize(np.arange(256, dtype=np.uint8), (7, 111))
    check(SILU_IN_BYTES, {"q": q}, SCALES, ["map", "look_up"][-len(outputs) :], outputs=outputs)


@every_target
@pytest.mark.parametrize("outputs", [("y",), ("y", "q")])
def test_a_table_ends_an_epilogue(outputs):
    weights = SCALES | {"w": codes(np.int8, 70, 5, 1, 1), "ws": np.float32(0.003), "wz": np.int8(0)}
    text = "q = QLinearConv(x, s, z, w, ws, wz, s, z)" + SILU_IN_BYTES
    kernels = ["convolution int8", "look_up"][: len(outputs)]
    check(text, {"x": codes(np.uint8, 1, 5, 6, 7)}, weights, kernels, outputs=outputs)


@every_target
@pytest.mark.parametrize("other", [(2, 30, 31, 21), (2, 1, 1, 21), (2, 30, 31, 1)])
@pytest.mark.parametrize("op", ["Mul", "Add"])
def test_arithmetic_on_bytes_is_one_pass(op, other):
    text = f"""
        a = DequantizeLinear(x, s, z)
        b = DequantizeLinear(gate, t, u)
        c = {op}(a, b)
        y = QuantizeLinear(c, s, u)
    """
    check(text, {"x": codes(np.uint8, 2, 30, 31, 21), "gate": codes(np.int8, *other)}, SCALES)


@every_target
def test_quantizing_saturates_whatever_it_is_given():
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 3e38, -3e38, 0.0155, -0.0465, 1e-42]), 75)
    check("y = QuantizeLinear(x, s, z) \n v = QuantizeLinear(x, s, u)", {"x": x}, SCALES, outputs=("y", "v"))


def test_concat_and_max_pool_change_scales_in_bytes():
    text = """
        xf = DequantizeLinear(x, s, z)
        p = MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (xf)
        c = QLinearConv(x, s, z, w, ws, wz, s, z)
        cf = DequantizeLinear(c, s, z)
        o = DequantizeLinear(other, t, u)
        j = Concat <axis = 1> (p, o, cf)
        y = QuantizeLinear(j, t, u)
    """
    feed = {"x": codes(np.uint8, 2, 5, 6, 7), "other": codes(np.int8, 2, 3, 6, 7)}
    weights = SCALES | {"w": codes(np.int8, 9, 5, 1, 1), "ws": np.float32(0.003), "wz": np.int8(0)}
    check(text, feed, weights, ["pool", "look_up", "convolution int8", "join_channels"])


@every_target
@pytest.mark.parametrize(
    ("pool", "kernels"),
    [
        ("AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]>", ["pool"]),
        ("AveragePool <kernel_shape = [2, 3], strides = [2, 2], count_include_pad = 1>", ["pool"]),
        ("GlobalAveragePool", ["reduce", "map"]),
        ("GlobalMaxPool", ["reduce", "map"]),
    ],
)
def test_pools_read_bytes(pool, kernels):
    text = f"""
        n = Transpose <perm = [0, 3, 1, 2]> (x)
        f = DequantizeLinear(n, s, z)
        p = {pool} (f)
        y = QuantizeLinear(p, t, u)
    """
    check(text, {"x": codes(np.uint8, 2, 15, 19, 70)}, SCALES, kernels, flips=1e-3)


@every_target
@pytest.mark.parametrize(
    ("left", "right"), [((7, 95), (95, 70)), ((2, 3, 5, 33), (3, 33, 18)), ((9, 4), (2, 1, 4, 1))]
)
@pytest.mark.parametrize(("a", "b"), [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_a_product_of_two_inputs(left, right, a, b):
    feed = {"x": codes(a, *left), "w": codes(b, *right), "xz": codes(a), "wz": codes(b, right[-1])}
    check("y = MatMulInteger(x, w, xz, wz)", feed, None, ["integer_matmul int8"])
    scales = SCALES | {"ws": positive(right[-1]) / 999}
    check("y = QLinearMatMul(x, s, xz, w, ws, wz, t, u)", feed | scales, None)
    feed, scales = (
        {"x": feed["x"], "w": feed["w"]},
        SCALES | {"xz": a(3), "wz": b(100), "ys": np.float32(3.1)},
    )
    check("y = QLinearMatMul(x, s, xz, w, t, wz, ys, u)", feed, scales, ["integer_matmul int8"])
    text = "a = DequantizeLinear(x, s, xz) \n b = DequantizeLinear(w, t, wz) \n y = MatMul(a, b)"
    check(text, feed, scales, ["integer_matmul int8"])


@every_target
@pytest.mark.parametrize("groups", [1, 3])
def test_a_convolution_by_filters_that_are_an_input(groups):
    attributes = f"<group = {groups}, pads = [1, 0, 1, 2], strides = [1, 2]>"
    feed = {"x": codes(np.uint8, 2, 9, 5, 8), "w": codes(np.uint8, 21, 9 // groups, 3, 2)}
    feed |= {"wz": codes(np.uint8, 21), "b": codes(np.int16, 21).astype(np.int32)}
    check(f"y = ConvInteger {attributes} (x, w, z, wz)", feed, SCALES, ["integer_convolution int8"])
    text, weights = f"y = QLinearConv {attributes} (x, s, z, w, ws, wz, t, u, b)", SCALES.copy()
    check(text, feed, weights | {"ws": np.float32(1e-3)}, ["integer_convolution int8"])
    check(text, feed | {"ws": positive(21) / 999}, weights)


def test_a_bias_that_is_added_to_integer_sums_in_the_run():
    text = "h = ConvInteger(x, w, z) \n i = Add(h, b) \n f = Cast <to = 1> (i) \n y = Mul(f, scale)"
    feed = {"x": codes(np.uint8, 1, 5, 4), "b": codes(np.int16, 4, 1).astype(np.int32), "scale": normal(1)}
    weights = SCALES | {"w": codes(np.int8, 4, 5, 1)}
    check(text, feed, weights, ["convolution int8"])
    check(text, feed | {"b": feed["b"].T}, weights, ["convolution int8", "integers", "map"])
