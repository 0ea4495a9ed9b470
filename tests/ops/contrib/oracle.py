"""Nodes of com.microsoft, held to ONNX Runtime by each way of running them."""

import numpy as np
import onnx
import pytest

import sonnx_q
from tests.ops.cases import Case, with_unsigned_weights
from tests.runtime.plans import by_definition
from tests.support import model_of, run_onnxruntime

TOLERANCES = {2: 4e-3, 4: 1e-5, 8: 1e-12}


def int32(values):
    return np.array(values, np.int32)


def ms(op_type, *inputs, **attributes):
    return Case(op_type, *inputs, domain="com.microsoft", **attributes)


def halved(case, keep=()):
    """The same case in float16, but for the inputs at the positions in `keep`."""
    inputs = [
        x.astype(np.float16) if x is not None and x.dtype == np.float32 and i not in keep else x
        for i, x in enumerate(case.inputs)
    ]
    form = {"opset": case.opset, "outputs": case.outputs, "domain": case.domain}
    return Case(case.op_type, *inputs, attributes=case.attributes, **form)


def expected_of(case):
    model, feed = with_unsigned_weights(case).model()
    if case.op_type.endswith("MultiHeadAttention"):  # ONNX Runtime cannot infer the type of the scores
        for y in model.graph.output:
            y.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(case.inputs[0].dtype)
    return run_onnxruntime(model, feed)


def without_sizes(model):
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim:
            size.Clear()
    return model


def with_weights(case, fed):
    """The model and its feed, with all inputs stored but those at the positions in `fed`."""
    model, weights = case.model()
    feed = {f"x{i}": weights.pop(f"x{i}") for i in fed}
    outputs = [y.name for y in model.graph.output]
    return model_of(model.graph.node, feed, outputs, weights, case.opset), feed


def results_of(case, open_sizes=True):
    """By name: `run_node`, the definitions alone, and `prepare` with stored weights and with open sizes."""
    model, feed = case.model()
    opset = None if case.domain else case.opset
    yield "run_node", sonnx_q.run_node(model.graph.node[0], feed, opset_version=opset)
    yield "definitions", by_definition(model, feed)
    stored, first = with_weights(case, [0])
    yield "stored", sonnx_q.prepare(stored).run(first)
    if open_sizes:
        yield "open sizes", sonnx_q.prepare(without_sizes(model)).run(feed)


def assert_close(actual, expected, steps=0, note=""):
    """Floats agree to rounding error, and integers to within `steps`."""
    for i, (y, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape), f"output {i} {note}"
        tolerance = TOLERANCES[y.itemsize] if y.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            y.astype(float), wanted.astype(float), tolerance, tolerance or steps, False, f"output {i} {note}"
        )


def check(case, expected=None, steps=0, open_sizes=True):
    expected = expected_of(case) if expected is None else expected
    for way, actual in results_of(case, open_sizes):
        assert_close(actual, expected, steps, way)


def errors(*rows):
    """A table of cases, each with a part of the message that it must fail with."""
    return pytest.mark.parametrize(("case", "message"), rows, ids=[message for _, message in rows])


def check_error(case, message):
    """Whether the sizes are known before the run or not."""
    model, feed = case.model()
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.run_model(model, feed)
    with pytest.raises(sonnx_q.SonnxError, match=message):
        sonnx_q.run_model(without_sizes(model), feed)
