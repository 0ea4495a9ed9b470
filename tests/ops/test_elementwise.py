"""Arithmetic, functions of one number, logic and activations."""

import math

import ml_dtypes
import numpy as np
import pytest

from sonnx_q.ops.registry import find
from tests.ops.cases import Case, check_against_onnxruntime, check_refused, codes, floats, ints, normal, table

UNARY = """Abs Neg Reciprocal Sqrt Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh
    Sign Floor Ceil Round Relu Sigmoid Softplus Softsign Mish HardSwish LeakyRelu ThresholdedRelu Elu Selu
    Celu HardSigmoid Shrink Gelu IsNaN IsInf"""
BINARY = "Add Sub Mul Div Pow Max Min Sum Mean Equal Less LessOrEqual Greater GreaterOrEqual PRelu"
X = 3 * normal(3, 5)


@table(
    *(Case(name, x) for name in UNARY.split() for x in (X, normal(), normal(2, 0))),
    *(
        Case(name, a, b)
        for name in BINARY.split()
        for a, b in ((X, normal(5)), (normal(), normal(seed=1)), (normal(0, 5), normal(5)))
    ),
    *(
        Case(name, floats(-1e4, -90, 90, 1e4))
        for name in ("Sigmoid", "Softplus", "Mish", "Gelu", "Erf", "Elu")
    ),
    *(Case(name, ints(-7, 7, -7, 7, 0), ints(2, -2, -2, 2, 3)) for name in ("Div", "Mod", "Max")),
    Case("Div", ints(2**62 + 1, -(2**62) - 1), ints(3)),
    Case("Mod", ints(-7, 7), ints(2, -2), fmod=1),
    Case("Add", codes(np.int8, 9), codes(np.int8, 9, seed=1)),
    Case("Pow", ints(2, -1, -1, 1, 3), ints(-1, -3, -2, -5, 4)),
    Case("Pow", ints(2, 9), floats(0.5)),
    Case("Pow", X, ints(3)),
    Case("Pow", normal(), floats(2)),
    Case("Max", floats(1, np.nan), floats(np.nan, 2)),
    Case("Round", floats(-2.5, -0.5, 0.5, 1.5)),
    Case("Clip", X, opset=7, min=-1.0),
    Case("Clip", X, opset=10, min=-1.0, max=0.5),
    Case("Clip", X, np.float32(2), np.float32(1)),
    Case("Clip", codes(np.int8, 9), None, np.int8(3)),
    Case("Gelu", X, approximate="tanh"),
    Case("LeakyRelu", X, alpha=2.0),
    Case("Where", normal(3, 1) > 0, X, normal()),
    Case("Equal", np.array(["a", "b"], object), np.array("a", object)),
    Case("BitShift", codes(np.uint8, 4), np.uint8([0, 1, 3, 7]), direction="LEFT"),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Add", X, normal(3)), "broadcast"),
        (Case("Add", X, ints(1)), "one element type"),
        (Case("Div", ints(1, 2), ints(1, 0)), "divided by zero"),
        (Case("Mod", ints(1), ints(1), fmod=2), "fmod is 2"),
        (Case("Clip", X, normal(5)), "one element"),
        (Case("PRelu", normal(5), X), "does not broadcast"),
        (Case("Gelu", X, approximate="fast"), "none, tanh"),
        (Case("BitShift", np.uint8(1), np.uint8(1), direction="UP"), "LEFT, RIGHT"),
        (Case("Where", X, X, X), "expected bool"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-7), (np.float64, 1e-15)])
def test_erf_is_accurate(dtype, tolerance):
    x = np.concatenate(
        [np.linspace(-7, 7, 100_001), np.logspace(-30, 1, 500), [np.inf, -np.inf, np.nan]]
    ).astype(dtype)
    np.testing.assert_allclose(find("Erf")(x), [math.erf(value) for value in x], tolerance)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_rounded_once(dtype):
    x = X.astype(dtype)
    expected = np.array([value / 2 * math.erfc(-value / 2**0.5) for value in x.astype(float).flat]).reshape(
        x.shape
    )
    kept = x > -3  # further out, 1 + erf cancels
    np.testing.assert_array_equal(Case("Gelu", x).run()[0][kept], expected.astype(dtype)[kept], strict=True)
