import numpy as np
import pytest

from sonnx_q import InputError, autograd, device, module, opt, tensor
from tests.training import check_file, exported, noise
from tests.training import fresh_mode as fresh_mode


class Net(module.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.sgd = autograd.Linear(4, 3), opt.SGD(0.5)

    def forward(self, x):
        return self.dense(x)

    def loss(self, out, labels):
        return autograd.softmax_cross_entropy(out, labels)

    def optim(self, loss):
        self.sgd.backward_and_update(loss)


def test_a_program_for_singa_3_trains_and_exports():
    net, x, labels, losses = Net(), noise(3, 4), tensor.from_numpy(np.arange(3)), []
    net.on_device(device.get_default_device())
    net.graph(True, False)
    net.train()
    for _ in range(20):
        net.optim(loss := net.loss(net(x), labels))
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 3
    net.eval()
    check_file(exported([x], [y := net(x)]), [x], [y])
    with pytest.raises(InputError, match="not a device"):
        net.on_device("cuda")
