"""Weights that stay in their file until someone asks for them."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InvalidModelError
from sonnx_q.formats.dtypes import Array


def _signature(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class WeightFile:
    """A file as it was when the model was loaded."""

    path: Path
    signature: tuple[int, int]

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        return cls(path.resolve(), _signature(path.stat()))

    def map(self, offset: int, length: int) -> Array:
        """A read-only view. Copy what you keep: reading it after the file is cut short ends the process."""
        try:
            with self.path.open("rb") as file:
                if _signature(os.fstat(file.fileno())) != self.signature:
                    raise InvalidModelError(f"{self.path} has changed since it was loaded; load it again")
                if not length:
                    return np.empty(0, np.uint8)
                skip = offset % mmap.ALLOCATIONGRANULARITY
                pages = mmap.mmap(file.fileno(), skip + length, access=mmap.ACCESS_READ, offset=offset - skip)
        except OSError as error:
            raise InvalidModelError(f"cannot read weights from {self.path}: {error.strerror}") from error
        return np.frombuffer(pages, np.uint8, length, skip)

    def tensor(self, like: ir.TensorProtocol, offset: int, length: int) -> ir.TensorProtocol:
        """The tensor with the name, type and shape of `like` whose bytes lie at `offset`."""
        name, dtype, shape = like.name, like.dtype, ir.Shape(like.shape.numpy())
        needed = (math.prod(shape.numpy()) * dtype.bitwidth + 7) // 8
        if length != needed or offset + length > self.signature[0]:
            held = min(length, max(self.signature[0] - offset, 0))
            raise InvalidModelError(
                f"tensor {name!r} of shape {shape} needs {needed} bytes, but {self.path} holds {held} for it"
            )

        def read() -> ir.TensorProtocol:
            data = self.map(offset, length)
            if dtype.bitwidth < 8:
                return ir.PackedTensor(data, dtype, shape=shape, name=name)
            return ir.Tensor(data.view(dtype.numpy()).reshape(shape.numpy()), dtype, name=name)

        return ir.LazyTensor(read, dtype, shape, name=name)


def array_of(tensor: ir.TensorProtocol) -> Array:
    """A tensor's values, one element per entry. They may be a view of a file: copy what you keep."""
    if tensor.dtype == ir.DataType.STRING:
        texts = [x.decode() if isinstance(x, bytes) else x for x in tensor.numpy().reshape(-1).tolist()]
        return np.array(texts, object).reshape(tensor.shape.numpy())
    try:
        return tensor.numpy()
    except InvalidModelError:
        raise
    except (ValueError, TypeError, AssertionError) as error:
        raise InvalidModelError(
            f"tensor {tensor.name!r} of shape {tensor.shape} is damaged: {error}"
        ) from error
