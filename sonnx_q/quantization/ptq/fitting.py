"""Round one weight and correct its biases, keeping each step only if it helps on the held-out rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.layouts import sample_of
from sonnx_q.quantization.ptq.moments import Moments, Terms
from sonnx_q.quantization.ptq.rounding import Gptq, Hessian, Rounded, round_to_nearest

_CHANNELS_AT_ONCE = 768  # keeps all the trials of one block in the L2 cache
_CHANNELS_CHECKED = 128


@dataclass(frozen=True, eq=False)
class Evidence:
    """What calibration found for one layer that reads a weight."""

    moments: Moments
    shortcut: int | None
    """The key of its shortcut's drift."""
    is_projected: bool
    """Whether the input's drift has been multiplied by the weight."""
    corrects_bias: bool

    def drift(self, terms: Terms, weight: Array, channels: slice) -> Array | None:
        """What the output has lost to quantization upstream. `weight` holds only those channels."""
        if "input" not in terms:
            return None
        drift = terms["input"][..., channels] if self.is_projected else terms["input"] @ weight
        if self.shortcut is not None and self.shortcut in terms:
            return drift + terms[self.shortcut][..., channels]
        return drift

    def residual(self, terms: Terms, weight: Array, rounded: Array, channels: slice) -> Array:
        """The float model's output less the quantized one's."""
        own, drift = terms["rows"] @ (weight - rounded), self.drift(terms, weight, channels)
        return own if drift is None else own + drift

    def correction(self, sums: Terms, weight: Array, rounded: Array, channels: slice) -> Array:
        """The mean residual. The 1 shrinks a correction that rests on few rows."""
        return self.residual(sums, weight, rounded, channels) / (sums["weights"] + 1)

    def held_out_errors(self, weight: Array, rounded: Array, channels: slice) -> tuple[float, float]:
        """Squared, without and with a corrected bias."""
        held = self.moments.held
        residual = self.residual(held, weight, rounded, channels)
        plain = float(np.square(residual, dtype=float).sum())
        if not self.corrects_bias:
            return plain, plain
        residual -= held["weights"] * self.correction(self.moments.sums, weight, rounded, channels)
        return plain, float(np.square(residual, dtype=float).sum())

    @property
    def centring(self) -> Array:
        """A corrected bias takes up the mean error, so the codes need not."""
        sums = self.moments.sums
        return (sums["rows"] / np.sqrt(sums["weights"] + 1))[:, : int(self.corrects_bias)]

    def cross_term(self, weight: Array, channels: slice) -> Array | None:
        sums = self.moments.sums
        products, total = (self.drift(x, weight, channels) for x in (self.moments.products, sums))
        if products is None or total is None or not self.corrects_bias:
            return products
        return products - sums["rows"].mT * (total / (sums["weights"] + 1))


@dataclass(frozen=True)
class Fitted:
    rounded: Rounded
    by_gptq: bool
    corrections: dict[Evidence, Array]
    """What to add to each layer's bias, where that helps."""


@dataclass(frozen=True)
class Weight:
    """A matrix [groups, K, channels] of any float type, which is read a few channels at a time."""

    view: Array
    grid: Grid
    blocks: Sequence[range]
    floor: Array | None
    """The least scale of each channel."""

    def _pieces(self) -> Iterator[tuple[slice, Array]]:
        for start in range(0, self.view.shape[2], _CHANNELS_AT_ONCE):
            channels = slice(start, start + _CHANNELS_AT_ONCE)
            yield channels, np.ascontiguousarray(self.view[..., channels], FLOAT32)

    def _floor_of(self, channels: slice) -> Array | None:
        return None if self.floor is None else self.floor[..., channels]

    def blank(self) -> Rounded:
        """Zeros, which take as many bytes as any codes."""
        groups, _, channels = self.view.shape
        scales = np.full((groups, len(self.blocks), channels), self.grid.tensor_scale or 1, FLOAT32)
        return Rounded(np.zeros(self.view.shape, self.grid.format.element), scales)

    def _rounded_by(self, method: Callable[[Array, slice], Rounded]) -> Rounded:
        whole = self.blank()
        for channels, piece in self._pieces():
            rounded = method(piece, channels)
            whole.codes[..., channels], whole.scales[..., channels] = rounded.codes, rounded.scales
        return whole

    def _to_nearest(self, piece: Array, channels: slice) -> Rounded:
        return round_to_nearest(piece, self.grid, self.blocks, self._floor_of(channels))

    def _by_gptq(self, gptq: Gptq, evidence: Sequence[Evidence]) -> Rounded:
        def method(piece: Array, channels: slice) -> Rounded:
            terms = [term for each in evidence if (term := each.cross_term(piece, channels)) is not None]
            cross_term = sum(terms[1:], terms[0]) if terms else None
            return gptq.round(piece, self.grid, self._floor_of(channels), cross_term)

        return self._rounded_by(method)

    def fitted(self, evidence: Sequence[Evidence], gptq: Gptq | None) -> Fitted:
        if not evidence:
            return Fitted(self._rounded_by(self._to_nearest), False, {})
        channels, sample = sample_of(self.view, _CHANNELS_CHECKED)

        def checked(values: Array) -> list[tuple[float, float]]:
            return [each.held_out_errors(sample, values, channels) for each in evidence]

        errors, rounded = checked(self._to_nearest(sample, channels).decoded(self.blocks)), None
        if gptq is not None:
            trial = self._by_gptq(gptq, evidence)
            found = checked(trial.decoded(self.blocks, channels))
            if sum(map(min, found)) < sum(map(min, errors)):
                errors, rounded = found, trial
        chosen = rounded or self._rounded_by(self._to_nearest)
        helped = [
            each for each, (plain, corrected) in zip(evidence, errors, strict=True) if corrected < plain
        ]
        return Fitted(chosen, rounded is not None, {each: self._correction(each, chosen) for each in helped})

    def _correction(self, evidence: Evidence, rounded: Rounded) -> Array:
        parts = [
            evidence.correction(
                evidence.moments.all_sums, piece, rounded.decoded(self.blocks, channels), channels
            )
            for channels, piece in self._pieces()
        ]
        return np.concatenate(parts, 2).reshape(-1)


def gptq_for(evidence: Sequence[Evidence], blocks: Sequence[range]) -> Gptq | None:
    """None if there is no Hessian, or it has overflowed."""
    if not all(each.moments.products for each in evidence):
        return None
    first, *others = (each.moments.products["rows"] for each in evidence)
    products, count = sum(others, first), sum(each.moments.sums["weights"].item() for each in evidence)
    if not np.isfinite(np.einsum("gkk->", products)):
        return None
    return Gptq(Hessian(count, products, np.concatenate([each.centring for each in evidence], 1)), blocks)
