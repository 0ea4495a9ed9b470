"""The native RNN, GRU, LSTM and DynamicQuantizeLSTM."""

import numpy as np
import pytest

import sonnx_q
from tests.ops.cases import codes, normal
from tests.runtime.plans import check, graph

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, attributes="", size=21, batch=3, times=5, dtype=np.float32, inputs="x, w, r, b, n, h"):
    directions, columns = 1 + ("bidirectional" in attributes), GATES[op] * size
    first = "layout = 1" in attributes
    state = (batch, directions, size) if first else (directions, batch, size)
    shapes = {"w": (columns, 7), "r": (columns, size), "b": (2 * columns,), "p": (3 * size,)}
    weights = {k: (normal(directions, *x) / x[-1] ** 0.5).astype(dtype) for k, x in shapes.items()}
    feed = {
        "x": normal(*((batch, times) if first else (times, batch)), 7),
        "h": normal(*state),
        "c": normal(*state),
    }
    feed = {k: x.astype(dtype) for k, x in feed.items()}
    feed["n"] = np.resize(np.int32([times - 1, 0, times, 1]), batch)
    outputs = ("y", "last_h", "last_c")[: 2 + (op == "LSTM")]
    settings = ", ".join(filter(None, [f"hidden_size = {size}", attributes]))
    used = inputs.split(", ")
    feed, weights = ({k: x for k, x in both.items() if k in used} for both in (feed, weights))
    return f"{', '.join(outputs)} = {op} <{settings}> ({inputs})", feed, weights, outputs


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attributes", "inputs"),
    [
        ("RNN", "clip = 0.8", "x, w, r, b, n, h"),
        ("GRU", "layout = 1", "x, w, r, b, n, h"),
        ("GRU", "linear_before_reset = 1", "x, w, r, b, n, h"),
        ("LSTM", "clip = 1.5, layout = 1", "x, w, r, b, n, h, c, p"),
        ("LSTM", "input_forget = 1", "x, w, r"),
    ],
)
def test_cells(isa, op, attributes, inputs, direction):
    text, feed, weights, outputs = layer(op, f'direction = "{direction}", {attributes}', inputs=inputs)
    check(text, feed, weights, [f"recurrent {op.lower()} float32"], outputs=outputs)


@pytest.mark.parametrize(
    "names",
    [
        '"HardSigmoid", "ScaledTanh", "Softsign"',
        '"Affine", "LeakyRelu", "Relu"',
        '"Sigmoid", "ThresholdedRelu", "Tanh"',
    ],
)
def test_activations(names):
    parameters = "activation_alpha = [0.3, 0.6], activation_beta = [0.4, 0.7]"
    text, feed, weights, outputs = layer("LSTM", f"activations = [{names}], {parameters}")
    check(text, feed, weights, outputs=outputs)


def test_halves():
    text, feed, weights, outputs = layer("LSTM", dtype=np.float16)
    check(text, feed, weights, outputs=outputs)


@pytest.mark.parametrize(("op", "batch"), [("LSTM", 1), ("GRU", 2), ("LSTM", 17)])
def test_the_same_bits_on_any_threads(op, batch):
    text, feed, weights, outputs = layer(op, 'direction = "bidirectional"', size=300, batch=batch, times=3)
    expected = check(text, feed, weights, outputs=outputs).run(feed)
    for threads in (1, 2, 16):
        actual = sonnx_q.prepare(graph(text, feed, weights, outputs), threads=threads).run(feed)
        np.testing.assert_equal(tuple(actual), tuple(expected))


def test_wrong_lengths_are_named():
    text, feed, weights, outputs = layer("GRU")
    with pytest.raises(sonnx_q.InputError, match="length"):
        sonnx_q.prepare(graph(text, feed, weights, outputs)).run(feed | {"n": np.int32([9, 1, 1])})


@pytest.mark.parametrize(("dtype", "by_column", "size"), [(np.int8, False, 21), (np.uint8, True, 70)])
def test_int8_lstm(isa, dtype, by_column, size):
    _, feed, weights, outputs = layer("LSTM", "bidirectional", size, inputs="x, b, n, h, c, p")
    each = (2, 4 * size) if by_column else (2,)
    for name, rows in ("w", 7), ("r", size):
        weights |= {name: codes(dtype, 2, rows, 4 * size), f"{name}s": (1 + normal(*each) ** 2) / 2000}
        weights[f"{name}z"] = codes(dtype, *each) * by_column
    text = (
        "y, last_h, last_c = com.microsoft.DynamicQuantizeLSTM"
        f' <hidden_size = {size}, direction = "bidirectional">'
        " (x, w, r, b, n, h, c, p, ws, wz, rs, rz)"
    )
    check(text, feed, weights, ["recurrent lstm int8"], outputs=outputs)
