"""The spellings of attention that are raised to one node."""

import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import ints, normal
from tests.runtime.plans import FLOAT_TYPES, check, graph, kernels_of

float_types = pytest.mark.parametrize("dtype", FLOAT_TYPES)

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
    check(text, feed, weights, ["attention"])
    # A copy of keys that are repeated 2**29 times would not fit in memory.
    many = {"wide": ints(1, 1, 2**29, 33, 16), "merged": ints(2, 2**30, -1, 16)}
    no_query = feed | {"q": np.empty((2, 2**30, 0, 16), np.float32), "mask": np.zeros(33, np.float32)}
    assert sonnx_q.run_model(graph(text, no_query, weights | many), no_query)[0].shape == (2, 2**30, 0, 16)
    # The same nodes may repeat along the keys instead.
    feed |= {"q": feed["q"][:, :2], "mask": np.zeros(99, np.float32)}
    check(text, feed, weights | {"merged": ints(2, 2, -1, 16)}, ["attention"])


def test_a_row_that_is_all_masked():
    feed = heads(np.float32, 1, 2, 2, 3, 5, 8)
    feed["mask"][0, 0, 1] = -np.inf
    weights = {"root": np.float32(2), "zero": np.float32(0)}
    assert np.isnan(check(ATTENTION, feed, weights, ["attention"]).run(feed)[0][0, :, 1]).all()
    guarded = ATTENTION.replace(
        "y = MatMul(p, v)", "n = IsNaN(p) \n w = Where(n, zero, p) \n y = MatMul(w, v)"
    )
    assert not check(guarded, feed, weights, ["attention"]).run(feed)[0][0, :, 1].any()


SCORES = "t = Transpose <perm = [0, 1, 3, 2]> (k) \n s = MatMul(q, t) \n"
WEIGHTED = "\n p = Softmax(l) \n y = MatMul(p, v)"
MASKINGS = {
    "kept": "l = Where(keep, s, low)",
    "filled": "l = Where(keep, low, s)",
    "several": "a = Mul(s, c) \n b = Where(keep, a, low) \n d = Add(b, mask) \n"
    "e = Add(padding, d) \n l = Max(e, low)",
}


@float_types
@pytest.mark.parametrize("masking", MASKINGS)
def test_masks(isa, dtype, masking):
    feed = heads(dtype, 2, 3, 3, 40, 300, 24)
    feed |= {"keep": normal(40, 300) > 0, "padding": normal(2, 1, 1, 300, dtype=dtype)}
    check(SCORES + MASKINGS[masking] + WEIGHTED, feed, {"low": dtype(-6e4), "c": dtype(0.25)}, ["attention"])


def test_softcap_and_sinks():
    text = """
        a = Mul(s, c)
        b = Div(a, cap)
        h = Tanh(b)
        d = Mul(h, cap)
        m = Add(d, mask)
        j = Concat <axis = -1> (m, sinks)
        top = ReduceMax(j, last)
        l = Sub(j, top)
        all = Softmax(l)
        p = Slice(all, zero, last, last)
        y = MatMul(p, v)
    """
    feed = heads(np.float32, 2, 3, 3, 5, 200, 16) | {"sinks": normal(2, 3, 5, 1) + 3}
    weights = {"c": np.float32(0.5), "cap": np.float32(3), "last": ints(-1), "zero": ints(0)}
    check(SCORES + text, feed, weights, ["attention"])


def test_keys_that_are_given_transposed(isa):
    feed = {"q": normal(3, 30, 20), "t": normal(3, 20, 256), "v": normal(3, 256, 7)}
    check("l = MatMul(q, t)" + WEIGHTED, feed, kernels=["attention"])


def test_weights_that_are_read_elsewhere_are_computed():
    feed = heads(np.float32, 1, 2, 2, 3, 5, 8)
    rep = check(SCORES + "l = Add(s, mask)" + WEIGHTED, feed, outputs=("y", "p"))
    assert "attention" not in kernels_of(rep, feed)


def test_heads_that_do_not_agree_are_an_error():
    feed = heads(np.float32, 1, 4, 2, 3, 5, 8)
    rep = sonnx_q.prepare(graph(ATTENTION, feed, {"root": np.float32(2)}, dynamic=True))
    with pytest.raises(sonnx_q.InputError, match="MatMul node"):
        rep.run(feed)


def test_the_profile_names_every_node_of_the_spelling():
    feed = heads(np.float32, 1, 2, 2, 3, 5, 8)
    [step] = sonnx_q.prepare(graph(ATTENTION, feed, {"root": np.float32(2)})).profile(feed)
    assert sorted(name.split()[0] for name in step.nodes) == [
        "Add",
        "Div",
        "MatMul",
        "MatMul",
        "Softmax",
        "Transpose",
    ]


@pytest.mark.parametrize(("apart", "is_raised"), [((2, 3, 4, 6), True), ((2, 3, 6, 4), False)])
def test_a_mask_between_reshapes(apart, is_raised):
    text = """
        s = MatMul(q, t)
        a = Reshape(s, apart)
        m = Add(a, mask)
        l = Reshape(m, merged)
    """
    feed = {
        "q": normal(6, 4, 8),
        "t": normal(6, 8, 6),
        "v": normal(6, 6, 5),
        "mask": normal(2, 1, *apart[2:]),
    }
    rep = check(text + WEIGHTED, feed, {"apart": ints(*apart), "merged": ints(6, 4, 6)})
    assert ("attention" in kernels_of(rep, feed)) == is_raised


@float_types
def test_rows_of_weights_that_are_set_to_zero(dtype):
    """The function body of ONNX's Attention does so for rows that are all masked."""
    feed = heads(dtype, 2, 2, 2, 4, 9, 8) | {"rows": np.array([[True], [False], [True], [False]])}
    feed["mask"][0, 0, :2], feed["v"][1, 0, 3, 2] = -np.inf, np.inf
    text = ATTENTION.replace("y = MatMul(p, v)", "w = Where(rows, zero, p) \n y = MatMul(w, v)")
    [y] = check(text, feed, {"root": dtype(2), "zero": dtype(0)}, ["attention", "map", "map"]).run(feed)
    assert not y[0, :, 0].any()
    assert np.isnan(y[0, :, 1]).all()
    assert np.isnan(y[1, 0, 0, 2])


def test_a_cast_like_does_not_count_as_a_reader():
    text = ATTENTION.replace("scaled = Div(s, root)", "like = CastLike(root, s) \n scaled = Div(s, like)")
    check(text, heads(np.float32, 1, 2, 2, 3, 5, 8), {"root": np.int64(2)}, ["attention"])
