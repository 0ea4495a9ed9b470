"""What goes in comes out, and the right things train."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sonnx_q
from sonnx_q import InputError, autograd, layer, opt, sonnx
from sonnx_q.tensor import Tensor
from tests.finetune import fused_models
from tests.finetune.fused_models import tensors
from tests.support import run_onnxruntime
from tests.texts import parsed
from tests.tools_support import normal
from tests.training import fresh_mode as fresh_mode


def built(text, opset=17, as_nodes=(), **weights):
    model = parsed(text, opset)
    for name, x in weights.items():
        tensor = numpy_helper.from_array(np.asarray(x), name)
        if name in as_nodes:
            model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    for i, node in enumerate(model.graph.node):
        node.name = f"node {i}"
    return model


def step(net, *xs, rate=0.1):
    net.train()
    y = net.forward(*xs)[0]
    opt.SGD(rate)(autograd.mse_loss(y, Tensor(data=np.ones(y.shape, y.data.dtype))))
    net.eval()


def outline(graph):
    bodies = [[outline(a.g) for a in node.attribute if a.HasField("g")] for node in graph.node]
    nodes = [(n.name, n.op_type, list(n.input), list(n.output)) for n in graph.node]
    return (
        graph.name,
        nodes,
        bodies,
        sorted(x.name for x in graph.initializer),
        [*graph.input],
        [*graph.output],
    )


def old_file():
    model = built(
        """g (float[n, 4] x, bool c) => (float[n, 4] y) {
        h = MatMul(x, w)  wide = Unsqueeze<axes = [0]>(bias)  same = Identity(h)  a = Add(same, wide)
        y = If(c) <then_branch = t () => (float[n, 4] p) <float[4] gain = {1, 2, 3, 4}> { p = Mul(a, gain) },
                   else_branch = e () => (float[n, 4] q) { q = Clip<min = 0.0>(a) }> }""",
        opset=9,
        as_nodes=("w", "bias"),
        w=normal(4, 4),
        bias=normal(4),
    )
    for i, branch in enumerate(model.graph.node[-1].attribute):
        branch.g.node[0].name = f"branch {i}"
    helper.set_model_props(model, {"character": "a\nb"})
    model.producer_name, model.ir_version = "paddle", 6
    return model, {"x": normal(3, 4), "c": np.array(True)}


@pytest.mark.parametrize("build", [old_file, fused_models.decoder])
def test_a_trained_file_comes_back_node_for_node(build):
    model, feed = build()
    net, xs = sonnx.SONNXModel(model, freeze="head" if build is not old_file else ()), tensors(feed)
    step(net, *xs, rate=20 if build is not old_file else 0.1)
    out = sonnx_q.to_onnx(xs, ys := net(*xs))
    if build is old_file:
        assert outline(out.graph) == outline(model.graph)
        assert set(net.get_params()) == {"w", "bias", "gain"}
    assert [n.op_type for n in out.graph.node] == [n.op_type for n in model.graph.node]
    assert {x.name for x in out.graph.initializer} == {x.name for x in model.graph.initializer}
    for field in ("opset_import", "metadata_props", "producer_name", "ir_version"):
        assert getattr(out, field) == getattr(model, field)
    np.testing.assert_allclose(run_onnxruntime(out, feed)[0], ys[0].data, 1e-3, 1e-4)
    assert np.abs(run_onnxruntime(model, feed)[0] - ys[0].data).max() > 0.01


def test_a_file_with_a_new_head_keeps_its_opset_names_and_metadata():
    model = built(
        "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Relu(h) }", 14, w=normal(4, 4)
    )
    helper.set_model_props(model, {"labels": "cat"})
    x, net = Tensor(data=normal(3, 4)), sonnx.SONNXModel(model)
    y = layer.Linear(2)(net.forward(x)[0])
    out = sonnx_q.to_onnx([x], [y])
    assert (out.opset_import[0].version, out.metadata_props) == (14, model.metadata_props)
    assert [node.name for node in out.graph.node][:2] == ["node 0", "node 1"]
    np.testing.assert_allclose(run_onnxruntime(out, {"x": x.data})[0], y.data, 1e-5)
    assert sonnx_q.to_onnx([x], [autograd.gelu(y)]).opset_import[0].version == 20


def test_the_file_may_be_overwritten_between_exports(tmp_path):
    model, feed = fused_models.decoder()
    onnx.save(model, path := tmp_path / "model.onnx")
    net, xs = sonnx.SONNXModel(path), tensors(feed)
    path.write_bytes(b"")
    out = sonnx_q.to_onnx(xs, net.forward(*xs))
    np.testing.assert_array_equal(run_onnxruntime(out, feed)[0], run_onnxruntime(model, feed)[0])


def test_codes_have_the_same_names_in_each_loading_and_freeze_by_the_files():
    model, _ = fused_models.decoder()
    net, again = sonnx.SONNXModel(model), sonnx.SONNXModel(model, freeze=["qkv*", "head"])
    assert net.get_params().keys() == sonnx.SONNXModel(model).get_params().keys()
    assert (len(net.get_params()), list(again.get_params())) == (4, ["gain"])
    assert (net.fixed_weights()["cos"], net.fixed_weights()["sin"]) == ("a rotary table",) * 2
    assert "keeps the file's codes" in net.fixed_weights()["head"]


ANGLES = np.outer(np.arange(9), [1, 0.3, 0.1, 0.03]).astype("f")


@pytest.mark.parametrize(
    ("body", "weights", "fixed"),
    [
        ("a = Mul(h, c)  b = Mul(h, s)  y = Add(a, b)", {"c": np.cos(ANGLES), "s": np.sin(ANGLES)}, "cs"),
        ("y = Add(h, t)", {"t": np.hstack([np.sin(ANGLES[:, :2]), np.cos(ANGLES[:, :2])])}, "t"),
        ("y = Add(h, t)", {"t": np.sign(normal(9, 4))}, ""),
        ("k = Transpose(h)  q = Mul(h, s)  y = MatMul(q, k)", {"s": np.float32([0.5])}, "s"),
        ("k = Transpose(h)  p = MatMul(h, k)  y = Div(p, s)", {"s": np.float32([2])}, "s"),
        ("y = Mul(h, s)", {"s": np.float32([2])}, ""),
        ("a = Abs(h)  b = Add(a, e)  y = Sqrt(b)", {"e": np.float32([1e-5])}, "e"),
        ("a = Mul(x, f)  s = Sin(a)  c = Cos(a)  y = Sum(h, s, c)", {"f": normal(4)}, "f"),
        ("a = Mul(h, f)  s = Sin(a)  c = Cos(a)  y = Sum(h, s, c)", {"f": normal(4)}, ""),
        ("a = Sub(x, m)  b = Div(a, d)  y = Add(h, b)", {"m": normal(4), "d": normal(4)}, "md"),
    ],
)
def test_a_formulas_numbers_do_not_train(body, weights, fixed):
    model = built(
        f"g (float[9, 4] x) => (float[9, k] y) {{ h = MatMul(x, w) {body} }}", w=normal(4, 4), **weights
    )
    net = sonnx.SONNXModel(model)
    assert (set(net.fixed_weights()), set(net.get_params())) == (set(fixed), {"w", *weights} - set(fixed))


def test_a_constant_node_in_a_file_of_initializers_is_reported():
    text = "g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Add(h, anchors) }"
    net = sonnx.SONNXModel(built(text, as_nodes=["anchors"], w=normal(4, 4), anchors=normal(4)))
    assert list(net.get_params()) == ["w"]
    assert "Constant node" in net.fixed_weights()["anchors"]


def test_codes_that_cannot_train_are_warned_of(caplog):
    text = "g (float[n, 4] x) => (float[n, 4] y) { wide = Cast<to = 1>(w)  y = MatMul(x, wide) }"
    sonnx.SONNXModel(built(text, w=np.ones((4, 4), np.int8)))
    assert "'w' will not train" in caplog.text


@pytest.mark.parametrize("statistics", ["mean, variance", "bias, scale"])
@pytest.mark.parametrize("freeze_statistics", [False, True])
def test_statistics_that_an_exporter_shared_with_weights(statistics, freeze_statistics):
    text = f"""g (float[n, 4] x) => (float[n, 4] y) {{ mean = Identity(bias)  variance = Identity(scale)
        y = BatchNormalization<momentum = 0.5>(x, scale, bias, {statistics}) }}"""
    model, x = built(text, scale=np.ones(4, "f"), bias=np.zeros(4, "f")), Tensor(data=normal(64, 4) + 5)
    net = sonnx.SONNXModel(model, freeze_statistics=freeze_statistics)
    step(net, x)
    out = sonnx_q.to_onnx([x], [y := net(x)[0]])
    stored = {each.name: numpy_helper.to_array(each) for each in out.graph.initializer}
    mean = stored[out.graph.node[-1].input[3]]
    np.testing.assert_allclose(mean, np.zeros(4) if freeze_statistics else x.data.mean(0) / 2, 1e-5)
    assert set(net.get_params()) == {"scale", "bias"}
    assert stored["bias"].all()
    np.testing.assert_allclose(run_onnxruntime(out, {"x": x.data})[0], y.data, 1e-4, 1e-5)


def batched(body, size=1, **weights):
    return built(f"g (float[{size}, 2, 4] x) => (float[{size}, 3] y) {{ {body} }}", w=normal(8, 3), **weights)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (batched("f = Flatten(x)  y = MatMul(f, w)"), 1),
        (batched("f = Reshape(x, flat)  y = MatMul(f, w)", flat=[1, -1]), 1),
        (
            batched(
                "h = Reshape(x, heads)  f = Reshape(h, flat)  y = Gemm(f, w)", 2, heads=[4, 4], flat=[2, 8]
            ),
            2,
        ),
    ],
)
def test_a_file_of_one_batch_size_trains_at_another(model, size):
    net, x = sonnx.SONNXModel(model), Tensor(data=normal(5, 2, 4))
    step(net, x)
    rows = x.data.reshape(5, 8)
    wanted = normal(8, 3) - 0.1 * rows.T @ (rows @ normal(8, 3) - 1) * 2 / 15
    np.testing.assert_allclose(net.get_params()["w"].data, wanted, 1e-4, 1e-6)
    out = sonnx_q.to_onnx([x], net(x))
    assert outline(out.graph) == outline(model.graph)
    np.testing.assert_allclose(
        run_onnxruntime(out, {"x": x.data[:size]})[0], rows[:size] @ wanted, 1e-4, 1e-6
    )


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("t = Transpose<perm = [1, 0, 2]>(x)  f = Reshape(t, flat)  y = MatMul(f, w)", "mixes the samples"),
        ("f = Flatten(x)  p = MatMul(f, w)  y = ReduceMean<axes = [0]>(p)", "keeps the shape"),
        ("f = Flatten<axis = 0>(x)  y = MatMul(f, w)", "MatMul"),
    ],
)
def test_a_graph_that_counts_on_its_batch_size(body, reason):
    with pytest.raises(InputError, match=f"batches of 1, and its graph cannot take 5.*{reason}"):
        sonnx.SONNXModel(batched(body, flat=[1, 8])).forward(Tensor(data=normal(5, 2, 4)))


def test_inputs_in_another_order_or_behind_arithmetic():
    net = sonnx.SONNXModel(built("g (float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"))
    a, b = Tensor(data=[1.0, 2.0]), Tensor(data=[30.0, 50.0])
    for inputs, y in ([b, a], net.forward(a, b)), ([a, b], net.forward(a / 2, b)):
        file = sonnx_q.to_onnx(inputs, y)
        feed = {port.name: x.data for port, x in zip(file.graph.input, inputs, strict=True)}
        np.testing.assert_array_equal(run_onnxruntime(file, feed)[0], y[0].data)
