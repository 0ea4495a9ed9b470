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
    """`autograd.relu` as a layer.

    Example:
        >>> layer.ReLU()(m[0] - 2)
        [0. 0. 1.]
    """

    function = elementwise.relu


class Sigmoid(_Function):
    """`autograd.sigmoid` as a layer.

    Example:
        >>> layer.Sigmoid()(Tensor((1,)))
        [0.5]
    """

    function = elementwise.sigmoid


class SiLU(_Function):
    """`autograd.silu` as a layer.

    Example:
        >>> layer.SiLU()(w)
        [0.731 1.762]
    """

    function = elementwise.silu


class SoftMax(_Function):
    """`autograd.softmax` as a layer.

    Example:
        >>> layer.SoftMax()(Tensor((1, 4)))
        [[0.25 0.25 0.25 0.25]]
    """

    function = network.softmax


class Add(_Function):
    """`autograd.add` as a layer.

    Example:
        >>> layer.Add()(w, w)
        [2. 4.]
    """

    function = elementwise.add


class Reshape(_Function):
    """`autograd.reshape` as a layer. The shape is given in the call.

    Example:
        >>> layer.Reshape()(m, [3, 2]).shape
        (3, 2)
    """

    function = shapes.reshape


class SoftMaxCrossEntropy(_Function):
    """`autograd.softmax_cross_entropy` as a layer.

    Example:
        >>> layer.SoftMaxCrossEntropy()(Tensor((1, 10)), [3])  # log 10
        [2.303]
    """

    function = losses.softmax_cross_entropy


class MeanSquareError(_Function):
    """`autograd.mse_loss` as a layer.

    Example:
        >>> layer.MeanSquareError()(m, m + 2)
        [4.]
    """

    function = losses.mse_loss


class CrossEntropy(_Function):
    """`autograd.cross_entropy` as a layer.

    Example:
        >>> layer.CrossEntropy()(Tensor(data=[[0.9, 0.1]]), [[0, 1]])  # log 10
        [2.303]
    """

    function = losses.cross_entropy


class BinaryCrossEntropy(_Function):
    """`autograd.binary_cross_entropy` as a layer.

    Example:
        >>> layer.BinaryCrossEntropy()(Tensor(data=[[0.5]]), [[0]])  # log 2
        [0.693]
    """

    function = losses.binary_cross_entropy


class GELU(Layer):
    """`autograd.gelu` as a layer. `approximate` is "none" or "tanh".

    Example:
        >>> layer.GELU()(w)
        [0.841 1.954]
    """

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return elementwise.gelu(x, self.approximate)


class Flatten(Layer):
    """`autograd.flatten` at `axis`, as a layer.

    Example:
        >>> layer.Flatten()(image).shape
        (1, 16)
    """

    def __init__(self, axis: int = 1) -> None:
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        return shapes.flatten(x, self.axis)


class Cat(Layer):
    """`autograd.cat` along `axis`, as a layer. It is called on a list.

    Example:
        >>> layer.Cat()([w, w])
        [1. 2. 1. 2.]
    """

    def __init__(self, axis: int = 0) -> None:
        self.axis = axis

    def forward(self, xs: Sequence[Tensor]) -> Tensor:
        return shapes.cat(xs, self.axis)


class Dropout(Layer):
    """`autograd.dropout` as a layer: in training, it drops a share `ratio` of its input.

    Example:
        >>> layer.Dropout(0.1)(w)  # not in training
        [1. 2.]
    """

    def __init__(self, ratio: float = 0.5) -> None:
        self.ratio = ratio

    def forward(self, x: Tensor) -> Tensor:
        return network.dropout(x, ratio=self.ratio)
