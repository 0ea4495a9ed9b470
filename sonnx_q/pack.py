"""Bit packing: bitorch-engine's six functions, ONNX's order for narrow types, and FP4 and FP8 encoding.

Each function takes NumPy arrays or Tensors, and gives back the same kind. With the CUDA build it also takes
any array on a CUDA device that has `__dlpack__`, and gives back a `CudaArray`.
An array of another type, or with an axis that does not divide into whole bytes, raises `InputError`.
"""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from sonnx_q.eager.tensor import Tensor, constant
from sonnx_q.errors import InputError
from sonnx_q.formats import packing
from sonnx_q.formats.dtypes import E2M1, E4M3, E5M2, FLOAT32, HALVES, Array
from sonnx_q.kernels import bits, cuda
from sonnx_q.kernels.cuda import CudaArray

__all__ = [
    "CudaArray",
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


class OnDevice(Protocol):
    """What goes in from a CUDA device. What comes out is a `CudaArray`, which is one too."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


Data = TypeVar("Data", Array, Tensor, OnDevice)
_FLOATS = (FLOAT32, *HALVES)


def _array(name: str, given: Any, dtypes: Sequence[DTypeLike] = (), least_rank: int = 0) -> Any:
    """A NumPy array, or its stand-in for a CUDA device."""
    array = given.data if isinstance(given, Tensor) else given
    if isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array)
    elif (device := cuda.device_of(name, given)) is not None:
        array = cuda.borrow(name, given, device)
    else:
        expected = "a NumPy array or a Tensor, or an array on a CUDA device"
        raise InputError(f"{name} is a {type(given).__name__}; expected {expected}")
    if dtypes and array.dtype not in dtypes:
        raise InputError(f"{name} is {array.dtype}; expected {' or '.join(str(np.dtype(t)) for t in dtypes)}")
    if array.ndim < least_rank:
        raise InputError(f"{name} has shape {array.shape}; expected a rank of at least {least_rank}")
    return array


def _place(name: str, given: Any) -> str:
    device = cuda.device_of(name, given)
    return "the CPU" if device is None else f"cuda:{device}"


def _like(given: Any, result: Any) -> Any:
    if isinstance(result, cuda.Operand):
        return CudaArray(result.data, result.shape, result.dtype)
    return constant(result) if isinstance(given, Tensor) else result


def _divided(shape: tuple[int, ...], by: int) -> tuple[int, ...]:
    if shape[-1] % by:
        raise InputError(f"the axis to pack has size {shape[-1]}; expected a multiple of {by}")
    return (*shape[:-1], shape[-1] // by)


def _transposed(shape: tuple[int, ...], is_transpose: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transpose else shape


def _matrices(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-2]), *(1, *x.shape)[-2:])


def fp32toint4(input: Data) -> Data:
    """The float32 `input` in sixteen levels from its least to its greatest value, rounded down.

    Returns:
        A flat int64 array with sixteen codes in each word, the first in the top four bits. The last word is
        padded with zeros.

    Example:
        >>> [word] = pack.fp32toint4(np.arange(16, dtype=np.float32))
        >>> f"{word:016x}"
        '0123456789abcdef'
    """
    return _like(input, bits.PACK_RANGE.run(_array("input", input, [FLOAT32]).reshape(-1)))


def tensor_to_packed_uint8(input: Data) -> Data:
    """A bit for each element on the last axis of `input`, the first lowest: 1 where it is at least 0.

    `input` is int8, float32, float16 or bfloat16.

    Example:
        >>> pack.tensor_to_packed_uint8(np.int8([1, -1, 0, -1, -1, -1, -1, -1]))
        array([5], dtype=uint8)
    """
    x = _array("input", input, [np.int8, *_FLOATS], 1)
    shape = _divided(x.shape, 8)
    return _like(input, bits.PACK_SIGNS.run(x.reshape(-1)).reshape(shape))


def unpack_uint8_tensor(input: Data, scale: Array | Tensor | OnDevice) -> Data:
    """`scale` for each 1 bit of `input` and `-scale` for each 0. `scale` is float32, with one entry a row.

    Example:
        >>> pack.unpack_uint8_tensor(np.uint8([[5]]), np.float32([[2]]))
        array([[ 2., -2.,  2., -2., -2., -2., -2., -2.]], dtype=float32)
    """
    if (here := _place("input", input)) != (there := _place("scale", scale)):
        raise InputError(f"input is on {here} and scale on {there}; expected both on one device")
    x: Any = _array("input", input, [np.uint8], 1)
    scales = _array("scale", scale, [FLOAT32])
    if scales.shape != (*x.shape[:-1], 1):
        raise InputError(f"scale has shape {scales.shape}; expected {(*x.shape[:-1], 1)}")
    values = bits.UNPACK_SIGNS.run(x.reshape(scales.size, x.shape[-1]), scales.reshape(-1))
    return _like(input, values.reshape(*x.shape[:-1], 8 * x.shape[-1]))


def q4_pack_tensor(input: Data, is_transpose: bool = False) -> Data:
    """The low four bits of the int32 `input`, two to an int8 on the last axis, the first in the high half.

    `is_transpose` swaps the last two axes first.

    Example:
        >>> pack.q4_pack_tensor(np.int32([1, -1]))  # 0x1F
        array([31], dtype=int8)
    """
    x = _array("input", input, [np.int32], 2 if is_transpose else 1)
    shape = _divided(_transposed(x.shape, is_transpose), 2)
    return _like(input, bits.pack_pairs(bool(is_transpose)).run(_matrices(x)).reshape(shape))


def _unpack_pairs(input: Any, is_transpose: bool, signed: bool, scale: float | None = None) -> Any:
    x = _array("input", input, [np.int8], 2 if is_transpose else 1)
    values = bits.unpack_pairs(bool(is_transpose), signed, scale).run(_matrices(x))
    return _like(input, values.reshape(_transposed((*x.shape[:-1], 2 * x.shape[-1]), is_transpose)))


def q4_unpack_tensor(input: Data, is_transpose: bool = False, *, signed: bool = False) -> Data:
    """Undo `q4_pack_tensor` on `input`, to int32 from 0 to 15, or from -8 to 7 if `signed`.

    `is_transpose` swaps the last two axes of the result.

    Example:
        >>> pack.q4_unpack_tensor(np.int8([0x1F]))
        array([ 1, 15], dtype=int32)
    """
    return _unpack_pairs(input, is_transpose, signed=bool(signed))


def q4_unpack_and_scaling_tensor(input: Data, scale: float, is_transpose: bool = False) -> Data:
    """`q4_unpack_tensor(input, is_transpose, signed=True)` times the number `scale`, as float32.

    Example:
        >>> pack.q4_unpack_and_scaling_tensor(np.int8([0x1F]), 0.5)
        array([ 0.5, -0.5], dtype=float32)
    """
    if not isinstance(scale, numbers.Real):
        raise InputError(f"scale is a {type(scale).__name__}; expected a number")
    return _unpack_pairs(input, is_transpose, signed=True, scale=float(scale))


def pack_onnx(codes: Data, *, dtype: DTypeLike | None = None) -> Data:
    """`codes` of int4, uint4, float4_e2m1fn, int2 or uint2 as the flat uint8 of a TensorProto's `raw_data`.

    For libraries without these types, `dtype` names the one whose codes are the low bits of uint8 or int8.

    Example:
        >>> pack.pack_onnx(np.array([1, 2, 3], ml_dtypes.int4))  # 0x21, 0x03
        array([33,  3], dtype=uint8)
    """
    if dtype is None:
        return _like(codes, packing.pack_codes(_array("codes", codes)))
    try:
        element = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"expected a dtype, not {dtype!r}") from error
    packing.bits_of(element)
    return _like(
        codes, packing.pack_codes(_array("codes", codes, [np.uint8, np.int8, element]).view(element))
    )


def unpack_onnx(packed: Data, dtype: DTypeLike, shape: Sequence[int]) -> Data:
    """Undo `pack_onnx`: the bytes `packed` as codes of that `dtype` and `shape`.

    Example:
        >>> pack.unpack_onnx(np.uint8([0x21, 0x03]), ml_dtypes.int4, [3]).tolist()
        [1, 2, 3]
    """
    try:
        element, sizes = np.dtype(dtype), tuple(map(operator.index, shape))
    except TypeError as error:
        raise InputError(f"expected a dtype and a shape, not {dtype!r} and {shape!r}") from error
    return _like(packed, packing.unpack_codes(_array("packed", packed, [np.uint8]), element, sizes))


def _encoded(values: Any, dtype: DTypeLike) -> Any:
    x = _array("values", values, _FLOATS)
    return _like(values, bits.encode(dtype).run(x.reshape(-1)).reshape(x.shape))


def encode_fp4(values: Data) -> Data:
    """`values` as the nearest float4_e2m1fn, with ties to even and saturating at 6. NaN becomes 0.

    Example:
        >>> pack.encode_fp4(np.float32([0.3, 2.5, 100])).tolist()
        [0.5, 2.0, 6.0]
    """
    return _encoded(values, E2M1)


def encode_fp8(values: Data, dtype: DTypeLike = E4M3) -> Data:
    """`values` as the nearest `dtype`, float8_e4m3fn or float8_e5m2, with ties to even and saturating.

    NaN stays NaN.

    Example:
        >>> pack.encode_fp8(np.float32([17, 1000])).tolist()
        [16.0, 448.0]
    """
    if dtype not in (E4M3, E5M2):
        raise InputError(f"dtype is {dtype!r}; expected float8_e4m3fn or float8_e5m2")
    return _encoded(values, dtype)
