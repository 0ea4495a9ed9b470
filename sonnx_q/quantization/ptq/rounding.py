"""Choose a weight's codes and scales: each value alone, or with its error passed on to the rest (GPTQ).

A weight is a float32 array [groups, K, channels] here, and multiplies rows [groups, count, K].
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sonnx_q.formats.dtypes import FLOAT32, Array
from sonnx_q.quantization.ptq.grid import Grid

_CHANNELS_AT_ONCE = 768  # keeps all the trials of one block in the L2 cache
_ROWS_AT_ONCE = 32
# Bolder settings fit the calibration data more closely, and other data less.
_SHARE_OF_DRIFT = 0.5
_DAMPING = 5


@dataclass(frozen=True)
class Rounded:
    """Codes shaped like the weight, and scales [groups, blocks, channels], both as float32."""

    codes: Array
    scales: Array


@dataclass(frozen=True)
class Objective:
    """Minimize |X (Q - W) - D|, where D is what the output has lost to quantization upstream."""

    count: float
    hessian: Array  # X'X
    cross_term: Array  # X'D: what GPTQ adds to the weight to make up for D

    def __add__(self, other: "Objective") -> "Objective":
        return Objective(
            self.count + other.count, self.hessian + other.hessian, self.cross_term + other.cross_term
        )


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


def gptq(
    weight: Array, grid: Grid, blocks: Sequence[range], floor: Array | None, objective: Objective
) -> Rounded:
    """Round row after row, the most used first, each aimed so as to cancel the error of those before it."""
    hessian = _damped(objective)
    energy = np.einsum("gkk->k", hessian)
    ranked = sorted(range(len(blocks)), key=lambda i: -energy[blocks[i]].sum())
    parts = [blocks[i].start + np.argsort(-energy[blocks[i]], kind="stable") for i in ranked]
    order = np.concatenate(parts)
    feedback, costs = _factors(hessian[:, order][:, :, order])
    target = weight[:, order] + _SHARE_OF_DRIFT * _solved(feedback, costs, objective.cross_term[:, order])
    costs = (costs / costs.max(1, keepdims=True)).astype(FLOAT32)
    sizes = [len(part) for part in parts]
    codes = np.empty_like(weight)
    scales = np.empty((len(weight), len(blocks), weight.shape[2]), FLOAT32)
    fixed = None
    if not grid.block_size:  # one scale for a whole channel: too many rows to try each scale on
        fixed = _searched_scale(target, grid, floor)
        sizes = np.diff([*range(0, len(order), _ROWS_AT_ONCE), len(order)]).tolist()
    for start in range(0, weight.shape[2], _CHANNELS_AT_ONCE):
        channels = slice(start, start + _CHANNELS_AT_ONCE)
        scale = None if fixed is None else fixed[None, :, :, channels]
        swept = _sweep(target[:, :, channels], grid, sizes, feedback, costs, scale)
        codes[:, order, channels] = swept.codes
        scales[:, ranked, channels] = swept.scales[:, : len(blocks)]
    return Rounded(codes, scales)


def _damped(objective: Objective) -> Array:
    """The Hessian, trusted the less the fewer rows it was made from."""
    hessian = objective.hessian.astype(np.float64)
    diagonal = np.einsum("gkk->gk", hessian)
    share = 0.005 + _DAMPING * hessian.shape[1] / objective.count
    # Each input is damped by its own energy, or a few huge ones would drown the others' correlations.
    typical = np.median(diagonal, 1, keepdims=True) + 1e-4 * diagonal.mean(1, keepdims=True)
    diagonal += share * (diagonal + np.where(typical > 0, typical, 1)) / 2
    return hessian


def _factors(hessian: Array) -> tuple[Array, Array]:
    """`hessian` as F' diag(costs) F, with F lower triangular and ones on its diagonal."""
    upper = np.linalg.cholesky(hessian[:, ::-1, ::-1])[:, ::-1, ::-1]
    pivots = np.einsum("gkk->gk", upper)
    feedback = np.ascontiguousarray((upper / pivots[:, None]).swapaxes(1, 2), FLOAT32)
    return feedback, np.square(pivots)


def _solved(feedback: Array, costs: Array, cross_term: Array) -> Array:
    """The x for which `hessian @ x` is `cross_term`, from the factors of `hessian`."""
    halfway = _substituted(
        np.ascontiguousarray(feedback.swapaxes(1, 2)[:, ::-1, ::-1]), cross_term[:, ::-1].copy()
    )
    return _substituted(feedback, halfway[:, ::-1] / costs[..., None].astype(FLOAT32))


def _substituted(lower: Array, x: Array) -> Array:
    """Solve a triangular system in place. NumPy has only a general solver, which is many times slower."""
    for start in range(0, x.shape[1], _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        x[:, rows] = np.linalg.inv(lower[:, rows, rows]) @ (
            x[:, rows] - lower[:, rows, :start] @ x[:, :start]
        )
    return x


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
