import signal
import threading

import numpy as np
import pytest
from onnx import numpy_helper

import sonnx_q
from sonnx_q.ops.interpreter import Interpreter
from tests.ops.cases import normal
from tests.runtime.plans import assert_same, by_definition, python_steps
from tests.runtime.test_linear import nvfp4
from tests.texts import assert_agrees_with_onnxruntime, parsed

MODEL = """
g (float[3, 32] x, bool flag, int64 trips) => (float[3, 32] y, float[?, 3, 32] all) {
    s = DequantizeLinear(s8, g)
    w = DequantizeLinear <axis = -1, block_size = 16> (c, s)
    outside = Relu(x)
    y, all = Loop(trips, , x) <body = body (int64 i, bool going, float[3, 32] h) => (bool still, next, seen) {
        still = Identity(going)
        seen = Neg(outside)
        next = If(flag) <
            then_branch = a () => (t) { p = Gemm <transB = 1> (h, w)  t = Add(p, outside) },
            else_branch = b () => (e) { e = Mul(h, outside) }
        >
    }>
}
"""


@pytest.mark.parametrize("flag", [True, False])
def test_nested_bodies_run_natively_on_outer_values_and_weights(flag, monkeypatch):
    model = parsed(MODEL, 23)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), n) for n, w in nvfp4(32, 32).items()
    )
    feed = {"x": normal(3, 32), "flag": np.array(flag), "trips": np.array(3)}
    rep, wanted = sonnx_q.prepare(model), by_definition(model, feed)
    monkeypatch.delattr(Interpreter, "compute")  # from here on, no definition can run
    for actual, expected in zip(rep.run(feed), wanted, strict=True):
        assert_same(actual, expected)


def with_weights(text):
    model = parsed(text, 23)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), n) for n, w in nvfp4(32, 32).items()
    )
    return model


def test_the_profile_lists_the_steps_that_ran_inside():
    feed = {"x": normal(3, 32), "flag": np.array(True), "trips": np.array(3)}
    profile = sonnx_q.prepare(with_weights(MODEL)).profile(feed)
    inside = [step.kernel for step in profile][1:]
    assert inside == ["loop", "identity", "map", "if", "linear float4_e2m1fn"]
    assert [name.split()[0] for name in profile[-1].nodes] == ["Gemm", "Add"]
    assert all(step.seconds > 0 for step in profile)


WHILE = """
g (float[2] x, bool go) => (float[2] y, float[?, 2] all) {
    y, all = Loop(, go, x) <body = b (int64 i, bool on, float[2] h) => (bool still, next, float[2] seen) {
        next = Add(h, h)
        seen = Neg(h)
        top = ReduceMax <keepdims = 0> (next)
        limit = Constant <value = float {100}> ()
        still = Less(top, limit)
    }>
}
"""


@pytest.mark.parametrize("go", [True, False])
def test_a_loop_ends_by_its_condition(go):
    feed = {"x": np.float32([1, 3]), "go": np.array(go)}
    assert_agrees_with_onnxruntime(parsed(WHILE), **feed)
    assert python_steps(parsed(WHILE), feed) == []


def test_an_endless_loop_can_be_interrupted():
    rep = sonnx_q.prepare(parsed(WHILE))
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            rep.run({"x": np.float32([0, 0]), "go": np.array(True)})
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (-1, -2)])
@pytest.mark.parametrize("directions", [(0, 0), (1, 0), (1, 1)])
def test_scan_along_any_axis(axes, directions):
    model = parsed(f"""
    g (float[3, 3] start, float[3, 3, 3] x) => (float[3, 3] y, float[3, 3, 3] all) {{
        y, all = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [{axes[0]}], scan_output_axes = [{axes[1]}],
            scan_input_directions = [{directions[0]}], scan_output_directions = [{directions[1]}],
            body = body (float[3, 3] h, float[3, 3] row) => (float[3, 3] next, float[3, 3] seen) {{
                next = MatMul(h, row)
                seen = Sub(next, start)
            }}>
    }}""")
    feed = {"start": normal(3, 3), "x": normal(3, 3, 3)}
    assert_agrees_with_onnxruntime(model, **feed)
    assert python_steps(model, feed) == []


BRANCHES = """
g (float[n, 32] x, bool flag) => (y) {
    y = If(flag) <
        then_branch = a () => (t) { w = Constant <value = float[1] {2}> ()  t = Mul(x, w) },
        else_branch = b () => (e) { p = Asinh(x)  e = MatMul(p, x) }
    >
}
"""


def test_an_error_in_a_body_names_the_way_to_it():
    rep = sonnx_q.prepare(parsed(BRANCHES))
    with pytest.raises(sonnx_q.InputError, match=r"If node.*: MatMul node with output 'e'"):
        rep.run([normal(3, 32), np.array(False)])


def test_a_python_step_in_a_body_says_why():
    feed = {"x": normal(32, 32), "flag": np.array(False)}
    assert python_steps(parsed(BRANCHES), feed) == [(("Asinh node with output 'p'",), "Asinh has no kernel")]


def test_a_carried_value_that_grows_keeps_only_its_other_sizes():
    model = parsed("""
    g (float[1, 3] x, int64 trips) => (int64[2] shape, int64[?, 2] shapes) {
        y, shapes = Loop(trips, , x) <body = b (int64 i, bool on, h) => (bool still, next, int64[2] own) {
            still = Identity(on)
            next = Concat <axis = 0> (h, x)
            own = Shape(h)
        }>
        shape = Shape(y)
    }""")
    shape, shapes = sonnx_q.run_model(model, [normal(1, 3), np.array(2)])
    assert (shape.tolist(), shapes.tolist()) == ([3, 3], [[1, 3], [2, 3]])
