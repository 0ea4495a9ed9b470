"""Quantizing and dequantizing, with straight-through gradients.

A float gradient flows through the narrow tensor as if nothing had been rounded. Scales get none.
"""

from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import FLOAT32, UINT8, Array, DType, numpy_type, reach
from sonnx_q.formats.linear import dequantize, quantize, spread
from sonnx_q.ops.registry import Gradients, operator


def _check_zero_point(zero_point: Array | None, scale: Array, dtype: DType) -> None:
    if zero_point is None:
        return
    if zero_point.dtype != dtype:
        raise InputError(f"the zero point is {zero_point.dtype}, but the codes are {dtype}")
    check_zero_point_shape(zero_point, scale)


def check_zero_point_shape(zero_point: Array, scale: Array) -> None:
    if zero_point.shape != scale.shape and not zero_point.size == scale.size == 1:
        raise InputError(f"the zero point has shape {zero_point.shape}, but the scale has {scale.shape}")


@operator("QuantizeLinear", makes_codes=True)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numpy_type(output_dtype) if output_dtype else UINT8 if zero_point is None else zero_point.dtype
    _check_zero_point(zero_point, scale, dtype)
    return quantize(
        x,
        scale,
        zero_point,
        dtype,
        axis=axis,
        block_size=block_size,
        saturate=bool(saturate),
        precision=numpy_type(precision) if precision else None,
    )


def is_unclipped(levels: Array, dtype: DType) -> Array:
    low, high = reach(dtype)
    return (levels >= low) & (levels <= high)


@quantize_linear.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int,
    block_size: int,
    **rest: Any,
) -> Gradients:
    step = spread(scale.astype(FLOAT32, copy=False), x.shape, axis, block_size)
    levels = x / step
    if zero_point is not None:
        levels = levels + spread(zero_point.astype(FLOAT32), x.shape, axis, block_size)
    return [dy / np.where(step == 0, 1, step) * is_unclipped(levels, y.dtype), None, None]


@operator("DequantizeLinear")
def dequantize_linear(
    codes: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    _check_zero_point(zero_point, scale, codes.dtype)
    dtype = numpy_type(output_dtype) if output_dtype else None
    return dequantize(codes, scale, zero_point, dtype, axis=axis, block_size=block_size)


@dequantize_linear.gradient
def _(
    dy: Array,
    y: Array,
    codes: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int,
    block_size: int,
    **rest: Any,
) -> Gradients:
    return [lambda: dy * spread(scale.astype(FLOAT32, copy=False), dy.shape, axis, block_size), None, None]


@operator("DynamicQuantizeLinear", makes_codes=True)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    """An input of zeros has no range, and gets a scale of 1."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.array(1 if low == high else (high - low) / np.float32(255), FLOAT32)
    zero_point = quantize(np.asarray(-low), scale, None, UINT8)
    return quantize(x, scale, zero_point, UINT8), scale, zero_point


@dynamic_quantize_linear.gradient
def _(dy: tuple[Array | None, ...], y: tuple[Array, ...], x: Array) -> Gradients:
    return [None if dy[0] is None else dy[0] / dynamic_quantize_linear(x)[1]]
