"""From the histogram of an activation to its scale and zero point."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array, DType, limits
from sonnx_q.formats.linear import dequantize, quantize
from sonnx_q.quantization.ptq.grid import as_scale
from sonnx_q.quantization.ptq.statistics import Extremes, Histogram

Range = tuple[float, float]
_SHARE_LEFT_OUT = 1e-5  # at each end, by "percentile"
_SHRINKS = np.geomspace(1, 1 / 16, 49)
_FINE_BINS = 2048


@dataclass(frozen=True)
class Coding:
    """The type of an activation's codes, and of its scale. Only uint8 has a zero point other than 0."""

    element: DType
    dtype: DType

    def parameters(self, low: float, high: float) -> tuple[Array, Array]:
        top = limits(self.element)[1]
        shifted = self.element == np.uint8
        scale = as_scale(np.array((high - low if shifted else max(high, -low)) / top, FLOAT32), self.dtype)
        zero_point = np.clip(np.rint(-low / scale), 0, top) if shifted else 0
        steps = max(top - zero_point, zero_point) if shifted else -limits(self.element)[0]
        if float(scale) * steps > (largest := limits(self.dtype)[1]):  # the last code would be infinite
            scale = np.nextafter(np.array(largest / steps, self.dtype), np.zeros((), self.dtype))
        return np.asarray(scale, self.dtype), np.array(zero_point).astype(self.element)


def _searched(histogram: Histogram, coding: Coding, loss: Callable[[float, float], float]) -> Range:
    low, high = histogram.low, histogram.high
    if coding.element != np.uint8:
        absmax = max(high, -low)
        return min(
            ((max(low, -end), min(high, end)) for end in absmax * _SHRINKS), key=lambda ends: loss(*ends)
        )
    for _ in range(2 if low and high else 1):
        high = min(histogram.high * _SHRINKS, key=lambda end: loss(low, end)) if high else high
        low = min(histogram.low * _SHRINKS, key=lambda end: loss(end, high)) if low else low
    return low, high


def _minmax(histogram: Histogram, coding: Coding) -> Range:
    return histogram.low, histogram.high


def _percentile(histogram: Histogram, coding: Coding) -> Range:
    values, counts = histogram.points()
    shares = [_SHARE_LEFT_OUT, 1 - _SHARE_LEFT_OUT]
    low, high = np.quantile(values, shares, weights=counts, method="inverted_cdf")
    return min(float(low), 0), max(float(high), 0)


def _mse(histogram: Histogram, coding: Coding) -> Range:
    values, counts = histogram.points()

    def loss(low: float, high: float) -> float:
        scale, zero_point = coding.parameters(low, high)
        codes = quantize(values, scale, zero_point, coding.element, precision=FLOAT32)
        return float(counts @ np.square(dequantize(codes, scale, zero_point, FLOAT32) - values, dtype=float))

    return _searched(histogram, coding, loss)


def _entropy(histogram: Histogram, coding: Coding) -> Range:
    """The range whose codes' distribution diverges least from that of the clipped values."""
    values, counts = histogram.points()
    if len(values) < 256:  # too few to have a distribution
        return _minmax(histogram, coding)
    edges = np.linspace(histogram.low, histogram.high, _FINE_BINS + 1)
    below = np.interp(edges, values, np.cumsum(counts), left=0)
    fine = np.diff(np.concatenate([[0], below[1:-1], [counts.sum()]]))
    middles = ((edges[1:] + edges[:-1]) / 2).astype(FLOAT32)

    def loss(low: float, high: float) -> float:
        inside = np.flatnonzero((middles >= low) & (middles <= high) & (fine > 0))
        if len(inside) < min(128, int(np.count_nonzero(fine))):  # so few bins would match any coding
            return np.inf
        clipped = fine[inside]
        clipped[0] += fine[: inside[0]].sum()
        clipped[-1] += fine[inside[-1] + 1 :].sum()
        codes = quantize(middles[inside], *coding.parameters(low, high), coding.element).view(np.uint8)
        coded = np.bincount(codes, fine[inside])[codes] / np.bincount(codes)[codes]
        p, q = clipped / clipped.sum(), coded / coded.sum()
        return float(p @ np.log(p / q))

    return _searched(histogram, coding, loss)


RANGES = {"minmax": _minmax, "percentile": _percentile, "entropy": _entropy, "mse": _mse}


def statistic_for(method: str | None) -> type[Extremes | Histogram]:
    return Extremes if method in (None, "minmax") else Histogram


def choose_parameters(seen: Extremes | Histogram, method: str, coding: Coding) -> tuple[Array, Array]:
    if isinstance(seen, Histogram) and len(seen.points()[0]):
        return coding.parameters(*RANGES[method](seen, coding))
    return coding.parameters(seen.low, seen.high)
