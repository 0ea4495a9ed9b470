"""Random graphs: the plan against the NumPy definitions, and both against ONNX Runtime."""

import ml_dtypes
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import sonnx_q
from tests.ops.cases import ints
from tests.runtime.plans import by_definition, graph
from tests.support import run_onnxruntime

CODES = [np.int8, np.uint8, np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4]


class Sketch:
    """A graph that grows by a node or a few at a time. Each value's shape is known.

    Until `inexact`, numbers are small multiples of a power of two, so that sums are exact in any order and
    a quantization's ties fall alike in every runtime. After that nothing is quantized.
    """

    def __init__(self, draw):
        self.pick = lambda *options: draw(st.sampled_from(options))
        self.random = np.random.default_rng(draw(st.integers(0, 999)))
        self.lines, self.weights, self.feed, self.shapes = [], {}, {}, {}
        self.inexact, self.products = False, 0
        self.now = self.given(tuple(self.pick(1, 2, 3, 5, 7, 17) for _ in range(self.pick(2, 3, 4))))

    @property
    def shape(self):
        return self.shapes[self.now]

    def numbers(self, shape):
        return np.asarray(self.random.integers(-8, 9, shape) / 4, np.float32)

    def given(self, shape):
        self.feed[name := f"x{len(self.feed)}"], self.shapes[name] = self.numbers(shape), shape
        return name

    def constant(self, array):
        self.weights[name := f"c{len(self.weights)}"] = array
        return name

    def node(self, op, *inputs, shape=None, **attributes):
        listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
        self.lines.append(
            f"{(name := f'v{len(self.lines)}')} = {op} {listed and f'<{listed}>'} ({', '.join(inputs)})"
        )
        if shape is not None:
            self.now, self.shapes[name] = name, tuple(shape)
        return name

    def grid(self, shape, dtype):
        """A scale and a zero point: for the tensor, along an axis, or in blocks."""
        axis, block = self.pick(*range(-len(shape), len(shape))), self.pick(None, None, 0, 2, 8)
        sizes = list(shape)
        sizes[axis] = -(-sizes[axis] // (block or 1))
        sizes = () if block is None else sizes if block else (shape[axis],)
        if np.prod(sizes) == 1:
            sizes, block = (), 0
        scale = np.asarray(2.0 ** self.random.integers(-2, 1, sizes), np.float32)
        zero = np.asarray(self.random.integers(0, self.pick(1, 6), sizes)).astype(dtype)
        return [self.constant(scale), self.constant(zero)], {"axis": axis, "block_size": block or 0}

    def weight(self, shape):
        form, dtype = self.pick("float", "input", "codes", "codes", "pair"), self.pick(np.int8, *CODES)
        if form in ("float", "input"):
            return self.given(shape) if form == "input" else self.constant(self.numbers(shape))
        grid, layout = self.grid(shape, dtype)
        if form == "pair":
            codes = self.node("QuantizeLinear", self.constant(self.numbers(shape)), *grid, **layout)
        else:
            codes = self.constant(self.random.integers(0, 8, shape).astype(dtype))
        return self.node("DequantizeLinear", codes, *grid, **layout)

    def quantize(self):
        if not self.inexact:
            grid, layout = self.grid(self.shape, self.pick(np.int8, np.uint8, *CODES))
            codes = self.node("QuantizeLinear", self.now, *grid, **layout)
            self.node("DequantizeLinear", codes, *grid, shape=self.shape, **layout)

    def count_product(self):
        self.products += 1
        self.inexact |= self.products > 2

    def multiply(self):
        self.count_product()
        depth, columns = self.shape[-1], self.pick(1, 3, 17, 66)
        result = (*self.shape[:-1], columns)
        if len(self.shape) == 2 and self.pick(True, False):
            bias = self.constant(self.numbers(self.pick((columns,), (1, 1), result)))
            self.node("Gemm", self.now, self.weight((columns, depth)), bias, shape=result, transB=1)
        else:
            self.node("MatMul", self.now, self.weight((depth, columns)), shape=result)

    def slide(self):
        batch, channels, *sizes = self.shape
        if not sizes:
            return
        kernel, stride = self.pick(1, 3), self.pick(1, 2)
        window = {
            "kernel_shape": [kernel] * len(sizes),
            "strides": [stride] * len(sizes),
            "pads": [kernel // 2] * 2 * len(sizes),
        }
        sizes = [-(-size // stride) for size in sizes]
        if self.pick(True, False, False):
            self.node("MaxPool", self.now, shape=(batch, channels, *sizes), **window)
            return
        self.count_product()
        groups = self.pick(1, 1, channels)
        outputs = groups * self.pick(1, 1, 4)
        operands = (
            self.weight((outputs, channels // groups, *window["kernel_shape"])),
            self.constant(self.numbers(outputs)),
        )
        self.node("Conv", self.now, *operands, shape=(batch, outputs, *sizes), group=groups, **window)

    def combine(self):
        op, smaller = self.pick("Add", "Add", "Sub", "Mul", "Max"), tuple(self.pick(n, 1) for n in self.shape)
        if op == "Mul":
            self.count_product()
        earlier = self.pick(*(name for name, shape in self.shapes.items() if shape == self.shape))
        other = self.pick(earlier, None) or self.weight(smaller[self.pick(0, 1, -1) :])
        self.node(op, *self.pick((self.now, other), (other, self.now)), shape=self.shape)

    def bend(self):
        op = self.pick("Relu", "Relu", "Neg", "Abs", "Identity", "Tanh", "Sigmoid")
        self.inexact |= op in ("Tanh", "Sigmoid")
        self.node(op, self.now, shape=self.shape)

    def move(self):
        order = self.random.permutation(len(self.shape)).tolist()
        shape = [self.shape[axis] for axis in order]
        match self.pick("Transpose", "Reshape", "ReduceMax"):
            case "Transpose":
                self.node("Transpose", self.now, shape=shape, perm=order)
            case "Reshape":
                self.node("Reshape", self.now, self.constant(ints(*shape)), shape=shape)
            case _:
                kept = [1 if axis == order[0] else n for axis, n in enumerate(self.shape)]
                self.node("ReduceMax", self.now, self.constant(ints(order[0])), shape=kept)


@st.composite
def sketches(draw):
    sketch = Sketch(draw)
    sketch.bend()
    for _ in range(draw(st.integers(2, 9))):
        getattr(
            sketch,
            sketch.pick("quantize", "quantize", "multiply", "slide", "combine", "combine", "bend", "move"),
        )()
    inner = [name for name in sketch.shapes if name not in sketch.feed]
    outputs = tuple({sketch.now: 0, sketch.pick(sketch.now, *inner): 0})
    model = graph("\n".join(sketch.lines), sketch.feed, sketch.weights, outputs, dynamic=draw(st.booleans()))
    model.opset_import[0].version = 21
    return model, sketch.feed, sketch.inexact


@settings(max_examples=400)
@given(sketches())
def test_the_plan_the_definitions_and_onnxruntime_agree(sketch):
    model, feed, inexact = sketch
    results = sonnx_q.run_model(model, feed), by_definition(model, feed), run_onnxruntime(model, feed)
    for planned, defined, expected in zip(*results, strict=True):
        error = 1e-5 * max(1, np.abs(expected).max()) if inexact else 0
        np.testing.assert_allclose(planned, defined, 0, error, strict=True)
        np.testing.assert_allclose(planned, expected, 0, error, strict=True)
        np.testing.assert_allclose(defined, expected, 0, error, strict=True)
