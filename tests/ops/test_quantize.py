"""Quantizing, dequantizing, and products of codes."""

import ml_dtypes
import numpy as np
import pytest

from sonnx_q.ops.registry import find
from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_refused,
    codes,
    floats,
    gradients_of,
    normal,
    positive,
    table,
)

X, ONE = 40 * normal(3, 10), np.float32(1)


def quantized(dtype, shape, parameters=()):
    return codes(dtype, *shape), positive(*parameters) / 50, codes(dtype, *parameters, seed=1) // 8


@table(
    *(
        Case(
            name,
            codes(dtype, 3, 10) if name[0] == "D" else X,
            positive(*shape),
            codes(dtype, *shape),
            **layout,
        )
        for name in ("QuantizeLinear", "DequantizeLinear")
        for dtype in (np.int8, np.uint8, np.int16)
        for shape, layout in (
            ((), {}),
            ((1,), {}),
            ((3,), {"axis": 0}),
            ((3, 3), {"axis": -1, "block_size": 4}),
        )
    ),
    *(Case("QuantizeLinear", x, ONE, opset=10) for x in (X, normal(), normal(0, 2))),
    Case("DequantizeLinear", np.int32(-70000), ONE / 3, opset=10),
    *(Case("DynamicQuantizeLinear", x, outputs=3) for x in (X, np.abs(X), -np.abs(X), 0 * X, normal())),
    *(
        Case(
            "MatMulInteger", codes(np.uint8, 2, 3, 70), codes(dtype, 70, 4), np.uint8(9), codes(dtype, *shape)
        )
        for dtype in (np.int8, np.uint8)
        for shape in ((), (4,))
    ),
    Case("MatMulInteger", np.full(3000, 255, np.uint8), np.full(3000, 255, np.uint8)),
    Case(
        "QLinearMatMul",
        *quantized(np.uint8, (2, 3, 9)),
        *quantized(np.int8, (9, 4), (4,)),
        ONE / 4,
        np.uint8(99),
    ),
    Case(
        "ConvInteger",
        codes(np.uint8, 1, 4, 5, 5),
        codes(np.uint8, 6, 2, 3, 3),
        np.uint8(7),
        np.uint8(200),
        group=2,
        pads=(1,) * 4,
    ),
    *(
        Case(
            "QLinearConv",
            *quantized(dtype, (2, 3, 6, 5)),
            *quantized(np.int8, (4, 3, 3, 3), (4,))[:2],
            np.zeros(4, np.int8),
            ONE,
            dtype(9),
            codes(np.int16, 4).astype(np.int32),
            pads=(1, 0, 1, 2),
            strides=(2, 1),
        )
        for dtype in (np.uint8, np.int8)
    ),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


def test_a_zero_point_for_each_row():
    a, b, zero = codes(np.uint8, 3, 3), codes(np.int8, 3, 2), codes(np.uint8, 3)
    np.testing.assert_array_equal(
        Case("MatMulInteger", a, b, zero).run()[0], (a.astype(int) - zero[:, None]) @ b
    )


@pytest.mark.parametrize(
    ("zero_point", "x", "passes"),
    [
        (np.int8(0), floats(-70, -64.2, 0.1, 63.7, 64), [0, 1, 1, 1, 0]),
        (np.uint8(10), floats(-6, -5, 122, 123), [0, 1, 1, 0]),
        (ml_dtypes.float4_e2m1fn(0), floats(-4, -3.2, 0.6, 3, 3.6), [0, 1, 1, 1, 0]),
        (ml_dtypes.float8_e4m3fn(0), floats(1, 225, 240), [1, 1, 0]),
    ],
)
def test_the_gradient_goes_straight_through_unless_the_value_was_clipped(zero_point, x, passes):
    down, up, parameters = (
        find("QuantizeLinear"),
        find("DequantizeLinear"),
        [np.array(ONE / 2), np.array(zero_point)],
    )
    q, dy = down(x, *parameters), normal(len(x))
    dq, *of_dequantize = gradients_of(up, [q, *parameters], {}, [up(q, *parameters)], [dy])
    dx, *of_quantize = gradients_of(down, [x, *parameters], {}, [q], [dq])
    np.testing.assert_array_equal(dx, dy * floats(*passes), strict=True)
    assert of_dequantize == of_quantize == [None, None]


def test_the_gradient_of_dynamic_quantization_undoes_its_scale():
    op, x = find("DynamicQuantizeLinear"), floats(0, 510)
    np.testing.assert_array_equal(gradients_of(op, [x], {}, op(x), [floats(2, 4), None, None])[0], [1, 2])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("QuantizeLinear", X, positive(3)), "expected one scale"),
        (Case("QuantizeLinear", X, positive(3, 2), block_size=4), "blocks of 4"),
        (Case("QuantizeLinear", X, ONE, np.uint8(0), output_dtype=3), "zero point is uint8"),
        (
            Case("DequantizeLinear", codes(np.int8, 3, 10), positive(10), codes(np.int8, 3)),
            "zero point has shape",
        ),
        (
            Case("MatMulInteger", codes(np.uint8, 2, 3), codes(np.uint8, 3, 2), codes(np.uint8, 3)),
            "a_zero_point",
        ),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
