"""Write a file whole or not at all, and read a part of one."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from sonnx_q.errors import InputError

_MOST_BYTES_A_CALL = 1 << 30  # macOS refuses 2 GB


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


def read_into(buffer: memoryview, file: IO[bytes], offset: int) -> None:
    """It leaves the file's position alone, so threads and forked processes may share the file."""
    while buffer.nbytes:
        if not (count := os.preadv(file.fileno(), [buffer[:_MOST_BYTES_A_CALL]], offset)):
            raise OSError(errno.EIO, "it ends too soon")
        buffer, offset = buffer[count:], offset + count


def draft_beside(path: Path) -> Path:
    return path.with_name(f".sonnx-q-{secrets.token_hex(8)}.part")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Put the name of the destination, not a draft's, on the system's errors."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A hidden draft, which takes the place of `path` once all of it is on the disk."""
    draft = draft_beside(path)
    try:
        with writing(path):
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
