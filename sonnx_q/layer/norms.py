"""Normalization layers."""

from collections.abc import Sequence

from sonnx_q.eager.tensor import Tensor
from sonnx_q.errors import InputError
from sonnx_q.functional import network
from sonnx_q.layer.base import Layer, parameter
from sonnx_q.singa_wrap import BatchNormHandle


class BatchNorm2d(Layer):
    """`autograd.batchnorm_2d`, with its parameters and running statistics.

    Args:
        channels: Not needed: the first input tells them.
        momentum: As in SINGA, the weight of the new batch in the running statistics.
        epsilon: Added to the variance.

    Example:
        >>> autograd.training = True
        >>> norm = layer.BatchNorm2d(momentum=0.1)
        >>> y = norm(image)
        >>> norm.running_mean  # a tenth of the way from 0 to 7.5
        [0.75]
    """

    _state_names = ("running_mean", "running_var")

    def __init__(self, channels: int | None = None, momentum: float = 0.9, epsilon: float = 1e-5) -> None:
        if not 0 <= momentum <= 1:
            raise InputError(f"momentum is {momentum}; expected a number from 0 to 1")
        self.channels, self.momentum, self.epsilon = channels, momentum, epsilon

    def initialize(self, x: Tensor) -> None:
        self.channels = x.shape[1]
        self.scale, self.bias = parameter(x, self.channels).set_value(1), parameter(x, self.channels)
        self.running_mean = Tensor(self.scale.shape, dtype=self.scale.dtype, requires_grad=False)
        self.running_var = Tensor(data=self.scale, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        states = self.scale, self.bias, self.running_mean, self.running_var
        return network.batchnorm_2d(BatchNormHandle(self.momentum), x, *states, self.epsilon)


class RMSNorm(Layer):
    """Divides by the root mean square of the last axes, and multiplies by a trained `scale`.

    Args:
        shape: The sizes of those axes. By default it is just the last.
        epsilon: Added under the root.

    Example:
        >>> layer.RMSNorm()(Tensor(data=[1.0, 7.0]))
        [0.2 1.4]
    """

    def __init__(self, shape: int | Sequence[int] | None = None, epsilon: float = 1e-5) -> None:
        self.shape, self.epsilon = (shape,) if isinstance(shape, int) else shape, epsilon

    def initialize(self, x: Tensor) -> None:
        self.scale = parameter(x, *(self.shape or x.shape[-1:])).set_value(1)

    def forward(self, x: Tensor) -> Tensor:
        return network.rms_norm(x, self.scale, self.epsilon)


class LayerNorm(RMSNorm):
    """Gives the last axes a mean of 0 and a variance of 1, and then a trained `scale` and `bias`.

    Its arguments are those of `RMSNorm`.

    Example:
        >>> layer.LayerNorm()(m[0])
        [-1.225  0.     1.225]
    """

    def initialize(self, x: Tensor) -> None:
        super().initialize(x)
        self.bias = parameter(x, *self.scale.shape)

    def forward(self, x: Tensor) -> Tensor:
        return network.layer_norm(x, self.scale, self.bias, self.epsilon)
