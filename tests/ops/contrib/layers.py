"""A node as a model holds it, with its weights stored, held to an oracle in a plan and by its definitions."""

import numpy as np

import sonnx_q
from tests.ops.contrib.oracle import with_weights
from tests.runtime.plans import by_definition, kernels_of
from tests.support import run_onnxruntime


def assert_near(actual, expected, error=None):
    """Relative to the largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    error = error or {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[expected.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, 0, error * np.abs(expected).max(initial=0))


def check_layer(case, fed=None, expected=None, native=True, error=None):
    """Against ONNX Runtime, unless the outputs are `expected`. Gives the plan's kernels."""
    given = [i for i, x in enumerate(case.inputs) if x is not None]
    model, feed = case.model() if fed is None else with_weights(case, [i for i in fed if i in given])
    expected = run_onnxruntime(model, feed) if expected is None else expected
    rep = sonnx_q.prepare(model, threads=3)
    for outputs in rep.run(feed), by_definition(model, feed):
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_near(actual, wanted, error)
    kernels = kernels_of(rep, feed)
    assert not native or "python" not in kernels, str(rep.profile(feed))
    return kernels


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
