import numpy as np
import pytest

import sonnx_q
from sonnx_q.kernels import rows
from tests.ops.cases import ints, normal
from tests.runtime.plans import FLOAT_TYPES, assert_same, check, graph, kernels_of, python_steps

pytestmark = pytest.mark.usefixtures("isa")
float_types = pytest.mark.parametrize("dtype", FLOAT_TYPES)


@float_types
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(dtype, axis):
    x = (normal(3, 37, 70) * 20).astype(dtype)
    x[0, 0], x[1, 1, 1], x[2, 2, :5] = -np.inf, np.nan, -np.inf
    check(f"y = Softmax <axis = {axis}> (x)", {"x": x}, None, ["softmax"])


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axes", [(-1,), (0,), (1, 2), (0, 2), ()])
@pytest.mark.parametrize("keep", [0, 1])
def test_reductions(op, axes, keep):
    text = f"y = {op} <keepdims = {keep}> (x, axes)"
    check(text, {"x": normal(5, 30, 131) + 1}, {"axes": ints(*axes)}, ["reduce"])


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, np.int32, np.int64])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_cumulative_sum(dtype, exclusive, reverse):
    text = f"y = CumSum <exclusive = {exclusive}, reverse = {reverse}> (x, axis)"
    x = (normal(5, 30, 131) * 20).astype(dtype)
    for axis in (0, 1, -1):
        check(text, {"x": x}, {"axis": np.array(axis)}, ["cumulative_sum"])
    check(text, {"x": x, "axis": np.array([-2], np.int32)}, None, ["cumulative_sum"])


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 4), (4, 1), (4, 5)])
def test_cumulative_sum_of_a_view_along_an_axis_that_changes(shape):
    x = normal(*shape)
    text = "t = Transpose(x) \n y = CumSum(t, axis)"
    rep = check(text, {"x": x, "axis": np.array(0)}, None, ["cumulative_sum"])
    np.testing.assert_array_equal(rep.run({"x": x, "axis": np.array(1)})[0], x.T.cumsum(1))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_cumulative_sum_of_integers_is_exact_and_wraps(dtype):
    x = np.array([np.iinfo(dtype).max - 2, 1, 1, 1, 1], dtype)
    check("y = CumSum(x, axis)", {"x": x}, {"axis": np.array(0)}, ["cumulative_sum"])


@pytest.mark.parametrize(("axis", "message"), [(np.array(2), "out of range"), (ints(0, 1), "one element")])
def test_cumulative_sum_refuses_a_bad_axis(axis, message):
    feed = {"x": normal(2, 3), "axis": axis}
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.prepare(graph("y = CumSum(x, axis)", feed)).run(feed)


def test_cumulative_sum_of_float64_is_left_to_the_definition():
    feed = {"x": normal(3, dtype=np.float64), "axis": np.array(0)}
    assert len(python_steps(graph("y = CumSum(x, axis)", feed), feed)) == 1


@float_types
@pytest.mark.parametrize(("axis", "row"), [(-1, (67,)), (1, (5, 67)), (1, (1, 67))])
def test_norms(dtype, axis, row):
    feed, weights = (
        {"x": (normal(3, 5, 67) + 3).astype(dtype)},
        {"g": normal(*row, dtype=dtype), "b": normal(*row, dtype=dtype, seed=1)},
    )
    check(f"y = LayerNormalization <axis = {axis}> (x, g, b)", feed, weights, ["normalize"])
    check(f"y = RMSNormalization <axis = {axis}> (x, g)", feed, weights, ["normalize"])


def test_instance_normalization():
    check(
        "y = InstanceNormalization(x, g, b)",
        {"x": normal(2, 3, 9, 5)},
        {"g": normal(3), "b": normal(3, seed=1)},
    )


ROOT = "p = Pow(d, two) \n v = ReduceMean(p, last) \n e = Add(v, eps) \n r = Sqrt(e) \n"
NORMS = [
    "m = ReduceMean(x, last) \n d = Sub(x, m) \n" + ROOT + "n = Div(d, r) \n s = Mul(n, g) \n y = Add(s, g)",
    "d = Identity(x) \n" + ROOT + "i = Reciprocal(r) \n n = Mul(d, i) \n y = Mul(g, n)",
    "d = Identity(x) \n" + ROOT.replace("Pow(d, two)", "Mul(d, d)") + "i = Div(one, r) \n y = Mul(i, d)",
]


@pytest.mark.parametrize("text", NORMS)
def test_spelled_out_norms(text):
    def weights(dtype, axis):
        return {
            "two": dtype(2),
            "one": dtype(1),
            "eps": dtype(0.1),
            "g": normal(20, dtype=dtype),
            "last": ints(axis),
        }

    x = normal(3, 20, 20)
    check(text, {"x": x}, weights(np.float32, 2), ["normalize"], dynamic=True)
    check(text, {"x": x}, weights(np.float32, 1))
    check(text, {"x": (x * 200).astype(np.float16)}, weights(np.float16, -1))  # its squares overflow


ROTARY = """
    a = Slice(x, zero, half, last)
    b = Slice(x, half, end, last)
    n = Neg(b)
    r = Concat <axis = -1> (n, a)
    c = Mul(x, cos)
    s = Mul(r, sin)
    y = Add(c, s)
"""


@float_types
def test_rotary_embedding(dtype):
    feed = {
        "x": normal(2, 3, 7, 40, dtype=dtype),
        "cos": normal(7, 40, dtype=dtype),
        "sin": normal(2, 1, 7, 40, dtype=dtype),
    }
    weights = {"zero": ints(0), "half": ints(20), "end": ints(2**63 - 1), "last": ints(-1)}
    check(ROTARY, feed, weights, ["rotate"])
    check(ROTARY, feed, weights | {"half": ints(10)}, ["map", "concat", "map"])
    swapped = graph(ROTARY.replace("Neg(b)", "Neg(a)").replace("(n, a)", "(n, b)"), feed, weights)
    assert "rotate" not in str(sonnx_q.prepare(swapped).profile(feed))


@float_types
def test_rotary_embedding_of_neighbours(dtype):
    text = """
        a = Slice(x, zero, end, last, two)
        b = Slice(x, one, end, last, two)
        n = Neg(b)
        u = Unsqueeze(n, last)
        w = Unsqueeze(a, last)
        stacked = Concat <axis = -1> (u, w)
        r = Reshape(stacked, shape)
        c = Mul(x, cos)
        s = Mul(r, sin)
        y = Add(c, s)
    """
    feed = {name: normal(3, 7, 38, dtype=dtype, seed=i) for i, name in enumerate(("x", "cos", "sin"))}
    weights = {"zero": ints(0), "one": ints(1), "two": ints(2), "end": ints(99), "last": ints(-1)}
    check(text, feed, weights | {"shape": ints(3, 7, 38)}, ["rotate"])


@float_types
def test_rotary_embedding_with_tables_by_pair(dtype):
    text = """
        a, b = Split <axis = -1, num_outputs = 2> (x)
        ac = Mul(a, cos)
        bs = Mul(b, sin)
        bc = Mul(b, cos)
        as = Mul(sin, a)
        first = Sub(ac, bs)
        second = Add(as, bc)
        y = Concat <axis = -1> (first, second)
    """
    feed = {
        "x": normal(3, 7, 38, dtype=dtype),
        "cos": normal(7, 19, dtype=dtype),
        "sin": normal(19, dtype=dtype),
    }
    check(text, feed, kernels=["rotate"])
    assert "rotate" not in kernels_of(check(text.replace("Mul(sin, a)", "Mul(cos, a)"), feed), feed)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(2, 6, 5), (1, 6, 3, 7), (0, 6, 4)])
def test_group_normalization(dtype, shape):
    weights = {"gain": normal(6, dtype=dtype), "bias": normal(6, dtype=dtype, seed=1)}
    feed = {"x": normal(*shape, dtype=dtype)}
    check("y = GroupNormalization <num_groups = 2> (x, gain, bias)", feed, weights)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_instance_normalization_with_channels_last(isa, dtype):
    x = (normal(2, 40, 30, 19) + 5).astype(dtype).transpose(0, 3, 1, 2)
    check("y = InstanceNormalization (x, g, b)", {"x": x}, dict.fromkeys("gb", normal(19).astype(dtype)))


def test_a_norm_over_time_leaves_the_channels_last():
    x = normal(1, 50, 16).transpose(0, 2, 1)
    y = rows.normalize(-1, center=True, epsilon=1e-5)(x, np.float32(2))
    assert y.strides[1:] == x.strides[1:]
    assert_same(y, 2 * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5)))
