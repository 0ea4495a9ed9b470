import numpy as np

import sonnx_q
from sonnx_q import autograd
from tests.ops.cases import normal
from tests.texts import parsed

MODEL = """g(float[2, 3] x, float[2, 3] elsewhere, float[3] unused) => (dx, dw, dunused)
<float[3] w = {1, 2, 3}> {
    h = Relu(x)
    dx, dw, dunused = ai.onnx.preview.training.Gradient<xs = ["h", "w", "unused"], y = "loss">
        (elsewhere, w, unused)
    product = Mul(h, w)
    loss = ReduceSumSquare(product)
}"""


def test_gradients_are_taken_at_the_values_given_even_of_an_inner_value():
    at, w = normal(2, 3, seed=1), np.float32([1, 2, 3])
    dx, dw, dunused = sonnx_q.run_model(parsed(MODEL, ai_onnx_preview_training=1), [normal(2, 3), at, w])
    np.testing.assert_allclose(dx, 2 * at * w**2, 1e-6)
    np.testing.assert_allclose(dw, 2 * w * (at**2).sum(0), 1e-6)
    assert dunused.tolist() == [0, 0, 0]
    assert not autograd.training
