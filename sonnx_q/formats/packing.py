"""ONNX's storage of 4-bit and 2-bit types: row-major, with the first element in a byte's lowest bits."""

import math
from typing import TypeVar

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, DType, onnx_type
from sonnx_q.kernels import bits as packing
from sonnx_q.kernels.cuda import Operand

Codes = TypeVar("Codes", Array, Operand)


def is_packed(dtype: DType) -> bool:
    return dtype.kind not in "OUS" and onnx_type(dtype).bitwidth in (2, 4)


def bits_of(dtype: DType) -> int:
    if not is_packed(dtype):
        raise InputError(f"{dtype} is not a 4-bit or 2-bit type, such as ml_dtypes.int4")
    return onnx_type(dtype).bitwidth


def pack_codes(codes: Codes) -> Codes:
    """Flat uint8, with zeros in the bits of the last byte that are left over."""
    return packing.pack_codes(bits_of(codes.dtype)).run(codes.reshape(-1).view(np.uint8))


def unpack_codes(packed: Codes, dtype: DType, shape: tuple[int, ...]) -> Codes:
    bits, count = bits_of(dtype), math.prod(shape)
    if min(shape, default=0) < 0 or packed.size != -(-count * bits // 8):
        raise InputError(f"{packed.size} bytes do not hold {dtype} of shape {shape}")
    return packing.unpack_codes(bits).run(packed.reshape(-1))[:count].view(dtype).reshape(shape)
