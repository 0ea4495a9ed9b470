"""Reading and writing elements by index."""

import math
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float, is_integer
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import (
    axis_of,
    check_choice,
    check_indices,
    check_lengths,
    check_one_type,
    check_rank,
    check_shape,
    wide,
)
from sonnx_q.ops.registry import Gradients, expansion, operator
from sonnx_q.ops.slicing import sum_by_index
from sonnx_q.ops.traits import Moves

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "mean": np.add,
}


@operator("Gather", moves=Moves.SELECTS)
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_of(axis, x.ndim)
    check_indices(indices, x.shape[axis])
    picked = x[(slice(None),) * axis + (indices.reshape(-1),)]
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@gather.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, axis: int) -> Gradients:
    axis %= x.ndim
    parts = dy.reshape(*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    return [sum_by_index(parts, indices.reshape(-1), x.shape[axis], axis), None]


class _Places:
    """Indexed places of a tensor, as rows of a matrix: elements, or slices of the trailing axes."""

    def __init__(self, shape: tuple[int, ...], coordinates: list[Array], grid: tuple[int, ...]) -> None:
        self._whole, trailing = shape, shape[len(coordinates) :]
        self._count, self._width = math.prod(shape[: len(coordinates)]), math.prod(trailing)
        self.shape = (*grid, *trailing)
        rows = np.zeros(grid, np.int64)
        for size, coordinate in zip(shape, coordinates, strict=False):
            if rows.size:
                check_indices(coordinate, size)
            rows = rows * size + np.where(coordinate < 0, coordinate + np.int64(size), coordinate)
        self._rows = rows.reshape(-1)

    def read(self, x: Array) -> Array:
        return x.reshape(self._count, self._width)[self._rows].reshape(self.shape)

    def sums(self, parts: Array) -> Array:
        rows = parts.reshape(len(self._rows), self._width)
        return sum_by_index(rows, self._rows, self._count, 0).reshape(self._whole)

    def write(self, x: Array, updates: Array, combine: np.ufunc | None = None) -> Array:
        y = x.copy().reshape(self._count, self._width)
        rows = updates.reshape(len(self._rows), self._width)
        if combine is None:
            y[self._rows] = rows
        else:
            combine.at(y, self._rows, rows)
        return y.reshape(self._whole)


def _elements(x: Array, indices: Array, axis: int) -> _Places:
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim or any(indices.shape[i] > x.shape[i] for i in range(x.ndim) if i != axis):
        raise InputError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = indices
    return _Places(x.shape, coordinates, indices.shape)


def _slices(x: Array, indices: Array, batch_dims: int = 0) -> _Places:
    check_rank("indices", indices, 1)
    if not (
        0 <= batch_dims < indices.ndim
        and batch_dims + indices.shape[-1] <= x.ndim
        and indices.shape[:batch_dims] == x.shape[:batch_dims]
    ):
        raise InputError(
            f"indices of shape {indices.shape} (batch_dims={batch_dims}) do not fit data of shape {x.shape}"
        )
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return _Places(x.shape, [*batch, *np.moveaxis(indices, -1, 0)], indices.shape[:-1])


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return _elements(x, indices, axis).read(x)


@gather_elements.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, axis: int) -> Gradients:
    return [_elements(x, indices, axis).sums(dy), None]


@operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return _slices(x, indices, batch_dims).read(x)


@gather_nd.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, *, batch_dims: int) -> Gradients:
    return [_slices(x, indices, batch_dims).sums(dy), None]


def _scatter(x: Array, places: _Places, updates: Array, reduction: str) -> Array:
    check_choice("reduction", reduction, ("none", *_COMBINE))
    check_one_type(x, updates)
    check_shape("updates", updates, places.shape)
    if reduction == "none":
        return places.write(x, updates)
    if reduction != "mean":
        return places.write(wide(x), wide(updates), _COMBINE[reduction]).astype(x.dtype, copy=False)
    if not (is_integer(x.dtype) or is_float(x.dtype)):
        raise InputError(f"{x.dtype} has no mean")
    # The sum may overflow where the mean does not.
    roomy: Any = object if is_integer(x.dtype) else np.longdouble
    total = places.write(x.astype(roomy), updates.astype(roomy), np.add)
    counts = (1 + places.sums(np.ones(places.shape, np.int64))).astype(roomy)
    return (total // counts if is_integer(x.dtype) else (total / counts).astype(np.float64)).astype(x.dtype)


def _scatter_gradients(
    dy: Array, y: Array, x: Array, places: _Places, updates: Array, reduction: str
) -> Gradients:
    if reduction == "none":
        return [lambda: places.write(dy, np.zeros(places.shape, dy.dtype)), None, lambda: places.read(dy)]
    if reduction == "mul":
        zeros = places.sums((updates == 0).astype(dy.dtype))
        nonzero = np.where(updates == 0, 1, updates)
        scaled = dy * places.write(np.ones_like(x), nonzero, np.multiply)
        others_nonzero = places.read(zeros) == (updates == 0)
        return [scaled * (zeros == 0), None, places.read(scaled * x) / nonzero * others_nonzero]
    own, given = np.ones_like(dy), np.ones(places.shape, dy.dtype)
    if reduction in ("max", "min"):
        own, given = own * (x == y), given * (updates == places.read(y))
    share = dy if reduction == "add" else dy / (own + places.sums(given))
    return [share * own, None, places.read(share) * given]


@operator("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _elements(x, indices, axis), updates, reduction)


@scatter_elements.gradient
def _(
    dy: Array, y: Array, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Gradients:
    return _scatter_gradients(dy, y, x, _elements(x, indices, axis), updates, reduction)


@expansion("Scatter")
def scatter(g: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0) -> Value:
    return g("ScatterElements", x, indices, updates, axis=axis)


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, _slices(x, indices), updates, reduction)


@scatter_nd.gradient
def _(dy: Array, y: Array, x: Array, indices: Array, updates: Array, *, reduction: str) -> Gradients:
    return _scatter_gradients(dy, y, x, _slices(x, indices), updates, reduction)


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    check_choice("(batch_axis, time_axis)", (batch_axis, time_axis), ((0, 1), (1, 0)))
    check_rank("the input", x, 2)
    check_lengths(lengths, x.shape[batch_axis], x.shape[time_axis])
    times, samples = np.arange(x.shape[time_axis])[:, None], np.arange(len(lengths))
    sources = np.where(times < lengths, lengths - 1 - times, times)
    return x.swapaxes(0, time_axis)[sources, samples].swapaxes(0, time_axis)


@reverse_sequence.gradient
def _(dy: Array, y: Array, x: Array, lengths: Array, **axes: int) -> Gradients:
    return [reverse_sequence(dy, lengths, **axes), None]


def _cache_rows(cache: Array, update: Array, starts: Array | None, axis: int, mode: str) -> tuple[Any, ...]:
    """An index that takes [sample, step, ...] from the cache."""
    check_choice("mode", mode, ("linear", "circular"))
    if (axis := axis_of(axis, cache.ndim)) == 0:
        raise InputError("axis 0 is the batch; expected the sequence axis")
    check_rank("the update", update, cache.ndim)
    room, length = cache.shape[axis], update.shape[axis]
    check_shape("the update", update, (*cache.shape[:axis], min(length, room), *cache.shape[axis + 1 :]))
    check_shape("write_indices", starts, (len(cache),))
    steps = np.arange(length) + (0 if starts is None else starts[:, None])
    if mode == "linear" and ((steps < 0) | (steps >= room)).any():
        raise InputError(f"{length} steps from write_indices {starts} do not fit a cache of {room}")
    return np.arange(len(cache))[:, None], *[slice(None)] * (axis - 1), steps % room


@operator("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    check_one_type(cache, update)
    rows, y = _cache_rows(cache, update, starts, axis, mode), cache.copy()
    y[rows] = np.moveaxis(update, axis, 1)
    return y


@tensor_scatter.gradient
def _(
    dy: Array, y: Array, cache: Array, update: Array, starts: Array | None = None, *, axis: int, mode: str
) -> Gradients:
    return [
        lambda: tensor_scatter(dy, np.zeros(update.shape, dy.dtype), starts, axis=axis, mode=mode),
        lambda: np.moveaxis(dy[_cache_rows(cache, update, starts, axis, mode)], 1, axis),
        None,
    ]
