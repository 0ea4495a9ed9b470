"""What calibration keeps of a tensor. Each statistic has a fixed size, and two of a kind merge with `+`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.layers import Im2col

_BIN_SHIFT = 16
_BINS = 1 << (32 - _BIN_SHIFT)
_HEAVIEST_ROW = 8  # times the median energy of its feed's rows
_ROWS_AT_ONCE = 2048  # enough that a product outweighs adding it up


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
            counts += np.bincount(x.view(np.uint32) >> _BIN_SHIFT, minlength=_BINS)
            low, high = float(x.min(initial=low)), float(x.max(initial=high))
        return cls(counts, low, high)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts, min(self.low, other.low), max(self.high, other.high))

    def points(self) -> tuple[Array, Array]:
        """The middles of the bins in use, rising, and their counts. Zeros are exact anyway, and left out."""
        bins = np.flatnonzero(self.counts).astype(np.uint32)
        bins = bins[bins % (_BINS // 2) != 0]
        middles = (bins << _BIN_SHIFT | 1 << (_BIN_SHIFT - 1)).view(FLOAT32)
        order = np.argsort(middles)
        return np.clip(middles[order], self.low, self.high), self.counts[bins[order]]


def _row_weights(rows: Array) -> Array:
    """Factors that keep a few huge rows, such as a language model's first token, from outvoting the rest."""
    energy = np.einsum("gnk,gnk->n", rows, rows)
    limit = _HEAVIEST_ROW * np.median(energy)
    shares = np.divide(limit, energy, out=np.ones_like(energy), where=(energy > limit) & (limit > 0))
    return np.sqrt(shares)[:, None]


@dataclass(frozen=True)
class Channels:
    """The energy and the extremes of each index along the last axis."""

    count: int
    energy: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, tensors: Sequence[Array]) -> "Channels":
        energy, low, high = np.zeros((3, tensors[0].shape[-1]))
        for rows in (Im2col().input_rows(x) for x in tensors if x.size):
            energy += np.square(rows[0] * _row_weights(rows)).sum(0)
            low, high = np.minimum(low, rows[0].min(0)), np.maximum(high, rows[0].max(0))
        return cls(sum(x.size for x in tensors) // len(energy), energy, low, high)

    def __add__(self, other: "Channels") -> "Channels":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Channels(self.count + other.count, self.energy + other.energy, low, high)


@dataclass(frozen=True)
class Moments:
    """Sums over the rows X that a quantized layer reads, and over drifts: float values less quantized ones.

    `sums` holds the column sums, and `products` X' times each, of "rows" (X itself), of "input" (its drift)
    and of the drift of each layer's shortcut, under the layer's position.
    """

    count: float
    sums: Mapping[str | int, Array]
    products: Mapping[str | int, Array]

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        sums = {key: x + other.sums[key] for key, x in self.sums.items() if key in other.sums}
        products = {key: x + other.products[key] for key, x in self.products.items() if key in sums}
        return Moments(self.count + other.count, sums, products)

    @classmethod
    def of(
        cls,
        im2col: Im2col,
        widths: Sequence[int],
        with_products: bool,
        reference: Sequence[Sequence[Array]],
        quantized: Sequence[Sequence[Array]],
    ) -> "Moments":
        """Each model gives, feed by feed, the input and then shortcuts of `widths` channels."""
        total = cls(0, {}, {})
        pending: list[dict[str | int, Array]] = []
        for feed in range(len(reference[0])):
            if reference[0][feed].size:
                pending.append(
                    _terms(im2col, widths, [x[feed] for x in reference], [x[feed] for x in quantized])
                )
            if sum(terms["rows"].shape[1] for terms in pending) >= _ROWS_AT_ONCE:
                total, pending = total + cls._of_rows(pending, with_products), []
        return total + cls._of_rows(pending, with_products) if pending else total

    @classmethod
    def _of_rows(cls, parts: Sequence[Mapping[str | int, Array]], with_products: bool) -> "Moments":
        keys = [key for key in parts[0] if all(key in part for part in parts)]
        terms = {key: np.concatenate([part[key] for part in parts], 1) for key in keys}
        weights = terms.pop("weights")
        sums = {key: weights.swapaxes(1, 2) @ term for key, term in terms.items()}
        products = {key: terms["rows"].swapaxes(1, 2) @ term for key, term in terms.items() if with_products}
        return cls(float(np.square(weights).sum()), sums, products)


def _terms(
    im2col: Im2col, widths: Sequence[int], reference: Sequence[Array], quantized: Sequence[Array]
) -> dict[str | int, Array]:
    """One feed's rows and drifts, and the weights that they have been multiplied by."""
    with np.errstate(invalid="ignore"):  # a shortcut may be a mask of infinities
        drift, *shortcuts = (
            np.subtract(a, b, dtype=FLOAT32) for a, b in zip(reference, quantized, strict=True)
        )
    rows = im2col.input_rows(quantized[0])
    terms: dict[str | int, Array] = {"rows": rows, "input": im2col.input_rows(drift)}
    count = rows.shape[1]
    for i, (x, width) in enumerate(zip(shortcuts, widths, strict=True)):
        is_whole = x.ndim == drift.ndim > 1 and x.size == count * width  # not broadcast
        if is_whole and x.shape[im2col.output_axis] == width and np.isfinite(x).all():
            terms[i] = im2col.output_rows(x)
    if im2col.kernel:
        return terms | {"weights": np.ones((1, count, 1), FLOAT32)}
    weights = _row_weights(rows)
    return {key: term * weights for key, term in terms.items()} | {"weights": weights[None]}
