"""Each definition, in every element type that its schema allows, agrees with itself in float64."""

import numpy as np
import onnx
import pytest

from sonnx_q.formats.dtypes import E8M0, HALVES, is_integer, numpy_type
from sonnx_q.ops.registry import find
from tests.ops.test_gradients import CASES

MOVERS = """Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile DepthToSpace SpaceToDepth
    Concat Split Slice Pad Trilu Gather GatherElements GatherND ReverseSequence TensorScatter Compress
    Where"""
WHOLE = """Abs Sign Relu Add Mul Max Min Clip MatMul Einsum PRelu TopK MaxPool ScatterElements ScatterND
    CumSum CumProd ReduceSum ReduceMax ReduceMin ReduceL1 ReduceSumSquare"""


def allowed_types(op_type):
    schema = onnx.defs.get_schema(op_type)
    names = schema.inputs[op_type == "Where"].types
    return [
        numpy_type(getattr(onnx.TensorProto, n[7:-1].upper()))
        for n in sorted(names)
        if n.startswith("tensor")
    ]


def computed(case, convert):
    inputs = [convert(x) if x is not None and x.dtype == np.float32 else x for x in case.inputs]
    return find(case.op_type).compute(inputs, case.attributes, case.outputs)[0]


@pytest.mark.parametrize("case", [case for case in CASES if not case.op_type.startswith("Cast")], ids=str)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_are_within_one_rounding(case, dtype):
    actual = computed(case, lambda x: x.astype(dtype))
    expected = computed(case, lambda x: x.astype(dtype).astype(np.float64))
    assert actual.dtype == dtype
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, 2**-8 if dtype != np.float16 else 2**-11, 1e-5
    )


def bits(x):
    return np.asarray(x > 0, np.float64)


@pytest.mark.parametrize("case", [case for case in CASES if case.op_type in MOVERS.split()], ids=str)
def test_elements_of_any_type_are_moved_unchanged(case):
    expected = computed(case, bits)
    for dtype in allowed_types(case.op_type):
        values = (
            np.array(["", "one"], object)
            if dtype.kind == "O"
            else np.array([dtype == E8M0, 1 + (dtype == E8M0)], np.float32).astype(dtype)
        )
        actual = computed(case, lambda x, values=values: values[bits(x).astype(int), ...])
        assert actual.dtype == dtype
        np.testing.assert_array_equal(actual == values[1], expected == 1)


@pytest.mark.parametrize("case", [case for case in CASES if case.op_type in WHOLE.split()], ids=str)
def test_integers_stay_in_their_type(case):
    expected = np.floor(computed(case, bits))
    for dtype in filter(is_integer, allowed_types(case.op_type)):
        actual = computed(case, lambda x, dtype=dtype: bits(x).astype(dtype))
        np.testing.assert_array_equal(actual, expected.astype(dtype), strict=True)
