"""Arrays on a CUDA device, in and out by DLPack, and the way into the optional extension."""

import importlib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.kernels.kernel import Kernel
from sonnx_q.kernels.machine import DType

# DLPack's numbers for devices, and for the stream on which the kernels run.
_CUDA, _CUDA_MANAGED, _LEGACY_STREAM = 2, 13, 1
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DTYPES: dict[tuple[int, int], DType] = {
    (code, bits): np.dtype(getattr(ml_dtypes, name, name))
    for code, bits, name in [
        *((0, bits, f"int{bits}") for bits in (2, 4, 8, 16, 32, 64)),
        *((1, bits, f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64)),
        *((2, bits, f"float{bits}") for bits in (16, 32, 64)),
        (4, 16, "bfloat16"),
        *((5, bits, f"complex{bits}") for bits in (64, 128)),
        (6, 8, "bool"),
        *((code, 8, f"float8_{name}") for code, name in enumerate(_FLOAT8, 7)),
        (17, 4, "float4_e2m1fn"),
    ]
}
"""By DLPack's type code and bits."""
# PyTorch, CuPy and JAX take no type that is padded to a byte, so these leave as uint8.
_EXPORTED = {dtype: (code, bits) if bits >= 8 else (1, 8) for (code, bits), dtype in _DTYPES.items()}


@cache
def _extension() -> Any:
    try:
        return importlib.import_module("sonnx_q._cuda")
    except ModuleNotFoundError:
        raise UnsupportedError(
            "this build of sonnx_q has no CUDA kernels; with nvcc on the PATH, "
            "install it from source by `SONNX_Q_CUDA=1 pip install .`"
        ) from None


class CudaArray:
    """A result on a CUDA device, for `torch.from_dlpack` and its like, or for another function of `pack`.

    It is row-major. As in NumPy, a 4-bit or 2-bit element takes a byte; DLPack shows those bytes as uint8.

    Example:
        >>> packed = pack.tensor_to_packed_uint8(torch.ones(8, device="cuda"))  # doctest: +SKIP
        >>> torch.from_dlpack(packed).tolist()  # doctest: +SKIP
        [255]
    """

    def __init__(self, memory: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self._memory, self._shape, self._dtype = memory, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """Its type, as NumPy or `ml_dtypes` names it."""
        return self._dtype

    def view(self, dtype: DTypeLike) -> "CudaArray":
        """The same memory as `dtype`. If that is wider or narrower, the last axis changes to match."""
        new, shape = _exportable(dtype), self.shape
        if new.itemsize != self.dtype.itemsize:
            if not shape or shape[-1] * self.dtype.itemsize % new.itemsize:
                raise InputError(f"{self.dtype} of shape {shape} has no last axis that divides into {new}")
            shape = (*shape[:-1], shape[-1] * self.dtype.itemsize // new.itemsize)
        return CudaArray(self._memory, shape, new)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._memory.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The kernels have finished, so no `stream` has anything to wait for."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on cuda:{self._memory.device}; take it there, and then move it")
        versioned = max_version is not None and max_version[0] >= 1
        return self._memory.lend(self.shape, *_EXPORTED[self.dtype], versioned, bool(copy))

    def __repr__(self) -> str:
        return f"CudaArray(shape={self.shape}, dtype={self.dtype}, device=cuda:{self._memory.device})"


def _exportable(dtype: DTypeLike) -> DType:
    try:
        if np.dtype(dtype) in _EXPORTED:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise InputError(f"dtype is {dtype!r}; expected a NumPy or ml_dtypes type that DLPack has")


@dataclass(frozen=True)
class Operand:
    """As much of NumPy's array as packing uses, so that one copy of its checks serves both devices."""

    data: Any
    """The extension's `Borrowed` or `Memory`. Its elements, in row-major order, are this one's."""
    shape: tuple[int, ...]
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *sizes: Any) -> "Operand":
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        return Operand(self.data, (self.size,) if shape == (-1,) else shape, self.dtype)

    def view(self, dtype: DTypeLike) -> "Operand":
        """As a type of the same size."""
        return Operand(self.data, self.shape, np.dtype(dtype))

    def __getitem__(self, first: slice) -> "Operand":
        """The first elements of a flat result."""
        return self.reshape(first.stop)


def device_of(name: str, given: Any) -> int | None:
    """The number of the CUDA device that holds `given`, if one does."""
    if isinstance(given, np.ndarray | type) or not hasattr(given, "__dlpack_device__"):
        return None
    try:
        kind, device = given.__dlpack_device__()
    except (BufferError, ValueError) as error:
        raise InputError(f"{name} has no DLPack device: {error}") from error
    return device if kind in (_CUDA, _CUDA_MANAGED) else None


def borrow(name: str, given: Any, device: int) -> Operand:
    def capsule() -> Any:
        try:
            try:
                return given.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 1))
            except TypeError:  # a producer from before DLPack 1.0
                return given.__dlpack__(stream=_LEGACY_STREAM)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"{name} cannot be exported by DLPack: {error}") from error

    array = _extension().Borrowed(device, capsule)
    code, bits, lanes, is_padded = array.element
    if bits < 8 and not is_padded:
        raise InputError(
            f"{name} has {bits}-bit elements that are packed already; expected a byte or more for each"
        )
    if lanes != 1 or (code, bits) not in _DTYPES:
        raise InputError(f"{name} has the unknown DLPack type of code {code}, {bits} bits and {lanes} lanes")
    dtype = given.dtype if isinstance(given, CudaArray) else _DTYPES[code, bits]
    return Operand(array, tuple(array.shape), dtype)


@cache
def _type(dtype: DTypeLike) -> Any:
    return _extension().Type.__members__[np.dtype(dtype).name]


def run(kernel: Kernel, x: Operand, *others: Operand) -> Operand:
    """The flat result that a step of `bits.py` gives on the CPU."""
    native, settings = _extension(), kernel.settings
    match kernel.kind:
        case "pack_signs":
            y, dtype = native.pack_signs(x.data, _type(x.dtype)), "uint8"
        case "unpack_signs":
            y, dtype = native.unpack_signs(x.data, others[0].data), "float32"
        case "pack_range":
            y, dtype = native.pack_range(x.data), "int64"
        case "pack_codes":
            y, dtype = native.pack_codes(x.data, settings["bits"]), "uint8"
        case "unpack_codes":
            y, dtype = native.unpack_codes(x.data, settings["bits"]), "uint8"
        case "pack_pairs":
            y, dtype = native.pack_pairs(x.data, x.shape, settings["transposed"]), "int8"
        case "unpack_pairs":
            scale = settings["scale"]
            y = native.unpack_pairs(x.data, x.shape, settings["transposed"], settings["signed"], scale)
            dtype = "int32" if scale is None else "float32"
        case "map" if not settings["program"]:
            dtype = settings["type"]
            y = native.encode(x.data, _type(x.dtype), _type(dtype))
        case _:
            raise RuntimeError(f"{kernel} has no CUDA kernel")
    element = np.dtype(dtype)
    return Operand(y, (y.size // element.itemsize,), element)
