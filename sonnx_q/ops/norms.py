"""Normalizations that take their statistics from each sample."""

import math
from typing import Any

import numpy as np

from sonnx_q.errors import InputError, UnsupportedError
from sonnx_q.formats.dtypes import Array, numpy_type
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.kernels.dispatch import dispatches_to
from sonnx_q.kernels.formulas import fused, times
from sonnx_q.kernels.machine import Unsupported
from sonnx_q.kernels.rows import normalize, normalize_gradient
from sonnx_q.ops.arguments import axis_of, check_broadcasts, check_choice, check_rank, check_shape, wide
from sonnx_q.ops.channels import channel_sums, per_channel
from sonnx_q.ops.elementwise import unbroadcast
from sonnx_q.ops.pooling import window_sums
from sonnx_q.ops.registry import Gradients, operator
from sonnx_q.ops.windows import windows_over


@fused
def _row_gradient(dy: Array, y: Array, projection: Array, mean: Array | float, inverse: Array) -> Array:
    return (dy - y * projection - mean) * inverse


class _Standardized:
    """The rows of a matrix at unit mean square, after their means are taken off if `centre` is set."""

    def __init__(self, rows: Array, epsilon: float, *, centre: bool = True) -> None:
        self._centre = centre
        self.mean = rows.sum(1, keepdims=True) / rows.shape[1] if centre else np.zeros(())
        centred = rows - self.mean if centre else rows
        self.inverse = 1 / np.sqrt(np.vecdot(centred, centred)[:, None] / rows.shape[1] + epsilon)
        self.rows = np.multiply(centred, self.inverse, out=centred if centre else None)

    def gradient(self, dy: Array) -> Array:
        rows = dy.reshape(self.rows.shape)
        projection = np.vecdot(rows, self.rows)[:, None] / rows.shape[1]
        mean = rows.sum(1, keepdims=True) / rows.shape[1] if self._centre else 0.0
        return _row_gradient(rows, self.rows, projection, mean, self.inverse).reshape(dy.shape)


def _trailing(x: Array, axis: int) -> Array:
    axis = axis_of(axis, x.ndim)
    return wide(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _scaled_in_place(y: Array, scale: Array, bias: Array | None) -> Array:
    check_broadcasts("the scale", scale, y.shape)
    check_broadcasts("the bias", bias, y.shape)
    y *= wide(scale)
    if bias is not None:
        y += wide(bias)
    return y


def _native_norm(
    x: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float, centre: bool
) -> Array:
    return normalize(axis, centre, epsilon)(x, scale, bias)


@dispatches_to(_native_norm)
def _norm(x: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float, centre: bool) -> Array:
    """Computed in float32 at least."""
    y = _Standardized(_trailing(x, axis), epsilon, centre=centre).rows.reshape(x.shape)
    return _scaled_in_place(y, scale, bias)


def _native_norm_gradients(
    dy: Array, x: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float, centre: bool
) -> Gradients:
    row = x.shape[axis:]
    if scale.shape != row or (bias is not None and bias.shape != row):
        raise Unsupported("expected a scale and a bias of the shape of a row")
    dx, sums = normalize_gradient(centre, epsilon).many(
        2, _trailing(dy, axis), _trailing(x, axis), scale.ravel()
    )
    return [dx.reshape(x.shape), sums[0].reshape(row), None if bias is None else sums[1].reshape(row)]


@dispatches_to(_native_norm_gradients)
def _norm_gradients(
    dy: Array, x: Array, scale: Array, bias: Array | None, *, axis: int, epsilon: float, centre: bool
) -> Gradients:
    standardized = _Standardized(_trailing(x, axis), epsilon, centre=centre)
    return [
        lambda: standardized.gradient(times(dy, scale)),
        lambda: unbroadcast(times(dy, standardized.rows.reshape(dy.shape)), scale.shape),
        None if bias is None else lambda: unbroadcast(dy, bias.shape),
    ]


@operator("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> tuple[Array, ...]:
    operands = (None if each is None else wide(each) for each in (x, scale, bias))
    y = _norm(*operands, axis=axis, epsilon=epsilon, centre=True).astype(x.dtype, copy=False)
    if output_count == 1:
        return (y,)
    standardized = _Standardized(_trailing(x, axis), epsilon)
    shape = (*x.shape[:axis], *[1] * len(x.shape[axis:]))
    statistics = standardized.mean, standardized.inverse
    return y, *(np.reshape(s, shape).astype(numpy_type(stash_type)) for s in statistics)


@layer_normalization.gradient
def _(
    dys: tuple[Array | None, ...],
    y: Any,
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> Gradients:
    if dys[0] is None or any(dy is not None for dy in dys[1:]):
        raise UnsupportedError("Mean and InvStdDev of LayerNormalization have no gradient")
    return _norm_gradients(dys[0], x, scale, bias, axis=axis, epsilon=epsilon, centre=True)


@operator("RMSNormalization")
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = _norm(wide(x), wide(scale), None, axis=axis, epsilon=epsilon, centre=False)
    return y.astype(scale.dtype, copy=False)


@rms_normalization.gradient
def _(
    dy: Array, y: Array, x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int
) -> Gradients:
    return _norm_gradients(dy, x, scale, None, axis=axis, epsilon=epsilon, centre=False)[:2]


def _groups(x: Array, count: int) -> Array:
    if count < 1 or x.shape[1] % count:
        raise InputError(f"{x.shape[1]} channels do not divide into {count} groups")
    return x.reshape(len(x) * count, math.prod(x.shape[1:]) // count)


@operator("GroupNormalization", widen=True)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    check_rank("the input", x, 2)
    check_shape("the scale", scale, x.shape[1:2])
    check_shape("the bias", bias, x.shape[1:2])
    y = _Standardized(_groups(x, num_groups), epsilon).rows.reshape(x.shape)
    return _scaled_in_place(y, per_channel(scale, x), per_channel(bias, x))


@group_normalization.upgrade(before=21)
def _(g: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """The scale and the bias had an entry for each group."""
    width = g("Div", g("Shape", x, start=1, end=2), np.int64(num_groups))
    vectors = [
        g("Reshape", g("Expand", g("Reshape", v, np.array([num_groups, 1])), width), np.array([-1]))
        for v in (scale, bias)
    ]
    return g("GroupNormalization", x, *vectors, num_groups=num_groups, epsilon=epsilon)


@operator("InstanceNormalization", widen=True)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    check_rank("the input", x, 2)
    return group_normalization(x, scale, bias, num_groups=max(x.shape[1], 1), epsilon=epsilon)


@group_normalization.gradient
@instance_normalization.gradient
def _(
    dy: Array,
    y: Array,
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float,
    num_groups: int = 0,
    stash_type: int = 1,
) -> Gradients:
    standardized = _Standardized(_groups(x, num_groups or x.shape[1]), epsilon)
    return [
        lambda: standardized.gradient(dy * per_channel(scale, x)),
        lambda: channel_sums(dy * standardized.rows.reshape(x.shape)),
        lambda: channel_sums(dy),
    ]


def _lengths(x: Array, axis: int, p: int) -> Array:
    """1 where the length is 0, so that a zero vector stays one."""
    check_choice("p", p, (1, 2))
    lengths = (np.abs(x) ** p).sum(axis_of(axis, x.ndim), keepdims=True) ** (1 / p)
    return np.where(lengths == 0, 1, lengths)


@operator("LpNormalization", widen=True)
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    return x / _lengths(x, axis, p)


@lp_normalization.gradient
def _(dy: Array, y: Array, x: Array, *, axis: int, p: int) -> Gradients:
    return [(dy - (y if p == 2 else np.sign(y)) * (dy * y).sum(axis, keepdims=True)) / _lengths(x, axis, p)]


def _neighbour_sums(x: Array, before: int, after: int) -> Array:
    """Over neighbouring channels."""
    check_rank("the input", x, 2)
    windows = windows_over(x.shape[1:2], (before + 1 + after,), pads=(before, after))
    return np.moveaxis(window_sums(np.moveaxis(x, 1, -1), windows), -1, 1)


def _damping(x: Array, size: int, alpha: float, bias: float) -> Array:
    if size < 1:
        raise InputError(f"size is {size}; expected a positive number")
    return bias + alpha / size * _neighbour_sums(x * x, (size - 1) // 2, size // 2)


@operator("LRN", widen=True)
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    return x * _damping(x, size, alpha, bias) ** -beta


@local_response_normalization.gradient
def _(dy: Array, y: Array, x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Gradients:
    damping = _damping(x, size, alpha, bias)
    from_neighbours = _neighbour_sums(dy * y / damping, size // 2, (size - 1) // 2)
    return [dy * damping**-beta - 2 * alpha * beta / size * x * from_neighbours]
