"""Operators without a kernel of their own run as native steps all the same."""

import numpy as np
import pytest

from tests.ops.cases import ints, normal
from tests.runtime.plans import check, kernels_of


@pytest.mark.parametrize("op", ["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceSumSquare"])
def test_reductions(op):
    x = normal(3, 4, 5) + 4 * (op == "ReduceLogSum")
    check(f"y = {op} <keepdims = 0> (x, axes)", {"x": x}, {"axes": ints(0, -1)})
    check(f"y = {op} (x)", {"x": x})


def test_mean():
    check("y = Mean (a, b, c)", {"a": normal(3, 1), "b": normal(4), "c": normal(3, 4)})


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_mod(fmod, dtype):
    x = np.array([*range(-8, 9), np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    check(f"y = Mod <fmod = {fmod}> (x, n)", {"x": x}, {"n": dtype(3)})


@pytest.mark.parametrize("index", [0, 1, -1])
@pytest.mark.parametrize("split", [None, np.int64(3), ints(2, 4, 1)])
def test_an_item_of_a_split(index, split):
    text = f"""
        parts = SplitToSequence <axis = -1, keepdims = 0> (x{"" if split is None else ", split"})
        y = SequenceAt (parts, i)
    """
    check(text, {"x": normal(2, 7)}, {"i": np.int64(index)} | ({} if split is None else {"split": split}))


@pytest.mark.parametrize("last", [1, np.inf])
@pytest.mark.parametrize(
    "hot", ["hot = OneHot (i, depth, values)", "same = Equal (classes, i)\nhot = Cast <to = 1> (same)"]
)
def test_a_product_of_one_hot_rows(hot, last):
    table = normal(5, 3)
    table[-1, -1] = last
    constants = {
        "depth": np.int64(5),
        "values": np.float32([0, 1]),
        "classes": np.arange(5)[None],
        "table": table,
    }
    feed = {"i": np.arange(-7, 8)[:, None]}
    with np.errstate(invalid="ignore"):
        rep = check(f"{hot}\ny = MatMul (hot, table)", feed, constants)
    assert ("gather" in kernels_of(rep, feed)) == (last == 1)
