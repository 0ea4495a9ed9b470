"""Bit packing: bitorch-engine's six functions, ONNX's order for narrow types, and FP4 and FP8 encoding.

Each function takes NumPy arrays or Tensors, and gives back the same kind.
"""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.formats import packing
from sonnx_q.formats.dtypes import E2M1, E4M3, E5M2, FLOAT32, HALVES, Array
from sonnx_q.kernels import bits, elementwise

__all__ = [
    "encode_fp4",
    "encode_fp8",
    "fp32toint4",
    "pack_onnx",
    "q4_pack_tensor",
    "q4_unpack_and_scaling_tensor",
    "q4_unpack_tensor",
    "tensor_to_packed_uint8",
    "unpack_onnx",
    "unpack_uint8_tensor",
]

Data = TypeVar("Data", Array, Tensor)
_FLOATS = (FLOAT32, *HALVES)


def _array(name: str, given: Any, dtypes: Sequence[DTypeLike] = (), least_rank: int = 0) -> Array:
    array = given.data if isinstance(given, Tensor) else given
    if not isinstance(array, np.ndarray | np.generic):
        raise InputError(f"{name} is a {type(given).__name__}; expected a NumPy array or a Tensor")
    if dtypes and array.dtype not in dtypes:
        raise InputError(f"{name} is {array.dtype}; expected {' or '.join(str(np.dtype(t)) for t in dtypes)}")
    if array.ndim < least_rank:
        raise InputError(f"{name} has shape {array.shape}; expected a rank of at least {least_rank}")
    return np.asarray(array)


def _like(given: Any, result: Array) -> Any:
    return constant(result) if isinstance(given, Tensor) else result


def _divided(shape: tuple[int, ...], by: int) -> tuple[int, ...]:
    if shape[-1] % by:
        raise InputError(f"the axis to pack has size {shape[-1]}; expected a multiple of {by}")
    return (*shape[:-1], shape[-1] // by)


def _turned(shape: tuple[int, ...], turn: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if turn else shape


def _matrices(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])


def fp32toint4(input: Data) -> Data:
    """Sixteen levels from the least to the greatest value, rounded down; sixteen codes to an int64.

    The result is flat. The first code is in the top four bits, and the last word is padded with zeros.
    """
    return _like(input, bits.PACK_RANGE.run(_array("input", input, [FLOAT32]).reshape(-1)))


def tensor_to_packed_uint8(input: Data) -> Data:
    """One bit for each element of the last axis, the first in the lowest bit: 1 where it is at least 0."""
    x = _array("input", input, [np.int8, *_FLOATS], 1)
    shape = _divided(x.shape, 8)
    return _like(input, bits.PACK_SIGNS.run(x.reshape(-1)).reshape(shape))


def unpack_uint8_tensor(input: Data, scale: Array | Tensor) -> Data:
    """float32 `scale` for each 1 bit and `-scale` for each 0. `scale` has an entry for each row."""
    x: Array = _array("input", input, [np.uint8], 1)
    scales = _array("scale", scale, [FLOAT32])
    if scales.shape != (*x.shape[:-1], 1):
        raise InputError(f"scale has shape {scales.shape}; expected {(*x.shape[:-1], 1)}")
    values = bits.UNPACK_SIGNS.run(x.reshape(scales.size, x.shape[-1]), scales.reshape(-1))
    return _like(input, values.reshape(*x.shape[:-1], 8 * x.shape[-1]))


def q4_pack_tensor(input: Data, is_transpose: bool = False) -> Data:
    """The low four bits of int32 values, two to an int8 along the last axis, the first in the high half.

    `is_transpose` swaps the last two axes first.
    """
    x = _array("input", input, [np.int32], 2 if is_transpose else 1)
    shape = _divided(_turned(x.shape, is_transpose), 2)
    return _like(input, bits.pack_pairs(bool(is_transpose)).run(_matrices(x)).reshape(shape))


def _unpack_pairs(input: Any, is_transpose: bool, signed: bool, scale: float | None = None) -> Any:
    x = _array("input", input, [np.int8], 2 if is_transpose else 1)
    values = bits.unpack_pairs(bool(is_transpose), signed, scale).run(_matrices(x))
    return _like(input, values.reshape(_turned((*x.shape[:-1], 2 * x.shape[-1]), is_transpose)))


def q4_unpack_tensor(input: Data, is_transpose: bool = False, *, signed: bool = False) -> Data:
    """Undo `q4_pack_tensor`, to int32 from 0 to 15, or from -8 to 7 if `signed`."""
    return _unpack_pairs(input, is_transpose, signed=bool(signed))


def q4_unpack_and_scaling_tensor(input: Data, scale: float, is_transpose: bool = False) -> Data:
    """Undo `q4_pack_tensor`, to float32: values from -8 to 7, times `scale`."""
    if not isinstance(scale, numbers.Real):
        raise InputError(f"scale is a {type(scale).__name__}; expected a number")
    return _unpack_pairs(input, is_transpose, signed=True, scale=float(scale))


def pack_onnx(codes: Data) -> Data:
    """int4, uint4, float4_e2m1fn, int2 or uint2 as the flat uint8 of a TensorProto's `raw_data`."""
    return _like(codes, packing.pack_codes(_array("codes", codes)))


def unpack_onnx(packed: Data, dtype: DTypeLike, shape: Sequence[int]) -> Data:
    """Undo `pack_onnx`."""
    try:
        element, sizes = np.dtype(dtype), tuple(map(operator.index, shape))
    except TypeError as error:
        raise InputError(f"expected a dtype and a shape, not {dtype!r} and {shape!r}") from error
    return _like(packed, packing.unpack_codes(_array("packed", packed, [np.uint8]), element, sizes))


def _encoded(values: Any, dtype: DTypeLike) -> Any:
    x = _array("values", values, _FLOATS)
    return _like(values, elementwise.chain(1, [], dtype).run(x.reshape(-1)).reshape(x.shape))


def encode_fp4(values: Data) -> Data:
    """The nearest float4_e2m1fn, with ties to even and saturating at 6. It has no NaN, which becomes 0."""
    return _encoded(values, E2M1)


def encode_fp8(values: Data, dtype: DTypeLike = E4M3) -> Data:
    """The nearest float8_e4m3fn or float8_e5m2, with ties to even and saturating. NaN stays NaN."""
    if dtype not in (E4M3, E5M2):
        raise InputError(f"dtype is {dtype!r}; expected float8_e4m3fn or float8_e5m2")
    return _encoded(values, dtype)
