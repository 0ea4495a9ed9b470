"""Against Apache SINGA itself. It has no release for this Python, so these run only where it was built."""

import numpy as np
import pytest
from onnx import helper

import sonnx_q
from sonnx_q import UnsupportedError, sonnx
from tests.support import model_of, run_onnxruntime
from tests.training import exported, sizes_of, weights_of
from tests.training import fresh_mode as fresh_mode

tensor, ag, layer, model, opt = (
    pytest.importorskip(f"singa.{name}") for name in ("tensor", "autograd", "layer", "model", "opt")
)

IMAGES, ROWS = (2, 4, 6, 6), (3, 4)
UNARY = (
    "relu sigmoid tanh softplus softsign identity abs exp sign negative reciprocal ceil floor round rounde "
    "erf sin cos tan atan sinh cosh asinh elu selu hardsigmoid softmax flatten reduce_sum reduce_mean dropout"
)
BINARY = "add sub mul div prelu less greater equal sum mean min max cossim ranking_loss"
HOT = np.eye(4, dtype=np.float32)[[3, 0, 1]]
CASES = {
    **{name: (ROWS, getattr(ag, name)) for name in UNARY.split()},
    **{name: (ROWS, lambda x, name=name: getattr(ag, name)(x, ag.cos(x))) for name in BINARY.split()},
    "logic": (ROWS, lambda x: ag._or(ag._not(ag.less(x, ag.cos(x))), ag.greater(x, ag.sin(x)))),
    "leakyrelu": (ROWS, lambda x: ag.leakyrelu(x, 0.3)),
    "clip": (ROWS, lambda x: ag.clip(x, max=0.25)),
    "constant": (ROWS, lambda x: ag.mul(x, tensor.from_numpy(HOT))),
    "where": (ROWS, lambda x: ag.where(x, ag.cos(x), HOT)),
    "linear": (ROWS, lambda x: layer.Linear(5)(x)),
    "gemm": (ROWS, lambda x: layer.Gemm(5, 0.5)(x)),
    "softmax of images": (IMAGES, ag.softmax),
    "conv": (IMAGES, lambda x: layer.Conv2d(3, (3, 2), padding=(1, 0), stride=(1, 2))(x)),
    "odd conv": (IMAGES, lambda x: layer.Conv2d(3, 2, padding=(1, 0, 0, 1), bias=False)(x)),
    "average": (IMAGES, lambda x: layer.AvgPool2d(3, 2, 1)(x)),
    "odd average": (IMAGES, lambda x: layer.AvgPool2d(2, 1, (0, 1, 0, 1))(x)),
    "max pool": (IMAGES, lambda x: layer.MaxPool2d(2)(x)),
    "global pool": (IMAGES, ag.globalaveragepool),
    "reshape": (IMAGES, lambda x: ag.transpose(ag.reshape(x, (0, -1, 3)), (2, 0, 1))),
    "squeeze": (ROWS, lambda x: ag.squeeze(ag.unsqueeze(x, [0, 2]), [0])),
    "slice": (IMAGES, lambda x: ag.slice(x, [1], [4], [2])),
    "split": (IMAGES, lambda x: ag.cat(ag.split(x, 1, [1, 3])[::-1], 1)),
    "gather": (ROWS, lambda x: ag.gather(x, 1, [3, 0])),
    "tile": (ROWS, lambda x: ag.tile(x, [2, 1])),
    "expand": (ROWS, lambda x: ag.expand(x, [2, 3, 4])),
    "pad": (ROWS, lambda x: ag.pad(x, "constant", [1, 0, 0, 2], 3.0)),
    "upsample": (IMAGES, lambda x: ag.upsample(x, "nearest", [1, 1, 2, 2])),
    "depth to space": (IMAGES, lambda x: ag.depth_to_space(x, 2, "CRD")),
    "cast": (ROWS, lambda x: ag.cast(x, tensor.int32)),
    "onehot": (ROWS, lambda x: ag.onehot(-1, ag.less(x, ag.cos(x)), 2, [1, 5])),
    "embedding": (ROWS, lambda x: layer.Embedding(2, 3)(ag.less(x, ag.cos(x)))),
    "cross entropy": (ROWS, lambda x: ag.softmax_cross_entropy(x, tensor.from_numpy(HOT.astype(np.int32)))),
    "mse": (ROWS, lambda x: ag.mse_loss(x, tensor.from_numpy(HOT))),
}


def noise(shape):
    return tensor.from_numpy(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


@pytest.mark.parametrize(("shape", "forward"), CASES.values(), ids=CASES)
def test_an_export_gives_what_singa_computed(shape, forward):
    x = noise(shape)
    y = forward(x)
    [got] = run_onnxruntime(exported([x], [y]), {"input": tensor.to_numpy(x)})
    np.testing.assert_allclose(got.reshape(got.shape or 1), tensor.to_numpy(y), 1e-5, 1e-5, strict=True)


def test_a_target_that_is_listed_is_an_input():
    x, target = noise(ROWS), tensor.from_numpy(HOT)
    file = exported([x, target], [ag.mse_loss(x, target)])
    assert run_onnxruntime(file, {"input_0": HOT, "input_1": HOT + 3})[0].tolist() == [9]


def network(layer, autograd, model):
    class Net(model.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.dense = (
                layer.Conv2d(4, 3, padding=1),
                layer.BatchNorm2d(),
                layer.Linear(3),
            )

        def forward(self, x):
            return self.dense(autograd.flatten(autograd.add(x, autograd.relu(self.norm(self.conv(x))))))

    return Net()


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


def test_an_operator_of_ones_own_is_named():
    class Twice(ag.Operator):
        def forward(self, x):
            return x

    x = noise(ROWS)
    with pytest.raises(UnsupportedError, match="operator Twice"):
        sonnx.to_onnx([x], Twice()(x))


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
