"""Write a file whole or not at all."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx

from sonnx_q.errors import InputError
from sonnx_q.graph.protos import stored_tensors

_MOST_INLINE_BYTES = 2**31 - 2**27  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL = 1024
_ALIGNMENT = 4096


def check_destination(path: Path, suffix: str, inputs: Iterable[Path]) -> None:
    """Refuse now what would fail after the work is done, or would replace an input."""
    if path.suffix.lower() != suffix:
        raise InputError(f"cannot write {path}: expected a name that ends in {suffix}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is read-only")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a file")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"cannot write {path}: it is one of the inputs")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A hidden draft, which takes the place of `path` once all of it is on the disk."""
    draft = path.with_name(f".sonnx-q-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def save_model(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Give the files written. If the weights need a file of their own, `model` is left referring to it."""
    large = [x for x in stored_tensors(model.graph) if len(x.raw_data) >= _SMALLEST_EXTERNAL]
    if sum(len(x.raw_data) for x in large) <= _MOST_INLINE_BYTES:
        with replacing(path) as file:
            file.write(model.SerializeToString())
        return [path]
    # Two files cannot be replaced at once. Named by its content, this one is never an earlier model's.
    digest = hashlib.sha256()
    for tensor in large:
        digest.update(b"%d:" % len(data := tensor.raw_data))
        digest.update(data)
    weights = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
    is_new, earlier = not weights.exists(), _identity(path)
    try:
        _move_out(large, weights)
        with replacing(path) as file:
            file.write(model.SerializeToString())
    finally:
        if is_new and _identity(path) == earlier:
            weights.unlink(missing_ok=True)
    return [path, weights]


def _identity(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


def _move_out(tensors: Iterable[onnx.TensorProto], path: Path) -> None:
    with replacing(path) as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset, length = file.tell(), file.write(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, path.name, offset, length)
            tensor.ClearField("raw_data")
