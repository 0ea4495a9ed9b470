"""Pooling."""

import math
from functools import reduce
from typing import Any

import numpy as np

from sonnx_q.errors import InputError
from sonnx_q.formats.dtypes import Array, is_float, limits
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.ops import dispatch
from sonnx_q.ops.arguments import check_choice, check_indices, check_rank, check_shape, sizes_in
from sonnx_q.ops.reductions import mean_over
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.windows import Sizes, Windows, windows_behind, windows_over


def _pooled(combine: np.ufunc, start: float, x: Array, windows: Windows) -> Array:
    y = np.full_like(x, start, shape=(*x.shape[: -len(windows)], *windows.counts))
    for _, targets, sources in windows.taps():
        combine(y[targets], x[sources], out=y[targets])
    return y


def window_sums(x: Array, windows: Windows) -> Array:
    return _pooled(np.add, 0, x, windows)


def _spread(dy: Array, x: Array, windows: Windows) -> Array:
    """The transpose of `window_sums`."""
    dx = np.zeros_like(x, dy.dtype)
    for _, sources, targets in windows.taps():
        dx[targets] += dy[sources]
    return dx


@dispatches_to(dispatch.max_pool)
def _maxima(x: Array, windows: Windows) -> Array:
    return _pooled(np.maximum, -np.inf if is_float(x.dtype) else limits(x.dtype)[0], x, windows)


def _first_maxima(x: Array, y: Array, windows: Windows) -> Any:
    """For each tap: its windows, its positions, and where it is the first to hold the window's maximum."""
    open_windows, has_nan = np.ones_like(y, bool), np.isnan(y).any()
    for _, outputs, inputs in windows.taps():
        hit = x[inputs] == y[outputs]
        if has_nan:
            hit |= np.isnan(x[inputs])
        hit &= open_windows[outputs]
        open_windows[outputs] ^= hit
        yield outputs, inputs, hit


@dispatches_to(dispatch.max_pool_gradient)
def _to_first_maxima(dy: Array, y: Array, x: Array, windows: Windows) -> Array:
    dx = np.zeros_like(x, dy.dtype)
    for outputs, inputs, hit in _first_maxima(x, y, windows):
        dx[inputs] += np.where(hit, dy[outputs], 0)
    return dx


@operator("MaxPool", widen=True)
def max_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | None = None,
    output_count: int = 1,
) -> tuple[Array, ...]:
    _check_storage_order(storage_order=storage_order)
    windows = windows_over(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    y = _maxima(x, windows)
    if output_count < 2:
        return (y,)
    pixels = math.prod(windows.sizes)
    positions = np.arange(pixels).reshape(windows.sizes, order="F" if storage_order else "C")
    indices = np.zeros(y.shape, np.int64)
    for outputs, inputs, hit in _first_maxima(x, y, windows):
        np.copyto(indices[outputs], positions[inputs], where=hit)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(windows))
    return y, indices + planes * pixels


@max_pool.checks
def _check_storage_order(*inputs: Any, storage_order: int, **others: Any) -> None:
    check_choice("storage_order", storage_order, (0, 1))


@max_pool.gradient
def _(
    dy: tuple[Array, ...], y: tuple[Array, ...], x: Array, *, storage_order: int, **placing: Any
) -> Gradients:
    return [_to_first_maxima(dy[0], y[0], x, windows_over(x.shape[2:], **placing))]


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    check_shape("indices", indices, x.shape)
    if output_shape is None:
        shape = (*x.shape[:2], *windows_behind(x.shape[2:], kernel_shape, pads=pads, strides=strides).sizes)
    elif len(shape := sizes_in("output_shape", output_shape)) != x.ndim or shape[:2] != x.shape[:2]:
        raise InputError(f"output_shape {shape} does not fit an input of shape {x.shape}")
    y = np.zeros(shape, x.dtype)
    check_indices(indices, y.size)
    y.reshape(-1)[indices] = x
    return y


@max_unpool.gradient
def _(
    dy: Array, y: Array, x: Array, indices: Array, output_shape: Array | None = None, **placing: Any
) -> Gradients:
    return [dy.reshape(-1)[indices], None, None]


def _divisors(x: Array, windows: Windows, count_include_pad: int) -> Array:
    """Padding may count, but never the overhang that `ceil_mode` adds beyond it."""
    counts = []
    for s in windows:
        low, high = (-s.before, s.size + s.after) if count_include_pad else (0, s.size)
        counts.append(((s.positions() >= low) & (s.positions() < high)).sum(1))
    return np.maximum(reduce(np.multiply.outer, counts), 1).astype(x.dtype)


@operator("AveragePool", widen=True)
def average_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    windows = windows_over(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    y = window_sums(x, windows)
    y /= _divisors(x, windows, count_include_pad)
    return y


@average_pool.gradient
def _(dy: Array, y: Array, x: Array, *, count_include_pad: int, **placing: Any) -> Gradients:
    windows = windows_over(x.shape[2:], **placing)
    return [_spread(dy / _divisors(dy, windows, count_include_pad), x, windows)]


def _powers(x: Array, p: int) -> Array:
    if p < 1:
        raise InputError(f"p is {p}; expected at least 1")
    return np.abs(x) ** p


def _norm_slopes(dy: Array, y: Array, x: Array, p: int) -> tuple[Array, Array]:
    """The gradient of a p-norm is the product of a factor for the window and one for the element."""
    return dy / np.where(y == 0, 1, y) ** (p - 1), np.sign(x) * np.abs(x) ** (p - 1)


@operator("LpPool", widen=True)
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    p: int = 2,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Array:
    windows = windows_over(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return window_sums(_powers(x, p), windows) ** (1 / p)


@lp_pool.gradient
def _(dy: Array, y: Array, x: Array, *, p: int, **placing: Any) -> Gradients:
    of_window, of_element = _norm_slopes(dy, y, x, p)
    return [_spread(of_window, x, windows_over(x.shape[2:], **placing)) * of_element]


def _spatial(x: Array) -> Sizes:
    check_rank("the input", x, 2)
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool", widen=True)
def global_average_pool(x: Array) -> Array:
    return mean_over(x, _spatial(x))


@global_average_pool.gradient
def _(dy: Array, y: Array, x: Array) -> Gradients:
    return [np.full_like(x, dy / math.prod(x.shape[2:]), dy.dtype)]


@operator("GlobalMaxPool", widen=True)
def global_max_pool(x: Array) -> Array:
    return x.max(_spatial(x), keepdims=True, initial=-np.inf)


@global_max_pool.gradient
def _(dy: Array, y: Array, x: Array) -> Gradients:
    first = x.reshape(*x.shape[:2], math.prod(x.shape[2:])).argmax(2).reshape(dy.shape)
    return [dy * (first == np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]))]


@operator("GlobalLpPool", widen=True)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return _powers(x, p).sum(_spatial(x), keepdims=True) ** (1 / p)


@global_lp_pool.gradient
def _(dy: Array, y: Array, x: Array, *, p: int) -> Gradients:
    return [np.multiply(*_norm_slopes(dy, y, x, p))]
