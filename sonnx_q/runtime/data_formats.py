"""Read one data file. Nothing is ever unpickled."""

import json
import lzma
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from sonnx_q.errors import InputError, SonnxError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.weights import WeightFile
from sonnx_q.runtime.feeds import Port

_MOST_AXES = 64  # NumPy's
_DAMAGED_ARCHIVE = (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        if not path.stat().st_size:
            raise InputError(f"{path} is empty")
        yield
    except SonnxError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, LookupError, EOFError, RecursionError, DecodeError) as error:
        raise InputError(f"{path} is not {kind}: {error}") from error


def read_npz(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("save each input under its name with numpy.savez")
            file.seek(0)
            return dict(np.load(file))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except _DAMAGED_ARCHIVE as error:
        raise InputError(f"{path} is not an .npz file of arrays: {error}") from error


class Samples:
    """The array of an .npy file, read a range of its first axis at a time: it may not fit in memory."""

    def __init__(self, file: WeightFile, layout: np.memmap[Any, Any]) -> None:
        self._file, self._offset, self._dtype, self._shape = file, layout.offset, layout.dtype, layout.shape

    def __len__(self) -> int:
        return int(self._shape[0])

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(len(self))
        each = math.prod(self._shape[1:]) * self._dtype.itemsize
        data = self._file.read(self._offset + start * each, (stop - start) * each)
        return np.ndarray((stop - start, *self._shape[1:]), self._dtype, data)


def read_npy(path: Path, in_parts: bool = False) -> Array | Samples:
    with _reading(path, "an .npy file of numbers or text"):
        file = WeightFile(path, hold_open=False)
        layout = np.lib.format.open_memmap(path, "r")  # for its header alone
        if in_parts and layout.ndim and layout.flags.c_contiguous:
            return Samples(file, layout)
        data = file.read(layout.offset, layout.nbytes)
        return np.ndarray(layout.shape, layout.dtype, data, strides=layout.strides)


def read_json(path: Path) -> Any:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    with _reading(path, "valid JSON"):
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"key {repeated[0]!r} is given twice")
    return dict(pairs)


def numbers_in(item: Any, name: str, depth: int = 0) -> Any:
    """Nested lists from JSON, whose only text may be `run --json`'s words for what is not finite."""
    if isinstance(item, list):
        if depth == _MOST_AXES:
            raise InputError(f"input {name!r} has more than {_MOST_AXES} axes")
        return [numbers_in(each, name, depth + 1) for each in item]
    if isinstance(item, int | float):
        return item
    if item in ("NaN", "Infinity", "-Infinity"):
        return float(item)
    raise InputError(f"input {name!r} holds {json.dumps(item)[:40]}; expected numbers, without quotes")


def read_pb(path: Path, port_for: Callable[[str], Port]) -> tuple[str, Any]:
    """The input's name and value. Only the input's type tells which message the file holds."""
    with _reading(path, "an ONNX tensor, sequence or optional"):
        data, tensor = path.read_bytes(), onnx.TensorProto()
        try:
            tensor.ParseFromString(data)
        except DecodeError:
            if isinstance(port_for("").type, ir.TensorType):
                raise
        port = port_for(tensor.name)
        if isinstance(port.type, ir.SequenceType):
            return port.name, numpy_helper.to_list(onnx.SequenceProto.FromString(data))
        if isinstance(port.type, ir.OptionalType):
            return port.name, numpy_helper.to_optional(onnx.OptionalProto.FromString(data))
        if tensor.data_location == tensor.EXTERNAL:
            raise InputError(f"{path} keeps its values in another file; save them inside it")
        return port.name, numpy_helper.to_array(tensor)
