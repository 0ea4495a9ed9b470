"""Hold a native plan to the NumPy definitions of its nodes."""

import os
from unittest import mock

import ml_dtypes
import numpy as np
import onnx.parser

import sonnx_q
from sonnx_q.graph.source import Source
from sonnx_q.kernels import kernel
from sonnx_q.kernels.dispatch import dispatch_threshold
from sonnx_q.ops.interpreter import Interpreter
from sonnx_q.passes.normalize import normalize
from tests.support import model_of

FLOAT_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
_VIEWS = {
    "reshape",
    "transpose",
    "unsqueeze",
    "squeeze",
    "flatten",
    "slice",
    "split",
    "expand",
    "identity",
    "grouped_heads",
}


def graph(text, feed, weights=None, outputs=("y",), dynamic=False):
    """One node a line, in ONNX's text syntax. With `dynamic`, only the inputs' ranks are declared."""
    nodes = [onnx.parser.parse_node(line) for line in text.strip().splitlines() if line.strip()]
    model = model_of(nodes, feed, outputs, weights, opset=25)
    for value in model.graph.input if dynamic else ():
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def by_definition(model, feed):
    """Every composite is decomposed, nothing is fused, and native code cannot be reached."""
    with dispatch_threshold(np.inf), mock.patch.object(kernel, "eager_setup", side_effect=AssertionError):
        normal = normalize(Source(model).model())
        return Interpreter().run(normal, {x: feed[x.name] for x in normal.inputs})


def kernels_of(rep, feed):
    return [step.kernel for step in rep.profile(feed) if step.kernel not in _VIEWS]


def assert_same(actual, expected, flips=0.0):
    """Floats agree to a few roundings of the largest value. A share `flips` of integers may be one off."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):  # signalling NaN
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    if expected.dtype in FLOAT_TYPES:
        error = 4e-6 if expected.dtype == np.float32 else 2 * float(ml_dtypes.finfo(expected.dtype).eps)
        np.testing.assert_allclose(got, wanted, 0, error * np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    elif expected.dtype.kind in "iu" and not flips:
        np.testing.assert_array_equal(actual, expected)  # float64 would drop the low bits of an int64
    else:
        np.testing.assert_allclose(got, wanted, 0, 1 if flips else 0)
        assert np.count_nonzero((got != wanted) & ~np.isnan(wanted)) <= np.ceil(flips * wanted.size)


def assert_same_bits(first, second):
    """Any NaN is as good as another."""
    for a, b in zip(first, second, strict=True):
        with np.errstate(invalid="ignore"):
            is_number = (a == a) | (b == b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a[is_number].tobytes() == b[is_number].tobytes()


def check(text, feed, weights=None, kernels=None, flips=0.0, **options):
    """The plan is made of `kernels`, views aside, or else at least of no Python.

    Under the fixture `isa`, it also gives the bits that the fastest target gives on one thread.
    """
    model = graph(text, feed, weights, **options)
    rep = sonnx_q.prepare(model, threads=3)
    for actual, expected in zip(rep.run(feed), by_definition(model, feed), strict=True):
        assert_same(actual, expected, flips)
    if os.environ.get("SONNX_Q_ISA"):
        with mock.patch.dict(os.environ, SONNX_Q_ISA=""):
            assert_same_bits(rep.run(feed), sonnx_q.prepare(model, threads=1).run(feed))
    used = kernels_of(rep, feed)
    assert "python" not in used if kernels is None else used == kernels, str(rep.profile(feed))
    return rep


def python_steps(model, feed):
    return [
        (step.nodes, step.note) for step in sonnx_q.prepare(model).profile(feed) if step.kernel == "python"
    ]
