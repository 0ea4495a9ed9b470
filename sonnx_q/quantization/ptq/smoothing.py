"""Factors that move difficulty between a product's input channels and its weight's rows."""

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.grid import Grid
from sonnx_q.quantization.ptq.statistics import Channels

_SAMPLED_CHANNELS = 256
_WIDEST_FACTOR = 64
_WORTHWHILE = 0.95  # of the error without factors: they may cost a node


def _tamed(factors: Array) -> Array:
    return np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR).astype(FLOAT32)


def _sizes(x: Array) -> Array:
    """Magnitudes with a floor, since a channel that was silent in calibration need not stay so."""
    typical = np.median(x[x > 0]) if x.any() else 1
    return np.maximum(x, typical / 8)


def _weight_error(weight: Array, factors: Array, energy: Array, grid: Grid) -> float:
    """The squared output error that rounding the scaled weight causes, if inputs are uncorrelated."""
    scaled = weight * factors[:, None]
    size = grid.block_size or len(scaled)
    blocks = np.pad(scaled, [(0, -len(scaled) % size), (0, 0)]).reshape(-1, size, scaled.shape[1])
    grid = grid.fitted_to(scaled)
    errors = grid.error(blocks, grid.scales(blocks)[0]).reshape(-1, scaled.shape[1])
    return float(np.square(errors[: len(scaled)], dtype=float).sum(1) @ (energy / np.square(factors)))


def choose_factors(method: str, weight: Array, channels: Channels, grid: Grid) -> Array | None:
    """For a weight [K, channels], the strength that predicts the least error; None if none helps.

    AWQ gives finer steps to the rows that meet large inputs. SmoothQuant evens out the input's absmax.
    """
    sample = weight[:, :: -(-weight.shape[1] // _SAMPLED_CHANNELS)]
    if method == "awq":
        inputs, rows = _sizes(np.sqrt(channels.energy)), _sizes(np.linalg.norm(weight, axis=1))
        trials = [inputs**a / rows**b for a in (0.125, 0.25, 0.375, 0.5) for b in (a, 0.5)]
    else:
        inputs, rows = _sizes(np.maximum(channels.high, -channels.low)), _sizes(np.abs(weight).max(1))
        trials = [inputs**a / rows ** (1 - a) for a in (0.3, 0.4, 0.5, 0.6, 0.7, 0.85)]

    def error(factors: Array) -> float:
        of_weight = _weight_error(sample, factors, channels.energy / channels.count, grid)
        if method == "awq":
            return of_weight
        step = ((channels.high / factors).max() - (channels.low / factors).min()) / 255
        return of_weight + step**2 / 12 * float(np.square(sample * factors[:, None], dtype=float).sum())

    best = min(map(_tamed, trials), key=error)
    return best if error(best) < _WORTHWHILE * error(np.ones_like(best)) else None
