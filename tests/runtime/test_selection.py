"""Steps that pick elements by their values."""

import numpy as np
import pytest

from tests.ops.cases import ints, normal
from tests.runtime.plans import check

TYPES = [np.float32, np.float16, np.float64, np.int64, np.int32, np.int8]


def with_ties(dtype, *shape):
    x = np.rint(3 * normal(*shape)).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[5::97] = np.nan
    return x


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_positions_of_extremes(op, dtype):
    x = with_ties(dtype, 3, 9, 40)
    for data in x, x.T:
        for axis, last in (0, 0), (1, 1), (-1, 0), (-1, 1):
            text = f"y = {op} <axis = {axis}, keepdims = {last}, select_last_index = {last}> (x)"
            check(text, {"x": data}, None, ["arg_extreme"])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("k", [0, 1, 7, 150])
def test_top_k(dtype, k):
    for largest in 0, 1:
        text = f"y, i = TopK <axis = 0, largest = {largest}> (x, k)"
        check(text, {"x": with_ties(dtype, 150, 4), "k": ints(k)}, None, ["top_k"], outputs=("y", "i"))


@pytest.mark.parametrize("dtype", [*TYPES, bool])
@pytest.mark.parametrize("shape", [(9,), (3, 0), (4, 5, 6)])
def test_non_zero(dtype, shape):
    check("y = NonZero (x)", {"x": with_ties(dtype, *shape).T}, None, ["non_zero"])


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", ["", ", most", ", most, iou", ", most, iou, least"])
def test_non_max_suppression(centred, limits):
    feed = {"boxes": np.abs(normal(2, 200, 4)), "scores": np.round(normal(2, 3, 200), 1)}
    constants = {"most": ints(40), "iou": np.float32([0.3]), "least": np.float32([1.0])}
    text = f"y = NonMaxSuppression <center_point_box = {centred}> (boxes, scores{limits})"
    check(text, feed, constants, ["non_max_suppression"])
