"""The quantized operators of com.microsoft: DequantizeLinear, a float operator, and QuantizeLinear."""

import math
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, InvalidModelError, UnsupportedError
from sonnx_q.formats.dtypes import Array, DType
from sonnx_q.graph.builder import Builder, Operand, Value
from sonnx_q.graph.nodes import dtype_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import check_one_type, check_rank, single
from sonnx_q.ops.contrib.fused import DOMAIN
from sonnx_q.ops.integer import gradient_of_sums, requantize
from sonnx_q.ops.registry import Gradients, expansion, operator
from sonnx_q.ops.softmax import over_trailing_axes
from sonnx_q.ops.windows import Sizes


@expansion("QuantizeLinear", domain=DOMAIN)
def quantize_linear(
    g: Builder, x: Value, scale: Value, zero_point: Operand = None, *, axis: int = 1
) -> Value:
    return g("QuantizeLinear", x, scale, zero_point, axis=axis)


@expansion("DequantizeLinear", domain=DOMAIN)
def dequantize_linear(
    g: Builder, x: Value, scale: Value, zero_point: Operand = None, *, axis: int = 1
) -> Value:
    return g("DequantizeLinear", x, scale, zero_point, axis=axis)


def _quantized(g: Builder, y: Value, scale: Value, zero_point: Operand, like: Value) -> Value:
    """Without a zero point, the result has the type of the operator's input."""
    if zero_point is None:
        dtype = dtype_of(like)
        zero_point = g("CastLike", np.uint8(0), like) if dtype is None else np.zeros((), dtype)
    return g("QuantizeLinear", y, scale, zero_point)


def _binary(name: str) -> None:
    @expansion(f"QLinear{name}", domain=DOMAIN)
    def _(
        g: Builder,
        a: Value,
        a_scale: Value,
        a_zero: Operand,
        b: Value,
        b_scale: Value,
        b_zero: Operand,
        y_scale: Value,
        y_zero: Operand = None,
    ) -> Value:
        y = g(name, g("DequantizeLinear", a, a_scale, a_zero), g("DequantizeLinear", b, b_scale, b_zero))
        return _quantized(g, y, y_scale, y_zero, a)


_binary("Add")
_binary("Mul")


@expansion("QLinearSigmoid", domain=DOMAIN)
def qlinear_sigmoid(
    g: Builder, x: Value, x_scale: Value, x_zero: Operand, y_scale: Value, y_zero: Operand = None
) -> Value:
    return _quantized(g, g("Sigmoid", g("DequantizeLinear", x, x_scale, x_zero)), y_scale, y_zero, x)


@expansion("QLinearLeakyRelu", domain=DOMAIN)
def qlinear_leaky_relu(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Operand,
    y_scale: Value,
    y_zero: Operand = None,
    *,
    alpha: float = 0.01,
) -> Value:
    y = g("LeakyRelu", g("DequantizeLinear", x, x_scale, x_zero), alpha=alpha)
    return _quantized(g, y, y_scale, y_zero, x)


@expansion("QLinearSoftmax", domain=DOMAIN)
def qlinear_softmax(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Operand,
    y_scale: Value,
    y_zero: Operand = None,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """`opset` is that of the Softmax that was quantized."""
    data = g("DequantizeLinear", x, x_scale, x_zero)
    y = over_trailing_axes(g, "Softmax", data, axis) if opset < 13 else g("Softmax", data, axis=axis)
    return _quantized(g, y, y_scale, y_zero, x)


@expansion("QLinearConcat", domain=DOMAIN)
def qlinear_concat(g: Builder, y_scale: Value, y_zero: Operand, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise InvalidModelError("expected a tensor, a scale and a zero point for each part")
    parts = [g("DequantizeLinear", *triples[i : i + 3]) for i in range(0, len(triples), 3)]
    return _quantized(g, g("Concat", *parts, axis=axis), y_scale, y_zero, triples[0])


@expansion("QLinearWhere", domain=DOMAIN)
def qlinear_where(
    g: Builder,
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Operand,
    b: Value,
    b_scale: Value,
    b_zero: Operand,
    y_scale: Value,
    y_zero: Operand = None,
) -> Value:
    y = g(
        "Where",
        condition,
        g("DequantizeLinear", a, a_scale, a_zero),
        g("DequantizeLinear", b, b_scale, b_zero),
    )
    return _quantized(g, y, y_scale, y_zero, a)


@expansion("QGemm", domain=DOMAIN)
def qgemm(
    g: Builder,
    a: Value,
    a_scale: Value,
    a_zero: Operand,
    b: Value,
    b_scale: Value,
    b_zero: Operand = None,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Operand = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """C is added to the integer sums. Without both an output scale and its zero point the result is float."""
    if y_scale is None and y_zero is not None:
        raise InvalidModelError("y_zero_point needs y_scale")
    left = g("DequantizeLinear", a, a_scale, a_zero)
    right = g("DequantizeLinear", b, b_scale, b_zero, axis=0 if transB else 1)
    if c is not None:
        scale = g("Mul", a_scale, b_scale)
        if sizes_of(scale) in ((), (1,), (sizes_of(c) or (None,))[-1:]):
            c = g("DequantizeLinear", c, scale, axis=max(len(sizes_of(c) or ()) - 1, 0))
        else:  # one bias for columns of different scales
            c = g("Mul", g("Cast", c, to=1), scale)
    y = g("Gemm", left, right, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None or y_zero is None else g("QuantizeLinear", y, y_scale, y_zero)


def _to_channels_first(g: Builder, x: Value, rank: int) -> Value:
    return g("Transpose", x, perm=(0, rank - 1, *range(1, rank - 1)))


def _to_channels_last(g: Builder, x: Value, rank: int) -> Value:
    return g("Transpose", x, perm=(0, *range(2, rank), 1))


@expansion("QLinearConv", domain=DOMAIN)
def qlinear_conv(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Value:
    rank = len(sizes_of(w) or sizes_of(x) or ())
    if channels_last and not rank:
        raise UnsupportedError("channels_last needs the rank of the input or the filters to be known")
    placing: dict[str, Any] = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    x = _to_channels_first(g, x, rank) if channels_last else x
    inputs = x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias
    y = g("QLinearConv", *inputs, group=group, kernel_shape=kernel_shape, **placing)
    return _to_channels_last(g, y, rank) if channels_last else y


@expansion("QLinearAveragePool", domain=DOMAIN)
def qlinear_average_pool(
    g: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Operand,
    y_scale: Value,
    y_zero: Operand = None,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Value:
    rank = len(kernel_shape) + 2
    data = g("DequantizeLinear", _to_channels_first(g, x, rank) if channels_last else x, x_scale, x_zero)
    placing: dict[str, Any] = {"auto_pad": auto_pad, "ceil_mode": ceil_mode, "pads": pads, "strides": strides}
    means = g("AveragePool", data, kernel_shape=kernel_shape, count_include_pad=count_include_pad, **placing)
    y = _quantized(g, means, y_scale, y_zero, x)
    return _to_channels_last(g, y, rank) if channels_last else y


@expansion("NhwcMaxPool", domain=DOMAIN)
def nhwc_max_pool(
    g: Builder,
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Value:
    rank = len(kernel_shape) + 2
    placing: dict[str, Any] = {"auto_pad": auto_pad, "ceil_mode": ceil_mode, "pads": pads, "strides": strides}
    y = g(
        "MaxPool", _to_channels_first(g, x, rank), kernel_shape=kernel_shape, dilations=dilations, **placing
    )
    return _to_channels_last(g, y, rank)


def _pooled_sums(
    x: Array, x_scale: Array, x_zero: Array, y_scale: Array, channels_last: int
) -> tuple[Array, Array]:
    """And what turns them into codes."""
    axes = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    if not (count := math.prod(x.shape[axis] for axis in axes)):
        raise InputError(f"an input of shape {x.shape} has no pixels to average")
    sums = x.sum(axes, np.int64, keepdims=True) - count * int(single("x_zero_point", x_zero))
    return sums, single("x_scale", x_scale) / (single("y_scale", y_scale) * count)


@operator("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(
    x: Array, x_scale: Array, x_zero: Array, y_scale: Array, y_zero: Array, *, channels_last: int = 0
) -> Array:
    """Summed in integers, and scaled once."""
    if x.dtype not in (np.int8, np.uint8):
        raise InputError(f"the input is {x.dtype}; expected int8 or uint8")
    check_rank("the input", x, 3)
    check_one_type(x, x_zero, y_zero)
    return requantize(*_pooled_sums(x, x_scale, x_zero, y_scale, channels_last), y_zero)


@qlinear_global_average_pool.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y_scale: Array,
    y_zero: Array,
    *,
    channels_last: int,
) -> Gradients:
    sums, multiplier = _pooled_sums(x, x_scale, x_zero, y_scale, channels_last)
    return [np.broadcast_to(gradient_of_sums(dy, sums.astype(dy.dtype), multiplier, y_zero), x.shape)]


@qlinear_global_average_pool.types
def _(x: DType | None, *parameters: DType | None, channels_last: int) -> list[DType | None]:
    return [x]
