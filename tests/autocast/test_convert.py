from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q import InputError
from sonnx_q.autocast import convert_to_mixed_precision
from tests.support import run_onnxruntime
from tests.tools_support import assert_near, normal, parsed, run_checked, types, weights

X, W = normal(2, 4), normal(4, 4, seed=1)


def model_with(body, inputs="", **constants):
    text = f"g (float[N,4] x{inputs}) => (float[N,4] y) {{h = MatMul(x, w) {body}}}"
    return parsed(text, 17, w=W, **{name: np.asarray(c) for name, c in constants.items()})


def convert(model, **options):
    """The result, and why nodes stayed in float32."""
    reasons, before = {}, model.SerializeToString()
    result = convert_to_mixed_precision(model, reasons=reasons, **options)
    assert model.SerializeToString() == before
    onnx.checker.check_model(result, full_check=True)
    return result, reasons


@pytest.mark.parametrize(("short", "full", "opset"), [("fp16", "float16", 17), ("bf16", "bfloat16", 22)])
def test_a_tame_model_is_converted_whole(short, full, opset):
    result, reasons = convert(model_with("y = Sin(h)"), low_precision_type=short)
    assert (set(types(result).values()), reasons, result.opset_import[0].version) == ({full}, {}, opset)
    assert_near(run_checked(result, x=X), [np.sin(X @ W)], 0.03)


def test_squares_that_would_overflow_stay_float32():
    model = model_with("p = Mul(h, h) m = ReduceMean<axes = [1]>(p) s = Sqrt(m) y = Div(h, s)")
    x = X * np.float32(400 / np.abs(X @ W).max())
    result, reasons = convert(model, calibration_data={"x": x})
    assert list(reasons) == ["p", "m", "s"]
    assert reasons["p"] == "'p' reaches 160000, above data_max = 512"
    assert_near(run_checked(result, x=x), run_onnxruntime(model, {"x": x}), 2e-3)
    for off in (None, np.inf):
        assert not convert(model, calibration_data={"x": x}, data_max=off)[1]


@pytest.mark.parametrize("form", ["list", "generator", "files", "folder", "reader"])
def test_every_feed_counts(tmp_path, form):
    feeds = [{"x": X}, {"x": normal(5, 4) * 1000}, {"x": X}]
    for i, feed in enumerate(feeds):
        np.savez(tmp_path / f"{i}.npz", **feed)
    stream = iter(feeds)
    data = {
        "list": feeds,
        "generator": stream,
        "files": sorted(tmp_path.iterdir()),
        "folder": str(tmp_path),
        "reader": SimpleNamespace(get_next=lambda: next(stream, None)),
    }[form]
    assert list(convert(model_with("y = Relu(h)"), calibration_data=data)[1]) == ["h", "y"]
    assert not convert(model_with("y = Relu(h)"), calibration_data=tmp_path / "0.npz")[1]


def test_constants_out_of_range_keep_their_readers():
    body = "k = Constant<value_float = 250000.0>() a = Div(h, k) b = Mul(a, big) y = Div(b, fits)"
    model = model_with(body, big=np.float32(1e6), fits=np.float32(4))
    result, reasons = convert(model, data_max=None)
    assert reasons == {
        "a": "constant 'k' reaches 250000, above init_max = 65504",
        "b": "constant 'big' reaches 1e+06, above init_max = 65504",
    }
    assert_near(run_checked(result, x=X), [X @ W], 2e-3)
    assert list(convert(model, data_max=None, init_max=3.9)[1]) == ["a", "b", "y"]


def test_values_that_would_vanish_stay_float32():
    model = model_with("a = Mul(h, small) b = Relu(a) y = Div(b, small)", small=np.float32(1e-9))
    result, reasons = convert(model)
    assert list(reasons) == ["a", "b", "y"]
    assert_near(run_checked(result, x=X), [np.maximum(X @ W, 0)], 2e-3)


def test_a_mask_is_safe_although_no_feed_masks_anything():
    body = "m = Mul(hidden, lowest) a = Add(h, m) y = Softmax(a)"
    model = model_with(body, ", float[N,4] hidden", lowest=np.finfo(np.float32).min)
    result, reasons = convert(model, calibration_data={"x": X, "hidden": 0 * X})
    assert list(reasons) == ["m", "a", "y"]
    np.testing.assert_array_equal(run_checked(result, x=X, hidden=np.ones((2, 4)))[0], np.full((2, 4), 0.25))


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"nodes_to_exclude": ["a.$"]}, ["a1", "a2"]),
        ({"nodes_to_exclude": ["1"]}, []),
        ({"op_types_to_exclude": ["Relu", "Mat"]}, ["a1"]),
        ({"nodes_to_exclude": [""], "nodes_to_include": ["h"], "op_types_to_include": ["Neg"]}, ["a1", "y"]),
        ({"data_max": 0, "nodes_to_include": [""]}, []),
        ({"custom_rule": lambda node: "a2" in node.input}, ["y"]),
        ({"custom_rule": SimpleNamespace(check=lambda node: node.op_type == "Neg")}, ["a2"]),
    ],
)
def test_exclusion_and_inclusion(options, kept):
    result, reasons = convert(model_with("a1 = Relu(h) a2 = Neg(a1) y = Abs(a2)"), **options)
    found = types(result)
    wide = [n.name for n in result.graph.node if n.op_type != "Cast" and found[n.output[0]] == "float32"]
    assert list(reasons) == wide == kept


@pytest.mark.parametrize(
    ("shape", "body", "other", "depth"),
    [
        ((2, 6), "y = MatMul(x, w)", (6, 3), 6),
        ((6, 2), "y = Gemm<transA = 1, transB = 1>(x, w)", (3, 6), 6),
        ((1, 4, 5, 5), "y = Conv<group = 2>(x, w)", (2, 2, 3, 3), 18),
        ((2, 3, 5), "y = ReduceMean<axes = [1, -1]>(x)", (), 15),
        ((2, 3, 5), "a = Constant<value_ints = [0]>() y = ReduceSum(x, a)", (), 2),
        ((2, 3), "y = ReduceL2(x)", (), 6),
        ((2, 7), "a = Constant<value_int = 1>() y = CumSum(x, a)", (), 7),
    ],
)
def test_depth_of_reduction(shape, body, other, depth):
    sizes = ",".join("?" * len(shape))
    model = parsed(f"g (float[{sizes}] x) => (float[{sizes}] y) {{{body}}}", 17, w=normal(*other))
    feed = {"x": normal(*shape)}
    assert not convert(model, calibration_data=feed, max_depth_of_reduction=depth)[1]
    assert f"{depth} terms" in convert(model, calibration_data=feed, max_depth_of_reduction=depth - 1)[1]["y"]


def test_ranges_are_measured_inside_subgraphs():
    body = """y = If(c) <else_branch = e () => (float[N,4] n) { n = Neg(h) },
        then_branch = t () => (float[N,4] d) { r = Relu(h) u = Mul(r, k) d = Div(u, k) }>"""
    model = model_with(body, ", bool c", k=np.float32(60000))
    result, reasons = convert(model)
    assert list(reasons) == ["y", "u", "d"]
    assert_near(run_checked(result, x=X, c=True), [np.maximum(X @ W, 0)], 2e-3)
    assert "not measured" in convert(model, calibration_data={"x": X, "c": np.array(True)})[1]["n"]
    assert {"n", "r"} < set(convert(model, op_types_to_exclude=["If"])[1])


def test_what_follows_a_custom_operator_cannot_be_measured():
    model = model_with("c = own.Thing(h) y = Relu(c)")
    result, reasons = convert(model)
    assert (list(reasons), weights(result)["w"].dtype) == (["c", "y"], np.float16)
    assert not convert(model, data_max=None)[1]


@pytest.mark.parametrize(
    ("scale", "codes", "kept"), [(0.5, np.int8, []), (1e-6, np.int8, ["d"]), (0.5, np.int32, ["d"])]
)
def test_a_scale_is_narrowed_only_if_it_survives(scale, codes, kept):
    model = model_with(
        "d = DequantizeLinear(q, s) y = Add(h, d)", q=np.full(4, 99, codes), s=np.float32(scale)
    )
    assert list(convert(model)[1]) == kept


def test_an_output_that_overflows_is_warned_of(caplog):
    convert(model_with("y = Mul(h, k)", k=np.float32(1e6)))
    assert "use keep_io_types=True" in caplog.text


def test_a_file_with_external_data(tmp_path):
    onnx.save(model_with("y = Relu(h)"), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    result = convert_to_mixed_precision(onnx_path=tmp_path / "m.onnx", keep_io_types=True, providers=["cpu"])
    assert_near(run_onnxruntime(result, {"x": X}), [np.maximum(X @ W, 0)], 2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_precision_type": "fp32"}, "expected 'fp16' or 'bf16'"),
        ({"nodes_to_exclude": ["("]}, "no regular expression"),
        ({"op_types_to_exclude": "Relu"}, "expected a list of strings"),
        ({"data_max": float("nan")}, "data_max is nan"),
        ({"custom_rule": "Relu"}, "custom_rule"),
        ({"calibration_data": []}, "calibration_data is empty"),
        ({"calibration_data": {"z": X}}, "no input 'z'"),
        ({"calibration_data": "missing.npz"}, "no file or folder missing.npz"),
        ({"calibration_data": __file__}, "not data; expected an .npz"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(InputError, match=message):
        convert(model_with("y = Relu(h)"), **options)


@pytest.mark.parametrize("low", ["fp16", "bf16"])
def test_sizes_that_pass_through_floats_stay_exact(low):
    text = """g(float[n] x) => (float[m] y, float[k] z) {
        shape = Shape(x)  floats = Cast<to = 1>(shape)  more = Mul(floats, two)  sizes = Cast<to = 7>(more)
        active = Relu(x)  y = Resize(active, "", "", sizes)
        less = Sub(floats, two)  share = Div(less, floats)  z = Resize(active, "", share)
    }"""
    model, feed = parsed(text, two=np.float32([2])), {"x": np.ones(4099, np.float32)}
    mixed = convert_to_mixed_precision(model, low, keep_io_types=True)
    assert [y.shape for y in run_checked(mixed, **feed)] == [y.shape for y in run_checked(model, **feed)]
    assert types(mixed)["active"] != "float32"


@pytest.mark.parametrize(
    "body",
    [
        "f = Clip(p, epsilon)  y = Log(f)",
        "f = Max(p, epsilon)  r = Unsqueeze(f, axes)  l = Log(r)  y = Squeeze(l, axes)",
        "f = Add(p, epsilon)  r = Sqrt(f)  y = Div(x, r)",
        "tiny = Less(p, epsilon)  y = Cast<to = 1>(tiny)",
    ],
)
def test_an_epsilon_keeps_its_value(body):
    text = f"g(float[3] x, float[3] p) => (float[3] y) {{ {body} }}"
    model, x = parsed(text, epsilon=np.float32(1e-10), axes=np.array([0])), np.float32([1e-3, 1e-3, 1])
    feed = {"x": x, "p": np.float32([0, 1e-9, 1])}
    mixed = convert_to_mixed_precision(model, "fp16", keep_io_types=True, data_max=None)
    np.testing.assert_allclose(run_checked(mixed, **feed), run_checked(model, **feed), rtol=2e-3)


def test_denotations_of_inputs_and_outputs_are_kept():
    model = parsed("g(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    model.graph.input[0].type.denotation = model.graph.output[0].type.denotation = "IMAGE"
    for result in (convert_to_mixed_precision(model), sonnx_q.quantize(model, "int4", target="onnxruntime")):
        assert [x.type.denotation for x in (*result.graph.input, *result.graph.output)] == ["IMAGE"] * 2
