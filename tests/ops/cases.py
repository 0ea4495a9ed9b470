"""One node with its operands, as a row of a table, and the ways to check it."""

import copy

import numpy as np
import pytest
from onnx import helper

import sonnx_q
from sonnx_q.eager.record import tuple_length
from sonnx_q.ops.registry import find
from tests.support import model_of, run_onnxruntime


def normal(*shape, dtype=np.float32, seed=0):
    """The same values for the same arguments; `seed` tells operands of one shape apart."""
    return np.asarray(np.random.default_rng([seed, len(shape), *shape]).normal(size=shape), dtype)


def positive(*shape):
    return np.asarray(np.abs(normal(*shape, seed=9)) + np.float32(0.5))


def codes(dtype, *shape, seed=0):
    info = np.iinfo(dtype)
    return np.asarray(np.random.default_rng([seed, *shape]).integers(info.min, info.max, shape, dtype, True))


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


class Case:
    """`Case("Split", x, opset=11, outputs=2, axis=1)`. None leaves an input out."""

    def __init__(self, op_type, *inputs, opset=21, outputs=1, domain="", attributes=(), **more):
        self.op_type, self.opset, self.outputs, self.domain = op_type, opset, outputs, domain
        self.inputs = [None if x is None else np.asarray(x) for x in inputs]
        self.attributes = dict(attributes, **more)

    def __str__(self):
        shapes = ",".join("-" if x is None else f"{x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"{self.op_type}-{self.opset}({shapes}){self.attributes or ''}".replace(" ", "")

    def model(self):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        feed = {name: x for name, x in zip(names, self.inputs, strict=True) if name}
        outputs = [f"y{i}" for i in range(self.outputs)]
        node = helper.make_node(self.op_type, names, outputs, domain=self.domain, **self.attributes)
        return model_of([node], feed, outputs, opset=self.opset), feed

    def run(self):
        return sonnx_q.run_model(*self.model())


def table(*cases):
    return pytest.mark.parametrize("case", cases, ids=str)


_WEIGHTS_AND_ZEROS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
}


def with_unsigned_weights(case):
    """The same product. Without VNNI, ONNX Runtime's sums of uint8 times int8 saturate."""
    weights, zeros = _WEIGHTS_AND_ZEROS.get(case.op_type, (0, 0))
    if not weights or (case.inputs[0].dtype, case.inputs[weights].dtype) != (np.uint8, np.int8):
        return case
    twin = copy.copy(case)
    twin.inputs = [*case.inputs, *[None] * (zeros + 1 - len(case.inputs))]
    for i in (weights, zeros):
        signed = 0 if twin.inputs[i] is None else twin.inputs[i].astype(int)
        twin.inputs[i] = np.asarray(signed + 128, np.uint8)
    return twin


def check_against_onnxruntime(case, steps=0):
    """Floats agree to rounding error, and integers to within `steps`."""
    oracle = run_onnxruntime(*with_unsigned_weights(case).model())
    for actual, expected in zip(case.run(), oracle, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            tolerance = {2: 2e-3, 4: 1e-5, 8: 1e-12}[expected.itemsize]
            np.testing.assert_allclose(actual, expected, tolerance, tolerance)
        elif steps:
            np.testing.assert_allclose(actual.astype(int), expected.astype(int), 0, steps)
        else:
            np.testing.assert_array_equal(actual, expected)


def check_refused(case, message):
    """Both in a model, where shape inference may object first, and by the definition alone."""
    with pytest.raises(sonnx_q.SonnxError):
        case.run()
    with pytest.raises(sonnx_q.SonnxError, match=message):
        find(case.op_type, case.domain).compute(case.inputs, case.attributes, case.outputs)


def _frozen(x):
    if x is not None:
        x = np.array(x)
        x.flags.writeable = False
    return x


def gradients_of(op, inputs, attributes, outputs, dys):
    """What the rule gives for each input. It may write to nothing that it is given."""
    dys, outputs = tuple(map(_frozen, dys)), tuple(map(_frozen, outputs))
    dy, y = (dys[0], outputs[0]) if tuple_length(op) is None else (dys, outputs)
    with np.errstate(all="ignore"):
        given = op.gradient_rule(dy, y, *map(_frozen, inputs), **(op.form.defaults | attributes))
        return [dx() if callable(dx) else dx for dx in [*given, *[None] * len(inputs)][: len(inputs)]]


def check_gradient(case, constant=()):
    """Hold the rule to central differences in float64, along random directions, for each float input.

    The inputs at the positions in `constant` are not varied. A gradient of None counts as zero.
    """
    op, random = find(case.op_type, case.domain), np.random.default_rng(0)
    narrow = case.inputs
    inputs = [x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in narrow]
    count = max(case.outputs, tuple_length(op) or 0)
    outputs = op.compute(list(map(_frozen, inputs)), case.attributes, count)
    dys = [
        random.normal(size=y.shape) if i < case.outputs and y.dtype.kind == "f" else None
        for i, y in enumerate(outputs)
    ]

    def loss(index, change):
        moved = [np.asarray(x + change) if i == index else x for i, x in enumerate(inputs)]
        ys = op.compute(moved, case.attributes, count)
        return sum((y * dy).sum() for y, dy in zip(ys, dys, strict=True) if dy is not None)

    exact = gradients_of(op, inputs, case.attributes, outputs, dys)
    ys = op.compute(narrow, case.attributes, count)
    narrow_dys = [None if dy is None else dy.astype(y.dtype) for dy, y in zip(dys, ys, strict=True)]
    rounded = gradients_of(op, narrow, case.attributes, ys, narrow_dys)
    for index, (x, dx, narrow_dx) in enumerate(zip(inputs, exact, rounded, strict=True)):
        if x is None or x.dtype.kind != "f" or index in constant:
            continue
        if dx is not None:
            assert (dx.shape, narrow_dx.dtype) == (x.shape, narrow[index].dtype), f"input {index}"
            np.testing.assert_allclose(narrow_dx, dx, 1e-3, 1e-4, err_msg=f"input {index} in float32")
        for direction in random.normal(size=(3, *x.shape)):
            slope = (loss(index, 1e-6 * direction) - loss(index, -1e-6 * direction)) / 2e-6
            claimed = 0 if dx is None else (dx * direction).sum()
            np.testing.assert_allclose(claimed, slope, 1e-6, 1e-6, err_msg=f"input {index}")
