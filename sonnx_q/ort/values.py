"""OrtValue: a value in the CPU's memory."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sonnx_q.formats.dtypes import Array, DType, numpy_type, onnx_type
from sonnx_q.graph.signature import tensor_notation
from sonnx_q.ort.errors import BindingError


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise BindingError(f"the device is {device_type!r}; sonnx_q has only 'cpu'")


def dtype_from(element_type: Any) -> DType:
    """One of NumPy's types, or ONNX's number for it."""
    return numpy_type(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def unwrapped(value: Any) -> Any:
    return value._data if isinstance(value, OrtValue) else value


class OrtValue:
    """A tensor that shares its memory with a NumPy array, or another result of a run.

    Example:
        >>> value = ort.OrtValue.ortvalue_from_numpy(x)
        >>> [y] = ort.InferenceSession("model.onnx").run_with_ort_values(None, {"x": value})
        >>> y.shape()
        [2, 10]
    """

    def __init__(self, _data: Any) -> None:
        self._data = _data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """Wrap an array. Only one that is not in row-major order is copied.

        Args:
            numpy_obj: The array.
            device_type: Must be "cpu".
            device_id: Not used.
            vendor_id: Not used.

        Raises:
            RuntimeError: For another device.
        """
        check_device(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Wrap the bytes of the array `data` as elements of ONNX's type number `onnx_element_type`."""
        return cls(np.asarray(data, order="C").view(numpy_type(onnx_element_type)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        """A new tensor of zeros.

        Args:
            shape: Its sizes.
            element_type: One of NumPy's types, or ONNX's number for one.
            device_type: Must be "cpu".
            device_id: Not used.
            vendor_id: Not used.

        Raises:
            RuntimeError: For another device.
        """
        check_device(device_type)
        return cls(np.zeros(shape, dtype_from(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Share the memory of `data`, which is any tensor on the CPU that has `__dlpack__`."""
        return cls(np.from_dlpack(data))

    def numpy(self) -> Array:
        """The tensor as an array that shares its memory.

        Raises:
            RuntimeError: If the value is no tensor.
        """
        if not isinstance(self._data, np.ndarray):
            raise BindingError(f"the value is a {type(self._data).__name__}, not a tensor")
        return self._data

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrite the tensor with the elements of `data`.

        Raises:
            RuntimeError: If they differ in type or in number.
        """
        own, new = self.numpy(), np.asarray(data)
        if (own.dtype, own.size) != (new.dtype, new.size):
            raise BindingError(f"cannot put {new.dtype} {new.shape} into {own.dtype} {own.shape}")
        own[...] = new.reshape(own.shape)

    def shape(self) -> list[int]:
        """The tensor's sizes."""
        return list(self.numpy().shape)

    def element_type(self) -> int:
        """ONNX's number for the type of the tensor's elements."""
        return int(onnx_type(self.numpy().dtype))

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        if self.is_tensor_sequence():
            return f"seq({OrtValue(self._data[0]).data_type()})" if self._data else "seq()"
        return tensor_notation(self.element_type())

    def data_ptr(self) -> int:
        """The address of the tensor's first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The size of the tensor's memory."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """False for an optional that is empty."""
        return self._data is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` can be called."""
        return isinstance(self._data, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence of tensors."""
        return isinstance(self._data, list) and all(isinstance(x, np.ndarray) for x in self._data)

    def is_sparse_tensor(self) -> bool:
        """Always False."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The tensor for `np.asarray`, with its `dtype` and `copy`."""
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()
