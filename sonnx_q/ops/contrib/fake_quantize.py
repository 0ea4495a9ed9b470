"""Float weights that stand for narrow ones in training. No file holds these: export writes their codes."""

from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.formats.linear import dequantize, quantize, spread
from sonnx_q.formats.table import Encoded, absmax_of, number_format
from sonnx_q.ops.registry import Gradients, operator

DOMAIN = "sonnx_q.training"
_LARGEST_BIAS_CODE = 2**30  # which leaves room for the sum that it is added to


def encode_weight(w: Array, *, format: str, input_axis: int, output_axis: int) -> Encoded:
    """A scale for each output channel, or for each block of the values that are summed into one output."""
    row = number_format(format)
    if not row.block_size:
        return row.encode(w, output_axis)
    if output_axis == 0:  # a filter is one run of values, however few channels it has
        return row.encode(w.reshape(len(w), -1), 1)
    return row.encode(w, input_axis)


@operator("FakeQuantize", domain=DOMAIN)
def fake_quantize(w: Array, *, format: str, input_axis: int, output_axis: int) -> Array:
    """`w` as its nearest codes give it back, with scales from its present values."""
    encoded = encode_weight(w, format=format, input_axis=input_axis, output_axis=output_axis)
    return encoded.decode().reshape(w.shape).astype(w.dtype, copy=False)


def encode_bias(b: Array, w: Array, x_scale: Array, *, output_axis: int) -> Encoded | None:
    """As int32, on the grid of the sums of int8 products. None if that cannot hold it."""
    row = number_format("int8")
    scale = x_scale * row.scales_for(absmax_of(w.astype(FLOAT32, copy=False), output_axis, 0), row.top)[0]
    if b.shape[-1:] != scale.shape or not (np.abs(b) < scale * _LARGEST_BIAS_CODE).all():
        return None
    return Encoded(quantize(b, scale, None, np.dtype(np.int32), axis=-1), scale, None, b.ndim - 1, 0)


@operator("FakeQuantizeBias", domain=DOMAIN)
def fake_quantize_bias(b: Array, w: Array, x_scale: Array, *, output_axis: int) -> Array:
    """Integer kernels need this rounding. Left undone, a runtime would do it, and training would not know."""
    encoded = encode_bias(b, w, x_scale, output_axis=output_axis)
    return b if encoded is None else encoded.decode().astype(b.dtype, copy=False)


def master_of(stored: Array, scale: Array, zero_point: Array | None, axis: int, block_size: int) -> Array:
    return dequantize(stored, scale, zero_point, FLOAT32, axis=axis, block_size=block_size)


@operator("FakeQuantizeCodes", domain=DOMAIN, makes_codes=True)
def current_codes(
    master: Array, stored: Array, scale: Array, zero_point: Array | None, *, axis: int, block_size: int
) -> Array:
    """The codes of an imported weight: those nearest to `master` under the file's own scales.

    An entry that has not moved keeps its stored code, which rounding could lose: a large int32, or a code
    under a scale of 0.
    """
    wide = FLOAT32 if stored.dtype.itemsize < 4 else np.dtype(np.float64)
    nearest = quantize(
        master, scale, zero_point, stored.dtype, axis=axis, block_size=block_size, precision=wide
    )
    np.copyto(nearest, stored, where=master == master_of(stored, scale, zero_point, axis, block_size))
    return nearest


@current_codes.gradient
def _(
    dy: Array, y: Array, master: Array, stored: Array, scale: Array, *_: Any, axis: int, block_size: int
) -> Gradients:
    step = scale.astype(FLOAT32)
    return [dy / spread(np.where(step == 0, 1, step), dy.shape, axis, block_size)]


@fake_quantize.gradient
@fake_quantize_bias.gradient
def _(dy: Array, *_: Any, **__: Any) -> Gradients:
    return [dy]
