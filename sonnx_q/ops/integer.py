"""Products and convolutions of quantized operands. Their sums are exact, and wrap as int32 does."""

import numpy as np

from sonnx_q.core.registry import operator
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_integer
from sonnx_q.formats.linear import quantize, spread
from sonnx_q.ops.arguments import check_broadcasts, check_one_type, check_shape, single
from sonnx_q.ops.convolution import conv
from sonnx_q.ops.matmul import matmul
from sonnx_q.ops.windows import Sizes


def _centred(codes: Array, zero_point: Array | None) -> Array:
    """In float64, which BLAS multiplies quickly and which holds every such sum exactly."""
    check_one_type(codes, zero_point)
    values = codes.astype(np.float64)
    return values if zero_point is None else values - zero_point.astype(np.float64)


def _int32(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def requantize(sums: Array, multiplier: Array, zero_point: Array) -> Array:
    """saturate(round(sums * multiplier) + zero_point), with the product taken in float32."""
    product = np.asarray(sums.astype(FLOAT32) * multiplier)
    return quantize(product, np.ones((), FLOAT32), single("y_zero_point", zero_point), zero_point.dtype)


def _by_line(name: str, parameter: Array, x: Array, summed: int) -> Array:
    """A scale or zero point for all of a matrix, or for each row (`summed` is -1) or column (-2)."""
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.ndim == 1 and summed == -1:
        parameter = parameter[:, None]
    if x.ndim < 2:
        raise InputError(f"{name} has shape {parameter.shape}; expected one element for a vector")
    lines = list(x.shape)
    lines[summed] = 1
    check_broadcasts(name, parameter, tuple(lines))
    return parameter


def _product(a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None) -> Array:
    left = _centred(a, None if a_zero_point is None else _by_line("a_zero_point", a_zero_point, a, -1))
    right = _centred(b, None if b_zero_point is None else _by_line("b_zero_point", b_zero_point, b, -2))
    sums = np.asarray(matmul(left, right))
    return _int32(sums) if is_integer(a.dtype) and is_integer(b.dtype) else sums


@operator("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    return _product(a, b, a_zero_point, b_zero_point)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    rows = _by_line("a_scale", a_scale, a, -1).astype(FLOAT32)
    columns = _by_line("b_scale", b_scale, b, -2).astype(FLOAT32)
    multiplier = rows * columns / single("y_scale", y_scale).astype(FLOAT32)
    if multiplier.ndim > 1 and 1 in (a.ndim, b.ndim):  # the product has no axis for a vector
        multiplier = multiplier.squeeze(-2 if a.ndim == 1 else -1)
    return requantize(_product(a, b, a_zero_point, b_zero_point), multiplier, y_zero_point)


@operator("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    data = _centred(x, None if x_zero_point is None else single("x_zero_point", x_zero_point))
    filters = _centred(w, None if w_zero_point is None else spread(w_zero_point, w.shape, 0, 0))
    placing = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return _int32(conv(data, filters, group=group, kernel_shape=kernel_shape, **placing))


@operator("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    placing = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    sums = conv_integer(x, w, x_zero_point, w_zero_point, group=group, kernel_shape=kernel_shape, **placing)
    check_shape("the bias", bias, (len(w),))
    if bias is not None:
        sums += spread(bias, sums.shape, 1, 0)
    multiplier = single("x_scale", x_scale) * spread(w_scale, sums.shape, 1, 0) / single("y_scale", y_scale)
    return requantize(sums, multiplier, y_zero_point)
