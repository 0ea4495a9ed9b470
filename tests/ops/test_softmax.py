import numpy as np
import pytest
from onnx import helper

import sonnx_q
from tests.support import model_of, run_onnxruntime


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("opset", "axis"), [(11, 2), (13, 0), (13, -1)])
def test_matches_onnxruntime(op_type, opset, axis):
    feed = {"x": np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)}
    model = model_of([helper.make_node(op_type, ["x"], ["y"], axis=axis)], feed, opset=opset)
    np.testing.assert_allclose(
        sonnx_q.run_model(model, feed)["y"], run_onnxruntime(model, feed)[0], 1e-5, 1e-6
    )
