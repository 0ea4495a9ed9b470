"""The attention kernel, against the formula in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sonnx_q
from sonnx_q import _native
from sonnx_q.formats.dtypes import FLOAT32
from sonnx_q.kernels.attention import attention
from tests.ops.cases import Case, ints, normal
from tests.runtime.plans import FLOAT_TYPES, assert_same, by_definition, python_steps

LOWEST = np.finfo(np.float32).min


def native(q, k, v, first, end, sink, *masks, softcap=0.0, empty_rows="nan"):
    options = {"masks": ["add"] * len(masks), "fills": [], "rounded": FLOAT32, "rounds": []}
    kernel = attention(scale=None, softcap=softcap, grouped=True, empty_rows=empty_rows, **options)
    return kernel(q, k, v, np.int64(first), np.int64(end), np.float32(sink), *masks)


def by_formula(q, k, v, first, end, sink, *masks, softcap=0.0):
    k, v = (np.repeat(x.astype(float), q.shape[1] // x.shape[1], 1) for x in (k, v))
    with np.errstate(all="ignore"):
        logits = q.astype(float) @ k.mT / np.sqrt(q.shape[-1])
        logits = softcap * np.tanh(logits / softcap) if softcap else logits
        keys = np.arange(k.shape[2])
        for mask in (*masks, np.where((keys >= first) & (keys < end), 0, -np.inf)):
            logits = logits + mask
        top = np.maximum(logits.max(-1, keepdims=True), sink)
        weights = np.exp(logits - top)
        return weights @ v / (weights.sum(-1, keepdims=True) + np.exp(sink - top))


def operands(queries, keys, heads=4, kv_heads=2, size=24, width=40, dtype=np.float32):
    shapes = (2, heads, queries, size), (2, kv_heads, keys, size), (2, kv_heads, keys, width)
    return [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def causal(queries, keys):
    return np.arange(keys - queries, keys)[:, None] + 1


def assert_close(actual, expected):
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_same(actual, expected.astype(actual.dtype))


@given(
    queries=st.sampled_from([1, 3, 8, 25, 101]),
    keys=st.sampled_from([1, 15, 128, 129, 300, 700]),
    heads=st.sampled_from([(1, 1), (6, 2), (3, 3)]),
    sizes=st.sampled_from([(64, 64), (5, 17), (80, 128)]),
    window=st.sampled_from([1, 40, 10**6]),
    sink=st.sampled_from([-np.inf, 2.0]),
    softcap=st.sampled_from([0.0, 1.5]),
    dtype=st.sampled_from(FLOAT_TYPES),
    target=st.sampled_from(_native.targets()),
)
def test_any_shape(queries, keys, heads, sizes, window, sink, softcap, dtype, target):
    end = causal(queries, keys)
    given = [
        *operands(queries, keys, *heads, *sizes, dtype),
        end - window,
        end,
        sink,
        normal(keys, dtype=dtype),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SONNX_Q_ISA", target)
        assert_close(native(*given, softcap=softcap), by_formula(*given, softcap=softcap))


@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e4, -20])
@pytest.mark.parametrize("side", ["left", "right"])
def test_masks_that_cover_whole_tiles(isa, low, side):
    """Only a mask that is low enough skips a tile. A row that it covers whole attends to all keys."""
    mask = np.zeros((60, 500), np.float32)
    mask[:, slice(300) if side == "left" else slice(150, None)] = low
    if low != -1e4:  # to which float32 would round the scores
        mask[7] = low
    given = [*operands(60, 500), 0, 500, -np.inf, mask]
    assert_close(native(*given), by_formula(*given))


def test_a_large_score_outweighs_a_finite_mask():
    q, k, v = operands(60, 500)
    k[:, :, 400] = 1e4 * np.sign(q[:, ::2, 0])
    given = [q, k, v, 0, 500, -np.inf, np.where(np.arange(500) < 128, 0, -1e4).astype(np.float32)]
    np.testing.assert_array_equal(native(*given)[:, ::2, 0], v[:, :, 400])


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [1, 2])
@pytest.mark.parametrize("queries", [1, 50])
def test_an_excluded_key_that_is_not_finite_counts_as_under_a_mask(isa, special, operand, queries):
    end = causal(queries, 400)
    given = [*operands(queries, 400), end - 30, end, -np.inf]
    given[operand][0, 1, 5, 3] = special
    expected = by_formula(*given)
    assert np.isnan(expected).any()
    assert_close(native(*given), expected)


def test_a_query_without_keys():
    given = [*operands(3, 200), 0, ints(9, 0, 200)[:, None], -np.inf]
    expected = by_formula(*given)
    assert_close(native(*given), expected)
    assert_close(native(*given, empty_rows="zero_if_masked"), np.nan_to_num(expected))


@pytest.mark.parametrize("queries", [1, 70])
def test_the_bits_depend_on_neither_threads_nor_vector_width(monkeypatch, queries):
    given, results = [*operands(queries, 900), 0, causal(queries, 900), 1.0], []
    for target in _native.targets():
        for threads in "1", "5":
            monkeypatch.setenv("SONNX_Q_ISA", target)
            monkeypatch.setenv("OMP_NUM_THREADS", threads)
            results.append(native(*given).tobytes())
    assert len(set(results)) == 1


def test_a_causal_mask_is_never_built():
    """For a window of two keys among 2**17, it would take 64 GB, and minutes to go through."""
    x = normal(1, 1, 2**17, 4)
    case = Case("Attention", x, x, x, opset=25, is_causal=1, left_window_size=1)
    [y] = case.run()
    last = x[:, :, -2:]
    assert_close(y[:, :, -1:], by_formula(last[:, :, 1:], last, last, 0, 2, -np.inf))


Q, K, V = operands(5, 9, width=24)
ONNX_CASES = [
    Case("Attention", Q, K, V, opset=23, is_causal=1, softcap=2.0),
    Case("Attention", Q, K, V, normal(5, 7) > 0, opset=24),
    Case("Attention", Q, K, V, normal(2, 1, 5, 18), K, V, opset=24, outputs=3, is_causal=1),
    Case("Attention", Q, K, V, None, None, None, ints(6, 9), opset=24, is_causal=1),
    Case("Attention", Q, K, V, opset=25, left_window_size=2, right_window_size=1),
    Case("Attention", Q, K, V, normal(5, 9), opset=24, outputs=4, qk_matmul_output_mode=3),
    Case("Attention", *(x.astype(np.float16) for x in (Q, K, V)), opset=23, is_causal=1),
    Case("Attention", Q[:, 0], K[:, 0, :, :12], V[:, 0, :, :12], opset=23, q_num_heads=2, kv_num_heads=1),
    Case("RotaryEmbedding", Q, normal(2, 5, 12), normal(2, 5, 12, seed=1), opset=23),
    Case(
        "RotaryEmbedding",
        Q,
        K[0, 0, :, :3],
        V[0, 0, :, :3],
        ints(*range(9), 0).reshape(2, 5),
        opset=23,
        interleaved=1,
        rotary_embedding_dim=6,
    ),
    Case("RMSNormalization", Q, normal(24), opset=23),
    Case("TensorScatter", K, K[:, :, :2], ints(8, 3), opset=24, mode="circular"),
]


@pytest.mark.parametrize("case", ONNX_CASES, ids=str)
def test_the_fused_operators_of_onnx_need_no_python(isa, case):
    model, feed = case.model()
    assert python_steps(model, feed) == []
    for actual, expected in zip(sonnx_q.run_model(model, feed), by_definition(model, feed), strict=True):
        assert_same(actual, expected)
