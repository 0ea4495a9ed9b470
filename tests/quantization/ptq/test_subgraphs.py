"""A layer inside If, Loop or Scan is treated as the same layer in a main graph is."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import sonnx_q
from tests.networks import distance, error_of, normal, tokens
from tests.support import run_onnxruntime
from tests.tools_support import nodes, parsed

WEIGHTS = {
    "w0": normal(0, 64, 64, scale=0.02),
    "b0": normal(1, 64, scale=0.1),
    "w1": normal(2, 64, 64, scale=0.2),
    "b1": normal(3, 64, scale=0.1),
}
YES, NO = np.array(True), np.array(False)


def layers(p, x="x"):
    return f"""{p}p0 = MatMul({x}, w0) {p}s0 = Add({p}p0, b0) {p}h = Tanh({p}s0)
        {p}p1 = MatMul({p}h, w1) {p}y = Add({p}p1, b1)"""


def branch(p, body=None):
    return f"{p} () => (float[n, 64] {p}y) {{ {body or layers(p)} }}"


def flat():
    return parsed(f"g (float[n, 64] x, bool c) => (float[n, 64] y) {{ {layers('')} }}", **WEIGHTS)


def choice(then, otherwise, **weights):
    text = f"y = If(c) <then_branch = {then}, else_branch = {otherwise}>"
    return parsed(f"g (float[n, 64] x, bool c) => (float[n, 64] y) {{ {text} }}", **WEIGHTS | weights)


def one_branch():
    return choice(branch("t"), branch("e", "ey = Neg(x)"))


def merged():
    return choice(branch("t"), branch("e"))


def nested():
    inner = f"oy = If(c) <then_branch = {branch('t')}, else_branch = {branch('i', 'iy = Abs(x)')}>"
    return choice(branch("o", inner), branch("e", "ey = Neg(x)"))


def feeds(seed, flags=(YES,) * 4):
    return [feed | {"c": flag} for feed, flag in zip(tokens(seed, len(flags)), flags, strict=True)]


def outputs(model, data):
    rep = sonnx_q.prepare(model)
    return [rep.run(feed)[0] for feed in data]


def record(model):
    return json.loads(model.metadata_props[0].value)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4", "nvfp4"])
@pytest.mark.parametrize("build", [one_branch, merged, nested])
def test_a_branch_is_quantized_as_the_same_layers_without_one(build, scheme):
    options = {"activations": scheme != "int4"}
    expected = outputs(sonnx_q.quantize(flat(), scheme, feeds(0), **options), feeds(1))
    small = sonnx_q.quantize(build(), scheme, feeds(0), **options)
    onnx.checker.check_model(small, full_check=True)
    assert distance(outputs(small, feeds(1)), expected) < 1e-5


def test_a_branch_is_calibrated_on_the_feeds_that_reach_it():
    strays = [{"x": 1000 * feed["x"], "c": NO} for feed in feeds(2)]
    with ThreadPoolExecutor(2) as executor:
        small = sonnx_q.quantize(one_branch(), "int8", 3 * strays + feeds(0), executor=executor)
    expected = outputs(sonnx_q.quantize(flat(), "int8", feeds(0)), feeds(1))
    assert distance(outputs(small, feeds(1)), expected) < 1e-5
    assert "uncalibrated" not in record(small)


def test_both_branches_of_a_merged_model_calibrate_its_one_copy_of_the_weights():
    both = (YES, NO, NO, YES)
    small = sonnx_q.quantize(merged(), "int4", feeds(0, both))
    assert sum(x.data_type == onnx.TensorProto.INT4 for x in small.graph.initializer) == 2
    as_flat = distance(
        outputs(sonnx_q.quantize(flat(), "int4", feeds(0)), feeds(1)), outputs(flat(), feeds(1))
    )
    plain = distance(outputs(sonnx_q.quantize(flat(), "int4"), feeds(1)), outputs(flat(), feeds(1)))
    found = distance(outputs(small, feeds(1, both)), outputs(flat(), feeds(1)))
    assert found < 1.2 * as_flat < 0.6 * plain


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_merged_model_for_no_target_loads_in_onnx_runtime_and_stays_packed_here(scheme):
    small = sonnx_q.quantize(merged(), scheme, activations=False)
    rep = sonnx_q.prepare(small)
    for feed in feeds(1, (YES, NO)):
        fused = onnxruntime.InferenceSession(small.SerializeToString())
        np.testing.assert_allclose(fused.run(None, feed)[0], rep.run(feed)[0], atol=1e-4)
        assert [step.kernel for step in rep.profile(feed)] == ["if", *2 * [f"linear {scheme}"]]


def test_layers_that_no_feed_reaches_are_named_and_their_inputs_stay_float(caplog):
    small = sonnx_q.quantize(merged(), "int8", feeds(0))
    assert record(small)["uncalibrated"] == ["ep0 in e", "ep1 in e"]
    assert "no calibration feed reaches these layers" in caplog.text
    assert [node.input[0][0] in "xt" for node in nodes(small, "QuantizeLinear")] == [True, True]
    assert error_of(small, merged(), feeds(1, (YES, NO))) < 0.03


LOOP = f"""g (float[n, 64] x) => (float[n, 64] y) {{
    three = Constant<value = int64 {{3}}>()
    y = Loop(three, "", x) <body = b (int64 i, bool go, float[n, 64] s) => (bool on, float[n, 64] by) {{
        on = Identity(go) {layers("b", "s")}
    }}>
}}"""
SCAN = f"""g (float[n, 64] x) => (float[n, 64] y) {{
    y = Scan(x) <num_scan_inputs = 1, body = b (float[64] s) => (float[64] by) {{ {layers("b", "s")} }}>
}}"""


@pytest.mark.parametrize("text", [LOOP, SCAN], ids=["Loop", "Scan"])
def test_every_iteration_calibrates_a_body(text):
    model = parsed(text, **WEIGHTS)
    small = sonnx_q.quantize(model, "int8", tokens(0), algorithm="minmax")
    hidden = [np.tanh(feed["x"] @ WEIGHTS["w0"] + WEIGHTS["b0"]) for feed in tokens(0)]
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in small.graph.node[-1].attribute[-1].g.initializer}
    assert stored["bh_scale"] == pytest.approx(np.ptp(np.concatenate(hidden)) / 255, rel=0.02)
    assert stored["s_scale"] == pytest.approx(np.ptp(np.concatenate([x["x"] for x in tokens(0)])) / 255)
    assert distance(outputs(small, tokens(1)), [run_onnxruntime(small, x)[0] for x in tokens(1)]) < 0.01
    truth = [run_onnxruntime(model, feed)[0] for feed in tokens(1)]
    plain, informed = (
        outputs(sonnx_q.quantize(model, "int4", data), tokens(1)) for data in (None, tokens(0))
    )
    assert distance(informed, truth) < 0.8 * distance(plain, truth)


def test_max_error_finds_the_harmful_layer_inside_a_branch():
    w1 = WEIGHTS["w1"].copy()
    w1[::16] *= 50  # large weights on inputs that are zero cost the others their precision
    w0, b0 = WEIGHTS["w0"].copy(), WEIGHTS["b0"].copy()
    w0[:, ::16], b0[::16] = 0, 0
    model = choice(branch("t"), branch("e", "ey = Neg(x)"), w0=w0, b0=b0, w1=w1)
    small = sonnx_q.quantize(model, "int4", feeds(0), algorithm="rtn", max_error=0.2)
    assert record(small)["other_formats"] == {"int8": ["tp1"]}


def test_compare_blames_the_layer_inside_a_branch():
    small = sonnx_q.quantize(merged(), "int4", exclude=["tp0", "ep0"])
    found = sonnx_q.compare(merged(), small, feeds(0, (YES, NO)))
    assert {layer.name for layer in found.ranked[:2]} == {"tp1", "ep1"}
    assert [layer.own_error for layer in found.ranked[2:]] == [0] * 8
    expected = sonnx_q.compare(flat(), sonnx_q.quantize(flat(), "int4", exclude="p0"), feeds(0)[0]).ranked[0]
    assert next(x for x in found.layers if x.name == "tp1").own_error == pytest.approx(expected.own_error)


def test_compare_separates_a_loop_layers_own_error_from_what_the_state_carries():
    model = parsed(LOOP, **WEIGHTS)
    found = sonnx_q.compare(model, sonnx_q.quantize(model, "int8", tokens(0), exclude="bp0"), tokens(1))
    first = next(layer for layer in found.layers if layer.name == "bp0")
    assert first.own_error == 0 < first.accumulated_error
    assert found.ranked[0].name == "bp1"
    assert [x.format for x in found.ranges] == ["uint8"]


def test_quantize_and_compare_read_feeds_from_a_path(tmp_path):
    for i, feed in enumerate(feeds(0)):
        np.savez(tmp_path / f"{i}.npz", **feed)
    small = sonnx_q.quantize(flat(), "int8", tmp_path)
    assert small == sonnx_q.quantize(flat(), "int8", feeds(0))
    assert sonnx_q.compare(flat(), small, str(tmp_path / "1.npz")) == sonnx_q.compare(
        flat(), small, feeds(0)[1]
    )
