import numpy as np
import pytest

from sonnx_q.ops.registry import find
from tests.ops.cases import (
    Case,
    check_against_onnxruntime,
    check_refused,
    floats,
    ints,
    normal,
    positive,
    table,
)

NAMES = [
    f"Reduce{name}"
    for name in ("Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")
]
X = positive(2, 3, 4)


@table(
    *(Case(name, X, opset=11, axes=[0, -1], keepdims=0) for name in NAMES),
    *(Case(name, X, opset=7) for name in NAMES),
    *(Case(name, positive()) for name in NAMES),
    *(Case(name, X, ints(), noop_with_empty_axes=1) for name in NAMES),
    *(Case(name, normal(2, 0, 3), ints(axis)) for name in NAMES if name != "ReduceMean" for axis in (0, 1)),
    *(Case(name, np.int32([[-7, 2, 1], [5, 5, 1]]), ints(1)) for name in NAMES[:8]),
    Case("ReduceMean", X, opset=17, axes=[1]),
    Case("ReduceMax", X > 1, ints(1)),
    Case("ReduceLogSumExp", floats(1000, 1000, -np.inf)),
    *(
        Case("CumSum", x, np.int32(-2), exclusive=1, reverse=1)
        for x in (X, normal(0, 2), np.int32([[1], [2]]))
    ),
)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


def test_a_long_sum_across_rows_does_not_drift():
    x = np.full((1_000_000, 2), 0.1, np.float32)
    np.testing.assert_allclose(find("ReduceMean")(x, ints(0)), [[0.1, 0.1]], 1e-6)


@pytest.mark.parametrize("case", [Case("ReduceSum", X, ints(3)), Case("CumSum", X, np.int64(-4))], ids=str)
def test_refuses_an_axis_out_of_range(case):
    check_refused(case, "out of range")
