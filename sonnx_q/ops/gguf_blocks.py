"""DequantizePacked. Formats with one scale per block are decoded here, and the rest by the `gguf` package."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import FLOAT32, Array, numpy_type
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import operator

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_DOUBLED_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def _half(blocks: Array, at: int = 0) -> Array:
    return blocks[:, at : at + 2].view("<f2").astype(FLOAT32)


def _nibbles(blocks: Array) -> Array:
    """The last 16 bytes: all the low halves, then all the high ones."""
    return np.hstack([blocks[:, -16:] & 15, blocks[:, -16:] >> 4]).view(np.int8)


def _bits(octets: Array) -> Array:
    return np.unpackbits(octets, 1, bitorder="little").view(np.int8)


def _five_bits(blocks: Array) -> Array:
    return _nibbles(blocks) + 16 * _bits(blocks[:, -20:-16])


def _two_bits(octets: Array) -> Array:
    bits = _bits(octets)
    return bits[:, ::2] + 2 * bits[:, 1::2]


def _by_gguf(name: str, blocks: Array) -> Array:
    try:
        import gguf
    except ImportError as error:
        raise UnsupportedError(
            f"format {name} needs the gguf package: pip install 'sonnx_q[gguf]'"
        ) from error
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])


_BYTES_PER_256 = {
    "q2_k": 84,
    "q3_k": 110,
    "q4_k": 144,
    "q5_k": 176,
    "q6_k": 210,
    "tq1_0": 54,
    "tq2_0": 66,
    "iq1_s": 50,
    "iq1_m": 56,
    "iq2_xxs": 66,
    "iq2_xs": 74,
    "iq2_s": 82,
    "iq3_xxs": 98,
    "iq3_s": 110,
    "iq4_xs": 136,
}
# Elements in a block, bytes in a block, and the decoder of a [blocks, bytes] array.
_FORMATS: dict[str, tuple[int, int, Callable[[Array], Array]]] = {
    "gguf:q1_0": (128, 18, lambda b: _half(b) * (2 * _bits(b[:, 2:]) - 1)),
    "gguf:q2_0": (64, 18, lambda b: _half(b) * (_two_bits(b[:, 2:]) - 1)),
    "gguf:q4_0": (32, 18, lambda b: _half(b) * (_nibbles(b) - 8)),
    "gguf:q4_1": (32, 20, lambda b: _half(b) * _nibbles(b) + _half(b, 2)),
    "gguf:q5_0": (32, 22, lambda b: _half(b) * (_five_bits(b) - 16)),
    "gguf:q5_1": (32, 24, lambda b: _half(b) * _five_bits(b) + _half(b, 2)),
    "gguf:q8_0": (32, 34, lambda b: _half(b) * b[:, 2:].view(np.int8)),
    "gguf:q8_1": (32, 36, lambda b: _half(b) * b[:, 4:].view(np.int8)),
    "gguf:q8_k": (256, 292, lambda b: b[:, :4].view("<f4") * b[:, 4:260].view(np.int8)),
    "gguf:iq4_nl": (32, 18, lambda b: _half(b) * _NONLINEAR[_nibbles(b)]),
    "gguf:mxfp4": (
        32,
        17,
        lambda b: np.ldexp(np.float32(1), b[:, :1] - np.int32(128)) * _DOUBLED_E2M1[_nibbles(b)],
    ),
    "gguf:nvfp4": (64, 36, partial(_by_gguf, "nvfp4")),
    **{f"gguf:{name}": (256, size, partial(_by_gguf, name)) for name, size in _BYTES_PER_256.items()},
}


@operator("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Array:
    elements, size, decode = choice("format", format, _FORMATS)
    if shape[-1] % elements or x.shape != (math.prod(shape) // elements * size,):
        raise InputError(f"{x.size} bytes are not a tensor of shape {list(shape)} in blocks of {format}")
    y = decode(np.ascontiguousarray(x).reshape(-1, size)) if x.size else x
    return y.reshape(shape).astype(numpy_type(output_dtype))
