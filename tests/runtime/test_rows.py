import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import ints, normal
from tests.runtime.plans import FLOAT_TYPES, check, graph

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


@float_types
@pytest.mark.parametrize(("axis", "row"), [(-1, (67,)), (1, (5, 67)), (1, (1, 67))])
def test_norms(dtype, axis, row):
    feed, weights = (
        {"x": normal(3, 5, 67, dtype=dtype) + 3},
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


ATTENTION = """
    t = Transpose <perm = [0, 1, 3, 2]> (k)
    s = MatMul(q, t)
    scaled = Div(s, root)
    masked = Add(mask, scaled)
    p = Softmax(masked)
    y = MatMul(p, v)
"""


def heads(dtype, batch, count, shared, rows, keys, depth):
    mask = np.where(normal(batch, 1, rows, keys) > 1, -np.inf, 0).astype(dtype)
    mask[..., 0] = 0
    k, v = (normal(batch, shared, keys, depth, dtype=dtype, seed=seed) for seed in (1, 2))
    return {"q": normal(batch, count, rows, depth, dtype=dtype), "k": k, "v": v, "mask": mask}


@float_types
@pytest.mark.parametrize(
    "sizes", [(1, 3, 3, 1, 130, 64), (2, 4, 1, 50, 50, 20), (1, 1, 1, 70, 5, 80), (1, 2, 2, 0, 4, 8)]
)
def test_attention(dtype, sizes):
    check(ATTENTION, heads(dtype, *sizes), {"root": dtype(8)}, ["attention"])


def test_attention_rounds_only_where_its_graph_does():
    """Scores of 90,000 overflow float16, unless they are widened before they are scaled."""
    feed = heads(np.float16, 1, 2, 2, 3, 5, 4)
    feed |= {
        "q": np.full_like(feed["q"], 15),
        "k": np.full_like(feed["k"], 15),
        "mask": feed["mask"].astype(np.float32),
    }
    text = ATTENTION.replace("y = MatMul(p, v)", "h = Cast <to = 10> (p) \n y = MatMul(h, v)")
    early = text.replace("scaled = Div(s, root)", "w = Cast <to = 1> (s) \n scaled = Div(w, root)")
    late = text.replace("scaled = Div(s, root)", "w = Div(s, root) \n scaled = Cast <to = 1> (w)")
    assert np.isfinite(check(early, feed, {"root": np.float32(0.01)}, ["attention"]).run(feed)[0]).all()
    assert np.isnan(check(late, feed, {"root": np.float16(0.01)}, ["attention"]).run(feed)[0]).all()


REPEAT = """
    {0}5 = Unsqueeze({0}0, two)
    {0}e = Expand({0}5, wide)
    {0} = Reshape({0}e, merged)
"""


@pytest.mark.parametrize("rows", [1, 30])
def test_grouped_heads_are_not_copied(rows):
    feed = heads(np.float32, 2, 6, 2, rows, 33, 16)
    feed["k0"], feed["v0"] = feed.pop("k"), feed.pop("v")
    weights = {
        "root": np.float32(4),
        "two": ints(2),
        "wide": ints(1, 1, 3, 33, 16),
        "merged": ints(2, 6, -1, 16),
    }
    text = REPEAT.format("k") + REPEAT.format("v") + ATTENTION
    assert len(check(text, feed, weights, ["attention"]).profile(feed)) == 1
    # The same nodes may repeat along the keys instead.
    feed |= {"q": feed["q"][:, :2], "mask": np.zeros(99, np.float32)}
    check(text, feed, weights | {"merged": ints(2, 2, -1, 16)}, ["python"])


def test_a_row_that_is_all_masked():
    feed = heads(np.float32, 1, 2, 2, 3, 5, 8)
    feed["mask"][0, 0, 1] = -np.inf
    weights = {"root": np.float32(2), "zero": np.float32(0)}
    assert np.isnan(check(ATTENTION, feed, weights, ["attention"]).run(feed)[0][0, :, 1]).all()
    guarded = ATTENTION.replace(
        "y = MatMul(p, v)", "n = IsNaN(p) \n w = Where(n, zero, p) \n y = MatMul(w, v)"
    )
    assert not check(guarded, feed, weights, ["attention"]).run(feed)[0][0, :, 1].any()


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
