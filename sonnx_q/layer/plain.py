"""Layers without parameters: each calls the `autograd` function of its name."""

from collections.abc import Callable, Sequence
from typing import Any

from sonnx_q.eager.tensor import Tensor
from sonnx_q.functional import elementwise, losses, network, shapes
from sonnx_q.layer.base import Layer


class _Function(Layer):
    function: Callable[..., Tensor]

    def forward(self, *inputs: Any) -> Tensor:
        return type(self).function(*inputs)


class ReLU(_Function):
    function = elementwise.relu


class Sigmoid(_Function):
    function = elementwise.sigmoid


class SiLU(_Function):
    function = elementwise.silu


class SoftMax(_Function):
    function = network.softmax


class Add(_Function):
    function = elementwise.add


class Reshape(_Function):
    function = shapes.reshape


class SoftMaxCrossEntropy(_Function):
    function = losses.softmax_cross_entropy


class MeanSquareError(_Function):
    function = losses.mse_loss


class CrossEntropy(_Function):
    function = losses.cross_entropy


class BinaryCrossEntropy(_Function):
    function = losses.binary_cross_entropy


class GELU(Layer):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.gelu(x, self.approximate)


class Flatten(Layer):
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return shapes.flatten(x, self.axis)


class Cat(Layer):
    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return shapes.cat(xs, self.axis)


class Dropout(Layer):
    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = ratio

    def forward(self, x: Tensor) -> Tensor:
        return network.dropout(x, ratio=self.ratio)
