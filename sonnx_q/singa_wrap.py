"""What SINGA programs take from its C++ binding: build flags, and handles with a layer's settings."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any

__all__ = ["USE_CUDA", "USE_DIST", "USE_OPENCL", "BatchNormHandle", "ConvHandle", "PoolingHandle"]

USE_CUDA = USE_DIST = USE_OPENCL = False


@dataclass
class ConvHandle:
    """For `autograd.conv2d`. No handle looks at `x`, so none is tied to an input shape."""

    x: InitVar[Any]
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    in_channels: int
    out_channels: int
    bias: bool
    group: int = 1


@dataclass
class PoolingHandle:
    """For `autograd.pooling_2d`."""

    x: InitVar[Any]
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    is_max: bool = True


@dataclass
class BatchNormHandle:
    """For `autograd.batchnorm_2d`. `momentum` is the weight of the new batch."""

    momentum: float
    x: InitVar[Any] = None
