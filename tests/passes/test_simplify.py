import numpy as np
import onnx.parser
import pytest

import sonnx_q
from sonnx_q.graph.nodes import nodes_of
from sonnx_q.graph.source import Source
from sonnx_q.passes.normalize import normalize
from sonnx_q.passes.simplify import simplify
from tests.ops.cases import normal
from tests.runtime.plans import graph

FEED = {"x": normal(2, 3)}


def remaining(model):
    normal_form = normalize(Source(model).model())
    simplify(normal_form)
    return [node.op_type for node in nodes_of(normal_form)]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("a = Identity(x); b = Cast <to = 1> (a); c = Dropout(b); y = Neg(c)", ["Neg"]),
        ("a = Transpose <perm = [0, 1]> (x); unread = Exp(a); y = Neg(a)", ["Neg"]),
        ("a = Mul(x, two); b = Mul(x, also_two); y = Sub(a, b)", ["Mul", "Sub"]),
        ("a = Mul(x, zero); b = Mul(x, minus_zero); y = Min(a, b)", ["Mul", "Mul", "Min"]),
        ("a = Elu <alpha = 1.0> (x); b = Elu <alpha = 2.0> (x); y = Sub(a, b)", ["Elu", "Elu", "Sub"]),
        ("a = Shape(x); n = Neg(x); b = Shape(n); y = Add(a, b)", ["Shape", "Add"]),
        ("y = Identity(x)", ["Identity"]),
    ],
)
def test_what_is_left(text, left):
    weights = {
        "two": np.float32(2),
        "also_two": np.float32(2),
        "zero": np.float32(0),
        "minus_zero": -np.float32(0),
    }
    model = graph(text.replace(";", "\n"), FEED, weights, dynamic=True)
    assert remaining(model) == left


def test_random_nodes_are_not_merged():
    model = graph("a = RandomNormalLike(x) \n b = RandomNormalLike(x) \n y = Sub(a, b)", FEED)
    assert sonnx_q.run_model(model, FEED)[0].all()


def test_a_branch_reads_what_its_graph_has_but_not_what_its_sibling_has():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (float[N] x, bool c) => (float[N] y) {
            e = Exp(x)
            b = If <then_branch = t () => (float[N] r) { e1 = Exp(x) n1 = Neg(e1) r = Abs(n1) },
                    else_branch = f () => (float[N] s) { e2 = Exp(x) n2 = Neg(e2) s = Relu(n2) }> (c)
            y = Add(e, b)
        }""")
    assert sorted(remaining(model)) == ["Abs", "Add", "Exp", "If", "Neg", "Neg", "Relu"]
