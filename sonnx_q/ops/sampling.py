"""Reading a feature map between its pixels: GridSample and RoiAlign."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sonnx_q.core.builder import Builder, Value
from sonnx_q.core.registry import operator
from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.resize import cubic_weight, linear_weight


def _reflected(at: Array, low: float, high: float) -> Array:
    span = high - low
    return low + span - np.abs((at - low) % (2 * span) - span) if span else np.full_like(at, low)


def _extent(size: int, align_corners: int) -> tuple[float, float]:
    return (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)


def _neighbours(
    at: Array, size: int, mode: str, padding: str, align_corners: int
) -> list[tuple[Array, Array]]:
    """The (index, weight) pairs along one axis."""
    low, high = _extent(size, align_corners)
    reach = choice("mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    reflects = choice("padding_mode", padding, {"zeros": False, "border": False, "reflection": True})

    def folded(at: Array) -> Array:
        return _reflected(at, low, high) if reflects else at.clip(-3, size + 2)

    at, pairs = folded(at), []
    for step in range(1 - reach, reach + 1) if reach else [0]:
        index = np.floor(at) + step if reach else np.rint(at)
        weight = (np.ones_like, linear_weight, cubic_weight)[reach](index - at)
        if padding == "zeros":
            weight = weight * ((index >= 0) & (index < size))
        pairs.append((np.nan_to_num(folded(index)).clip(0, size - 1).astype(np.intp), weight))
    return pairs


def sample(
    x: Array, positions: Sequence[Array], mode: str = "linear", padding: str = "zeros", align_corners: int = 0
) -> Array:
    """[N, C, ...] values of `x` at positions in pixels, given as an [N, ...] array for each spatial axis."""
    per_axis = [
        _neighbours(at, size, mode, padding, align_corners)
        for at, size in zip(positions, x.shape[2:], strict=True)
    ]
    pixels, batch = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * (positions[0].ndim - 1))
    y: Any = 0
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        y = y + pixels[batch, *indices] * np.prod(weights, 0)[..., None]
    return np.moveaxis(y, -1, 1)


@operator("GridSample", widen=True)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    rank = x.ndim - 2
    if grid.ndim != x.ndim or grid.shape[-1] != rank or len(grid) != len(x):
        raise InputError(f"a grid of shape {list(grid.shape)} does not suit data of shape {list(x.shape)}")
    extents = [_extent(size, align_corners) for size in x.shape[2:]]
    positions = [(grid[..., -1 - i] + 1) / 2 * (high - low) + low for i, (low, high) in enumerate(extents)]
    return sample(x, positions, mode, padding_mode, align_corners).astype(x.dtype)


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
    shift, shortest = choice(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        {"half_pixel": (0.5, -math.inf), "output_half_pixel": (0.0, 1.0)},
    )
    averages = choice("mode", mode, {"avg": True, "max": False})
    if ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise InputError(f"a batch index is out of range for a batch of {len(x)}")
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for pooled, image, box in zip(y, batch_indices, rois * spatial_scale - shift, strict=True):
        left, top, right, bottom = box
        rows = _bin_samples(top, max(bottom - top, shortest), output_height, sampling_ratio, x.shape[2])
        columns = _bin_samples(left, max(right - left, shortest), output_width, sampling_ratio, x.shape[3])
        corners = np.array(
            [
                x[image][:, i[..., None, None], j] * (u[..., None, None] * v)
                for i, u in rows
                for j, v in columns
            ]
        )
        if corners.size:
            pooled[...] = corners.sum(0).mean((2, 4)) if averages else corners.max((0, 3, 5))
    return y


@roi_align.upgrade(before=16)
def _(g: Builder, *inputs: Value, **attributes: Any) -> Value:
    return g("RoiAlign", *inputs, **{"coordinate_transformation_mode": "output_half_pixel", **attributes})
