"""Each kind of bad input, end to end and under a cap on memory. Others test each check in depth."""

import gc
import signal
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import sonnx_q
from sonnx_q import InputError, InvalidModelError, UnsupportedError
from tests.capped import run_capped
from tests.networks import mlp, normal, resnet, transformer_block
from tests.ops.cases import ints
from tests.runtime.plans import by_definition, graph
from tests.texts import parsed


def of_nodes(text):
    return parsed(f"g(float[2] x) => (float[2] y) {{ {text} }}").SerializeToString()


def with_weight(size=2, **fields):
    model = parsed("g(float[2] x) => (float[2] y) { y = Add(x, w) }")
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[size], **fields)
    return model.SerializeToString()


def stored_in(location, size=2):
    return with_weight(size, data_location="EXTERNAL", external_data=[{"key": "location", "value": location}])


BAD_FILES = [
    (b"", InvalidModelError, r"m\.onnx is empty"),
    (mlp().SerializeToString()[:5000], InvalidModelError, r"m\.onnx is truncated"),
    (b"version https://git-lfs.github.com/spec/v1\n", InvalidModelError, r"m\.onnx is a Git LFS pointer"),
    (stored_in("absent.bin"), InvalidModelError, r"'w'.*absent\.bin"),
    (stored_in("four.bin"), InvalidModelError, r"'w'.*four\.bin"),
    (stored_in("four.bin", 2**40), InvalidModelError, r"'w'.*four\.bin"),
    (stored_in("../outside.bin"), InvalidModelError, "'w'.*outside the model's folder"),
    (with_weight(raw_data=b"1234"), InvalidModelError, "'w'"),
    (with_weight(2**40, float_data=[1]), InvalidModelError, "'w'"),
    (of_nodes("a = Frob(x) y = Knob(a)"), UnsupportedError, "(?s)Frob.*Knob"),
    (of_nodes("a = Relu(y) y = Add(x, a)"), InvalidModelError, "cycle.*Relu"),
    (of_nodes("y = Add(x, ghost)"), InvalidModelError, "'ghost'"),
]


def load_bad_files(folder):
    path = Path(folder, "model", "m.onnx")
    path.parent.mkdir()
    path.with_name("four.bin").write_bytes(bytes(4))
    Path(folder, "outside.bin").write_bytes(bytes(8))
    for content, kind, message in BAD_FILES:
        path.write_bytes(content)
        with pytest.raises(kind, match=message):
            sonnx_q.prepare(path)


def test_bad_files(tmp_path):
    run_capped(load_bad_files, tmp_path)


RUN = """g(float[n, m] x, float[k, 2] w, int64[2] i) => (float[a, b] y) {{ {} }}"""
GOOD = {"x": np.ones((2, 2), np.float32), "w": np.ones((2, 2), np.float32), "i": ints(1, 1)}
TALL = np.ones((50_000, 1), np.float32)
TOO_LARGE = "node.*(too large|Unable) to allocate"
BAD_RUNS = [
    ("y = Relu(x)", {"x": None}, "'x'"),
    ("y = Relu(x)", {"z": GOOD["x"]}, "no input 'z'"),
    ("y = Relu(x)", {"w": TALL}, "'w' has shape"),
    ("y = Gather(x, i)", {"i": ints(0, 2)}, "Gather node.*2 is out of range"),
    ("y = MatMul(x, w)", {"x": TALL}, "MatMul node"),
    ("y = Add(x, w)", {"x": TALL}, "Add node"),
    ("n = Constant<value_ints = [1]>() h = Gather(i, n) y, z = TopK(x, h)", {"i": ints(1, -1)}, "K is -1"),
    # 10 GB each, which a large machine would grant without the cap.
    ("t = Transpose(x) y = Add(x, t)", {"x": TALL}, TOO_LARGE),
    ("t = Transpose(x) y = MatMul(x, t)", {"x": TALL}, TOO_LARGE),
    ("y = Tile(x, i)", {"i": ints(25_000, 25_000)}, TOO_LARGE),
    ("y = ConstantOfShape(i)", {"i": ints(50_000, 50_000)}, "output 'y'.*too large to allocate"),
    ("y = Expand(x, i)", {"x": TALL, "i": ints(1, 50_000)}, "output 'y'.*too large to allocate"),
]


def make_bad_runs():
    for text, changes, message in BAD_RUNS:
        rep = sonnx_q.prepare(parsed(RUN.format(text)), threads=2)
        [before] = rep.run(GOOD)
        with pytest.raises(InputError, match=message):
            rep.run({name: x for name, x in (GOOD | changes).items() if x is not None})
        np.testing.assert_array_equal(rep.run(GOOD)[0], before)


def test_bad_runs_leave_the_rep_working():
    run_capped(make_bad_runs)


COUNTING = """g(int64 trips, float x) => (float y) {{
    y = Loop(trips, "", x) <body = b(int64 i, bool c, float a) => (bool c, float {}) {{ {} }}>
}}"""


def interrupt_loops():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    for body, expected in [(("z", "z = Add(a, x)"), 4), (("a", ""), 1)]:
        rep = sonnx_q.prepare(parsed(COUNTING.format(*body)))
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012 (the signal may come at once)
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            rep.run([2**63 - 1, 1.0])
        assert rep.run([3, 1.0])[0] == expected


def test_an_interrupt_stops_an_endless_loop():
    run_capped(interrupt_loops)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) << 10


def run_with_changing_shapes():
    """Native steps, a step that replays, and runs that fail."""
    images = resnet()
    for axis in (2, 3):
        images.graph.input[0].type.tensor_type.shape.dim[axis].Clear()
    replayed = parsed("g(float[n, m] x) => (float[n, m] y) { a = Asinh(x) y = MatMul(a, x) }")
    convolve, attend, square = (
        sonnx_q.prepare(m, threads=2) for m in (images, transformer_block(), replayed)
    )
    noise, sizes, failures = normal(0, 1 << 14), [], 0
    for run, (n, m) in enumerate(np.random.default_rng(0).integers(2, 40, (10_000, 2))):
        convolve.run([noise[: 3 * n * m].reshape(1, 3, n, m)])
        attend.run([noise[: 64 * (n + m)].reshape(1, -1, 64)])
        try:
            square.run([noise[: n * (n + m % 2)].reshape(n, -1)])
        except InputError:
            failures += 1
        if run % 1000 == 999:
            sizes.append(resident_bytes())
    assert 0 < failures < 10_000
    # A leak shows in every thousand runs. A fragmented heap grows by a megabyte, once.
    print(int(np.median(np.diff(sizes))))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's count of resident memory")
def test_memory_is_flat_over_ten_thousand_runs_with_changing_shapes():
    assert int(run_capped(run_with_changing_shapes)) < 100 * 1000  # 100 bytes a run


X, BYTES, SCALE = normal(0, 2, 4, 3), np.ones((2, 4, 3), np.int8), np.float32(0.5)
OVERLOOKED = [
    ('y = Cast <to = 10, round_mode = "odd"> (x)', X, {}, "round_mode"),
    ("y = MaxPool <kernel_shape = [2], storage_order = 5> (x)", X, {}, "storage_order"),
    ("y, z = Split(x)", X, {}, "num_outputs"),
    ('y = Min(x, "", x)', X, {}, "left out"),
    ("y = Transpose <perm: ints = []> (x)", X, {}, "perm"),
    ("y = ReduceMean(x, a)", X, {"a": ints(1)[None]}, "axes"),
    ("y = PRelu(x, a)", X[..., :1], {"a": X[0, 0]}, "slope"),
    ("y = Gemm(x, w, c)", X[0, :1], {"w": X[0].T, "c": X[..., 0]}, "Gemm node"),
    ("y = QuantizeLinear(x, s, z)", X, {"s": SCALE, "z": BYTES[0, :, 0]}, "zero point has shape"),
    (
        "f = DequantizeLinear(x, s, z) \n y = QuantizeLinear <precision = -5> (f, s, z)",
        BYTES,
        {"s": SCALE, "z": np.int8(0)},
        "-5",
    ),
    (
        "t = DequantizeLinear <axis = 5> (c, s) \n y = Gather(t, x)",
        ints(0),
        {"c": BYTES[0], "s": X[0, 0]},
        "axis 5",
    ),
    (
        "y = QLinearConv(x, s, z, w, s, z, s, z, b)",
        BYTES,
        {"s": SCALE, "z": np.int8(0), "w": BYTES, "b": np.int32(1)},
        "bias",
    ),
    (
        "y = QLinearConv(x, s, z, w, t, z, s, z)",
        BYTES,
        {"s": SCALE, "z": np.int8(0), "w": BYTES, "t": np.ones((1, 2), np.float32)},
        r"got shape \(1, 2\)",
    ),
    (
        "y = com.microsoft.QLinearGlobalAveragePool(x, s, z, s, z, s)",
        BYTES,
        {"s": SCALE, "z": np.int8(0)},
        "6 inputs",
    ),
]


@pytest.mark.parametrize(("text", "x", "weights", "message"), OVERLOOKED)
def test_a_native_step_does_not_hide_a_bad_node(text, x, weights, message):
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.run_model(graph(text, {"x": x}, weights, dynamic=True), [x])


def test_a_window_far_larger_than_its_input_costs_nothing():
    text = f'y = MaxPool <kernel_shape = [{2**40}], auto_pad = "SAME_UPPER"> (x)'
    [y] = by_definition(graph(text, {"x": X}), {"x": X})
    np.testing.assert_array_equal(y, np.broadcast_to(X.max(2, keepdims=True), X.shape))
