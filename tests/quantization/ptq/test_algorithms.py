"""Each algorithm pays on data that it was not calibrated on."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import sonnx_q
from sonnx_q.quantization.ptq.ranges import RANGES, Coding
from sonnx_q.quantization.ptq.statistics import Histogram
from tests.networks import (
    error_of,
    images,
    mlp,
    network,
    normal,
    resnet,
    sentences,
    tokens,
    transformer_block,
)
from tests.support import run_onnxruntime


def gain(model, scheme, algorithm, data=tokens, plain="rtn", **options):
    """The error with an algorithm over the error without."""
    models = (sonnx_q.quantize(model, scheme, data(0), algorithm=a, **options) for a in (algorithm, plain))
    errors = [error_of(quantized, model, data(1, 2)) for quantized in models]
    return errors[0] / errors[1]


def test_gptq():
    assert gain(mlp(), "int4", "gptq") < 0.6
    assert gain(mlp(), "int8", "gptq", activations=False) < 0.6
    assert gain(resnet(), "int4", "gptq", images) < 0.6


def test_gptq_on_a_transposed_convolution():
    node = make_node("ConvTranspose", ["x", "w"], ["y"], strides=[1, 2], auto_pad="SAME_UPPER")
    assert (
        gain(
            network([node], images(0)[0]["x"], {"w": normal(0, 3, 8, 3, 6)}),
            "fp8",
            "gptq",
            images,
            activations=False,
        )
        < 0.8
    )


def test_awq():
    assert gain(mlp(1), "int4", "awq") < 0.8


def test_smoothquant():
    assert gain(transformer_block(), "int8", "smoothquant", sentences) < 0.7


def test_smoothing_folds_into_a_norm_and_renames_what_it_changes():
    quantized = sonnx_q.quantize(transformer_block(), "int8", sentences(0))
    (norm,) = (node for node in quantized.graph.node if node.op_type == "LayerNormalization")
    assert norm.output != ["normed"]
    assert [node.op_type for node in quantized.graph.node if norm.output[0] in node.input] == [
        "QuantizeLinear"
    ]


@pytest.mark.parametrize("op", ["Gemm", "Conv"])
def test_bias_correction_removes_the_mean_error(op):
    x, w = normal(0, 400, 32) + 3, normal(1, 32, 32)
    if op == "Conv":
        x, w = x[..., None], w[..., None]
    model = network([make_node(op, ["x", "w"], ["y"])], x, {"w": w})

    def mean_error(algorithm):
        quantized = sonnx_q.quantize(model, "int4", [{"x": x}], algorithm=algorithm)
        y, expected = (run_onnxruntime(each, {"x": x})[0] for each in (quantized, model))
        return np.abs((y - expected).mean(0)).max()

    assert mean_error("bias_correction") < 0.01 * mean_error("rtn")


def test_histograms_merge_exactly():
    a, b = normal(0, 500), normal(1, 300, scale=1e6)
    merged, whole = Histogram.of([a]) + Histogram.of([b]), Histogram.of([np.concatenate([a, b])])
    np.testing.assert_array_equal(merged.counts, whole.counts)
    assert (merged.low, merged.high) == (b.min(), b.max())


@pytest.mark.parametrize("element", [np.uint8, np.int8])
def test_ranges(element):
    x = np.random.default_rng(0).laplace(size=2_000_000).astype(np.float32)
    x[0] = 30
    coding = Coding(np.dtype(element), x.dtype)
    found = {name: method(Histogram.of([x]), coding) for name, method in RANGES.items()}
    assert found["minmax"] == (x.min(), 30)
    np.testing.assert_allclose(found["percentile"], np.quantile(x, [1e-5, 1 - 1e-5]), rtol=0.01)
    # Clipping a Laplace variable at c costs 2 exp(-c) + c^2 / (3 * 4^8), which is least at 9.9.
    np.testing.assert_allclose(found["mse"], [-9.9, 9.9], rtol=0.25)
    assert 5 < found["entropy"][1] < 15


@pytest.mark.parametrize("method", RANGES)
@pytest.mark.parametrize("scheme", ["int8", "fp8"])
@pytest.mark.parametrize("values", [[0], [-2.5], [0, 1], [-1, 0, 1]])
def test_ranges_keep_a_few_distinct_values(method, scheme, values):
    x = np.array(values * 8, np.float32).reshape(-1, 2)
    model = network([make_node("MatMul", ["x", "w"], ["y"])], x, {"w": np.eye(2, dtype=np.float32)})
    quantized = sonnx_q.quantize(model, scheme, [{"x": x}], algorithm=method)
    np.testing.assert_allclose(run_onnxruntime(quantized, {"x": x})[0], x, rtol=0.01)


def test_a_large_bias_on_tiny_weights_survives_int32():
    x, bias = normal(0, 20, 8), np.float32([50, -50])
    model = network(
        [make_node("Gemm", ["x", "w", "b"], ["y"])], x, {"w": normal(1, 8, 2, scale=1e-9), "b": bias}
    )
    quantized = sonnx_q.quantize(model, "int8", [{"x": x}])
    assert np.int32 in [numpy_helper.to_array(w).dtype for w in quantized.graph.initializer]
    np.testing.assert_allclose(run_onnxruntime(quantized, {"x": x})[0], np.tile(bias, (20, 1)), rtol=1e-5)
