"""Layers without parameters: each calls the `autograd` function of its name."""

from collections.abc import Callable, Sequence
from typing import Any

from sonnx_q import autograd
from sonnx_q.core.tensor import Tensor
from sonnx_q.layer.base import Layer


class _Function(Layer):
    function: Callable[..., Tensor]

    def forward(self, *inputs: Any) -> Tensor:
        return type(self).function(*inputs)


class ReLU(_Function):
    function = autograd.relu


class Sigmoid(_Function):
    function = autograd.sigmoid


class SiLU(_Function):
    function = autograd.silu


class SoftMax(_Function):
    function = autograd.softmax


class Add(_Function):
    function = autograd.add


class Reshape(_Function):
    function = autograd.reshape


class SoftMaxCrossEntropy(_Function):
    function = autograd.softmax_cross_entropy


class MeanSquareError(_Function):
    function = autograd.mse_loss


class CrossEntropy(_Function):
    function = autograd.cross_entropy


class BinaryCrossEntropy(_Function):
    function = autograd.binary_cross_entropy


class GELU(Layer):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return autograd.gelu(x, self.approximate)


class Flatten(Layer):
    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return autograd.flatten(x, self.axis)


class Cat(Layer):
    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return autograd.cat(xs, self.axis)


class Dropout(Layer):
    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = ratio

    def forward(self, x: Tensor) -> Tensor:
        return autograd.dropout(x, ratio=self.ratio)
