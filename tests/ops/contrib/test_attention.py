import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import Case, codes, normal, positive, table
from tests.ops.contrib import oracle
from tests.ops.contrib.oracle import check, check_error, errors, expected_of, halved, int32, with_weights
from tests.runtime.plans import python_steps

X, WEIGHT, BIAS = normal(2, 3, 16), normal(16, 48) / 4, normal(48)
KEY, VALUE = normal(2, 5, 16), normal(2, 5, 16, seed=1)
PAST = normal(2, 2, 4, 8), normal(2, 2, 4, 8, seed=1)
TRIANGLE = int32(np.tril(np.ones((2, 3, 3))))
# Two batches of two beams, with room for six tokens.
TOKEN = [normal(4, 1, 16, seed=i) for i in range(3)]
BUFFERS = normal(4, 2, 6, 8), normal(4, 2, 6, 8, seed=1)
BEAMS = int32(normal(2, 2, 6) > 0)


def ms(op_type, *inputs, **attributes):
    return oracle.ms(op_type, *inputs, num_heads=2, **attributes)


def projected(*inputs, **attributes):
    return ms("Attention", X, WEIGHT, BIAS, *inputs, **attributes)


def quantized(mask=None, *more, columns=(), **attributes):
    operands = codes(np.uint8, 2, 3, 16), codes(np.uint8, 16, 48), BIAS, np.float32(0.01)
    zeros = np.uint8(128), codes(np.uint8, *columns) // 8 + 112
    return ms("QAttention", *operands, positive(*columns) / 400, mask, *zeros, *more, **attributes)


def multi_head(*inputs, **attributes):
    return ms("MultiHeadAttention", *inputs, **attributes)


def one_token(*inputs, **attributes):
    return ms("DecoderMaskedMultiHeadAttention", *inputs, **attributes)


SHARING = {"past_present_share_buffer": 1, "outputs": 3}
CASES = (
    ms("Attention", X, WEIGHT, outputs=2, past_present_share_buffer=1),
    *(
        projected(int32(mask))
        for mask in (
            [3, 2],
            [3, 2, 1, 0],
            [3, 2, 2, 3, 6, 0, 3, 6],
            [[1, 0, 1], [0, 1, 1]],
            [[0], [1]],
            [[0]],
        )
    ),
    projected(TRIANGLE, mask_filter_value=-2.0, scale=0.2),
    projected(int32([7, 5, 1, 2]), np.stack(PAST), outputs=2, unidirectional=1),
    projected(None, None, normal(1, 2, 3, 3), qkv_hidden_sizes=[12, 12, 24]),
    quantized(int32([3, 1])),
    quantized(TRIANGLE, columns=(48,), mask_filter_value=-1.0, scale=0.1),
    quantized(None, np.stack(PAST), outputs=2, unidirectional=1),
    *(
        multi_head(X, KEY, VALUE, BIAS, int32(mask), normal(2, 1, 3, 5), mask_filter_value=-3.0)
        for mask in ([5, 2], [4, 2, 2, 3, 6, 0, 5, 10], normal(2, 5) > 0, normal(2, 3, 5) > 0)
    ),
    multi_head(X, KEY, normal(2, 5, 6), normal(38), outputs=3),
    multi_head(X, *PAST, BIAS, scale=0.3),
    multi_head(X, *PAST, unidirectional=1),
    multi_head(X, KEY, VALUE, unidirectional=1),
    multi_head(KEY, X, X * X, unidirectional=1),
    multi_head(X[:, :1], KEY, VALUE, unidirectional=1),
    multi_head(X, -X, X * X, None, None, None, *PAST, outputs=3, unidirectional=1),
    multi_head(X, KEY, VALUE, None, int32([8, 6]), None, *PAST, outputs=3, unidirectional=1),
    multi_head(*TOKEN, BIAS, None, None, *BUFFERS, int32([3]), outputs=3),
    multi_head(*TOKEN, BIAS, int32(normal(4, 4) > -1), None, *BUFFERS, int32([3]), BEAMS, outputs=3),
    multi_head(X, -X, X * X, None, None, None, *PAST, int32([1]), outputs=3, unidirectional=1),
    multi_head(TOKEN[0], *BUFFERS, None, None, None, None, None, int32([2]), BEAMS),
    one_token(TOKEN[0], *BUFFERS, int32(normal(4, 6) > 0), *[None] * 6, BIAS),
    one_token(*TOKEN, None, normal(4, 2, 1, 3), *BUFFERS, int32([2]), scale=0.2, **SHARING),
    one_token(*TOKEN, None, normal(1, 2, 1, 6), *BUFFERS, int32([5]), int32([2]), BEAMS, BIAS, **SHARING),
    Case("Attention", X, KEY[..., :8], VALUE, normal(3, 5) > -0.5, opset=23, q_num_heads=2, kv_num_heads=1),
)
WITH_SCORES = (
    multi_head(X, KEY, VALUE, None, int32([5, 2]), normal(1, 2, 3, 5), outputs=4),
    multi_head(X, -X, X * X, None, None, None, *PAST, outputs=4, unidirectional=1),
    one_token(
        *TOKEN, None, None, *BUFFERS, int32([3]), int32([2]), BEAMS, output_qk=1, **SHARING | {"outputs": 4}
    ),
)


@table(*CASES, *WITH_SCORES)
def test_matches_onnxruntime(case):
    check(case)


@table(*map(halved, (*CASES[::3], WITH_SCORES[0])))
def test_float16(case):
    check(case)


@table(*CASES)
def test_no_step_runs_in_python(case):
    is_int8 = case.op_type == "QAttention"  # whose kernel needs constant weights
    assert python_steps(*(with_weights(case, [0]) if is_int8 else case.model())) == []


def test_packed_inputs():
    """ONNX Runtime takes them only on a GPU."""
    parts = [X, -X, X * X]
    packed = np.stack([x.reshape(2, 3, 2, 8) for x in parts], 3)
    expected = expected_of(multi_head(*parts, BIAS))
    check(multi_head(packed, None, None, BIAS), expected)
    check(multi_head(X, packed[:, :, :, 1:], None, BIAS), expected)
    cache = None, None, *BUFFERS, int32([2])
    expected = expected_of(one_token(*TOKEN, *cache, **SHARING))
    check(one_token(np.concatenate(TOKEN, -1), None, None, *cache, **SHARING), expected)


def test_half_scores_do_not_overflow_inside_the_operator():
    x = np.full((1, 2, 16), 200, np.float16)
    np.testing.assert_array_equal(multi_head(x, x, x).run()[0], x, strict=True)


@table(
    projected(do_rotary=1),
    quantized(do_rotary=1),
    projected(int32(np.ones((2, 1, 4, 4)))),
    projected(None, np.stack(PAST), None, int32([1]), past_present_share_buffer=1, outputs=2),
)
def test_what_only_a_gpu_runs_is_refused(case):
    with pytest.raises(sonnx_q.UnsupportedError, match="not implemented"):
        case.run()


@errors(
    (projected(int32([3, 2, 1])), "a mask of rank 1 must have"),
    (projected(int32([3, -1])), "none below 0"),
    (projected(qkv_hidden_sizes=[24, 24]), "expected three sizes"),
    (multi_head(X), "expected 5"),
    (multi_head(X, X, X, None, None, None, PAST[0]), "must both be given"),
    (multi_head(*TOKEN, None, None, None, *BUFFERS, int32([6])), "no room"),
    (multi_head(*TOKEN, None, None, None, *BUFFERS, None, BEAMS), "needs past_sequence_length"),
    (multi_head(*TOKEN, None, None, None, *BUFFERS, int32([3]), BEAMS + 1), "names a beam"),
    (one_token(*TOKEN, None, None, *BUFFERS, int32([3])), "needs past_present_share_buffer"),
    (one_token(*TOKEN, None, None, *BUFFERS, int32([3]), int32([2]), **SHARING), "needs cache_indirection"),
)
def test_bad_input(case, message):
    check_error(case, message)
