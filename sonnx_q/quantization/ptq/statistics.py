"""What calibration keeps of a tensor. Each statistic has a fixed size, and two of a kind merge with `+`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array

HELD_OUT = 8
"""One row in so many, the last of those at hand, is not fitted on: it checks what was fitted."""
_BIN_SHIFT = 16
_BINS = 1 << (32 - _BIN_SHIFT)
_COUNTED_AT_ONCE = 1 << 18
_HEAVIEST_ROW = 8  # times the median energy of its feed's rows
_MOST_ROWS_HELD = 128


@dataclass(frozen=True)
class Extremes:
    """They include zero."""

    low: float
    high: float
    energy: float = 0
    count: int = 0

    @classmethod
    def of(cls, tensors: Sequence[Array]) -> "Extremes":
        def of_one(x: Array) -> Extremes:
            x = x.astype(FLOAT32, copy=False).ravel("K")
            return cls(float(x.min(initial=0)), float(x.max(initial=0)), float(np.vdot(x, x)), x.size)

        return sum(map(of_one, tensors), cls(0, 0))

    def __add__(self, other: "Extremes") -> "Extremes":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Extremes(low, high, self.energy + other.energy, self.count + other.count)

    @property
    def power(self) -> float:
        """The mean square."""
        return self.energy / (self.count or 1)


@dataclass(frozen=True)
class Histogram:
    """Counts by the leading bits of a float32. The bins need no range in advance, so merging is exact."""

    counts: Array
    low: float
    high: float

    @classmethod
    def of(cls, tensors: Sequence[Array]) -> "Histogram":
        counts, low, high = np.zeros(_BINS, np.int64), 0.0, 0.0
        for tensor in tensors:
            x = np.ascontiguousarray(tensor, FLOAT32).reshape(-1)
            for start in range(0, x.size, _COUNTED_AT_ONCE):
                bits = x[start : start + _COUNTED_AT_ONCE].view(np.uint32)
                counts += np.bincount(bits >> _BIN_SHIFT, minlength=_BINS)
            low, high = float(x.min(initial=low)), float(x.max(initial=high))
        return cls(counts, low, high)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts, min(self.low, other.low), max(self.high, other.high))

    @property
    def power(self) -> float:
        values, counts = self.points()
        return float(np.square(values, dtype=float) @ counts / (self.counts.sum() or 1))

    def points(self) -> tuple[Array, Array]:
        """The middles of the bins in use, rising, and their counts. Zeros are exact anyway, and left out."""
        bins = np.flatnonzero(self.counts).astype(np.uint32)
        bins = bins[bins % (_BINS // 2) != 0]
        middles = (bins << _BIN_SHIFT | 1 << (_BIN_SHIFT - 1)).view(FLOAT32)
        order = np.argsort(middles)
        return np.clip(middles[order], self.low, self.high), self.counts[bins[order]]


def row_weights(rows: Array) -> Array:
    """Factors that keep a few huge rows, such as a language model's first token, from outvoting the rest."""
    energy = np.einsum("gnk,gnk->n", rows, rows)
    limit = _HEAVIEST_ROW * np.median(energy)
    shares = np.divide(limit, energy, out=np.ones_like(energy), where=(energy > limit) & (limit > 0))
    return np.sqrt(shares)[:, None]


def thinned(rows: Array, most: int) -> Array:
    """Of [..., count, width], at most so many rows, evenly spaced."""
    count = rows.shape[-2]
    return np.take(rows, np.linspace(0, count, min(count, most), endpoint=False).astype(int), -2)


@dataclass(frozen=True)
class Channels:
    """The energy and the extremes of each index along the last axis, and some rows that are held out."""

    count: int
    energy: Array
    low: Array
    high: Array
    held: Array
    """They have no part in `energy`."""

    @classmethod
    def of(cls, tensors: Sequence[Array]) -> "Channels":
        width = tensors[0].shape[-1]
        energy, low, high = np.zeros((3, width))
        total = sum(x.size for x in tensors) // width
        count = to_fit = total - total // HELD_OUT
        held = [np.empty((0, width), FLOAT32)]
        for rows in (x.reshape(-1, width).astype(FLOAT32, copy=False) for x in tensors if x.size):
            low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
            weighted = rows * row_weights(rows[None])
            energy += np.einsum("nk,nk->k", weighted[:to_fit], weighted[:to_fit])
            held.append(thinned(weighted[to_fit:], _MOST_ROWS_HELD))
            to_fit = max(to_fit - len(rows), 0)
        return cls(count, energy, low, high, thinned(np.concatenate(held), _MOST_ROWS_HELD))

    def __add__(self, other: "Channels") -> "Channels":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        held = thinned(np.concatenate([self.held, other.held]), _MOST_ROWS_HELD)
        return Channels(self.count + other.count, self.energy + other.energy, low, high, held)
