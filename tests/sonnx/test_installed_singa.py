"""Against Apache SINGA itself. It has no release for this Python, so these run only where it was built."""

import numpy as np
import pytest
from onnx import helper

import sonnx_q
from sonnx_q import sonnx
from tests.support import model_of
from tests.training import exported, sizes_of, weights_of
from tests.training import fresh_mode as fresh_mode

tensor, ag, layer, model, opt = (
    pytest.importorskip(f"singa.{name}") for name in ("tensor", "autograd", "layer", "model", "opt")
)
from tests.sonnx.singa_programs import HOT, IMAGES, ROWS, network, noise  # noqa: E402


def test_a_trained_model_goes_there_and_back(tmp_path):
    net, x, sgd = network(layer, ag, model), noise(IMAGES), opt.SGD(0.01, 0.9)
    labels = np.int32([2, 0])
    net.compile([x])
    net.save_states(str(tmp_path / "start.zip"))
    ours, our_x = (
        network(sonnx_q.layer, sonnx_q.autograd, sonnx_q.model),
        sonnx_q.tensor.from_numpy(tensor.to_numpy(x)),
    )
    ours.compile([our_x])
    ours.load_states(tmp_path / "start.zip")
    our_sgd = sonnx_q.opt.SGD(0.01, 0.9)
    for _ in range(3):
        sgd(ag.softmax_cross_entropy(net.forward(x), tensor.from_numpy(labels)))
        our_sgd(sonnx_q.autograd.softmax_cross_entropy(ours.forward(our_x), labels))
    net.eval()
    ours.eval()
    y = net(x)
    np.testing.assert_allclose(ours(our_x).data, tensor.to_numpy(y), atol=1e-4)

    file = exported([x], [y], dynamic_axes={"input": {0: "batch"}})
    assert weights_of(file).keys() == net.get_states().keys()
    assert sizes_of(file.graph.output[0]) == ["batch", 3]
    [again] = sonnx.prepare(file, x.device).run([x])
    assert isinstance(again, tensor.Tensor)
    np.testing.assert_allclose(tensor.to_numpy(again), tensor.to_numpy(y), atol=1e-4)

    ours.dense.b.set_value(7)
    ours.save_states(tmp_path / "end.zip")
    net.load_states(str(tmp_path / "end.zip"))
    assert tensor.to_numpy(net.dense.b).tolist() == [7] * 3


def test_a_deep_residual_chain():
    x = y = noise(ROWS)
    for _ in range(600):
        y = ag.sub(y, ag.tanh(y))
    assert len(exported([x], [y]).graph.node) == 1200


def test_the_onnx_backend_takes_and_gives_singa_tensors():
    x = tensor.from_numpy(HOT - 0.5)
    node = helper.make_node("Relu", ["x"], ["y"])
    rep = sonnx_q.prepare(model_of([node], {"x": HOT}), x.device)
    for [y] in (
        rep.run([x]),
        rep.run({"x": x}),
        sonnx_q.run_node(node, [x]),
        sonnx.run_node(node, [x]).values(),
    ):
        np.testing.assert_array_equal(tensor.to_numpy(y), HOT / 2)
