"""Operators that pick elements by their values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.ops.arguments import axis_of, single, wide
from sonnx_q.ops.registry import Gradients, operator


def _position_of_extreme(name: str, find: Callable[..., Any]) -> None:
    @operator(name, widen=True)
    def _(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = axis_of(axis, x.ndim)
        found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)


_position_of_extreme("ArgMax", np.argmax)
_position_of_extreme("ArgMin", np.argmin)


@operator("TopK", widen=True)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Always sorted, and of equal values the earlier comes first. NaN counts as the largest."""
    axis, count = axis_of(axis, x.ndim), int(single("K", k))
    size = x.shape[axis]
    if not 0 <= count <= size:
        raise InputError(f"K is {count}; expected from 0 to the {size} elements of axis {axis}")
    if largest:
        order = size - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = order.take(np.arange(count), axis).astype(np.int64, copy=False)
    return np.take_along_axis(x, indices, axis), indices


@top_k.gradient
def _(
    dy: tuple[Array, ...], y: tuple[Array, Array], x: Array, k: Array, *, axis: int, **order: int
) -> Gradients:
    dx = np.zeros(x.shape, dy[0].dtype)
    np.put_along_axis(dx, y[1], dy[0], axis)
    return [dx, None]


@top_k.upgrade(before=10)
def _(g: Builder, x: Value, *, k: int, axis: int = -1) -> tuple[Value, ...]:
    return g.many(2, "TopK", x, np.array([k], np.int64), axis=axis)


@operator("NonZero")
def non_zero(x: Array) -> Array:
    """A row for each axis, so none for a scalar."""
    return np.argwhere(x != "" if x.dtype.kind in "OU" else x).T.astype(np.int64)


def _kept(x: Array, condition: Array, axis: int | None) -> Array:
    size = x.size if axis is None else x.shape[axis_of(axis, x.ndim)]
    if condition.ndim != 1 or condition[size:].any():
        raise InputError(f"a condition of shape {condition.shape} does not fit {size} slices")
    return np.flatnonzero(condition)


@operator("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return x.take(_kept(x, condition, axis), axis)


@compress.gradient
def _(dy: Array, y: Array, x: Array, condition: Array, *, axis: int | None) -> Gradients:
    dx = np.zeros(x.size if axis is None else x.shape, dy.dtype)
    np.moveaxis(dx, axis or 0, 0)[_kept(x, condition, axis)] = np.moveaxis(dy, axis or 0, 0)
    return [dx.reshape(x.shape), None]


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, Array, Array, Array]:
    # Ranks stand for the values, because NumPy cannot compare slices of strings or bfloat16.
    ranks = np.unique_inverse(wide(x)).inverse_indices
    along = None if axis is None else axis_of(axis, x.ndim)
    _, first, inverse, counts = np.unique(ranks, True, True, True, along)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return x.take(first, along), first, inverse.reshape(-1), counts
