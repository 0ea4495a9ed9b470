"""Weights that stay in their file until someone asks for them."""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.files import read_into

VIEW_OF = "view_of"
"""The key in a constant's `meta` for the value whose bytes it reads as another type."""
_SMALLEST_READ_LATE = 1 << 16
_MOST_ENTRIES_COPIED = 64  # scales, zero points and shapes, which are read many times
_NEVER_RAW = {ir.DataType.UNDEFINED, ir.DataType.STRING}
_STORED_AS_NUMBERS = {ir.DataType[name] for name in ("FLOAT", "INT8", "UINT8", "INT32", "INT64")}


def _signature(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class WeightFile:
    """A file as it was when the model was loaded. While it is held open, another may take its name.

    It is read and never mapped: a mapping shows later changes, and ends the process if the file is cut short.
    """

    _descriptor: int | None = None

    def __init__(self, path: Path, hold_open: bool) -> None:
        self.path, self.signature = path.resolve(), _signature(path.stat())
        if hold_open and path.is_file():
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "signature": self.signature}

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeightFile":
        return self

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """If the block ends without an error, all that it read was of the file as it was loaded."""
        held = self._descriptor
        try:
            with open(self.path if held is None else held, "rb", closefd=held is None) as file:
                try:
                    yield file
                finally:
                    if _signature(os.fstat(file.fileno())) != self.signature:
                        raise InvalidModelError(f"{self.path} has changed since it was loaded; load it again")
        except OSError as error:
            raise InvalidModelError(f"cannot read {self.path}: {error.strerror}") from error

    @cached_property
    def _in_use(self) -> weakref.WeakValueDictionary[tuple[int, int], Array]:
        return weakref.WeakValueDictionary()

    def read(self, offset: int, length: int) -> Array:
        """Read-only bytes. All who hold them at one time share them."""
        if (data := self._in_use.get((offset, length))) is None:
            data = np.empty(length, np.uint8)
            with self.opened() as file:
                read_into(data.data, file, offset)
            data.flags.writeable = False
            self._in_use[offset, length] = data
        return data

    def tensor(self, like: ir.TensorProtocol, offset: int, length: int) -> ir.TensorProtocol:
        """The tensor with the name, type and shape of `like` whose bytes lie at `offset`."""
        name, dtype, sizes = like.name, like.dtype, like.shape.numpy()
        needed, shape = _byte_count(name, dtype, sizes), ir.Shape(sizes)
        if length != needed or offset < 0 or offset + length > self.signature[0]:
            held = min(length, max(self.signature[0] - offset, 0))
            raise InvalidModelError(
                f"tensor {name!r} of shape {shape} needs {needed} bytes, but {self.path} holds {held} for it"
            )
        return ir.LazyTensor(
            lambda: _of_bytes(self.read(offset, length), name, dtype, sizes), dtype, shape, name=name
        )


def byte_count(tensor: ir.TensorProtocol) -> int:
    """The size of a tensor's raw data."""
    return _byte_count(tensor.name, tensor.dtype, tensor.shape.numpy())


def _byte_count(name: str | None, dtype: ir.DataType, shape: Sequence[int]) -> int:
    if min(shape, default=0) < 0 or dtype in _NEVER_RAW:
        raise InvalidModelError(f"tensor {name!r} cannot be raw {dtype.name} of shape {shape}")
    return (math.prod(shape) * dtype.bitwidth + 7) // 8


def of_bytes(data: Array, like: ir.TensorProtocol) -> ir.TensorProtocol:
    return _of_bytes(data, like.name, like.dtype, like.shape.numpy())


def _of_bytes(data: Array, name: str | None, dtype: ir.DataType, shape: Sequence[int]) -> ir.TensorProtocol:
    if len(data) != (needed := _byte_count(name, dtype, shape)):
        raise InvalidModelError(
            f"tensor {name!r} of shape {ir.Shape(shape)} needs {needed} bytes, but holds {len(data)}"
        )
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=shape, name=name)
    return ir.Tensor(data.view(dtype.numpy()).reshape(shape), dtype, name=name)


def detached(tensor: ir.serde.TensorProtoTensor) -> ir.TensorProtocol:
    """The same values, checked against the shape, in a tensor whose renaming leaves the proto alone."""
    proto = tensor.raw
    name, dtype, shape = tensor.name, tensor.dtype, tuple(proto.dims)  # each is parsed whenever it is read
    needed = _byte_count(name, dtype, shape)
    if proto.HasField("raw_data"):

        def read() -> ir.TensorProtocol:
            return _of_bytes(np.frombuffer(proto.raw_data, np.uint8), name, dtype, shape)

        # Even asking protobuf for the length copies the data, so a large tensor is checked when it is read.
        if needed < _SMALLEST_READ_LATE:
            return read()
    else:
        field = getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type))
        entries = needed if dtype.bitwidth <= 4 else math.prod(shape) * (1 + ("COMPLEX" in dtype.name))
        if len(field) != entries:
            raise InvalidModelError(
                f"tensor {name!r} of shape {tensor.shape} needs {entries} entries, but holds {len(field)}"
            )
        if entries <= _MOST_ENTRIES_COPIED and dtype in _STORED_AS_NUMBERS:
            return ir.Tensor(np.array(field[:]).astype(dtype.numpy()).reshape(shape), dtype, name=name)

        def read() -> ir.TensorProtocol:
            return tensor

    return ir.LazyTensor(read, dtype, ir.Shape(shape), name=name)


def bytes_of(tensor: ir.TensorProtocol) -> Array:
    """As a file has them, with narrow codes packed."""
    tensor = tensor.raw() if isinstance(tensor, ir.LazyTensor) else tensor
    data = tensor.numpy_packed() if isinstance(tensor, ir.PackedTensor) else tensor.tobytes()
    return np.frombuffer(data, np.uint8)


def in_memory(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A copy that outlives the file, with narrow codes still packed."""
    return of_bytes(bytes_of(tensor).copy(), tensor)


def array_of(tensor: ir.TensorProtocol) -> Array:
    """A tensor's values, one element per entry. A large one is read anew, unless it is in use."""
    try:
        if tensor.dtype != ir.DataType.STRING:
            return tensor.numpy()
        stored = tensor.string_data() if isinstance(tensor, ir.StringTensor) else tensor.numpy().flat
        texts = [x.decode() if isinstance(x, bytes) else x for x in stored]
        return np.array(texts, object).reshape(tensor.shape.numpy())
    except InvalidModelError:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        raise InvalidModelError(
            f"tensor {tensor.name!r} of shape {tensor.shape} is damaged: {error}"
        ) from error
