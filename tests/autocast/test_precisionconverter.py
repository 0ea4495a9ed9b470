import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from sonnx_q import InputError, UnsupportedError
from sonnx_q.autocast.precisionconverter import (
    InitializerConsumerTracker,
    InputIndexTracker,
    PrecisionConverter,
    PrecisionTypes,
)
from tests.support import run_onnxruntime
from tests.tools_support import assert_near, graphs, nodes, normal, parsed, run_checked, types, weights

X = normal(4, 4)


def square(body, outputs="y", inputs="", functions="", **options):
    declared = ", ".join(f"float[4,4] {name}" for name in outputs.split())
    return parsed(f"g (float[4,4] x{inputs}) => ({declared}) {{{body}}} {functions}", **options)


def convert(model, high=(), low=None, declared=None, **options):
    """Also holds each conversion to what all must keep: a valid result, and the caller's objects."""
    low = [node.name for node in model.graph.node if node.name not in high] if low is None else low
    before, lists = model.SerializeToString(), (list(high), list(low))
    result = PrecisionConverter(model, declared or {}, {}, {}, **options).convert(*lists)
    assert (model.SerializeToString(), lists) == (before, (list(high), list(low)))
    onnx.checker.check_model(result, full_check=True)
    assert [y.name for y in result.graph.output] == [y.name for y in model.graph.output]
    return result


def casts(model):
    return [node.name for node in nodes(model, "Cast")]


def test_the_records():
    assert PrecisionTypes(10, np.float16, "fp16", "float16").str_full == "float16"
    tracker = InitializerConsumerTracker()
    tracker.low_precision_nodes.append(InputIndexTracker(node=onnx.NodeProto(), node_index=1))
    assert InitializerConsumerTracker() == InitializerConsumerTracker([], []) != tracker


@pytest.mark.parametrize(("short", "full"), [("fp16", "float16"), ("bf16", "bfloat16")])
def test_casts_and_shared_weights_have_modelopts_names(short, full):
    w, b = normal(4, 4, seed=1), normal(4, seed=2)
    model = square("p = MatMul(x, w) a = Add(p, b) h = Mul(a, b) y = Sub(h, a)", w=w, b=b)
    result = convert(model, ["h"], keep_io_types=True, low_precision_type=short)
    assert casts(result) == [f"x_cast_to_{short}", "a_cast_to_fp32", f"h_cast_to_{short}", "y_cast_to_fp32"]
    assert {n: w.dtype.name for n, w in weights(result).items()} == {
        "w": full,
        "b": "float32",
        f"b_{short}": full,
    }
    assert [types(result)[name] for name in ("x", "y_pre_cast", "y")] == ["float32", full, "float32"]
    assert_near(run_checked(result, x=X), run_onnxruntime(model, {"x": X}), 0.02)


def test_inputs_and_outputs_take_the_low_type_even_beside_float32_nodes():
    result = convert(square("y = Relu(x)"), ["y"])
    assert types(result) == {
        "x": "float16",
        "x_cast_to_fp32": "float32",
        "y_pre_cast": "float32",
        "y": "float16",
    }


def test_constants_are_clamped_with_their_sign(caplog):
    c = np.array([[1e9, -1e9, 1e-10, -1e-10], [0, -np.inf, np.nan, 65504]], np.float32).repeat(2, 0)
    model = square("y = Add(x, c)", c=c)
    wanted = [[65504, -65504, 2**-24, -(2**-24)], [0, -np.inf, np.nan, 65504]]
    np.testing.assert_array_equal(weights(convert(model))["c"][::2], wanted)
    assert len(caplog.records) == 2
    rounded = weights(convert(model, low_precision_type="bf16"))["c"]
    assert rounded.tobytes() == c.astype(ml_dtypes.bfloat16).tobytes()


def test_a_weight_above_the_byte_limit_is_cast_at_run_time():
    model = square("p = MatMul(x, w) y = Add(p, b)", w=normal(4, 4), b=normal(4))
    result = convert(model, init_conversion_max_bytes=16)
    assert casts(result) == ["w_cast_to_fp16"]
    assert {n: w.dtype.name for n, w in weights(result).items()} == {"w": "float32", "b": "float16"}


@pytest.mark.parametrize(
    ("ir_version", "keep", "dtype"), [(10, True, "float32"), (10, False, "float16"), (3, True, "float16")]
)
def test_an_initializer_that_may_be_overridden_is_an_input(ir_version, keep, dtype):
    model = square("y = Add(x, w)", inputs=", float[4,4] w", opset=8, ir_version=ir_version, w=X)
    result = convert(model, keep_io_types=keep)
    assert weights(result)["w"].dtype == dtype
    assert_near(run_checked(result, x=X), [2 * X], 1e-3)


def test_existing_casts_merge_with_the_new_ones():
    body = """same = Cast<to = 1>(x) half = Cast<to = 10>(same) a = Abs(half) wide = Cast<to = 1>(a)
        count = Cast<to = 1>(n) y = Mul(wide, count)"""
    result = convert(square(body, inputs=", int64[4] n"))
    assert casts(result) == ["count"]
    assert_near(run_checked(result, x=X, n=[1, 2, 3, 4]), [np.abs(X) * [1, 2, 3, 4]], 1e-3)


def test_readers_on_both_sides_of_a_cast_that_became_idle_share_one_cast():
    model = square("half = Cast<to = 10>(x) wide = Cast<to = 1>(half) y = Add(x, wide)")
    assert casts(convert(model, ["y"])) == ["x_cast_to_fp32", "y_cast_to_fp16"]


def test_a_rounding_that_the_model_asks_for_stays():
    model = square("half = Cast<to = 10>(x) wide = Cast<to = 1>(half) y = Neg(wide)")
    result = convert(model, low=[], keep_io_types=True)
    np.testing.assert_array_equal(run_checked(result, x=X)[0], -X.astype(np.float16))


def test_integers_reach_float32_readers_unrounded():
    body = "count = Cast<to = 1>(n) y = Add(x, count) z = Add(x, count)"
    result = convert(square(body, "y z", ", int64[4] n"), ["z"], keep_io_types=True)
    assert (run_checked(result, x=0 * X, n=[4097] * 4)[1] == 4097).all()


def test_operators_and_inputs_that_need_float32_keep_it():
    body = """c = Celu(x) s = Constant<value = float[2] {1, 1}>() r = Resize(c, , s) n = Shape(c)
        k = ConstantOfShape(n) l = SequenceConstruct(r, k) i = Constant<value_int = 0>()
        e = SequenceAt(l, i) y = com.microsoft.Gelu(e)"""
    found = types(convert(square(body)))
    assert [found[name] for name in "csrke"] == ["float32", "float32", "float16", "float16", "float32"]
    assert found["y_pre_cast"] == "float32"


def test_the_opset_decides_what_takes_bfloat16():
    model = square("y = Sin(x)", opset=11, ir_version=6)
    old, new = (convert(model, low_precision_type="bf16", min_opset=opset) for opset in (13, 22))
    assert (old.opset_import[0].version, len(casts(old))) == (13, 2)
    assert (new.opset_import[0].version, len(casts(new))) == (22, 0)


def test_nodes_that_raising_the_opset_adds_follow_their_origin():
    model = parsed("g (float[2,3,4] x) => (float[2,3,4] y) {y = Softmax<axis = 1>(x)}", 11)
    result, x = convert(model), normal(2, 3, 4)
    assert not casts(result)
    assert_near(run_checked(result, x=x), run_onnxruntime(model, {"x": x}), 2e-3)


def test_the_ir_version_is_capped_where_it_can_be():
    assert convert(square("y = Relu(x)", opset=17, ir_version=11), max_ir_version=9).ir_version == 9
    with pytest.raises(InputError, match="need IR version 10"):
        convert(square("y = Relu(x)", opset=21), max_ir_version=8)


def test_quantized_pairs_take_half_scales_and_need_no_cast():
    body = """q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
        d = DequantizeLinear(w, s) y = MatMul(a, d)"""
    model = square(body, opset=13, s=np.float32(1 / 32), z=np.int8(0), w=(X * 30).astype(np.int8))
    result, x = convert(model), X.astype(np.float16)
    assert (result.opset_import[0].version, casts(result), types(result)["s"]) == (19, [], "float16")
    assert_near(run_onnxruntime(result, {"x": x}), run_onnxruntime(model, {"x": x.astype(np.float32)}), 1e-3)


def test_a_loop_body_follows_its_node_and_its_state_stays_float32():
    body = """h = Relu(x) n = Constant<value_int = 3>() y = Loop(n, , x)
        <body = b (int64 i, bool c, float[4,4] s)
        => (bool c, float[4,4] t) { p = MatMul(h, w) t = Add(s, p) }>"""
    model = square(body, w=normal(4, 4, seed=1))
    result = convert(model, ["t"])
    assert [types(result)[name] for name in "hpwst"] == ["float16"] * 3 + ["float32"] * 2
    assert_near(run_checked(result, x=X), [X + 3 * np.maximum(X, 0) @ weights(model)["w"]], 2e-3)


def test_each_call_of_a_function_has_its_own_precision():
    functions = """<domain: "own", opset_import: ["": 21, "own": 1]> f <k> (a) => (b)
        { c = Constant<value_float: float = @k>() m = Mul(a, c) b = own.h(m) }
        <domain: "own", opset_import: ["": 20]> h (a) => (t) { t = Tanh(a) }"""
    model = square("u = own.f<k = 2.0>(x) y = own.f<k = 3.0>(u)", functions=functions)
    result = convert(model, ["y"], keep_io_types=True)
    computed = {n.name: types(result)[n.output[0]] for n in nodes(result) if n.op_type in ("Mul", "Tanh")}
    assert computed == {"u/m": "float16", "u/b/t": "float16", "y/m": "float32", "y/b/t": "float32"}
    assert not any(node.metadata_props for node in nodes(result))
    assert_near(run_checked(result, x=X), [np.tanh(3 * np.tanh(2 * X))], 2e-3)


@pytest.mark.parametrize(("high", "dtype"), [([], "float16"), (["c"], "float32")])
def test_a_custom_operator_follows_the_lists(high, dtype):
    result = convert(square("c = own.Thing(x) r = Relu(c) y = MatMul(r, w)", w=X), high)
    found, (custom,) = types(result), nodes(result, "Thing")
    assert (found[custom.input[0]], found["c"], found["y"]) == (dtype, dtype, "float16")


def test_a_custom_result_of_unknown_type_is_left_alone_until_it_is_declared():
    model = square("a = own.Thing(x) y = own.Other(a)")
    assert types(convert(model))["x_cast_to_fp32"] == "float32"
    declared = {"a": helper.make_tensor_value_info("a", TensorProto.FLOAT, None)}
    assert not casts(convert(model, declared=declared))


def test_a_plugin_in_the_default_domain_must_be_announced():
    model = square("y = Plugin(x)")
    with pytest.raises(UnsupportedError, match="name it in custom_ops"):
        convert(model)
    for options in ({"custom_ops": {"Plugin"}}, {"trt_plugins": ["no such library.so"]}):
        assert [node.domain for node in nodes(convert(model, **options))] == ["trt.plugins"]


@pytest.mark.parametrize("keep", [True, False])
def test_outputs_that_are_inputs_constants_or_twins_keep_their_names(keep):
    model = square("a = Add(x, w) b = Cast<to = 1>(a) c = Cast<to = 1>(x) h = Neg(w)", "x w a b c h", w=X)
    assert_near(
        run_checked(convert(model, ["h"], keep_io_types=keep), x=X), [X, X, 2 * X, 2 * X, X, -X], 1e-3
    )


def test_nodes_without_a_name_or_with_one_name_can_be_listed():
    model = square("a = Relu(x) b = Neg(a) c = Abs(b) y = Sin(c)")
    for node, name in zip(model.graph.node, ["", "", "twin", "twin"], strict=True):
        node.name = name
    assert not casts(convert(model, low=["", "twin"]))


@pytest.mark.parametrize(
    ("options", "lists", "message"),
    [
        ({"low_precision_type": "fp8"}, ([], []), "expected 'fp16' or 'bf16'"),
        ({}, (["y"], ["y"]), "both high and low"),
        ({}, ([], ["typo"]), "no node named 'typo'"),
        ({}, ([], "y"), "expected a list of strings"),
    ],
)
def test_bad_arguments_are_named(options, lists, message):
    with pytest.raises(InputError, match=message):
        PrecisionConverter(square("y = Relu(x)"), {}, {}, {}, **options).convert(*lists)


STEPS = [
    "{y} = Add({a}, {b})",
    "{y} = Max({a}, {b}, w)",
    "{y}_p = MatMul({a}, w) {y} = Tanh({y}_p)",
    "{y} = Softmax({a})",
    "{y} = Celu({a})",
    "{y} = Identity({a})",
    "{y} = Cast<to = 1>({a})",
    "{y}_h = Cast<to = 10>({a}) {y} = Cast<to = 1>({y}_h)",
    "{y}_d = Cast<to = 11>({a}) {y} = CastLike({y}_d, {b})",
    "{y}_n = Cast<to = 1>(n) {y} = Sub({a}, {y}_n)",
    "{y}_k = Constant<value_float = 0.5>() {y} = Mul({a}, {y}_k)",
    "{y}_s = Shape({a}) {y}_k = ConstantOfShape<value = float[1] {{1}}>({y}_s) {y} = Add({b}, {y}_k)",
    "{y}_c = Less({a}, {b}) {y} = Where({y}_c, {a}, {b})",
    "{y}_q = QuantizeLinear({a}, s, z) {y} = DequantizeLinear({y}_q, s, z)",
    "{y} = If(c) <then_branch = t () => (float[4,4] {y}_t) {{{y}_t = Sub({a}, w)}},"
    "else_branch = e () => (float[4,4] {y}_e) {{{y}_e = Cast<to = 1>({b})}}>",
    "{y}_g = Constant<value = bool {{1}}>() {y} = Loop(n, {y}_g, {a})"
    "<body = b (int64 {y}_i, bool {y}_c, float[4,4] {y}_s)"
    "=> (bool {y}_d, float[4,4] {y}_t) {{{y}_d = Identity({y}_c) "
    "{y}_m = Min({y}_s, {b}) {y}_t = Sin({y}_m)}}>",
]


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["fp16", "bf16"]), st.booleans(), st.booleans())
def test_any_split_of_a_random_graph_is_valid_and_runs(data, short, keep, condition):
    values, body = ["x"], ""
    for i in range(data.draw(st.integers(1, 8))):
        a, b = (data.draw(st.sampled_from([*values[::-1], "w"])) for _ in range(2))
        body += data.draw(st.sampled_from(STEPS)).format(y=f"v{i}", a=a, b=b) + "\n"
        values.append(f"v{i}")
    outputs = " ".join(sorted({values[-1], *data.draw(st.lists(st.sampled_from(values[1:]), max_size=3))}))
    constants = {"w": normal(4, 4, seed=1) / 2, "s": np.float32(1 / 32), "z": np.int8(0)}
    model = square(
        body, outputs, ", int64 n, bool c", opset=data.draw(st.sampled_from([19, 22])), **constants
    )
    high = [node.name for node in nodes(model) if data.draw(st.booleans())]
    low = [node.name for node in nodes(model) if node.name not in high]
    result = convert(model, high, low, keep_io_types=keep, low_precision_type=short)

    feed = {"x": X, "n": np.array(2), "c": np.array(condition)}
    for got, want in zip(run_checked(result, **feed), ReferenceEvaluator(model).run(None, feed), strict=True):
        np.testing.assert_allclose(got, want, 0.03, 0.1)  # a quantizer may move by a step
    found = types(result)
    for graph in graphs(result):
        made = [(n.input[0], found[n.output[0]]) for n in graph.node if "_cast_to_" in n.name]
        assert len(made) == len(set(made))
    assert all(found[node.input[0]] != found[node.output[0]] for node in nodes(result, "Cast"))
