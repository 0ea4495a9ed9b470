import math

import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, floats, ints, normal, positive
from tests.runtime.plans import FLOAT_TYPES, by_definition, check, graph
from tests.runtime.test_linear import E2M1, E4M3, narrow

pytestmark = pytest.mark.usefixtures("isa")
SPECIAL = floats(0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 0.5, 1.5, 2.5, -0.5, 88.5, 89, -100, 1e30, -1e30)
UNARY = """Abs Cos Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Neg Reciprocal Relu Round Sigmoid
Sin Sqrt Swish Tanh"""


@pytest.mark.parametrize("op", UNARY.split())
def test_unary(op):
    feed = {"x": np.concatenate([SPECIAL, np.linspace(-12, 12, 1001, dtype=np.float32), normal(50) * 1e-4])}
    model = graph(f"y = {op}(x)", feed)
    rep = sonnx_q.prepare(model)
    assert [step.kernel for step in rep.profile(feed)] == ["map"]
    np.testing.assert_allclose(rep.run(feed)[0], by_definition(model, feed)[0], 1e-6, 3e-7)
    for dtype in FLOAT_TYPES[1:]:
        check(f"y = {op}(x)", {"x": positive(3, 50).astype(dtype)}, None, ["map"])


@pytest.mark.parametrize(
    ("op", "function", "reach"),
    [
        ("Exp", math.exp, 87),
        ("Erf", math.erf, 5),
        ("Sin", math.sin, 40000),
        ("Cos", math.cos, 700),
        ("Tanh", math.tanh, 10),
        ("Sigmoid", lambda x: 1 / (1 + math.exp(-x)), 80),
    ],
)
def test_relative_accuracy(op, function, reach):
    x = np.concatenate([np.linspace(-reach, reach, 4001), np.geomspace(1e-20, 1, 500)]).astype(np.float32)
    [y] = sonnx_q.run_model(graph(f"y = {op}(x)", {"x": x}), [x])
    np.testing.assert_allclose(y, [function(value) for value in x.tolist()], 4e-7)


@pytest.mark.parametrize(
    "op",
    [
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Max",
        "Min",
        "Pow",
        "Less",
        "LessOrEqual",
        "Equal",
        "Greater",
        "GreaterOrEqual",
    ],
)
def test_binary_on_special_values_and_integers(op):
    feed = {"a": SPECIAL[:, None], "b": SPECIAL}
    model = graph(f"y = {op}(a, b)", feed)
    np.testing.assert_allclose(sonnx_q.run_model(model, feed)[0], by_definition(model, feed)[0], 1e-6)
    if op != "Pow":
        check(
            f"y = {op}(a, b)", {"a": ints(-7, 7, 2**53 + 1)[:, None], "b": ints(-2, 3, 7)}, None, ["integers"]
        )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("a", "b"), [((), ()), ((3, 1, 700), (4, 1)), ((40, 3, 5), (40, 1, 1)), ((0, 3), (3,)), ((70000,), (1,))]
)
def test_a_chain_is_one_pass_and_rounds_after_every_node(dtype, a, b):
    feed = {"a": normal(*a, dtype=dtype), "b": normal(*b, dtype=dtype, seed=1)}
    text = "s = Add(a, b) \n p = Mul(s, s) \n d = Sub(p, a) \n t = Greater(a, s2) \n y = Where(t, d, b)"
    text = "s2 = Mul(b, a) \n" + text
    rep = check(text, feed, None, ["map"])
    np.testing.assert_array_equal(rep.run(feed)[0], by_definition(graph(text, feed), feed)[0])


def test_a_long_chain_is_cut():
    lines = [f"v{i + 1} = HardSigmoid <alpha = 0.9> (v{i})" for i in range(30)]
    check("\n".join([*lines, "y = Neg(v30)"]), {"v0": normal(40)})


@pytest.mark.parametrize("to", [10, 16])
def test_casts_to_half_precision_round_every_bit_pattern(to):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16 if to == 10 else ml_dtypes.bfloat16)
    bits = halves.astype(np.float32).view(np.uint32)[:, None]
    step = 1 << (12 if to == 10 else 15)
    x = (bits + np.array([0, step - 1, step, step + 1], np.uint32)).view(np.float32)
    for text, feed in [(f"y = Cast <to = {to}> (x)", {"x": x}), ("y = Cast <to = 1> (x)", {"x": halves})]:
        model = graph(text, feed)
        with np.errstate(all="ignore"):
            got, wanted = (
                sonnx_q.run_model(model, feed)[0],
                feed["x"].astype(np.float32 if feed["x"] is halves else halves.dtype),
            )
            np.testing.assert_array_equal(got.astype(np.float32), wanted.astype(np.float32))


CODES = [
    np.int8,
    np.uint8,
    np.int16,
    np.uint16,
    ml_dtypes.int4,
    ml_dtypes.uint4,
    E2M1,
    E4M3,
    ml_dtypes.float8_e5m2,
]
LAYOUTS = [("axis = 1", ()), ("axis = 1", (10,)), ("axis = -2, block_size = 4", (3, 3, 33))]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("attributes", "scales"), LAYOUTS)
@pytest.mark.parametrize("wide", FLOAT_TYPES[:2])
def test_quantize_and_dequantize_are_exact(dtype, attributes, scales, wide):
    x = (normal(3, 10, 33) * 40).round() / 4 * np.geomspace(1e-3, 1e3, 33).round(1)
    zero = np.full(scales, 0 if "float" in np.dtype(dtype).name else 3).astype(dtype)
    feed, weights = {"x": x.astype(wide)}, {"s": (positive(*scales) * 2).round().astype(wide), "z": zero}
    text = f"q = QuantizeLinear <{attributes}> (x, s, z) \n y = DequantizeLinear <{attributes}> (q, s, z)"
    rep = check(text, feed, weights, outputs=("q", "y"))
    np.testing.assert_array_equal(rep.run(feed)[1], by_definition(graph(text, feed, weights), feed)[0])


@pytest.mark.parametrize("dtype", [E4M3, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, E2M1])
def test_every_code_decodes(dtype):
    x = np.arange(16 if dtype == E2M1 else 256, dtype=np.uint8).view(dtype)
    rep = check("y = Cast <to = 1> (x)", {"x": x}, None, ["map"])
    np.testing.assert_array_equal(rep.run([x])[0], x.astype(np.float32))


def test_quantized_addition_is_one_exact_pass():
    feed = {"a": codes(np.uint8, 50, 70), "b": codes(np.uint8, 70)}
    weights = {"s": np.float32(0.1), "t": np.float32(0.2), "z": np.uint8(131)}
    check("y = com.microsoft.QLinearAdd(a, s, z, b, s, z, t, z)", feed, weights)


def test_scales_that_come_with_the_inputs():
    feed = {"c": narrow(E2M1, 4, 40), "s": positive(4, 3)}
    check("y = DequantizeLinear <block_size = 16> (c, s)", feed, None, ["spread", "map"])


GELUS = [
    "a = Div(x, root2) \n e = Erf(a) \n b = Add(e, one) \n c = Mul(x, b) \n y = Mul(c, half)",
    "a = Mul(inverse, x) \n e = Erf(a) \n b = Add(one, e) \n c = Mul(half, x) \n y = Mul(c, b)",
    "p = Pow(x, three) \n q = Mul(p, cubic) \n r = Add(x, q) \n a = Mul(r, slope) \n e = Tanh(a) \n"
    "b = Add(e, one) \n c = Mul(b, half) \n y = Mul(x, c)",
    "s = Sigmoid(x) \n y = Mul(s, x)",
]
GELU_CONSTANTS = {
    "root2": 2**0.5,
    "inverse": 0.5**0.5,
    "one": 1,
    "half": 0.5,
    "three": 3,
    "cubic": 0.044715,
    "slope": (2 / math.pi) ** 0.5,
}


@pytest.mark.parametrize("spelling", GELUS)
def test_spelled_out_activations_join_the_product_unless_a_constant_differs(spelling):
    weights = {name: np.float32(c) for name, c in GELU_CONSTANTS.items()} | {"w": normal(8, 20)}
    text, feed = "x = MatMul(u, w) \n" + spelling, {"u": normal(5, 8)}
    check(text, feed, weights, ["linear float32"])
    for name in GELU_CONSTANTS.keys() - {"three"}:
        check(text, feed, weights | {name: weights[name] * np.float32(1.01)})
