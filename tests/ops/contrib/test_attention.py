import numpy as np
import pytest
from onnx import numpy_helper

import sonnx_q
from tests.ops.cases import Case, check_against_onnxruntime, codes, ints, normal, positive, table
from tests.runtime.plans import python_steps

X, WEIGHT, BIAS = normal(2, 3, 16), normal(16, 48) / 4, normal(48)
KEY, VALUE = normal(2, 5, 16), normal(2, 5, 16, seed=1)
COS, SIN = np.cos(normal(12, 8)), np.sin(normal(12, 8))


def int32(values):
    return np.array(values, np.int32)


def ms(op_type, *inputs, num_heads=2, **attributes):
    return Case(op_type, *inputs, domain="com.microsoft", num_heads=num_heads, **attributes)


CASES = (
    ms("Attention", X, WEIGHT, BIAS),
    *(
        ms("Attention", X, WEIGHT, BIAS, int32(mask))
        for mask in ([3, 2], [3, 2, 1, 0], [[1, 0, 1], [0, 1, 1]])
    ),
    ms("Attention", X, WEIGHT, BIAS, int32(np.tril(np.ones((2, 3, 3)))), mask_filter_value=-2.0, scale=0.2),
    ms("Attention", X, WEIGHT, BIAS, None, normal(2, 2, 2, 4, 8), outputs=2, unidirectional=1),
    ms("Attention", X, WEIGHT, BIAS, None, None, normal(1, 2, 3, 3), qkv_hidden_sizes=[12, 12, 24]),
    ms(
        "QAttention",
        codes(np.uint8, 2, 3, 16),
        codes(np.uint8, 16, 48),
        BIAS,
        np.float32(0.01),
        np.float32(0.004),
        int32([3, 1]),
        np.uint8(128),
        np.uint8(120),
    ),
    ms("MultiHeadAttention", X, KEY, VALUE, BIAS, int32([5, 2]), normal(2, 1, 3, 5)),
    ms("MultiHeadAttention", X, normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1), BIAS, scale=0.3),
    ms(
        "MultiHeadAttention",
        X,
        -X,
        X * X,
        None,
        None,
        None,
        normal(2, 2, 4, 8),
        positive(2, 2, 4, 8),
        outputs=3,
        unidirectional=1,
    ),
    ms("RotaryEmbedding", X, ints([0, 3, 1], [9, 2, 2]), COS[:, :4], SIN[:, :4], num_heads=0),
    ms("RotaryEmbedding", X, ints(4), COS[:, :2], SIN[:, :2], rotary_embedding_dim=4, interleaved=1),
    ms("RotaryEmbedding", normal(2, 2, 3, 16), ints(4), COS, SIN, num_heads=0),
    Case("Attention", X, KEY[..., :8], VALUE, normal(3, 5) > -0.5, opset=23, q_num_heads=2, kv_num_heads=1),
)


@table(*CASES)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@table(*CASES)
def test_sizes_need_not_be_known_before_the_run(case):
    model, feed = case.model()
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    np.testing.assert_allclose(sonnx_q.run_model(model, feed)[0], case.run()[0], 1e-5, 1e-5)


def test_half_scores_do_not_overflow_inside_the_operator():
    x = np.full((1, 2, 16), 200, np.float16)
    np.testing.assert_array_equal(ms("MultiHeadAttention", x, x, x).run()[0], x, strict=True)


@table(ms("Attention", X, WEIGHT, BIAS, do_rotary=1))
def test_what_is_not_implemented_is_refused(case):
    with pytest.raises(sonnx_q.UnsupportedError, match="not implemented"):
        case.run()


@table(*CASES)
def test_no_step_runs_in_python(case):
    model, feed = case.model()
    if case.op_type == "QAttention":  # the int8 kernel needs constant weights
        for name in feed.keys() & {"x1", "x7"}:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
    assert python_steps(model, feed) == []
