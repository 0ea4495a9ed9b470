"""What SINGA programs take from its C++ binding: build flags, and handles with a layer's settings.

No handle looks at its `x`, so none is tied to an input shape.

Attributes:
    USE_CUDA: False.
    USE_DIST: False, though `opt.DistOpt` works.
    USE_OPENCL: False.
"""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import Any

__all__ = ["USE_CUDA", "USE_DIST", "USE_OPENCL", "BatchNormHandle", "ConvHandle", "PoolingHandle"]

USE_CUDA = USE_DIST = USE_OPENCL = False


@dataclass
class ConvHandle:
    """For `autograd.conv2d`.

    `stride` and `padding` are (height, width), and `group` is the number of groups of channels.
    `x`, `kernel_size`, `in_channels`, `out_channels` and `bias` are not used: the operands tell them.

    Example:
        >>> handle = singa_wrap.ConvHandle(image, (3, 3), (1, 1), (1, 1), 1, 8, False)
        >>> autograd.conv2d(handle, image, Tensor((8, 1, 3, 3))).shape
        (1, 8, 4, 4)
    """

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
    """For `autograd.pooling_2d`: of maxima if `is_max`, else of means.

    `kernel_size`, `stride` and `padding` are (height, width). `x` is not used.

    Example:
        >>> handle = singa_wrap.PoolingHandle(image, (4, 4), (1, 1), (0, 0), is_max=False)
        >>> autograd.pooling_2d(handle, image)
        [[[[7.5]]]]
    """

    x: InitVar[Any]
    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    is_max: bool = True


@dataclass
class BatchNormHandle:
    """For `autograd.batchnorm_2d`. `momentum` is the weight of the new batch, and `x` is not used.

    Example:
        >>> handle = singa_wrap.BatchNormHandle(0.1, image)
    """

    momentum: float
    x: InitVar[Any] = None
