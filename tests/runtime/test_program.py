import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q.kernels import machine
from tests.ops.cases import ints, normal
from tests.runtime.plans import by_definition, graph, python_steps

FEED = {"x": normal(64, 128)}
WEIGHTS = {"w": normal(128, 128) / 11}
LAYERS = "a = MatMul(x, w) \n b = Asinh(a) \n c = MatMul(b, w) \n y = Softmax(c)"


def layers():
    return graph(LAYERS, FEED, WEIGHTS, dynamic=True)


def test_results_belong_to_the_caller():
    text = (
        "y = Identity(x) \n z = Identity(w) \n a = Relu(x) \n b = Identity(a) \n s = SequenceConstruct(x, w)"
    )
    rep = sonnx_q.prepare(graph(text, FEED, WEIGHTS, outputs=("y", "z", "a", "b", "s")))
    x = FEED["x"].copy()
    *first, sequence = rep.run([x])
    for i, result in enumerate([*first, *sequence]):
        assert result.flags.c_contiguous
        result[...] = i
    second = rep.run([x])
    assert [result[0, 0] for result in [*first, *sequence]] == [0, 1, 2, 3, 4, 5]
    np.testing.assert_array_equal(x, FEED["x"])
    np.testing.assert_array_equal(second["z"], WEIGHTS["w"])


def test_results_outlive_their_rep():
    [y] = sonnx_q.prepare(layers()).run(FEED)
    sonnx_q.prepare(layers()).run([FEED["x"] * 2])
    np.testing.assert_allclose(y, by_definition(layers(), FEED)[0], 1e-4)


def test_eight_threads_on_one_rep_give_the_single_threaded_results():
    feeds = [[normal(rows, 128)] for rows in range(1, 200, 5)] * 4
    alone, shared = sonnx_q.prepare(layers(), threads=1), sonnx_q.prepare(layers(), threads=4)
    with ThreadPoolExecutor(8) as pool:
        for feed, [y] in zip(feeds, pool.map(shared.run, feeds), strict=True):
            np.testing.assert_array_equal(y, alone.run(feed)[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_run_leaves_the_child_a_working_rep():
    rep, done = sonnx_q.prepare(layers(), threads=2), threading.Event()
    [expected] = rep.run(FEED)

    def keep_running():
        while not done.is_set():
            rep.run(FEED)

    thread = threading.Thread(target=keep_running)
    thread.start()
    try:
        for _ in range(5):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(int(not np.array_equal(rep.run(FEED)[0], expected)))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()


def test_a_pickle_holds_the_path_and_not_the_weights(tmp_path):
    onnx.save(layers(), tmp_path / "m.onnx")
    rep = sonnx_q.prepare(tmp_path / "m.onnx")
    stored = pickle.dumps(rep)
    assert len(stored) < WEIGHTS["w"].nbytes / 10
    np.testing.assert_array_equal(pickle.loads(stored).run(FEED)[0], rep.run(FEED)[0])


def test_a_rep_outlives_its_file(tmp_path):
    onnx.save(
        graph(
            LAYERS + "\n z = Asinh(w) \n n = Neg(w) \n u = Mod <fmod = 1> (x, w)",
            {"x": WEIGHTS["w"]},
            WEIGHTS,
            ("y", "z", "u"),
        ),
        tmp_path / "m.onnx",
    )
    rep, feed = sonnx_q.prepare(tmp_path / "m.onnx"), [normal(128, 128)]
    before = rep.run(feed)
    (tmp_path / "m.onnx").write_bytes(b"")
    for now, then in zip(rep.run(feed), before, strict=True):
        np.testing.assert_array_equal(now, then)
    np.testing.assert_allclose(rep.run(feed, ["a"])[0], feed[0] @ WEIGHTS["w"], 1e-4, 1e-5)  # packed already
    with pytest.raises(sonnx_q.InvalidModelError, match="has changed"):
        rep.run(feed, outputs=["n"])


def test_inner_values_can_be_asked_for():
    rep = sonnx_q.prepare(layers())
    np.testing.assert_allclose(rep.run(FEED, outputs=["a"])["a"], FEED["x"] @ WEIGHTS["w"], 1e-4, 1e-5)
    with pytest.raises(sonnx_q.InputError, match="no value named 'nothing'"):
        rep.run(FEED, outputs=["nothing"])


@pytest.mark.parametrize(
    ("text", "good", "bad", "message"),
    [
        ("y = MatMul(x, w)", normal(2, 128), normal(2, 5), r"MatMul node.*\b5\b"),
        ("y = Gather(w, x)", ints(127), ints(128), "Gather node.*128 is out of range"),
        ("y = ConstantOfShape(x)", ints(2, 2), ints(2**22, 2**22), "too large to allocate"),
        (
            "e = Expand(w, x) \n y = Relu(e)",
            ints(2, 1, 1),
            ints(2**30, 1, 1),
            "Relu node.*too large to allocate",
        ),
        ("y = Expand(w, x)", ints(2, 1, 1), ints(2**62, 1, 1), "Expand node"),
    ],
)
def test_a_bad_run_names_its_node_and_leaves_the_rep_working(text, good, bad, message):
    rep = sonnx_q.prepare(graph(text, {"x": good}, WEIGHTS, dynamic=len(good.shape) > 1))
    [before] = rep.run([good])
    with pytest.raises(sonnx_q.InputError, match=message):
        rep.run([bad])
    np.testing.assert_array_equal(rep.run([good])[0], before)


def test_an_interrupt_stops_a_native_run():
    plan = machine.Plan(machine.new_engine(1), 1)
    value, reached = 0, []
    for _ in range(5000):
        value = plan.add_step("matmul", {}, [value, 0], 1, None)
    plan.seal([plan.add_step(None, {}, [value], 1, reached.append)])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        plan.run([np.eye(1000, dtype=np.float32)])
    assert not reached


def test_the_profile_has_every_node():
    profile = sonnx_q.prepare(layers()).profile(FEED)
    assert [step.kernel for step in profile] == ["linear float32", "python", "linear float32", "softmax"]
    assert [step.nodes[0].split()[0] for step in profile] == ["MatMul", "Asinh", "MatMul", "Softmax"]
    assert all(step.seconds > 0 for step in profile)
    assert "2  linear float32" in str(profile)


@pytest.mark.parametrize(
    ("option", "value"), [("threads", 0), ("threads", 1.5), ("precision", "quick"), ("device", "CUDA")]
)
def test_bad_options(option, value):
    with pytest.raises(sonnx_q.SonnxError, match=option):
        sonnx_q.prepare(layers(), **{option: value})


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("SONNX_Q_ISA", "mmx")
    with pytest.raises(sonnx_q.UnsupportedError, match=r"SONNX_Q_ISA.*scalar"):
        sonnx_q.prepare(layers())


@pytest.mark.parametrize(
    ("text", "feed", "reason"),
    [
        ("y = Det(x)", {"x": normal(2, 2)}, "Det has no kernel"),
        ("y = Softmax(x)", {"x": normal(3, dtype=np.float64)}, "float64"),
        ("y = Conv(x, w)", {"x": normal(1, 1, 4), "w": normal(1, 1, 2)}, "its weights are not constant"),
        ("y = ReduceSum(x, axes)", {"x": normal(3), "axes": ints(0)}, "its axes are not constant"),
        ("y = Pad(x, pads)", {"x": normal(3), "pads": ints(-4, 2)}, "something left to pad"),
    ],
)
def test_a_python_step_says_why_it_is_one(text, feed, reason):
    [(_, note)] = python_steps(graph(text, feed), feed)
    assert reason in note


def test_a_feed_is_checked_whatever_came_before():
    x = normal(2, 3)
    rep = sonnx_q.prepare(graph("y = Neg (x)", {"x": x}))
    for _ in range(2):
        np.testing.assert_array_equal(rep.run({"x": x})["y"], -x)
        for wrong, message in (
            ({"x": x.T}, "shape"),
            ({"z": x}, "no input"),
            ({"x": x + np.float64(1e-12)}, "float64"),
        ):
            with pytest.raises(sonnx_q.InputError, match=message):
                rep.run(wrong)
