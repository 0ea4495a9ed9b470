"""BatchNormalization."""

from typing import Any

import numpy as np

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.graph.builder import Builder, Value
from sonnx_q.kernels.formulas import fused, times
from sonnx_q.ops.arguments import check_rank, check_shape, wide
from sonnx_q.ops.channels import channel_moments, per_channel
from sonnx_q.ops.registry import Gradients, operator


def _with_channels(x: Array) -> Array:
    check_rank("the input", x, 1)
    return x[:, None] if x.ndim == 1 else x


@fused
def _line(x: Array, origin: Array, slope: Array, offset: Array) -> Array:
    return (x - origin) * slope + offset


@fused
def _plane(x: Array, x_origin: Array, x_slope: Array, z: Array, z_origin: Array, z_slope: Array) -> Array:
    return (x - x_origin) * x_slope + (z - z_origin) * z_slope


def _by_channel(x: Array, *vectors: Array) -> list[Array]:
    return [x, *(per_channel(v.astype(x.dtype, copy=False), x) for v in vectors)]


@operator("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Array, ...]:
    data = wide(_with_channels(x))
    for name, vector in (
        ("scale", scale),
        ("the bias", bias),
        ("the mean", mean),
        ("the variance", variance),
    ):
        check_shape(name, vector, data.shape[1:2])
    statistics = channel_moments(data, data)[::2] if training_mode else (mean, variance.astype(data.dtype))
    slope = scale.astype(data.dtype) / np.sqrt(statistics[1] + epsilon)
    y = _line(*_by_channel(data, statistics[0], slope, bias))
    running = [
        (wide(old) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), statistics, strict=True)
        if training_mode
    ]
    return y.reshape(x.shape).astype(x.dtype, copy=False), *running


@batch_normalization.gradient
def _(
    dys: tuple[Array | None, ...],
    y: tuple[Array, ...],
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Gradients:
    """The running statistics, old and new, are state: no gradient passes through them."""
    if dys[0] is None:
        return [None] * 5
    data, dy = _with_channels(x), _with_channels(dys[0])
    centre, dy_mean, spread, covariance = channel_moments(data, dy)
    if not training_mode:
        spread, covariance = variance, covariance + (centre - mean) * dy_mean
    inverse, count = 1 / np.sqrt(spread + epsilon), dy[:, :1].size
    slope = scale * inverse

    def of_input() -> Array:
        if not training_mode:
            return times(*_by_channel(dy, slope))
        x_slope = -slope * inverse * inverse * covariance
        return _plane(*_by_channel(data, centre, x_slope), *_by_channel(dy, dy_mean, slope))

    sums = [each * count if count else np.zeros_like(each) for each in (covariance * inverse, dy_mean)]
    return [lambda: of_input().reshape(x.shape), *sums, None, None]


@batch_normalization.upgrade(before=14)
def _(
    g: Builder,
    x: Value,
    *vectors: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> tuple[Any, ...]:
    """Training was asked for by having more outputs. The last two were private to an implementation."""
    training = any(y.name for y in g.replaced.outputs[1:])
    if training and not spatial:
        raise UnsupportedError("spatial=0 is supported only for inference")
    data = x
    if not spatial:  # every position is a channel of its own
        data, vectors = g("Flatten", x), tuple(g("Reshape", v, np.array([-1])) for v in vectors)
    y, *running = g.many(
        3 if training else 1,
        "BatchNormalization",
        data,
        *vectors,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=1 if training else None,
    )
    return y if spatial else g("Reshape", y, g("Shape", x), allowzero=1), *running, *[None] * 4
