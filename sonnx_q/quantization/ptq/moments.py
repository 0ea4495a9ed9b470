"""Sums over the rows that a layer reads: what GPTQ and bias correction are fitted on, and checked on."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.layouts import Im2col
from sonnx_q.quantization.ptq.statistics import HELD_OUT, row_weights, thinned

Terms: TypeAlias = dict[str | int, Array]
"""Arrays [groups, count, width]: "rows" that a quantized layer reads, and drifts, which are float values
less quantized ones: of the "input", and of each layer's shortcut under the layer's position. All have been
multiplied by "weights".
"""

_ROWS_AT_ONCE = 2048  # enough that a product outweighs adding it up
_MOST_ROWS_HELD = 1024


@dataclass
class Moments:
    """Rows wait until there are enough, and are then split into those to fit on and those held out.

    `+` uses up its operands, since a Hessian may take hundreds of megabytes.
    """

    with_products: bool
    sums: Terms = field(default_factory=dict)
    """Weighted column sums of the rows to fit on. That of "weights" is their count."""
    products: Terms = field(default_factory=dict)
    """X' times each term, for the rows X to fit on."""
    all_sums: Terms = field(default_factory=dict)
    """With the held-out rows."""
    held: Terms = field(default_factory=dict)
    """A sample of the held-out rows."""
    waiting: list[Terms] = field(default_factory=list)

    def __add__(self, other: "Moments") -> "Moments":
        self._absorb(other)
        for terms in other.waiting:
            self.add(terms)
        return self

    def add(self, terms: Terms) -> None:
        self.waiting.append(terms)
        if sum(each["rows"].shape[1] for each in self.waiting) >= _ROWS_AT_ONCE:
            self.settle()

    def is_short_of(self, count: int) -> bool:
        """Whether all rows still wait, and are fewer than that."""
        return not self.sums and sum(each["rows"].shape[1] for each in self.waiting) < count

    def settle(self) -> None:
        """Take in the rows that wait."""
        if not self.waiting:
            return
        terms, self.waiting = _joined(self.waiting), []
        count = terms["rows"].shape[1]
        start = count - max(count // HELD_OUT, 1)  # a single row has to serve for both
        fitted, held = ({key: x[:, part] for key, x in terms.items()} for part in np.s_[: start or 1, start:])
        keys = [key for key in terms if key != "weights" and self.with_products]
        products = {key: fitted["rows"].mT @ fitted[key] for key in keys}
        self._absorb(Moments(self.with_products, _sums(fitted), products, _sums(terms), held))

    def _absorb(self, other: "Moments") -> None:
        if not other.sums:
            return
        held = _joined([self.held, other.held]) if self.sums else other.held
        self.held = {key: thinned(x, _MOST_ROWS_HELD) for key, x in held.items()}
        if not self.sums:
            self.sums, self.products, self.all_sums = other.sums, other.products, other.all_sums
            return
        self.sums, self.products, self.all_sums = (
            {key: np.add(x, theirs[key], out=x) for key, x in own.items() if key in theirs}
            for own, theirs in zip(
                (self.sums, self.products, self.all_sums),
                (other.sums, other.products, other.all_sums),
                strict=True,
            )
        )


def _joined(parts: Sequence[Terms]) -> Terms:
    keys = [key for key in parts[0] if all(key in part for part in parts)]
    return parts[0] if len(parts) == 1 else {key: np.concatenate([x[key] for x in parts], 1) for key in keys}


def _sums(terms: Terms) -> Terms:
    return {key: terms["weights"].mT @ x for key, x in terms.items()}


@dataclass(frozen=True)
class Measure:
    """Makes the `Moments` of one input from one chunk of feeds."""

    im2col: Im2col
    widths: Sequence[int]
    """Of the shortcuts."""
    with_products: bool
    with_drift: bool
    most_rows: int
    """Of one feed. A sample of so many stands for all."""
    projection: Array | None
    """The weight, where multiplying the input's drift by it first makes less work."""

    def __call__(self, reference: Sequence[Sequence[Array]], quantized: Sequence[Sequence[Array]]) -> Moments:
        """Each model gives, feed by feed, the input and then the shortcuts."""
        moments = Moments(self.with_products)
        for wide, narrow in zip(zip(*reference, strict=True), zip(*quantized, strict=True), strict=True):
            for picked in self._picks(narrow[0]):
                moments.add(self._terms(wide, narrow, picked))
        return moments

    def _picks(self, x: Array) -> Iterator[Array]:
        picked = np.arange(count := self.im2col.count(x))
        if count > self.most_rows:
            # Seeded by the data: feeds are sampled in other places, and all runs in the same.
            random = np.random.default_rng(zlib.crc32(x.flat[:: x.size // 61 + 1].tobytes()))
            picked = np.sort(random.choice(count, self.most_rows, replace=False))
        return (picked[start : start + _ROWS_AT_ONCE] for start in range(0, len(picked), _ROWS_AT_ONCE))

    def _terms(self, reference: Sequence[Array], quantized: Sequence[Array], picked: Array) -> Terms:
        rows = self.im2col.input_rows(quantized[0], picked)
        terms: Terms = {"rows": rows}
        if self.with_drift:
            terms |= self._drifts(reference, quantized, picked, rows)
        if self.im2col.kernel:
            return terms | {"weights": np.ones((1, len(picked), 1), FLOAT32)}
        weights = row_weights(rows)
        return {key: np.multiply(x, weights, out=x) for key, x in terms.items()} | {"weights": weights[None]}

    def _drifts(
        self, reference: Sequence[Array], quantized: Sequence[Array], picked: Array, rows: Array
    ) -> Terms:
        im2col, x = self.im2col, quantized[0]
        if reference[0].shape != x.shape:
            return {}
        drift = im2col.input_rows(reference[0], picked)
        drift -= rows
        terms: Terms = {"input": drift if self.projection is None else drift @ self.projection}
        for i, (wide, narrow, width) in enumerate(
            zip(reference[1:], quantized[1:], self.widths, strict=True)
        ):
            is_whole = wide.ndim == x.ndim > 1 and wide.size == im2col.count(x) * width  # not broadcast
            if is_whole and wide.shape == narrow.shape and wide.shape[im2col.output_axis] == width:
                with np.errstate(invalid="ignore"):  # a shortcut may be a mask of infinities
                    drift = im2col.output_rows(wide, picked) - im2col.output_rows(narrow, picked)
                if np.isfinite(drift).all():
                    terms[i] = drift
        return terms
