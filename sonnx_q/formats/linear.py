"""Linear quantization as ONNX defines it: per tensor, per axis and blocked."""

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import (
    E2M1,
    E4M3,
    E8M0,
    FLOAT32,
    HALVES,
    INT4,
    INT8,
    UINT4,
    UINT8,
    Array,
    DType,
    is_float,
    is_integer,
    limits,
)
from sonnx_q.kernels import elementwise
from sonnx_q.kernels.dispatch import is_worth_a_kernel

_NATIVE_CODES = {INT8, UINT8, INT4, UINT4, E4M3, E2M1}


def spread(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """A scale or zero point, laid out so that it broadcasts against data of `shape`."""
    if parameter.size == 1 and (parameter.ndim <= 1 or not block_size):
        return parameter.reshape(())
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"axis {axis} is out of range for data of shape {shape}")
    axis %= len(shape)
    if block_size < 0:
        raise InputError(f"block_size must be positive, not {block_size}")
    if not block_size:
        if parameter.shape != (shape[axis],):
            raise InputError(
                f"expected one scale, or {shape[axis]} for axis {axis} of shape {shape}; "
                f"got shape {parameter.shape}"
            )
        return parameter.reshape(-1, *[1] * (len(shape) - axis - 1))
    expected = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    if parameter.shape != expected:
        raise InputError(
            f"blocks of {block_size} along axis {axis} of shape {shape} need scales of shape {expected}, "
            f"not {parameter.shape}"
        )
    return np.take(parameter, np.arange(shape[axis]) // block_size, axis)


def _in_whole_blocks(x: Array, scale: Array, axis: int, block_size: int) -> tuple[Array, Array] | None:
    """Both with one more axis, inside the blocks, so that no scale has to be repeated."""
    if block_size <= 0 or not -x.ndim <= axis < x.ndim or x.shape[axis] % block_size:
        return None
    before, after = x.shape[: axis % x.ndim], x.shape[axis % x.ndim + 1 :]
    count = x.shape[axis] // block_size
    if scale.shape != (*before, count, *after):
        return None
    return x.reshape(*before, count, block_size, *after), scale.reshape(*before, count, 1, *after)


def _rounded(x: Array, precision: DType) -> Array:
    """`x` as `precision` holds it, in a type that NumPy computes with quickly."""
    if precision in HALVES:
        return x.astype(precision, copy=False).astype(FLOAT32)
    return x.astype(precision, copy=False)


def _quantize_natively(
    x: Array, scale: Array, zero_point: Array | None, dtype: DType, axis: int, block_size: int
) -> Array:
    """In one pass, and without a scale for each element where the blocks are whole."""
    parameters = [scale] if zero_point is None else [scale, zero_point]
    blocks = _in_whole_blocks(x, scale, axis, block_size)
    if blocks is not None and parameters[-1].shape == scale.shape:
        operands = [blocks[0], *(p.reshape(blocks[1].shape) for p in parameters)]
    else:
        operands = [x, *(spread(p, x.shape, axis, block_size) for p in parameters)]
    return elementwise.quantize(dtype, zero_point is not None).run(*operands).reshape(x.shape)


def quantize(
    x: Array,
    scale: Array,
    zero_point: Array | None,
    dtype: DType,
    *,
    axis: int = 1,
    block_size: int = 0,
    saturate: bool = True,
    precision: DType | None = None,
) -> Array:
    """saturate(round(x / scale) + zero_point). NaN becomes an integer type's lowest value."""
    if zero_point is not None and not zero_point.astype(FLOAT32).any():
        zero_point = None  # adding 0 would lose the sign of a float zero
    if precision is None:
        precision = FLOAT32 if scale.dtype == E8M0 else scale.dtype
    if not is_float(precision):
        precision = np.dtype(np.float64)
    plain = is_integer(dtype) or (saturate and zero_point is None)
    in_float32 = precision == scale.dtype == FLOAT32 and x.dtype in (FLOAT32, *HALVES)
    if is_worth_a_kernel(x.size) and x.ndim < 8 and dtype in _NATIVE_CODES and plain and in_float32:
        return _quantize_natively(x, scale, zero_point, dtype, axis, block_size)
    low, high = limits(dtype)
    with np.errstate(all="ignore"):
        divisor = spread(_rounded(scale, precision), x.shape, axis, block_size)
        y = _rounded(np.asarray(_rounded(x, precision) / divisor), precision)
        if is_integer(dtype):
            np.rint(y, out=y)
        if zero_point is not None:
            y += spread(zero_point.astype(y.dtype), x.shape, axis, block_size)
        if is_integer(dtype):
            np.fmin(np.fmax(y, low, out=y), high, out=y)
        elif saturate:
            np.clip(y, low, high, out=y)
        return y.astype(dtype)


def dequantize(
    codes: Array,
    scale: Array,
    zero_point: Array | None = None,
    dtype: DType | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Array:
    """(codes - zero_point) * scale, rounded once to `dtype` (by default the scale's type)."""
    if dtype is None:
        dtype = FLOAT32 if scale.dtype == E8M0 else scale.dtype
    with np.errstate(all="ignore"):
        y = codes.astype(FLOAT32)
        if zero_point is not None and (offset := zero_point.astype(FLOAT32)).any():
            y -= spread(offset, y.shape, axis, block_size)
        if (blocks := _in_whole_blocks(y, scale, axis, block_size)) is not None:
            y = np.multiply(blocks[0], blocks[1].astype(FLOAT32, copy=False), out=blocks[0]).reshape(y.shape)
        else:
            y *= spread(scale.astype(FLOAT32, copy=False), y.shape, axis, block_size)
        return y.astype(dtype, copy=False)
