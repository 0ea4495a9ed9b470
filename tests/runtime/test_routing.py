"""The standard operators that routers and hybrid decoders spell out."""

import numpy as np
import pytest

from tests.ops.cases import floats, ints, normal
from tests.runtime.plans import FLOAT_TYPES, check


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("axis", "k"), [(-1, 3), (0, 4), (1, 1), (2, 50)])
def test_top_k_with_ties_and_nan(axis, k, largest, dtype):
    x = normal(4, 60, 50).round(1)
    x[1, :, 3:9], x[2, 5] = floats(np.nan, np.inf, -np.inf, -0.0, 0, np.nan), np.nan
    text = f"y, i = TopK <axis = {axis}, largest = {largest}> (x, k)"
    check(text, {"x": x.astype(dtype)}, {"k": ints(k)}, ["top_k"], outputs=("y", "i"))


@pytest.mark.parametrize("axis", [0, -1])
def test_scatter_elements_keeps_the_last_update(axis):
    feed = {"x": normal(4, 5), "i": ints(0, -1, 0, 3, 2, 2).reshape(2, 3), "u": normal(2, 3)}
    check(f"y = ScatterElements <axis = {axis}> (x, i, u)", feed, None, ["scatter_elements"])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("axis", "p"), [(-1, 2), (1, 1)])
def test_lp_normalization_leaves_zero_vectors(axis, p, dtype):
    x = normal(3, 5, 20, dtype=dtype)
    x[1] = 0
    check(f"y = LpNormalization <axis = {axis}, p = {p}> (x)", {"x": x})


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_softplus(dtype, isa):
    x = np.concatenate([normal(50) * 4, floats(np.inf, -np.inf, np.nan, 0)])
    check("y = Softplus (x)", {"x": x.astype(dtype)}, None, ["map"])
