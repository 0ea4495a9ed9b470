"""Values that wait on disk. Their file has no name, so it goes with the process however that ends."""

import pickle
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Self, TypeAlias

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.graph.files import read_into

_Extent: TypeAlias = tuple[int, int]
"""An offset and a length."""


@contextmanager
def writing_temporaries() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to the temporary folder {tempfile.gettempdir()}: {error.strerror}; "
            "TMPDIR chooses another"
        ) from error


def temporary_file() -> IO[bytes]:
    with writing_temporaries():
        return tempfile.TemporaryFile(buffering=0)


def write_all(file: IO[bytes], data: memoryview, offset: int) -> None:
    with writing_temporaries(), open(file.fileno(), "r+b", closefd=False) as buffered:
        buffered.seek(offset)
        buffered.write(data)


class Spool:
    """A dict on disk, for use in a `with`. The room of a deleted value is used again."""

    def __enter__(self) -> Self:
        self._file, self._end = temporary_file(), 0
        self._places: dict[Hashable, list[_Extent]] = {}
        self._vacant: list[_Extent] = []
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if key in self:
            del self[key]
        buffers: list[pickle.PickleBuffer] = []  # so that arrays are not copied first
        outline = pickle.dumps(value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        self._places[key] = [self._write(part) for part in (memoryview(outline), *(x.raw() for x in buffers))]

    def __getitem__(self, key: Hashable) -> Any:
        outline, *buffers = map(self._read, self._places[key])
        return pickle.loads(outline, buffers=buffers)

    def __delitem__(self, key: Hashable) -> None:
        self._vacant += self._places.pop(key)

    def _write(self, data: memoryview) -> _Extent:
        length = data.nbytes
        if fitting := [extent for extent in self._vacant if extent[1] >= length]:
            offset, room = tightest = min(fitting, key=lambda extent: extent[1])
            self._vacant.remove(tightest)
            self._vacant += [(offset + length, room - length)] * (room > length)
        else:
            offset, self._end = self._end, self._end + length
        write_all(self._file, data, offset)
        return offset, length

    def _read(self, extent: _Extent) -> memoryview:
        data = np.empty(extent[1], np.uint8).data
        read_into(data, self._file, extent[0])
        return data
