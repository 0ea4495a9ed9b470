"""I/O binding: inputs and outputs that stay attached to a session from run to run."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from sonnx_q.formats.dtypes import Array
from sonnx_q.ort.errors import BindingError
from sonnx_q.ort.values import OrtValue, check_device, dtype_from, unwrapped


class _Session(Protocol):
    def get_inputs(self) -> list[Any]: ...
    def get_outputs(self) -> list[Any]: ...
    def get_overridable_initializers(self) -> list[Any]: ...


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype, shape = dtype_from(element_type), tuple(map(int, shape))
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if not address or dtype.kind in "OSU" or min(shape, default=0) < 0:
        raise BindingError(f"cannot bind {dtype} of shape {list(shape)} at the address {address}")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def _check_name(name: str, kind: str, known: Sequence[str]) -> None:
    if name not in known:
        raise BindingError(f"the model has no {kind} {name!r}; it has {', '.join(known)}")


class IOBinding:
    """What `InferenceSession.run_with_iobinding` reads and writes. Inputs are not copied.

    Args:
        session: Whose inputs and outputs are bound. A name that it lacks raises RuntimeError.

    Example:
        >>> session = ort.InferenceSession("model.onnx")
        >>> binding = session.io_binding()
        >>> binding.bind_cpu_input("x", x)
        >>> binding.bind_output("y")
        >>> session.run_with_iobinding(binding)
        >>> [y] = binding.copy_outputs_to_cpu()
    """

    def __init__(self, session: _Session) -> None:
        self._input_names = [x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_names = [y.name for y in session.get_outputs()]
        self._inputs: dict[str, Any] = {}
        self._buffers: dict[str, Array | None] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Feed the array `arr_on_cpu` to the input `name`."""
        _check_name(name, "input", self._input_names)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Feed `ortvalue` to the input `name`."""
        self.bind_cpu_input(name, unwrapped(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Feed memory of the caller's, which must stay valid while it is bound.

        Args:
            name: The input.
            device_type: Must be "cpu".
            device_id: Not used.
            element_type: One of NumPy's types, or ONNX's number for one.
            shape: The sizes, in row-major order.
            buffer_ptr: The address of the first element.

        Raises:
            RuntimeError: For another device, or a null address.
        """
        check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output, in new memory or in the caller's.

        Args:
            name: The output.
            device_type: Must be "cpu".
            device_id: Not used.
            element_type: Of the caller's memory, as for `bind_input`.
            shape: Of the caller's memory. The result must have it.
            buffer_ptr: Its address.

        Raises:
            RuntimeError: For another device, or an address without a type and a shape.
        """
        check_device(device_type)
        if buffer_ptr is None:
            return self._bind_buffer(name, None)
        if element_type is None or shape is None:
            raise BindingError("buffer_ptr needs element_type and shape")
        return self._bind_buffer(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have the output `name` written into `ortvalue`, whose type and shape it must have."""
        self._bind_buffer(name, ortvalue.numpy())

    def _bind_buffer(self, name: str, buffer: Array | None) -> None:
        _check_name(name, "output", self._output_names)
        self._buffers[name] = self._results[name] = buffer

    def get_outputs(self) -> list[OrtValue]:
        """The results of the last run, in the order in which they were first bound."""
        return [OrtValue(y) for y in self._results.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the same, as arrays."""
        return [None if y is None else y.copy() for y in self._results.values()]

    def clear_binding_inputs(self) -> None:
        """Unbind all inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind all outputs."""
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing: the CPU has no queue."""

    def synchronize_outputs(self) -> None:
        """Does nothing: the CPU has no queue."""

    def _run_with(self, run: Callable[[list[str], dict[str, Any]], list[Any]]) -> None:
        if not self._buffers:
            raise BindingError("no output is bound")
        results = dict(zip(self._buffers, run(list(self._buffers), self._inputs), strict=True))
        given = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        for name, buffer in given.items():
            y = np.asarray(results[name])
            if (y.dtype, y.shape) != (buffer.dtype, buffer.shape):
                raise BindingError(
                    f"output {name!r} is {y.dtype} {list(y.shape)}, "
                    f"but is bound to {buffer.dtype} {list(buffer.shape)}"
                )
        for name, buffer in given.items():  # only now, since a buffer may be an input too
            buffer[...] = results[name]
        self._results = results | given
