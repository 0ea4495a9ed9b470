"""Split a serialized model into its structure and the positions of its weights, without reading them."""

from collections.abc import Iterator
from mmap import MADV_DONTNEED, mmap

# Field numbers of onnx.proto: ModelProto.graph, GraphProto.initializer, TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_SMALLEST_LEFT_IN_FILE = 4096
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5


def _read_varint(data: mmap, at: int, end: int) -> tuple[int, int]:
    if at < end and (value := data[at]) < 0x80:
        return value, at + 1
    value = 0
    for count, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError(f"a number at byte {at} is cut short")


def _sized_field(number: int, payload: bytes) -> bytes:
    header, size = bytearray([number << 3 | _SIZED]), len(payload)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(header) + bytes([size]) + payload


def _fields(data: mmap, at: int, end: int) -> Iterator[tuple[int | None, int, int, int]]:
    """Each field's number (None unless it has a length), start, start of payload, and end."""
    while at < end:
        start = at
        key, payload = _read_varint(data, at, end)
        kind = key & 7
        if kind == _SIZED:
            size, payload = _read_varint(data, payload, end)
            at = payload + size
        elif kind == _VARINT:
            at = _read_varint(data, payload, end)[1]
        elif kind in (_FIXED32, _FIXED64):
            at = payload + (4 if kind == _FIXED32 else 8)
        else:
            raise ValueError(f"byte {start} does not start a protobuf field")
        if at > end:
            raise ValueError(f"the field at byte {start} runs {at - end} bytes past the end")
        yield key >> 3 if kind == _SIZED else None, start, payload, at


def split_weights(data: mmap) -> tuple[bytes, dict[int, tuple[int, int]]]:
    """The model without its large raw initializers, and the (offset, length) of each by its position."""
    spans: dict[int, tuple[int, int]] = {}
    seen = 0

    def strip(begin: int, end: int, path: tuple[int, ...]) -> bytes:
        nonlocal seen
        kept = []
        for number, start, payload, stop in _fields(data, begin, end):
            seen += number == path[0] == _INITIALIZER
            if number != path[0] or (number != _GRAPH and stop - payload < _SMALLEST_LEFT_IN_FILE):
                kept.append(data[start:stop])
            elif number == _RAW_DATA:
                spans[seen - 1] = payload, stop - payload
                data.madvise(MADV_DONTNEED)  # the system maps whole runs of pages around each header
            else:
                kept.append(_sized_field(path[0], strip(payload, stop, path[1:])))
        return b"".join(kept)

    return strip(0, len(data), (_GRAPH, _INITIALIZER, _RAW_DATA)), spans
