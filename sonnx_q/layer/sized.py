"""The layers as SINGA 3.0 has them in `autograd`: given their input sizes, they have parameters at once."""

from typing import Any

from sonnx_q.eager.tensor import Tensor
from sonnx_q.layer import dense, norms, windows
from sonnx_q.layer.base import Layer
from sonnx_q.layer.recurrent import LSTM, RNN
from sonnx_q.layer.windows import AvgPool1d, AvgPool2d, MaxPool1d, MaxPool2d, Pooling2d, Sizes

__all__ = [
    "LSTM",
    "RNN",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2d",
    "Layer",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "Pooling2d",
    "SeparableConv2d",
]


def _initialize(layer: Layer, *shape: int) -> None:
    layer.initialize(Tensor(shape))


class Linear(dense.Linear):
    """`layer.Linear` from `in_features` to `out_features`, whose weight and `bias` exist at once.

    Example:
        >>> autograd.Linear(3, 5).W.shape
        (3, 5)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(out_features, bias=bias)
        _initialize(self, 0, in_features)


class Conv2d(windows.Conv2d):
    """`layer.Conv2d` from `in_channels` to `out_channels`, whose parameters exist at once.

    `kernel_size` and the other settings, by position in `more` or by name in `options`, are that layer's.

    Example:
        >>> autograd.Conv2d(1, 8, 3, padding=1).W.shape
        (8, 1, 3, 3)
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, *more: Any, **options: Any
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, *more, **options)
        _initialize(self, 0, in_channels, 0, 0)


class SeparableConv2d(windows.SeparableConv2d):
    """`layer.SeparableConv2d` from `in_channels` to `out_channels`, whose parameters exist at once.

    `kernel_size` and the other settings, by position in `more` or by name in `options`, are that layer's.

    Example:
        >>> autograd.SeparableConv2d(4, 8, 3).point_conv.W.shape
        (8, 4, 1, 1)
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, *more: Any, **options: Any
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, *more, **options)
        for part in self.depthwise_conv, self.point_conv:
            _initialize(part, 0, in_channels, 0, 0)


class BatchNorm2d(norms.BatchNorm2d):
    """`layer.BatchNorm2d` of `num_features` channels and that `momentum`, whose parameters exist at once.

    Example:
        >>> autograd.BatchNorm2d(2).scale
        [1. 1.]
    """

    def __init__(self, num_features: int, momentum: float = 0.9) -> None:
        super().__init__(num_features, momentum)
        _initialize(self, 0, num_features)
