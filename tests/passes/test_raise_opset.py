import numpy as np
import onnx
import pytest

from sonnx_q import UnsupportedError
from sonnx_q.graph.save import to_proto
from sonnx_q.graph.source import Source
from sonnx_q.passes.annotate import annotate
from sonnx_q.passes.raise_opset import raise_opset
from tests.support import run_onnxruntime
from tests.tools_support import nodes, normal, parsed

UP = "s = Constant<value = float[4] {1, 1, 1.5, 2.5}>()"
DOWN = "s = Constant<value = float[4] {1, 1, 0.6, 1.7}>()"
OLD_FORMS = [
    (11, "y = Softmax<axis = 1>(x)"),
    (11, "y = Softmax(x)"),
    (11, "y = LogSoftmax<axis = 2>(x)"),
    (11, "y = Hardmax<axis = 1>(x)"),
    (11, "y = Hardmax(x)"),
    (11, "a = Unsqueeze<axes = [0]>(x) y = Squeeze<axes = [0]>(a)"),
    (11, "y = ReduceSum<axes = [1, 3]>(x)"),
    (13, "y = ReduceMean<axes = [2]>(x)"),
    (11, "a, y = Split<axis = 3, split = [1, 5]>(x)"),
    (13, "a, y = Split<axis = 3>(x)"),
    (9, "y = Clip<min = -0.5>(x)"),
    (9, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 2.0>(x)"),
    (9, "y = Slice<starts = [1], ends = [3], axes = [2]>(x)"),
    (9, "y, i = TopK<k = 2>(x)"),
    (9, "y = Dropout<ratio = 0.3>(x)"),
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
    (9, f'{UP} y = Upsample<mode = "linear">(x, s)'),
    (10, f"{UP} y = Resize(x, s)"),
    (10, f"{DOWN} y = Resize(x, s)"),
    (11, f"{UP} r = Constant<value = float[0] {{}}>() y = Resize(x, r, s)"),
    (
        11,
        "r = Constant<value = float[0] {}>() n = Constant<value = int64[4] {2, 3, 7, 4}>()"
        "y = Resize(x, r, r, n)",
    ),
    (8, "p = Constant<value = float[3] {1, 2, 3}>() y = BatchNormalization<spatial = 1>(x, p, p, p, p)"),
    (9, "i = ArgMax<axis = 1>(x) u = ReduceMin<axes = [1]>(x) y = Scatter<axis = 1>(x, i, u)"),
    (
        11,
        "c = Constant<value = bool {1}>() y = If(c) <"
        "then_branch = t() => (float[?,?,?,?] a) {a = Softmax<axis = 1>(x)},"
        "else_branch = e() => (float[?,?,?,?] b) {b = Neg(x)}>",
    ),
]


def raised(proto, version):
    model = Source(proto).model()
    annotate(model)
    raise_opset(model, version)
    return to_proto(model)


@pytest.mark.parametrize("version", [13, 23])
@pytest.mark.parametrize(("opset", "body"), OLD_FORMS)
def test_an_old_form_keeps_its_meaning(opset, body, version):
    old, x = parsed(f"g (float[2,3,5,6] x) => (float[?,?,?,?] y) {{{body}}}", opset), normal(2, 3, 5, 6)
    new = raised(old, version)
    onnx.checker.check_model(new, full_check=True)
    assert new.opset_import[0].version == version
    assert {node.name for node in nodes(old)} <= {node.name for node in nodes(new)}
    np.testing.assert_allclose(run_onnxruntime(new, {"x": x}), run_onnxruntime(old, {"x": x}), 1e-5, 1e-6)


def test_an_opset_is_never_lowered_or_invented():
    model = parsed("g (float[2] x) => (float[2] y) {y = Relu(x)}", 21)
    assert raised(model, 13).opset_import[0].version == 21
    with pytest.raises(UnsupportedError, match="opset 999 is unknown"):
        raised(model, 999)
