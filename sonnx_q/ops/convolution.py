"""Convolution and transposed convolution."""

from typing import Any

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_one_type, check_shape
from sonnx_q.ops.channels import channel_sums, per_channel
from sonnx_q.ops.correlation import correlate, filter_gradient, input_gradient
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import filter_axes, transposed_filter_axes
from sonnx_q.ops.windows import Sizes, windows_behind, windows_over


def _check_filters(x: Array, w: Array, group: int, kernel_shape: Sizes | None, *, transposed: bool) -> None:
    if not (
        x.ndim == w.ndim > 2
        and group > 0
        and len(w) % group == 0
        and x.shape[1] == (len(w) if transposed else w.shape[1] * group)
    ):
        raise InputError(
            f"filters of shape {w.shape} with group={group} do not fit an input of shape {x.shape}"
        )
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InputError(f"kernel_shape is {list(kernel_shape)}, but the filters have shape {w.shape}")


@operator("Conv", widen=True, weight_axes=filter_axes)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    check_one_type(x, w, bias)
    _check_filters(x, w, group, kernel_shape, transposed=False)
    check_shape("the bias", bias, (len(w),))
    windows = windows_over(
        x.shape[2:], w.shape[2:], auto_pad=auto_pad, dilations=dilations, pads=pads, strides=strides
    )
    return correlate(x, w, windows, group, bias)


@conv.gradient
def conv_gradients(
    dy: Array,
    y: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int,
    kernel_shape: Any,
    **placing: Any,
) -> Gradients:
    windows = windows_over(x.shape[2:], w.shape[2:], **placing)
    return [
        lambda: input_gradient(dy, w, windows, group),
        lambda: filter_gradient(x, dy, windows, group),
        lambda: channel_sums(dy),
    ]


@operator("ConvTranspose", widen=True, weight_axes=transposed_filter_axes)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    check_one_type(x, w, bias)
    _check_filters(x, w, group, kernel_shape, transposed=True)
    check_shape("the bias", bias, (w.shape[1] * group,))
    windows = windows_behind(
        x.shape[2:],
        w.shape[2:],
        auto_pad=auto_pad,
        dilations=dilations,
        output_padding=output_padding,
        output_shape=output_shape,
        pads=pads,
        strides=strides,
    )
    y = input_gradient(x, w, windows, group)
    if bias is not None:
        y += per_channel(bias, y)
    return y


@conv_transpose.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    group: int,
    kernel_shape: Any,
    **placing: Any,
) -> Gradients:
    windows = windows_behind(x.shape[2:], w.shape[2:], **placing)
    return [
        lambda: correlate(dy, w, windows, group),
        lambda: filter_gradient(dy, x, windows, group),
        lambda: channel_sums(dy),
    ]
