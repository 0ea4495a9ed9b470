"""Every weight is found, and what stays wide is reported."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import sonnx_q
from tests.networks import distance, normal, tokens
from tests.support import run_onnxruntime
from tests.tools_support import parsed, weights


def record(model):
    return json.loads(model.metadata_props[0].value)


def model_of(body, shapes, x="float[n, 64]", **constants):
    stored = {name: normal(i, *shape, scale=0.1) for i, (name, shape) in enumerate(shapes.items())}
    model = parsed(f"g ({x} x) => (float[a, b] y) {{ {body} }}", **stored, **constants)
    return model, stored


SQUARE, AXIS, ROWS = (64, 64), np.array([1]), np.array([-1, 64])
STEPS = "steps = Unsqueeze(x, axis)"
BODIES = {
    "Split": (
        "a, b = Split<axis = 0, num_outputs = 2>(w) h = MatMul(x, a) y = MatMul(h, b)",
        {"w": (128, 64)},
    ),
    "a merged adapter": (
        "d = MatMul(a, b) s = Add(w, d) y = MatMul(x, s)",
        {"w": SQUARE, "a": (64, 16), "b": (16, 64)},
    ),
    "weight norm": ("l = ReduceL2(w, axis) u = Div(w, l) y = Gemm<transB = 1>(x, u)", {"w": SQUARE}),
    "Einsum": ('y = Einsum<equation = "nk,mk->nm">(x, w)', {"w": (48, 64)}),
    "Einsum by heads": (
        'h = Einsum<equation = "khd,...k->...hd">(w, x) y = Reshape(h, rows)',
        {"w": (64, 4, 16)},
    ),
    "LSTM": (
        f'{STEPS} h = LSTM<hidden_size = 32, direction = "bidirectional">(steps, w, r) y = Reshape(h, rows)',
        {"w": (2, 128, 64), "r": (2, 128, 32)},
    ),
    "GRU": (
        f"{STEPS} h = GRU<hidden_size = 64>(steps, w, r) y = Reshape(h, rows)",
        {"w": (1, 192, 64), "r": (1, 192, 64)},
    ),
    "Attention": (
        f"{STEPS} h = com.microsoft.Attention<num_heads = 4>(steps, w, b) y = Reshape(h, rows)",
        {"w": (64, 192), "b": (192,)},
    ),
    "FusedMatMul": ("y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, w)", {"w": (48, 64)}),
    "FusedGemm": ('y = com.microsoft.FusedGemm<activation = "Relu">(x, w, b)', {"w": SQUARE, "b": (64,)}),
    "FusedConv": (
        "t = Transpose(x) c = Unsqueeze(t, zero) "
        'h = com.microsoft.FusedConv<activation = "Relu", pads = [1, 1]>(c, w) y = Squeeze(h, zero)',
        {"w": (32, 64, 3)},
    ),
}


@pytest.mark.parametrize(("scheme", "bound"), [("int8", 0.03), ("int4", 0.16)])
@pytest.mark.parametrize("kind", BODIES)
def test_no_matrix_stays_wide(kind, scheme, bound):
    model, stored = model_of(*BODIES[kind], axis=AXIS, rows=ROWS, zero=np.array([0]))
    small = sonnx_q.quantize(model, scheme, tokens(0, outliers=False))
    onnx.checker.check_model(small, full_check=True)
    assert "left_wide" not in record(small)
    floats = sum(w.nbytes for w in weights(small).values() if w.dtype == np.float32)
    assert floats < sum(w.nbytes for w in stored.values()) / 8
    (feed,) = tokens(1, 1, outliers=False)
    assert 0 < distance(run_onnxruntime(small, feed), run_onnxruntime(model, feed)) < bound


@pytest.mark.parametrize("kind", ["Einsum", "Attention", "FusedMatMul", "FusedConv", "Split"])
def test_gptq_reaches_them(kind):
    model, _ = model_of(*BODIES[kind], axis=AXIS, rows=ROWS, zero=np.array([0]))
    (feed,) = tokens(1, 1)
    errors = [
        distance(run_onnxruntime(small, feed), run_onnxruntime(model, feed))
        for small in (sonnx_q.quantize(model, "int4", tokens(0, 8), algorithm=a) for a in ("gptq", "rtn"))
    ]
    assert errors[0] < 0.7 * errors[1]


def test_the_record_names_what_gptq_does_not_reach():
    model, _ = model_of(*BODIES["GRU"], axis=AXIS, rows=ROWS)
    found = record(sonnx_q.quantize(model, "int8", tokens(0)))
    assert (found["algorithm"], found["rounded_to_nearest"], found["float_inputs"]) == ("rtn", ["h"], ["h"])


def test_the_experts_of_a_fused_mixture():
    body = 'g = MatMul(x, router) y = com.microsoft.MoE<k = 4, activation_type = "relu">(x, g, up, "", down)'
    model, _ = model_of(body, {"router": (64, 4), "up": (4, 32, 64), "down": (4, 64, 32)})
    small, (feed,) = sonnx_q.quantize(model, "int4", exclude="router"), tokens(0, 1, outliers=False)
    assert sum(w.data_type == TensorProto.INT4 for w in small.graph.initializer) == 2
    assert 0 < distance(*(sonnx_q.prepare(each).run(feed) for each in (small, model))) < 0.16


def test_the_tables_of_a_fused_embedding():
    body = """h, m = com.microsoft.EmbedLayerNormalization(x, "", words, places, "", gain, shift)
        y = Reshape(h, rows)"""
    shapes = {"words": (100, 64), "places": (20, 64), "gain": (64,), "shift": (64,)}
    model, _ = model_of(body, shapes, "int32[1, n]", rows=ROWS)
    small = sonnx_q.quantize(model, "int8", activations=False, embeddings=True)
    assert sum(w.data_type == TensorProto.INT8 and len(w.dims) == 2 for w in small.graph.initializer) == 2
    feed = {"x": np.arange(20, dtype=np.int32)[None] * 5}
    assert 0 < distance(run_onnxruntime(small, feed), run_onnxruntime(model, feed)) < 0.02


def test_a_table_that_is_stored_twice_gets_one_set_of_codes():
    table, body = normal(0, 200, 64), "h = Gather(table, x) y = MatMul(h, head)"
    model, _ = model_of(body, {}, "int64[n]", table=table, head=table.T.copy())
    small = sonnx_q.quantize(model, "int4", embeddings=True)
    assert sum(w.data_type == TensorProto.INT4 for w in small.graph.initializer) == 1
    nearly = table.T.copy()
    nearly[5, 199] += 1
    model, _ = model_of(body, {}, "int64[n]", table=table, head=nearly)
    small = sonnx_q.quantize(model, "int4", embeddings=True)
    assert sum(w.data_type == TensorProto.INT4 for w in small.graph.initializer) == 2


def test_what_stays_wide_is_reported_with_the_reason(caplog):
    body = """a = Gather(table, x) b = Add(a, places) c = MatMul(b, w) d = MatMul(c, spared)
        angles = MatMul(d, frequencies) s = Sin(angles) t = Cos(angles) y = Add(s, t)"""
    model, _ = model_of(
        body, dict.fromkeys(["table", "places", "w", "spared", "frequencies"], SQUARE), "int64[64]"
    )
    assert record(sonnx_q.quantize(model, "int4", exclude="spared"))["left_wide"] == {
        "a": "it is a table, and `embeddings` is off",
        "d": "it is excluded",
        "places": "Add 'b' reads it, and is no product or lookup",
        "frequencies": "it makes the angles of sines and cosines",
    }
    assert [each.getMessage().rsplit(" ", 1)[1] for each in caplog.records] == ["places", "frequencies"]


def test_the_product_of_positions_and_frequencies_stays_exact():
    body = "p = Slice(x, zero, axis, axis) angles = MatMul(p, frequencies) c = Cos(angles) y = MatMul(c, w)"
    model, stored = model_of(body, {"frequencies": (1, 64), "w": SQUARE}, zero=np.array([0]), axis=AXIS)
    small = sonnx_q.quantize(model, "int8", tokens(0))
    np.testing.assert_array_equal(weights(small)["frequencies"], stored["frequencies"])
    assert not any(node.op_type == "QuantizeLinear" and node.input[0] == "p" for node in small.graph.node)


def test_block_scales_are_float16_unless_that_would_lose_them():
    for factor, dtype in [(1, np.float16), (1e-7, np.float32), (1e7, np.float32)]:
        w = normal(0, 128, 64, scale=factor)
        model, _ = model_of("y = MatMul(x, w)", {}, "float[n, 128]", w=w)
        small = sonnx_q.quantize(model, "int4")
        assert weights(small)["w_scale"].dtype == dtype
        assert distance(run_onnxruntime(small, {"x": np.eye(128, dtype=np.float32)}), [w]) < 0.09


def test_the_exporters_debugging_notes_go_and_other_metadata_stays():
    model, _ = model_of("y = MatMul(x, w)", {"w": SQUARE})
    model.doc_string, (node,) = "what it is for", model.graph.node
    node.doc_string = "File model.py, line 3"
    for key in ("pkg.torch.onnx.stack_trace", "namespace", "layer_ann"):
        node.metadata_props.add(key=key, value="text")
    small = sonnx_q.quantize(model, "int4")
    assert (small.doc_string, small.graph.node[-1].doc_string) == ("what it is for", "")
    assert [each.key for each in small.graph.node[-1].metadata_props] == ["layer_ann"]
