import numpy as np
import pytest

import sonnx_q
from sonnx_q import InvalidModelError, UnsupportedError
from tests.support import needs_onnx_1_24
from tests.texts import assert_agrees_with_onnxruntime, parsed

X = np.float32([[-1, 2], [3, 0.5]])
MAIN = "g(float[2, 2] x) => (float[2, 2] y) "
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_all_unknown_operators_are_listed_at_once():
    model = parsed(
        MAIN + f"{{ a = Frob(x)  b = Frob(a)  y = local.f(b) }} {LOCAL} f(p) => (q) {{ q = z.Nicate(p) }}"
    )
    with pytest.raises(UnsupportedError, match=r"Frob \(2 nodes\), z::Nicate \(1 node\)"):
        sonnx_q.prepare(model)


@pytest.mark.parametrize(
    ("node", "opsets", "message"),
    [
        ("Relu(x)", {"opset": 99}, "opset 99"),
        ("com.microsoft.Gelu(x)", {"com_microsoft": 2}, "opset 2 of domain 'com.microsoft'"),
        ("Add(x, x)", {"opset": 6}, "opset 6 is too old"),
        ("Relu<slope = 1.0>(x)", {}, "unknown attribute slope"),
        pytest.param(
            "SwiGLU<slope = 1.0>(x, x)", {"opset": 28}, "unknown attribute slope", marks=needs_onnx_1_24
        ),
    ],
)
def test_what_is_not_understood_is_refused(node, opsets, message):
    with pytest.raises(UnsupportedError, match=f"with output 'y': .*{message}"):
        sonnx_q.prepare(parsed(MAIN + f"{{ y = {node} }}", **opsets))


def test_an_old_stamp_loads_if_the_operator_has_not_changed():
    np.testing.assert_array_equal(sonnx_q.run_model(parsed(MAIN + "{ y = Transpose(x) }", 1), [X])[0], X.T)


def test_functions_with_defaults_omitted_inputs_subgraphs_and_calls_of_their_own():
    text = f"""{{ a = local.outer<slope = 0.5>(x)  b = local.outer(x)  y = Add(a, b) }}
    {LOCAL} outer<slope: float = 0.25>(p) => (q) {{
        top = Constant<value = float {{2.5}}>()
        t = local.inner<alpha: float = @slope>(p, top)
        q = local.inner(t)
    }}
    {LOCAL} inner<alpha>(p, top) => (q) {{
        c = Constant<value = bool {{1}}>()
        t = If(c) <then_branch = t() => (u) {{ u = LeakyRelu<alpha: float = @alpha>(p) }},
                   else_branch = e() => (v) {{ v = Neg(p) }}>
        q = Clip(t, "", top)
    }}"""
    assert_agrees_with_onnxruntime(parsed(MAIN + text, local=1), x=X)


def test_a_function_is_read_at_its_own_opset():
    text = """{ y = local.f(x) }
    <domain: "local", opset_import: ["": 11]> f(p) => (q) { q = Softmax<axis = 0>(p) }"""
    assert sonnx_q.run_model(parsed(MAIN + text, local=1), [X])[0].sum() == pytest.approx(1)


def chain(depth, calls):
    bodies = [f"{LOCAL} f{i}(p) => (q) {{ {calls.format(f'local.f{i + 1}')} }}" for i in range(depth)]
    last = f"{LOCAL} f{depth}(p) => (q) {{ q = Neg(p) }}"
    return parsed(f"{MAIN} {{ y = local.f0(x) }} {' '.join(bodies)} {last}", local=1)


def test_calls_have_limits():
    np.testing.assert_array_equal(sonnx_q.run_model(chain(63, "q = {0}(p)"), [X])[0], -X)
    with pytest.raises(UnsupportedError, match="more than 64 deep"):
        sonnx_q.prepare(chain(64, "q = {0}(p)"))
    with pytest.raises(UnsupportedError, match="more than 1,000,000 nodes"):
        sonnx_q.prepare(chain(40, "t = {0}(p)  q = {0}(t)"))
    with pytest.raises(InvalidModelError, match="cycle: f0"):
        sonnx_q.prepare(chain(1, "q = local.f0(p)"))


NARROWED = """g(float[2, 2] x, float[2] bias) => (float[2, 2] y, float[2, 2] z) {
    h = Cast<to = 10>(x)
    y = Gemm(h, h, bias)
    z = MatMul(h, h)
}"""


def test_the_float_mixes_of_modelopt(caplog):
    bias = np.float32([1e-4, 1e5])  # neither survives in float16
    y, z = sonnx_q.run_model(parsed(NARROWED, trt=1), [X, bias])
    np.testing.assert_array_equal(y, X @ X + bias, strict=True)
    np.testing.assert_array_equal(z, X @ X, strict=True)
    assert "mixes float types" in caplog.text
    assert "cast output 'z'" in caplog.text


def test_a_float_mix_in_any_other_model_is_an_error():
    with pytest.raises(InvalidModelError, match="Gemm"):
        sonnx_q.prepare(parsed(NARROWED))


def test_an_initializer_that_is_an_input_may_be_overridden():
    rep = sonnx_q.prepare(
        parsed("g(float[2, 2] x, float w) => (y) <float w = {2}> { k = Neg(w)  y = Mul(x, k) }")
    )
    np.testing.assert_array_equal(rep.run({"x": X, "w": 3.0})[0], -3 * X)
    np.testing.assert_array_equal(rep.run([X])[0], -2 * X)


def test_a_negative_inferred_size_in_a_branch_that_is_not_taken():
    """ONNX gives the last of four parts of five elements a size of -1."""
    model = parsed("""g(int64[5] x, bool c) => (int64[n] y) {
        y = If(c) <then_branch = t() => (int64[n] p) { a, b, d, f = Split<num_outputs=4>(x) p = Identity(f) },
                   else_branch = e() => (int64[n] q) { q = Neg(x) }>
    }""")
    rep = sonnx_q.prepare(model)
    assert rep.run([[1, 2, 3, 4, 5], False])[0].tolist() == [-1, -2, -3, -4, -5]
    with pytest.raises(sonnx_q.InputError, match="Split"):
        rep.run([[1, 2, 3, 4, 5], True])


def test_a_float_mix_inside_a_branch():
    text = """g(float[2, 2] x, bool c) => (float[2, 2] y) { y = If(c) <
        then_branch = t () => (float[2, 2] a) { h = Cast<to = 10>(x)  a = Add(h, x) },
        else_branch = e () => (float[2, 2] b) { b = Neg(x) }> }"""
    np.testing.assert_array_equal(sonnx_q.run_model(parsed(text, trt=1), [X, True])[0], 2 * X, strict=True)
