import numpy as np
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from sonnx_q.compiler.pipeline import optimized
from sonnx_q.compiler.registry import Lowering
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.source import Source
from sonnx_q.passes.last_rows import keep_last_rows
from sonnx_q.runtime.program import Program
from sonnx_q.runtime.weights import SharedWeights
from tests.ops.cases import normal
from tests.support import run_onnxruntime
from tests.texts import parsed

BRANCH = "() => (float[b, n, 4] r) { m = MatMul(x, w)  r = Tanh(m) }"


@pytest.mark.parametrize(
    ("body", "sliced"),
    [
        ("h = MatMul(x, w)  a = Add(h, x)  l = LayerNormalization(a, v)  y = MatMul(l, w)", ["x"]),
        ("h = Mul(x, rows)  y = MatMul(h, w)", ["x", "rows"]),
        ("h = Softmax<axis = 1>(x)  y = MatMul(h, w)", ["h"]),
        ("h = Relu(x)  m = ReduceMax(h)  y = Div(h, m)", ["h"]),
        ("h = Relu(x)  t = Transpose<perm = [0, 2, 1]>(h)  s = MatMul(h, t)  y = MatMul(s, h)", ["h"]),
        ("q, s, z = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, z)  y = MatMul(d, w)", ["q"]),
        ("y = CumSum(x, one)", ["y"]),
        (f"y = If(c) <then_branch = t {BRANCH}, else_branch = e {BRANCH}>", ["x", "x"]),
    ],
)
def test_the_slice_goes_as_far_up_as_rows_are_alone(body, sliced):
    model = parsed(f"g (float[b, n, 4] x, bool c) => (float[b, n, 4] y) <int64 one = {{1}}> {{ {body} }}")
    weights = {"w": normal(4, 4), "v": normal(4), "rows": normal(5, 1)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    graph, feed = optimized(Source(model).model()), {"x": normal(2, 5, 4), "c": np.array(True)}
    graph.inputs.append(start := ir.val("start", ir.DataType.INT64, [1]))
    keep_last_rows(graph, 0, start)
    assert [node.inputs[0].name for node in nodes_of(graph) if node.op_type == "Slice"] == sliced
    [y] = Program(Lowering(graph, False), SharedWeights(1)).run([*feed.values(), np.array([-2])])
    np.testing.assert_allclose(y, run_onnxruntime(model, feed)[0][:, -2:], 1e-4, 1e-5, strict=True)
