"""BatchNormalization."""

from typing import Any

import numpy as np

from sonnx_q.core.builder import Builder, Value
from sonnx_q.core.registry import Gradients, operator
from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import check_rank, check_shape, wide
from sonnx_q.ops.channels import channel_sums, laid_out


def _with_channels(x: Array) -> Array:
    check_rank("the input", x, 1)
    return x[:, None] if x.ndim == 1 else x


def _centred(x: Array, mean: Array, variance: Array, training_mode: int) -> tuple[Array, Array, Array]:
    """A new array with `x` less the mean, and the mean and the variance that apply."""
    if not training_mode:
        return x - laid_out(mean.astype(x.dtype), x), mean, variance.astype(x.dtype)
    count = x[:, :1].size
    mean = channel_sums(x) / count
    centred = x - laid_out(mean, x)
    return centred, mean, channel_sums(centred, centred) / count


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
    y, *statistics = _centred(data, mean, variance, training_mode)
    y *= laid_out(scale.astype(y.dtype) / np.sqrt(statistics[1] + epsilon), y)
    y += laid_out(bias.astype(y.dtype), y)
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
    dy = _with_channels(dys[0])
    centred, _, variance = _centred(_with_channels(x), mean, variance, training_mode)
    inverse = 1 / np.sqrt(variance + epsilon)
    dbias, dscale = channel_sums(dy), channel_sums(dy, centred) * inverse
    dx, count = centred, dy[:, :1].size
    if training_mode:
        dx *= laid_out(-dscale * inverse / count, dx)
        dx -= laid_out(dbias / count, dx)
        dx += dy
    np.multiply(dx if training_mode else dy, laid_out(scale * inverse, dx), out=dx)
    return [dx.reshape(x.shape), dscale, dbias, None, None]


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
