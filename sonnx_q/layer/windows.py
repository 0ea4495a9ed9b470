"""Convolution and pooling over images laid out as (batch, channels, height, width)."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from sonnx_q.eager.tensor import Tensor, alike, call
from sonnx_q.errors import InputError
from sonnx_q.functional import elementwise, shapes
from sonnx_q.functional.network import pool
from sonnx_q.layer.base import Layer, parameter
from sonnx_q.layer.quantizer import QuantizableLayer
from sonnx_q.ops.traits import filter_axes, transposed_filter_axes

Sizes: TypeAlias = int | Sequence[int]


def _pair(sizes: Sizes, what: str) -> tuple[int, int]:
    if np.shape(sizes) not in ((), (2,)):
        raise InputError(f"{what} is {sizes}; expected a number or two")
    height, width = np.broadcast_to(sizes, 2).tolist()
    return height, width


def _padding(padding: Sizes, pad_mode: str) -> dict[str, Any]:
    """ONNX's attribute for a number, (height, width) or (top, bottom, left, right)."""
    if pad_mode in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        return {"auto_pad": pad_mode}
    if pad_mode != "NOTSET":
        raise InputError(f"pad_mode is {pad_mode!r}; expected NOTSET, SAME_UPPER, SAME_LOWER or VALID")
    if np.shape(padding) == (4,):
        return {"pads": tuple(np.asarray(padding)[[0, 2, 1, 3]].tolist())}
    return {"pads": _pair(padding, "padding") * 2}


def _with_older_form(first: Any, second: Any, older: Sequence[Any], **options: Any) -> dict[str, Any]:
    """A third positional argument means `(in_channels, out_channels, kernel_size, ...)`."""
    given = (second, *older) if older else (first, second)
    names = ["nb_kernels", "kernel_size", *options]
    if len(given) > len(names):
        raise InputError(f"too many arguments; expected in_channels, {', '.join(names)}")
    return options | dict(zip(names, given, strict=False))


class Conv2d(QuantizableLayer):
    """A convolution, whose `W` is (filters, channels / group, height, width).

    Args:
        nb_kernels: The number of filters.
        kernel_size: A number, or (height, width).
        *older: For SINGA's older form, `Conv2d(in_channels, out_channels, kernel_size, stride, ...)`.
        stride: A number, or (height, width).
        padding: The same, or (top, bottom, left, right).
        dilation: The distance between a filter's taps.
        group: The number of groups of channels, each with filters of its own.
        bias: Whether each filter has one.
        pad_mode: "SAME_UPPER", "SAME_LOWER" or "VALID", as in ONNX, in place of `padding`.
        activation: "RELU" appends one.

    Example:
        >>> layer.Conv2d(8, 3, stride=2, padding=1)(image).shape
        (1, 8, 2, 2)
    """

    nb_kernels: int
    kernel_size: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    group: int
    bias: bool
    pad_mode: str

    def __init__(
        self,
        nb_kernels: int,
        kernel_size: Sizes,
        *older: Any,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        group: int = 1,
        bias: bool = True,
        pad_mode: str = "NOTSET",
        activation: str = "NOTSET",
    ) -> None:
        if activation not in ("NOTSET", "RELU"):
            raise InputError(f"activation is {activation!r}; expected 'NOTSET' or 'RELU'")
        options = {"stride": stride, "padding": padding, "dilation": dilation, "group": group, "bias": bias}
        vars(self).update(_with_older_form(nb_kernels, kernel_size, older, **options, pad_mode=pad_mode))
        self.activation, self.kernel_size = activation, _pair(self.kernel_size, "kernel_size")
        self.stride, self.dilation = _pair(self.stride, "stride"), _pair(self.dilation, "dilation")
        self._window = {
            "kernel_shape": self.kernel_size,
            "strides": self.stride,
            "dilations": self.dilation,
            "group": self.group,
            **_padding(self.padding, self.pad_mode),
        }
        if self.pad_mode.startswith("SAME") and self.stride == (1, 1):  # few runtimes dilate under auto_pad
            total = (np.array(self.kernel_size) - 1) * self.dilation
            before = (total + (self.pad_mode == "SAME_LOWER")) // 2
            self._window |= {"auto_pad": None, "pads": (*before.tolist(), *(total - before).tolist())}

    def initialize(self, x: Tensor) -> None:
        if x.ndim() != 4 or self.group < 1 or x.shape[1] % self.group or self.nb_kernels % self.group:
            raise InputError(
                f"{self.name or type(self).__name__} expects (batch, channels, height, width), with channels "
                f"and its {self.nb_kernels} filters divisible into {self.group} groups; got shape {x.shape}"
            )
        self.in_channels = x.shape[1]
        summed = self.in_channels // self.group * int(np.prod(self.kernel_size))
        spread = math.sqrt(2 / (summed + self.nb_kernels))
        self.W = parameter(x, *self._channel_sizes(), *_pair(self.kernel_size, "kernel_size")).gaussian(
            0, spread
        )
        self.b = parameter(x, self.nb_kernels) if self.bias else None

    def _channel_sizes(self) -> tuple[int, int]:
        return self.nb_kernels, self.in_channels // self.group

    def _convolve(self, x: Tensor) -> Tensor:
        return call("Conv", *alike(*self.operands(x, filter_axes(self._window))), **self._window)

    def forward(self, x: Tensor) -> Tensor:
        y = self._convolve(x)
        return elementwise.relu(y) if self.activation == "RELU" else y


class ConvTranspose2d(Conv2d):
    """A transposed convolution, whose `W` is (channels, filters / group, height, width).

    `sizes` and `options` are the arguments of `Conv2d`. `output_padding` adds rows and columns at the end.

    Example:
        >>> layer.ConvTranspose2d(8, 2, stride=2)(image).shape
        (1, 8, 8, 8)
    """

    def __init__(self, *sizes: Any, output_padding: Sizes = 0, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self._window["output_padding"] = _pair(output_padding, "output_padding")

    def _channel_sizes(self) -> tuple[int, int]:
        return self.in_channels, self.nb_kernels // self.group

    def _convolve(self, x: Tensor) -> Tensor:
        return call(
            "ConvTranspose", *alike(*self.operands(x, transposed_filter_axes(self._window))), **self._window
        )


class _Depthwise(Conv2d):
    def initialize(self, x: Tensor) -> None:
        self.nb_kernels = self.group = self._window["group"] = x.shape[1]
        super().initialize(x)


class SeparableConv2d(Layer):
    """A filter for each channel, then a 1x1 convolution to `nb_kernels` channels.

    `kernel_size`, `stride`, `padding`, `bias` and the `older` form are as in `Conv2d`.

    Example:
        >>> layer.SeparableConv2d(8, 3, padding=1)(image).shape
        (1, 8, 4, 4)
    """

    def __init__(
        self,
        nb_kernels: int,
        kernel_size: Sizes,
        *older: Any,
        stride: Sizes = 1,
        padding: Sizes = 0,
        bias: bool = False,
    ) -> None:
        options = _with_older_form(nb_kernels, kernel_size, older, stride=stride, padding=padding, bias=bias)
        self.depthwise_conv = _Depthwise(**options)
        self.point_conv = Conv2d(options["nb_kernels"], 1, bias=options["bias"])

    def forward(self, x: Tensor) -> Tensor:
        return self.point_conv(self.depthwise_conv(x))


class Pooling2d(Layer):
    """The maximum or the mean of each window. Both leave the padding out.

    Args:
        kernel_size: A number, or (height, width).
        stride: By default the kernel's size.
        padding: As in `Conv2d`.
        is_max: False gives the mean.
        pad_mode: As in `Conv2d`.

    Example:
        >>> layer.Pooling2d(3, stride=1)(image)
        [[[[10. 11.]
           [14. 15.]]]]
    """

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        is_max: bool = True,
        pad_mode: str = "NOTSET",
    ) -> None:
        self.kernel_size = _pair(kernel_size, "kernel_size")
        self.stride = self.kernel_size if stride is None else _pair(stride, "stride")
        self.padding, self.is_max, self.pad_mode = padding, is_max, pad_mode
        self._padding = _padding(padding, pad_mode)

    def forward(self, x: Tensor) -> Tensor:
        return pool(x, self.kernel_size, self.stride, is_max=self.is_max, **self._padding)


class MaxPool2d(Pooling2d):
    """A `Pooling2d` of maxima.

    Example:
        >>> layer.MaxPool2d(2)(image)
        [[[[ 5.  7.]
           [13. 15.]]]]
    """

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, pad_mode: str = "NOTSET"
    ) -> None:
        super().__init__(kernel_size, stride, padding, True, pad_mode)


class AvgPool2d(Pooling2d):
    """A `Pooling2d` of means.

    Example:
        >>> layer.AvgPool2d(2)(image)
        [[[[ 2.5  4.5]
           [10.5 12.5]]]]
    """

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0, pad_mode: str = "NOTSET"
    ) -> None:
        super().__init__(kernel_size, stride, padding, False, pad_mode)


class _Pooling1d(Pooling2d):
    """Along the last axis, of three or (as in SINGA) of four."""

    def __init__(
        self, kernel_size: int, stride: int | None = None, padding: int = 0, pad_mode: str = "NOTSET"
    ) -> None:
        super().__init__((1, kernel_size), (1, stride or kernel_size), (0, padding), self.is_max, pad_mode)

    def forward(self, x: Tensor) -> Tensor:
        return shapes.squeeze(super().forward(x[:, :, None]), 2) if x.ndim() == 3 else super().forward(x)


class MaxPool1d(_Pooling1d):
    """A `Pooling2d` of maxima along the last axis alone, of three or of four.

    Example:
        >>> layer.MaxPool1d(2)(Tensor(data=[[[1.0, 3.0, 8.0, 4.0]]]))
        [[[3. 8.]]]
    """

    is_max = True


class AvgPool1d(_Pooling1d):
    """A `Pooling2d` of means along the last axis alone, of three or of four.

    Example:
        >>> layer.AvgPool1d(2)(Tensor(data=[[[1.0, 3.0, 8.0, 4.0]]]))
        [[[2. 6.]]]
    """

    is_max = False
