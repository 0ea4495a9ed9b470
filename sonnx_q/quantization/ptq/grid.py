"""The values that a weight may be rounded to, and the scales worth trying for them."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from sonnx_q.formats.dtypes import E4M3, E8M0, FLOAT16, FLOAT32, Array, DType, is_integer, limits
from sonnx_q.formats.table import NumberFormat

_EXPONENT_BITS = np.uint32(0x7F800000)
_LARGEST_PLAIN_SCALE = 240  # 7 steps below E4M3's largest, so that every block has all its neighbours
_FEWEST_HALVED = 256  # scales; fewer would not pay for their Cast node
_HALVED_ABSMAX = 2.0**-13, 2.0**15  # of a channel, for its scales to keep 8 bits or more in float16


def as_scale(scale: Array, dtype: DType) -> Array:
    """The float32 values of scales that are stored as `dtype`, none of them zero."""
    smallest = ml_dtypes.finfo(dtype).smallest_subnormal if dtype == np.float16 else 2.0**-100
    kept = np.copysign(np.clip(np.abs(scale), np.float32(smallest), np.float32(limits(dtype)[1])), scale)
    return np.where(scale == 0, 1, kept).astype(dtype).astype(FLOAT32)


@dataclass(frozen=True)
class Grid:
    """A number format as one weight uses it. `dtype` is the weight's float type."""

    format: NumberFormat
    block_size: int
    dtype: DType
    negative_scales: bool
    tensor_scale: np.float32 | None = None
    halves_scales: bool = False
    """Whether a float32 weight's scales are float16. The search tries only those, so nothing is lost."""

    @property
    def scale_type(self) -> DType:
        """As scales are stored."""
        if self.format.scale_dtype is not None:
            return self.format.scale_dtype
        return FLOAT16 if self.halves_scales else self.dtype

    def fitted_to(self, weight: Array) -> "Grid":
        """For a weight [..., K, channels]."""
        if not (self.format.two_level or self.halves_scales):
            return self
        absmax = np.maximum(weight.max(-2), -weight.min(-2)).astype(FLOAT32)
        if self.halves_scales:
            fits = (absmax == 0) | ((absmax >= _HALVED_ABSMAX[0]) & (absmax <= _HALVED_ABSMAX[1]))
            pays = weight.size >= _FEWEST_HALVED * self.block_size
            return replace(self, halves_scales=pays and bool(fits.all()))
        scale = absmax.max() / (self.format.top * _LARGEST_PLAIN_SCALE)
        return replace(self, tensor_scale=np.float32(as_scale(scale, FLOAT32)))

    def scales(self, block: Array) -> Array:
        """Candidates [count, groups, 1, channels] for a block [groups, rows, channels]."""
        high, low = block.max(1, keepdims=True), block.min(1, keepdims=True)
        absmax, row, top = np.maximum(high, -low), self.format, self.format.top
        if row.scale_dtype is not None:
            return self._neighbours(absmax, np.array(row.trial_steps).reshape(-1, 1, 1, 1))
        reach = np.array(row.trial_reach, FLOAT32).reshape(-1, 1, 1, 1)
        scales = absmax / (top * reach)
        if row.uses_lowest_code:  # -8 has no positive twin: a scale's sign can turn the absmax towards it
            sign = np.where(self.negative_scales & (high > -low), np.float32(-1), np.float32(1))
            scales = np.concatenate(
                [
                    sign * scales * (top / (top + 1)),
                    -sign * scales[:4] if self.negative_scales else scales[:4],
                ]
            )
        return as_scale(scales, self.scale_type)

    def plain_scales(self, absmax: Array) -> Array:
        """Those under which nothing is clipped, or next to nothing."""
        if self.format.scale_dtype is not None:
            return self._neighbours(absmax, np.array(0))
        return as_scale(absmax / self.format.top, self.scale_type)

    def _neighbours(self, absmax: Array, steps: Array) -> Array:
        if self.tensor_scale is None:
            plain = self.format.scales_for(absmax, self.format.top)[0]
            return np.clip(plain.view(np.uint8) + steps, 1, 254).astype(np.uint8).view(E8M0).astype(FLOAT32)
        plain = np.minimum(absmax / (self.format.top * self.tensor_scale), 448).astype(E4M3)
        stored = np.clip(plain.view(np.uint8) + steps, 1, 126).astype(np.uint8).view(E4M3)
        return stored.astype(FLOAT32) * self.tensor_scale

    def stored(self, scales: Array) -> Array:
        return (scales / (self.tensor_scale or 1)).astype(self.scale_type)

    def round(self, x: Array) -> Array:
        """The nearest codes to float32 `x`, in its place. A cast would be too slow for a search."""
        element, top = self.format.element, self.format.top
        low = np.float32(max(limits(element)[0], -127) if is_integer(element) else -top)
        np.minimum(np.maximum(x, low, out=x), top, out=x)
        if is_integer(element):
            return np.rint(x, out=x)
        # Adding a number whose last place is one step of the format makes float32 do the rounding.
        info = ml_dtypes.finfo(element)
        shift = (x.view(np.uint32) & _EXPONENT_BITS).view(FLOAT32)
        np.maximum(shift, np.float32(info.smallest_normal), out=shift)
        shift *= np.float32(1.5 * 2 ** (23 - info.nmant))
        x += shift
        x -= shift
        return x

    def error(self, block: Array, scales: Array) -> Array:
        """What rounding to nearest under `scales` adds to a block."""
        return self.round(block / scales) * scales - block
