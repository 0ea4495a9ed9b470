"""Choose a weight's codes and scales: each value alone, or with its error passed on to the rest (GPTQ).

A weight is a float32 array [groups, K, channels] here, and multiplies rows [groups, count, K].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.grid import Grid

_ROWS_AT_ONCE = 32
_PANEL = 128  # rows of the factorization
# Bolder settings fit the calibration data more closely, and other data less.
_SHARE_OF_DRIFT = 0.5
_DAMPING = 5
_LEAST_DAMPING = 0.005
_ROUNDING_NOISE = 1e-5  # of float32 sums of squares, which is all that centring leaves of a constant input


@dataclass(frozen=True)
class Rounded:
    """Codes shaped like the weight, and float32 scales [groups, blocks, channels]."""

    codes: Array
    scales: Array

    def decoded(self, blocks: Sequence[range], channels: slice = slice(None)) -> Array:
        scales = np.repeat(self.scales[..., channels], [len(rows) for rows in blocks], 1)
        return np.multiply(self.codes[..., channels].astype(FLOAT32, copy=False), scales, out=scales)


def _searched_scale(block: Array, grid: Grid, floor: Array | None) -> Array:
    scales = grid.scales(block)
    if floor is not None:
        is_empty = ~block.any(1, keepdims=True) & (floor > 0)  # then the scale serves the bias alone
        scales = np.where(is_empty, floor, np.maximum(scales, floor))
    losses = [np.square(grid.error(block, scale)).sum(1, keepdims=True) for scale in scales]
    return np.take_along_axis(scales, np.argmin(losses, 0)[None], 0)[0]


def round_to_nearest(weight: Array, grid: Grid, blocks: Sequence[range], floor: Array | None) -> Rounded:
    """Each block takes the scale, not below `floor`, under which its squared error is least."""
    codes, scales = np.empty_like(weight), []
    for rows in blocks:
        block = weight[:, rows.start : rows.stop]
        scales.append(_searched_scale(block, grid, floor))
        codes[:, rows.start : rows.stop] = grid.round(block / scales[-1])
    return Rounded(codes, np.concatenate(scales, 1))


@dataclass(frozen=True)
class Hessian:
    """X'X of the rows X that a weight multiplies, less `centring`' `centring` for what a bias takes up."""

    count: float
    products: Array
    centring: Array


class Gptq:
    """Rounds row after row, the most used first, each aimed so as to cancel the error of those before it.

    It minimizes |X (Q - W) - D|, where D is what the output has lost to quantization upstream.
    """

    def __init__(self, hessian: Hessian, blocks: Sequence[range]) -> None:
        raw = np.einsum("gkk->gk", hessian.products)
        diagonal = np.maximum(raw - np.square(hessian.centring).sum(1), 0)
        energy = diagonal.sum(0)
        self._ranked = sorted(range(len(blocks)), key=lambda i: -energy[blocks[i]].sum())
        parts = [blocks[i].start + np.argsort(-energy[blocks[i]], kind="stable") for i in self._ranked]
        self._order, self._sizes = np.concatenate(parts), [len(part) for part in parts]
        damping = _damping(diagonal, hessian.count) + _ROUNDING_NOISE * raw
        while True:
            try:
                self._feedback, self._costs = _factors(_ordered(hessian, damping, self._order))
                break
            except np.linalg.LinAlgError:  # rounding has left it indefinite
                damping *= 8
        panels = [slice(start, start + _PANEL) for start in range(0, len(self._order), _PANEL)]
        self._inverses = [(rows, np.linalg.inv(self._feedback[:, rows, rows])) for rows in panels]

    def round(self, weight: Array, grid: Grid, floor: Array | None, cross_term: Array | None) -> Rounded:
        """Any number of channels. `cross_term` is X'D."""
        order, sizes, fixed = self._order, self._sizes, None
        target = weight[:, order]
        if cross_term is not None:
            target += _SHARE_OF_DRIFT * self._solved(cross_term[:, order])
        if not grid.block_size:  # one scale for a whole channel: too many rows to try each scale on
            fixed = _searched_scale(target, grid, floor)[None]
            sizes = np.diff([*range(0, len(order), _ROWS_AT_ONCE), len(order)]).tolist()
        swept = _sweep(target, grid, sizes, self._feedback, self._costs / self._costs.max(1)[:, None], fixed)
        return Rounded(swept.codes[:, np.argsort(order)], swept.scales[:, np.argsort(self._ranked)])

    def _solved(self, x: Array) -> Array:
        """The inverse Hessian times `x`, in its place. NumPy has no solver for triangular systems."""
        feedback = self._feedback
        for rows, inverse in reversed(self._inverses):
            x[:, rows] = inverse.mT @ (x[:, rows] - feedback[:, rows.stop :, rows].mT @ x[:, rows.stop :])
        x /= self._costs[..., None]
        for rows, inverse in self._inverses:
            x[:, rows] = inverse @ (x[:, rows] - feedback[:, rows, : rows.start] @ x[:, : rows.start])
        return x


def _damping(diagonal: Array, count: float) -> Array:
    """The Hessian is trusted the less the fewer rows it was made from."""
    share = _LEAST_DAMPING + _DAMPING * diagonal.shape[1] / count
    # Each input is damped by its own energy, or a few huge ones would drown the others' correlations.
    typical = np.median(diagonal, 1, keepdims=True) + 1e-4 * diagonal.mean(1, keepdims=True)
    return share * (diagonal + np.where(typical > 1e-30, typical, 1)) / 2


def _ordered(hessian: Hessian, damping: Array, order: Array) -> Array:
    """The lower triangle of the damped Hessian, with its rows and columns in `order`."""
    ordered, centring = np.zeros_like(hessian.products), hessian.centring[:, :, order]
    for start in range(0, len(order), _PANEL):
        rows, known = slice(start, start + _PANEL), slice(start + _PANEL)
        ordered[:, rows, known] = hessian.products[:, order[rows]].take(order[known], 2)
        if centring.size:
            ordered[:, rows, known] -= np.einsum("gni,gnj->gij", centring[..., rows], centring[..., known])
    np.einsum("gkk->gk", ordered)[...] += damping[:, order]
    return ordered


def _factors(a: Array) -> tuple[Array, Array]:
    """`a` as F' diag(costs) F, with F lower triangular and ones on its diagonal. F takes its place.

    This is Cholesky's method by panels. NumPy's works on two float64 copies, at a third of the speed.
    """
    for start in reversed(range(0, a.shape[1], _PANEL)):
        rows, done = slice(start, start + _PANEL), slice(start + _PANEL, None)
        a[:, rows, : rows.stop] -= a[:, done, rows].mT @ a[:, done, : rows.stop]
        upper = np.linalg.cholesky(a[:, rows, rows][:, ::-1, ::-1].astype(float))[:, ::-1, ::-1]
        a[:, rows, :start] = np.linalg.inv(upper).astype(FLOAT32) @ a[:, rows, :start]
        a[:, rows, rows] = upper.mT
    pivots = np.einsum("gkk->gk", a).copy()
    a /= pivots[..., None]
    return a, np.square(pivots)


def _sweep(
    target: Array, grid: Grid, sizes: Sequence[int], feedback: Array, costs: Array, fixed: Array | None
) -> Rounded:
    codes, errors, scales, start = np.empty_like(target), np.empty_like(target), [], 0
    for size in sizes:
        rows = slice(start, start + size)
        aim = target[:, rows] + feedback[:, rows, :start] @ errors[:, :start]
        trials = grid.scales(aim) if fixed is None else fixed
        codes[:, rows], scale = _round_block(
            target[:, rows], aim, grid, trials, feedback[:, rows, rows], costs[:, rows]
        )
        errors[:, rows] = target[:, rows] - codes[:, rows] * scale
        scales.append(scale)
        start += size
    return Rounded(codes, np.concatenate(scales, 1))


def _round_block(
    block: Array, aim: Array, grid: Grid, trials: Array, feedback: Array, costs: Array
) -> tuple[Array, Array]:
    """Round one block under every trial scale, and keep for each channel the one that ends best."""
    groups, size, channels = aim.shape
    scales = trials[:, :, 0].swapaxes(0, 1)[:, None]
    # In units of the scale, with the trials side by side: [groups, rows, trials * channels].
    errors, codes = ((x[:, :, None] / scales).reshape(groups, size, -1) for x in (block, aim))
    misses = np.empty_like(codes)
    for index in range(size):
        row = slice(index, index + 1)
        codes[:, row] += feedback[:, row, :index] @ errors[:, :index]
        misses[:, row] = codes[:, row]
        errors[:, row] -= grid.round(codes[:, row])
    misses -= codes
    losses = (costs[:, None] @ np.square(misses, out=misses)).reshape(scales.shape) * np.square(scales)
    best = losses.argmin(2)[:, :, None]
    by_trial = codes.reshape(groups, size, -1, channels)
    return np.take_along_axis(by_trial, best, 2)[:, :, 0], np.take_along_axis(scales, best, 2)[:, :, 0]
