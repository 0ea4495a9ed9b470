import ml_dtypes
import numpy as np
import pytest

import sonnx_q
from sonnx_q import InputError, autograd, layer, model, opt, tensor
from sonnx_q.tensor import Tensor
from tests.support import run_onnxruntime
from tests.training import check_file, exported, noise, weights_of
from tests.training import fresh_mode as fresh_mode

ELEMENTS = {
    "int8": np.int8,
    "fp8": ml_dtypes.float8_e4m3fn,
    "int4": ml_dtypes.int4,
    "nvfp4": ml_dtypes.float4_e2m1fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}


class Net(model.Model):
    """Every kind of product, with sizes that no block size divides."""

    def __init__(self):
        super().__init__()
        self.conv, self.up = layer.Conv2d(18, 3, activation="RELU"), layer.ConvTranspose2d(5, 2)
        self.gemm, self.dense = layer.Gemm(20), layer.Linear(3)

    def forward(self, x):
        return self.dense(self.gemm(autograd.flatten(self.up(self.conv(x)))))


@pytest.mark.parametrize("both", [False, True], ids=["weights", "activations"])
@pytest.mark.parametrize("name", ELEMENTS)
def test_training_lowers_the_loss_and_the_file_is_the_next_evaluation(name, both):
    net, x, target = Net().fake_quantize(name, name if both else None), noise(8, 2, 4, 4), noise(8, 3)
    net.compile([x])
    adam, losses = opt.Adam(0.01), []
    for _ in range(15):
        y = net.forward(x)
        adam(loss := autograd.mse_loss(y, target))
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    file = exported([x], [y], dynamic_axes={x: [0]})  # from before the last update
    stored = weights_of(file)
    assert {stored[f"{part}.W"].dtype for part in ("conv", "up", "gemm", "dense")} == {
        np.dtype(ELEMENTS[name])
    }
    assert file.opset_import[0].version == {"nvfp4": 23, "mxfp4": 24}.get(name, 21)
    net.eval()
    engines = [sonnx_q.run_model] if name.endswith("fp4") else [sonnx_q.run_model, run_onnxruntime]
    for other in (noise(1, 2, 4, 4), noise(3, 2, 4, 4)):
        check_file(file, [other], [net(other)], engines)


def test_int8_rounds_each_output_channel_and_passes_the_gradient_straight_through():
    dense, x = layer.Linear(2, bias=False).fake_quantize("int8"), Tensor(data=np.eye(2, dtype=np.float32))
    dense(x)
    dense.W.copy_from([[127, 0.254], [10.4, -0.1001]])
    autograd.training = True
    y = dense(x)
    np.testing.assert_allclose(y.data, [[127, 0.254], [10, -0.1]], 1e-6)
    assert weights_of(exported([x], [y]))["W"].tolist() == [[127, 127], [10, -50]]
    assert autograd.gradients(y, [[1, 2], [3, 4]])[id(dense.W)].data.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "values", "rounded"),
    [
        ("int4", [0, 1.4, 15], [0, 1, 15]),
        ("int8", [-127, 1.5, 2.5], [-127, 2, 2]),
        ("nvfp4", [12, 4.9, *[0] * 14, 0.75, 0.3], [12, 4, *[0] * 14, 0.75, 0.25]),
        ("mxfp4", [7, 2.4], [8, 2]),
    ],
)
def test_activations_by_hand(name, values, rounded):
    x, dense = Tensor(data=np.float32([values])), autograd.Linear(len(values), len(values), False)
    dense.W.copy_from(np.eye(len(values)))
    np.testing.assert_allclose(dense.fake_quantize("int8", name)(x).data, [rounded], 1e-6)


def test_an_int8_bias_lies_on_the_grid_of_the_sums_unless_it_is_too_large():
    dense, x = autograd.Linear(1, 2).fake_quantize("int8", "int8"), Tensor(data=[[63.5]])
    dense.set_params(W=[[127.0, 254.0]], b=[1.2, -7.4])
    assert dense(x).data.tolist() == [[63.5 * 127 + 1, 63.5 * 254 - 7]]
    np.testing.assert_array_equal(weights_of(exported([x], [dense(x)]))["b"], np.int32([2, -7]), strict=True)
    dense.set_params(W=[[127.0, 1e-9]])
    np.testing.assert_array_equal(weights_of(exported([x], [dense(x)]))["b"], dense.b.data, strict=True)
    assert dense(x).data[0, 1] == pytest.approx(-7.4)


def test_ranges_come_from_real_data_and_rest_in_evaluation():
    net, x = Net().fake_quantize("int8", "int8"), noise(2, 2, 4, 4)
    net.compile([x * 100], is_train=False)
    net(x)
    net(x * 5)
    assert net.get_states()["conv.quantizer.range"].data.tolist() == [x.data.min(), x.data.max()]


def test_half_precision_and_a_weight_that_is_used_twice():
    dense, x = layer.Linear(4).fake_quantize("int8", "int8"), noise(2, 4).as_type(tensor.float16)
    y = dense(dense(x))
    file = exported([x], [y])
    assert [w.shape for w in weights_of(file).values()].count((4, 4)) == 1
    check_file(file, [x], [y], [sonnx_q.run_model])  # ONNX Runtime skips roundings to float16


def test_exclude():
    net, x = Net().fake_quantize("int8", exclude=["conv", "d*"]), noise(1, 2, 4, 4)
    stored = weights_of(exported([x], [net.forward(x)]))
    assert {name for name, w in stored.items() if w.dtype == np.int8} == {"up.W", "gemm.W"}
    with pytest.raises(InputError, match="'con' matches no layer"):
        net.fake_quantize("int8", exclude="con")
    with pytest.raises(InputError, match="unknown number format 'int3'"):
        net.fake_quantize("int8", "int3")
    with pytest.raises(InputError, match="no product"):
        layer.ReLU().fake_quantize("int8")
