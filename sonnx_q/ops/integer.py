"""Products and convolutions of quantized operands. Their sums are exact, and wrap as int32 does.

Gradients pass straight through every rounding, as those of QuantizeLinear do.
"""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, Array, is_integer
from sonnx_q.formats.linear import quantize, spread
from sonnx_q.ops.arguments import check_broadcasts, check_one_type, check_shape, single
from sonnx_q.ops.convolution import conv, conv_gradients
from sonnx_q.ops.matmul import matmul, matmul_gradients
from sonnx_q.ops.quantize import is_unclipped
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.traits import filter_axes, matrix_axes
from sonnx_q.ops.windows import Sizes

_EXACT = np.float64  # BLAS multiplies it quickly, and it holds every such sum


def _centred(codes: Array, zero_point: Array | None, dtype: Any) -> Array:
    check_one_type(codes, zero_point)
    values = codes.astype(dtype)
    return values if zero_point is None else values - zero_point.astype(dtype)


def _int32(sums: Array) -> Array:
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def requantize(sums: Array, multiplier: Array, zero_point: Array) -> Array:
    """saturate(round(sums * multiplier) + zero_point), with the product taken in float32."""
    product = np.asarray(sums.astype(FLOAT32) * multiplier)
    return quantize(product, np.ones((), FLOAT32), single("y_zero_point", zero_point), zero_point.dtype)


def gradient_of_sums(dy: Array, sums: Array, multiplier: Array, zero_point: Array) -> Array:
    """Back through `requantize`."""
    return (
        dy
        * multiplier
        * is_unclipped(sums * multiplier + zero_point.astype(FLOAT32).reshape(()), zero_point.dtype)
    )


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


def _factors(
    a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None, dtype: Any
) -> tuple[Array, Array]:
    left = _centred(a, None if a_zero_point is None else _by_line("a_zero_point", a_zero_point, a, -1), dtype)
    right = _centred(
        b, None if b_zero_point is None else _by_line("b_zero_point", b_zero_point, b, -2), dtype
    )
    return left, right


@operator("MatMulInteger", weight_axes=matrix_axes)
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    sums = np.asarray(matmul(*_factors(a, b, a_zero_point, b_zero_point, _EXACT)))
    return _int32(sums) if is_integer(a.dtype) and is_integer(b.dtype) else sums


@matmul_integer.gradient
def _(
    dy: Array,
    y: Array,
    a: Array,
    b: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
) -> Gradients:
    return matmul_gradients(dy, y, *_factors(a, b, a_zero_point, b_zero_point, FLOAT32))


def _matmul_multiplier(a: Array, a_scale: Array, b: Array, b_scale: Array, y_scale: Array) -> Array:
    rows = _by_line("a_scale", a_scale, a, -1).astype(FLOAT32)
    columns = _by_line("b_scale", b_scale, b, -2).astype(FLOAT32)
    multiplier = rows * columns / single("y_scale", y_scale).astype(FLOAT32)
    if multiplier.ndim > 1 and 1 in (a.ndim, b.ndim):  # the product has no axis for a vector
        return multiplier.squeeze(-2 if a.ndim == 1 else -1)
    return multiplier


@operator("QLinearMatMul", weight_axes=matrix_axes)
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
    multiplier = _matmul_multiplier(a, a_scale, b, b_scale, y_scale)
    return requantize(matmul_integer(a, b, a_zero_point, b_zero_point), multiplier, y_zero_point)


@qlinear_matmul.gradient
def _(dy: Array, y: Array, *inputs: Array) -> Gradients:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point = inputs
    factors, multiplier = (
        _factors(a, b, a_zero_point, b_zero_point, FLOAT32),
        _matmul_multiplier(a, a_scale, b, b_scale, y_scale),
    )
    da, db = matmul_gradients(gradient_of_sums(dy, matmul(*factors), multiplier, y_zero_point), y, *factors)
    return [da, None, None, db]


def _data_and_filters(
    x: Array, w: Array, x_zero_point: Array | None, w_zero_point: Array | None, dtype: Any
) -> tuple[Array, Array]:
    data = _centred(x, None if x_zero_point is None else single("x_zero_point", x_zero_point), dtype)
    return data, _centred(w, None if w_zero_point is None else spread(w_zero_point, w.shape, 0, 0), dtype)


@operator("ConvInteger", weight_axes=filter_axes)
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
    data, filters = _data_and_filters(x, w, x_zero_point, w_zero_point, _EXACT)
    placing = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    return _int32(conv(data, filters, group=group, kernel_shape=kernel_shape, **placing))


@conv_integer.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **attributes: Any,
) -> Gradients:
    operands = _data_and_filters(x, w, x_zero_point, w_zero_point, FLOAT32)
    return conv_gradients(dy, y, *operands, **attributes)[:2]


def _conv_multiplier(x_scale: Array, w_scale: Array, y_scale: Array, shape: Sizes) -> Array:
    return single("x_scale", x_scale) * spread(w_scale, shape, 1, 0) / single("y_scale", y_scale)


@operator("QLinearConv", weight_axes=filter_axes)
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
    return requantize(sums, _conv_multiplier(x_scale, w_scale, y_scale, sums.shape), y_zero_point)


@qlinear_conv.gradient
def _(dy: Array, y: Array, *inputs: Array, **attributes: Any) -> Gradients:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = inputs[:8]
    operands = _data_and_filters(x, w, x_zero_point, w_zero_point, FLOAT32)
    sums = conv(*operands, *(bias.astype(FLOAT32) for bias in inputs[8:] if bias is not None), **attributes)
    dsums = gradient_of_sums(dy, sums, _conv_multiplier(x_scale, w_scale, y_scale, y.shape), y_zero_point)
    dx, dw, dbias = conv_gradients(dsums, y, *operands, **attributes)
    return [dx, None, None, dw, *[None] * 4, dbias]
