"""Native gathers, scatters and copies, held to ONNX Runtime."""

import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import Case, check_against_onnxruntime, codes, ints, normal, table
from tests.runtime.plans import check, python_steps

X = normal(2, 3, 4)
PLACES = np.array([[[2, -1], [0, 1]], [[-3, 0], [1, 1]]])


@table(
    *(Case("GatherElements", X, PLACES.astype(dtype), axis=axis) for axis in (1, -1) for dtype in "il"),
    Case("GatherND", X, np.array([[1, -1], [0, 0], [1, 2]])),
    Case("GatherND", X > 0, PLACES, batch_dims=1),
    Case("GatherND", X, np.zeros((0, 3), np.int64)),
    Case("ScatterND", X, np.array([[1, -1], [0, 0]]), normal(2, 4)),
    Case("ScatterND", codes(np.int64, 5), np.array([[4], [-5]]), ints(7, 8)),
    Case("TensorScatter", normal(2, 3, 6, 4), normal(2, 3, 2, 4), ints(4, 1), opset=24),
    Case("TensorScatter", normal(2, 6, 4), normal(2, 3, 4), opset=24),
    Case("Tile", X, ints(2, 1, 3)),
    Case("Tile", X, ints(1, 0, 2)),
    *(Case("Trilu", X, np.int64(k), upper=upper) for k in (-9, -1, 0, 2, 9) for upper in (0, 1)),
    Case("Trilu", X > 0),
    Case("Pad", X, ints(1, 0, 2, 1), np.float32(7), ints(-1, 0)),
    Case("IsNaN", np.float32([1, np.nan, np.inf])),
)
def test_a_native_step_matches_onnxruntime(case):
    check_against_onnxruntime(case)
    assert python_steps(*case.model()) == []


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize(("axes", "keep"), [((1,), 0), ((0, -1), 1), ((), 0)])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_reductions_of_integers(op_type, axes, keep, dtype):
    feed, weights = {"x": codes(dtype, 4, 3, 2).T}, {"axes": ints(*axes)}
    check(f"y = {op_type} <keepdims = {keep}> (x, axes)", feed, weights, ["reduce_integers"])


@table(
    Case("GatherElements", X, PLACES + 2, axis=1),
    Case("GatherND", X, np.array([[2, 0]])),
    Case("ScatterND", X, np.array([[0, 3]]), normal(1, 4)),
    Case("TensorScatter", normal(2, 6, 4), normal(2, 3, 4), ints(4, 0), opset=24),
)
def test_an_index_out_of_range_is_an_error(case):
    with pytest.raises(sonnx_q.InputError, match=case.op_type):
        case.run()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64])
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatters_with_a_reduction(reduction, dtype):
    x, updates = (3 * normal(4, 5)).astype(dtype), (3 * normal(3, 5)).astype(dtype)
    for op, indices in (
        ("ScatterND", ints(1, -1, 1)[:, None]),
        ("ScatterElements", np.arange(15).reshape(3, 5) % 2),
    ):
        check(f'y = {op} <reduction = "{reduction}"> (x, i, u)', {"x": x, "i": indices, "u": updates})


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    feed, constants = {"i": ints(0, 4, -1, 5, -6, 2).reshape(2, 3)}, {"n": np.float32(5), "v": normal(2)}
    check(f"y = OneHot <axis = {axis}> (i, n, v)", feed, constants, ["one_hot"])


@pytest.mark.parametrize("axis", ["", "<axis = 1>"])
def test_compress(axis):
    check(
        f"y = Compress {axis} (x, c)", {"x": normal(2, 5, 3), "c": ints(1, 0, 1, 1) > 0}, None, ["compress"]
    )


@pytest.mark.parametrize("time", [0, 1])
def test_reverse_sequence(time):
    text = f"y = ReverseSequence <time_axis = {time}, batch_axis = {1 - time}> (x, n)"
    check(text, {"x": normal(3, 3, 2), "n": ints(2, 0, 3)}, None, ["reverse_sequence"])
