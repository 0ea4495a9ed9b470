import numpy as np
import pytest
from onnx import numpy_helper

import sonnx_q
from sonnx_q.ops.interpreter import Interpreter
from tests.ops.cases import normal
from tests.runtime.plans import assert_same, by_definition
from tests.runtime.test_linear import nvfp4
from tests.texts import parsed

MODEL = """
g (float[3, 32] x, bool flag, int64 trips) => (float[3, 32] y, float[?, 3, 32] all) {
    s = DequantizeLinear(s8, g)
    w = DequantizeLinear <axis = -1, block_size = 16> (c, s)
    outside = Relu(x)
    y, all = Loop(trips, , x) <body = body (int64 i, bool going, float[3, 32] h) => (bool still, next, seen) {
        still = Identity(going)
        seen = Neg(outside)
        next = If(flag) <
            then_branch = a () => (t) { p = Gemm <transB = 1> (h, w)  t = Add(p, outside) },
            else_branch = b () => (e) { e = Mul(h, outside) }
        >
    }>
}
"""


@pytest.mark.parametrize("flag", [True, False])
def test_nested_bodies_run_natively_on_outer_values_and_weights(flag, monkeypatch):
    model = parsed(MODEL, 23)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(w), n) for n, w in nvfp4(32, 32).items()
    )
    feed = {"x": normal(3, 32), "flag": np.array(flag), "trips": np.array(3)}
    rep, wanted = sonnx_q.prepare(model), by_definition(model, feed)
    monkeypatch.delattr(Interpreter, "compute")  # from here on, nothing can be replayed
    for actual, expected in zip(rep.run(feed), wanted, strict=True):
        assert_same(actual, expected)
