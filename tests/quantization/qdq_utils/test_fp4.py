import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from sonnx_q import InputError, SonnxError
from sonnx_q.quantization.qdq_utils import fp4qdq_to_2dq, replace_fp4qdq_with_2dq
from tests.tools_support import assert_near, attributes, nodes, normal, parsed, run_checked, types, weights

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn
MARK = "trt.TRT_FP4QDQ<block_size = 16>"


def by_the_rule(w, block=16):
    """Codes, block scales, tensor scale and decoded values, one block at a time."""
    w = w.astype(np.float32)
    g = np.abs(w).max() / np.float32(2688)
    parts = [w[..., i : i + block] for i in range(0, w.shape[-1], block)]
    scales = [np.clip(np.abs(p).max(-1, keepdims=True) / (6 * g), 2**-9, 448).astype(E4M3) for p in parts]
    steps = [s.astype(np.float32) * g for s in scales]
    codes = [np.clip(p / step, -6, 6).astype(E2M1) for p, step in zip(parts, steps, strict=True)]
    values = [c.astype(np.float32) * step for c, step in zip(codes, steps, strict=True)]
    return np.concatenate(codes, -1), np.concatenate(scales, -1), g, np.concatenate(values, -1)


def linear(w, kind="float", opset=20):
    n, k = w.shape
    body = f"wq = {MARK}(w) y = Gemm<transB = 1>(x, wq)"
    return parsed(
        f"g ({kind}[3,{k}] x) => ({kind}[3,{n}] y) {{{body}}}", opset, 9 if opset == 20 else 11, w=w
    )


@pytest.mark.parametrize("shape", [(8, 64), (5, 41), (1, 3)])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("float", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_a_weight_is_encoded_named_and_typed(shape, kind, dtype):
    w, x = normal(*shape, dtype=dtype), normal(3, shape[1], seed=1, dtype=dtype)
    model, (codes, scales, g, values) = linear(w, kind), by_the_rule(w)
    assert fp4qdq_to_2dq(model) is model
    stored = weights(model)
    assert {name: (x.dtype, x.tobytes()) for name, x in stored.items()} == {
        "w_f4": (E2M1, codes.tobytes()),
        "w_f8_scale": (E4M3, scales.tobytes()),
        "w_f8_scale_f32_scale": (np.float32, g.tobytes()),
    }
    assert [node.name for node in nodes(model)] == ["w_DequantizeLinear", "w_DequantizeLinear_1", "y"]
    assert attributes(nodes(model)[1]).items() >= {"axis": -1, "block_size": 16}.items()
    assert (model.opset_import[0].version, model.ir_version, len(model.graph.input)) == (23, 11, 1)
    assert_near(run_checked(model, x=x), [x.astype(np.float32) @ values.T], 1e-5 if kind == "float" else 1e-2)


def test_codes_are_packed_low_nibble_first_with_ties_to_even():
    row = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.1, 0.5, 1, 1.5, 2, 3, 4]
    model = fp4qdq_to_2dq(linear(np.array([row], np.float32) * 448))
    packed = next(w.raw_data for w in model.graph.initializer if w.name == "w_f4")
    assert packed.hex() == "072244668f214365"


def test_a_shared_weight_is_stored_once_and_stays_for_its_float_reader():
    w = normal(4, 32)
    body = f"a = {MARK}(w) twin = Identity(w) b = {MARK}(twin) s = Add(a, b) y = Sub(s, w)"
    model = fp4qdq_to_2dq(parsed(f"g () => (float[4,32] y) {{{body}}}", w=w))
    assert set(weights(model)) == {"w", "w_f4", "w_f8_scale", "w_f8_scale_f32_scale"}
    assert_near(run_checked(model), [2 * by_the_rule(w)[3] - w], 1e-6)


@pytest.mark.parametrize("condition", [True, False])
def test_weights_in_and_around_subgraphs(condition):
    inner, outer = normal(2, 16), normal(2, 16, seed=1)
    text = f"""g (bool c) => (float[2,16] y) {{ y = If(c) <
        then_branch = t () => (float[2,16] a) <float[2,16] inner> {{ a = {MARK}(inner) }},
        else_branch = e () => (float[2,16] b) {{ b = {MARK}(outer) }}> }}"""
    model = fp4qdq_to_2dq(parsed(text, inner=inner, outer=outer))
    assert not {"inner", "outer"} & set(weights(model))
    assert_near(run_checked(model, c=condition), [by_the_rule(inner if condition else outer)[3]], 1e-6)


def test_a_marker_in_a_function_and_an_old_opset():
    w = normal(4, 32)
    text = f"""g () => (float[4,1] y) {{ y = own.f(w) }}
        <domain: "own", opset_import: ["": 13, "trt": 1]>
        f (v) => (r) {{ q = {MARK}(v) r = ReduceMean<axes = [1]>(q) }}"""
    model = fp4qdq_to_2dq(parsed(text, 13, w=w))
    assert_near(run_checked(model), [by_the_rule(w)[3].mean(1, keepdims=True)], 1e-6)


def test_float32_activations_are_cast_to_meet_half_weights():
    body = f"""wide = Cast<to = 1>(x) g = Constant<value = float {{0.002}}>()
        x4, s8 = trt.TRT_FP4DynamicQuantize<axis = -1, block_size = 16, scale_type = 17>(wide, g)
        s = DequantizeLinear(s8, g) a = DequantizeLinear<axis = -1, block_size = 16>(x4, s)
        wq = {MARK}(w) wt = Transpose(wq) p = MatMul(a, wt) y = Add(p, b)"""
    w, b, x = normal(8, 32, dtype=np.float16), normal(8, dtype=np.float16), normal(3, 32, seed=1)
    model = fp4qdq_to_2dq(parsed(f"g (float16[3,32] x) => (float16[3,8] y) {{{body}}}", 20, w=w, b=b))
    assert [types(model)[name] for name in nodes(model, "MatMul")[0].input] == ["float16", "float16"]
    assert_near(run_checked(model, x=x), [x @ w.T + b], 0.25)  # two 4-bit roundings


@pytest.mark.parametrize(("source", "message"), [("bad", "NaN or infinite"), ("x", "not a stored weight")])
def test_a_failure_leaves_the_model_alone(source, message):
    text = f"g (float[1,16] x) => (float[1,16] y) {{a = {MARK}(w) b = {MARK}({source}) y = Add(a, b)}}"
    model = parsed(text, w=normal(1, 16), bad=np.full((1, 16), np.nan, np.float32))
    before = model.SerializeToString()
    with pytest.raises(SonnxError, match=f"node 'b'.*{message}"):
        fp4qdq_to_2dq(model)
    assert model.SerializeToString() == before


def replace(model, codes, g, scales, precision="Float", taken=()):
    marker = nodes(model, "TRT_FP4QDQ")[0]
    replace_fp4qdq_with_2dq(model.graph, marker, {"w": 0}, {}, {"x", *taken}, codes, g, scales, precision, 16)


@pytest.mark.parametrize("form", ["typed", "floats", "bits", "packed"])
def test_one_marker_is_replaced_from_given_arrays(form):
    w, x = normal(4, 32), normal(3, 32, seed=1)
    model, (codes, scales, g, values) = linear(w, opset=23), by_the_rule(w)
    bits = codes.view(np.uint8)
    given = {
        "typed": (codes, scales),
        "floats": (codes.astype(np.float32), scales.astype(np.float32)),
        "bits": (bits, scales.view(np.uint8)),
        "packed": ((bits.ravel()[::2] | bits.ravel()[1::2] << 4).reshape(2, 32), scales.view(np.uint8)),
    }[form]
    replace(model, given[0], g, given[1])
    assert [node.name for node in nodes(model)] == ["w_DequantizeLinear", "w_DequantizeLinear_1", "y"]
    assert "w" in weights(model)
    assert_near(run_checked(model, x=x), [x @ values.T], 1e-5)


def test_two_markers_of_one_weight_are_replaced_in_the_given_precision():
    w = normal(4, 32, dtype=np.float16)
    model = parsed(f"g () => (float16[4,32] y) {{a = {MARK}(w) b = {MARK}(w) y = Add(a, b)}}", 23, 11, w=w)
    codes, scales, g, values = by_the_rule(w)
    for _ in range(2):
        replace(model, codes, g, scales, "Half")
    assert [t.data_type for t in model.graph.initializer].count(TensorProto.FLOAT4E2M1) == 1
    assert_near(run_checked(model), [2 * values], 1e-3)


def test_arrays_that_do_not_fit_change_nothing():
    model, (codes, scales, g, _) = linear(normal(4, 32)), by_the_rule(normal(4, 32))
    before = onnx.ModelProto.FromString(model.SerializeToString())
    for arguments, message in [
        ((codes, g, scales, "fp16"), "precision_dtype"),
        ((codes, g, scales[:, :1]), r"shape \(4, 2\)"),
        ((normal(4, 32), g, scales), "cannot hold"),
        ((codes, g, scales, "Float", ["w_f4"]), "another value named 'w_f4'"),
    ]:
        with pytest.raises(InputError, match=message):
            replace(model, *arguments)
    assert model == before
