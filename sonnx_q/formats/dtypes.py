"""ONNX element types as NumPy dtypes."""

import math
from functools import cache
from typing import Any, TypeAlias, TypeGuard

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

from sonnx_q.errors import InputError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2 = np.dtype(ml_dtypes.float8_e5m2)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT4 = np.dtype(ml_dtypes.int4)
UINT4 = np.dtype(ml_dtypes.uint4)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = {FLOAT32, *HALVES}
"""The float types that native steps take."""

_BY_CODE = {int(code): code.numpy() for code in ir.DataType if code}
_BY_DTYPE = {dtype: ir.DataType(code) for code, dtype in _BY_CODE.items()}


def numpy_type(code: int) -> DType:
    """The dtype of an ONNX type code. Strings are `object` arrays of `str`."""
    if code not in _BY_CODE:
        raise InputError(f"{code} is not an ONNX element type")
    return _BY_CODE[code]


def onnx_type(dtype: DTypeLike) -> ir.DataType:
    dtype = np.dtype(dtype)
    if dtype.kind in "US":
        return ir.DataType.STRING
    if dtype not in _BY_DTYPE:
        raise InputError(f"ONNX has no element type for {dtype}")
    return _BY_DTYPE[dtype]


@cache
def is_float(dtype: DType) -> bool:
    return dtype in _BY_DTYPE and _BY_DTYPE[dtype].is_floating_point()


@cache
def is_integer(dtype: DType) -> bool:
    return dtype in _BY_DTYPE and _BY_DTYPE[dtype].is_integer()


@cache
def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest finite value."""
    if is_integer(dtype):
        return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)


def reach(dtype: DType) -> tuple[float, float]:
    """`limits`, and half a step more: up to there a value is only rounded, not clipped."""
    low, high = limits(dtype)
    step = 1 if is_integer(dtype) else 2 ** math.floor(math.log2(high)) * float(ml_dtypes.finfo(dtype).eps)
    return low - step / 2, high + step / 2


def is_float_tensor(x: Any) -> TypeGuard[Array]:
    return isinstance(x, np.ndarray) and is_float(x.dtype)
