"""Casts and constants."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.ops.cases import Case, check_against_onnxruntime, check_refused, floats, ints, normal, table


def texts(*values):
    return np.array(values, object)


@table(
    *(
        Case("Cast", x, to=to)
        for x in (9 * normal(7), normal(), normal(0), ints(200, -1, 0))
        for to in (3, 6, 9, 10, 11)
    ),
    Case("Cast", texts("1e-5", "-INF", "NaN", "+inf", "3.5"), to=TensorProto.FLOAT),
    Case("Cast", texts("9007199254740993", "-4"), to=TensorProto.INT64),
    Case("Cast", floats(0.5, -3, np.nan, np.inf, -np.inf), to=TensorProto.STRING),
    Case("Cast", ints(2**62 + 1), to=TensorProto.STRING),
    Case("CastLike", normal(3), ints()),
    Case("Constant", value_ints=[1, 2]),
    Case("Constant", value_float=0.1),
    Case("Constant", value_strings=["a", "é"]),
    Case("Constant", opset=7, value=numpy_helper.from_array(normal(2, 0))),
    Case("ConstantOfShape", ints(), value=numpy_helper.from_array(ints(4))),
    Case("ConstantOfShape", ints(2, 0)),
    Case("EyeLike", normal(2, 4), k=1, dtype=7),
    *(
        Case("Range", *bounds)
        for bounds in (ints(3, 10, 3), ints(3, 1, 1), floats(1, -1, -0.3), ints(2**60, 2**60 + 3, 1))
    ),
    Case("OneHot", ints(-1, 0, 5), np.int64(3), floats(2, 7), axis=0),
    Case("OneHot", floats(1.7), floats(3), floats(0, 1)),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@pytest.mark.parametrize(
    ("x", "to", "expected"),
    [
        (1 + 2**-8 + 2**-40, TensorProto.BFLOAT16, 1 + 2**-7),  # a tie only after rounding to float32
        (1 + 2**-4 + 2**-40, TensorProto.FLOAT8E4M3FN, 1.125),
        (1e300, TensorProto.FLOAT8E5M2, 57344),
        (1e300, TensorProto.BFLOAT16, np.inf),
        (np.int64(1000), TensorProto.FLOAT8E4M3FN, 448),
        (np.int64(25), TensorProto.INT4, -7),
        (np.float32(-2.7), TensorProto.INT4, -2),
        (ml_dtypes.int4(-3), TensorProto.FLOAT4E2M1, -3),
        (ml_dtypes.float8_e5m2(1024), TensorProto.FLOAT8E4M3FN, 448),
        (np.float32(3), TensorProto.FLOAT8E8M0, 4),
    ],
)
def test_narrow_types(x, to, expected):
    assert Case("Cast", x, to=to, opset=24).run()[0].astype(np.float64) == expected


def test_a_negative_index_is_out_of_range_for_the_first_one_hot():
    y = Case("OneHot", ints(-1, 1), np.int64(2), floats(0, 1), opset=9).run()[0]
    np.testing.assert_array_equal(y, [[0, 0], [0, 1]])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Cast", texts("one"), to=1), "'one' is not a number"),
        (Case("BitCast", normal(2), to=10, opset=26), "one width"),
        (Case("Range", *ints(0, 3, 0)), "delta is 0"),
        (Case("ConstantOfShape", ints(-1)), "negative"),
        (Case("OneHot", ints(0), np.int64(2), floats(0, 1, 2)), "values has shape"),
    ],
    ids=str,
)
def test_refuses(case, message):
    check_refused(case, message)
