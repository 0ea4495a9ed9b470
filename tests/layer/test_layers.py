import copy

import numpy as np
import pytest
from onnx import helper

from sonnx_q import InputError, autograd, layer, tensor
from sonnx_q.tensor import Tensor
from tests.support import model_of, run_onnxruntime
from tests.training import check_file, check_gradients, exported, noise, parameter
from tests.training import fresh_mode as fresh_mode

IMAGES, TOKENS = (2, 4, 6, 7), (2, 3, 8)
LAYERS = {
    "linear": (lambda: layer.Linear(5), TOKENS, (2, 3, 5)),
    "older linear": (lambda: layer.Linear(8, 5, False), (2, 8), (2, 5)),
    "gemm": (lambda: layer.Gemm(5, 0.5, transA=True), (8, 2), (2, 5)),
    "conv": (lambda: layer.Conv2d(1, 2, activation="RELU"), IMAGES, (2, 1, 5, 6)),
    "older conv": (lambda: layer.Conv2d(4, 6, 3, 2, 1), IMAGES, (2, 6, 3, 4)),
    "grouped": (lambda: layer.Conv2d(6, (3, 2), group=2, padding=(1, 0, 0, 2)), IMAGES, (2, 6, 5, 8)),
    "dilated": (lambda: layer.Conv2d(3, 2, dilation=3, pad_mode="SAME_LOWER"), IMAGES, (2, 3, 6, 7)),
    "same": (lambda: layer.Conv2d(3, 3, stride=2, pad_mode="SAME_UPPER"), IMAGES, (2, 3, 3, 4)),
    "transposed": (
        lambda: layer.ConvTranspose2d(6, 3, stride=2, padding=1, output_padding=1, group=2),
        IMAGES,
        (2, 6, 12, 14),
    ),
    "separable": (lambda: layer.SeparableConv2d(4, 5, 3, 1, 1), IMAGES, (2, 5, 6, 7)),
    "max": (lambda: layer.MaxPool2d(2), IMAGES, (2, 4, 3, 3)),
    "average": (lambda: layer.AvgPool2d(3, 1, 2), IMAGES, (2, 4, 8, 9)),
    "max 1d": (lambda: layer.MaxPool1d(2), TOKENS, (2, 3, 4)),
    "average 1d": (lambda: layer.AvgPool1d(3, 2), IMAGES, (2, 4, 6, 3)),
    "batch norm": (layer.BatchNorm2d, IMAGES, IMAGES),
    "layer norm": (lambda: layer.LayerNorm((3, 8)), TOKENS, TOKENS),
    "rms norm": (layer.RMSNorm, TOKENS, TOKENS),
    "attention": (lambda: layer.MultiHeadAttention(8, 4, 2, is_causal=True), TOKENS, TOKENS),
    "gelu": (lambda: layer.GELU("tanh"), TOKENS, TOKENS),
    "flatten": (layer.Flatten, IMAGES, (2, 168)),
    "3.0 conv": (lambda: autograd.Conv2d(4, 2, 3, padding=1, bias=False), IMAGES, (2, 2, 6, 7)),
}


@pytest.mark.parametrize(("make", "shape", "result_shape"), LAYERS.values(), ids=LAYERS)
def test_layer(make, shape, result_shape):
    net, x = make(), parameter(noise(*shape))
    assert net(x).shape == result_shape
    model = exported([x], [net(x)], dynamic_axes={x: [int(isinstance(net, layer.Gemm))]})
    for count in (1, 5):
        other = noise(*((8, count) if isinstance(net, layer.Gemm) else (count, *shape[1:])))
        check_file(model, [other], [net(other)])
    check_gradients(lambda: net(x), [x, *net.get_params().values()])


def test_a_large_linear_layer_has_the_values_and_gradients_of_its_two_operators():
    autograd.training = True
    x, dense, dy = parameter(noise(3, 100, 256)), layer.Linear(40), noise(3, 100, 40).data
    dense(x)
    dense.b.copy_from(noise(40))
    y = dense(x)
    np.testing.assert_allclose(y.data, x.data.astype(float) @ dense.W.data + dense.b.data, atol=1e-5)
    found = autograd.gradients(y, dy)
    np.testing.assert_allclose(found[id(x)].data, dy.astype(float) @ dense.W.data.T, atol=1e-5)
    np.testing.assert_allclose(
        found[id(dense.W)].data, np.einsum("brk,brn->kn", x.data, dy, dtype=float), atol=1e-4
    )
    np.testing.assert_allclose(found[id(dense.b)].data, dy.sum((0, 1), float), atol=1e-4)


def test_padding_is_top_bottom_left_right():
    conv = layer.Conv2d(1, 1, padding=(1, 0, 0, 2))
    assert (conv(tensor.ones((1, 1, 1, 1))).data[0, 0] != 0).tolist() == [[0, 0, 0], [1, 0, 0]]


def test_batch_norm_weights_the_new_batch_and_unbiases_the_variance():
    norm, x = layer.BatchNorm2d(momentum=0.25), noise(3, 2, 2, 2) + 4
    autograd.training = True
    np.testing.assert_allclose(norm(x).data.mean((0, 2, 3)), 0, atol=1e-5)
    np.testing.assert_allclose(norm.running_mean.data, 0.25 * x.data.mean((0, 2, 3)), 1e-6)
    np.testing.assert_allclose(norm.running_var.data, 0.75 + 0.25 * x.data.var((0, 2, 3), ddof=1), 1e-5)


def test_a_training_pass_is_exported_for_inference():
    norm, drop, x = layer.BatchNorm2d(), layer.Dropout(0.3), noise(3, 2, 2, 2)
    autograd.training = True
    model = exported([x], [drop(norm(x))])
    autograd.training = False
    check_file(model, [x], [drop(norm(x))])


def test_lstm_is_onnxs():
    lstm, xs, start = layer.LSTM(3, 2), noise(4, 5, 3), noise(5, 2)
    for x in lstm.get_params().values():
        x.gaussian(0, 1)
    weights = {
        name: np.concatenate([getattr(lstm, f"{kind}_{gate}").data.T for kind in kinds for gate in "iofg"])[
            None
        ]
        for name, kinds in {"W": ["Wx"], "R": ["Wh"], "B": ["Bx", "Bh"]}.items()
    }
    node = helper.make_node("LSTM", ["x", "W", "R", "B", "", "h", "h"], ["y", "last", "c"], hidden_size=2)
    feed = {"x": xs.data, "h": start.data[None]}
    steps, last, cell = run_onnxruntime(model_of([node], feed, node.output, weights), feed)
    outputs, h, c = lstm(xs, (start, start))
    np.testing.assert_allclose([y.data for y in outputs], steps[:, 0], atol=1e-5)
    np.testing.assert_allclose([h.data, c.data], [last[0], cell[0]], atol=1e-5)
    check_gradients(lambda: lstm(xs, (start, start))[1], list(lstm.get_params().values()))


def test_rnn():
    rnn, x, h = layer.RNN(3, 2), noise(5, 3), noise(5, 2)
    expected = h.data
    for _ in range(2):
        expected = np.tanh(x.data @ rnn.Wx.data + expected @ rnn.Wh.data)
    np.testing.assert_allclose(rnn([x, x], h)[1].data, expected, atol=1e-6)


class Block(layer.Layer):
    def __init__(self):
        super().__init__()
        self.norm = layer.BatchNorm2d()
        self.listed = [layer.Conv2d(2, 1, bias=False)]
        self.register_layers(registered := layer.Conv2d(2, 1, bias=False))
        self.steps = (self.norm, *self.listed, registered)

    def initialize(self, x):
        self.gain = Tensor((1,), stores_grad=True).set_value(2)

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        self.latest = x
        return x * self.gain


class Net(layer.Layer):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        return self.block(x)


def test_names_are_paths():
    net, x = Net(), noise(*IMAGES)
    assert net.get_params() == {}
    model = exported([x], [net(x)])
    params = {f"block.{name}" for name in ("gain", "norm.scale", "norm.bias", "listed.0.W", "Conv2d_0.W")}
    assert net.get_params().keys() == params
    assert net.get_states().keys() == params | {"block.norm.running_mean", "block.norm.running_var"}
    assert {weight.name for weight in model.graph.initializer} == net.get_states().keys()


def test_setting_parameters_is_all_or_nothing():
    dense = layer.Linear(3)
    with pytest.raises(InputError, match="no parameters yet"):
        dense.set_params({"b": np.ones(3)})
    dense(noise(1, 2))
    with pytest.raises(InputError, match=r"'W' has shape \(2, 3\), but the values have \(3, 2\)"):
        dense.set_params({"b": np.ones(3), "W": np.ones((3, 2))})
    with pytest.raises(InputError, match="none of the names fits"):
        dense.set_params({"bias": np.ones(3)})
    assert not dense.b.data.any()
    dense.set_params(b=np.ones(3))
    assert dense.b.data.all()


def test_the_layers_of_singa_3_have_their_parameters_at_once():
    assert autograd.Linear(2, 3).W.shape == (2, 3)
    assert autograd.BatchNorm2d(4).running_var.data.tolist() == [1] * 4
    assert autograd.SeparableConv2d(4, 5, 3).depthwise_conv.W.shape == (4, 1, 3, 3)


def test_a_frozen_embedding_gets_no_gradient():
    table, dense = layer.Embedding(4, 2), layer.Linear(1, bias=False)
    table.from_pretrained(np.arange(8.0).reshape(4, 2))
    autograd.training = True
    [(trained, gradient)] = autograd.backward(dense(table(tensor.from_numpy(np.array([3])))))
    assert trained is dense.W
    assert gradient.data.tolist() == [[6], [7]]


class Adapted(layer.Layer):
    """As SINGA's own LoRA layer is written."""

    def __init__(self):
        self.base = layer.Linear(3)

    def initialize(self, x):
        self.base.initialize(x)
        self.base.W.requires_grad = self.base.W.stores_grad = False
        self._parameters, self.hidden = [Tensor((3,), stores_grad=True)], Tensor((3,))

    def forward(self, x):
        return self.base(x) * self._parameters[0] + self.hidden

    def get_states(self):
        return super().get_states() | {self.hidden.name: self.hidden}


def test_a_sublayer_that_was_initialized_by_hand_and_frozen_keeps_its_weight():
    net, x = Adapted(), noise(2, 4)
    autograd.training = True
    trained = {w.name for w, _ in autograd.backward(autograd.reduce_sum(net(x)))}
    assert trained == {"_parameters.0", "base.b"}
    assert net.get_params().keys() == {*trained, "base.W"}
    outer = layer.Layer()
    outer.a, outer.b = net, copy.deepcopy(net)
    assert outer.get_states().keys() == {
        f"{at}.{name}" for at in "ab" for name in (*trained, "base.W", "hidden")
    }


def test_layers_in_nested_lists_have_states():
    class Net(layer.Layer):
        def __init__(self):
            super().__init__()
            self.stages = [[layer.Linear(2)], {"last": [layer.Linear(3)]}]

        def forward(self, x):
            return self.stages[1]["last"][0](self.stages[0][0](x))

    (net := Net())(noise(1, 4))
    assert list(net.get_states()) == [f"stages.{path}.{x}" for path in ("0.0", "1.last.0") for x in "Wb"]


def test_a_misspelt_option_is_not_guessed():
    with pytest.raises(InputError, match="data_format"):
        autograd.globalaveragepool(noise(1, 1, 2, 2), "NCHW")
    with pytest.raises(InputError, match="mode"):
        autograd.space_to_depth(noise(1, 1, 2, 2), 2, "DRC")
