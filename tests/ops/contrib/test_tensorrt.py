"""Expected values follow ModelOpt's formulas, rounded by ml_dtypes."""

import numpy as np
import pytest
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, int4
from onnx import TensorProto, helper

import sonnx_q
from tests.ops.cases import normal
from tests.support import model_of

X = normal(4, 64) * np.float32([[1], [30], [0], [0.01]])


def trt(op_type, inputs, outputs, domain="trt", **attributes):
    return helper.make_node(op_type, inputs.split(), outputs.split(), domain=domain, **attributes)


def run(nodes, x=X, **weights):
    return sonnx_q.run_model(model_of(nodes, {"x": x}, weights=weights, opset=20), [x])["y"]


def rounded(x, dtype, top):
    return x.clip(-top, top).astype(dtype).astype(np.float32)


def peaks(size):
    return np.abs(X).reshape(4, -1, size).max(-1).repeat(size, -1)


def nvfp4(steps):
    return rounded(X / np.where(steps == 0, 1, steps), float4_e2m1fn, 6) * steps


@pytest.mark.parametrize("axis", [-1, 1, 0, -2])
@pytest.mark.parametrize("domain", ["trt", ""])
def test_fp4_activations(axis, domain):
    scale = np.float32(0.02)  # so that the largest blocks saturate
    nodes = [
        trt("TRT_FP4DynamicQuantize", "x g", "q s", axis=axis, block_size=16, scale_type=17),
        trt("DequantizeLinear", "s g", "steps", domain),
        trt("DequantizeLinear", "q steps", "y", domain, axis=axis, block_size=16),
    ]
    y = run(nodes, g=scale) if axis % 2 else run(nodes, X.T, g=scale).T
    np.testing.assert_array_equal(y, nvfp4(rounded(peaks(16) / (6 * scale), float8_e4m3fn, 448) * scale))


def test_fp4_marker_stands_for_the_compressed_weight():
    scale = np.abs(X).max() / np.float32(2688)
    steps = rounded((peaks(16) / (6 * scale)).clip(2**-9), float8_e4m3fn, 448) * scale
    np.testing.assert_array_equal(run([trt("TRT_FP4QDQ", "w", "y", block_size=16)], w=X), nvfp4(steps))


def test_fp8_pair_whose_middle_is_declared_uint8():
    scale = np.float32(0.1)
    nodes = [trt("TRT_FP8QuantizeLinear", "x s", "q"), trt("TRT_FP8DequantizeLinear", "q s", "y")]
    model = model_of(nodes, {"x": X}, weights={"s": scale}, opset=20)
    model.graph.value_info.append(helper.make_tensor_value_info("q", TensorProto.UINT8, X.shape))
    expected = rounded(X / scale, float8_e4m3fn, 448)
    np.testing.assert_array_equal(sonnx_q.run_model(model, [X])["y"], expected * scale)
    stored = expected.astype(float8_e4m3fn).view(np.uint8)
    np.testing.assert_array_equal(run(nodes[1:], q=stored, s=scale), expected * scale)


def test_mxfp8_activations_and_weights_before_and_after_compression():
    exponents = np.ceil(np.log2((peaks(32) / 448).astype(np.float64).clip(2.0**-127)))
    steps = np.exp2(exponents).astype(np.float32)
    q = rounded(X / steps, float8_e4m3fn, 448)
    decode = trt("TRT_MXFP8DequantizeLinear", "q e", "y", axis=-1, block_size=32, output_dtype=1)
    np.testing.assert_array_equal(run([trt("TRT_MXFP8DynamicQuantize", "x", "q e"), decode]), q * steps)
    np.testing.assert_array_equal(run([decode], q=X, e=np.float32(1)), q * steps)
    stored = (exponents[:, ::32] + 127).astype(np.uint8)
    np.testing.assert_array_equal(run([decode], q=q.astype(float8_e4m3fn), e=stored), q * steps)


@pytest.mark.parametrize("domain", ["trt", ""])
def test_int4_pair(domain):
    scale = np.full((4, 2), 0.25, np.float32)
    nodes = [
        trt("TRT_INT4QuantizeLinear", "x s z", "q", domain, axis=1, block_size=32),
        trt("TRT_INT4DequantizeLinear", "q s z", "y", domain, axis=1, block_size=32),
    ]
    np.testing.assert_array_equal(
        run(nodes, s=scale, z=np.zeros((4, 2), int4)), np.rint(X * 4).clip(-8, 7) / 4
    )


def test_int4_marker_on_a_float_weight():
    scale = np.float32([[0.25], [8], [1], [0.004]])
    y = run([trt("DequantizeLinear", "w s", "y", axis=0, block_size=64)], w=X, s=scale)
    np.testing.assert_array_equal(y, np.rint(X / scale).clip(-8, 7) * scale)
