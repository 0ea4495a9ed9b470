"""Linear quantization as ONNX defines it: per tensor, per axis and blocked."""

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import E8M0, FLOAT32, HALVES, Array, DType, is_float, is_integer, limits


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


def _rounded(x: Array, precision: DType) -> Array:
    """`x` as `precision` holds it, in a type that NumPy computes with quickly."""
    if precision in HALVES:
        return x.astype(precision, copy=False).astype(FLOAT32)
    return x.astype(precision, copy=False)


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
    if precision is None:
        precision = FLOAT32 if scale.dtype == E8M0 else scale.dtype
    if not is_float(precision):
        precision = np.dtype(np.float64)
    low, high = limits(dtype)
    with np.errstate(all="ignore"):
        divisor = spread(_rounded(scale, precision), x.shape, axis, block_size)
        y = _rounded(np.asarray(_rounded(x, precision) / divisor), precision)
        if is_integer(dtype):
            np.rint(y, out=y)
        # Adding a float zero point of 0 would lose the sign of a zero.
        if zero_point is not None and (offset := zero_point.astype(y.dtype)).any():
            y += spread(offset, x.shape, axis, block_size)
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
        y *= spread(scale.astype(FLOAT32, copy=False), y.shape, axis, block_size)
        return y.astype(dtype, copy=False)
