"""Split a serialized model into its structure and the positions of its weights, without reading them."""

from collections.abc import Iterator
from typing import BinaryIO

# Field numbers of onnx.proto: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_SMALLEST_LEFT_IN_FILE = 4096
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")


def _sized_field(number: int, payload: bytes) -> bytes:
    header, size = bytearray([number << 3 | _SIZED]), len(payload)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(header) + bytes([size]) + payload


def _read(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int | None, int, int, int]]:
    """Each field's number (None unless it has a length), start, start of payload, and end."""
    while at < end:
        start, header = at, _read(file, at, min(at + 2 * _LONGEST_VARINT, end))
        key, used = _varint(header, 0)
        kind = key & 7
        if kind == _SIZED:
            size, used = _varint(header, used)
        elif kind == _VARINT:
            size = _varint(header, used)[1] - used
        elif kind in (_FIXED32, _FIXED64):
            size = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError(f"byte {start} does not start a protobuf field")
        if (at := start + used + size) > end:
            raise ValueError(f"the field at byte {start} runs {at - end} bytes past the end")
        yield key >> 3 if kind == _SIZED else None, start, start + used, at


def split_weights(file: BinaryIO, size: int) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """The model without its large raw initializers, and the (offset, length) of each by its position."""
    spans: dict[int, tuple[int, int]] = {}
    seen = 0

    def strip(begin: int, end: int, path: tuple[int, ...]) -> bytes:
        nonlocal seen
        kept = []
        for number, start, payload, stop in _fields(file, begin, end):
            seen += number == path[0] == _INITIALIZER
            if number != path[0] or (number != _GRAPH and stop - payload < _SMALLEST_LEFT_IN_FILE):
                continue
            kept.append(_read(file, begin, start))
            begin = stop
            if number == _RAW_DATA:
                spans[seen - 1] = payload, stop - payload
            else:
                kept.append(_sized_field(path[0], strip(payload, stop, path[1:])))
        return b"".join([*kept, _read(file, begin, end)])

    return strip(0, size, (_GRAPH, _INITIALIZER, _RAW_DATA)), spans
