import numpy as np
import pytest
from onnx import helper

from sonnx_q import InputError, UnsupportedError, autograd, device, opt, sonnx, tensor
from sonnx_q.tensor import Tensor
from tests.support import model_of
from tests.training import fresh_mode as fresh_mode

X = np.float32([[1, -2]])
NODES = [
    helper.make_node("Mul", ["x", "w"], ["scaled"], "scale"),
    helper.make_node("Relu", ["scaled"], ["positive"]),
    helper.make_node("Neg", ["positive"], ["y"]),
]
MODEL = model_of(NODES, {"x": X}, weights={"w": np.float32([3, 4])}, opset=11)
SCALED, POSITIVE, Y = [[3, -8]], [[3, 0]], [[-3, 0]]
CPU = device.get_default_device()


def values(results):
    return [np.asarray(y).tolist() for y in results]


@pytest.mark.parametrize("wrap", [np.array, tensor.from_numpy])
def test_every_way_to_choose_outputs(wrap):
    rep, inputs = sonnx.prepare(MODEL, CPU, init_inputs=None), [wrap(X)]
    results = rep.run(inputs)
    assert (type(results), type(results[0]), len(inputs)) == (list, type(inputs[0]), 1)
    assert values(results) == values(rep.run({"x": inputs[0]}, last_layers=3)) == [Y]
    assert values(rep.run(inputs, last_layers=1)) == values(rep.run(inputs, last_layers=-2)) == [SCALED]
    assert values(rep.run(inputs, aux_output=("positive", "scaled"))) == [Y, POSITIVE, SCALED]
    everything = rep.run(inputs, all_outputs=True)
    assert list(everything) == ["scaled", "positive", "y"]
    assert values(everything.values()) == [SCALED, POSITIVE, Y]
    assert values([rep.run(inputs, op_name=name) for name in ("scale", "positive")]) == [SCALED, POSITIVE]
    for options, message in [
        ({"last_layers": -3}, "out of range"),
        ({"aux_output": ["z"]}, "no value named 'z'"),
    ]:
        with pytest.raises(InputError, match=message):
            rep.run(inputs, **options)


def test_fine_tuning_through_tensor_map_reaches_arrays_too():
    rep = sonnx.prepare(MODEL)
    autograd.training = True
    assert not list(autograd.backward(tensor.sum(rep.run([Tensor(data=X)])[0])))
    for weight in rep.tensor_map.values():
        weight.requires_grad = weight.stores_grad = True
    opt.SGD(1).backward_and_update(tensor.sum(rep.run([Tensor(data=X)])[0]))
    assert rep.states["w"].tolist() == [4, 4]
    assert values(rep.run([X])) == [[[-4, 0]]]


def test_what_a_rep_shows_makes_another():
    rep = sonnx.prepare(MODEL)
    assert (rep.inputs, rep.outputs[0].name) == ([("x", 1, [1, 2])], "y")
    assert (
        [op.op.op_type for op in rep.singa_ops]
        == [node.op_type for node, _ in rep.layers]
        == ["Mul", "Relu", "Neg"]
    )
    assert values(sonnx.SingaRep(rep.states, rep.inputs, rep.outputs, rep.layers, "CPU").run([X])) == [Y]
    ops = rep.singa_ops
    ops[1] = ops[1]._replace(forward=autograd.abs)
    changed = sonnx.SingaRep(rep.model, {"w": Tensor(data=[1.0, 1.0])}, ops)
    assert values(changed.run([Tensor(data=X)])) == [[[-1, -2]]]


def test_single_nodes_mean_what_opset_11_says():
    proto, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    node, given = sonnx.OnnxNode(proto), Tensor(data=x)
    handle, forward = sonnx.get_op(node, [given])
    assert handle is None
    for y in (
        sonnx.run_node(node, {"x": given})["y"].data,
        sonnx.run_node(proto, [x], "CPU")["y"],
        forward(given)[0].data,
        sonnx.get_op(node)(given)[0].data,
    ):
        assert (y == 0.25).all()
    for y in (
        sonnx.run_node(node, {"x": given}, 13)["y"].data,
        sonnx.SingaBackend.run_node(proto, [x], CPU, 13)["y"],
        sonnx.get_op(node, 13)(given)[0].data,
    ):
        assert (y == 0.5).all()


def test_operands_that_singa_would_have_consumed():
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    inputs = [Tensor(data=X), tensor.from_numpy(np.array([2, 1]))]  # narrowed to int32
    _, forward = sonnx.get_op(sonnx.OnnxNode(node), inputs)
    assert forward(inputs[0])[0].shape == sonnx.run_node(node, inputs)["y"].shape == (2, 1)


def test_nodes_and_attributes():
    node = sonnx.OnnxNode(helper.make_node("Pad", ["x"], ["y"], "p", mode="edge", pads=[1, 2]))
    assert (node.name, node.inputs, node.attrs) == ("p", ["x"], {"mode": b"edge", "pads": [1, 2]})
    assert (node.getattr("pads"), node.getattr("value", 7)) == ([1, 2], 7)
    assert isinstance(node.attrs, sonnx.OnnxAttributes)


def test_other_devices_are_refused():
    with pytest.raises(UnsupportedError, match="'GPU' is not supported"):
        sonnx.prepare(MODEL, "GPU")
