"""Each scheme on each kind of layer gives a valid model that is close to the original."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

import sonnx_q
from tests.networks import distance, error_of, mlp, network, normal, tokens
from tests.support import model_of, needs_onnx_1_24, run_onnxruntime

# Rounding a Gaussian weight to b bits costs about 2^-b times its peak-to-RMS ratio over sqrt(3).
BOUNDS = {"int8": 0.025, "fp8": 0.06, "int4": 0.13, "nvfp4": 0.13, "mxfp4": 0.16}
ELEMENTS = {
    "int8": "INT8",
    "fp8": "FLOAT8E4M3FN",
    "int4": "INT4",
    "nvfp4": "FLOAT4E2M1",
    "mxfp4": "FLOAT4E2M1",
}
LAYERS = {
    "MatMul": ("MatMul", "xw", (3, 20, 40), (40, 12), {}),
    "MatMul by a vector": ("MatMul", "xw", (40,), (40, 96), {}),
    "MatMul, weight first": ("MatMul", "wx", (3, 40, 20), (12, 40), {}),
    "batched MatMul": ("MatMul", "xw", (3, 20, 40), (3, 40, 12), {}),
    "Gemm": ("Gemm", "xwb", (60, 40), (12, 40), {"transB": 1}),
    "scaled Gemm": ("Gemm", "xwb", (40, 60), (40, 12), {"transA": 1, "alpha": 0.5, "beta": 2.0}),
    "Gemm, weight first": ("Gemm", "wx", (60, 40), (40, 12), {"transA": 1, "transB": 1}),
    "Conv": ("Conv", "xwb", (2, 36, 7, 7), (12, 36, 2, 3), {"pads": [1, 0, 1, 2], "strides": [2, 1]}),
    "grouped Conv": ("Conv", "xw", (2, 16, 30), (12, 8, 3), {"group": 2, "dilations": [2]}),
    "ConvTranspose": ("ConvTranspose", "xwb", (2, 36, 9), (36, 12, 3), {"strides": [2], "pads": [1, 0]}),
    "grouped ConvTranspose": ("ConvTranspose", "xwb", (2, 16, 9), (16, 6, 3), {"group": 2}),
}


def run_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def run_ours(model, feed):
    return sonnx_q.prepare(model, threads=1).run(feed)


def narrow_sizes(model, scheme):
    stored = [w for w in model.graph.initializer if w.data_type == getattr(TensorProto, ELEMENTS[scheme])]
    return [np.prod(w.dims) for w in stored if len(w.dims) > 1]


@pytest.mark.parametrize("scheme", BOUNDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_kind_of_layer(layer, scheme):
    op, inputs, x, w, attributes = LAYERS[layer]
    weights = {name: normal(1, *shape) for name, shape in {"w": w, "b": (12,)}.items() if name in inputs}
    model = network([make_node(op, list(inputs), ["y"], **attributes)], normal(0, *x), weights, ())
    feeds = [{"x": normal(seed, *x)} for seed in range(4)]
    quantized = sonnx_q.quantize(model, scheme, feeds)
    onnx.checker.check_model(quantized, full_check=True)
    assert narrow_sizes(quantized, scheme) == [np.prod(w)]
    assert "w" not in [w.name for w in quantized.graph.initializer]
    run = run_ours if "fp4" in scheme else run_onnxruntime
    assert 0 < error_of(quantized, model, feeds[:2], run) < BOUNDS[scheme]


@pytest.mark.parametrize(
    "scheme", [pytest.param(x, marks=[needs_onnx_1_24] * (x == "mxfp4")) for x in BOUNDS]
)
def test_weights_alone_need_no_calibration_and_beat_plain_rounding(scheme):
    w, x = normal(0, 64, 48), np.eye(64, dtype=np.float32)
    model = network([make_node("MatMul", ["x", "w"], ["y"])], x, {"w": w})
    quantized = sonnx_q.quantize(model, scheme, activations=False)
    assert "QuantizeLinear" not in [node.op_type for node in quantized.graph.node]
    row = sonnx_q.formats.table.FORMATS[scheme]
    plain = row.encode(w, 0 if row.block_size else 1).decode()
    assert distance(run_reference(quantized, {"x": x}), [w]) <= distance([plain], [w])


@pytest.mark.parametrize(
    ("scheme", "target"),
    [
        ("int4", None),
        ("nvfp4", None),
        pytest.param("mxfp4", None, marks=needs_onnx_1_24),
        ("nvfp4", "tensorrt"),
    ],
)
def test_four_bit_activations(scheme, target):
    x, feeds = (
        np.eye(64, dtype=np.float32),
        [{"x": normal(0, 5, 64) * (np.arange(5) > 0)[:, None].astype("f")}],
    )
    model = network([make_node("MatMul", ["x", "w"], ["y"])], x, {"w": x * 6})
    quantized = sonnx_q.quantize(model, scheme, feeds, algorithm="rtn", activations=True, target=target)
    onnx.checker.check_model(quantized, full_check=True)
    assert {node.domain for node in quantized.graph.node} == ({"", "trt"} if target else {""})
    y = (run_ours if target else run_reference)(quantized, feeds[0])[0]
    assert 0.03 < distance([y], [feeds[0]["x"] * 6]) < 0.15
    assert not y[0].any()
    assert max(len(set(block)) for block in y.reshape(-1, 16)) <= 15


@pytest.mark.parametrize("scheme", BOUNDS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_models(scheme, dtype):
    w, x = normal(0, 64, 32).astype(dtype), normal(1, 200, 64).astype(dtype)
    model = network([make_node("MatMul", ["x", "w"], ["y"])], x, {"w": w}, opset=13)
    quantized = sonnx_q.quantize(model, scheme, [{"x": x}])
    onnx.checker.check_model(quantized, full_check=True)
    (y,) = run_ours(quantized, {"x": x})
    assert y.dtype == dtype
    assert distance([y], [x.astype(float) @ w.astype(float)]) < BOUNDS[scheme]


@pytest.mark.parametrize("scheme", ["int8", "int4"])
def test_a_shared_weight_is_stored_once(scheme):
    nodes = [
        make_node("MatMul", ["x", "w"], ["a"]),
        make_node("Transpose", ["w"], ["turned"]),
        make_node("Tanh", ["a"], ["b"]),
        make_node("Gemm", ["b", "turned"], ["y"], transB=1),
    ]
    model = network(nodes, normal(0, 1, 64), {"w": normal(1, 64, 64, scale=0.02)})
    quantized = sonnx_q.quantize(model, scheme, tokens(0, outliers=False))
    assert narrow_sizes(quantized, scheme) == [64 * 64]
    assert error_of(quantized, model, tokens(1, outliers=False)) < BOUNDS[scheme]


@pytest.mark.parametrize("embeddings", [False, True])
def test_an_embedding_table_tied_to_the_head(embeddings):
    nodes = [
        make_node("Gather", ["table", "x"], ["rows"]),
        make_node("Transpose", ["table"], ["head"]),
        make_node("MatMul", ["rows", "head"], ["y"]),
    ]
    feeds = [{"x": np.arange(50)}]
    model = network(nodes, feeds[0]["x"], {"table": normal(0, 50, 64)})
    quantized = sonnx_q.quantize(model, "int4", feeds, embeddings=embeddings, block_size=16)
    assert narrow_sizes(quantized, "int4") == [50 * 64]
    floats = [np.prod(w.dims) for w in quantized.graph.initializer if w.data_type == TensorProto.FLOAT]
    assert 50 * 4 in floats
    assert (50 * 64 in floats) != embeddings
    assert error_of(quantized, model, feeds) < BOUNDS["int4"]


def test_weights_in_constant_nodes_functions_and_branches():
    w, x = normal(0, 32, 32), normal(1, 40, 32)
    result = [helper.make_tensor_value_info("z", TensorProto.FLOAT, [40, 32])]
    branch = helper.make_graph([make_node("MatMul", ["a", "v"], ["z"])], "branch", [], result)
    nodes = [
        make_node("Constant", [], ["w"], value=numpy_helper.from_array(w)),
        make_node("Dense", ["x", "w"], ["a"], domain="local"),
        make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch),
    ]
    feed = {"x": x, "flag": np.array(True)}
    model = model_of(nodes, feed, weights={"v": w.T})
    body = [make_node("MatMul", ["p", "q"], ["r"])]
    model.functions.append(
        helper.make_function("local", "Dense", "pq", "r", body, [helper.make_opsetid("", 21)])
    )
    quantized = sonnx_q.quantize(model, "int8", [feed])
    onnx.checker.check_model(quantized, full_check=True)
    assert narrow_sizes(quantized, "int8") == [32 * 32] * 2
    assert distance(run_onnxruntime(quantized, feed), [x @ w @ w.T]) < BOUNDS["int8"]


@pytest.mark.parametrize("scheme", BOUNDS)
def test_zero_weights_and_silent_inputs(scheme):
    x = np.zeros((4, 32), np.float32)
    model = network([make_node("Gemm", ["x", "w", "b"], ["y"])], x, {"w": x.T, "b": normal(0, 4) * 100})
    (y,) = run_ours(sonnx_q.quantize(model, scheme, [{"x": x}]), {"x": x})
    assert distance([y[0]], [normal(0, 4) * 100]) < 0.01


def test_an_old_model_from_a_file_and_the_callers_copy_is_untouched(tmp_path):
    model = mlp(opset=9)
    before = model.SerializeToString()
    onnx.save(model, tmp_path / "model.onnx")
    quantized = sonnx_q.quantize(model, "int4", tokens(0))
    assert model.SerializeToString() == before
    assert sonnx_q.quantize(tmp_path / "model.onnx", "int4", tokens(0)) == quantized
    assert error_of(quantized, model, tokens(1)) < BOUNDS["int4"]
    assert json.loads(quantized.metadata_props[0].value)["scheme"] == "int4"


@pytest.mark.parametrize("pattern", ["product1_node", "w1", "product1", "*1_node"])
def test_exclude(pattern):
    quantized = sonnx_q.quantize(mlp(), "int8", tokens(0), exclude=[pattern])
    assert narrow_sizes(quantized, "int8") == [64 * 64]
    assert [n.input for n in quantized.graph.node if n.name == "product1_node"] == [["relu0", "w1"]]
