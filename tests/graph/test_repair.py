import numpy as np
import pytest

import sonnx_q
from sonnx_q import InvalidModelError
from sonnx_q.graph.source import Source
from tests.texts import parsed

X = np.float32([-1, 2])


def graph_of(nodes):
    return parsed(f"g(float[2] x) => (float[2] y) {{ {nodes} }}")


def test_a_sound_model_needs_no_warning(caplog):
    sonnx_q.prepare(graph_of("a = Relu(x)  y = Neg(a)"))
    assert not caplog.records


def test_unsorted_nodes_even_where_only_a_subgraph_shows_it(caplog):
    model = graph_of("""
        y = If(c) <then_branch = t() => (p) { p = Neg(b)  b = Abs(a) },
                   else_branch = e() => (q) { q = Abs(x) }>
        a = Relu(x)
        c = Constant<value = bool {1}>()""")
    assert sonnx_q.run_model(model, [X])["y"].tolist() == [0, -2]
    assert "out of order" in caplog.text


def test_unnamed_and_equally_named_nodes(caplog):
    model = graph_of("[n] a = Neg(x)  [n] b = Abs(a)  c = Neg(b)  [Neg_1] d = Neg(c)  [n_0] y = Neg(d)")
    names = [node.name for node in Source(model).model().graph]
    assert len(set(names) - {""}) == 5
    assert (names[0], *names[3:]) == ("n", "Neg_1", "n_0")
    assert "renamed 1" in caplog.text


def test_the_long_name_of_the_default_domain():
    model = parsed("g(float[1, 2, 1] x) => (y) { y = ai.onnx.Softmax(x) }", 11)
    model.opset_import[0].domain = "ai.onnx"
    assert sonnx_q.run_model(model, [np.zeros((1, 2, 1), np.float32)])["y"].sum() == 1


def test_missing_imports(caplog):
    model = graph_of("a = com.microsoft.QuickGelu<alpha = 0.0>(x)  y = Neg(a)")
    model.ClearField("opset_import")
    assert sonnx_q.run_model(model, [X])["y"].tolist() == [0.5, -1]
    assert "'com.microsoft' is not imported" in caplog.text


def test_stale_declarations_are_not_believed():
    model = parsed("g(float[2] x) => (int64[7] y) <int8[5, 5] a> { a = Relu(x)  y = Shape(a) }")
    assert sonnx_q.run_model(model, [X])["y"].tolist() == [2]


def test_an_input_that_is_also_an_output_keeps_its_declaration():
    with pytest.raises(sonnx_q.InputError, match="shape"):
        sonnx_q.run_model(parsed("g(float[3] x) => (x) {}"), [X])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[first] a = Add(x, b)  [second] b = Neg(a)  y = Neg(b)", "cycle: .*'first'"),
        ("y = Add(x, y)", "cycle: Add"),
        ("y = Add(x, ghost)", "Add node with output 'y' reads 'ghost'"),
        ("a = Neg(x)", "nothing defines the output 'y'"),
        ("y = Neg(x)  y = Abs(x)", "'y' is redeclared"),
    ],
)
def test_what_cannot_be_mended_is_named(nodes, message):
    with pytest.raises(InvalidModelError, match=message):
        sonnx_q.prepare(graph_of(nodes))
