import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from sonnx_q import InputError, SonnxError
from sonnx_q.quantization.qdq_utils import qdq_to_dq
from tests.support import run_onnxruntime
from tests.tools_support import nodes, normal, parsed, run_checked, weights

STEP, ZERO = np.float32(0.02), np.int8(0)


def steps(*shape):
    return np.abs(normal(*shape, seed=2)) / 50 + np.float32(0.01)


def assert_same_results(model, **feed):
    """Folds the model, whose outputs must not change at all."""
    wanted = ReferenceEvaluator(model).run(None, feed)
    assert qdq_to_dq(model) is model
    for got, want in zip(run_checked(model, **feed), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ("", ()),
        ("<axis = 0>", (6,)),
        ("", (6,)),
        ("<axis = -1>", (6,)),
        ("<axis = 0, block_size = 4>", (2, 6)),
        ("<axis = 1, block_size = 2>", (6, 3)),
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.float8_e4m3fn, None])
def test_each_layout_and_type_folds_to_what_the_node_computed(layout, shape, dtype):
    zero_point = {} if dtype is None else {"z": np.full(shape, dtype is not ml_dtypes.float8_e4m3fn, dtype)}
    rest = ", ".join(["s", *zero_point])
    body = f"q = QuantizeLinear{layout}(w, {rest}) y = DequantizeLinear{layout}(q, {rest})"
    model = parsed(f"g () => (float[6,6] y) {{{body}}}", w=normal(6, 6), s=steps(*shape), **zero_point)
    assert_same_results(model)
    assert [(node.op_type, node.input[0]) for node in nodes(model)] == [("DequantizeLinear", "w")]
    assert weights(model)["w"].dtype == (dtype or np.uint8)


def test_a_square_gemm_without_transb_keeps_its_activation_pair():
    body = """a = QuantizeLinear(x, t, z0) b = DequantizeLinear(a, t, z0)
        q = QuantizeLinear<axis = 1>(w, s, z) d = DequantizeLinear<axis = 1>(q, s, z) y = Gemm(b, d)"""
    w, s = normal(4, 4), steps(4)
    model = parsed(
        f"g (float[2,4] x) => (float[2,4] y) {{{body}}}", w=w, s=s, z=np.zeros(4, np.int8), t=STEP, z0=ZERO
    )
    qdq_to_dq(model)
    assert [node.name for node in nodes(model)] == ["a", "b", "d", "y"]
    np.testing.assert_array_equal(weights(model)["w"], np.clip(np.rint(w / s[None]), -128, 127))


def test_a_shared_weight_serves_each_reader():
    body = """q1 = QuantizeLinear(w, s, z) a = DequantizeLinear(q1, s, z)
        q2 = QuantizeLinear(w, same, z) b = DequantizeLinear(q2, same, z)
        q3 = QuantizeLinear(w, other, z) c = DequantizeLinear(q3, other, z) d = Neg(w)"""
    text = f"g () => (float[3,4] a, float[3,4] b, float[3,4] c, float[3,4] d) {{{body}}}"
    model = parsed(text, w=normal(3, 4), s=STEP, same=STEP, other=STEP * 3, z=ZERO)
    assert_same_results(model)
    matrices = {name: w.dtype for name, w in weights(model).items() if w.ndim}
    assert matrices == {"w": np.float32, "q1": np.int8, "q3": np.int8}


@pytest.mark.parametrize("condition", [True, False])
def test_weights_in_and_around_subgraphs(condition):
    text = """g (bool c) => (float[2,3] y) { y = If(c) <
        then_branch = t () => (float[2,3] a) <float[2,3] inner>
            { q = QuantizeLinear(inner, s, z) a = DequantizeLinear(q, s, z) },
        else_branch = e () => (float[2,3] b) { q = QuantizeLinear(outer, s, z) b = DequantizeLinear(q, s, z) }
        > }"""
    model = parsed(text, inner=normal(2, 3), outer=normal(2, 3, seed=1), s=STEP, z=ZERO)
    assert_same_results(model, c=np.array(condition))
    assert weights(model)["inner"].dtype == weights(model)["outer"].dtype == np.int8


def test_an_outer_weight_that_stays_float_gets_codes_under_a_free_name():
    text = """g (bool c) => (float[2,3] y, float[2,3] n) { n = Neg(w) y = If(c) <
        then_branch = t () => (float[2,3] a) { q = QuantizeLinear(w, s, z) a = DequantizeLinear(q, s, z) },
        else_branch = e () => (float[2,3] b) { q = Abs(n) b = Neg(q) } > }"""
    assert_same_results(parsed(text, w=normal(2, 3), s=STEP, z=ZERO), c=np.array(True))


def test_a_dangling_quantizer_is_folded_into_what_its_consumer_reads():
    text = "g (uint8[2,3] x) => (int32[2,4] y) {q = QuantizeLinear(w, s) y = MatMulInteger(x, q)}"
    model, x = parsed(text, w=normal(3, 4), s=STEP), np.arange(6, dtype=np.uint8).reshape(2, 3)
    assert_same_results(model, x=x)
    assert [list(node.input) for node in nodes(model)] == [["x", "w"]]
    assert set(weights(model)) == {"w"}


def test_a_quantizer_that_gives_an_output_keeps_its_name():
    model = parsed("g () => (int8[3] y) {y = QuantizeLinear(w, s, z)}", w=normal(3), s=STEP, z=ZERO)
    assert_same_results(model)
    assert set(weights(model)) == {"y"}


def test_casts_and_constant_nodes_are_seen_through():
    body = """wide = Cast<to = 1>(w) same = Cast<to = 1>(wide) s = Constant<value_float = 0.02>()
        z8 = Cast<to = 3>(z) q = QuantizeLinear(same, s, z8) d = DequantizeLinear(q, s, z8)
        x2 = Cast<to = 1>(x) sum = Add(x2, d) y = Cast<to = 1>(sum)"""
    text = f"g (float[3,4] x) => (float[3,4] y) {{{body}}}"
    model = parsed(text, w=normal(3, 4, dtype=np.float16), z=np.int32(3))
    assert_same_results(model, x=normal(3, 4))
    assert [node.name for node in nodes(model)] == ["s", "d", "sum", "y"]
    assert weights(model)["w"].dtype == np.int8


def test_a_weight_that_is_listed_as_an_input_is_folded():
    text = "g (float[3] w) => (float[3] y) {q = QuantizeLinear(w, s, z) y = DequantizeLinear(q, s, z)}"
    model = parsed(text, w=normal(3), s=STEP, z=ZERO)
    graph = model.graph
    assert_same_results(model)
    assert not graph.input


def test_the_opset_rises_to_what_the_nodes_need():
    body = """d = DequantizeLinear<axis = 0, block_size = 2>(q, s, z) y = ReduceMax<axes = [0]>(d)
        q = QuantizeLinear<axis = 0, block_size = 2>(w, s, z)"""
    w, s = normal(4, 3), steps(2, 3) * 10
    model = parsed(f"g () => (float[1,3] y) {{{body}}}", 13, 7, w=w, s=s, z=np.zeros((2, 3), ml_dtypes.int4))
    qdq_to_dq(model)
    assert (model.opset_import[0].version, model.ir_version) == (21, 10)
    step = s.repeat(2, 0)
    wanted = (np.clip(np.rint(w / step), -8, 7) * step).max(0, keepdims=True)
    np.testing.assert_array_equal(run_onnxruntime(model, {})[0], wanted)


def test_verbose_counts_the_weights(capsys):
    qdq_to_dq(parsed("g () => (uint8[3] y) {y = QuantizeLinear(w, s)}", w=normal(3), s=STEP), verbose=True)
    assert "Folded 1 " in capsys.readouterr().out


def test_a_failure_leaves_the_model_alone():
    text = "g () => (uint8[3,4] a, uint8[3,4] b) {a = QuantizeLinear(w, s) b = QuantizeLinear(w, bad)}"
    model = parsed(text, w=normal(3, 4), s=STEP, bad=steps(3))
    before = model.SerializeToString()
    with pytest.raises(SonnxError, match=r"node 'b'.*axis 1"):
        qdq_to_dq(model)
    assert model.SerializeToString() == before
    with pytest.raises(InputError, match="ModelProto"):
        qdq_to_dq("model.onnx")
