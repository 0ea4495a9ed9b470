"""Programs for Apache SINGA. Where that is built, this records their graphs for the machines that lack it.

usage: python -m tests.sonnx.singa_programs
"""

import numpy as np
from singa import autograd as ag
from singa import layer, model, tensor

from tests.sonnx import singa_recording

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


class Twice(ag.Operator):
    def forward(self, x):
        return x


def graphs():
    """The inputs and outputs of each program, which hold SINGA's record of it."""
    computed = {name: ([x := noise(shape)], [forward(x)]) for name, (shape, forward) in CASES.items()}
    net, x, target = network(layer, ag, model), noise(IMAGES), tensor.from_numpy(HOT)
    net.compile([x])
    net.eval()
    relu = ag.ReLU()
    return {
        "computed": computed | {"network": ([x], [net(x)])},
        "states": list(net.get_states()),
        "listed target": ([x := noise(ROWS), target], [ag.mse_loss(x, target)]),
        "own operator": ([x := noise(ROWS)], Twice()(x)),
        "called twice": ([x := noise(ROWS)], relu(*relu(x))),
    }


if __name__ == "__main__":
    singa_recording.save(graphs(), tensor)
