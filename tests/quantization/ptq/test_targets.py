"""Where Q/DQ goes, and what the runtimes make of it."""

import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.helper import make_node

import sonnx_q
from sonnx_q import _native
from tests.networks import (
    distance,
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
from tests.tools_support import nodes

sys.modules["openvino_telemetry"] = None  # keeps its usage reports off
NETWORKS = {"mlp": (mlp, tokens), "resnet": (resnet, images), "block": (transformer_block, sentences)}


def optimizing_session(model, path=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.intra_op_num_threads, options.log_severity_level, options.optimized_model_filepath = (
        1,
        3,
        str(path),
    )
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for level in (x for node in nodes(model) for x in node.attribute if x.name == "accuracy_level"):
        level.i = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run_openvino(model, feed):
    import openvino

    core = openvino.Core()
    config = {
        "INFERENCE_NUM_THREADS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    if "avx512" not in _native.targets():  # without VNNI its integer kernels saturate, so it must use floats
        config["LP_TRANSFORMS_MODE"] = False
    return core.compile_model(core.read_model(model.SerializeToString()), "CPU", config)(feed).to_tuple()


def quantized_values(model):
    return {node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize(
    ("target", "scheme"),
    [("onnxruntime", scheme) for scheme in ("int8", "fp8", "int4")]
    + [("openvino", scheme) for scheme in ("int8", "fp8", "int4", "nvfp4", "mxfp4")],
)
def test_the_target_computes_what_the_graph_says(target, scheme, name):
    build, data = NETWORKS[name]
    blocks = {"block_size": 16} if "4" in scheme else {}
    quantized = sonnx_q.quantize(build(), scheme, data(0, 2), target=target, **blocks)
    (feed,) = data(1, 1)
    found = (
        run_openvino(quantized, feed)
        if target == "openvino"
        else optimizing_session(quantized).run(None, feed)
    )
    # An activation near a tie may take either code, which is a small part of all that rounding costs.
    allowed = 1e-4 if blocks else error_of(quantized, build(), [feed]) / 2
    assert distance(found, sonnx_q.prepare(quantized, threads=1).run(feed)) < allowed


@pytest.mark.parametrize(
    ("name", "scheme", "fused"),
    [
        ("resnet", "int8", {"QLinearConv": 3, "QLinearAdd": 1, "QGemm": 1, "Relu": 0}),
        ("mlp", "int8", {"QGemm": 2}),
        ("block", "int4", {"MatMulNBits": 2}),
        ("block", "int8", {"MatMulIntegerToFloat": 2}),
    ],
)
def test_onnxruntime_fuses_every_layer(name, scheme, fused, tmp_path):
    build, data = NETWORKS[name]
    optimizing_session(sonnx_q.quantize(build(), scheme, data(0, 1)), tmp_path / "fused.onnx")
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert {op: counts[op] for op in fused} == fused


def test_a_residual_stream_and_the_outputs_stay_wide():
    assert quantized_values(sonnx_q.quantize(transformer_block(), "int8", sentences(0), algorithm="rtn")) == {
        "normed",
        "active",
    }


def test_batch_norm_is_folded_into_the_convolution():
    steps = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("BatchNormalization", ["a", "gain", "shift", "mean", "variance"], ["y"], epsilon=0.5),
    ]
    weights = {name: normal(i, 8) for i, name in enumerate(["gain", "shift", "mean"])}
    model = network(
        steps, images(0)[0]["x"], weights | {"variance": normal(4, 8) ** 2, "w": normal(5, 8, 3, 3, 3)}
    )
    quantized = sonnx_q.quantize(model, "int8", images(0))
    assert "BatchNormalization" not in [node.op_type for node in quantized.graph.node]
    assert error_of(quantized, model, images(0)) < 0.02


def test_tensorrt_gets_symmetric_inputs_and_float_biases():
    quantized = sonnx_q.quantize(resnet(), "int8", images(0), algorithm="rtn", target="tensorrt")
    stored = {w.name: numpy_helper.to_array(w) for w in quantized.graph.initializer}
    assert {w.dtype for w in stored.values()} == {np.dtype(np.int8), np.dtype(np.float32)}
    assert not any(stored[n.input[2]].any() for n in quantized.graph.node if n.op_type.endswith("Linear"))
    assert quantized_values(quantized) == {"x", "pooled", "inner_relu", "features"}
    assert error_of(quantized, resnet(), images(0)) < 0.03


def test_tensorrt_gets_positive_int4_scales_in_its_block_size():
    quantized = sonnx_q.quantize(mlp(1, 128), "int4", target="tensorrt")
    (scale,) = (numpy_helper.to_array(w) for w in quantized.graph.initializer if w.name == "w0_scale")
    assert scale.shape == (2, 128)
    assert (scale > 0).all()


def test_onnxruntime_takes_int4_activations():
    (feed,) = sentences(0, 1)
    quantized = sonnx_q.quantize(transformer_block(), "int4", activations=True, target="onnxruntime")
    expected = sonnx_q.prepare(quantized, threads=1).run(feed)
    assert len(quantized_values(quantized)) == 2
    assert distance(optimizing_session(quantized).run(None, feed), expected) < 0.01
