import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import Case, check_against_onnxruntime, codes, ints, normal, positive, table
from tests.runtime.plans import python_steps
from tests.support import model_of, run_onnxruntime

X, SCALE, SHIFT = normal(2, 3, 8), positive(8), normal(8)
IDS, SEGMENTS = np.array([[1, 4, 2], [0, 3, 3]], np.int32), np.array([[0, 1, 1], [0, 0, 1]], np.int32)
TABLES = normal(5, 8), normal(4, 8), normal(2, 8)
STEP = np.float32(0.01)


def ms(op_type, *inputs, **attributes):
    return Case(op_type, *inputs, domain="com.microsoft", **attributes)


def quantized_lstm(direction, scales, *more):
    count = 1 + (direction == "bidirectional")
    weights = codes(np.uint8, count, 8, 16), codes(np.uint8, count, 4, 16)
    steps = positive(count, *scales) * STEP, np.full((count, *scales), 120, np.uint8)
    inputs = normal(5, 1, 8), *weights, *more, *[None] * (5 - len(more)), *steps, *steps
    return ms("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, direction=direction)


LSTMS = (
    quantized_lstm("forward", ()),
    quantized_lstm("bidirectional", (16,), normal(2, 32), np.int32([5]), normal(2, 1, 4), positive(2, 1, 4)),
)
FUSED = (
    ms("Gelu", X),
    ms("BiasGelu", X, SHIFT),
    ms("FastGelu", X, SHIFT),
    ms("QuickGelu", X, alpha=1.5),
    ms(
        "FusedConv",
        normal(1, 2, 5, 5),
        normal(3, 2, 3, 3),
        normal(3),
        activation="Clip",
        activation_params=[0.0, 2.0],
    ),
    ms(
        "FusedConv",
        normal(1, 2, 5, 5),
        normal(3, 2, 1, 1),
        None,
        normal(1, 3, 5, 5),
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    ms(
        "FusedGemm",
        normal(2, 3),
        normal(4, 3),
        normal(4),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    ms("FusedMatMul", X, X, transB=1, alpha=0.5),
    ms("FusedMatMul", normal(3, 2, 5, 4), normal(3, 2, 5, 6), transA=1, transBatchA=1, transBatchB=1),
    Case("SimplifiedLayerNormalization", X, SCALE, outputs=2, opset=14, epsilon=1e-3),
    Case("LayerNormalization", X, SCALE, SHIFT, opset=14),
    ms("SkipLayerNormalization", X, normal(3, 8), SCALE, SHIFT, normal(8, seed=1)),
    ms("SkipSimplifiedLayerNormalization", X, normal(1, 3, 8), SCALE, SHIFT, epsilon=1e-3),
    ms("EmbedLayerNormalization", IDS, SEGMENTS, *TABLES, SCALE, SHIFT, SEGMENTS, outputs=3),
    ms("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, SCALE, SHIFT, None, SEGMENTS, outputs=2),
    ms(
        "QEmbedLayerNormalization",
        IDS,
        SEGMENTS,
        *(codes(np.uint8, *x.shape) for x in (*TABLES, SCALE, SHIFT)),
        SEGMENTS,
        *[STEP] * 5,
        *[np.uint8(120)] * 5,
        outputs=2,
    ),
    ms("DynamicQuantizeMatMul", X, codes(np.uint8, 8, 4), positive(4) * STEP, codes(np.uint8, 4), normal(4)),
    ms(
        "MatMulIntegerToFloat",
        codes(np.uint8, 3, 8),
        codes(np.uint8, 8, 4),
        STEP,
        STEP,
        np.uint8(3),
        np.uint8(99),
        normal(4),
    ),
)


@table(*LSTMS, *FUSED)
def test_matches_onnxruntime(case):
    check_against_onnxruntime(case)


@table(*FUSED)
def test_no_step_runs_in_python(case):
    """All inputs but the first are weights, as they are in a model."""
    model, weights = case.model()
    feed = {"x0": weights.pop("x0")}
    outputs = [y.name for y in model.graph.output]
    assert python_steps(model_of(model.graph.node, feed, outputs, weights, case.opset), feed) == []


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_sum_comes_out_past_outputs_that_are_left_out(op_type):
    model, feed = ms(op_type, X, X * X, SCALE, outputs=4).model()
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    np.testing.assert_allclose(sonnx_q.run_model(model, feed), run_onnxruntime(model, feed), 1e-5, 1e-6)


def n_bits(bits, k, *more):
    blocks = -(-k // 32)
    return ms(
        "MatMulNBits",
        normal(2, 3, k),
        codes(np.uint8, 5, blocks, 4 * bits),
        positive(5, blocks) * STEP,
        *more,
        K=k,
        N=5,
        bits=bits,
        block_size=32,
    )


@table(
    *(n_bits(bits, k) for bits in (2, 4, 8) for k in (64, 72)),
    n_bits(4, 72, codes(np.uint8, 5, 2), None, normal(5)),
    n_bits(8, 72, codes(np.uint8, 5, 3)),
    n_bits(4, 64, positive(5, 2) * 4),
    n_bits(4, 64, None, (np.arange(64) % 2).astype(np.int32)),
    *(
        ms(
            "GatherBlockQuantized",
            codes(np.uint8, 6, 6 * bits),
            ints([5, 0], [-1, 2]),
            positive(6, 3),
            *zeros,
            bits=bits,
            block_size=16,
        )
        for bits, zeros in [(4, ()), (8, ()), (4, [codes(np.uint8, 6, 2)])]
    ),
)
@pytest.mark.parametrize("stored", [True, False])
def test_narrow_weights(case, stored):
    model, feed = case.model()
    given = "x0" if case.op_type == "MatMulNBits" else "x1"
    weights = {name: feed.pop(name) for name in list(feed) if stored and name != given}
    model = model_of(model.graph.node, feed, ["y0"], weights)
    np.testing.assert_allclose(sonnx_q.run_model(model, feed)[0], run_onnxruntime(model, feed)[0], 1e-5, 1e-5)
    assert not stored or python_steps(model, feed) == []


def test_gather_from_an_int4_table_blocked_along_the_gathered_axis():
    weights = {"x0": (codes(np.int8, 40, 3) >> 4).astype(ml_dtypes.int4), "x2": positive(3, 3)}
    model, _ = ms(
        "GatherBlockQuantized", weights["x0"], ints(0), weights["x2"], quantize_axis=0, block_size=16
    ).model()
    feed = {"x1": ints(39, 0, 17)}
    model = model_of(model.graph.node, feed, ["y0"], weights)
    np.testing.assert_array_equal(sonnx_q.run_model(model, feed)[0], run_onnxruntime(model, feed)[0])


def test_a_weight_too_short_for_its_attributes_is_refused():
    case = n_bits(4, 64)
    case.attributes["N"] = 6
    with pytest.raises(sonnx_q.InvalidModelError, match="160 bytes"):
        case.run()
