import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import Case, codes, floats, normal, positive, table
from tests.ops.contrib.oracle import check, check_error, errors, expected_of, halved, int32, ms, with_weights
from tests.runtime.plans import python_steps
from tests.support import run_onnxruntime

X, SCALE, SHIFT = normal(2, 3, 8), positive(8), normal(8)
IDS, SEGMENTS = np.array([[1, 4, 2], [0, 3, 3]], np.int32), np.array([[0, 1, 1], [0, 0, 1]], np.int32)
TABLES = normal(5, 8), normal(4, 8), normal(2, 8)
STEP = np.float32(0.01)


def quantized_lstm(direction, scales=(), *more, batch=1, **attributes):
    count = 1 + (direction == "bidirectional")
    weights = codes(np.uint8, count, 8, 16), codes(np.uint8, count, 4, 16)
    steps = positive(count, *scales) * STEP, np.full((count, *scales), 120, np.uint8)
    inputs = normal(5, batch, 8), *weights, *more, *[None] * (5 - len(more)), *steps, *steps
    return ms("DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=4, direction=direction, **attributes)


def fused_gemm(activation, **parameters):
    attributes = {f"activation_{name}": number for name, number in parameters.items()}
    return ms(
        "FusedGemm",
        normal(3, 2),
        normal(3, 4),
        normal(2, 1),
        transA=1,
        alpha=0.7,
        beta=2.0,
        activation=activation,
        **attributes,
    )


STATES = normal(2, 3, 4), normal(2, 3, 4, seed=1)
LSTMS = (
    quantized_lstm("forward"),
    quantized_lstm("reverse", batch=2, clip=0.5, input_forget=1),
    quantized_lstm("bidirectional", (16,), normal(2, 32), int32([5]), normal(2, 1, 4), positive(2, 1, 4)),
    quantized_lstm("bidirectional", (), None, int32([2, 0, 3]), *STATES, normal(2, 12), batch=3),
    quantized_lstm(
        "bidirectional",
        activations=["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Affine"],
        activation_alpha=[0.3, 1.2, 0.1, 0.7],
        activation_beta=[0.4, 0.6, 0.2],
    ),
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
    *(fused_gemm(name) for name in ("Relu", "Sigmoid", "Tanh")),
    ms("FusedConv", normal(1, 4, 6), normal(2, 2, 2), group=2, dilations=[2], strides=[2], pads=[1, 0]),
    ms("FastGelu", X),
    ms("TransposeMatMul", X, X, transA=1, alpha=0.5),
    ms("FusedMatMul", X, X, transB=1, alpha=0.5),
    ms("FusedMatMul", normal(3, 2, 5, 4), normal(3, 2, 5, 6), transA=1, transBatchA=1, transBatchB=1),
    Case("SimplifiedLayerNormalization", X, SCALE, outputs=2, opset=14, epsilon=1e-3),
    Case("LayerNormalization", X, SCALE, SHIFT, opset=14),
    ms("SkipLayerNormalization", X, normal(3, 8), SCALE, SHIFT, normal(8, seed=1)),
    ms("SkipSimplifiedLayerNormalization", X, normal(1, 3, 8), SCALE, SHIFT, epsilon=1e-3),
    ms("EmbedLayerNormalization", IDS, SEGMENTS, *TABLES, SCALE, SHIFT, SEGMENTS, outputs=3),
    ms("EmbedLayerNormalization", IDS, None, *TABLES, SCALE, SHIFT, None, SEGMENTS[:1], outputs=3),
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
    ms(
        "QEmbedLayerNormalization",
        IDS,
        None,
        *(x if x is None else codes(np.int8, *x.shape) for x in (*TABLES[:2], None, SCALE, SHIFT, None)),
        *(None if i == 2 else STEP * (i + 1) for i in range(5)),
        *(None if i == 2 else np.int8(9 * i) for i in range(5)),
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


OTHERS = (
    fused_gemm("Softplus", alpha=9.0),
    fused_gemm("Softsign"),
    *(
        fused_gemm(name, alpha=0.3, beta=0.4, gamma=0.7)
        for name in (
            "Elu",
            "Celu",
            "Selu",
            "ThresholdedRelu",
            "HardSigmoid",
            "ScaledTanh",
            "ParametricSoftplus",
        )
    ),
    ms("FusedMatMul", normal(8), normal(4, 8), transA=1, transB=1),
    Case("SimplifiedLayerNormalization", X, positive(3, 8), outputs=2, opset=14, axis=1),
    Case("SimplifiedLayerNormalization", X.astype(float), SCALE.astype(float), outputs=2, opset=14),
    ms("SkipLayerNormalization", X[0], X[1], SCALE, None, SHIFT, outputs=4),
    ms("SkipSimplifiedLayerNormalization", X * 1e-6, X * 1e-6, SCALE, outputs=4),
    ms(
        "DynamicQuantizeMatMul",
        X,
        codes(np.uint8, 2, 8, 4),
        positive(2, 1, 4) * STEP,
        codes(np.uint8, 2, 1, 4),
    ),
    ms(
        "MatMulIntegerToFloat", codes(np.int8, 3, 8), codes(np.int8, 8, 4), positive(3, 1) * STEP, positive(4)
    ),
    ms("MatMulIntegerToFloat", codes(np.uint8, 8), codes(np.uint8, 8), floats(0.1), floats(0.01)),
)


@table(*LSTMS, *FUSED, *OTHERS)
def test_matches_onnxruntime(case):
    check(case)


@table(*(halved(case) for case in FUSED if case.op_type.startswith(("Embed", "S", "Fused", "MatMul"))))
def test_float16(case):
    check(case)


@table(
    ms("BiasGelu", X * 3, SHIFT),
    ms("FastGelu", X * 3, SHIFT),
    ms("QuickGelu", X * 3),
    fused_gemm("Sigmoid"),
    ms("FusedConv", normal(1, 2, 9) * 9, normal(3, 2, 2), None, normal(1, 3, 8) * 9, activation="Relu"),
    ms("SkipLayerNormalization", X, X * 0 + 2000, SCALE, SHIFT, normal(8, seed=1), outputs=4),
    ms("SkipSimplifiedLayerNormalization", X * 99 + 40000, X * 0 + 40000, SCALE, outputs=4),
    ms("EmbedLayerNormalization", IDS, SEGMENTS, TABLES[0] + 500, *TABLES[1:], SCALE, SHIFT, outputs=3),
)
def test_float16_is_rounded_once(case):
    """But for a near tie here and there, that is the float32 result of the same inputs, rounded."""
    narrow = halved(case)
    case.inputs = [x if x is None or x.dtype.kind != "f" else x.astype(np.float32) for x in narrow.inputs]
    for actual, wide in zip(narrow.run(), expected_of(case), strict=True):
        with np.errstate(over="ignore"):
            expected = wide.astype(actual.dtype)
        np.testing.assert_allclose(actual, expected, 2**-10, 3e-4)
        assert actual.dtype != np.float16 or np.mean(actual == expected) > 0.85


@errors(
    (ms("EmbedLayerNormalization", -IDS, SEGMENTS, *TABLES, SCALE, SHIFT), "input_ids has an entry below 0"),
    (
        ms("EmbedLayerNormalization", IDS, SEGMENTS, *TABLES[:2], None, SCALE, SHIFT),
        "needs segment_embedding",
    ),
    (ms("SkipLayerNormalization", X, None, SCALE), r"input 1 \(skip\) is required"),
    (ms("BiasGelu", X), r"input 1 \(bias\) is required"),
    (ms("Gelu", X, X), "it has 2 inputs; expected at most 1"),
    (fused_gemm("ScaledTanh", alpha=1.0), "needs an activation_alpha and an activation_beta"),
    (quantized_lstm("forward", (), None, int32([6])), "sequence_lens must be"),
    (quantized_lstm("forward", activations=["Tanh"]), "3 for each direction"),
)
def test_bad_input(case, message):
    check_error(case, message)


@table(*FUSED)
def test_no_step_runs_in_python(case):
    """All inputs but the first are weights, as they are in a model."""
    assert python_steps(*with_weights(case, [0])) == []


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_sum_comes_out_past_outputs_that_are_left_out(op_type):
    model, feed = ms(op_type, X, X * X, SCALE, outputs=4).model()
    model.graph.node[0].output[1:3] = "", ""
    del model.graph.output[1:3]
    np.testing.assert_allclose(sonnx_q.run_model(model, feed), run_onnxruntime(model, feed), 1e-5, 1e-6)
