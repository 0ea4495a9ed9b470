"""Reading a feature map between its pixels: GridSample and RoiAlign."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import check_shape, choice
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.resize import cubic_weight, linear_weight
from sonnx_q.ops.slicing import sum_by_index


class _Neighbour(NamedTuple):
    place: Array
    weight: Array
    slope: Callable[[], Array]
    """Of the weight, as the position moves. Only a gradient asks for it."""


def _reflected(at: Array, low: float, high: float) -> Array:
    span = high - low
    return low + span - np.abs((at - low) % (2 * span) - span) if span else np.full_like(at, low)


def _extent(size: int, align_corners: int) -> tuple[float, float]:
    return (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)


def _cubic_slope(distance: Array, a: float = -0.75) -> Array:
    d = np.abs(distance)
    return np.sign(distance) * np.where(
        d <= 1, (3 * (a + 2) * d - 2 * (a + 3)) * d, a * ((3 * d - 10) * d + 8)
    )


def _neighbours(at: Array, size: int, mode: str, padding: str, align_corners: int) -> list[_Neighbour]:
    """Along one axis."""
    low, high = _extent(size, align_corners)
    reach = choice("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    reflects = choice("padding_mode", padding, {"zeros": False, "border": False, "reflection": True})

    def folded(at: Array) -> Array:
        return _reflected(at, low, high) if reflects else at.clip(-3, size + 2)

    def slope(step: int, index: Array, counts: Array | bool) -> Array:
        rate = -_cubic_slope(index - inside) if reach == 2 else np.full_like(at, reach * (2 * step - 1))
        if not reflects:
            return rate * counts
        return rate * (np.sign(high - low - (at - low) % (2 * (high - low))) if high > low else 0)

    inside, found = folded(at), []
    for step in range(1 - reach, reach + 1) if reach else [0]:
        index = np.floor(inside) + step if reach else np.rint(inside)
        weight = (np.ones_like, linear_weight, cubic_weight)[reach](index - inside)
        counts = (index >= 0) & (index < size) if padding == "zeros" else True
        place = np.nan_to_num(folded(index)).clip(0, size - 1).astype(np.intp)
        found.append(_Neighbour(place, weight * counts, cache(partial(slope, step, index, counts))))
    return found


def _corners(x: Array, positions: Sequence[Array], *manner: Any) -> Iterator[tuple[Any, ...]]:
    """Each pixel around the positions: its index with the channels last, its weights, and their slopes."""
    per_axis = [_neighbours(at, size, *manner) for at, size in zip(positions, x.shape[2:], strict=True)]
    batch = np.arange(len(x)).reshape(-1, *[1] * (positions[0].ndim - 1))
    for corner in itertools.product(*per_axis):
        indices, weights, slopes = zip(*corner, strict=True)
        yield (batch, *indices), weights, slopes


def sample(
    x: Array, positions: Sequence[Array], mode: str = "linear", padding: str = "zeros", align_corners: int = 0
) -> Array:
    """[N, C, ...] values of `x` at positions in pixels, given as an [N, ...] array for each spatial axis."""
    pixels, corners = np.moveaxis(x, 1, -1), _corners(x, positions, mode, padding, align_corners)
    y: Any = sum(pixels[index] * np.prod(weights, 0)[..., None] for index, weights, _ in corners)
    return np.moveaxis(y, -1, 1)


def sample_gradients(
    dy: Array,
    x: Array,
    positions: Sequence[Array],
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: int = 0,
) -> tuple[Array, Array]:
    """Of `x`, and of the positions, stacked."""
    pixels, dy = np.moveaxis(x, 1, -1), np.moveaxis(dy, 1, -1)
    count, channels = math.prod(pixels.shape[:-1]), x.shape[1]
    dx, dpositions = (
        np.zeros((count, channels), dy.dtype),
        np.zeros((len(positions), *dy.shape[:-1]), dy.dtype),
    )
    for index, weights, slopes in _corners(x, positions, mode, padding, align_corners):
        rows = np.ravel_multi_index(index, pixels.shape[:-1]).reshape(-1)
        shares = dy * np.prod(weights, 0)[..., None]
        dx += sum_by_index(shares.reshape(len(rows), channels), rows, count, 0)
        dweight = np.vecdot(dy, pixels[index])
        for axis, slope in enumerate(slopes):
            dpositions[axis] += dweight * np.prod([*weights[:axis], slope(), *weights[axis + 1 :]], 0)
    return np.moveaxis(dx.reshape(pixels.shape), -1, 1), dpositions


def _positions(x: Array, grid: Array, align_corners: int) -> list[Array]:
    extents = [_extent(size, align_corners) for size in x.shape[2:]]
    return [(grid[..., -1 - i] + 1) / 2 * (high - low) + low for i, (low, high) in enumerate(extents)]


@operator("GridSample", widen=True)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    rank = x.ndim - 2
    if grid.ndim != x.ndim or grid.shape[-1] != rank or len(grid) != len(x):
        raise InputError(f"a grid of shape {list(grid.shape)} does not suit data of shape {list(x.shape)}")
    return sample(x, _positions(x, grid, align_corners), mode, padding_mode, align_corners).astype(x.dtype)


@grid_sample.gradient
def _(
    dy: Array, y: Array, x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str
) -> Gradients:
    dx, moves = sample_gradients(dy, x, _positions(x, grid, align_corners), mode, padding_mode, align_corners)
    halves = (np.array(x.shape[2:], dy.dtype) - bool(align_corners)) / 2
    return [dx, (np.moveaxis(moves, 0, -1) * halves)[..., ::-1]]


@grid_sample.upgrade(before=20)
def _(g: Builder, x: Value, grid: Value, *, mode: str = "bilinear", **attributes: Any) -> Value:
    return g("GridSample", x, grid, mode=mode.removeprefix("bi"), **attributes)


def _bin_samples(start: float, length: float, bins: int, ratio: int, size: int) -> list[tuple[Array, Array]]:
    """The two (index, weight) pairs of shape [bins, samples] along one side of a region."""
    samples = ratio if ratio > 0 else max(math.ceil(length / bins), 0)
    at = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * (length / bins)
    inside = (at >= -1) & (at <= size)
    at = at.clip(0, size - 1)
    low = at.astype(np.intp)
    return [(low, (1 - (at - low)) * inside), (np.minimum(low + 1, size - 1), (at - low) * inside)]


def _regions(
    x: Array, rois: Array, bins: tuple[int, ...], transformation: str, ratio: int, spatial_scale: float
) -> Iterator[tuple[Array, Array]]:
    """For each region, its pixels' numbers and weights, as [corner, bin, sample, bin, sample]."""
    shift, shortest = choice(
        "coordinate_transformation_mode",
        transformation,
        {"half_pixel": (0.5, -math.inf), "output_half_pixel": (0.0, 1.0)},
    )
    for left, top, right, bottom in rois * spatial_scale - shift:
        rows = _bin_samples(top, max(bottom - top, shortest), bins[0], ratio, x.shape[2])
        columns = _bin_samples(left, max(right - left, shortest), bins[1], ratio, x.shape[3])
        pairs = list(itertools.product(rows, columns))
        numbers = [np.add.outer(i * x.shape[3], j) for (i, _), (j, _) in pairs]
        yield np.array(numbers), np.array([np.multiply.outer(u, v) for (_, u), (_, v) in pairs])


@operator("RoiAlign", widen=True)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    averages = choice("mode", mode, {"avg": True, "max": False})
    check_shape("the input", x, (*x.shape[:3], x.shape[-1]))
    if ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise InputError(f"a batch index is out of range for a batch of {len(x)}")
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    regions = _regions(x, rois, y.shape[2:], coordinate_transformation_mode, sampling_ratio, spatial_scale)
    for pooled, image, (numbers, weights) in zip(y, batch_indices, regions, strict=True):
        corners = x[image][:, *np.divmod(numbers, x.shape[3])] * weights
        if corners.size:
            pooled[...] = corners.sum(1).mean((2, 4)) if averages else corners.max((1, 3, 5))
    return y


@roi_align.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    sampling_ratio: int,
    spatial_scale: float,
    **bins: int,
) -> Gradients:
    """The regions get none, as in the detectors that use this."""
    dx = np.zeros((*x.shape[:2], x.shape[2] * x.shape[3]), dy.dtype)
    regions = _regions(x, rois, y.shape[2:], coordinate_transformation_mode, sampling_ratio, spatial_scale)
    for pooled, image, (numbers, weights) in zip(dy, batch_indices, regions, strict=True):
        if not numbers.size:
            continue
        shares = 1 / (numbers.shape[2] * numbers.shape[4])
        if mode == "max":
            corners = x[image][:, *np.divmod(numbers, x.shape[3])] * weights
            chosen = corners == corners.max((1, 3, 5), keepdims=True)
            shares = chosen / chosen.sum((1, 3, 5), keepdims=True)
        terms = pooled[:, None, :, None, :, None] * weights * shares
        dx[image] += sum_by_index(
            terms.reshape(len(pooled), numbers.size), numbers.reshape(-1), dx.shape[2], 1
        )
    return [dx.reshape(x.shape)]


@roi_align.upgrade(before=16)
def _(g: Builder, *inputs: Value, **attributes: Any) -> Value:
    return g("RoiAlign", *inputs, **{"coordinate_transformation_mode": "output_half_pixel", **attributes})
