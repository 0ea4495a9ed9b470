"""The operators that a target gets in place of Q/DQ compute the same, by its fast kernels."""

from collections import Counter

import numpy as np
import onnx
import pytest

import sonnx_q
from tests.networks import distance
from tests.quantization.ptq.test_targets import optimizing_session, run_openvino
from tests.tools_support import nodes, normal, parsed


def tied(k, dtype=np.float32):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f"""g(int64[n] x) => ({kind}[n, 50] y) {{
        rows = Gather(table, x)  head = Transpose(table)  y = MatMul(rows, head)
    }}"""
    return parsed(text, table=normal(50, k, dtype=dtype)), {"x": np.array([3, 49, -2])}


def merged():
    text = """g(float[n, 64] x, bool[1] c) => (float[n, 24] y) {
        y = If(c) <then_branch = t() => (float[n, 24] p) { p = MatMul(x, w) },
                   else_branch = e() => (float[n, 24] q) { r = Relu(x)  q = MatMul(r, w) }>
    }"""
    return parsed(text, w=normal(64, 24)), {"x": normal(3, 64, seed=1), "c": np.array([False])}


def gemm():
    text = """g(float[64, n] x) => (float[n, 24] y) {
        y = Gemm<alpha = 0.5, beta = 3.0, transA = 1, transB = 1>(x, w, b)
    }"""
    return parsed(text, w=normal(24, 64), b=normal(1, 24)), {"x": normal(64, 3, seed=1)}


def batched():
    model = parsed("g(float[2, n, 40] x) => (float[2, n, 8] y) { y = MatMul(x, w) }", w=normal(2, 40, 8))
    return model, {"x": normal(2, 3, 40, seed=1)}


def convolution():
    text = "g(float[1, 40, 5] x) => (float[1, 8, 5] y) { y = Conv<pads = [1, 1]>(x, w, b) }"
    return parsed(text, w=normal(8, 40, 3), b=normal(8)), {"x": normal(1, 40, 5, seed=1)}


MODELS = {
    "tied": tied(64),
    "ragged": tied(40),
    "half": tied(64, np.float16),
    "merged": merged(),
    "gemm": gemm(),
    "batched": batched(),
    "convolution": convolution(),
}


def in_onnxruntime(model, feed, tmp_path):
    """The outputs, and the operators that remain after its fusions."""
    found = optimizing_session(model, tmp_path / "fused.onnx").run(None, feed)
    return found, Counter(node.op_type for node in nodes(onnx.load(tmp_path / "fused.onnx")))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_onnxruntime_dequantizes_no_weight_in_a_run(name, scheme, tmp_path):
    model, feed = MODELS[name]
    options = {"activations": False, "embeddings": True}
    plain = sonnx_q.quantize(model, scheme, **options)
    lowered = sonnx_q.quantize(model, scheme, target="onnxruntime", **options)
    onnx.checker.check_model(lowered, full_check=True)
    found, operators = in_onnxruntime(lowered, feed, tmp_path)
    assert not operators["DequantizeLinear"]
    assert bool(operators["MatMulNBits"]) == (scheme != "fp8" and name not in ("batched", "convolution"))
    expected, allowed = sonnx_q.prepare(plain).run(feed), 2e-3 if name == "half" else 1e-5
    assert distance(found, expected) < allowed
    assert distance(sonnx_q.prepare(lowered).run(feed), expected) < allowed
    assert sum(np.prod(w.dims) >= 300 for w in lowered.graph.initializer) == 1


@pytest.mark.parametrize("name", ["tied", "merged", "batched"])
def test_onnxruntime_runs_static_int8(name, tmp_path):
    model, feed = MODELS[name]
    small = sonnx_q.quantize(model, "int8", feed, embeddings=True, target="onnxruntime")
    found, operators = in_onnxruntime(small, feed, tmp_path)
    assert distance(found, sonnx_q.prepare(model).run(feed)) < 0.03
    assert name == "merged" or not operators["DequantizeLinear"]


def test_a_gelu_between_integer_convolutions_is_one_node(tmp_path):
    text = """g(float[1, 8, 5] x) => (float[1, 8, 5] y) {
        half = Constant<value = float {0.5}>()  c = Conv(x, w)  d = Div(c, root)  e = Erf(d)
        a = Add(e, one)  m = Mul(c, a)  active = Mul(m, half)  y = Conv(active, v)
    }"""
    numbers = {"root": np.sqrt(np.float32(2)), "one": np.float32(1)}
    model = parsed(text, 13, w=normal(8, 8, 1), v=normal(8, 8, 1, seed=1), **numbers)
    feed = {"x": normal(1, 8, 5, seed=2)}
    small = sonnx_q.quantize(model, "int8", feed, target="onnxruntime")
    found, operators = in_onnxruntime(small, feed, tmp_path)
    assert (operators["QLinearConv"], operators["Gelu"], operators["Erf"]) == (1, 1, 0)
    assert distance(found, sonnx_q.prepare(model).run(feed)) < 0.03


@pytest.mark.parametrize("name", [name for name in MODELS if name != "batched"])
@pytest.mark.parametrize("target", [None, "onnxruntime", "openvino"])
def test_the_dynamic_form_needs_no_calibration(name, target, tmp_path):
    model, feed = MODELS[name]
    small = sonnx_q.quantize(model, "int8", activations="dynamic", target=target)
    onnx.checker.check_model(small, full_check=True)
    found = run_openvino(small, feed) if target == "openvino" else in_onnxruntime(small, feed, tmp_path)[0]
    assert distance(found, sonnx_q.prepare(small).run(feed)) < 2e-3
    assert 1e-4 < distance(found, sonnx_q.prepare(model).run(feed)) < 0.02
    stays_float = (name, target) == ("convolution", "onnxruntime")
    assert bool(nodes(small, "DynamicQuantizeLinear")) != stays_float
    assert ("float_inputs" in small.metadata_props[0].value) == stays_float


def test_onnxruntime_fuses_the_dynamic_form(tmp_path):
    model, feed = MODELS["tied"]
    small = sonnx_q.quantize(model, "int8", activations="dynamic", target="onnxruntime")
    assert in_onnxruntime(small, feed, tmp_path)[1]["DynamicQuantizeMatMul"] == 1


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_an_lstm_takes_onnxruntime_s_dynamic_form(direction, tmp_path):
    text = f"""g(float[5, 2, 32] x) => (y, h) {{
        y, h, "" = LSTM<hidden_size = 16, direction = "{direction}">(x, w, r)
    }}"""
    count, feed = 1 + (direction != "forward"), {"x": normal(5, 2, 32)}
    model = parsed(text, w=normal(count, 64, 32, seed=1) / 6, r=normal(count, 64, 16, seed=2) / 4)
    small = sonnx_q.quantize(model, "int8", activations="dynamic", target="onnxruntime")
    found, operators = in_onnxruntime(small, feed, tmp_path)
    assert operators["DynamicQuantizeLSTM"] == 1
    assert distance(found, sonnx_q.prepare(model).run(feed)) < 0.02
    assert distance(found, sonnx_q.prepare(small).run(feed)) < 0.01


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        ("int4", {"activations": "dynamic"}, "only int8"),
        ("int8", {"activations": "static"}, "expected True, False or 'dynamic'"),
        ("int8", {"activations": "dynamic", "target": "tensorrt"}, "no DynamicQuantizeLinear"),
    ],
)
def test_forms_that_do_not_exist(scheme, options, cause):
    with pytest.raises(sonnx_q.SonnxError, match=cause):
        sonnx_q.quantize(MODELS["gemm"][0], scheme, **options)
