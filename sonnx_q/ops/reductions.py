"""Reductions over axes, and running ones along an axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sonnx_q.formats.dtypes import Array, is_float, is_integer, limits
from sonnx_q.ops.arguments import axis_of, integers, single
from sonnx_q.ops.arithmetic import div
from sonnx_q.ops.composing import attributes_became_inputs
from sonnx_q.ops.registry import Gradients, operator

Axes = tuple[int, ...]


def _reduced_axes(x: Array, axes: Array | None, noop_with_empty_axes: int) -> Axes:
    if axes is None or not axes.size:
        return () if noop_with_empty_axes else tuple(range(x.ndim))
    return tuple({axis_of(axis, x.ndim) for axis in integers("axes", axes)})


def _reduction(
    name: str,
    function: Callable[[Array, Axes], Any],
    slope: Callable[[Array, Array, Axes], Any],
    since: int = 18,
) -> None:
    """Define an operator from `y = function(x, axes)` and `slope(x, y, axes)`; `y` keeps its axes."""

    @operator(name, widen=True)
    def op(x: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        along = _reduced_axes(x, axes, noop_with_empty_axes)
        y = np.asarray(function(x, along)).astype(x.dtype, copy=False)
        return y if keepdims else y.squeeze(along)

    @op.gradient
    def _(
        dy: Array, y: Array, x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int
    ) -> Gradients:
        along = _reduced_axes(x, axes, noop_with_empty_axes)
        if not keepdims:
            dy, y = np.expand_dims(dy, along), np.expand_dims(y, along)
        return [np.broadcast_to(dy * slope(x, y, along), x.shape), None]

    attributes_became_inputs(op, before=since, axes=np.int64)


def _count(x: Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Array, axes: Axes) -> Array:
    """NumPy adds pairwise only along contiguous memory; elsewhere a long float32 sum would drift."""
    pairwise = x.flags.c_contiguous and min(axes, default=0) == x.ndim - len(axes)
    if x.dtype == np.float32 and not pairwise and _count(x, axes) > 128:
        return x.sum(axes, np.float64, keepdims=True).astype(x.dtype)
    return x.sum(axes, keepdims=True)


def mean_over(x: Array, axes: Axes) -> Array:
    total = _sum(x, axes)
    count = np.array(_count(x, axes), total.dtype)
    return div(total, np.maximum(count, 1)) if is_integer(x.dtype) else total / count


def _extremes(x: Array) -> tuple[Any, Any]:
    return (-np.inf, np.inf) if is_float(x.dtype) else (False, True) if x.dtype == bool else limits(x.dtype)


def _max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=_extremes(x)[0])


def _min(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=_extremes(x)[1])


def _shared_by_ties(x: Array, y: Array, axes: Axes) -> Array:
    chosen = (x == y).astype(x.dtype)
    return chosen / _sum(chosen, axes)


def _product_of_others(x: Array, y: Array, axes: Axes) -> Array:
    zero = x == 0
    nonzero = np.where(zero, 1, x)
    return nonzero.prod(axes, keepdims=True) / nonzero * (zero.sum(axes, keepdims=True) == zero)


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(np.float64)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = np.nan_to_num(_max(_real(x), axes), posinf=0, neginf=0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


_reduction("ReduceSum", _sum, lambda x, y, axes: 1, since=13)
_reduction("ReduceMean", mean_over, lambda x, y, axes: 1 / max(_count(x, axes), 1))
_reduction("ReduceMax", _max, _shared_by_ties)
_reduction("ReduceMin", _min, _shared_by_ties)
_reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True), _product_of_others)
_reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes), lambda x, y, axes: 2 * x)
_reduction("ReduceL1", lambda x, axes: _sum(np.abs(x), axes), lambda x, y, axes: np.sign(x))
_reduction(
    "ReduceL2",
    lambda x, axes: np.sqrt(_sum(_real(x) ** 2, axes)),
    lambda x, y, axes: x / np.where(y == 0, 1, y),
)
_reduction("ReduceLogSum", lambda x, axes: np.log(_sum(x, axes)), lambda x, y, axes: np.exp(-y))
_reduction("ReduceLogSumExp", _log_sum_exp, lambda x, y, axes: np.exp(x - y))


def _running(combine: np.ufunc, x: Array, axis: Array, exclusive: int, reverse: int) -> Array:
    along = axis_of(int(single("axis", axis)), x.ndim)
    rows = np.moveaxis(x, along, 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.full_like(rows[:1], combine.identity), rows[:-1]])
    return np.moveaxis(combine.accumulate(rows, 0, x.dtype)[:: -1 if reverse else 1], 0, along)


@operator("CumSum", widen=True)
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.add, x, axis, exclusive, reverse)


@cumulative_sum.gradient
def _(dy: Array, y: Array, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Gradients:
    return [_running(np.add, dy, axis, exclusive, not reverse), None]


@operator("CumProd", widen=True)
def cumulative_product(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return _running(np.multiply, x, axis, exclusive, reverse)


@cumulative_product.gradient
def _(dy: Array, y: Array, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Gradients:
    """Before the first zero the slope is y / x; at it, the product without it; after it, nothing."""
    first_zero = (x == 0) & (_running(np.add, (x == 0).astype(np.int64), axis, 0, reverse) == 1)
    without = _running(np.multiply, np.where(first_zero, 1, x), axis, exclusive, reverse)
    plain, at_zero = (
        _running(np.add, dy * products, axis, exclusive, not reverse) for products in (y, without)
    )
    return [np.where(first_zero, at_zero, plain / np.where(x == 0, 1, x)), None]


@operator("LogCumSumExp", widen=True)
def log_cumulative_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return np.logaddexp.accumulate(x, axis_of(axis, x.ndim), np.float64).astype(x.dtype, copy=False)


@log_cumulative_sum_exp.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int) -> Gradients:
    def of_positive(part: Array) -> Array:
        return np.exp(x + _running(np.logaddexp, np.log(part) - y, np.array(axis), 0, 1))

    return [of_positive(np.maximum(dy, 0)) - of_positive(np.maximum(-dy, 0))]
