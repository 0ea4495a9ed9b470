import gc
import weakref

import numpy as np
import pytest

import sonnx_q
from sonnx_q import InputError, autograd, layer, model, opt, sonnx, tensor
from tests.training import check_file, exported, noise
from tests.training import fresh_mode as fresh_mode

SHAPE = 64, 64


class Net(model.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.side = layer.Linear(64), layer.Linear(64)

    def forward(self, x, mask=1):
        return self.dense(x * mask) + self.side(tensor.ones(SHAPE))


def imported():
    tuned = sonnx.SONNXModel(exported([x := noise(*SHAPE)], [Net().forward(x)]))
    return lambda x: tuned.forward(x)[0]


@pytest.fixture(autouse=True)
def without_collections():
    gc.disable()
    yield
    gc.enable()


def memory_of(x):
    return weakref.ref(x.data if x.data.base is None else x.data.base)


@pytest.mark.parametrize(
    "loss_of", [autograd.mse_loss, autograd.kl_divergence, autograd.softmax_cross_entropy]
)
@pytest.mark.parametrize("prepared", [lambda x: x, lambda x: (x / 255).reshape(SHAPE)])
@pytest.mark.parametrize("make", [lambda: Net().forward, imported, lambda: layer.Linear(64)])
def test_a_loss_keeps_neither_its_inputs_nor_its_target(make, prepared, loss_of):
    forward, autograd.training = make(), True
    x, t = noise(*SHAPE), tensor.ones(SHAPE)
    memory = memory_of(x), memory_of(t)
    loss = loss_of(autograd.relu(forward(prepared(x))), t)
    del x, t
    opt.SGD()(loss)
    assert [x() for x in memory] == [None, None]


@pytest.mark.parametrize("make", [lambda: Net().forward, imported])
def test_a_prediction_does_not_keep_its_input(make):
    memory = memory_of(x := noise(*SHAPE))
    y = make()(x)
    del x
    assert memory() is None
    with pytest.raises(InputError, match="keep those Tensors"):
        sonnx_q.to_onnx([z := noise(1)], [y + z])


def test_whatever_can_be_exported_keeps_its_constants():
    net, x, autograd.training = Net(), noise(*SHAPE), True
    y = net.forward(x, noise(*SHAPE)) + x
    loss = autograd.mse_loss(y, noise(*SHAPE))
    list(autograd.backward(loss))
    check_file(exported([x], [y, loss]), [x], [y, loss])
    y = net.forward(x / 2, noise(*SHAPE)) + layer.Linear(64)(noise(*SHAPE))
    check_file(exported([x], [y]), [x], [y])
    y = net.forward(hidden := layer.Linear(64)(noise(*SHAPE)), noise(*SHAPE))
    check_file(exported([hidden], [y]), [hidden], [y])


def test_an_input_that_lives_on_keeps_no_other_batch():
    net, mask = Net(), tensor.Tensor(data=np.ones(SHAPE, np.float32))
    memory = memory_of(x := noise(*SHAPE))
    net.forward(x, mask)
    del x
    assert memory() is None
