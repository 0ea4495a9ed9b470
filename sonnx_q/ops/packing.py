"""Pack and Unpack: small codes in a stream of bits, least significant first."""

import numpy as np
import onnx_ir as ir

from sonnx_q.errors import InputError, InvalidModelError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.nodes import constant_of
from sonnx_q.graph.shapes import sizes_of
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import operator


def _layout(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, Array, int]:
    """The radix, the place value of each code in a group, and the bits that a group takes."""
    if bits is not None and radix is None and group_size is None and 1 <= bits <= 8:
        radix, group_size = 2**bits, 1
    elif bits is not None or not radix or not group_size or not (2 <= radix <= 256 and 0 < group_size < 64):
        raise InvalidModelError("expected either bits from 1 to 8, or a radix from 2 to 256 and a group_size")
    if radix**group_size >= 2**63:
        raise InvalidModelError(f"{group_size} codes of radix {radix} do not fit in 63 bits")
    return radix, radix ** np.arange(group_size, dtype=np.int64), (radix**group_size - 1).bit_length()


def _in_groups(x: Array, size: int) -> Array:
    """The last axis, padded with zeros and cut into groups."""
    count = -(-x.shape[-1] // size)
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, count * size - x.shape[-1])])
    return padded.reshape(*x.shape[:-1], count, size)


def _joined(groups: Array) -> Array:
    return groups.reshape(*groups.shape[:-2], groups.shape[-2] * groups.shape[-1])


def _bits_of(numbers: Array, width: int) -> Array:
    octets = numbers.astype(numbers.dtype.newbyteorder("<"), order="C")[..., None].view(np.uint8)
    return _joined(np.unpackbits(octets, -1, width, "little"))


def _numbers_of(stream: Array, width: int) -> Array:
    octets = np.packbits(_in_groups(stream, width), -1, "little")
    return octets @ (1 << 8 * np.arange(octets.shape[-1], dtype=np.int64))


@operator("Pack")
def pack(
    x: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Array:
    radix, places, width = _layout(bits, radix, group_size)
    word = np.dtype(choice("output_type", output_type, {2: "uint8", 12: "uint32"}))
    if int(x.max(initial=0)) >= radix:
        raise InputError(f"code {x.max()} is too large; expected codes below {radix}")
    stream = _bits_of(_in_groups(np.moveaxis(x, axis, -1), len(places)) @ places, width)
    return np.moveaxis(_numbers_of(stream, 8 * word.itemsize).astype(word), -1, axis)


@operator("Unpack")
def unpack(
    x: Array,
    count: Array,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Array:
    radix, places, width = _layout(bits, radix, group_size)
    length, word_bits = -(-count.item() // len(places)) * width, 8 * x.itemsize
    if count.item() < 0 or x.shape[axis] != -(-length // word_bits):
        raise InputError(
            f"{x.shape[axis]} words of {word_bits} bits do not hold exactly {count.item()} codes"
        )
    groups = _numbers_of(_bits_of(np.moveaxis(x, axis, -1), word_bits)[..., :length], width)
    codes = _joined(groups[..., None] // places % radix)[..., : count.item()]
    return np.moveaxis(codes.astype(np.uint8), -1, axis)


@unpack.shapes
def _(node: ir.Node) -> None:
    """Decompositions use it, and need its sizes, under an onnx that is too old to know it."""
    [y], count = node.outputs, constant_of(node.inputs[1])
    if y.type is None and count is not None and (sizes := sizes_of(node.inputs[0])):
        y.dtype, y.shape = ir.DataType.UINT8, ir.Shape(sizes)
        y.shape[node.attributes.get_int("axis", -1)] = count.item()
