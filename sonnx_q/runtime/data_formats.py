"""Read one data file. Nothing is ever unpickled."""

import json
import zipfile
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
from sonnx_q.runtime.feeds import Port

_MOST_AXES = 64  # NumPy's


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
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an .npz file of arrays: {error}") from error


def read_npy(path: Path) -> Array:
    """Mapped, since a stack of samples may not fit in memory."""
    with _reading(path, "an .npy file of numbers or text"):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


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
